/** Implements sandbox.checkpoint and sandbox.rollback for a staged sandbox. */
import type { Results } from '../../common/protocol/responses.ts';
import type { ChangeSummary } from '../../common/protocol/results.ts';
import { comparePaths } from '../../os/paths.ts';
import { summarizeChanges } from '../../workspace/history/changes.ts';
import { diffCheckpoint, type PathPair } from '../../workspace/staging/checkpoint-diff.ts';
import { CheckpointStore } from '../../workspace/staging/checkpoint-store.ts';
import { translateDiskFull } from '../../workspace/staging/errors.ts';
import { getStageLayout } from '../../workspace/staging/layout.ts';
import type { Path } from '../../workspace/staging/paths.ts';
import { replaceUpper, restoreThroughMount, type Rollback } from '../../workspace/staging/rollback.ts';
import type { Stage } from '../../workspace/staging/stage.ts';
import type { PersistentSandbox } from './persistent-sandbox.ts';
import { findWritingJobs } from './writing-jobs.ts';

type RollbackResult = Omit<Results['sandbox.rollback'], 'skipped'>;

/** Returns what a rollback changes, with paths relative to the workspace. */
function summarizePairs(pairs: readonly PathPair[]): ChangeSummary {
  const changes = pairs
    .filter(({ isEqual }) => !isEqual)
    .map(({ path, currentEntry, targetEntry }) => ({ path, before: currentEntry, after: targetEntry }));
  return summarizeChanges(changes.sort(comparePaths), '/', () => false);
}

export class StagedCheckpoints {
  readonly #persistentSandbox: PersistentSandbox;
  readonly #stage: Stage;
  readonly #store: CheckpointStore;

  constructor(persistentSandbox: PersistentSandbox, stage: Stage) {
    this.#persistentSandbox = persistentSandbox;
    this.#stage = stage;
    this.#store = new CheckpointStore(
      getStageLayout(stage.directory).checkpoints,
      persistentSandbox.options.limits.disk,
    );
  }

  createCheckpoint(): Promise<string> {
    return this.#persistentSandbox.withJobsPaused(async () => {
      const openPaths = await this.#listOpenPaths();
      return this.#stage.withFiles((files) => this.#store.createCheckpoint(files, openPaths));
    });
  }

  /** Keeps the jobs running if the files can be restored through the mounted overlay. */
  async rollBack(id: string): Promise<RollbackResult> {
    this.#store.assertExists(id);
    try {
      const result = this.#persistentSandbox.isIdle ? undefined : await this.#rollBackMounted(id);
      return result ?? (await this.#rollBackUnmounted(id));
    } catch (error) {
      throw translateDiskFull(error, 'The rollback did not complete, and can be repeated');
    }
  }

  #rollBackMounted(id: string): Promise<RollbackResult | undefined> {
    const { limits } = this.#persistentSandbox.options;
    return this.#persistentSandbox.withMountWriter((writer) =>
      this.#withRollback(id, async (rollback, pairs) => {
        const stoppedCount = await restoreThroughMount(rollback, pairs, writer, limits.disk);
        return stoppedCount === undefined ? undefined : { changes: summarizePairs(pairs), stopped: stoppedCount };
      }),
    );
  }

  #rollBackUnmounted(id: string): Promise<RollbackResult> {
    const jobs = this.#persistentSandbox.sandbox.activeJobs;
    return this.#persistentSandbox.withStageUnmounted(() =>
      this.#withRollback(id, async (rollback, pairs) => {
        await replaceUpper(rollback);
        return { changes: summarizePairs(pairs), stopped: jobs.filter(({ killReason }) => killReason).length };
      }),
    );
  }

  #withRollback<T>(id: string, operation: (rollback: Rollback, pairs: PathPair[]) => Promise<T>): Promise<T> {
    const store = this.#store;
    return this.#stage.withFiles(async (files) => {
      const checkpoint = store.loadCheckpoint(id);
      return operation({ ...files, store, id, checkpoint }, await diffCheckpoint(files, store, checkpoint.entries));
    });
  }

  /** Returns the stage's paths that a job has open, or mapped for writing. */
  async #listOpenPaths(): Promise<Set<Path>> {
    const { sandbox } = this.#persistentSandbox;
    const paths = new Set<Path>();
    const collectPath = (path: Path): false => {
      paths.add(path);
      return false;
    };
    if (sandbox.activeJobs.length > 0) await findWritingJobs(sandbox, collectPath);
    return paths;
  }
}
