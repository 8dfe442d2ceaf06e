/** Authenticates, authorizes, validates and records every request, then dispatches it. */
import { randomUUID } from 'node:crypto';
import { authorizeMethod, isOwner, type Principal } from '../access/authorize.ts';
import { METHOD_RULES } from '../access/method-rules.ts';
import { Scheduler } from '../access/scheduler.ts';
import type { AuditContext } from '../audit/events.ts';
import { getErrorMessage, PrivateRefusal, Refusal, type RefusalCode } from '../common/protocol/refusal.ts';
import type { Method } from '../common/protocol/requests.ts';
import type { Results } from '../common/protocol/responses.ts';
import { parseTraceparent } from '../common/protocol/trace-context.ts';
import { invokeMethod, parseMethodName, parseRequest } from './dispatch.ts';
import { getLogLevel } from './log.ts';
import { VERSION_INFO } from './methods/daemon.ts';
import { checkHealth } from './methods/monitoring.ts';
import type { DaemonLifecycle, RequestContext } from './request-context.ts';
import type { Connection, RpcHandler } from './rpc/connection.ts';
import type { Call } from './rpc/messages.ts';
import type { Peer } from './rpc/peer.ts';
import type { DaemonServices } from './services.ts';

const MAX_CONCURRENT_LARGE_RESPONSES = 8;
/** Refusals with these codes describe the operator's files or host, so they are always private. */
const PRIVATE_CODES = new Set<RefusalCode>(['INVALID_POLICY', 'NO_BACKEND', 'AUDIT_UNAVAILABLE']);
const PRIVATE_ERROR_MESSAGE =
  'a daemon-side error occurred. The operator can find the details in the audit log or the daemon log.';

/** The sandbox id and task of `request`, if they are well-formed and configured, for its audit record. */
function getRequestTargets({ services, settings, owner }: RequestContext, request: object): AuditContext {
  const targets: { sandbox?: string; task?: string } = request;
  const sandbox = /^[0-9a-f]{16}$/.test(targets.sandbox ?? '') ? targets.sandbox : undefined;
  const task = settings.config.budgets.has(targets.task ?? '') ? targets.task : undefined;
  return { sandbox, task, policyHash: services.sandboxes.findSandbox(sandbox ?? '', owner)?.sandbox.plan.hash };
}

/** Replaces the message of an internal error or a private refusal. Applied for every caller except an owner. */
function sanitizeError(error: unknown): Error {
  if (!(error instanceof Refusal)) return new Error(PRIVATE_ERROR_MESSAGE);
  const message = `The request is refused: ${PRIVATE_ERROR_MESSAGE}`;
  if (error instanceof PrivateRefusal) return new Refusal(error.code, error.publicMessage ?? message);
  return PRIVATE_CODES.has(error.code) ? new Refusal(error.code, message) : error;
}

export class RequestHandler implements RpcHandler {
  readonly #connectionState: Omit<RequestContext, 'settings' | 'principal' | 'owner' | 'auditContext'>;
  readonly #auditContexts = new WeakMap<Call, AuditContext>();
  readonly #largeResponseScheduler = new Scheduler({ concurrency: MAX_CONCURRENT_LARGE_RESPONSES, queue: Infinity });
  /** The principal of the most recent request. */
  #principal: Principal | undefined;

  constructor(services: DaemonServices, connection: Connection, peer: Peer, daemon: DaemonLifecycle) {
    this.#connectionState = { services, connection, peer, daemon, runs: new Map(), uploads: new Map() };
    const { runs, uploads } = this.#connectionState;
    connection.closeSignal.addEventListener('abort', () => {
      for (const { run } of runs.values()) run.cancel();
      for (const { upload, persistentSandbox } of uploads.values())
        void upload.abort().then(() => persistentSandbox.uploads.delete(upload));
    });
  }

