import type { Job } from '../../client/job.ts';
import type { RunResult } from '../../common/protocol/results.ts';
import type { Terminal } from './terminal.ts';

const FORWARDED_SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP', 'SIGQUIT', 'SIGUSR1', 'SIGUSR2'] as const;

/**
 * Forwards the CLI's signals to `job` until it ends. Returns its result, and the last signal that was forwarded.
 * A second SIGINT cancels the job unless `isSession`: a long-running program may handle any number of them.
 */
export async function forwardSignals(
  job: Job,
  terminal: Terminal | undefined,
  isSession: boolean,
): Promise<[RunResult, NodeJS.Signals | undefined]> {
  let lastSignal: NodeJS.Signals | undefined;
  let isStarted = false;
  void job.started.then(() => (isStarted = true));

  const cancelJob = (): void => void job.cancel().catch(() => undefined);
  const sendJobControlSignal = (signal: NodeJS.Signals): void => void job.signal(signal).catch(() => undefined);

  function forwardSignal(signal: NodeJS.Signals): void {
    const isRepeatedInterrupt = !isSession && signal === 'SIGINT' && lastSignal === 'SIGINT';
    lastSignal = signal;
    if (isRepeatedInterrupt || !isStarted) cancelJob();
    // `job.signal` rejects if the job cannot be signalled, as in an isolate.
    else job.signal(signal).catch(cancelJob);
  }

  /** Stops the job and the CLI, and continues the job when the shell continues the CLI. */
  function suspendJob(): void {
    // The job's process group is orphaned, so the kernel would discard SIGTSTP.
    sendJobControlSignal('SIGSTOP');
    terminal?.leaveRawMode();
    process.off('SIGTSTP', suspendJob).kill(process.pid, 'SIGTSTP');
    process.on('SIGTSTP', suspendJob);
    // Rechecks the foreground state before the next read: the shell may have continued the CLI in the background.
    process.emit('SIGCONT', 'SIGCONT');
    terminal?.enterRawMode();
    sendJobControlSignal('SIGCONT');
  }

  for (const signal of FORWARDED_SIGNALS) process.on(signal, forwardSignal);
  process.on('SIGTSTP', suspendJob);
  try {
    return [await Promise.race([job.ended, job.result]), lastSignal];
  } finally {
    for (const signal of FORWARDED_SIGNALS) process.off(signal, forwardSignal);
    process.off('SIGTSTP', suspendJob);
  }
}
