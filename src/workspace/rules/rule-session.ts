import { constants, fstatSync } from 'node:fs';
import { basename, dirname, resolve } from 'node:path';
import { getErrorMessage } from '../../common/protocol/refusal.ts';
import { isWithin, tryLstat } from '../../os/paths.ts';
import { isWritable } from '../../policy/plan.ts';
import { ChangeCommitter } from './change-committer.ts';
import { CheckoutTransaction } from './checkout-transaction.ts';
import { isCredentialContent } from './credential-files.ts';
import { isSecret } from './decide-access.ts';
import { INSPECTION_MODE } from './file-rules.ts';
import { findRefRepository } from './git-layout.ts';
import { readOpenFile } from './host-file.ts';
import { JobView } from './job-view.ts';
import { ObjectQueries } from './object-queries.ts';
import type { PathInspector } from './path-inspector.ts';
import {
  VERDICT_ALLOW,
  convertErrorToVerdict,
  createErrorVerdict,
  VERDICT_DONE,
  type Query,
  type Reporter,
  type Verdict,
} from './query.ts';
import { ReadQueries } from './read-queries.ts';
import type { ActiveJob } from './rule-store.ts';
import { ShadowFiles } from './shadow-files.ts';
import { type VirtualPathSender, VirtualPaths } from './virtual-paths.ts';
import { WriteQueries } from './write-queries.ts';

const COMMIT_POLL_MS = 20;
const DENIAL_DELAY_MS = 1000;
const SYMLINK_SEARCH_INTERVAL_MS = 1000;
const WRITE_ACCESS = constants.O_WRONLY | constants.O_RDWR | constants.O_TRUNC;

export interface SessionOptions extends Reporter {
  /** The overlay's upper directory, if the workspace is staged. */
  readonly upperDirectory: string | undefined;
  /** The job's user on the host, if that is not the daemon's. */
  readonly hostUser: { uid: number; gid: number } | undefined;
  getRunId(): string;
  /** A listing of `directory` has omitted a hidden file. */
  onOmittedEntry(directory: string): void;
  /** Saves a file for undo. Returns VERDICT_ALLOW, or the verdict that fails the call. */
  preservePath(path: string): Promise<Verdict>;
  readonly setVirtualPaths: VirtualPathSender;
}

/** Applies the file rules to one job: handles the broker's queries and commits the job's changes. */
export class RuleSession implements ActiveJob, Disposable {
  readonly #inspector: PathInspector;
  readonly #options: SessionOptions;
  readonly #shadows: ShadowFiles;
  readonly #view: JobView;
  readonly #committer: ChangeCommitter;
  readonly #reads: ReadQueries;
  readonly #writes: WriteQueries;
  readonly #objects: ObjectQueries;
  readonly #transaction: CheckoutTransaction | undefined;
  readonly #virtualPaths: VirtualPaths;
  /** Keyed by git directory. Every commit that is added before the job ends is attributed to the job. */
  readonly #refWindows = new Map<string, Disposable>();
  readonly #directoryMoves: [string, string][] = [];
  #timer: NodeJS.Timeout | undefined;
  #lastWriteTime = 0;
  #nextSymlinkSearchTime = 0;
  #lastDeniedPath: string | undefined;

