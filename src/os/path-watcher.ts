import type { Stats } from 'node:fs';
import { basename, dirname } from 'node:path';
import { decodePath, pathToBytes } from '../common/path-encoding.ts';
import { isMac } from '../common/platform.ts';
import { ignoreError } from '../common/protocol/refusal.ts';
import { INOTIFY_BITS, Inotify } from './ffi/inotify.ts';
import { findLocalFileSystem } from './file-system-types.ts';
import { MountTable } from './mount-table.ts';
import { getAncestors } from './paths.ts';

const WATCH_MASK = INOTIFY_BITS.ENTRIES | INOTIFY_BITS.ATTRIB | INOTIFY_BITS.SELF | INOTIFY_BITS.NO_FOLLOW;
/** Watches count against fs.inotify.max_user_watches, most of which the workspace directory indexes need. */
const MAX_WATCHES = 2048;
/** A wildcard for every child name of a directory, since no name has a slash. */
const ANY_NAME = '/';
const MAX_NAMES = 16 * MAX_WATCHES;

/** Whether inotify reports every change to the file system that contains `path`. */
const isLocalFileSystem = (path: string): boolean => ignoreError(() => findLocalFileSystem(path)) !== undefined;

/** Some file systems ignore case and Unicode normalization in names. */
const foldName = (name: string): string => name.normalize().toUpperCase();

/**
 * Uses inotify to detect that a host path is created, removed, renamed or mounted over, or changes owner or mode.
 * Content is not covered: a write through mmap() raises no event.
 */
export class PathWatcher implements Disposable {
  #inotify = isMac ? undefined : Inotify.open();
  readonly #mounts = new MountTable();
  /** The tracked child names for each watch descriptor. */
  readonly #namesByWatch = new Map<number, Set<string>>();
  #nameCount = 0;
  #epoch = 0;

  /** Returns a counter that increases when a watched path changes. */
  getEpoch(): number {
    const inotify = this.#inotify;
    if (!inotify) return ++this.#epoch + this.#mounts.getVersion();
    inotify.drainEvents((watch, _, name) => {
      // An event with no name is about the watched file itself, or is an overflow.
      const names = this.#namesByWatch.get(watch);
      if (name.length === 0 || names?.has(ANY_NAME) || names?.has(foldName(decodePath(name)))) this.#epoch++;
    });
    if (this.#namesByWatch.size > MAX_WATCHES || this.#nameCount > MAX_NAMES) {
      for (const watch of this.#namesByWatch.keys()) inotify.unwatch(watch);
      this.#namesByWatch.clear();
      this.#nameCount = 0;
      this.#epoch++;
    }
    return this.#epoch + this.#mounts.getVersion();
  }

  /**
   * Adds watches for `entries` (parents first) and returns the covered paths. A path is covered only if all its
   * ancestors are. Earlier changes are not reported, so the caller must lstat() every path again. For the directories in
   * `listedPaths`, a change to any entry counts.
   */
  watchPaths(entries: ReadonlyMap<string, Stats | undefined>, listedPaths?: ReadonlySet<string>): Set<string> {
    /** The child names of each covered path; undefined for a missing path, which has no children. */
    const namesByPath = new Map<string, Set<string> | undefined>();
    // A missing path needs no watch, only a name in its parent's.
    if (entries.size > MAX_NAMES / 4 || [...entries.values()].filter(Boolean).length > MAX_WATCHES / 4)
      return new Set();
    for (const [path, stats] of entries) {
      const parentPath = getAncestors(path).find((directory) => entries.has(directory)) ?? '/';
      const parentStats = entries.get(parentPath);
      const isDirectChild = parentPath === dirname(path) && !parentStats?.isSymbolicLink();
      if (path !== '/' && (!namesByPath.has(parentPath) || (parentStats && !isDirectChild))) continue;
      const siblingNames = namesByPath.get(parentPath);
      if (siblingNames) this.#nameCount += -siblingNames.size + siblingNames.add(foldName(basename(path))).size;
      const isSameFileSystem = path !== '/' && stats?.dev === parentStats?.dev;
      const names =
        stats && (isSameFileSystem || (!stats.isSymbolicLink() && isLocalFileSystem(path))) && this.#addWatch(path);
      if (names && listedPaths?.has(path)) names.add(ANY_NAME);
      if (names !== false) namesByPath.set(path, names);
    }
    return new Set(namesByPath.keys());
  }

  [Symbol.dispose](): void {
    this.#inotify?.close();
    this.#inotify = undefined;
    this.#mounts[Symbol.dispose]();
  }

  /** A file needs its own watch, because its mode can be changed through a hard link in another directory. */
  #addWatch(path: string): Set<string> | false {
    const watch = this.#inotify?.watch(pathToBytes(path), WATCH_MASK) ?? -1;
    return watch >= 0 && this.#namesByWatch.getOrInsertComputed(watch, () => new Set());
  }
}
