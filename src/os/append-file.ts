import fs from 'node:fs';
import { dirname } from 'node:path';
import { promisify } from 'node:util';
import { Mutex } from '../common/mutex.ts';
import { syncDirectory } from './atomic-file.ts';

const { O_WRONLY, O_APPEND, O_CREAT, O_NOFOLLOW, O_NONBLOCK } = fs.constants;
const SYNC_DELAY_MS = 100;

/** An append-only file of lines. Data is in the page cache when `write` returns, and synced within SYNC_DELAY_MS. */
export class AppendFile {
  readonly path: string;
  readonly #fd: number;
  readonly #initialStats: fs.Stats;
  #size: number;
  #syncTimer: NodeJS.Timeout | undefined;
  readonly #syncMutex = new Mutex();
  #isDirectorySynced = false;
  #hasSyncFailed = false;

  constructor(path: string) {
    this.path = path;
    fs.mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
    // Without O_NONBLOCK, opening a FIFO at `path` would block the daemon.
    this.#fd = fs.openSync(path, O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_NONBLOCK, 0o600);
    this.#initialStats = fs.fstatSync(this.#fd);
    this.#size = this.#initialStats.size;
  }

  get size(): number {
    return this.#size;
  }

  /** Whether `path` still has this inode and the expected size. Writes to an unlinked file succeed but are lost. */
  isIntact(): boolean {
    const stats = fs.statSync(this.path, { throwIfNoEntry: false });
    return stats?.ino === this.#initialStats.ino && stats.dev === this.#initialStats.dev && stats.size === this.#size;
  }

  /** Writes all of `text`, or truncates the partial write and throws. */
  write(text: string): void {
    const bytes = Buffer.from(text);
    let writtenBytes = 0;
    try {
      while (writtenBytes < bytes.length) writtenBytes += fs.writeSync(this.#fd, bytes, writtenBytes);
      // After a failed sync, a write succeeds only if fdatasync() does.
      if (this.#hasSyncFailed) fs.fdatasyncSync(this.#fd);
    } catch (error) {
      if (writtenBytes > 0) fs.ftruncateSync(this.#fd, this.#size);
      throw error;
    }
    this.#hasSyncFailed = false;
    this.#size += writtenBytes;
    this.#syncTimer ??= setTimeout(() => void this.sync(), SYNC_DELAY_MS).unref();
  }

  /** Resolves to true if all previous writes are on disk. */
  sync(): Promise<boolean> {
    return this.#syncMutex.withLock(async () => {
      clearTimeout(this.#syncTimer);
      this.#syncTimer = undefined;
      try {
        await promisify(fs.fdatasync)(this.#fd);
        if (!this.#isDirectorySynced) await syncDirectory(dirname(this.path));
        this.#isDirectorySynced = true;
      } catch {
        this.#hasSyncFailed = true;
      }
      return !this.#hasSyncFailed;
    });
  }

  /** Syncs and closes the file. Resolves to false if either fails. */
  async close(): Promise<boolean> {
    const isSynced = await this.sync();
    return promisify(fs.close)(this.#fd).then(
      () => isSynced,
      () => false,
    );
  }
}
