import { randomUUIDv7 } from 'node:crypto';
import { existsSync, globSync, readdirSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Mutex } from '../../common/mutex.ts';
import { formatSize } from '../../common/protocol/quantities.ts';
import { findCheckout } from '../git/repository.ts';
import type { Path } from '../staging/paths.ts';
import { computeChanges, summarizeChanges } from './changes.ts';
import {
  type EntryLocation,
  FORMAT_VERSION,
  getEntryFiles,
  type JournalLine,
  type EntryOrigin,
} from './entry-files.ts';
import { readEntryFile, type RecordingScope, type EntrySummary, writeChanges } from './entry-files.ts';
import { type Entry, EntryStore, type Retention } from './entry-store.ts';
import { toTreePath } from './file-state.ts';
import { Recorder, type RecorderHost } from './recorder.ts';

/** Estimates for an entry's directory and summary, and for one line of its changes. */
const ENTRY_OVERHEAD_BYTES = 16 * 2 ** 10;
const BYTES_PER_CHANGE = 400;
/** The running recordings may use this fraction of `maxSize`, so that the next small job does not evict a large entry. */
const MAX_ACTIVE_FRACTION = 0.9;

const estimateEntryBytes = ({ byteCount }: Recorder, changeCount: number): number =>
  byteCount + ENTRY_OVERHEAD_BYTES + BYTES_PER_CHANGE * changeCount;

interface FinishOptions {
  readonly undoes?: readonly Entry[];
  readonly isContinuation?: boolean;
  readonly nextRecorder?: Recorder | undefined;
}

/** Starts and finishes the recordings of all workspaces. */
export class History implements RecorderHost, AsyncDisposable {
  retention: Retention;
  readonly entryStore: EntryStore;
  readonly recorders = new Set<Recorder>();
  /** The operation of each job's, file method's or apply's recorder, until its entry is stored. */
  readonly operations = new Map<Recorder, { rotateRecording(): Promise<void> }>();
  /** Serializes undos. */
  readonly undoMutex = new Mutex();
  readonly #activeDirectory: string;
  readonly #onError: (error: unknown) => void;

  constructor(directory: string, retention: Retention, onError: (error: unknown) => void) {
    this.retention = retention;
    this.#onError = onError;
    this.#activeDirectory = join(directory, 'active');
    this.entryStore = new EntryStore(join(directory, 'entries'), {
      getRetention: () => this.retention,
      getActiveBytes: () => this.#activeBytes,
      onError,
    });
  }

  isRebuildable(path: Path, workspace: string): boolean {
    return this.findRebuildableRoot(path, workspace) !== undefined;
  }

  /** Returns the outermost rebuildable directory that is or contains `path`, beneath `workspace`. */
  findRebuildableRoot(path: Path, workspace: string): Path | undefined {
    const { rebuildable } = this.retention;
    const prefix = `${toTreePath(workspace)}/`;
    const names = path.startsWith(prefix) ? path.slice(prefix.length).split('/') : [];
    const index =
      rebuildable.includes('*') && names.length > 0 ? 0 : names.findIndex((name) => rebuildable.includes(name));
    return index < 0 ? undefined : prefix + names.slice(0, index + 1).join('/');
  }

  /** Stores the changes so far of each operation in a selected workspace as an entry, where that is possible. */
  async rotateRecordings(isSelected: (location: EntryLocation) => boolean): Promise<void> {
    const operations = [...this.operations].filter(([{ scope }]) => isSelected(scope));
    await Promise.allSettled(operations.map(([, operation]) => operation.rotateRecording()));
  }

