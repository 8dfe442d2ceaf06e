import { createHash, hash } from 'node:crypto';
import { closeSync, fchmodSync, openSync, write, writeFileSync } from 'node:fs';
import { basename, dirname } from 'node:path';
import { promisify } from 'node:util';
import { crc32, deflateSync } from 'node:zlib';
import { LRUCache } from 'lru-cache';
import { Mutex } from '../../common/mutex.ts';
import { createMemfd, sealMemfd, wrapFd } from '../../os/ffi/descriptors.ts';
import { Cursor, openFile, readRange } from './files.ts';
import { ObjectStore, OFS_DELTA, PACK_TYPES, REF_DELTA } from './object-store.ts';
import { IDX_SIGNATURE, PackIndex } from './pack-index.ts';

/** The copies are in memory. This limits the cache size and the total size that one job can open. */
export const MAX_REDACTED_PACK_BYTES = 512 * 2 ** 20;
const IDLE_TIMEOUT_MS = 60_000;
const CHUNK_BYTES = 2 ** 22;
const PACK_HEADER_BYTES = 12;
/** Type 0 is invalid, so git reports this entry as corrupt and never copies it to another pack. */
const INVALID_ENTRY = Buffer.alloc(32);

export interface Redaction {
  readonly packPath: string;
  /** The SHA-256 of the pack's index when the pack was searched. A job can replace the index. */
  readonly indexHash: string;
  readonly omittedIds: readonly string[];
  /** These get an invalid entry, because `git commit` fails if an object in the index is absent. */
  readonly unreadableIds: readonly string[];
}

type PackCopy = Readonly<{ pack: number; idx: number; size: number }>;

function encodeUInt32s(values: readonly number[]): Buffer {
  const bytes = Buffer.alloc(values.length * 4);
  values.forEach((value, index) => bytes.writeUInt32BE(value, index * 4));
  return bytes;
}

function encodeEntryHeader(typeCode: number, size: number): Buffer {
  const bytes = [(typeCode << 4) | (size & 15)];
  for (let rest = size >>> 4; rest > 0; rest >>>= 7) bytes.push(rest & 0x7f);
  return Buffer.from(bytes.map((byte, index) => (index < bytes.length - 1 ? byte | 0x80 : byte)));
}

/** The inverse of `Cursor.readVarint`. */
function encodeVarint(value: number): Buffer {
  const bytes = [value & 0x7f];
  for (let rest = value >>> 7; rest > 0; rest >>>= 7) bytes.unshift(0x80 | (--rest & 0x7f));
  return Buffer.from(bytes);
}

