import { Mutex } from '../../common/mutex.ts';
import type { Limits } from '../../common/protocol/quantities.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import type { Job } from '../../sandbox/job.ts';
import { SandboxTerminatedError } from '../../sandbox/launcher/launcher.ts';
import type { Sandbox } from '../../sandbox/sandbox.ts';
import type { Stage } from '../../workspace/staging/stage.ts';
import { type AcquireRequest, createJobSpec, type OutputFactory } from '../planner.ts';
import type { Caller } from '../process-spec.ts';
import type { AcquiredSandbox, JobOutcome, Run } from '../run.ts';
import { type JobSpec, runProcess } from '../runtimes/process.ts';
import { handleCopyUp } from './directory-copy-up.ts';
import { Files, type Upload } from './files.ts';
import { MountWriter } from './mount-writer.ts';
import { withProcessesPaused } from './pause.ts';
import { PortForwarder } from './ports.ts';
import { PreforkedSupervisor } from './preforked-supervisor.ts';
import { ProcessTable } from './processes.ts';
import { ReplManager } from './repls.ts';
import { createWorkspaceCheck, StageMount, withOverlayUnmounted } from './workspace-mount.ts';

export interface PersistentSandboxOptions {
  readonly id: string;
  /** The principal that called `sandbox.open`. */
  readonly owner: string;
  readonly caller: Caller;
  readonly limits: Limits & { readonly sessionTime: number };
  readonly idleTimeoutMs: number;
  readonly stage: Stage | undefined;
  readonly onIdle: () => void;
  readonly preforkedSupervisors: Set<PreforkedSupervisor>;
}

export const createClosedError = (id: string): Refusal =>
  new Refusal('NOT_FOUND', `The sandbox ${JSON.stringify(id.slice(0, 100))} is closed, or never existed.`);

const BACKGROUND_KILLED_NOTICE =
  'Background processes were killed, because a time budget or a concurrency limit applies. Use process.start.';

/** A sandbox that runs many commands, and keeps its scratch files and background processes between them. */
export class PersistentSandbox {
  readonly options: PersistentSandboxOptions;
  readonly sandbox: Sandbox;
  readonly openedAt = new Date();
  readonly processes = new ProcessTable();
  readonly ports: PortForwarder;
  readonly files: Files;
  readonly uploads = new Set<Upload>();
  /** For a live sandbox, the sequence number of the history's newest entry at each checkpoint. */
  readonly liveCheckpoints = new Map<string, number>();
  readonly #repls: ReplManager;
  readonly #preforkedSupervisor: PreforkedSupervisor;
  readonly #stageMount: StageMount | undefined;
  readonly #checkWorkspace: () => void;
  readonly #runs = new Set<Run>();
  readonly #idleTimer: NodeJS.Timeout;
  readonly #activeOperations = new Set<Promise<unknown>>();
  /** Locked while the workspace's mount is being changed. */
  readonly #exclusiveLock = new Mutex();
  #requestCount = 0;

