/** Synchronous inotify. fs.watch delivers events asynchronously, but all must be read before a command starts. */
import { close } from 'node:fs';
import { hasInput } from './descriptors.ts';
import { bindFunction } from './libc.ts';

const NONBLOCK_CLOEXEC = 0o4000 | 0o2000000;
const HEADER_BYTES = 16;

export const INOTIFY_BITS = {
  ATTRIB: 0x4,
  /** IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE and IN_DELETE. */
  ENTRIES: 0x40 | 0x80 | 0x100 | 0x200,
  /** IN_DELETE_SELF and IN_MOVE_SELF. */
  SELF: 0x400 | 0x800,
  OVERFLOW: 0x4000,
  /** The watch was removed. */
  IGNORED: 0x8000,
  NO_FOLLOW: 0x2000000,
  ONLYDIR_NO_FOLLOW: 0x1000000 | 0x2000000,
  ISDIR: 0x40000000,
  ONESHOT: 0x80000000,
};

const libc = {
  createInstance: bindFunction('int inotify_init1(int flags)'),
  addWatch: bindFunction('int inotify_add_watch(int fd, const void *path, uint32_t mask)'),
  removeWatch: bindFunction('int inotify_rm_watch(int fd, int watch)'),
  read: bindFunction('long read(int fd, void *buffer, size_t size)'),
};

export class Inotify {
  readonly #fd: number;
  readonly #buffer = Buffer.allocUnsafeSlow(16 * 1024);

  /** Returns undefined if inotify_init1() fails, as when fs.inotify.max_user_instances is reached. */
  static open(): Inotify | undefined {
    const fd = libc.createInstance(NONBLOCK_CLOEXEC);
    return fd < 0 ? undefined : new Inotify(fd);
  }

  private constructor(fd: number) {
    this.#fd = fd;
  }

  /** Returns the watch descriptor, or -errno. */
  watch(path: Buffer, mask: number): number {
    return libc.addWatch(this.#fd, Buffer.concat([path], path.length + 1), mask);
  }

  unwatch(watch: number): void {
    libc.removeWatch(this.#fd, watch);
  }

  /** Calls `onEvent` for each queued event. `name` is empty for the watched path, and valid only during the call. */
  drainEvents(onEvent: (watch: number, mask: number, name: Buffer) => void): void {
    const buffer = this.#buffer;
    // poll() is cheaper than a read() that fails with EAGAIN.
    for (let bytesRead; hasInput(this.#fd) && (bytesRead = libc.read(this.#fd, buffer, buffer.length)) > 0;) {
      for (let offset = 0; offset < bytesRead;) {
        const nameOffset = offset + HEADER_BYTES;
        const endOffset = nameOffset + buffer.readUInt32LE(offset + 12);
        const name = buffer.subarray(nameOffset, endOffset > nameOffset ? buffer.indexOf(0, nameOffset) : nameOffset);
        onEvent(buffer.readInt32LE(offset), buffer.readUInt32LE(offset + 4), name);
        offset = endOffset;
      }
    }
  }

  /** Asynchronous, because closing an inotify descriptor blocks for many milliseconds. */
  close(): void {
    close(this.#fd);
  }
}
