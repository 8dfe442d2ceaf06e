import dgram from 'node:dgram';
import { once } from 'node:events';
import { closeSync } from 'node:fs';
import net from 'node:net';
import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import ipaddr from 'ipaddr.js';
import { getErrorMessage, Refusal } from '../../common/protocol/refusal.ts';
import { bindSocket, enableOption, SOCK_DGRAM, SOCK_STREAM, type SocketOption } from '../../os/ffi/sockets.ts';
import { type AddressRange, createRange } from '../../policy/network/destination.ts';
import { addTproxyRule, getAddressFamily, type NetworkNamespace } from './netlink.ts';

/** The port that accepts redirected connections. It is privileged, so no job can bind it. */
const REDIRECT_PORT = 1;
/** Reserved for the job's servers, and excluded from every redirected range. */
const JOB_LOOPBACK_RANGE = { ipv4: createRange('127.0.0.0', 9), ipv6: createRange('::1') };
export const WILDCARD_ADDRESS = { ipv4: '0.0.0.0', ipv6: '::' };
const REDIRECT_ADDRESS = { ipv4: '127.0.0.1', ipv6: '::1' };

/** The daemon's sockets inside one sandbox's network namespace. */
export class NamespaceSockets {
  readonly #namespace: NetworkNamespace;
  readonly #onConnection: (client: net.Socket) => void;
  readonly #servers = new Map<string, net.Server>();
  readonly #udpSockets: dgram.Socket[] = [];
  #acceptedCount = 0;
  #isClosed = false;

  constructor(namespace: NetworkNamespace, onConnection: (client: net.Socket) => void) {
    this.#namespace = namespace;
    this.#onConnection = onConnection;
  }

  async bindUdp(address: string, port: number): Promise<dgram.Socket> {
    const fd = await this.#bindSocket(SOCK_DGRAM, address, port, []);
    // A send error affects only the client of that datagram.
    const socket = dgram.createSocket('udp4').on('error', () => undefined);
    this.#udpSockets.push(socket);
    socket.bind({ fd });
    return socket;
  }

  /** Does nothing if `port` already has a listener on `address` or on the wildcard address. */
  async listenTcp(address: string, port: number, ...extraOptions: SocketOption[]): Promise<void> {
    const kind = ipaddr.parse(address).kind();
    if ([address, WILDCARD_ADDRESS[kind]].some((candidate) => this.#servers.has(`${candidate} ${port}`))) return;
    const options: SocketOption[] = kind === 'ipv6' ? ['IPV6_V6ONLY', ...extraOptions] : extraOptions;
    const fd = await this.#bindSocket(SOCK_STREAM, address, port, ['SO_REUSEADDR', 'IP_FREEBIND', ...options]);
    const server = net.createServer({ allowHalfOpen: true, noDelay: true }, this.#onConnection);
    server.on('connection', () => this.#acceptedCount++);
    this.#servers.set(`${address} ${port}`, server);
    server.on('error', () => undefined).listen({ fd });
    if (server.listening) return;
    this.#servers.delete(`${address} ${port}`);
    await once(server, 'listening');
  }

  /** Accepts connections to every port of `range` without binding those ports, so the job can still use them. */
  async redirectRange(range: AddressRange): Promise<void> {
    const kind = range.first.kind();
    const address = REDIRECT_ADDRESS[kind];
    try {
      await this.listenTcp(address, REDIRECT_PORT, 'IP_TRANSPARENT');
      const listener = { address: ipaddr.parse(address), port: REDIRECT_PORT };
      await addTproxyRule(this.#namespace, range, JOB_LOOPBACK_RANGE[kind], listener);
    } catch (error) {
      const cause = `needs the kernel's nf_tables and nft_tproxy modules (${getErrorMessage(error)})`;
      throw new Refusal('UNENFORCEABLE', `A network.allow entry with the port * ${cause}. List the ports instead.`);
    }
  }

  /** Closes the listener on `address` and `port`. Accepted connections stay open. */
  stopListening(address: string, port: number): void {
    this.#servers.get(`${address} ${port}`)?.close();
    this.#servers.delete(`${address} ${port}`);
  }

  /** Drains the accept backlogs first, since connect() has already succeeded for those connections. */
  async close(): Promise<void> {
    this.#isClosed = true;
    for (const socket of this.#udpSockets.splice(0)) socket.close();
    for (let previousCount = -1; this.#servers.size > 0 && previousCount !== this.#acceptedCount;) {
      previousCount = this.#acceptedCount;
      // The event loop polls between two immediates, and accepts one connection per listener.
      await yieldToEventLoop();
      await yieldToEventLoop();
    }
    for (const server of this.#servers.values()) server.close();
    this.#servers.clear();
  }

  async #bindSocket(type: number, host: string, port: number, options: readonly SocketOption[]): Promise<number> {
    const address = ipaddr.parse(host);
    const fd = await this.#namespace.createSocket(getAddressFamily(address), type, 0);
    try {
      if (this.#isClosed) throw new Error(`cannot bind ${host} port ${port}: the gateway is closed`);
      for (const option of options) enableOption(fd, option);
      bindSocket(fd, address.toByteArray(), port);
      return fd;
    } catch (error) {
      closeSync(fd);
      throw error;
    }
  }
}
