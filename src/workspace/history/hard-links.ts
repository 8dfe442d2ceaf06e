import { randomUUID } from 'node:crypto';
import fs from 'node:fs';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { wrapFd } from '../../os/ffi/descriptors.ts';
import { setFileTimes } from '../../os/ffi/files.ts';
import { type FileRules, RESERVED_SUFFIX } from '../rules/file-rules.ts';
import { copyContent } from '../staging/blocks.ts';
import { getBaseName, getParentPath, type Path } from '../staging/paths.ts';
import { getChildPath, type Tree } from '../staging/tree.ts';
import { CLOCK_TICK_MS } from '../../common/yielder.ts';
import { getInodeKey, openRegularFile, toHostPath, toTreePath } from './file-state.ts';
import type { Recorder } from './recorder.ts';
import { findHardLinks } from './walk.ts';

/** pnpm, uv and Bun link the files of these directories to their caches, so no other link is searched for. */
const PACKAGE_DIRECTORY_PATTERN = /\/(?:node_modules|site-packages)\//;

/**
 * Prevents a job's write to a file from modifying a path that the job may not write, such as a package manager's cache,
 * through another hard link. Before the write, the writable links are replaced with links to a copy.
 */
export class HardLinkDetacher {
  readonly #rules: FileRules;
  #search: { startedAt: number; pathsByInode: Map<string, Path[]> } | undefined;

  constructor(rules: FileRules) {
    this.#rules = rules;
  }

  /** Returns true if it replaced the file at `hostPath`. No job may change the workspace during the call. */
  async detachFile(recorder: Recorder, hostPath: string): Promise<boolean> {
    const { tree } = recorder;
    const path = toTreePath(hostPath);
    const stats = tree.lstat(path);
    if (!stats?.isFile() || stats.nlink < 2) return false;
    const otherPaths = PACKAGE_DIRECTORY_PATTERN.test(hostPath) ? [] : await this.#findWritableLinks(tree, stats);
    const paths = [...new Set([path, ...otherPaths])];
    if (paths.length === stats.nlink) return false;
    for (const linkPath of paths) await recorder.preservePath(linkPath, 'remove');
    await replaceWithCopy(tree, path, paths, stats);
    return true;
  }

  /** Returns the paths of the inode that no rule guards, in the write grants. */
  async #findWritableLinks(tree: Tree, stats: fs.Stats): Promise<Path[]> {
    const knownPaths = this.#getSearchedLinks(tree, stats);
    // Adding, renaming or removing a link changes the ctime, but so does every write.
    if (knownPaths.length === stats.nlink || stats.ctimeMs < (this.#search?.startedAt ?? -Infinity)) return knownPaths;
    const { grants } = this.#rules.plan;
    const search = { startedAt: Date.now() - CLOCK_TICK_MS, pathsByInode: new Map<string, Path[]>() };
    for (const { path } of grants.filter(({ access, isDirectory }) => access === 'write' && isDirectory))
      for (const [key, paths] of await findHardLinks(tree, toTreePath(path), () => true))
        search.pathsByInode.set(key, [...(search.pathsByInode.get(key) ?? []), ...paths]);
    this.#search = search;
    return this.#getSearchedLinks(tree, stats);
  }

  /** Returns the unguarded paths from the last search that still have the inode. */
  #getSearchedLinks(tree: Tree, stats: fs.Stats): Path[] {
    return [...new Set(this.#search?.pathsByInode.get(getInodeKey(stats)))].filter((path) => {
      const { hide, protect } = this.#rules.getGuards(toHostPath(path), false);
      const linkStats = tree.lstat(path);
      return !hide && !protect && linkStats?.ino === stats.ino && linkStats.dev === stats.dev;
    });
  }
}

/** Replaces each of `paths` with a link to one copy of the file at `sourcePath`. */
async function replaceWithCopy(tree: Tree, sourcePath: Path, paths: readonly Path[], stats: fs.Stats): Promise<void> {
  const createTempName = (): string => `${randomUUID()}${RESERVED_SUFFIX}`;
  using source = openRegularFile(tree, sourcePath);
  using directory = tree.openPath(getParentPath(sourcePath), fs.constants.O_DIRECTORY);
  const copyPath = getChildPath(directory, createTempName());
  const withAccess = <T>(operation: () => T): T =>
    tree.withOwnerAccess(getParentPath(sourcePath), directory, operation);
  using copy = withAccess(() => wrapFd(fs.openSync(copyPath, 'wx', 0o600)));
  try {
    await copyContent(source, copy.fd, tree.yieldIfDue);
    fs.ftruncateSync(copy.fd, stats.size);
    fs.fchmodSync(copy.fd, stats.mode & 0o777);
    setFileTimes(copy.fd, stats.atimeMs, stats.mtimeMs);
    for (const path of paths)
      tree.withDirectory(getParentPath(path), (parent) => {
        const linkPath = getChildPath(parent, createTempName());
        fs.linkSync(copyPath, linkPath);
        fs.renameSync(linkPath, getChildPath(parent, getBaseName(path)));
      });
    // Only root can give the copy another user's ownership.
    ignoreError(() => fs.fchownSync(copy.fd, stats.uid, stats.gid));
  } finally {
    withAccess(() => fs.unlinkSync(copyPath));
  }
}
