import { chmodSync, constants, fchmodSync, fstatSync, mkdirSync, openSync } from 'node:fs';
import { basename, dirname } from 'node:path';
import { isMac } from '../common/platform.ts';
import { O_PATH, wrapFd } from './ffi/descriptors.ts';
import { changeDirectory, MACOS } from './ffi/macos.ts';
import { tryLstat, toNativePath, readLink } from './paths.ts';

const OPEN_FLAGS = constants.O_DIRECTORY | (isMac ? MACOS.O_NOFOLLOW_ANY : O_PATH);

/**
 * Calls the synchronous `operation` with a path to the same entry through an open descriptor of its parent directory,
 * so that a running job cannot redirect the access by replacing a directory with a symlink.
 */
export function withParentDirFd<T>(path: string, operation: (entryPath: string) => T, { create = false } = {}): T {
  const directory = dirname(path);
  if (create && !tryLstat(directory)) withParentDirFd(directory, (entry) => mkdirSync(toNativePath(entry)), { create });
  using cleanup = new DisposableStack();
  const { fd, path: fdPath } = cleanup.use(wrapFd(openSync(toNativePath(directory), OPEN_FLAGS)));
  if (!isMac && readLink(fdPath) !== directory) throw new Error(`${directory} now resolves through a symlink`);

  const { uid, mode } = fstatSync(fd);
  // A job may have made the directory read-only to prevent the removal of its file.
  if (uid === process.getuid?.() && !(mode & 0o200)) {
    // fchmod() rejects an O_PATH descriptor.
    const setMode = (newMode: number): void => (isMac ? fchmodSync(fd, newMode) : chmodSync(fdPath, newMode));
    setMode(mode | 0o200);
    cleanup.defer(() => setMode(mode));
  }
  if (!isMac) return operation(`${fdPath}/${basename(path)}`);

  // macOS has no /proc/self/fd, so the daemon temporarily changes its working directory with fchdir().
  const previousDirectory = cleanup.use(wrapFd(openSync('.', OPEN_FLAGS)));
  changeDirectory(fd);
  cleanup.defer(() => changeDirectory(previousDirectory.fd));
  return operation(`./${basename(path)}`);
}
