/** Reads, copies and compares the content of open files. */
import { fstatSync, ftruncateSync, readSync, writeSync } from 'node:fs';
import { cloneFile, seekData } from '../../os/ffi/files.ts';
import type { Yielder } from '../../common/yielder.ts';

/** A smaller file is read with one call, which is faster than a reflink. Stored digests depend on this value. */
export const CHUNK_BYTES = 2 ** 16;
export const BLOCK_BYTES = 4096;
const ZERO_CHUNK = Buffer.alloc(CHUNK_BYTES);

/** The content of a file, which starts at `offset` in `fd`. Content of over CHUNK_BYTES must start at 0. */
export type ContentSource = Disposable & { readonly fd: number; readonly offset?: number };
export type BlockSink = (block: Buffer, offset: number) => void;

export interface ContentSize {
  size: number;
  /** Less than `size` for a sparse file. */
  allocatedBytes: number;
}

export const isSparse = ({ allocatedBytes, size }: ContentSize): boolean => allocatedBytes < size;

function getContentSize({ fd }: ContentSource): ContentSize {
  const { size, blocks } = fstatSync(fd);
  return { size, allocatedBytes: blocks * 512 };
}

function readBlock(source: ContentSource, buffer: Buffer, offset: number, size: number): Buffer {
  const length = Math.min(buffer.length, size - offset);
  return buffer.subarray(0, readSync(source.fd, buffer, 0, length, (source.offset ?? 0) + offset));
}

export function writeBlock(fd: number, block: Buffer, offset: number): void {
  for (let writtenBytes = 0; writtenBytes < block.length;)
    writtenBytes += writeSync(fd, block, writtenBytes, block.length - writtenBytes, offset + writtenBytes);
}

/** Calls `sink` for each aligned block of the first `size` bytes that is not all zeros. Does not read holes. */
export async function forEachBlock(
  source: ContentSource,
  size: number,
  sink: BlockSink,
  yieldIfDue: Yielder,
  blockBytes = CHUNK_BYTES,
): Promise<void> {
  const buffer = Buffer.allocUnsafe(Math.min(size, blockBytes));
  for (let offset = 0; offset < size; offset += blockBytes) {
    const block = readBlock(source, buffer, offset, size);
    if (!block.equals(ZERO_CHUNK.subarray(0, block.length))) sink(block, offset);
    else if (size > CHUNK_BYTES) {
      const dataOffset = seekData(source.fd, offset + blockBytes) ?? Infinity;
      offset = (Math.floor(dataOffset / blockBytes) - 1) * blockBytes;
    }
    await yieldIfDue();
  }
}

/** Copies `source` to the empty file `targetFd`, as a reflink if possible. Otherwise a block of zeros becomes a hole. */
export async function copyContent(
  source: ContentSource,
  targetFd: number,
  yieldIfDue: Yielder,
  contentSize = getContentSize(source),
): Promise<void> {
  const { size } = contentSize;
  if (size > CHUNK_BYTES && cloneFile(source.fd, targetFd)) return;
  let endOffset = 0;
  const copyBlock: BlockSink = (block, offset) => {
    writeBlock(targetFd, block, offset);
    endOffset = offset + block.length;
  };
  await forEachBlock(source, size, copyBlock, yieldIfDue, isSparse(contentSize) ? BLOCK_BYTES : CHUNK_BYTES);
  if (endOffset < size) ftruncateSync(targetFd, size);
}

/** Compares the first `size` bytes of `a` and `b`. */
export async function hasSameContent(
  a: ContentSource,
  b: ContentSource,
  size: number,
  yieldIfDue: Yielder,
): Promise<boolean> {
  const bufferBytes = Math.min(size, CHUNK_BYTES);
  const [bufferA, bufferB] = [Buffer.allocUnsafe(bufferBytes), Buffer.allocUnsafe(bufferBytes)];
  for (let offset = 0; offset < size; offset += CHUNK_BYTES) {
    if (!readBlock(a, bufferA, offset, size).equals(readBlock(b, bufferB, offset, size))) return false;
    await yieldIfDue();
  }
  return true;
}
