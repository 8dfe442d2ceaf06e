import { createHash } from 'node:crypto';
import { join } from 'node:path';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { decodePath } from '../../common/path-encoding.ts';
import { Cursor, readFile } from './files.ts';
import type { TreeEntry } from './object-store.ts';

export const MAX_INDEX_BYTES = 128 * 2 ** 20;
export const INDEX_HEADER_BYTES = 12;
const MAX_PATH_BYTES = 4096;
const STAT_BYTES = 40;
const MODE_OFFSET = 24;
const EXTENDED_FLAG = 0x4000;

export type IndexEntry = TreeEntry & { readonly path: string };
/** An entry's `bytes` span from its object id to the end of its name. An extension's `bytes` include its header. */
type IndexRecord = { bytes: Buffer } & ({ signature: string } | { modeBytes: Buffer; name: Buffer });

/** Returns each object id length, in bytes, that the signature and checksum of `index` allow. */
export function detectIdLengths(index: Buffer): number[] {
  if (index.toString('latin1', 0, 4) !== 'DIRC') return [];
  return Object.entries({ sha1: 20, sha256: 32 }).flatMap(([algorithm, idBytes]) => {
    const [body, checksum] = [index.subarray(0, -idBytes), index.subarray(-idBytes)];
    // With index.skipHash the checksum is zero.
    return !checksum.some(Boolean) || createHash(algorithm).update(body).digest().equals(checksum) ? idBytes : [];
  });
}

/** Yields the entries, then the extensions. Throws a RangeError if `index` is malformed. */
export function* parseIndex(index: Buffer, idBytes: number): Generator<IndexRecord> {
  const body = index.subarray(0, -idBytes);
  const version = body.readUInt32BE(4);
  if (version < 2 || version > 4) throw new RangeError(`unknown index version ${version}`);
  const cursor = new Cursor(body, INDEX_HEADER_BYTES);
  let name: Buffer = Buffer.of();
  for (let remainingCount = body.readUInt32BE(8); remainingCount > 0; remainingCount--) {
    const start = cursor.offset;
    cursor.offset += STAT_BYTES + idBytes;
    cursor.offset += body.readUInt16BE(cursor.offset) & EXTENDED_FLAG ? 4 : 2;
    // Version 4 stores how many bytes to remove from the previous name, and has no padding.
    if (version === 4) name = Buffer.concat([name.subarray(0, name.length - cursor.readVarint()), cursor.readUntil(0)]);
    else name = cursor.readUntil(0);
    if (version === 4 && name.length > MAX_PATH_BYTES)
      throw new RangeError(`path has ${name.length} bytes, over ${MAX_PATH_BYTES}`);
    const modeBytes = body.subarray(start + MODE_OFFSET, start + MODE_OFFSET + 4);
    yield { name, modeBytes, bytes: body.subarray(start + STAT_BYTES, cursor.offset) };
    if (version !== 4) cursor.offset = start + Math.ceil((cursor.offset - start) / 8) * 8;
  }
  while (cursor.offset !== body.length) {
    const bytes = cursor.readBytes(8 + body.readUInt32BE(cursor.offset + 4));
    yield { signature: bytes.toString('latin1', 0, 4), bytes };
  }
}

/** Decodes an EWAH bitmap into the indexes of its set bits below `bitCount`. */
function readBitmap(cursor: Cursor, bitCount: number): Set<number> {
  const words = cursor.readBytes(cursor.readBytes(8).readUInt32BE(4) * 8 + 4);
  const indexes = new Set<number>();
  for (let offset = 0, bit = 0, literalCount = 0; offset + 8 < words.length && bit < bitCount; offset += 8) {
    const word = words.readBigUInt64BE(offset);
    if (literalCount-- > 0) {
      for (let shift = 0n; shift < 64n; shift++, bit++) if ((word >> shift) & 1n) indexes.add(bit);
      continue;
    }
    const end = Math.min(bitCount, bit + Number((word >> 1n) & 0xffffffffn) * 64);
    while (word & 1n && bit < end) indexes.add(bit++);
    [bit, literalCount] = [end, Number(word >> 33n)];
  }
  return indexes;
}

/** Decodes one node of the TREE extension, and its descendants. Yields the path and id of each valid node. */
function* readCachedTrees(cursor: Cursor, idBytes: number, parentPath: string): Generator<[string, string]> {
  const path = join(parentPath, decodePath(cursor.readUntil(0)));
  const [entryCount = -1, subtreeCount = 0] = cursor.readUntil(0x0a).toString().split(' ').map(Number);
  if (entryCount >= 0) yield [path, cursor.readBytes(idBytes).toString('hex')];
  for (let index = 0; index < subtreeCount; index++) yield* readCachedTrees(cursor, idBytes, path);
}

export interface GitIndex {
  /** The entries of all stages, merged with the shared index if the index is split. */
  readonly entries: IndexEntry[];
  /** The tree id of each directory whose entries have not changed since git wrote that tree. The root is `.`. */
  readonly cachedTrees: ReadonlyMap<string, string> | undefined;
}

/** Returns undefined if the index is absent or corrupt. */
export function readIndex(gitDirectory: string, fileName = 'index'): GitIndex | undefined {
  const index = ignoreError(() => readFile(`${gitDirectory}/${fileName}`, MAX_INDEX_BYTES)) ?? Buffer.of();
  const parseRecords = (idBytes: number): GitIndex | undefined => {
    const entries: IndexEntry[] = [];
    const extensions = new Map<string, Cursor>();
    let pathBytes = 0;
    for (const record of parseIndex(index, idBytes)) {
      if ('name' in record) {
        if ((pathBytes += record.name.length) > MAX_INDEX_BYTES) return undefined;
        const id = record.bytes.toString('hex', 0, idBytes);
        entries.push({ id, mode: record.modeBytes.readUInt32BE(), path: decodePath(record.name) });
      } else if (fileName === 'index') extensions.set(record.signature, new Cursor(record.bytes, 8));
    }
    const [link, tree] = [extensions.get('link'), extensions.get('TREE')];
    const cachedTrees = tree && ignoreError(() => new Map(readCachedTrees(tree, idBytes, '.')));
    const sharedEntries =
      link && readIndex(gitDirectory, `sharedindex.${link.readBytes(idBytes).toString('hex')}`)?.entries;
    if (!link || !sharedEntries) return { entries, cachedTrees };
    const [deletedBits, editBits] = [readBitmap(link, sharedEntries.length), readBitmap(link, sharedEntries.length)];
    // The replacements come first, in order, with empty names.
    let editCount = 0;
    const mergedEntries = sharedEntries
      .map((entry, bit) => (editBits.has(bit) ? { ...entry, ...entries[editCount++], path: entry.path } : entry))
      .filter((_, bit) => !deletedBits.has(bit));
    return { entries: mergedEntries.concat(entries.slice(editCount)), cachedTrees };
  };
  return detectIdLengths(index)
    .values()
    .map((idBytes) => ignoreError(() => parseRecords(idBytes)))
    .find(Boolean);
}
