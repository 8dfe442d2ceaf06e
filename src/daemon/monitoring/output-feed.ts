import { StringDecoder } from 'node:string_decoder';
import type { StreamRedactor } from '../../common/redaction/redactor.ts';

/** The length of preceding text that is searched together with new text. It exceeds that of a private key. */
const CONTEXT_LENGTH = 16 * 2 ** 10;
const MAX_BUFFERED_BYTES = 64 * 2 ** 10;
const EMPTY_BUFFER = Buffer.alloc(0);

function getCommonPrefixLength(a: string, b: string): number {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length++;
  return length;
}

/**
 * Buffers one stream's latest output for watchers. `append` never blocks: it drops the oldest bytes. Redaction uses
 * patterns, so text is returned in whole lines, and searched together with the preceding text.
 */
export class OutputFeed {
  readonly #redactor: StreamRedactor;
  readonly #redact: (text: string) => string;
  readonly #decoder = new StringDecoder();
  #buffer: Buffer = EMPTY_BUFFER;
  #hasGap = false;
  #skippedBytes: number;
  /** The start of the current line was skipped, so the rest of it cannot be redacted reliably. */
  #isMidLine: boolean;
  #context = '';
  #partialLine = '';

  /** `redactor` handles secrets that may span lines. `startPosition` is the stream position at the first subscription. */
  constructor(
    redactor: StreamRedactor,
    redact: (text: string) => string,
    startPosition: { bytes: number; isMidLine: boolean },
  ) {
    this.#redactor = redactor;
    this.#redact = redact;
    this.#skippedBytes = startPosition.bytes;
    this.#isMidLine = startPosition.isMidLine;
  }

  get bufferedBytes(): number {
    return this.#buffer.length;
  }

  append(chunk: Buffer): void {
    const excessBytes = this.#buffer.length + chunk.length - MAX_BUFFERED_BYTES;
    if (excessBytes <= 0) {
      this.#buffer = Buffer.concat([this.#buffer, chunk]);
      return;
    }
    // A full buffer is shifted in place, so that heavy output allocates nothing.
    const buffer = this.#buffer.length === MAX_BUFFERED_BYTES ? this.#buffer : Buffer.allocUnsafe(MAX_BUFFERED_BYTES);
    chunk.subarray(-MAX_BUFFERED_BYTES).copy(buffer, this.#buffer.subarray(excessBytes).copy(buffer));
    this.#buffer = buffer;
    this.#skippedBytes += excessBytes;
    this.#hasGap = true;
  }

  /** Discards the unread bytes of a job that has ended. */
  discardUnread(): void {
    this.#skippedBytes += this.#buffer.length;
    this.#buffer = EMPTY_BUFFER;
    this.#hasGap = true;
  }

  takeText(isLast: boolean): { skipped: number; data: string } {
    const text = this.#skipTextAfterGap(this.#decodeBuffer(isLast));
    const endOffset = isLast ? text.length : Math.max(text.lastIndexOf('\n'), text.lastIndexOf('\r')) + 1;
    const output = { skipped: this.#skippedBytes, data: this.#redactTextInContext(text.slice(0, endOffset)) };
    this.#skippedBytes = 0;
    this.#partialLine = text.slice(endOffset);
    if (this.#partialLine.length > MAX_BUFFERED_BYTES)
      this.#partialLine = this.#skipPrefix(this.#partialLine, Infinity);
    return output;
  }

  #decodeBuffer(isLast: boolean): string {
    if (this.#hasGap) {
      this.#skippedBytes += Buffer.byteLength(this.#partialLine) + this.#redactor.end().length;
      this.#partialLine = this.#decoder.end();
    }
    const bytes = Buffer.concat([this.#redactor.push(this.#buffer), isLast ? this.#redactor.end() : EMPTY_BUFFER]);
    this.#buffer = EMPTY_BUFFER;
    return this.#partialLine + (isLast ? this.#decoder.end(bytes) : this.#decoder.write(bytes));
  }

  /** Skips the text that follows a gap, and keeps it only as redaction context. */
  #skipTextAfterGap(text: string): string {
    const hadGap = this.#hasGap;
    if (!hadGap && !this.#isMidLine) return text;
    const searchOffset = hadGap ? CONTEXT_LENGTH : 0;
    const nextLineOffset = text.indexOf('\n', searchOffset) + 1;
    this.#hasGap = false;
    this.#isMidLine = !hadGap && nextLineOffset === 0;
    return this.#skipPrefix(text, nextLineOffset || (hadGap ? CONTEXT_LENGTH : Infinity));
  }

  #skipPrefix(text: string, length: number): string {
    const skippedText = text.slice(0, length);
    this.#skippedBytes += Buffer.byteLength(skippedText);
    this.#context = (this.#context + skippedText).slice(-CONTEXT_LENGTH);
    return text.slice(length);
  }

  #redactTextInContext(text: string): string {
    if (text === '') return text;
    const textWithContext = this.#context + text;
    const redactedWithContext = this.#redact(textWithContext);
    const contextLength = getCommonPrefixLength(this.#redact(this.#context), redactedWithContext);
    this.#context = textWithContext.slice(-CONTEXT_LENGTH);
    return redactedWithContext.slice(contextLength);
  }
}
