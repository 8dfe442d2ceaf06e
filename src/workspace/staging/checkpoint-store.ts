/** Stores copies of an upper directory. They exist only while their sandbox is open, so nothing is synced or recovered. */
import { randomBytes } from 'node:crypto';
import { linkSync, mkdirSync, openSync, readdirSync, readFileSync, readSync, rmSync, statSync } from 'node:fs';
import { existsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { formatSize } from '../../common/protocol/quantities.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import { wrapFd } from '../../os/ffi/descriptors.ts';
import { findLocalFileSystem } from '../../os/file-system-types.ts';
import { BLOCK_BYTES, CHUNK_BYTES, type ContentSource, copyContent, isSparse } from './blocks.ts';
import { ConcurrentModificationError } from './content.ts';
import { type Entry, isSameExceptCtime } from './entry.ts';
import { translateDiskFull } from './errors.ts';
import type { Path } from './paths.ts';
import type { StageFiles } from './stage.ts';
import type { Tree } from './tree.ts';
import { scanUpper, TreeCursor, type UpperEntry } from './upper-copy.ts';
import { CLOCK_TICK_MS } from '../../common/yielder.ts';

const MAX_CHECKPOINT_COUNT = 100;
/** Small files are concatenated into packs, because creating an inode costs more than copying their content. */
const PACK_BYTES = 2 ** 20;

export interface CheckpointEntry extends UpperEntry {
  /** For a regular file, the name of the store's file that has its content, and its offset there. */
  location?: readonly [string, number];
  /** Whether the file may have been written since without a change of its ctime. */
  isVolatile?: boolean;
}

export interface Checkpoint {
  readonly entries: readonly CheckpointEntry[];
  readonly baselineFile: string;
  readonly isPruneDue: boolean;
  readonly readEntries: readonly [Path, Entry][];
}

/** Whether `currentEntry` is the inode that `storedEntry` was copied from, and has not been written since. */
export const isStillStored = (storedEntry: CheckpointEntry, currentEntry: Entry): boolean =>
  !storedEntry.isVolatile && storedEntry.ctime === currentEntry.ctime && isSameExceptCtime(storedEntry, currentEntry);

/** On tmpfs, a write to a mapped page that was first read updates no timestamp. */
export const hasUnreliableCtimes = (upper: Tree): boolean => findLocalFileSystem(upper.root.path) === 'tmpfs';

const createRandomName = (): string => randomBytes(8).toString('hex');
const getDataBytes = ({ size, allocatedBytes }: UpperEntry): number => Math.min(size, allocatedBytes);
const sumBytes = (byteCounts: Iterable<number>): number => Iterator.from(byteCounts).reduce((a, b) => a + b, 0);

export class CheckpointStore {
  readonly #directory: string;
  readonly #limitBytes: number;
  /** By checkpoint id, oldest first: the size of each file that it needs, by name. */
  readonly #filesById = new Map<string, Map<string, number>>();
  /** The most recent checkpoint or rollback, whose unchanged files the next checkpoint shares. */
  #latestCheckpoint: { id: string; entriesByInode: Map<number, CheckpointEntry> } | undefined;

  constructor(directory: string, limitBytes: number) {
    this.#directory = directory;
    this.#limitBytes = limitBytes;
  }

  /** The jobs must be paused. A write through a mapping of one of `openPaths` may leave its ctime unchanged. */
  async createCheckpoint(stageFiles: StageFiles, openPaths: ReadonlySet<Path>): Promise<string> {
    const { layout, upper, readEntries } = stageFiles;
    const volatileCutoffTime = Date.now() - CLOCK_TICK_MS;
    const entries: CheckpointEntry[] = await scanUpper(upper);
    const files = entries.filter(({ type }) => type === 'file');
    const openInodes = new Set(files.filter(({ path }) => openPaths.has(path)).map(({ inode }) => inode));
    const isUnreliable = hasUnreliableCtimes(upper);
    for (const file of files)
      if (isUnreliable || file.ctime >= volatileCutoffTime || openInodes.has(file.inode)) file.isVolatile = true;

    const id = createRandomName();
    const fileSizes = new Map<string, number>();
    try {
      mkdirSync(this.#directory, { recursive: true, mode: 0o700 });
      const entriesByInode = await this.#storeContent(stageFiles, files, fileSizes);
      // A baseline is only ever replaced by a rename, so a hard link preserves it.
      const { ino, size } = statSync(layout.baseline, { bigint: true });
      const baselineName = `baseline-${ino}`;
      const baselineFile = this.#getPath(baselineName);
      if (!existsSync(baselineFile)) linkSync(layout.baseline, baselineFile);
      const isPruneDue = existsSync(layout.pruneMarker);
      const text = JSON.stringify({
        entries,
        baselineFile,
        isPruneDue,
        readEntries: [...readEntries],
      } satisfies Checkpoint);
      writeFileSync(this.#getPath(id), text);
      this.#filesById.set(id, fileSizes.set(baselineName, Number(size)).set(id, text.length));
      this.#latestCheckpoint = { id, entriesByInode };
      return id;
    } catch (error) {
      throw translateDiskFull(error, 'No checkpoint was created');
    } finally {
      this.#evictCheckpoints();
    }
  }

  assertExists(id: string): void {
    if (this.#filesById.has(id)) return;
    const retentionText = `A sandbox retains its newest ${MAX_CHECKPOINT_COUNT}, as far as they fit in limits.disk.`;
    throw new Refusal('NOT_FOUND', `The sandbox has no checkpoint ${quoteText(id)}. ${retentionText}`);
  }

  loadCheckpoint(id: string): Checkpoint {
    this.assertExists(id);
    return JSON.parse(readFileSync(this.#getPath(id), 'utf8')) as Checkpoint;
  }

  readonly openContent = ({ location, path }: CheckpointEntry): ContentSource => {
    if (!location) throw new Error(`the checkpoint entry ${quoteText(path)} is not a regular file`);
    return Object.assign(wrapFd(openSync(this.#getPath(location[0]), 'r')), { offset: location[1] });
  };

  /** Records that the files `entries` of the upper directory have the content that checkpoint `id` stores. */
  recordRestoredFiles(id: string, entries: readonly CheckpointEntry[]): void {
    this.#latestCheckpoint = { id, entriesByInode: new Map(entries.map((entry) => [entry.inode, entry])) };
  }

  #getPath(name: string): string {
    return join(this.#directory, name);
  }

  /** Sets the `location` of `files`, and adds the store's files that they need to `fileSizes`. */
  async #storeContent(
    { upper }: StageFiles,
    files: readonly CheckpointEntry[],
    fileSizes: Map<string, number>,
  ): Promise<Map<number, CheckpointEntry>> {
    const entriesByInode = new Map(files.map((file) => [file.inode, file]));
    if (sumBytes(entriesByInode.values().map(getDataBytes)) > this.#limitBytes) {
      const cause = `the staged files exceed limits.disk (${formatSize(this.#limitBytes)})`;
      throw new Refusal('TOO_LARGE', `No checkpoint was created: ${cause}.`, { rule: 'limits.disk' });
    }
    this.#shareContent([...entriesByInode.values()], fileSizes);

    using cursor = new TreeCursor(upper);
    const pack = { name: createRandomName(), buffer: Buffer.allocUnsafe(PACK_BYTES), size: 0, fileCount: 0 };
    const flushPack = (): void => {
      if (pack.fileCount === 0) return;
      writeFileSync(this.#getPath(pack.name), pack.buffer.subarray(0, pack.size));
      fileSizes.set(pack.name, pack.size);
      Object.assign(pack, { name: createRandomName(), size: 0, fileCount: 0 });
    };
    for (const file of entriesByInode.values()) {
      if (file.location) continue;
      using source = cursor.openFile(file);
      if (file.size > CHUNK_BYTES || isSparse(file)) {
        file.location = [createRandomName(), 0];
        using target = wrapFd(openSync(this.#getPath(file.location[0]), 'wx'));
        await copyContent(source, target.fd, upper.yieldIfDue, file);
        fileSizes.set(file.location[0], Math.max(getDataBytes(file), BLOCK_BYTES));
      } else {
        if (pack.size + file.size > PACK_BYTES) flushPack();
        if (readSync(source.fd, pack.buffer, pack.size, file.size, 0) !== file.size)
          throw new ConcurrentModificationError(file.path);
        file.location = [pack.name, pack.size];
        pack.size += file.size;
        pack.fileCount++;
      }
      await upper.yieldIfDue();
    }
    flushPack();
    for (const file of files) file.location = entriesByInode.get(file.inode)?.location;
    return entriesByInode;
  }

  /** Reuses the stored content of unchanged files, unless the obsolete content in their packs would exceed the limit. */
  #shareContent(files: readonly CheckpointEntry[], fileSizes: Map<string, number>): void {
    const storedSizes = this.#latestCheckpoint && this.#filesById.get(this.#latestCheckpoint.id);
    if (!storedSizes) return;
    let newBytes = 0;
    for (const file of files) {
      const storedEntry = this.#latestCheckpoint?.entriesByInode.get(file.inode);
      file.location = storedEntry && isStillStored(storedEntry, file) ? storedEntry.location : undefined;
      if (file.location) fileSizes.set(file.location[0], storedSizes.get(file.location[0]) ?? 0);
      else newBytes += getDataBytes(file);
    }
    if (newBytes + sumBytes(fileSizes.values()) <= this.#limitBytes) return;
    fileSizes.clear();
    for (const file of files) file.location = undefined;
  }

  /** Removes the oldest checkpoints beyond the limits, but never the newest, and then every unreferenced file. */
  #evictCheckpoints(): void {
    const retainedNames = new Set<string>();
    let totalBytes = 0;
    for (const [index, [id, fileSizes]] of [...this.#filesById].reverse().entries()) {
      for (const [name, size] of fileSizes) if (!retainedNames.has(name)) totalBytes += size;
      if (index > 0 && (index >= MAX_CHECKPOINT_COUNT || totalBytes > this.#limitBytes)) this.#filesById.delete(id);
      else for (const name of fileSizes.keys()) retainedNames.add(name);
    }
    for (const name of existsSync(this.#directory) ? readdirSync(this.#directory) : [])
      if (!retainedNames.has(name)) rmSync(this.#getPath(name));
  }
}
