// The Linux file system calls that Node lacks. They use syscall(), since older C libraries lack some wrappers.
import { getSystemErrorName } from 'node:util';
import koffi from 'koffi';
import { isMac } from '../../common/platform.ts';
import { createSystemError } from './libc.ts';

const SYSCALL_NUMBERS =
  process.arch === 'x64'
    ? {
        lseek: 8,
        ioctl: 16,
        setxattr: 188,
        getxattr: 191,
        mknodat: 259,
        utimensat: 280,
        syncfs: 306,
        renameat2: 316,
        openat2: 437,
      }
    : {
        lseek: 62,
        ioctl: 29,
        setxattr: 5,
        getxattr: 8,
        mknodat: 33,
        utimensat: 88,
        syncfs: 267,
        renameat2: 276,
        openat2: 437,
      };

export const AT_FDCWD = -100;
export const O_PATH = 0o10000000;
const O_CLOEXEC = 0o2000000;
const RESOLVE_NO_SYMLINKS = 0x04;
const RENAME_FLAGS = { noReplace: 1, exchange: 2 };
const SEEK_DATA = 3;
const S_IFCHR = 0o020000;
const AT_SYMLINK_NOFOLLOW = 0x100;
const FICLONE = 0x40049409;

const libc = koffi.load(null);
const bindSyscall = (...types: string[]) => libc.func('syscall', 'long', ['long', ...types]);
const SYSCALL_BINDINGS = {
  lseek: bindSyscall('long', 'long', 'long'),
  ioctl: bindSyscall('long', 'long', 'long'),
  setxattr: bindSyscall('str', 'str', 'str', 'size_t', 'long'),
  utimensat: bindSyscall('long', 'void *', 'void *', 'long'),
  getxattr: bindSyscall('str', 'str', 'void *', 'size_t'),
  mknodat: bindSyscall('long', 'void *', 'long', 'long'),
  syncfs: bindSyscall('long'),
  renameat2: bindSyscall('long', 'void *', 'long', 'void *', 'long'),
  openat2: bindSyscall('long', 'void *', 'void *', 'size_t'),
};

const createErrnoError = (syscall: string): Error =>
  Object.assign(createSystemError(koffi.errno(), syscall), { syscall });

/** Returns -1 for the `expectedCodes`, and throws a Node-style error for others. */
function invokeSyscall(name: keyof typeof SYSCALL_BINDINGS, args: unknown[], expectedCodes: string[] = []): number {
  if (isMac) throw new Error(`${name}() is available only on Linux`);
  const result = Number(SYSCALL_BINDINGS[name](SYSCALL_NUMBERS[name], ...args));
  if (result < 0 && !expectedCodes.includes(getSystemErrorName(-koffi.errno()))) throw createErrnoError(name);
  return result;
}

const appendNul = (path: Buffer): Buffer => Buffer.concat([path], path.length + 1);

/** Returns an O_PATH descriptor. A symlink anywhere in `path` fails with ELOOP. */
export function openWithoutSymlinks(directoryFd: number, path: Buffer, flags: number): number {
  const openHow = new BigUint64Array([BigInt(O_PATH | O_CLOEXEC | flags), 0n, BigInt(RESOLVE_NO_SYMLINKS)]);
  return invokeSyscall('openat2', [directoryFd, appendNul(path), openHow, openHow.byteLength]);
}

export function renameAtomically(oldPath: Buffer, newPath: Buffer, mode: keyof typeof RENAME_FLAGS): void {
  invokeSyscall('renameat2', [AT_FDCWD, appendNul(oldPath), AT_FDCWD, appendNul(newPath), RENAME_FLAGS[mode]]);
}

/** Creates a FIFO, a socket or the device 0:0, according to the file type bits of `mode`. */
export function createNode(path: Buffer, mode: number): void {
  invokeSyscall('mknodat', [AT_FDCWD, appendNul(path), mode, 0]);
}

/** Creates an overlayfs whiteout: the character device 0:0, which requires no privilege. */
export const createWhiteout = (path: Buffer): void => createNode(path, S_IFCHR);

/** Makes `targetFd` a reflink of `sourceFd`. Returns false if the file system cannot. */
export const cloneFile = (sourceFd: number, targetFd: number): boolean =>
  Number(SYSCALL_BINDINGS.ioctl(SYSCALL_NUMBERS.ioctl, targetFd, FICLONE, sourceFd)) === 0;

/** Sets the times of a descriptor, or of a path without following it. Node's utimes() truncates to microseconds. */
export function setFileTimes(file: number | Buffer, atimeMs: number, mtimeMs: number): void {
  const toTimespec = (timeMs: number): bigint[] => {
    const seconds = Math.floor(timeMs / 1000);
    return [BigInt(seconds), BigInt(Math.min(999_999_999, Math.max(0, Math.round((timeMs - seconds * 1000) * 1e6))))];
  };
  const times = BigInt64Array.of(...toTimespec(atimeMs), ...toTimespec(mtimeMs));
  const isFd = typeof file === 'number';
  invokeSyscall('utimensat', isFd ? [file, null, times, 0] : [AT_FDCWD, appendNul(file), times, AT_SYMLINK_NOFOLLOW]);
}

/** `value` must be ASCII. */
export function writeAttribute(path: string, name: string, value: string): void {
  invokeSyscall('setxattr', [path, name, value, value.length, 0]);
}

/** Reads an extended attribute of at most 64 bytes. */
export function readAttribute(path: string, name: string): string | undefined {
  const value = Buffer.alloc(64);
  const length = invokeSyscall('getxattr', [path, name, value, value.length], ['ENODATA', 'ENOTSUP']);
  return length < 0 ? undefined : value.toString('latin1', 0, length);
}

/** Whether the file system at `path` supports user xattrs. If not, getxattr() fails with ENOTSUP instead of ENODATA. */
export function hasUserAttributes(path: string): boolean {
  const length = invokeSyscall('getxattr', [path, 'user.cordon', null, 0], ['ENODATA', 'ENOTSUP']);
  return length >= 0 || getSystemErrorName(-koffi.errno()) === 'ENODATA';
}

/** Returns the first offset at or after `offset` that is not in a hole. */
export function seekData(fd: number, offset: number): number | undefined {
  const dataOffset = invokeSyscall('lseek', [fd, offset, SEEK_DATA], ['ENXIO']);
  return dataOffset < 0 ? undefined : dataOffset;
}

/** Calls syncfs() on the file system that contains `fd`, on a worker thread. */
export const syncFileSystem = (fd: number): Promise<void> =>
  new Promise((resolve, reject) => {
    SYSCALL_BINDINGS.syncfs.async(SYSCALL_NUMBERS.syncfs, fd, (error: Error | null, result: number) => {
      if (error || result < 0) reject(error ?? createErrnoError('syncfs'));
      else resolve();
    });
  });
