import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { LRUCache } from 'lru-cache';
import { z } from 'zod';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { isRecentlyChanged, tryLstat, getFileVersion } from '../../os/paths.ts';
import { readStateFile, writeStateFile } from '../../os/state-file.ts';
import * as search from './blob-search.ts';
import { type IndexEntry, readIndex } from './index-file.ts';
import { hashObject, isFileMode, ObjectStore } from './object-store.ts';
import type { CommitProvenance } from './provenance.ts';
import { listGitDirectories, resolveHead } from './refs.ts';
import { getDirectoryKey, Repository } from './repository.ts';

const MAX_OBJECT_COUNT = 100_000;
const VERSIONED_FILES = ['index', 'logs/HEAD', 'logs/refs/stash', 'reftable/tables.list'];

const recordSchema = z.object({
  format: z.literal(1),
  /** Pairs of blob id and relative path. */
  objects: z.array(z.tuple([z.string(), z.string()])),
});

/** The file rules that determine which files of one checkout are secret. */
export interface SecretCriteria {
  /** Returns `hidden` if the file's name is hidden, or `inspected` if a credential in its content would hide it. */
  classifyPath(relativePath: string): 'hidden' | 'inspected' | 'public';
  /** Whether `content` has a credential that `knownContent` lacks. */
  hasCredential(content: Buffer, knownContent: Buffer | undefined): boolean;
  isJobContent(content: Buffer): boolean;
}

export interface SecretListing {
  /** Maps each blob id to its relative path. */
  readonly objectIds: ReadonlyMap<string, string>;
  /** The secret paths whose current index entry has an id in `objectIds`. */
  readonly stagedPaths: ReadonlySet<string>;
}

/** Tracks the blobs of secret files that the user has staged or stashed, and not committed. */
export class SecretObjects {
  readonly #directory: string;
  readonly #provenance: CommitProvenance;
  /** Keyed by `criteria`, then by git directory. */
  readonly #caches = new WeakMap<SecretCriteria, LRUCache<string, { version: string; listing: SecretListing }>>();
  /** Incremented when a record changes, because a cached listing of other criteria or another worktree lacks the change. */
  #generation = 0;
  /** The results of `findUserBlob`, keyed by repository, HEAD and blob id. */
  readonly #userBlobs = new LRUCache<string, boolean>({ max: 1024 });
  /** Objects that have no credential, keyed by repository and id. */
  readonly #publicObjects = new LRUCache<string, true>({ max: MAX_OBJECT_COUNT });

  constructor(stateDirectory: string, provenance: CommitProvenance) {
    this.#directory = join(stateDirectory, 'secret-objects');
    this.#provenance = provenance;
  }

