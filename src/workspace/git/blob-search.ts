/** Searches trees, stashes and recent commits for blobs. Each search ends when its ObjectStore expires. */
import { dirname } from 'node:path';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { decodePath } from '../../common/path-encoding.ts';
import { CommitWalk } from './commit-walk.ts';
import type { IndexEntry } from './index-file.ts';
import { isTreeMode, type ObjectStore, type TreeEntry } from './object-store.ts';
import { readFetchedIds, readReflog, readTips } from './refs.ts';

export const RECENT_COMMIT_COUNT = 200;
export const MAX_SEARCH_COMMIT_COUNT = 5000;

export type BlobLocation = Omit<IndexEntry, 'mode'>;

/** Yields the entries of the tree `treeId` that differ from `baseId`, recursively. Throws if a tree is unreadable. */
function* diffTrees(store: ObjectStore, treeId: string, baseId?: string, prefix = ''): Generator<IndexEntry> {
  const baseEntries = new Map<string, TreeEntry>();
  for (const entry of baseId ? store.readTree(baseId) : []) baseEntries.set(decodePath(entry.name), entry);
  for (const { name, id, mode } of store.readTree(treeId)) {
    const oldEntry = baseEntries.get(decodePath(name));
    const path = prefix + decodePath(name);
    if (oldEntry?.id === id) continue;
    if (isTreeMode(mode))
      yield* diffTrees(store, id, isTreeMode(oldEntry?.mode ?? 0) ? oldEntry?.id : undefined, `${path}/`);
    else yield { id, mode, path };
  }
}

/** Yields the files of the commit `commitId` that differ from the commit `baseId`, up to the first unreadable tree. */
function* diffCommits(store: ObjectStore, commitId: string, baseId: string | undefined): Generator<IndexEntry> {
  const [tree, baseTree] = [commitId, baseId].map((id) => id && store.readCommit(id)?.tree);
  try {
    if (tree) yield* diffTrees(store, tree, baseTree);
  } catch {
    // A job can corrupt any tree, which must not end the search of other commits.
  }
}

/** Yields each file that a stash entry changes in its working tree, index or untracked commit. */
export function* listStashedFiles(store: ObjectStore): Generator<IndexEntry> {
  for (const stashId of readReflog(store.commonDirectory, 'refs/stash').reverse()) {
    const [baseId, ...otherIds] = store.readCommit(stashId)?.parents ?? [];
    for (const id of [stashId, ...otherIds]) yield* diffCommits(store, id, baseId);
  }
}

/** Returns a function that is true for a path beneath one of an index's `cachedTrees` that `headTree` also has. */
export function createUnchangedCheck(
  store: ObjectStore,
  headTree: string | undefined,
  cachedTrees: ReadonlyMap<string, string> | undefined,
): (path: string) => boolean {
  const unchangedByDirectory = new Map([['.', headTree !== undefined && cachedTrees?.get('.') === headTree]]);
  const isUnchanged = (path: string): boolean =>
    unchangedByDirectory.getOrInsertComputed(dirname(`./${path}`).replace('./', ''), (directory) => {
      const id = cachedTrees?.get(directory);
      return isUnchanged(directory) || (id !== undefined && isInTree(store, headTree, { id, path: directory }));
    });
  return isUnchanged;
}

export const isInTree = (store: ObjectStore, treeId: string | undefined, { id, path }: BlobLocation): boolean =>
  treeId !== undefined && ignoreError(() => store.findEntry(treeId, path))?.id === id;

/** Returns a path of `blobId` in the tree `treeId`. With `baseId`, only paths that differ from that tree count. */
export const findBlobPath = (
  store: ObjectStore,
  blobId: string,
  treeId?: string,
  baseId?: string,
): string | undefined =>
  treeId && ignoreError(() => diffTrees(store, treeId, baseId).find(({ id }) => id === blobId))?.path;

/** Yields a path of `blobId` in the commit `commitId`, then each path that it had in recent first parents. */
export function* traceBlobPaths(store: ObjectStore, blobId: string, commitId: string): Generator<string> {
  let commit = store.readCommit(commitId);
  let childTree: string | undefined;
  for (let count = 0; commit && count < RECENT_COMMIT_COUNT; count++) {
    const path = findBlobPath(store, blobId, commit.tree, childTree);
    if (path) yield path;
    else if (count === 0) return;
    childTree = commit.tree;
    commit = commit.parents[0] === undefined ? undefined : store.readCommit(commit.parents[0]);
  }
}

/** Whether a tip, FETCH_HEAD or a recent ancestor of them has `blob`, whoever made that commit. Stashes do not count. */
export function isInRecentCommit(store: ObjectStore, blob: BlobLocation): boolean {
  const tips = [...readFetchedIds(store.commonDirectory), ...(readTips(store.commonDirectory) ?? [])];
  const walk = new CommitWalk(tips, (id) => store.readCommit(id));
  const commits = [...walk.queuedCommits];
  for (let count = 0, commit; count < RECENT_COMMIT_COUNT && (commit = walk.dequeue()); count++) {
    commits.push(commit);
    walk.enqueue(commit.parents);
  }
  return commits.some(({ isStash, tree }) => !isStash && isInTree(store, tree, blob));
}
