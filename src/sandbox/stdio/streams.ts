import { closeSync, constants, fchmodSync, writeSync } from 'node:fs';
import { createRequire } from 'node:module';
import type { Socket } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { ReadStream } from 'node:tty';
import { Mutex } from '../../common/mutex.ts';
import { isMac } from '../../common/platform.ts';
import { getErrorCode } from '../../common/protocol/refusal.ts';
import { closeFds, createPipe, createSocketPair, openPtyPeer, wrapFd } from '../../os/ffi/descriptors.ts';
import { openNoFollowAny } from '../../os/ffi/macos.ts';
import { wrapSocketFd } from '../launcher/launch.ts';
import type { Launcher } from '../launcher/launcher.ts';
import { OutputReader } from './output-reader.ts';

const { O_RDWR } = constants;
const PTMX_PATH = '/dev/ptmx';

export interface TerminalSize {
  readonly cols: number;
  readonly rows: number;
}

export interface StdioOptions {
  readonly terminal?: (TerminalSize & { readonly separateStderr?: boolean | undefined }) | undefined;
  /** Adds a guest's control socket as descriptor 3. */
  readonly control?: boolean;
}

interface InputWriter {
  /** Resolves to true when `data` has been written, or to false if the job has closed its input. */
  write(data: Buffer): Promise<boolean>;
  end(): void;
}

/** A job's descriptors, and the daemon's end of each. */
export interface Streams extends Disposable {
  /** The job's ends, in descriptor order. */
  readonly childFds: number[];
  readonly stdin: InputWriter;
  readonly stdout: OutputReader;
  readonly stderr: OutputReader | undefined;
  readonly control?: Socket;
  readonly resize?: (size: TerminalSize) => void;
}

/** Uses mode 0666, since reopening /dev/stdout checks the mode and a root daemon's jobs do not own the pipe. */
function createSharedPipe(): [number, number] {
  const fds = createPipe();
  if (!isMac) fchmodSync(fds[0], 0o666);
  return fds;
}

function createPipeWriter(fd: number, cleanup: DisposableStack): InputWriter {
  let socket: Socket | undefined;
  let isOpen = true;
  const closeFd = (): void => {
    if (isOpen && !socket) closeSync(fd);
    isOpen = false;
  };
  cleanup.defer(() => (socket ? void socket.destroy() : closeFd()));
  return {
    write: (data) =>
      new Promise((resolve) => {
        if (isOpen) (socket ??= wrapSocketFd(fd, 'write')).write(data, (error) => resolve(!error));
        else resolve(false);
      }),
    end() {
      // A pipe has no shutdown(), so the descriptor is closed after the pending writes.
      socket?.write('', () => socket?.destroy());
      closeFd();
    },
  };
}

/** Writes to `masterFd` directly, since libuv blocks the event loop when a terminal's buffer is full. */
function createTerminalWriter(masterFd: number, stream: Socket): InputWriter {
  const mutex = new Mutex();
  let isAtLineStart = true;
  const writeAllBytes = async (data: Buffer): Promise<boolean> => {
    for (let writtenBytes = 0, delayMs = 1; writtenBytes < data.length;) {
      if (stream.destroyed) return false;
      try {
        writtenBytes += writeSync(masterFd, data, writtenBytes);
        delayMs = 1;
      } catch (error) {
        if (getErrorCode(error) !== 'EAGAIN') return false;
        await sleep((delayMs = Math.min(delayMs * 2, 50)));
      }
    }
    return true;
  };
  const writeInput = (data: Buffer): Promise<boolean> => {
    if (data.length > 0) isAtLineStart = data.at(-1) === 0x0a || data.at(-1) === 0x0d;
    return mutex.withLock(() => writeAllBytes(data));
  };
  // Ctrl-D means end of file only at the start of a line.
  return { write: writeInput, end: () => void writeInput(Buffer.from(isAtLineStart ? '\x04' : '\x04\x04')) };
}

type Pty = { native: { resize(fd: number, cols: number, rows: number, width: number, height: number): void } };

export const loadPty = (): Pty => createRequire(`${import.meta.dirname}/`)('node-pty') as Pty;

export async function openStreams(launcher: Launcher, { terminal, control }: StdioOptions): Promise<Streams> {
  using cleanup = new DisposableStack();
  const childFds: number[] = [];
  cleanup.defer(() => closeFds(childFds.splice(0)));
  const adoptSocket = (socket: Socket): Socket => cleanup.adopt(socket, () => void socket.destroy());
  const createPipeReader = (): OutputReader => {
    const [daemonFd, childFd] = createSharedPipe();
    childFds.push(childFd);
    return new OutputReader(adoptSocket(wrapSocketFd(daemonFd, 'read')), daemonFd);
  };

  if (terminal) {
    // Opened through init, so that the terminal has a name in the sandbox's /dev/pts.
    const masterFd = isMac ? openNoFollowAny(PTMX_PATH, O_RDWR) : await launcher.open(PTMX_PATH, O_RDWR);
    const stream = adoptSocket(new ReadStream(masterFd).on('error', () => undefined));
    // While this descriptor is open the terminal cannot hang up, which would discard unread output.
    cleanup.use(wrapFd(openPtyPeer(masterFd)));
    const childFd = openPtyPeer(masterFd);
    childFds.push(childFd, childFd, ...(terminal.separateStderr ? [] : [childFd]));
    const { native } = loadPty();
    const resizeTerminal = ({ cols, rows }: TerminalSize): void => {
      if (!stream.destroyed) native.resize(masterFd, cols, rows, 0, 0);
    };
    resizeTerminal(terminal);
    const stdin = createTerminalWriter(masterFd, stream);
    const stdout = new OutputReader(stream, masterFd);
    const stderr = terminal.separateStderr ? createPipeReader() : undefined;
    return Object.assign(cleanup.move(), { childFds, stdin, stdout, stderr, resize: resizeTerminal });
  }

  const [childFd, daemonFd] = createSharedPipe();
  childFds.push(childFd);
  const stdin = createPipeWriter(daemonFd, cleanup);
  const streams = { childFds, stdin, stdout: createPipeReader(), stderr: createPipeReader() };
  if (!control) return Object.assign(cleanup.move(), streams);
  const [controlFd, childControlFd] = createSocketPair('stream');
  childFds.push(childControlFd);
  const controlSocket = adoptSocket(wrapSocketFd(controlFd));
  return Object.assign(cleanup.move(), streams, { control: controlSocket });
}
