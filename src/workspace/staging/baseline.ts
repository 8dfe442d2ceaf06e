import type { Stats } from 'node:fs';
import { getErrorCode, ignoreError } from '../../common/protocol/refusal.ts';
import { tryComputeDigest } from './content.ts';
import { type Entry, createEntry, isDirectory, isSameExceptCtime, isUnmodified } from './entry.ts';
import { isGitIndex } from './git-index.ts';
import { joinPath, getBaseName, getParentPath, type Path } from './paths.ts';
import { readRecords, writeRecords } from './records.ts';
import { canDeferScan, getCutoffTime, readClocks, type ScanStart } from './scan-clock.ts';
import { PathTooLongError, type Tree } from './tree.ts';
import { waitForClockTick } from '../../common/yielder.ts';

type EntryRow = [string, Entry['type'], number, number, number, number, number, string | null];
/** The keys are part of the stored format. */
type BaselineRecord =
  | { apply: string }
  | { settled: Path }
  | { gone: Path }
  | { folder: Path; rows: EntryRow[] }
  // Since format version 2.
  | { uncertain: Path }
  | { pending: Path[]; start: ScanStart };
const ROWS_PER_LINE = 512;
/** The approximate number of entries that `scanPartially` records. */
const PARTIAL_SCAN_ENTRY_COUNT = 500;
/** Estimates the number of entries in a directory or a git index from its size. */
const BYTES_PER_ENTRY = 32;
/** Marks an entry that the host may have changed before it was recorded. No host entry matches it. */
const UNKNOWN_INODE = -1;

/** A snapshot of the workspace's metadata, against which both staged changes and host edits are detected. */
export class Baseline {
  /** The token of the last successful apply. Saving it commits that apply. */
  applyToken = '';
  /** Upper entries that have been applied. The overlay may remove one without leaving a whiteout. */
  readonly appliedPaths = new Set<Path>();
  /** Deletions that have been applied. A file that the host later creates at such a path is not a change. */
  readonly appliedDeletions = new Set<Path>();
  /** The entries of host files at the time the caller read them. They override every later scan. */
  pinnedEntries: ReadonlyMap<Path, Entry> = new Map();
  readonly #directories = new Map<Path, Map<string, Entry>>();
  /** Paths whose mode and child names, or whose absence, the host may have changed before they were recorded. */
  readonly #uncertainPaths = new Set<Path>();
  /** The directories that are not listed yet and the git indexes that have no digest yet, as of the time `start`. */
  #deferredScan: { pending: Path[]; start: ScanStart } | undefined;

  /** Records the metadata of every path in `host`. Reads no file content, except for git indexes. */
  static async scan(host: Tree, signal?: AbortSignal): Promise<Baseline> {
    const baseline = new Baseline();
    await baseline.#scanPaths(host, [''], signal);
    await waitForClockTick();
    return baseline;
  }

  /**
   * Records the top levels of `host`, and `completeScan` records the others. The baseline reflects the host from one
   * clock tick after this call returns.
   */
  static async scanPartially(host: Tree, signal?: AbortSignal): Promise<Baseline> {
    const baseline = new Baseline();
    const maxEntryCount = canDeferScan(host) ? PARTIAL_SCAN_ENTRY_COUNT : Infinity;
    const pendingPaths = await baseline.#scanPaths(host, [''], signal, maxEntryCount);
    if (pendingPaths.length > 0) baseline.#deferredScan = { pending: pendingPaths, start: readClocks() };
    return baseline;
  }

  static async load(file: string): Promise<Baseline> {
    const baseline = new Baseline();
    const addRecord = (record: unknown): void => {
      const line = record as BaselineRecord;
      if ('apply' in line) baseline.applyToken = line.apply;
      else if ('settled' in line) baseline.appliedPaths.add(line.settled);
      else if ('gone' in line) baseline.appliedDeletions.add(line.gone);
      else if ('uncertain' in line) baseline.markUncertain(line.uncertain);
      else if ('pending' in line) baseline.#deferredScan = line;
      else {
        const directory = baseline.#getOrCreateDirectory(line.folder);
        for (const [name, type, mode, size, inode, mtime, ctime, digest] of line.rows) {
          directory.set(name, { type, mode, size, inode, mtime, ctime, digest: digest ?? undefined });
        }
      }
    };
    await readRecords(file, addRecord, [1, 2]);
    return baseline;
  }

  get isPartial(): boolean {
    return this.#deferredScan !== undefined;
  }