  async handle(call: Call): Promise<unknown> {
    const { method: name, params, id } = call;
    const { services, peer, daemon } = this.#connectionState;
    if (!peer.isDaemonUser && !services.settings.config.principals) {
      throw new Refusal('FORBIDDEN', `This daemon serves only its own user, not uid ${peer.uid}.`);
    }
    const method = parseMethodName(name);
    if (method === 'version' || method === 'health') {
      parseRequest(method, params);
      return method === 'version' ? VERSION_INFO : checkHealth(services, daemon);
    }
    if (method === 'hello') return this.#handleHello(params);
    if (peer.pendingAuthentication) await peer.pendingAuthentication;

    const context = this.#createContext();
    const { principal, auditContext } = context;
    this.#auditContexts.set(call, auditContext);
    const { traceparent } = (params ?? {}) as { traceparent?: unknown };
    Object.assign(auditContext, parseTraceparent(traceparent));
    authorizeMethod(principal, method);
    const rules = METHOD_RULES[method];
    if (rules.startsWork) {
      if (daemon.isStopping) throw new Refusal('BUSY', 'The daemon is stopping.');
      services.rateLimiter.consumeToken(principal);
    }
    const request = parseRequest(method, params);
    Object.assign(auditContext, getRequestTargets(context, request));
    if (rules.audit !== 'none') {
      const event = { type: 'request', ...auditContext, method, content: { params } } as const;
      services.auditLog[rules.audit === 'deferred' ? 'appendOrBuffer' : 'append'](event);
    }
    const callMethod = (): unknown => invokeMethod(context, method, request, id ?? randomUUID());
    if (!rules.hasLargeResponse) return callMethod();
    using _ = await this.#largeResponseScheduler.admit({ name: method });
    await context.connection.waitForDrain();
    return context.connection.closeSignal.aborted ? undefined : await callMethod();
  }

  recordFailure(error: unknown, call: Call | undefined): unknown {
    const { services, peer } = this.#connectionState;
    const method = call?.method ?? '';
    const code = error instanceof Refusal ? error.code : 'FAILED';
    const { manifest, config } = services.settings;
    const defaultContext: AuditContext = { principal: this.#principal?.name, manifestHash: manifest.hash };
    const auditContext = (call && this.#auditContexts.get(call)) ?? defaultContext;
    // Invalid parameters are not recorded: they may contain a credential under a misspelled key.
    const mayContainSecret = !Object.hasOwn(METHOD_RULES, method) || METHOD_RULES[method as Method].hasSecretParams;
    const content = { params: mayContainSecret || code === 'INVALID_REQUEST' ? undefined : call?.params };
    const message = getErrorMessage(error);
    const event = { type: 'refusal', ...auditContext, uid: peer.uid, method, code, message, content } as const;
    if (peer.isDaemonUser && !config.principals) services.auditLog.appendOrBuffer(event);
    else services.refusalLimiter.recordRefusal(event);
    services.metrics.refusals.inc({ code });
    const { traceId, spanId } = auditContext;
    if (error instanceof Refusal) services.log[getLogLevel(auditContext)]({ method, code, traceId, spanId }, message);
    else services.log.error({ method, err: error, traceId, spanId }, 'request failed');
    return this.#principal && isOwner(this.#principal) ? error : sanitizeError(error);
  }

  async #handleHello(params: unknown): Promise<Results['hello']> {
    const { services, peer } = this.#connectionState;
    const { token, traceparent } = parseRequest('hello', params);
    peer.trace = parseTraceparent(traceparent) ?? peer.trace;
    await peer.authenticateToken(services.tokens.store, token);
    const { principal, auditContext } = this.#createContext();
    const tokenId = peer.token?.id;
    services.auditLog.appendOrBuffer({ type: 'request', ...auditContext, method: 'hello', uid: peer.uid, tokenId });
    return { principal: principal.name, roles: principal.roles };
  }

  #createContext(): RequestContext {
    const { services, peer } = this.#connectionState;
    const { settings } = services;
    const principal = (this.#principal = peer.resolvePrincipal(settings));
    // A sandbox runs with one user's credentials, so two users of one principal must not share it.
    const owner = peer.account ? `${principal.name}:${peer.uid}` : principal.name;
    const auditContext = { principal: principal.name, manifestHash: settings.manifest.hash, ...peer.trace };
    return { ...this.#connectionState, settings, principal, owner, auditContext };
  }
}
