import { callHost, cancelTask, setTaskListener } from './host.ts';

type Callback = (...args: unknown[]) => void;

function validateCallback(callback: unknown): Callback {
  if (typeof callback !== 'function') throw new TypeError(`The callback must be a function, not ${typeof callback}.`);
  return callback as Callback;
}

export function createTimers(onUncaughtError: (error: unknown) => void) {
  /** Maps a timer's id to the id of its current task. */
  const taskIds = new Map<number, number>();
  let lastTimerId = 0;

  const invokeCallback = (callback: Callback, args: unknown[]): void => {
    try {
      callback(...args);
    } catch (error) {
      onUncaughtError(error);
    }
  };
  const startTimer = (
    callback: Callback,
    delayMs: number | null,
    args: unknown[],
    isRepeating: boolean,
    id = ++lastTimerId,
  ): number => {
    const taskId = callHost('startTimer', delayMs, true);
    taskIds.set(id, taskId);
    setTaskListener(taskId, () => {
      invokeCallback(callback, args);
      // Rescheduled after the callback returns, so that ticks do not accumulate behind a slow callback.
      if (taskIds.delete(id) && isRepeating) startTimer(callback, delayMs, args, isRepeating, id);
    });
    return id;
  };
  const createTimerFunction =
    (isRepeating: boolean) =>
    (callback: unknown, delayMs?: unknown, ...args: unknown[]): number =>
      startTimer(validateCallback(callback), Number.isFinite(Number(delayMs)) ? Number(delayMs) : 0, args, isRepeating);
  const clearTimer = (id: number): void => {
    cancelTask(taskIds.get(id) ?? 0);
    taskIds.delete(id);
  };

  return {
    setTimeout: createTimerFunction(false),
    setInterval: createTimerFunction(true),
    setImmediate: (callback: unknown, ...args: unknown[]): number =>
      startTimer(validateCallback(callback), null, args, false),
    clearTimeout: clearTimer,
    clearInterval: clearTimer,
    clearImmediate: clearTimer,
    queueMicrotask(callback: unknown): void {
      void Promise.resolve(validateCallback(callback)).then((microtask) => invokeCallback(microtask, []));
    },
  };
}
