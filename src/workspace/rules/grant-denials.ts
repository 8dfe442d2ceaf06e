import { dirname } from 'node:path';
import type { Denial } from '../../common/protocol/results.ts';
import { isWithin, tryLstat } from '../../os/paths.ts';
import { BASELINE, matchesPathList } from '../../policy/baselines.ts';
import { getMountPointParents } from '../../policy/mount-point-parents.ts';
import { findCoveringGrant, isWritable, type Plan } from '../../policy/plan.ts';
import { isInPlace, type Observation, wouldChangePath } from './observation.ts';

export function isScratchPath(plan: Plan, path: string): boolean {
  const innermostDirectory = [...plan.scratch, ...getMountPointParents(plan)]
    .filter((directory) => isWithin(path, directory))
    .reduce((a, b) => (b.length > a.length ? b : a), '');
  return !findCoveringGrant(plan, path) && plan.scratch.includes(innermostDirectory);
}

/** A grant cannot contain "*", so `path` is truncated before the first component that has one. */
export const truncateAtWildcard = (path: string): string => path.replace(/\/[^/]*\*.*/s, '') || '/';

/** Formats `path` as a grant entry of a policy. */
export function formatGrantEntry({ workspace }: Plan, path: string): string {
  const grantPath = truncateAtWildcard(path);
  return workspace && isWithin(grantPath, workspace.path)
    ? `$WORKSPACE${grantPath.slice(workspace.path.length)}`
    : grantPath;
}

/** Returns `path` if `inPlace`, else its parent directory, unless that is the home directory or one of its ancestors. */
export const getPathToGrant = (plan: Plan, path: string, inPlace: boolean): string =>
  inPlace || isWithin(plan.account.home, dirname(path)) ? path : dirname(path);

export const NOT_GRANTED_HINT = 'No grant covers it.';

/** Creates the denial for a `path` that no grant lets the job read or write. */
export function createNotGrantedDenial(
  plan: Plan,
  kind: 'read' | 'write',
  path: string,
  inPlace = tryLstat(path) !== undefined,
): Denial {
  const policyLine = `filesystem: { ${kind}: [${JSON.stringify(formatGrantEntry(plan, getPathToGrant(plan, path, inPlace)))}] }`;
  const isHostScratch = BASELINE.system.scratch.some(
    (directory) => dirname(path) === directory && !plan.scratch.includes(directory),
  );
  return {
    kind,
    target: path,
    rule: `filesystem.${kind}`,
    hint: `${NOT_GRANTED_HINT}${isHostScratch ? ' Under this backend, create temporary files with mktemp.' : ''} To allow it, add to the policy: ${policyLine}`,
  };
}

const isHarmlessWrite = (plan: Plan, path: string): boolean =>
  ['/dev', '/proc'].some((directory) => isWithin(path, directory)) || matchesPathList('harmlessWrites', plan, path);

/** For a call on the redirected `path` that the broker could not restart. */
export const createUntraceableDenial = (path: string): Denial => ({
  kind: 'read',
  target: path,
  rule: 'backend',
  hint: 'This backend needs ptrace to execute or enter this path, and the process is already traced or the host forbids ptrace. Use a path in the workspace or in $HOME.',
});

export const createSocketDenial = (path: string): Denial => ({
  kind: 'network',
  target: path,
  rule: 'network.sockets',
  hint: `It is a host socket. To allow it, add to the policy: network: { sockets: [${JSON.stringify(path)}] }`,
});

/**
 * Returns the denial for a failed write, if a missing grant caused it. Unless `canInspectHost`, the result does not
 * depend on which files exist outside the grants.
 */
export function findWriteDenial(plan: Plan, observation: Observation, canInspectHost: boolean): Denial | undefined {
  const { path, state } = observation;
  const scriptDenial = plan.denialsByMarker.get(path);
  if (scriptDenial) return scriptDenial;
  if (
    !wouldChangePath(observation) ||
    isWritable(plan, path) ||
    isScratchPath(plan, path) ||
    isHarmlessWrite(plan, path)
  )
    return undefined;
  const canInspect = canInspectHost || findCoveringGrant(plan, path) !== undefined;
  if (canInspect && state === 'parentMissing' && !tryLstat(dirname(path))) return undefined;
  const inPlace = canInspect && isInPlace(observation) && tryLstat(path) !== undefined;
  return createNotGrantedDenial(plan, 'write', path, inPlace);
}