  /**
   * Covers every worktree, since they share one object store. The cache applies only to calls with the same
   * `criteria` object. Throws if the stored record is corrupt or cannot be written: refuse the job's access.
   */
  list(repository: Repository, criteria: SecretCriteria): SecretListing {
    const { gitDirectory, commonDirectory } = repository;
    const key = getDirectoryKey(commonDirectory);
    if (key === undefined) return { objectIds: new Map(), stagedPaths: new Set() };
    const directories = new Set([gitDirectory, ...(ignoreError(() => listGitDirectories(commonDirectory)) ?? [])]);
    const fileStats = [...directories].flatMap((path) =>
      VERSIONED_FILES.flatMap((name) => tryLstat(`${path}/${name}`) ?? []),
    );
    const isStable = !fileStats.some(isRecentlyChanged);
    const getVersion = (): string => [this.#generation, key, ...fileStats.map(getFileVersion)].join();
    const cache = this.#caches.getOrInsertComputed(criteria, () => new LRUCache({ max: 64 }));
    const cacheEntry = cache.get(gitDirectory);
    if (cacheEntry?.version === getVersion()) return cacheEntry.listing;

    const file = join(this.#directory, `${key}.json`);
    const storedRecord = readStateFile(recordSchema, file) ?? { format: 1, objects: [] };
    const objectIds = new Map(storedRecord.objects);
    using store = new ObjectStore(commonDirectory);
    const scan = { key, store, criteria, objectIds };
    const headTree = repository.readHeadTree(store);
    const stagedSecrets = this.#addStagedSecrets(scan, gitDirectory);
    for (const directory of directories)
      if (directory !== gitDirectory && !store.isExpired) this.#addStagedSecrets(scan, directory);
    for (const entry of search.listStashedFiles(store))
      if (this.#isSecretFile(scan, entry, headTree)) addSecretBlob(scan, entry, headTree);
    const isComplete = !store.isHalfExpired;

    for (const [id, path] of objectIds) {
      if (store.isExpired) break;
      // The search usually finds no commit, so its limit is low unless HEAD has the blob.
      const isInHead = search.isInTree(store, headTree, { id, path });
      const maxCommitCount = isInHead ? search.MAX_SEARCH_COMMIT_COUNT : search.RECENT_COMMIT_COUNT;
      if (this.#provenance.isCommittedByUser(repository, store, { id, path }, { maxCommitCount })) objectIds.delete(id);
    }
    const record = { format: 1, objects: [...objectIds] };
    if (!isDeepStrictEqual(record, storedRecord)) {
      writeStateFile(file, record);
      this.#generation++;
    }
    const listing = {
      objectIds,
      stagedPaths: new Set(stagedSecrets.flatMap(({ id, path }) => (objectIds.has(id) ? path : []))),
    };
    if (isStable && isComplete) cache.set(gitDirectory, { version: getVersion(), listing });
    return listing;
  }

  /** Returns the id of the blob with `content`, if HEAD has it at any path, as after a rename that is not committed. */
  findUserBlob(repository: Repository, content: Buffer): string | undefined {
    const headId = ignoreError(() => resolveHead(repository.gitDirectory, repository.commonDirectory));
    if (headId === undefined) return undefined;
    const id = hashObject(headId.length === 40 ? 'sha1' : 'sha256', { type: 'blob', content });
    using store = new ObjectStore(repository.commonDirectory);
    // A job could commit many guesses of a secret, and infer from the file's visibility that one is correct.
    const key = `${repository.commonDirectory} ${headId} ${id}`;
    const isFound =
      this.#userBlobs.get(key) ??
      (!!store.readObject(id) && this.#isUserBlob(repository, store, id, search.traceBlobPaths(store, id, headId)));
    this.#userBlobs.set(key, isFound);
    return isFound ? id : undefined;
  }

  #isUserBlob(repository: Repository, store: ObjectStore, id: string, paths: IteratorObject<string>): boolean {
    return paths.some((path) => this.#provenance.isCommittedByUser(repository, store, { id, path }));
  }

  /** Adds the secret blobs in the index of `gitDirectory` to `scan.objectIds`, and returns their entries. */
  #addStagedSecrets(scan: Scan, gitDirectory: string): IndexEntry[] {
    const headTree = Repository.fromGitDirectory(gitDirectory)?.readHeadTree(scan.store);
    const { entries = [], cachedTrees } = readIndex(gitDirectory) ?? {};
    const isUnchanged = search.createUnchangedCheck(scan.store, headTree, cachedTrees);
    const secrets = entries.filter(
      (entry) =>
        scan.objectIds.has(entry.id) || (!isUnchanged(entry.path) && this.#isSecretFile(scan, entry, headTree)),
    );
    for (const entry of secrets) addSecretBlob(scan, entry, headTree);
    return secrets;
  }

  #isSecretFile({ key, store, criteria }: Scan, entry: IndexEntry, headTree: string | undefined): boolean {
    const kind = isFileMode(entry.mode) ? criteria.classifyPath(entry.path) : 'public';
    if (kind !== 'inspected') return kind === 'hidden';
    // The second half of the timeout is reserved for hidden names. The next call resumes this search.
    if (this.#publicObjects.has(`${key}/${entry.id}`) || store.isHalfExpired) return false;
    const committedId = headTree && ignoreError(() => store.findEntry(headTree, entry.path))?.id;
    const content = committedId === entry.id ? undefined : store.readObject(entry.id)?.content;
    if (content && criteria.hasCredential(content, committedId ? store.readObject(committedId)?.content : undefined))
      return true;
    if (!store.isExpired) this.#publicObjects.set(`${key}/${entry.id}`, true);
    return false;
  }
}

/** The state of one uncached `list` call. `key` identifies the repository. */
interface Scan {
  readonly key: string;
  readonly store: ObjectStore;
  readonly criteria: SecretCriteria;
  readonly objectIds: Map<string, string>;
}

/** Adds the blob of a secret file to `objectIds`, unless its content is public. */
function addSecretBlob({ store, criteria, objectIds }: Scan, entry: IndexEntry, headTree: string | undefined): void {
  const { id } = entry;
  if (objectIds.has(id) || objectIds.size >= MAX_OBJECT_COUNT || search.isInTree(store, headTree, entry)) return;
  const content = store.readObject(id)?.content;
  const isPublic = content
    ? content.length === 0 ||
      criteria.isJobContent(content) ||
      // A job cannot have committed the user's blob yet: it learns the id only after this listing.
      search.isInRecentCommit(store, entry) ||
      // A copy of a committed file, such as .env.example, has the same blob, which a checkout must read.
      search.findBlobPath(store, id, headTree) !== undefined
    : !store.isLoose(id) && !store.isInPack(id);
  if (!isPublic) objectIds.set(id, entry.path);
}
