import type { Stats } from 'node:fs';

/** The lstat() metadata of one path. The keys and the `type` values are part of the stored format. */
export interface Entry {
  /** `special` is a socket, a pipe or a device. */
  type: 'file' | 'folder' | 'symlink' | 'whiteout' | 'special';
  mode: number;
  size: number;
  inode: number;
  mtime: number;
  ctime: number;
  /** The content digest, if computed. */
  digest?: string;
}

export const SET_ID_BITS = 0o6000;
const OWNER_READ = 0o400;

function getEntryType(stats: Stats): Entry['type'] {
  if (stats.isFile()) return 'file';
  if (stats.isDirectory()) return 'folder';
  if (stats.isSymbolicLink()) return 'symlink';
  return stats.isCharacterDevice() && stats.rdev === 0 ? 'whiteout' : 'special';
}

export const createEntry = (stats: Stats): Entry => ({
  type: getEntryType(stats),
  mode: stats.mode & 0o7777,
  size: stats.size,
  inode: stats.ino,
  mtime: stats.mtimeMs,
  ctime: stats.ctimeMs,
});

export const isDirectory = (entry: Entry | undefined): boolean => entry?.type === 'folder';

/** True if `a` and `b` are the same unmodified file, possibly renamed. Ignores the timestamps of a directory. */
export function isSameExceptCtime(a: Entry, b: Entry): boolean {
  if (a.type !== b.type || a.mode !== b.mode) return false;
  return isDirectory(a) || (a.inode === b.inode && a.size === b.size && a.mtime === b.mtime);
}

/** Also compares ctime, which cannot be reset, except without owner read permission: `Tree` then calls chmod(). */
export function isUnmodified(a: Entry | undefined, b: Entry | undefined): boolean {
  if (!a || !b) return a === b;
  return isSameExceptCtime(a, b) && (a.ctime === b.ctime || isDirectory(a) || !(a.mode & OWNER_READ));
}