/** Writes a pack and its index without the hidden objects. A delta against one of them becomes a whole object. */
async function rewritePack({ packPath, indexHash, omittedIds, unreadableIds }: Redaction): Promise<PackCopy> {
  using pack = openFile(packPath);
  using indexFile = openFile(packPath.replace(/pack$/, 'idx'));
  const index = indexFile && new PackIndex(indexFile);
  if (!pack || !index || hash('sha256', index.bytes) !== indexHash)
    throw new Error(`${packPath} has hidden objects, and its index was removed or changed`);
  const { objectCount, idBytes } = index;
  const algorithm = idBytes === 20 ? 'sha1' : 'sha256';
  const findPositions = (ids: readonly string[]): Set<number> =>
    new Set(ids.map((id) => index.findPosition(Buffer.from(id, 'hex'))));
  const [omittedPositions, unreadablePositions] = [findPositions(omittedIds), findPositions(unreadableIds)];
  const entries = Array.from({ length: objectCount }, (_, position) => ({
    position,
    offset: index.getOffset(position),
    newOffset: 0,
    checksum: 0,
    isHidden: omittedPositions.has(position) || unreadablePositions.has(position),
  }));
  const keptEntries = entries.filter(({ position }) => !omittedPositions.has(position));
  const entriesByOffset = new Map(entries.map((entry) => [entry.offset, entry]));

  using store = new ObjectStore(dirname(dirname(dirname(packPath))), Infinity);
  const rewriteEntry = (entry: (typeof entries)[number], bytes: Buffer): Buffer => {
    if (entry.isHidden) return INVALID_ENTRY;
    const cursor = new Cursor(bytes);
    const typeCode = (bytes.readUInt8() >> 4) & 7;
    if (typeCode !== OFS_DELTA && typeCode !== REF_DELTA) return bytes;
    cursor.readLeb128();
    const header = bytes.subarray(0, cursor.offset);
    const base =
      typeCode === OFS_DELTA
        ? entriesByOffset.get(entry.offset - cursor.readVarint())
        : entries[index.findPosition(bytes, cursor.offset)];
    if (base?.isHidden === false)
      return typeCode === REF_DELTA
        ? bytes
        : Buffer.concat([header, encodeVarint(entry.newOffset - base.newOffset), bytes.subarray(cursor.offset)]);
    const object = store.readPackedEntry(basename(packPath), entry.offset, idBytes);
    if (!object) throw new Error(`the entry at offset ${entry.offset} of ${packPath} cannot be decoded`);
    const { type, content } = object;
    return Buffer.concat([encodeEntryHeader(PACK_TYPES.indexOf(type), content.length), deflateSync(content)]);
  };

  using packCopy = wrapFd(createMemfd({ isSealable: true }));
  const packHash = createHash(algorithm);
  const chunks = [readRange(pack, 0, 8), encodeUInt32s([keptEntries.length])];
  const flushChunks = async (): Promise<void> => {
    const bytes = Buffer.concat(chunks.splice(0));
    packHash.update(bytes);
    await promisify(write)(packCopy.fd, bytes);
  };
  let [size, flushedSize, windowStart, window] = [PACK_HEADER_BYTES, 0, 0, Buffer.of() as Buffer];
  const sortedEntries = entries.toSorted((a, b) => a.offset - b.offset);
  for (const [rank, entry] of sortedEntries.entries()) {
    if (omittedPositions.has(entry.position)) continue;
    const end = sortedEntries[rank + 1]?.offset ?? pack.size - idBytes;
    if (end > windowStart + window.length)
      window = readRange(pack, (windowStart = entry.offset), Math.max(CHUNK_BYTES, end - entry.offset));
    entry.newOffset = size;
    const bytes = rewriteEntry(entry, window.subarray(entry.offset - windowStart, end - windowStart));
    entry.checksum = crc32(bytes);
    chunks.push(bytes);
    size += bytes.length;
    if (size > 2 * MAX_REDACTED_PACK_BYTES) throw new RangeError(`the copy of ${packPath} exceeds ${size} bytes`);
    if (size - flushedSize < CHUNK_BYTES) continue;
    flushedSize = size;
    await flushChunks();
  }
  await flushChunks();
  const packChecksum = packHash.digest();
  writeFileSync(packCopy.fd, packChecksum);

  const ids = Buffer.from(keptEntries.map(({ position }) => index.getId(position)).join(''), 'hex');
  let idCount = 0;
  const fanout = Array.from({ length: 256 }, (_, byte) => {
    while (ids[idCount * idBytes] === byte) idCount++;
    return idCount;
  });
  const indexBytes = Buffer.concat([
    ...[Buffer.from(IDX_SIGNATURE, 'hex'), encodeUInt32s(fanout), ids],
    encodeUInt32s(keptEntries.map(({ checksum }) => checksum)),
    encodeUInt32s(keptEntries.map(({ newOffset }) => newOffset)),
    packChecksum,
  ]);
  using indexCopy = wrapFd(createMemfd({ isSealable: true }));
  writeFileSync(indexCopy.fd, Buffer.concat([indexBytes, hash(algorithm, indexBytes, 'buffer')]));
  // A job must not modify the copies that other jobs read.
  for (const { fd } of [packCopy, indexCopy]) sealMemfd(fd);
  return { pack: openSync(packCopy.path, 'r'), idx: openSync(indexCopy.path, 'r'), size };
}

/** Copies of pack files and their indexes without the hidden objects. Equal redactions give equal bytes. */
export class RedactedPacks {
  readonly #mutex = new Mutex();
  readonly #copies = new LRUCache<string, PackCopy>({
    max: 16,
    maxSize: MAX_REDACTED_PACK_BYTES,
    sizeCalculation: ({ size }) => Math.min(size, MAX_REDACTED_PACK_BYTES),
    ttl: IDLE_TIMEOUT_MS,
    ttlAutopurge: true,
    updateAgeOnGet: true,
    dispose: ({ pack, idx }) => [pack, idx].forEach((fd) => closeSync(fd)),
  });

  /** Returns a new read-only descriptor of the copy with that `extension`. */
  openCopy(redaction: Redaction, extension: 'pack' | 'idx'): Promise<number> {
    return this.#mutex.withLock(async () => {
      const key = hash('sha256', JSON.stringify(redaction));
      const copy = this.#copies.get(key) ?? (await rewritePack(redaction));
      this.#copies.set(key, copy);
      // A job of the same user can change the mode through its descriptor.
      fchmodSync(copy[extension], 0o444);
      return openSync(`/proc/self/fd/${copy[extension]}`, 'r');
    });
  }
}
