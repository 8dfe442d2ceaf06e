import { inflateSync } from 'node:zlib';
import { decodePath } from '../../common/path-encoding.ts';
import { Cursor, readFile } from './files.ts';

const MAX_STACK_BYTES = 32 * 2 ** 20;
const MAX_RECORD_COUNT = 500_000;
const MAX_KEY_BYTES = 4096;

/**
 * Merges the reftable stack of `gitDirectory`. For block type `r`, maps each ref name to an id or to `ref: TARGET`.
 * For `g`, maps each reflog key (ref name, NUL, update index) to the new id. Throws if a table is corrupt.
 */
export function readReftable(gitDirectory: string, blockType: 'r' | 'g'): Map<string, string> {
  const records = new Map<string, string>();
  const tableListText = readFile(`${gitDirectory}/reftable/tables.list`, 2 ** 16)?.toString() ?? '';
  let [remainingBytes, recordCount] = [MAX_STACK_BYTES, 0];
  for (const name of tableListText.split('\n').filter(Boolean)) {
    const table = readFile(`${gitDirectory}/reftable/${name}`, remainingBytes);
    if (table?.toString('latin1', 0, 4) !== 'REFT') throw new Error(`${name} is not a reftable`);
    remainingBytes -= table.length;
    const headerBytes = table[4] === 1 ? 24 : 28;
    const idBytes = table[4] !== 1 && table.toString('latin1', 24, 28) === 's256' ? 32 : 20;
    const footerOffset = table.length - headerBytes - 44;
    // The length of the first block includes the file header.
    for (let start = 0, headerOffset = headerBytes; start + headerOffset < footerOffset; headerOffset = 0) {
      const type = table.toString('latin1', start + headerOffset, start + headerOffset + 1);
      if (type === 'g' && blockType === 'r') break;
      const [bodyOffset, length] = [start + headerOffset + 4, table.readUIntBE(start + headerOffset + 1, 3)];
      let body = new Cursor(table, bodyOffset).readBytes(type === 'g' ? 0 : length - headerOffset - 4);
      start += length;
      if (type === 'g') {
        const inflateInfo = inflateSync(table.subarray(bodyOffset), { info: true, maxOutputLength: remainingBytes });
        const { buffer, engine } = inflateInfo as unknown as { buffer: Buffer; engine: { bytesWritten: number } };
        [body, start] = [buffer, bodyOffset + engine.bytesWritten];
        remainingBytes -= buffer.length + 1024;
      }
      while (table[start] === 0) start++;
      if (type !== blockType) continue;

      const cursor = new Cursor(body.subarray(0, -2 - 3 * body.readUInt16BE(body.length - 2)));
      const readString = (): Buffer => cursor.readBytes(cursor.readVarint());
      for (let key = Buffer.of(); cursor.offset < cursor.buffer.length;) {
        const [prefixLength, suffixAndType] = [cursor.readVarint(), cursor.readVarint()];
        const valueType = suffixAndType & 7;
        key = Buffer.concat([key.subarray(0, prefixLength), cursor.readBytes(Math.floor(suffixAndType / 8))]);
        if (++recordCount > MAX_RECORD_COUNT || key.length > MAX_KEY_BYTES)
          throw new RangeError(`${name} exceeds ${MAX_RECORD_COUNT} records or ${MAX_KEY_BYTES} bytes in a key`);
        const keyText = type === 'r' ? decodePath(key) : key.toString('latin1');
        remainingBytes -= key.length;
        if (remainingBytes < 0) throw new RangeError(`the reftable stack exceeds ${MAX_STACK_BYTES} bytes`);
        if (type === 'r') cursor.readVarint();
        if (valueType === 0) records.delete(keyText);
        else if (valueType === 3) records.set(keyText, `ref: ${decodePath(readString())}`);
        else if (type === 'r') records.set(keyText, cursor.readBytes(valueType * idBytes).toString('hex', 0, idBytes));
        else {
          records.set(keyText, cursor.readBytes(2 * idBytes).toString('hex', idBytes));
          // Name, email, time, time zone and message.
          readString();
          readString();
          cursor.readVarint();
          cursor.readBytes(2);
          readString();
        }
      }
    }
  }
  return records;
}
