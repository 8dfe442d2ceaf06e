import { setImmediate, setTimeout } from 'node:timers/promises';

/** The time slice between yields. Each event loop iteration of a concurrent job is delayed by up to this. */
const SLICE_MS = 1;
export const CLOCK_TICK_MS = 11;

/** Yields to the event loop if the time slice has elapsed. Await it in each iteration of a long loop. */
export type Yielder = () => Promise<void> | undefined;

export function createYielder(): Yielder {
  let deadline = performance.now() + SLICE_MS;
  const yieldToEventLoop = async (): Promise<void> => {
    await setImmediate();
    deadline = performance.now() + SLICE_MS;
  };
  return () => (performance.now() < deadline ? undefined : yieldToEventLoop());
}

/** Timestamps advance in clock ticks. After this delay, a write cannot get a timestamp recorded before `startTime`. */
export const waitForClockTick = (startTime = performance.now()): Promise<void> =>
  setTimeout(Math.max(0, Math.ceil(startTime + CLOCK_TICK_MS - performance.now())));
