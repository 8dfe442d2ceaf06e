/** Computes the minimal policy addition that allows a set of denied accesses. */
import type { Addition, Denial } from '../../common/protocol/results.ts';
import { isWithin } from '../../os/paths.ts';
import { parseTarget } from '../../policy/network/destination.ts';
import { formatAllowEntry } from '../../policy/network/rules.ts';
import { findCoveringGrant, isWritable, type Plan } from '../../policy/plan.ts';
import { isSandboxInternalPath } from '../../policy/system-grants.ts';
import { formatGrantEntry, truncateAtWildcard } from '../../workspace/rules/grant-denials.ts';
import { isSecret } from '../../workspace/rules/decide-access.ts';
import { getExceptionPattern } from '../../workspace/rules/guard.ts';
import type { PathInspector } from '../../workspace/rules/path-inspector.ts';

/** A denial, with the path that must be granted to allow it. */
export interface RequiredGrant extends Denial {
  readonly grantPath: string;
}

type RequiredGrants = readonly RequiredGrant[];
type FilesystemAddition = Addition['filesystem'];

const sortUniqueEntries = (entries: readonly string[]): string[] => [...new Set(entries)].sort();

const getOutermostPaths = (paths: readonly string[], coveringPaths: readonly string[] = []): string[] =>
  sortUniqueEntries(paths).filter(
    (path) =>
      !paths.some((ancestor) => ancestor !== path && isWithin(path, ancestor)) &&
      !coveringPaths.some((ancestor) => isWithin(path, ancestor)),
  );

function omitEmptyLists<T>(lists: Record<string, T[]>): Record<string, T[]> | undefined {
  const entries = Object.entries(lists).filter(([, list]) => list.length > 0);
  return entries.length > 0 ? Object.fromEntries(entries) : undefined;
}

function computeFilesystemAddition(plan: Plan, inspector: PathInspector, grants: RequiredGrants): FilesystemAddition {
  const isReserved = ({ kind, target }: RequiredGrant): boolean =>
    plan.reserved.some(({ path, effect }) => isWithin(target, path) && (effect === 'hide' || kind === 'write'));
  const isFixedRule = ({ rule }: RequiredGrant): boolean => !rule.startsWith('filesystem.');
  const allowableGrants = grants.filter((grant) => !isReserved(grant) && !isFixedRule(grant));
  const writeGrants = allowableGrants.filter(({ kind }) => kind === 'write');
  const getGrantablePaths = (candidates: RequiredGrants): string[] =>
    candidates
      .map(({ grantPath }) => truncateAtWildcard(grantPath))
      .filter((path) => !isSandboxInternalPath(path) && !isWithin(plan.account.home, path));

  const getExceptions = (key: 'hide' | 'protect', denials: RequiredGrants): string[] =>
    denials.flatMap(({ target }) => {
      // Outside the grants, only patterns are checked, so that the result does not disclose which host files exist.
      const state = findCoveringGrant(plan, target) && inspector.inspect(target);
      const guard = (state?.guards ?? inspector.rules.getGuards(target, true))[key];
      const isPublic = key === 'hide' && state !== undefined && !isSecret(state);
      return guard && !guard.isReserved && !isPublic ? getExceptionPattern(plan, guard.path) : [];
    });

  const unwritableGrants = writeGrants.filter(({ target }) => !isWritable(plan, target));
  const writePaths = getOutermostPaths(getGrantablePaths(unwritableGrants));
  const readGrants = allowableGrants.filter(({ rule }) => rule === 'filesystem.read');
  const readPaths = getOutermostPaths(getGrantablePaths(readGrants), writePaths);
  return omitEmptyLists({
    read: sortUniqueEntries(readPaths.map((path) => formatGrantEntry(plan, path))),
    write: sortUniqueEntries(writePaths.map((path) => formatGrantEntry(plan, path))),
    hide: sortUniqueEntries(getExceptions('hide', allowableGrants)),
    protect: sortUniqueEntries(getExceptions('protect', writeGrants)),
  });
}

/** Omits denials that no added entry can allow: a `deny` entry, a limit, or the daemon's own files. */
export function computePolicyAddition(
  plan: Plan,
  inspector: PathInspector,
  grants: RequiredGrants,
): Addition | undefined {
  const getTargets = (name: string): string[] => grants.filter(({ rule }) => rule === name).map(({ target }) => target);
  const filesystem = computeFilesystemAddition(plan, inspector, grants);
  const networkTargets = getTargets('network.allow').flatMap((text) => parseTarget(text, 443) ?? []);
  const network = omitEmptyLists({
    allow: sortUniqueEntries(networkTargets.map(formatAllowEntry)),
    sockets: sortUniqueEntries(getTargets('network.sockets').map((path) => formatGrantEntry(plan, path))),
  });
  return (filesystem ?? network) && { ...(filesystem && { filesystem }), ...(network && { network }) };
}
