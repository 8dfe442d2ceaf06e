/** Reads the resource usage of a sandbox's processes from /proc. */
import { readdirSync, readFileSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { sumValues } from './meter.ts';

export interface ProcessInfo {
  readonly directory: string;
  readonly parentPid: number;
  /** The CPU time in milliseconds, including that of the process's reaped children. */
  readonly cpuTime: number;
  /** An upper bound from /proc/PID/stat: a shared page counts once for each process that maps it. */
  readonly residentBytes: number;
}

export type FileMatcher = (device: number, inode: number) => boolean;

/** USER_HZ is 100 on x86-64 and arm64. */
const MS_PER_TICK = 10;
const PROCESSES_PER_YIELD = 100;
/** Field indexes in /proc/PID/stat, counted from the field after `comm`. */
export const STAT_INDEX = {
  state: 0,
  parentPid: 1,
  cpuTicks: [11, 12, 13, 14],
  threadCount: 17,
  startTime: 19,
  residentPageCount: 21,
};

export const readProcFile = (path: string): string | undefined => ignoreError(() => readFileSync(path, 'latin1'));

/** Reads an smaps file without blocking the event loop: the kernel walks every page of the process to generate it. */
const readProcFileAsync = (path: string): Promise<string | undefined> =>
  readFile(path, 'latin1').catch(() => undefined);

/** Sums the smaps fields in `text` whose names match `namePattern`, in bytes. */
const sumSmapsFields = (text: string, namePattern: string): number =>
  1024 * sumValues(text.matchAll(new RegExp(`^(?:${namePattern}):\\s+(\\d+)`, 'gm')).map((match) => Number(match[1])));

const PAGE_BYTES = 1024 * Number(/^KernelPageSize:\s+(\d+)/m.exec(readProcFile('/proc/self/smaps') ?? '')?.[1] ?? 4);

export function readStatFields(directory: string): string[] | undefined {
  const text = readProcFile(`${directory}/stat`);
  return text?.slice(text.lastIndexOf(')') + 2).split(' ');
}

const getResidentBytes = (stat: string[] | undefined): number =>
  PAGE_BYTES * Number(stat?.[STAT_INDEX.residentPageCount] ?? 0);

function readProcess(directory: string): ProcessInfo | undefined {
  const stat = readStatFields(directory);
  if (!stat) return undefined;
  // After the main thread exits, the process reports no memory, so another thread's entry is read.
  const hasMainThreadExited = stat[STAT_INDEX.state] === 'Z' && stat[STAT_INDEX.threadCount] !== '1';
  const threadDirectory = hasMainThreadExited
    ? `${directory}/task/${ignoreError(() => readdirSync(`${directory}/task`))?.at(-1) ?? ''}`
    : directory;
  return {
    directory: threadDirectory,
    parentPid: Number(stat[STAT_INDEX.parentPid]),
    cpuTime: MS_PER_TICK * sumValues(STAT_INDEX.cpuTicks.map((index) => Number(stat[index]))),
    residentBytes: getResidentBytes(hasMainThreadExited ? readStatFields(threadDirectory) : stat),
  };
}

const listPids = (directory: string): number[] =>
  (ignoreError(() => readdirSync(directory)) ?? []).map(Number).filter((pid) => pid > 0);

/** A process's own entries describe its main thread, which can exit before the others. */
export const listThreadDirectories = (processDirectory: string): string[] =>
  listPids(`${processDirectory}/task`).map((threadId) => `${processDirectory}/task/${threadId}`);

/** Yields `rootPid` and its descendants. Avoids a scan of the host's /proc, where most processes are unrelated. */
export function* listDescendants(procPath: string, rootPid: number): Generator<number> {
  const pids = new Set([rootPid]);
  for (const pid of pids) {
    yield pid;
    for (const threadDirectory of listThreadDirectories(`${procPath}/${pid}`))
      for (const childPid of readProcFile(`${threadDirectory}/children`)?.match(/\d+/g) ?? [])
        pids.add(Number(childPid));
  }
}

/** Reads all processes, or the tree of `ancestorPid`. The result lists the process `rootPid`, then its descendants. */
export async function readProcessTrees(
  procPath: string,
  ancestorPid?: number,
): Promise<(rootPid: number) => ProcessInfo[]> {
  const processes = new Map<number, ProcessInfo | undefined>();
  for (const pid of ancestorPid === undefined ? listPids(procPath) : listDescendants(procPath, ancestorPid)) {
    processes.set(pid, readProcess(`${procPath}/${pid}`));
    if (processes.size % PROCESSES_PER_YIELD === 0) await yieldToEventLoop();
  }
  const childPidsByParent = Map.groupBy(processes.keys(), (pid) => processes.get(pid)?.parentPid);
  return (rootPid) => {
    const tree = new Set([rootPid]);
    for (const pid of tree) for (const childPid of childPidsByParent.get(pid) ?? []) tree.add(childPid);
    return [...tree].flatMap((pid) => processes.get(pid) ?? []);
  };
}

/**
 * Returns the proportional set size in bytes. Excludes file-backed pages, which the kernel can reclaim, and the
 * in-memory files for which `isCounted` returns true.
 */
async function measureExactBytes({ directory }: ProcessInfo, isCounted: FileMatcher): Promise<number> {
  const rollup = await readProcFileAsync(`${directory}/smaps_rollup`);
  if (rollup === undefined) return getResidentBytes(readStatFields(directory));
  const anonymousBytes = sumSmapsFields(rollup, 'Pss_Anon|SwapPss');
  const sharedBytes = sumSmapsFields(rollup, 'Pss_Shmem');
  if (sharedBytes === 0) return anonymousBytes;
  const mappings = (await readProcFileAsync(`${directory}/smaps`))?.split(/^(?=[\da-f]+-)/m) ?? [];
  const mappedBytes = { counted: 0, uncounted: 0 };
  for (const mapping of mappings) {
    const [, sharingFlag, deviceMinor, inode] = /^\S+ ...(.) \S+ 00:(?!00 )(\S+) (\d+)/.exec(mapping) ?? [];
    if (deviceMinor === undefined) continue;
    const isAlreadyCounted = sharingFlag === 's' && isCounted(getTmpfsDevice(parseInt(deviceMinor, 16)), Number(inode));
    mappedBytes[isAlreadyCounted ? 'counted' : 'uncounted'] += sumSmapsFields(mapping, 'Pss');
  }
  // A process can unmap a file or exit between the two reads, so only the mappings that remain are counted.
  return anonymousBytes + Math.max(0, Math.min(sharedBytes - mappedBytes.counted, mappedBytes.uncounted));
}

/** A pass can count a shared page twice if a process exits, so a total above `thresholdBytes` is measured again. */
export async function measureExactTotal(
  processes: readonly ProcessInfo[],
  isCounted: FileMatcher,
  thresholdBytes: number,
): Promise<number> {
  const measureTotal = async (): Promise<number> => {
    let totalBytes = 0;
    for (const processInfo of processes) totalBytes += await measureExactBytes(processInfo, isCounted);
    return totalBytes;
  };
  const totalBytes = await measureTotal();
  return totalBytes > thresholdBytes && processes.length > 1 ? Math.min(totalBytes, await measureTotal()) : totalBytes;
}

/** Returns `st_dev` for the device number 0:`deviceMinor`. Every tmpfs has the major number 0. */
const getTmpfsDevice = (deviceMinor: number): number => (deviceMinor % 256) + Math.floor(deviceMinor / 256) * 2 ** 20;

/** Returns the bytes in unattached System V segments. `table` is the content of /proc/sysvipc/shm. */
export function getDetachedSegmentBytes(table: string): number {
  const [columnNames = [], ...rows] = table.split('\n').map((row) => row.trim().split(/\s+/));
  const getCell = (row: string[], name: string): number => Number(row[columnNames.indexOf(name)]);
  const detachedRows = rows.filter((row) => getCell(row, 'nattch') === 0);
  return sumValues(detachedRows.map((row) => getCell(row, 'rss') + getCell(row, 'swap')));
}
