import { randomUUID } from 'node:crypto';
import { chmodSync, constants, fstatSync, readdirSync, renameSync, rmdirSync, unlinkSync } from 'node:fs';
import { rmdir, unlink } from 'node:fs/promises';
import { getErrorCode } from '../../common/protocol/refusal.ts';
import { ignoreMissingPath } from './errors.ts';
import { getBaseName, getParentPath, joinPath, type Path } from './paths.ts';
import { type Descriptor, getChildPath, type Tree } from './tree.ts';

/** A directory whose relative path exceeds this length is moved into `rootPath` before it is emptied. */
const MAX_RELATIVE_PATH_BYTES = 1024;
const REMOVALS_PER_BATCH = 32;

interface RemovalOptions {
  /** If true, a directory is only emptied. */
  readonly keepsRoot?: boolean;
  /** Freeing a block can wait for the disk. The pool's threads have the daemon's credentials, never `tree.client`'s. */
  readonly usesThreadPool?: boolean;
}

/** Removes `rootPath` recursively, regardless of depth and permissions. */
export async function removeTree(tree: Tree, rootPath: Path, options: RemovalOptions = {}): Promise<void> {
  const { keepsRoot = false, usesThreadPool = false } = options;
  /** Removes a file or an empty directory. If this fails, the synchronous call that follows reports the error. */
  const tryRemoveInPool = async (parent: Descriptor, name: string): Promise<boolean> => {
    const procPath = getChildPath(parent, name);
    return (
      usesThreadPool &&
      unlink(procPath)
        .catch(() => rmdir(procPath))
        .then(
          () => true,
          () => false,
        )
    );
  };
  const tryUnlink = (path: Path): boolean => {
    try {
      ignoreMissingPath(() => tree.withEntryPath(path, unlinkSync));
      return true;
    } catch (error) {
      if (getErrorCode(error) !== 'EISDIR') throw error;
      return false;
    }
  };
  const pendingDirectories = tryUnlink(rootPath) ? [] : [{ path: rootPath, isEmptied: false }];
  for (let pendingDirectory = pendingDirectories.pop(); pendingDirectory; pendingDirectory = pendingDirectories.pop()) {
    await tree.yieldIfDue();
    const { path } = pendingDirectory;
    if (pendingDirectory.isEmptied) {
      if (keepsRoot && path === rootPath) continue;
      using parent = usesThreadPool ? tree.openPath(getParentPath(path), constants.O_DIRECTORY) : undefined;
      if (!parent || !(await tryRemoveInPool(parent, getBaseName(path)))) tree.withEntryPath(path, rmdirSync);
      continue;
    }
    using directory = tree.openPath(path, constants.O_DIRECTORY);
    // Another user's directory can be removed if it is empty, though its mode cannot be changed.
    if (fstatSync(directory.fd).uid === tree.uid) chmodSync(directory.path, 0o700);
    if (path.length > rootPath.length + MAX_RELATIVE_PATH_BYTES) {
      const name = randomUUID();
      tree.withDirectory(rootPath, (rootDirectory) =>
        tree.withEntryPath(path, (procPath) => renameSync(procPath, getChildPath(rootDirectory, name))),
      );
      pendingDirectories.push({ path: joinPath(rootPath, name), isEmptied: false });
      continue;
    }
    pendingDirectories.push({ path, isEmptied: true });
    const names = readdirSync(directory.path, 'latin1');
    for (let startIndex = 0; startIndex < names.length; startIndex += REMOVALS_PER_BATCH) {
      const batch = names.slice(startIndex, startIndex + REMOVALS_PER_BATCH);
      const isRemoved = await Promise.all(batch.map((name) => tryRemoveInPool(directory, name)));
      for (const childPath of batch.flatMap((name, index) => (isRemoved[index] ? [] : joinPath(path, name)))) {
        if (!tryUnlink(childPath)) pendingDirectories.push({ path: childPath, isEmptied: false });
        await tree.yieldIfDue();
      }
    }
  }
}
