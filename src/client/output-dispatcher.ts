import { Writable } from 'node:stream';
import type { RunResult, StreamName } from '../common/protocol/results.ts';
import type { OutputHandler } from './options.ts';

/** A stream is paused when its handler's queue exceeds this size, and resumed at half of this size. */
const HIGH_WATER_MARK_BYTES = 8 * 2 ** 20;
/** The buffer limit for a stream that has no handler while the other stream has one. */
const MAX_BUFFERED_BYTES = 10 * 2 ** 20;

type OutputHandlers = Record<StreamName, OutputHandler | undefined>;
type PauseCallback = (stream: StreamName, isPaused: boolean) => void;

const createBuffer = (): { chunks: Buffer[]; byteCount: number } => ({ chunks: [], byteCount: 0 });

/** Passes streamed output to its handlers in order, and pauses a stream in the daemon while its queue is full. */
export class OutputDispatcher {
  readonly #setStreamPaused: PauseCallback;
  readonly #pausedStreams = new Set<StreamName>();
  readonly #queues: Partial<Record<StreamName, Writable>> = {};
  readonly #buffers = { stdout: createBuffer(), stderr: createBuffer() };

  constructor(handlers: OutputHandlers, setStreamPaused: PauseCallback, onError: (error: unknown) => void) {
    this.#setStreamPaused = setStreamPaused;
    for (const stream of ['stdout', 'stderr'] as const) {
      const handler = handlers[stream];
      if (!handler) continue;
      const writeChunk = (chunk: Buffer, _: unknown, callback: () => void): void => {
        Promise.try(handler, chunk).then(() => {
          callback();
          const hasDrained = queue.writableLength <= HIGH_WATER_MARK_BYTES / 2;
          if (hasDrained && this.#pausedStreams.delete(stream)) setStreamPaused(stream, false);
        }, onError);
      };
      const queue = (this.#queues[stream] = new Writable({ write: writeChunk }));
    }
  }

  dispatchChunk(stream: StreamName, chunk: Buffer): void {
    const queue = this.#queues[stream];
    if (queue) {
      queue.write(chunk);
      if (queue.writableLength <= HIGH_WATER_MARK_BYTES || this.#pausedStreams.has(stream)) return;
      this.#pausedStreams.add(stream);
      this.#setStreamPaused(stream, true);
    } else {
      const buffer = this.#buffers[stream];
      if (buffer.byteCount < MAX_BUFFERED_BYTES) buffer.chunks.push(chunk);
      buffer.byteCount += chunk.length;
    }
  }

  /** Returns the output of the streams that have no handler. */
  getBufferedOutput(encoding: BufferEncoding): Pick<RunResult, StreamName | 'truncated'> {
    const { stdout, stderr } = this.#buffers;
    const decodeBuffer = ({ chunks, byteCount }: typeof stdout): string =>
      Buffer.concat(chunks, Math.min(byteCount, MAX_BUFFERED_BYTES)).toString(encoding);
    return {
      stdout: decodeBuffer(stdout),
      stderr: decodeBuffer(stderr),
      truncated: Math.max(stdout.byteCount, stderr.byteCount) > MAX_BUFFERED_BYTES,
    };
  }

  /** Resolves when the handlers have consumed all queued output. */
  async waitUntilDrained(): Promise<void> {
    await Promise.all(Object.values(this.#queues).map((queue) => new Promise((resolve) => queue.end(resolve))));
  }
}
