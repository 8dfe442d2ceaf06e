import { type Evaluation, createHeapLimitError } from '../../src/common/guest-messages.ts';
import type { JobError } from '../../src/common/protocol/results.ts';
import { type Channel, type EvaluationOutcome, writeFully } from '../javascript/channel.ts';
import { compileProgram, LINE_OFFSET, getSourceName } from '../javascript/compile.ts';
import { describeError, INTERRUPTED_ERROR, UNSETTLED_PROMISE_ERROR } from '../javascript/errors.ts';
import { type EncodedReply, MAX_MESSAGE_BYTES, type CallRequest } from './bridge.ts';
import type { Engine, Realm } from './engine.ts';
import { abandonCall } from './interrupt.ts';
import { RuntimeHints } from './runtime-hints.ts';
import { createServices } from './services.ts';
import { encodeError, encodeResult, TaskManager } from './tasks.ts';

type SessionRequest = Pick<Evaluation, 'code' | 'input' | 'tools' | 'env'>;

export interface SessionResult {
  outcome: EvaluationOutcome;
  /** The isolate was disposed, so its variables are lost. */
  isDisposed?: boolean;
  peakMemory?: number;
}

/** The host operations that apply to the current call. */
export interface CallOperations {
  reportResult: (callId: number, value: string) => void;
  reportError: (callId: number | null, error: JobError) => void;
  getElapsedMs: () => number;
}

const describeWorkerError = (error: unknown): JobError => describeError(error, String, import.meta.dirname);

/** One isolate and its resources in the worker, for a one-shot job or a REPL. */
export class Session {
  readonly #realm: Realm;
  readonly #tasks: TaskManager;
  readonly #operations: Map<string, unknown>;
  readonly #hints = new RuntimeHints();
  readonly #isRepl: boolean;
  readonly #memoryLimitMb: number;
  #isInterrupting = false;
  #callCount = 0;
  #timeOrigin = 0;
  /** The number of calls into the isolate that have not returned. */
  #activeEntryCount = 0;
  #currentCall: { resolve: (result: SessionResult) => void; outcome?: EvaluationOutcome } | undefined;

