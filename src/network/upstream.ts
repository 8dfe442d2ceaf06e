import { lookup } from 'node:dns/promises';
import net from 'node:net';
import tls from 'node:tls';
import { LRUCache } from 'lru-cache';
import { getErrorMessage } from '../common/protocol/refusal.ts';
import { canonicalizeHost, LOCALHOST_ADDRESSES, formatTarget, type Target } from '../policy/network/destination.ts';
import type { NetworkRules } from '../policy/network/rules.ts';
import type { NetworkConfig } from '../policy/network/schema.ts';
import { type ConnectionTracker, DeniedError } from './connection-tracker.ts';
import type { TrustStore } from './tls/trust-store.ts';
import { DIAL_TIMEOUT_MS, createUncheckedAddressError, UpstreamProxy } from './upstream-proxy.ts';

export type Resolver = (name: string) => Promise<readonly string[]>;

/** A target that has passed the rules and the address guard. Only a Route is ever dialled. */
export interface Route {
  readonly target: Target;
  /** Empty only if the proxy resolves the host name. */
  readonly addresses: readonly string[];
  readonly proxy: UpstreamProxy | undefined;
}

const DNS_CACHE_OPTIONS = { max: 1024, ttl: 10_000 };

export const lookUpAddresses: Resolver = async (name) =>
  (await lookup(name, { all: true })).map(({ address }) => address);

/** Resolves when `socket` emits `event`. Rejects if it fails or closes first, or is destroyed after DIAL_TIMEOUT_MS. */
async function waitForSocketEvent<T extends net.Socket>(socket: T, event: string): Promise<T> {
  const onTimeout = (): void => void socket.destroy(new Error(`the connection timed out after ${DIAL_TIMEOUT_MS} ms`));
  using _timer = setTimeout(onTimeout, DIAL_TIMEOUT_MS).unref();
  return await new Promise((resolve, reject) => {
    socket.once('error', (error) => reject(error instanceof AggregateError ? (error.errors[0] as Error) : error));
    socket.once('close', () => reject(new Error(`the socket closed before its ${event} event`)));
    socket.once(event, () => resolve(socket));
  });
}

/** Resolves targets and opens the daemon's outbound connections. */
export class Upstream {
  readonly #staticHosts: ReadonlyMap<string | undefined, readonly string[]>;
  readonly #proxy: UpstreamProxy | undefined;
  readonly #resolver: Resolver;
  readonly #trustStore: TrustStore;
  readonly #dnsCache = new LRUCache<string, Promise<readonly string[]>>(DNS_CACHE_OPTIONS);

  constructor(config: NetworkConfig, env: NodeJS.ProcessEnv, resolver: Resolver, trustStore: TrustStore) {
    const hosts = Object.entries({ localhost: LOCALHOST_ADDRESSES, ...config.hosts });
    this.#staticHosts = new Map(hosts.map(([name, addresses]) => [canonicalizeHost(name), addresses]));
    this.#proxy = UpstreamProxy.fromConfig(config, env, trustStore);
    this.#resolver = resolver;
    this.#trustStore = trustStore;
  }

