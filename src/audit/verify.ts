import { getErrorCode, Refusal } from '../common/protocol/refusal.ts';
import type { ChainProblem, SegmentCheck } from './chain.ts';
import { checkSegment, formatBrokenLink, formatMissingRange, MAX_PROBLEMS } from './chain.ts';
import type { RecordRange } from './events.ts';
import { GENESIS_HEAD, type ChainHead, type AuditRecord } from './record.ts';
import { listSegments, type Segment } from './segments.ts';

export interface VerificationResult {
  readonly ok: boolean;
  /** At most MAX_PROBLEMS, in chain order: the first entry identifies the first invalid record. */
  readonly problems: readonly ChainProblem[];
  readonly records: number;
  readonly files: number;
  readonly head: ChainHead;
  /** The newest day of which only security events remain. */
  readonly prunedThrough: string | null;
  /** The size of a last line that is being written or was torn by a crash. Not an error: the next start records it. */
  readonly unfinishedBytes: number;
}

type PruneRecord = Extract<AuditRecord, { type: 'ledger.pruned' }>;

export const formatHead = (head: ChainHead): string => `${head.seq}:${head.hash}`;

export function parseHead(text: string): ChainHead {
  const [, seq, hash] = /^(\d{1,15}):([0-9a-f]{64})$/.exec(text.trim()) ?? [];
  if (hash) return { seq: Number(seq), hash };
  throw new Refusal('INVALID_REQUEST', `Invalid head ${JSON.stringify(text.slice(0, 100))}: expected NUMBER:HASH.`);
}

/** Verifies every record and every link between segments. Memory is proportional to the number of segments. */
export async function verifyAuditLog(directory: string, options?: { head?: ChainHead }): Promise<VerificationResult> {
  const segments = await listSegments(directory);
  try {
    return await verifySegments(segments, options?.head);
  } catch (error) {
    // The daemon may prune a segment between the listing and the read.
    const names = new Set((await listSegments(directory)).map(({ name }) => name));
    if (getErrorCode(error) !== 'ENOENT' || segments.every(({ name }) => names.has(name))) throw error;
    return verifyAuditLog(directory, options);
  }
}

async function verifySegments(segments: readonly Segment[], storedHead?: ChainHead): Promise<VerificationResult> {
  const pruneRecords = new Map<number, PruneRecord>();
  let hashAtStoredSeq = storedHead?.seq === GENESIS_HEAD.seq ? GENESIS_HEAD.hash : undefined;
  const segmentChecks: [Segment, SegmentCheck][] = [];
  for (const segment of segments) {
    const segmentCheck = await checkSegment(segment, (record) => {
      if (record.type === 'ledger.pruned') pruneRecords.set(record.first, record);
      if (record.seq === storedHead?.seq) hashAtStoredSeq = record.hash;
    });
    segmentChecks.push([segment, segmentCheck]);
  }

  const problems: ChainProblem[] = [];
  let head = GENESIS_HEAD;
  for (const [segment, segmentCheck] of segmentChecks) {
    const pruneRecord = segment.isPruned ? pruneRecords.get(segment.firstSeq) : undefined;
    const span = pruneRecord ?? segmentCheck.span;
    problems.push(...checkLink(head, span, segment.name), ...segmentCheck.problems);
    if (segment.isPruned && segmentCheck.problems.length === 0)
      problems.push(...checkPrunedSegment(segment, segmentCheck, pruneRecord));
    if (segmentCheck.trailingBytes > 0 && segment !== segments.at(-1)) {
      const [line, message] = [segmentCheck.recordCount + 1, `the line after record ${span.last} is truncated`];
      problems.push({ kind: 'edited', seq: span.last + 1, file: segment.name, line, message });
    }
    head = { seq: span.last, hash: span.after };
    if (pruneRecord && pruneRecord.last === storedHead?.seq) hashAtStoredSeq = pruneRecord.after;
  }
  if (storedHead && storedHead.hash !== hashAtStoredSeq)
    problems.push(createHeadProblem(storedHead, head, hashAtStoredSeq));

  return {
    ok: problems.length === 0,
    problems: problems.sort((a, b) => a.seq - b.seq).slice(0, MAX_PROBLEMS),
    records: segmentChecks.reduce((sum, [, { recordCount }]) => sum + recordCount, 0),
    files: segmentChecks.length,
    head,
    prunedThrough: segments.findLast(({ isPruned }) => isPruned)?.day ?? null,
    unfinishedBytes: segmentChecks.at(-1)?.[1].trailingBytes ?? 0,
  };
}

function checkLink(head: ChainHead, { first, before }: RecordRange, file: string): ChainProblem[] {
  const seq = head.seq + 1;
  if (first > seq) return [{ kind: 'removed', seq, message: `${formatMissingRange(seq, first - 1)}, before ${file}` }];
  if (first < seq) return [{ kind: 'reordered', seq: first, file, message: `record ${first} is in two files` }];
  if (!before || !head.hash || before === head.hash) return [];
  return [{ kind: 'edited', seq: head.seq, message: formatBrokenLink(head.seq) }];
}

function checkPrunedSegment(segment: Segment, segmentCheck: SegmentCheck, pruneRecord?: PruneRecord): ChainProblem[] {
  if (pruneRecord?.keptHash === segmentCheck.retainedHash && pruneRecord.day === segment.day) return [];
  const message = pruneRecord
    ? `pruning retained ${pruneRecord.kept} of records ${pruneRecord.first} to ${pruneRecord.last}; the file's ${segmentCheck.recordCount} records do not match keptHash`
    : `the file that starts at record ${segment.firstSeq} is marked as pruned, but has no ledger.pruned record`;
  return [{ kind: 'removed', seq: segment.firstSeq, file: segment.name, message }];
}

function createHeadProblem(storedHead: ChainHead, head: ChainHead, actualHash: string | undefined): ChainProblem {
  const nextSeq = head.seq + 1;
  if (storedHead.seq >= nextSeq) {
    const message = `the log is truncated: ${formatMissingRange(nextSeq, storedHead.seq)}`;
    return { kind: 'cut', seq: nextSeq, message };
  }
  const message = actualHash
    ? `record ${storedHead.seq} does not match the stored head: it or an earlier record was rewritten`
    : `record ${storedHead.seq}, the stored head, is missing. If retention pruned it, use a newer head`;
  return { kind: 'head', seq: storedHead.seq, message };
}
