/** Compiles a plan's file and network rules to a Seatbelt profile. Reads no directory, so it runs on any platform. */
import { join } from 'node:path';
import { quoteText } from '../../../common/protocol/validation.ts';
import { getAncestors, isWithin } from '../../../os/paths.ts';
import { loadMacosSystemBaseline } from '../../../policy/baselines.ts';
import type { FileRules } from '../../../workspace/rules/file-rules.ts';
import { createUnenforceableError } from '../unsupported-rule.ts';
import { createNameRules } from './name-rules.ts';
import { compileCopyFilters, compilePatternList } from './path-filters.ts';
import { ASCII_FOLDING_REGEX, createPathRegexes, type NamePattern } from './regex.ts';
import {
  createBaselineFilter,
  FIXED_RULES,
  formatProfile,
  IS_DIRECTORY,
  IS_REGULAR_FILE,
  Parameters,
  requireAll,
  requireAny,
  requireNone,
  type Rule,
} from './sbpl.ts';
import { findUnsupportedPolicyRule } from './unsupported-rules.ts';

/** The parameters of `compileProfile` that are not part of the plan. No path contains a symlink. */
export interface ProfileInputs {
  /** Contains the sandbox's home directory, temporary files and generated files. */
  readonly privateDirectory: string;
  /** Contains the caches and persistent directories. */
  readonly storeDirectory?: string | undefined;
  /** If set, replaces the home directory in `privateDirectory`. */
  readonly sessionHomePath?: string | undefined;
  readonly generatedFiles: readonly string[];
  /** The paths that run in the sandbox: the launcher and, for code jobs, the guest programs and Node. */
  readonly programs: readonly string[];
  /** The gateway's port on loopback. */
  readonly proxyPort?: number | undefined;
}

export interface Profile {
  readonly text: string;
  /** Each entry is passed to sandbox-exec as `-D NAME=VALUE`. */
  readonly parameters: Readonly<Record<string, string>>;
}

/** A profile must fit in the arguments of one program, and in one packet to the launcher. */
export const MAX_PROFILE_BYTES = 256 * 1024;

// An allow rule and its deny rule must list the same operations: a more specific operation takes precedence.
const READ_OPS = ['file-read*', 'file-map-executable', 'process-exec', 'file-clone'];
const WRITE_OPS = ['file-write*', 'file-link'];
const ALL_OPS = [...READ_OPS, ...WRITE_OPS];

const { directories, entries } = loadMacosSystemBaseline();
const SYSTEM_PATHS = [...directories, ...entries];

const listAncestors = (paths: readonly string[]): string[] =>
  [...new Set(paths.flatMap((path) => getAncestors(path)))].sort();

function assertEnforceable({ plan, references }: FileRules): void {
  const paths = [...plan.grants, ...references.map(({ path }) => ({ path, rule: 'filesystem' }))];
  const malformedEntry = paths.find(({ path }) => !path.isWellFormed());
  const unsupportedRule = malformedEntry
    ? { rule: malformedEntry.rule, action: `represent the path ${quoteText(malformedEntry.path)}, which is not UTF-8` }
    : findUnsupportedPolicyRule(plan);
  if (unsupportedRule) throw createUnenforceableError('seatbelt', unsupportedRule);
}

