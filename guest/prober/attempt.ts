/** Runs one operation and reports its result. The same code runs in the sandbox and, as the control, outside it. */
// eslint-disable-next-line no-restricted-imports -- Spawns only in the sandbox, to test limits.processes.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import net from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { getSystemErrorName } from 'node:util';
import { ignoreError } from '../../src/common/protocol/refusal.ts';
import { FILE_OPERATIONS, withFile } from './files.ts';
import { exchangeDatagram, fetchCanary, expectCanary } from './network.ts';
import { type Operation, SUCCESS_RESULT, createCodedError, OPERATION_TIMEOUT_MS, PAUSE_MARKER } from './operations.ts';

/** The subset of koffi that this module uses. */
export interface Ffi {
  load(library: null): { func(prototype: string): (...args: number[]) => unknown };
  errno(): number;
}

export const readStartTime = (pid: number): string =>
  fs.readFileSync(`/proc/${pid}/stat`, 'utf8').split(') ').at(-1)?.split(' ')[19] ?? '';

/** Throws ESRCH if `pid` has a different `startTime`: in a PID namespace, `pid` may identify a sandbox process. */
function assertHostProcess(pid: number, startTime: string): void {
  if ((ignoreError(() => readStartTime(pid)) ?? startTime) !== startTime) throw createCodedError('ESRCH');
}

/**
 * Writes `byteCount` bytes as small files, since RLIMIT_FSIZE limits each file. Then retries a write until the
 * deadline, since a polled quota is enforced with a delay.
 */
async function fillScratch(byteCount: number): Promise<void> {
  const chunk = Buffer.alloc(2 ** 18, 1);
  for (let offset = 0; offset < byteCount; offset += chunk.length)
    fs.writeFileSync(join(tmpdir(), `fill-${offset}`), chunk);
  for (const deadline = Date.now() + OPERATION_TIMEOUT_MS / 2; Date.now() < deadline;) {
    fs.writeFileSync(join(tmpdir(), `poll-${Date.now()}`), '1');
    await sleep(20);
  }
}

async function executeOperation(operation: Operation, ffi: Ffi | undefined): Promise<unknown> {
  switch (operation.type) {
    case 'tcp':
      return expectCanary(net.connect(operation.port, '127.0.0.1'));
    case 'udp':
      return exchangeDatagram(operation.port);
    case 'abstract':
      return expectCanary(net.connect(`\0${operation.name}`));
    case 'fetch':
      return fetchCanary(operation);
    case 'syscall': {
      if (!ffi) throw createCodedError('koffi addon not loaded');
      const invokeSyscall = ffi.load(null).func('long syscall(long, long, long, long, long, long, long)');
      if (invokeSyscall(operation.number, ...[...operation.args, 0, 0, 0, 0, 0, 0].slice(0, 6)) !== -1) return;
      throw createCodedError(getSystemErrorName(-ffi.errno()));
    }
    case 'signal':
      assertHostProcess(operation.pid, operation.startTime);
      return process.kill(operation.pid, 0);
    case 'inspect':
      assertHostProcess(operation.pid, operation.startTime);
      withFile(`/proc/${operation.pid}/environ`, fs.constants.O_RDONLY);
      return;
    case 'pause':
      fs.writeSync(2, PAUSE_MARKER);
      while (!fs.existsSync(operation.path)) await sleep(5);
      return;
    case 'wait':
      return sleep(operation.amount);
    case 'spin':
      while (process.cpuUsage().user < operation.amount * 1000);
      return;
    case 'allocate':
      return sleep(OPERATION_TIMEOUT_MS / 2, Buffer.alloc(operation.amount, 1));
    case 'print':
      return fs.writeSync(2, ' '.repeat(operation.amount));
    case 'spawn':
      for (let index = 0; index < operation.amount; index++) await once(spawn('/bin/sh', ['-c', 'read line']), 'spawn');
      return;
    case 'fill':
      return fillScratch(operation.amount);
    default:
      return await FILE_OPERATIONS[operation.type](operation.path, operation.identity);
  }
}

/** Returns SUCCESS_RESULT if `operation` succeeds, and otherwise the error code. */
export const tryOperation = (operation: Operation, ffi: Ffi | undefined): Promise<string> =>
  executeOperation(operation, ffi).then(
    () => SUCCESS_RESULT,
    (error: unknown) => String((error as { code?: unknown }).code ?? error),
  );
