/** Adds loose objects and one new ref to the host's repository. It follows no symlink, and replaces no file. */
import { randomUUID } from 'node:crypto';
import { chmodSync, fstatSync, fsyncSync, lchownSync, mkdirSync, openSync, unlinkSync, writeFileSync } from 'node:fs';
import { promisify } from 'node:util';
import { deflate } from 'node:zlib';
import { getErrorCode, Refusal } from '../../common/protocol/refusal.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import { wrapFd } from '../../os/ffi/descriptors.ts';
import { isWithin } from '../../os/paths.ts';
import { findCoveringGrant } from '../../policy/plan.ts';
import { listGitDirectories, listPackedRefNames, readHeadTarget } from '../git/refs.ts';
import { Repository } from '../git/repository.ts';
import { isCredentialContent, isInspectedSize } from '../rules/credential-files.ts';
import type { PathInspector } from '../rules/path-inspector.ts';
import { isDirectory } from '../staging/entry.ts';
import { ignoreMissingPath } from '../staging/errors.ts';
import { formatPath, getParentPath, parsePath, type Path } from '../staging/paths.ts';
import { getPathsWithAncestors } from '../staging/selection.ts';
import { Tree } from '../staging/tree.ts';
import type { IncomingObjects } from './incoming-objects.ts';

