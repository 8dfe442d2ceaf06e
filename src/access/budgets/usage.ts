/** Budget usage, and the pure checks of a job against it. */
import { availableParallelism } from 'node:os';
import { formatDuration } from '../../common/protocol/quantities.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import type { Budget } from '../schema.ts';

export const BUDGET_METRICS = ['runs', 'wallTime', 'cpuTime', 'networkRequests', 'cost'] as const;
export const TIME_LIMIT_KEYS = ['wallTime', 'cpuTime'] as const;
type BudgetMetric = (typeof BUDGET_METRICS)[number];
export type UsageAmounts = Partial<Record<BudgetMetric, number>>;
export type TimeLimitsMs = Record<(typeof TIME_LIMIT_KEYS)[number], number>;

/** The time reserved for a running job. `startTime` is in milliseconds since the epoch. */
export type TimeReservation = TimeLimitsMs & { readonly startTime: number };

const MAX_CALL_KEYS = 10_000;
const PERIOD_PREFIX_LENGTHS = { hour: 13, day: 10, month: 7 };
const ZERO_AMOUNTS: Record<BudgetMetric, number> = { runs: 0, wallTime: 0, cpuTime: 0, networkRequests: 0, cost: 0 };

/** The usage of one principal or task. */
export class BudgetUsage {
  readonly name: string;
  /** The hour of the latest use, as a prefix of an ISO 8601 timestamp. */
  period = '';
  /** The current hour, while the clock is earlier than `period`. */
  rewoundPeriod: string | undefined;
  spent = { ...ZERO_AMOUNTS };
  /** The run count of each call key, least recently used first. */
  calls = new Map<string, number>();
  reservations = new Set<TimeReservation>();

  constructor(name: string) {
    this.name = name;
  }

  /** Replaces `spent` and `calls` instead of clearing them: `Budgets` and `BudgetStore` detect a reset by identity. */
  resetCounters(): void {
    this.spent = { ...ZERO_AMOUNTS };
    this.calls = new Map();
  }

  /**
   * Resets the counters when `nowMs` is in a new period, and returns whether `rewoundPeriod` changed. A backward clock
   * step resets nothing, and neither does the return to `period`. Periods that start in between do reset them, because
   * `period` may come from a clock that was ahead.
   */
  enterPeriod({ per }: Budget, nowMs: number): boolean {
    const hour = new Date(nowMs).toISOString().slice(0, PERIOD_PREFIX_LENGTHS.hour);
    const { period, rewoundPeriod } = this;
    const previousPeriod = rewoundPeriod ?? period;
    if (per && hour > previousPeriod) {
      const currentPeriod = hour.slice(0, PERIOD_PREFIX_LENGTHS[per]);
      if (!previousPeriod.startsWith(currentPeriod) && !period.startsWith(currentPeriod)) this.resetCounters();
    }
    this.rewoundPeriod = hour < period ? hour : undefined;
    if (hour > period) this.period = hour;
    return this.rewoundPeriod !== rewoundPeriod;
  }

  /** Returns the new total. */
  addAmount(metric: BudgetMetric, amount: number): number {
    return (this.spent[metric] = getRoundedSum(this.spent[metric], amount));
  }

  setCallCount(callKey: string, runCount: number): void {
    this.calls.delete(callKey);
    if (runCount > 0) this.calls.set(callKey, runCount);
    if (this.calls.size > MAX_CALL_KEYS) this.calls.delete(this.calls.keys().next().value ?? '');
  }

  getReservedTime(limitKey: keyof TimeLimitsMs): number {
    return this.reservations.values().reduce((totalMs, reservation) => totalMs + reservation[limitKey], 0);
  }
}

/** Rounds the sum, so that ten costs of 0.1 total exactly 1. */
const getRoundedSum = (a: number, b: number): number => Math.max(Number((a + b).toFixed(9)), 0);

/** Returns the upper bound of a job's usage at `nowMs`, for a job whose usage was not measured. */
export function getMaxUsage(reservation: TimeReservation, nowMs: number): TimeLimitsMs {
  const wallTime = Math.min(reservation.wallTime, Math.max(nowMs - reservation.startTime, 0));
  return { wallTime, cpuTime: Math.min(reservation.cpuTime, wallTime * availableParallelism()) };
}

export interface BudgetState {
  readonly usage: BudgetUsage;
  readonly budget: Budget;
}

function createBudgetExceededError(state: BudgetState, limit: BudgetMetric | 'repeats', spent: number): Refusal {
  const { usage, budget } = state;
  const allowed = budget[limit] ?? 0;
  const isTimeLimit = limit === 'wallTime' || limit === 'cpuTime';
  const formatAmount = (amount: number): string =>
    isTimeLimit && amount > 0 ? formatDuration(Math.ceil(amount)) : String(amount);
  const reservedNote = isTimeLimit && spent + 1 <= allowed ? ', and running jobs have reserved the remainder' : '';
  const usageText = `${formatAmount(spent)} of ${formatAmount(allowed)} used${limit === 'repeats' ? ' by identical calls' : reservedNote}`;
  const remedy = budget.per ? `The budget resets each ${budget.per}, in UTC.` : 'The operator can raise or reset it.';
  const message = `The ${limit} budget of ${usage.name} is insufficient for this request: ${usageText}. ${remedy}`;
  return new Refusal('BUDGET_EXCEEDED', message, { account: usage.name, limit, allowed, spent });
}

/** Throws BUDGET_EXCEEDED if adding `amounts` would exceed the budget. */
export function assertWithinBudget(state: BudgetState, amounts: UsageAmounts): void {
  for (const metric of BUDGET_METRICS) {
    const [amount, spent] = [amounts[metric], state.usage.spent[metric]];
    if (amount && getRoundedSum(spent, amount) > (state.budget[metric] ?? Infinity))
      throw createBudgetExceededError(state, metric, spent);
  }
}

export function assertRunAllowed(states: readonly BudgetState[], cost = 0, callKey = ''): void {
  for (const state of states) {
    assertWithinBudget(state, { runs: 1, cost, wallTime: 1, cpuTime: 1 });
    const repeatCount = state.usage.calls.get(callKey) ?? 0;
    if (repeatCount >= (state.budget.repeats ?? Infinity))
      throw createBudgetExceededError(state, 'repeats', repeatCount);
  }
}

/** Clamps `requestedLimits` to the remaining budget. Returns undefined if `canWait` and part of it is reserved. */
export function getTimeLimits(
  states: readonly BudgetState[],
  requestedLimits: TimeLimitsMs,
  canWait: boolean,
): TimeLimitsMs | undefined {
  const limits = { wallTime: requestedLimits.wallTime, cpuTime: requestedLimits.cpuTime };
  for (const limitKey of TIME_LIMIT_KEYS) {
    const getRemainingMs = ({ usage, budget }: BudgetState): number =>
      Math.floor((budget[limitKey] ?? Infinity) - usage.spent[limitKey]);
    limits[limitKey] = Math.min(limits[limitKey], ...states.map(getRemainingMs));
    for (const state of states) {
      const unreservedMs = getRemainingMs(state) - state.usage.getReservedTime(limitKey);
      if (unreservedMs >= limits[limitKey]) continue;
      if (canWait) return undefined;
      if (unreservedMs < 1) throw createBudgetExceededError(state, limitKey, state.usage.spent[limitKey]);
      limits[limitKey] = unreservedMs;
    }
  }
  return limits;
}
