const NEWLINE = 0x0a;
const MAX_MERGED_BYTES = 1024;

interface LineSink {
  onLine(text: string): void;
  /** Called once, with the line's prefix, for a line that exceeds the limit. The remainder of the line is discarded. */
  onOverflow(prefix: string): void;
}

export interface LineSplitter {
  (chunk: Buffer): void;
  /** Returns the size of the incomplete line. */
  getBufferedBytes(): number;
  /** Discards the incomplete line up to its newline, and returns its prefix. */
  discardLine(): string;
}

/** Returns a function that splits chunks into lines for `sink`, and buffers at most `maxLineBytes`. */
export function splitLines(maxLineBytes: number, sink: LineSink): LineSplitter {
  let parts: Buffer[] = [];
  let bufferedBytes = 0;

  const discardLine = (): string => {
    const prefix = Buffer.concat(parts, Math.min(bufferedBytes, 256)).toString();
    parts = [];
    bufferedBytes = Infinity;
    return prefix;
  };

  const appendPart = (part: Buffer): void => {
    if (bufferedBytes > maxLineBytes) return;
    // Merges small chunks, so that a line that arrives byte by byte does not allocate one Buffer per byte.
    const lastPart = parts.at(-1);
    if (lastPart && lastPart.length + part.length <= MAX_MERGED_BYTES)
      parts[parts.length - 1] = Buffer.concat([lastPart, part]);
    else parts.push(part);
    bufferedBytes += part.length;
    if (bufferedBytes > maxLineBytes) sink.onOverflow(discardLine());
  };

  const feedChunk = (chunk: Buffer): void => {
    let start = 0;
    for (let end = chunk.indexOf(NEWLINE); end !== -1; end = chunk.indexOf(NEWLINE, start)) {
      appendPart(chunk.subarray(start, end));
      const text =
        bufferedBytes > maxLineBytes ? undefined : (parts.length === 1 ? parts[0] : Buffer.concat(parts))?.toString();
      parts = [];
      bufferedBytes = 0;
      start = end + 1;
      if (text !== undefined) sink.onLine(text);
    }
    if (start < chunk.length) appendPart(chunk.subarray(start));
  };
  return Object.assign(feedChunk, {
    getBufferedBytes: () => (bufferedBytes > maxLineBytes ? 0 : bufferedBytes),
    discardLine,
  });
}
