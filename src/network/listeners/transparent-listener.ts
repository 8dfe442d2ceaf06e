import type net from 'node:net';
import ipaddr from 'ipaddr.js';
import { getErrorCode, getErrorMessage } from '../../common/protocol/refusal.ts';
import { isLoopback } from '../../policy/network/address-classes.ts';
import type { AddressRange, Target } from '../../policy/network/destination.ts';
import { canonicalizeHost, formatTarget, isSingleAddress } from '../../policy/network/destination.ts';
import { DNS_ADDRESS, DNS_PORT } from '../../policy/network/dns-address.ts';
import { getGrantedPorts, type NetworkRules } from '../../policy/network/rules.ts';
import type { ConnectionForwarder } from '../connection-forwarder.ts';
import { resetSocket } from '../socket-reset.ts';
import { serveDns } from './dns.ts';
import { NameAddressMap } from './name-addresses.ts';
import { NamespaceSockets, WILDCARD_ADDRESS } from './namespace-sockets.ts';
import { addAddress, addLocalRoute, type NetworkNamespace } from './netlink.ts';

export interface LocalNames {
  /** The sandbox's own host name. */
  readonly hostname?: string;
  /** Whether the sandbox's /etc/hosts gives localhost the address ::1. Its subdomains have the same addresses. */
  readonly hasIpv6Localhost?: boolean;
}

/** The listeners in a sandbox's network namespace: a DNS server, and TCP listeners for all allowed destinations. */
export class TransparentListener {
  readonly #namespace: NetworkNamespace;
  readonly #rules: NetworkRules;
  readonly #forwarder: ConnectionForwarder;
  readonly #localNames: readonly (string | undefined)[];
  readonly #hasIpv6Localhost: boolean;
  readonly #sockets: NamespaceSockets;
  readonly #addressMap: NameAddressMap;

  constructor(
    namespace: NetworkNamespace,
    forwarder: ConnectionForwarder,
    { hostname = '', hasIpv6Localhost = true }: LocalNames,
  ) {
    this.#hasIpv6Localhost = hasIpv6Localhost;
    this.#namespace = namespace;
    this.#rules = forwarder.rules;
    this.#forwarder = forwarder;
    this.#localNames = ['localhost', canonicalizeHost(hostname)];
    this.#sockets = new NamespaceSockets(namespace, (client) => void this.#acceptConnection(client));
    this.#addressMap = new NameAddressMap(this.#sockets);
  }

  async open(): Promise<undefined> {
    const [dnsSocket] = await Promise.all([
      this.#sockets.bindUdp(DNS_ADDRESS, DNS_PORT),
      // With AI_ADDRCONFIG, glibc omits a family whose only address is 127.0.0.1 or ::1.
      addAddress(this.#namespace, ipaddr.parse(DNS_ADDRESS)),
      addAddress(this.#namespace, ipaddr.parse('fe80::1')).catch((error: unknown) => {
        // The kernel has no IPv6, or has it disabled.
        if (!['ENOTSUP', 'EOPNOTSUPP', 'EACCES'].includes(getErrorCode(error) ?? '')) throw error;
      }),
    ]);
    serveDns(dnsSocket, {
      hasName: (name) => this.#isLocalName(name) || this.#rules.checkHost(name).allowed,
      resolveName: (name) => this.#resolveName(name),
      isLocalhost: (name) => this.#hasIpv6Localhost && /(?:^|\.)localhost$/.test(name) && this.#isLocalName(name),
    });
    const { allow } = this.#rules;
    if (allow.some(({ hosts, port }) => hosts.kind !== 'addresses' && port === '*'))
      await this.#addressMap.ensureRedirect();
    const ranges = allow.flatMap((entry) =>
      entry.hosts.kind === 'addresses' ? entry.hosts.ranges.map((range) => ({ range, entry })) : [],
    );
    // Ranges precede single addresses: a wildcard bind fails if the port is already bound on a specific address.
    ranges.sort((a, b) => Number(isSingleAddress(a.range)) - Number(isSingleAddress(b.range)));
    for (const { range, entry } of ranges) {
      await this.#openRange(range, getGrantedPorts(entry)).catch((error: unknown) => {
        // On a kernel without IPv6, localhost has only the address 127.0.0.1.
        if (getErrorCode(error) !== 'EAFNOSUPPORT' || !entry.text.startsWith('localhost')) throw error;
      });
    }
  }

  observeConnect(address: string, port: number): void {
    const target = this.#findTarget(address, port);
    const decision = target && this.#rules.checkTarget(target);
    if (target && decision?.allowed === false) this.#forwarder.tracker.reportDenial(formatTarget(target), decision);
  }

  close(): Promise<void> {
    return this.#sockets.close();
  }

  async #openRange(range: AddressRange, ports: readonly (number | '*')[]): Promise<void> {
    const firstAddress = range.first.toString();
    if (!isLoopback(firstAddress)) {
      await addLocalRoute(this.#namespace, range).catch((error: unknown) => {
        if (getErrorCode(error) !== 'EEXIST') throw error;
      });
    }
    // A range has too many addresses to bind individually.
    const bindAddress = isSingleAddress(range) ? firstAddress : WILDCARD_ADDRESS[range.first.kind()];
    for (const port of ports) {
      if (port === '*') await this.#sockets.redirectRange(range);
      else await this.#sockets.listenTcp(bindAddress, port);
    }
  }

  #isLocalName(name: string): boolean {
    return this.#localNames.includes(name) || (name.endsWith('.localhost') && !this.#rules.checkHost(name).allowed);
  }

  async #resolveName(name: string): Promise<string | undefined> {
    if (this.#isLocalName(name)) return '127.0.0.1';
    const { tracker } = this.#forwarder;
    const decision = this.#rules.checkHost(name);
    if (!decision.allowed) {
      tracker.reportDenial(name, decision);
      return undefined;
    }
    return this.#addressMap.assignAddress(name, decision.ports).catch((error: unknown) => {
      tracker.emitEvent({ type: 'failed', target: name, cause: getErrorMessage(error) });
      throw error;
    });
  }

  /** Returns the target of a connection to `address` and `port`, or undefined if it is one of the job's own servers. */
  #findTarget(address: string, port: number): Target | undefined {
    const dialledHost = canonicalizeHost(address);
    if (dialledHost === undefined || dialledHost === '0.0.0.0' || dialledHost === '::') return undefined;
    const target = { host: this.#addressMap.lookupName(dialledHost) ?? dialledHost, port };
    return !isLoopback(target.host) || this.#rules.checkTarget(target).allowed ? target : undefined;
  }

  async #acceptConnection(client: net.Socket): Promise<void> {
    const { tracker } = this.#forwarder;
    const target = this.#findTarget(tracker.trackSocket(client).localAddress ?? '', client.localPort ?? 0);
    if (!target) {
      resetSocket(client);
      return;
    }
    // The gateway accepts on both 127.0.0.1 and ::1, so it must do the fallback between them for the client.
    const isLocalhost = this.#rules.checkTarget(target).rule.startsWith('network.allow: localhost');
    await this.#forwarder.acceptConnection(client, target, isLocalhost ? { ...target, host: 'localhost' } : target);
  }
}
