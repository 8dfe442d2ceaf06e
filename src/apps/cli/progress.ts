import { isatty } from 'node:tty';
import { isInForeground } from './input.ts';
import { escapeLine } from './output.ts';

/** No progress line is shown for an operation that finishes within this delay. */
const PROGRESS_DELAY_MS = 600;
const REDRAW_INTERVAL_MS = 200;
const ERASE_LINE = '\r\x1b[K';

export const JOB_PENDING_LABEL = 'the job has not started; "cordon approvals" shows if it needs approval';

/** Shows `label` and the elapsed time on stderr until disposed. Does nothing unless stderr is a terminal. */
export function startProgress(label: string | (() => string)): Disposable {
  if (!isatty(2) || process.env.TERM === 'dumb') return { [Symbol.dispose]: () => undefined };
  const startTime = performance.now();
  let isDrawn = false;
  const timer = setInterval(() => {
    const elapsedMs = performance.now() - startTime;
    if (elapsedMs < PROGRESS_DELAY_MS || !isInForeground()) return;
    const line = `cordon: ${escapeLine(typeof label === 'string' ? label : label())} (${Math.floor(elapsedMs / 1000)}s)`;
    // Truncated to the terminal width, because ERASE_LINE erases only one row.
    process.stderr.write(ERASE_LINE + line.slice(0, (process.stderr.columns || 80) - 1));
    isDrawn = true;
  }, REDRAW_INTERVAL_MS).unref();
  return {
    [Symbol.dispose]() {
      clearInterval(timer);
      if (isDrawn) process.stderr.write(ERASE_LINE);
      isDrawn = false;
    },
  };
}

export async function withProgress<T>(label: string | (() => string), promise: Promise<T>): Promise<T> {
  using _ = startProgress(label);
  return await promise;
}

export const formatMegabytes = (byteCount: number): string => `${(byteCount / 2 ** 20).toFixed(1)} MB`;
