/** Changes a staged workspace through its mounted overlay, so that the sandbox's processes keep running. */
import { randomUUID } from 'node:crypto';
import { constants, fstatSync, mkdirSync, renameSync, type Stats } from 'node:fs';
import { dirname } from 'node:path';
import { Refusal } from '../../common/protocol/refusal.ts';
import { O_PATH, wrapFd } from '../../os/ffi/descriptors.ts';
import { comparePaths, isWithin, tryLstat } from '../../os/paths.ts';
import type { Sandbox } from '../../sandbox/sandbox.ts';
import { isSecret } from '../../workspace/rules/decide-access.ts';
import { copyEntry } from '../../workspace/staging/copy-entry.ts';
import { type Entry, isDirectory } from '../../workspace/staging/entry.ts';
import { getStageLayout } from '../../workspace/staging/layout.ts';
import { findEnclosingPath, formatPath, getBaseName, getParentPath, joinPath } from '../../workspace/staging/paths.ts';
import { type Path, quotePath } from '../../workspace/staging/paths.ts';
import { removeTree } from '../../workspace/staging/remove-tree.ts';
import { getStageRoots, REPOSITORY_PATH, type StageRoots, toAbsolutePath } from '../../workspace/staging/roots.ts';
import { recordTempEntries } from '../../workspace/staging/temp-entries.ts';
import { type Descriptor, getChildPath, Tree } from '../../workspace/staging/tree.ts';
import { findWritingJobs } from './writing-jobs.ts';

/** The target state of `path`: `entry` of the same path in `source`. Undefined or a whiteout means absent. */
export interface PathRestoration {
  readonly path: Path;
  readonly source: Tree;
  readonly entry: Entry | undefined;
}

export const createTempName = (): string => `.cordon-${randomUUID()}`;

const isCopyable = (entry: Entry | undefined): boolean => entry?.type === 'file' || entry?.type === 'symlink';

export class MountWriter implements Disposable {
  /** The jobs' view of the workspace, accessed as their user: the overlay has no mapping for any other uid. */
  readonly tree: Tree;
  readonly roots: StageRoots;
  readonly tempJournal: string;
  readonly #sandbox: Sandbox;

  static async open(sandbox: Sandbox): Promise<MountWriter> {
    const { plan, instance, launcher, spec } = sandbox;
    const { stageDirectory } = spec.options;
    if (!plan.workspace || !stageDirectory) throw new Error('MountWriter requires plan.workspace and stageDirectory');
    const roots = getStageRoots(plan);
    using cleanup = new DisposableStack();
    const openDirectory = async (path: string): Promise<Descriptor> =>
      cleanup.use(wrapFd(await launcher.open(path, O_PATH | constants.O_DIRECTORY)));
    const root = await openDirectory(roots.root);
    const repository = roots.repository === undefined ? undefined : await openDirectory(roots.repository);
    const account = instance.hostUser && { ...plan.account, groups: [], ...instance.hostUser };
    const { upperUnlockRecord, tempJournal } = getStageLayout(stageDirectory);
    const tree = new Tree(root, upperUnlockRecord, account, repository);
    cleanup.move();
    return new MountWriter(sandbox, roots, tree, tempJournal);
  }

  private constructor(sandbox: Sandbox, roots: StageRoots, tree: Tree, tempJournal: string) {
    this.#sandbox = sandbox;
    this.tempJournal = tempJournal;
    this.roots = roots;
    this.tree = tree;
  }

  getHostPath(path: Path): string {
    return toAbsolutePath(this.roots, formatPath(path));
  }