  startRecording(location: Omit<RecordingScope, 'startTimeMs' | 'checkout'>, origin: EntryOrigin): Recorder {
    const scope = { ...location, startTimeMs: Date.now(), checkout: findCheckout(location.workspace) };
    // The names sort by start time, which is the order of recovery.
    const recorder = new Recorder(this, join(this.#activeDirectory, randomUUIDv7()), scope, origin);
    this.recorders.add(recorder);
    return recorder;
  }

  /** Yields the recordings that a crash interrupted. The caller finishes or discards each. */
  async *resumeRecordings(): AsyncGenerator<Recorder> {
    for (const name of existsSync(this.#activeDirectory) ? readdirSync(this.#activeDirectory).sort() : []) {
      const directory = join(this.#activeDirectory, name);
      // The crash may have interrupted a copy.
      for (const tempFile of globSync('*.tmp', { cwd: directory })) rmSync(join(directory, tempFile));
      const { journal } = getEntryFiles(directory);
      const { scope, lines = [] } =
        (existsSync(journal) && (await readEntryFile<JournalLine>(journal).catch(this.#onError))) || {};
      const [firstLine] = lines;
      if (scope && firstLine && 'origin' in firstLine) {
        const recorder = new Recorder(this, directory, scope, firstLine.origin, lines);
        this.recorders.add(recorder);
        yield recorder;
      } else if (readdirSync(directory).length <= 1) rmSync(directory, { recursive: true });
    }
  }

  /**
   * Stores the recording as an entry, unless it changed nothing and `undoes` is empty. After a failure, the next start
   * resumes it. `nextRecorder` has the snapshots of the files that are still being written.
   */
  async finishRecording(
    recorder: Recorder,
    { undoes = [], isContinuation, nextRecorder }: FinishOptions = {},
  ): Promise<Entry | undefined> {
    using cleanup = new DisposableStack();
    cleanup.use(recorder);
    cleanup.defer(() => this.operations.delete(recorder));
    const changes = await recorder.mutex
      .withLock(() => computeChanges(recorder, nextRecorder))
      .finally(() => this.recorders.delete(recorder));
    if (changes.length + undoes.length === 0) {
      rmSync(recorder.directory, { recursive: true });
      return undefined;
    }

    // A link to an inode that still has a path would follow later writes to it.
    const neededInodes = new Set(changes.map(({ before }) => before?.inode));
    const liveInodes = new Set(changes.map(({ source }) => source?.state.inode));
    recorder.deleteBlobs((inode, { isLink }) => !neededInodes.has(inode) || (isLink && liveInodes.has(inode)));
    const { scope, origin } = recorder;
    const rebuildableByteCount = recorder.inodes
      .values()
      .reduce((sum, { blob }) => sum + (blob?.isRebuildable ? blob.byteCount : 0), 0);
    const summary: EntrySummary = {
      ...{ format: FORMAT_VERSION, ...origin, workspace: scope.workspace, time: new Date().toISOString() },
      changes: summarizeChanges(changes, scope.workspace, (path) => this.isRebuildable(path, scope.workspace)),
      ...{ checkout: scope.checkout, isContinuation },
      undoes: undoes.map(({ sequence }) => sequence),
      byteCount: estimateEntryBytes(recorder, changes.length),
      rebuildableByteCount,
    };
    const files = getEntryFiles(recorder.directory);
    await Promise.all([writeChanges(files.changes, scope, changes), this.entryStore.loadPromise]);
    writeFileSync(files.summary, JSON.stringify(summary));
    const entry = this.entryStore.addEntry(recorder.directory, summary);
    const { journal, names } = getEntryFiles(entry.directory);
    for (const file of [journal, names]) rmSync(file, { force: true });
    return entry;
  }

  discardRecording(recorder: Recorder): void {
    using _ = recorder;
    this.recorders.delete(recorder);
    this.operations.delete(recorder);
    rmSync(recorder.directory, { recursive: true });
  }

  async reserveBytes(byteCount: number, isRebuildable: boolean): Promise<void> {
    const { entryStore } = this;
    await entryStore.loadPromise;
    const { maxSize } = this.retention;
    const isWithinLimit = (): boolean => this.#activeBytes + byteCount <= MAX_ACTIVE_FRACTION * maxSize;
    const hasCapacity = (): boolean => isWithinLimit() && entryStore.hasCapacity(byteCount);
    if (hasCapacity()) return;
    // Rebuildable content never evicts other data. Active recordings' rebuildable blobs are deleted before any entry.
    if (!isRebuildable) for (const recorder of this.recorders) recorder.deleteBlobs((_, blob) => blob.isRebuildable);
    if (isWithinLimit()) await entryStore.evictEntries(byteCount, isRebuildable ? Infinity : 0);
    if (!hasCapacity())
      throw Object.assign(new Error(`the history would exceed history.maxSize (${formatSize(maxSize)})`), {
        code: 'ENOSPC',
      });
  }

  /** Waits until the ended operations are stored. */
  async [Symbol.asyncDispose](): Promise<void> {
    await this.undoMutex.waitForPending();
    await this.rotateRecordings(() => true);
    await this.entryStore[Symbol.asyncDispose]();
  }

  get #activeBytes(): number {
    return this.recorders
      .values()
      .reduce((sum, recorder) => sum + estimateEntryBytes(recorder, recorder.originalStates.size), 0);
  }
}
