import { createServer, type Server, type Socket } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { Refusal } from '../common/protocol/refusal.ts';
import { getPeerCredentials } from '../os/ffi/descriptors.ts';
import type { PinnedBuild } from './pin-build.ts';
import { reloadSettings } from './reload.ts';
import { RequestHandler } from './request-handler.ts';
import { BufferQuota } from './rpc/buffer-quota.ts';
import { Connection, type UserQuota } from './rpc/connection.ts';
import { listenOnSocket, listenOnGroupSocket } from './rpc/listen.ts';
import { createErrorResponse, serializeResponse } from './rpc/messages.ts';
import { Peer } from './rpc/peer.ts';
import type { DaemonServices } from './services.ts';

const STOP_SIGNALS = ['SIGINT', 'SIGTERM'] as const;
/** The grace period after which a stopping daemon cancels its running jobs. */
const SHUTDOWN_GRACE_MS = 5000;
const CLOSE_TIMEOUT_MS = 1000;
/** Applies to each uid except the daemon's, so that one user cannot exhaust the file descriptors. */
const MAX_CONNECTIONS_PER_UID = 256;
/** These two limits apply to the sum over all connections. */
const MAX_INCOMPLETE_BYTES = 2 ** 30;
const MAX_UNREAD_BYTES = 2 * 2 ** 30;

/** Manages the daemon's listening sockets, connections, signal handlers and shutdown. */
export class Daemon {
  isStopping = false;
  readonly build: PinnedBuild;
  readonly #services: DaemonServices;
  readonly #connections = new Map<Connection, Peer>();
  readonly #userQuotas = new Map<number, UserQuota>();
  readonly #bufferQuotas = {
    incompleteLines: new BufferQuota(MAX_INCOMPLETE_BYTES),
    unreadResponses: new BufferQuota(MAX_UNREAD_BYTES),
  };
  readonly #stopRequestResolvers = Promise.withResolvers<string>();
  readonly #stopResolvers = Promise.withResolvers<undefined>();
  readonly #graceController = new AbortController();
  readonly #idleTimer: NodeJS.Timeout | undefined;

  constructor(services: DaemonServices, build: PinnedBuild, shouldExitWhenIdle: boolean) {
    this.build = build;
    this.#services = services;
    const handleIdleTimeout = (): void => {
      if (this.#connections.size + services.sandboxes.size + services.runs.size === 0)
        this.#stopRequestResolvers.resolve('idle');
      else this.#idleTimer?.refresh();
    };
    this.#idleTimer = shouldExitWhenIdle ? setTimeout(handleIdleTimeout, services.settings.config.idleExit) : undefined;
  }

  /** Serves until stopped, and returns the reason. */
  async serveUntilStopped(): Promise<string> {
    const { log, daemonPaths, settings } = this.#services;
    const { sharedSocket } = settings.config;
    const onStop = (signal: string): void =>
      this.isStopping ? this.#graceController.abort() : this.#stopRequestResolvers.resolve(signal);
    // A reload logs and records its own failure.
    const onSighup = (): void => void reloadSettings(this.#services).catch(() => undefined);
    for (const signal of STOP_SIGNALS) process.on(signal, onStop);
    process.on('SIGHUP', onSighup);
    try {
      // The owner's socket comes last, because clients treat its existence as readiness.
      using _sharedListener =
        sharedSocket && (await listenOnGroupSocket(this.#createServer(), sharedSocket.path, sharedSocket.gid));
      using _ownerListener = await listenOnSocket(this.#createServer(), daemonPaths.socket);
      log.info({ socket: daemonPaths.socket }, 'listening');
      const reason = await this.#stopRequestResolvers.promise;
      log.info({ reason }, 'stopping');
      return reason;
    } finally {
      await this.#drainJobs();
      for (const signal of STOP_SIGNALS) process.off(signal, onStop);
      process.off('SIGHUP', onSighup);
    }
  }

  /** Resolves when all jobs have ended and the socket is removed. With `isImmediate`, jobs get no grace period. */
  requestStop(isImmediate: boolean): Promise<void> {
    if (isImmediate) this.#graceController.abort();
    this.#stopRequestResolvers.resolve(isImmediate ? 'asked to stop now' : 'asked');
    return this.#stopResolvers.promise;
  }

  /** Responds to pending `stop` requests, and closes all connections. */
  async closeConnections(): Promise<void> {
    this.#stopResolvers.resolve(undefined);
    for (const connection of this.#connections.keys()) connection.end();
    const deadline = performance.now() + CLOSE_TIMEOUT_MS;
    while (this.#connections.size > 0 && performance.now() < deadline) await sleep(2);
    for (const connection of this.#connections.keys()) connection.destroy();
  }

  async #drainJobs(): Promise<void> {
    this.isStopping = true;
    clearTimeout(this.#idleTimer);
    const gracePromise = sleep(SHUTDOWN_GRACE_MS, undefined, { signal: this.#graceController.signal });
    const endPromises = [...this.#services.runs].flatMap(([run, endPromise]) => (run.isBackground ? [] : endPromise));
    await Promise.race([Promise.allSettled(endPromises), gracePromise.catch(() => undefined)]);
    this.#graceController.abort();
    await this.#services[Symbol.asyncDispose]();
  }

  #createServer(): Server {
    const server = createServer({ allowHalfOpen: true }, (socket) => this.#acceptConnection(socket));
    return server.on('error', (error) => this.#services.log.error({ err: error }, 'accept() failed'));
  }

  #acceptConnection(socket: Socket): void {
    const peer = new Peer(getPeerCredentials(socket));
    const { uid } = peer;
    const uidPeers = peer.isDaemonUser ? [] : [...this.#connections.values()].filter((entry) => entry.uid === uid);
    if (uidPeers.length >= MAX_CONNECTIONS_PER_UID) {
      const refusal = new Refusal('BUSY', `uid ${uid} is at its limit of ${MAX_CONNECTIONS_PER_UID} connections.`);
      socket.on('error', () => undefined).write(serializeResponse(createErrorResponse(null, refusal), '\n'));
      socket.destroySoon();
      return;
    }
    const quota = this.#userQuotas.getOrInsert(uid, { uid, inFlightBytes: 0, ...this.#bufferQuotas });
    const createHandler = (connection: Connection) => new RequestHandler(this.#services, connection, peer, this);
    const connection = new Connection(socket, quota, createHandler);
    this.#connections.set(connection, peer);
    connection.closeSignal.addEventListener('abort', () => {
      this.#connections.delete(connection);
      this.#idleTimer?.refresh();
    });
  }
}
