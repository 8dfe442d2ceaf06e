import { Excerpt } from '../../audit/excerpt.ts';
import { truncateChangeSummary } from '../../common/change-summary.ts';
import type { JobEnding, RecentResult, WatchedJob, WatchedOutput } from '../../common/protocol/monitoring.ts';
import type { StreamName } from '../../common/protocol/results.ts';
import type { StreamRedactor } from '../../common/redaction/redactor.ts';
import { type CommandRequest, formatCommandLine } from './command-line.ts';
import { OutputFeed } from './output-feed.ts';

const STREAM_NAMES = ['stdout', 'stderr'] as const;
const NEWLINE_BYTE = 10;
const MAX_EXCERPT_LENGTH = 2000;
const MAX_RETAINED_OUTPUT_LENGTH = 4096;
const MAX_LISTED_DENIALS = 20;
const MAX_LISTED_CHANGES = 20;

/** A job's unredacted metadata. */
export interface JobMetadata {
  readonly job: Omit<WatchedJob, 'command' | 'asked' | 'started' | 'ending'>;
  readonly request: CommandRequest;
  readonly redact: (text: string) => string;
  readonly createStreamRedactor: () => StreamRedactor;
}

export type MonitoredJobOutcome = Omit<JobEnding, 'value'> & { value?: unknown };

/** Returns true if any watcher receives jobs. */
export type ChangeListener = (job: MonitoredJob, changeKind: 'state' | 'output') => boolean;

/** One job in the JobMonitor. Without a watcher, it only counts output bytes. */
export class MonitoredJob {
  readonly #metadata: JobMetadata;
  readonly #onChange: ChangeListener;
  readonly #requestedAt = Date.now();
  readonly #streamPositions = { stdout: { bytes: 0, isMidLine: false }, stderr: { bytes: 0, isMidLine: false } };
  #feeds: Partial<Record<StreamName, OutputFeed>> = {};
  #startedAt: number | undefined;
  #outcome: MonitoredJobOutcome | undefined;
  #command: string | undefined;

  constructor(metadata: JobMetadata, onChange: ChangeListener) {
    this.#metadata = metadata;
    this.#onChange = onChange;
  }

  get hasEnded(): boolean {
    return this.#outcome !== undefined;
  }

  get bufferedBytes(): number {
    return (this.#feeds.stdout?.bufferedBytes ?? 0) + (this.#feeds.stderr?.bufferedBytes ?? 0);
  }

  markStarted(): void {
    this.#startedAt = Date.now();
    this.#onChange(this, 'state');
  }

  appendOutput(stream: StreamName, chunk: Buffer): void {
    if (chunk.length === 0 || this.hasEnded) return;
    const position = this.#streamPositions[stream];
    const { createStreamRedactor, redact } = this.#metadata;
    if (this.#onChange(this, 'output'))
      (this.#feeds[stream] ??= new OutputFeed(createStreamRedactor(), redact, position)).append(chunk);
    position.bytes += chunk.length;
    position.isMidLine = chunk[chunk.length - 1] !== NEWLINE_BYTE;
  }

  markEnded(outcome: MonitoredJobOutcome): void {
    this.#outcome = outcome;
    this.#onChange(this, 'state');
  }

  /** Called when the last watcher unsubscribes. */
  resetOutput(): void {
    this.#feeds = {};
  }

  discardOutput(): void {
    for (const feed of Object.values(this.#feeds)) feed.discardUnread();
  }

  takeOutput(): WatchedOutput[] {
    return STREAM_NAMES.flatMap((stream) => {
      const output = this.#feeds[stream]?.takeText(this.hasEnded);
      return output && (output.data || output.skipped) ? [{ runId: this.#metadata.job.runId, stream, ...output }] : [];
    });
  }

  describeJob(): WatchedJob {
    const { job, request, redact } = this.#metadata;
    // Quoting changes a secret's text, so each argument is redacted first.
    this.#command ??= this.#createExcerpt(formatCommandLine(this.#createExcerpt(request)));
    return {
      ...job,
      workspace: job.workspace && redact(job.workspace),
      command: this.#command,
      asked: new Date(this.#requestedAt).toISOString(),
      started: this.#startedAt === undefined ? undefined : new Date(this.#startedAt).toISOString(),
      ending: this.#outcome && this.#describeOutcome(this.#outcome),
    };
  }

  /** Call after `markEnded`. */
  describeResult(streams: Record<StreamName, string>): RecentResult {
    const { runId } = this.#metadata.job;
    const output = STREAM_NAMES.flatMap((stream) => {
      const excerpt = new Excerpt(MAX_RETAINED_OUTPUT_LENGTH, this.#metadata.redact);
      const data = excerpt.copyValue(streams[stream]) as string;
      const skippedBytes = Math.max(1, this.#streamPositions[stream].bytes - Buffer.byteLength(data));
      return [
        ...(data ? [{ runId, stream, skipped: 0, data }] : []),
        ...(excerpt.isTruncated ? [{ runId, stream, skipped: skippedBytes, data: '' }] : []),
      ];
    });
    const ending = this.#outcome && this.#describeOutcome({ ...this.#outcome, denials: [], changes: undefined });
    return { runId, output, value: ending?.value, message: ending?.message };
  }

  #describeOutcome({ value, message, denials, changes, ...exitStatus }: MonitoredJobOutcome): JobEnding {
    return {
      ...exitStatus,
      value: value === null || value === undefined ? undefined : JSON.stringify(this.#createExcerpt(value)),
      message: message && this.#createExcerpt(message),
      denials: denials.slice(0, MAX_LISTED_DENIALS).map((denial) => ({
        ...denial,
        target: this.#createExcerpt(denial.target),
        hint: this.#createExcerpt(denial.hint),
      })),
      changes: changes && truncateChangeSummary(changes, MAX_LISTED_CHANGES, (path) => this.#createExcerpt(path)),
    };
  }

  /** Returns a copy of `value`, truncated to MAX_EXCERPT_LENGTH and redacted like an audit record's content. */
  #createExcerpt<T>(value: T): T {
    return new Excerpt(MAX_EXCERPT_LENGTH, this.#metadata.redact, true).copyValue(value) as T;
  }
}
