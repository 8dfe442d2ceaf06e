import { chmodSync, constants, fstatSync, lstatSync, openSync, readdirSync } from 'node:fs';
import { readFileSync, rmSync, type Stats, writeFileSync } from 'node:fs';
import { getErrorCode, Refusal } from '../../common/protocol/refusal.ts';
import { wrapFd } from '../../os/ffi/descriptors.ts';
import { AT_FDCWD, O_PATH, openWithoutSymlinks, readAttribute } from '../../os/ffi/files.ts';
import { renameAtomically, syncFileSystem } from '../../os/ffi/files.ts';
import { isWithin } from '../../os/paths.ts';
import { type UserAccount, withFsCredentials } from '../../os/user-account.ts';
import { type Entry, createEntry } from './entry.ts';
import { ignoreMissingPath, isDiskFull } from './errors.ts';
import { latin1PathToBuffer, joinPath, getBaseName, getParentPath, parsePath, type Path, quotePath } from './paths.ts';
import { createCorruptionError } from './records.ts';
import { getRepositoryLayer, REPOSITORY_PATH } from './roots.ts';
import { createYielder } from '../../common/yielder.ts';

/** The kernel's PATH_MAX, excluding the terminating NUL. */
const MAX_PATH_BYTES = 4095;
export const OPAQUE_XATTR = 'user.overlay.opaque';
const STATS_PER_BATCH = 256;

/** `path` is a /proc path to the open inode, unaffected by renames. If the inode is a symlink, it is not followed. */
export type Descriptor = ReturnType<typeof wrapFd>;

export const getChildPath = (directory: Descriptor, name: string): Buffer =>
  latin1PathToBuffer(`${directory.path}/${name}`);

/**
 * A directory whose content is untrusted and may change at any time. No operation follows a symlink. If a job has made
 * an entry inaccessible with chmod, it is unlocked for one synchronous call, and its mode is recorded in
 * `unlockRecordFile` so that `restoreMode` can restore it after a crash.
 */
export class Tree implements Disposable {
  readonly yieldIfDue = createYielder();
  readonly root: Descriptor;
  /** The user for whom a root daemon acts. All access to the tree uses this user's credentials. */
  readonly client: UserAccount | undefined;
  readonly #unlockRecordFile: string;
  readonly #repository: string | Descriptor | undefined;

  /**
   * If `repository` is set, the path `.git` refers to that directory, which need not exist, instead of an entry of
   * `root`. Takes ownership of each argument that is a descriptor.
   */
  constructor(
    root: string | Descriptor,
    unlockRecordFile: string,
    client?: UserAccount,
    repository?: string | Descriptor,
  ) {
    this.client = client;
    this.#repository = repository;
    this.root =
      typeof root === 'string' ? wrapFd(openWithoutSymlinks(AT_FDCWD, Buffer.from(root), constants.O_DIRECTORY)) : root;
    this.#unlockRecordFile = unlockRecordFile;
  }

  /** The uid that is used for access checks. */
  get uid(): number | undefined {
    return this.client?.uid ?? process.geteuid?.();
  }

  get hasExternalRepository(): boolean {
    return this.#repository !== undefined;
  }

  /** Returns a path to the external repository if `path` is its root, which is not an entry of its parent in the tree. */
  getRepositoryRootPath(path: Path): Buffer | undefined {
    const repository = this.#repository;
    if (repository === undefined || path !== REPOSITORY_PATH) return undefined;
    return typeof repository === 'string' ? latin1PathToBuffer(parsePath(repository)) : getChildPath(repository, '.');
  }

  /** Opens `path` with O_PATH, so that opening a FIFO or a device has no side effect. */
  openPath(path: Path, flags = constants.O_NOFOLLOW): Descriptor {
    if (path === '') return wrapFd(openSync(this.root.path, O_PATH));
    const openRelative = (directoryFd: number, relativePath: Path): Descriptor =>
      wrapFd(openWithoutSymlinks(directoryFd, latin1PathToBuffer(relativePath), flags));
    const [baseFd, basePath] = this.#resolvePath(path);
    try {
      return withFsCredentials(this.client, () => openRelative(baseFd, basePath));
    } catch (error) {
      const canRetry = getErrorCode(error) === 'EACCES' || basePath.length > MAX_PATH_BYTES;
      if (!canRetry || this.getRepositoryRootPath(path)) throw error;
      return this.withDirectory(getParentPath(path), ({ fd }) => openRelative(fd, getBaseName(path)));
    }
  }

