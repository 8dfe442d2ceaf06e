import { fstatSync } from 'node:fs';
import { isatty } from 'node:tty';
import type { Cordon } from '../../client/cordon.ts';
import type { JobOptions } from '../../client/options.ts';
import { getErrorCode, getErrorMessage } from '../../common/protocol/refusal.ts';
import { type Denial, getDenialKey, type RunResult, type StreamName } from '../../common/protocol/results.ts';
import { getExitStatus } from './exit-status.ts';
import { isInForeground, getJobStdin } from './input.ts';
import { createOutputFilter, printMessage, writeOutput } from './output.ts';
import { startProgress, JOB_PENDING_LABEL } from './progress.ts';
import { describeDenial } from './report.ts';
import { forwardSignals } from './signals.ts';

/** The flags `--json`, `--no-stdin` and `--no-pty`, as commander parses them. */
interface AttachFlags {
  /** If true, the output is returned in the result instead of streamed. */
  json?: boolean;
  /** Forwards standard input to the job. */
  stdin: boolean;
  /** Allocates a pseudo-terminal for the job if the CLI runs on a terminal. */
  pty: boolean;
}

export interface AttachedRunResult {
  result: RunResult;
  /** The denials of `result` that were not printed while the job ran. */
  unprintedDenials: Denial[];
  exitStatus: number;
}

/** The timeout for flushing output to a blocked reader after a signal has terminated the job. */
const OUTPUT_DRAIN_TIMEOUT_MS = 1000;

function isStderrSameAsStdout(): boolean {
  const [stdoutStats, stderrStats] = [fstatSync(1, { bigint: true }), fstatSync(2, { bigint: true })];
  return stdoutStats.dev === stderrStats.dev && stdoutStats.ino === stderrStats.ino;
}

/** Runs a job attached to this process's standard streams, terminal and signals. */
export async function runAttached(cordon: Cordon, request: JobOptions, flags: AttachFlags): Promise<AttachedRunResult> {
  const { json, stdin, pty } = flags;
  const isInteractive = pty && stdin && !json && isatty(0) && isatty(1) && isInForeground();
  const terminal = isInteractive ? new (await import('./terminal.ts')).Terminal() : undefined;

  // With --json the daemon sends no `run.started` notification.
  using progress = json ? undefined : startProgress(JOB_PENDING_LABEL);
  const stopProgress = (): void => progress?.[Symbol.dispose]();

  const createOutputHandler = (stream: StreamName) => {
    let isPipeBroken = false;
    const filterOutput = createOutputFilter(stream);
    return async (rawChunk: Buffer): Promise<void> => {
      if (isPipeBroken) return;
      stopProgress();
      const chunk = filterOutput(rawChunk);
      if (stream === 'stdout') terminal?.screenModes.scanOutput(chunk);
      await writeOutput(stream, chunk).catch((error: unknown) => {
        isPipeBroken = getErrorCode(error) === 'EPIPE' || getErrorCode(error) === 'ECONNRESET';
        if (!isPipeBroken)
          throw new Error(`cannot write the job's ${stream}: ${getErrorMessage(error)}`, { cause: error });
        job.closeOutput(stream).catch(() => job.cancel());
      });
    };
  };

  // A message would corrupt the screen of a program that draws on the same terminal, so those wait for its exit.
  const printsDenials = Boolean(request.session) && !(terminal && isatty(2));
  const printedDenials = new Set<string>();
  const printDenial = (denial: Denial): void => {
    printedDenials.add(getDenialKey(denial));
    void printMessage(describeDenial(denial));
  };

  terminal?.enterRawMode();
  const job = cordon.job({
    ...request,
    stdin: stdin ? getJobStdin() : undefined,
    ...(!json && { onStdout: createOutputHandler('stdout'), onStderr: createOutputHandler('stderr') }),
    ...(printsDenials && { onDenial: printDenial }),
    ...(terminal
      ? { pty: { ...terminal.size, separateStderr: !isatty(2) } }
      : !json && request.code === undefined && { mergeOutput: isStderrSameAsStdout() }),
  });
  void job.started.then(stopProgress);
  if (terminal)
    process.stdout.on('resize', () => void job.resize(terminal.size.cols, terminal.size.rows).catch(() => undefined));

  try {
    const [result, lastSignal] = await forwardSignals(job, terminal, Boolean(request.session));
    const isKilled = lastSignal !== undefined && (result.outcome === 'signaled' || result.outcome === 'cancelled');
    const timeoutPromise = new Promise((resolve) => isKilled && setTimeout(resolve, OUTPUT_DRAIN_TIMEOUT_MS));
    await Promise.race([job.result, timeoutPromise]);
    const unprintedDenials = result.denials.filter((denial) => !printedDenials.has(getDenialKey(denial)));
    return { result, unprintedDenials, exitStatus: getExitStatus(result, lastSignal) };
  } finally {
    await terminal?.restoreModes();
  }
}
