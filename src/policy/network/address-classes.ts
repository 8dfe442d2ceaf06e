import { isIP } from 'node:net';
import ipaddr from 'ipaddr.js';
import { type Address, containsAddress, type AddressRange, type HostPattern } from './destination.ts';

export type AddressClass = 'public' | 'loopback' | 'private' | 'link-local' | 'multicast' | 'reserved' | 'metadata';

/** Cloud metadata services, which serve credentials. Some are in ranges that would otherwise be classed as public. */
const METADATA_ADDRESSES: ReadonlySet<string> = new Set([
  '169.254.169.254', // most providers
  '169.254.170.2', // AWS ECS tasks
  '169.254.170.23', // AWS EKS pod identity
  'fd00:ec2::254',
  'fd00:ec2::23',
  'fd20:ce::254', // Google
  '168.63.129.16', // Azure
  '100.100.100.200', // Alibaba
  '192.0.0.192', // Oracle
]);

const CLASS_BY_RANGE: Readonly<Record<string, AddressClass>> = {
  unicast: 'public',
  loopback: 'loopback',
  private: 'private',
  carrierGradeNat: 'private',
  uniqueLocal: 'private',
  linkLocal: 'link-local',
  multicast: 'multicast',
};

const GLOBAL_UNICAST_RANGE = ipaddr.IPv6.parseCIDR('2000::/3');
const NAT64_RANGE = ipaddr.IPv6.parseCIDR('64:ff9b::/96');

/** Parses `text`. For an IPv4-mapped or NAT64 address, returns the embedded IPv4 address. */
export function getEffectiveAddress(text: string): Address {
  const address = ipaddr.process(text);
  return address.kind() === 'ipv6' && address.match(NAT64_RANGE)
    ? ipaddr.fromByteArray(address.toByteArray().slice(12))
    : address;
}

export function classifyAddress(text: string): AddressClass {
  const address = getEffectiveAddress(text);
  if (METADATA_ADDRESSES.has(address.toString())) return 'metadata';
  const addressClass = CLASS_BY_RANGE[address.range()] ?? 'reserved';
  const isUnallocated = addressClass === 'public' && address.kind() === 'ipv6' && !address.match(GLOBAL_UNICAST_RANGE);
  return isUnallocated ? 'reserved' : addressClass;
}

export const isLoopback = (host: string): boolean =>
  host === 'localhost' || (isIP(host) !== 0 && ipaddr.process(host).range() === 'loopback');

export const hasLoopbackRange = (hosts: HostPattern): boolean =>
  hosts.kind === 'addresses' && hosts.ranges.some(({ first }) => isLoopback(first.toString()));

/**
 * Returns true if the allowed `range` exempts the non-public `address` from the guard. `range` must be within one
 * special range of the same class: 0.0.0.0/0 exempts no address, and 169.254.0.0/16 no metadata address.
 */
export const isExemptedByRange = (range: AddressRange, address: string): boolean =>
  containsAddress(range, getEffectiveAddress(address)) &&
  range.first.range() === range.last.range() &&
  [range.first, range.last].every((boundary) => classifyAddress(boundary.toString()) === classifyAddress(address));
