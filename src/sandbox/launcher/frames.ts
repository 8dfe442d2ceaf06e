/** Encodes and decodes the messages between the daemon and the launcher. Must match native/launcher/messages.c. */
import { decodePath, pathToBytes } from '../../common/path-encoding.ts';

/** `encoded` is the result of `encodeFields`, for constant fields that many frames repeat. */
export type Field = string | number | boolean | Buffer | { readonly encoded: string };

/** The maximum length of a frame from the launcher. A longer frame is malformed. */
const MAX_FRAME_BYTES = 16384;

export const prefixWithCount = (fields: readonly Field[]): Field[] => [fields.length, ...fields];

const encodeLength = ({ length }: string): string =>
  String.fromCharCode(length & 255, (length >> 8) & 255, (length >> 16) & 255, length >>> 24);

/** Returns the bytes of `field` as Latin-1. String concatenation is much faster than a buffer write per field. */
function encodeField(field: string | number | boolean | Buffer): string {
  if (typeof field === 'object') return field.toString('latin1');
  if (typeof field !== 'string') return String(Number(field));
  return /[\x80-\uffff]/.test(field) ? pathToBytes(field).toString('latin1') : field;
}

export function encodeFields(fields: readonly Field[]): { encoded: string } {
  let encoded = '';
  for (const field of fields) {
    const isEncoded = typeof field === 'object' && 'encoded' in field;
    const bytes = isEncoded ? field.encoded : encodeField(field);
    encoded += isEncoded ? bytes : `${encodeLength(bytes)}${bytes}\0`;
  }
  return { encoded };
}

export function encodeFrame(fields: readonly Field[]): Buffer {
  const { encoded } = encodeFields(fields);
  return Buffer.from(encodeLength(encoded) + encoded, 'latin1');
}

function decodeFields(bytes: Buffer, startOffset: number, endOffset: number): string[] | undefined {
  const fields = [];
  for (let offset = startOffset; offset < endOffset;) {
    const nulOffset = offset + 4 <= endOffset ? offset + 4 + bytes.readUInt32LE(offset) : Infinity;
    if (nulOffset >= endOffset) return undefined;
    const text = bytes.toString('utf8', offset + 4, nulOffset);
    fields.push(text.includes('\ufffd') ? decodePath(bytes.subarray(offset + 4, nulOffset)) : text);
    offset = nulOffset + 1;
  }
  return fields;
}

/** Returns a handler for stream chunks. After a malformed frame, it calls `onError` and ignores all further input. */
export function createFrameDecoder(onFrame: (fields: string[]) => void, onError: () => void): (chunk: Buffer) => void {
  let bufferedData: Buffer | undefined = Buffer.alloc(0);
  return (chunk) => {
    if (!bufferedData) return;
    bufferedData = bufferedData.length > 0 ? Buffer.concat([bufferedData, chunk]) : chunk;
    while (bufferedData.length >= 4) {
      const frameBytes = 4 + bufferedData.readUInt32LE(0);
      if (frameBytes <= MAX_FRAME_BYTES && frameBytes > bufferedData.length) return;
      const fields = frameBytes <= MAX_FRAME_BYTES ? decodeFields(bufferedData, 4, frameBytes) : undefined;
      if (!fields) {
        bufferedData = undefined;
        onError();
        return;
      }
      bufferedData = bufferedData.subarray(frameBytes);
      onFrame(fields);
    }
  };
}
