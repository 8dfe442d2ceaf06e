import { addAbortListener } from 'node:events';
import { createHeapLimitError, MAX_GUEST_LINE_BYTES } from '../../common/guest-messages.ts';
import type { DaemonMessage, EvaluationResult, GuestMessage } from '../../common/guest-messages.ts';
import { guestMessageQuota } from '../../common/heap-quota.ts';
import { splitLines } from '../../common/protocol/line-splitter.ts';
import type { Limits } from '../../common/protocol/quantities.ts';
import { getErrorMessage } from '../../common/protocol/refusal.ts';
import { resolveJobEnvironment } from '../../sandbox/environment.ts';
import type { Job } from '../../sandbox/job.ts';
import type { ExitStatus } from '../../sandbox/launcher/exit-status.ts';
import type { Sandbox } from '../../sandbox/sandbox.ts';
import type { JobOutcome, Run } from '../run.ts';
import type { ToolResult } from '../tool-calls.ts';
import { getGuestCommand, getGuestMemoryLimit, RUNTIME_OVERHEAD } from './commands.ts';
import { parseGuestMessage } from './guest-schema.ts';
import { type GuestSpec, getStartupFingerprint } from './guest-spec.ts';
import { getExitOutcome, writeInitialInput, getFileSizeLimit, type JobSpec, getProcessLimit } from './process.ts';

type StopCause = 'cancelled' | 'wallTime';

const START_TIMEOUT_MS = 60_000;
const MAX_STARTUP_OUTPUT_LENGTH = 4096;
/** A guest that ignores the `interrupt` message gets SIGINT every `intervalMs`, and SIGKILL after `maxAttempts`. */
const INTERRUPT_RETRY = { intervalMs: 100, maxAttempts: 15 };

/** The daemon's handle to a guest: the process that evaluates code in a sandbox. */
export class Guest {
  readonly sandbox: Sandbox;
  readonly job: Job;
  readonly spec: GuestSpec;
  /** False once the guest has exited or reported `reusable: false`. */
  isUsable = true;
  readonly #readyResolvers = Promise.withResolvers<undefined>();
  #currentEvaluation: { run: Run; tools: readonly string[]; resolve: (message: EvaluationResult) => void } | undefined;
  /** The guest's output during startup, reported if it fails to start. */
  #startupOutput = '';

