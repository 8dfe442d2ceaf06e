import { closeSync, constants, type Dirent, fstatSync, openSync, readFileSync, type Stats } from 'node:fs';
import { dirname } from 'node:path';
import { LRUCache } from 'lru-cache';
import { isMac } from '../common/platform.ts';
import { ignoreError } from '../common/protocol/refusal.ts';
import type { PathWatcher } from './path-watcher.ts';
import {
  getFileVersion,
  getOnDiskCase,
  isRecentlyChanged,
  listDirectory,
  tryLstat,
  toNativePath,
  readLink,
} from './paths.ts';

export interface Symlink {
  readonly path: string;
  /** The fully resolved target. */
  readonly target: string;
}

export interface ResolvedPath {
  /** The path with all symlinks resolved. */
  readonly path: string;
  /** Undefined if `path` does not exist. */
  readonly stats: Stats | undefined;
  readonly links: readonly Symlink[];
}

const MAX_LINKS = 40;
const MAX_CACHED_ENTRIES = 20_000;

const isSameEntry = (a: Stats | undefined, b: Stats | undefined): boolean =>
  a?.ino === b?.ino &&
  a?.dev === b?.dev &&
  a?.birthtimeMs === b?.birthtimeMs &&
  a?.uid === b?.uid &&
  a?.gid === b?.gid &&
  a?.mode === b?.mode;

const isSameContent = (a: Stats | undefined, b: Stats | undefined): boolean =>
  a?.ctimeMs === b?.ctimeMs && a?.size === b?.size;

/** Reads a regular file of at most `maxBytes`. A job may have enlarged `path` or replaced it with a FIFO. */
export function readFileBounded(path: string, maxBytes: number): Buffer | undefined {
  let fd;
  try {
    fd = openSync(toNativePath(path), constants.O_RDONLY | constants.O_NONBLOCK | constants.O_NOFOLLOW);
    const stats = fstatSync(fd);
    return stats.isFile() && stats.size <= maxBytes ? readFileSync(fd) : undefined;
  } catch {
    return undefined;
  } finally {
    if (fd !== undefined) closeSync(fd);
  }
}

/** Directory listings by the directory's version. Each cache serves one user, since a listing needs a permission. */
export type ListingCache = LRUCache<string, readonly Dirent[]>;

export const createListingCache = (): ListingCache =>
  new LRUCache({ maxSize: MAX_CACHED_ENTRIES, sizeCalculation: ({ length }) => length + 1 });

/**
 * Records the host paths that a computation reads. Its result is valid while `isUnchanged` returns true, which keeps a
 * pre-warmed sandbox equivalent to a new one.
 */
export class FsDependencyTracker {
  readonly #entries = new Map<string, Stats | undefined>();
  readonly #resolvedPaths = new Map<string, ResolvedPath>();
  /** The directories that a resolution has reached. Their paths have no symlink, and their ancestors are recorded. */
  readonly #realDirectories = new Set<string>();
  /** The paths whose content is also a dependency. */
  readonly #contentPaths = new Set<string>();
  /** The directories among them, whose content a watcher covers. */
  readonly #listedPaths = new Set<string>();
  /** The watcher's epoch at the last check and, once watches are added, the paths that it does not cover. */
  #lastCheck: { epoch: number; unwatchedPaths?: readonly string[] } | undefined;
  #isStale = false;
  readonly #listingCache: ListingCache | undefined;

  constructor(listingCache?: ListingCache) {
    this.#listingCache = listingCache;
  }

