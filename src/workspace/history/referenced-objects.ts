/** Finds the git objects that a job added and that an undo must keep, since other refs may depend on them. */
import { readIndex } from '../git/index-file.ts';
import { isGitIndex } from '../staging/git-index.ts';
import { getParentPath, joinPath, type Path } from '../staging/paths.ts';
import type { Tree } from '../staging/tree.ts';
import type { PathChange } from './entry-files.ts';
import { toHostPath } from './file-state.ts';
import { walkDescendants } from './walk.ts';

const OBJECT_PATTERN = /^(.*?)\/(?:lfs\/)?objects\/(?:[\da-f]{2}(?:\/[\da-f/]+)?|(?:pack|info)\/[^/]+(?:\/[^/]+)?)$/;

/** Whether the index at `indexPath` refers to one of the loose `objects`. Its mtime is no evidence: git often rewrites it. */
function hasAddedBlob(indexPath: Path, gitDirectory: Path, objects: readonly PathChange[]): boolean {
  const objectPaths = new Set(objects.map(({ path }) => path));
  const { entries = [] } = readIndex(toHostPath(getParentPath(indexPath))) ?? {};
  return entries.some(({ id }) => objectPaths.has(`${gitDirectory}/objects/${id.slice(0, 2)}/${id.slice(2)}`));
}

/**
 * Returns the added objects of each repository in which a ref, a reflog or an index that `changes` does not restore
 * has been written since `startTimeMs`.
 */
export async function findReferencedObjects(
  tree: Tree,
  changes: readonly PathChange[],
  startTimeMs: number,
): Promise<Set<PathChange>> {
  const additions = changes.filter(({ path, before }) => !before && OBJECT_PATTERN.test(path));
  const changedPaths = new Set(additions.length > 0 ? changes.map(({ path }) => path) : []);
  const referencedObjects = new Set<PathChange>();
  for (const [gitDirectory, objects] of Map.groupBy(additions, ({ path }) => OBJECT_PATTERN.exec(path)?.[1] ?? '')) {
    if (!tree.lstat(joinPath(gitDirectory, 'HEAD'))) continue;
    const dataDirectories = ['objects', 'lfs', 'modules'].map((name) => joinPath(gitDirectory, name));
    const shouldEnter = (directory: Path): boolean => !dataDirectories.includes(directory);
    for await (const [path, stats] of walkDescendants(tree, gitDirectory, shouldEnter)) {
      if (!stats.isFile() || changedPaths.has(path) || stats.mtimeMs <= startTimeMs + 1) continue;
      if (isGitIndex(path) && !hasAddedBlob(path, gitDirectory, objects)) continue;
      for (const object of objects) referencedObjects.add(object);
      break;
    }
  }
  return referencedObjects;
}
