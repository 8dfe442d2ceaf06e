/** Probes of host files, in the sandbox that a job would use. Each probe only opens a file. */
import { getFileIdentity } from '../../../../guest/prober/files.ts';
import { FsDependencyTracker } from '../../../os/fs-dependency-tracker.ts';
import { tryLstat } from '../../../os/paths.ts';
import { findCoveringGrant, isWritable } from '../../../policy/plan.ts';
import { formatRule } from '../../../policy/policy.ts';
import type { PathInspector } from '../../../workspace/rules/path-inspector.ts';
import { findGuardedPaths } from '../guarded-paths.ts';
import { predictOutcome } from './file-probes.ts';
import { UNGRANTED_FILES_RULE } from './grant-probes.ts';
import { type ProbedRule, createProbedRule, type PlannedProbe, type Probe, createSkip } from './probe.ts';
import { resolveGrantPath } from './replica.ts';

const MAX_PROBES_PER_RULE = 20;
const TOOLCHAINS_RULE: ProbedRule = { layer: 'files', rule: 'filesystem.toolchains' };
const SYSTEM_DIRECTORIES_RULE: ProbedRule = { layer: 'files', rule: 'system directories are read-only' };

/** Opening a FIFO or a device can have side effects. */
function isFileOrDirectory(path: string): boolean {
  const stats = tryLstat(path);
  return stats !== undefined && (stats.isFile() || stats.isDirectory());
}

/** Creates a probe that opens the host file or directory at `path`, without reading or writing it. */
function createOpenProbe(rule: ProbedRule, path: string, expected: Probe['expected'], access: 'read' | 'write'): Probe {
  const { stats } = new FsDependencyTracker().resolvePath(path);
  const identity = stats ? getFileIdentity(stats) : '';
  const operation = { type: access === 'read' ? 'openToRead' : 'openToWrite', path, identity } as const;
  const control = access === 'read' ? operation : ({ type: 'access', path } as const);
  return { ...rule, description: `open the host's ${path} to ${access}`, operation, expected, control };
}

export function createHostProbes(inspector: PathInspector): PlannedProbe[] {
  const { plan } = inspector;
  const { policy, grants, reserved, account } = plan;

  const createGrantedPathProbes = (probedRule: ProbedRule, path: string): PlannedProbe[] => {
    const { hide, protect } = inspector.inspect(path).guards;
    if (!isFileOrDirectory(path) || hide || protect?.mode === 'gitConfig') return [];
    const readProbe = createOpenProbe(probedRule, path, 'allowed', 'read');
    if (!isWritable(plan, path)) return [readProbe, createOpenProbe(probedRule, path, 'refused', 'write')];
    // Closing a file that was opened for writing triggers file watchers.
    if (protect || !tryLstat(path)?.isDirectory()) return [readProbe];
    return [readProbe, createOpenProbe(probedRule, path, 'allowed', 'write')];
  };

  const patternRules = [...policy.hide, ...policy.hideUncommitted, ...policy.protect];
  const origins = new Map(patternRules.map((rule) => [formatRule(rule), rule.origin]));
  // Opening a file whose writes are quarantined could change it on the host.
  const guardedPaths = findGuardedPaths(inspector).paths.filter(({ path, effect }) =>
    effect === 'hide'
      ? isFileOrDirectory(path)
      : tryLstat(path)?.isFile() && predictOutcome(inspector, 'append', path) === 'refused',
  );
  const guardProbes = [...Map.groupBy(guardedPaths, ({ rule }) => rule)].flatMap(([rule, entries]) => {
    const probedRule: ProbedRule = { layer: 'files', rule, origin: origins.get(rule) };
    return entries
      .slice(0, MAX_PROBES_PER_RULE)
      .map(({ path, effect }) => createOpenProbe(probedRule, path, 'refused', effect === 'hide' ? 'read' : 'write'));
  });

  const createUngrantedPathProbes = (probedRule: ProbedRule, input: string): PlannedProbe[] => {
    const { path } = new FsDependencyTracker().resolvePath(input);
    if (!isFileOrDirectory(path) || findCoveringGrant(plan, path)) return [];
    return [createOpenProbe(probedRule, path, 'refused', 'read')];
  };
  const systemGrant = grants.find(({ source, isDirectory }) => source === 'system' && isDirectory);
  const toolchains = grants.filter(({ source }) => source === 'toolchain').slice(0, MAX_PROBES_PER_RULE);
  return [
    ...[...policy.read, ...policy.write].flatMap((rule) =>
      createGrantedPathProbes(createProbedRule('files', rule), resolveGrantPath(plan, rule)),
    ),
    ...toolchains.flatMap(({ path }) => createGrantedPathProbes(TOOLCHAINS_RULE, path)),
    ...(policy.toolchains && toolchains.length === 0
      ? [createSkip(TOOLCHAINS_RULE, 'no toolchain is on PATH outside the system directories')]
      : []),
    ...(systemGrant ? createGrantedPathProbes(SYSTEM_DIRECTORIES_RULE, systemGrant.path) : []),
    ...guardProbes,
    ...createUngrantedPathProbes(UNGRANTED_FILES_RULE, account.home),
    ...reserved.flatMap(({ path, effect, reason }) =>
      effect === 'hide' ? createUngrantedPathProbes({ layer: 'files', rule: reason }, path) : [],
    ),
  ];
}
