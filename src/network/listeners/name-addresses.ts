import { LRUCache } from 'lru-cache';
import { Mutex } from '../../common/mutex.ts';
import { getErrorCode } from '../../common/protocol/refusal.ts';
import { type AddressRange, createRange } from '../../policy/network/destination.ts';
import type { NamespaceSockets } from './namespace-sockets.ts';

/** An address in LISTENER_POOL has one listener per port. All of REDIRECT_POOL is redirected with TPROXY. */
const LISTENER_POOL = createRange('127.64.0.0', 10);
const REDIRECT_POOL = createRange('127.128.0.0', 10);
const POOL_SIZE = 2 ** 22;

/** Each listener uses a file descriptor. Above this lease count, the least recently used lease is evicted. */
const MAX_LEASES = 256;

interface AddressLease {
  readonly address: string;
  readonly ports: readonly number[];
}

/** Assigns each allowed name a unique loopback address, so that a dialled address identifies the name. */
export class NameAddressMap {
  readonly #sockets: NamespaceSockets;
  readonly #leases = new LRUCache<string, AddressLease>({
    max: MAX_LEASES,
    dispose: (lease) => this.#releaseLease(lease),
  });
  readonly #namesByAddress = new Map<string, string>();
  #allocatedCount = 0;
  readonly #mutex = new Mutex();
  #redirectPromise: Promise<void> | undefined;

  constructor(sockets: NamespaceSockets) {
    this.#sockets = sockets;
  }

  lookupName(address: string): string | undefined {
    const name = this.#namesByAddress.get(address);
    if (name !== undefined) this.#leases.get(name); // Marks the lease as recently used.
    return name;
  }

  /** Resolves to the address of `name`, once that address accepts connections on `ports`. */
  async assignAddress(name: string, ports: readonly (number | '*')[]): Promise<string> {
    const leasePromise = this.#mutex.withLock(() => this.#leases.get(name) ?? this.#createLease(name, ports));
    return (await leasePromise).address;
  }

  ensureRedirect(): Promise<void> {
    return (this.#redirectPromise ??= this.#sockets.redirectRange(REDIRECT_POOL));
  }

  async #createLease(name: string, ports: readonly (number | '*')[]): Promise<AddressLease> {
    const lease =
      (ports.every((port) => port !== '*') ? await this.#createListenerLease(ports) : undefined) ??
      (await this.#createRedirectLease());
    this.#leases.set(name, lease);
    this.#namesByAddress.set(lease.address, name);
    return lease;
  }

  /** Returns undefined if one of the job's servers has bound one of `ports` on the wildcard address. */
  async #createListenerLease(ports: readonly number[]): Promise<AddressLease | undefined> {
    const lease = { address: this.#allocateAddress(LISTENER_POOL), ports };
    try {
      for (const port of ports) await this.#sockets.listenTcp(lease.address, port);
      return lease;
    } catch (error) {
      this.#releaseLease(lease);
      if (getErrorCode(error) === 'EADDRINUSE') return undefined;
      throw error;
    }
  }

  async #createRedirectLease(): Promise<AddressLease> {
    await this.ensureRedirect();
    return { address: this.#allocateAddress(REDIRECT_POOL), ports: [] };
  }

  #releaseLease({ address, ports }: AddressLease): void {
    this.#namesByAddress.delete(address);
    for (const port of ports) this.#sockets.stopListening(address, port);
  }

  /** An address is never reused, since a client may cache it indefinitely. */
  #allocateAddress(pool: AddressRange): string {
    const [, secondOctet = 0] = pool.first.toByteArray();
    const addressIndex = ++this.#allocatedCount;
    if (addressIndex >= POOL_SIZE) throw new Error(`the sandbox exhausted its ${POOL_SIZE} addresses for host names`);
    return [127, secondOctet + (addressIndex >> 16), (addressIndex >> 8) & 255, addressIndex & 255].join('.');
  }
}
