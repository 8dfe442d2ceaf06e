import { Mutex } from '../../common/mutex.ts';
import type { ChangeSummary } from '../../common/protocol/results.ts';
import { findCoveringGrant, type Plan } from '../../policy/plan.ts';
import { createGuardPolicy } from '../rules/guard.ts';
import { getStageRoots, toStagePath } from '../staging/roots.ts';
import { mergeSummaries } from './changes.ts';
import type { EntryOrigin } from './entry-files.ts';
import { toTreePath } from './file-state.ts';
import type { History } from './history.ts';
import type { Intent, Recorder } from './recorder.ts';

export type { EntryOrigin };

/** A guest can write before its first call, such as a cache. */
const UNKNOWN_ORIGIN: EntryOrigin = { runId: 'startup', kind: 'job', description: '', principal: '', owner: '' };

const MAX_SUMMARY_COUNT = 100;

export interface OperationOptions {
  /** If true, writes to the workspace and its repository go to a stage, and are not recorded. */
  readonly isStaged?: boolean;
  readonly origin?: EntryOrigin;
  /** Makes the job's broker call `finishRecording` with the files that are open for writing. */
  readonly requestRotation?: () => Promise<void>;
  /** If set, receives the error when an entry cannot be stored. Otherwise `finishRecording` rejects. */
  readonly onStoreError?: (error: unknown) => void;
}

/** Records the changes that one job, file method or apply makes to the host, as one or more entries. */
export class RecordedOperation implements AsyncDisposable {
  readonly #history: History;
  readonly #plan: Plan;
  readonly #options: OperationOptions;
  readonly #mutex = new Mutex();
  #origin: EntryOrigin;
  #recorder: Recorder | undefined;
  #summaries: ChangeSummary[] = [];

  constructor(history: History, plan: Plan, options: OperationOptions) {
    this.#history = history;
    this.#plan = plan;
    this.#options = options;
    this.#origin = options.origin ?? UNKNOWN_ORIGIN;
  }

  /** The changes in the entries since `setOrigin`. */
  get changes(): ChangeSummary {
    return mergeSummaries(this.#summaries);
  }

  /** Attributes the changes that are not yet an entry, and all later ones, to `origin`. */
  setOrigin(origin: EntryOrigin): void {
    this.#origin = origin;
    this.#summaries = [];
    this.#recorder?.setOrigin(origin);
  }

  /** Saves what `intent` would destroy at `path`, which has no symlink among its directories. Rejects if it cannot. */
  preservePath(path: string, intent: Intent): Promise<void> {
    return this.withRecorder(path, (recorder) => recorder.preservePath(toTreePath(path), intent));
  }

  /** Runs `operation` with the current recording. Does nothing if `path` is not in a live write grant. */
  withRecorder<T>(path: string, operation: (recorder: Recorder) => Promise<T>): Promise<T | undefined> {
    return this.#mutex.withLock(() => {
      const recorder = this.#getRecorder(path);
      return recorder && operation(recorder);
    });
  }

  /** Whether the current recording has any of `treePaths`. After a rotation, it has the files that are open for writing. */
  hasAnyPath(treePaths: ReadonlySet<string>): boolean {
    return this.#recorder?.originalStates.keys().some((path) => treePaths.has(path)) ?? false;
  }

  /**
   * Stores the changes so far as an entry. `openPaths` can change at any time, so each is first saved in the next
   * recording, and that snapshot is also its last state in this entry. If that fails, the current recording continues.
   */
  finishRecording(openPaths: readonly string[] = []): Promise<void> {
    return this.#mutex.withLock(async () => {
      const recorder = this.#recorder;
      if (!recorder) return;
      this.#recorder = undefined;
      let nextRecorder: Recorder | undefined;
      try {
        for (const path of openPaths) {
          const pathRecorder = this.#getRecorder(path);
          nextRecorder ??= pathRecorder;
          await pathRecorder?.preservePath(toTreePath(path), 'write');
        }
      } catch (error) {
        this.#recorder = recorder;
        if (nextRecorder) this.#history.discardRecording(nextRecorder);
        throw error;
      }
      const options = { nextRecorder, isContinuation: this.#summaries.length > 0 };
      const entry = await this.#history.finishRecording(recorder, options).catch(this.#options.onStoreError);
      if (entry && this.#summaries.length < MAX_SUMMARY_COUNT) this.#summaries.push(entry.summary.changes);
    });
  }

  /** Like `finishRecording`, for an operation that may continue. */
  rotateRecording(): Promise<void> {
    return this.#recorder && this.#options.requestRotation ? this.#options.requestRotation() : this.finishRecording();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.finishRecording();
  }

  /** Starts a recording if there is none. Returns undefined if `path` is not in a live write grant. */
  #getRecorder(path: string): Recorder | undefined {
    const { workspace, account } = this.#plan;
    const grant = findCoveringGrant(this.#plan, path);
    const isStaged = this.#options.isStaged && toStagePath(getStageRoots(this.#plan), path) !== undefined;
    if (grant?.access !== 'write' || isStaged) return undefined;
    if (this.#recorder) return this.#recorder;
    const scope = {
      workspace: (workspace ?? grant).path,
      client: account.groups && account,
      guards: createGuardPolicy(this.#plan),
    };
    this.#recorder = this.#history.startRecording(scope, this.#origin);
    this.#history.operations.set(this.#recorder, this);
    return this.#recorder;
  }
}
