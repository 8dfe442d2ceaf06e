import { Script } from 'node:vm';
import type { Evaluation } from '../../src/common/guest-messages.ts';
import { type Channel, type EvaluationOutcome, type Guest, writeFully } from '../javascript/channel.ts';
import { getSourceName } from '../javascript/compile.ts';
import { INTERRUPTED_ERROR } from '../javascript/errors.ts';
import { defineRequestGlobals, evaluateCode, createErrorOutcome } from './evaluate.ts';
import { applySettings } from './process-state.ts';

const STEP_GLOBAL = 'cordon.step';

export class Repl implements Guest {
  readonly #channel: Channel;
  readonly #stepScript = new Script(`this['${STEP_GLOBAL}']()`, { filename: 'cordon:step' });
  #callCount = 0;
  #currentRequest: Evaluation | undefined;
  #previousRequest: Evaluation | undefined;
  #isInterruptible = false;
  #mayHavePendingSignal = false;

  constructor(channel: Channel) {
    this.#channel = channel;
    process.on('uncaughtException', (error) => {
      if (process.listenerCount('uncaughtException') > 1) return;
      const outcome = createErrorOutcome(error);
      if (this.#currentRequest) this.#finishCall(this.#currentRequest, outcome);
      else if ('error' in outcome) writeFully(2, `Uncaught ${outcome.error.stack}\n`);
    });
  }

  evaluateRequest(request: Evaluation): void {
    if (this.#mayHavePendingSignal) this.#discardPendingSignal();
    this.#currentRequest = request;
    applySettings(request, this.#previousRequest);
    this.#previousRequest = request;
    defineRequestGlobals(request, this.#channel);
    const filename = getSourceName(++this.#callCount);
    const runContinuation = (continuation: () => void): void => this.#runContinuation(request, continuation);
    runContinuation(() => {
      // setImmediate() lets Node first report a rejection that this call left unhandled.
      void evaluateCode(request, filename, runContinuation).then((outcome) =>
        setImmediate(() => this.#finishCall(request, outcome)),
      );
    });
  }

  interruptCall(): void {
    this.#mayHavePendingSignal = true;
    if (this.#currentRequest) this.#finishCall(this.#currentRequest, { type: 'interrupted', error: INTERRUPTED_ERROR });
  }

  /** Runs `continuation` from a script with `breakOnSigint`, because SIGINT interrupts only such a script. */
  #runContinuation(request: Evaluation, continuation: () => void): void {
    if (this.#currentRequest !== request) return;
    if (this.#isInterruptible) {
      continuation();
      return;
    }
    const runStep = (): void => {
      continuation();
      // Drains the microtask queue while `breakOnSigint` is in effect.
      (process as unknown as { _tickCallback(): void })._tickCallback();
    };
    // The microtask queue cannot be drained from within a microtask.
    process.nextTick(() => {
      if (this.#isInterruptible) continuation();
      else this.#runInterruptibleStep(runStep);
    });
  }

  /** A SIGINT that arrives as an interruptible script ends stays pending in Node, and would interrupt the next one. */
  #discardPendingSignal(): void {
    this.#runInterruptibleStep(() => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 20));
    this.#mayHavePendingSignal = false;
  }

  #runInterruptibleStep(runStep: () => void): void {
    Object.defineProperty(globalThis, STEP_GLOBAL, { value: runStep, configurable: true });
    this.#isInterruptible = true;
    try {
      this.#stepScript.runInThisContext({ breakOnSigint: true, displayErrors: false });
    } catch (error) {
      if ((error as NodeJS.ErrnoException | null)?.code !== 'ERR_SCRIPT_EXECUTION_INTERRUPTED') throw error;
      this.interruptCall();
    } finally {
      this.#isInterruptible = false;
    }
  }

  #finishCall(request: Evaluation, outcome: EvaluationOutcome): void {
    if (this.#currentRequest !== request) return;
    this.#currentRequest = undefined;
    this.#channel.sendOutcome(outcome, { reusable: true });
  }
}
