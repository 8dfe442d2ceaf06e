import { addAbortListener } from 'node:events';
import type { AuditContext, Recorder } from '../../audit/events.ts';
import type { BudgetInfo } from '../../common/protocol/access.ts';
import { getErrorMessage, Refusal } from '../../common/protocol/refusal.ts';
import { computeFingerprint } from '../fingerprint.ts';
import type { BudgetScope } from './scopes.ts';
import { BudgetStore } from './store.ts';
import type { BudgetState, BudgetUsage, TimeLimitsMs, UsageAmounts } from './usage.ts';
import { assertRunAllowed, assertWithinBudget, BUDGET_METRICS, getMaxUsage, getTimeLimits } from './usage.ts';

export interface BudgetRequest {
  /** The job's limits in milliseconds; Infinity if unlimited. */
  readonly limits: TimeLimitsMs;
  readonly cost?: number | undefined;
  /** The value that identifies repeated calls. It is hashed only if a budget has `repeats`. */
  readonly call: unknown;
  readonly signal?: AbortSignal | undefined;
  /** Wraps each wait for time that running jobs have reserved, so that the job can release its scheduler slot. */
  readonly wrapWait?: (waitPromise: Promise<void>) => Promise<void>;
  /** Fields added to the audit records. */
  readonly context?: AuditContext;
}

/** Only the first of `commitUsage`, `cancel` and disposal has an effect. Disposal charges `getMaxUsage`. */
export interface Reservation extends Disposable {
  /** The requested limits, lowered to the remaining budget. The job must run within them. */
  readonly limits: TimeLimitsMs;
  commitUsage(usedTime: TimeLimitsMs): void;
  /** Refunds a job that never started. */
  cancel(): void;
}

const WARNING_PERCENTAGES = [75, 95];

const getUsages = (budgetStates: readonly BudgetState[]): BudgetUsage[] => budgetStates.map(({ usage }) => usage);

/** Returns the key that counts repeats of `call`, or undefined if no budget in `scopes` has `repeats`. */
const getCallKey = (scopes: readonly BudgetScope[], call: unknown): string | undefined =>
  scopes.some(({ budget }) => budget.repeats) ? computeFingerprint(call).slice(0, 32) : undefined;

/** Usage is checked and written in one synchronous step, so concurrent jobs cannot exceed a budget. */
export class Budgets implements AsyncDisposable {
  readonly #store: BudgetStore;
  readonly #recorder: Recorder;
  readonly #getTimeMs: () => number;
  /** The maximum wait for time that running jobs have reserved. */
  readonly #waitTimeoutMs: number;
  readonly #waiters = new Set<() => void>();

  /** While the file at `path` is corrupt, each call with a non-empty `scopes` throws AUDIT_UNAVAILABLE. */
  constructor(path: string, recorder: Recorder, { now = Date.now, waitTimeoutMs = 30_000 } = {}) {
    this.#store = new BudgetStore(path, now);
    this.#recorder = recorder;
    this.#getTimeMs = now;
    this.#waitTimeoutMs = waitTimeoutMs;
  }

