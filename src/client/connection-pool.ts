import { resolve } from 'node:path';
import { resolveDaemonPaths } from '../common/daemon-paths.ts';
import type { Method, Params } from '../common/protocol/requests.ts';
import type { Results } from '../common/protocol/responses.ts';
import { PROTOCOL_VERSION } from '../common/protocol/wire.ts';
import type { Connection } from './connection.ts';
import { DaemonError, UndeliveredRequestError } from './daemon-error.ts';
import { dialDaemon, sendHello } from './dial.ts';

export interface ConnectOptions {
  /** Default: CORDON_SOCKET, else the XDG location. */
  socket?: string;
  /** Starts a daemon if none is listening. Default: true. */
  autostart?: boolean;
  /** The configuration file of a daemon that this client starts. */
  config?: string;
  /** Authenticates as this token's principal. Default: CORDON_TOKEN. */
  token?: string;
  /** The W3C `traceparent` of requests that specify none. Default: TRACEPARENT. */
  traceparent?: string;
}

type ConnectionOperation<T> = (connection: Connection) => Promise<T>;

/**
 * A client's connections to its daemon. Ordinary requests share one connection, which is reopened if it is lost. A
 * streaming request gets a dedicated one, since other responses would queue behind its data.
 */
export class ConnectionPool {
  readonly #options: ConnectOptions & { socket: string };
  readonly #connections = new Set<Connection>();
  #sharedConnection: Connection | undefined;
  #pendingDial: Promise<Connection> | undefined;
  #closeError: DaemonError | undefined;

  constructor({ socket, autostart = true, config, token, traceparent }: ConnectOptions) {
    const socketPath = socket ? resolve(socket) : resolveDaemonPaths().socket;
    this.#options = { socket: socketPath, autostart, config: config && resolve(config), token, traceparent };
  }

  call<M extends Method>(method: M, params: Params<M>): Promise<Results[M]> {
    return this.withSharedConnection((connection) => connection.call(method, params));
  }

  /** Runs `operation` on the shared connection. Retries once on a new connection if its request was not delivered. */
  async withSharedConnection<T>(operation: ConnectionOperation<T>): Promise<T> {
    try {
      const connection = this.#sharedConnection?.isOpen ? this.#sharedConnection : await this.#reopenSharedConnection();
      return await operation(connection);
    } catch (error) {
      if (!(error instanceof UndeliveredRequestError)) throw error;
      return operation(await this.#reopenSharedConnection());
    }
  }

  /** Runs `operation` on a dedicated connection, without a retry. */
  async withDedicatedConnection<T>(operation: ConnectionOperation<T>): Promise<T> {
    const connection = (await this.#acquireIdleConnection()) ?? (await this.#openConnection());
    try {
      return await operation(connection);
    } finally {
      connection.resume();
      if (connection.isOpen && !this.#sharedConnection?.isOpen && !this.#pendingDial)
        this.#sharedConnection = connection;
      else connection.close();
    }
  }

  close(): void {
    this.#closeError = new DaemonError('CONNECTION_LOST', 'the client was closed');
    for (const connection of this.#connections) connection.close(this.#closeError);
  }

  /** Removes the shared connection from the pool if it is idle. A `version` request verifies that it is still alive. */
  async #acquireIdleConnection(): Promise<Connection | undefined> {
    const connection = this.#sharedConnection;
    if (!connection?.isIdle) return undefined;
    this.#sharedConnection = undefined;
    return connection.call('version', {}).then(
      () => connection,
      () => undefined,
    );
  }

  #reopenSharedConnection(): Promise<Connection> {
    return (this.#pendingDial ??= this.#openConnection()
      .then((connection) => (this.#sharedConnection = connection))
      .finally(() => (this.#pendingDial = undefined)));
  }

  async #openConnection(): Promise<Connection> {
    const { socket, autostart, config, token, traceparent } = this.#options;
    this.#throwIfClosed();
    let handshake = await dialDaemon(socket);
    if (autostart) handshake ??= await (await import('./autostart.ts')).autostartDaemon(socket, config);
    if (!handshake) throw new DaemonError('NO_DAEMON', `no daemon is running at ${socket}`);
    const { connection, version } = handshake;
    if (version.protocol !== PROTOCOL_VERSION) {
      connection.close();
      throw new DaemonError(
        'PROTOCOL_MISMATCH',
        `the daemon at ${socket} (Cordon ${version.daemon}) uses protocol ${version.protocol}, and this client ` +
          `uses ${PROTOCOL_VERSION}. Run "cordon stop", then try again.`,
      );
    }
    await sendHello(connection, token, traceparent);
    for (const poolMember of this.#connections) if (!poolMember.isOpen) this.#connections.delete(poolMember);
    this.#connections.add(connection);
    if (this.#closeError) this.close();
    this.#throwIfClosed();
    return connection;
  }

  #throwIfClosed(): void {
    if (this.#closeError) throw this.#closeError;
  }
}