  /** Throws DeniedError. A host name that `rules` deny is never sent to the resolver. */
  async resolveRoute(rules: NetworkRules, target: Target): Promise<Route> {
    const decision = rules.checkTarget(target);
    if (!decision.allowed) throw new DeniedError(decision);
    const rawAddresses = await this.#resolveHost(target.host).catch((error: unknown) => {
      if (this.#selectProxy(target, [])) return [];
      throw error;
    });
    const resolvedAddresses = rawAddresses.flatMap((rawAddress) => canonicalizeHost(rawAddress) ?? []);
    const decisions = resolvedAddresses.map((address) => rules.checkResolvedAddress(target, address));
    const addresses = resolvedAddresses.filter((_, index) => decisions[index]?.allowed);
    const proxy = this.#selectProxy(target, addresses);
    const proxyResolvesName =
      proxy?.resolvesNames === true && !this.#staticHosts.get(target.host)?.length && !net.isIP(target.host);
    // A proxy that resolves the name may use any of its addresses, so all of them must be allowed.
    const denial = decisions.find(({ allowed }) => !allowed);
    if (denial && (proxyResolvesName || addresses.length === 0)) throw new DeniedError(denial);
    if (proxyResolvesName) return { target, addresses: [], proxy };
    if (addresses.length > 0) return { target, addresses, proxy };
    if (!proxy) throw new Error(`${target.host} resolved to no addresses`);
    // With a wildcard entry, a job could choose a name that only the proxy resolves, to a private address.
    if (rules.hasExactEntry(target)) return { target, addresses, proxy };
    throw createUncheckedAddressError(`${target.host} does not resolve locally, and only a wildcard entry allows it`);
  }

  /** `onread` applies only to a direct connection. A proxied socket starts paused and emits `data` instead. */
  async dialTcp(route: Route, tracker: ConnectionTracker, onread?: net.OnReadOpts): Promise<net.Socket> {
    const tunnel = await route.proxy?.openTunnel(route.target, route.addresses, tracker);
    const socket = tunnel?.socket ?? (await dialDirectSocket(route, tracker, onread));
    const address = tunnel ? tunnel.address : (socket.remoteAddress ?? null);
    tracker.emitEvent({ type: 'connected', target: formatTarget(route.target), address });
    return socket;
  }

  /** Resolves only after the server's certificate is verified for `route.target.host`. */
  async dialTls(route: Route, tracker: ConnectionTracker, ALPNProtocols: string[]): Promise<tls.TLSSocket> {
    const { host } = route.target;
    const secureContext = await this.#trustStore.getSecureContext();
    const socket = await this.dialTcp(route, tracker);
    const servername = net.isIP(host) ? undefined : host;
    // Explicit rejectUnauthorized overrides NODE_TLS_REJECT_UNAUTHORIZED in the daemon's environment.
    const options = { socket, host, servername, secureContext, ALPNProtocols, rejectUnauthorized: true };
    const tlsSocket = tracker.trackSocket(tls.connect(options));
    return waitForSocketEvent(tlsSocket, 'secureConnect').catch((error: unknown) => {
      socket.destroy();
      if (!(tlsSocket.authorizationError as Error | null)) throw error;
      throw new DeniedError({
        rule: 'secrets: verified TLS only',
        hint: `The certificate of ${host} failed verification (${getErrorMessage(error)}). If a private CA signed it, add that CA to network.caFiles in the daemon's configuration.`,
      });
    });
  }

  #resolveHost(host: string): Promise<readonly string[]> {
    const staticAddresses = net.isIP(host) ? [host] : this.#staticHosts.get(host);
    if (staticAddresses) return Promise.resolve(staticAddresses);
    const cachedPromise = this.#dnsCache.get(host);
    if (cachedPromise) return cachedPromise;
    const lookupPromise = this.#resolver(host);
    this.#dnsCache.set(host, lookupPromise);
    lookupPromise.catch(() => this.#dnsCache.delete(host));
    return lookupPromise;
  }

  #selectProxy(target: Target, addresses: readonly string[]): UpstreamProxy | undefined {
    return this.#proxy?.shouldProxy(target, addresses) ? this.#proxy : undefined;
  }
}

function dialDirectSocket(route: Route, tracker: ConnectionTracker, onread?: net.OnReadOpts): Promise<net.Socket> {
  const { target, addresses } = route;
  const checkedAddresses = addresses.map((address) => ({ address, family: net.isIP(address) }));
  const socket = net.connect({
    host: addresses.length === 1 ? addresses[0] : target.host,
    port: target.port,
    lookup: (_name, _options, callback) => process.nextTick(callback, null, checkedAddresses),
    autoSelectFamily: true,
    autoSelectFamilyAttemptTimeout: 1000,
    allowHalfOpen: true,
    noDelay: true,
    keepAlive: true,
    keepAliveInitialDelay: 60_000,
    onread,
  });
  return waitForSocketEvent(tracker.trackSocket(socket), 'connect');
}
