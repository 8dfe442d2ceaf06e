import fs from 'node:fs';
import { wrapFd, isOpenForWriting, createMemfd } from '../../os/ffi/descriptors.ts';
import { getFileIdentity } from '../../os/paths.ts';
import { computeSha256 } from '../../policy/policy.ts';
import { type FileContent, MAX_GUARDED_FILE_BYTES } from './host-file.ts';

const { O_RDONLY, O_WRONLY, O_RDWR, O_APPEND, O_TRUNC } = fs.constants;
const MAX_SHADOW_COUNT = 512;
const MAX_CACHED_BYTES = 64 * 2 ** 20;

/** Receives the written content, or undefined if it exceeds MAX_GUARDED_FILE_BYTES. */
export type OnCommit = (file: FileContent | undefined) => void;

interface Shadow {
  /** Read-only, so that it does not count as a writer. */
  readonly fd: number;
  /** Identifies the content and the mode. Undefined while the job may be writing. */
  key: string | undefined;
  byteCount: number;
  wasWritten: boolean;
  /** Undefined for a file that exists only in this job, such as git's config.lock. */
  commit?: OnCommit | undefined;
}

const getKey = ({ content, mode }: FileContent): string => `${mode} ${computeSha256(content)}`;

function readShadow({ fd }: Shadow): FileContent | undefined {
  const { size, mode, mtimeMs } = fs.fstatSync(fd);
  if (size > MAX_GUARDED_FILE_BYTES) return undefined;
  const buffer = Buffer.alloc(size);
  return { content: buffer.subarray(0, fs.readSync(fd, buffer, 0, size, 0)), mode: mode & 0o777, mtimeMs };
}

/**
 * The memfds that one job opens instead of guarded files. A path keeps its inode while its content is current, because
 * git and cp compare the fstat() of a descriptor with a later stat() of the path.
 */
export class ShadowFiles implements Disposable {
  /** Least recently created first. */
  readonly #shadows = new Map<string, Shadow>();
  readonly #owner: { uid: number; gid: number } | undefined;

  /** `owner` is the job's user on the host, if that is not the daemon's. */
  constructor(owner: { uid: number; gid: number } | undefined) {
    this.#owner = owner;
  }

  get pendingPaths(): string[] {
    return [...this.#shadows].flatMap(([path, { key }]) => (key === undefined ? path : []));
  }

  /** Whether `fd` is a descriptor of a shadow file. */
  isShadow(fd: number | undefined): boolean {
    const identity = fd === undefined ? undefined : getFileIdentity(fs.fstatSync(fd));
    return this.#shadows.values().some((shadow) => getFileIdentity(fs.fstatSync(shadow.fd)) === identity);
  }

  /** Whether the job has written `path`, and that content has not been committed yet. */
  isPending(path: string): boolean {
    return this.#shadows.has(path) && this.#shadows.get(path)?.key === undefined;
  }

  /** Whether `file` is what the job itself last wrote at `path`. */
  wasWritten(path: string, file: FileContent | undefined): boolean {
    const shadow = this.#shadows.get(path);
    return shadow?.wasWritten === true && file !== undefined && shadow.key === getKey(file);
  }

  readPending(path: string): FileContent | undefined {
    const shadow = this.#shadows.get(path);
    return shadow && readShadow(shadow);
  }

  /** Returns a new read-only descriptor for the pending content of `path`, or else for `file`. */
  openForReading(path: string, file: FileContent | undefined): number {
    return this.#reopenShadow(this.#getOrCreateShadow(path, file), O_RDONLY);
  }

  /** Like `openForReading`, with the access mode in `flags`. `commit` runs after every writer has closed the file. */
  openForWriting(path: string, file: FileContent | undefined, flags: number, commit: OnCommit | undefined): number {
    const shadow = this.#getOrCreateShadow(path, file);
    const fd = this.#reopenShadow(shadow, flags & (O_WRONLY | O_RDWR | O_APPEND | O_TRUNC));
    if (shadow.key !== undefined) Object.assign(shadow, { key: undefined, wasWritten: true, commit });
    return fd;
  }

  /** Discards the shadow file for `path` without committing it. */
  remove(path: string): void {
    const shadow = this.#shadows.get(path);
    if (this.#shadows.delete(path) && shadow) fs.closeSync(shadow.fd);
  }

  /** Returns whether a file is still open for writing. With `includesOpen`, those are committed too. */
  commitFiles(includesOpen: boolean): boolean {
    let hasOpenFile = false;
    for (const shadow of this.#shadows.values()) {
      const { commit } = shadow;
      if (!commit) continue;
      if (!includesOpen && isOpenForWriting(shadow.fd)) {
        hasOpenFile = true;
        continue;
      }
      const file = readShadow(shadow);
      Object.assign(shadow, {
        key: file ? getKey(file) : '',
        byteCount: fs.fstatSync(shadow.fd).size,
        commit: undefined,
      });
      commit(file);
    }
    return hasOpenFile;
  }

  [Symbol.dispose](): void {
    for (const path of this.#shadows.keys()) this.remove(path);
  }

  /** Temporarily adds owner read and write permission: the caller has already checked the file's mode. */
  #reopenShadow({ fd }: Shadow, flags: number): number {
    const { mode } = fs.fstatSync(fd);
    const isRestricted = (mode & 0o600) !== 0o600;
    if (isRestricted) fs.fchmodSync(fd, mode | 0o600);
    try {
      return fs.openSync(`/proc/self/fd/${fd}`, flags);
    } finally {
      if (isRestricted) fs.fchmodSync(fd, mode);
    }
  }

  #getOrCreateShadow(path: string, file: FileContent | undefined): Shadow {
    const key = file && getKey(file);
    const oldShadow = this.#shadows.get(path);
    if (oldShadow && (oldShadow.key === undefined || oldShadow.key === key)) return oldShadow;
    if (!file) throw new Error(`${path} has no pending content`);
    this.remove(path);

    let cachedBytes = this.#shadows.values().reduce((sum, { byteCount }) => sum + byteCount, 0);
    for (const [cachedPath, cachedShadow] of this.#shadows) {
      if (this.#shadows.size < MAX_SHADOW_COUNT && cachedBytes <= MAX_CACHED_BYTES) break;
      if (cachedShadow.key === undefined) continue;
      cachedBytes -= cachedShadow.byteCount;
      this.remove(cachedPath);
    }
    if (this.#shadows.size >= MAX_SHADOW_COUNT)
      throw Object.assign(new Error(`over ${MAX_SHADOW_COUNT} guarded files are open`), { code: 'EMFILE' });

    using memfd = wrapFd(createMemfd());
    fs.writeFileSync(memfd.fd, file.content);
    const shadow = { fd: fs.openSync(memfd.path, O_RDONLY), key, byteCount: file.content.length, wasWritten: false };
    this.#shadows.set(path, shadow);
    if (this.#owner) fs.fchownSync(memfd.fd, this.#owner.uid, this.#owner.gid);
    fs.fchmodSync(memfd.fd, file.mode);
    fs.futimesSync(memfd.fd, file.mtimeMs / 1000, file.mtimeMs / 1000);
    return shadow;
  }
}
