import { fchmodSync, ftruncateSync, openSync, symlinkSync } from 'node:fs';
import { wrapFd } from '../../os/ffi/descriptors.ts';
import { type BlockSink, writeBlock } from './blocks.ts';
import { computeDigest, readContent } from './content.ts';
import type { Entry } from './entry.ts';
import type { Path } from './paths.ts';
import type { Tree } from './tree.ts';

interface CopyRequest {
  source: Tree;
  path: Path;
  /** The file or symlink at `path`. The copy fails if it has been modified. */
  entry: Entry;
  target: Tree;
  /** Must not exist. */
  targetPath: Path;
  /** The mode of a regular file. */
  mode: number;
  /** If set, the copy is a regular file with this content. */
  content?: Buffer | undefined;
}

/** Returns the digest of the source's content, even if `content` is written instead. */
export async function copyEntry(request: CopyRequest): Promise<string> {
  const { source, path, entry, target, targetPath, mode, content } = request;
  if (entry.type === 'symlink' && !content) {
    const linkTarget = await readContent(source, path, entry);
    target.withEntryPath(targetPath, (procPath) => symlinkSync(linkTarget, procPath));
    return computeDigest(source, path, entry);
  }
  // O_EXCL does not follow a symlink.
  using file = target.withEntryPath(targetPath, (procPath) => wrapFd(openSync(procPath, 'wx', 0o600)));
  const copyBlock: BlockSink = (block, offset) => writeBlock(file.fd, block, offset);
  const digest = await computeDigest(source, path, entry, content ? undefined : copyBlock);
  if (content) writeBlock(file.fd, content, 0);
  else ftruncateSync(file.fd, entry.size);
  fchmodSync(file.fd, mode);
  return digest;
}
