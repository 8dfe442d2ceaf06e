import type { Socket } from 'node:net';
import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import { hasInput } from '../../os/ffi/descriptors.ts';

/** Consumes a chunk of output. If it returns a promise, reading pauses until that resolves. */
export type Sink = (chunk: Buffer) => Promise<void> | undefined;

/** An upper bound on the kernel buffer size of a pipe or terminal. */
const MAX_KERNEL_BUFFER_BYTES = 2 ** 20 + 2 ** 17;
/** Without a yield, libuv reads up to 2 MB from one stream per event loop iteration, which delays other jobs. */
const BYTES_PER_YIELD = 2 ** 17;

/** The daemon's end of a job's output stream. Without a `sink`, output is read and discarded. */
export class OutputReader {
  sink: Sink | undefined;
  readonly #stream: Socket;
  readonly #fd: number;
  #deliveredBytes = 0;
  #nextYieldOffset = BYTES_PER_YIELD;
  #isDraining = false;

  constructor(stream: Socket, fd: number) {
    this.#stream = stream;
    this.#fd = fd;
    stream.on('data', (chunk: Buffer) => {
      this.#deliveredBytes += chunk.length;
      const backpressure = this.sink?.(chunk) ?? this.#maybeYieldToEventLoop();
      if (!backpressure || this.#isDraining) return;
      stream.pause();
      void backpressure.then(() => stream.resume());
    });
  }

  /**
   * Delivers all output written so far. Does not wait for end of file, since a background process may keep the stream
   * open and continue to write.
   */
  async drain(): Promise<void> {
    const stream = this.#stream;
    const endOffset = this.#deliveredBytes + stream.readableLength + MAX_KERNEL_BUFFER_BYTES;
    this.#isDraining = true;
    stream.resume();
    const hasPendingData = (): boolean => stream.readableLength > 0 || hasInput(this.#fd);
    while (!stream.destroyed && this.#deliveredBytes < endOffset && hasPendingData()) await yieldToEventLoop();
    this.#isDraining = false;
  }

  /** Closes the stream, so that the job's next write raises SIGPIPE. */
  close(): void {
    this.#stream.destroy();
  }

  #maybeYieldToEventLoop(): Promise<void> | undefined {
    if (this.#deliveredBytes < this.#nextYieldOffset) return undefined;
    this.#nextYieldOffset = this.#deliveredBytes + BYTES_PER_YIELD;
    return yieldToEventLoop();
  }
}
