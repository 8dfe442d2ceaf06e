import { join } from 'node:path';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { isWritable } from '../../policy/plan.ts';
import { isSecret } from '../../workspace/rules/decide-access.ts';
import type { PathInspector } from '../../workspace/rules/path-inspector.ts';

export const MAX_WALKED_ENTRIES = 20_000;

export interface GuardedPaths {
  readonly paths: readonly { path: string; effect: 'hide' | 'protect'; rule: string }[];
  /** True if the walk stopped at MAX_WALKED_ENTRIES. */
  readonly isTruncated: boolean;
}

/** Lists the existing paths that a rule hides or protects, breadth first. Enforcement does not depend on this list. */
export function findGuardedPaths(inspector: PathInspector): GuardedPaths {
  const { plan, rules } = inspector;
  const paths: GuardedPaths['paths'][number][] = [];
  const queue = rules.guardedRoots.map((path) => ({ path, isInProtected: false }));
  let isTruncated = false;
  for (const { path, isInProtected } of queue) {
    if (path.endsWith('/.git') || rules.guardedRoots.includes(path)) inspector.refresh(path);
    const state = inspector.inspect(path);
    const { hide, protect } = state.guards;
    if (hide && isSecret(state)) {
      paths.push({ path, effect: 'hide', rule: hide.rule });
      continue;
    }
    if (protect && !isInProtected && isWritable(plan, path))
      paths.push({ path, effect: 'protect', rule: protect.rule });
    const names = state.type === 'directory' ? new FsDependencyTracker().listNames(path).toSorted() : [];
    const remainingCount = MAX_WALKED_ENTRIES - queue.length;
    isTruncated ||= names.length > remainingCount;
    for (const name of names.slice(0, remainingCount))
      queue.push({ path: join(path, name), isInProtected: protect !== undefined });
  }
  return { paths, isTruncated };
}
