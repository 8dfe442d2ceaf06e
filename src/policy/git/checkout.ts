/** Finds the checkout that contains a workspace, and the parts of it that jobs may access. */
import { join, relative, resolve } from 'node:path';
import { isMac } from '../../common/platform.ts';
import type { FsDependencyTracker, ResolvedPath } from '../../os/fs-dependency-tracker.ts';
import { getAncestors, isWithin } from '../../os/paths.ts';
import { BASELINE } from '../baselines.ts';
import { containsSystemFiles, isSandboxInternalPath } from '../system-grants.ts';
import { findAlternates, getAlternateCheckout } from './alternates.ts';
import { findGitDirectory, findSharedRepository, isGitDirectory } from './repository.ts';
import { isSeparateGitDirectory } from './separate-git-directory.ts';

export interface CheckoutSearch {
  readonly workspace: ResolvedPath;
  /** The real paths of the user's home directories. */
  readonly homePaths: readonly string[];
  /** If set, a new grant must be in one of these directories. */
  readonly allowedRoots: readonly string[] | undefined;
  /** If false, only the repository of a workspace that is a linked worktree or a submodule is found. */
  readonly searchesParents: boolean;
}

export interface CheckoutLayout {
  /** Set if the workspace is a subdirectory of this checkout. */
  readonly checkout?: ResolvedPath | undefined;
  /** The common git directory, if it is outside the workspace. */
  readonly repository?: ResolvedPath | undefined;
}

/** Every application keeps files in these, so a repository of one is a dotfiles repository. */
const APPLICATION_DIRECTORIES = ['.config', '.local/share', '.local/state', '.cache'];
const WORLD_WRITABLE_MODE = 0o002;
/** An installed package is no part of the checkout that contains it. */
const INSTALLED_PACKAGE_PATTERN = /(?:^|\/)(?:node_modules|site-packages)(?:\/|$)/;

const isInAllowedRoot = (path: string, { allowedRoots }: CheckoutSearch): boolean =>
  allowedRoots?.some((root) => isWithin(path, resolve(root))) ?? true;

function isGrantable({ path, stats }: ResolvedPath, search: CheckoutSearch): boolean {
  const { workspace, homePaths } = search;
  return (
    stats?.isDirectory() === true &&
    stats.uid === workspace.stats?.uid &&
    !(stats.mode & WORLD_WRITABLE_MODE) &&
    ![...homePaths, ...BASELINE.system.scratch].some((directory) => isWithin(directory, path)) &&
    !containsSystemFiles(path) &&
    !isSandboxInternalPath(path) &&
    isInAllowedRoot(path, search)
  );
}

/** Returns the alternates of the repository in `commonDirectory` whose staged secrets can be hidden. */
export const findGrantableAlternates = (
  commonDirectory: string,
  search: CheckoutSearch,
  tracker: FsDependencyTracker,
): ResolvedPath[] =>
  findAlternates(commonDirectory, tracker).filter(
    (directory) =>
      isGrantable(directory, search) &&
      (getAlternateCheckout(directory.path) ?? !tracker.resolvePath(`${directory.path}/../index`).stats),
  );

export function findCheckoutLayout(search: CheckoutSearch, tracker: FsDependencyTracker): CheckoutLayout {
  const { workspace, homePaths, searchesParents } = search;
  const canGrant = (directory: ResolvedPath): boolean => isGrantable(directory, search);

  /** A job with a wider workspace may have written `.git`, so an external git directory is verified. */
  const findRepository = (checkout: string): ResolvedPath | undefined => {
    const gitDirectory = findGitDirectory(checkout, tracker);
    if (!gitDirectory || isWithin(checkout, gitDirectory.path) || !isGitDirectory(gitDirectory.path, tracker))
      return undefined;
    const isInCheckout = isWithin(gitDirectory.path, checkout);
    const sharedRepository = isInCheckout ? undefined : findSharedRepository(checkout, tracker);
    if (sharedRepository || tracker.statPath(join(gitDirectory.path, 'commondir'))) return sharedRepository;
    return isInCheckout || isSeparateGitDirectory(gitDirectory.path, checkout, tracker) ? gitDirectory : undefined;
  };

  if (tracker.statPath(join(workspace.path, '.git'))) {
    const sharedRepository = findSharedRepository(workspace.path, tracker);
    if (sharedRepository && isInAllowedRoot(sharedRepository.path, search)) return { repository: sharedRepository };
    if (sharedRepository || !searchesParents) return {};
    const repository = findRepository(workspace.path);
    return repository && !isWithin(repository.path, workspace.path) && canGrant(repository) ? { repository } : {};
  }
  // Seatbelt cannot stop git from updating only the workspace's part of the working tree.
  if (!searchesParents || isMac) return {};

  for (const directory of getAncestors(workspace.path)) {
    const checkout = tracker.resolvePath(directory);
    // git's search also ends at a file system boundary.
    if (!canGrant(checkout) || checkout.stats?.dev !== workspace.stats?.dev) return {};
    const dotGitStats = tracker.statPath(join(directory, '.git'));
    if (!dotGitStats) continue;
    const applicationPaths = homePaths.flatMap((home) => APPLICATION_DIRECTORIES.map((name) => join(home, name)));
    if (applicationPaths.some((path) => isWithin(tracker.resolvePath(path).path, directory))) return {};
    const repository = dotGitStats.uid === checkout.stats?.uid ? findRepository(directory) : undefined;
    if (!repository || !canGrant(repository) || isWithin(repository.path, workspace.path)) return {};
    const isInRepository = isWithin(workspace.path, repository.path) && !isWithin(directory, repository.path);
    return isInRepository || INSTALLED_PACKAGE_PATTERN.test(relative(directory, workspace.path))
      ? {}
      : { checkout, repository };
  }
  return {};
}
