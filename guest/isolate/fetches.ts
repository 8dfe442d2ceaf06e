/** Implements `fetch` for one isolate. The sandbox's gateway authorizes each request, including redirects. */
import { type FetchRequest, type FetchResponse, MAX_BODY_BYTES, MAX_FETCHES } from './bridge.ts';

const createBodyTooLargeError = (byteCount: number): RangeError =>
  new RangeError(`The body (at least ${byteCount} bytes) exceeds the limit of ${MAX_BODY_BYTES / 2 ** 20} MB.`);

/** A response is retained until the job reads its body. Above this count, the oldest unread one is aborted. */
const MAX_UNREAD_RESPONSES = 1000;

export class FetchManager {
  readonly #requests = new Map<number, { controller: AbortController; response?: Response }>();
  readonly #waitQueue: (() => void)[] = [];
  #activeCount = 0;
  #bufferedBytes = 0;

  async startFetch(id: number, request: FetchRequest, body?: Uint8Array): Promise<FetchResponse> {
    const byteCount = body?.length ?? 0;
    if (byteCount > MAX_BODY_BYTES) throw createBodyTooLargeError(byteCount);
    if (this.#requests.size >= MAX_UNREAD_RESPONSES) {
      const unreadEntry = [...this.#requests].find(([, { response }]) => response && !response.bodyUsed);
      if (unreadEntry) this.abortFetch(unreadEntry[0]);
    }
    const controller = new AbortController();
    this.#requests.set(id, { controller });
    if (this.#activeCount >= MAX_FETCHES) await new Promise<void>((resolve) => this.#waitQueue.push(resolve));
    else this.#activeCount++;
    try {
      const { method, headers, redirect } = request;
      const response = await fetch(request.url, { method, headers, redirect, body, signal: controller.signal });
      controller.signal.throwIfAborted();
      this.#requests.set(id, { controller, response });
      const { url, status, statusText, redirected } = response;
      return { url, status, statusText, redirected, headers: [...response.headers] };
    } catch (error) {
      this.#requests.delete(id);
      throw error;
    } finally {
      const resumeWaiter = this.#waitQueue.shift();
      if (resumeWaiter) resumeWaiter();
      else this.#activeCount--;
    }
  }

  async readBody(id: number): Promise<Uint8Array> {
    const response = this.#requests.get(id)?.response;
    if (!response)
      throw new TypeError(
        `Cannot read the body: request ${id} was aborted, or ${MAX_UNREAD_RESPONSES} later responses were unread.`,
      );
    const chunks: Uint8Array[] = [];
    let byteCount = 0;
    try {
      for await (const chunk of (response.body ?? []) as AsyncIterable<Uint8Array>) {
        byteCount += chunk.length;
        this.#bufferedBytes += chunk.length;
        if (byteCount > MAX_BODY_BYTES) throw createBodyTooLargeError(byteCount);
        if (this.#bufferedBytes > 2 * MAX_BODY_BYTES)
          throw new RangeError(`Body reads buffer ${this.#bufferedBytes} bytes; the limit is ${2 * MAX_BODY_BYTES}.`);
        chunks.push(chunk);
      }
      // A small Buffer is a view of a shared pool, and the whole pool would be copied into the isolate.
      return new Uint8Array(Buffer.concat(chunks));
    } finally {
      this.#bufferedBytes -= byteCount;
      this.#requests.delete(id);
    }
  }

  abortFetch(id: number): void {
    this.#requests.get(id)?.controller.abort();
    this.#requests.delete(id);
  }

  abortAll(): void {
    for (const id of this.#requests.keys()) this.abortFetch(id);
  }
}
