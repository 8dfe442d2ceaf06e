import { closeSync, constants as fsConstants } from 'node:fs';
import { constants } from 'node:os';
import { isMac } from '../../common/platform.ts';
import { closeFds, O_PATH, receiveDescriptor, sendPacket, createSocketPair } from '../../os/ffi/descriptors.ts';
import { createSystemError } from '../../os/ffi/libc.ts';
import { parseResourceUsage, type ResourceUsage } from './exit-status.ts';
import { prefixWithCount, createFrameDecoder, encodeFrame, type Field } from './frames.ts';
import { type HostUser, spawnLauncher, type LauncherProcess, wrapSocketFd, getUserFields } from './launch.ts';

export interface LauncherOptions {
  /** The backend's program and arguments, which must execute the launcher's `init` role. */
  readonly argv: readonly string[];
  /** Inherited as consecutive descriptors from `FIRST_BACKEND_FD`. */
  readonly fds: readonly number[];
  /** The host user that runs `argv`. Default: the daemon's user. */
  readonly user?: HostUser | undefined;
}

export interface Supervisor {
  readonly pid: number;
  /** Resolves when the supervisor and all processes of its command have exited. */
  readonly terminated: Promise<ResourceUsage>;
}

/** The sandbox terminated or failed to start. The message is the backend's output, if it printed any. */
export class SandboxTerminatedError extends Error {}

export const FIRST_BACKEND_FD = 5;
const START_TIMEOUT_MS = 20_000;
const CLOSE_TIMEOUT_MS = 2000;

interface PendingRequest {
  readonly packet: Buffer;
  readonly fds: readonly number[];
  readonly handleResult: (result: number) => void;
  readonly reject: (error: unknown) => void;
}

/** Formats a request's operation, and its path if it has one, for an error message. */
const formatRequest = ([operation, path]: readonly Field[]): string =>
  [operation, path].filter((field) => typeof field === 'string').join(' ');

/** The daemon's connection to a sandbox's init process (native/launcher/init.c). */
export class Launcher {
  /** Resolves when all of the sandbox's processes have exited. */
  readonly terminated: Promise<void>;
  /** Descriptors of the sandbox's mount namespace and of its /proc. */
  mountNamespaceFd = -1;
  procFd = -1;
  /** Init's pid in the sandbox's PID namespace. */
  pid = 0;
  readonly #process: LauncherProcess;
  readonly #controlFd: number;
  readonly #readyResolvers = Promise.withResolvers<undefined>();
  readonly #queuedRequests: PendingRequest[] = [];
  readonly #pendingRequests: PendingRequest[] = [];
  readonly #usageResolversByPid = new Map<number, (usage: ResourceUsage) => void>();
  #isOpen = true;

