import type { Segment } from './segments.ts';

const CONFIRMATION_PERIOD_MS = 864e5;
const MAX_DRIFT_MS = 36e5;
/** An incorrect clock that crosses midnight produces segments with two dates, so confirmation requires three. */
const CONFIRMATION_DAYS = 3;

/** The time for irreversible decisions. One wall-clock reading cannot advance it. */
export class ConfirmedClock {
  readonly #now: () => number;
  readonly #monotonicNow: () => number;
  /** The wall clock's offset from the monotonic clock, and the monotonic time since which it has been stable. */
  #baseline = { offsetMs: Infinity, stableSinceMs: 0 };

  constructor(now: () => number, monotonicNow = (): number => performance.now()) {
    this.#now = now;
    this.#monotonicNow = monotonicNow;
  }

  /** The wall clock if it has not jumped for 24 hours, else the earliest of the last three days in `segments`. */
  getTime(segments: readonly Segment[]): number {
    const [nowMs, monotonicMs] = [this.#now(), this.#monotonicNow()];
    const offsetMs = nowMs - monotonicMs;
    const hasJumped = Math.abs(offsetMs - this.#baseline.offsetMs) > MAX_DRIFT_MS;
    if (hasJumped) this.#baseline = { offsetMs, stableSinceMs: monotonicMs };
    if (monotonicMs - this.#baseline.stableSinceMs >= CONFIRMATION_PERIOD_MS) return nowMs;
    const days = [...new Set(segments.map(({ day }) => Date.parse(day)).reverse())].slice(0, CONFIRMATION_DAYS);
    return days.length < CONFIRMATION_DAYS ? -Infinity : Math.min(nowMs, ...days);
  }
}
