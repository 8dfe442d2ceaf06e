import { getEncodings } from './encodings.ts';

export interface KnownSecret {
  readonly name: string;
  readonly value: string;
}

interface SearchPattern {
  readonly bytes: Buffer;
  /** Undefined if the match is replaced with `*` bytes. */
  readonly label: Buffer | undefined;
}

const EMPTY_BUFFER = Buffer.alloc(0);
const MAX_RELEASED_BYTES = 3;
/** MAX_RELEASED_BYTES would be a large part of a shorter pattern. */
const MIN_RELEASED_PATTERN_BYTES = 12;

function findMatches(patterns: readonly SearchPattern[], data: Buffer) {
  const matches = [];
  for (const { bytes, label } of patterns) {
    for (let start = data.indexOf(bytes); start !== -1; start = data.indexOf(bytes, start + 1)) {
      matches.push({ start, end: start + bytes.length, label });
    }
  }
  return matches.sort((a, b) => a.start - b.start || b.end - a.end);
}

/** Returns the offset of the longest suffix of `data` that is a prefix of a pattern. */
function findPartialMatchOffset(patterns: readonly SearchPattern[], data: Buffer): number {
  let flushOffset = data.length;
  for (const { bytes } of patterns) {
    const firstByte = bytes.readUInt8(0);
    let offset = data.indexOf(firstByte, Math.max(0, data.length - bytes.length + 1));
    while (offset !== -1 && offset < flushOffset && data.compare(bytes, 0, data.length - offset, offset) !== 0) {
      offset = data.indexOf(firstByte, offset + 1);
    }
    if (offset !== -1 && offset < flushOffset) flushOffset = offset;
  }
  return flushOffset;
}

/** Redacts one stream. The output is independent of chunk boundaries, and may share memory with the input. */
export class StreamRedactor {
  readonly #patterns: readonly SearchPattern[];
  #bufferedData = EMPTY_BUFFER;
  /** The number of buffered bytes that belong to an already replaced match. Matches can overlap. */
  #replacedBytes = 0;
  /** The number of buffered bytes that `releasePrefix` has already returned. */
  #releasedBytes = 0;

  constructor(patterns: readonly SearchPattern[]) {
    this.#patterns = patterns;
  }

  push(chunk: Buffer): Buffer {
    const data = this.#bufferedData.length > 0 ? Buffer.concat([this.#bufferedData, chunk]) : chunk;
    return this.#flushBytes(data, findPartialMatchOffset(this.#patterns, data));
  }

  /**
   * Returns the buffered bytes if there are at most MAX_RELEASED_BYTES, so that a prompt or a terminal query that ends
   * like the start of a secret is complete. If the secret follows, the rest of it is still replaced. The start of a
   * pattern shorter than MIN_RELEASED_PATTERN_BYTES stays buffered.
   */
  releasePrefix(): Buffer {
    const data = this.#bufferedData;
    if (data.length > MAX_RELEASED_BYTES) return EMPTY_BUFFER;
    const shortPatterns = this.#patterns.filter(({ bytes }) => bytes.length < MIN_RELEASED_PATTERN_BYTES);
    if (findPartialMatchOffset(shortPatterns, data) < data.length || findMatches(shortPatterns, data).length > 0)
      return EMPTY_BUFFER;
    const prefix = data.subarray(Math.max(this.#replacedBytes, this.#releasedBytes));
    this.#releasedBytes = data.length;
    return prefix;
  }

  /** Returns the buffered bytes, and resets the redactor for a new stream. */
  end(): Buffer {
    return this.#flushBytes(this.#bufferedData, this.#bufferedData.length);
  }

  #flushBytes(data: Buffer, flushOffset: number): Buffer {
    const parts: Buffer[] = [];
    let matchEnd = this.#replacedBytes;
    let offset = Math.max(matchEnd, this.#releasedBytes);
    for (const { start, end, label } of findMatches(this.#patterns, data)) {
      if (start >= flushOffset || end <= offset) continue;
      if (start > offset) parts.push(data.subarray(offset, start));
      if (!label) parts.push(Buffer.alloc(end - Math.max(offset, start), '*'));
      else if (start >= matchEnd) parts.push(label);
      offset = matchEnd = end;
    }
    const trailingData = data.subarray(offset, Math.max(offset, flushOffset));
    this.#bufferedData = Buffer.from(data.subarray(flushOffset));
    this.#replacedBytes = Math.max(0, matchEnd - flushOffset);
    this.#releasedBytes = Math.max(0, this.#releasedBytes - flushOffset);
    return parts.length > 0 ? Buffer.concat([...parts, trailingData]) : trailingData;
  }
}

/** Redacts known secret values in every encoding that `getEncodings` returns. */
export class Redaction {
  readonly #patterns: readonly SearchPattern[];

  private constructor(patterns: readonly SearchPattern[]) {
    this.#patterns = patterns;
  }

  /** Replaces each secret with `[redacted:NAME]`. */
  static createWithLabels(secrets: readonly KnownSecret[]): Redaction {
    return new Redaction(
      secrets.flatMap(({ name, value }) =>
        getEncodings(value).map((bytes) => ({ bytes, label: Buffer.from(`[redacted:${name}]`) })),
      ),
    );
  }

  /** Replaces each byte of a value with `*`, which keeps Content-Length and length-prefixed formats valid. */
  static createWithMasks(values: readonly string[]): Redaction {
    return new Redaction(values.flatMap(getEncodings).map((bytes) => ({ bytes, label: undefined })));
  }

  mergeWith(otherRedaction: Redaction): Redaction {
    return new Redaction([...this.#patterns, ...otherRedaction.#patterns]);
  }

  createStream(): StreamRedactor {
    return new StreamRedactor(this.#patterns);
  }

  redactBytes(data: Buffer): Buffer {
    const stream = this.createStream();
    return Buffer.concat([stream.push(data), stream.end()]);
  }

  redactText(text: string): string {
    if (this.#patterns.length === 0) return text;
    const data = Buffer.from(text);
    // Returns `text` itself if nothing matches, because UTF-8 encoding would replace an unpaired surrogate.
    return this.#patterns.some(({ bytes }) => data.includes(bytes)) ? this.redactBytes(data).toString() : text;
  }

  redactJson<T>(value: T): T {
    return this.#patterns.length === 0 ? value : mapText(value, (text) => this.redactText(text));
  }
}

/** Copies `value`, applying `transformText` to each string, key and number. A modified number becomes a string. */
export function mapText<T>(value: T, transformText: (text: string) => string): T {
  const visitValue = (item: unknown): unknown => {
    if (typeof item === 'string') return transformText(item);
    if (typeof item === 'number' && transformText(String(item)) !== String(item)) return transformText(String(item));
    if (Array.isArray(item)) return item.map(visitValue);
    if (typeof item !== 'object' || item === null) return item;
    return Object.fromEntries(Object.entries(item).map(([key, child]) => [transformText(key), visitValue(child)]));
  };
  return visitValue(value) as T;
}
