import { Refusal } from './refusal.ts';

/** Throws for invalid base64, which Buffer.from would silently skip. */
export function decodeData(data: string, encoding: 'utf8' | 'base64'): Buffer {
  const bytes = Buffer.from(data, encoding);
  const matchesLength = (text: string): boolean => Buffer.byteLength(text, 'base64') === bytes.length;
  if (encoding === 'utf8' || matchesLength(data) || matchesLength(data.replace(/\s/g, ''))) return bytes;
  throw new Refusal('INVALID_REQUEST', 'The value of "data" or "stdin" is not valid base64.');
}
