import { constants } from 'node:os';
import type { RunResult } from '../../common/protocol/results.ts';

/** As in diff(1) and test(1): the command succeeded, and its result is negative. */
export const EXIT_NEGATIVE_RESULT = 1;
/** The LSB status for a service that is not running. */
export const EXIT_NOT_RUNNING = 3;
export const EXIT_LIMIT_REACHED = 124;
export const EXIT_CORDON_FAILURE = 125;

export const getSignalStatus = (signal: string | null): number =>
  128 + ((constants.signals as Partial<Record<string, number>>)[signal ?? ''] ?? constants.signals.SIGKILL);

/** `interruption` is the signal, if any, that caused the CLI to cancel the job. */
export function getExitStatus({ outcome, exitCode, signal }: RunResult, interruption?: NodeJS.Signals): number {
  switch (outcome) {
    case 'exited':
      return exitCode ?? 0;
    case 'signaled':
      return getSignalStatus(signal);
    case 'threw':
      return 1;
    case 'cancelled':
      return interruption ? getSignalStatus(interruption) : EXIT_CORDON_FAILURE;
    case 'wallTime':
    case 'cpuTime':
    case 'memory':
      return EXIT_LIMIT_REACHED;
  }
}
