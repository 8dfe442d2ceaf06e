import { closeSync, fstatSync, futimesSync, lstatSync, mkdirSync, openSync, rmSync } from 'node:fs';
import { type Stats, writeFileSync } from 'node:fs';
import { Mutex } from '../../common/mutex.ts';
import { getErrorCode } from '../../common/protocol/refusal.ts';
import { findEnclosingPath, getBaseName, getParentPath, type Path } from '../staging/paths.ts';
import { Tree } from '../staging/tree.ts';
import { isRepositoryFile, listRepositoryFiles } from './bare-repositories.ts';
import { copyBlob, findBlobPath, linkBlob } from './blobs.ts';
import {
  formatHeader,
  getBlobPath,
  getEntryFiles,
  type JournalLine,
  type EntryOrigin,
  type RecordingScope,
} from './entry-files.ts';
import { createFileState, type FileState, getInodeKey, openRegularFile, toTreePath } from './file-state.ts';
import { formatNameRecord, MAX_NAME_LOG_BYTES, TREE_SUFFIX } from './name-log.ts';
import { findHardLinks, isEmptyDirectory, walkDescendants } from './walk.ts';

export const MAX_PATH_COUNT = 500_000;

/**
 * The kinds of pending change to a path. After `metadata` or `move`, a file's content is still in its inode. `moveCreated`
 * renames a directory that the operation created.
 */
export const CHANGE_INTENTS = ['create', 'metadata', 'move', 'moveCreated', 'write', 'remove'] as const;
export type Intent = (typeof CHANGE_INTENTS)[number];

/** The history's services for its recorders. */
export interface RecorderHost {
  readonly recorders: ReadonlySet<Recorder>;
  isRebuildable(path: Path, workspace: string): boolean;
  /** Evicts older data until `byteCount` more bytes fit. Throws ENOSPC if they cannot. */
  reserveBytes(byteCount: number, isRebuildable: boolean): Promise<void>;
}

/** `isLink` is true for a hard link to the original inode, and false for a copy. */
type Blob = Readonly<{ path: string; isLink: boolean; isRebuildable: boolean; byteCount: number }>;

/** An inode that existed before the first change. */
interface OriginalInode {
  readonly state: FileState;
  /** The first of its original paths that was recorded. */
  readonly path: Path;
  readonly hasOtherLinks: boolean;
  blob?: Blob | undefined;
  /** True if it was changed or removed with no blob, which is allowed in a rebuildable directory. */
  isLost?: boolean;
}

/** Records the original state of each path that one operation changes, in a journal that survives a crash. */
export class Recorder implements Disposable {
  readonly directory: string;
  readonly scope: RecordingScope;
  /** Rooted at `/`. */
  readonly tree: Tree;
  origin: EntryOrigin;
  readonly originalStates = new Map<Path, FileState | undefined>();
  /** The paths beneath which a path that is not in `originalStates` was absent. */
  readonly completePaths = new Set<Path>();
  /** The paths that were the config or a hook of a bare repository when they were recorded. */
  readonly repositoryPaths = new Set<Path>();
  readonly inodes = new Map<string, OriginalInode>();
  /** The size of the blobs. */
  byteCount = 0;
  readonly mutex = new Mutex();
  readonly #host: RecorderHost;
  /** Serializes the saving of blobs, which other recorders also request. Nothing else is locked while it is. */
  readonly #blobMutex = new Mutex();
  readonly #journalFd: number;
  #nameLogFd: number | undefined;
  #nameLogBytes = 0;
  /** The paths in new or moved directories that the operation has written. The broker omits those that it created. */
  readonly #nestedPaths = new Set<Path>();
  /** The inodes that were at `#nestedPaths` when their directory was renamed. They have no original state. */
  readonly #createdInodes = new Set<string>();
  /** The `repositoryPaths` whose content has not been copied yet. */
  readonly #unsavedPaths = new Set<Path>();
  #hardLinksPromise: Promise<Map<string, Path[]>> | undefined;
  #unwrittenText: string;

  /** `journalLines` resumes the recording in `directory` after a crash. */
  constructor(
    host: RecorderHost,
    directory: string,
    scope: RecordingScope,
    origin: EntryOrigin,
    journalLines?: readonly JournalLine[],
  ) {
    const files = getEntryFiles(directory);
    mkdirSync(directory, { recursive: true, mode: 0o700 });
    this.#host = host;
    this.directory = directory;
    this.scope = scope;
    this.origin = origin;
    this.#journalFd = openSync(files.journal, 'a', 0o600);
    this.tree = new Tree('/', files.unlockRecord, scope.client);
    // The newline ends a line that a crash truncated.
    this.#unwrittenText = journalLines ? '\n' : `${formatHeader(scope)}${JSON.stringify({ origin })}\n`;
    for (const line of journalLines ?? []) this.#applyLine(line);
  }

  setOrigin(origin: EntryOrigin): void {
    this.#addLine({ origin });
  }

