import type { Evaluation } from '../../src/common/guest-messages.ts';
import type { Channel, EvaluationOutcome } from '../javascript/channel.ts';
import { getSourceName } from '../javascript/compile.ts';
import { UNSETTLED_PROMISE_ERROR } from '../javascript/errors.ts';
import { defineRequestGlobals, evaluateCode, createErrorOutcome } from './evaluate.ts';
import { applySettings } from './process-state.ts';

/** Calls `callback` after the job's own `exit` listeners, which may still print or set the exit code. */
function runAfterExitListeners(callback: () => void): void {
  const originalEmit = process.emit.bind(process) as (event: string, ...args: unknown[]) => boolean;
  const emitEvent = (event: string, ...args: unknown[]): boolean => {
    const hasListeners = originalEmit(event, ...args);
    if (event === 'exit') callback();
    return hasListeners;
  };
  Object.assign(process, { emit: emitEvent });
}

/** The job ends when Node's event loop drains, so timers, servers and child processes keep it running as usual. */
export function runOneShotJob(request: Evaluation, channel: Channel): void {
  let outcome: EvaluationOutcome | undefined;
  let isDrained = false;

  const sendOutcome = (): void => {
    if (isDrained) outcome ??= { type: 'threw', error: UNSETTLED_PROMISE_ERROR };
    const exitCode = (outcome?.type === 'exited' && Number(process.exitCode ?? 0) & 0xff) || undefined;
    if (outcome) channel.sendOutcome(outcome, { reusable: false, exitCode });
  };
  const exitWithError = (errorOutcome: EvaluationOutcome): void => {
    outcome = errorOutcome;
    process.exit(1);
  };

  runAfterExitListeners(sendOutcome);
  process.on('beforeExit', () => (isDrained = true));
  process.on('uncaughtException', (error) => {
    if (process.listenerCount('uncaughtException') === 1) exitWithError(createErrorOutcome(error));
  });
  process.removeAllListeners('SIGINT');
  channel.unrefSocket();

  applySettings(request);
  defineRequestGlobals(request, channel);
  void evaluateCode(request, getSourceName(), (continuation) => continuation()).then((codeOutcome) => {
    if (codeOutcome.type === 'exited') outcome = codeOutcome;
    else exitWithError(codeOutcome);
  });
}
