/** An isolate's asynchronous operations: timers, tool calls and fetches. */
import type { Channel } from '../javascript/channel.ts';
import { type EncodedReply, type FetchRequest, MAX_MESSAGE_BYTES, MAX_TASKS, type HostReply } from './bridge.ts';
import { FetchManager } from './fetches.ts';

export const encodeResult = (value: unknown): EncodedReply =>
  value instanceof Uint8Array ? value : JSON.stringify({ value } satisfies HostReply);

/** Encodes `error` without its stack trace, which contains the worker's frames. */
export function encodeError(error: unknown): EncodedReply {
  const { name, message, cause } = error as Error;
  const causeSuffix = cause instanceof Error && cause.message ? `: ${cause.message}` : '';
  return JSON.stringify({ error: { name, message: message + causeSuffix } } satisfies HostReply);
}

interface Task {
  byteCount: number;
  /** True if a one-shot job waits for this task before it ends. */
  isAwaited: boolean;
  cancel?: () => void;
}

export class TaskManager {
  readonly #pendingTasks = new Map<number, Task>();
  readonly #fetches = new FetchManager();
  readonly #channel: Channel;
  readonly #deliverReply: (taskId: number, reply: EncodedReply) => Promise<void>;
  /** Includes completed tasks with an undelivered result, so that results cannot accumulate in a busy isolate. */
  #taskCount = 0;
  #totalBytes = 0;
  #awaitedCount = 0;
  #lastTaskId = 0;

  constructor(channel: Channel, deliverReply: (taskId: number, reply: EncodedReply) => Promise<void>) {
    this.#channel = channel;
    this.#deliverReply = deliverReply;
  }

  get isIdle(): boolean {
    return this.#awaitedCount === 0;
  }

  /** An operation that starts a task returns the task's id. */
  readonly operations = {
    startTimer: (delayMs: number | null, isAwaited: boolean): number => {
      const task: Task = { byteCount: 0, isAwaited };
      const id = this.#addTask(task);
      const onTimeout = (): void => this.#completeTask(id, encodeResult(null));
      if (delayMs === null) task.cancel = clearImmediate.bind(null, setImmediate(onTimeout));
      else task.cancel = clearTimeout.bind(null, setTimeout(onTimeout, delayMs));
      return id;
    },
    callTool: (name: string, args: string): number =>
      // `args` is embedded in a protocol line, so it is normalized to exactly one JSON value.
      this.#startTask(0, () => this.#channel.callTool(name, JSON.stringify(JSON.parse(args)))),
    startFetch: (request: FetchRequest, body?: Uint8Array): number =>
      this.#startTask(JSON.stringify(request).length + (body?.length ?? 0), (id) =>
        this.#fetches.startFetch(id, request, body),
      ),
    readBody: (fetchId: number): number => this.#startTask(1, () => this.#fetches.readBody(fetchId)),
    abortFetch: (fetchId: number): void => this.#fetches.abortFetch(fetchId),
    cancelTimer: (id: number): void => {
      const task = this.#pendingTasks.get(id);
      if (!task?.cancel) return;
      task.cancel();
      this.#removeTask(id, task);
      this.#releaseQuota(task);
    },
  };

  close(): void {
    for (const task of this.#pendingTasks.values()) task.cancel?.();
    this.#pendingTasks.clear();
    this.#fetches.abortAll();
  }

  #addTask(task: Task): number {
    if (this.#taskCount >= MAX_TASKS)
      throw new RangeError(`Reached the limit of ${MAX_TASKS} timers, tool calls and fetches pending at once.`);
    const totalBytes = this.#totalBytes + task.byteCount;
    if (task.byteCount > 0 && totalBytes > MAX_MESSAGE_BYTES)
      throw new RangeError(`Pending requests would use ${totalBytes} bytes; the limit is ${MAX_MESSAGE_BYTES}.`);
    this.#taskCount++;
    this.#totalBytes = totalBytes;
    if (task.isAwaited) this.#awaitedCount++;
    this.#pendingTasks.set(++this.#lastTaskId, task);
    return this.#lastTaskId;
  }

  #startTask(byteCount: number, operation: (id: number) => Promise<unknown>): number {
    const id = this.#addTask({ byteCount, isAwaited: true });
    void new Promise((resolve) => resolve(operation(id)))
      .then(encodeResult, encodeError)
      .then((reply) => this.#completeTask(id, reply));
    return id;
  }

  #completeTask(id: number, reply: EncodedReply): void {
    const task = this.#pendingTasks.get(id);
    if (!task) return;
    this.#removeTask(id, task);
    task.byteCount += reply.length;
    this.#totalBytes += reply.length;
    void this.#deliverReply(id, reply).then(() => this.#releaseQuota(task));
  }

  #removeTask(id: number, task: Task): void {
    this.#pendingTasks.delete(id);
    if (task.isAwaited) this.#awaitedCount--;
  }

  #releaseQuota(task: Task): void {
    this.#taskCount--;
    this.#totalBytes -= task.byteCount;
  }
}
