import type { Socket } from 'node:net';
import { formatSize } from '../common/protocol/quantities.ts';
import { getErrorMessage } from '../common/protocol/refusal.ts';
import type { Denial } from '../common/protocol/results.ts';
import { formatTarget, type Target } from '../policy/network/destination.ts';
import type { NetworkDecision, NetworkLimits } from '../policy/network/rules.ts';
import type { TextResponse } from './http/http1-wire.ts';
import { resetSocket } from './socket-reset.ts';

export type GatewayEvent =
  /** Emitted before the request is sent. A listener may throw DeniedError to block it. */
  | { readonly type: 'request' }
  /** `address` is null if an upstream proxy resolved the host name. */
  | { readonly type: 'connected'; readonly target: string; readonly address: string | null }
  /** The policy allowed the connection or request, but it failed. */
  | { readonly type: 'failed'; readonly target: string; readonly cause: string }
  | { readonly type: 'secret'; readonly target: string; readonly name: string };

export interface GatewayCallbacks {
  readonly onDenial: (denial: Denial) => void;
  readonly onEvent?: (event: GatewayEvent) => void;
}

type DenialReason = Pick<NetworkDecision, 'rule' | 'hint'>;

/** Thrown to abort a connection or a request that the policy does not allow. */
export class DeniedError extends Error {
  readonly rule: string;

  constructor({ rule, hint }: DenialReason) {
    super(hint);
    this.rule = rule;
  }
}

/** The size limit of `#reportedDenials`. Further denials are passed to `onDenial` without deduplication. */
const MAX_TRACKED_DENIALS = 10_000;
/** A connection has a client socket, a server socket, and a TLS socket over each. */
const SOCKETS_PER_CONNECTION = 4;

/** Tracks one sandbox's open sockets, network usage and denials. */
export class ConnectionTracker {
  readonly usage = { requests: 0, connections: 0, bytes: 0 };
  readonly #limits: NetworkLimits;
  readonly #callbacks: GatewayCallbacks;
  readonly #reportedDenials = new Set<string>();
  readonly #sockets = new Set<Socket>();
  /** The subset of `#sockets` that is connected to the job. */
  readonly #clients = new WeakSet<Socket>();
  #state: 'open' | 'draining' | 'closed' = 'open';
  #drainTimer: NodeJS.Timeout | undefined;

  constructor(limits: NetworkLimits, callbacks: GatewayCallbacks) {
    this.#limits = limits;
    this.#callbacks = callbacks;
  }

  /** Registers `socket` for cleanup in close(). Suppresses its `error` events, so callers must handle `close`. */
  trackSocket<T extends Socket>(socket: T): T {
    this.#sockets.add(socket);
    socket.on('error', () => undefined);
    socket.once('close', () => {
      this.#sockets.delete(socket);
      if (this.#state === 'draining' && this.#sockets.size === 0) this.#resetSockets();
    });
    if (this.#state === 'closed') socket.destroy();
    else if (this.#state === 'draining') this.#drainSocket(socket);
    return socket;
  }

  /** Counts `client` as an open connection until it closes. Throws DeniedError if `limits.connections` is exceeded. */
  admitClient(client: Socket): void {
    this.#clients.add(client);
    client.once('close', () => this.usage.connections--);
    this.#addUsage('connections', 1);
    // An outbound connect can outlast its client connection, and all sandboxes share the daemon's file descriptors.
    const maxSockets = SOCKETS_PER_CONNECTION * (this.#limits.connections + 4);
    if (this.#sockets.size > maxSockets) throw this.#createLimitError('connections');
  }

  countRequest(): void {
    this.#addUsage('bytes', 0);
    this.#addUsage('requests', 1);
    this.emitEvent({ type: 'request' });
  }

  /** Counts a connection as one request. Returns a per-request callback that counts all but the first request. */
  countConnection(): () => void {
    this.countRequest();
    let requestCount = 0;
    return () => {
      if (requestCount++ > 0) this.countRequest();
    };
  }

  countBytes(byteCount: number): void {
    this.#addUsage('bytes', byteCount);
  }

  reportDenial(target: string, { rule, hint }: DenialReason): void {
    const key = `${target} ${rule}`;
    if (this.#state === 'closed' || this.#reportedDenials.has(key)) return;
    if (this.#reportedDenials.size < MAX_TRACKED_DENIALS) this.#reportedDenials.add(key);
    this.#callbacks.onDenial({ kind: 'network', target, rule, hint });
  }

  /** Reports `error` as a denial or a `failed` event, and returns the equivalent HTTP response. */
  reportError(target: Target, error: unknown): TextResponse {
    const cause = getErrorMessage(error);
    if (error instanceof DeniedError) {
      this.reportDenial(formatTarget(target), { rule: error.rule, hint: cause });
      return { status: 403, text: `Refused by Cordon: ${cause}\n` };
    }
    this.emitEvent({ type: 'failed', target: formatTarget(target), cause });
    return { status: 502, text: `Cordon could not complete the request to ${formatTarget(target)}: ${cause}\n` };
  }

  emitEvent(event: GatewayEvent): void {
    if (this.#state !== 'closed') this.#callbacks.onEvent?.(event);
  }

  resetReportedDenials(): void {
    this.#reportedDenials.clear();
  }

  /** Closes each connection once the job's data is flushed, and resets those still open after `drainTimeoutMs`. */
  close(drainTimeoutMs: number): void {
    if (this.#state !== 'open') return;
    this.#state = 'draining';
    for (const socket of this.#sockets) this.#drainSocket(socket);
    if (this.#sockets.size === 0) this.#resetSockets();
    else this.#drainTimer = setTimeout(() => this.#resetSockets(), drainTimeoutMs).unref();
  }

  /** Destroys a server socket once its writes finish, since the job can no longer read a response. */
  #drainSocket(socket: Socket): void {
    socket.unref();
    if (this.#clients.has(socket)) return;
    if (socket.writableFinished) socket.destroy();
    else socket.once('finish', () => socket.destroy());
  }

  #resetSockets(): void {
    this.#state = 'closed';
    clearTimeout(this.#drainTimer);
    // Reverse order destroys each TLS socket before its underlying socket.
    for (const socket of [...this.#sockets].reverse()) resetSocket(socket);
  }

  #addUsage(limitName: keyof NetworkLimits, amount: number): void {
    this.usage[limitName] += amount;
    if (this.usage[limitName] > this.#limits[limitName]) throw this.#createLimitError(limitName);
  }

  #createLimitError(limitName: keyof NetworkLimits): DeniedError {
    const formatLimit = limitName === 'bytes' ? formatSize : String;
    return new DeniedError({
      rule: `network.limits.${limitName}`,
      hint:
        `The sandbox reached its ${limitName} limit of ${formatLimit(this.#limits[limitName])}. ` +
        `To raise it, set in the policy: network: { limits: { ${limitName}: ${formatLimit(this.#limits[limitName] * 2)} } }`,
    });
  }
}
