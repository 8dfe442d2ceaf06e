import type net from 'node:net';
import tls from 'node:tls';
import { isLoopback } from '../policy/network/address-classes.ts';
import type { Target } from '../policy/network/destination.ts';
import { type NetworkRules, WEB_PORTS } from '../policy/network/rules.ts';
import type { ConnectionTracker } from './connection-tracker.ts';
import type { RelayContext } from './http/exchange.ts';
import { Http1Relay } from './http/http1.ts';
import { respondAndClose } from './http/http1-wire.ts';
import { relayHttp2 } from './http/http2.ts';
import { checkHostName, hasHostName, RequestChecker, createProtocolError } from './http/request-checker.ts';
import type { SecretBindings } from './http/secret-injector.ts';
import { type DetectedProtocol, detectProtocol } from './protocol-sniffer.ts';
import { resetSocket } from './socket-reset.ts';
import { Splice } from './splice.ts';
import type { CertificateAuthority } from './tls/certificate-authority.ts';
import type { Route, Upstream } from './upstream.ts';

export interface ForwarderOptions {
  readonly rules: NetworkRules;
  readonly secretBindings: SecretBindings;
  readonly tracker: ConnectionTracker;
  readonly upstream: Upstream;
  readonly loadAuthority: () => Promise<CertificateAuthority>;
}

function checkProtocol(target: Target, protocol: DetectedProtocol, isHttpOrTlsOnly: boolean): void {
  if (protocol.kind === 'malformed' || (isHttpOrTlsOnly && protocol.kind === 'other')) {
    throw createProtocolError(target, 'neither HTTP nor a well-formed TLS ClientHello');
  }
  // SNI is never sent to an IP address, and some clients omit it on ports other than WEB_PORTS.
  if (protocol.kind === 'tls' && (protocol.serverName !== undefined || (isHttpOrTlsOnly && hasHostName(target)))) {
    checkHostName(target, 'TLS server name', [protocol.serverName]);
  }
}

/** Forwards a job's connections to their servers. Parses HTTP or TLS only to check a host name or inject a secret. */
export class ConnectionForwarder {
  readonly rules: NetworkRules;
  readonly tracker: ConnectionTracker;
  readonly #options: ForwarderOptions;

  constructor(options: ForwarderOptions) {
    this.rules = options.rules;
    this.tracker = options.tracker;
    this.#options = options;
  }

  /** Throws DeniedError if the rules forbid `target`. */
  resolveRoute(target: Target): Promise<Route> {
    return this.#options.upstream.resolveRoute(this.rules, target);
  }

  /** Forwards `client` without a proxy handshake, so a denial is signalled with a TCP RST. Never rejects. */
  async acceptConnection(client: net.Socket, dialledTarget: Target, target = dialledTarget): Promise<void> {
    try {
      this.tracker.admitClient(client);
      await this.forwardConnection(client, await this.resolveRoute(target));
    } catch (error) {
      this.tracker.reportError(dialledTarget, error);
      resetSocket(client);
    }
  }

  /** Creates a relay to `route` for requests that ProxiedListener has already parsed. */
  createRelay(route: Route, isSecure: boolean): Http1Relay {
    const { tracker, secretBindings } = this.#options;
    const countRequest = (): void => tracker.countRequest();
    return this.#createHttp1Relay(route, { target: route.target, isSecure, tracker, secretBindings, countRequest });
  }

