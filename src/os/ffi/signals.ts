import { constants } from 'node:os';
import { bindFunction } from './libc.ts';

const PIDFD_SEND_SIGNAL = 424;
const syscall = bindFunction('long syscall(long number, long a, long b, long c, long d)');

/** `procFd` is an open /proc/PID in this PID namespace or a descendant. Returns false if the process has exited. */
export const signalProcess = (procFd: number, signal: NodeJS.Signals): boolean =>
  syscall(PIDFD_SEND_SIGNAL, procFd, constants.signals[signal], 0, 0) === 0;