  /** Saves the state of `path` that `intent` would change. If this rejects, the change must not be made. */
  preservePath(path: Path, intent: Intent): Promise<void> {
    return this.mutex.withLock(async () => {
      const stats = this.tree.lstat(path);
      if (stats?.isDirectory() && (intent === 'move' || intent === 'moveCreated')) this.#recordCreatedInodes(path);
      if (intent === 'moveCreated') return;
      const isRecorded = this.#recordPath(path, stats);
      if (stats?.isDirectory() && isRecorded && !this.completePaths.has(path)) {
        if (intent === 'move') await this.#recordDescendants(path);
        if (intent === 'move' || (intent === 'remove' && isEmptyDirectory(this.tree, path)))
          this.#addLine({ complete: path });
      }
      if (stats?.isFile() && intent !== 'move') await this.#recordHardLinks(path, stats);
      this.#flushJournal();
      for (const recorder of this.#host.recorders) recorder.#logName(path, recorder !== this);
      for (const unsavedPath of this.#unsavedPaths) {
        const unsavedStats = this.tree.lstat(unsavedPath);
        if (unsavedStats?.isFile())
          await this.#blobMutex.withLock(() => this.#saveContent(unsavedPath, unsavedStats, 'write', false));
        this.#unsavedPaths.delete(unsavedPath);
      }
      if (!stats?.isFile() || (intent !== 'write' && intent !== 'remove')) return;
      // Another operation may have moved this inode, and still need its content.
      for (const recorder of this.#host.recorders)
        if (recorder.inodes.has(getInodeKey(stats)))
          await recorder.#blobMutex.withLock(() => recorder.#saveContent(path, stats, intent, recorder === this));
    });
  }

  /** Returns a new descriptor that appends to the name log. */
  openNameLog(): number {
    return openSync(getEntryFiles(this.directory).names, 'a', 0o600);
  }

  /** Throws ENOSPC, before any entry is evicted, if the files at `paths` are too large to be saved together. */
  async reserveContent(paths: readonly Path[]): Promise<void> {
    const bytesByInode = new Map<number, number>();
    for (const path of paths) {
      const stats = this.#host.isRebuildable(path, this.scope.workspace) ? undefined : this.tree.lstat(path);
      if (stats?.isFile() && !this.inodes.has(getInodeKey(stats))) bytesByInode.set(stats.ino, stats.blocks * 512);
      await this.tree.yieldIfDue();
    }
    const byteCount = bytesByInode.values().reduce((sum, fileBytes) => sum + fileBytes, 0);
    if (byteCount > 0) await this.#host.reserveBytes(byteCount, false);
  }

  /** Updates the journal's mtime. After a crash, a file with a later ctime was changed by another process. */
  touchJournal(): void {
    futimesSync(this.#journalFd, new Date(), new Date());
  }

  /** Deletes the blobs that `shouldDelete` selects. */
  deleteBlobs(shouldDelete: (inode: string, blob: Blob) => boolean): void {
    for (const [key, inode] of this.inodes) {
      if (!inode.blob || !shouldDelete(key, inode.blob)) continue;
      rmSync(inode.blob.path, { force: true });
      this.byteCount -= inode.blob.byteCount;
      Object.assign(inode, { blob: undefined, isLost: true });
    }
  }

  [Symbol.dispose](): void {
    closeSync(this.#journalFd);
    if (this.#nameLogFd !== undefined) closeSync(this.#nameLogFd);
    this.tree[Symbol.dispose]();
  }

  /** Returns false if this operation moved the inode there, and the path was absent before. */
  #recordPath(path: Path, stats: Stats | undefined): boolean {
    const isNested = findEnclosingPath(getParentPath(path), this.completePaths) !== undefined;
    const inode = stats && this.inodes.get(getInodeKey(stats));
    if (isNested && !inode) this.#nestedPaths.add(path);
    if (this.originalStates.has(path)) return true;
    // Any other file in such a directory was created by another process, and must be saved.
    if (isNested && stats && (inode ?? this.#createdInodes.has(getInodeKey(stats)))) return false;
    if (this.originalStates.size >= MAX_PATH_COUNT)
      throw Object.assign(new Error(`one job can change at most ${MAX_PATH_COUNT} existing paths`), { code: 'ENOSPC' });
    const before = inode?.state ?? (stats && createFileState(this.tree, path, stats));
    if (before && !inode)
      this.inodes.set(before.inode, { state: before, path, hasOtherLinks: (stats?.nlink ?? 0) > 1 });
    const wasInRepository = before && before.type !== 'directory' && isRepositoryFile(this.tree, path);
    this.#addLine({ path, before, ...(wasInRepository && { wasInRepository }) });
    if (wasInRepository) this.#unsavedPaths.add(path);
    for (const filePath of before ? listRepositoryFiles(this.tree, path) : [])
      this.#recordPath(filePath, this.tree.lstat(filePath));
    return true;
  }

  /** Another operation's tree in a new directory is included, since a rollback may reach this recording first. */
  #logName(path: Path, isOtherOperation: boolean): void {
    if (this.origin.kind !== 'job' || this.#nameLogBytes >= MAX_NAME_LOG_BYTES) return;
    const parentPath = getParentPath(path);
    if (isOtherOperation && findEnclosingPath(parentPath, this.completePaths) === undefined) return;
    const name = getBaseName(path) + (isOtherOperation ? TREE_SUFFIX : '');
    const record = `${formatNameRecord(this.tree.lstat(parentPath)?.ino ?? 0, name)}\0`;
    writeFileSync((this.#nameLogFd ??= this.openNameLog()), record, 'latin1');
    this.#nameLogBytes += record.length;
  }

  #recordCreatedInodes(directory: Path): void {
    for (const path of this.#nestedPaths) {
      if (!path.startsWith(`${directory}/`)) continue;
      const stats = this.tree.lstat(path);
      if (stats) this.#createdInodes.add(getInodeKey(stats));
      this.#nestedPaths.delete(path);
    }
  }

  async #recordDescendants(directory: Path): Promise<void> {
    const shouldEnter = (path: Path): boolean => !this.completePaths.has(path);
    for await (const [path, stats] of walkDescendants(this.tree, directory, shouldEnter)) this.#recordPath(path, stats);
  }

  /** A change to an inode changes its other paths, and an undo links a deleted path to them again. */
  async #recordHardLinks(path: Path, stats: Stats): Promise<void> {
    const { workspace } = this.scope;
    const isSearched = (candidate: Path): boolean =>
      !this.#host.isRebuildable(candidate, workspace) && !candidate.includes('/.git/objects');
    if (stats.nlink < 2 || !this.inodes.get(getInodeKey(stats))?.hasOtherLinks || !isSearched(path)) return;
    const hardLinks = await (this.#hardLinksPromise ??= findHardLinks(this.tree, toTreePath(workspace), isSearched));
    for (const link of hardLinks.get(getInodeKey(stats)) ?? []) this.#recordPath(link, this.tree.lstat(link));
  }

  async #saveContent(path: Path, stats: Stats, intent: 'write' | 'remove', canLink: boolean): Promise<void> {
    const inode = this.inodes.get(getInodeKey(stats));
    if (!inode || inode.isLost || (inode.blob && !(inode.blob.isLink && intent === 'write'))) return;
    const isRebuildable =
      inode.blob?.isRebuildable ??
      [inode.path, path].every((name) => this.#host.isRebuildable(name, this.scope.workspace));
    const blobPath = getBlobPath(this.directory, inode.state, isRebuildable);
    const byteCount = inode.blob ? 0 : stats.blocks * 512;
    try {
      await this.#host.reserveBytes(byteCount, isRebuildable);
      using file = openRegularFile(this.tree, path);
      // A write through another hard link would change the blob. Package managers replace such files instead.
      const isLinkable = canLink && intent === 'remove' && (fstatSync(file.fd).nlink === 1 || isRebuildable);
      const isLink = isLinkable && linkBlob(this.tree, path, file, blobPath);
      if (!isLink) await copyBlob(file, stats.size, blobPath, this.tree.yieldIfDue);
      inode.blob = { path: blobPath, isLink, isRebuildable, byteCount: stats.blocks * 512 };
      this.byteCount += byteCount;
    } catch (error) {
      if (!isRebuildable || getErrorCode(error) === undefined) throw error;
      this.deleteBlobs((key) => key === inode.state.inode);
      inode.isLost = true;
    }
  }

  #addLine(line: JournalLine): void {
    this.#unwrittenText += `${JSON.stringify(line)}\n`;
    this.#applyLine(line);
  }

  /** After a failure, the next call writes the same lines again. */
  #flushJournal(): void {
    const text = this.#unwrittenText;
    if (text === '') return;
    this.#unwrittenText = `\n${text}`;
    writeFileSync(this.#journalFd, text);
    this.#unwrittenText = '';
  }

  #applyLine(line: JournalLine): void {
    if ('origin' in line) this.origin = line.origin;
    else if ('complete' in line) this.completePaths.add(line.complete);
    else if ('path' in line) {
      const { path, before, wasInRepository } = line;
      this.originalStates.set(path, before);
      if (wasInRepository) this.repositoryPaths.add(path);
      if (before?.type !== 'directory') this.completePaths.add(path);
      if (before && !this.inodes.has(before.inode))
        this.inodes.set(before.inode, { state: before, path, hasOtherLinks: false, blob: this.#loadBlob(before) });
    }
  }

  /** Returns the blob of `state` that was saved before a crash. */
  #loadBlob(state: FileState): Blob | undefined {
    const path = findBlobPath(this.directory, state);
    if (path === undefined) return undefined;
    const stats = lstatSync(path);
    const isRebuildable = path === getBlobPath(this.directory, state, true);
    this.byteCount += stats.blocks * 512;
    return { path, isRebuildable, isLink: getInodeKey(stats) === state.inode, byteCount: stats.blocks * 512 };
  }
}
