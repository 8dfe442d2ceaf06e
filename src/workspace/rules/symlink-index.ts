import { type Dirent, opendirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { setImmediate, setTimeout } from 'node:timers/promises';
import { Mutex } from '../../common/mutex.ts';
import { decodePath, pathToBytes } from '../../common/path-encoding.ts';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { Inotify, INOTIFY_BITS } from '../../os/ffi/inotify.ts';
import { findLocalFileSystem } from '../../os/file-system-types.ts';
import { getFileIdentity, getFileVersion, isRecentlyChanged, listDirectory, tryLstat } from '../../os/paths.ts';
import { type UserAccount, withFsCredentials } from '../../os/user-account.ts';

/** The index is filled breadth first, up to these limits. The other directories' trees are searched, and then polled. */
const MAX_DIRECTORY_COUNT = 20_000;
const MAX_SUBDIRECTORY_COUNT = 250_000;
const MAX_DIRECTORY_BYTES = 2 ** 20;
/** The total length of the symlinks' paths. */
const MAX_LINK_BYTES = 2 ** 27;
/** The user's other programs, such as editors and jobs' file watchers, share fs.inotify.max_user_watches. */
const MAX_WATCH_FRACTION = 0.25;
const TIME_SLICE_MS = 10;
/** Polling uses 5% of a CPU. */
const POLL_SLICE_MS = 1;
const POLL_DELAY_MS = 19;
const SKIPPED_NAMES = new Set(['.git', 'node_modules', 'site-packages']);
/** With ONESHOT, a job that creates many files in a directory causes one event. */
const WATCH_MASK = INOTIFY_BITS.ENTRIES + INOTIFY_BITS.SELF + INOTIFY_BITS.ONLYDIR_NO_FOLLOW + INOTIFY_BITS.ONESHOT;

interface Listing {
  readonly identity: string;
  /** Undefined if the directory may have changed within one clock tick of the listing. */
  readonly version: string | undefined;
  readonly watch: number;
  readonly subdirectories: readonly string[];
}

const readWatchLimit = (): number =>
  Number(ignoreError(() => readFileSync('/proc/sys/fs/inotify/max_user_watches', 'utf8')) ?? 0) * MAX_WATCH_FRACTION;

const sumLengths = (paths: readonly string[]): number => paths.reduce((sum, { length }) => sum + length, 0);

const selectChildren = (path: string, entries: readonly Dirent[]): Record<'links' | 'subdirectories', string[]> => ({
  links: entries.filter((entry) => entry.isSymbolicLink()).map(({ name }) => join(path, name)),
  subdirectories: entries
    .filter((entry) => entry.isDirectory() && !SKIPPED_NAMES.has(entry.name))
    .map(({ name }) => join(path, name)),
});

/** Yields the entries of `path` until the first error. One readdir() of a large directory would block the event loop. */
function* readEntryBatches(path: string): Generator<Dirent[]> {
  try {
    const stats = tryLstat(path);
    if (!stats?.isDirectory()) return;
    if (stats.size <= MAX_DIRECTORY_BYTES) {
      yield listDirectory(path);
      return;
    }
    using directory = opendirSync(pathToBytes(path), { encoding: 'buffer' as BufferEncoding });
    for (let entry; (entry = directory.readSync());)
      yield entry.isFile() ? [] : [Object.assign(entry, { name: decodePath(entry.name as unknown as Buffer) })];
  } catch {
    // The directory was removed, or the account cannot read it.
  }
}

/** The symlinks of one workspace. After the first search, an update lists only the directories that changed. */
export class SymlinkIndex implements Disposable {
  /** The indexes that have an inotify instance. */
  static readonly #openIndexes = new Set<SymlinkIndex>();
  readonly #root: string;
  readonly #maxWatchCount: number;
  readonly #maxDirectoryCount: number;
  readonly #account: UserAccount;
  readonly #mutex = new Mutex();
  #inotify = Inotify.open();
  readonly #listings = new Map<string, Listing>();
  readonly #linksByDirectory = new Map<string, string[]>();
  readonly #pathsByWatch = new Map<number, string>();
  /** The directories without an active watch, which each update checks with lstat(). */
  readonly #unwatchedPaths = new Set<string>();
  /** Whether each device has a local file system. */
  readonly #localDevices = new Map<number, boolean>();
  /** The identity of each directory that exceeds a limit. `#linksByDirectory` has the symlinks of its whole tree. */
  readonly #polledDirectories = new Map<string, string>();
  /** The polled directories whose first search has not ended. */
  readonly #unsearchedPaths = new Set<string>();
  #isPolling = false;
  #subdirectoryCount = 0;
  #linkBytes = 0;
  #links: readonly string[] | undefined;

  /** `maxWatchCount` limits the watches of all indexes together. */
  constructor(
    root: string,
    account: UserAccount,
    maxWatchCount = readWatchLimit(),
    maxDirectoryCount = MAX_DIRECTORY_COUNT,
  ) {
    SymlinkIndex.#openIndexes.add(this);
    this.#maxWatchCount = maxWatchCount;
    this.#maxDirectoryCount = maxDirectoryCount;
    this.#root = root;
    this.#account = account;
  }

  /** Returns the same array as the previous call if no symlink has been added or removed. Rejects above MAX_LINK_BYTES. */
  listLinks(): Promise<readonly string[]> {
    return this.#mutex.withLock(async () => {
      this.#inotify?.drainEvents((watch, mask) => {
        const path = this.#pathsByWatch.get(watch);
        for (const changedPath of mask & INOTIFY_BITS.OVERFLOW ? this.#listings.keys() : path ? [path] : [])
          this.#unwatchedPaths.add(changedPath);
      });
      for (const steps = this.#updateListings(); this.#runSlice(steps, TIME_SLICE_MS);) await setImmediate();
      if (this.#polledDirectories.size > 0 && !this.#isPolling) void this.#pollDirectories();
      if (this.#linkBytes > MAX_LINK_BYTES)
        throw new RangeError(`the paths of the symlinks in ${this.#root} exceed ${MAX_LINK_BYTES} bytes`);
      return (this.#links ??= [...this.#linksByDirectory.values()].flat());
    });
  }

  [Symbol.dispose](): void {
    SymlinkIndex.#openIndexes.delete(this);
    this.#inotify?.close();
    this.#inotify = undefined;
  }

  /** Runs `steps` for `durationMs`. Returns whether any may remain. */
  #runSlice(steps: Iterator<undefined>, durationMs: number): boolean {
    return withFsCredentials(this.#account, () => {
      for (const deadline = performance.now() + durationMs; performance.now() < deadline;)
        if (steps.next().done) return false;
      return true;
    });
  }

  *#updateListings(): Generator<undefined> {
    const queue = new Set([this.#root, ...this.#unwatchedPaths]);
    for (const path of queue) {
      for (const subdirectory of this.#updateListing(path)) {
        // It may have been listed earlier in this update, and then removed with a replaced ancestor.
        queue.delete(subdirectory);
        queue.add(subdirectory);
      }
      yield;
    }
    for (const path of this.#unsearchedPaths) {
      if (this.#linkBytes > MAX_LINK_BYTES) return;
      yield* this.#searchTree(path);
      this.#unsearchedPaths.delete(path);
    }
  }

  /** Searches each polled directory once. No job waits for this. */
  async #pollDirectories(): Promise<void> {
    this.#isPolling = true;
    const steps = this.#polledDirectories
      .keys()
      .filter((path) => !this.#unsearchedPaths.has(path))
      .flatMap((path) => this.#searchTree(path));
    do await setTimeout(POLL_DELAY_MS, undefined, { ref: false });
    while (SymlinkIndex.#openIndexes.has(this) && ignoreError(() => this.#runSlice(steps, POLL_SLICE_MS)));
    steps.return?.();
    this.#isPolling = false;
  }

  /** Finds the symlinks beneath the polled directory `root`, and stores no listing. */
  *#searchTree(root: string): Generator<undefined> {
    const identity = this.#polledDirectories.get(root);
    const links = [];
    for (let paths = [root], linkBytes = 0, path; linkBytes <= MAX_LINK_BYTES && (path = paths.pop());) {
      for (const entries of readEntryBatches(path)) {
        const children = selectChildren(path, entries);
        for (const subdirectory of children.subdirectories) paths.push(subdirectory);
        for (const link of children.links) links.push(link);
        if ((linkBytes += sumLengths(children.links)) > MAX_LINK_BYTES) break;
        yield;
      }
    }
    if (identity !== undefined && this.#polledDirectories.get(root) === identity) this.#setLinks(root, links);
  }

  /** Returns the subdirectories that have no listing yet. */
  #updateListing(path: string): string[] {
    const stats = tryLstat(path);
    const oldListing = this.#listings.get(path);
    if (stats && oldListing && oldListing.version === getFileVersion(stats)) return [];
    const identity = stats?.isDirectory() ? getFileIdentity(stats) : undefined;
    if (identity && this.#polledDirectories.get(path) === identity) return [];
    const isLarge = (stats?.size ?? 0) > MAX_DIRECTORY_BYTES;
    if (!identity || isLarge || oldListing?.identity !== identity) this.#removeListing(path);
    if (!stats || !identity) return [];
    const isFull =
      this.#listings.size >= this.#maxDirectoryCount ||
      this.#subdirectoryCount >= MAX_SUBDIRECTORY_COUNT ||
      this.#linkBytes > MAX_LINK_BYTES;
    if (isLarge || (isFull && !this.#listings.has(path))) {
      this.#polledDirectories.set(path, identity);
      this.#unsearchedPaths.add(path);
      return [];
    }

    // The watch precedes the listing, so that it misses no change.
    const watch = this.#addWatch(path, stats.dev);
    const { links, subdirectories } = selectChildren(path, ignoreError(() => listDirectory(path)) ?? []);
    const previousListing = this.#listings.get(path);
    const removedPaths = previousListing && new Set(previousListing.subdirectories).difference(new Set(subdirectories));
    for (const removedPath of removedPaths ?? []) this.#removeListing(removedPath);
    this.#subdirectoryCount += subdirectories.length - (previousListing?.subdirectories.length ?? 0);
    const version = isRecentlyChanged(stats) ? undefined : getFileVersion(stats);
    this.#listings.set(path, { identity, version, watch, subdirectories });
    if (previousListing) this.#pathsByWatch.delete(previousListing.watch);
    if (watch >= 0) this.#pathsByWatch.set(watch, path);
    this.#unwatchedPaths[watch >= 0 ? 'delete' : 'add'](path);
    this.#setLinks(path, links);
    return subdirectories.filter((subdirectory) => !this.#listings.has(subdirectory));
  }

  /** Returns the watch descriptor, or a negative number if the directory gets none. */
  #addWatch(path: string, device: number): number {
    const isLocal = this.#localDevices.getOrInsertComputed(
      device,
      () => !!ignoreError(() => findLocalFileSystem(path)),
    );
    const watchCount = SymlinkIndex.#openIndexes.values().reduce((sum, index) => sum + index.#pathsByWatch.size, 0);
    if (!isLocal || !this.#inotify || watchCount >= this.#maxWatchCount) return -1;
    return this.#inotify.watch(pathToBytes(path), WATCH_MASK);
  }

  #removeListing(path: string): void {
    const listing = this.#listings.get(path);
    this.#unwatchedPaths.delete(path);
    this.#unsearchedPaths.delete(path);
    this.#polledDirectories.delete(path);
    this.#setLinks(path, []);
    if (!listing) return;
    this.#listings.delete(path);
    this.#subdirectoryCount -= listing.subdirectories.length;
    // A renamed directory keeps its watch, which may already belong to its new path.
    if (this.#pathsByWatch.get(listing.watch) === path && this.#pathsByWatch.delete(listing.watch))
      this.#inotify?.unwatch(listing.watch);
    for (const subdirectory of listing.subdirectories) this.#removeListing(subdirectory);
  }

  #setLinks(directory: string, links: string[]): void {
    const oldLinks = this.#linksByDirectory.get(directory) ?? [];
    if (links.length === oldLinks.length && links.every((link, index) => link === oldLinks[index])) return;
    this.#linkBytes += sumLengths(links) - sumLengths(oldLinks);
    if (links.length > 0) this.#linksByDirectory.set(directory, links);
    else this.#linksByDirectory.delete(directory);
    this.#links = undefined;
  }
}
