import { fstatSync, readFileSync, statSync } from 'node:fs';
import { PassThrough, type Readable } from 'node:stream';
import { isatty } from 'node:tty';
import { Refusal } from '../../common/protocol/refusal.ts';
import { MAX_REQUEST_BYTES } from '../../common/protocol/wire.ts';
import { createUsageError } from './arguments.ts';

/** A shell's `fg` sends no signal to a running job, so the foreground state must be polled. */
const FOREGROUND_POLL_INTERVAL_MS = 200;

/** Returns false if reading the terminal or changing its modes would raise SIGTTIN or SIGTTOU. */
export function isInForeground(): boolean {
  if (process.platform !== 'linux') return true;
  const stat = readFileSync('/proc/self/stat', 'latin1');
  const [, , processGroup, , ttyNumber, foregroundGroup] = stat.slice(stat.lastIndexOf(')') + 2).split(' ');
  // The restriction applies to the controlling terminal only.
  return processGroup === foregroundGroup || Number(ttyNumber) === 0;
}

/** Returns the terminal's input, which is read only while this process is in the foreground. */
function createTerminalInput(): Readable {
  const input = new PassThrough();
  let isReading = false;
  const pollForeground = (): void => {
    if (isReading === isInForeground()) return;
    isReading = !isReading;
    if (isReading) process.stdin.pipe(input);
    else process.stdin.unpipe(input).pause();
  };
  // After a terminal hangup, every read fails.
  process.stdin.on('error', () => input.end());
  process.on('SIGCONT', pollForeground);
  setInterval(pollForeground, FOREGROUND_POLL_INTERVAL_MS).unref();
  pollForeground();
  return input;
}

/** Returns undefined if stdin is /dev/null, which Node also opens for a closed descriptor 0. */
export function getJobStdin(): Readable | undefined {
  if (isatty(0)) return createTerminalInput();
  const stats = fstatSync(0);
  return stats.isCharacterDevice() && stats.rdev === statSync('/dev/null').rdev ? undefined : process.stdin;
}

/** Reads all of standard input as UTF-8. `label` names it in error messages. */
export async function readInput(label: string): Promise<string> {
  const chunks: Buffer[] = [];
  let byteCount = 0;
  for await (const chunk of process.stdin as AsyncIterable<Buffer>) {
    byteCount += chunk.length;
    if (byteCount > MAX_REQUEST_BYTES) throw new Refusal('TOO_LARGE', `${label} exceeds ${MAX_REQUEST_BYTES} bytes`);
    chunks.push(chunk);
  }
  try {
    return new TextDecoder('utf-8', { fatal: true }).decode(Buffer.concat(chunks));
  } catch {
    throw createUsageError(`${label} is not UTF-8 text`);
  }
}
