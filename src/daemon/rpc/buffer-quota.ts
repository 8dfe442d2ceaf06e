/** A buffer whose lifetime a client controls. */
export interface BufferOwner {
  readonly uid: number;
  getByteCount(): number;
  /** Releases the buffer, so that `getByteCount` returns 0. */
  evict(): void;
}

const sumBytes = (entries: [BufferOwner, number][]): number =>
  entries.reduce((sum, [, byteCount]) => sum + byteCount, 0);

/**
 * A byte limit shared by all connections. Above it, buffers are evicted from the uid with the most bytes. Refusing new
 * data instead would let a stalled client block all others.
 */
export class BufferQuota {
  readonly limitBytes: number;
  /** In insertion order, so the oldest buffer is first. */
  readonly #byteCounts = new Map<BufferOwner, number>();
  #totalBytes = 0;

  constructor(limitBytes: number) {
    this.limitBytes = limitBytes;
  }

  /** Call when the size of `owner` may have changed. */
  update(owner: BufferOwner): void {
    this.#recordSize(owner);
    if (this.#totalBytes <= this.limitBytes) return;
    // A socket emits no event until its write buffer is empty, so the recorded sizes may be stale.
    for (const trackedOwner of this.#byteCounts.keys()) this.#recordSize(trackedOwner);
    for (let candidate; this.#totalBytes > this.limitBytes && (candidate = this.#findEvictionCandidate());) {
      candidate.evict();
      this.#recordSize(candidate);
    }
  }

  #recordSize(owner: BufferOwner): void {
    const byteCount = owner.getByteCount();
    this.#totalBytes += byteCount - (this.#byteCounts.get(owner) ?? 0);
    if (byteCount > 0) this.#byteCounts.set(owner, byteCount);
    else this.#byteCounts.delete(owner);
  }

  /** Returns the oldest buffer of the uid with the most bytes, skipping those under half of that uid's mean size. */
  #findEvictionCandidate(): BufferOwner | undefined {
    const buffersByUid = Map.groupBy(this.#byteCounts, ([{ uid }]) => uid);
    const [uidBuffers = []] = [...buffersByUid.values()].sort((a, b) => sumBytes(b) - sumBytes(a));
    const meanBytes = sumBytes(uidBuffers) / uidBuffers.length;
    return uidBuffers.find(([, byteCount]) => byteCount >= meanBytes / 2)?.[0];
  }
}
