import type { Commit } from './object-store.ts';

/** The assumed maximum by which a commit's timestamp exceeds that of a descendant. */
export const MAX_CLOCK_SKEW_SECONDS = 24 * 3600;

/** A queue of commits, newest first, that accepts each id once. */
export class CommitWalk {
  /** Every id passed to `enqueue`, including those for which `readCommit` returned undefined. */
  readonly seenIds = new Set<string>();
  readonly #readCommit: (id: string) => Commit | undefined;
  /** Sorted by ascending time. */
  readonly #queue: Commit[];

  constructor(rootIds: Iterable<string>, readCommit: (id: string) => Commit | undefined) {
    this.#readCommit = readCommit;
    this.#queue = this.#readUnseenCommits(rootIds).sort((a, b) => a.time - b.time || 0);
  }

  get queuedCommits(): readonly Commit[] {
    return this.#queue;
  }

  dequeue(): Commit | undefined {
    return this.#queue.pop();
  }

  enqueue(ids: Iterable<string>): void {
    for (const commit of this.#readUnseenCommits(ids)) {
      this.#queue.splice(this.#queue.findLastIndex(({ time }) => time <= commit.time) + 1, 0, commit);
    }
  }

  #readUnseenCommits(ids: Iterable<string>): Commit[] {
    return [...ids].flatMap((id) => {
      if (this.seenIds.has(id)) return [];
      this.seenIds.add(id);
      return this.#readCommit(id) ?? [];
    });
  }
}
