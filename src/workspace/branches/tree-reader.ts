/** Reads and compares untrusted trees in bounded time and memory, and yields to the event loop meanwhile. */
import { LRUCache } from 'lru-cache';
import { Refusal } from '../../common/protocol/refusal.ts';
import { isFileMode, isTreeMode, type ObjectStore, type TreeEntry } from '../git/object-store.ts';
import { formatPath, joinPath, type Path } from '../staging/paths.ts';
import { createYielder } from '../../common/yielder.ts';
import { createExportError } from './incoming-objects.ts';

/** A few trees that refer to each other repeatedly can describe any number of paths. */
const WORK_LIMITS = { changes: 500_000, 'tree entries to read': 20_000_000 };
const MAX_PATH_BYTES = 4095;
const MAX_CACHE_BYTES = 64 * 2 ** 20;
const ENTRY_OVERHEAD_BYTES = 128;

type TreeEntries = ReadonlyMap<string, TreeEntry>;

export interface TreeChange {
  readonly path: Path;
  /** Undefined for a deletion. */
  readonly entry: TreeEntry | undefined;
  readonly oldEntries: readonly (TreeEntry | undefined)[];
}

export const getTreeId = (entry: TreeEntry | undefined): string | undefined =>
  entry && isTreeMode(entry.mode) ? entry.id : undefined;
export const isSameEntry = (first: TreeEntry | undefined, second: TreeEntry | undefined): boolean =>
  first?.id === second?.id && first?.mode === second?.mode;

export class TreeReader {
  readonly yieldIfDue = createYielder();
  readonly #store: ObjectStore;
  readonly #foldCase: (text: string) => string;
  readonly #budget = { ...WORK_LIMITS };
  readonly #cache = new LRUCache<string, TreeEntries>({ maxSize: MAX_CACHE_BYTES });

  constructor(store: ObjectStore, foldCase: (text: string) => string) {
    this.#store = store;
    this.#foldCase = foldCase;
  }

  /** Throws if the total for `limit` is exceeded. Otherwise calls `yieldIfDue`. */
  chargeBudget(limit: keyof typeof WORK_LIMITS, count: number): Promise<void> | undefined {
    if ((this.#budget[limit] -= count) >= 0) return this.yieldIfDue();
    throw new Refusal('TOO_LARGE', `The branch was not created: its commits have over ${WORK_LIMITS[limit]} ${limit}.`);
  }

  /** Returns the entries that a checkout of `root` writes to `path`: several if the file system ignores case. */
  async findEntries(root: TreeEntry | undefined, path: Path): Promise<TreeEntry[]> {
    const foldName = (name: string): string => this.#foldCase(formatPath(name));
    let matchingEntries = root ? [root] : [];
    for (const name of path.split('/')) {
      const treeIds = new Set(matchingEntries.map(getTreeId));
      matchingEntries = [];
      for (const id of treeIds) {
        const entries = await this.#readEntries(id);
        const [candidates, foldedName] = [foldName('A') === 'A' ? [name] : entries.keys(), foldName(name)];
        for (const candidate of candidates) {
          const entry = foldName(candidate) === foldedName && entries.get(candidate);
          if (entry) matchingEntries.push(entry);
          await this.chargeBudget('tree entries to read', 1);
        }
      }
    }
    return matchingEntries;
  }

  /** Calls `onChange` for `change` and each descendant that differs from all of its old entries, children first. */
  async visitChanges(change: TreeChange, onChange: (change: TreeChange) => Promise<void> | void): Promise<void> {
    const { path, entry, oldEntries } = change;
    if (oldEntries.some((oldEntry) => isSameEntry(oldEntry, entry))) return;
    if (path.length > MAX_PATH_BYTES) throw createExportError(`a committed path exceeds ${MAX_PATH_BYTES} bytes`);
    if ([entry, ...oldEntries].some(getTreeId))
      for (const child of await this.#diffChildren(change)) await this.visitChanges(child, onChange);
    await onChange(change);
    await this.yieldIfDue();
  }

  /** Loads one old tree at a time, and retains only the entries that it has charged as changes. */
  async #diffChildren({ path, entry, oldEntries }: TreeChange): Promise<TreeChange[]> {
    const entries = await this.#readEntries(getTreeId(entry));
    const oldIds = oldEntries.map(getTreeId);
    const deletedNames = (await this.#readEntries(oldIds[0])).keys().filter((name) => !entries.has(name));
    let names = [...entries.keys(), ...deletedNames];
    for (const oldId of oldIds) {
      await this.chargeBudget('tree entries to read', names.length);
      const oldTree = await this.#readEntries(oldId);
      names = names.filter((name) => !isSameEntry(oldTree.get(name), entries.get(name)));
    }
    await this.chargeBudget('changes', names.length * Math.max(1, oldIds.length));
    const oldColumns: (TreeEntry | undefined)[][] = [];
    for (const oldId of oldIds) {
      const oldTree = await this.#readEntries(oldId);
      oldColumns.push(names.map((name) => oldTree.get(name)));
      await this.yieldIfDue();
    }
    return names.map((name, index) => ({
      path: joinPath(path, name),
      entry: entries.get(name),
      oldEntries: oldColumns.map((column) => column[index]),
    }));
  }

  async #readEntries(id: string | undefined): Promise<TreeEntries> {
    const cachedEntries = id && this.#cache.get(id);
    if (!id || cachedEntries) return cachedEntries || new Map();
    const entries = new Map<string, TreeEntry>();
    let byteCount = ENTRY_OVERHEAD_BYTES;
    try {
      for (const { name, id: entryId, mode } of this.#store.readTree(id)) {
        // Old trees have modes such as 100664, which git reads as 100644.
        const fileMode = mode & 0o100 ? 0o100755 : 0o100644;
        entries.set(name.toString('latin1'), { id: entryId, mode: isFileMode(mode) ? fileMode : mode });
        byteCount += ENTRY_OVERHEAD_BYTES + name.length;
        await this.chargeBudget('tree entries to read', 1 + (name.length >> 8));
      }
    } catch (error) {
      throw error instanceof Refusal ? error : createExportError(`tree ${id} is missing or malformed`);
    }
    this.#cache.set(id, entries, { size: byteCount });
    return entries;
  }
}
