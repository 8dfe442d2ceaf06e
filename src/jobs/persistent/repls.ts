import { raceAbort } from '../../common/abort.ts';
import { Mutex } from '../../common/mutex.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import type { Job } from '../../sandbox/job.ts';
import type { Sandbox } from '../../sandbox/sandbox.ts';
import type { AcquireRequest } from '../planner.ts';
import type { JobOutcome } from '../run.ts';
import { Guest } from '../runtimes/guest.ts';
import { createGuestSpec } from '../runtimes/guest-spec.ts';

const MAX_REPLS = 32;

interface Repl {
  guest?: Guest | undefined;
  /** Serializes the calls to one REPL. */
  readonly mutex: Mutex;
  /** The number of calls in progress or queued. */
  callCount: number;
}

const createRepl = (): Repl => ({ mutex: new Mutex(), callCount: 0 });

/** Manages the REPLs of one sandbox. Each REPL retains its variables between calls. */
export class ReplManager {
  readonly #sandbox: Sandbox;
  readonly #repls = new Map<string, Repl>();

  constructor(sandbox: Sandbox) {
    this.#sandbox = sandbox;
  }

  /** The jobs of isolate REPLs, which have no open file in the workspace. */
  get isolateJobs(): Job[] {
    return [...this.#repls.values()].flatMap(({ guest }) => (guest?.spec.runtime === 'isolate' ? [guest.job] : []));
  }

  /** Waits for the REPL's earlier calls, and starts its guest if needed. Later calls wait until `cleanup` is disposed. */
  async acquireRepl({ spec, run, cleanup }: AcquireRequest): Promise<{ job: Job; runCall(): Promise<JobOutcome> }> {
    const { runtime = 'isolate', repl: name = 'main' } = spec.request;
    const isPersistent = name !== false;
    const key = `${runtime} ${String(name)}`;
    const repl = isPersistent ? (this.#repls.get(key) ?? this.#addRepl(key)) : createRepl();
    const earlierCalls = repl.mutex.waitForPending();
    const unlockResolvers = Promise.withResolvers<undefined>();
    void repl.mutex.withLock(() => unlockResolvers.promise);
    repl.callCount++;
    cleanup.defer(async () => {
      repl.callCount--;
      unlockResolvers.resolve(undefined);
      if (!isPersistent) await repl.guest?.job.kill();
    });
    // A cancelled call rejects immediately. The next call still waits for the call in progress.
    await raceAbort(earlierCalls, run.abortSignal);
    run.abortSignal.throwIfAborted();
    if (repl.guest?.isUsable === false)
      run.addNotice('The REPL had exited since its last call, so this call started with no variables.');
    // A REPL outlives the call that starts it, so it gets the sandbox's limits instead of the call's.
    const limits = isPersistent ? this.#sandbox.spec.options.limits : spec.limits;
    const guest = repl.guest?.isUsable
      ? repl.guest
      : await Guest.start(this.#sandbox, createGuestSpec({ ...spec, limits }, isPersistent), run.abortSignal);
    repl.guest = guest;
    const runCall = async (): Promise<JobOutcome> => {
      const outcome = await guest.runCode(run, spec, isPersistent);
      if (!isPersistent || !guest.isUsable) {
        repl.guest = undefined;
        await guest.job.kill();
      }
      await guest.job.drainOutput();
      // Between calls, the sandbox's limits apply to a REPL's timers and threads.
      if (repl.guest) guest.superviseIdleJob(guest.spec.limits.cpuTime, undefined, run);
      run.end();
      return outcome;
    };
    return { job: guest.job, runCall };
  }

  #addRepl(key: string): Repl {
    if (this.#repls.size >= MAX_REPLS)
      for (const [replKey, { guest, callCount }] of this.#repls)
        if (callCount === 0 && !guest?.isUsable) this.#repls.delete(replKey);
    if (this.#repls.size >= MAX_REPLS)
      throw new Refusal('BUSY', `A sandbox may have at most ${MAX_REPLS} REPLs. Reuse a REPL, or set repl: false.`);
    const repl = createRepl();
    this.#repls.set(key, repl);
    return repl;
  }
}
