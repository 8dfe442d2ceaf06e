import { basename, dirname, join } from 'node:path';
import type { FsDependencyTracker, ResolvedPath } from '../../os/fs-dependency-tracker.ts';
import { isWithin } from '../../os/paths.ts';
import { parseConfig, getSettingValues } from './config.ts';

/** Resolves `path` relative to `directory`. As in git, `..` applies after symlinks are resolved. */
export const resolveRelativePath = (directory: string, path: string, tracker: FsDependencyTracker): ResolvedPath =>
  tracker.resolvePath(path.startsWith('/') ? path : `${directory}/${path}`);

/** Resolves the path that follows `prefix` in a one-line file such as `commondir`. */
export function resolvePointerFile(file: string, tracker: FsDependencyTracker, prefix = ''): ResolvedPath | undefined {
  const text = tracker.readText(file)?.replace(/[\r\n]+$/, '');
  return text?.startsWith(prefix) ? resolveRelativePath(dirname(file), text.slice(prefix.length), tracker) : undefined;
}

/** Returns the git directory of the checkout at `directory`. `.git` may be a directory, a symlink or a gitfile. */
export function findGitDirectory(directory: string, tracker: FsDependencyTracker): ResolvedPath | undefined {
  const dotGit = tracker.resolvePath(join(directory, '.git'));
  if (!dotGit.stats) return undefined;
  return dotGit.stats.isFile() ? resolvePointerFile(join(directory, '.git'), tracker, 'gitdir: ') : dotGit;
}

/** Returns true if `directory` has the entries by which git detects a repository, regardless of its name. */
export function isGitDirectory(directory: string, tracker: FsDependencyTracker): boolean {
  const hasEntry = (name: string): boolean => tracker.statPath(join(directory, name)) !== undefined;
  return hasEntry('HEAD') && (hasEntry('commondir') || (hasEntry('objects') && hasEntry('refs')));
}

/** Whether `gitDirectory` has the location of a linked worktree's git directory. */
export const isWorktreeDirectory = (gitDirectory: string): boolean => basename(dirname(gitDirectory)) === 'worktrees';

/**
 * Returns the external repository of a `workspace` that is a linked worktree or a submodule. A job may have written the
 * gitfile, so the repository's `gitdir` file or `core.worktree` must also refer to `workspace`.
 */
export function findSharedRepository(workspace: string, tracker: FsDependencyTracker): ResolvedPath | undefined {
  const gitDirectory = findGitDirectory(workspace, tracker);
  if (!gitDirectory?.stats?.isDirectory() || isWithin(gitDirectory.path, workspace)) return undefined;

  if (isWorktreeDirectory(gitDirectory.path)) {
    const commonDirectory = tracker.resolvePath(dirname(dirname(gitDirectory.path)));
    const gitfilePath = resolvePointerFile(join(gitDirectory.path, 'gitdir'), tracker)?.path;
    if (gitfilePath === join(workspace, '.git') && isGitDirectory(commonDirectory.path, tracker))
      return { ...commonDirectory, links: gitDirectory.links };
  }
  const { settings } = parseConfig(tracker.readText(join(gitDirectory.path, 'config')) ?? '');
  const worktree = getSettingValues(settings, 'core.worktree').at(-1);
  if (!worktree) return undefined;
  return resolveRelativePath(gitDirectory.path, worktree, tracker).path === workspace ? gitDirectory : undefined;
}
