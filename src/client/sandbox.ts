import { getErrorCode } from '../common/protocol/refusal.ts';
import type { Params } from '../common/protocol/requests.ts';
import type { Results } from '../common/protocol/responses.ts';
import type { Change, ExposedPort, ProcessInfo, RunResult } from '../common/protocol/results.ts';
import type { CallerInfoProvider } from './caller.ts';
import type { ConnectionPool } from './connection-pool.ts';
import { Files } from './files.ts';
import { Job } from './job.ts';
import type { EvalOptions, InSandbox, JobOptions, RunOptions } from './options.ts';
import { BackgroundProcess } from './process.ts';

export type StartOptions = Omit<Params<'process.start'>, 'sandbox'>;
export type ApplyOptions = Omit<Params<'sandbox.apply'>, 'sandbox'>;

/** A persistent sandbox. It outlives this handle and its client, until it is closed or its idle timeout expires. */
export class Sandbox implements AsyncDisposable {
  readonly id: string;
  readonly files: Files;
  readonly #pool: ConnectionPool;
  readonly #callerProvider: CallerInfoProvider;

  constructor(pool: ConnectionPool, callerProvider: CallerInfoProvider, id: string) {
    // With an undefined `id`, `run` would silently start a one-shot job outside the sandbox.
    if (typeof id !== 'string') throw new TypeError(`the sandbox id must be a string, got ${typeof id}`);
    this.id = id;
    this.files = new Files(pool, id);
    this.#pool = pool;
    this.#callerProvider = callerProvider;
  }

  run(options: InSandbox<RunOptions>): Promise<RunResult> {
    return this.job(options).result;
  }

  /** Evaluates in a REPL, which keeps variables between calls unless `repl` is false. */
  eval(code: string, options: InSandbox<EvalOptions> = {}): Promise<RunResult> {
    return this.run({ ...options, code });
  }

  job(options: InSandbox<JobOptions>): Job {
    return new Job(this.#pool, this.#callerProvider, { ...options, sandbox: this.id });
  }

  /** Starts a background process, which keeps running after this client disconnects. */
  async start(options: StartOptions): Promise<BackgroundProcess> {
    return this.process((await this.#pool.call('process.start', { ...options, sandbox: this.id })).process);
  }

  process(id: string): BackgroundProcess {
    return new BackgroundProcess(this.#pool, this.id, id);
  }

  async processes(): Promise<ProcessInfo[]> {
    return (await this.#pool.call('process.list', { sandbox: this.id })).processes;
  }

  async changes(): Promise<Change[]> {
    return (await this.#pool.call('sandbox.changes', { sandbox: this.id })).changes;
  }

  async diff(paths?: string[]): Promise<string> {
    return (await this.#pool.call('sandbox.diff', { sandbox: this.id, paths })).patch;
  }

  /** `selection` is paths or options. With `branch`, creates that git branch instead of changing the work tree. */
  apply(selection: string[] | ApplyOptions = {}): Promise<Results['sandbox.apply']> {
    // Any value but a plain object is sent as `paths`, so that the daemon rejects it instead of applying everything.
    const isOptions = Object.prototype.toString.call(selection) === '[object Object]';
    const options = (isOptions ? selection : { paths: selection }) as ApplyOptions;
    return this.#pool.call('sandbox.apply', { ...options, sandbox: this.id });
  }

  discard(paths?: string[]): Promise<Results['sandbox.discard']> {
    return this.#pool.call('sandbox.discard', { sandbox: this.id, paths });
  }

  /** Records the state of the workspace's files, and returns the id that `rollback` takes. */
  async checkpoint(): Promise<string> {
    return (await this.#pool.call('sandbox.checkpoint', { sandbox: this.id })).checkpoint;
  }

  rollback(checkpoint: string): Promise<Results['sandbox.rollback']> {
    return this.#pool.call('sandbox.rollback', { sandbox: this.id, checkpoint });
  }

  /** Opens an independent staged sandbox with a copy of this one's files. The caller must close it. */
  async fork(): Promise<Sandbox> {
    const { sandbox } = await this.#pool.call('sandbox.fork', { sandbox: this.id });
    return new Sandbox(this.#pool, this.#callerProvider, sandbox);
  }

  /** Makes a port of the sandbox reachable on the host's loopback, if the policy's `network.expose` grants it. */
  expose(port: number, { hostPort }: { hostPort?: number } = {}): Promise<ExposedPort> {
    return this.#pool.call('ports.expose', { sandbox: this.id, port, hostPort });
  }

  async unexpose(port: number): Promise<void> {
    await this.#pool.call('ports.close', { sandbox: this.id, port });
  }

  /** Terminates the sandbox's processes. Staged changes persist until they are applied or discarded. */
  async close(): Promise<void> {
    await this.#pool.call('sandbox.close', { sandbox: this.id });
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.close().catch((error: unknown) => {
      if (getErrorCode(error) !== 'NOT_FOUND') throw error;
    });
  }
}