  constructor(sandbox: Sandbox, options: PersistentSandboxOptions) {
    this.sandbox = sandbox;
    this.options = options;
    this.#stageMount = options.stage && new StageMount(sandbox, options.stage);
    if (this.#stageMount) this.#enableDirectoryRenames(this.#stageMount);
    this.#checkWorkspace = createWorkspaceCheck(sandbox);
    this.ports = new PortForwarder(sandbox);
    this.files = new Files(sandbox, this.#stageMount);
    this.#repls = new ReplManager(sandbox);
    this.#preforkedSupervisor = new PreforkedSupervisor(sandbox, options.preforkedSupervisors);
    this.#idleTimer = setTimeout(() => this.#requestCount === 0 && options.onIdle(), options.idleTimeoutMs).unref();
  }

  /** Runs `request` with the idle timeout suspended. Background processes do not suspend it. */
  async trackRequest<T>(request: () => T | Promise<T>): Promise<T> {
    this.#requestCount++;
    try {
      return await request();
    } catch (error) {
      throw error instanceof SandboxTerminatedError ? createClosedError(this.options.id) : error;
    } finally {
      this.#requestCount--;
      if (this.sandbox.launcher.isOpen) this.#idleTimer.refresh();
    }
  }

  createJobSpec(request: JobSpec['request'], createOutput: OutputFactory, isSession?: boolean): JobSpec {
    const { caller, limits } = this.options;
    if (request.limits?.disk !== undefined && request.limits.disk < limits.disk) {
      const message = `limits.disk is ${request.limits.disk} bytes, below the sandbox's ${limits.disk}. Set it in sandbox.open.`;
      throw new Refusal('UNENFORCEABLE', message, { rule: 'limits.disk' });
    }
    return createJobSpec(this.sandbox.spec.cachedPlan, caller, limits, request, createOutput, isSession);
  }

  /** Runs `operation` after verifying that no host change has invalidated a file rule. */
  async withCheckedRules<T>(operation: () => Promise<T>): Promise<T> {
    await using cleanup = new AsyncDisposableStack();
    await this.#beginOperation(cleanup);
    return await operation();
  }

  /** If `allowBackground` is false, a command's remaining processes are killed when it exits. */
  async acquireJob({ spec, run, cleanup }: AcquireRequest, allowBackground: boolean): Promise<AcquiredSandbox> {
    const { code, pty, explain } = spec.request;
    this.#runs.add(run);
    cleanup.defer(() => void this.#runs.delete(run));
    const jobCleanup = cleanup.use(new AsyncDisposableStack());
    await this.#beginOperation(jobCleanup, run.abortSignal);
    run.abortSignal.throwIfAborted();
    if (code !== undefined) await this.#preforkedSupervisor.suspendPreforking(jobCleanup);
    const repl = code === undefined ? undefined : await this.#repls.acquireRepl({ spec, run, cleanup: jobCleanup });
    const job = repl?.job ?? (await this.#preforkedSupervisor.acquireJob({ terminal: pty }, explain, jobCleanup));
    jobCleanup.defer(() => (repl || run.hasStarted ? undefined : job.kill()));
    const runJob = async (): Promise<JobOutcome> => {
      if (repl) this.#stageMount?.meter.watch(job);
      const outcome = await (repl?.runCall() ?? this.#runCommand(job, spec, run, allowBackground));
      await jobCleanup.disposeAsync();
      return outcome;
    };
    return { sandbox: this.sandbox, runJob };
  }

  /** Stops every process during `operation`, so that the staged files do not change while they are read. */
  async withJobsPaused<T>(operation: () => Promise<T>): Promise<T> {
    return this.#exclusiveLock.withLock(() => withProcessesPaused(this.sandbox, operation));
  }

  /** Pauses the jobs, and calls `operation` with write access to the mounted overlay of a staged sandbox. */
  async withMountWriter<T>(operation: (writer: MountWriter) => Promise<T>): Promise<T> {
    return this.withJobsPaused(async () => {
      using writer = await MountWriter.open(this.sandbox);
      return await operation(writer);
    });
  }

  /** Terminates the jobs and uploads that may have a staged file open, and unmounts the stage during `operation`. */
  async withStageUnmounted<T>(operation: () => Promise<T>): Promise<T> {
    const terminationPromise = this.#terminateOperations();
    return this.#exclusiveLock.withLock(() =>
      terminationPromise.then(() => withOverlayUnmounted(this.sandbox, operation)),
    );
  }

  async close(): Promise<void> {
    using cleanup = new DisposableStack();
    cleanup.defer(() => this.processes.close());
    clearTimeout(this.#idleTimer);
    this.ports.closeAllPorts();
    for (const run of this.#runs) run.cancel();
    using _ = this.files.blockDownloads();
    await Promise.all([this.#exclusiveLock.waitForPending(), this.#abortUploads()]);
    for (const job of this.sandbox.jobs) job.killReason ??= 'cancelled';
    await this.sandbox.close();
    await this.#preforkedSupervisor.killIdleSupervisor();
    await Promise.allSettled(this.#activeOperations);
  }

  /** The jobs that may have a workspace file open. */
  get #workspaceJobs(): Job[] {
    const { isolateJobs } = this.#repls;
    return this.sandbox.activeJobs.filter((job) => !isolateJobs.includes(job));
  }

  /** Whether `withStageUnmounted` would terminate nothing. */
  get isIdle(): boolean {
    return this.#activeOperations.size + this.uploads.size + this.#workspaceJobs.length === 0;
  }

  #enableDirectoryRenames({ meter }: StageMount): void {
    const { sandbox } = this;
    sandbox.copyUpHandler = (query, listener) =>
      this.#exclusiveLock.withLock(async () => {
        using writer = await MountWriter.open(sandbox);
        return await handleCopyUp({ writer, jobView: sandbox.jobView, meter, listener }, query);
      });
  }

  async #terminateOperations(): Promise<void> {
    for (const run of this.#runs) run.cancel();
    const killJobs = (): Promise<unknown> => Promise.all(this.#workspaceJobs.map((job) => job.kill('cancelled')));
    using _ = this.files.blockDownloads();
    await Promise.allSettled([...this.#activeOperations, killJobs()]);
    // An in-flight request may have started a REPL or an upload during the previous await.
    await Promise.all([killJobs(), this.#abortUploads()]);
  }

  async #abortUploads(): Promise<void> {
    const uploads = [...this.uploads];
    this.uploads.clear();
    await Promise.all(uploads.map((upload) => upload.abort()));
  }

  /** Checks the hide and protect rules again, and marks the sandbox as in use until `cleanup` is disposed. */
  async #beginOperation(cleanup: AsyncDisposableStack, signal?: AbortSignal): Promise<void> {
    this.#checkWorkspace();
    if (this.#stageMount?.isPruneCheckDue && this.isIdle)
      await this.#exclusiveLock.withLock(() => this.#stageMount?.pruneStage(signal));
    const completionResolvers = Promise.withResolvers<undefined>();
    this.#activeOperations.add(completionResolvers.promise);
    cleanup.defer(() => {
      this.#activeOperations.delete(completionResolvers.promise);
      completionResolvers.resolve(undefined);
    });
    await this.#exclusiveLock.waitForPending();
    await Promise.all([this.sandbox.assertEnforceable(), this.#stageMount?.meter.refresh()]);
  }

  async #runCommand(job: Job, spec: JobSpec, run: Run, allowBackground: boolean): Promise<JobOutcome> {
    try {
      const outcomePromise = runProcess(this.sandbox, job, run, spec);
      this.#stageMount?.meter.watch(job);
      const outcome = await outcomePromise;
      await job.drainOutput();
      run.end();
      if (!job.hasBackgroundProcesses) return outcome;
      if (allowBackground) {
        // Processes that outlive their command are limited to `limits.sessionTime`, like a background process.
        const timer = setTimeout(() => void job.kill('wallTime'), this.options.limits.sessionTime).unref();
        void job.terminated.then(() => clearTimeout(timer));
      } else {
        run.addNotice(BACKGROUND_KILLED_NOTICE);
        await job.kill();
      }
      return outcome;
    } catch (error) {
      await job.kill();
      throw error;
    }
  }
}
