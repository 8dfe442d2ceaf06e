/** Reads from a git directory that a job can modify. Every `path` is absolute and is expected to contain no symlink. */
import { constants, type Dirent, fstatSync, lstatSync, openSync, readSync } from 'node:fs';
import { isMac } from '../../common/platform.ts';
import { getErrorCode } from '../../common/protocol/refusal.ts';
import { wrapFd, O_PATH } from '../../os/ffi/descriptors.ts';
import { MACOS } from '../../os/ffi/macos.ts';
import { listDirectory, toNativePath, readLink } from '../../os/paths.ts';

export type OpenFile = Disposable & { readonly fd: number; readonly size: number };

/** Returns undefined if `path` is absent. Throws if it is not a regular file or any component is a symlink. */
export function openFile(path: string): OpenFile | undefined {
  if (path.includes('/../')) throw new Error(`${path} has a .. component`);
  try {
    // With O_PATH, a device that a symlink points to is not opened.
    const flags = isMac ? constants.O_NONBLOCK | MACOS.O_NOFOLLOW_ANY : O_PATH | constants.O_NOFOLLOW;
    using handle = wrapFd(openSync(toNativePath(path), flags));
    const stats = fstatSync(handle.fd);
    // The kernel appends the suffix if git replaces the file after open().
    const hasNoSymlink = isMac || [path, `${path} (deleted)`].includes(readLink(handle.path));
    if (!stats.isFile() || !hasNoSymlink) throw new Error(`${path} is not a regular file, or has a symlink component`);
    return {
      ...wrapFd(openSync(isMac ? `/dev/fd/${handle.fd}` : handle.path, constants.O_NONBLOCK)),
      size: stats.size,
    };
  } catch (error) {
    if (getErrorCode(error) === 'ENOENT') return undefined;
    throw error;
  }
}

/** The result is shorter than `length` at the end of the file. */
export function readRange({ fd }: Pick<OpenFile, 'fd'>, position: number, length: number): Buffer {
  const buffer = Buffer.allocUnsafe(length);
  return buffer.subarray(0, readSync(fd, buffer, 0, length, position));
}

/** Like `openFile`, and throws if the file is larger than `maxBytes`. */
export function readFile(path: string, maxBytes: number): Buffer | undefined {
  using file = openFile(path);
  if (file && file.size > maxBytes) throw new RangeError(`${path} is larger than ${maxBytes} bytes`);
  return file && readRange(file, 0, file.size);
}

/** Returns no entries if `path` is absent. Throws if it is not a directory. */
export function listGitDirectory(path: string): Dirent[] {
  const stats = lstatSync(toNativePath(path), { throwIfNoEntry: false });
  if (stats && !stats.isDirectory()) throw new Error(`${path} is not a directory`);
  return stats ? listDirectory(path) : [];
}

/** Sequential reads from `buffer`. Each throws a RangeError past its end. */
export class Cursor {
  readonly buffer: Buffer;
  offset: number;

  constructor(buffer: Buffer, offset = 0) {
    this.buffer = buffer;
    this.offset = offset;
  }

  readByte(): number {
    return this.buffer.readUInt8(this.offset++);
  }

  readBytes(length: number): Buffer {
    if (length < 0 || this.offset + length > this.buffer.length)
      throw new RangeError(`cannot read ${length} bytes at offset ${this.offset} of ${this.buffer.length}`);
    return this.buffer.subarray(this.offset, (this.offset += length));
  }

  /** Consumes `delimiter` and returns the bytes before it. */
  readUntil(delimiter: number): Buffer {
    const bytes = this.readBytes(this.buffer.indexOf(delimiter, this.offset) - this.offset);
    this.offset++;
    return bytes;
  }

  /** The big-endian encoding of delta offsets, index version 4 and reftable. */
  readVarint(): number {
    for (let value = 0; ; value = (value + 1) * 128) {
      const byte = this.readByte();
      value += byte & 0x7f;
      if (byte < 0x80) return value;
    }
  }

  /** The little-endian encoding of object sizes. */
  readLeb128(): number {
    for (let value = 0, scale = 1; scale < 2 ** 53; scale *= 128) {
      const byte = this.readByte();
      value += (byte & 0x7f) * scale;
      if (byte < 0x80) return value;
    }
    throw new RangeError(`the LEB128 value at offset ${this.offset} exceeds 53 bits`);
  }
}