  /** Records the paths that `scanPartially` deferred. Jobs and host processes may have run since. */
  async completeScan(host: Tree, signal?: AbortSignal): Promise<this> {
    if (this.#deferredScan) await this.#scanPaths(host, this.#deferredScan.pending, signal);
    this.#deferredScan = undefined;
    return this;
  }

  /** Uses the lowest format version that can represent the baseline. */
  save(file: string): Promise<void> {
    return writeRecords(file, this.#serializeLines(), this.isPartial || this.#uncertainPaths.size > 0 ? 2 : 1);
  }

  /** Whether the host may have changed `path` even if it matches `getEntry(path)`. */
  isUncertain(path: Path): boolean {
    if (this.#uncertainPaths.has(path)) return true;
    return path !== '' && !this.getEntry(path) && this.isUncertain(getParentPath(path));
  }

  markUncertain(path: Path): void {
    this.#uncertainPaths.add(path);
  }

  getChildren(directory: Path): ReadonlyMap<string, Entry> {
    return this.#directories.get(directory) ?? new Map();
  }

  getEntry(path: Path): Entry | undefined {
    return this.#directories.get(getParentPath(path))?.get(getBaseName(path));
  }

  setEntry(path: Path, entry: Entry | undefined): void {
    if (entry) this.#getOrCreateDirectory(getParentPath(path)).set(getBaseName(path), entry);
    else this.#directories.get(getParentPath(path))?.delete(getBaseName(path));
  }

  pinEntries(entries: ReadonlyMap<Path, Entry>): this {
    this.pinnedEntries = entries;
    for (const [path, entry] of entries) this.setEntry(path, entry);
    return this;
  }

  /** Whether the host has changed since this snapshot, other than at pinned paths. */
  async isStale(host: Tree, signal?: AbortSignal): Promise<boolean> {
    if (this.#uncertainPaths.size > 0) return true;
    const newBaseline = (await Baseline.scan(host, signal)).pinEntries(this.pinnedEntries);
    for (const [directory, children] of [...newBaseline.#directories, ...this.#directories]) {
      for (const name of children.keys())
        if (!isUnmodified(this.getChildren(directory).get(name), newBaseline.getChildren(directory).get(name)))
          return true;
      await host.yieldIfDue();
    }
    return false;
  }

  deleteDescendants(path: Path): void {
    for (const [name, entry] of this.getChildren(path))
      if (isDirectory(entry)) this.deleteDescendants(joinPath(path, name));
    this.#directories.delete(path);
  }

  /** rename() and unlink() update the ctime of all hard links. Records the new ctime where an apply caused it. */
  async refreshCtimes(host: Tree, movedEntries: Entry[]): Promise<boolean> {
    const ctimes = new Map(movedEntries.map(({ inode, ctime }) => [inode, ctime]));
    let isUpdated = false;
    for (const [directory, children] of this.#directories) {
      for (const [name, entry] of children) {
        if (isDirectory(entry) || ctimes.get(entry.inode) !== entry.ctime) continue;
        const hostEntry = host.getEntry(joinPath(directory, name));
        await host.yieldIfDue();
        if (!hostEntry || hostEntry.ctime === entry.ctime || !isSameExceptCtime(entry, hostEntry)) continue;
        children.set(name, { ...entry, ctime: hostEntry.ctime });
        isUpdated = true;
      }
      await host.yieldIfDue();
    }
    return isUpdated;
  }

  /** Scans `paths` and their descendants, breadth first. Returns the paths that exceed `maxEntryCount`. */
  async #scanPaths(host: Tree, paths: Path[], signal?: AbortSignal, maxEntryCount = Infinity): Promise<Path[]> {
    const [queue, skippedPaths]: [Path[], Path[]] = [[...paths], []];
    let entryCount = 0;
    // The iterator also visits the paths that the loop appends.
    for (const path of queue) {
      signal?.throwIfAborted();
      const entry = this.getEntry(path);
      if (entry && entryCount + entry.size / BYTES_PER_ENTRY > maxEntryCount) skippedPaths.push(path);
      else if (entry?.type === 'file') entry.digest = await tryComputeDigest(host, path, entry);
      else {
        for (const [name, stats] of await listReadableChildren(host, path)) {
          const [childPath, child] = [joinPath(path, name), createEntry(stats)];
          if (isDirectory(child) || (child.type === 'file' && isGitIndex(childPath))) queue.push(childPath);
          this.#getOrCreateDirectory(path).set(name, child);
          entryCount++;
        }
        if (this.#deferredScan) this.#markLaterChanges(host, path, getCutoffTime(this.#deferredScan.start));
      }
    }
    return skippedPaths;
  }

  /**
   * Marks what the host may have changed in `directory` from `cutoffTime` until it was listed. A write, a chmod, a link
   * and a rename each update the inode's ctime, and a change of a name also updates that of its directory.
   */
  #markLaterChanges(host: Tree, directory: Path, cutoffTime: number): void {
    const hostEntry = ignoreError(() => host.getEntry(directory));
    // The entries of a directory that was renamed to this path have old ctimes.
    const isReplaced = !hostEntry || hostEntry.inode !== this.getEntry(directory)?.inode;
    const hasChanged = isReplaced || hostEntry.ctime >= cutoffTime;
    if (hasChanged) this.markUncertain(directory);
    for (const child of this.getChildren(directory).values()) {
      // A subdirectory of an unchanged directory was not renamed, regardless of its own ctime.
      if (isReplaced || (child.ctime >= cutoffTime && (hasChanged || !isDirectory(child)))) child.inode = UNKNOWN_INODE;
    }
  }

  #getOrCreateDirectory(path: Path): Map<string, Entry> {
    return this.#directories.getOrInsertComputed(path, () => new Map());
  }

  *#serializeLines(): Generator<BaselineRecord> {
    yield { apply: this.applyToken };
    if (this.#deferredScan) yield this.#deferredScan;
    for (const path of this.#uncertainPaths) yield { uncertain: path };
    for (const path of this.appliedPaths) yield { settled: path };
    for (const path of this.appliedDeletions) yield { gone: path };
    for (const [directory, children] of this.#directories) {
      const rows: EntryRow[] = [];
      for (const [name, { type, mode, size, inode, mtime, ctime, digest }] of children) {
        rows.push([name, type, mode, size, inode, mtime, ctime, digest ?? null]);
        if (rows.length === ROWS_PER_LINE) yield { folder: directory, rows: rows.splice(0) };
      }
      if (rows.length > 0) yield { folder: directory, rows };
    }
  }
}

/** An unlistable directory does not prevent staging: a path that is not in the baseline is never overwritten. */
async function listReadableChildren(host: Tree, directory: Path): Promise<Map<string, Stats>> {
  try {
    return await host.listChildren(directory);
  } catch (error) {
    if (getErrorCode(error) === 'EACCES' || error instanceof PathTooLongError) return new Map();
    throw error;
  }
}
