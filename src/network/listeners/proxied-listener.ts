import { hash, randomBytes, timingSafeEqual } from 'node:crypto';
import { once } from 'node:events';
import type http from 'node:http';
import net from 'node:net';
import { isLoopback } from '../../policy/network/address-classes.ts';
import type { Destination, Target } from '../../policy/network/destination.ts';
import { canonicalizeHost, formatTarget, parseTarget } from '../../policy/network/destination.ts';
import type { ConnectionForwarder } from '../connection-forwarder.ts';
import type { Http1Relay } from '../http/http1.ts';
import { createHttpParser, respondAndClose } from '../http/http1-wire.ts';
import { resetSocket } from '../socket-reset.ts';
import type { Route } from '../upstream.ts';

/** A backend's interface for creating gateway listeners that its jobs can reach. */
export interface ListenerProvider {
  /** Returns the listen() options for a job's connections to 127.0.0.1:`dialledPort`. Port 0 means the proxy's port. */
  getListenOptions(dialledPort: number): Promise<{ fd: number } | { host: string; port: number }>;
  /** Called once the server for `dialledPort` listens on `boundPort`. */
  onListening?(dialledPort: number, boundPort: number): void;
  /** The sandbox's other names and addresses for its own loopback interface, which a job dials without the proxy. */
  readonly loopbackHosts?: readonly string[];
  /** True if a job has no loopback interface, so that it also uses the proxy for the host's loopback ports. */
  readonly isProxyOnly?: boolean;
}

/** Returns true if the entry is an unprivileged loopback port of the host, which a job dials without the proxy. */
export const isForwardedPort = ({ text, port }: Destination): boolean =>
  /^(?:127\.0\.0\.1|localhost):/.test(text) && typeof port === 'number' && port > 1023;

/** Since version 2, Yarn reads only its own variables. */
const PROXY_VARIABLES = [
  'HTTP_PROXY',
  'HTTPS_PROXY',
  'http_proxy',
  'https_proxy',
  'YARN_HTTP_PROXY',
  'YARN_HTTPS_PROXY',
];
const LOOPBACK_HOSTS = ['localhost', '127.0.0.1', '::1'];

const hashText = (text: string): Buffer => hash('sha256', text, 'buffer');

/** The listeners of a gateway that cannot be transparent: an HTTP proxy, and a port forward for each loopback entry. */
export class ProxiedListener {
  readonly #provider: ListenerProvider;
  readonly #forwarder: ConnectionForwarder;
  readonly #servers: net.Server[] = [];
  /** The proxy requires credentials, since other local processes can connect to its port. */
  readonly #credentials = `cordon:${randomBytes(24).toString('hex')}`;
  readonly #parser = createHttpParser();
  /** The relay of each connection's last origin, which the next request is likely to reuse. */
  readonly #relays = new WeakMap<net.Socket, { origin: string; relayPromise: Promise<Http1Relay> }>();