  constructor(inspector: PathInspector, options: SessionOptions) {
    this.#inspector = inspector;
    this.#options = options;
    this.#shadows = new ShadowFiles(options.hostUser);
    this.#view = new JobView(inspector, this.#shadows, options.upperDirectory);
    this.#committer = new ChangeCommitter(inspector, () => options.getRunId());
    this.#virtualPaths = new VirtualPaths(inspector.rules.guardedRoots, options.setVirtualPaths);
    this.#objects = new ObjectQueries(this.#view, options);
    this.#reads = new ReadQueries(this.#view, options);
    this.#writes = new WriteQueries(this.#view, this.#committer, {
      reportDenial: (denial) => {
        this.#lastDeniedPath = denial.target;
        options.reportDenial(denial);
      },
      onShadow: (path) => this.addVirtualPath(path),
      onDirectoryMove: (source, destination) => this.#recordDirectoryMove(source, destination),
    });
    const { checkout } = inspector.plan;
    this.#transaction =
      checkout &&
      new CheckoutTransaction(inspector, checkout, {
        preservePath: (path) => options.preservePath(path),
        reportDenial: (denial) => options.reportDenial(denial),
        setActive: (isActive) => this.#virtualPaths.setQueriesAllWrites(isActive),
      });
    inspector.store.jobs.add(this);
    if (inspector.rules.guardedRoots.length > 0)
      this.#virtualPaths.addPaths(inspector.store.quarantine.quarantinedPaths);
  }

  /** If handling `query` throws, the verdict fails the system call. */
  async handleQuery(query: Query): Promise<Verdict> {
    const { rules, store } = this.#inspector;
    // git would store a shadow file's inode in its index. If fstat() fails, it calls lstat() after it has closed the file.
    if (query.operation === 'statUnlinked')
      return query.isGit && this.#shadows.isShadow(query.fd) ? createErrorVerdict('ENOTSUP') : VERDICT_ALLOW;
    const isGuarded = (path: string): boolean => resolve('/', path) === path && rules.isGuarded(path);
    if (query.operation === 'rename' || query.operation === 'link') {
      // On EXDEV the caller copies the file, as it does across mounts.
      if (![query.path, query.argument].every(isGuarded)) return createErrorVerdict('EXDEV');
    } else if (query.operation !== 'authored' && !isGuarded(query.path)) return createErrorVerdict('EACCES');
    try {
      store.commitClosedFiles();
      if (query.operation === 'zone' && performance.now() > this.#nextSymlinkSearchTime) {
        await this.#inspector.refreshSymlinks();
        this.#nextSymlinkSearchTime = performance.now() + SYMLINK_SEARCH_INTERVAL_MS;
      }
      for (const path of this.#findRepositoryWrites(query))
        await this.#inspector.getHiddenObjects(path)?.classifyNewObjects();
      // The job may have ended during a long search.
      if (!store.jobs.has(this)) return createErrorVerdict('EACCES');
      const refusal = this.#transaction && (await this.#transaction.checkQuery(query));
      if (refusal) return refusal;
      const savePromises = this.#findDaemonWrites(query).map((path) => this.#options.preservePath(path));
      const errorVerdict = savePromises.length > 0 && (await Promise.all(savePromises)).find(({ code }) => code < 0);
      const verdict = errorVerdict || (await this.#dispatchQuery(query));
      if (verdict.code < 0 && [query.operation, query.argument].includes('list'))
        this.#options.onOmittedEntry(dirname(query.path));
      return verdict;
    } catch (error) {
      this.#options.addNotice(
        `The file rules for ${JSON.stringify(query.path)} could not be checked: ${getErrorMessage(error)}`,
      );
      return convertErrorToVerdict(error);
    }
  }

  /** Whether the last denied write was to `path`, in which case the broker's failure report is a duplicate. */
  hasDenied(path: string): boolean {
    return path === this.#lastDeniedPath || this.#transaction?.hasFailed === true;
  }

  commitClosedFiles(): void {
    this.#commitFiles(false);
  }

  /** Commits the guarded files that the job has closed, and returns the paths of the others. */
  flushShadowFiles(): string[] {
    this.#commitFiles(false);
    return this.#shadows.pendingPaths;
  }

  addVirtualPath(path: string): void {
    this.#virtualPaths.addPaths([path]);
  }

  /** Commits the files that the job has closed, and reports a denial for each quarantined change. */
  flush(): void {
    this.#commitFiles(false);
    for (const denial of this.#committer.takeDenials()) this.#options.reportDenial(denial);
  }

  /** Call after all of the job's processes have exited. */
  [Symbol.dispose](): void {
    clearTimeout(this.#timer);
    this.#inspector.store.jobs.delete(this);
    this.#commitFiles(true);
    this.flush();
    this.#shadows[Symbol.dispose]();
    this.#objects[Symbol.dispose]();
    for (const window of this.#refWindows.values()) this.#runWithErrorNotice(() => window[Symbol.dispose]());
  }

  /** Returns the paths at which `query` may precede a change to a repository's refs, index or reflogs. */
  #findRepositoryWrites({ operation, path, argument }: Query): string[] {
    // A write to a reflog has no trigger.
    if (operation === 'zone') return basename(path).toLowerCase() === 'logs' ? [path] : [];
    if (operation === 'rename' || operation === 'link') return [path, argument];
    return ['write', 'modify', 'create', 'remove'].includes(operation) ? [path] : [];
  }

  /** Returns the files that the daemon may write or remove for `query`. The broker preserves those that it changes. */
  #findDaemonWrites({ operation, path, argument, flags }: Query): string[] {
    const { rules } = this.#inspector;
    if (operation === 'inspect')
      return argument === 'remove' && flags === INSPECTION_MODE.marked && this.#view.isBeingRemoved(path) ? [path] : [];
    const paths =
      operation === 'rename' || operation === 'link'
        ? [path, argument]
        : ['write', 'modify', 'remove'].includes(operation)
          ? [path]
          : [];
    return paths.filter((candidate) => {
      rules.refreshReferences(dirname(candidate));
      const { hide, protect } = rules.getGuards(candidate, false);
      const isGuarded = (hide ?? protect ?? rules.getGitCredentialGuard(candidate)) !== undefined;
      return isGuarded && tryLstat(candidate)?.isDirectory() !== true;
    });
  }

  #dispatchQuery(query: Query): Verdict | Promise<Verdict> {
    const { operation, path, argument, flags, fd } = query;
    const { rules } = this.#inspector;
    switch (operation) {
      case 'zone': {
        this.#inspector.refresh(path);
        const { inspection, triggers } = rules.getZone(path);
        return { ...VERDICT_ALLOW, fields: [inspection, triggers.length, ...triggers] };
      }
      case 'follow':
        return rules.addSymlink(path) ? VERDICT_DONE : VERDICT_ALLOW;
      case 'read':
      case 'stat':
        return rules.isObjectPath(path)
          ? this.#objects.openRedactedFile(query).then((verdict) => verdict ?? this.#reads.handleAccess(query))
          : this.#reads.handleAccess(query);
      case 'list': {
        // The broker does not inspect a file whose name is a trigger. A staged secret stays listed.
        const stats = rules.isObjectPath(path) && !rules.getGuards(path, false).hide ? tryLstat(path) : undefined;
        return stats?.isFile() ? this.#objects.inspectFile(path, operation, stats) : this.#reads.handleAccess(query);
      }
      case 'execute':
        return this.#reads.handleAccess(query);
      case 'listVirtual':
        return this.#reads.listVirtualFiles(query);
      case 'inspect': {
        if (flags === INSPECTION_MODE.all)
          return this.#objects.inspectFile(path, argument, fd === undefined ? undefined : fstatSync(fd));
        const state =
          argument === 'remove' && this.#view.isBeingRemoved(path) ? this.#view.inspect(path, false) : undefined;
        if (!state || !isSecret(state) || this.#view.isStaged(path)) return this.#reads.inspectContent(query);
        this.#committer.commitRemoval(state, true);
        return VERDICT_DONE;
      }
      case 'authored': {
        if (fd === undefined) return VERDICT_ALLOW;
        const host = flags === INSPECTION_MODE.all ? undefined : readOpenFile(fd);
        if (!host) this.#objects.recordWrite(fd);
        else if (host.file && isCredentialContent(host.file.content)) this.#inspector.recordAuthoredFile(host);
        return VERDICT_ALLOW;
      }
      case 'write':
      case 'modify': {
        // O_CREAT without write access, as flock(1) uses it, does not change an existing file.
        const isReadOnly =
          !(flags & (WRITE_ACCESS | constants.O_EXCL)) &&
          this.#reads.handleAccess({ ...query, operation: 'list' }).code >= 0;
        if (isReadOnly && this.#view.inspect(path, query.isGit)?.host)
          return this.#reads.handleAccess({ ...query, operation: 'read' });
        this.#prepareWrite(path);
        return this.#writes.handleWrite(query);
      }
      case 'create':
        this.#prepareWrite(path);
        return this.#writes.handleCreate(query);
      case 'remove':
        this.#prepareWrite(path);
        return this.#writes.handleRemove(query);
      case 'rename':
      case 'link':
        this.#prepareWrite(path);
        this.#prepareWrite(argument);
        return this.#writes.handleMove(query);
      default:
        return createErrorVerdict('ENOSYS');
    }
  }

  #prepareWrite(path: string): void {
    const { plan, rules, store } = this.#inspector;
    rules.refreshReferences(dirname(path));
    const gitDirectory = findRefRepository(path, rules.gitLayout);
    if (gitDirectory !== undefined && isWritable(plan, path) && !this.#view.isStaged(path))
      this.#refWindows.getOrInsertComputed(gitDirectory, () => store.provenance.beginRefWrites(gitDirectory));
    this.#lastWriteTime = performance.now();
    this.#timer ??= setTimeout(() => this.#pollShadowFiles(), COMMIT_POLL_MS);
  }

  /** Polls for closed shadow files, since close() is not intercepted. */
  #pollShadowFiles(): void {
    const hasOpenFile = this.#commitFiles(false);
    if (performance.now() - this.#lastWriteTime > DENIAL_DELAY_MS) this.flush();
    this.#timer = hasOpenFile || this.#committer.hasDenials ? this.#timer?.refresh() : undefined;
  }

  #commitFiles(includesOpen: boolean): boolean {
    let hasOpenFile = true;
    this.#runWithErrorNotice(() => {
      for (const move of this.#directoryMoves) this.#inspector.store.quarantine.followRename(...move);
      hasOpenFile = this.#shadows.commitFiles(includesOpen);
    });
    return hasOpenFile;
  }

  #recordDirectoryMove(source: string, destination: string): void {
    const { jobs, quarantine } = this.#inspector.store;
    const quarantinedPaths = [...quarantine.quarantinedPaths].filter((path) => isWithin(path, source));
    // The broker performs the rename after the verdict, and it may fail.
    this.#directoryMoves.splice(0, this.#directoryMoves.length - 1);
    if (quarantinedPaths.length > 0) this.#directoryMoves.push([source, destination]);
    for (const path of quarantinedPaths)
      for (const job of jobs) job.addVirtualPath(destination + path.slice(source.length));
  }

  #runWithErrorNotice(action: () => void): void {
    try {
      action();
    } catch (error) {
      this.#options.addNotice(`A change to a guarded file could not be stored: ${getErrorMessage(error)}`);
    }
  }
}
