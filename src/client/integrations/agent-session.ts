import { resolve } from 'node:path';
import { Mutex } from '../../common/mutex.ts';
import { getErrorCode, Refusal } from '../../common/protocol/refusal.ts';
import type { RunResult } from '../../common/protocol/results.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import { connect, type ConnectOptions, type Cordon, type OpenOptions } from '../cordon.ts';
import type { InSandbox, RunOptions } from '../options.ts';
import type { Sandbox } from '../sandbox.ts';
import { DEFAULT_MAX_LENGTH, renderSections, renderRefusal } from './render.ts';

/** Set by the operator only: no tool argument can override these. */
export interface AgentSessionOptions
  extends ConnectOptions, Pick<OpenOptions, 'policy' | 'workspace' | 'backend' | 'writes' | 'limits' | 'caller'> {
  /** A named budget to charge every job to. */
  task?: string;
  /** The maximum length, in characters, of one call's result text. At least 2,000; the default is 20,000. */
  maxLength?: number;
}

/** Heartbeats keep the sandbox open while this process runs. After it exits, the idle timeout closes the sandbox. */
const HEARTBEAT_INTERVAL_MS = 60_000;
const IDLE_TIMEOUT_MS = 5 * HEARTBEAT_INTERVAL_MS;

/** The maximum duration that the protocol accepts: 24 days. */
const MAX_TIMEOUT_MS = 24 * 864e5;

const MAX_SANDBOX_COUNT = 16;

