/** Guards the worktrees of the workspace's repository that the policy does not grant. */
import { join } from 'node:path';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { getAncestors, isWithin } from '../../os/paths.ts';
import { withFsCredentials } from '../../os/user-account.ts';
import { isWorktreeDirectory, resolvePointerFile } from '../../policy/git/repository.ts';
import { findCoveringGrant, type Plan } from '../../policy/plan.ts';
import { canContainWorktree, type GitLayoutHost, locateInGitDirectory, pathExists } from './git-layout.ts';
import type { HideGuard } from './guard.ts';

/** Returns the guard of `path` if it is in a worktree inside the shared repository, which is granted only for git's files. */
export function findWorktreeGuard(path: string, layout: GitLayoutHost): HideGuard | undefined {
  const root = layout.sharedDirectories.find((directory) => isWithin(path, directory));
  if (root === undefined || path === root || (layout.nestedWorkspace && isWithin(path, layout.nestedWorkspace)))
    return undefined;
  const checkout = [path, ...getAncestors(path, root)].findLast((directory) => pathExists(join(directory, '.git')));
  const location = checkout && locateInGitDirectory(checkout, layout);
  return location && canContainWorktree(location, layout)
    ? { mode: 'always', rule: 'another worktree', path: checkout, isReserved: true }
    : undefined;
}

/**
 * Whether `path` is the index, the HEAD or other state of a worktree that exists on the host and is not visible to jobs.
 * `git gc` and `git worktree prune` would remove it as stale.
 */
export function isInvisibleWorktreeState(plan: Plan, path: string, layout: GitLayoutHost): boolean {
  const { gitDirectory } = locateInGitDirectory(path, layout) ?? {};
  if (!gitDirectory || !isWorktreeDirectory(gitDirectory) || path.endsWith('.lock')) return false;
  const gitfile = withFsCredentials(plan.account, () =>
    resolvePointerFile(join(gitDirectory, 'gitdir'), new FsDependencyTracker()),
  );
  if (gitDirectory === plan.checkout?.gitDirectory) return false;
  return gitfile?.stats !== undefined && findCoveringGrant(plan, gitfile.path)?.source !== 'policy';
}