  withDirectory<T>(path: Path, operation: (directory: Descriptor) => T): T {
    using directory = this.openPath(path, constants.O_DIRECTORY);
    return this.withOwnerAccess(path, directory, () => operation(directory));
  }

  /** Calls `operation` with a /proc path to the entry. `operation` must not follow the last component. */
  withEntryPath<T>(path: Path, operation: (procPath: Buffer) => T): T {
    const repositoryPath = this.getRepositoryRootPath(path);
    if (repositoryPath) return withFsCredentials(this.client, () => operation(repositoryPath));
    return this.withDirectory(getParentPath(path), (parent) => operation(getChildPath(parent, getBaseName(path))));
  }

  lstat(path: Path): Stats | undefined {
    return ignoreMissingPath(() => this.withEntryPath(path, (entry) => lstatSync(entry, { throwIfNoEntry: false })));
  }

  getEntry(path: Path): Entry | undefined {
    const stats = this.lstat(path);
    return stats && createEntry(stats);
  }

  /** Returns the sorted children of `path`, or none if it is missing. MAX_PATH_BYTES counts from `rootPath`. */
  async listChildren(path: Path, rootPath: Path = ''): Promise<Map<string, Stats>> {
    const children = new Map<string, Stats>();
    const names =
      ignoreMissingPath(() => this.withDirectory(path, (directory) => readdirSync(directory.path, 'latin1'))) ?? [];
    if (path === '' && this.hasExternalRepository && !names.includes(REPOSITORY_PATH)) names.push(REPOSITORY_PATH);
    names.sort();
    for (let startIndex = 0; startIndex < names.length; startIndex += STATS_PER_BATCH) {
      const statBatch = (directory: Descriptor): void => {
        for (const name of names.slice(startIndex, startIndex + STATS_PER_BATCH)) {
          if (path.length - rootPath.length + name.length >= MAX_PATH_BYTES) throw new PathTooLongError(path);
          const repositoryPath = path === '' ? this.getRepositoryRootPath(name) : undefined;
          const stats = lstatSync(repositoryPath ?? getChildPath(directory, name), { throwIfNoEntry: false });
          if (stats) children.set(name, stats);
        }
      };
      ignoreMissingPath(() => this.withDirectory(path, statBatch));
      await this.yieldIfDue();
    }
    await this.yieldIfDue();
    return children;
  }

  /** Yields `path` and its descendants, parents first. */
  async *walkEntries(path: Path): AsyncGenerator<[Path, Stats]> {
    const rootStats = path === '' ? fstatSync(this.root.fd) : this.lstat(path);
    const pendingEntries: [Path, Stats][] = rootStats ? [[path, rootStats]] : [];
    for (let entry; (entry = pendingEntries.pop());) {
      yield entry;
      const [entryPath, entryStats] = entry;
      if (!entryStats.isDirectory()) continue;
      for (const [name, stats] of await this.listChildren(entryPath, path))
        pendingEntries.push([joinPath(entryPath, name), stats]);
    }
  }

  /** Returns the disk usage of the descendants of `rootPath`, in bytes. */
  async getDiskUsage(rootPath: Path): Promise<number> {
    const bytesByInode = new Map<number, number>();
    try {
      for await (const [path, { ino, blocks }] of this.walkEntries(rootPath))
        if (path !== rootPath) bytesByInode.set(ino, blocks * 512);
    } catch (error) {
      if (error instanceof PathTooLongError) return Infinity;
      throw error;
    }
    return bytesByInode.values().reduce((totalBytes, byteCount) => totalBytes + byteCount, 0);
  }

  /** Whether the directory is opaque: the overlay hides the host's entries beneath it. */
  isOpaque(path: Path): boolean {
    const readOpaqueFlag = (directory: Descriptor): string | undefined => readAttribute(directory.path, OPAQUE_XATTR);
    return ignoreMissingPath(() => this.withDirectory(path, readOpaqueFlag)) === 'y';
  }

  chmodDirectory(path: Path, mode: number): void {
    using directory = this.openPath(path, constants.O_DIRECTORY);
    withFsCredentials(this.client, () => chmodSync(directory.path, mode));
  }