  /** Throws if `reserve` would, but reserves nothing. Avoids requesting approval for a job that cannot run. */
  checkRequest(scopes: readonly BudgetScope[], request: Pick<BudgetRequest, 'cost' | 'call'>): void {
    assertRunAllowed(this.#getBudgetStates(scopes), request.cost, getCallKey(scopes, request.call));
  }

  /**
   * Rejects with BUDGET_EXCEEDED. Running jobs usually release most of their reserved time, so a job that needs it
   * waits; after `waitTimeoutMs` it reserves the unreserved remainder.
   */
  async reserve(scopes: readonly BudgetScope[], request: BudgetRequest): Promise<Reservation> {
    const callKey = getCallKey(scopes, request.call);
    const deadlineMs = performance.now() + this.#waitTimeoutMs;
    for (;;) {
      request.signal?.throwIfAborted();
      const budgetStates = this.#getBudgetStates(scopes);
      assertRunAllowed(budgetStates, request.cost, callKey);
      const remainingMs = deadlineMs - performance.now();
      const limits = getTimeLimits(budgetStates, request.limits, remainingMs > 0);
      if (limits) return this.#createReservation(budgetStates, request, limits, callKey);
      const releasePromise = this.#waitForRelease(remainingMs, request.signal);
      await (request.wrapWait?.(releasePromise) ?? releasePromise);
    }
  }

  /** Call it before each request or connection that a job makes. Throws BUDGET_EXCEEDED. */
  chargeNetworkRequest(scopes: readonly BudgetScope[], context?: AuditContext): void {
    const budgetStates = this.#getBudgetStates(scopes.filter(({ budget }) => budget.networkRequests !== undefined));
    for (const budgetState of budgetStates) assertWithinBudget(budgetState, { networkRequests: 1 });
    this.#addUsage(budgetStates, { networkRequests: 1 }, context);
    this.#saveUsageOrUndo(budgetStates, undefined, () => this.#addUsage(budgetStates, { networkRequests: -1 }));
  }

  getReport(scopes: readonly BudgetScope[]): BudgetInfo[] {
    return this.#getBudgetStates(scopes).map(({ usage, budget }) => ({
      account: usage.name,
      budget,
      spent: { ...usage.spent },
      held: { wallTime: usage.getReservedTime('wallTime'), cpuTime: usage.getReservedTime('cpuTime') },
    }));
  }

  reset(scope: BudgetScope, context?: AuditContext): void {
    this.#recorder.append({ type: 'budget.reset', ...context, account: scope.account });
    const usage = this.#store.getUsage(scope.account);
    const { spent, calls } = usage;
    usage.resetCounters();
    this.#saveUsageOrUndo([{ usage, budget: scope.budget }], undefined, () => Object.assign(usage, { spent, calls }));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#store.close();
  }

  #getBudgetStates(scopes: readonly BudgetScope[]): BudgetState[] {
    return scopes.map(({ account, budget }) => {
      const usage = this.#store.getUsage(account);
      if (usage.enterPeriod(budget, this.#getTimeMs())) this.#store.trySave([usage]);
      return { usage, budget };
    });
  }

  #createReservation(
    budgetStates: readonly BudgetState[],
    { cost = 0, context }: BudgetRequest,
    limits: TimeLimitsMs,
    callKey?: string,
  ): Reservation {
    // JSON has no Infinity.
    const wallTime = Math.min(limits.wallTime, Number.MAX_SAFE_INTEGER);
    const cpuTime = Math.min(limits.cpuTime, Number.MAX_SAFE_INTEGER);
    const timeReservation = { startTime: this.#getTimeMs(), wallTime, cpuTime };
    const chargedTotals = new Set(budgetStates.map(({ usage }) => usage.spent));
    const countRun = (runDelta: 1 | -1): void => {
      // After a reset or in a new period there is nothing to refund.
      const chargedStates = budgetStates.filter(({ usage }) => chargedTotals.has(usage.spent));
      this.#addUsage(chargedStates, { runs: runDelta, cost: runDelta * cost }, context);
      for (const { usage, budget } of chargedStates) {
        if (callKey && budget.repeats) usage.setCallCount(callKey, (usage.calls.get(callKey) ?? 0) + runDelta);
      }
    };
    let isOpen = budgetStates.length > 0;
    const releaseReservation = (usedTime?: TimeLimitsMs): void => {
      if (!isOpen) return;
      isOpen = false;
      for (const { usage, budget } of budgetStates) {
        usage.reservations.delete(timeReservation);
        usage.enterPeriod(budget, this.#getTimeMs());
      }
      if (usedTime) this.#addUsage(budgetStates, { wallTime: usedTime.wallTime, cpuTime: usedTime.cpuTime }, context);
      else countRun(-1);
      this.#store.trySave(getUsages(budgetStates), callKey);
      for (const wakeWaiter of this.#waiters) wakeWaiter();
    };

    for (const { usage } of budgetStates) usage.reservations.add(timeReservation);
    countRun(1);
    this.#saveUsageOrUndo(budgetStates, callKey, releaseReservation);
    return {
      limits,
      commitUsage: releaseReservation,
      cancel: () => releaseReservation(),
      [Symbol.dispose]: () => releaseReservation(getMaxUsage(timeReservation, this.#getTimeMs())),
    };
  }

  #addUsage(budgetStates: readonly BudgetState[], amounts: UsageAmounts, context?: AuditContext): void {
    for (const { usage, budget } of budgetStates) {
      for (const limit of BUDGET_METRICS) {
        if (!amounts[limit]) continue;
        const [previousAmount, allowed = Infinity] = [usage.spent[limit], budget[limit]];
        const spent = usage.addAmount(limit, amounts[limit]);
        for (const percent of WARNING_PERCENTAGES) {
          if (previousAmount * 100 >= allowed * percent || spent * 100 < allowed * percent) continue;
          const warning = { account: usage.name, limit, percent, spent, allowed };
          this.#recorder.appendOrBuffer({ type: 'budget.warning', ...context, ...warning });
        }
      }
    }
  }

  #saveUsageOrUndo(budgetStates: readonly BudgetState[], callKey: string | undefined, undoUpdate: () => void): void {
    try {
      if (budgetStates.length > 0) this.#store.save(getUsages(budgetStates), callKey);
    } catch (error) {
      undoUpdate();
      throw new Refusal('AUDIT_UNAVAILABLE', `Cannot save the budget usage: ${getErrorMessage(error)}`);
    }
  }

  /** Resolves when any job releases its reservation, `signal` aborts, or `timeoutMs` elapses. */
  async #waitForRelease(timeoutMs: number, signal: AbortSignal | undefined): Promise<void> {
    const { promise, resolve } = Promise.withResolvers<undefined>();
    const wakeWaiter = (): void => resolve(undefined);
    using _timer = setTimeout(wakeWaiter, timeoutMs);
    using _abortListener = signal && addAbortListener(signal, wakeWaiter);
    this.#waiters.add(wakeWaiter);
    await promise;
    this.#waiters.delete(wakeWaiter);
  }
}
