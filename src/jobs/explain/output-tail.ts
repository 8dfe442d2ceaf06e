import { stripEscapes } from '../../common/escape.ts';

/** The last `maxBytes` of a stream. Retains chunks without copying them. */
export class OutputTail {
  readonly #maxBytes: number;
  readonly #chunks: Buffer[] = [];
  #byteCount = 0;

  constructor(maxBytes: number) {
    this.#maxBytes = maxBytes;
  }

  append(chunk: Buffer): void {
    this.#chunks.push(chunk);
    this.#byteCount += chunk.length;
    while (this.#byteCount - (this.#chunks[0]?.length ?? 0) >= this.#maxBytes)
      this.#byteCount -= this.#chunks.shift()?.length ?? 0;
  }

  getText(): string {
    return stripEscapes(Buffer.concat(this.#chunks).subarray(-this.#maxBytes).toString());
  }
}
