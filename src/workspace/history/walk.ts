import { readdirSync, type Stats } from 'node:fs';
import { getErrorCode } from '../../common/protocol/refusal.ts';
import { joinPath, type Path } from '../staging/paths.ts';
import { PathTooLongError, type Tree } from '../staging/tree.ts';
import { getInodeKey } from './file-state.ts';

/** The search for a file's other hard links ends after this many paths. */
const MAX_SEARCHED_PATH_COUNT = 200_000;

export const listNames = (tree: Tree, directory: Path): string[] =>
  tree.withDirectory(directory, ({ path }) => readdirSync(path, 'latin1'));

export const isEmptyDirectory = (tree: Tree, directory: Path): boolean => listNames(tree, directory).length === 0;

/** Yields parents first. Skips the content of a directory that is another user's, or whose paths exceed PATH_MAX. */
export async function* walkDescendants(
  tree: Tree,
  root: Path,
  shouldEnter: (path: Path) => boolean,
): AsyncGenerator<[Path, Stats]> {
  const directories = [root];
  for (let directory; (directory = directories.pop()) !== undefined;) {
    const children = await tree.listChildren(directory).catch((error: unknown) => {
      if (error instanceof PathTooLongError || getErrorCode(error) === 'EACCES') return [];
      throw error;
    });
    for (const [name, stats] of children) {
      const path = joinPath(directory, name);
      if (stats.isDirectory() && shouldEnter(path)) directories.push(path);
      yield [path, stats];
    }
  }
}

/** Returns the paths of each file beneath `root` that has several hard links, by inode key. */
export async function findHardLinks(
  tree: Tree,
  root: Path,
  shouldEnter: (path: Path) => boolean,
): Promise<Map<string, Path[]>> {
  const hardLinks = new Map<string, Path[]>();
  let pathCount = 0;
  for await (const [path, stats] of walkDescendants(tree, root, shouldEnter)) {
    if (stats.isFile() && stats.nlink > 1) hardLinks.getOrInsert(getInodeKey(stats), []).push(path);
    if (++pathCount >= MAX_SEARCHED_PATH_COUNT) break;
  }
  return hardLinks;
}
