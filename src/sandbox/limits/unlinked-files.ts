import { readdirSync, readlinkSync, type Stats, statSync } from 'node:fs';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { sumValues } from './meter.ts';
import type { ProcessInfo } from './processes.ts';

/** Bounds the time of one scan: a job can have millions of descriptors. */
const MAX_DESCRIPTORS_PER_SCAN = 2000;
const BLOCK_BYTES = 512;

export const sumAllocatedBytes = (files: ReadonlyMap<number, Stats>): number =>
  BLOCK_BYTES * sumValues(files.values().map(({ blocks }) => blocks));

/** Finds open files that have no directory entry: memfds and deleted files. */
export class UnlinkedFiles {
  /** The /proc paths of the matching descriptors. */
  readonly #descriptorPaths = new Set<string>();
  readonly #prefix: string;
  #iterator: Iterator<string, void> | undefined;

  /** Matches only the descriptors whose /proc symlink target starts with `prefix`. */
  constructor(prefix: string) {
    this.#prefix = prefix;
  }

  /** Resumes the previous scan of `processes`, and returns the files of all scans, keyed by inode. */
  scanProcesses(processes: readonly ProcessInfo[]): Map<number, Stats> {
    this.#iterator ??= listDescriptorPaths(processes);
    for (let remainingCount = MAX_DESCRIPTORS_PER_SCAN; this.#iterator && remainingCount > 0; remainingCount--) {
      const iteratorResult = this.#iterator.next();
      if (iteratorResult.done) this.#iterator = undefined;
      else if (this.#matchesPrefix(iteratorResult.value)) this.#descriptorPaths.add(iteratorResult.value);
    }
    const files = new Map<number, Stats>();
    for (const path of this.#descriptorPaths) {
      const stats = this.#matchesPrefix(path) ? ignoreError(() => statSync(path)) : undefined;
      // Forked processes share open files, so only one descriptor path is retained for each inode.
      if (!stats || stats.blocks === 0 || stats.nlink > 0 || files.has(stats.ino)) this.#descriptorPaths.delete(path);
      else files.set(stats.ino, stats);
    }
    return files;
  }

  #matchesPrefix(path: string): boolean {
    const target = ignoreError(() => readlinkSync(path)) ?? '';
    return target.startsWith(this.#prefix) && target.endsWith(' (deleted)');
  }
}

function* listDescriptorPaths(processes: readonly ProcessInfo[]): Generator<string, void> {
  for (const { directory } of processes)
    for (const fd of ignoreError(() => readdirSync(`${directory}/fd`)) ?? []) yield `${directory}/fd/${fd}`;
}
