// Reads a file or symlink, and verifies that it still matches a previously recorded entry.
import { createHash } from 'node:crypto';
import { fstatSync, openSync, readlinkSync } from 'node:fs';
import { getErrorCode, Refusal } from '../../common/protocol/refusal.ts';
import { wrapFd } from '../../os/ffi/descriptors.ts';
import { type BlockSink, forEachBlock } from './blocks.ts';
import { type Entry, createEntry, isUnmodified } from './entry.ts';
import { ignoreMissingPath } from './errors.ts';
import { digestIndex, isGitIndex } from './git-index.ts';
import { MAX_INDEX_BYTES } from '../git/index-file.ts';
import { type Path, quotePath } from './paths.ts';
import type { Descriptor, Tree } from './tree.ts';

export class ConcurrentModificationError extends Refusal {
  constructor(path: Path) {
    super('BUSY', `${quotePath(path)} changed while it was being read. No change was made. Retry the request.`);
  }
}

export function openUnmodifiedEntry(tree: Tree, path: Path, entry: Entry): Descriptor {
  const descriptor = ignoreMissingPath(() => tree.openPath(path));
  if (descriptor && isUnmodified(entry, createEntry(fstatSync(descriptor.fd)))) return descriptor;
  descriptor?.[Symbol.dispose]();
  throw new ConcurrentModificationError(path);
}

/** Opens the regular file `entry` for reading, regardless of its mode. */
export function openFile(tree: Tree, path: Path, entry: Entry): Descriptor {
  using descriptor = openUnmodifiedEntry(tree, path, entry);
  return tree.withOwnerAccess(path, descriptor, () => wrapFd(openSync(descriptor.path, 'r')));
}

/** Calls `sink` for each nonzero block of the file `entry`. */
async function readBlocks(tree: Tree, path: Path, entry: Entry, sink: BlockSink, length = entry.size): Promise<void> {
  using file = openFile(tree, path, entry);
  await forEachBlock(file, length, sink, tree.yieldIfDue);
  if (!isUnmodified(entry, createEntry(fstatSync(file.fd)))) throw new ConcurrentModificationError(path);
}

/** Returns a file's first `maxBytes` bytes, or a symlink's target. */
export async function readContent(tree: Tree, path: Path, entry: Entry, maxBytes = entry.size): Promise<Buffer> {
  if (entry.type === 'symlink') {
    try {
      return tree.withEntryPath(path, (procPath) => readlinkSync(procPath, 'buffer'));
    } finally {
      openUnmodifiedEntry(tree, path, entry)[Symbol.dispose]();
    }
  }
  const content = Buffer.alloc(Math.min(maxBytes, entry.size));
  await readBlocks(tree, path, entry, (block, offset) => block.copy(content, offset), content.length);
  return content;
}

/** Returns a digest of the content of `path`. `sink` receives each nonzero block of a file. */
export async function computeDigest(tree: Tree, path: Path, entry: Entry, sink?: BlockSink): Promise<string> {
  const hash = createHash('sha256').update(`${entry.size}:`);
  if (entry.type === 'symlink') return hash.update(await readContent(tree, path, entry)).digest('base64');
  const gitIndex = Buffer.alloc(isGitIndex(path) && entry.size <= MAX_INDEX_BYTES ? entry.size : 0);
  await readBlocks(tree, path, entry, (block, offset) => {
    hash.update(`${offset}:`).update(block);
    if (offset < gitIndex.length) block.copy(gitIndex, offset);
    sink?.(block, offset);
  });
  return (await digestIndex(gitIndex, tree.yieldIfDue)) ?? hash.digest('base64');
}

/** Returns undefined if the entry was modified concurrently, or belongs to another user and is unreadable. */
export async function tryComputeDigest(tree: Tree, path: Path, entry: Entry): Promise<string | undefined> {
  try {
    return await computeDigest(tree, path, entry);
  } catch (error) {
    if (error instanceof ConcurrentModificationError || getErrorCode(error) === 'EACCES') return undefined;
    throw error;
  }
}
