// Folds the changes in a git-ignored directory, such as node_modules, into one entry for review.
import { join, relative } from 'node:path';
import { ignoreError } from '../../common/protocol/refusal.ts';
import type { Change } from '../../common/protocol/results.ts';
import { getAncestors, tryLstat } from '../../os/paths.ts';
import { readFile } from '../git/files.ts';
import { readIndex } from '../git/index-file.ts';
import { Repository } from '../git/repository.ts';
import { type ChangeCheck, runFilter } from './change-filtering.ts';
import type { Difference, Layers } from './compare.ts';
import { ConcurrentModificationError } from './content.ts';
import { isDirectory } from './entry.ts';
import { IgnoreRules, MAX_IGNORE_FILE_BYTES } from './ignore-rules.ts';
import { findEnclosingPath, findRepository, formatPath, getParentPath, joinPath, parsePath } from './paths.ts';
import type { Path } from './paths.ts';
import { type StageRoots, toUpperPath } from './roots.ts';
import { getPathsWithAncestors, isImpliedByDescendants, listChanges } from './selection.ts';

export interface FoldedDirectory {
  path: Path;
  kind: Change['kind'];
  /** The number of changes that the directory's entry replaces. */
  count: number;
}

export interface FoldingOptions {
  roots: StageRoots;
  upperDirectory: string;
  filter: ChangeCheck;
  /** These directories are not folded, and neither are their ancestors and descendants. */
  expandedPaths?: readonly Path[];
}

/** Returns the paths in the host's index and in the staged index, or undefined if they cannot be determined. */
function readTrackedPaths({ roots, upperDirectory }: FoldingOptions, checkout: string | undefined) {
  const { root, repository } = roots;
  const hostDirectory = checkout && Repository.open(checkout)?.gitDirectory;
  if (checkout !== undefined && !hostDirectory) return undefined;
  const trackedPaths = new Set<Path>();
  const stagedDirectory = repository && hostDirectory && toUpperPath(roots, upperDirectory, hostDirectory);
  const sources = [{ gitDirectory: stagedDirectory ?? join(upperDirectory, '.git'), prefix: '' }];
  if (checkout && hostDirectory)
    sources.push({ gitDirectory: hostDirectory, prefix: checkout === root ? '' : `${relative(checkout, root)}/` });
  for (const { gitDirectory, prefix } of sources) {
    const index = readIndex(gitDirectory);
    if (!index && tryLstat(join(gitDirectory, 'index'))) return undefined;
    // The name of a directory in a sparse index ends with a slash.
    for (const { path } of index?.entries ?? [])
      if (path.startsWith(prefix)) trackedPaths.add(parsePath(path.slice(prefix.length).replace(/\/$/, '')));
  }
  return trackedPaths;
}

function readExcludeText(root: string): string {
  const commonDirectory = Repository.open(root)?.commonDirectory;
  const readText = (): string | undefined =>
    commonDirectory && readFile(join(commonDirectory, 'info/exclude'), MAX_IGNORE_FILE_BYTES)?.toString();
  return ignoreError(readText) ?? '';
}

/** Returns the ancestors of `differences` that git ignores, except those in a nested checkout, which has its own index. */
async function findIgnoredDirectories({ host }: Layers, differences: Difference[], root: string): Promise<Set<Path>> {
  const rules = new IgnoreRules(host, readExcludeText(root));
  const [ignoredDirectories, checkouts] = [new Set<Path>(), new Set<Path>()];
  const directories = getPathsWithAncestors(differences.map(({ path }) => ({ path: getParentPath(path) })));
  for (const directory of [...directories].sort()) {
    await host.yieldIfDue();
    if (findRepository(directory) !== undefined || findEnclosingPath(directory, checkouts) !== undefined) continue;
    if (host.lstat(joinPath(directory, '.git'))) checkouts.add(directory);
    else if (ignoredDirectories.has(getParentPath(directory)) || (await rules.isDirectoryIgnored(directory)))
      ignoredDirectories.add(directory);
  }
  for (const path of getPathsWithAncestors([...checkouts].map((checkout) => ({ path: checkout }))))
    ignoredDirectories.delete(path);
  return ignoredDirectories;
}

function isGuardedChange({ upper }: Layers, difference: Difference, filter: ChangeCheck): boolean {
  try {
    return findRepository(difference.path) !== undefined || runFilter(upper, difference, filter) !== undefined;
  } catch (error) {
    // A job is writing the file, so it cannot be checked.
    if (error instanceof ConcurrentModificationError) return true;
    throw error;
  }
}

/** Returns the outermost ignored directories that contain several changes, none of them tracked or protected. */
export async function findFoldedDirectories(
  layers: Layers,
  differences: Difference[],
  options: FoldingOptions,
): Promise<Map<Path, FoldedDirectory>> {
  const { roots, filter, expandedPaths = [] } = options;
  const { root } = roots;
  const foldedDirectories = new Map<Path, FoldedDirectory>();
  const candidates = await findIgnoredDirectories(layers, differences, root);
  const checkout = [root, ...getAncestors(root)].find((directory) => tryLstat(join(directory, '.git')));
  const trackedPaths = candidates.size > 0 ? readTrackedPaths(options, checkout) : undefined;
  if (!trackedPaths) return foldedDirectories;

  const expandedRoots = new Set(expandedPaths.filter((path) => candidates.has(path)));
  const ignoredDifferences = differences.filter(
    ({ path }) =>
      findEnclosingPath(path, candidates) !== undefined && findEnclosingPath(path, expandedRoots) === undefined,
  );
  const visiblePaths = expandedPaths.map((path) => ({ path }));
  for (const difference of ignoredDifferences) {
    await layers.upper.yieldIfDue();
    const { path, before, after } = difference;
    const replacesDirectory = candidates.has(path) && [before, after].some((entry) => entry && !isDirectory(entry));
    const isTracked = findEnclosingPath(path, trackedPaths) !== undefined;
    if (replacesDirectory || isTracked || isGuardedChange(layers, difference, filter)) visiblePaths.push({ path });
  }
  for (const path of getPathsWithAncestors(visiblePaths)) candidates.delete(path);

  const kinds = new Map<Path, Change['kind']>();
  for (const difference of ignoredDifferences) {
    const { path, before, after } = difference;
    if (candidates.has(path) && !(before && after)) kinds.set(path, after ? 'added' : 'deleted');
    let directory = findEnclosingPath(path, candidates);
    if (directory === undefined || isImpliedByDescendants(difference)) continue;
    while (candidates.has(getParentPath(directory))) directory = getParentPath(directory);
    foldedDirectories.getOrInsert(directory, { path: directory, kind: kinds.get(directory) ?? 'modified', count: 0 })
      .count++;
  }
  return new Map([...foldedDirectories].filter(([, { count }]) => count > 1));
}

export function listFoldedChanges(
  differences: Difference[],
  foldedDirectories: ReadonlyMap<Path, FoldedDirectory>,
): Change[] {
  const changes = listChanges(
    differences.filter(({ path }) => findEnclosingPath(path, foldedDirectories) === undefined),
  );
  for (const { path, kind, count } of foldedDirectories.values()) changes.push({ path: formatPath(path), kind, count });
  return changes.sort((a, b) => (parsePath(a.path) < parsePath(b.path) ? -1 : 1));
}