  /**
   * Resolves when the guest is ready or has exited. The first run reports a startup failure, such as a missing program.
   * Does not wait for a guest that may run job code at startup, so that the first run's limits apply to that code.
   */
  static async start(sandbox: Sandbox, spec: GuestSpec, signal?: AbortSignal): Promise<Guest> {
    const guest = new Guest(sandbox, await sandbox.prepareJob({ control: true }), spec);
    if (getStartupFingerprint(sandbox.plan, spec) === undefined) return guest;
    const { job } = guest;
    guest.superviseIdleJob(START_TIMEOUT_MS, 0);
    using _timer = setTimeout(() => void job.kill('wallTime'), START_TIMEOUT_MS);
    using _listener = signal && addAbortListener(signal, () => void job.kill('cancelled'));
    try {
      await Promise.race([guest.#readyResolvers.promise, job.exited]);
      await job.drainOutput();
    } finally {
      sandbox.releaseJob(job);
    }
    return guest;
  }

  private constructor(sandbox: Sandbox, job: Job, spec: GuestSpec) {
    this.sandbox = sandbox;
    this.job = job;
    this.spec = spec;
    const { stdout, stderr, control } = job.streams;
    const captureOutput = (chunk: Buffer): undefined =>
      void (this.#startupOutput = (this.#startupOutput + chunk.toString()).slice(0, MAX_STARTUP_OUTPUT_LENGTH));
    for (const reader of [stdout, stderr]) if (reader) reader.sink = captureOutput;
    const onOverflow = (): void => this.#killForProtocolViolation();
    control?.on('data', splitLines(MAX_GUEST_LINE_BYTES, { onLine: (text) => this.#handleMessage(text), onOverflow }));
    const markUnusable = (): void => void (this.isUsable = false);
    job.exited.then(markUnusable, markUnusable);
    const { runtime, limits, hasNullInput } = spec;
    job.start({
      argv: getGuestCommand(runtime, sandbox.paths, limits),
      ...resolveJobEnvironment(sandbox, spec),
      umask: 0o022,
      hasNullInput,
      mergeOutput: false,
      maxProcesses: getProcessLimit(sandbox, limits.processes + RUNTIME_OVERHEAD[runtime].processes),
      maxFileBytes: getFileSizeLimit(sandbox),
    });
  }

  /** Enforces `cpuTime` and the guest's memory limit outside a call: during startup, or between REPL calls. */
  superviseIdleJob(cpuTime: number, cpuTimeAtStart?: number, listener?: Run): void {
    const memory = getGuestMemoryLimit(this.spec.runtime, this.spec.limits);
    const limits = { cpuTime, memory, startedAt: performance.now(), cpuTimeAtStart };
    this.sandbox.superviseJob(this.job, { ...limits, observedUsage: { cpuTime: 0, peakMemory: 0 } }, listener);
  }

  /** With `isRepl`, variables persist, and a timeout or cancellation interrupts the call before it kills the guest. */
  async runCode(run: Run, { request, processSpec, limits, output }: JobSpec, isRepl: boolean): Promise<JobOutcome> {
    const { job, sandbox } = this;
    const { code = '', input = null, tools = [], mergeOutput } = request;
    const memory = getGuestMemoryLimit(this.spec.runtime, limits);
    const command = { argv: [code], env: processSpec.env };
    run.attachJob(sandbox, job, output, { ...limits, memory }, { isNewProcess: false, mergeOutput, command });
    if (!this.isUsable) void output.write('stderr', sandbox.redaction.redactBytes(Buffer.from(this.#startupOutput)));

    const endResolvers = Promise.withResolvers<EvaluationResult | ExitStatus>();
    this.#currentEvaluation = { run, tools, resolve: endResolvers.resolve };
    const { cwd, env } = resolveJobEnvironment(sandbox, processSpec, request.env);
    this.#sendMessage({ type: 'eval', code, input, tools, isRepl, cwd, env, umask: processSpec.umask });
    if (!isRepl) writeInitialInput(run, request);

    let interruption: { cause: StopCause | undefined; timer: NodeJS.Timeout } | undefined;
    const interruptCall = (cause?: StopCause): void =>
      void (interruption ??= { cause, timer: this.#startInterrupts(cause) });
    if (isRepl) run.onSignal = (signal) => (signal === 'SIGINT' ? interruptCall() : job.signal(signal));
    const stopCall = isRepl ? interruptCall : (cause: StopCause): void => void job.kill(cause);
    using _timer = setTimeout(() => stopCall('wallTime'), limits.wallTime);
    using _listener = addAbortListener(run.abortSignal, () => stopCall('cancelled'));
    const removeExitListener = job.onExit(
      (exit) => void this.#waitForControlClose().then(() => endResolvers.resolve(exit)),
    );
    const result = await endResolvers.promise;
    removeExitListener();
    clearInterval(interruption?.timer);
    this.#currentEvaluation = undefined;

    if ('type' in result && !result.reusable) this.isUsable = false;
    const outcome =
      'type' in result ? getEvaluationOutcome(result, interruption?.cause) : this.#getCrashOutcome(run, result, limits);
    return isRepl ? { ...outcome, state: this.isUsable ? 'kept' : 'lost' } : outcome;
  }

  #startInterrupts(cause: StopCause | undefined): NodeJS.Timeout {
    this.#sendMessage({ type: 'interrupt' });
    if (this.spec.runtime === 'python') this.job.signal('SIGINT');
    let attemptCount = 0;
    return setInterval(
      () => (++attemptCount > INTERRUPT_RETRY.maxAttempts ? void this.job.kill(cause) : this.job.signal('SIGINT')),
      INTERRUPT_RETRY.intervalMs,
    );
  }

  /** Waits for the control socket to close: the exit event can arrive before the guest's last message. */
  async #waitForControlClose(): Promise<void> {
    const { control } = this.job.streams;
    if (!control || control.closed) return;
    await Promise.all([new Promise((resolve) => control.once('close', resolve)), this.job.kill()]);
  }

  /** V8 aborts when its heap is full, so an abort near `limits.memory` is reported as the outcome `memory`. */
  #getCrashOutcome(run: Run, exit: ExitStatus, limits: Limits): JobOutcome {
    const { runtime } = this.spec;
    // The process's CPU time includes its startup and earlier runs, so it is not reported.
    const outcome = { ...getExitOutcome(this.job, exit), cpuTime: 0 };
    const isAborted = runtime !== 'python' && (exit.signal === 'SIGABRT' || exit.signal === 'SIGTRAP');
    const wasNearLimit = Math.max(exit.peakMemory, run.observedUsage.peakMemory) > 0.7 * limits.memory;
    if (!isAborted || !wasNearLimit) return outcome;
    if (runtime !== 'isolate') return { ...outcome, outcome: 'memory' };
    return { ...outcome, outcome: 'memory', signal: null, error: createHeapLimitError(limits.memory / 2 ** 20) };
  }

  #sendMessage(message: DaemonMessage): void {
    const { control } = this.job.streams;
    // Bounds the write buffer if the guest does not read its tool results.
    if ((control?.writableLength ?? 0) > 8 * MAX_GUEST_LINE_BYTES) this.#killForProtocolViolation();
    else control?.write(`${JSON.stringify(message)}\n`);
  }

  #handleMessage(text: string): void {
    const message = parseGuestMessage(text);
    if (!message) this.#killForProtocolViolation();
    else if (message.type === 'ready') this.#readyResolvers.resolve(undefined);
    else if (message.type === 'done') this.#completeEvaluation(message, text);
    else this.#callTool(message, text);
  }

  #completeEvaluation(result: EvaluationResult, text: string): void {
    if (!this.#currentEvaluation) return;
    const { run, resolve } = this.#currentEvaluation;
    try {
      run.reservations.use(guestMessageQuota.reserve(text));
      resolve(result);
    } catch (cause) {
      const message = getErrorMessage(cause);
      const error = { name: 'RangeError', message, stack: `RangeError: ${message}` };
      resolve({ ...result, outcome: 'threw', value: null, images: [], error });
    }
  }

  #callTool({ call, name, args }: GuestMessage & { type: 'tool' }, text: string): void {
    const sendResult = (result: ToolResult): void => this.#sendMessage({ type: 'toolResult', call, ...result });
    const { run, tools } = this.#currentEvaluation ?? {};
    if (!run || !tools?.includes(name)) {
      sendResult({ error: `No tool named ${name} is registered for this run.` });
      return;
    }
    let reservation: DisposableStack;
    try {
      reservation = guestMessageQuota.reserve(text);
    } catch (error) {
      sendResult({ error: getErrorMessage(error) });
      return;
    }
    const resolve = (result: ToolResult): void => {
      reservation.dispose();
      sendResult(result);
    };
    run.toolCalls.enqueueCall({ name, args, byteCount: text.length, resolve });
    if (!reservation.disposed) run.reservations.use(reservation);
  }

  #killForProtocolViolation(): void {
    const notice = "The job was killed because it violated the protocol of its runtime's control channel.";
    this.#currentEvaluation?.run.addNotice(notice);
    this.job.streams.control?.destroy();
    void this.job.kill();
  }
}

function getEvaluationOutcome(message: EvaluationResult, cause: StopCause | undefined): JobOutcome {
  const { outcome, value, error, images, exitCode = 0, cpuTime, peakMemory } = message;
  const usage = { cpuTime, peakMemory, images };
  if (outcome === 'exited') return { outcome, exitCode, value, ...usage };
  if (outcome !== 'interrupted') return { outcome, error, ...usage };
  return cause ? { outcome: cause, ...usage } : { outcome: 'signaled', signal: 'SIGINT', ...usage };
}
