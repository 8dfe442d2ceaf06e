import { createReadStream } from 'node:fs';
import { open, readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { splitLines } from '../common/protocol/line-splitter.ts';
import { getErrorCode } from '../common/protocol/refusal.ts';
import { MAX_RECORD_BYTES } from './record.ts';

/** One file of the audit log: consecutive records of one UTC day. */
export interface Segment {
  readonly name: string;
  readonly path: string;
  readonly firstSeq: number;
  readonly day: string;
  /** True if the file contains only the security events of the original segment. */
  readonly isPruned: boolean;
}

const NEWLINE = 0x0a;
const CHUNK_BYTES = 128 * 2 ** 10;

export function createSegment(directory: string, firstSeq: number, day: string, isPruned = false): Segment {
  const name = `${String(firstSeq).padStart(12, '0')}-${day}${isPruned ? '.kept' : ''}.jsonl`;
  return { name, path: join(directory, name), firstSeq, day, isPruned };
}

/** Oldest first. If a segment and its pruned copy both exist, only the original is returned. */
export async function listSegments(directory: string): Promise<Segment[]> {
  const names = new Set(await readdir(directory).catch(createEnoentHandler([])));
  return [...names].sort().flatMap((name) => {
    const [, firstSeq, day, prunedSuffix] = /^(\d{12})-(\d{4}-\d\d-\d\d)(\.kept)?\.jsonl$/.exec(name) ?? [];
    if (!day || (prunedSuffix && names.has(name.replace(prunedSuffix, '')))) return [];
    return [createSegment(directory, Number(firstSeq), day, Boolean(prunedSuffix))];
  });
}

export function createEnoentHandler<T>(value: T): (error: unknown) => T {
  return (error) => {
    if (getErrorCode(error) === 'ENOENT') return value;
    throw error;
  };
}

interface LineBatch {
  /** Complete lines. A line over MAX_RECORD_BYTES is replaced with an empty string. */
  readonly lines: string[];
  /** The offset after the last complete line so far. */
  readonly endOffset: number;
  /** Bytes read past `endOffset`. */
  readonly trailingBytes: number;
}

export async function* readLinesForward(path: string, start = 0): AsyncGenerator<LineBatch> {
  const lines: string[] = [];
  const feedChunk = splitLines(MAX_RECORD_BYTES, {
    onLine: (text) => lines.push(text),
    onOverflow: () => lines.push(''),
  });
  let [offset, endOffset] = [start, start];
  for await (const chunk of createReadStream(path, { start, highWaterMark: CHUNK_BYTES }) as AsyncIterable<Buffer>) {
    feedChunk(chunk);
    const lastNewlineIndex = chunk.lastIndexOf(NEWLINE);
    if (lastNewlineIndex !== -1) endOffset = offset + lastNewlineIndex + 1;
    offset += chunk.length;
    yield { lines: lines.splice(0), endOffset, trailingBytes: offset - endOffset };
  }
}

/** Yields the complete lines before `endOffset`, last first, in batches. */
export async function* readLinesBackward(path: string, endOffset?: number): AsyncGenerator<string[]> {
  await using file = await open(path, 'r');
  let position = endOffset ?? (await readIncompleteLine(path)).offset;
  // The end of a line that starts in an earlier chunk.
  let lineSuffix = Buffer.alloc(0);
  while (position > 0) {
    const chunk = Buffer.alloc(Math.min(CHUNK_BYTES, position));
    position -= chunk.length;
    await file.read(chunk, 0, chunk.length, position);
    const bytes = Buffer.concat([chunk, lineSuffix]);
    const start = position === 0 ? 0 : bytes.indexOf(NEWLINE) + 1;
    lineSuffix = start > MAX_RECORD_BYTES ? Buffer.from('\0\n') : bytes.subarray(0, start);
    yield bytes.toString('utf8', start).split('\n').slice(0, -1).reverse();
  }
}

/** Returns the offset after the last complete line, and the size and text of the remainder. */
export async function readIncompleteLine(path: string): Promise<{ offset: number; byteCount: number; text: string }> {
  await using file = await open(path, 'r');
  const { size } = await file.stat();
  const chunk = Buffer.alloc(CHUNK_BYTES);
  for (let end = size; ; end -= CHUNK_BYTES) {
    const start = Math.max(end - CHUNK_BYTES, 0);
    const { bytesRead } = await file.read(chunk, 0, end - start, start);
    const lineStart = chunk.subarray(0, bytesRead).lastIndexOf(NEWLINE) + 1;
    if (lineStart === 0 && start > 0) continue;
    const offset = start + lineStart;
    return { offset, byteCount: size - offset, text: chunk.toString('utf8', lineStart, bytesRead) };
  }
}

export const getAuditDirectory = (stateDir: string): string => join(stateDir, 'audit');
