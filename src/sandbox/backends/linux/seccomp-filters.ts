/** Compiles sandbox-profiles/baselines/seccomp.yaml. */
import { constants } from 'node:os';
import { SCMP_ACT, type Architecture, type FilterRule, Libseccomp } from '../../../os/ffi/seccomp.ts';
import { BASELINE } from '../../../policy/baselines.ts';
import type { Plan } from '../../../policy/plan.ts';
import { prefixWithCount, type Field } from '../../launcher/frames.ts';
import { MIN_ABI } from './rulesets.ts';

const { allow, reported, refuse, refuseForRoot, launcherOnly, job } = BASELINE.seccomp;
const { ENOSYS, EPERM } = constants.errno;

const createFilterRules = (groups: typeof allow, action: number): FilterRule[] =>
  groups.flatMap(({ syscalls, when }) => syscalls.map((syscall) => ({ syscall, action, conditions: when })));

/** Determines which of the `job` rules apply to a backend. */
export interface KernelFeatures {
  /** The Landlock ABI version, or 0. */
  readonly abi: number;
  /** True if the sandbox shares the host's root directory. */
  readonly sharesHostRoot: boolean;
  readonly hasNamespaces: boolean;
}

/** Selects the system calls that the broker receives. Each level includes those of the previous level. */
export type FileRuleLevel = 'none' | 'guarded' | 'readOnly';

export const getFileRuleLevel = ({ policy }: Plan, isGuarded: boolean): FileRuleLevel =>
  !isGuarded
    ? 'none'
    : policy.protect.some(({ quarantinesWrites, value }) => !quarantinesWrites && !value.startsWith('!'))
      ? 'readOnly'
      : 'guarded';

export function selectJobRules(
  { abi, sharesHostRoot, hasNamespaces }: KernelFeatures,
  level: FileRuleLevel,
  architecture: string,
): typeof job {
  const conditions = {
    always: true,
    fileRules: level !== 'none',
    readOnlyRules: level === 'readOnly',
    hostFiles: sharesHostRoot,
    noNamespaces: !hasNamespaces,
    noTruncate: sharesHostRoot && abi < MIN_ABI.truncate,
    noUnixSockets: abi < MIN_ABI.unixSockets,
  };
  return job.filter(
    (rule) => (rule.architecture ?? architecture) === architecture && rule.where.some((name) => conditions[name]),
  );
}

/** The kernel runs all of a process's filters, and applies the most restrictive action. */
export interface Filters {
  /** For the launcher and all its descendants. */
  readonly allowList: Buffer;
  readonly denyList: Buffer;
  readonly rootDenyList: Buffer;
  /** For each command: the filter that fails calls, and the one that sends calls to the broker. */
  getJobFilters(level: FileRuleLevel): readonly Buffer[];
}

export function compileFilters(architecture: Architecture, features: KernelFeatures): Filters {
  const library = new Libseccomp();
  const compileExceptions = (rules: FilterRule[]): Buffer => library.compileFilter(architecture, SCMP_ACT.allow, rules);
  const compileJobFilters = (level: FileRuleLevel): Buffer[] => {
    const groups = selectJobRules(features, level, architecture);
    const errnoRules = groups.flatMap(({ answer, ...group }) =>
      answer === 'broker'
        ? []
        : createFilterRules([group], SCMP_ACT.fail(answer === 'success' ? 0 : constants.errno[answer])),
    );
    const brokeredGroups = groups.filter(({ answer }) => answer === 'broker');
    return [
      compileExceptions([...createFilterRules(launcherOnly, SCMP_ACT.fail(ENOSYS)), ...errnoRules]),
      compileExceptions(createFilterRules([...brokeredGroups, ...reported], SCMP_ACT.notify)),
    ];
  };
  const jobFilters = new Map<FileRuleLevel, Buffer[]>();
  return {
    allowList: library.compileFilter(architecture, SCMP_ACT.fail(ENOSYS), [
      ...createFilterRules(allow, SCMP_ACT.allow),
      // An errno would take precedence over the broker's filter. This filter has no listener, so it allows nothing.
      ...createFilterRules(reported, SCMP_ACT.notify),
    ]),
    denyList: compileExceptions(createFilterRules(refuse, SCMP_ACT.fail(EPERM))),
    rootDenyList: compileExceptions(createFilterRules([...refuse, ...refuseForRoot], SCMP_ACT.fail(EPERM))),
    getJobFilters: (level) => jobFilters.getOrInsertComputed(level, compileJobFilters),
  };
}

/** Encodes the filters of a `confine` request, for a launcher that has no seccomp filter yet. */
export const encodeLauncherFilters = ({ allowList, denyList, rootDenyList }: Filters, { account }: Plan): Field[] =>
  prefixWithCount([allowList, account.uid === 0 ? rootDenyList : denyList]);
