import type { Denial } from '../../common/protocol/results.ts';
import type { Difference } from './compare.ts';
import { openUnmodifiedEntry } from './content.ts';
import { isDirectory } from './entry.ts';
import { findEnclosingPath, getParentPath, type Path, quotePath, findRepository, formatPath } from './paths.ts';
import { getPathsWithAncestors, isDirectoryCreation, isDirectoryRemoval, isImpliedByDescendants } from './selection.ts';
import { omitUnusedDirectories } from './selection.ts';
import type { Tree } from './tree.ts';

export type FilterDecision = undefined | { withhold: Denial } | { content: Buffer };

/**
 * The policy's decision on one changed path, including directories. `stagedFile` is undefined for a deletion. It is a
 * /proc/self/fd path, valid only during the call: use `stat` (not `lstat`) on it; opening it never follows a staged
 * symlink. `content` replaces a staged file or symlink with a regular file of that content.
 */
export type ChangeCheck = (path: string, stagedFile: string | undefined) => FilterDecision;

export interface AcceptedDifference extends Difference {
  content?: Buffer;
}

export interface FilterResult {
  /** Sorted parents first. Includes the ancestor directories of the selected paths. */
  acceptedDifferences: AcceptedDifference[];
  denialsByPath: Map<Path, Denial>;
}

export async function filterChanges(upper: Tree, changes: Difference[], selection: Difference[], filter: ChangeCheck) {
  const selectedDifferences = new Set(selection);
  const selectedPaths = getPathsWithAncestors(selection);
  const denialsByPath = new Map<Path, Denial>();
  /** Withheld directories, whose descendants are withheld too. */
  const withheldDirectories = new Map<Path, Denial>();
  let acceptedDifferences: AcceptedDifference[] = [];

  for (const difference of changes) {
    const { path, before, after } = difference;
    const canBeAncestor = isDirectoryCreation(difference) || isImpliedByDescendants(difference);
    if (!selectedDifferences.has(difference) && !(canBeAncestor && selectedPaths.has(path))) continue;
    await upper.yieldIfDue();
    const decision = runFilter(upper, difference, filter);
    const ancestorDenial = withheldDirectories.get(findEnclosingPath(getParentPath(path), withheldDirectories) ?? '');
    const denial =
      decision && 'withhold' in decision ? decision.withhold : ancestorDenial && deriveDenial(ancestorDenial, path);
    if (denial) denialsByPath.set(path, denial);
    else acceptedDifferences.push({ ...difference, ...decision });
    if (denial && !(isDirectory(before) && isDirectory(after))) withheldDirectories.set(path, denial);
  }

  // A directory is deleted only with all its descendants. A repository is deleted completely or not at all.
  const acceptedPaths = new Set(acceptedDifferences.map(({ path }) => path));
  const remainingPaths = getPathsWithAncestors(changes.filter(({ path }) => !acceptedPaths.has(path)));
  const denialsByAncestor = new Map<Path, Denial>();
  for (const [path, denial] of denialsByPath)
    for (const directory of getPathsWithAncestors([{ path }])) denialsByAncestor.set(directory, denial);
  const retainedDirectories = new Set<Path>();
  acceptedDifferences = acceptedDifferences.filter((difference) => {
    const { path, after } = difference;
    const repository = findRepository(path);
    if (repository !== undefined && retainedDirectories.has(repository)) return false;
    if (!isDirectoryRemoval(difference) || !remainingPaths.has(path)) return true;
    retainedDirectories.add(path);
    const cause = denialsByAncestor.get(path);
    if (cause && (after || path === repository)) denialsByPath.set(path, deriveDenial(cause, path));
    return false;
  });

  return { acceptedDifferences: omitUnusedDirectories(acceptedDifferences), denialsByPath } satisfies FilterResult;
}

export function runFilter(upper: Tree, { path, after }: Difference, filter: ChangeCheck): FilterDecision {
  if (!after) return filter(formatPath(path), undefined);
  if (after.type === 'special') {
    const hint = `${quotePath(path)} is a socket, a pipe or a device, and special files are never applied. Discard the change.`;
    return { withhold: { kind: 'write', target: formatPath(path), rule: 'special file', hint } };
  }
  using stagedFile = openUnmodifiedEntry(upper, path, after);
  return upper.withOwnerAccess(path, stagedFile, () => filter(formatPath(path), stagedFile.path));
}

const deriveDenial = (cause: Denial, path: Path): Denial => ({
  ...cause,
  target: formatPath(path),
  hint: `${quotePath(path)} depends on a change that is withheld. ${cause.hint}`,
});
