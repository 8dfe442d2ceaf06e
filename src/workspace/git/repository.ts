import { dirname, join } from 'node:path';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { getAncestors, tryLstat } from '../../os/paths.ts';
import {
  findGitDirectory,
  isGitDirectory,
  isWorktreeDirectory,
  resolvePointerFile,
} from '../../policy/git/repository.ts';
import { isFileMode, ObjectStore } from './object-store.ts';
import { resolveHead } from './refs.ts';

export const convertCrlfToLf = (content: Buffer): Buffer =>
  Buffer.from(content.toString('latin1').replaceAll('\r\n', '\n'), 'latin1');

/** Uses the location of `gitDirectory`, because its `commondir` file may be unwritten or forged. */
export function getCommonDirectory(gitDirectory: string): string {
  const grandparentPath = dirname(dirname(gitDirectory));
  const isLinked = isWorktreeDirectory(gitDirectory) && isGitDirectory(grandparentPath, new FsDependencyTracker());
  return isLinked ? grandparentPath : gitDirectory;
}

/** A file name that identifies `directory` across renames. It omits st_dev, which can change at a reboot. */
export function getDirectoryKey(directory: string): string | undefined {
  const stats = tryLstat(directory);
  return stats?.isDirectory() ? `${stats.ino}-${stats.birthtimeMs}` : undefined;
}

/** The location of a repository. Holds no descriptor and caches nothing. */
export class Repository {
  readonly gitDirectory: string;
  readonly commonDirectory: string;

  private constructor(gitDirectory: string) {
    this.gitDirectory = gitDirectory;
    this.commonDirectory = getCommonDirectory(gitDirectory);
  }

  /** `checkout` contains a `.git` directory or gitfile. */
  static open(checkout: string): Repository | undefined {
    const gitDirectory = ignoreError(() => findGitDirectory(checkout, new FsDependencyTracker()));
    return gitDirectory && Repository.fromGitDirectory(gitDirectory.path);
  }

  /** Returns undefined if `path` is not a git directory, or its `commondir` does not match its location. */
  static fromGitDirectory(path: string): Repository | undefined {
    return ignoreError(() => {
      const tracker = new FsDependencyTracker();
      const repository = new Repository(tracker.resolvePath(path).path);
      const { gitDirectory, commonDirectory } = repository;
      const declaredPath = resolvePointerFile(`${gitDirectory}/commondir`, tracker)?.path ?? gitDirectory;
      return isGitDirectory(gitDirectory, tracker) && declaredPath === commonDirectory ? repository : undefined;
    });
  }

  /** Returns the blob at `relativePath` in HEAD: a regular file or a symlink. */
  readHeadFile(relativePath: string): { id: string; mode: number; content: Buffer } | undefined {
    using store = new ObjectStore(this.commonDirectory);
    return ignoreError(() => {
      const tree = this.readHeadTree(store);
      const entry = tree === undefined ? undefined : store.findEntry(tree, relativePath);
      const object = entry && store.readObject(entry.id);
      return entry && object?.type === 'blob' ? { ...entry, content: object.content } : undefined;
    });
  }

  /** Whether HEAD has a regular file at `relativePath` that equals `content`, ignoring CRLF conversion. */
  isInHead(relativePath: string, content: Buffer): boolean {
    const file = this.readHeadFile(relativePath);
    if (!file || !isFileMode(file.mode) || content.length > 2 * file.content.length) return false;
    return convertCrlfToLf(file.content).equals(convertCrlfToLf(content));
  }

  /** Returns the id of HEAD's root tree. */
  readHeadTree(store: ObjectStore): string | undefined {
    const id = ignoreError(() => resolveHead(this.gitDirectory, this.commonDirectory));
    return id === undefined ? undefined : store.readCommit(id)?.tree;
  }
}

/** Returns the nearest of `path` and its ancestors that has a `.git`. */
export const findCheckout = (path: string): string | undefined =>
  [path, ...getAncestors(path)].find((directory) => tryLstat(join(directory, '.git')));
