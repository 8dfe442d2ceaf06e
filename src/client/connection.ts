import { constants } from 'node:buffer';
import type { Socket } from 'node:net';
import { splitLines } from '../common/protocol/line-splitter.ts';
import { getErrorMessage, Refusal, type RefusalCode } from '../common/protocol/refusal.ts';
import type { Method, Params } from '../common/protocol/requests.ts';
import type { Notifications, Results } from '../common/protocol/responses.ts';
import { MAX_REQUEST_BYTES, type RequestId } from '../common/protocol/wire.ts';
import { DaemonError, UndeliveredRequestError } from './daemon-error.ts';

export type Notification = { [N in keyof Notifications]: { method: N; params: Notifications[N] } }[keyof Notifications];
type Listener = (notification: Notification) => void;

interface RpcError {
  message: string;
  data?: { code?: RefusalCode } & Record<string, unknown>;
}

interface RpcResponse {
  id: RequestId | null;
  result?: unknown;
  error?: RpcError;
}

interface PendingRequest {
  resolve(result: unknown): void;
  reject(error: Error): void;
  listener: Listener | undefined;
  isDelivered: boolean;
}

const CONNECTION_LOST_MESSAGE = 'the connection to the daemon was lost';

function toError({ message, data: { code, ...details } = {} }: RpcError): Error {
  return code ? new Refusal(code, message, details) : new DaemonError('DAEMON_FAILED', message);
}

/** JSON-RPC over one socket. It keeps the process alive only while a request is in flight. */
export class Connection {
  readonly #socket: Socket;
  readonly #pendingRequests = new Map<RequestId, PendingRequest>();
  #lastId = 0;

  constructor(socket: Socket) {
    this.#socket = socket.unref();
    const closeWithError = (message: string): void => this.close(new DaemonError('DAEMON_FAILED', message));
    const parseChunk = splitLines(constants.MAX_STRING_LENGTH, {
      onLine: (text) => this.#handleMessage(JSON.parse(text) as RpcResponse | Notification),
      onOverflow: () => closeWithError(`the response exceeds ${constants.MAX_STRING_LENGTH} bytes; stream the output`),
    });
    socket.on('data', (chunk: Buffer) => {
      try {
        parseChunk(chunk);
      } catch (error) {
        closeWithError(`cannot parse the daemon's response: ${getErrorMessage(error)}`);
      }
    });
    // 'close' follows every error.
    socket.on('error', () => undefined).on('close', () => this.close());
  }

  get isOpen(): boolean {
    return this.#socket.writable;
  }

  get isIdle(): boolean {
    return this.#pendingRequests.size === 0;
  }

  /** Sends a request, and returns its id synchronously. `listener` receives the notifications with that id. */
  sendRequest<M extends Method>(
    method: M,
    params: Params<M>,
    listener?: Listener,
  ): { id: number; response: Promise<Results[M]> } {
    const id = ++this.#lastId;
    const line = Buffer.from(`${JSON.stringify({ jsonrpc: '2.0', id, method, params })}\n`);
    if (line.length > MAX_REQUEST_BYTES) {
      const message = `the ${method} request has ${line.length} bytes; the limit is ${MAX_REQUEST_BYTES}`;
      throw new Refusal('TOO_LARGE', message);
    }
    if (!this.isOpen) throw new UndeliveredRequestError('CONNECTION_LOST', CONNECTION_LOST_MESSAGE);
    const response = new Promise<Results[M]>((resolve, reject) => {
      const request: PendingRequest = { resolve, reject, listener, isDelivered: true };
      this.#pendingRequests.set(id, request);
      this.#socket.ref().write(line, (error) => (request.isDelivered = !error));
    });
    return { id, response };
  }

  async call<M extends Method>(method: M, params: Params<M>): Promise<Results[M]> {
    return this.sendRequest(method, params).response;
  }

  /** Stops reading from the socket, which applies backpressure to the daemon. */
  pause(): void {
    this.#socket.pause();
  }

  resume(): void {
    this.#socket.resume();
  }

  /** Rejects all pending requests. The daemon cancels the jobs of a closed connection. */
  close(reason?: Error): void {
    this.#socket.destroy();
    for (const request of this.#pendingRequests.values()) {
      const ErrorClass = request.isDelivered ? DaemonError : UndeliveredRequestError;
      request.reject(reason ?? new ErrorClass('CONNECTION_LOST', CONNECTION_LOST_MESSAGE));
    }
    this.#pendingRequests.clear();
  }

  #handleMessage(message: RpcResponse | Notification): void {
    if ('method' in message) this.#pendingRequests.get(message.params.id)?.listener?.(message);
    // An error with a null id matches no request, so one pending request would never settle.
    else if (message.id === null) this.close(message.error && toError(message.error));
    else this.#settleRequest(message.id, message);
  }

  #settleRequest(id: RequestId, { result, error }: RpcResponse): void {
    const request = this.#pendingRequests.get(id);
    this.#pendingRequests.delete(id);
    if (this.isIdle) this.#socket.unref();
    if (error) request?.reject(toError(error));
    else request?.resolve(result);
  }
}
