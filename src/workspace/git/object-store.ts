import { createHash } from 'node:crypto';
import { dirname } from 'node:path';
import { inflateSync } from 'node:zlib';
import { LRUCache } from 'lru-cache';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { pathToBytes } from '../../common/path-encoding.ts';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { findAlternates } from '../../policy/git/alternates.ts';
import { Cursor, listGitDirectory, readFile } from './files.ts';
import { type Pack, PackFiles } from './pack-files.ts';
import { IDX_HEADER_BYTES, LARGE_OFFSET_FLAG } from './pack-index.ts';

export const MAX_OBJECT_BYTES = 16 * 2 ** 20;
const MAX_DELTA_DEPTH = 4095;
const MAX_PARENT_COUNT = 64;
const MAX_CACHED_ENTRY_COUNT = 200_000;
const READ_TIMEOUT_MS = 2000;
/** The subjects of the commits that `git stash` creates, indexed by parent count. */
const STASH_SUBJECT_PATTERNS = ['untracked files on', 'index on', '(?:WIP on|On)'].map(
  (prefix) => new RegExp(`^\n\n${prefix} [^:\n]+: `),
);
export const PACK_TYPES = [undefined, 'commit', 'tree', 'blob', 'tag'];
export const OFS_DELTA = 6;
export const REF_DELTA = 7;

export type GitObject = Readonly<{ type: string; content: Buffer }>;
export type TreeEntry = Readonly<{ id: string; mode: number }>;

/** An annotated tag is represented as a commit with no `tree`, whose parent is the tagged object. */
export interface Commit {
  readonly id: string;
  readonly tree?: string;
  readonly parents: readonly string[];
  /** The committer date, in seconds. */
  readonly time: number;
  /** Whether the subject and the parent count are those of a commit that `git stash` creates. */
  readonly isStash?: boolean;
}

export const isTreeMode = (mode: number): boolean => mode >> 12 === 0o04;
export const isFileMode = (mode: number): boolean => mode >> 12 === 0o10;
export const isSymlinkMode = (mode: number): boolean => mode >> 12 === 0o12;

export const getLooseObjectPath = (commonDirectory: string, id: string): string =>
  `${commonDirectory}/objects/${id.slice(0, 2)}/${id.slice(2)}`;

export const hashObject = (algorithm: string, { type, content }: GitObject): string =>
  createHash(algorithm).update(`${type} ${content.length}\0`).update(content).digest('hex');

/** Throws if `fileBytes` is corrupt or incomplete, or inflates to more than `maxBytes`. */
export function parseLooseObject(fileBytes: Buffer, maxBytes: number): GitObject {
  const bytes = inflateSync(fileBytes, { maxOutputLength: maxBytes });
  return { type: bytes.toString('latin1', 0, bytes.indexOf(0x20)), content: bytes.subarray(bytes.indexOf(0) + 1) };
}

function applyDelta(base: Buffer, delta: Buffer): Buffer {
  const cursor = new Cursor(delta);
  const [baseSize, size] = [cursor.readLeb128(), cursor.readLeb128()];
  if (baseSize !== base.length || size > MAX_OBJECT_BYTES)
    throw new RangeError(
      `delta needs a base of ${baseSize} bytes, has ${base.length}, and yields ${size} (limit ${MAX_OBJECT_BYTES})`,
    );
  const target = Buffer.alloc(size);
  const readOperand = (mask: number): number =>
    [0, 1, 2, 3].reduce((value, index) => (mask & (1 << index) ? value + cursor.readByte() * 256 ** index : value), 0);
  for (let length = 0; length < size;) {
    const opcode = cursor.readByte();
    const chunk =
      opcode < 0x80
        ? cursor.readBytes(opcode)
        : new Cursor(base, readOperand(opcode & 15)).readBytes(readOperand((opcode >> 4) & 7) || 0x10000);
    if (opcode === 0) throw new RangeError('invalid delta opcode 0');
    length += chunk.copy(target, length);
  }
  return target;
}

function findPackOffset({ header, readIndex }: Pack, id: Buffer): number | undefined {
  const countUpTo = (byte: number): number => (byte < 0 ? 0 : header.readUInt32BE(8 + byte * 4));
  const offsetTable = IDX_HEADER_BYTES + countUpTo(255) * (id.length + 4);
  for (let low = countUpTo(id.readUInt8() - 1), high = countUpTo(id.readUInt8()); low < high;) {
    const middle = Math.floor((low + high) / 2);
    const order = id.compare(readIndex(IDX_HEADER_BYTES + middle * id.length, id.length));
    if (order < 0) high = middle;
    else if (order > 0) low = middle + 1;
    else {
      const offset = readIndex(offsetTable + middle * 4, 4).readUInt32BE();
      if (offset < LARGE_OFFSET_FLAG) return offset;
      return Number(
        readIndex(offsetTable + countUpTo(255) * 4 + (offset - LARGE_OFFSET_FLAG) * 8, 8).readBigUInt64BE(),
      );
    }
  }
  return undefined;
}

