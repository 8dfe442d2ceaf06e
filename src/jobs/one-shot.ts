import { setTimeout as sleep } from 'node:timers/promises';
import { raceAbort } from '../common/abort.ts';
import { MountTable } from '../os/mount-table.ts';
import { computeSha256 } from '../policy/policy.ts';
import type { Job } from '../sandbox/job.ts';
import { type SandboxSpec, Sandbox, type SandboxServices } from '../sandbox/sandbox.ts';
import { HomeChanges } from './explain/home-changes.ts';
import type { AcquireRequest } from './planner.ts';
import { Pool } from './pool.ts';
import type { AcquiredSandbox, JobOutcome } from './run.ts';
import { getGuestMemoryLimit } from './runtimes/commands.ts';
import { Guest } from './runtimes/guest.ts';
import { getGuestKey, type GuestSpec, createGuestSpec, getStartupFingerprint } from './runtimes/guest-spec.ts';
import { type JobSpec, runProcess } from './runtimes/process.ts';
import { WorkerPool } from './runtimes/workers.ts';
import { getSessionName } from './session-name.ts';

type OneShotSpec = SandboxSpec & { readonly guestSpec: GuestSpec | undefined };
type JobOptions = Pick<JobSpec['request'], 'pty' | 'explain'>;

/** A sandbox with one prepared job that has not started. */
interface PooledSandbox {
  readonly sandbox: Sandbox;
  readonly job: Job;
  readonly guest: Guest | undefined;
  readonly startFingerprint: string | undefined;
  /** The version of the host's mount table at creation. Later host mounts are not visible in the sandbox. */
  readonly mountVersion: number;
  close(): Promise<void>;
}

/** Delays teardown and refill, because the kernel often schedules the client on the same CPU as the daemon. */
const TEARDOWN_DELAY_MS = 2;

const getPoolKey = ({ cachedPlan, backend, options, secrets, guestSpec, owner }: OneShotSpec): string =>
  [
    owner,
    cachedPlan.id,
    backend.name,
    options.limits.disk,
    guestSpec && getGuestKey(guestSpec),
    secrets.length > 0 && computeSha256(JSON.stringify(secrets)),
  ].join();

const getFingerprint = ({ cachedPlan, guestSpec }: OneShotSpec): string | undefined =>
  guestSpec ? getStartupFingerprint(cachedPlan.plan, guestSpec) : '';

/** Provides a sandbox for each one-shot job, pre-warmed where possible. */
export class OneShotSandboxes implements AsyncDisposable {
  readonly #services: SandboxServices;
  readonly #pool = new Pool<PooledSandbox>();
  readonly #workers = new WorkerPool();
  readonly #mountTable = new MountTable();

  constructor(services: SandboxServices) {
    this.#services = services;
  }

  get idleCount(): number {
    return this.#pool.size + this.#workers.idleCount;
  }

  /** Isolate workers are shared only between jobs of the same `owner`. */
  acquireSandbox(sandboxSpec: SandboxSpec, request: AcquireRequest, owner: string): Promise<AcquiredSandbox> {
    const { spec } = request;
    const guestSpec = spec.request.code === undefined ? undefined : createGuestSpec(spec, false);
    // A shared worker would retain its connections and network counters across jobs.
    const canShareWorker =
      guestSpec?.runtime === 'isolate' &&
      sandboxSpec.cachedPlan.plan.network.allow.length + sandboxSpec.secrets.length === 0;
    if (canShareWorker) return this.#acquireWorker({ ...sandboxSpec, guestSpec }, request, owner);
    const { session: requestedSession } = spec.request;
    const session = requestedSession === true ? getSessionName(spec.processSpec.argv) : requestedSession || undefined;
    return this.#acquireDedicatedSandbox({ ...sandboxSpec, guestSpec, owner, session }, request);
  }

  /** Starts an isolate worker that is never evicted for being idle. */
  async prewarmWorker(sandboxSpec: SandboxSpec, spec: JobSpec, owner: string): Promise<void> {
    const workerSpec = { ...sandboxSpec, guestSpec: createGuestSpec(spec, false) };
    await this.#workers.pinWorker(`${owner} ${getPoolKey(workerSpec)}`, () => this.#startWorker(workerSpec));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.all([this.#pool[Symbol.asyncDispose](), this.#workers[Symbol.asyncDispose]()]);
    this.#mountTable[Symbol.dispose]();
  }

