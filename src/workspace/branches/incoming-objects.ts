/** Parses git objects that a sandbox exported. They are untrusted, so every id is recomputed from the content. */
import { createHash } from 'node:crypto';
import { Refusal } from '../../common/protocol/refusal.ts';
import { getSettingKey, parseConfig } from '../../policy/git/config.ts';
import { type OpenFile, readFile, readRange } from '../git/files.ts';
import { type GitObject, ObjectStore } from '../git/object-store.ts';

/** An object is buffered in memory while it is parsed or compressed. */
const MAX_BLOB_BYTES = 256 * 2 ** 20;
const MAX_METADATA_BYTES = 8 * 2 ** 20;
const HASH_CHUNK_BYTES = 2 ** 20;
const MAX_OBJECT_COUNT = 500_000;
const MAX_HEADER_BYTES = 128;
const HEADER_PATTERN = /^([\da-f]{40}|[\da-f]{64}) (?:(commit|tree|blob) (\d{1,15})|missing)\n/;

export const createExportError = (cause: string): Refusal =>
  new Refusal('FORBIDDEN', `The branch was not created: ${cause}.`);

function readObjectFormat(commonDirectory: string): 'sha1' | 'sha256' {
  const { settings } = parseConfig(readFile(`${commonDirectory}/config`, MAX_METADATA_BYTES)?.toString() ?? '');
  const format = settings.findLast((setting) => getSettingKey(setting) === 'extensions.objectformat')?.value;
  return format === 'sha256' ? format : 'sha1';
}

/** The exported objects, layered over the objects of the host's repository. */
export class IncomingObjects extends ObjectStore {
  readonly #file: Pick<OpenFile, 'fd'>;
  readonly #locations = new Map<string, { type: string; offset: number; size: number }>();
  #hostStore: ObjectStore;

  /** `file` is where the export is stored. No job can modify it. */
  constructor(commonDirectory: string, file: Pick<OpenFile, 'fd'>) {
    super(commonDirectory, undefined, { readsAlternates: false });
    this.#file = file;
    this.#hostStore = new ObjectStore(commonDirectory, undefined, { readsAlternates: false });
  }

  /** Verifies and indexes `byteCount` bytes of `git cat-file --batch` output. Returns the first id: the branch's tip. */
  async loadObjects(byteCount: number, yieldIfDue: () => Promise<void> | undefined): Promise<string> {
    const format = readObjectFormat(this.commonDirectory);
    for (let offset = 0; offset < byteCount; await yieldIfDue()) {
      const text = readRange(this.#file, offset, MAX_HEADER_BYTES).toString('latin1');
      const [header, id = '', type, sizeText] = HEADER_PATTERN.exec(text) ?? [];
      if (!header) throw createExportError(`git's output has no valid object header at offset ${offset}`);
      offset += header.length;
      // The object is hidden from the job. `verifyBranch` reports its path.
      if (!type) continue;
      const size = Number(sizeText);
      if (size > (type === 'blob' ? MAX_BLOB_BYTES : MAX_METADATA_BYTES) || this.#locations.size >= MAX_OBJECT_COUNT) {
        const limits = `${MAX_OBJECT_COUNT} new objects, 256 MB for a blob and 8 MB for a tree or a commit`;
        throw new Refusal('TOO_LARGE', `The branch was not created: ${type} ${id} exceeds the limit of ${limits}.`);
      }
      const hash = createHash(format).update(`${type} ${size}\0`);
      for (let start = 0; start < size; start += HASH_CHUNK_BYTES) {
        hash.update(readRange(this.#file, offset + start, Math.min(HASH_CHUNK_BYTES, size - start)));
        await yieldIfDue();
      }
      if (offset + size > byteCount || hash.digest('hex') !== id)
        throw createExportError(`${id} is not the ${format} id of the exported ${type}`);
      this.#locations.set(id, { type, offset, size });
      offset += size + 1;
    }
    const [tip] = this.#locations.keys();
    if (tip === undefined) throw createExportError('git exported no commit');
    return tip;
  }

  /** Returns undefined if the sandbox did not export the object. */
  getExportedType(id: string): string | undefined {
    return this.#locations.get(id)?.type;
  }

  readHostObject(id: string): GitObject | undefined {
    // A store's timeout bounds one synchronous query, and an import yields between its reads.
    if (this.#hostStore.isHalfExpired) {
      this.#hostStore[Symbol.dispose]();
      this.#hostStore = new ObjectStore(this.commonDirectory, undefined, { readsAlternates: false });
    }
    return this.#hostStore.readObject(id);
  }

  override readObject(id: string): GitObject | undefined {
    const location = this.#locations.get(id);
    if (!location) return this.readHostObject(id);
    return { type: location.type, content: readRange(this.#file, location.offset, location.size) };
  }

  override [Symbol.dispose](): void {
    this.#hostStore[Symbol.dispose]();
    super[Symbol.dispose]();
  }
}
