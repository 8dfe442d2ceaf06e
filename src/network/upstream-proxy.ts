import http from 'node:http';
import https from 'node:https';
import net from 'node:net';
import { unescape } from 'node:querystring';
import { Refusal } from '../common/protocol/refusal.ts';
import { isLoopback } from '../policy/network/address-classes.ts';
import type { Destination, Target } from '../policy/network/destination.ts';
import { canonicalizeHost, formatTarget, matchesDestination, parseDestination } from '../policy/network/destination.ts';
import { destinationSchema, type NetworkConfig } from '../policy/network/schema.ts';
import { type ConnectionTracker, DeniedError } from './connection-tracker.ts';
import type { TrustStore } from './tls/trust-store.ts';

export const DIAL_TIMEOUT_MS = 30_000;
/** A name can have any number of addresses, and each attempt can take up to DIAL_TIMEOUT_MS. */
const MAX_CONNECT_ATTEMPTS = 3;

/** A NO_PROXY name also matches its subdomains. Other tools share the variable, so unparsable entries are ignored. */
const parseNoProxy = (env: NodeJS.ProcessEnv): string[] =>
  (env.no_proxy || env.NO_PROXY || '')
    .split(/[\s,]+/)
    .map((entry) => entry.replace(/^\*?\./, ''))
    .flatMap((host) => destinationSchema.safeParse(`*.${host}`).data ?? destinationSchema.safeParse(host).data ?? []);

export const createUncheckedAddressError = (cause: string): DeniedError =>
  new DeniedError({
    rule: 'guard: checked addresses only',
    hint: `${cause}. To let the proxy resolve host names without address checks, set in the daemon's configuration: network: { proxyResolves: true }`,
  });

/** The HTTP proxy for the daemon's outbound connections. */
export class UpstreamProxy {
  readonly resolvesNames: boolean;
  readonly #url: URL;
  readonly #noProxyEntries: readonly Destination[];
  readonly #trustStore: TrustStore;

  private constructor(url: URL, config: NetworkConfig, env: NodeJS.ProcessEnv, trustStore: TrustStore) {
    this.resolvesNames = config.proxyResolves;
    this.#url = url;
    this.#noProxyEntries = (config.noProxy ?? parseNoProxy(env)).map(parseDestination);
    this.#trustStore = trustStore;
  }

  static fromConfig(config: NetworkConfig, env: NodeJS.ProcessEnv, trustStore: TrustStore): UpstreamProxy | undefined {
    const urlText = config.proxy ?? (env.https_proxy || env.HTTPS_PROXY);
    if (!urlText) return undefined;
    const url = URL.parse(urlText.includes('://') ? urlText : `http://${urlText}`);
    if (url && /^https?:$/.test(url.protocol)) return new UpstreamProxy(url, config, env, trustStore);
    // The URL may contain a password, so the message omits it.
    throw new Refusal('INVALID_REQUEST', 'HTTPS_PROXY is not an http or https URL. Correct it, or set network.proxy.');
  }

  shouldProxy({ host, port }: Target, addresses: readonly string[]): boolean {
    const candidateHosts = [host, ...addresses];
    const isExempt = this.#noProxyEntries.some((entry) => matchesDestination(entry, candidateHosts, port));
    return !isExempt && !candidateHosts.some(isLoopback);
  }

  /** Sends CONNECT for each of `addresses` in order, or for `target.host` if there are none. The socket is paused. */
  async openTunnel(target: Target, addresses: readonly string[], tracker: ConnectionTracker) {
    // IPv4 addresses are tried first, since many proxies do not support IPv6.
    const sortedAddresses = addresses.toSorted((a, b) => net.isIP(a) - net.isIP(b)).slice(0, MAX_CONNECT_ATTEMPTS);
    let status = 0;
    for (const address of sortedAddresses.length > 0 ? sortedAddresses : [null]) {
      const response = await this.#sendConnect(formatTarget({ ...target, host: address ?? target.host }), tracker);
      if (response.status === 200) return { socket: response.socket, address };
      response.socket.destroy();
      status = response.status;
    }
    if (status === 403 && sortedAddresses.length > 0 && !this.resolvesNames && !net.isIP(target.host)) {
      throw createUncheckedAddressError(`The upstream proxy refused the address of ${target.host}`);
    }
    throw new Error(`the upstream proxy responded with status ${status}`);
  }

  async #sendConnect(path: string, tracker: ConnectionTracker): Promise<{ status: number; socket: net.Socket }> {
    const { username, password, hostname, protocol, origin } = this.#url;
    const headers: http.OutgoingHttpHeaders = { host: path };
    if (username || password) {
      headers['proxy-authorization'] = `Basic ${Buffer.from(unescape(`${username}:${password}`)).toString('base64')}`;
    }
    const options = { method: 'CONNECT', path, headers, agent: false, timeout: DIAL_TIMEOUT_MS };
    const servername = net.isIP(canonicalizeHost(hostname) ?? '') ? '' : hostname;
    const secureContext = protocol === 'https:' ? await this.#trustStore.getSecureContext() : undefined;
    const tlsOptions = { servername, secureContext, rejectUnauthorized: true };
    const request = (secureContext ? https : http).request(origin, { ...options, ...tlsOptions });
    return new Promise((resolve, reject) => {
      request.on('socket', (socket) => tracker.trackSocket(socket)).on('error', reject);
      request.on('timeout', () => request.destroy(new Error(`upstream proxy timeout after ${DIAL_TIMEOUT_MS} ms`)));
      request.on('connect', ({ statusCode = 0 }, socket, head) => {
        socket.allowHalfOpen = true;
        socket.setTimeout(0).setNoDelay().pause().unshift(head);
        resolve({ status: statusCode, socket });
      });
      request.end();
    });
  }
}
