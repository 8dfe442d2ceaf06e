/** The only module in which the daemon spawns a process, and that process is always the launcher. */
import { closeSync, writeSync } from 'node:fs';
import { Socket } from 'node:net';
import { readFileVersion, INSTALLED_LAUNCHER, LAUNCHER_PATH } from '../../common/installation.ts';
import { isMac } from '../../common/platform.ts';
import { createMemfd, createPipe, wrapFd } from '../../os/ffi/descriptors.ts';
import { reapChild, spawnProcess } from '../../os/ffi/spawn.ts';
import { prefixWithCount, encodeFrame, type Field } from './frames.ts';

const MAX_OUTPUT_LENGTH = 2000;
const STDIO_FD_COUNT = 3;

export interface LauncherProcess {
  readonly pid: number;
  /** Resolves to the process's stdout and stderr when both are closed. */
  readonly output: Promise<string>;
  /** Resolves when the process has been reaped. */
  readonly terminated: Promise<void>;
  readonly kill: () => void;
}

/** A host user, other than the daemon's, that a sandbox runs as. */
export interface HostUser {
  readonly uid: number;
  readonly gid: number;
  readonly groups?: readonly number[];
}

export const getUserFields = (user?: HostUser): Field[] => [
  user?.uid ?? -1,
  user?.gid ?? -1,
  ...prefixWithCount(user?.groups ?? []),
];

/** Returns a descriptor from which `content` can be read. */
export function createInputFd(content: Buffer): number {
  if (isMac) {
    // macOS has no memfd. On macOS `content` is only a few paths, which fit in the pipe buffer.
    const [fd, writeFd] = createPipe();
    writeSync(writeFd, content);
    closeSync(writeFd);
    return fd;
  }
  const fd = createMemfd();
  writeSync(fd, content, 0, content.length, 0);
  return fd;
}

/** Ignores socket errors: they mean only that the peer has closed, which the `close` event also reports. */
export const wrapSocketFd = (fd: number, direction?: 'read' | 'write'): Socket =>
  new Socket({ fd, readable: direction !== 'write', writable: direction !== 'read' }).on('error', () => undefined);

const INSTALLED_VERSION = readFileVersion(INSTALLED_LAUNCHER);

/** AppArmor grants user namespaces by path, so the installed launcher is used until it changes. */
const getLauncherPath = (): string =>
  readFileVersion(INSTALLED_LAUNCHER) === INSTALLED_VERSION ? INSTALLED_LAUNCHER : LAUNCHER_PATH;

/** Spawns the launcher in `role`. `input` is the fields of its message, or its standard input, which this closes. */
export function spawnLauncher(
  role: 'start' | 'mount' | 'userns',
  input: readonly Field[] | number,
  fds: readonly number[] = [],
): LauncherProcess {
  using stdin = wrapFd(typeof input === 'number' ? input : createInputFd(encodeFrame(input)));
  const [outputFd, childOutputFd] = createPipe();
  using stdout = wrapFd(childOutputFd);
  let outputText = '';
  // If the spawn fails, this socket reads end of file and closes `outputFd`.
  const output = new Promise<string>((resolve) => {
    wrapSocketFd(outputFd, 'read')
      .on('data', (chunk: Buffer) => (outputText = (outputText + chunk.toString()).slice(0, MAX_OUTPUT_LENGTH)))
      .on('close', () => resolve(outputText.trim()));
  });
  const pid = spawnProcess(getLauncherPath(), [role], [stdin.fd, stdout.fd, stdout.fd, ...fds]);
  let isRunning = true;
  const terminated = output.then(async () => {
    await reapChild(pid);
    isRunning = false;
  });
  const killProcess = (): void => {
    if (isRunning) process.kill(pid, 'SIGKILL');
  };
  return { pid, output, terminated, kill: killProcess };
}

/** Runs `argv` unconfined as the daemon's user, and resolves to its stdout and stderr. */
export const runHostProgram = (argv: readonly string[]): Promise<string> =>
  spawnLauncher('start', [...getUserFields(), STDIO_FD_COUNT, ...prefixWithCount(argv)]).output;
