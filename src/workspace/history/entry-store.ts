import { existsSync, mkdirSync, readdirSync, renameSync } from 'node:fs';
import { readdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { Mutex } from '../../common/mutex.ts';
import { readStateFile, writeStateFile } from '../../os/state-file.ts';
import { createYielder } from '../../common/yielder.ts';
import { getEntryFiles, REBUILDABLE_PREFIX, type EntrySummary, summarySchema } from './entry-files.ts';

const MAX_ENTRY_COUNT = 5000;

export interface Retention {
  /** Milliseconds. */
  readonly maxAge: number;
  /** Bytes. */
  readonly maxSize: number;
  /** Directory names. `*` is every path. */
  readonly rebuildable: readonly string[];
}

export interface Entry {
  /** Increases with each entry, and names its directory. */
  readonly sequence: number;
  readonly directory: string;
  summary: EntrySummary;
}

interface EntryStoreOptions {
  getRetention(): Retention;
  /** Returns the size of the running recordings, which counts against `maxSize`. */
  getActiveBytes(): number;
  onError(error: unknown): void;
}

/** Stores the finished entries of all workspaces, and evicts them by age and size. */
export class EntryStore implements AsyncDisposable {
  /** The entries that are being read, which must not be evicted. */
  readonly pinnedEntries = new Set<Entry>();
  /** By sandbox id, the sequence number of its newest evicted entry. */
  readonly evictedSequences = new Map<string, number>();
  /** Resolves when the stored entries have been read. */
  readonly loadPromise: Promise<void>;
  lastSequence: number;
  readonly #directory: string;
  readonly #options: EntryStoreOptions;
  readonly #evictionMutex = new Mutex();
  /** Oldest first. */
  #entries: Entry[] = [];
  #byteCount = 0;

  constructor(directory: string, options: EntryStoreOptions) {
    this.#directory = directory;
    this.#options = options;
    const sequences = (existsSync(directory) ? readdirSync(directory) : [])
      .map(Number)
      .filter(Number.isSafeInteger)
      .sort((a, b) => a - b);
    this.lastSequence = sequences.at(-1) ?? 0;
    this.loadPromise = this.#loadEntries(sequences);
  }

  /** Returns the selected entries, newest first. */
  async listEntries(isSelected: (summary: EntrySummary) => boolean): Promise<Entry[]> {
    await this.loadPromise;
    await this.evictEntries();
    return this.#entries.filter(({ summary }) => isSelected(summary)).reverse();
  }

  /** Moves `sourceDirectory`, which has the files of an entry, into the store. Call after `loadPromise` has resolved. */
  addEntry(sourceDirectory: string, summary: EntrySummary): Entry {
    const sequence = ++this.lastSequence;
    const entry = { sequence, summary, directory: join(this.#directory, String(sequence)) };
    mkdirSync(this.#directory, { recursive: true, mode: 0o700 });
    renameSync(sourceDirectory, entry.directory);
    this.#indexEntry(entry);
    this.evictEntries().catch((error: unknown) => this.#options.onError(error));
    return entry;
  }

  /** Whether `requiredBytes` more fit in `maxSize`. Pinned entries do not count, so a full history can be undone. */
  hasCapacity(requiredBytes: number): boolean {
    const pinnedBytes = this.pinnedEntries.values().reduce((sum, { summary }) => sum + summary.byteCount, 0);
    const usedBytes = this.#byteCount - pinnedBytes + this.#options.getActiveBytes();
    return usedBytes + requiredBytes <= this.#options.getRetention().maxSize;
  }

  /**
   * Evicts rebuildable content and then the oldest entries, until `requiredBytes` more fit, and evicts expired entries.
   * The newest `retainedCount` entries are evicted only when they expire.
   */
  evictEntries(requiredBytes = 0, retainedCount = 1): Promise<void> {
    return this.#evictionMutex.withLock(async () => {
      const isFull = (): boolean => !this.hasCapacity(requiredBytes);
      for (const entry of isFull() ? [...this.#entries] : [])
        if (entry.summary.rebuildableByteCount > 0 && !this.pinnedEntries.has(entry) && isFull())
          await this.#evictRebuildableContent(entry);
      for (let entry; (entry = this.#entries.find((candidate) => !this.pinnedEntries.has(candidate)));) {
        const isExpired =
          Date.parse(entry.summary.time) < Date.now() - this.#options.getRetention().maxAge ||
          this.#entries.length > MAX_ENTRY_COUNT;
        const isRetained = this.#entries.length - this.#entries.indexOf(entry) <= retainedCount;
        if (!isExpired && (isRetained || !isFull())) break;
        await this.#evictEntry(entry);
      }
    });
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.loadPromise;
    await this.#evictionMutex.waitForPending();
  }

  #indexEntry(entry: Entry): void {
    this.#entries.push(entry);
    this.#byteCount += entry.summary.byteCount;
  }

  async #loadEntries(sequences: readonly number[]): Promise<void> {
    const yieldIfDue = createYielder();
    for (const sequence of sequences) {
      const directory = join(this.#directory, String(sequence));
      try {
        const summary = readStateFile(summarySchema, getEntryFiles(directory).summary);
        // Eviction removes the summary first.
        if (summary) this.#indexEntry({ sequence, summary, directory });
        else await rm(directory, { recursive: true, force: true });
      } catch (error) {
        this.#options.onError(error);
      }
      await yieldIfDue();
    }
    await this.evictEntries().catch((error: unknown) => this.#options.onError(error));
  }

  async #evictRebuildableContent(entry: Entry): Promise<void> {
    const { summary, directory } = entry;
    this.#byteCount -= summary.rebuildableByteCount;
    entry.summary = {
      ...summary,
      byteCount: summary.byteCount - summary.rebuildableByteCount,
      rebuildableByteCount: 0,
    };
    for (const name of await readdir(directory))
      if (name.startsWith(REBUILDABLE_PREFIX)) await rm(join(directory, name));
    writeStateFile(getEntryFiles(directory).summary, entry.summary);
  }

  async #evictEntry(entry: Entry): Promise<void> {
    const { sequence, summary, directory } = entry;
    this.#entries = this.#entries.filter((candidate) => candidate !== entry);
    this.#byteCount -= summary.byteCount;
    if (summary.sandbox !== undefined) this.evictedSequences.set(summary.sandbox, sequence);
    await rm(getEntryFiles(directory).summary, { force: true });
    await rm(directory, { recursive: true, force: true });
  }
}
