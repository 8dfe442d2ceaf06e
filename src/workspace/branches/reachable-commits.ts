import { CommitWalk, MAX_CLOCK_SKEW_SECONDS } from '../git/commit-walk.ts';
import type { Commit, ObjectStore } from '../git/object-store.ts';
import type { Yielder } from '../../common/yielder.ts';

/** The commits that `rootIds` reach. History is read newest first, and only as far as a query needs. */
export class ReachableCommits {
  readonly #rootIds: ReadonlySet<string>;
  readonly #unreadRootIds: string[];
  readonly #walk: CommitWalk;
  readonly #yieldIfDue: Yielder;

  constructor(store: ObjectStore, rootIds: readonly string[], yieldIfDue: Yielder) {
    this.#rootIds = new Set(rootIds);
    this.#unreadRootIds = [...rootIds];
    this.#walk = new CommitWalk([], (id) => store.readCommit(id));
    this.#yieldIfDue = yieldIfDue;
  }

  /** Unless `isExhaustive`, the search ends at commits older than `commit`, so clock skew can cause a false negative. */
  async hasCommit({ id, time }: Commit, isExhaustive = false): Promise<boolean> {
    const minTime = isExhaustive ? -Infinity : time - MAX_CLOCK_SKEW_SECONDS;
    while (!this.#rootIds.has(id) && !this.#walk.seenIds.has(id)) {
      const [rootId, newestCommit] = [this.#unreadRootIds.pop(), this.#walk.queuedCommits.at(-1)];
      if (!rootId && (!newestCommit || newestCommit.time < minTime)) return false;
      this.#walk.enqueue(rootId ? [rootId] : (this.#walk.dequeue()?.parents ?? []));
      await this.#yieldIfDue();
    }
    return true;
  }
}

/** Returns the newest common ancestor, or undefined if the histories are unrelated. */
export async function findMergeBase(
  store: ObjectStore,
  [firstId, secondId]: readonly [string, string],
  yieldIfDue: Yielder,
): Promise<Commit | undefined> {
  const firstAncestors = new ReachableCommits(store, [firstId], yieldIfDue);
  const walk = new CommitWalk([secondId], (id) => store.readCommit(id));
  for (let commit; (commit = walk.dequeue()); await yieldIfDue()) {
    if (await firstAncestors.hasCommit(commit)) return commit;
    walk.enqueue(commit.parents);
  }
  return undefined;
}
