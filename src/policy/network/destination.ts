import { isIP } from 'node:net';
import { domainToASCII } from 'node:url';
import ipaddr from 'ipaddr.js';
import { Refusal } from '../../common/protocol/refusal.ts';
import { quoteText } from '../../common/protocol/validation.ts';

export type Address = ipaddr.IPv4 | ipaddr.IPv6;

export interface AddressRange {
  readonly first: Address;
  readonly last: Address;
  readonly prefixLength: number;
}

export type HostPattern =
  | { readonly kind: 'any' }
  | { readonly kind: 'name'; readonly name: string; readonly includesSubdomains: boolean }
  | { readonly kind: 'addresses'; readonly ranges: readonly AddressRange[] };

/** One entry of `network.allow`, `network.deny` or a secret's `hosts`. */
export interface Destination {
  /** The canonical form. */
  readonly text: string;
  readonly hosts: HostPattern;
  /** Undefined means 80 and 443 in `network.allow`, and every port in the other lists. */
  readonly port: number | '*' | undefined;
}

/** A canonical host name or address, and a port, that a job connects to. */
export interface Target {
  readonly host: string;
  readonly port: number;
}

export const LOCALHOST_ADDRESSES = ['127.0.0.1', '::1'] as const;

export const formatHost = (host: string): string => (host.includes(':') ? `[${host}]` : host);
export const formatTarget = ({ host, port }: Target): string => `${formatHost(host)}:${port}`;