  /** `sourcePath` and `targetPath` must have the same parent directory. */
  rename(sourcePath: Path, targetPath: Path, renameMode: 'noReplace' | 'exchange'): void {
    this.withDirectory(getParentPath(sourcePath), (directory) => {
      const getProcPath = (path: Path): Buffer => getChildPath(directory, getBaseName(path));
      renameAtomically(getProcPath(sourcePath), getProcPath(targetPath), renameMode);
    });
  }

  async syncToDisk(): Promise<void> {
    const isSeparate = this.hasExternalRepository && this.#isOnOtherDevice(REPOSITORY_PATH);
    for (const path of isSeparate ? ['', REPOSITORY_PATH] : ['']) {
      using directory = this.withDirectory(path, (root) => wrapFd(openSync(root.path, 'r')));
      await syncFileSystem(directory.fd);
    }
  }

  /** Runs `operation`. On EACCES, retries with the owner's permission bits temporarily set on `descriptor`. */
  withOwnerAccess<T>(path: Path, descriptor: Descriptor, operation: () => T): T {
    try {
      return withFsCredentials(this.client, operation);
    } catch (error) {
      const stats = fstatSync(descriptor.fd);
      const originalMode = stats.mode & 0o7777;
      const unlockedMode = originalMode | (stats.isDirectory() ? 0o700 : 0o400);
      if (getErrorCode(error) !== 'EACCES' || stats.uid !== this.uid || unlockedMode === originalMode) throw error;
      const record = { path, inode: stats.ino, locked: originalMode, open: unlockedMode };
      this.#writeUnlockRecord(record);
      chmodSync(descriptor.path, unlockedMode);
      try {
        return withFsCredentials(this.client, operation);
      } finally {
        restoreLockedMode(descriptor, record);
        rmSync(this.#unlockRecordFile, { force: true });
      }
    }
  }

  restoreMode(): void {
    const text = ignoreMissingPath(() => readFileSync(this.#unlockRecordFile, 'utf8'));
    if (!text) return;
    let record;
    try {
      record = JSON.parse(text) as UnlockRecord;
    } catch (error) {
      throw createCorruptionError(this.#unlockRecordFile, error);
    }
    using descriptor = ignoreMissingPath(() => this.openPath(record.path));
    if (descriptor) restoreLockedMode(descriptor, record);
    rmSync(this.#unlockRecordFile, { force: true });
  }

  /** Returns the directory descriptor and the path with which to open `path`. */
  #resolvePath(path: Path): [number, Path] {
    const repository = this.#repository;
    if (repository === undefined || !isWithin(path, REPOSITORY_PATH)) return [this.root.fd, path];
    const suffix = path.slice(REPOSITORY_PATH.length);
    return typeof repository === 'string' ? [AT_FDCWD, parsePath(repository) + suffix] : [repository.fd, `.${suffix}`];
  }

  #isOnOtherDevice(path: Path): boolean {
    const stats = this.lstat(path);
    return stats?.isDirectory() === true && stats.dev !== fstatSync(this.root.fd).dev;
  }

  #writeUnlockRecord(record: UnlockRecord): void {
    try {
      writeFileSync(this.#unlockRecordFile, JSON.stringify(record));
    } catch (error) {
      // A rollback must succeed on a full disk, so the record is optional.
      if (!isDiskFull(error)) throw error;
    }
  }

  [Symbol.dispose](): void {
    this.root[Symbol.dispose]();
    if (typeof this.#repository === 'object') this.#repository[Symbol.dispose]();
  }
}

/** Opens the upper directory `directory` of a stage, together with that of its repository if it has one. */
export const openUpperTree = (directory: string, unlockRecordFile: string, hasExternalRepository: boolean): Tree =>
  new Tree(directory, unlockRecordFile, undefined, hasExternalRepository ? getRepositoryLayer(directory) : undefined);

/** The stored modes of an entry: `locked` is the original mode, and `open` is the temporary mode. */
interface UnlockRecord {
  path: Path;
  inode: number;
  locked: number;
  open: number;
}

function restoreLockedMode(descriptor: Descriptor, record: UnlockRecord): void {
  const { inode, mode } = createEntry(fstatSync(descriptor.fd));
  if (inode === record.inode && mode === record.open) chmodSync(descriptor.path, record.locked);
}

export class PathTooLongError extends Refusal {
  constructor(directory: Path) {
    const summary = `A path under ${quotePath(directory.slice(0, 80))} exceeds ${MAX_PATH_BYTES} bytes`;
    super('TOO_LARGE', `${summary}. Remove the path, or discard all changes.`);
  }
}