/** Throws UNENFORCEABLE with the name of the first rule that Seatbelt cannot enforce. */
export function compileProfile(fileRules: FileRules, inputs: ProfileInputs): Profile {
  assertEnforceable(fileRules);
  const { plan } = fileRules;
  const { privateDirectory, storeDirectory, sessionHomePath, generatedFiles, programs, proxyPort } = inputs;
  const grants = plan.grants.filter(({ source }) => source !== 'system');
  const getGrantPaths = (access: string): string[] =>
    grants.filter((grant) => grant.access === access).map(({ path }) => path);
  const sockets = grants.filter(({ source, path }) => source === 'socket' && !fileRules.getGuards(path, false).hide);
  const socketPaths = sockets.map(({ path }) => path);
  const links = plan.links.map(({ path }) => path);
  const privateDirectories = [privateDirectory, storeDirectory, sessionHomePath].filter((path) => path !== undefined);
  const privateHome = sessionHomePath ?? join(privateDirectory, 'home');

  const parameters = new Parameters();
  const readFilters = parameters.addSubpaths('READ', getGrantPaths('read'));
  const writeFilters = parameters.addSubpaths('WRITE', getGrantPaths('write'));
  const scratchFilters = parameters.addSubpaths('PRIVATE', privateDirectories);
  const nameRules = createNameRules(fileRules, privateDirectories);
  const compileLists = (lists: NamePattern[][]): { all: string[]; descendants: string[] } => {
    const compiledLists = lists.map((list) => compilePatternList(list, parameters));
    const descendants = [...new Set(compiledLists.flatMap((list) => list.descendants))];
    return { all: [...new Set(compiledLists.flatMap((list) => list.entries)), ...descendants], descendants };
  };
  const createFilters = (patterns: readonly NamePattern[], suffix: '$' | '/' = '$'): string[] =>
    parameters.addRegexes(createPathRegexes(patterns, suffix));
  const [hideFilters, hiddenReferences] = [compileLists(nameRules.hide), compileLists([nameRules.hiddenReferences])];
  const hiddenDescendants = [...hideFilters.descendants, ...hiddenReferences.descendants];
  const pinFilters = createFilters(nameRules.pins).map((filter) => requireAll(filter, requireNone([IS_REGULAR_FILE])));
  const isGuarded = fileRules.guardedRoots.length > 0;
  const grantFilters = [...readFilters, ...writeFilters, ...scratchFilters];

  const rules: Rule[] = [
    { allow: READ_OPS, filters: SYSTEM_PATHS.map(createBaselineFilter), reason: 'system directories' },
    { allow: READ_OPS, filters: readFilters, reason: 'filesystem.read, and the toolchains' },
    { allow: ALL_OPS, filters: writeFilters, reason: 'filesystem.write' },
    {
      deny: WRITE_OPS,
      filters: compileLists([nameRules.protectedReferences]).all,
      reason: 'reserved paths, the targets of protected symlinks, and the files that git settings refer to',
    },
    { deny: ALL_OPS, filters: hiddenReferences.all, reason: 'reserved paths, and the targets of hidden symlinks' },
    { allow: ALL_OPS, filters: scratchFilters, reason: 'the private directory' },
    { deny: WRITE_OPS, filters: compileLists(nameRules.protect).all, reason: 'filesystem.protect and protectGit' },
    { deny: ALL_OPS, filters: hideFilters.all, reason: 'filesystem.hide and hideUncommitted' },
    {
      deny: ALL_OPS,
      filters: [...nameRules.hide, nameRules.hiddenReferences].flatMap((list) => compileCopyFilters(list, parameters)),
      reason: "editors' copies of hidden files",
    },
    {
      deny: ALL_OPS,
      filters: parameters.addRegexes(isGuarded ? [ASCII_FOLDING_REGEX] : []),
      reason: 'APFS folds these characters to ASCII letters, so a name that contains one could alias a guarded name',
    },
    {
      allow: READ_OPS,
      filters: [...parameters.addSubpaths('PROGRAM', programs), ...parameters.addLiterals('GENERATED', generatedFiles)],
      reason: "Cordon's programs and generated files",
    },
    {
      allow: ['file-read-metadata'],
      filters: [
        ...listAncestors(SYSTEM_PATHS).map((path) => `(literal "${path}")`),
        ...parameters.addLiterals('ANCESTOR', [
          ...listAncestors([...grants.map(({ path }) => path), ...links, ...programs, ...privateDirectories]),
          ...links,
        ]),
        ...(isGuarded ? [requireAll(requireAny(grantFilters), requireNone(hiddenDescendants))] : []),
      ],
      reason: 'realpath() calls lstat() on each ancestor of a grant, and ls and git call lstat() on each hidden entry',
    },
    {
      deny: ['file-write-unlink'],
      filters: [
        ...parameters.addLiterals('PIN', [
          ...[...getGrantPaths('write'), ...privateDirectories, privateHome],
          ...listAncestors(generatedFiles).filter((path) => privateDirectories.some((root) => isWithin(path, root))),
        ]),
        ...pinFilters,
      ],
      reason: 'renaming one of these directories would replace a grant, or change the rules for its descendants',
    },
    {
      deny: ['file-write-create'],
      filters: [
        ...pinFilters.map((filter) =>
          requireAll(filter, requireNone(createFilters([{ roots: [privateHome], globs: ['*'], isNegated: true }]))),
        ),
        ...createFilters(nameRules.bareHeadFiles).map((filter) =>
          requireAll(filter, requireNone([IS_DIRECTORY, ...createFilters(nameRules.gitDirectories, '/')])),
        ),
      ],
      reason:
        'a rename to a pinned path outside the private home would change the rules for its descendants, and a new HEAD creates a repository',
    },
    {
      allow: ['network-outbound'],
      filters: parameters.addLiterals('SOCKET', socketPaths),
      reason: 'network.sockets',
    },
    {
      allow: ['network-bind', 'network-inbound', 'network-outbound'],
      filters: scratchFilters,
      reason: 'Unix sockets in the private directory belong to the job',
    },
    {
      allow: ['network-outbound'],
      // With `tcp` instead of `tcp4`, "localhost" includes ::1, where another program may listen on `proxyPort`.
      filters: proxyPort === undefined ? [] : [`(remote tcp4 "localhost:${proxyPort}")`],
      reason: 'the gateway, which enforces network.allow',
    },
  ];
  const text = formatProfile([...FIXED_RULES.opening, ...rules, ...FIXED_RULES.closing]);
  const profile = { text, parameters: parameters.values };
  const byteCount = Buffer.byteLength(getProfileArguments(profile).join(' '));
  if (byteCount <= MAX_PROFILE_BYTES) return profile;
  throw createUnenforceableError('seatbelt', {
    rule: 'filesystem',
    action: `load a profile of ${byteCount} bytes, because the limit is ${MAX_PROFILE_BYTES}`,
    workaround: 'Use fewer patterns and grants',
  });
}

/** Returns the arguments of sandbox-exec, except for the MARK and TERMINAL parameters, which the launcher adds. */
export const getProfileArguments = ({ text, parameters }: Profile): string[] => [
  ...['-p', text],
  ...Object.entries(parameters).map(([name, value]) => `-D${name}=${value}`),
];
