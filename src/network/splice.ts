import type net from 'node:net';
import type { ConnectionTracker } from './connection-tracker.ts';
import type { RequestChecker } from './http/request-checker.ts';
import { resetSocket } from './socket-reset.ts';

const [MIN_BUFFER_BYTES, MAX_BUFFER_BYTES] = [16 * 1024, 1024 * 1024];

/** Copies bytes in both directions between a job and a server, with back-pressure and half-close. */
export class Splice {
  readonly #activityResolvers = Promise.withResolvers<true>();
  /** Resolves when the server first sends data or closes. */
  readonly serverActivity = this.#activityResolvers.promise;
  hasServerData = false;
  readonly #signalActivity = (): void => this.#activityResolvers.resolve(true);
  readonly #client: net.Socket;
  readonly #tracker: ConnectionTracker;
  readonly #onFailure: (error: unknown) => void;
  #server: net.Socket | undefined;
  #buffer = Buffer.allocUnsafeSlow(MIN_BUFFER_BYTES);
  #isDetached = false;

  constructor(client: net.Socket, tracker: ConnectionTracker, onFailure: (error: unknown) => void) {
    this.#client = client;
    this.#tracker = tracker;
    this.#onFailure = onFailure;
  }

  /** Server data is read into one reused buffer, which grows whenever a read fills it. */
  readonly onread: net.OnReadOpts = {
    buffer: () => this.#buffer,
    callback: (length) => {
      const bytes = this.#buffer.subarray(0, length);
      if (length === this.#buffer.length && length < MAX_BUFFER_BYTES)
        this.#buffer = Buffer.allocUnsafeSlow(length * 4);
      this.#writeToClient(bytes);
      return true;
    },
  };

  /** Starts forwarding from `server` to the client. */
  attachServer(server: net.Socket): void {
    this.#server = server;
    if (this.#isDetached || this.#client.destroyed) return void server.destroy();
    server.on('data', (chunk: Buffer) => this.#writeToClient(chunk)).resume();
    this.#propagateEnd(server, this.#client);
    this.#client.once('close', () => {
      if (this.#client.errored ?? !this.#client.readableEnded) resetSocket(server);
      else server.destroySoon();
    });
    server.once('end', this.#signalActivity).once('close', () => {
      this.#signalActivity();
      if (!this.#isDetached && (server.errored ?? !server.readableEnded)) resetSocket(this.#client);
    });
  }

  /** Starts forwarding to the server. Rejects with DeniedError. An Upgrade request leaves the client paused. */
  forwardToServer(requestChecker?: RequestChecker): Promise<'ended' | 'upgrade'> {
    const [client, server] = [this.#client, this.#server];
    if (!server || client.destroyed) return Promise.resolve('ended');
    return new Promise((resolve, reject: (error: Error) => void) => {
      client.once('close', () => resolve('ended'));
      const forwardChunk = (chunk: Buffer): void => {
        try {
          this.#tracker.countBytes(chunk.length);
          if (!server.write(requestChecker?.push(chunk) ?? chunk)) client.pause();
        } catch (error) {
          client.off('data', forwardChunk);
          reject(error as Error);
          return;
        }
        if (!requestChecker?.upgradeBytes) return;
        client.off('data', forwardChunk).pause().unshift(requestChecker.upgradeBytes);
        resolve('upgrade');
      };
      server.on('drain', () => client.resume());
      client.on('data', forwardChunk).resume();
      this.#propagateEnd(client, server);
    });
  }

  /** Destroys the server socket, and leaves the client socket open for the caller. */
  detachServer(): void {
    this.#isDetached = true;
    this.#server?.destroy();
  }

  #propagateEnd(source: net.Socket, destination: net.Socket): void {
    if (source.readableEnded) destination.end();
    else source.once('end', () => this.#isDetached || destination.end());
  }

  #writeToClient(bytes: Buffer): void {
    this.hasServerData = true;
    this.#signalActivity();
    try {
      this.#tracker.countBytes(bytes.length);
    } catch (error) {
      this.#onFailure(error);
      resetSocket(this.#client);
      return;
    }
    let isWritePending = false;
    this.#client.write(bytes, () => isWritePending && this.#server?.resume());
    // Until the write completes, the next read would overwrite the buffer.
    isWritePending = this.#client.writableLength > 0;
    // Without a pause, libuv would perform up to 32 consecutive full reads and starve other jobs.
    const shouldYield = bytes.length === MAX_BUFFER_BYTES;
    if (isWritePending || shouldYield) this.#server?.pause();
    if (!isWritePending && shouldYield) setImmediate(() => this.#server?.resume());
  }
}
