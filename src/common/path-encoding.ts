import { isUtf8 } from 'node:buffer';

/*
 * A Linux file name is a byte string. Each byte outside a valid UTF-8 sequence is escaped as the unpaired surrogate
 * U+DC00 plus that byte, as in Python's `surrogateescape`, so that file rules also apply to such names.
 */

const ESCAPE_BASE = 0xdc00;
const SEQUENCE_OR_BYTE = /[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}|[\x80-\xff]/g;

export function decodePath(bytes: Buffer): string {
  if (isUtf8(bytes)) return bytes.toString();
  return bytes.toString('latin1').replace(SEQUENCE_OR_BYTE, (match) => {
    const sequence = Buffer.from(match, 'latin1');
    if (isUtf8(sequence)) return sequence.toString();
    return String.fromCharCode(...Array.from(sequence, (byte) => ESCAPE_BASE + byte));
  });
}

/** Throws for an unpaired surrogate outside U+DC80 to U+DCFF, which encodes no byte. */
export function pathToBytes(path: string): Buffer {
  if (path.isWellFormed()) return Buffer.from(path);
  const encodePart = (part: string, index: number): Buffer => {
    if (index % 2 === 1) return Buffer.of(part.charCodeAt(0) - ESCAPE_BASE);
    if (part.isWellFormed()) return Buffer.from(part);
    throw new RangeError(`The path ${JSON.stringify(path)} has an unpaired surrogate outside U+DC80 to U+DCFF.`);
  };
  return Buffer.concat(path.split(/([\udc80-\udcff])/u).map(encodePart));
}

/** The canonical string for the bytes of `path`: escapes that form valid UTF-8 become that character. */
export const normalizePathEncoding = (path: string): string =>
  path.isWellFormed() ? path : decodePath(pathToBytes(path));
