import { NODE_VERSION_ERROR } from '../common/node-version.ts';
import type { BudgetInfo, PendingApproval, ToolInfo } from '../common/protocol/access.ts';
import type { WatchUpdate } from '../common/protocol/monitoring.ts';
import type { Method, Params } from '../common/protocol/requests.ts';
import type { Results } from '../common/protocol/responses.ts';
import type { Doctor, HistoryEntry, RunResult, SandboxInfo, Status, UndoResult } from '../common/protocol/results.ts';
import type { Json } from '../common/protocol/wire.ts';
import { CallerInfoProvider } from './caller.ts';
import { ConnectionPool, type ConnectOptions } from './connection-pool.ts';
import { Job } from './job.ts';
import type { EvalOptions, JobOptions, RunOptions, ToolCallOptions, WatchHandler } from './options.ts';
import { Sandbox } from './sandbox.ts';

export type { ConnectOptions };
export type OpenOptions = Params<'sandbox.open'>;
export type HistoryOptions = Params<'workspace.history'>;
/** Without `runId`, selects the latest entry that is not undone, and is not an undo or a rollback. */
export type HistorySelection = Params<'workspace.diff'>;

export class Cordon implements AsyncDisposable {
  readonly #pool: ConnectionPool;
  readonly #caller: CallerInfoProvider;

  constructor(pool: ConnectionPool) {
    this.#pool = pool;
    this.#caller = new CallerInfoProvider(pool);
  }

  /** Runs a job to completion. A failed job resolves with its result; a `Refusal` or a `DaemonError` rejects. */
  run(options: RunOptions): Promise<RunResult> {
    return this.job(options).result;
  }

  eval(code: string, options: EvalOptions = {}): Promise<RunResult> {
    return this.run({ ...options, code });
  }

  /** Starts a job, and returns a handle for its input, signals and terminal. */
  job(options: JobOptions): Job {
    return new Job(this.#pool, this.#caller, options);
  }

  async open(options: OpenOptions = {}): Promise<Sandbox> {
    const caller = await this.#caller.getCallerInfo(options);
    return this.sandbox((await this.call('sandbox.open', { ...options, caller })).sandbox);
  }

  /** Returns a handle for the existing sandbox `id`, which any client of this user may have opened. */
  sandbox(id: string): Sandbox {
    return new Sandbox(this.#pool, this.#caller, id);
  }

  async sandboxes(): Promise<SandboxInfo[]> {
    return (await this.call('sandbox.list', {})).sandboxes;
  }

  /** Returns the operations that changed `workspace`, newest first. */
  async history(options: HistoryOptions): Promise<HistoryEntry[]> {
    return (await this.call('workspace.history', options)).entries;
  }

  /** Returns the changes of a history entry as a patch, with the entry's full `runId`. */
  diff(selection: HistorySelection): Promise<Results['workspace.diff']> {
    return this.call('workspace.diff', selection);
  }

  /** Restores the paths that a history entry changed. Without `force`, rejects if one has changed since. */
  undo(selection: Params<'workspace.undo'>): Promise<UndoResult> {
    return this.call('workspace.undo', selection);
  }

  /** Returns the declared tools that this principal may call. */
  async tools(): Promise<ToolInfo[]> {
    return (await this.call('tools.list', {})).tools;
  }

  callTool(name: string, args?: Json, options: ToolCallOptions = {}): Promise<RunResult> {
    const { signal, onApproval, onStart, ...callParams } = options;
    const params = { ...callParams, name, arguments: args, ...((onApproval ?? onStart) && { notify: true }) };
    return this.#pool.withSharedConnection((connection) => {
      signal?.throwIfAborted();
      const { id, response } = connection.sendRequest('tools.call', params, (notification) => {
        if (notification.method === 'run.approval') onApproval?.(notification.params.reasons);
        if (notification.method === 'run.started') onStart?.();
      });
      // `run.cancel` fails only if the job or its connection has ended, which the response reports.
      const cancelCall = (): void => void connection.call('run.cancel', { id }).catch(() => undefined);
      signal?.addEventListener('abort', cancelCall);
      return response.finally(() => signal?.removeEventListener('abort', cancelCall));
    });
  }

  /** Returns the pending approvals: all of them for an approver, otherwise only this principal's. */
  async approvals(): Promise<PendingApproval[]> {
    return (await this.call('approvals.list', {})).approvals;
  }

  async approve(approval: string, fingerprint?: string): Promise<void> {
    await this.call('approvals.decide', { approval, approve: true, fingerprint });
  }

  async deny(approval: string, message?: string): Promise<void> {
    await this.call('approvals.decide', { approval, approve: false, message });
  }

  async budgets(): Promise<BudgetInfo[]> {
    return (await this.call('budgets.list', {})).budgets;
  }

  /** Reports the jobs and approvals visible to this principal, until `signal` aborts or the daemon stops. */
  watch(onUpdate: WatchHandler, { signal }: { signal?: AbortSignal } = {}): Promise<void> {
    return this.#pool.withDedicatedConnection(async (connection) => {
      if (signal?.aborted) return;
      const closeConnection = (): void => connection.close();
      const closeWithError = (error: unknown): void => connection.close(error as Error);
      let pendingCount = 0;
      const handleUpdate = async (update: WatchUpdate): Promise<void> => {
        if (++pendingCount === 1) connection.pause();
        await onUpdate(update);
        if (--pendingCount === 0) connection.resume();
      };
      signal?.addEventListener('abort', closeConnection);
      try {
        await connection.sendRequest('watch', {}, ({ method, params }) => {
          if (method !== 'watch.update') return;
          const { complete, jobs, output, approvals, recent } = params;
          handleUpdate({ complete, jobs, output, approvals, ...(recent && { recent }) }).catch(closeWithError);
        }).response;
      } catch (error) {
        if (!signal?.aborted) throw error;
      } finally {
        signal?.removeEventListener('abort', closeConnection);
        closeConnection();
      }
    });
  }

  doctor(): Promise<Doctor> {
    return this.call('doctor', {});
  }

  status(): Promise<Status> {
    return this.call('status', {});
  }

  /** Stops the daemon, which terminates the jobs of all clients. */
  stop(options: Params<'stop'> = {}): Promise<void> {
    return this.#pool.withSharedConnection(async (connection) => {
      await connection.call('stop', options);
      // The daemon's EOF follows the response. A request sent between the two would fail with CONNECTION_LOST.
      connection.close();
    });
  }

  /** Calls any protocol method with `params` unchanged. */
  call<M extends Method>(method: M, params: Params<M>): Promise<Results[M]> {
    return this.#pool.call(method, params);
  }

  /** Disconnects, which cancels this client's jobs. Sandboxes and their background processes keep running. */
  close(): void {
    this.#pool.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    this.close();
    return Promise.resolve();
  }
}

export async function connect(options: ConnectOptions = {}): Promise<Cordon> {
  if (NODE_VERSION_ERROR) throw new Error(NODE_VERSION_ERROR);
  const pool = new ConnectionPool(options);
  await pool.withSharedConnection(() => Promise.resolve());
  return new Cordon(pool);
}
