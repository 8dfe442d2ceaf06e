import { setTimeout as sleep } from 'node:timers/promises';
import { Refusal } from '../common/protocol/refusal.ts';
import { type AuditRecord, parseRecord } from './record.ts';
import type { Segment } from './segments.ts';
import {
  createEnoentHandler,
  listSegments,
  readLinesBackward,
  readLinesForward,
  readIncompleteLine,
} from './segments.ts';

/** A record must match every field that is set. */
export interface AuditFilter {
  readonly since?: Date | undefined;
  /** Exclusive. */
  readonly until?: Date | undefined;
  readonly principal?: string | undefined;
  /** A type, or a family such as `approval`. */
  readonly type?: string | undefined;
  readonly runId?: string | undefined;
  readonly sandbox?: string | undefined;
  readonly traceId?: string | undefined;
  readonly outcome?: string | undefined;
  /** A case-insensitive substring of the record. */
  readonly text?: string | undefined;
}

const POLL_INTERVAL_MS = 100;
const EXACT_FIELDS = ['principal', 'runId', 'sandbox', 'traceId', 'outcome'] as const;

const escapeJson = (text: string): string => JSON.stringify(text).slice(1, -1);

function formatTimestamp(date: Date | undefined, name: string): string | undefined {
  if (date && Number.isNaN(date.getTime())) throw new Refusal('INVALID_REQUEST', `"${name}" is not a valid time.`);
  return date?.toISOString();
}

function createMatcher(filter: AuditFilter) {
  const sinceTime = formatTimestamp(filter.since, 'since') ?? '';
  const untilTime = formatTimestamp(filter.until, 'until') ?? '~';
  const searchText = escapeJson(filter.text ?? '').toLowerCase();
  const exactValues = [filter.type, ...EXACT_FIELDS.map((key) => filter[key])];
  // A substring search for these is much cheaper than parsing the line.
  const requiredSubstrings = exactValues.filter((value) => value !== undefined).map(escapeJson);

  const matchesSegment = ({ day }: Segment): boolean => day >= sinceTime.slice(0, 10) && day <= untilTime;

  function matchesRecord(record: AuditRecord & { outcome?: string }): boolean {
    if (filter.type !== undefined && !`${record.type}.`.startsWith(`${filter.type}.`)) return false;
    if (record.time < sinceTime || record.time >= untilTime) return false;
    return EXACT_FIELDS.every((key) => filter[key] === undefined || filter[key] === record[key]);
  }

  function* filterLines(lines: readonly string[]): Generator<AuditRecord> {
    for (const line of lines) {
      if (!requiredSubstrings.every((substring) => line.includes(substring))) continue;
      if (searchText && !line.toLowerCase().includes(searchText)) continue;
      const record = parseRecord(line);
      if (record && matchesRecord(record)) yield record;
    }
  }
  return { matchesSegment, filterLines };
}

/** Yields the records that match `filter`, oldest first. Skips malformed lines, which `verifyAuditLog` reports. */
export async function* queryRecords(directory: string, filter: AuditFilter = {}): AsyncGenerator<AuditRecord> {
  const matcher = createMatcher(filter);
  for (const segment of await listSegments(directory)) {
    if (!matcher.matchesSegment(segment)) continue;
    for await (const { lines } of readLinesForward(segment.path)) yield* matcher.filterLines(lines);
  }
}

/** Returns the last `maxRecords` matches, oldest first. Reads backward and stops at `maxRecords`. */
export async function tailRecords(
  directory: string,
  maxRecords: number,
  filter: AuditFilter = {},
): Promise<AuditRecord[]> {
  return findLastMatches(await listSegments(directory), maxRecords, filter);
}

async function findLastMatches(segments: Segment[], maxRecords: number, filter: AuditFilter, endOffset?: number) {
  const matcher = createMatcher(filter);
  const records: AuditRecord[] = [];
  for (const segment of segments.toReversed()) {
    if (maxRecords <= 0 || !matcher.matchesSegment(segment)) continue;
    for await (const lines of readLinesBackward(segment.path, segment === segments.at(-1) ? endOffset : undefined)) {
      for (const record of matcher.filterLines(lines)) if (records.push(record) >= maxRecords) return records.reverse();
    }
  }
  return records.reverse();
}

/** Yields the last `maxRecords` matches, then each new match once, even across restarts, until `signal` aborts. */
export async function* followRecords(
  directory: string,
  maxRecords: number,
  filter: AuditFilter = {},
  signal?: AbortSignal,
): AsyncGenerator<AuditRecord> {
  const matcher = createMatcher(filter);
  const segments = await listSegments(directory);
  let currentSegment = segments.at(-1);
  let offset = currentSegment ? (await readIncompleteLine(currentSegment.path)).offset : 0;
  yield* await findLastMatches(segments, maxRecords, filter, offset);

  while (!signal?.aborted) {
    // Lists the segments before reading: if a later segment exists, the current one is complete.
    const currentSeq = currentSegment?.firstSeq ?? 0;
    const nextSegment = (await listSegments(directory)).find(({ firstSeq }) => firstSeq > currentSeq);
    try {
      for await (const { lines, endOffset } of currentSegment ? readLinesForward(currentSegment.path, offset) : []) {
        yield* matcher.filterLines(lines);
        offset = endOffset;
      }
    } catch (error) {
      createEnoentHandler(undefined)(error);
    }
    if (nextSegment) [currentSegment, offset] = [nextSegment, 0];
    else await sleep(POLL_INTERVAL_MS);
  }
}

/** Yields the records of one run, or of one sandbox and all its runs, in order. */
export async function* replayRecords(directory: string, id: string): AsyncGenerator<AuditRecord> {
  const runningIds = new Set<string>();
  let hasMatch = false;
  for (const { path } of await listSegments(directory)) {
    for await (const { lines } of readLinesForward(path)) {
      for (const line of lines) {
        const record = runningIds.size > 0 || line.includes(id) ? parseRecord(line) : undefined;
        if (!record || !(record.runId === id || record.sandbox === id || runningIds.has(record.runId ?? ''))) continue;
        if (record.type === 'run.start' && record.sandbox === id) runningIds.add(record.runId);
        if (record.type === 'run.end') runningIds.delete(record.runId);
        hasMatch = true;
        yield record;
      }
    }
  }
  if (!hasMatch) throw new Refusal('NOT_FOUND', `The audit log has no run or sandbox ${JSON.stringify(id)}.`);
}