/** A client connection and the persistent sandboxes that serve a model's tool calls. */
export class AgentSession implements AsyncDisposable {
  readonly cordon: Cordon;
  readonly options: AgentSessionOptions & { maxLength: number };
  /** The ids of all sandboxes that this session has opened, including replaced ones. */
  readonly sandboxIds = new Set<string>();
  /** By id, the open sandboxes: the first one and its forks. */
  readonly #sandboxes = new Map<string, Sandbox>();
  /** The sandbox that serves tool calls. */
  #sandbox: Sandbox | undefined;
  #pendingReopen: Promise<unknown> | undefined;
  readonly #editMutex = new Mutex();
  readonly #heartbeatTimer = setInterval(() => {
    // A failure is ignored here: the next tool call reports its cause.
    this.#runIfDaemonRunning([...this.#sandboxes.keys()], (sandbox) => sandbox.processes()).catch(() => undefined);
  }, HEARTBEAT_INTERVAL_MS).unref();

  private constructor(cordon: Cordon, options: AgentSession['options']) {
    this.cordon = cordon;
    this.options = options;
  }

  /** Throws if the daemon cannot be reached, or refuses the sandbox. */
  static async open(options: AgentSessionOptions, needsSandbox = true): Promise<AgentSession> {
    const { workspace, maxLength = DEFAULT_MAX_LENGTH } = options;
    // Validates `maxLength` now, before any command has had a side effect.
    renderSections([], [], { maxLength });
    const cordon = await connect(options);
    const session = new AgentSession(cordon, { ...options, maxLength, workspace: workspace && resolve(workspace) });
    try {
      if (needsSandbox) await session.#openSandbox();
      return session;
    } catch (error) {
      await session.close();
      throw error;
    }
  }

  get sandbox(): Sandbox {
    if (!this.#sandbox) throw new Error('no sandbox is open: it was closed, or only declared tools are offered');
    return this.#sandbox;
  }

  /** If the sandbox no longer exists, as after a daemon restart, opens a new one and throws NOT_FOUND. */
  async withSandbox<T>(operation: (sandbox: Sandbox) => Promise<T>): Promise<T> {
    const { sandbox } = this;
    try {
      return await operation(sandbox);
    } catch (error) {
      if (getErrorCode(error) !== 'NOT_FOUND') throw error;
      const sandboxInfo = (await this.cordon.sandboxes()).find((info) => info.sandbox === sandbox.id);
      if (sandboxInfo?.state === 'open') throw error;
      this.#sandboxes.delete(sandbox.id);
      if (this.#sandbox === sandbox)
        await (this.#pendingReopen ??= this.#openSandbox().finally(() => (this.#pendingReopen = undefined)));
      const stagedNotice = sandboxInfo ? ` Its staged changes remain in sandbox ${sandbox.id}, for the operator.` : '';
      throw new Refusal(
        'NOT_FOUND',
        `Sandbox ${sandbox.id} was closed, and its processes, variables and scratch files are lost.${stagedNotice} A new sandbox is open: retry the call.`,
      );
    }
  }

  /** Forks the current sandbox, which stays the current one. Returns the fork's id. */
  async forkSandbox(): Promise<string> {
    if (this.#sandboxes.size >= MAX_SANDBOX_COUNT)
      throw new Refusal('BUSY', `A session has at most ${MAX_SANDBOX_COUNT} sandboxes. Reuse one of them.`);
    return this.#addSandbox(await this.withSandbox((sandbox) => sandbox.fork())).id;
  }

  /** Makes the session's sandbox `id` serve the later tool calls. */
  selectSandbox(id: string): void {
    const sandbox = this.#sandboxes.get(id);
    const openIds = [...this.#sandboxes.keys()].join(', ');
    if (!sandbox) throw new Refusal('NOT_FOUND', `This session has no sandbox ${quoteText(id)}. It has: ${openIds}.`);
    this.#sandbox = sandbox;
  }

  /** Runs a job with a model's `timeoutMs`, clamped to the sandbox's `limits.wallTime`. */
  runWithTimeout(options: InSandbox<RunOptions>, timeoutMs: number | undefined): Promise<RunResult> {
    return this.withSandbox(async (sandbox) => {
      if (!timeoutMs || timeoutMs > MAX_TIMEOUT_MS) return sandbox.run(options);
      try {
        return await sandbox.run({ ...options, limits: { wallTime: Math.ceil(timeoutMs) } });
      } catch (error) {
        // The daemon refuses a `wallTime` above its limit before the job starts, so the retry cannot run the job twice.
        if (error instanceof Refusal && error.code === 'FORBIDDEN' && error.details.rule === 'limits.wallTime')
          return sandbox.run(options);
        throw error;
      }
    });
  }

  /** Passes a `Refusal`, rendered for the model, to `onRefusal`. Rethrows any other error. */
  async catchRefusal<T>(operation: () => Promise<T>, onRefusal: (text: string, refusal: Refusal) => T): Promise<T> {
    try {
      return await operation();
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      return onRefusal(renderRefusal(error, { maxLength: this.options.maxLength }), error);
    }
  }

  readFile(path: string): Promise<Buffer> {
    return this.withSandbox(({ files }) => files.read(path));
  }

  /** Creates or replaces the file at `path`, under the edit lock. */
  writeFile(path: string, content: string | Uint8Array): Promise<void> {
    return this.withEditLock(() => this.withSandbox(({ files }) => files.write(path, content)));
  }

  /** Tool calls run concurrently, so two unserialized edits of one file would lose an update. */
  withEditLock<T>(operation: () => Promise<T>): Promise<T> {
    return this.#editMutex.withLock(operation);
  }

  /** Terminates the sandboxes' processes. Staged changes persist until they are applied or discarded. */
  async close(): Promise<void> {
    const ids = [...this.#sandboxes.keys()];
    this.#sandboxes.clear();
    this.#sandbox = undefined;
    clearInterval(this.#heartbeatTimer);
    await using _client = this.cordon;
    await this.#runIfDaemonRunning(ids, (sandbox) => sandbox[Symbol.asyncDispose]());
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Connects without autostart: a heartbeat or a close must not restart a daemon that the operator has stopped. */
  async #runIfDaemonRunning(ids: readonly string[], operation: (sandbox: Sandbox) => Promise<unknown>): Promise<void> {
    if (ids.length === 0) return;
    try {
      await using cordon = await connect({ ...this.options, autostart: false });
      await Promise.all(ids.map((id) => operation(cordon.sandbox(id))));
    } catch (error) {
      if (getErrorCode(error) !== 'NO_DAEMON') throw error;
    }
  }

  async #openSandbox(): Promise<void> {
    const { policy, workspace, backend, writes, limits, caller } = this.options;
    const sandboxOptions = { policy, workspace, backend, writes, limits, caller };
    this.#sandbox = this.#addSandbox(await this.cordon.open({ ...sandboxOptions, idleTimeout: IDLE_TIMEOUT_MS }));
  }

  #addSandbox(sandbox: Sandbox): Sandbox {
    this.sandboxIds.add(sandbox.id);
    return this.#sandboxes.getOrInsert(sandbox.id, sandbox);
  }
}

/** The operator's handle on an adapter's session. */
export class SessionHandle implements AsyncDisposable {
  readonly #session: AgentSession;

  constructor(session: AgentSession) {
    this.#session = session;
  }

  /** The model's current sandbox: review and apply its staged changes here. */
  get sandbox(): Sandbox {
    return this.#session.sandbox;
  }

  /** Terminates the sandbox's processes. Staged changes persist until they are applied or discarded. */
  readonly close = (): Promise<void> => this.#session.close();

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
