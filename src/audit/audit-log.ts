import { randomBytes } from 'node:crypto';
import { mkdir, readFile, writeFile } from 'node:fs/promises';
import { dirname } from 'node:path';
import { Mutex } from '../common/mutex.ts';
import { getErrorMessage, Refusal } from '../common/protocol/refusal.ts';
import { ConfirmedClock } from './confirmed-clock.ts';
import type { AuditEvent, Recorder } from './events.ts';
import { type Redact, serializeEvent } from './excerpt.ts';
import type { ChainHead } from './record.ts';
import { recoverAuditLog } from './recovery.ts';
import { DAY_MS, pruneSegments } from './retention.ts';
import { createEnoentHandler } from './segments.ts';
import { type AuditEntry, SegmentWriter } from './writer.ts';

/** The settings that a reload can change. */
interface AuditSettings {
  readonly captureContent?: boolean | undefined;
  /** Milliseconds, or Infinity. */
  readonly retention?: number;
}

interface AuditLogOptions extends AuditSettings {
  readonly redact?: Redact;
  /** The segment size in bytes at which the log rotates. */
  readonly fileSize?: number;
  readonly now?: () => number;
  readonly monotonicNow?: () => number;
  /** Called on the first write failure of an outage, and when pruning fails. */
  readonly onError?: (error: unknown) => void;
}

interface Outage {
  readonly since: string;
  readonly cause: string;
  refused: number;
  lost: number;
}

const MAX_BUFFERED_CHARACTERS = 16 * 2 ** 20;
const HASH_KEY_BYTES = 32;
const RETRY_DELAY_MS = 1000;
const PRUNE_INTERVAL_MS = 36e5;

function createUnavailableError(directory: string, error: unknown): Refusal {
  const message = `Cannot write the audit log in ${directory}, so jobs are refused: ${getErrorMessage(error)}`;
  return new Refusal('AUDIT_UNAVAILABLE', message);
}

/** Replaces a missing or truncated key, after which new digests cannot be compared with old ones. */
async function loadHashKey(path: string): Promise<Buffer> {
  const storedKey = await readFile(path).catch(createEnoentHandler(undefined));
  if (storedKey?.length === HASH_KEY_BYTES) return storedKey;
  const newKey = randomBytes(HASH_KEY_BYTES);
  await mkdir(dirname(path), { recursive: true, mode: 0o700 });
  await writeFile(path, newKey, { mode: 0o600, flush: true });
  return newKey;
}

/** The daemon's hash-chained audit log. Only one instance may have a directory open. */
export class AuditLog implements Recorder, AsyncDisposable {
  readonly #directory: string;
  readonly #hashKey: Buffer;
  readonly #writer: SegmentWriter;
  readonly #now: () => number;
  readonly #clock: ConfirmedClock;
  readonly #redact: Redact;
  readonly #onError: AuditLogOptions['onError'];
  readonly #pruneTimer = setInterval(() => void this.prune(), PRUNE_INTERVAL_MS).unref();
  /** Entries recorded during an outage, oldest first. */
  readonly #bufferedEntries: AuditEntry[] = [];
  #bufferedCharacters = 0;
  #settings: AuditSettings;
  #outage: Outage | undefined;
  #retryTimer: NodeJS.Timeout | undefined;
  readonly #pruneMutex = new Mutex();
  #isClosed = false;

  /** Records a torn last line, writes `run.end` for each job that a crash interrupted, and starts pruning. */
  static async open(directory: string, options: AuditLogOptions = {}): Promise<AuditLog> {
    try {
      const recovery = await recoverAuditLog(directory);
      const hashKey = await loadHashKey(`${directory}.key`);
      const writer = new SegmentWriter(directory, options.fileSize ?? 32 * 2 ** 20, recovery);
      const auditLog = new AuditLog(directory, hashKey, writer, options);
      for (const event of recovery.events) auditLog.appendOrBuffer(event);
      void auditLog.prune();
      return auditLog;
    } catch (error) {
      throw error instanceof Refusal ? error : createUnavailableError(directory, error);
    }
  }

  private constructor(directory: string, hashKey: Buffer, writer: SegmentWriter, options: AuditLogOptions) {
    this.#directory = directory;
    this.#hashKey = hashKey;
    this.#writer = writer;
    this.#now = options.now ?? Date.now;
    this.#clock = new ConfirmedClock(this.#now, options.monotonicNow);
    this.#onError = options.onError;
    this.#redact = options.redact ?? ((text) => text);
    this.#settings = options;
  }

