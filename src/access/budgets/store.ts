import { closeSync, openSync, readFileSync, writeSync } from 'node:fs';
import { z } from 'zod';
import { Mutex } from '../../common/mutex.ts';
import { getErrorCode, getErrorMessage, ignoreError, Refusal } from '../../common/protocol/refusal.ts';
import { AppendFile } from '../../os/append-file.ts';
import { writeFileAtomicSync } from '../../os/atomic-file.ts';
import { BUDGET_METRICS, BudgetUsage, getMaxUsage, TIME_LIMIT_KEYS } from './usage.ts';

/**
 * `syncedBytes` is a file length known to be on disk: a shorter file was truncated, not interrupted in an append.
 * The header has a fixed width, so that it can be overwritten.
 */
const formatHeader = (syncedBytes: number): string => `${JSON.stringify({ version: 2, syncedBytes }).padEnd(47)}\n`;
const headerSchema = z.union([
  z.strictObject({ version: z.literal(1) }),
  z.strictObject({ version: z.literal(2), syncedBytes: z.int() }),
]);
const CHECKPOINT_DELAY_MS = 100;
const COMPACTION_MARGIN_BYTES = 4 * 2 ** 20;

const amountSchema = z.number().min(0);
/** The new state of each usage record that one update modified. The keys are the stored format. */
const lineSchema = z.array(
  z.strictObject({
    name: z.string(),
    period: z.string(),
    rewoundPeriod: z.string().optional(),
    spent: z.record(z.enum(BUDGET_METRICS), amountSchema),
    holds: z.array(z.strictObject({ at: amountSchema, wallTime: amountSchema, cpuTime: amountSchema })),
    /** True if `calls` is the complete table; false if it has only the modified entry. */
    allCalls: z.boolean(),
    calls: z.array(z.tuple([z.string(), amountSchema])),
  }),
);

function readStoredUsages(path: string): z.output<typeof lineSchema> {
  let cause = 'the format is invalid, expected version 1 or 2';
  try {
    const bytes = readFileSync(path);
    // Bytes after the last newline are from an incomplete write, so no job started on that reservation.
    const [firstLine = '', ...lines] = bytes.toString().split('\n').slice(0, -1);
    const header = lines.length > 0 ? headerSchema.parse(JSON.parse(firstLine)) : undefined;
    if (header && (header.version === 1 || bytes.lastIndexOf('\n') + 1 >= header.syncedBytes))
      return lines.flatMap((line) => lineSchema.parse(JSON.parse(line)));
    cause = 'the file is truncated';
  } catch (error) {
    if (getErrorCode(error) === 'ENOENT') return [];
    if (getErrorCode(error)) cause = getErrorMessage(error);
  }
  const remedy = 'Restore it from a backup, or remove it to reset every budget.';
  throw new Refusal('AUDIT_UNAVAILABLE', `Cannot read the budget usage from ${path}: ${cause}. ${remedy}`);
}

/** Budget usage and its file: one line is appended per update, and the file is compacted when it has grown. */
export class BudgetStore {
  readonly #path: string;
  readonly #usageByName = new Map<string, BudgetUsage>();
  /** The `calls` maps that the file already contains. A new period or a reset replaces a record's map. */
  readonly #savedCalls = new WeakSet<BudgetUsage['calls']>();
  #file: AppendFile | undefined;
  /** A second descriptor of `#file`, without O_APPEND. */
  #headerFd = -1;
  #checkpointTimer: NodeJS.Timeout | undefined;
  #isLoaded = false;
  readonly #getTimeMs: () => number;
  #compactionThresholdBytes = 0;
  readonly #syncMutex = new Mutex();