/** Decodes the entry at `offset`. `type` is undefined for a delta against the entry at `baseOffset`. */
function readPackEntry(
  pack: Pack,
  offset: number,
  idLength: number,
): { type: string | undefined; content: Buffer; baseOffset: number | undefined } {
  const cursor = new Cursor(pack.readData(offset, 64));
  const headerByte = cursor.readByte();
  const typeCode = (headerByte >> 4) & 7;
  const size = (headerByte & 15) + (headerByte & 0x80 ? cursor.readLeb128() * 16 : 0);
  if (size > MAX_OBJECT_BYTES) throw new RangeError(`a pack entry of ${size} bytes exceeds ${MAX_OBJECT_BYTES}`);
  let baseOffset;
  if (typeCode === OFS_DELTA) baseOffset = Math.max(0, offset - cursor.readVarint());
  if (typeCode === REF_DELTA) baseOffset = findPackOffset(pack, cursor.readBytes(idLength));
  const compressedBytes = pack.readData(offset + cursor.offset, size + (size >> 3) + 128);
  const content = inflateSync(compressedBytes, { maxOutputLength: size + 1, chunkSize: size + 64 });
  return { type: PACK_TYPES[typeCode], content, baseOffset };
}

/** Returns undefined if `object` is neither a commit nor a tag. */
export function parseCommit(id: string, { type, content }: GitObject): Commit | undefined {
  if (type !== 'commit' && type !== 'tag') return undefined;
  const text = content.toString('latin1', 0, 2 ** 16);
  const header = /^(?:tree|object) [\da-f]+\n(?:parent [\da-f]+\n)*/.exec(text)?.[0] ?? '';
  // Copies each id, since a cached substring would retain `text`.
  const ids = (header.match(/[\da-f]{64}|[\da-f]{40}/g) ?? []).map((hex) => Buffer.from(hex, 'hex').toString('hex'));
  if (type === 'tag') return { id, parents: ids.slice(0, 1), time: Infinity };
  const [tree, ...parents] = ids;
  if (!tree || parents.length > MAX_PARENT_COUNT) return undefined;
  const time = Number(/\ncommitter [^>\n]*> (\d+)/.exec(text)?.[1] ?? 0);
  const subjectPattern = STASH_SUBJECT_PATTERNS[parents.length] ?? STASH_SUBJECT_PATTERNS.at(-1);
  const isStash = subjectPattern?.test(text.slice(text.indexOf('\n\n')));
  return { id, tree, parents, time, isStash };
}

