import { addAbortListener } from 'node:events';

/** Rejects when `signal` aborts. `promise` is not cancelled: if it resolves later, `releaseValue` is called. */
export async function raceAbort<T>(
  promise: Promise<T>,
  signal: AbortSignal | undefined,
  releaseValue?: (value: T) => void,
): Promise<T> {
  if (!signal) return promise;
  const abortResolvers = Promise.withResolvers<never>();
  using _ = addAbortListener(signal, () => abortResolvers.reject(signal.reason));
  try {
    return await Promise.race([promise, abortResolvers.promise]);
  } catch (error) {
    promise.then(releaseValue, () => undefined);
    throw error;
  }
}
