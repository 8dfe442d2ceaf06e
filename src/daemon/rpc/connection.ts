/** Newline-delimited JSON-RPC 2.0 over one socket. */
import { setMaxListeners } from 'node:events';
import type { Socket } from 'node:net';
import { requestQuota } from '../../common/heap-quota.ts';
import { isTooDeep } from '../../common/protocol/json-depth.ts';
import { splitLines } from '../../common/protocol/line-splitter.ts';
import { formatSize } from '../../common/protocol/quantities.ts';
import { getErrorMessage, Refusal } from '../../common/protocol/refusal.ts';
import type { Notifications } from '../../common/protocol/responses.ts';
import { MAX_JSON_DEPTH, MAX_REQUEST_BYTES, type RequestId } from '../../common/protocol/wire.ts';
import { hasHungUp } from '../../os/ffi/descriptors.ts';
import type { BufferOwner, BufferQuota } from './buffer-quota.ts';
import * as rpc from './messages.ts';

export interface RpcHandler {
  /** Resolves to the result, or to undefined if the method has an empty result. */
  handle(call: rpc.Call): Promise<unknown>;
  /** Records a failed request and returns the error for the client. `call` is undefined if the line was invalid. */
  recordFailure(error: unknown, call: rpc.Call | undefined): unknown;
}

/** The quotas shared by all connections of one uid. */
export interface UserQuota {
  readonly uid: number;
  /** The total size of the in-flight requests of `uid`. */
  inFlightBytes: number;
  /** `incompleteLines` and `unreadResponses` are shared by all uids. */
  readonly incompleteLines: BufferQuota;
  readonly unreadResponses: BufferQuota;
}

const MAX_IN_FLIGHT_REQUESTS = 8192;
/** When the socket's write buffer exceeds this, reading of requests pauses. */
const MAX_UNSENT_BYTES = 64 * 2 ** 20;
/** When unread and batched responses exceed this, large responses are replaced by TOO_LARGE. */
const MAX_BUFFERED_BYTES = 2 ** 30;
const MAX_BACKLOG_BYTES = 512 * 2 ** 20;
/** A message up to this size is exempt from the limits above, so that a client can always cancel and get errors. */
const MAX_EXEMPT_BYTES = 16 * 1024;
const HANGUP_POLL_INTERVAL_MS = 50;
const OVERFLOW_MESSAGE = `The request exceeds the size limit of ${formatSize(MAX_REQUEST_BYTES)}. Send data with run.stdin or files.upload.`;

export class Connection {
  readonly #socket: Socket;
  readonly #handler: RpcHandler;
  readonly #closeController = new AbortController();
  readonly #quota: UserQuota;
  readonly #responseBuffer: BufferOwner;
  #inFlightCount = 0;
  #batchedBytes = 0;
  #isEnding = false;
  #drainResolvers: PromiseWithResolvers<void> | undefined;

