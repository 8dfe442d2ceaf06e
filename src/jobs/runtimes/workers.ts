import type { Guest } from './guest.ts';

interface IdleWorker {
  readonly key: string;
  readonly guest: Guest;
  readonly idleTimer: NodeJS.Timeout;
}

/** The busy workers of one key, and the jobs that are waiting for a worker. */
interface WorkerGroup {
  readonly waiters: PromiseWithResolvers<Guest>[];
  readonly startGuest: () => Promise<Guest>;
  busyCount: number;
  pendingSpawn?: NodeJS.Timeout | Promise<void> | undefined;
}

/** How long a job waits for a busy worker before a new one is spawned. Most evaluations are faster than a spawn. */
const WORKER_SPAWN_DELAY_MS = 25;
const IDLE_TIMEOUT_MS = 60_000;
const MAX_IDLE_WORKERS = 4;

/** A pool of isolate workers, each of which runs one job at a time. Jobs with different keys never share a worker. */
export class WorkerPool implements AsyncDisposable {
  readonly #groups = new Map<string, WorkerGroup>();
  /** In order of idle time, longest first. */
  readonly #idleWorkers = new Set<IdleWorker>();
  readonly #idleTimeoutMs: number;
  readonly #pendingOperations = new Set<Promise<void>>();
  /** The last idle worker with this key is never evicted. */
  #pinnedKey: string | undefined;
  #isOpen = true;

  constructor(idleTimeoutMs = IDLE_TIMEOUT_MS) {
    this.#idleTimeoutMs = idleTimeoutMs;
  }

  get idleCount(): number {
    return this.#idleWorkers.size;
  }

  async pinWorker(key: string, startGuest: () => Promise<Guest>): Promise<void> {
    this.#pinnedKey = key;
    this.releaseWorker(key, await this.acquireWorker(key, startGuest));
  }

  acquireWorker(key: string, startGuest: () => Promise<Guest>): Promise<Guest> {
    const group = this.#groups.getOrInsertComputed(key, () => ({ waiters: [], startGuest, busyCount: 0 }));
    for (const worker of this.#getIdleWorkers(key).reverse()) {
      this.#removeIdleWorker(worker);
      if (worker.guest.isUsable) {
        group.busyCount++;
        return Promise.resolve(worker.guest);
      }
      this.#destroyWorker(worker.guest);
    }
    const waiter = Promise.withResolvers<Guest>();
    group.waiters.push(waiter);
    this.#spawnWorker(key, group);
    return waiter.promise;
  }

  releaseWorker(key: string, guest: Guest): void {
    const group = this.#groups.get(key);
    if (group) group.busyCount--;
    if (group && guest.isUsable) this.#assignWorker(key, group, guest);
    else this.#destroyWorker(guest);
    if (group) this.#spawnWorker(key, group);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#isOpen = false;
    for (const worker of this.#idleWorkers) this.#evictWorker(worker);
    while (this.#pendingOperations.size > 0) await Promise.all(this.#pendingOperations);
  }

  #assignWorker(key: string, group: WorkerGroup, guest: Guest): void {
    const waiter = group.waiters.shift();
    if (waiter) {
      group.busyCount++;
      waiter.resolve(guest);
    } else if (this.#isOpen && guest.isUsable) {
      const idleTimer = setTimeout(() => this.#evictWorker(worker), this.#idleTimeoutMs).unref();
      const worker: IdleWorker = { key, guest, idleTimer };
      this.#idleWorkers.add(worker);
      for (const entry of this.#idleWorkers) if (this.#idleWorkers.size > MAX_IDLE_WORKERS) this.#evictWorker(entry);
    } else {
      this.#destroyWorker(guest);
    }
  }

  #getIdleWorkers(key: string): IdleWorker[] {
    return [...this.#idleWorkers].filter((worker) => worker.key === key);
  }

  #evictWorker(worker: IdleWorker): void {
    if (this.#isOpen && worker.key === this.#pinnedKey && this.#getIdleWorkers(worker.key).length === 1) return;
    this.#removeIdleWorker(worker);
    this.#destroyWorker(worker.guest);
  }

  #removeIdleWorker(worker: IdleWorker): void {
    clearTimeout(worker.idleTimer);
    this.#idleWorkers.delete(worker);
  }

  /** Spawns workers one at a time while jobs are waiting. Deletes the group if it is empty. */
  #spawnWorker(key: string, group: WorkerGroup, hasDelayElapsed = false): void {
    if (group.pendingSpawn) return;
    const resumeSpawning = (isAfterDelay: boolean): void => {
      group.pendingSpawn = undefined;
      this.#spawnWorker(key, group, isAfterDelay);
    };
    if (group.waiters.length === 0) {
      if (group.busyCount === 0) this.#groups.delete(key);
    } else if (group.busyCount > 0 && !hasDelayElapsed) {
      group.pendingSpawn = setTimeout(() => resumeSpawning(true), WORKER_SPAWN_DELAY_MS);
    } else {
      const startPromise = group.startGuest().then(
        (guest) => this.#assignWorker(key, group, guest),
        (error: unknown) => group.waiters.shift()?.reject(error),
      );
      group.pendingSpawn = this.#trackOperation(startPromise.then(() => resumeSpawning(false)));
    }
  }

  #destroyWorker(guest: Guest): void {
    void this.#trackOperation(guest.sandbox.close());
  }

  #trackOperation(operation: Promise<void>): Promise<void> {
    this.#pendingOperations.add(operation);
    return operation.finally(() => this.#pendingOperations.delete(operation));
  }
}
