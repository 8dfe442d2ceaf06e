import { totalmem } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Job } from '../job.ts';

/** Storage whose size the kernel does not limit, such as a directory on the host's disk. */
export interface Quota {
  /** The directory in which new files get ENOSPC when the quota is full. An empty string means every directory. */
  readonly directory: string;
  /** Default: the bytes used in the sandbox's tmpfs mounts. */
  readonly getUsedBytes?: () => Promise<number>;
}

interface DiskMeterOptions extends Required<Quota> {
  readonly limitBytes: number;
  /** Its keys are the sandbox's running jobs. Polling stops when it is empty. */
  readonly jobs: ReadonlyMap<Job, unknown>;
  readonly onOverflow: () => void;
}

const BLOCK_BYTES = 4096;
const MIN_INTERVAL_MS = 25;
const MAX_INTERVAL_MS = 2000;
/** The minimum ratio of the polling interval to the duration of a measurement. */
const INTERVAL_FACTOR = 5;

/**
 * Enforces `limits.disk` by polling. At the limit, new files get ENOSPC. If jobs keep writing to open files, they are
 * killed at twice the limit.
 */
export class DiskMeter {
  readonly #options: DiskMeterOptions;
  #usedBytes = 0;
  /** The part of `#usedBytes` that is in O_TMPFILE files, which a directory walk does not find. */
  #reservedBytes = 0;
  #intervalMs = MIN_INTERVAL_MS;
  #isPolling = false;

  constructor(options: DiskMeterOptions) {
    this.#options = options;
  }

  get #fullDirectory(): string | undefined {
    return this.#usedBytes >= this.#options.limitBytes ? this.#options.directory : undefined;
  }

  /** Measures a full quota again. Call before each command, since the previous command may have freed space. */
  async refresh(): Promise<void> {
    if (this.#fullDirectory !== undefined) await this.#measureUsage();
  }

  watch(job: Job): void {
    if (this.#fullDirectory !== undefined) job.setFullDirectory(this.#fullDirectory);
    this.#intervalMs = MIN_INTERVAL_MS;
    if (!this.#isPolling) void this.#pollUsage();
  }

  /** Reserves `byteCount` bytes for a write by the daemon. Returns false if they do not fit after a new measurement. */
  async reserve(byteCount: number): Promise<boolean> {
    const allocatedBytes = Math.max(byteCount, BLOCK_BYTES);
    const hasSpace = (): boolean => this.#usedBytes + allocatedBytes < this.#options.limitBytes;
    if (!hasSpace()) await this.#measureUsage();
    if (!hasSpace()) return false;
    this.#usedBytes += allocatedBytes;
    this.#reservedBytes += byteCount;
    return true;
  }

  release(byteCount: number): void {
    this.#reservedBytes -= byteCount;
  }

  async #measureUsage(): Promise<void> {
    const [previousBytes, wasFull] = [this.#usedBytes, this.#fullDirectory !== undefined];
    // A concurrent change can make the directory walk fail. `previousBytes` then applies until the next poll.
    this.#usedBytes = await this.#options.getUsedBytes().then(
      (measuredBytes) => measuredBytes + this.#reservedBytes,
      () => previousBytes,
    );
    this.#intervalMs =
      this.#usedBytes === previousBytes ? Math.min(2 * this.#intervalMs, MAX_INTERVAL_MS) : MIN_INTERVAL_MS;
    const hasOverflowed = wasFull && this.#usedBytes > previousBytes && this.#usedBytes > 2 * this.#options.limitBytes;
    if (hasOverflowed) this.#options.onOverflow();
    for (const job of this.#options.jobs.keys()) {
      if (hasOverflowed) void job.kill();
      else if (wasFull !== (this.#fullDirectory !== undefined)) job.setFullDirectory(this.#fullDirectory);
    }
  }

  async #pollUsage(): Promise<void> {
    this.#isPolling = true;
    let durationMs = 0;
    do {
      await sleep(Math.max(this.#intervalMs, INTERVAL_FACTOR * durationMs), undefined, { ref: false });
      const startedAt = performance.now();
      await this.#measureUsage();
      durationMs = performance.now() - startedAt;
    } while (this.#options.jobs.size > 0);
    this.#isPolling = false;
  }
}

/** Scratch space is in memory, so `diskLimit` is capped at half of the RAM or 4 GiB, whichever is larger. */
export const getTmpfsBytes = (diskLimit: number): number => Math.min(diskLimit, Math.max(4 * 2 ** 30, totalmem() / 2));
