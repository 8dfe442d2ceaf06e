import { constants } from 'node:os';

/** The usage of a command's process tree, in milliseconds and bytes, as the kernel reports it after reaping. */
export interface ResourceUsage {
  readonly cpuTime: number;
  readonly peakMemory: number;
}

export const parseResourceUsage = (cpuMicroseconds = '0', peakKilobytes = '0'): ResourceUsage => ({
  cpuTime: Number(cpuMicroseconds) / 1000,
  peakMemory: Number(peakKilobytes) * 1024,
});

export interface ExitStatus extends ResourceUsage {
  readonly code: number | null;
  readonly signal: string | null;
  /** True if the process exited with background processes still running. */
  readonly hasBackgroundProcesses: boolean;
}

const SIGNAL_NAMES = new Map(
  Object.entries(constants.signals)
    .reverse()
    .map(([name, signalNumber]) => [signalNumber, name]),
);

/** Decodes a wait(2) `status` into an exit code or a signal name. */
export function parseWaitStatus(status: number): Pick<ExitStatus, 'code' | 'signal'> {
  const signal = status & 0x7f;
  if (signal === 0) return { code: status >> 8, signal: null };
  return { code: null, signal: SIGNAL_NAMES.get(signal) ?? `SIG${signal}` };
}
