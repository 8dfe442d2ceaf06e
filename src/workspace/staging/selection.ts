// Converts differences to user-visible changes, and selects differences by the paths in a request.
import { relative, resolve } from 'node:path';
import { Refusal } from '../../common/protocol/refusal.ts';
import type { Change } from '../../common/protocol/results.ts';
import type { Difference } from './compare.ts';
import { isDirectory } from './entry.ts';
import { findEnclosingPath, findRepository, formatPath, getParentPath, parsePath, quotePath } from './paths.ts';
import type { Path } from './paths.ts';

/** Returns the entry that a difference replaces: `before` or, for a deletion without one, `hostEntry`. */
const getReplacedEntry = ({ before, after, hostEntry }: Difference) => before ?? (after ? undefined : hostEntry);

/** Whether the sandbox has removed a directory, or replaced it with another type. */
export const isDirectoryRemoval = (difference: Difference): boolean =>
  isDirectory(getReplacedEntry(difference)) && !isDirectory(difference.after);

export const isDirectoryCreation = ({ before, after }: Difference): boolean =>
  isDirectory(after) && !isDirectory(before);

/** True for a directory that is added or deleted with its descendants, and is not listed as a separate change. */
export const isImpliedByDescendants = (difference: Difference): boolean =>
  difference.hasChangedDescendants &&
  (difference.after ? isDirectoryCreation(difference) && !difference.before : isDirectoryRemoval(difference));

function getChangeKind(difference: Difference): Change['kind'] {
  if (!difference.after) return 'deleted';
  if (!difference.before) return 'added';
  if (difference.hasChangedDescendants && isDirectoryRemoval(difference)) return 'added';
  return difference.hasChangedDescendants && isDirectoryCreation(difference) ? 'deleted' : 'modified';
}

export function listChanges(differences: Difference[]): Change[] {
  const kinds = new Map<Path, Change['kind']>();
  for (const difference of differences) {
    const { path, before, after } = difference;
    const repository = findRepository(path);
    if (repository === path) kinds.set(path, before && after ? 'modified' : getChangeKind(difference));
    else if (repository !== undefined) kinds.set(repository, kinds.get(repository) ?? 'modified');
    else if (!isImpliedByDescendants(difference)) kinds.set(path, getChangeKind(difference));
  }
  return [...kinds].sort(([a], [b]) => (a < b ? -1 : 1)).map(([path, kind]) => ({ path: formatPath(path), kind }));
}

/** Returns the differences at or beneath `names`, or all if `names` is undefined. */
export function selectDifferences(changes: Difference[], workspace: string, names?: readonly string[]): Difference[] {
  if (!names) return changes;
  const requestedPaths = new Set(names.map((name) => resolveSelectedPath(workspace, name)));
  const selection = changes.filter(({ path }) => findEnclosingPath(path, requestedPaths) !== undefined);
  const matchedPaths = getPathsWithAncestors(selection).add('');
  for (const path of requestedPaths) {
    if (!matchedPaths.has(path)) throw new Refusal('NOT_FOUND', `No change is staged at ${quotePath(path)}.`);
  }
  return selection;
}

/** Returns the paths of `entries` and all their ancestors, excluding the root. */
export function getPathsWithAncestors(entries: Iterable<{ path: Path }>): Set<Path> {
  const paths = new Set<Path>();
  for (const entry of entries)
    for (let path = entry.path; path !== '' && !paths.has(path); path = getParentPath(path)) paths.add(path);
  return paths;
}

/** Removes each directory that `isImpliedByDescendants`, unless one of its descendants remains. */
export function omitUnusedDirectories<T extends Difference>(differences: T[]): T[] {
  const requiredPaths = getPathsWithAncestors(differences.filter((difference) => !isImpliedByDescendants(difference)));
  return differences.filter(({ path }) => requiredPaths.has(path));
}

export function resolveSelectedPath(workspace: string, name: string): Path {
  const path = parsePath(relative(workspace, resolve(workspace, name)));
  if (path === '..' || path.startsWith('../')) {
    throw new Refusal('FORBIDDEN', `${quotePath(parsePath(name))} is outside the workspace.`);
  }
  const repository = findRepository(path) ?? path;
  if (repository !== path) {
    const message = `${quotePath(path)} is part of ${quotePath(repository)}, which can only be selected as a unit.`;
    throw new Refusal('INVALID_REQUEST', message);
  }
  return path;
}

/** Returns the differences that remain staged when `selection` is discarded. */
export function getRemainingDifferences(differences: Difference[], selection: Difference[]): Difference[] {
  const selectedDifferences = new Set(selection);
  const restoredPaths = getPathsWithAncestors(selection);
  const retainedDifferences = differences.filter((difference) => {
    if (selectedDifferences.has(difference)) return false;
    if (!restoredPaths.has(difference.path) || !isDirectoryRemoval(difference)) return true;
    if (!difference.after) return false;
    const directory = quotePath(difference.path);
    const message = `A staged file has replaced the directory ${directory}. Discard ${directory} instead.`;
    throw new Refusal('INVALID_REQUEST', message);
  });
  return omitUnusedDirectories(retainedDifferences);
}
