import type { Realm } from './engine.ts';

const TERMINATE_INTERVAL_MS = 20;

/** Terminates a REPL's current call without discarding the isolate's heap. */
export async function abandonCall({ isolate, entryPoints, inspector }: Realm): Promise<void> {
  // Termination is repeated, because a task queued after the terminated one may also be CPU-bound.
  const timer = setInterval(() => {
    if (!isolate.isDisposed) inspector?.dispatchProtocolMessage('{"id":1,"method":"Runtime.terminateExecution"}');
  }, TERMINATE_INTERVAL_MS);
  while (!isolate.isDisposed) {
    try {
      await entryPoints.abandonCall.apply();
      break;
    } catch {
      // Runtime.terminateExecution stopped abandonCall() instead of the job's code, so the loop retries.
    }
  }
  clearInterval(timer);
}
