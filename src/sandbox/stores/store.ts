import { chmodSync, lchownSync, mkdirSync, readdirSync, unlinkSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { z } from 'zod';
import { Mutex } from '../../common/mutex.ts';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { readStateFile } from '../../os/state-file.ts';
import type { StoredDirectory } from '../../policy/plan.ts';
import { createExposedDirectory } from '../exposed-directory.ts';
import type { Job } from '../job.ts';
import { type JobDirectory, measureJobDirectory, removeJobDirectory } from '../job-files.ts';
import type { HostUser } from '../launcher/launch.ts';

const recordSchema = z.object({
  format: z.literal(1),
  owner: z.string(),
  workspace: z.string().nullable(),
  writes: z.enum(['live', 'none']),
  /** The paths that its jobs write on the host, if those do not include the whole workspace. */
  writePaths: z.array(z.string()).optional(),
  /** The owner of its files, if that is not the daemon's user. */
  uid: z.number().optional(),
  /** Set if the store contains only a session's home directory: that directory's name. */
  session: z.string().optional(),
  /** True if it is outside the state directory, since that user must reach it by its host path. */
  isExposed: z.boolean().optional(),
  usedAt: z.number(),
  /** The disk usage of each directory that is not empty. Absent if a job has run since the last measurement. */
  bytes: z.record(z.string(), z.number()).optional(),
});

type StoreRecord = z.output<typeof recordSchema>;

/** The fields that identify a store. With `writes: 'none'`, its jobs do not write the host's files. */
export type StoreKey = Omit<StoreRecord, 'format' | 'usedAt' | 'bytes'>;

const RECORD_NAME = 'store.json';
const DIRECTORY_NAME_PATTERN = /^[a-z][\w.-]*$/;
const MAX_SIZE_BYTES = 2 ** 50;

/** Returns undefined if the record is missing or corrupt. */
export const readStoreRecord = (directory: string): StoreRecord | undefined =>
  ignoreError(() => readStateFile(recordSchema, join(directory, RECORD_NAME)));

/** The caches and persistent directories of one principal and workspace. */
export class Store {
  readonly directory: string;
  /** The parent of the stored directories. Jobs can write it. */
  readonly filesDirectory: string;
  /** The number of sandboxes that have the store open. */
  leaseCount = 0;
  readonly runningJobs = new Set<Job>();
  /** The paths that have been copied from the host's caches. One that a job removes is not copied again. */
  readonly importedPaths = new Set<string>();
  record: StoreRecord;
  readonly #mutex = new Mutex();
  #isRecordWritten = false;
  #tempPathCount = 0;

  constructor(directory: string, record: StoreRecord) {
    this.directory = directory;
    this.filesDirectory = join(directory, 'files');
    this.record = record;
  }

  /** Creates each of `storedDirectories` that is missing, or that a job has replaced with another type of file. */
  createDirectories(storedDirectories: readonly Pick<StoredDirectory, 'name'>[], hostUser: HostUser | undefined): void {
    const setOwner = (path: string): void => hostUser && lchownSync(path, hostUser.uid, hostUser.gid);
    if (mkdirSync(this.filesDirectory, { recursive: true, mode: 0o700 })) setOwner(this.filesDirectory);
    if (!this.#isRecordWritten) this.#writeRecord();
    if (hostUser && this.record.isExposed) {
      createExposedDirectory(dirname(this.directory));
      lchownSync(this.directory, 0, hostUser.gid);
      chmodSync(this.directory, 0o710);
    }
    // A job may have removed the owner's permissions.
    chmodSync(this.filesDirectory, 0o700);
    const entries = readdirSync(this.filesDirectory, { withFileTypes: true });
    const entriesByName = new Map(entries.map((entry) => [entry.name, entry]));
    for (const name of storedDirectories.map((directory) => directory.name)) {
      const entry = entriesByName.get(name);
      if (entry?.isDirectory()) continue;
      const path = join(this.filesDirectory, name);
      if (entry) ignoreError(() => unlinkSync(path));
      mkdirSync(path, 0o700);
      setOwner(path);
    }
  }

  /** Returns an unused path that no job can access. */
  createTempPath(): string {
    return join(this.directory, `import-${this.#tempPathCount++}`);
  }

  /** Call when a job starts. */
  recordUse(): void {
    const wasMeasured = this.record.bytes !== undefined;
    this.record = { ...this.record, usedAt: Date.now(), bytes: undefined };
    // Deferred, so that the job gets its command first.
    if (wasMeasured) queueMicrotask(() => this.#writeRecord());
  }

  /** Returns the disk usage of each directory that is not empty. */
  measureDirectories(): Promise<Record<string, number>> {
    return this.#mutex.withLock(async () => {
      const { record } = this;
      if (record.bytes) return record.bytes;
      const wasIdle = this.runningJobs.size === 0;
      const bytes: Record<string, number> = {};
      const options = { encoding: 'latin1', withFileTypes: true } as const;
      for (const entry of ignoreError(() => readdirSync(this.filesDirectory, options)) ?? []) {
        const { name } = entry;
        // Only a job creates such an entry, and `bytes` would not count it.
        if (!entry.isDirectory() || !DIRECTORY_NAME_PATTERN.test(name)) {
          if (this.runningJobs.size === 0) await removeJobDirectory(this.#getJobDirectory(name));
          continue;
        }
        const byteCount = await measureJobDirectory(this.#getJobDirectory(name));
        // A path that is too long to measure counts as more than any limit.
        if (byteCount > 0) bytes[name] = Math.min(byteCount, MAX_SIZE_BYTES);
      }
      if (wasIdle && this.record === record) {
        this.record = { ...record, bytes };
        this.#writeRecord();
      }
      return bytes;
    });
  }

  /** The directories themselves remain, since an open sandbox may have mounted them. */
  emptyDirectories(names: readonly string[]): Promise<void> {
    return this.#mutex.withLock(async () => {
      this.record = { ...this.record, bytes: undefined };
      this.#writeRecord();
      for (const name of names) await removeJobDirectory(this.#getJobDirectory(name), { keepsRoot: true });
      this.importedPaths.clear();
    });
  }

  #getJobDirectory(name: string): JobDirectory {
    return { parent: this.filesDirectory, name, unlockRecordFile: join(this.directory, 'unlocked') };
  }

  /** Not synced: the record is derived again from the next job's key, and from a measurement. */
  #writeRecord(): void {
    ignoreError(() => {
      writeFileSync(join(this.directory, RECORD_NAME), JSON.stringify(this.record), { mode: 0o600 });
      this.#isRecordWritten = true;
    });
  }
}