  static async start(options: LauncherOptions): Promise<Launcher> {
    const launcher = new Launcher(options);
    using _ = setTimeout(launcher.#process.kill, START_TIMEOUT_MS);
    await launcher.#readyResolvers.promise;
    return launcher;
  }

  private constructor({ argv, fds, user }: LauncherOptions) {
    using daemonFds = new DisposableStack();
    using childFds = new DisposableStack();
    const openSocketPair = (type: 'packets' | 'stream'): [number, number] => {
      const [daemonFd, childFd] = createSocketPair(type);
      return [daemonFds.adopt(daemonFd, closeSync), childFds.adopt(childFd, closeSync)];
    };
    const [controlFd, childControlFd] = openSocketPair('packets');
    const [eventFd, childEventFd] = openSocketPair('stream');
    const message = [...getUserFields(user), FIRST_BACKEND_FD + fds.length, ...prefixWithCount(argv)];
    this.#process = spawnLauncher('start', message, [childControlFd, childEventFd, ...fds]);
    this.#controlFd = controlFd;
    const eventSocket = wrapSocketFd(eventFd, 'read')
      .on('data', createFrameDecoder(this.#handleMessage.bind(this), this.#process.kill))
      .on('close', () => void this.close());
    daemonFds.move();
    this.terminated = this.#process.terminated.then(async () => {
      eventSocket.destroy();
      this.#closeDescriptors();
      const error = new SandboxTerminatedError((await this.#process.output) || 'the sandbox terminated unexpectedly');
      this.#readyResolvers.reject(error);
      for (const { reject } of [...this.#pendingRequests.splice(0), ...this.#queuedRequests.splice(0)]) reject(error);
      for (const resolveUsage of this.#usageResolversByPid.values()) resolveUsage(parseResourceUsage());
    });
  }

  /** The host pid of the backend's program, which is the ancestor of the sandbox's processes. */
  get hostPid(): number {
    return this.#process.pid;
  }

  get isOpen(): boolean {
    return this.#isOpen;
  }

  /** Resolves to the request's result, or rejects with its errno. `fds` must stay open until it settles. */
  request(fields: readonly Field[], fds: readonly number[] = []): Promise<number> {
    return this.#sendRequest(fields, fds, (result) => result);
  }

  /** Opens `path` with a job's credentials and mount namespace, relative to `directoryFd` if that is set. */
  open(path: string, flags: number, options: { mode?: number; directoryFd?: number } = {}): Promise<number> {
    const { mode = 0, directoryFd } = options;
    const fds = directoryFd === undefined ? [] : [directoryFd];
    // O_NONBLOCK prevents the open() of a FIFO from blocking init.
    const nonBlockingFlags = flags & O_PATH ? flags : flags | fsConstants.O_NONBLOCK | fsConstants.O_NOCTTY;
    return this.#sendRequest(['open', path, nonBlockingFlags, mode], fds, () => receiveDescriptor(this.#controlFd));
  }

  /** Creates a socket in the sandbox's network namespace. */
  createSocket(domain: number, type: number, protocol: number): Promise<number> {
    return this.#sendRequest(['socket', domain, type, protocol], [], () => receiveDescriptor(this.#controlFd));
  }

  spawnSupervisor(setup: readonly Field[], fds: readonly number[]): Promise<Supervisor> {
    return this.#sendRequest(['spawn', ...setup], fds, (pid) => ({
      pid,
      terminated: new Promise((resolve) => this.#usageResolversByPid.set(pid, resolve)),
    }));
  }

  /** Signals the supervisor `pid`. Killing a supervisor kills its process tree. */
  async signal(pid: number, signal: NodeJS.Signals): Promise<void> {
    await this.request(['kill', pid, constants.signals[signal]]).catch(() => undefined);
  }

  /** Terminates the sandbox and all of its processes. */
  async close(): Promise<void> {
    if (!this.#isOpen) return this.terminated;
    this.#closeDescriptors();
    using _ = setTimeout(this.#process.kill, CLOSE_TIMEOUT_MS);
    await this.terminated;
  }

  #closeDescriptors(): void {
    if (this.#isOpen) closeFds([this.#controlFd, this.mountNamespaceFd, this.procFd].filter((fd) => fd >= 0));
    this.#isOpen = false;
    this.mountNamespaceFd = this.procFd = -1;
  }

  #sendRequest<T>(fields: readonly Field[], fds: readonly number[], mapResult: (result: number) => T): Promise<T> {
    return new Promise((resolve, reject) => {
      if (!this.#isOpen) throw new SandboxTerminatedError('the sandbox has terminated');
      const handleResult = (result: number): void => {
        if (result < 0) reject(createSystemError(-result, formatRequest(fields)));
        else resolve(mapResult(result));
      };
      this.#queuedRequests.push({ packet: encodeFrame(fields), fds, handleResult, reject });
      this.#flushQueue();
    });
  }

  /** Sends the queued requests until EAGAIN. The next `result` event triggers a retry. */
  #flushQueue(): void {
    for (let request; this.#isOpen && (request = this.#queuedRequests[0]); this.#queuedRequests.shift()) {
      const result = sendPacket(this.#controlFd, request.packet, request.fds);
      if (result === -constants.errno.EAGAIN) return;
      if (result === -constants.errno.EPIPE) request.reject(new SandboxTerminatedError('the sandbox has terminated'));
      else if (result < 0) request.reject(createSystemError(-result, 'sendmsg'));
      else this.#pendingRequests.push(request);
    }
  }

  #handleMessage([event, firstField, ...remainingFields]: string[]): void {
    if (!this.#isOpen) return;
    const pendingRequest = event === 'result' ? this.#pendingRequests.shift() : undefined;
    try {
      if (pendingRequest) {
        pendingRequest.handleResult(Number(firstField));
        this.#flushQueue();
      } else if (event === 'reaped') {
        this.#usageResolversByPid.get(Number(firstField))?.(parseResourceUsage(...remainingFields));
        this.#usageResolversByPid.delete(Number(firstField));
      } else if (event === 'ready' && this.mountNamespaceFd < 0) {
        if (!isMac) this.mountNamespaceFd = receiveDescriptor(this.#controlFd);
        if (!isMac) this.procFd = receiveDescriptor(this.#controlFd);
        this.pid = Number(firstField);
        this.#readyResolvers.resolve(undefined);
      } else {
        throw new Error(`unexpected launcher event "${event}" with ${this.#pendingRequests.length} pending requests`);
      }
    } catch (error) {
      (pendingRequest?.reject ?? this.#readyResolvers.reject)(error);
      if (!pendingRequest) void this.close();
    }
  }
}
