/**
 * Makes git's update of a working tree atomic when the workspace is a subdirectory of it. git skips a file that it cannot
 * write, and still moves the index and HEAD. So at its first write outside the grants, the files that it has changed
 * since it locked the index are restored, and it may not replace the index.
 */
import fs from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { pathToBytes } from '../../common/path-encoding.ts';
import type { Denial } from '../../common/protocol/results.ts';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { wrapFd } from '../../os/ffi/descriptors.ts';
import { AT_FDCWD, openWithoutSymlinks } from '../../os/ffi/files.ts';
import { comparePaths, isWithin, readLink } from '../../os/paths.ts';
import { withFsCredentials } from '../../os/user-account.ts';
import { isWritable } from '../../policy/plan.ts';
import { isSecret } from './decide-access.ts';
import { locateInGitDirectory } from './git-layout.ts';
import { getContentHash, type HostFile, readHostFile, replaceHostFile } from './host-file.ts';
import type { PathInspector } from './path-inspector.ts';
import { createErrorVerdict, type Query, type Verdict } from './query.ts';
import { findUnsafeRepositoryFile } from './structure-checks.ts';

const MAX_SNAPSHOT_BYTES = 256 * 2 ** 20;
/** The approximate memory of a snapshot without its content. */
const SNAPSHOT_OVERHEAD_BYTES = 1024;

interface Snapshot {
  readonly path: string;
  /** Undefined if the path is absent. */
  readonly host: HostFile | undefined;
  readonly linkText: string | undefined;
  readonly wasProtected: boolean;
}

interface TransactionHooks {
  /** While `isActive`, the broker must send a query for every write. */
  setActive(isActive: boolean): void;
  preservePath(path: string): Promise<Verdict>;
  reportDenial(denial: Denial): void;
}

const isSameEntry = (first: Snapshot, second: Snapshot): boolean =>
  first.host?.stats.mode === second.host?.stats.mode &&
  (first.host?.stats.isFile()
    ? getContentHash(first.host) === getContentHash(second.host)
    : first.linkText === second.linkText);

export class CheckoutTransaction {
  readonly #inspector: PathInspector;
  readonly #hooks: TransactionHooks;
  readonly #checkout: string;
  readonly #lockPath: string;
  readonly #snapshots = new Map<string, Snapshot>();
  #state: 'idle' | 'active' | 'failed' = 'idle';
  #remainingBytes = 0;

  constructor(inspector: PathInspector, checkout: { path: string; gitDirectory: string }, hooks: TransactionHooks) {
    this.#inspector = inspector;
    this.#hooks = hooks;
    this.#checkout = checkout.path;
    this.#lockPath = join(checkout.gitDirectory, 'index.lock');
  }

  /** Returns the verdict that fails `query`, or undefined to let the file rules decide. */
  async checkQuery(query: Query): Promise<Verdict | undefined> {
    const { plan, rules } = this.#inspector;
    const { operation, path, argument } = query;
    const verdict = await this.#trackGitWrite(query);
    if (verdict || !rules.gitLayout.nestedWorkspace) return verdict;
    // The checkout is inside the repository's write grant, in which Landlock cannot make an exception.
    const isMove = operation === 'rename' || operation === 'link';
    const isChange = isMove || operation === 'remove' || (operation === 'create' && !readHostFile(path, -1));
    const isReadOnly = [path, ...(isMove ? [argument] : [])].some((entry) => !isWritable(plan, entry));
    return isChange && isReadOnly ? createErrorVerdict('EROFS') : undefined;
  }