  /** Calls lstat() on `path` and records the result. */
  statPath(path: string): Stats | undefined {
    if (this.#entries.has(path)) return this.#entries.get(path);
    const stats = tryLstat(path);
    this.#entries.set(path, stats);
    this.#lastCheck = undefined;
    return stats;
  }

  resolvePath(path: string): ResolvedPath {
    return this.#resolvedPaths.getOrInsertComputed(path, () => this.#walkPath(path));
  }

  #walkPath(path: string): ResolvedPath {
    const links: Symlink[] = [];
    let linkCount = 0;
    let missingPrefix: string | undefined;
    // Descendants of a missing path are missing too, and that path is already recorded.
    const isKnownMissing = (entry: string): boolean => missingPrefix !== undefined && entry.startsWith(missingPrefix);
    const resolveComponent = (directory: string, name: string): string => {
      if (name === '' || name === '.') return directory;
      const nextPath = name === '..' ? dirname(directory) : `${directory === '/' ? '' : directory}/${name}`;
      if (isKnownMissing(nextPath)) return nextPath;
      const stats = this.statPath(nextPath);
      if (!stats) missingPrefix = `${nextPath}/`;
      else if (!isMac && linkCount <= MAX_LINKS && stats.isDirectory()) this.#realDirectories.add(nextPath);
      if (!stats?.isSymbolicLink() || ++linkCount > MAX_LINKS) return isMac ? getOnDiskCase(nextPath) : nextPath;
      const linkText = ignoreError(() => readLink(nextPath));
      this.#isStale ||= linkText === undefined;
      const target = resolveRelativePath(dirname(nextPath), linkText ?? '.');
      links.push({ path: nextPath, target });
      return target;
    };
    const resolveRelativePath = (baseDirectory: string, relativePath: string): string =>
      relativePath.split('/').reduce(resolveComponent, relativePath.startsWith('/') ? '/' : baseDirectory);
    // The watcher covers a path only if it covers all its ancestors.
    this.statPath('/');
    const parentPath = path.slice(0, Math.max(0, path.lastIndexOf('/')));
    const realPath = this.#realDirectories.has(parentPath)
      ? resolveComponent(parentPath, path.slice(parentPath.length + 1))
      : resolveRelativePath('/', path);
    const isMissing = linkCount > MAX_LINKS || isKnownMissing(realPath);
    return { path: realPath, stats: isMissing ? undefined : this.statPath(realPath), links };
  }

  /** Returns the content of a regular file of at most `maxBytes`. */
  readBytes(path: string, maxBytes = 2 ** 20): Buffer | undefined {
    const realPath = this.#addContentDependency(path);
    return realPath === undefined ? undefined : readFileBounded(realPath, maxBytes);
  }

  readText(path: string): string | undefined {
    const bytes = this.readBytes(path);
    return bytes && new TextDecoder().decode(bytes);
  }

  listEntries(directory: string): readonly Dirent[] {
    const realPath = this.#addContentDependency(directory);
    const stats = realPath === undefined ? undefined : this.statPath(realPath);
    if (realPath === undefined || !stats) return [];
    const key = `${getFileVersion(stats)}:${realPath}`;
    const entries = this.#listingCache?.get(key) ?? ignoreError(() => listDirectory(realPath));
    if (entries && !this.#isStale) this.#listingCache?.set(key, entries);
    return entries ?? [];
  }

  listNames(directory: string): string[] {
    return this.listEntries(directory).map(({ name }) => name);
  }

  /** Returns true if no recorded path has changed. With `watcher`, skips lstat() for paths that inotify covers. */
  isUnchanged(watcher?: PathWatcher): boolean {
    if (this.#isStale) return false;
    const paths = (watcher && this.#getUnwatchedPaths(watcher)) ?? this.#entries.keys();
    for (const path of paths) {
      const [currentStats, recordedStats] = [tryLstat(path), this.#entries.get(path)];
      const hasNewContent = this.#contentPaths.has(path) && !isSameContent(currentStats, recordedStats);
      if (isSameEntry(currentStats, recordedStats) && !hasNewContent) continue;
      this.#isStale = true;
      return false;
    }
    return true;
  }

  /** Returns undefined for all paths. A watch costs more than lstat(), so it is added at an epoch's second check. */
  #getUnwatchedPaths(watcher: PathWatcher): readonly string[] | undefined {
    const epoch = watcher.getEpoch();
    const lastCheck = this.#lastCheck;
    if (lastCheck?.epoch !== epoch) this.#lastCheck = { epoch };
    else if (lastCheck.unwatchedPaths) return lastCheck.unwatchedPaths;
    else {
      const watchedPaths = watcher.watchPaths(this.#entries, this.#listedPaths);
      const isStatRequired = (path: string): boolean =>
        (this.#contentPaths.has(path) && !this.#listedPaths.has(path)) || !watchedPaths.has(path);
      lastCheck.unwatchedPaths = [...this.#entries.keys()].filter(isStatRequired);
    }
    return undefined;
  }

  #addContentDependency(path: string): string | undefined {
    const { path: realPath, stats } = this.resolvePath(path);
    if (!stats) return undefined;
    this.#contentPaths.add(realPath);
    if (stats.isDirectory()) this.#listedPaths.add(realPath);
    this.#lastCheck = undefined;
    this.#isStale ||= isRecentlyChanged(stats);
    return realPath;
  }
}
