/** Saves the content of files. A blob is the saved content of one inode, in its entry's directory. */
import fs from 'node:fs';
import { getErrorCode, ignoreError } from '../../common/protocol/refusal.ts';
import { isOpenForWriting, wrapFd } from '../../os/ffi/descriptors.ts';
import { copyContent } from '../staging/blocks.ts';
import { getBaseName, getParentPath, type Path } from '../staging/paths.ts';
import { type Descriptor, getChildPath, type Tree } from '../staging/tree.ts';
import type { Yielder } from '../../common/yielder.ts';
import { getBlobPath } from './entry-files.ts';
import { type FileState, getInodeKey } from './file-state.ts';

/** The free space that a copy must leave on the state directory's file system, capped at 5% of its size. */
const MAX_RESERVE_BYTES = 256 * 2 ** 20;

/** Makes `blobPath` a hard link to `file`, which is open at `path`. Returns false if it must be copied instead. */
export function linkBlob(tree: Tree, path: Path, file: Descriptor, blobPath: string): boolean {
  if (isOpenForWriting(file.fd)) return false;
  using directory = tree.openPath(getParentPath(path), fs.constants.O_DIRECTORY);
  const linkedStats = ignoreError(() => {
    fs.linkSync(getChildPath(directory, getBaseName(path)), blobPath);
    return fs.lstatSync(blobPath);
  });
  if (linkedStats && getInodeKey(linkedStats) === getInodeKey(fs.fstatSync(file.fd))) return true;
  if (linkedStats) fs.unlinkSync(blobPath);
  return false;
}

/** Copies `size` bytes of `file` to `blobPath` atomically. Throws ENOSPC before the copy would fill the file system. */
export async function copyBlob(file: Descriptor, size: number, blobPath: string, yieldIfDue: Yielder): Promise<void> {
  const tempPath = `${blobPath}.tmp`;
  using tempFile = wrapFd(fs.openSync(tempPath, 'w', 0o600));
  try {
    const { bavail, blocks, bsize } = fs.statfsSync(tempPath);
    const usableBytes = bavail * bsize - Math.min(MAX_RESERVE_BYTES, (blocks * bsize) / 20);
    if (blocks > 0 && fs.fstatSync(file.fd).blocks * 512 > usableBytes)
      throw Object.assign(new Error(`the state directory's disk is too full for ${size} bytes`), { code: 'ENOSPC' });
    await copyContent(file, tempFile.fd, yieldIfDue);
    // A process that has the file open may have changed its size meanwhile.
    fs.ftruncateSync(tempFile.fd, size);
    fs.renameSync(tempPath, blobPath);
  } catch (error) {
    fs.rmSync(tempPath, { force: true });
    throw error;
  }
}

/** Returns the path of the blob of `state` in the entry `directory`, if there is one. */
export const findBlobPath = (directory: string, state: FileState): string | undefined =>
  [false, true].map((isRebuildable) => getBlobPath(directory, state, isRebuildable)).find(fs.existsSync);

export function openBlob(directory: string, state: FileState): Descriptor | undefined {
  const blobPath = findBlobPath(directory, state);
  if (blobPath === undefined) return undefined;
  try {
    return wrapFd(fs.openSync(blobPath, 'r'));
  } catch (error) {
    if (getErrorCode(error) !== 'EACCES') throw error;
    // A hard link has the original file's mode, which `state` records.
    fs.chmodSync(blobPath, state.mode | 0o400);
    return wrapFd(fs.openSync(blobPath, 'r'));
  }
}
