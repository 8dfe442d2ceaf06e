import { Mutex } from '../common/mutex.ts';
import { getErrorCode, getErrorMessage } from '../common/protocol/refusal.ts';
import type { Method, Params } from '../common/protocol/requests.ts';
import type { Notifications, Results } from '../common/protocol/responses.ts';
import type { RunResult, StreamName } from '../common/protocol/results.ts';
import type { Json } from '../common/protocol/wire.ts';
import type { CallerInfoProvider } from './caller.ts';
import { assertWellFormed, CHUNK_BYTES, toBase64Chunks, type Source } from './chunks.ts';
import type { Connection, Notification } from './connection.ts';
import type { ConnectionPool } from './connection-pool.ts';
import type { JobOptions } from './options.ts';
import { OutputDispatcher } from './output-dispatcher.ts';

type ControlMethod = Extract<Method, `run.${string}`>;

const ignoreError = (): void => undefined;

/** A running job. After it has ended, its methods are no-ops. */
export class Job {
  /** Settles when the job has ended and the output handlers have consumed all of its output. */
  readonly result: Promise<RunResult>;
  /** Like `result`, but does not wait for the output handlers. */
  readonly ended: Promise<RunResult>;
  readonly #options: JobOptions;
  readonly #startResolvers = Promise.withResolvers<string | undefined>();
  readonly #sendResolvers = Promise.withResolvers<undefined>();
  /** Rejects when an output handler or the `stdin` source fails. */
  readonly #failureResolvers = Promise.withResolvers<never>();
  readonly #stdinMutex = new Mutex();
  #request: { connection: Connection; id: number } | undefined;
  #dispatcher: OutputDispatcher | undefined;

