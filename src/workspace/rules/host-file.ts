/** Reads and replaces guarded host files. Follows no symlink, since a job can replace a directory with one. */
import { randomBytes } from 'node:crypto';
import fs from 'node:fs';
import { basename, dirname } from 'node:path';
import { pathToBytes } from '../../common/path-encoding.ts';
import { isMac } from '../../common/platform.ts';
import { getErrorCode, ignoreError } from '../../common/protocol/refusal.ts';
import { wrapFd } from '../../os/ffi/descriptors.ts';
import { AT_FDCWD, openWithoutSymlinks, renameAtomically } from '../../os/ffi/files.ts';
import { readFileBounded } from '../../os/fs-dependency-tracker.ts';
import { tryLstat } from '../../os/paths.ts';
import { computeSha256 } from '../../policy/policy.ts';
import { RESERVED_SUFFIX } from './file-rules.ts';

/** A guarded file is read into memory. A larger file is treated as secret, and cannot be written. */
export const MAX_GUARDED_FILE_BYTES = 64 * 2 ** 20;

export interface FileContent {
  readonly content: Buffer;
  readonly mode: number;
  readonly mtimeMs: number;
}

export interface HostFile {
  readonly stats: fs.Stats;
  /** Undefined unless it is a readable regular file of at most `maxBytes`. */
  readonly file: FileContent | undefined;
}

/** Identifies a file's content for a later comparison. It is empty for an absent file. */
export const getContentHash = (host: HostFile | undefined): string =>
  host ? (host.file ? computeSha256(host.file.content) : `${host.stats.ino}:${host.stats.mtimeMs}`) : '';

function createHostFile(stats: fs.Stats, maxBytes: number, readContent: () => Buffer | undefined): HostFile {
  const content = stats.isFile() && stats.size <= maxBytes ? ignoreError(readContent) : undefined;
  return { stats, file: content && { content, mode: stats.mode & 0o777, mtimeMs: stats.mtimeMs } };
}

/** Reopens the file, so the offset of `fd` is ignored. */
export const readOpenFile = (fd: number, maxBytes = MAX_GUARDED_FILE_BYTES): HostFile =>
  createHostFile(fs.fstatSync(fd), maxBytes, () => fs.readFileSync(`/proc/self/fd/${fd}`));

function readEntry(entry: string, maxBytes: number): HostFile | undefined {
  const stats = tryLstat(entry);
  return stats && createHostFile(stats, maxBytes, () => readFileBounded(entry, maxBytes));
}

/** Returns undefined if `path` is absent or has a symlink among its directories. */
export function readHostFile(path: string, maxBytes = MAX_GUARDED_FILE_BYTES): HostFile | undefined {
  if (isMac) return readEntry(path, maxBytes);
  try {
    using file = wrapFd(openWithoutSymlinks(AT_FDCWD, pathToBytes(path), fs.constants.O_NOFOLLOW));
    return readOpenFile(file.fd, maxBytes);
  } catch (error) {
    if (['ENOENT', 'ENOTDIR', 'ELOOP', 'EACCES', 'ENAMETOOLONG'].includes(getErrorCode(error) ?? '')) return undefined;
    throw error;
  }
}

function writeNewFile(path: Buffer, { content, mode, mtimeMs }: FileContent, owner: fs.Stats): void {
  using file = wrapFd(fs.openSync(path, 'wx', 0o600));
  fs.writeFileSync(file.fd, content);
  if (process.geteuid?.() === 0 && fs.fstatSync(file.fd).uid === 0) fs.fchownSync(file.fd, owner.uid, owner.gid);
  fs.fchmodSync(file.fd, mode & 0o777);
  fs.futimesSync(file.fd, mtimeMs / 1000, mtimeMs / 1000);
}

/** NFS has neither flag of renameat2(), so there the check of `expectedHash` and the rename are two steps. */
function tryRename(from: Buffer, to: Buffer, mode: 'noReplace' | 'exchange'): boolean {
  try {
    renameAtomically(from, to, mode);
  } catch (error) {
    if (getErrorCode(error) === 'EINVAL') fs.renameSync(from, to);
    else if (getErrorCode(error) === 'EEXIST' || getErrorCode(error) === 'ENOENT') return false;
    else throw error;
  }
  return true;
}

/**
 * Replaces the file at `path`, or removes it if `replacement` is undefined. Returns false and changes nothing unless it
 * has `expectedHash`. The hash is checked again after the swap, so a concurrent write is not lost.
 */
export function replaceHostFile(path: string, expectedHash: string, replacement: FileContent | undefined): boolean {
  using directory = wrapFd(openWithoutSymlinks(AT_FDCWD, pathToBytes(dirname(path)), fs.constants.O_DIRECTORY));
  const entryPath = `${directory.path}/${basename(path)}`;
  const tempPath = `${directory.path}/.${randomBytes(6).toString('hex')}${RESERVED_SUFFIX}`;
  const [entry, temp] = [pathToBytes(entryPath), pathToBytes(tempPath)];
  const currentFile = readEntry(entryPath, MAX_GUARDED_FILE_BYTES);
  if (getContentHash(currentFile) !== expectedHash) return false;
  try {
    if (replacement) writeNewFile(temp, replacement, currentFile?.stats ?? fs.fstatSync(directory.fd));
    if (!currentFile) return !replacement || tryRename(temp, entry, 'noReplace');
    if (!(replacement ? tryRename(temp, entry, 'exchange') : tryRename(entry, temp, 'noReplace'))) return false;
    const displacedFile = readEntry(tempPath, MAX_GUARDED_FILE_BYTES);
    if (!displacedFile || getContentHash(displacedFile) === expectedHash) return true;
    tryRename(temp, entry, replacement ? 'exchange' : 'noReplace');
    return false;
  } finally {
    fs.rmSync(temp, { force: true });
  }
}

/** Holds git's lock file for the config at `path` while `update` runs. Throws EEXIST if the lock file exists. */
export function withConfigLock<T>(path: string, update: () => T): T {
  using directory = wrapFd(openWithoutSymlinks(AT_FDCWD, pathToBytes(dirname(path)), fs.constants.O_DIRECTORY));
  const lock = pathToBytes(`${directory.path}/${basename(path)}.lock`);
  fs.writeFileSync(lock, '', { flag: 'wx' });
  try {
    return update();
  } finally {
    fs.rmSync(lock, { force: true });
  }
}
