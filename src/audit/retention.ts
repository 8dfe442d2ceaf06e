import { hash } from 'node:crypto';
import { open, rm } from 'node:fs/promises';
import { syncDirectory } from '../os/atomic-file.ts';
import { checkSegment } from './chain.ts';
import type { ConfirmedClock } from './confirmed-clock.ts';
import { type AuditEvent, isSecurityEvent } from './events.ts';
import { listSegments, createSegment } from './segments.ts';

export const DAY_MS = 864e5;

export interface PruneOptions {
  readonly clock: ConfirmedClock;
  /** The unconfirmed wall-clock time. */
  readonly nowMs: number;
  /** Milliseconds from the end of a file's day to its expiry. */
  readonly retentionMs: number;
  /** The first sequence number to retain: recovery needs the start record of every running job. */
  readonly retainFromSeq: number;
  /** Resolves once the event is on disk. */
  commitEvent(event: AuditEvent): Promise<void>;
}

/**
 * Replaces each expired segment with one that has only its security events, byte for byte. A `ledger.pruned` record
 * authenticates the new file before the old one is deleted, so the log verifies after a crash at any point.
 */
export async function pruneSegments(directory: string, options: PruneOptions): Promise<void> {
  const segments = await listSegments(directory);
  const cutoffMs = options.clock.getTime(segments) - options.retentionMs;
  let latestDayMs = -Infinity;
  for (const segment of segments.slice(0, -1)) {
    const { firstSeq, day, isPruned } = segment;
    if (!(Date.parse(day) <= options.nowMs)) continue;
    // A file dated by a clock that was behind is no older than the files before it.
    latestDayMs = Math.max(latestDayMs, Date.parse(day));
    if (isPruned || latestDayMs + DAY_MS > cutoffMs) continue;
    const retainedLines: string[] = [];
    const { span, problems, trailingBytes } = await checkSegment(segment, (record, line) => {
      if (isSecurityEvent(record)) retainedLines.push(`${line}\n`);
    });
    // A corrupt segment is evidence, and would pass verification after pruning.
    if (problems.length > 0 || trailingBytes > 0 || span.last >= options.retainFromSeq) continue;

    await using prunedFile = await open(createSegment(directory, firstSeq, day, true).path, 'w', 0o600);
    const retainedText = retainedLines.join('');
    await prunedFile.writeFile(retainedText);
    await prunedFile.sync();
    await syncDirectory(directory);
    const retainedFields = { kept: retainedLines.length, keptHash: hash('sha256', retainedText) };
    await options.commitEvent({ type: 'ledger.pruned', ...span, day, ...retainedFields });
    await rm(segment.path);
  }
}
