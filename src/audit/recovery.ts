import { rm, truncate } from 'node:fs/promises';
import { Refusal } from '../common/protocol/refusal.ts';
import type { AuditEvent } from './events.ts';
import type { AuditRecord, ChainHead } from './record.ts';
import { AUDIT_LOG_VERSION, GENESIS_HEAD, hasValidHash, parseRecord } from './record.ts';
import { listSegments, readLinesBackward, type Segment, readIncompleteLine } from './segments.ts';

type StartRecord = Extract<AuditRecord, { type: 'run.start' }>;

export interface Recovery {
  readonly head: ChainHead;
  /** The segment to continue appending to. */
  readonly segment: Segment | undefined;
  /** The `run.start` records that have no `run.end`, oldest first. */
  readonly interruptedStarts: readonly StartRecord[];
  /** Events that must be recorded before any other. */
  readonly events: readonly AuditEvent[];
}

/** Finds the chain head and removes a torn line. Reads backward only to the start of the oldest interrupted job. */
export async function recoverAuditLog(directory: string): Promise<Recovery> {
  const segments = await listSegments(directory);
  const events = await removeTornLine(segments);

  let lastRecord: AuditRecord | undefined;
  let unreadableCount = 0;
  const endedRunIds = new Set<string>();
  const interruptedStarts: StartRecord[] = [];
  for await (const line of readLinesNewestFirst(segments)) {
    const record = parseRecord(line);
    if (!lastRecord && record && record.v !== AUDIT_LOG_VERSION) throw createUnknownVersionError(directory, record.v);
    if (!lastRecord && !(record && hasValidHash(line))) unreadableCount++;
    else lastRecord ??= record;
    if (!lastRecord || !record) continue;
    if (record.type === 'run.end') endedRunIds.add(record.runId);
    if (record.type === 'run.start' && !endedRunIds.delete(record.runId)) interruptedStarts.unshift(record);
    if (interruptedStarts.length >= lastRecord.running) break;
  }

  for (const { runId, principal, sandbox, task, policyHash, manifestHash } of interruptedStarts) {
    events.push({ type: 'run.end', principal, runId, sandbox, task, policyHash, manifestHash, outcome: 'interrupted' });
  }
  // Corrupt lines keep their sequence numbers, and remain for `verifyAuditLog` to report.
  const newestSegment = segments.at(-1);
  const seq = Math.max((lastRecord?.seq ?? 0) + unreadableCount, newestSegment?.firstSeq ?? 0);
  const segment = newestSegment?.isPruned ? undefined : newestSegment;
  return { head: { seq, hash: (lastRecord ?? GENESIS_HEAD).hash }, segment, interruptedStarts, events };
}

function createUnknownVersionError(directory: string, version: number): Refusal {
  const message = `The audit log in ${directory} has format version ${version}, expected ${AUDIT_LOG_VERSION}.`;
  return new Refusal('AUDIT_UNAVAILABLE', `${message} Upgrade Cordon, or rename the directory.`);
}

/** Returns the events to record. A file with no complete line is deleted, and removed from `segments`. */
async function removeTornLine(segments: Segment[]): Promise<AuditEvent[]> {
  const newestSegment = segments.at(-1);
  if (!newestSegment || newestSegment.isPruned) return [];
  const { offset, byteCount, text } = await readIncompleteLine(newestSegment.path);
  if (offset === 0) {
    await rm(newestSegment.path);
    segments.pop();
  } else if (byteCount > 0) await truncate(newestSegment.path, offset);
  if (byteCount === 0) return [];
  return [{ type: 'ledger.recovered', file: newestSegment.name, bytes: byteCount, content: { line: text } }];
}

async function* readLinesNewestFirst(segments: readonly Segment[]): AsyncGenerator<string> {
  for (const { path } of segments.toReversed()) for await (const lines of readLinesBackward(path)) yield* lines;
}
