/**
 * Distinguishes the user's commits from those of jobs. A window is a period in which a job may write refs. No walk
 * continues through a job's commit: the user's commits beneath it are stored as roots. So the ancestors of a job's
 * commit need not all be stored, and an object that is missing when a window closes cannot add history later.
 */
import { join } from 'node:path';
import { LRUCache } from 'lru-cache';
import { z } from 'zod';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { readStateFile, writeStateFile } from '../../os/state-file.ts';
import { MAX_SEARCH_COMMIT_COUNT } from './blob-search.ts';
import { CommitWalk, MAX_CLOCK_SKEW_SECONDS } from './commit-walk.ts';
import { type Commit, hashObject, isFileMode, isSymlinkMode, ObjectStore, type TreeEntry } from './object-store.ts';
import { listGitDirectories, readReflog, readTips } from './refs.ts';
import { convertCrlfToLf, getCommonDirectory, getDirectoryKey, type Repository } from './repository.ts';

const MAX_WINDOW_COMMIT_COUNT = 5000;
const MAX_JOB_ID_COUNT = 250_000;
const MAX_ROOT_COUNT = 10_000;
const MAX_REFLOG_COUNT = 32;

const idsSchema = z.array(z.string().regex(/^[\da-f]+$/));
const recordSchema = z.object({
  format: z.literal(1),
  /** Abbreviated ids of jobs' commits and tags. At `MAX_JOB_ID_COUNT`, no commit is attributed to the user. */
  jobIds: idsSchema.transform((ids) => new Set(ids)),
  /** The user's commits that are parents of a job's commit, or whose ref a job removed. */
  rootIds: idsSchema,
  /** The tips before the first job commit. None has a job's commit as an ancestor. */
  initialTips: idsSchema,
  /** Set if a window's walk was truncated. A commit older than `time` is the user's only if reachable from `tips`. */
  cutoff: z.object({ time: z.number(), tips: idsSchema }).optional(),
  /** The state when the open window began. `reflogIds` are abbreviated. */
  window: z.object({ tips: idsSchema, reflogIds: idsSchema }).optional(),
});
type ProvenanceRecord = z.infer<typeof recordSchema>;

/** A collision only attributes a user's commit to a job. */
const abbreviateId = (id: string): string => id.slice(0, 16);

/** Finds commits that no ref points to when a window closes. A job can write reflogs, so they are never roots. */
const readReflogIds = (commonDirectory: string): string[] => [
  ...readReflog(commonDirectory, 'refs/stash'),
  ...(ignoreError(() => listGitDirectories(commonDirectory)) ?? [])
    .slice(0, MAX_REFLOG_COUNT)
    .flatMap((directory) => readReflog(directory, 'HEAD').slice(-MAX_WINDOW_COMMIT_COUNT)),
];