/** Reads hash-verified objects during one operation. Every read fails once `timeoutMs` has elapsed. */
export class ObjectStore implements Disposable {
  readonly commonDirectory: string;
  readonly #directory: string;
  readonly #deadline: number;
  readonly #files = new DisposableStack();
  /** Keyed by pack name and offset. */
  readonly #packedObjects = new LRUCache<string, GitObject>({
    maxSize: 2 * MAX_OBJECT_BYTES,
    sizeCalculation: ({ content }) => content.length + 1024,
  });
  /** The entries of each tree, by name. */
  readonly #trees = new LRUCache<string, Map<string, TreeEntry>>({
    maxSize: MAX_CACHED_ENTRY_COUNT,
    sizeCalculation: ({ size }) => size + 1,
    memoMethod: (id) => new Map(this.readTree(id).map(({ name, ...entry }) => [name.toString('latin1'), entry])),
  });
  /** The names in each directory of loose objects. */
  readonly #looseNames = new Map<string, Set<string>>();
  readonly #packs: PackFiles;
  /** Opened when an object is first missing. */
  #alternates: ObjectStore[] | undefined;

  constructor(commonDirectory: string, timeoutMs = READ_TIMEOUT_MS, { readsAlternates = true } = {}) {
    this.#alternates = readsAlternates ? undefined : [];
    this.#deadline = performance.now() + timeoutMs;
    this.commonDirectory = commonDirectory;
    this.#directory = `${commonDirectory}/objects`;
    this.#packs = this.#files.use(new PackFiles(this.#directory));
  }

  [Symbol.dispose](): void {
    this.#files.dispose();
  }

  get isExpired(): boolean {
    return performance.now() > this.#deadline;
  }

  get isHalfExpired(): boolean {
    return performance.now() > this.#deadline - READ_TIMEOUT_MS / 2;
  }

  /** Returns undefined if no copy of the object matches `id`. */
  readObject(id: string): GitObject | undefined {
    if (this.isExpired) return undefined;
    const idBytes = Buffer.from(id, 'hex');
    for (const pack of [...this.#packs.getPacks().values(), undefined]) {
      const object = ignoreError(() =>
        pack ? this.#readPackedObject(pack, findPackOffset(pack, idBytes), idBytes.length) : this.#readLooseObject(id),
      );
      if (object && hashObject(id.length === 40 ? 'sha1' : 'sha256', object) === id) return object;
    }
    this.#alternates ??= findAlternates(this.commonDirectory, new FsDependencyTracker()).map(({ path }) =>
      this.#files.use(new ObjectStore(dirname(path), Infinity, { readsAlternates: false })),
    );
    return this.#alternates
      .values()
      .map((store) => store.readObject(id))
      .find(Boolean);
  }

  isLoose(id: string): boolean {
    const listNames = (prefix: string): Set<string> =>
      new Set(ignoreError(() => listGitDirectory(`${this.#directory}/${prefix}`))?.map(({ name }) => name));
    return this.#looseNames.getOrInsertComputed(id.slice(0, 2), listNames).has(id.slice(2));
  }

  /** Whether a pack whose file name satisfies `isSelected` has the object `id`. */
  isInPack(id: string, isSelected: (name: string) => boolean = () => true): boolean {
    const idBytes = Buffer.from(id, 'hex');
    const packs = this.#packs.getPacks().values();
    return packs.some(
      (pack) => isSelected(pack.name) && ignoreError(() => findPackOffset(pack, idBytes)) !== undefined,
    );
  }

  /** Returns the object at `offset` in the pack file `name`, without verifying it. Throws if it is corrupt. */
  readPackedEntry(name: string, offset: number, idLength: number): GitObject | undefined {
    const pack = this.#packs.getPacks().get(name);
    return pack && this.#readPackedObject(pack, offset, idLength);
  }

  readCommit(id: string): Commit | undefined {
    const object = this.readObject(id);
    return object && parseCommit(id, object);
  }

  /** Yields each entry with its name. Throws if the tree is unreadable. */
  *readTree(id: string): Generator<{ name: Buffer } & TreeEntry> {
    const object = this.readObject(id);
    if (object?.type !== 'tree') throw new Error(`tree ${id} is unreadable`);
    const cursor = new Cursor(object.content);
    while (cursor.offset < cursor.buffer.length) {
      const mode = parseInt(cursor.readUntil(0x20).toString('latin1'), 8);
      yield { mode, name: cursor.readUntil(0), id: cursor.readBytes(id.length / 2).toString('hex') };
    }
  }

  /** Returns undefined if `relativePath` is absent from the tree. Throws if a tree on that path is unreadable. */
  findEntry(treeId: string, relativePath: string): TreeEntry | undefined {
    let entry: TreeEntry | undefined = { id: treeId, mode: 0o40000 };
    for (const name of pathToBytes(relativePath).toString('latin1').split('/'))
      entry = entry && isTreeMode(entry.mode) ? this.#trees.memo(entry.id).get(name) : undefined;
    return entry;
  }

  #readLooseObject(id: string): GitObject | undefined {
    const fileBytes = readFile(getLooseObjectPath(this.commonDirectory, id), MAX_OBJECT_BYTES);
    return fileBytes && parseLooseObject(fileBytes, MAX_OBJECT_BYTES);
  }

  /** The base of a delta is always in the same pack: git completes a thin pack before it stores it. */
  #readPackedObject(pack: Pack, startOffset: number | undefined, idLength: number): GitObject | undefined {
    const deltas: { key: string; content: Buffer }[] = [];
    let object: GitObject | undefined;
    for (let offset = startOffset, totalBytes = 0; offset !== undefined;) {
      const key = `${pack.name}:${offset}`;
      if ((object = this.#packedObjects.get(key))) break;
      const { type, content, baseOffset } = readPackEntry(pack, offset, idLength);
      totalBytes += content.length;
      if (totalBytes > MAX_OBJECT_BYTES || deltas.length > MAX_DELTA_DEPTH || this.isExpired) return undefined;
      if (type) this.#packedObjects.set(key, (object = { type, content }));
      else deltas.push({ key, content });
      offset = baseOffset;
    }
    for (const { key, content } of deltas.reverse()) {
      if (!object || this.isExpired) return undefined;
      this.#packedObjects.set(key, (object = { type: object.type, content: applyDelta(object.content, content) }));
    }
    return object;
  }
}