  constructor(socket: Socket, quota: UserQuota, createHandler: (connection: Connection) => RpcHandler) {
    this.#socket = socket;
    this.#quota = quota;
    const { uid, incompleteLines, unreadResponses } = quota;
    this.#responseBuffer = {
      uid,
      getByteCount: () => (socket.destroyed ? 0 : socket.writableLength + this.#batchedBytes),
      evict: () => {
        // The client is not reading, so the error goes only to the audit log and the daemon log.
        const cause = `Unread responses on all connections exceed the limit of ${formatSize(unreadResponses.limitBytes)}`;
        this.#handler.recordFailure(new Refusal('BUSY', `${cause}. Closed a connection of uid ${uid}.`), undefined);
        socket.destroy();
      },
    };
    setMaxListeners(0, this.#closeController.signal);
    this.#handler = createHandler(this);
    const lineSplitter = splitLines(MAX_REQUEST_BYTES, {
      onLine: (text) => {
        incompleteLines.update(lineBuffer);
        this.#serveLine(text).catch((error: unknown) => socket.destroy(new Error(getErrorMessage(error))));
      },
      onOverflow: (prefix) =>
        this.#sendError(rpc.parseIdFromPrefix(prefix), new Refusal('TOO_LARGE', OVERFLOW_MESSAGE)),
    });
    const lineBuffer: BufferOwner = {
      uid,
      getByteCount: () => lineSplitter.getBufferedBytes(),
      evict: () => {
        const cause = `Incomplete lines on all connections exceed the limit of ${formatSize(incompleteLines.limitBytes)}`;
        const error = new Refusal('BUSY', `${cause}. Resend the request in a single write.`);
        this.#sendError(rpc.parseIdFromPrefix(lineSplitter.discardLine()), error);
      },
    };
    socket.on('data', (chunk: Buffer) => {
      lineSplitter(chunk);
      incompleteLines.update(lineBuffer);
      if (socket.writableLength > MAX_UNSENT_BYTES) socket.pause();
    });
    socket.on('drain', () => this.#handleDrain());
    socket.on('error', () => socket.destroy());
    socket.on('close', () => {
      lineSplitter.discardLine();
      incompleteLines.update(lineBuffer);
      this.#closeController.abort();
      this.#handleDrain();
    });
    socket.on('end', () => {
      lineSplitter(Buffer.from('\n'));
      this.end();
      // A client may half-close and wait for its responses. No event reports its final close, so poll for it.
      const pollHangup = (): void => {
        if (socket.destroyed || hasHungUp(socket)) socket.destroy();
        else setTimeout(pollHangup, HANGUP_POLL_INTERVAL_MS);
      };
      pollHangup();
    });
  }

  /** Aborts when the socket closes. */
  get closeSignal(): AbortSignal {
    return this.#closeController.signal;
  }

  /** A returned promise signals backpressure: it resolves when the socket drains. */
  notify<M extends keyof Notifications>(method: M, params: Notifications[M]): Promise<void> | undefined {
    return this.#sendMessage({ jsonrpc: '2.0', method, params });
  }

  /** Resolves when the write buffer is at most MAX_UNSENT_BYTES, or the socket has closed. */
  async waitForDrain(): Promise<void> {
    while (this.#socket.writable && this.#socket.writableLength > MAX_UNSENT_BYTES)
      await (this.#drainResolvers ??= Promise.withResolvers()).promise;
  }

  /** Closes the socket once every request in flight has its response. */
  end(): void {
    this.#isEnding = true;
    if (this.#inFlightCount === 0) this.#socket.destroySoon();
  }

  destroy(): void {
    this.#socket.destroy();
  }

  #handleDrain(): void {
    this.#quota.unreadResponses.update(this.#responseBuffer);
    this.#drainResolvers?.resolve();
    this.#drainResolvers = undefined;
    this.#socket.resume();
  }

  /** Returns false if the caller should wait for `drain`. */
  #writeData(data: string | Buffer): boolean {
    const hasCapacity = this.#socket.write(data);
    this.#quota.unreadResponses.update(this.#responseBuffer);
    return hasCapacity;
  }

  #sendMessage(message: object): Promise<void> | undefined {
    if (!this.#socket.writable || this.#writeData(`${JSON.stringify(message)}\n`)) return undefined;
    return (this.#drainResolvers ??= Promise.withResolvers()).promise;
  }

  #sendError(id: RequestId | null, error: unknown): void {
    void this.#sendMessage(this.#createErrorResponse(id, error));
  }

  #createErrorResponse(id: RequestId | null, error: unknown, call?: rpc.Call): rpc.RpcResponse {
    return rpc.createErrorResponse(id, this.#handler.recordFailure(error, call));
  }

  /** Returns a Buffer, so that responses queued for a slow client are stored outside the heap. */
  #serializeResponse(response: rpc.RpcResponse, suffix: string): Buffer {
    const serializeTooLargeError = (reason: string): Buffer => {
      const error = new Refusal('TOO_LARGE', `The request was executed, but ${reason}.`);
      return rpc.serializeResponse(this.#createErrorResponse(response.id, error), suffix);
    };
    let bytes;
    try {
      bytes = rpc.serializeResponse(response, suffix);
    } catch {
      return serializeTooLargeError('its response exceeds the maximum string length. Request the data in chunks');
    }
    if (bytes.length <= MAX_EXEMPT_BYTES || this.#socket.writableLength + this.#batchedBytes < MAX_BUFFERED_BYTES)
      return bytes;
    const cause = `buffered responses exceed the limit of ${formatSize(MAX_BUFFERED_BYTES)}`;
    return serializeTooLargeError(`${cause}. Read pending responses, or send smaller batches`);
  }

  #parseLine(text: string, reservations: DisposableStack): unknown {
    if (text.length > MAX_EXEMPT_BYTES && this.#quota.inFlightBytes + text.length > MAX_BACKLOG_BYTES) {
      const limit = formatSize(MAX_BACKLOG_BYTES);
      throw new Refusal('BUSY', `The in-flight requests of uid ${this.#quota.uid} would exceed the limit of ${limit}.`);
    }
    reservations.use(requestQuota.reserve(text));
    let value: unknown;
    try {
      value = JSON.parse(text.replace(/^\ufeff/, ''));
    } catch (error) {
      const message = `The request is not JSON: ${getErrorMessage(error)}`;
      throw new rpc.MalformedRequestError(rpc.RPC_ERROR_CODES.parse, message);
    }
    if (!Array.isArray(value) || value.length <= MAX_IN_FLIGHT_REQUESTS) return value;
    throw new Refusal('TOO_LARGE', `The batch has ${value.length} requests; the limit is ${MAX_IN_FLIGHT_REQUESTS}.`);
  }

  async #serveLine(text: string): Promise<void> {
    if (text.trim() === '') return;
    using reservations = new DisposableStack();
    let value: unknown;
    try {
      value = this.#parseLine(text, reservations);
    } catch (error) {
      const id = error instanceof rpc.MalformedRequestError ? null : rpc.parseIdFromPrefix(text.slice(0, 256));
      this.#sendError(id, error);
      return;
    }
    const batch = Array.isArray(value) && value.length > 0 ? (value as unknown[]) : undefined;
    const requestCount = batch?.length ?? 1;
    this.#inFlightCount += requestCount;
    this.#quota.inFlightBytes += text.length;
    try {
      if (batch) await this.#serveBatch(batch);
      else {
        const response = await this.#serveRequest(value);
        if (response && this.#socket.writable) this.#writeData(this.#serializeResponse(response, '\n'));
      }
    } finally {
      this.#inFlightCount -= requestCount;
      this.#quota.inFlightBytes -= text.length;
    }
    if (this.#inFlightCount === 0 && this.#isEnding) this.end();
  }

  /** A batch's response can exceed the maximum string length, so each element is serialized separately. */
  async #serveBatch(batch: unknown[]): Promise<void> {
    const serveElement = async (value: unknown): Promise<Buffer[]> => {
      const response = await this.#serveRequest(value);
      if (!response || !this.#socket.writable) return [];
      const bytes = this.#serializeResponse(response, '');
      this.#batchedBytes += bytes.length;
      this.#quota.unreadResponses.update(this.#responseBuffer);
      return [bytes];
    };
    const responses = (await Promise.all(batch.map(serveElement))).flat();
    for (const bytes of responses) this.#batchedBytes -= bytes.length;
    if (responses.length === 0 || !this.#socket.writable) return;
    this.#socket.cork();
    for (const part of [...responses.flatMap((bytes, index) => [index === 0 ? '[' : ',', bytes]), ']\n'])
      this.#socket.write(part);
    this.#socket.uncork();
    this.#quota.unreadResponses.update(this.#responseBuffer);
  }

  async #serveRequest(value: unknown): Promise<rpc.RpcResponse | undefined> {
    let call: rpc.Call | undefined;
    try {
      const { id, method, params } = rpc.parseEnvelope(value);
      const isDepthValid = !isTooDeep(params);
      call = { method, params: isDepthValid ? params : undefined, id: id ?? undefined };
      if (!isDepthValid) throw new Refusal('TOO_LARGE', `"params" exceeds the nesting limit of ${MAX_JSON_DEPTH}.`);
      if (this.#inFlightCount > MAX_IN_FLIGHT_REQUESTS)
        throw new Refusal('BUSY', `The connection exceeds the limit of ${MAX_IN_FLIGHT_REQUESTS} in-flight requests.`);
      const result = (await this.#handler.handle(call)) ?? {};
      if (id === undefined) return undefined;
      if (!rpc.hasLongOutput(result)) return { jsonrpc: '2.0', id, result };
      return { jsonrpc: '2.0', id, resultParts: await rpc.serializeResultInSlices(result) };
    } catch (error) {
      const errorResponse = this.#createErrorResponse(rpc.getRequestId(value), error, call);
      return call && !Object.hasOwn(value as object, 'id') ? undefined : errorResponse;
    }
  }
}