  constructor(engine: Engine, channel: Channel, isRepl: boolean) {
    this.#isRepl = isRepl;
    this.#memoryLimitMb = engine.memoryLimitMb;
    this.#tasks = new TaskManager(channel, (taskId, reply) =>
      this.#enterIsolate(() =>
        this.#realm.entryPoints.completeTask.apply(undefined, [taskId, reply], { arguments: { copy: true } }),
      ),
    );
    const callOperations: CallOperations = {
      reportResult: (callId, value) => {
        // `value` is embedded in a protocol line, so it must be exactly one JSON value.
        JSON.parse(value);
        if (value.includes('\n')) throw new TypeError(`The JSON result of call ${callId} contains a newline.`);
        if (this.#currentCall && callId === this.#callCount) this.#currentCall.outcome ??= { type: 'exited', value };
      },
      reportError: (callId, error) => {
        if (callId === null || callId === this.#callCount) this.#handleError(error);
      },
      getElapsedMs: () => performance.now() - this.#timeOrigin,
    };
    this.#operations = new Map(Object.entries({ ...createServices(), ...this.#tasks.operations, ...callOperations }));
    this.#realm = engine.createRealm({
      handleHostCall: (operation, args, bytes) => this.#handleHostCall(operation, args, bytes),
      isInterruptible: isRepl,
    });
  }

  evaluateCode({ code, input, tools, env }: SessionRequest): Promise<SessionResult> {
    return new Promise((resolve) => {
      this.#currentCall = { resolve };
      this.#timeOrigin ||= performance.now();
      const request: CallRequest = { callId: ++this.#callCount, input, tools, env };
      const filename = getSourceName(this.#isRepl ? request.callId : undefined);
      void this.#enterIsolate(() => {
        const program = compileProgram(code, filename, this.#isRepl);
        this.#hints.scanProgram(program, filename);
        // The inner function's parameters shadow the closure's `$0` and `$1`, so the job cannot reach them.
        const text = `$0($1, (function ($0, $1) { return ${program} })())`;
        const args = [this.#realm.entryPoints.startCall.derefInto(), JSON.stringify(request)];
        // Host calls are ten times faster on the worker's thread. But a REPL's worker must be able to receive an
        // interrupt, and V8's own tasks run only on the isolate's thread, so all other entries are asynchronous.
        const evalMethod = this.#isRepl ? 'evalClosure' : 'evalClosureSync';
        return this.#realm.context[evalMethod](text, args, { filename, lineOffset: LINE_OFFSET });
      });
    });
  }

  interruptCall(): void {
    const call = this.#currentCall;
    if (!call || this.#isInterrupting) return;
    this.#isInterrupting = true;
    call.outcome = { type: 'interrupted', error: INTERRUPTED_ERROR };
    void this.#enterIsolate(() => abandonCall(this.#realm).finally(() => (this.#isInterrupting = false)));
  }

  close(): void {
    this.#operations.clear();
    this.#tasks.close();
    const { isolate } = this.#realm;
    const disposeIsolate = (): void => {
      if (!isolate.isDisposed) isolate.dispose();
    };
    // An idle isolate cannot run any more code, so its disposal is deferred until after the response.
    if (this.#activeEntryCount > 0) disposeIsolate();
    else setTimeout(disposeIsolate, 1);
  }

  #handleHostCall(name: unknown, args: unknown, bytes: unknown): EncodedReply {
    try {
      const operation = this.#operations.get(name as string) as ((...args: unknown[]) => unknown) | undefined;
      if (!operation || typeof args !== 'string')
        throw new TypeError(
          `Host operation "${typeof name === 'string' ? name : typeof name}" is unknown, or args is not a string.`,
        );
      if (args.length > MAX_MESSAGE_BYTES)
        throw new RangeError(`The arguments have ${args.length} characters; the limit is ${MAX_MESSAGE_BYTES}.`);
      return encodeResult(
        operation(...(JSON.parse(args) as unknown[]), ...(bytes instanceof Uint8Array ? [bytes] : [])),
      );
    } catch (error) {
      return encodeError(error);
    }
  }

  async #enterIsolate(callEntryPoint: () => unknown): Promise<void> {
    const callAtEntry = this.#currentCall;
    this.#activeEntryCount++;
    try {
      await callEntryPoint();
    } catch (error) {
      // isolated-vm also reports an unhandled rejection by throwing here.
      if (!this.#realm.isolate.isDisposed)
        this.#handleError(describeWorkerError(error), callAtEntry === this.#currentCall);
    }
    this.#activeEntryCount--;
    this.#checkCompletion();
  }

  #handleError(error: JobError, isFromCurrentCall = true): void {
    if (this.#isInterrupting) return;
    if (!this.#currentCall || !isFromCurrentCall) writeFully(2, `Uncaught ${error.stack}\n`);
    else if ((this.#currentCall.outcome?.type ?? 'exited') === 'exited') {
      const isAllocationFailure = error.name === 'RangeError' && /^Array buffer allocation failed/.test(error.message);
      this.#currentCall.outcome = { type: isAllocationFailure ? 'memory' : 'threw', error: this.#hints.addHint(error) };
    }
  }

  #checkCompletion(): void {
    if (!this.#currentCall) return;
    const { isolate } = this.#realm;
    const { outcome } = this.#currentCall;
    if (isolate.isDisposed && outcome?.type === 'interrupted') this.#finishCall({ outcome, isDisposed: true });
    else if (isolate.isDisposed) this.#reportHeapExhaustion();
    else if (this.#isRepl) {
      if (outcome && !this.#isInterrupting) this.#finishCall({ outcome });
    } else if (this.#activeEntryCount > 0) {
      if (outcome && outcome.type !== 'exited') this.#finishCall({ outcome });
    } else if (this.#tasks.isIdle || (outcome && outcome.type !== 'exited')) {
      const heapStats = isolate.getHeapStatisticsSync();
      const peakMemory = heapStats.total_heap_size + heapStats.externally_allocated_size;
      this.#finishCall({ outcome: outcome ?? { type: 'threw', error: UNSETTLED_PROMISE_ERROR }, peakMemory });
    }
  }

  #reportHeapExhaustion(): void {
    const error = createHeapLimitError(this.#memoryLimitMb);
    this.#finishCall({
      outcome: { type: 'memory', error },
      isDisposed: true,
      peakMemory: this.#memoryLimitMb * 2 ** 20,
    });
  }

  #finishCall(result: SessionResult): void {
    this.#currentCall?.resolve(result);
    this.#currentCall = undefined;
  }
}
