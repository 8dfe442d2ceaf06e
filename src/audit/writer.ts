import { rmSync } from 'node:fs';
import { Mutex } from '../common/mutex.ts';
import { AppendFile } from '../os/append-file.ts';
import type { AuditEvent } from './events.ts';
import { type ChainHead, chainRecord } from './record.ts';
import type { Recovery } from './recovery.ts';
import { type Segment, createSegment } from './segments.ts';

/** A serialized event. */
export interface AuditEntry extends Pick<AuditEvent, 'type' | 'runId'> {
  readonly json: string;
}

/** Appends chained records to the newest segment. Rotates daily, at `maxSegmentBytes`, and on external changes. */
export class SegmentWriter {
  readonly #directory: string;
  readonly #maxSegmentBytes: number;
  /** The sequence number of each running job's start record, by run id. */
  readonly #startSeqByRunId: Map<string, number>;
  #head: ChainHead;
  #segment: Segment | undefined;
  #file: AppendFile | undefined;
  #modifiedSegmentName: string | undefined;
  readonly #closeMutex = new Mutex();

  constructor(directory: string, maxSegmentBytes: number, { head, segment, interruptedStarts }: Recovery) {
    this.#directory = directory;
    this.#maxSegmentBytes = maxSegmentBytes;
    this.#head = head;
    this.#segment = segment;
    this.#file = segment && new AppendFile(segment.path);
    this.#startSeqByRunId = new Map(interruptedStarts.map(({ runId, seq }) => [runId, seq]));
  }

  get head(): ChainHead {
    return this.#head;
  }

  /** The sequence number of the oldest record that recovery could need. */
  get oldestRequiredSeq(): number {
    return this.#startSeqByRunId.values().next().value ?? this.#head.seq;
  }

  /** Throws the system error if `entry` was not written. */
  write(entry: AuditEntry, time: string): void {
    if (this.#file && !this.#file.isIntact()) {
      this.#modifiedSegmentName ??= this.#segment?.name;
      this.#closeFile();
    }
    if (this.#modifiedSegmentName) {
      const type = 'ledger.disturbed';
      this.#appendRecord({ type, json: JSON.stringify({ type, file: this.#modifiedSegmentName }) }, time);
      this.#modifiedSegmentName = undefined;
    }
    this.#appendRecord(entry, time);
  }

  async sync(): Promise<boolean> {
    const [isSynced] = await Promise.all([this.#file?.sync(), this.#closeMutex.waitForPending()]);
    return isSynced ?? true;
  }

  async close(): Promise<void> {
    this.#closeFile();
    await this.#closeMutex.waitForPending();
  }

  #appendRecord({ json, type, runId = '' }: AuditEntry, time: string): void {
    const isRunStart = type === 'run.start' && !this.#startSeqByRunId.has(runId);
    const isRunEnd = type === 'run.end' && this.#startSeqByRunId.has(runId);
    const runningCount = this.#startSeqByRunId.size + Number(isRunStart) - Number(isRunEnd);
    const { line, head } = chainRecord(json, this.#head, time, runningCount);
    const file = this.#getFile(time.slice(0, 10));
    try {
      file.write(line);
    } catch (error) {
      // The name of an empty file would imply a record that does not exist.
      if (file.size === 0) {
        this.#closeFile();
        rmSync(file.path, { force: true });
      }
      throw error;
    }
    this.#head = head;
    if (isRunStart) this.#startSeqByRunId.set(runId, head.seq);
    if (isRunEnd) this.#startSeqByRunId.delete(runId);
  }

  #getFile(day: string): AppendFile {
    if (this.#file && this.#file.size < this.#maxSegmentBytes && this.#segment?.day === day) return this.#file;
    this.#closeFile();
    this.#segment = createSegment(this.#directory, this.#head.seq + 1, day);
    this.#file = new AppendFile(this.#segment.path);
    return this.#file;
  }

  #closeFile(): void {
    const closePromise = this.#file?.close();
    void this.#closeMutex.withLock(() => closePromise);
    this.#file = undefined;
  }
}
