import type { Doctor } from '../../common/protocol/results.ts';
import type { BackendInstance } from '../backend.ts';
import type { Job } from '../job.ts';
import type { Cgroup } from './cgroup.ts';
import { CgroupMeter } from './cgroup-meter.ts';
import { acquireCgroup } from './delegation.ts';
import type { Measurement, Meter, UsageSample } from './meter.ts';
import { ProcMeter } from './proc-meter.ts';
import type { ScratchUsage } from './scratch.ts';

/** A job's current limits and its observed usage. */
export interface JobLimits {
  readonly cpuTime: number;
  readonly memory: number;
  readonly startedAt: number;
  /** The CPU time used before `startedAt`. Initially undefined for a guest that serves many runs. */
  cpuTimeAtStart: number | undefined;
  readonly observedUsage: { cpuTime: number; peakMemory: number };
}

export interface MonitoredSandbox {
  /** The limit on the sum of its jobs' memory. */
  readonly memoryLimit: number;
  readonly jobLimits: ReadonlyMap<Job, JobLimits>;
  measureUsage(exactThresholdBytes: number): Promise<Measurement>;
}

interface PollState {
  timer?: NodeJS.Timeout;
  /** The `performance.now()` time of the next poll. */
  dueAt: number;
  activePoll?: Promise<void> | undefined;
  /** The memory usage at the last poll, including scratch files. */
  usedBytes: number;
  topMemoryJob?: Job | undefined;
}

const MIN_INTERVAL_MS = 10;
const MAX_INTERVAL_MS = 250;
/** The approximate maximum allocation rate. The polling interval shrinks as a job approaches its limit. */
const MAX_ALLOCATION_BYTES_PER_MS = 4 * 2 ** 20;
/** The polling interval is at least `ratio` times the duration of a poll, up to `maxMs`. */
const POLL_BACKOFF = { ratio: 10, maxMs: 1000 };
const PRESSURE_DURATION_MS = 10_000;

/** Records `sample` in `limits.observedUsage`, and returns the limit that is exceeded, if any. */
function checkLimits(limits: JobLimits, sample: UsageSample, sampledAt: number): 'memory' | 'cpuTime' | undefined {
  const { observedUsage } = limits;
  limits.cpuTimeAtStart ??= Math.max(0, sample.cpuTime - (sampledAt - limits.startedAt));
  observedUsage.cpuTime = Math.max(observedUsage.cpuTime, sample.cpuTime - limits.cpuTimeAtStart);
  observedUsage.peakMemory = Math.max(observedUsage.peakMemory, sample.memory);
  if (sample.memory > limits.memory) return 'memory';
  return observedUsage.cpuTime > limits.cpuTime ? 'cpuTime' : undefined;
}

/** Kills jobs that exceed their CPU or memory limit, and the top memory consumer if the total exceeds the ceiling. */
export class Watchdog {
  /** The enforcement mechanism on this host, for `doctor`. */
  readonly limits: Doctor['limits'];
  readonly #cgroup: Cgroup | undefined;
  readonly #pollStates = new Map<MonitoredSandbox, PollState>();
  #ceilingBytes = Infinity;
  #totalBytes = 0;
  #isEnforcingCeiling = false;
  #pressureEndsAt = 0;

  constructor(ceilingBytes: number) {
    const { jobsCgroup, reason } = acquireCgroup();
    this.#cgroup = jobsCgroup;
    this.limits = { mechanism: jobsCgroup ? 'cgroup' : 'watchdog', reason };
    this.ceiling = ceilingBytes;
  }

  set ceiling(byteCount: number) {
    this.#cgroup?.setValue('memory.max', byteCount);
    this.#ceilingBytes = byteCount;
  }

  createMeter(instance: BackendInstance, scratch: ScratchUsage, diskLimit: number): Meter {
    return this.#cgroup
      ? new CgroupMeter(this.#cgroup, instance.launcher, scratch, diskLimit)
      : new ProcMeter(instance, scratch);
  }

  /** Polls `sandbox` until `unwatch` is called. */
  watchSandbox(sandbox: MonitoredSandbox): void {
    const state = this.#pollStates.getOrInsert(sandbox, { dueAt: Infinity, usedBytes: 0 });
    // New jobs must not postpone a poll that is already due sooner.
    if (state.dueAt > performance.now() + MIN_INTERVAL_MS) this.#schedulePoll(sandbox, state, MIN_INTERVAL_MS);
  }

  unwatchSandbox(sandbox: MonitoredSandbox): void {
    const state = this.#pollStates.get(sandbox);
    clearTimeout(state?.timer);
    this.#totalBytes -= state?.usedBytes ?? 0;
    this.#pollStates.delete(sandbox);
  }

  #schedulePoll(sandbox: MonitoredSandbox, state: PollState, intervalMs: number): void {
    clearTimeout(state.timer);
    state.dueAt = performance.now() + intervalMs;
    const runPoll = (): void => void this.#getOrStartPoll(sandbox, state).then(() => this.#enforceCeiling());
    state.timer = setTimeout(runPoll, intervalMs).unref();
  }

