import { once } from 'node:events';
import { type AddressInfo, createServer, isIPv6, type Server, Socket, type SocketConstructorOpts } from 'node:net';
import { getErrorCode, getErrorMessage, Refusal } from '../../common/protocol/refusal.ts';
import type { ExposedPort } from '../../common/protocol/results.ts';
import { respondAndClose } from '../../network/http/http1-wire.ts';
import { getPeerUid } from '../../network/listeners/netlink.ts';
import { resetSocket } from '../../network/socket-reset.ts';
import { AF_INET, AF_INET6, SOCK_STREAM } from '../../os/ffi/sockets.ts';
import type { Sandbox } from '../../sandbox/sandbox.ts';
import { ForbiddenHostError, HostFilter } from './host-filter.ts';

const LOOPBACK_HOST = '127.0.0.1';
const MAX_PORTS = 64;
const MAX_CONNECTIONS = 512;
const REFUSAL_TEXT =
  'Refused by Cordon: an exposed port accepts only well-formed HTTP requests whose Host is localhost or a loopback address.\n';

export interface PortRefusal {
  readonly reason: 'uid' | 'unidentified' | 'host' | 'malformed' | 'limit';
  readonly uid?: number;
  readonly host?: string;
}

/** Receives the audit events of one exposed port. */
export interface PortRecorder {
  /** If this method throws, the connection is not forwarded. */
  recordConnection(uid: number): void;
  recordRefusal(refusal: PortRefusal): void;
  flush(): void;
}

interface PortListener {
  readonly port: number;
  /** The only user whose connections are accepted. */
  readonly uid: number;
  readonly server: Server;
  readonly sockets: Set<Socket>;
  readonly recorder: PortRecorder;
}

/** Forwards ports on the host's loopback interface to servers in a sandbox. Each port accepts one uid. */
export class PortForwarder {
  readonly #sandbox: Sandbox;
  readonly #listeners = new Map<number, PortListener>();

  constructor(sandbox: Sandbox) {
    this.#sandbox = sandbox;
  }

  listPorts(): ExposedPort[] {
    return [...this.#listeners].flatMap(([port, { server }]) =>
      server.listening ? [{ port, host: LOOPBACK_HOST, hostPort: (server.address() as AddressInfo).port }] : [],
    );
  }

  /** Accepts connections from `uid` only. If `hostPort` is 0, the kernel assigns an ephemeral port. */
  async exposePort(port: number, uid: number, recorder: PortRecorder, hostPort = 0): Promise<ExposedPort> {
    const { expose } = this.#sandbox.plan.policy;
    if (!expose.includes(port) && !expose.includes('*')) {
      const message = `Port ${port} may not be exposed. To allow it, add to the policy: network: { expose: [${port}] }`;
      throw new Refusal('FORBIDDEN', message, { rule: 'network.expose' });
    }
    const existingPort = this.listPorts().find((entry) => entry.port === port);
    if (existingPort && this.#listeners.get(port)?.uid === uid && [0, existingPort.hostPort].includes(hostPort))
      return existingPort;
    if (this.#listeners.has(port))
      throw new Refusal('INVALID_REQUEST', `Port ${port} is already exposed. Call ports.close first.`);
    if (this.#listeners.size >= MAX_PORTS)
      throw new Refusal('BUSY', `A sandbox may expose at most ${MAX_PORTS} ports.`);

    const server = createServer({ allowHalfOpen: true, noDelay: true });
    const listener = { port, uid, server, sockets: new Set<Socket>(), recorder };
    server.maxConnections = MAX_CONNECTIONS;
    server.on('connection', (client) => void this.#forwardConnection(client, listener));
    server.on('drop', () => recorder.recordRefusal({ reason: 'limit' }));
    this.#listeners.set(port, listener);
    try {
      await once(server.listen(hostPort, LOOPBACK_HOST), 'listening');
    } catch (error) {
      this.#listeners.delete(port);
      const code = getErrorCode(error) === 'EADDRINUSE' ? 'BUSY' : 'FORBIDDEN';
      throw new Refusal(code, `Cannot listen on host port ${hostPort}: ${getErrorMessage(error)}`);
    }
    server.on('error', () => undefined);
    return { port, host: LOOPBACK_HOST, hostPort: (server.address() as AddressInfo).port };
  }

  closePort(port: number): void {
    const listener = this.#listeners.get(port);
    if (!listener) throw new Refusal('NOT_FOUND', `Port ${port} is not exposed.`);
    this.#listeners.delete(port);
    listener.server.close();
    for (const socket of listener.sockets) socket.destroy();
    listener.recorder.flush();
  }

  closeAllPorts(): void {
    for (const port of this.#listeners.keys()) this.closePort(port);
  }

  async #dialServer(host: string, port: number): Promise<Socket> {
    const fd = await this.#sandbox.launcher.createSocket(isIPv6(host) ? AF_INET6 : AF_INET, SOCK_STREAM, 0);
    const socket = new Socket({ fd, allowHalfOpen: true, manualStart: true } as SocketConstructorOpts);
    await once(socket.connect({ host, port }), 'connect');
    return socket.setNoDelay();
  }

  async #forwardConnection(client: Socket, { port, uid, sockets, recorder }: PortListener): Promise<void> {
    const trackSocket = (socket: Socket): void => void sockets.add(socket.on('close', () => sockets.delete(socket)));
    trackSocket(client.on('error', () => undefined));
    try {
      const peerUid = getPeerUid(client);
      if (peerUid !== uid) {
        recorder.recordRefusal({ reason: peerUid === undefined ? 'unidentified' : 'uid', uid: peerUid });
        resetSocket(client);
        return;
      }
      recorder.recordConnection(uid);
      // A server that listens on "localhost" may be bound to either 127.0.0.1 or ::1.
      const [ipv4Host, ipv6Host] = this.#sandbox.instance.loopbackAddresses ?? [LOOPBACK_HOST, '::1'];
      const upstream = await this.#dialServer(ipv4Host, port).catch(() => this.#dialServer(ipv6Host, port));
      trackSocket(upstream.on('error', () => client.destroy()));
      if (client.destroyed) return void upstream.destroy();
      const filter = new HostFilter({ host: LOOPBACK_HOST, port }).on('error', (error) => {
        const host = error instanceof ForbiddenHostError ? error.host : undefined;
        recorder.recordRefusal({ reason: host === undefined ? 'malformed' : 'host', uid, host });
        upstream.unpipe(client).destroy();
        // Once the server has sent data, a 403 response could be interleaved with the server's response.
        if (upstream.bytesRead > 0) resetSocket(client);
        else respondAndClose(client.unpipe(filter), { status: 403, text: REFUSAL_TEXT });
      });
      // Ends the filter instead of `upstream`, so that the filter flushes its buffer.
      client.on('close', () => filter.end());
      filter.on('end', () =>
        client.destroyed ? upstream.destroySoon() : client.on('close', () => upstream.destroySoon()),
      );
      client.pipe(filter).pipe(upstream).pipe(client);
    } catch {
      resetSocket(client);
    }
  }
}
