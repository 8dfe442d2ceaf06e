/**
 * git treats any directory with a HEAD as a repository, so its config and hooks are protected only while HEAD exists.
 * An undo must not combine a HEAD with content that a job wrote while there was none.
 */
import { dirname } from 'node:path';
import { pathExists } from '../rules/git-layout.ts';
import type { FileRules } from '../rules/file-rules.ts';
import { GIT_RULE } from '../rules/guard.ts';
import { REPOSITORY_FILE_NAMES } from '../rules/structure-checks.ts';
import { findRepository, getParentPath, joinPath, type Path } from '../staging/paths.ts';
import type { Tree } from '../staging/tree.ts';
import type { PathChange } from './entry-files.ts';
import { toHostPath, toTreePath } from './file-state.ts';

const REPOSITORY_FILE_PATTERN = /\/(?:config(?:\.worktree)?|commondir|hooks(?:\/[^/]+)?)$/i;

/** Returns the directory of which `path` would be the config or a hook. A `.git` is protected with or without HEAD. */
function findRepositoryDirectory(path: Path): Path | undefined {
  const offset = path.search(REPOSITORY_FILE_PATTERN);
  return offset < 0 || findRepository(path) !== undefined ? undefined : path.slice(0, offset);
}

export function isRepositoryFile(tree: Tree, path: Path): boolean {
  const directory = findRepositoryDirectory(path);
  return directory !== undefined && tree.lstat(joinPath(directory, 'HEAD')) !== undefined;
}

/** If `path` is the HEAD of a bare repository, returns the existing files that are protected because of it. */
export function listRepositoryFiles(tree: Tree, path: Path): Path[] {
  if (!/\/HEAD$/i.test(path) || findRepository(path) !== undefined) return [];
  return REPOSITORY_FILE_NAMES.map((name) => joinPath(getParentPath(path), name)).filter(
    (filePath) => tree.lstat(filePath)?.isDirectory() === false,
  );
}

/** Returns the paths that would have unprotected content at a protected name after `changes` are reverted. */
export function findUnsafePaths(tree: Tree, changes: readonly PathChange[], rules: FileRules): Path[] {
  const changesByPath = new Map(changes.map((change) => [change.path, change]));
  const existsAfterUndo = (hostPath: string): boolean => {
    const change = changesByPath.get(toTreePath(hostPath));
    return change ? change.before !== undefined : pathExists(hostPath);
  };
  const isProtectedAfterUndo = (path: Path): boolean => {
    rules.refreshReferences(dirname(toHostPath(path)));
    const [isGuardedWithHead, isGuardedWithoutHead] = [existsAfterUndo, () => false].map(
      (checkPathExists) => rules.getGuards(toHostPath(path), false, checkPathExists).protect?.rule === GIT_RULE,
    );
    return isGuardedWithHead === true && !isGuardedWithoutHead;
  };
  const isUnsafe = ({ path, before, wasInRepository }: PathChange): boolean => {
    if (!before || before.type === 'directory') return false;
    if (findRepositoryDirectory(path) !== undefined) return !wasInRepository && isProtectedAfterUndo(path);
    const unchangedPaths = listRepositoryFiles(tree, path).filter((filePath) => !changesByPath.has(filePath));
    return unchangedPaths.some(isProtectedAfterUndo) && !tree.lstat(path);
  };
  return changes.filter(isUnsafe).map(({ path }) => path);
}
