import { randomUUID } from 'node:crypto';
import { EventEmitter } from 'node:events';
import { isMac } from '../common/platform.ts';
import type { Limits } from '../common/protocol/quantities.ts';
import type { Request } from '../common/protocol/requests.ts';
import { getErrorMessage } from '../common/protocol/refusal.ts';
import {
  type Denial,
  getDenialKey,
  type OmittedDenials,
  type RunResult,
  type StreamName,
} from '../common/protocol/results.ts';
import type { Json } from '../common/protocol/wire.ts';
import { Redaction } from '../common/redaction/redactor.ts';
import type { GatewayEvent } from '../network/connection-tracker.ts';
import type { SandboxEventListener } from '../sandbox/event-listeners.ts';
import type { Job } from '../sandbox/job.ts';
import type { Sandbox } from '../sandbox/sandbox.ts';
import type { TerminalSize } from '../sandbox/stdio/streams.ts';
import { createEmptySummary } from '../workspace/history/changes.ts';
import type { EntryOrigin, RecordedOperation } from '../workspace/history/operation.ts';
import { DenialLimiter, MAX_DENIALS } from './denial-limiter.ts';
import { DenialCollector } from './explain/denial-collector.ts';
import { type DiagnosedCommand, FailureDiagnosis } from './explain/failure-diagnosis.ts';
import type { HomeChanges } from './explain/home-changes.ts';
import { EMPTY_OUTPUT, type Encoding, type Output } from './output.ts';
import { type ToolResult, ToolCallQueue } from './tool-calls.ts';

/** How a job ended, as reported by its runtime. */
export type JobOutcome = Pick<RunResult, 'outcome'> &
  Partial<Pick<RunResult, 'exitCode' | 'signal' | 'value' | 'error' | 'images' | 'state' | 'changes'>> & {
    readonly cpuTime?: number;
    readonly peakMemory?: number;
  };

type RunOptions = Pick<Run, 'encoding'> & Partial<Pick<Run, 'isBackground' | 'isSession' | 'canInspectHost'>>;
type AttachOptions = Pick<Request<'run'>, 'mergeOutput' | 'explain'> & {
  readonly isNewProcess: boolean;
  /** True if the job may wait for a reply to its output. */
  readonly isInteractive?: boolean;
  readonly command: DiagnosedCommand;
};

interface RunEvents {
  start: [];
  toolCall: [callId: number, name: string, args: Json];
  toolResult: [callId: number, result: ToolResult];
  /** Emitted once for each distinct denial. Its text is not yet redacted. */
  denial: [denial: Denial];
  /** A listener that throws `DeniedError` blocks the request. */
  network: [event: GatewayEvent];
}

/** A sandbox that is ready for one job. Disposing the `cleanup` stack of its AcquireRequest releases it. */
export interface AcquiredSandbox {
  readonly sandbox: Sandbox;
  /** Starts the job synchronously, and resolves when it has ended. */
  runJob(): Promise<JobOutcome>;
}

const MAX_NOTICES = 20;
/** After this long without output, an interactive job's stream delivers the bytes that could start a secret. */
const PREFIX_RELEASE_DELAY_MS = 20;