  constructor(path: string, getTimeMs: () => number) {
    this.#path = path;
    this.#getTimeMs = getTimeMs;
    // On failure `getUsage` retries and throws, so that only callers with a budget are refused.
    ignoreError(() => this.#loadUsages());
  }

  /** A job interrupted by a crash is charged its maximum possible usage. */
  #loadUsages(): void {
    const storedUsages = readStoredUsages(this.#path);
    const nowMs = this.#getTimeMs();
    this.#isLoaded = true;
    for (const { holds: storedReservations, name, allCalls, calls, period, rewoundPeriod, spent } of storedUsages) {
      const usage = Object.assign(this.getUsage(name), { period, rewoundPeriod, spent });
      if (allCalls) usage.calls.clear();
      for (const [callKey, runCount] of calls) usage.setCallCount(callKey, runCount);
      usage.reservations = new Set(storedReservations.map(({ at, ...limits }) => ({ startTime: at, ...limits })));
    }
    const interruptedUsages = [...this.#usageByName.values()].filter(({ reservations }) => reservations.size > 0);
    for (const usage of interruptedUsages) {
      for (const reservation of usage.reservations) {
        for (const key of TIME_LIMIT_KEYS) usage.addAmount(key, getMaxUsage(reservation, nowMs)[key]);
      }
      usage.reservations.clear();
    }
    if (interruptedUsages.length > 0) this.trySave([]);
  }

  /** Throws AUDIT_UNAVAILABLE while the file is corrupt. */
  getUsage(name: string): BudgetUsage {
    if (!this.#isLoaded) this.#loadUsages();
    return this.#usageByName.getOrInsertComputed(name, () => new BudgetUsage(name));
  }

  /** The data is in the page cache on return. Throws the system error on failure. */
  save(usages: readonly BudgetUsage[], callKey?: string): void {
    try {
      if (this.#file && this.#file.size < this.#compactionThresholdBytes && this.#file.isIntact()) {
        this.#file.write(this.#formatLine(usages, false, callKey));
        this.#checkpointTimer ??= setTimeout(() => this.#writeCheckpoint(), CHECKPOINT_DELAY_MS).unref();
      } else this.#compactFile();
    } catch (error) {
      // The file is now stale, so the next update rewrites it.
      this.#compactionThresholdBytes = 0;
      throw error;
    }
    for (const { calls } of usages) this.#savedCalls.add(calls);
  }

  /** For usage that has already occurred. Until a save succeeds, the file has the job's reservation, an upper bound. */
  trySave(usages: readonly BudgetUsage[], callKey?: string): void {
    ignoreError(() => this.save(usages, callKey));
  }

  async close(): Promise<void> {
    if (this.#file && this.#compactionThresholdBytes === 0) this.trySave([]);
    this.#closeFile();
    await this.#syncMutex.waitForPending();
  }

  #formatLine(usages: readonly BudgetUsage[], isSnapshot: boolean, callKey?: string): string {
    const storedUsages = usages.map(({ reservations, calls, name, period, rewoundPeriod, spent }) => {
      const allCalls = isSnapshot || !this.#savedCalls.has(calls);
      const modifiedCalls = callKey === undefined ? [] : [[callKey, calls.get(callKey) ?? 0]];
      const storedReservations = Array.from(reservations, ({ startTime, ...limits }) => ({ at: startTime, ...limits }));
      const storedCalls = allCalls ? [...calls] : modifiedCalls;
      return { name, period, rewoundPeriod, spent, holds: storedReservations, allCalls, calls: storedCalls };
    });
    return `${JSON.stringify(storedUsages)}\n`;
  }

  #compactFile(): void {
    const line = this.#formatLine([...this.#usageByName.values()], true);
    writeFileAtomicSync(this.#path, formatHeader(formatHeader(0).length + Buffer.byteLength(line)) + line);
    this.#closeFile();
    this.#headerFd = openSync(this.#path, 'r+');
    this.#file = new AppendFile(this.#path);
    this.#compactionThresholdBytes = 2 * this.#file.size + COMPACTION_MARGIN_BYTES;
  }

  /** Writes `syncedBytes` only after the data is synced, so that a power failure is not detected as truncation. */
  #writeCheckpoint(): void {
    clearTimeout(this.#checkpointTimer);
    this.#checkpointTimer = undefined;
    const [file, headerFd] = [this.#file, this.#headerFd];
    if (!file) return;
    const header = formatHeader(file.size);
    // If this fails, the previous length remains a valid lower bound.
    void this.#syncMutex.withLock(async () => (await file.sync()) && writeSync(headerFd, header, 0));
  }

  #closeFile(): void {
    this.#writeCheckpoint();
    const [file, headerFd] = [this.#file, this.#headerFd];
    if (file) void this.#syncMutex.withLock(() => file.close().then(() => closeSync(headerFd)));
    this.#file = undefined;
  }
}
