/** Serializes asynchronous operations in FIFO order. Not reentrant. */
export class Mutex {
  #tail: Promise<unknown> = Promise.resolve();

  /** Runs `operation` after all earlier ones have settled. Its rejection does not affect later operations. */
  withLock<T>(operation: () => T | Promise<T>): Promise<T> {
    const resultPromise = this.#tail.then(() => operation());
    this.#tail = resultPromise.catch(() => undefined);
    return resultPromise;
  }

  /** Resolves when the operations queued so far have settled. Never rejects. */
  waitForPending(): Promise<unknown> {
    return this.#tail;
  }
}