  async #trackGitWrite({ operation, path, argument, flags, isGit }: Query): Promise<Verdict | undefined> {
    if (!['write', 'modify', 'create', 'remove', 'rename'].includes(operation)) return undefined;
    const { plan, rules } = this.#inspector;
    if (path === this.#lockPath) {
      // git cannot lock a read-only repository, and would never end the transaction.
      if (!isWritable(plan, path)) return undefined;
      if (operation === 'rename' && this.#state === 'failed') return createErrorVerdict('EACCES');
      if (operation === 'remove' || operation === 'rename') this.#resetState('idle');
      else if (isGit && flags & fs.constants.O_EXCL && !readHostFile(path, -1)) this.#resetState('active');
      return undefined;
    }
    const paths = (operation === 'rename' ? [path, argument] : [path]).filter(
      (entry) => isWithin(entry, this.#checkout) && !locateInGitDirectory(entry, rules.gitLayout),
    );
    if (this.#state === 'idle' || !isGit || paths.length === 0) return undefined;
    if (this.#state === 'failed') return createErrorVerdict('EACCES');

    const stats = readHostFile(path, -1)?.stats;
    const readOnlyPath = paths.find((entry) => !isWritable(plan, entry));
    if (readOnlyPath === undefined) {
      if (operation !== 'rename' || !stats?.isDirectory()) for (const entry of paths) this.#addSnapshot(entry);
      return undefined;
    }
    // git tries to remove each parent of a removed file, and to create each parent of a new one.
    if (stats ? stats.isDirectory() : operation === 'remove') return undefined;
    this.#state = 'failed';
    const outcome = (await this.#restoreSnapshots())
      ? 'so git failed and the working tree is unchanged'
      : 'so git failed. Some files that it changed were not restored: see `git status` and `cordon undo`';
    const hint = `It is in the checkout but outside the workspace, ${outcome}. Use ${JSON.stringify(this.#checkout)} as the workspace, or add to the policy: filesystem: { write: [${JSON.stringify(this.#checkout)}] }`;
    this.#hooks.reportDenial({ kind: 'write', target: readOnlyPath, rule: 'filesystem.write', hint });
    return createErrorVerdict('EACCES');
  }

  /** Whether git's writes are being refused, for which one denial has been reported. */
  get hasFailed(): boolean {
    return this.#state === 'failed';
  }

  #resetState(state: 'idle' | 'active'): void {
    this.#snapshots.clear();
    this.#remainingBytes = MAX_SNAPSHOT_BYTES;
    if ((state === 'idle') !== (this.#state === 'idle')) this.#hooks.setActive(state === 'active');
    this.#state = state;
  }

  #readSnapshot(path: string): Snapshot {
    const { plan, rules } = this.#inspector;
    const host = withFsCredentials(plan.account, () => readHostFile(path));
    const linkText = host?.stats.isSymbolicLink() ? readLink(path) : undefined;
    const guards = linkText === undefined ? rules.getGuards(path, false) : rules.getSymlinkGuards(path);
    return { path, host, linkText, wasProtected: guards.protect !== undefined };
  }

  #addSnapshot(path: string): void {
    if (this.#snapshots.has(path) || this.#remainingBytes < 0) return;
    const snapshot = this.#readSnapshot(path);
    this.#remainingBytes -= SNAPSHOT_OVERHEAD_BYTES + (snapshot.host?.file?.content.length ?? 0);
    this.#snapshots.set(path, snapshot);
  }

  /** Any process can be named git, so a restore must not do what the file rules would refuse. */
  #canRestore(snapshot: Snapshot, currentSnapshot: Snapshot): boolean {
    const { path, host, linkText, wasProtected } = snapshot;
    const inspector = this.#inspector;
    if ((host?.stats.isFile() && !host.file) || isSecret(inspector.inspect(path))) return false;
    if (findUnsafeRepositoryFile(inspector, path) !== undefined) return false;
    const guards =
      linkText === undefined ? inspector.rules.getGuards(path, false) : inspector.rules.getSymlinkGuards(path);
    if (!guards.protect && !currentSnapshot.wasProtected) return true;
    const content =
      currentSnapshot.linkText === undefined
        ? currentSnapshot.host?.file?.content
        : pathToBytes(currentSnapshot.linkText);
    return wasProtected && (!content || inspector.isUserContent(path, content, currentSnapshot.linkText !== undefined));
  }

  /** Returns true if every changed path is restored. */
  async #restoreSnapshots(): Promise<boolean> {
    const { account } = this.#inspector.plan;
    const isChanged = (snapshot: Snapshot): boolean => !isSameEntry(snapshot, this.#readSnapshot(snapshot.path));
    const changedSnapshots = [...this.#snapshots.values()].filter(isChanged).sort(comparePaths);
    const restorableSnapshots: Snapshot[] = [];
    for (const snapshot of changedSnapshots) {
      const isPreserved = (await this.#hooks.preservePath(snapshot.path)).code >= 0;
      if (isPreserved && this.#canRestore(snapshot, this.#readSnapshot(snapshot.path)))
        restorableSnapshots.push(snapshot);
    }
    withFsCredentials(account, () => {
      for (const { path } of restorableSnapshots.toReversed()) ignoreError(() => removeEntry(path));
      for (const snapshot of restorableSnapshots) ignoreError(() => createEntry(snapshot));
    });
    return this.#remainingBytes >= 0 && !changedSnapshots.some(isChanged);
  }
}

/** Calls `operation` with a path to the entry that follows no symlink among its directories. */
function withEntryPath(path: string, operation: (entryPath: Buffer) => void): void {
  using directory = wrapFd(openWithoutSymlinks(AT_FDCWD, pathToBytes(dirname(path)), fs.constants.O_DIRECTORY));
  operation(pathToBytes(`${directory.path}/${basename(path)}`));
}

function removeEntry(path: string): void {
  withEntryPath(path, (entry) => (fs.lstatSync(entry).isDirectory() ? fs.rmdirSync(entry) : fs.unlinkSync(entry)));
}

function createEntry({ path, host, linkText }: Snapshot): void {
  if (!host) return;
  withEntryPath(path, (entry) => {
    if (host.file) replaceHostFile(path, '', host.file);
    else if (linkText === undefined) fs.mkdirSync(entry, host.stats.mode);
    else fs.symlinkSync(pathToBytes(linkText), entry);
    if (!host.file) fs.lchownSync(entry, host.stats.uid, host.stats.gid);
  });
}