  #getOrStartPoll(sandbox: MonitoredSandbox, state: PollState): Promise<void> {
    return (state.activePoll ??= this.#pollUsage(sandbox, state).finally(() => (state.activePoll = undefined)));
  }

  async #pollUsage(sandbox: MonitoredSandbox, state: PollState): Promise<void> {
    const polledAt = performance.now();
    const jobLimits = new Map(sandbox.jobLimits);
    const availableBytes = this.#ceilingBytes - this.#totalBytes + state.usedBytes;
    const minLimitBytes = Math.min(sandbox.memoryLimit, ...[...jobLimits.values()].map(({ memory }) => memory));
    // Near the ceiling, overestimates would repeatedly trigger an exact poll of every sandbox.
    const isUnderPressure = polledAt < this.#pressureEndsAt;
    const exactThresholdBytes = isUnderPressure ? 0 : Math.min(minLimitBytes, availableBytes);
    const { jobs, sharedBytes, scratchBytes } = await sandbox.measureUsage(exactThresholdBytes);
    if (this.#pollStates.get(sandbox) !== state) return;

    let memoryBytes = sharedBytes;
    let topConsumer: { job: Job; memoryBytes: number } | undefined;
    let intervalMs = sandbox.jobLimits.size > jobs.size ? MIN_INTERVAL_MS : MAX_INTERVAL_MS;
    for (const [job, sample] of jobs) {
      const limits = jobLimits.get(job);
      if (!limits || limits !== sandbox.jobLimits.get(job) || job.killReason) continue;
      const exceededLimit = checkLimits(limits, sample, polledAt);
      if (exceededLimit) {
        void job.kill(exceededLimit);
        continue;
      }
      memoryBytes += sample.memory;
      if (!topConsumer || sample.memory > topConsumer.memoryBytes) topConsumer = { job, memoryBytes: sample.memory };
      const remainingCpuMs = limits.cpuTime - limits.observedUsage.cpuTime;
      intervalMs = Math.min(intervalMs, remainingCpuMs / 2, polledAt - limits.startedAt);
    }
    if (memoryBytes > sandbox.memoryLimit) void topConsumer?.job.kill('memory');
    this.#recordUsage(state, memoryBytes + scratchBytes, topConsumer?.job);

    const remainingBytes = Math.min(minLimitBytes - memoryBytes, availableBytes - memoryBytes - scratchBytes);
    intervalMs = Math.min(intervalMs, remainingBytes / MAX_ALLOCATION_BYTES_PER_MS);
    const idleMs = Math.min(POLL_BACKOFF.maxMs, POLL_BACKOFF.ratio * (performance.now() - polledAt));
    this.#schedulePoll(sandbox, state, Math.max(MIN_INTERVAL_MS, intervalMs, idleMs));
  }

  /** Records `byteCount`, or 0 if `topMemoryJob` was killed: memory that is being freed must not cause another kill. */
  #recordUsage(state: PollState, byteCount: number, topMemoryJob: Job | undefined): void {
    const countedBytes = topMemoryJob && !topMemoryJob.killReason ? byteCount : 0;
    this.#totalBytes += countedBytes - state.usedBytes;
    state.usedBytes = countedBytes;
    state.topMemoryJob = topMemoryJob;
  }

  /** The recorded usage may be stale or overestimated, so every sandbox is measured exactly before a job is killed. */
  async #enforceCeiling(): Promise<void> {
    if (this.#totalBytes <= this.#ceilingBytes || this.#isEnforcingCeiling) return;
    this.#isEnforcingCeiling = true;
    this.#pressureEndsAt = performance.now() + PRESSURE_DURATION_MS;
    const polls = [...this.#pollStates].map(async ([sandbox, state]) => {
      await state.activePoll;
      await this.#getOrStartPoll(sandbox, state);
    });
    await Promise.all(polls);
    this.#isEnforcingCeiling = false;
    for (const state of [...this.#pollStates.values()].sort((a, b) => b.usedBytes - a.usedBytes)) {
      if (this.#totalBytes <= this.#ceilingBytes) break;
      void state.topMemoryJob?.kill('memory');
      this.#recordUsage(state, 0, undefined);
    }
  }
}
