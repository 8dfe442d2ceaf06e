import { Socket } from 'node:net';
import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import { hasHungUp, hasInput } from '../../os/ffi/descriptors.ts';
import { createFrameDecoder } from './frames.ts';

const READ_BUFFER_BYTES = 16 * 1024;
/** Bounds `drain` if the peer writes continuously. This many reads empty a full socket buffer. */
const MAX_DRAIN_READS = 32;

/** The daemon's end of the socket to a supervisor. */
export class Channel implements Disposable {
  readonly closed: Promise<unknown>;
  readonly #socket: Socket;
  readonly #fd: number;
  /** Messages received before `listen` was called. */
  readonly #pendingMessages: string[][] = [];
  #onMessage = (fields: string[]): void => void this.#pendingMessages.push(fields);
  #readCount = 0;

  constructor(fd: number, onMalformedFrame: () => void) {
    const buffer = Buffer.allocUnsafeSlow(READ_BUFFER_BYTES);
    const decodeChunk = createFrameDecoder((fields) => this.#onMessage(fields), onMalformedFrame);
    const handleRead = (byteCount: number): boolean => {
      decodeChunk(Buffer.from(buffer.subarray(0, byteCount)));
      this.#readCount++;
      return true;
    };
    this.#fd = fd;
    this.#socket = new Socket({ fd, onread: { buffer, callback: handleRead } }).on('error', () => undefined);
    this.closed = new Promise((resolve) => this.#socket.on('close', resolve));
  }

  listen(onMessage: (fields: string[]) => void): void {
    this.#onMessage = onMessage;
    for (const fields of this.#pendingMessages.splice(0)) onMessage(fields);
  }

  /** Drops `frame` if the supervisor has exited: the failed write would destroy the socket and its unread messages. */
  send(frame: Buffer): void {
    if (!this.#socket.destroyed && !hasHungUp(this.#socket)) this.#socket.write(frame);
  }

  /** Resolves when the data that is buffered in the socket has been passed to the listener. */
  async drain(): Promise<void> {
    const maxReadCount = this.#readCount + MAX_DRAIN_READS;
    while (!this.#socket.destroyed && this.#readCount < maxReadCount && hasInput(this.#fd)) await yieldToEventLoop();
  }

  [Symbol.dispose](): void {
    this.#socket.destroy();
  }
}
