import type { Stats } from 'node:fs';
import { constants } from 'node:os';
import { dirname } from 'node:path';
import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import { Mutex } from '../../../common/mutex.ts';
import { decodePath, pathToBytes } from '../../../common/path-encoding.ts';
import { getErrorCode } from '../../../common/protocol/refusal.ts';
import type { BackendName } from '../../../common/protocol/results.ts';
import { quoteText } from '../../../common/protocol/validation.ts';
import { INOTIFY_BITS, Inotify } from '../../../os/ffi/inotify.ts';
import { MountTable } from '../../../os/mount-table.ts';
import { getFileIdentity, isWithin, listDirectory, tryLstat } from '../../../os/paths.ts';
import { findCoveringGrant, type Plan } from '../../../policy/plan.ts';
import { createUnenforceableError } from '../unsupported-rule.ts';

const WATCH_MASK = INOTIFY_BITS.ENTRIES | INOTIFY_BITS.ATTRIB | INOTIFY_BITS.ONLYDIR_NO_FOLLOW;
const ENTRIES_PER_YIELD = 500;
/** Each removal queues an event, and the queue holds 16,384 by default. */
const MAX_RELEASED_WATCHES = 8192;
const [S_IROTH, S_IXOTH] = [0o004, 0o001];

/** A world-executable file counts as public, since Landlock cannot allow executing it and deny reading it. */
const isPublic = (stats: Stats): boolean =>
  stats.isSymbolicLink() || (stats.mode & (S_IXOTH | (stats.isDirectory() ? 0 : S_IROTH))) !== 0;

/** Without capabilities, root is subject to the owner, group and other permission bits. */
function isReadableByRoot(stats: Stats): boolean {
  const permissionBit = stats.isDirectory() ? S_IXOTH : S_IROTH;
  const shift = stats.uid === 0 ? 6 : process.getgroups?.().includes(stats.gid) ? 3 : 0;
  return (stats.mode & (permissionBit << shift)) !== 0;
}

const getStatSignature = (stats: Stats | undefined): string =>
  stats ? [getFileIdentity(stats), stats.mode, stats.uid, stats.gid].join() : '';

/**
 * Under firejail and landlock, a root daemon's job has uid 0, so it can read root-only files in the system directories.
 * This class scans those directories once and then watches them, so that jobs are refused while such a file exists.
 */
export class RootOnlyFiles implements Disposable {
  #watchers: { inotify: Inotify | undefined; mounts: MountTable; mountTableVersion: number } | undefined;
  /** Maps each system grant to its stat signature at the last scan, since its parent directory is not watched. */
  readonly #scannedGrants = new Map<string, string>();
  /** Keyed by watch descriptor. */
  readonly #watchedDirectories = new Map<number, string>();
  /** Directories that inotify could not watch. Each update scans them again. */
  readonly #unwatchedDirectories = new Set<string>();
  readonly #rootOnlyPaths = new Set<string>();
  readonly #mutex = new Mutex();
  /** True if the current update has reached fs.inotify.max_user_watches. */
  #isAtWatchLimit = false;

