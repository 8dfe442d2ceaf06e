import type { Job } from '../job.ts';

export interface UsageSample {
  /** The CPU time in milliseconds. */
  readonly cpuTime: number;
  /** The memory usage in bytes. */
  readonly memory: number;
}

export interface Measurement {
  readonly jobs: ReadonlyMap<Job, UsageSample>;
  /** Memory that counts against the sandbox's limit but cannot be attributed to one job. */
  readonly sharedBytes: number;
  /** Scratch files are in memory. They count against `limits.disk` and the ceiling, but not against `limits.memory`. */
  readonly scratchBytes: number;
}

/** Measures one sandbox's resource usage, and sets its kernel limits if it has a cgroup. */
export interface Meter {
  /** Call before the command of `job` starts. */
  addJob?(job: Job): Promise<void>;
  setMemoryLimits?(job: Job, jobBytes: number, sandboxBytes: number): void;
  /** Memory may be overestimated while the total is below `exactThresholdBytes`. */
  measureUsage(jobs: readonly Job[], exactThresholdBytes: number): Promise<Measurement>;
  /** Call after the sandbox has terminated. */
  close?(): Promise<void>;
}

export const sumValues = (values: Iterable<number>): number => [...values].reduce((total, value) => total + value, 0);
