import { type Dirent, lstatSync, readdirSync, readlinkSync, realpathSync, type Stats, statSync } from 'node:fs';
import { decodePath, pathToBytes } from '../common/path-encoding.ts';
import { isMac } from '../common/platform.ts';
import { ignoreError } from '../common/protocol/refusal.ts';

/** Whether `path` is `directory` or a descendant of it. Both must be absolute and normalized. */
export const isWithin = (path: string, directory: string): boolean =>
  path.startsWith(directory) &&
  (path.length === directory.length || path[directory.length] === '/' || directory === '/');

/** Returns the ancestors of `path`, nearest first, up to but excluding `root`. */
export function getAncestors(path: string, root = '/'): string[] {
  const ancestors = [];
  for (let endIndex = path.lastIndexOf('/'); endIndex > root.length; endIndex = path.lastIndexOf('/', endIndex - 1)) {
    ancestors.push(path.slice(0, endIndex));
  }
  return ancestors;
}

/** A comparator that sorts parents before their children. */
export const comparePaths = (a: { path: string }, b: { path: string }): number =>
  a.path < b.path ? -1 : Number(a.path > b.path);

/** Normalizes a name for comparison. macOS file systems are case-insensitive: .ENVRC opens .envrc. */
export const foldCase = (text: string): string => (isMac ? text.toUpperCase().toLowerCase().normalize() : text);

/** Returns the symlink-free `path` in the letter case that the file system stores. */
export function getOnDiskCase(path: string): string {
  const realPath = ignoreError(() => realpathSync.native(path)) ?? path;
  return foldCase(realPath) === foldCase(path) ? realPath : path;
}

/** Converts `path` for node:fs: a Buffer if it contains bytes that are not UTF-8. */
export const toNativePath = (path: string): string | Buffer => (path.isWellFormed() ? path : pathToBytes(path));

/** Returns undefined on any error. */
export function tryLstat(path: string): Stats | undefined {
  try {
    return lstatSync(toNativePath(path), { throwIfNoEntry: false });
  } catch {
    return undefined;
  }
}

/** Returns the error code of stat(), such as EACCES. Undefined if `path` exists or is known not to exist. */
export function getStatErrorCode(path: string): string | undefined {
  try {
    statSync(toNativePath(path));
    return undefined;
  } catch (error) {
    const { code } = error as NodeJS.ErrnoException;
    return code === 'ENOENT' || code === 'ENOTDIR' ? undefined : code;
  }
}

export const readLink = (path: string): string => decodePath(readlinkSync(toNativePath(path), 'buffer'));

export function listDirectory(path: string): Dirent[] {
  const entries = readdirSync(toNativePath(path), { withFileTypes: true });
  if (!entries.some(({ name }) => name.includes('\ufffd'))) return entries;
  const bufferEntries = readdirSync(toNativePath(path), { withFileTypes: true, encoding: 'buffer' });
  return bufferEntries.map((entry) => Object.assign(entry, { name: decodePath(entry.name) }));
}

/** Returns a key that identifies the file even if its inode number is reused. */
export const getFileIdentity = (stats: Stats): string => `${stats.dev}:${stats.ino}:${stats.birthtimeMs}`;

/** Returns a key that changes whenever the file is modified or replaced. */
export const getFileVersion = (stats: Stats): string => `${getFileIdentity(stats)}:${stats.ctimeMs}:${stats.size}`;

/** Timestamps have coarse resolution, so a second change within one clock tick could leave the same version. */
export const isRecentlyChanged = (stats: Stats): boolean => Math.abs(Date.now() - stats.ctimeMs) < 20;