  /** Throws UNENFORCEABLE if a job of `plan` could read a root-only file that its policy does not grant. */
  async assertNoneReadable(backend: BackendName, plan: Plan): Promise<void> {
    if (!plan.account.isHostRoot) return;
    await this.#mutex.withLock(() =>
      this.#updateIndex(plan).catch((error: unknown) => {
        // An interrupted scan is incomplete, so it must be repeated.
        this.#scannedGrants.clear();
        throw error;
      }),
    );
    const path = [...this.#rootOnlyPaths].find((candidate) => findCoveringGrant(plan, candidate)?.source === 'system');
    if (path === undefined) return;
    throw createUnenforceableError(backend, {
      rule: 'system folders',
      action: `prevent a root daemon's job from reading ${quoteText(path)}, which only root may read`,
      workaround: 'Run Cordon as an ordinary user, move the file, or grant it in filesystem.read',
    });
  }

  [Symbol.dispose](): void {
    this.#watchers?.inotify?.close();
    this.#watchers?.mounts[Symbol.dispose]();
    if (this.#watchers) this.#watchers.inotify = undefined;
  }

  async #updateIndex({ grants }: Plan): Promise<void> {
    const watchers = (this.#watchers ??= { mounts: new MountTable(), inotify: Inotify.open(), mountTableVersion: 0 });
    const stalePaths = new Set(this.#unwatchedDirectories);
    this.#unwatchedDirectories.clear();
    this.#isAtWatchLimit = false;
    watchers.inotify?.drainEvents((watchDescriptor, mask, name) => {
      const directory = this.#watchedDirectories.get(watchDescriptor);
      if (mask & INOTIFY_BITS.OVERFLOW) this.#scannedGrants.clear();
      else if (mask & INOTIFY_BITS.IGNORED) this.#watchedDirectories.delete(watchDescriptor);
      else if (directory !== undefined)
        stalePaths.add(name.length > 0 ? `${directory}/${decodePath(name)}` : directory);
    });
    const mountTableVersion = watchers.mounts.getVersion();
    if (mountTableVersion !== watchers.mountTableVersion) this.#scannedGrants.clear();
    watchers.mountTableVersion = mountTableVersion;
    // /sys contains no user secrets, and generates no inotify events.
    for (const { path } of grants.filter(({ path, source }) => source === 'system' && !isWithin(path, '/sys'))) {
      const signature = getStatSignature(tryLstat(path));
      if (this.#scannedGrants.get(path) !== signature) stalePaths.add(path);
      this.#scannedGrants.set(path, signature);
    }
    await this.#scanPaths([...stalePaths].filter((path) => !stalePaths.has(dirname(path))));
  }

  async #scanPaths(changedPaths: readonly string[]): Promise<void> {
    const queue = changedPaths.map((path) => {
      const parentStats = tryLstat(dirname(path));
      return parentStats && !isPublic(parentStats) ? dirname(path) : path;
    });
    for (const path of this.#rootOnlyPaths)
      if (queue.some((root) => isWithin(path, root))) this.#rootOnlyPaths.delete(path);
    for (let path, visitedCount = 1; (path = queue.pop()) !== undefined; visitedCount++) {
      for (const childPath of this.#visitPath(path)) queue.push(childPath);
      if (visitedCount % ENTRIES_PER_YIELD === 0) await yieldToEventLoop();
    }
  }

  /** Returns the children of `path` to scan. A non-public directory is recorded as a whole, unless it is empty. */
  #visitPath(path: string): string[] {
    const stats = tryLstat(path);
    if (!stats) return [];
    const entries = stats.isDirectory() ? this.#watchAndListDirectory(path) : undefined;
    if (isPublic(stats)) return entries ?? [];
    if (isReadableByRoot(stats) && entries?.length !== 0) this.#rootOnlyPaths.add(path);
    return [];
  }

  /** Removes up to half of the watches, since jobs and the host's other programs share root's limit. */
  #releaseWatches(): void {
    this.#isAtWatchLimit = true;
    const keptCount = Math.max(
      this.#watchedDirectories.size >> 1,
      this.#watchedDirectories.size - MAX_RELEASED_WATCHES,
    );
    for (const [watchDescriptor, directory] of this.#watchedDirectories.entries().drop(keptCount)) {
      this.#watchers?.inotify?.unwatch(watchDescriptor);
      this.#watchedDirectories.delete(watchDescriptor);
      this.#unwatchedDirectories.add(directory);
    }
  }

  #watchAndListDirectory(directory: string): string[] {
    const inotify = this.#isAtWatchLimit ? undefined : this.#watchers?.inotify;
    const watchDescriptor = inotify?.watch(pathToBytes(directory), WATCH_MASK) ?? -1;
    if (watchDescriptor === -constants.errno.ENOSPC) this.#releaseWatches();
    if (watchDescriptor < 0) this.#unwatchedDirectories.add(directory);
    else this.#watchedDirectories.set(watchDescriptor, directory);
    try {
      return listDirectory(directory).flatMap((entry) => (entry.isSymbolicLink() ? [] : `${directory}/${entry.name}`));
    } catch (error) {
      // The directory was removed or replaced after lstat(), or is inaccessible even to root.
      if (/^(?:ENOENT|ENOTDIR|EACCES)$/.test(getErrorCode(error) ?? '')) return [];
      throw error;
    }
  }
}