  constructor(pool: ConnectionPool, callerProvider: CallerInfoProvider, options: JobOptions) {
    this.#options = options;
    // Writes to standard input wait until the job has started.
    void this.#stdinMutex.withLock(() => this.started);
    this.ended = this.#sendRunRequest(pool, callerProvider);
    const drainPromise = this.ended.then(async (result) => {
      if (!options.signal?.aborted) await this.#dispatcher?.waitUntilDrained();
      return result;
    });
    const failurePromise = this.#failureResolvers.promise.catch(async (error: unknown) => {
      await Promise.allSettled([this.cancel(), this.ended]);
      throw error;
    });
    // After a client failure, `result` rejects with that error instead of resolving with the outcome `cancelled`.
    this.result = Promise.race([
      failurePromise,
      drainPromise.then((result) => Promise.race([this.#failureResolvers.promise, Promise.resolve(result)])),
    ]);
    this.result.catch(ignoreError);
  }

  /** Resolves with the run id at the `run.started` notification, or with undefined if the job ends without one. */
  get started(): Promise<string | undefined> {
    return this.#startResolvers.promise;
  }

  /** Resolves when the data is written to the job's standard input, with false if that is closed. */
  write(source: Source): Promise<boolean> {
    const chunks = toBase64Chunks(source, 'stdin');
    return this.#stdinMutex.withLock(async () => {
      for await (const data of chunks) if (!(await this.#sendControl('run.stdin', { data }))?.open) return false;
      return true;
    });
  }

  /** Closes standard input. */
  async end(): Promise<void> {
    await this.#stdinMutex.withLock(() => this.#sendControl('run.stdin', { end: true }));
  }

  async signal(signal: NodeJS.Signals): Promise<void> {
    await this.#sendControl('run.signal', { signal });
  }

  async resize(cols: number, rows: number): Promise<void> {
    await this.#sendControl('run.resize', { cols, rows });
  }

  /** The job gets SIGPIPE or EPIPE when it next writes to the stream. */
  async closeOutput(stream: StreamName): Promise<void> {
    await this.#sendControl('run.closeOutput', { stream });
  }

  async cancel(): Promise<void> {
    await this.#sendControl('run.cancel', {});
  }

  async #sendRunRequest(pool: ConnectionPool, callerProvider: CallerInfoProvider): Promise<RunResult> {
    const {
      stdin,
      stdinOpen,
      signal,
      onStdout,
      onStderr,
      onDenial,
      tools,
      encoding = 'utf8',
      ...runParams
    } = this.#options;
    const isStdinInline = !stdinOpen && encoding === 'utf8' && typeof stdin === 'string' && stdin.length <= CHUNK_BYTES;
    const isOutputStreamed = Boolean(onStdout ?? onStderr);
    const isStdinStreamed = Boolean(stdinOpen) || (stdin !== undefined && !isStdinInline);
    const isBase64 = isOutputStreamed || isStdinStreamed || encoding === 'base64';
    const onError = this.#failureResolvers.reject;
    const setStreamPaused = (stream: StreamName, isPaused: boolean): void =>
      void this.#sendControl('run.hold', { stream, held: isPaused }).catch(onError);
    const handlers = { stdout: onStdout, stderr: onStderr };
    if (isOutputStreamed) this.#dispatcher = new OutputDispatcher(handlers, setStreamPaused, onError);
    const cancelJob = (): void => void this.cancel().catch(ignoreError);
    try {
      if (typeof stdin === 'string') assertWellFormed(stdin, 'stdin');
      if (stdin !== undefined && !isStdinInline) this.#pipeStdin(stdin).catch(onError);
      const params: Params<'run'> = {
        ...runParams,
        caller: runParams.sandbox === undefined ? await callerProvider.getCallerInfo(runParams) : runParams.caller,
        ...(isStdinInline && { stdin: isBase64 ? Buffer.from(stdin).toString('base64') : stdin }),
        ...(isBase64 && { encoding: 'base64' }),
        ...(isOutputStreamed && { stream: true }),
        ...(isStdinStreamed && { stdinOpen: true }),
        ...(tools && { tools: Object.keys(tools) }),
      };
      const poolMethod = isOutputStreamed ? 'withDedicatedConnection' : 'withSharedConnection';
      const result = await pool[poolMethod]((connection) => {
        signal?.throwIfAborted();
        signal?.addEventListener('abort', cancelJob);
        const { id, response } = connection.sendRequest('run', params, (notification) =>
          this.#handleNotification(notification, onDenial),
        );
        this.#request = { connection, id };
        this.#sendResolvers.resolve(undefined);
        return response;
      });
      if (this.#dispatcher) return { ...result, ...this.#dispatcher.getBufferedOutput(encoding) };
      if (!isBase64) return result;
      const decodeOutput = (data: string): string => Buffer.from(data, 'base64').toString(encoding);
      return { ...result, stdout: decodeOutput(result.stdout), stderr: decodeOutput(result.stderr) };
    } finally {
      signal?.removeEventListener('abort', cancelJob);
      this.#request = undefined;
      this.#sendResolvers.resolve(undefined);
      this.#startResolvers.resolve(undefined);
    }
  }

  async #pipeStdin(stdin: Source): Promise<void> {
    if ((await this.write(stdin)) && !this.#options.stdinOpen) await this.end();
  }

  #handleNotification({ method, params }: Notification, onDenial: JobOptions['onDenial']): void {
    if (method === 'run.started') this.#startResolvers.resolve(params.runId);
    if (method === 'run.output') this.#dispatcher?.dispatchChunk(params.stream, Buffer.from(params.data, 'base64'));
    if (method === 'run.denial' && onDenial) Promise.try(onDenial, params.denial).catch(this.#failureResolvers.reject);
    if (method === 'run.tool') this.#callTool(params).catch(this.#failureResolvers.reject);
  }

  async #callTool({ call, name, args }: Notifications['run.tool']): Promise<void> {
    const { tools = {} } = this.#options;
    try {
      if (!Object.hasOwn(tools, name)) throw new Error(`unknown tool "${name}"`);
      await this.#sendControl('run.toolResult', { call, value: (await tools[name]?.(args as never)) as Json });
    } catch (error) {
      await this.#sendControl('run.toolResult', { call, error: getErrorMessage(error) });
    }
  }

  async #sendControl<M extends ControlMethod>(
    method: M,
    params: Omit<Params<M>, 'id'>,
  ): Promise<Results[M] | undefined> {
    if (!this.#request) await this.#sendResolvers.promise;
    if (!this.#request) return undefined;
    try {
      return await this.#request.connection.call(method, { ...params, id: this.#request.id } as Params<M>);
    } catch (error) {
      // The job or its connection ended first; `result` reports which.
      if (getErrorCode(error) === 'NOT_FOUND' || getErrorCode(error) === 'CONNECTION_LOST') return undefined;
      throw error;
    }
  }
}
