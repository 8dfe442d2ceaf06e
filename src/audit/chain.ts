import { createHash } from 'node:crypto';
import type { RecordRange } from './events.ts';
import { hasValidHash, AUDIT_LOG_VERSION, type AuditRecord, parseRecord } from './record.ts';
import { readLinesForward, type Segment } from './segments.ts';

export interface ChainProblem {
  readonly kind: 'edited' | 'removed' | 'reordered' | 'version' | 'cut' | 'head';
  /** The sequence number of the first altered record. */
  readonly seq: number;
  readonly file?: string;
  readonly line?: number;
  readonly message: string;
}

export const MAX_PROBLEMS = 20;

export interface SegmentCheck {
  /** An unknown hash, next to a corrupt line, is empty. For a pruned file, the range covers the retained records. */
  readonly span: RecordRange;
  readonly recordCount: number;
  readonly problems: ChainProblem[];
  /** Bytes after the last complete line. */
  readonly trailingBytes: number;
  /** The SHA-256 of a pruned file's lines. */
  readonly retainedHash: string;
}

export const formatMissingRange = (firstSeq: number, lastSeq: number): string =>
  firstSeq === lastSeq ? `record ${firstSeq} is missing` : `records ${firstSeq} to ${lastSeq} are missing`;

/** Verifies the chain within one segment, and calls `visitRecord` for each record that matches its hash. */
export async function checkSegment(
  segment: Segment,
  visitRecord: (record: AuditRecord, line: string) => void,
): Promise<SegmentCheck> {
  const span: RecordRange = { first: segment.firstSeq, last: segment.firstSeq - 1, before: '', after: '' };
  const problems: ChainProblem[] = [];
  const retainedDigest = createHash('sha256');
  let recordCount = 0;
  let trailingBytes = 0;

  const reportProblem = (kind: ChainProblem['kind'], seq: number, message: string, line = recordCount): void => {
    if (problems.length < MAX_PROBLEMS) problems.push({ kind, seq, file: segment.name, line, message });
  };

  const reportOutOfOrder = (seq: number): void => {
    // A record that was reported missing and appears later was reordered.
    const index = problems.findIndex((problem) => problem.kind === 'removed' && problem.seq === seq);
    const missingProblem = problems[index];
    if (missingProblem)
      problems[index] = { ...missingProblem, kind: 'reordered', message: `record ${seq} moved to line ${recordCount}` };
    else
      reportProblem('reordered', span.last + 1, `record ${seq} is repeated or out of order after record ${span.last}`);
  };

  const checkLine = (line: string): void => {
    const record = parseRecord(line);
    if (!record || !hasValidHash(line)) {
      const seq = segment.isPruned && record ? record.seq : span.last + 1;
      reportProblem('edited', seq, `record ${seq} ${record ? 'does not match its hash' : 'is not readable'}`);
      Object.assign(span, { last: seq, after: '' });
      return;
    }
    const { seq, v, prev, time } = record;
    visitRecord(record, line);
    if (seq <= span.last) {
      reportOutOfOrder(seq);
      return;
    }
    if (v !== AUDIT_LOG_VERSION) reportProblem('version', seq, `record ${seq} has the unknown format version ${v}`);
    if (!time.startsWith(segment.day))
      reportProblem('edited', seq, `record ${seq} has a time outside the date of its file, ${segment.day}`);
    if (seq > span.last + 1) {
      if (!segment.isPruned) reportProblem('removed', span.last + 1, formatMissingRange(span.last + 1, seq - 1));
    } else if (seq === span.first) span.before = prev;
    else if (span.after && prev !== span.after)
      reportProblem('edited', seq - 1, formatBrokenLink(seq - 1), recordCount - 1);
    span.last = seq;
    span.after = record.hash;
  };

  for await (const batch of readLinesForward(segment.path)) {
    for (const line of batch.lines) {
      recordCount++;
      checkLine(line);
      if (segment.isPruned) retainedDigest.update(`${line}\n`);
    }
    trailingBytes = batch.trailingBytes;
  }
  return { span, recordCount, problems, trailingBytes, retainedHash: retainedDigest.digest('hex') };
}

/** Both records match their own hashes, so one of them was rehashed. */
export const formatBrokenLink = (seq: number): string =>
  `the "prev" field of record ${seq + 1} does not match the hash of record ${seq}`;
