/** Lists and copies an overlay's upper directory, with its whiteouts, opaque directories, hard links and metadata. */
import { chmodSync, constants, fchmodSync, fchownSync, fstatSync, lchownSync, linkSync } from 'node:fs';
import { mkdirSync, openSync, readlinkSync, type Stats, symlinkSync } from 'node:fs';
import { getErrorCode } from '../../common/protocol/refusal.ts';
import { wrapFd } from '../../os/ffi/descriptors.ts';
import { createNode, setFileTimes, writeAttribute } from '../../os/ffi/files.ts';
import { type ContentSize, type ContentSource, copyContent } from './blocks.ts';
import { ConcurrentModificationError, openFile } from './content.ts';
import { createEntry, type Entry, isDirectory } from './entry.ts';
import { isMissingPath } from './errors.ts';
import { getBaseName, getParentPath, joinPath, latin1PathToBuffer, type Path } from './paths.ts';
import { type Descriptor, getChildPath, OPAQUE_XATTR, type Tree } from './tree.ts';

export interface UpperEntry extends Entry, ContentSize {
  path: Path;
  /** The S_IFMT bits of the mode. */
  typeBits: number;
  uid: number;
  gid: number;
  atime: number;
  isOpaque: boolean;
  linkTarget: Path | undefined;
}

/** Returns the entries of `upper`: the root first, parents before their children, and siblings adjacent. */
export async function scanUpper(upper: Tree): Promise<UpperEntry[]> {
  const readLinkTarget = (path: Path): Path =>
    upper.withEntryPath(path, (procPath) => readlinkSync(procPath, 'latin1'));
  const createUpperEntry = (path: Path, stats: Stats): UpperEntry =>
    Object.assign(createEntry(stats), {
      path,
      typeBits: stats.mode & constants.S_IFMT,
      uid: stats.uid,
      gid: stats.gid,
      atime: stats.atimeMs,
      allocatedBytes: stats.blocks * 512,
      isOpaque: stats.isDirectory() && upper.isOpaque(path),
      linkTarget: stats.isSymbolicLink() ? readLinkTarget(path) : undefined,
    });
  const entries = [createUpperEntry('', fstatSync(upper.root.fd))];
  // The iterator also visits the entries that the loop appends.
  for (const entry of entries) {
    if (!isDirectory(entry)) continue;
    for (const [name, stats] of await upper.listChildren(entry.path))
      entries.push(createUpperEntry(joinPath(entry.path, name), stats));
  }
  return entries;
}

/** Keeps the last parent directory open, so that consecutive siblings cost one path resolution. */
export class TreeCursor implements Disposable {
  readonly #tree: Tree;
  #parent: { path: Path; descriptor: Descriptor } | undefined;

  constructor(tree: Tree) {
    this.#tree = tree;
  }

  /** The result is valid until the next call. Its last component must not be followed. */
  getProcPath(path: Path): Buffer {
    const repositoryPath = this.#tree.getRepositoryRootPath(path);
    if (repositoryPath) return repositoryPath;
    const parentPath = getParentPath(path);
    if (this.#parent?.path !== parentPath) {
      this[Symbol.dispose]();
      this.#parent = { path: parentPath, descriptor: this.#tree.openPath(parentPath, constants.O_DIRECTORY) };
    }
    return getChildPath(this.#parent.descriptor, getBaseName(path));
  }

  /** Opens a file of an upper directory, in which a job cannot create a device. */
  openFile(entry: UpperEntry): Descriptor {
    const { path } = entry;
    try {
      return wrapFd(openSync(this.getProcPath(path), constants.O_NOFOLLOW | constants.O_NONBLOCK));
    } catch (error) {
      if (isMissingPath(error)) throw new ConcurrentModificationError(path);
      if (getErrorCode(error) !== 'EACCES') throw error;
      return openFile(this.#tree, path, entry);
    }
  }

  [Symbol.dispose](): void {
    this.#parent?.descriptor[Symbol.dispose]();
    this.#parent = undefined;
  }
}

/** Creates `entries`, a result of `scanUpper`, in the empty directory `target`, which must not be mounted. */
export async function writeUpper<T extends UpperEntry>(
  target: Tree,
  entries: readonly T[],
  openContent: (entry: T) => ContentSource,
): Promise<void> {
  using cursor = new TreeCursor(target);
  const isRoot = process.geteuid?.() === 0;
  const pathsByInode = new Map<number, Path>();
  const setMetadata = (procPath: Buffer, { type, uid, gid, mode, atime, mtime }: UpperEntry): void => {
    if (isRoot) lchownSync(procPath, uid, gid);
    setFileTimes(procPath, atime, mtime);
    if (type !== 'symlink') chmodSync(procPath, mode);
  };

  for (const entry of entries.slice(1)) {
    const { path, linkTarget } = entry;
    const procPath = cursor.getProcPath(path);
    const firstPath = pathsByInode.getOrInsert(entry.inode, path);
    if (isDirectory(entry)) {
      mkdirSync(procPath, 0o700);
      if (entry.isOpaque) target.withDirectory(path, (directory) => writeAttribute(directory.path, OPAQUE_XATTR, 'y'));
    } else if (firstPath !== path) {
      target.withEntryPath(firstPath, (existingPath) => linkSync(existingPath, procPath));
    } else if (entry.type === 'file') {
      using source = openContent(entry);
      using file = wrapFd(openSync(procPath, 'wx', 0o600));
      await copyContent(source, file.fd, target.yieldIfDue, entry);
      if (isRoot) fchownSync(file.fd, entry.uid, entry.gid);
      fchmodSync(file.fd, entry.mode);
      setFileTimes(file.fd, entry.atime, entry.mtime);
    } else {
      if (linkTarget === undefined) createNode(procPath, entry.typeBits);
      else symlinkSync(latin1PathToBuffer(linkTarget), procPath);
      setMetadata(procPath, entry);
    }
    await target.yieldIfDue();
  }
  // Children first, since a directory's mode may deny access to them.
  for (const entry of entries.filter(isDirectory).reverse()) {
    setMetadata(entry.path === '' ? getChildPath(target.root, '.') : cursor.getProcPath(entry.path), entry);
    await target.yieldIfDue();
  }
}

/** Copies `upper`, whose jobs must be paused, to the empty directory `target`. */
export async function copyUpper(upper: Tree, target: Tree): Promise<void> {
  using cursor = new TreeCursor(upper);
  await writeUpper(target, await scanUpper(upper), (entry) => cursor.openFile(entry));
}