export class CommitProvenance {
  readonly #directory: string;
  /** The number of undisposed windows, by directory key. */
  readonly #windowCounts = new Map<string, number>();
  readonly #records = new LRUCache<string, ProvenanceRecord>({ max: 16 });
  readonly #commits = new LRUCache<string, Commit>({
    maxSize: 100_000,
    sizeCalculation: (commit) => commit.parents.length + 1,
  });

  constructor(stateDirectory: string) {
    this.#directory = join(stateDirectory, 'commit-provenance');
  }

  /** Opens a window. Throws if `gitDirectory` is absent or the record cannot be written: refuse the job's write. */
  beginRefWrites(gitDirectory: string, { isNew = false } = {}): Disposable {
    const commonDirectory = getCommonDirectory(new FsDependencyTracker().resolvePath(gitDirectory).path);
    const key = getDirectoryKey(commonDirectory);
    if (key === undefined) throw new Error(`gitDirectory ${gitDirectory} is not a directory`);
    const record = this.#loadRecord(key, commonDirectory);
    if (record && isNew) {
      // A staged apply created the whole repository, so all of its commits are new.
      this.#saveRecord(key, { ...record, window: { tips: [], reflogIds: [] } });
    } else if (record && !record.window) {
      const reflogIds = [...new Set(readReflogIds(commonDirectory).map(abbreviateId))];
      this.#saveRecord(key, { ...record, window: { tips: readTips(commonDirectory) ?? [], reflogIds } });
    }
    this.#windowCounts.set(key, (this.#windowCounts.get(key) ?? 0) + 1);
    const window = new DisposableStack();
    window.defer(() => {
      const remainingCount = (this.#windowCounts.get(key) ?? 1) - 1;
      if (remainingCount > 0) this.#windowCounts.set(key, remainingCount);
      else this.#windowCounts.delete(key);
      // If the directory was renamed, the window closes at its next use.
      const newRecord = getDirectoryKey(commonDirectory) === key && this.#loadRecord(key, commonDirectory);
      if (newRecord && remainingCount > 0) ignoreError(() => this.#recordJobCommits(key, commonDirectory, newRecord));
    });
    return window;
  }

  /** Whether a commit or stash of the user's introduces `content`, or its LF form, at `relativePath`. */
  isUserContent(repository: Repository, relativePath: string, content: Buffer, isSymlink: boolean): boolean {
    // A partial conversion is rejected: a carriage return on a single line can change a script's behaviour.
    const isCrlf = !isSymlink && !content.includes(0) && !/(?<!\r)\n/.test(content.toString('latin1'));
    const ids = (isCrlf ? [content, convertCrlfToLf(content)] : [content]).flatMap((variant) =>
      ['sha1', 'sha256'].map((algorithm) => hashObject(algorithm, { type: 'blob', content: variant })),
    );
    const matchesMode = isSymlink ? isSymlinkMode : isFileMode;
    using store = new ObjectStore(repository.commonDirectory);
    const matchesEntry = ({ id, mode }: TreeEntry): boolean => ids.includes(id) && matchesMode(mode);
    return this.#hasUserEntry(repository, store, relativePath, matchesEntry, {
      includesStashes: true,
      maxCommitCount: MAX_SEARCH_COMMIT_COUNT,
    });
  }

  /** Whether a commit of the user's introduces `entry`. Searches `maxCommitCount` commits. */
  isCommittedByUser(
    repository: Repository,
    store: ObjectStore,
    entry: { id: string; path: string },
    { maxCommitCount = MAX_SEARCH_COMMIT_COUNT, includesStashes = false } = {},
  ): boolean {
    const options = { includesStashes, maxCommitCount };
    return this.#hasUserEntry(repository, store, entry.path, ({ id }) => id === entry.id, options);
  }

  #hasUserEntry(
    { commonDirectory }: Repository,
    store: ObjectStore,
    relativePath: string,
    matchesEntry: (entry: TreeEntry) => boolean,
    { includesStashes, maxCommitCount }: { includesStashes: boolean; maxCommitCount: number },
  ): boolean {
    const key = getDirectoryKey(commonDirectory);
    const record = key === undefined ? undefined : this.#loadRecord(key, commonDirectory);
    if (!record || record.jobIds.size >= MAX_JOB_ID_COUNT) return false;
    const { jobIds, cutoff } = record;
    const initialIds = new Set(record.initialTips);

    /** Undefined if the commit or one of its trees is unreadable. */
    const hasEntry = (commit: Commit | undefined): boolean | undefined =>
      ignoreError(() => {
        if (commit?.tree === undefined) return undefined;
        const entry = store.findEntry(commit.tree, relativePath);
        return entry !== undefined && matchesEntry(entry);
      });
    const isUserSource = (commit: Commit | undefined): boolean => {
      if (!commit || (commit.isStash && !includesStashes) || !hasEntry(commit)) return false;
      // If no ancestor is a job's commit, the entry is the user's regardless of which commit introduced it.
      if (jobIds.size === 0 || initialIds.has(commit.id)) return true;
      return commit.parents.every((id) => hasEntry(this.#readCommit(store, id)) === false);
    };
    const searchHistory = (rootIds: readonly string[], minTime: number): boolean => {
      const readUserCommit = (id: string): Commit | undefined => {
        const commit = jobIds.has(abbreviateId(id)) ? undefined : this.#readCommit(store, id);
        return commit && commit.time >= minTime ? commit : undefined;
      };
      const walk = new CommitWalk(rootIds, readUserCommit);
      // Each iteration also tests one root, so that an old tip is tested before all newer history has been searched.
      const roots = [...walk.queuedCommits];
      for (let count = 0, commit; count < maxCommitCount && !store.isExpired && (commit = walk.dequeue()); count++) {
        if (isUserSource(commit) || isUserSource(roots.pop())) return true;
        if (initialIds.has(commit.id)) for (const id of commit.parents) initialIds.add(id);
        walk.enqueue(commit.parents);
      }
      return false;
    };
    const tips = record.window?.tips ?? readTips(commonDirectory) ?? [];
    const rootIds = [...tips, ...record.rootIds, ...record.initialTips];
    return searchHistory(rootIds, cutoff?.time ?? 0) || (cutoff !== undefined && searchHistory(cutoff.tips, 0));
  }

  /** Adds the commits that became reachable in `record.window`, and closes the window unless a job still has it open. */
  #recordJobCommits(key: string, commonDirectory: string, record: ProvenanceRecord): ProvenanceRecord {
    const { window } = record;
    const tips = window && readTips(commonDirectory);
    if (!window || !tips) return record;
    using store = new ObjectStore(commonDirectory);
    const isJobId = (id: string): boolean => record.jobIds.has(abbreviateId(id));
    const oldRoots = new Set([...window.tips, ...record.rootIds, ...record.initialTips]);
    const oldReflogIds = new Set(window.reflogIds);
    const newReflogIds = readReflogIds(commonDirectory).filter((id) => !oldReflogIds.has(abbreviateId(id)));

    const newWalk = new CommitWalk([...tips, ...newReflogIds], (id) =>
      isJobId(id) || oldRoots.has(id) ? undefined : this.#readCommit(store, id),
    );
    const hasNewCommits = newWalk.queuedCommits.length > 0;
    const oldWalk = new CommitWalk(oldRoots, (id) =>
      hasNewCommits && !isJobId(id) ? this.#readCommit(store, id) : undefined,
    );
    // Dates only order the walks. A commit is the job's unless `oldWalk` reaches it, so a forged date has no effect.
    const parentIds: string[] = [];
    for (let count = 0, commit; count < MAX_WINDOW_COMMIT_COUNT && (commit = newWalk.dequeue()); count++) {
      const minTime = commit.time - MAX_CLOCK_SKEW_SECONDS;
      // `oldWalk` stops at half of the timeout, so that a backdated commit cannot starve `newWalk`.
      while (!oldWalk.seenIds.has(commit.id) && (oldWalk.queuedCommits.at(-1)?.time ?? -Infinity) >= minTime) {
        if (store.isHalfExpired) break;
        oldWalk.enqueue(oldWalk.dequeue()?.parents ?? []);
      }
      if (oldWalk.seenIds.has(commit.id)) continue;
      newWalk.enqueue(commit.parents);
      parentIds.push(...commit.parents);
    }

    const newJobIds = [...newWalk.seenIds.difference(oldWalk.seenIds)].map(abbreviateId);
    const jobIds = new Set([...record.jobIds, ...newJobIds].slice(0, MAX_JOB_ID_COUNT));
    const removedTips = new Set(window.tips).difference(new Set(tips));
    const rootIds = [...new Set([...record.rootIds, ...removedTips, ...parentIds])];
    const isTruncated = store.isExpired || newWalk.queuedCommits.some(({ id }) => !oldWalk.seenIds.has(id));
    return this.#saveRecord(key, {
      format: 1,
      jobIds,
      rootIds: rootIds.filter((id) => !jobIds.has(abbreviateId(id))).slice(-MAX_ROOT_COUNT),
      initialTips: record.jobIds.size === 0 && jobIds.size > 0 ? window.tips : record.initialTips,
      cutoff: isTruncated ? { time: Math.floor(Date.now() / 1000), tips: [...oldRoots] } : record.cutoff,
      window: this.#windowCounts.has(key) ? window : undefined,
    });
  }

  #readCommit(store: ObjectStore, id: string): Commit | undefined {
    const commit = this.#commits.get(id) ?? store.readCommit(id);
    this.#commits.set(id, commit);
    return commit;
  }

  /** Closes a window that no job has open. Returns undefined if the record is corrupt. */
  #loadRecord(key: string, commonDirectory: string): ProvenanceRecord | undefined {
    const emptyRecord: ProvenanceRecord = { format: 1, jobIds: new Set(), rootIds: [], initialTips: [] };
    const record =
      this.#records.get(key) ??
      ignoreError(() => readStateFile(recordSchema, join(this.#directory, `${key}.json`)) ?? emptyRecord);
    this.#records.set(key, record);
    if (!record || this.#windowCounts.has(key)) return record;
    return ignoreError(() => this.#recordJobCommits(key, commonDirectory, record)) ?? record;
  }

  #saveRecord(key: string, record: ProvenanceRecord): ProvenanceRecord {
    const storedRecord = { ...record, jobIds: [...record.jobIds] };
    writeStateFile(join(this.#directory, `${key}.json`), storedRecord);
    this.#records.set(key, record);
    return record;
  }
}