/** Returns the canonical form of a host name or an IP address, or undefined if `text` is neither. */
export function canonicalizeHost(text: string): string | undefined {
  const unbracketedHost = /^\[(.*:.*)\]$/.exec(text)?.[1] ?? text;
  if (isIP(unbracketedHost) === 6)
    return unbracketedHost.includes('%') ? undefined : ipaddr.process(unbracketedHost).toString();
  // domainToASCII would truncate at a delimiter or decode an escape instead of failing.
  if (/[\s/\\?#%@:]/.test(text)) return undefined;
  // domainToASCII also normalizes every inet_aton form of an IPv4 address.
  const name = domainToASCII(text).replace(/\.$/, '');
  return name.length <= 253 && name.split('.').every((label) => /^[a-z0-9_-]{1,63}$/.test(label)) ? name : undefined;
}

/** Longer than any valid `host:port`. The regular expression in `splitPort` takes quadratic time. */
const MAX_DESTINATION_LENGTH = 1024;

function splitPort(text: string): [host: string, port: string | undefined] {
  if (text.length > MAX_DESTINATION_LENGTH) return ['', undefined];
  const [, host = text, port] = /^(\[.*\](?:\/\d+)?|[^:]*|.*\/\d+):([^:]*)$/.exec(text) ?? [];
  return [host, port];
}

const isPort = (text: string): boolean => /^\d{1,5}$/.test(text) && Number(text) >= 1 && Number(text) <= 65535;

/** Parses `host[:port]`, as in a Host header or a CONNECT request. */
export function parseTarget(text: string, defaultPort: number): Target | undefined {
  const [hostText, port = String(defaultPort)] = splitPort(text);
  const host = canonicalizeHost(hostText);
  return host !== undefined && isPort(port) ? { host, port: Number(port) } : undefined;
}

export function createRange(address: string, prefixLength = isIP(address) === 4 ? 32 : 128): AddressRange {
  const family = isIP(address) === 4 ? ipaddr.IPv4 : ipaddr.IPv6;
  const cidr = `${address}/${prefixLength}`;
  return { first: family.networkAddressFromCIDR(cidr), last: family.broadcastAddressFromCIDR(cidr), prefixLength };
}

export const isSingleAddress = ({ first, prefixLength }: AddressRange): boolean =>
  prefixLength === (first.kind() === 'ipv4' ? 32 : 128);

export const containsAddress = ({ first, prefixLength }: AddressRange, address: Address): boolean =>
  first.kind() === address.kind() && address.match(first, prefixLength);

function parseRange(text: string, throwError: (cause: string) => never): [string, HostPattern] {
  const [, hostText = '', prefixText] = /^(.*)\/(\d{1,3})$/.exec(text.replace(/^\[(.*\/\d+)\]$/, '$1')) ?? [];
  const address = canonicalizeHost(hostText) ?? '';
  if (!isIP(address)) throwError('it has a path, and only a host and a port can be allowed or denied');
  const isMapped = isIP(address) === 4 && hostText.includes(':');
  const prefixLength = Number(prefixText) - (isMapped ? 96 : 0);
  if (prefixLength < 0 || prefixLength > (isIP(address) === 4 ? 32 : 128))
    throwError(`/${Number(prefixText)} is not a valid prefix length for ${address}`);
  const range = createRange(address, prefixLength);
  const startAddress = range.first.toString();
  if (startAddress !== address)
    throwError(`the range starts at ${startAddress}, so write ${formatHost(startAddress)}/${prefixLength}`);
  const suffix = isSingleAddress(range) ? '' : `/${prefixLength}`;
  return [formatHost(address) + suffix, { kind: 'addresses', ranges: [range] }];
}

function parseHosts(text: string, throwError: (cause: string) => never): [string, HostPattern] {
  if (text === '*') return [text, { kind: 'any' }];
  if (text.includes('/')) return parseRange(text, throwError);
  const includesSubdomains = text.startsWith('*.');
  const hostText = includesSubdomains ? text.slice(2) : text;
  if (hostText.includes('*')) throwError('* must be the entire host or the entire first label, as in *.example.com');
  const host = canonicalizeHost(hostText) ?? throwError('it is not a host name or an IP address');
  if (!isIP(host) && host !== 'localhost') {
    return [includesSubdomains ? `*.${host}` : host, { kind: 'name', name: host, includesSubdomains }];
  }
  if (includesSubdomains) throwError(`${host} has no subdomains`);
  const addresses = host === 'localhost' ? LOCALHOST_ADDRESSES : [host];
  return [formatHost(host), { kind: 'addresses', ranges: addresses.map((address) => createRange(address)) }];
}

export function parseDestination(text: string): Destination {
  const throwError = (cause: string): never => {
    throw new Refusal('INVALID_POLICY', `${quoteText(text)} is not a destination: ${cause}`);
  };
  if (text.includes('://')) throwError('it is a URL. Specify only the host, and the port unless it is 80 or 443');
  const [hostText, port] = splitPort(text);
  const [host, hosts] = parseHosts(hostText, throwError);
  if (port === undefined) return { text: host, hosts, port };
  if (port !== '*' && !isPort(port)) throwError('the port must be a number from 1 to 65535, or *');
  const parsedPort = port === '*' ? port : Number(port);
  return { text: `${host}:${parsedPort}`, hosts, port: parsedPort };
}

/** Returns true if the canonical `host` matches `hosts`. `*` matches names that contain a dot, and no IP address. */
export function matchesHost(hosts: HostPattern, host: string): boolean {
  if (hosts.kind === 'any') return !isIP(host) && host.includes('.');
  if (hosts.kind === 'name')
    return host === hosts.name || (hosts.includesSubdomains && host.endsWith(`.${hosts.name}`));
  if (host === 'localhost') return LOCALHOST_ADDRESSES.some((address) => matchesHost(hosts, address));
  if (!isIP(host)) return false;
  const address = ipaddr.parse(host);
  return hosts.ranges.some((range) => containsAddress(range, address));
}

/** Returns true if a deny or NO_PROXY `entry` matches `port` and one of `hosts`. Here `*` matches IP addresses too. */
export const matchesDestination = (entry: Destination, hosts: readonly string[], port: number | '*'): boolean =>
  [undefined, '*', port].includes(entry.port) &&
  (entry.hosts.kind === 'any' || hosts.some((host) => matchesHost(entry.hosts, host)));