  get head(): ChainHead {
    return this.#writer.head;
  }

  /** The cause of the current write outage, if any. */
  get outageCause(): string | undefined {
    return this.#outage?.cause;
  }

  configure(settings: AuditSettings): void {
    this.#settings = settings;
  }

  /** `redact` overrides the configured redactor, for an event about a job that has secrets. */
  append(event: AuditEvent, redact?: Redact): void {
    const entry = this.#createEntry(event, redact);
    try {
      this.#writeEntry(entry);
    } catch (error) {
      this.#recordFailure(error).refused++;
      throw createUnavailableError(this.#directory, error);
    }
  }

  appendOrBuffer(event: AuditEvent, redact?: Redact): void {
    const entry = this.#createEntry(event, redact);
    try {
      this.#writeEntry(entry);
    } catch (error) {
      const outage = this.#recordFailure(error);
      if (this.#bufferedCharacters >= MAX_BUFFERED_CHARACTERS) {
        outage.lost++;
        return;
      }
      const json = `${entry.json.slice(0, -1)},"occurred":"${this.#getTimestamp()}"}`;
      this.#bufferedEntries.push({ ...entry, json });
      this.#bufferedCharacters += json.length;
    }
  }

  /** Applies retention. Runs automatically on open and every hour. */
  prune(): Promise<void> {
    const commitEvent = async (event: AuditEvent): Promise<void> => {
      this.append(event);
      if (!(await this.#writer.sync())) throw createUnavailableError(this.#directory, 'the sync to disk failed');
    };
    const pruneExpiredSegments = (): Promise<void> =>
      pruneSegments(this.#directory, {
        clock: this.#clock,
        nowMs: this.#now(),
        retentionMs: this.#settings.retention ?? 90 * DAY_MS,
        retainFromSeq: this.#writer.oldestRequiredSeq,
        commitEvent,
      });
    return this.#pruneMutex.withLock(pruneExpiredSegments).catch((error: unknown) => {
      if (!this.#isClosed) this.#onError?.(error);
    });
  }

  async close(): Promise<void> {
    this.#tryResumeWriting();
    this.#isClosed = true;
    clearInterval(this.#pruneTimer);
    clearTimeout(this.#retryTimer);
    await this.#pruneMutex.waitForPending();
    await this.#writer.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #getTimestamp(): string {
    return new Date(this.#now()).toISOString();
  }

  #createEntry(event: AuditEvent, redact = this.#redact): AuditEntry {
    const { captureContent } = this.#settings;
    const json = serializeEvent(event, { redact, captureContent, hashKey: this.#hashKey });
    return { json, type: event.type, runId: event.runId };
  }

  /** Entries buffered during an outage are written first, to preserve order. */
  #writeEntry(entry?: AuditEntry): void {
    if (this.#isClosed) throw new Error(`the audit log in ${this.#directory} is closed`);
    const time = this.#getTimestamp();
    for (let bufferedEntry = this.#bufferedEntries[0]; bufferedEntry; bufferedEntry = this.#bufferedEntries[0]) {
      this.#writer.write(bufferedEntry, time);
      this.#bufferedEntries.shift();
      this.#bufferedCharacters -= bufferedEntry.json.length;
    }
    if (entry) this.#writer.write(entry, time);
    if (!this.#outage) return;
    try {
      this.#writer.write(this.#createEntry({ type: 'ledger.resumed', ...this.#outage }), time);
      this.#outage = undefined;
    } catch (error) {
      // `entry` was written, so its caller must not be refused.
      this.#recordFailure(error);
    }
  }

  #recordFailure(error: unknown): Outage {
    if (!this.#outage && !this.#isClosed) this.#onError?.(error);
    this.#outage ??= { since: this.#getTimestamp(), cause: getErrorMessage(error), refused: 0, lost: 0 };
    if (!this.#isClosed) this.#retryTimer ??= setTimeout(() => this.#tryResumeWriting(), RETRY_DELAY_MS).unref();
    return this.#outage;
  }

  #tryResumeWriting(): void {
    clearTimeout(this.#retryTimer);
    this.#retryTimer = undefined;
    try {
      if (this.#outage) this.#writeEntry();
    } catch (error) {
      this.#recordFailure(error);
    }
  }
}