  /** Never rejects: a failure is reported to the tracker and closes `client`. */
  async forwardConnection(client: net.Socket, route: Route): Promise<void> {
    const { target } = route;
    const { upstream, tracker, secretBindings } = this.#options;
    const secretHosts = secretBindings.findHostEntries(target);
    const hasSecret = secretHosts.length > 0;
    const isInspected = hasSecret || hasHostName(target);
    const isHttpOrTlsOnly =
      (isInspected && WEB_PORTS.includes(target.port)) ||
      secretHosts.some(({ port }) => port === target.port || isLoopback(target.host));
    const splice = new Splice(client, tracker, (error) => tracker.reportError(target, error));
    const dialServer = async () => splice.attachServer(await upstream.dialTcp(route, tracker, splice.onread));
    let protocol: DetectedProtocol = { kind: 'other' };
    try {
      const countRequest = tracker.countConnection();
      // In other protocols, such as SSH, SMTP and MySQL, the server may send first.
      if (!isHttpOrTlsOnly) await dialServer();
      if (isInspected)
        protocol = await detectProtocol(client, isHttpOrTlsOnly, isHttpOrTlsOnly ? undefined : splice.serverActivity);
      if (isHttpOrTlsOnly && protocol.kind === 'empty') return void client.destroy();
      checkProtocol(target, protocol, isHttpOrTlsOnly);
      const needsParsing = protocol.kind === 'http2' || (hasSecret && ['tls', 'http'].includes(protocol.kind));
      if (!needsParsing) {
        if (isHttpOrTlsOnly) await dialServer();
        const requestChecker = protocol.kind === 'http' ? new RequestChecker(target, countRequest) : undefined;
        if ((await splice.forwardToServer(requestChecker)) === 'ended') return;
      }
      splice.detachServer();
      const context = { target, isSecure: protocol.kind === 'tls', tracker, secretBindings, countRequest };
      if (protocol.kind === 'tls') await this.#terminateTls(client, route, context, protocol.protocols);
      else if (protocol.kind === 'http') this.#createHttp1Relay(route, context).serveConnection(client);
      else relayHttp2(context, client, await upstream.dialTcp(route, tracker));
    } catch (error) {
      splice.detachServer();
      const response = tracker.reportError(target, error);
      // If server data was already forwarded, an error response could be interleaved with the server's response.
      if (protocol.kind === 'http' && !splice.hasServerData) respondAndClose(client, response);
      else resetSocket(client);
    }
  }

  /** The relay uses `initialSocket`, if it is still open, before it dials a new connection. */
  #createHttp1Relay(route: Route, context: RelayContext, initialSocket?: net.Socket): Http1Relay {
    const { upstream, tracker } = this.#options;
    const unusedSockets = initialSocket ? [initialSocket] : [];
    return new Http1Relay(context, async () => {
      const socket = unusedSockets.pop();
      if (socket?.writable && !socket.readableEnded) return socket;
      socket?.destroy();
      return context.isSecure ? upstream.dialTls(route, tracker, ['http/1.1']) : upstream.dialTcp(route, tracker);
    });
  }

  async #terminateTls(client: net.Socket, route: Route, context: RelayContext, alpn: readonly string[]): Promise<void> {
    const { upstream, tracker, loadAuthority } = this.#options;
    const secureContext = await (await loadAuthority()).getSecureContext(route.target.host);
    // The client is offered only the ALPN protocol that the server selects, so no version translation is needed.
    const clientOffer = ['h2', 'http/1.1'].filter((protocol) => alpn.includes(protocol));
    const server = await upstream.dialTls(route, tracker, clientOffer.length > 0 ? clientOffer : ['http/1.1']);
    if (client.destroyed) return void server.destroy();
    const serverProtocol = server.alpnProtocol === 'h2' ? 'h2' : 'http/1.1';
    const ALPNProtocols = clientOffer.filter((candidate) => candidate === serverProtocol);
    const tlsClient = tracker.trackSocket(new tls.TLSSocket(client, { isServer: true, secureContext, ALPNProtocols }));
    const abortHandshake = (): void => void tlsClient.destroy();
    tlsClient.once('end', abortHandshake).once('close', () => server.destroy());
    tlsClient.once('secure', () => {
      tlsClient.off('end', abortHandshake);
      if (serverProtocol === 'http/1.1') this.#createHttp1Relay(route, context, server).serveConnection(tlsClient);
      // Only tls.Server clears `secureConnecting`, and an HTTP/2 session does not start while it is true.
      else relayHttp2(context, Object.assign(tlsClient, { secureConnecting: false }), server);
    });
  }
}
