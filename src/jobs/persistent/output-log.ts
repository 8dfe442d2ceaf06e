import type { OutputSlice } from '../../common/protocol/results.ts';
import { MAX_BUFFERED_BYTES } from '../../sandbox/stdio/output-buffer.ts';
import type { Encoding } from '../output.ts';

const MAX_SLICE_BYTES = 4 * 2 ** 20;
/** The maximum total buffer size of all logs in the daemon. */
const MAX_RETAINED_BYTES = 256 * 2 ** 20;

/** The logs whose buffer is not empty. */
const allocatedLogs = new Set<OutputLog>();
// eslint-disable-next-line no-restricted-syntax -- MAX_RETAINED_BYTES bounds the whole process.
let retainedBytes = 0;

/** Returns the length of `bytes`, excluding an incomplete UTF-8 sequence at the end. */
function getCompleteUtf8Length(bytes: Buffer): number {
  for (let tailLength = 1; tailLength <= Math.min(3, bytes.length); tailLength++) {
    const byte = bytes.readUInt8(bytes.length - tailLength);
    if (byte >> 6 !== 2) return Math.clz32(~(byte << 24)) > tailLength ? bytes.length - tailLength : bytes.length;
  }
  return bytes.length;
}

/** The most recent output of a background process, readable from any offset. */
export class OutputLog implements Disposable {
  readonly #limitBytes: number;
  #buffer = Buffer.alloc(0);
  /** The stream offset of the buffer's first byte. `#endOffset` is one past its last byte. */
  #startOffset = 0;
  #endOffset = 0;
  #isEnded = false;
  #isDisposed = false;
  readonly #waiters = new Set<(value: undefined) => void>();

  constructor(limitBytes: number) {
    this.#limitBytes = Math.min(limitBytes, MAX_BUFFERED_BYTES);
  }

  get droppedBytes(): number {
    return Math.max(this.#startOffset, this.#endOffset - this.#limitBytes);
  }

  append(chunk: Buffer): void {
    if (this.#isDisposed) return;
    if (this.#endOffset - this.#startOffset + chunk.length > this.#buffer.length) {
      this.#reallocateBuffer(this.droppedBytes, Math.ceil(1.5 * (this.#endOffset - this.droppedBytes + chunk.length)));
    }
    this.#endOffset += chunk.copy(this.#buffer, this.#endOffset - this.#startOffset);
    OutputLog.#enforceTotalLimit();
    this.#notifyWaiters();
  }

  end(): void {
    this.#isEnded = true;
    this.#reallocateBuffer(this.droppedBytes, this.#endOffset - this.droppedBytes);
    this.#notifyWaiters();
  }

  async read(requestedOffset: number, encoding: Encoding, timeoutMs = 0): Promise<OutputSlice> {
    for (const deadline = performance.now() + timeoutMs; ;) {
      const slice = this.#readSlice(requestedOffset, encoding);
      const remainingMs = deadline - performance.now();
      if (slice.data || slice.ended || remainingMs <= 0) return slice;
      const { promise, resolve } = Promise.withResolvers<undefined>();
      using _timer = setTimeout(resolve, remainingMs, undefined);
      this.#waiters.add(resolve);
      await promise;
      this.#waiters.delete(resolve);
    }
  }

  [Symbol.dispose](): void {
    this.#isDisposed = true;
    this.#reallocateBuffer(this.#endOffset, 0);
  }

  /** Halves the largest buffer until the total is within MAX_RETAINED_BYTES, so that small logs are not truncated. */
  static #enforceTotalLimit(): void {
    while (retainedBytes > MAX_RETAINED_BYTES) {
      const log = allocatedLogs.values().reduce((a, b) => (b.#buffer.length > a.#buffer.length ? b : a));
      const tailBytes = Math.floor((log.#endOffset - log.droppedBytes) / 2);
      log.#reallocateBuffer(log.#endOffset - tailBytes, tailBytes);
    }
  }

  /** Copies the output that starts at `offset` into a new buffer of `capacityBytes`. */
  #reallocateBuffer(offset: number, capacityBytes: number): void {
    const retainedOutput = this.#buffer.subarray(offset - this.#startOffset, this.#endOffset - this.#startOffset);
    retainedBytes += capacityBytes - this.#buffer.length;
    this.#buffer = Buffer.concat([retainedOutput], capacityBytes);
    this.#startOffset = offset;
    if (capacityBytes > 0) allocatedLogs.add(this);
    else allocatedLogs.delete(this);
  }

  #readSlice(requestedOffset: number, encoding: Encoding): OutputSlice {
    const offset = Math.max(requestedOffset, this.droppedBytes);
    const endOffset = Math.min(this.#endOffset, offset + MAX_SLICE_BYTES);
    const rawBytes = this.#buffer.subarray(offset - this.#startOffset, endOffset - this.#startOffset);
    const isEnded = this.#isEnded && offset + rawBytes.length >= this.#endOffset;
    const bytes = encoding === 'utf8' && !isEnded ? rawBytes.subarray(0, getCompleteUtf8Length(rawBytes)) : rawBytes;
    return { data: bytes.toString(encoding), offset, next: offset + bytes.length, ended: isEnded };
  }

  #notifyWaiters(): void {
    for (const resolve of this.#waiters) resolve(undefined);
  }
}
