import { isIP } from 'node:net';
import { classifyAddress, getEffectiveAddress, isExemptedByRange } from './address-classes.ts';
import type { Destination, Target } from './destination.ts';
import { formatHost, formatTarget, matchesDestination, matchesHost, parseDestination } from './destination.ts';

/** Each limit applies over the lifetime of one sandbox. */
export interface NetworkLimits {
  /** The number of connections, plus each HTTP request after the first that the gateway parses on a connection. */
  readonly requests: number;
  /** Concurrent connections. */
  readonly connections: number;
  /** Bytes sent plus bytes received. */
  readonly bytes: number;
}

export interface NetworkPlan {
  /** Canonical destinations. */
  readonly allow: readonly string[];
  readonly deny: readonly string[];
  readonly limits: NetworkLimits;
  /** The `host:port` entries of `allow` that the user's settings name. They may be on a private network or loopback. */
  readonly userRegistries?: readonly string[];
  /** Reasons why `allow` may lack a registry. They are included only in the hint of a denied DNS query. */
  readonly notices?: readonly string[];
}

export interface NetworkDecision {
  readonly allowed: boolean;
  /** The rule that matched, such as `network.deny: *.example.com`. */
  readonly rule: string;
  /** The reason, and for a denial the policy line that would allow the target. */
  readonly hint: string;
}

export const DEFAULT_NETWORK_LIMITS: NetworkLimits = { requests: 1_000_000, connections: 512, bytes: 64 * 2 ** 30 };
export const WEB_PORTS: readonly number[] = [80, 443];

/** Returns the ports that an entry of `network.allow` grants. */
export const getGrantedPorts = ({ port }: Destination): readonly (number | '*')[] =>
  port === undefined ? WEB_PORTS : [port];

const isPortGranted = (entry: Destination, port: number): boolean =>
  getGrantedPorts(entry).some((grantedPort) => grantedPort === '*' || grantedPort === port);

const formatAllowHint = (entry: string): string =>
  `To allow it, add to the policy: network: { allow: [${JSON.stringify(entry)}] }`;
export const formatAllowEntry = (target: Target): string =>
  WEB_PORTS.includes(target.port) && !isIP(target.host) ? target.host : formatTarget(target);

const createAllowedDecision = (entry: Destination, targetText: string): NetworkDecision => ({
  allowed: true,
  rule: `network.allow: ${entry.text}`,
  hint: `${targetText} is allowed.`,
});

const createDeniedDecision = (entry: Destination, targetText: string): NetworkDecision => ({
  allowed: false,
  rule: `network.deny: ${entry.text}`,
  hint: `${targetText} is denied, and network.deny overrides network.allow. To allow it, remove "${entry.text}" from network.deny.`,
});

function createUnlistedDecision(targetText: string, entry: string, notices: readonly string[] = []): NetworkDecision {
  const hint = [`${targetText} is not on the allow-list.`, ...notices, formatAllowHint(entry)].join(' ');
  return { allowed: false, rule: 'network.allow', hint };
}

/** The parsed rules of a NetworkPlan. Every method is pure and takes canonical hosts. */
export class NetworkRules {
  readonly allow: readonly Destination[];
  readonly #deny: readonly Destination[];
  readonly #notices: NetworkPlan['notices'];
  readonly #userRegistries: ReadonlySet<string>;

  constructor(plan: Omit<NetworkPlan, 'limits'>) {
    this.#notices = plan.notices;
    this.#userRegistries = new Set(plan.userRegistries);
    this.allow = plan.allow.map(parseDestination);
    this.#deny = plan.deny.map(parseDestination);
  }

  /** Checks whether a job may connect to `target`. Each resolved address must then pass `checkResolvedAddress`. */
  checkTarget(target: Target): NetworkDecision {
    const targetText = formatTarget(target);
    const denyEntry = this.#findDenyEntry(target.host, target.port);
    if (denyEntry) return createDeniedDecision(denyEntry, targetText);
    const entry = this.allow.find(
      (entry) => isPortGranted(entry, target.port) && matchesHost(entry.hosts, target.host),
    );
    if (!entry) return createUnlistedDecision(targetText, formatAllowEntry(target));
    if (!isIP(target.host)) return createAllowedDecision(entry, targetText);
    return this.#checkAddressClass(targetText, target.host, target.port, entry);
  }

  checkResolvedAddress(target: Target, address: string): NetworkDecision {
    const decision = this.checkTarget(target);
    if (!decision.allowed) return decision;
    const targetText = `${formatTarget(target)} (at ${formatHost(address)})`;
    const denyEntry = this.#findDenyEntry(address, target.port);
    if (denyEntry) return createDeniedDecision(denyEntry, targetText);
    const addressClass = classifyAddress(address);
    const isExempt = ['private', 'loopback'].includes(addressClass) && this.#userRegistries.has(formatTarget(target));
    return addressClass === 'public' || isExempt ? decision : this.#checkAddressClass(targetText, address, target.port);
  }

  /** Returns true if an allow entry names exactly `host`, as opposed to matching it by wildcard. */
  hasExactEntry({ host, port }: Target): boolean {
    return this.allow.some(
      (entry) => isPortGranted(entry, port) && entry.hosts.kind === 'name' && entry.hosts.name === host,
    );
  }

  /** Checks whether `host` is allowed on at least one port. Used for DNS queries. */
  checkHost(host: string): NetworkDecision & { readonly ports: readonly (number | '*')[] } {
    const entries = this.allow.filter((entry) => matchesHost(entry.hosts, host));
    const listedPorts = [...new Set(entries.flatMap(getGrantedPorts))];
    const ports = listedPorts.filter((port) => !this.#findDenyEntry(host, port));
    if (entries[0] && ports.length > 0) return { ...createAllowedDecision(entries[0], host), ports };
    const denyEntry = this.#findDenyEntry(host, listedPorts[0] ?? '*');
    if (denyEntry) return { ...createDeniedDecision(denyEntry, host), ports };
    return { ...createUnlistedDecision(host, formatHost(host), this.#notices), ports };
  }

  #findDenyEntry(host: string, port: number | '*'): Destination | undefined {
    const hostForms = isIP(host) ? [host, getEffectiveAddress(host).toString()] : [host];
    return this.#deny.find((entry) => matchesDestination(entry, hostForms, port));
  }

  #checkAddressClass(targetText: string, address: string, port: number, matchedEntry?: Destination): NetworkDecision {
    const addressClass = classifyAddress(address);
    if (matchedEntry && addressClass === 'public') return createAllowedDecision(matchedEntry, targetText);
    const entry = this.allow.find(
      (entry) =>
        isPortGranted(entry, port) &&
        entry.hosts.kind === 'addresses' &&
        entry.hosts.ranges.some((range) => isExemptedByRange(range, address)),
    );
    if (entry) return createAllowedDecision(entry, targetText);
    const cause = `${targetText} is a ${addressClass} address, which needs an entry for that address.`;
    const allowHint = formatAllowHint(formatTarget({ host: getEffectiveAddress(address).toString(), port }));
    return { allowed: false, rule: `guard: ${addressClass} address`, hint: `${cause} ${allowHint}` };
  }
}
