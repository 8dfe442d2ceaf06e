import { LRUCache } from 'lru-cache';
import { decodePath } from '../../common/path-encoding.ts';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { createYielder } from '../../common/yielder.ts';
import { CommitWalk, MAX_CLOCK_SKEW_SECONDS } from './commit-walk.ts';
import { type GitObject, type ObjectStore, parseCommit } from './object-store.ts';
import { createPackSelector, type PackIndex } from './pack-index.ts';

const MAX_TREE_DEPTH = 1024;
const MAX_CACHED_TREE_BYTES = 2 ** 26;

/** For a short range, this is faster than `Buffer.compare`. */
function isRangeEqual(first: Buffer, second: Buffer, start: number, end: number): boolean {
  for (let offset = start; offset < end; offset++) if (first[offset] !== second[offset]) return false;
  return true;
}

/** A pack that has not been searched. `isReached` has one byte for each position in `index`. */
export type NewPack = Readonly<{ name: string; index: PackIndex; isReached: Uint8Array }>;

export interface WalkScope {
  readonly packs: readonly NewPack[];
  /** Whether to visit an object, which is in none of `packs`. */
  isIncluded(id: string): boolean;
  onBlob(id: string, path: string): void;
  /** True if the walk needs each path of a blob. If false, `onBlob` is called only for those that `isIncluded` accepts. */
  readonly needsAllPaths: boolean;
  /** The visited commits and trees outside `packs`, which later walks skip. */
  readonly visitedKeys: Set<string>;
}

/** Visits the objects beneath some roots, but only those in its scope, and yields to the event loop as it does. */
export class ObjectWalk {
  /** The stash commits at which a walk without `needsAllPaths` stopped. */
  readonly stashIds: string[] = [];
  readonly yieldIfDue = createYielder();
  readonly #store: ObjectStore;
  readonly #scope: WalkScope;
  readonly #selectPacks: (source: Buffer, start: number) => readonly NewPack[];
  /** The commits outside the scope at which the walk stopped. */
  readonly #boundaryIds = new Set<string>();
  /** The last tree that was visited at each path. The next one usually differs in a few entries. */
  readonly #lastTrees = new LRUCache<string, Buffer>({
    maxSize: MAX_CACHED_TREE_BYTES,
    sizeCalculation: ({ buffer }, prefix) => buffer.byteLength + prefix.length + 1,
  });

  constructor(store: ObjectStore, scope: WalkScope) {
    this.#store = store;
    this.#scope = scope;
    this.#selectPacks = createPackSelector(scope.packs);
  }

  async visitRoots(rootIds: Iterable<string>): Promise<void> {
    const queue = new Set(rootIds);
    for (const id of queue) {
      await this.yieldIfDue();
      const idBytes = Buffer.from(id, 'hex');
      const object = this.#claimObject(idBytes, 0, idBytes.length, '');
      const commit = object && parseCommit(id, object);
      if (!object) this.#boundaryIds.add(id);
      else if (object.type === 'tree') await this.#visitTree(object.content, idBytes.length, '', 0);
      else if (commit?.isStash && !this.#scope.needsAllPaths) this.stashIds.push(id);
      else if (commit?.tree) {
        const tree = this.#claimObject(Buffer.from(commit.tree, 'hex'), 0, idBytes.length, '');
        if (tree?.type === 'tree') await this.#visitTree(tree.content, idBytes.length, '', 0);
      }
      const isStashBoundary = commit?.isStash && !this.#scope.needsAllPaths;
      for (const parentId of commit?.parents.slice(0, isStashBoundary ? 1 : undefined) ?? []) queue.add(parentId);
    }
  }

  /** Continues through the commits outside the scope that are not older than `minTime`, as in a fetched pack. */
  async visitBoundaryAncestors(minTime: number): Promise<void> {
    const walk = new CommitWalk(this.#boundaryIds, (id) => this.#store.readCommit(id));
    for (let commit; (commit = walk.dequeue()) && commit.time >= minTime - MAX_CLOCK_SKEW_SECONDS;) {
      const parentIds = commit.parents.slice(0, commit.isStash ? 1 : undefined);
      await this.visitRoots(parentIds);
      walk.enqueue(parentIds);
    }
  }

  /** Parses the entries in place, since a large history has tens of millions and most are visited already. */
  async #visitTree(content: Buffer, idLength: number, prefix: string, depth: number): Promise<void> {
    await this.yieldIfDue();
    const lastTree = this.#lastTrees.get(prefix);
    this.#lastTrees.set(prefix, content);
    for (let start = 0, nameEnd; (nameEnd = content.indexOf(0, start)) >= 0; start = nameEnd + 1 + idLength) {
      const idStart = nameEnd + 1;
      if (idStart + idLength > content.length) break;
      if (lastTree && isRangeEqual(content, lastTree, start, idStart + idLength)) continue;
      // The mode of a tree is 40000, and every other starts with 1.
      const isTree = content[start] !== 0x31;
      if (!isTree || depth >= MAX_TREE_DEPTH) this.#markReached(content, idStart);
      else if (this.#isPackedAndReached(content, idStart)) continue;
      const id = content.toString('hex', idStart, idStart + idLength);
      if (!isTree && !this.#scope.isIncluded(id)) continue;
      const path = prefix + decodePath(content.subarray(content.indexOf(0x20, start) + 1, nameEnd));
      const tree = isTree && depth < MAX_TREE_DEPTH && this.#claimObject(content, idStart, idLength, path);
      if (!isTree) this.#scope.onBlob(id, path);
      else if (tree && tree.type === 'tree') await this.#visitTree(tree.content, idLength, `${path}/`, depth + 1);
    }
  }

  #isPackedAndReached(source: Buffer, start: number): boolean {
    return this.#selectPacks(source, start).some(
      ({ index, isReached }) => isReached[index.findPosition(source, start)] === 1,
    );
  }

  /** Marks the id at `start` in each pack that has it. Returns one of its entries, if it was not marked before. */
  #markReached(source: Buffer, start: number): { name: string; offset: number } | undefined {
    let entry;
    for (const { name, index, isReached } of this.#selectPacks(source, start)) {
      const position = index.findPosition(source, start);
      if (isReached[position] !== 0) continue;
      isReached[position] = 1;
      entry = { name, offset: index.getOffset(position) };
    }
    return entry;
  }

  /** Returns the object whose id is at `start`, if it is in the scope and has not been visited. */
  #claimObject(source: Buffer, start: number, idLength: number, path: string): GitObject | undefined {
    const scope = this.#scope;
    const id = source.toString('hex', start, start + idLength);
    const key = scope.needsAllPaths ? `${id} ${path}` : id;
    const entry = this.#markReached(source, start);
    const isIncluded = scope.isIncluded(id);
    if (!entry && (!isIncluded || scope.visitedKeys.has(key))) return undefined;
    const object = entry
      ? ignoreError(() => this.#store.readPackedEntry(entry.name, entry.offset, idLength))
      : this.#store.readObject(id);
    if (object && isIncluded) scope.visitedKeys.add(key);
    if (object?.type === 'blob' && isIncluded) scope.onBlob(id, path);
    return object;
  }
}
