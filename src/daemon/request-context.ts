import { randomUUID } from 'node:crypto';
import { isOwner, type Principal } from '../access/authorize.ts';
import type { AuditContext } from '../audit/events.ts';
import { Refusal } from '../common/protocol/refusal.ts';
import type { Method, Request } from '../common/protocol/requests.ts';
import type { Results } from '../common/protocol/responses.ts';
import type { StreamName } from '../common/protocol/results.ts';
import type { RequestId } from '../common/protocol/wire.ts';
import type { Upload } from '../jobs/persistent/files.ts';
import type { PersistentSandbox } from '../jobs/persistent/persistent-sandbox.ts';
import { Run } from '../jobs/run.ts';
import type { Plan } from '../policy/plan.ts';
import type { EntryOrigin } from '../workspace/history/operation.ts';
import type { Settings } from './config/settings.ts';
import type { PinnedBuild } from './pin-build.ts';
import type { Connection } from './rpc/connection.ts';
import type { Peer } from './rpc/peer.ts';
import type { DaemonServices } from './services.ts';

const MAX_DESCRIPTION_LENGTH = 200;

/** The state of a run, which `run.*` requests look up by its request id. */
export interface InFlightRun extends Disposable {
  readonly run: Run;
  /** The output streams that the client has paused with `run.hold`. Each promise resolves when its stream resumes. */
  readonly pausedStreams: Map<StreamName, PromiseWithResolvers<void>>;
}

export type OpenUpload = Readonly<{ upload: Upload; persistentSandbox: PersistentSandbox }>;

export interface DaemonLifecycle {
  readonly isStopping: boolean;
  readonly build: PinnedBuild;
  requestStop(isImmediate: boolean): Promise<void>;
}

/** The state of a connection at the time of one request. */
export interface RequestContext {
  readonly services: DaemonServices;
  readonly connection: Connection;
  readonly peer: Peer;
  readonly daemon: DaemonLifecycle;
  readonly settings: Settings;
  readonly principal: Principal;
  /** The key that owns the caller's sandboxes and isolate workers. */
  readonly owner: string;
  /** Populated as the request is processed, for the audit record of a refusal. */
  readonly auditContext: AuditContext;
  /** Runs are cancelled, and uploads aborted, when the connection closes. */
  readonly runs: Map<RequestId, InFlightRun>;
  readonly uploads: Map<string, OpenUpload>;
}

/** The handler of a method with an empty result returns nothing. `Connection` responds with `{}`. */
// eslint-disable-next-line @typescript-eslint/no-invalid-void-type
type HandlerResult<M extends Method> = Results[M] extends Record<string, never> ? void : Results[M];

/** The methods that require a principal. `RequestHandler` serves the other three itself. */
export type MethodHandlers = {
  [M in Exclude<Method, 'version' | 'hello' | 'health'>]: (
    context: RequestContext,
    request: Request<M>,
    id: RequestId,
  ) => HandlerResult<M> | Promise<HandlerResult<M>>;
};

/** The methods with the prefix `F`, such as `files` for `files.read`. */
export type MethodGroup<F extends string> = Pick<MethodHandlers, Extract<keyof MethodHandlers, F | `${F}.${string}`>>;

export function createAuditContext({ principal, settings, auditContext }: RequestContext, plan?: Plan): AuditContext {
  const { traceId, spanId } = auditContext;
  return { principal: principal.name, policyHash: plan?.hash, manifestHash: settings.manifest.hash, traceId, spanId };
}

type OriginFields = Pick<EntryOrigin, 'kind' | 'sandbox' | 'policy'> & { runId?: string; getDescription: () => string };

/** Identifies a request in a workspace's history. The description is computed only if the request changes a file. */
export function createOrigin(
  { principal, owner }: RequestContext,
  { getDescription, ...fields }: OriginFields,
): EntryOrigin {
  return {
    ...{ ...fields, runId: fields.runId ?? randomUUID(), principal: principal.name, owner },
    get description() {
      return getDescription().slice(0, MAX_DESCRIPTION_LENGTH).toWellFormed();
    },
  };
}

export const createRun = ({ principal }: RequestContext, options: ConstructorParameters<typeof Run>[0]): Run =>
  new Run({ ...options, canInspectHost: isOwner(principal) });

export function withSandbox<T>(
  { services, owner }: RequestContext,
  id: string,
  operation: (persistentSandbox: PersistentSandbox) => T | Promise<T>,
): Promise<T> {
  const persistentSandbox = services.sandboxes.getSandbox(id, owner);
  return persistentSandbox.trackRequest(() => operation(persistentSandbox));
}

/** Until disposal, later requests can address `run` by `id`, and closing the connection cancels it. */
export function registerRun({ runs, connection }: RequestContext, id: RequestId, run: Run): InFlightRun {
  if (runs.has(id)) {
    throw new Refusal('INVALID_REQUEST', `A run with the id ${JSON.stringify(id)} is already in flight.`);
  }
  const pausedStreams = new Map<StreamName, PromiseWithResolvers<void>>();
  const unregisterRun = (): void => {
    run.end();
    // The job's background processes still write to the same streams.
    for (const { resolve } of pausedStreams.values()) resolve();
    pausedStreams.clear();
    runs.delete(id);
  };
  const inFlightRun = { run, pausedStreams, [Symbol.dispose]: unregisterRun };
  runs.set(id, inFlightRun);
  if (connection.closeSignal.aborted) run.cancel();
  return inFlightRun;
}