/** The state of one job, from its request to its result. */
export class Run extends EventEmitter<RunEvents> implements SandboxEventListener, Disposable {
  readonly #abortController = new AbortController();
  readonly #jobResolvers = Promise.withResolvers<Job | undefined>();
  readonly id = randomUUID();
  /** The encoding of stdin, stdout and stderr. */
  readonly encoding: Encoding;
  /** True if no request waits for the run's result. */
  readonly isBackground: boolean;
  /** True for a request with `session`. */
  readonly isSession: boolean;
  /** True if denials may disclose which host files exist outside the job's grants. */
  readonly canInspectHost: boolean;
  readonly abortSignal: AbortSignal = this.#abortController.signal;
  /** Resolves when the job starts, or to undefined if the run ends first. */
  readonly job = this.#jobResolvers.promise;
  readonly toolCalls: ToolCallQueue = new ToolCallQueue((callId, name, args) =>
    this.emit('toolCall', callId, name, this.#redaction.redactJson(args)),
  );
  /** The heap reserved for the guest's messages, released when the run is disposed. */
  readonly reservations = new DisposableStack();
  readonly observedUsage = { cpuTime: 0, peakMemory: 0 };
  /** If set, this handler receives signals instead of the job's process group. */
  onSignal: ((signal: NodeJS.Signals) => void) | undefined;
  denialCollector: DenialCollector | undefined;
  failureDiagnosis: FailureDiagnosis | undefined;
  /** Set if the sandbox ends with this run. */
  homeChanges: HomeChanges | undefined;
  /** Identifies the run in the workspace's history. Set before the job starts. */
  origin: EntryOrigin | undefined;
  #operation: RecordedOperation | undefined;
  readonly #denials = new Map<string, Denial>();
  readonly #limiter = new DenialLimiter();
  readonly #notices = new Set<string>();
  readonly #detachCallbacks: (() => void)[] = [];
  #redaction = Redaction.createWithLabels([]);
  #output: Output | undefined;
  #tracksChanges = !isMac;
  #startedAt: number | undefined;
  #endedAt: number | undefined;

  constructor({ encoding, isBackground = false, isSession = false, canInspectHost = false }: RunOptions) {
    super();
    this.encoding = encoding;
    this.isBackground = isBackground;
    this.isSession = isSession;
    this.canInspectHost = canInspectHost;
  }

  get hasStarted(): boolean {
    return this.#startedAt !== undefined;
  }

  /** Cancels the run, and adds `notice` to its result. */
  cancel(notice?: string): void {
    if (notice !== undefined) this.addNotice(notice);
    this.#abortController.abort();
  }

  async writeStdin(data: Buffer, isLastChunk = false): Promise<boolean> {
    const stdin = (await this.job)?.streams.stdin;
    const isAccepted = data.length > 0 ? stdin?.write(data) : stdin !== undefined;
    if (isLastChunk) stdin?.end();
    return (await isAccepted) ?? false;
  }

  async sendSignal(signal: NodeJS.Signals): Promise<void> {
    // A queued job has no process to handle the signal.
    if (!this.hasStarted && ['SIGINT', 'SIGTERM', 'SIGHUP', 'SIGQUIT', 'SIGKILL'].includes(signal)) this.cancel();
    const job = await this.job;
    if (this.onSignal) this.onSignal(signal);
    else job?.signal(signal);
  }

  async resizeTerminal(size: TerminalSize): Promise<void> {
    (await this.job)?.streams.resize?.(size);
  }

  async closeOutput(stream: StreamName): Promise<void> {
    const job = await this.job;
    if (this.#endedAt === undefined) job?.closeOutput(stream);
  }

  reportDenial(denial: Denial): void {
    const status = this.#limiter.classifyDenial(denial);
    if (status === 'listed') this.emit('denial', denial);
    if (status === 'listed' || this.#denials.has(getDenialKey(denial))) this.#denials.set(getDenialKey(denial), denial);
  }

  redactDenial(denial: Denial): Denial {
    const [target, hint] = [this.#redaction.redactText(denial.target), this.#redaction.redactText(denial.hint)];
    return { ...denial, target, hint };
  }

  takeOmittedDenials(): OmittedDenials[] {
    return this.#limiter.takeOmittedDenials();
  }

  addNotice(text: string): void {
    if (this.#notices.size < MAX_NOTICES) this.#notices.add(text);
  }

  handleNetworkEvent(event: GatewayEvent): void {
    this.emit('network', event);
  }

  /** Connects the output of `job` and applies its CPU and memory limits. Call immediately before the job starts. */
  attachJob(sandbox: Sandbox, job: Job, output: Output, limits: Limits, options: AttachOptions): void {
    if (options.explain)
      this.denialCollector = new DenialCollector(sandbox, this.canInspectHost, (denial) => this.reportDenial(denial));
    const diagnosis = (this.failureDiagnosis = new FailureDiagnosis(sandbox, options.command));
    this.#redaction = sandbox.redaction;
    const operation = sandbox.operations.get(job);
    if (this.origin) operation?.setOrigin(this.origin);
    this.#operation = operation;
    this.#tracksChanges = !isMac && sandbox.spec.options.stageDirectory === undefined;
    this.emit('start');
    this.#output = output;
    const startedAt = (this.#startedAt = performance.now());
    for (const name of ['stdout', 'stderr'] as const) {
      const reader = job.streams[name];
      const stream = options.mergeOutput ? 'stdout' : name;
      const redactor = sandbox.spec.secrets.length > 0 ? sandbox.redaction.createStream() : undefined;
      const releaseTimer =
        redactor && options.isInteractive
          ? setTimeout(() => void output.write(stream, redactor.releasePrefix()), PREFIX_RELEASE_DELAY_MS)
          : undefined;
      if (reader)
        reader.sink = (chunk) => {
          releaseTimer?.refresh();
          diagnosis.addOutput(name, chunk);
          return output.write(stream, redactor?.push(chunk) ?? chunk);
        };
      this.#detachCallbacks.push(() => {
        clearTimeout(releaseTimer);
        if (reader) reader.sink = undefined;
        if (redactor) void output.write(stream, redactor.end());
      });
    }
    this.#detachCallbacks.push(() => sandbox.listeners.detachListener(job, this));
    const { cpuTime, memory } = limits;
    const cpuTimeAtStart = options.isNewProcess ? 0 : job.cgroupAccounting?.getCpuTime();
    sandbox.superviseJob(job, { cpuTime, memory, startedAt, cpuTimeAtStart, observedUsage: this.observedUsage }, this);
    this.#jobResolvers.resolve(job);
  }

  /** Stops the wall clock and detaches the output. Idempotent. */
  end(): void {
    this.#endedAt ??= performance.now();
    for (const callback of this.#detachCallbacks.splice(0)) callback();
    this.#jobResolvers.resolve(undefined);
    this.onSignal = () => undefined;
  }

  [Symbol.dispose](): void {
    this.reservations.dispose();
    this.end();
  }

  /** Stores the job's changes in the workspace's history, and returns `jobOutcome` with their summary. */
  async addChanges(jobOutcome: JobOutcome): Promise<JobOutcome> {
    await this.#operation?.rotateRecording().catch((error: unknown) => {
      this.addNotice(`The job's changes are not listed, and will be part of a later entry. ${getErrorMessage(error)}`);
    });
    return { ...jobOutcome, changes: this.#operation?.changes };
  }

  /** Returns the result's denials: with the likely causes first if the job failed, else without grant hints. */
  #diagnoseOutcome({ outcome, exitCode, signal, error }: JobOutcome): Denial[] {
    const { failureDiagnosis: diagnosis, denialCollector } = this;
    const denials = [...this.#denials.values()];
    if (!diagnosis || !['exited', 'signaled', 'threw'].includes(outcome)) return denials;
    if (outcome === 'exited' && !exitCode) return denialCollector ? denials : diagnosis.filterAfterSuccess(denials);
    // With `explain`, every denied read is already listed.
    const includesPaths = this.canInspectHost && !denialCollector;
    const { causes, notices } = diagnosis.explainFailure({ exitCode, signal, error }, includesPaths);
    for (const notice of notices) this.addNotice(notice);
    // A refused write also prints an error for its path, and its denial already names the grant.
    const newCauses = causes.filter((cause) => !denials.some(({ target }) => target === cause.target));
    for (const cause of newCauses) this.reportDenial(cause);
    return [...newCauses.filter((cause) => this.#denials.has(getDenialKey(cause))), ...denials];
  }

  createResult(jobOutcome: JobOutcome, confinement: Pick<RunResult, 'backend' | 'policyHash'>): RunResult {
    this.end();
    const { outcome, exitCode = null, signal = null, value = null, error = null, images, state } = jobOutcome;
    const deniedReads = this.denialCollector?.getDeniedReads(exitCode === 0);
    for (const denial of deniedReads?.denials ?? []) this.reportDenial(denial);
    for (const notice of deniedReads?.notices ?? []) this.addNotice(notice);
    const denials = this.#diagnoseOutcome(jobOutcome);
    const homeNotice = this.homeChanges?.createNotice();
    if (homeNotice) this.addNotice(homeNotice);
    const omittedDenials = this.takeOmittedDenials();
    const omittedCount = omittedDenials.reduce((totalCount, { count }) => totalCount + count, 0);
    if (omittedCount > 0)
      this.#notices.add(
        `Only the first ${MAX_DENIALS} denials and the first of each rule are listed: ${omittedCount} more were counted.`,
      );
    const addition = this.denialCollector?.computeAddition(denials);
    const redactText = (text: string): string => this.#redaction.redactText(text);
    const roundTime = (ms: number): number => Math.round(ms * 100) / 100;
    return {
      runId: this.id,
      outcome,
      exitCode,
      signal,
      ...(this.#output?.finish() ?? EMPTY_OUTPUT),
      value: this.#redaction.redactJson(value),
      error: error && {
        name: redactText(error.name),
        message: redactText(error.message),
        stack: redactText(error.stack),
      },
      denials: denials.map((denial) => this.redactDenial(denial)),
      ...(omittedCount > 0 && { omittedDenials }),
      ...(this.#tracksChanges && { changes: this.#redaction.redactJson(jobOutcome.changes ?? createEmptySummary()) }),
      usage: {
        wallTime: this.#startedAt === undefined ? 0 : roundTime((this.#endedAt ?? this.#startedAt) - this.#startedAt),
        cpuTime: roundTime(Math.max(jobOutcome.cpuTime ?? 0, this.observedUsage.cpuTime)),
        peakMemory: Math.max(jobOutcome.peakMemory ?? 0, this.observedUsage.peakMemory),
      },
      ...confinement,
      ...(this.#notices.size > 0 && { notices: this.#redaction.redactJson([...this.#notices]) }),
      ...(addition && { addition: this.#redaction.redactJson(addition) }),
      ...(images?.length && { images }),
      ...(state && { state }),
    };
  }
}
