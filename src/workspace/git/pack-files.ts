import { LRUCache } from 'lru-cache';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { listGitDirectory, type OpenFile, openFile, readRange } from './files.ts';
import { IDX_HEADER_BYTES, IDX_SIGNATURE } from './pack-index.ts';

export const MAX_PACK_COUNT = 10_000;
const MAX_OPEN_FILE_COUNT = 256;
const MAX_LOADED_INDEX_BYTES = 2 ** 18;
const MAX_TOTAL_INDEX_BYTES = 2 ** 27;

export interface Pack {
  /** The name of the `.pack` file. */
  readonly name: string;
  /** The start of the index: at least its signature and fan-out table. */
  readonly header: Buffer;
  readonly readIndex: (position: number, length: number) => Buffer;
  readonly readData: (position: number, length: number) => Buffer;
}

/** The packs of one object directory, opened on first use, with a bounded number of descriptors. */
export class PackFiles implements Disposable {
  readonly #directory: string;
  readonly #files = new LRUCache<string, OpenFile>({
    max: MAX_OPEN_FILE_COUNT,
    dispose: (file) => file[Symbol.dispose](),
  });
  #packs: Map<string, Pack> | undefined;
  #loadedBytes = 0;

  constructor(objectDirectory: string) {
    this.#directory = `${objectDirectory}/pack`;
  }

  [Symbol.dispose](): void {
    this.#files.clear();
  }

  /** Returns the packs with a readable index, by name. */
  getPacks(): ReadonlyMap<string, Pack> {
    if (this.#packs) return this.#packs;
    const names = filterPackNames(ignoreError(() => listGitDirectory(this.#directory)) ?? []).slice(0, MAX_PACK_COUNT);
    // Small indexes are then kept in memory, so that a search of all packs does not open each one again.
    const loadsIndexes = 2 * names.length > MAX_OPEN_FILE_COUNT;
    const packs = names.flatMap((name) => ignoreError(() => this.#openPack(name, loadsIndexes)) ?? []);
    return (this.#packs = new Map(packs.map((pack) => [pack.name, pack])));
  }

  #openPack(name: string, loadsIndex: boolean): Pack | undefined {
    const indexName = name.replace(/pack$/, 'idx');
    const index = this.#getFile(indexName);
    const isLoaded = loadsIndex && index.size <= MAX_LOADED_INDEX_BYTES && this.#loadedBytes < MAX_TOTAL_INDEX_BYTES;
    const header = readRange(index, 0, isLoaded ? index.size : IDX_HEADER_BYTES);
    this.#loadedBytes += header.length;
    if (header.length < IDX_HEADER_BYTES || header.toString('hex', 0, 8) !== IDX_SIGNATURE) return undefined;
    return {
      name,
      header,
      readIndex: (position, length) =>
        isLoaded ? header.subarray(position, position + length) : readRange(this.#getFile(indexName), position, length),
      readData: (position, length) => readRange(this.#getFile(name), position, length),
    };
  }

  #getFile(name: string): OpenFile {
    const file = this.#files.get(name) ?? openFile(`${this.#directory}/${name}`);
    if (!file) throw new Error(`${this.#directory}/${name} was removed`);
    this.#files.set(name, file);
    return file;
  }
}

/** Returns the file names of the packs that have an index, among the `entries` of a pack directory. */
export function filterPackNames(entries: readonly { name: string }[]): string[] {
  const names = new Set(entries.map(({ name }) => name));
  return [...names].filter((name) => /^[^.].*\.pack$/.test(name) && names.has(name.replace(/pack$/, 'idx')));
}
