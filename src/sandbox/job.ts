import { constants } from 'node:os';
import { isMac } from '../common/platform.ts';
import { Refusal } from '../common/protocol/refusal.ts';
import type { StreamName } from '../common/protocol/results.ts';
import { quoteText } from '../common/protocol/validation.ts';
import { closeFds, createSocketPair } from '../os/ffi/descriptors.ts';
import { createSystemError } from '../os/ffi/libc.ts';
import { MACOS } from '../os/ffi/macos.ts';
import { BrokerConnection } from './broker-connection.ts';
import { Channel } from './launcher/channel.ts';
import { type ExitStatus, parseResourceUsage, parseWaitStatus, type ResourceUsage } from './launcher/exit-status.ts';
import { prefixWithCount, encodeFrame, type Field } from './launcher/frames.ts';
import { type Launcher, SandboxTerminatedError, type Supervisor } from './launcher/launcher.ts';
import { openStreams, type Streams, type StdioOptions } from './stdio/streams.ts';

export interface Command {
  readonly argv: readonly string[];
  readonly env: Readonly<Record<string, string>>;
  readonly cwd: string;
  readonly umask: number;
  /** Makes standard input /dev/null. Some tools behave differently on a pipe, even an empty one. */
  readonly hasNullInput: boolean;
  readonly mergeOutput: boolean;
  readonly maxProcesses: number;
  /** RLIMIT_FSIZE, in bytes. */
  readonly maxFileBytes?: number | undefined;
}

/** The cgroup accounting and limits of a job's process tree. */
interface CgroupAccounting {
  limitProcesses(maxProcesses: number): void;
  /** Returns the CPU time in milliseconds. */
  getCpuTime(): number;
  wasOomKilled(): boolean;
}

type KillReason = 'cancelled' | 'wallTime' | 'cpuTime' | 'memory';

const [RLIMIT_FSIZE, RLIMIT_CORE, RLIMIT_NPROC] = [1, 4, isMac ? MACOS.RLIMIT_NPROC : 6];
const MAX_PIDS = 2 ** 22;
/** If the process tree outlives SIGKILL by this long, the whole sandbox is closed. */
const KILL_TIMEOUT_MS = 5000;

/** One command's process tree in a sandbox, controlled through its supervisor (native/launcher/supervisor.c). */
export class Job {
  readonly streams: Streams;
  /** The supervisor's pid in the sandbox's PID namespace. */
  readonly pid: number;
  /** Resolves when the command's main process exits. Rejects if it could not be started. */
  readonly exited: Promise<ExitStatus>;
  /** Resolves when all of its processes have exited and all of the supervisor's messages have been handled. */
  readonly terminated: Promise<ResourceUsage>;
  readonly broker: BrokerConnection;
  cgroupAccounting: CgroupAccounting | undefined;
  killReason: KillReason | undefined;
  isTerminated = false;
  /** True if it has been signalled or killed, or an output stream has been closed. */
  wasInterrupted = false;
  /** True if its main process exited while others were still running. */
  hasBackgroundProcesses = false;
  /** Like `isTerminated`, except that the supervisor may not have exited yet. */
  isFinished = false;
  readonly #launcher: Launcher;
  readonly #channel: Channel;
  readonly #readyResolvers = Promise.withResolvers<undefined>();
  readonly #exitResolvers = Promise.withResolvers<ExitStatus>();
  #cwd: string | undefined;
  /** Requests issued before `start`, by name. The command must be the first message on the channel. */
  readonly #earlyRequests = new Map<string, Buffer>();
  #onExit: ((exitStatus: ExitStatus) => void) | undefined;
  #exitStatus: ExitStatus | undefined;

  /** Resolves when the supervisor has verified its confinement and is waiting for a command. */
  static async prepare(
    launcher: Launcher,
    setup: readonly Field[],
    stdioOptions: StdioOptions,
    lockFd?: number,
  ): Promise<Job> {
    using cleanup = new DisposableStack();
    const streams = cleanup.use(await openStreams(launcher, stdioOptions));
    const broker = cleanup.use(new BrokerConnection(streams.childFds, lockFd));
    const [daemonFd, supervisorFd] = createSocketPair('stream');
    streams.childFds.push(supervisorFd);
    const channel = cleanup.use(new Channel(daemonFd, () => void launcher.close()));
    const job = new Job(launcher, await launcher.spawnSupervisor(setup, streams.childFds), channel, broker, streams);
    closeFds(streams.childFds.splice(0));
    await job.#readyResolvers.promise;
    cleanup.move();
    return job;
  }

