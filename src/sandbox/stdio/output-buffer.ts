/** Caps `limits.output`, since a result must fit in one line of JSON. */
export const MAX_BUFFERED_BYTES = 64 * 2 ** 20;
/** Extra capacity for the chunk that exceeds the limit. */
const HEADROOM_BYTES = 2 ** 16;

const isContinuationByte = (byte: number | undefined): boolean => byte !== undefined && byte >> 6 === 2;

/** Retains the head and tail of a stream, in memory proportional to `limitBytes`. */
export class OutputBuffer {
  totalBytes = 0;
  readonly #limitBytes: number;
  /** A single buffer: with one-byte writes, a list of chunks would use 100 times more memory. */
  #buffer = Buffer.alloc(0);
  #bufferedBytes = 0;

  constructor(limitBytes: number) {
    this.#limitBytes = Math.min(limitBytes, MAX_BUFFERED_BYTES);
  }

  append(chunk: Buffer): void {
    this.totalBytes += chunk.length;
    const requiredBytes = this.#bufferedBytes + chunk.length;
    if (requiredBytes > this.#buffer.length) {
      const capacityBytes = Math.min(2 * requiredBytes, 2 * this.#limitBytes + HEADROOM_BYTES);
      const resizedBuffer = Buffer.allocUnsafe(Math.max(requiredBytes, capacityBytes));
      this.#buffer.copy(resizedBuffer, 0, 0, this.#bufferedBytes);
      this.#buffer = resizedBuffer;
    }
    this.#bufferedBytes += chunk.copy(this.#buffer, this.#bufferedBytes);
    if (this.#bufferedBytes <= 2 * this.#limitBytes) return;
    const halfLimit = Math.ceil(this.#limitBytes / 2);
    this.#buffer.copyWithin(halfLimit, this.#bufferedBytes - halfLimit, this.#bufferedBytes);
    this.#bufferedBytes = 2 * halfLimit;
  }

  /** Returns at most `maxBytes`, with a truncation marker if it fits. Never splits a UTF-8 character. */
  getTruncated(maxBytes: number): Buffer {
    const retainedData = this.#buffer.subarray(0, this.#bufferedBytes);
    if (this.totalBytes <= maxBytes) return retainedData;
    const formatMarker = (omittedBytes: number): string => `\n[cordon: ${omittedBytes} bytes truncated]\n`;
    const hasMarker = maxBytes >= 2 * formatMarker(this.totalBytes).length;
    const contentBytes = maxBytes - (hasMarker ? formatMarker(this.totalBytes).length : 0);
    let headBytes = Math.ceil(contentBytes / 2);
    let tailOffset = retainedData.length - Math.floor(contentBytes / 2);
    for (let step = 0; step < 3 && headBytes > 0 && isContinuationByte(retainedData[headBytes]); step++) headBytes--;
    for (let step = 0; step < 3 && isContinuationByte(retainedData[tailOffset]); step++) tailOffset++;
    const marker = hasMarker ? formatMarker(this.totalBytes - headBytes - (retainedData.length - tailOffset)) : '';
    return Buffer.concat([retainedData.subarray(0, headBytes), Buffer.from(marker), retainedData.subarray(tailOffset)]);
  }
}

/** Divides `limitBytes` between the two streams, so that heavy output on one does not displace the other. */
export function truncateOutput(
  stdout: OutputBuffer,
  stderr: OutputBuffer,
  limitBytes: number,
): { stdout: Buffer; stderr: Buffer; truncated: boolean } {
  const maxBytes = Math.min(limitBytes, MAX_BUFFERED_BYTES);
  const stderrBytes = Math.min(stderr.totalBytes, Math.max(Math.floor(maxBytes / 2), maxBytes - stdout.totalBytes));
  return {
    stdout: stdout.getTruncated(maxBytes - stderrBytes),
    stderr: stderr.getTruncated(stderrBytes),
    truncated: stdout.totalBytes + stderr.totalBytes > maxBytes,
  };
}
