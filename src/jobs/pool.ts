/** A resource that is created before the job that uses it. */
export interface PoolEntry {
  close(): Promise<void>;
}

type EntryFactory<T> = (isUrgent: boolean) => Promise<T>;

interface PoolBucket<T> {
  readonly createEntry: EntryFactory<T>;
  readonly idleEntries: Promise<T | undefined>[];
  /** The number of idle entries to maintain. Incremented on each pool miss, up to MAX_ENTRIES_PER_KEY. */
  targetCount: number;
  refillTimer?: NodeJS.Timeout | undefined;
  readonly expiryTimer: NodeJS.Timeout;
}

const MAX_ENTRIES_PER_KEY = 3;
const MAX_TOTAL_ENTRIES = 12;
const IDLE_TIMEOUT_MS = 60_000;
/** A job that ends within this delay does not compete for CPU with the creation of the next entry. */
const REFILL_DELAY_MS = { underLoad: 15, idle: 500 };

/** Maintains pre-warmed entries for each recently used key. Each entry serves one job. */
export class Pool<T extends PoolEntry> implements AsyncDisposable {
  /** Least recently used first. */
  readonly #buckets = new Map<string, PoolBucket<T>>();
  readonly #pendingEntries = new Set<Promise<T | undefined>>();
  readonly #pendingCloses = new Set<Promise<void>>();
  readonly #idleTimeoutMs: number;
  #isOpen = true;

  constructor(idleTimeoutMs = IDLE_TIMEOUT_MS) {
    this.#idleTimeoutMs = idleTimeoutMs;
  }

  get size(): number {
    return [...this.#buckets.values()].reduce((entryCount, { idleEntries }) => entryCount + idleEntries.length, 0);
  }

  /** Returns a pre-warmed entry that passes `isCurrent`, or creates one. Call `refillBucket` after its job. */
  async acquireEntry(key: string, createEntry: EntryFactory<T>, isCurrent: (entry: T) => boolean): Promise<T> {
    const existingBucket = this.#buckets.get(key);
    const bucket: PoolBucket<T> = existingBucket ?? {
      createEntry,
      idleEntries: [],
      targetCount: 1,
      expiryTimer: setTimeout(() => this.#evictBucket(key), this.#idleTimeoutMs).unref(),
    };
    this.#buckets.delete(key);
    this.#buckets.set(key, bucket);
    bucket.expiryTimer.refresh();
    const [firstEntry] = bucket.idleEntries;
    if (existingBucket && (!firstEntry || this.#pendingEntries.has(firstEntry)))
      bucket.targetCount = Math.min(bucket.targetCount + 1, MAX_ENTRIES_PER_KEY);

    let acquiredEntry: T | undefined;
    for (let pendingEntry; !acquiredEntry && (pendingEntry = bucket.idleEntries.shift());) {
      const entry = await pendingEntry;
      if (entry && isCurrent(entry)) acquiredEntry = entry;
      else if (entry) this.discardEntry(entry);
    }
    acquiredEntry ??= await createEntry(true);
    const refillDelayMs = REFILL_DELAY_MS[bucket.targetCount > 1 ? 'underLoad' : 'idle'];
    bucket.refillTimer ??= setTimeout(() => this.refillBucket(key), refillDelayMs).unref();
    return acquiredEntry;
  }

  refillBucket(key: string): void {
    const bucket = this.#buckets.get(key);
    if (!bucket || !this.#isOpen) return;
    clearTimeout(bucket.refillTimer);
    bucket.refillTimer = undefined;
    while (bucket.idleEntries.length < bucket.targetCount) bucket.idleEntries.push(this.#prewarmEntry(bucket));
    for (const bucketKey of this.#buckets.keys())
      if (this.size > MAX_TOTAL_ENTRIES || this.#buckets.size > MAX_TOTAL_ENTRIES) this.#evictBucket(bucketKey);
  }

  /** Closes `entry` in the background. The pool's disposal waits until it is closed. */
  discardEntry(entry: PoolEntry | Promise<PoolEntry | undefined>): void {
    const closePromise = Promise.resolve(entry).then((resolvedEntry) => resolvedEntry?.close());
    this.#pendingCloses.add(closePromise);
    void closePromise.finally(() => this.#pendingCloses.delete(closePromise));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#isOpen = false;
    for (const key of this.#buckets.keys()) this.#evictBucket(key);
    await Promise.all(this.#pendingCloses);
  }

  #prewarmEntry({ createEntry }: PoolBucket<T>): Promise<T | undefined> {
    // The error is ignored: the next `acquireEntry` has a pool miss, calls `createEntry`, and reports the error.
    const pendingEntry = createEntry(false).catch(() => undefined);
    this.#pendingEntries.add(pendingEntry);
    void pendingEntry.then(() => this.#pendingEntries.delete(pendingEntry));
    return pendingEntry;
  }

  #evictBucket(key: string): void {
    const bucket = this.#buckets.get(key);
    this.#buckets.delete(key);
    clearTimeout(bucket?.expiryTimer);
    clearTimeout(bucket?.refillTimer);
    for (const entry of bucket?.idleEntries.splice(0) ?? []) this.discardEntry(entry);
  }
}