  async #createSandbox(spec: OneShotSpec, isUrgent: boolean, options: JobOptions = {}): Promise<PooledSandbox> {
    const { guestSpec } = spec;
    const startFingerprint = getFingerprint(spec);
    const mountVersion = this.#mountTable.getVersion();
    const sandbox = await Sandbox.open(spec, this.#services, isUrgent);
    if (guestSpec) sandbox.memoryLimit = getGuestMemoryLimit(guestSpec.runtime, guestSpec.limits);
    try {
      const guest = guestSpec && (await Guest.start(sandbox, guestSpec));
      const job = guest?.job ?? (await sandbox.prepareJob({ terminal: options.pty }, options.explain));
      return { sandbox, job, guest, startFingerprint, mountVersion, close: () => sandbox.close() };
    } catch (error) {
      await sandbox.close();
      throw error;
    }
  }

  async #startWorker(workerSpec: OneShotSpec): Promise<Guest> {
    const { guest } = await this.#createSandbox(workerSpec, true);
    if (!guest) throw new Error("the isolate worker's sandbox has no guest");
    return guest;
  }

  async #acquireWorker(workerSpec: OneShotSpec, request: AcquireRequest, owner: string): Promise<AcquiredSandbox> {
    const { spec, run, cleanup } = request;
    const key = `${owner} ${getPoolKey(workerSpec)}`;
    const pendingGuest = this.#workers.acquireWorker(key, () => this.#startWorker(workerSpec));
    const guest = await raceAbort(pendingGuest, run.abortSignal, (worker) => this.#workers.releaseWorker(key, worker));
    cleanup.defer(() => {
      run.end();
      guest.sandbox.releaseJob(guest.job);
      // An interrupted worker is not reused: a kill may be pending, or the client may have closed its output stream.
      if (guest.job.wasInterrupted) guest.isUsable = false;
      this.#workers.releaseWorker(key, guest);
    });
    run.abortSignal.throwIfAborted();
    const runJob = async (): Promise<JobOutcome> => {
      const outcome = await guest.runCode(run, spec, false);
      await guest.job.drainOutput();
      return outcome;
    };
    return { sandbox: guest.sandbox, runJob };
  }

  async #acquireDedicatedSandbox(sandboxSpec: OneShotSpec, request: AcquireRequest): Promise<AcquiredSandbox> {
    const { spec, run, cleanup } = request;
    const { pty, explain, session } = spec.request;
    const key = getPoolKey(sandboxSpec);
    const startFingerprint = getFingerprint(sandboxSpec);
    const createSandbox = (isUrgent: boolean): Promise<PooledSandbox> =>
      this.#createSandbox(sandboxSpec, isUrgent, { pty, explain });
    const isCurrentEntry = (entry: PooledSandbox): boolean =>
      entry.mountVersion === this.#mountTable.getVersion() &&
      entry.startFingerprint === startFingerprint &&
      entry.sandbox.launcher.isOpen &&
      !entry.job.isTerminated &&
      entry.guest?.isUsable !== false;
    const isPooled = !pty && !explain && !session && startFingerprint !== undefined;
    const pendingEntry = isPooled ? this.#pool.acquireEntry(key, createSandbox, isCurrentEntry) : createSandbox(true);
    const poolEntry = await raceAbort(pendingEntry, run.abortSignal, (entry) => this.#pool.discardEntry(entry));
    const { sandbox, job, guest } = poolEntry;
    cleanup.defer(() => {
      const teardownPromise = sleep(TEARDOWN_DELAY_MS, poolEntry);
      this.#pool.discardEntry(teardownPromise);
      if (isPooled) void teardownPromise.then(() => this.#pool.refillBucket(key));
    });
    run.abortSignal.throwIfAborted();
    const runJob = async (): Promise<JobOutcome> => {
      // The gateway may still be forwarding data that the job sent just before it ended.
      sandbox.listeners.defaultListener = run;
      run.homeChanges = new HomeChanges(sandbox.paths, sandboxSpec.cachedPlan.plan);
      // The sandbox may have been pre-warmed for a request with a different limit.
      if (!guest) sandbox.memoryLimit = spec.limits.memory;
      const outcome = await (guest ? guest.runCode(run, spec, false) : runProcess(sandbox, job, run, spec));
      if (guest) await job.drainOutput();
      // Kills the remaining processes, so that none writes to the workspace after the result is sent.
      const canWrite = sandboxSpec.cachedPlan.plan.grants.some(({ access }) => access === 'write');
      if (job.hasBackgroundProcesses || (guest && canWrite && job.broker.hasUsedRules)) await job.kill();
      await job.drainOutput();
      run.end();
      return outcome;
    };
    return { sandbox, runJob };
  }
}
