// Bounded workloads, and helpers that find a daemon's leaked processes from the host.
import { randomInt } from 'node:crypto';
import { readdirSync, readFileSync } from 'node:fs';

export const MB = 2 ** 20;

export const createPythonArgv = (...lines) => ['python3', '-S', '-c', lines.join('\n')];

/** Returns a shell command that allocates `sizeMb` MB of memory and retains it for `seconds`. */
export const createMemoryLoad = (sizeMb, seconds = 60) =>
  `python3 -S -c 'import time; data = b"x" * (${sizeMb} << 20); print("allocated", flush=True); time.sleep(${seconds})'`;

/** Returns a shell command that uses `seconds` of CPU time, regardless of the machine's load. */
export const createCpuLoad = (seconds) => `python3 -S -c 'import time\nwhile time.process_time() < ${seconds}: pass'`;

function readProcFile(pid, file) {
  try {
    return readFileSync(`/proc/${pid}/${file}`, 'latin1');
  } catch {
    return '';
  }
}

/** Returns a `sleep` command with a unique argument, and a function that counts its processes on the host. */
export function createUniqueSleep() {
  const seconds = `100.${randomInt(2 ** 40)}`;
  const countProcesses = () =>
    readdirSync('/proc').filter((pid) => readProcFile(pid, 'cmdline') === `sleep\0${seconds}\0`).length;
  return { command: `sleep ${seconds}`, countProcesses };
}

export function listDescendantPids(pid) {
  const children = readProcFile(pid, `task/${pid}/children`).match(/\d+/g) ?? [];
  return children.flatMap((child) => [child, ...listDescendantPids(child)]);
}

/** Returns the output that the run with request `id` has streamed so far. */
export const getStreamedOutput = (client, { id }) =>
  client.notifications
    .filter(({ method, params }) => method === 'run.output' && params.id === id)
    .map(({ params }) => params.data)
    .join('');