  private constructor(
    launcher: Launcher,
    supervisor: Supervisor,
    channel: Channel,
    broker: BrokerConnection,
    streams: Streams,
  ) {
    this.#launcher = launcher;
    this.#channel = channel;
    this.broker = broker;
    this.pid = supervisor.pid;
    this.streams = streams;
    this.exited = this.#exitResolvers.promise;
    this.exited.then(
      (exitStatus) => {
        this.hasBackgroundProcesses = exitStatus.hasBackgroundProcesses;
        this.#exitStatus = exitStatus;
        this.#onExit?.(exitStatus);
      },
      () => undefined,
    );
    channel.listen((fields) => this.#handleMessage(fields));
    this.terminated = Promise.all([supervisor.terminated, channel.closed]).then(([usage]) => {
      broker[Symbol.dispose]();
      this.isTerminated = this.isFinished = true;
      this.#readyResolvers.reject(new SandboxTerminatedError('the sandbox terminated before its job could start'));
      this.#resolveExit({ code: null, signal: 'SIGKILL', hasBackgroundProcesses: false, ...usage });
      return usage;
    });
  }

  start(command: Command): void {
    const { argv, env, cwd, umask, hasNullInput, mergeOutput, maxProcesses, maxFileBytes } = command;
    const variables = Object.entries(env).map(([name, value]) => `${name}=${value}`);
    const limits = [RLIMIT_CORE, 0, RLIMIT_NPROC, maxProcesses, ...(maxFileBytes ? [RLIMIT_FSIZE, maxFileBytes] : [])];
    this.#cwd = cwd;
    if (!this.isTerminated) this.cgroupAccounting?.limitProcesses(Math.min(maxProcesses, MAX_PIDS));
    const listFields = [...prefixWithCount(argv), ...prefixWithCount(variables)];
    const frame = encodeFrame([cwd, umask, ...listFields, hasNullInput, mergeOutput, ...limits]);
    // A single write, so that the supervisor receives these requests before the command's first system call.
    this.#channel.send(Buffer.concat([frame, ...this.#earlyRequests.values()]));
  }

  /** Like `exited`, but removable: a promise would retain the listener of every run. Returns the remove function. */
  onExit(listener: (exitStatus: ExitStatus) => void): () => void {
    this.#onExit = listener;
    if (this.#exitStatus) listener(this.#exitStatus);
    return () => (this.#onExit = undefined);
  }

  /** Signals the command's process group, as a terminal would. */
  signal(signal: NodeJS.Signals): void {
    this.wasInterrupted = true;
    if (signal === 'SIGKILL') void this.kill();
    else this.#sendMessage(['signal', constants.signals[signal]]);
  }

  /** The job's next write to the stream gets SIGPIPE. */
  closeOutput(stream: StreamName): void {
    this.wasInterrupted = true;
    this.streams[stream]?.close();
  }

  /** Makes system calls that would add to `directory` fail with ENOSPC. Undefined clears it. */
  setFullDirectory(directory: string | undefined): void {
    this.#sendRequest('setFullDirectory', [directory === undefined ? '' : `${directory}/`]);
  }

  /** Sets the `names` whose metadata the daemon supplies, and the `directories` whose listings it extends. */
  setVirtualPaths(names: readonly string[], directories: readonly string[]): void {
    this.#sendRequest('setVirtualPaths', [...prefixWithCount(names), ...prefixWithCount(directories)]);
  }

  /** Makes the broker rotate the recording of the job's changes. Returns false if no process is left. */
  requestRotation(): boolean {
    if (!this.isFinished) this.#sendRequest('rotate', []);
    return !this.isFinished;
  }

  /** Kills the whole process tree, and resolves when it has terminated. */
  async kill(reason?: KillReason): Promise<void> {
    if (this.isTerminated) return;
    this.killReason ??= reason;
    this.wasInterrupted = true;
    using _ = setTimeout(() => void this.#launcher.close(), KILL_TIMEOUT_MS);
    void this.#launcher.signal(this.pid, 'SIGKILL');
    await this.terminated;
  }

  /** Delivers all pending output and broker reports. */
  async drainOutput(): Promise<void> {
    const { stdout, stderr } = this.streams;
    await Promise.all([stdout.drain(), stderr?.drain(), this.isFinished || this.#channel.drain()]);
    // Without a sweep, the broker checks a job's written files only at intervals and when a process exits.
    if (!this.isFinished) await this.broker.waitForSweep(() => this.#sendMessage(['sweep']));
    this.broker.flush();
  }

  #resolveExit(exitStatus: ExitStatus): void {
    if (this.#exitStatus) return;
    const cpuTime = this.cgroupAccounting?.getCpuTime() ?? exitStatus.cpuTime;
    // The OOM killer kills processes one at a time, so a parent may exit normally after its child is killed.
    const wasOomKilled = this.cgroupAccounting?.wasOomKilled();
    if (wasOomKilled) this.killReason ??= 'memory';
    this.#exitResolvers.resolve({ ...exitStatus, cpuTime, ...(wasOomKilled && { code: null, signal: 'SIGKILL' }) });
  }

  #sendRequest(name: string, fields: readonly Field[]): void {
    const frame = encodeFrame([name, ...fields]);
    if (this.#cwd === undefined) this.#earlyRequests.set(name, frame);
    else this.#channel.send(frame);
  }

  #sendMessage(fields: readonly Field[]): void {
    this.#channel.send(encodeFrame(fields));
  }

  #handleMessage(fields: string[]): void {
    const [event, ...values] = fields;
    if (event === 'ready') {
      this.#readyResolvers.resolve(undefined);
    } else if (event === 'unconfined') {
      this.#readyResolvers.reject(new SandboxTerminatedError(`the launcher is not confined: ${values[0]}`));
    } else if (event === 'failed') {
      const [step, errno] = values;
      const subject = step === 'cwd' ? quoteText(this.#cwd ?? '') : 'too many processes in the sandbox';
      const { message } = createSystemError(Number(errno), subject);
      const refusal = new Refusal(step === 'cwd' ? 'INVALID_REQUEST' : 'BUSY', `${step}: ${message}`);
      this.#readyResolvers.reject(refusal);
      this.#exitResolvers.reject(refusal);
    } else if (event === 'exit') {
      const [waitStatus, cpuMicroseconds, peakKilobytes, backgroundFlag] = values;
      this.isFinished = backgroundFlag === '0';
      const status = { ...parseWaitStatus(Number(waitStatus)), ...parseResourceUsage(cpuMicroseconds, peakKilobytes) };
      this.#resolveExit({ ...status, hasBackgroundProcesses: backgroundFlag === '1' });
    } else {
      this.broker.handleMessage(fields);
    }
  }
}
