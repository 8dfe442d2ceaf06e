import { hash } from 'node:crypto';
import { ignoreError } from '../common/protocol/refusal.ts';
import type { AuditEvent } from './events.ts';

export const AUDIT_LOG_VERSION = 1;
export const MAX_RECORD_BYTES = 64 * 2 ** 10;

/** A position in the chain. An externally stored head proves that no record up to `seq` was removed. */
export interface ChainHead {
  readonly seq: number;
  readonly hash: string;
}

export const GENESIS_HEAD: ChainHead = { seq: 0, hash: '0'.repeat(64) };

export type AuditRecord = AuditEvent & {
  v: number;
  seq: number;
  /** The time of the write, in ISO 8601. */
  time: string;
  /** The time of the event, if the record was buffered during an outage. */
  occurred?: string;
  /** The number of running jobs after this record. It bounds how far back recovery reads. */
  running: number;
  prev: string;
  hash: string;
};

const HASH_SUFFIX_LENGTH = `,"hash":"${GENESIS_HEAD.hash}"}`.length;

/** `eventJson` is a JSON object. The hash covers the line's text, so no canonical form is needed. */
export function chainRecord(
  eventJson: string,
  previousHead: ChainHead,
  time: string,
  runningCount: number,
): { line: string; head: ChainHead } {
  const seq = previousHead.seq + 1;
  const prefix = `{"v":${AUDIT_LOG_VERSION},"seq":${seq},"time":"${time}"`;
  const body = `${prefix},${eventJson.slice(1, -1)},"running":${runningCount},"prev":"${previousHead.hash}"`;
  const head = { seq, hash: hash('sha256', body) };
  return { line: `${body},"hash":"${head.hash}"}\n`, head };
}

export const hasValidHash = (line: string): boolean =>
  line.endsWith(`,"hash":"${hash('sha256', line.slice(0, -HASH_SUFFIX_LENGTH))}"}`);

/** Returns undefined if `line` is not a record. Does not verify the hash. */
export function parseRecord(line: string): AuditRecord | undefined {
  const record = ignoreError(() => JSON.parse(line) as AuditRecord | null);
  if (!record || ![record.v, record.seq, record.running].every(Number.isSafeInteger)) return undefined;
  const stringFields = [record.type, record.time, record.prev, record.hash];
  return stringFields.every((field) => typeof field === 'string') ? record : undefined;
}