  /**
   * Whether the host's entry at `path` may be copied into the stage. Jobs can read every staged file, so this is false
   * for one that the file rules or another user's permissions may withhold from them.
   */
  canCopyHostEntry(path: Path): boolean {
    const { inspector } = this.#sandbox.jobView;
    const hostPath = this.getHostPath(path);
    inspector.refresh(dirname(hostPath));
    const state = { ...inspector.inspect(hostPath), jobChange: undefined };
    if (!state.host) return true;
    if (state.type === 'other' || state.host.stats.uid !== tryLstat(this.getHostPath(this.#getOverlayRoot(path)))?.uid)
      return false;
    if (state.type === 'symlink') return !inspector.rules.getSymlinkGuards(hostPath).hide;
    if (state.type === 'file' && inspector.rules.isObjectPath(hostPath)) return false;
    return !isSecret(state) && !inspector.getReadView(state).withholdsContent;
  }

  /**
   * Sets each path's type, content and mode. The jobs must be paused, each parent directory must exist or be listed,
   * and `canCopyHostEntry` must accept each entry from the host. A directory retains its unlisted descendants unless it
   * is removed. Returns the number of jobs killed because they had a replaced file open for writing.
   */
  async restorePaths(restorations: readonly PathRestoration[]): Promise<number> {
    const { tree } = this;
    const sortedRestorations = restorations.toSorted(comparePaths);
    const replacedPaths = new Set(
      sortedRestorations.filter(({ entry }) => !isDirectory(entry)).map(({ path }) => path),
    );
    const filePaths = sortedRestorations.filter(({ path }) => tree.lstat(path)?.isFile()).map(({ path }) => path);
    const killedCount = await this.#killWriters(new Set([...replacedPaths, ...filePaths]));

    const tempName = createTempName();
    const getTempPath = (path: Path): Path => joinPath(getParentPath(path), tempName);
    const tempPaths = new Set(
      restorations.filter(({ entry }) => isCopyable(entry)).map(({ path }) => getTempPath(path)),
    );
    using _ = await recordTempEntries(
      this.tempJournal,
      Array.from(tempPaths, (tempPath) => ({ tempPath })),
    );
    const directoryModes: [Path, number][] = [];
    for (const { path, source, entry } of sortedRestorations) {
      await tree.yieldIfDue();
      if (findEnclosingPath(getParentPath(path), replacedPaths) !== undefined) continue;
      const stats = tree.lstat(path);
      if (entry && isDirectory(entry)) {
        if (stats?.isDirectory()) this.assertOnOverlay(path, stats);
        else await this.#createDirectory(path);
        directoryModes.push([path, entry.mode]);
      } else if (entry && isCopyable(entry)) await this.#replaceEntry(path, getTempPath(path), source, entry);
      else if (stats) await this.#removeEntry(path);
    }
    for (const [path, mode] of directoryModes.reverse()) tree.chmodDirectory(path, mode);
    return killedCount;
  }

  /** Another grant may be mounted inside the workspace, and a write to it would reach the host. */
  assertOnOverlay(path: Path, stats: Stats): void {
    if (!stats.isDirectory()) return;
    using root = this.tree.openPath(this.#getOverlayRoot(path));
    if (stats.dev === fstatSync(root.fd).dev) return;
    throw new Refusal('FORBIDDEN', `${quotePath(path)} is a separate mount in the workspace, and is not staged.`);
  }

  [Symbol.dispose](): void {
    this.tree[Symbol.dispose]();
  }

  /** A writer's later output would go to an unlinked file. */
  async #killWriters(paths: ReadonlySet<Path>): Promise<number> {
    const jobs = await findWritingJobs(this.#sandbox, (path) => findEnclosingPath(path, paths) !== undefined);
    await Promise.all(jobs.map((job) => job.kill('cancelled')));
    return jobs.length;
  }

  #getOverlayRoot(path: Path): Path {
    return this.tree.hasExternalRepository && isWithin(path, REPOSITORY_PATH) ? REPOSITORY_PATH : '';
  }

  #assertParentOnOverlay(path: Path): void {
    const parentPath = getParentPath(path);
    this.tree.withDirectory(parentPath, ({ fd }) => this.assertOnOverlay(parentPath, fstatSync(fd)));
  }

  async #createDirectory(path: Path): Promise<void> {
    await this.#removeEntry(path);
    this.tree.withEntryPath(path, (procPath) => mkdirSync(procPath, 0o700));
  }

  async #removeEntry(path: Path): Promise<void> {
    this.#assertParentOnOverlay(path);
    for await (const [entryPath, stats] of this.tree.walkEntries(path)) this.assertOnOverlay(entryPath, stats);
    await removeTree(this.tree, path);
  }

  /** Creates a new inode, so that other hard links and running executables are unaffected. */
  async #replaceEntry(path: Path, tempPath: Path, source: Tree, entry: Entry): Promise<void> {
    const { tree } = this;
    this.#assertParentOnOverlay(path);
    try {
      await copyEntry({ source, path, entry, target: tree, targetPath: tempPath, mode: entry.mode });
      if (tree.lstat(path)?.isDirectory()) await this.#removeEntry(path);
      tree.withDirectory(getParentPath(path), (directory) =>
        renameSync(getChildPath(directory, getBaseName(tempPath)), getChildPath(directory, getBaseName(path))),
      );
    } catch (error) {
      await removeTree(tree, tempPath);
      throw error;
    }
  }
}
