import { existsSync, type Stats } from 'node:fs';
import { rm } from 'node:fs/promises';
import { basename, dirname } from 'node:path';
import { Mutex } from '../../common/mutex.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import type { Results } from '../../common/protocol/responses.ts';
import type { Change } from '../../common/protocol/results.ts';
import type { Json } from '../../common/protocol/wire.ts';
import type { UserAccount } from '../../os/user-account.ts';
import { applyDifferences } from './apply.ts';
import { Baseline } from './baseline.ts';
import { type ChangeCheck, filterChanges, type FilterResult } from './change-filtering.ts';
import { compareLayers, type Layers, UnreadableDirectoryError } from './compare.ts';
import { type Entry, createEntry, isUnmodified } from './entry.ts';
import { ignoreMissingPath } from './errors.ts';
import { closeJournal, type CommitListener } from './journal.ts';
import { type StageLayout, getStageLayout } from './layout.ts';
import { discardThroughMount, type OverlayWriter } from './mounted-discard.ts';
import { findRepository, formatPath, parsePath, type Path } from './paths.ts';
import { finishRebuild, rebuildUpper, resetStage } from './rebuild.ts';
import { removeTree } from './remove-tree.ts';
import { listReviewChanges, renderReviewPatch } from './review.ts';
import { type StageRoots, toAbsolutePath } from './roots.ts';
import { selectDifferences, getRemainingDifferences, listChanges } from './selection.ts';
import { recoverTempEntries } from './temp-entries.ts';
import { openUpperTree, PathTooLongError, Tree } from './tree.ts';
import { waitForClockTick } from '../../common/yielder.ts';

export interface StageDescription {
  workspace: string;
  /** The real path of the workspace, resolved once: a symlink that later replaces it is not followed. */
  root: string;
  /** The real path of the common git directory, if it is outside the workspace and staged with it. */
  repository?: string | undefined;
  meta: Json;
  /** Set if a root daemon stages for another user. All workspace access then uses that user's credentials. */
  client?: UserAccount | undefined;
  /** The commit that the workspace's HEAD resolved to when the stage was created. */
  baseCommit?: string | undefined;
}

export interface StageFiles extends Omit<Layers, 'baseline'> {
  readonly layout: StageLayout;
  /** The entries that `recordRead` has recorded. */
  readonly readEntries: Map<Path, Entry>;
}

/** The staged writes of one sandbox. Operations are serialized in call order. */
export class Stage implements StageRoots {
  readonly id: string;
  /** Contains the overlay's `upper` and `work`. A prune or a discard replaces `upper`, so mount it by path. */
  readonly directory: string;
  readonly workspace: string;
  readonly meta: Json;
  readonly client: UserAccount | undefined;
  readonly baseCommit: string | undefined;
  readonly root: string;
  readonly repository: string | undefined;
  readonly #layout: StageLayout;
  readonly #onRemoved: () => void;
  readonly #onRecoveredApply: CommitListener;
  readonly #readEntries = new Map<Path, Entry>();
  readonly #mutex = new Mutex();
  readonly #creationTime = performance.now();
  readonly #scanController = new AbortController();
  #backgroundScan: Promise<void> | undefined;

  constructor(
    directory: string,
    description: StageDescription,
    onRemoved: () => void,
    onRecoveredApply: CommitListener,
  ) {
    this.id = basename(directory);
    this.directory = directory;
    this.workspace = description.workspace;
    this.meta = description.meta;
    this.client = description.client;
    this.baseCommit = description.baseCommit;
    this.root = description.root;
    this.repository = description.repository;
    this.#layout = getStageLayout(directory);
    this.#onRemoved = onRemoved;
    this.#onRecoveredApply = onRecoveredApply;
  }

