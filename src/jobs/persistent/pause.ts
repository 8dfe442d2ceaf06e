/**
 * Pauses a sandbox's processes. A shell treats a stopped child as Ctrl-Z, so parents are stopped before their children
 * and continued after them. A process that was already stopped stays stopped.
 */
import { constants, openSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { ignoreError, Refusal } from '../../common/protocol/refusal.ts';
import { wrapFd } from '../../os/ffi/descriptors.ts';
import { signalProcess } from '../../os/ffi/signals.ts';
import { listDescendants, listThreadDirectories, readProcFile } from '../../sandbox/limits/processes.ts';
import { readStatFields, STAT_INDEX } from '../../sandbox/limits/processes.ts';
import type { Sandbox } from '../../sandbox/sandbox.ts';

/** After this time, as when a job forks continuously, a process is signalled without waiting for its parent to stop. */
const ORDERED_STOP_TIMEOUT_MS = 2000;
const STOP_TIMEOUT_MS = 5000;

interface JobProcess {
  readonly pid: number;
  readonly parentPid: number;
  /** Distinguishes processes that reuse a pid. */
  readonly key: string;
  readonly directory: string;
}

function readProcess(pid: number, directory: string): JobProcess | undefined {
  const statFields = readStatFields(directory);
  const key = `${pid} ${statFields?.[STAT_INDEX.startTime] ?? ''}`;
  return statFields && { pid, parentPid: Number(statFields[STAT_INDEX.parentPid]), key, directory };
}

/**
 * Lists the processes whose chain of parents leads to the launcher through a supervisor: without a PID namespace,
 * `procFd` has every process of the host. `isComplete` is false if a process exited or got a new parent meanwhile.
 */
function listJobProcesses({ launcher, activeJobs }: Sandbox): { processes: JobProcess[]; isComplete: boolean } {
  const procPath = `/proc/self/fd/${launcher.procFd}`;
  const listing = { processes: [] as JobProcess[], isComplete: true };
  for (const job of activeJobs) {
    if (readProcess(job.pid, `${procPath}/${job.pid}`)?.parentPid !== launcher.pid) continue;
    const verifiedPids = new Set([job.pid]);
    for (const pid of listDescendants(procPath, job.pid).drop(1)) {
      const jobProcess = readProcess(pid, `${procPath}/${pid}`);
      if (jobProcess && verifiedPids.has(jobProcess.parentPid)) {
        verifiedPids.add(pid);
        listing.processes.push(jobProcess);
      } else listing.isComplete = false;
    }
  }
  return listing;
}

/**
 * SIGSTOP does not interrupt vfork(), or a call that the broker is handling, such as the open() of a FIFO. The thread
 * stops when that call returns. The broker could still complete its call, so that thread counts as stopped only if `hasTimedOut`.
 */
function isThreadRunning(directory: string, isSignalled: boolean, hasTimedOut: boolean): boolean {
  const state = readStatFields(directory)?.[STAT_INDEX.state] ?? 'X';
  if ('TtZX'.includes(state)) return false;
  const waitChannel = (isSignalled && readProcFile(`${directory}/wchan`)) || '';
  return (
    !/^(?:kernel_clone|wait_for_vfork_done)/.test(waitChannel) && !(hasTimedOut && waitChannel.includes('seccomp'))
  );
}

/** Disposing `resumeStack` continues the processes that this stops. Throws BUSY if one is still running at the timeout. */
async function stopProcesses(sandbox: Sandbox, resumeStack: DisposableStack): Promise<void> {
  const startTime = performance.now();
  const signalledKeys = new Set<string>();
  const stopProcess = ({ pid, key, directory }: JobProcess): void => {
    using cleanup = new DisposableStack();
    // The descriptor refers to one process even if its pid is reused, and `key` shows that it is the listed one.
    const { fd, path } = cleanup.use(wrapFd(openSync(directory, constants.O_DIRECTORY)));
    if (readProcess(pid, path)?.key !== key) return;
    signalProcess(fd, 'SIGSTOP');
    if (signalledKeys.has(key)) return;
    signalledKeys.add(key);
    resumeStack.use(cleanup.move());
    resumeStack.defer(() => signalProcess(fd, 'SIGCONT'));
  };

  for (let stoppedKeys = new Set<string>(); ;) {
    const elapsedMs = performance.now() - startTime;
    const hasTimedOut = elapsedMs > ORDERED_STOP_TIMEOUT_MS;
    const isRunning = ({ directory, key }: JobProcess): boolean =>
      listThreadDirectories(directory).some((thread) => isThreadRunning(thread, signalledKeys.has(key), hasTimedOut));
    const { processes, isComplete } = listJobProcesses(sandbox);
    const runningPids = new Set(processes.filter(isRunning).map(({ pid }) => pid));
    // A process can fork after its children are listed, so all must have been stopped before this listing too.
    if (isComplete && runningPids.size === 0 && processes.every(({ key }) => stoppedKeys.has(key))) return;
    stoppedKeys = new Set(processes.filter(({ pid }) => !runningPids.has(pid)).map(({ key }) => key));
    if (elapsedMs > STOP_TIMEOUT_MS)
      throw new Refusal(
        'BUSY',
        `The sandbox's processes did not pause within ${STOP_TIMEOUT_MS} ms. Retry, or kill them.`,
      );
    for (const jobProcess of processes) {
      const waitsForParent = runningPids.has(jobProcess.parentPid) && !hasTimedOut;
      if (runningPids.has(jobProcess.pid) && !waitsForParent) ignoreError(() => stopProcess(jobProcess));
    }
    await sleep(1);
  }
}

export async function withProcessesPaused<T>(sandbox: Sandbox, operation: () => Promise<T>): Promise<T> {
  using resumeStack = new DisposableStack();
  await stopProcesses(sandbox, resumeStack);
  return await operation();
}