/** The rules of git-check-ref-format(1) for `--branch`. A full ref name would give `refs/heads/refs/heads/NAME`. */
const INVALID_NAME_PATTERN =
  /^(?:HEAD|@)$|^-|^refs\/|[\p{Cc} ~^:?*[\\]|\.\.|@\{|(?:^|\/)(?:\.|\/|$)|\.lock(?:\/|$)|\.$/u;
/** NAME_MAX minus the length of the suffix `.lock`. */
const MAX_NAME_BYTES = 250;
const BRANCH_NAME_RULE = `a valid git branch name of at most ${MAX_NAME_BYTES} bytes`;

export class BranchWriter implements Disposable {
  readonly repository: Repository;
  readonly #inspector: PathInspector;
  readonly #branch: string;
  readonly #refPath: Path;
  readonly #tree: Tree;

  /** Throws if `branch` cannot be created in the repository of the inspector's workspace. */
  constructor(inspector: PathInspector, branch: string, unlockRecordFile: string) {
    const { plan, rules } = inspector;
    if (INVALID_NAME_PATTERN.test(branch) || Buffer.byteLength(branch) > MAX_NAME_BYTES)
      throw new Refusal('INVALID_REQUEST', `${quoteText(branch)} is not ${BRANCH_NAME_RULE}.`);
    const workspace = plan.workspace?.path ?? '/';
    const repository = Repository.open(workspace);
    const directory = repository?.commonDirectory ?? '';
    if (!repository || !(isWithin(directory, workspace) || findCoveringGrant(plan, directory)?.source === 'git'))
      throw new Refusal('INVALID_REQUEST', `branch requires the root of a git checkout, got ${quoteText(workspace)}.`);
    this.repository = repository;
    this.#inspector = inspector;
    this.#branch = branch;
    this.#refPath = parsePath(`refs/heads/${branch}`);
    for (const path of getPathsWithAncestors([{ path: this.#refPath }]).add('objects')) {
      const hostPath = `${directory}/${formatPath(path)}`;
      const guards = rules.getGuards(hostPath, path !== this.#refPath);
      if (!guards.hide && !guards.protect) continue;
      const message = `The branch ${quoteText(branch)} needs a write to ${quoteText(hostPath)}, which the policy denies.`;
      throw new Refusal('FORBIDDEN', message, { rule: inspector.createWriteDenial(hostPath, guards).rule });
    }
    this.#tree = new Tree(directory, unlockRecordFile, plan.account.groups && plan.account);
  }

  /** Throws if the branch exists, or if its name is a prefix of an existing branch or has one as a prefix. */
  assertAvailable(): void {
    if (this.#tree.lstat('reftable'))
      throw new Refusal('INVALID_REQUEST', 'branch does not support a repository that stores its refs in reftable.');
    const { commonDirectory } = this.repository;
    const refName = `refs/heads/${this.#branch}`;
    // An unborn branch has no ref, but creating it would change what its HEAD resolves to.
    const names = [...listPackedRefNames(commonDirectory), ...listGitDirectories(commonDirectory).map(readHeadTarget)];
    const isLooseConflict = (path: Path): boolean => {
      const entry = this.#tree.getEntry(path);
      return entry !== undefined && (path === this.#refPath || !isDirectory(entry));
    };
    const loosePath = getPathsWithAncestors([{ path: this.#refPath }])
      .values()
      .find(isLooseConflict);
    const conflictingRef =
      names.find((name) => name !== undefined && (isWithin(name, refName) || isWithin(refName, name))) ??
      (loosePath && formatPath(loosePath));
    if (conflictingRef === undefined) return;
    const message = `The branch ${quoteText(this.#branch)} cannot be created: ${quoteText(conflictingRef)} exists. Use another name.`;
    throw new Refusal('FORBIDDEN', message, { conflicts: [conflictingRef] });
  }

  /** Writes those of `ids` that the host lacks. Each object is synced to disk before it is renamed to its final path. */
  async writeObjects(objects: IncomingObjects, ids: readonly string[]): Promise<void> {
    const { store, plan } = this.#inspector;
    const tempPaths = new Map<Path, Path>();
    try {
      for (const id of ids) {
        await this.#tree.yieldIfDue();
        const object = objects.readHostObject(id) ? undefined : objects.readObject(id);
        if (!object) continue;
        const { type, content } = object;
        if (type === 'blob' && isInspectedSize(content.length) && isCredentialContent(content))
          store.authoredContent.addContent(plan.workspace?.path, content);
        const bytes = await promisify(deflate)(Buffer.concat([Buffer.from(`${type} ${content.length}\0`), content]));
        // `git gc` removes a file with this prefix that a crash leaves.
        const tempPath = `objects/${id.slice(0, 2)}/tmp_obj_${randomUUID()}`;
        using file = this.#createFile(tempPath, 0o444);
        tempPaths.set(tempPath, `${getParentPath(tempPath)}/${id.slice(2)}`);
        writeFileSync(file.fd, bytes);
      }
      if (tempPaths.size > 0) await this.#tree.syncToDisk();
      for (const [tempPath, path] of tempPaths) {
        ignoreExistingPath(() => this.#tree.rename(tempPath, path, 'noReplace'));
        await this.#tree.yieldIfDue();
      }
    } finally {
      for (const tempPath of tempPaths.keys()) this.#removeFile(tempPath);
    }
  }

  /** Uses git's lock file, and attributes the commits that become reachable to a job. */
  createRef(commitId: string): void {
    this.assertAvailable();
    using _refWrites = this.#inspector.store.provenance.beginRefWrites(this.repository.commonDirectory);
    const lockPath = `${this.#refPath}.lock`;
    using lockFile = ignoreExistingPath(() => this.#createFile(lockPath, 0o666));
    if (!lockFile) throw new Refusal('BUSY', `Another git process holds ${quoteText(formatPath(lockPath))}.`);
    try {
      this.assertAvailable();
      writeFileSync(lockFile.fd, `${commitId}\n`);
      fsyncSync(lockFile.fd);
      this.#tree.rename(lockPath, this.#refPath, 'noReplace');
    } catch (error) {
      this.#removeFile(lockPath);
      throw error;
    }
  }

  [Symbol.dispose](): void {
    this.#tree[Symbol.dispose]();
  }

  /** Also creates the missing parent directories. Permissions and ownership follow those of the git directory. */
  #createFile(path: Path, mode: number): ReturnType<typeof wrapFd> {
    const tree = this.#tree;
    const { uid, gid, mode: rootMode } = fstatSync(tree.root.fd);
    const setOwner = (entryPath: Path): void => {
      if (tree.uid === 0) tree.withEntryPath(entryPath, (procPath) => lchownSync(procPath, uid, gid));
    };
    for (const directory of [...getPathsWithAncestors([{ path: getParentPath(path) }])].reverse()) {
      if (tree.lstat(directory)) continue;
      ignoreExistingPath(() => tree.withEntryPath(directory, (procPath) => mkdirSync(procPath, 0o700)));
      setOwner(directory);
      tree.chmodDirectory(directory, rootMode & 0o2777);
    }
    const file = tree.withEntryPath(path, (procPath) => wrapFd(openSync(procPath, 'wx', 0o600)));
    try {
      setOwner(path);
      chmodSync(file.path, mode & rootMode);
      return file;
    } catch (error) {
      file[Symbol.dispose]();
      this.#removeFile(path);
      throw error;
    }
  }

  #removeFile(path: Path): void {
    ignoreMissingPath(() => this.#tree.withEntryPath(path, unlinkSync));
  }
}

/** Runs `operation`. Returns undefined if it fails with EEXIST. */
function ignoreExistingPath<T>(operation: () => T): T | undefined {
  try {
    return operation();
  } catch (error) {
    if (getErrorCode(error) === 'EEXIST') return undefined;
    throw error;
  }
}
