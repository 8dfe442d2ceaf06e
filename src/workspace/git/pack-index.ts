import { type OpenFile, readRange } from './files.ts';

export const IDX_SIGNATURE = 'ff744f6300000002';
export const IDX_HEADER_BYTES = 8 + 256 * 4;
/** A 32-bit offset with this bit is an index into the table of 64-bit offsets. */
export const LARGE_OFFSET_FLAG = 2 ** 31;
const MAX_LINEAR_SEARCH_COUNT = 8;

/** A version 2 pack index in memory, for operations on all of a pack's objects. */
export class PackIndex {
  readonly bytes: Buffer;
  readonly objectCount: number;
  readonly idBytes: number;

  /** Throws if `file` is not a complete index. */
  constructor(file: OpenFile) {
    this.bytes = readRange(file, 0, file.size);
    const signature = this.bytes.toString('hex', 0, 8);
    if (signature !== IDX_SIGNATURE)
      throw new RangeError(`the pack index starts with ${signature}, not ${IDX_SIGNATURE}`);
    this.objectCount = this.#getFanoutCount(255);
    // With SHA-1 and a 64-bit offset for every object, an index is still shorter than this.
    this.idBytes = this.bytes.length >= IDX_HEADER_BYTES + this.objectCount * 40 + 64 ? 32 : 20;
    if (this.bytes.length < IDX_HEADER_BYTES + this.objectCount * 28 + 40)
      throw new RangeError(`a pack index of ${this.bytes.length} bytes cannot have ${this.objectCount} objects`);
  }

  getId(position: number): string {
    const start = IDX_HEADER_BYTES + position * this.idBytes;
    return this.bytes.toString('hex', start, start + this.idBytes);
  }

  getOffset(position: number): number {
    const tableOffset = IDX_HEADER_BYTES + this.objectCount * (this.idBytes + 4);
    const offset = this.bytes.readUInt32BE(tableOffset + position * 4);
    if (offset < LARGE_OFFSET_FLAG) return offset;
    return Number(this.bytes.readBigUInt64BE(tableOffset + this.objectCount * 4 + (offset - LARGE_OFFSET_FLAG) * 8));
  }

  /** Returns the position of the id at `start` in `source`, or -1. */
  findPosition(source: Buffer, start = 0): number {
    const { bytes, idBytes } = this;
    const firstByte = source.readUInt8(start);
    for (let low = this.#getFanoutCount(firstByte - 1), high = this.#getFanoutCount(firstByte); low < high;) {
      const middle = (low + high) >>> 1;
      const offset = IDX_HEADER_BYTES + middle * idBytes;
      let order = 0;
      for (let index = 0; order === 0 && index < idBytes; index++)
        order = (source[start + index] ?? 0) - (bytes[offset + index] ?? 0);
      if (order === 0) return middle;
      if (order < 0) high = middle;
      else low = middle + 1;
    }
    return -1;
  }

  #getFanoutCount(byte: number): number {
    return byte < 0 ? 0 : this.bytes.readUInt32BE(8 + byte * 4);
  }
}

/** Returns a function that selects the `packs` that may have the id at `start` in `source`, by its first two bytes. */
export function createPackSelector<T extends { index: PackIndex }>(
  packs: readonly T[],
): (source: Buffer, start: number) => readonly T[] {
  if (packs.length <= MAX_LINEAR_SEARCH_COUNT) return () => packs;
  const packsByPrefix = new Map<number, T[]>();
  for (const pack of packs) {
    const { bytes, idBytes, objectCount } = pack.index;
    for (let position = 0; position < objectCount; position++) {
      const selectedPacks = packsByPrefix.getOrInsert(bytes.readUInt16BE(IDX_HEADER_BYTES + position * idBytes), []);
      if (selectedPacks.at(-1) !== pack) selectedPacks.push(pack);
    }
  }
  return (source, start) => packsByPrefix.get(source.readUInt16BE(start)) ?? [];
}
