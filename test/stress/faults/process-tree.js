// Lists this process's descendants and their resource usage.
import { readdirSync, readFileSync } from 'node:fs';
import { bindFunction, checkResult } from '../../../src/os/ffi/libc.ts';

const PR_SET_CHILD_SUBREAPER = 36;

/** Makes this process a subreaper, so that orphans remain its descendants. */
export const adoptOrphans = () =>
  checkResult(bindFunction('int prctl(int, long, long, long, long)')(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), 'prctl');

function readProcessStatus(pid) {
  try {
    const status = readFileSync(`/proc/${pid}/status`, 'utf8');
    const getField = (name) => new RegExp(`^${name}:\\s*(.*)`, 'm').exec(status)?.[1] ?? '';
    return {
      pid: Number(pid),
      parentPid: Number(getField('PPid')),
      name: getField('Name'),
      isZombie: getField('State').startsWith('Z'),
      isInit: /\s1$/.test(getField('NSpid')),
      residentMegabytes: parseInt(getField('VmRSS') || 0) / 1024,
    };
  } catch {
    return [];
  }
}

function readCommandLine(pid) {
  try {
    return readFileSync(`/proc/${pid}/cmdline`, 'utf8').replaceAll('\0', ' ');
  } catch {
    return '';
  }
}

/** Excludes zombies that were reparented to this process, because Node does not reap them. */
export function listDescendants(rootPid = process.pid) {
  const processes = readdirSync('/proc').flatMap((name) => (/^\d+$/.test(name) ? readProcessStatus(name) : []));
  const childrenByPid = Map.groupBy(processes, ({ parentPid }) => parentPid);
  const collectDescendants = (pid) =>
    (childrenByPid.get(pid) ?? []).flatMap((child) => [child, ...collectDescendants(child.pid)]);
  return collectDescendants(rootPid)
    .filter(({ isZombie, parentPid }) => !isZombie || parentPid !== process.pid)
    .map((entry) => ({ ...entry, command: readCommandLine(entry.pid) }));
}

export const countDescriptors = (pid) => readdirSync(`/proc/${pid}/fd`).length;
export const getResidentMegabytes = (pid) => readProcessStatus(pid).residentMegabytes;

export function killProcess(pid) {
  try {
    process.kill(pid, 'SIGKILL');
  } catch (error) {
    if (error.code !== 'ESRCH') throw error;
  }
}