  /** Whether applied entries remain in the upper directory, where they hide later host edits. */
  get isPruneDue(): boolean {
    return existsSync(this.#layout.pruneMarker);
  }

  /** Resolves once the baseline of a new stage detects every later host edit. */
  async activate(): Promise<void> {
    await waitForClockTick(this.#creationTime);
    this.#startBackgroundScan();
  }

  /** With `filter`, folds each git-ignored directory that has no tracked or protected change. */
  listChanges(filter?: ChangeCheck): Promise<Change[]> {
    const listLayerChanges = async (layers: Layers): Promise<Change[]> =>
      filter
        ? listReviewChanges(layers, { roots: this, upperDirectory: this.#layout.upper, filter })
        : listChanges(await compareLayers(layers));
    return this.#withLayers(listLayerChanges, () =>
      existsSync(this.#layout.baseline) ? undefined : Promise.resolve([]),
    );
  }

  diff(paths: readonly string[] | undefined, filter: ChangeCheck): Promise<string> {
    const options = { roots: this, upperDirectory: this.#layout.upper, workspace: this.workspace, paths, filter };
    return this.#withLayers((layers) => renderReviewPatch(layers, options));
  }

  /** The overlay may be mounted: the upper directory is not modified. `onBeforeWrite` gets the absolute host paths. */
  apply(
    paths: readonly string[] | undefined,
    filter: ChangeCheck,
    onBeforeWrite?: (hostPaths: string[]) => Promise<void>,
  ): Promise<Results['sandbox.apply']> {
    return this.#withLayers(async (layers) => {
      const allDifferences = await compareLayers(layers);
      const selection = selectDifferences(allDifferences, this.workspace, paths);
      const filterResult = await filterChanges(layers.upper, allDifferences, selection, filter);
      const { acceptedDifferences, denialsByPath } = filterResult;
      await onBeforeWrite?.(acceptedDifferences.map(({ path }) => toAbsolutePath(this, formatPath(path))));
      if (acceptedDifferences.length > 0)
        await applyDifferences(this.#layout, layers, allDifferences, acceptedDifferences);
      for (const { path } of acceptedDifferences) this.#readEntries.delete(path);
      return { applied: listChanges(acceptedDifferences), withheld: [...denialsByPath.values()] };
    });
  }

  /** Also prunes. The overlay must not be mounted. Without `paths`, succeeds even if the changes cannot be listed. */
  discard(paths?: readonly string[]): Promise<Change[]> {
    const discardWithoutListing = async (): Promise<Change[]> => {
      using upper = this.#openUpper();
      await resetStage(this.#layout, undefined, upper);
      return [];
    };
    return this.#withLayers(
      async (layers) => {
        const allDifferences = await compareLayers(layers).catch((error: unknown) => {
          if (paths || !(error instanceof PathTooLongError || error instanceof UnreadableDirectoryError)) throw error;
          return [];
        });
        const selection = selectDifferences(allDifferences, this.workspace, paths);
        if (!paths) this.#readEntries.clear();
        for (const { path } of selection) this.#readEntries.delete(path);
        if (paths) await rebuildUpper(this.#layout, layers, getRemainingDifferences(allDifferences, selection));
        else await resetStage(this.#layout, layers.host, layers.upper);
        return listChanges(selection);
      },
      () => (paths || existsSync(this.#layout.journal) ? undefined : discardWithoutListing()),
    );
  }

  /** Discards `paths` while the overlay is mounted. Returns undefined if that requires `discard`. */
  discardMounted(paths: readonly string[], writer: OverlayWriter): Promise<Change[] | undefined> {
    return this.#withLayers(async (layers) => {
      const result = await discardThroughMount(this.#layout, layers, { workspace: this.workspace, paths, writer });
      for (const path of result?.restoredPaths ?? []) this.#readEntries.delete(path);
      return result?.discarded;
    });
  }

  /** Removes unchanged entries from the upper directory, and rescans the workspace. The overlay must not be mounted. */
  prune(): Promise<void> {
    return this.#withLayers(async (layers) => rebuildUpper(this.#layout, layers, await compareLayers(layers)));
  }

  /** Whether a prune would update the baseline. Calls lstat() on every path in the workspace. */
  isStale(signal?: AbortSignal): Promise<boolean> {
    // A command must not wait for the background scan.
    if (this.#backgroundScan) return Promise.resolve(false);
    return this.#withLayers(({ baseline, host }) => baseline.isStale(host, signal));
  }

  /** Records the version of a file that the caller read, so that its next write cannot overwrite a later host edit. */
  recordRead(name: string, stats: Stats): Promise<void> {
    const [path, readEntry] = [parsePath(name), createEntry(stats)];
    return this.#mutex.withLock(() => {
      using host = this.#openHost();
      using upper = this.#openUpper();
      if (!host || upper.lstat(path) || findRepository(path) !== undefined) return;
      // The overlay may report different inode numbers.
      const hostEntry = host.getEntry(path);
      const isCurrent = hostEntry && isUnmodified({ ...readEntry, inode: hostEntry.inode }, hostEntry);
      this.#readEntries.set(path, isCurrent ? hostEntry : readEntry);
    });
  }

  /** Copies the recorded reads of another stage. */
  addReadEntries(entries: ReadonlyMap<Path, Entry>): void {
    for (const [path, entry] of entries) this.#readEntries.set(path, entry);
  }

  /** Runs `operation` without loading the baseline, which costs time in proportion to the workspace. */
  withFiles<T>(operation: (files: StageFiles) => Promise<T>): Promise<T> {
    return this.#withLockAfterScan(async () => {
      this.#assertExists();
      using host = this.#openHost();
      if (!host) throw this.#createMissingHostError();
      await this.#recoverLayers(host);
      using upper = this.#openUpper();
      return await operation({ layout: this.#layout, host, upper, readEntries: this.#readEntries });
    });
  }

  /** Returns the differences that an apply of all paths would accept, and those that it would withhold. */
  filterDifferences(filter: ChangeCheck): Promise<FilterResult> {
    return this.#withLayers(async (layers) => {
      const allDifferences = await compareLayers(layers);
      return filterChanges(layers.upper, allDifferences, allDifferences, filter);
    });
  }

  /** Returns the disk usage of the upper directory in bytes, or Infinity if a path is too long to measure. */
  async getDiskUsage(): Promise<number> {
    using upper = ignoreMissingPath(() => this.#openUpper());
    return (await upper?.getDiskUsage('')) ?? 0;
  }

  /** Deletes the stage and its data, even if the workspace no longer exists. */
  remove(): Promise<void> {
    this.#scanController.abort();
    return this.#withLockAfterScan(async () => {
      using host = this.#openHost();
      if (host) await closeJournal(this.#layout, host, this.#onRecoveredApply);
      await rm(this.#layout.description, { force: true });
      this.#onRemoved();
      await removeStageDirectory(this.directory);
    });
  }

  /** The sandbox must be closed. */
  removeCheckpoints(): Promise<void> {
    return rm(this.#layout.checkpoints, { recursive: true, force: true });
  }

  /** Completes or rolls back any operation that a crash interrupted, and removes the checkpoints. */
  recover(): Promise<void> {
    return this.#mutex.withLock(async () => {
      await this.removeCheckpoints();
      using host = this.#openHost();
      await this.#recoverLayers(host);
      using upper = this.#openUpper();
      await recoverTempEntries(this.#layout.tempJournal, upper);
      this.#startBackgroundScan();
    });
  }

  /** Completes a partial baseline in the background. If that fails, each operation completes its own copy. */
  #startBackgroundScan(): void {
    const { baseline: baselineFile, scanMarker } = this.#layout;
    const completeBaseline = async (): Promise<void> => {
      using host = this.#openHost();
      if (!host) return;
      const baseline = await Baseline.load(baselineFile);
      if (baseline.isPartial) await (await baseline.completeScan(host, this.#scanController.signal)).save(baselineFile);
      await rm(scanMarker);
    };
    if (!existsSync(scanMarker)) return;
    this.#backgroundScan = Promise.allSettled([completeBaseline()]).then(() => (this.#backgroundScan = undefined));
  }

  #withLockAfterScan<T>(operation: () => Promise<T>): Promise<T> {
    return this.#mutex.withLock(async () => {
      await this.#backgroundScan;
      return operation();
    });
  }

  async #recoverLayers(host: Tree | undefined): Promise<void> {
    await finishRebuild(this.#layout);
    using upper = this.#openUpper();
    upper.restoreMode();
    if (!host) return;
    host.restoreMode();
    await closeJournal(this.#layout, host, this.#onRecoveredApply);
    if (!existsSync(this.#layout.baseline)) await resetStage(this.#layout, host, upper);
  }

  #assertExists(): void {
    if (!existsSync(this.#layout.description)) throw new Refusal('NOT_FOUND', `The stage ${this.id} does not exist.`);
  }

  #createMissingHostError(): Refusal {
    const message = `The workspace ${this.workspace} does not exist. Restore it, or discard all changes.`;
    return new Refusal('NOT_FOUND', message, { workspace: this.workspace });
  }

  #openHost(): Tree | undefined {
    return ignoreMissingPath(() => new Tree(this.root, this.#layout.hostUnlockRecord, this.client, this.repository));
  }

  #openUpper(): Tree {
    return openUpperTree(this.#layout.upper, this.#layout.upperUnlockRecord, this.repository !== undefined);
  }

  #withLayers<T>(operation: (layers: Layers) => Promise<T>, onMissingHost?: () => Promise<T> | undefined): Promise<T> {
    return this.#withLockAfterScan(async () => {
      this.#assertExists();
      using host = this.#openHost();
      if (!host) {
        const fallbackPromise = onMissingHost?.();
        if (fallbackPromise) return await fallbackPromise;
        throw this.#createMissingHostError();
      }
      await this.#recoverLayers(host);
      using upper = this.#openUpper();
      const baseline = await (await Baseline.load(this.#layout.baseline)).completeScan(host);
      return await operation({ host, upper, baseline: baseline.pinEntries(this.#readEntries) });
    });
  }
}

export async function removeStageDirectory(directory: string): Promise<void> {
  using storeTree = new Tree(dirname(directory), getStageLayout(directory).stageUnlockRecord);
  await removeTree(storeTree, parsePath(basename(directory)));
}
