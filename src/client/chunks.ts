import { Readable } from 'node:stream';
import { Refusal } from '../common/protocol/refusal.ts';

/** Text is sent as UTF-8, so it must have no unpaired surrogate. */
export type Source = string | Uint8Array | Iterable<string | Uint8Array> | AsyncIterable<string | Uint8Array>;

export const CHUNK_BYTES = 2 ** 20;

export const isInMemory = (source: Source): source is string | Uint8Array =>
  typeof source === 'string' || source instanceof Uint8Array;

/** Refuses `text` that UTF-8 encoding would alter with U+FFFD. `offset` is its index in the parameter `name`. */
export function assertWellFormed(text: string, name: string, offset = 0): void {
  if (text.isWellFormed()) return;
  const index = text.search(/\p{Surrogate}/u);
  const codePoint = `U+${text.charCodeAt(index).toString(16).toUpperCase()}`;
  throw new Refusal('INVALID_REQUEST', `"${name}": has the unpaired surrogate ${codePoint} at index ${offset + index}`);
}

async function* encodeChunks(source: Source, name: string): AsyncGenerator<string> {
  // A surrogate pair may span two strings of an iterable, so a trailing high surrogate is carried over to the next.
  let [carry, offset] = ['', 0];
  for await (let chunk of isInMemory(source) ? [source] : source) {
    if (typeof chunk === 'string') {
      const text = carry + chunk;
      carry = !isInMemory(source) && /[\ud800-\udbff]/.test(text.slice(-1)) ? text.slice(-1) : '';
      chunk = text.slice(0, text.length - carry.length);
      assertWellFormed(chunk, name, offset);
    } else assertWellFormed(carry, name, offset);
    offset += chunk.length;
    const bytes =
      typeof chunk === 'string' ? Buffer.from(chunk) : Buffer.from(chunk.buffer, chunk.byteOffset, chunk.byteLength);
    for (let start = 0; start < bytes.length; start += CHUNK_BYTES) {
      yield bytes.toString('base64', start, start + CHUNK_BYTES);
    }
  }
  assertWellFormed(carry, name, offset);
}

/** Splits `source` into separately base64-encoded chunks of at most CHUNK_BYTES. `name` is for error messages. */
export function toBase64Chunks(source: Source, name: string): AsyncIterable<string> {
  // Without a listener, an 'error' event before the first read would crash the process. The read still throws it.
  if (source instanceof Readable) source.on('error', () => undefined);
  return encodeChunks(source, name);
}
