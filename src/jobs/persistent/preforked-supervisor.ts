import type { Job } from '../../sandbox/job.ts';
import type { Sandbox } from '../../sandbox/sandbox.ts';
import type { StdioOptions } from '../../sandbox/stdio/streams.ts';

/** An unused supervisor is killed after this timeout, to release its file descriptors. */
const IDLE_TIMEOUT_MS = 60_000;
/** The maximum number of idle supervisors across all sandboxes. */
const MAX_IDLE_SUPERVISORS = 32;

/**
 * Pre-forks the supervisor for a sandbox's next command. A concurrent job could signal the idle supervisor, and thus
 * the next command. It is therefore forked only while no job runs, and the next job either acquires it or kills it.
 */
export class PreforkedSupervisor {
  readonly #sandbox: Sandbox;
  readonly #idleSupervisors: Set<PreforkedSupervisor>;
  #idleSupervisor: { job: Promise<Job | undefined>; idleTimer: NodeJS.Timeout } | undefined;
  #activeJobCount = 0;

  /** `idleSupervisors` is shared by all sandboxes: the instances that have an idle supervisor, oldest first. */
  constructor(sandbox: Sandbox, idleSupervisors: Set<PreforkedSupervisor>) {
    this.#sandbox = sandbox;
    this.#idleSupervisors = idleSupervisors;
  }

  /** Returns the job for a command. The next supervisor is forked after `cleanup` is disposed. */
  async acquireJob(stdio: StdioOptions, explain: boolean | undefined, cleanup: AsyncDisposableStack): Promise<Job> {
    this.#activeJobCount++;
    cleanup.defer(() => {
      this.#activeJobCount--;
      // Deferred, so that the result is sent first.
      setImmediate(() => this.#preforkSupervisor());
    });
    if (stdio.terminal ?? explain) await this.killIdleSupervisor();
    return (await this.#takeJob()) ?? this.#sandbox.prepareJob(stdio, explain);
  }

  /** Kills the idle supervisor, and disables pre-forking until `cleanup` is disposed. */
  suspendPreforking(cleanup: AsyncDisposableStack): Promise<void> {
    this.#activeJobCount++;
    cleanup.defer(() => {
      this.#activeJobCount--;
    });
    return this.killIdleSupervisor();
  }

  async killIdleSupervisor(): Promise<void> {
    await (await this.#takeJob())?.kill();
  }

  async #takeJob(): Promise<Job | undefined> {
    const idleSupervisor = this.#idleSupervisor;
    this.#idleSupervisor = undefined;
    this.#idleSupervisors.delete(this);
    clearTimeout(idleSupervisor?.idleTimer);
    const job = await idleSupervisor?.job;
    if (job === this.#sandbox.preforkedJob) this.#sandbox.preforkedJob = undefined;
    return job?.isTerminated || job?.wasInterrupted ? undefined : job;
  }

  #preforkSupervisor(): void {
    const sandbox = this.#sandbox;
    if (this.#idleSupervisor || this.#activeJobCount > 0 || sandbox.activeJobs.length > 0) return;
    // Without a mount namespace, a supervisor's rules are fixed when it is forked, and would be stale.
    if (sandbox.paths.hasVisibleHostFiles || !sandbox.launcher.isOpen) return;
    // An exiting supervisor counts against the next command's process limit until it has terminated.
    const terminationPromises = [...sandbox.jobs].map(({ terminated }) => terminated);
    const jobPromise = sandbox.prepareJob({}).then((job) => (sandbox.preforkedJob = job));
    this.#idleSupervisor = {
      // On failure, the next command forks its own supervisor and reports the error.
      job: Promise.all([jobPromise, Promise.all(terminationPromises)]).then(
        ([job]) => job,
        () => undefined,
      ),
      idleTimer: setTimeout(() => void this.killIdleSupervisor(), IDLE_TIMEOUT_MS).unref(),
    };
    this.#idleSupervisors.add(this);
    for (const supervisor of this.#idleSupervisors)
      if (this.#idleSupervisors.size > MAX_IDLE_SUPERVISORS) void supervisor.killIdleSupervisor();
  }
}
