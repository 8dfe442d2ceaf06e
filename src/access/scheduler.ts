import { addAbortListener } from 'node:events';
import { Refusal } from '../common/protocol/refusal.ts';

export interface Capacity {
  /** The maximum number of running jobs, across all principals. */
  readonly concurrency: number;
  /** The maximum number of queued jobs, across all principals. */
  readonly queue: number;
}

export interface SchedulerClient {
  readonly name: string;
  /** The maximum number of running jobs for this principal. */
  readonly concurrency?: number | undefined;
}

/** A permit to run one job. Disposal is idempotent. */
export type Slot = Disposable;

type Waiter = PromiseWithResolvers<Slot>;

interface PrincipalQueue {
  readonly name: string;
  concurrency: number;
  runningCount: number;
  /** The value of `#grantCount` when this queue last received a slot. */
  lastGrantIndex: number;
  readonly waiters: Waiter[];
}

const comparePriority = (a: PrincipalQueue, b: PrincipalQueue): number =>
  a.runningCount - b.runningCount || a.lastGrantIndex - b.lastGrantIndex;

/**
 * Limits running and queued jobs. A free slot is granted to the waiting principal with the fewest running jobs, and on
 * a tie to the least recently scheduled. One principal's jobs start in FIFO order.
 */
export class Scheduler {
  #capacity: Capacity;
  readonly #queues = new Map<string, PrincipalQueue>();
  #runningCount = 0;
  #grantCount = 0;

  constructor(capacity: Capacity) {
    this.#capacity = capacity;
  }

  get running(): number {
    return this.#runningCount;
  }

  get queued(): number {
    return this.#queues.values().reduce((waiterCount, { waiters }) => waiterCount + waiters.length, 0);
  }

  /** Running and queued jobs are not evicted. */
  resize(capacity: Capacity): void {
    this.#capacity = capacity;
    this.#startWaiters();
  }

  /** Acquires a free slot synchronously. Rejects with BUSY, or with the signal's reason. */
  async admit(principal: SchedulerClient, { signal }: { signal?: AbortSignal | undefined } = {}): Promise<Slot> {
    signal?.throwIfAborted();
    const { name, concurrency = Infinity } = principal;
    const queue = this.#queues.get(name) ?? { name, concurrency, runningCount: 0, lastGrantIndex: 0, waiters: [] };
    queue.concurrency = concurrency;
    // If a reload raised `concurrency`, the principal's queued jobs start first.
    if (queue.waiters.length > 0) this.#startWaiters();
    if (this.#hasFreeSlot(queue)) return this.#acquireSlot(queue);
    if (this.queued >= this.#capacity.queue) this.#evictWaiter(queue);

    const waiter: Waiter = Promise.withResolvers();
    this.#queues.set(name, queue);
    queue.waiters.push(waiter);
    using _ = signal && addAbortListener(signal, () => this.#rejectWaiter(queue, waiter, signal.reason));
    return await waiter.promise;
  }

  #hasFreeSlot(queue: PrincipalQueue): boolean {
    return this.#runningCount < this.#capacity.concurrency && queue.runningCount < queue.concurrency;
  }

  #acquireSlot(queue: PrincipalQueue): Slot {
    this.#queues.set(queue.name, queue);
    queue.lastGrantIndex = ++this.#grantCount;
    queue.runningCount++;
    this.#runningCount++;
    const slot = new DisposableStack();
    slot.defer(() => {
      queue.runningCount--;
      this.#runningCount--;
      this.#startWaiters();
      this.#removeQueueIfIdle(queue);
    });
    return slot;
  }

  /** Has no effect if `waiter` is already dequeued. */
  #rejectWaiter(queue: PrincipalQueue, waiter: Waiter | undefined, reason: unknown): void {
    if (!waiter || !queue.waiters.includes(waiter)) return;
    queue.waiters.splice(queue.waiters.indexOf(waiter), 1);
    this.#removeQueueIfIdle(queue);
    waiter.reject(reason);
  }

  /** One principal may fill the queue, but its newest job is evicted for a principal with fewer queued jobs. */
  #evictWaiter(queue: PrincipalQueue): void {
    const { running, queued } = this;
    const message = `The queue is full (${running} running, ${queued} waiting). Try again when a job has ended.`;
    const busyError = new Refusal('BUSY', message, { running, queued });
    const [longestQueue = queue] = [...this.#queues.values()].sort((a, b) => b.waiters.length - a.waiters.length);
    if (longestQueue.waiters.length <= queue.waiters.length + 1) throw busyError;
    this.#rejectWaiter(longestQueue, longestQueue.waiters.at(-1), busyError);
  }

  #startWaiters(): void {
    const canStartWaiter = (queue: PrincipalQueue): boolean => queue.waiters.length > 0 && this.#hasFreeSlot(queue);
    for (;;) {
      const [nextQueue] = [...this.#queues.values()].filter(canStartWaiter).sort(comparePriority);
      if (!nextQueue) return;
      nextQueue.waiters.shift()?.resolve(this.#acquireSlot(nextQueue));
    }
  }

  #removeQueueIfIdle(queue: PrincipalQueue): void {
    if (queue.runningCount === 0 && queue.waiters.length === 0) this.#queues.delete(queue.name);
  }
}
