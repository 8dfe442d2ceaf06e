import { mkdirSync, mkdtempSync, readdirSync, realpathSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { tryLstat } from '../../../os/paths.ts';
import { createExposedDirectory, getExposedDirectory, pruneExposedDirectory } from '../../exposed-directory.ts';
import { type JobDirectory, measureJobDirectory, removeJobDirectory } from '../../job-files.ts';

const [MIN_RETRY_DELAY_MS, MAX_RETRY_DELAY_MS] = [250, 600_000];

/** The host directories that store sandboxes' scratch files. They are in `stateDirectory`, which no job can open. */
export class PrivateDirectories implements AsyncDisposable {
  readonly #rootDirectory: string;
  readonly #exposedRootDirectory: string;
  readonly #pendingRemovals = new Set<Promise<void>>();

  /** Removes the stale directories of a previous daemon that was killed. */
  constructor(stateDirectory: string) {
    this.#rootDirectory = join(realpathSync(stateDirectory), 'scratch');
    this.#exposedRootDirectory = getExposedDirectory(stateDirectory, 'scratch');
    for (const root of [this.#rootDirectory, this.#exposedRootDirectory])
      for (const name of tryLstat(root) ? readdirSync(root) : []) void this.removeDirectory(join(root, name));
  }

  /** Creates a directory with a short name, since the path of a Unix socket in it is limited to 107 bytes. */
  createDirectory({ isForOtherUser = false } = {}): string {
    const root = isForOtherUser ? this.#exposedRootDirectory : this.#rootDirectory;
    if (isForOtherUser) createExposedDirectory(root);
    else mkdirSync(root, { recursive: true, mode: 0o700 });
    return mkdtempSync(`${root}/`);
  }

  getDiskUsage(directory: string): Promise<number> {
    return measureJobDirectory(this.#getJobDirectory(directory));
  }

  /** Call after its jobs have terminated. Never rejects: retries after `retryDelayMs`, as does the next daemon. */
  removeDirectory(directory: string, retryDelayMs = MIN_RETRY_DELAY_MS): Promise<void> {
    const removalPromise = removeJobDirectory(this.#getJobDirectory(directory)).catch(() => {
      const retryRemoval = (): void =>
        void (tryLstat(directory) && this.removeDirectory(directory, Math.min(2 * retryDelayMs, MAX_RETRY_DELAY_MS)));
      setTimeout(retryRemoval, retryDelayMs).unref();
    });
    this.#pendingRemovals.add(removalPromise);
    return removalPromise.finally(() => this.#pendingRemovals.delete(removalPromise));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.all(this.#pendingRemovals);
    pruneExposedDirectory(this.#exposedRootDirectory);
  }

  #getJobDirectory(directory: string): JobDirectory {
    return { parent: dirname(directory), name: basename(directory), unlockRecordFile: `${directory}.unlocked` };
  }
}
