import { RateLimiter } from '../access/rate-limiter.ts';
import type { AuditEvent, Recorder } from '../audit/events.ts';
import type { PortRecorder } from '../jobs/persistent/ports.ts';

type SummaryEvent = Extract<AuditEvent, { type: 'refusal.suppressed' | 'port.suppressed' }>;

const RECORD_RATE = { requests: 200, per: 36e5 };
const SUMMARY_DELAY_MS = 60_000;

/** Rate-limits audit records that any client can cause. The excess is only counted, in summary records. */
export class RecordLimiter {
  readonly #recorder: Recorder;
  readonly #rateLimiter = new RateLimiter();
  readonly #summaries = new Map<string, SummaryEvent>();
  #flushTimer: NodeJS.Timeout | undefined;

  constructor(recorder: Recorder) {
    this.#recorder = recorder;
  }

  /** Returns false if `rateKey` is over RECORD_RATE. The record is then counted in the summary for `summaryKey`. */
  tryAdmitRecord(rateKey: string, summaryKey: string, emptySummary: SummaryEvent): boolean {
    if (this.#rateLimiter.tryConsumeToken(rateKey, RECORD_RATE) === 0) return true;
    const count = (this.#summaries.get(summaryKey)?.count ?? 0) + 1;
    this.#summaries.set(summaryKey, { ...emptySummary, count });
    this.#flushTimer ??= setTimeout(() => this.flushSummaries(), SUMMARY_DELAY_MS).unref();
    return false;
  }

  /** Limits the refusal records of each caller, since retention never deletes them. */
  recordRefusal(event: Extract<AuditEvent, { type: 'refusal' }>): void {
    const { principal, uid, code } = event;
    const caller = principal ?? `uid:${String(uid)}`;
    // BUSY has its own rate limit, so that a full queue does not suppress the records of other refusals.
    const rateKey = `${caller} ${String(code === 'BUSY')}`;
    if (this.tryAdmitRecord(rateKey, caller, { type: 'refusal.suppressed', principal, uid, count: 0 }))
      this.#recorder.appendOrBuffer(event);
  }

  flushSummaries(): void {
    clearTimeout(this.#flushTimer);
    this.#flushTimer = undefined;
    for (const summary of this.#summaries.values()) this.#recorder.appendOrBuffer(summary);
    this.#summaries.clear();
  }
}

/** Writes one exposed port's audit records. Each kind has its own rate limit, so it cannot suppress other kinds. */
export function createPortRecorder(recorder: Recorder, port: number): PortRecorder {
  const limiter = new RecordLimiter(recorder);
  const tryAdmitKind = (kind: string): boolean =>
    limiter.tryAdmitRecord(kind, kind, { type: 'port.suppressed', port, kind, count: 0 });
  return {
    recordConnection(uid) {
      if (tryAdmitKind('admitted')) recorder.append({ type: 'port.connection', port, uid });
    },
    recordRefusal(refusal) {
      if (tryAdmitKind(refusal.reason)) recorder.appendOrBuffer({ type: 'port.refusal', port, ...refusal });
    },
    flush: () => limiter.flushSummaries(),
  };
}
