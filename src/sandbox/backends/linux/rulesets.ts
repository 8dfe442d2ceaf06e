/** Pure: builds Landlock rulesets, and encodes them for native/launcher/confinement.c. */
import type { Plan } from '../../../policy/plan.ts';
import type { Field } from '../../launcher/frames.ts';

/** Maps each right to the first ABI version that supports it. The order is that of the bits in the access mask. */
const MIN_ABI_BY_RIGHT = {
  ...{ execute: 1, writeFile: 1, readFile: 1, readDir: 1, removeDir: 1, removeFile: 1, makeChar: 1, makeDir: 1 },
  ...{ makeReg: 1, makeSock: 1, makeFifo: 1, makeBlock: 1, makeSym: 1, refer: 2, truncate: 3, ioctlDev: 5 },
  resolveUnix: 9,
} as const;

export type Right = keyof typeof MIN_ABI_BY_RIGHT;
const ALL_RIGHTS = Object.keys(MIN_ABI_BY_RIGHT) as Right[];

/** The first ABI version with each feature that Cordon uses. */
export const MIN_ABI = { refer: 2, truncate: 3, scopes: 6, unixSockets: 9, udp: 10 };

export interface PathRule {
  /** Contains no symlink. An empty path means the job's terminal. */
  readonly path: string;
  readonly rights: readonly Right[];
}

export interface Ruleset {
  /** The rights that are denied unless a rule allows them. */
  readonly handledRights: readonly Right[];
  readonly deniesTcp?: boolean;
  readonly deniesUdp?: boolean;
  /** If true, signals and abstract Unix sockets cannot reach processes outside the sandbox. */
  readonly isScoped?: boolean;
  readonly rules: readonly PathRule[];
}

export const EMPTY_RULESET: Ruleset = { handledRights: [], rules: [] };

export const getSupportedRights = (abi: number): Right[] =>
  ALL_RIGHTS.filter((right) => MIN_ABI_BY_RIGHT[right] <= abi);

const FILE_RIGHTS = {
  read: ['execute', 'readFile'],
  write: ['execute', 'readFile', 'writeFile', 'truncate'],
  device: ['readFile', 'writeFile', 'truncate', 'ioctlDev'],
} as const;
const DIRECTORY_RIGHTS = {
  read: ['readDir'],
  write: ['readDir', 'removeDir', 'removeFile', 'makeDir', 'makeReg', 'makeSock', 'makeFifo', 'makeSym', 'refer'],
  device: ['readDir'],
} as const;

/** Returns the rule for `access` to `path`. A file gets no directory rights, which the kernel would reject. */
export const createPathRule = (path: string, access: keyof typeof FILE_RIGHTS, isDirectory: boolean): PathRule => ({
  path,
  rights: [...FILE_RIGHTS[access], ...(isDirectory ? DIRECTORY_RIGHTS[access] : [])],
});

/** Returns a rule for each granted Unix socket. Sockets created inside the sandbox need no rule. */
export const createSocketRules = ({ grants }: Plan): PathRule[] =>
  grants.filter(({ source }) => source === 'socket').map(({ path }) => ({ path, rights: ['resolveUnix'] }));

/** Removes the rights outside `handledRights`, which the kernel would reject, and the rules that become empty. */
export const getEffectiveRules = ({ handledRights, rules }: Ruleset): PathRule[] =>
  rules
    .map(({ path, rights }) => ({ path, rights: rights.filter((right) => handledRights.includes(right)) }))
    .filter(({ rights }) => rights.length > 0);

const getAccessMask = (rights: readonly Right[]): number =>
  rights.reduce((mask, right) => mask | (1 << ALL_RIGHTS.indexOf(right)), 0);

/** TCP and UDP (bind, connect) and the scopes (abstract sockets, signals) each have two bits. */
const FULL_MASK = 0b11;

export function encodeRuleset(ruleset: Ruleset): Field[] {
  const rules = getEffectiveRules(ruleset);
  return [
    getAccessMask(ruleset.handledRights),
    (ruleset.deniesTcp ? FULL_MASK : 0) | (ruleset.deniesUdp ? FULL_MASK << 2 : 0),
    ruleset.isScoped ? FULL_MASK : 0,
    rules.length,
    ...rules.flatMap(({ path, rights }) => [path, getAccessMask(rights)]),
  ];
}
