/** Reads and compares the state of host paths. */
import { constants, fstatSync, openSync, readFileSync, readlinkSync, type Stats } from 'node:fs';
import { wrapFd } from '../../os/ffi/descriptors.ts';
import { MAX_INDEX_BYTES } from '../git/index-file.ts';
import { digestIndex } from '../staging/git-index.ts';
import { formatPath, parsePath, type Path, quotePath } from '../staging/paths.ts';
import type { Descriptor, Tree } from '../staging/tree.ts';
import type { Yielder } from '../../common/yielder.ts';

/** The keys and the `type` values are part of the stored format. */
export interface FileState {
  readonly type: 'file' | 'directory' | 'symlink' | 'other';
  readonly mode: number;
  readonly uid: number;
  readonly gid: number;
  readonly size: number;
  readonly mtimeUs: number;
  /** Unique even if the file system reuses an inode number. */
  readonly inode: string;
  /** A symlink's target, in latin1. */
  readonly target?: string | undefined;
  /** For a git index, the result of `digestIndex`. */
  readonly digest?: string | undefined;
}

export const toTreePath = (hostPath: string): Path => parsePath(hostPath.slice(1));
export const toHostPath = (path: Path): string => `/${formatPath(path)}`;

export const getInodeKey = ({ ino, birthtimeMs }: Stats): string => `${ino}-${birthtimeMs}`;

export function createFileState(tree: Tree, path: Path, stats: Stats): FileState {
  const { mode, uid, gid, size } = stats;
  const isSymlink = stats.isSymbolicLink();
  const type = stats.isFile() ? 'file' : stats.isDirectory() ? 'directory' : isSymlink ? 'symlink' : 'other';
  const target = isSymlink ? tree.withEntryPath(path, (entry) => readlinkSync(entry, 'latin1')) : undefined;
  return {
    type,
    mode: mode & 0o7777,
    uid,
    gid,
    size,
    mtimeUs: Math.round(stats.mtimeMs * 1000),
    inode: getInodeKey(stats),
    target,
  };
}

export function readFileState(tree: Tree, path: Path): FileState | undefined {
  const stats = tree.lstat(path);
  return stats && createFileState(tree, path, stats);
}

/** Ignores the inode and ctime, which an undo cannot restore. */
export function isSameVersion(a: FileState | undefined, b: FileState | undefined): boolean {
  if (!a || !b) return a === b;
  const hasSameContent = a.type === 'file' ? a.size === b.size && a.mtimeUs === b.mtimeUs : a.target === b.target;
  return a.type === b.type && a.mode === b.mode && hasSameContent;
}

/** Opens the regular file at `path` for reading, even if a job has removed its read permission. */
export function openRegularFile(tree: Tree, path: Path): Descriptor {
  using entry = tree.openPath(path);
  if (!fstatSync(entry.fd).isFile())
    throw Object.assign(new Error(`${quotePath(`/${path}`)} is not a regular file`), { code: 'EAGAIN' });
  return tree.withOwnerAccess(path, entry, () => wrapFd(openSync(entry.path, constants.O_RDONLY)));
}

/** Returns undefined unless `file` is a valid git index. */
export const readIndexDigest = async ({ fd }: Descriptor, yieldIfDue: Yielder): Promise<string | undefined> =>
  fstatSync(fd).size > MAX_INDEX_BYTES ? undefined : digestIndex(readFileSync(fd), yieldIfDue);