  constructor(provider: ListenerProvider, forwarder: ConnectionForwarder) {
    this.#provider = provider;
    this.#forwarder = forwarder;
    this.#parser.on('connect', (request, _socket, head) => void this.#handleConnect(request, head));
    this.#parser.on('request', (request, response) => {
      void this.#getRelay(request).then((relay) => relay?.forwardRequest(request, response));
    });
    this.#parser.on('upgrade', (request, _socket, head) => {
      void this.#getRelay(request).then((relay) => relay?.forwardUpgrade(request, head));
    });
  }

  /** Returns the proxy environment variables for the job. */
  async open(): Promise<Record<string, string>> {
    const { isProxyOnly, loopbackHosts = [] } = this.#provider;
    const { rules, tracker } = this.#forwarder;
    const forwardedEntries = isProxyOnly ? [] : rules.allow.filter(isForwardedPort);
    for (const [port, text] of new Map(forwardedEntries.map(({ text, port }) => [Number(port), text]))) {
      const target = { host: text.slice(0, text.indexOf(':')), port };
      await this.#startServer(port, (client) => {
        void this.#forwarder.acceptConnection(tracker.trackSocket(client), target);
      });
    }
    const { address, port } = await this.#startServer(0, (client) => this.#acceptProxyClient(client));
    const url = `http://${this.#credentials}@${formatTarget({ host: address, port })}`;
    const urlVariables = Object.fromEntries(PROXY_VARIABLES.map((name) => [name, url]));
    const NO_PROXY = [...new Set([...LOOPBACK_HOSTS, ...loopbackHosts])].join(',');
    return { ...urlVariables, NODE_USE_ENV_PROXY: '1', ...(!isProxyOnly && { NO_PROXY, no_proxy: NO_PROXY }) };
  }

  observeConnect(address: string, port: number): void {
    const host = canonicalizeHost(address);
    if (host === undefined || isLoopback(host) || host === '0.0.0.0' || host === '::') return;
    const { rules, tracker } = this.#forwarder;
    const decision = rules.checkTarget({ host, port });
    const hint = `${decision.hint} Under this backend a client must connect through the proxy in HTTPS_PROXY.`;
    tracker.reportDenial(formatTarget({ host, port }), decision.allowed ? { rule: 'the proxy', hint } : decision);
  }

  close(): Promise<void> {
    for (const server of this.#servers.splice(0)) server.close();
    return Promise.resolve();
  }

  async #startServer(port: number, onConnection: (client: net.Socket) => void): Promise<net.AddressInfo> {
    const listenOptions = await this.#provider.getListenOptions(port);
    const server = net.createServer({ allowHalfOpen: true, noDelay: true }, onConnection);
    await once(server.listen(listenOptions), 'listening');
    this.#servers.push(server.on('error', () => undefined));
    const address = server.address() as net.AddressInfo;
    this.#provider.onListening?.(port, address.port);
    return address;
  }

  #acceptProxyClient(client: net.Socket): void {
    const { tracker } = this.#forwarder;
    try {
      tracker.admitClient(tracker.trackSocket(client));
    } catch (error) {
      tracker.reportError({ host: client.localAddress ?? 'localhost', port: client.localPort ?? 0 }, error);
      resetSocket(client);
      return;
    }
    client.once('close', () => this.#closeRelay(client));
    this.#parser.emit('connection', client);
  }

  /** Returns `target`. Responds with 407 or 400 and returns undefined if the credentials or `target` are invalid. */
  #validateRequest({ headers, socket }: http.IncomingMessage, target: Target | undefined): Target | undefined {
    const encodedCredentials = headers['proxy-authorization']?.replace(/^basic +/i, '') ?? '';
    const credentials = Buffer.from(encodedCredentials, 'base64').toString();
    if (!timingSafeEqual(hashText(credentials), hashText(this.#credentials))) {
      const text = "Cordon's proxy requires the credentials in the job's HTTPS_PROXY.\n";
      respondAndClose(socket, { status: 407, text }, [['Proxy-Authenticate', 'Basic realm="cordon"']]);
      return undefined;
    }
    if (!target) respondAndClose(socket, { status: 400, text: 'The request target has no valid host.\n' });
    return target;
  }

  async #handleConnect(request: http.IncomingMessage, head: Buffer): Promise<void> {
    const client = request.socket;
    const target = this.#validateRequest(request, parseTarget(request.url ?? '', 443));
    if (!target) return;
    client.pause().unshift(head);
    try {
      const route = await this.#forwarder.resolveRoute(target);
      client.write('HTTP/1.1 200 Connection established\r\n\r\n');
      await this.#forwarder.forwardConnection(client, route);
    } catch (error) {
      respondAndClose(client, this.#forwarder.tracker.reportError(target, error));
    }
  }

  async #getRelay(request: http.IncomingMessage): Promise<Http1Relay | undefined> {
    const client = request.socket;
    const [, scheme = '', authority = '', path = ''] =
      /^((?:http|ws)s?):\/\/([^/?]*)\/?(.*)$/.exec(request.url ?? '') ?? [];
    const isSecure = scheme.endsWith('ps') || scheme === 'wss';
    const target = this.#validateRequest(request, parseTarget(authority, isSecure ? 443 : 80));
    if (!target) return undefined;
    request.url = `/${path}`;
    const origin = `${scheme} ${formatTarget(target)}`;
    if (this.#relays.get(client)?.origin !== origin) {
      this.#closeRelay(client);
      const createRelay = (route: Route): Http1Relay => this.#forwarder.createRelay(route, isSecure);
      this.#relays.set(client, { origin, relayPromise: this.#forwarder.resolveRoute(target).then(createRelay) });
    }
    try {
      const relay = await this.#relays.get(client)?.relayPromise;
      return client.destroyed ? undefined : relay;
    } catch (error) {
      respondAndClose(client, this.#forwarder.tracker.reportError(target, error));
      return undefined;
    }
  }

  #closeRelay(client: net.Socket): void {
    const relayPromise = this.#relays.get(client)?.relayPromise;
    relayPromise?.then((relay) => relay.close()).catch(() => undefined);
  }
}
