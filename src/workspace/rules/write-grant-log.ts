import { appendFileSync, existsSync, readFileSync, type Stats } from 'node:fs';
import { LRUCache } from 'lru-cache';
import { writeFileAtomicSync } from '../../os/atomic-file.ts';
import { getAncestors, isWithin, tryLstat } from '../../os/paths.ts';
import type { Plan } from '../../policy/plan.ts';
import { computeSha256 } from '../../policy/policy.ts';

const FILE_HEADER = '{"format":1}';
/** A file system's timestamps may lag the clock by this much. */
const TIMESTAMP_RESOLUTION_MS = 2000;

/** Each plan checks the same ancestors many times. */
const keysByText = new LRUCache<string, string>({ max: 1024, memoMethod: (text) => computeSha256(text).slice(0, 16) });

/** The inode's key survives a rename, and the path's key a file system with unstable inode numbers. */
const createKeys = (path: string, stats: Stats | undefined): string[] =>
  [path, ...(stats?.birthtimeMs ? [`${stats.ino} ${stats.birthtimeMs}`] : [])].map((text) => keysByText.memo(text));

/** Records when each path was first granted for writing, so that a file that any job wrote cannot widen a policy. */
export class WriteGrantLog {
  readonly #file: string;
  readonly #grantTimes = new Map<string, number>();

  constructor(file: string) {
    this.#file = file;
    const text = existsSync(file) ? readFileSync(file, 'latin1') : '';
    for (const [, key = '', time] of text.matchAll(/^([\da-f]{16}) (\d+)$/gm))
      this.#grantTimes.getOrInsert(key, Number(time));
  }

  /** A grant that contains the home directory is omitted, since none of the user's settings would be trusted again. */
  recordGrants({ grants, account }: Pick<Plan, 'grants' | 'account'>, time = Date.now()): void {
    const keys = grants
      .filter(({ access, path }) => access === 'write' && !isWithin(account.home, path))
      .flatMap(({ path }) => createKeys(path, tryLstat(path)))
      .filter((key) => !this.#grantTimes.has(key));
    if (keys.length === 0) return;
    // The leading newline terminates a partially written record.
    const text = keys.map((key) => `\n${key} ${time}`).join('');
    if (existsSync(this.#file)) appendFileSync(this.#file, text);
    else writeFileAtomicSync(this.#file, FILE_HEADER + text);
    for (const key of keys) this.#grantTimes.set(key, time);
  }

  /**
   * Returns true if `path` is in a recorded grant, and it or a directory between them has changed since that grant. A job
   * cannot set a ctime, and a rename updates it. Only the last component of `path` may be a symlink.
   */
  mayBeJobWritten(path: string): boolean {
    let grantTime = Infinity;
    return [...getAncestors(path).reverse(), path].some((entryPath) => {
      const stats = tryLstat(entryPath);
      const outerGrantTime = grantTime;
      grantTime = Math.min(
        grantTime,
        ...createKeys(entryPath, stats).map((key) => this.#grantTimes.get(key) ?? Infinity),
      );
      // A running job may have removed the entry after the caller read it.
      if (!stats) return grantTime !== Infinity;
      return stats.ctimeMs + TIMESTAMP_RESOLUTION_MS >= (stats.isDirectory() ? outerGrantTime : grantTime);
    });
  }
}
