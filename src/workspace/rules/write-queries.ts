import { constants } from 'node:fs';
import { dirname } from 'node:path';
import { pathToBytes } from '../../common/path-encoding.ts';
import type { Denial } from '../../common/protocol/results.ts';
import { isWithin, listDirectory, readLink } from '../../os/paths.ts';
import { isWritable } from '../../policy/plan.ts';
import type { ChangeCommitter } from './change-committer.ts';
import { decideAccess, isSecret } from './decide-access.ts';
import type { Guards } from './guard.ts';
import { getContentHash, replaceHostFile } from './host-file.ts';
import type { JobView } from './job-view.ts';
import { isInvisibleWorktreeState } from './other-worktrees.ts';
import type { PathState } from './path-inspector.ts';
import {
  VERDICT_ALLOW,
  VERDICT_COPY,
  createErrorVerdict,
  createFileVerdict,
  VERDICT_DONE,
  type Query,
  type Verdict,
} from './query.ts';
import {
  createGitGuards,
  exposesJobContent,
  findDirectoryMoveGuards,
  findLinkedSecretGuards,
  findUnsafeRepositoryFile,
  hasStrictGuard,
  isSharedHead,
} from './structure-checks.ts';

const { O_CREAT, O_EXCL, O_WRONLY, S_IFMT, S_IFDIR, S_IFLNK } = constants;
const AT_REMOVEDIR = 0x200;
const RENAME_NOREPLACE = 1;
const RENAME_EXCHANGE = 2;
const TOO_LARGE_OUTCOME = 'It is too large for a guarded name, or the quarantine is full.';

export interface WriteHooks {
  reportDenial(denial: Denial): void;
  /** The job is about to write a shadow file at `path`. */
  onShadow(path: string): void;
  /** The job is about to rename a directory. */
  onDirectoryMove(source: string, destination: string): void;
}

/** Handles one job's queries for system calls that change files. */
export class WriteQueries {
  readonly #view: JobView;
  readonly #committer: ChangeCommitter;
  readonly #hooks: WriteHooks;
  /** Keyed by lock file path: the config text that was visible to the job when it created the lock file. */
  readonly #configBases = new Map<string, string>();

  constructor(view: JobView, committer: ChangeCommitter, hooks: WriteHooks) {
    this.#view = view;
    this.#committer = committer;
    this.#hooks = hooks;
  }

  /** Handles `write`, which opens a file, and `modify`, which changes its attributes. */
  handleWrite({ operation, path, argument, flags, mode, isGit }: Query): Verdict {
    const { inspector, shadows } = this.#view;
    const isExclusive = (flags & (O_CREAT | O_EXCL)) === (O_CREAT | O_EXCL);
    if (shadows.isPending(path))
      return isExclusive
        ? createErrorVerdict('EEXIST')
        : createFileVerdict(shadows.openForWriting(path, undefined, flags, undefined));
    const state = this.#view.inspect(path, isGit);
    const refusal = operation === 'write' && this.#checkNewEntry(path);
    if (refusal) return refusal;
    if (!state) return VERDICT_ALLOW;

    const { guards, host } = state;
    const isLock = guards.protect?.mode === 'gitConfigLock';
    // git init, cp and tar set the mode, the owner or the times of a config.
    const widensAccess = (mode & ~(host?.stats.mode ?? 0) & 0o066) !== 0;
    if (argument === 'metadata' && guards.protect?.mode === 'gitConfig' && !widensAccess && !this.#view.isStaged(path))
      return VERDICT_ALLOW;
    const effect = state.jobChange && state.jobChange.change !== 'settings' ? 'shadow' : decideAccess('write', state);
    if (effect === 'allow') return VERDICT_ALLOW;
    if (effect === 'refuse' && !host && !(flags & O_CREAT)) return createErrorVerdict('ENOENT');
    if (!isWritable(inspector.plan, path) && !isSecret(state)) return createErrorVerdict('EROFS');
    if (effect === 'refuse' || state.type === 'symlink') return this.#refuseWrite(path, guards);
    if (this.#view.isStaged(path))
      return isSecret(state) || (isLock && !isExclusive) ? this.#refuseWrite(path, guards) : VERDICT_ALLOW;

    const view = inspector.getReadView(state);
    const currentFile =
      view.effect === 'absent' ? undefined : (view.file ?? (view.effect === 'allow' ? host?.file : undefined));
    if (!currentFile && view.effect !== 'absent' && host) return this.#refuseWrite(path, guards);
    if (currentFile ? isExclusive : !(flags & O_CREAT)) return createErrorVerdict(currentFile ? 'EEXIST' : 'ENOENT');
    if (currentFile && operation === 'write' && !(currentFile.mode & 0o200)) return createErrorVerdict('EACCES');
    if (isLock) {
      const config = inspector.getReadView(inspector.inspect(path.slice(0, -'.lock'.length))).file;
      this.#configBases.set(path, config?.content.toString() ?? '');
    }
    this.#hooks.onShadow(path);
    const baseFile = currentFile ?? { content: Buffer.alloc(0), mode: mode & 0o777, mtimeMs: Date.now() };
    const commit = isLock ? undefined : this.#committer.commitWrite.bind(this.#committer, state);
    return createFileVerdict(shadows.openForWriting(path, baseFile, operation === 'write' ? flags : O_WRONLY, commit));
  }

  /** Handles mkdir(), symlink() and mknod(). */
  handleCreate({ path, argument: linkText, mode }: Query): Verdict {
    const { inspector, shadows } = this.#view;
    if (!isWritable(inspector.plan, path)) return VERDICT_ALLOW;
    const state = this.#view.inspect(path, false);
    if (shadows.isPending(path) || state?.jobChange?.change === 'write') return createErrorVerdict('EEXIST');
    const type = mode & S_IFMT;
    const guards =
      type === S_IFLNK ? inspector.rules.getSymlinkGuards(path) : inspector.rules.getGuards(path, type === S_IFDIR);
    if (hasStrictGuard(guards)) return this.#refuseWrite(path, guards);
    if (type === S_IFDIR || state?.host) return VERDICT_ALLOW;
    const isAllowed =
      !guards.protect ||
      this.#view.isStaged(path) ||
      (type === S_IFLNK &&
        inspector.isUserContent(path, pathToBytes(linkText), true) &&
        !exposesJobContent(inspector, path, linkText.startsWith('/') ? linkText : `${dirname(path)}/${linkText}`));
    return isAllowed
      ? (this.#checkNewEntry(path) ?? VERDICT_ALLOW)
      : this.#refuseWrite(path, { protect: guards.protect });
  }

  /** Handles unlink() and rmdir(). With `isDryRun`, returns VERDICT_DONE without removing the file. */
  handleRemove({ path, flags, isGit }: Pick<Query, 'path' | 'flags' | 'isGit'>, isDryRun = false): Verdict {
    const { inspector, shadows } = this.#view;
    const state = this.#view.inspect(path, isGit);
    if (!isWritable(inspector.plan, path)) return VERDICT_ALLOW;
    const { plan, rules } = inspector;
    if (plan.policy.protectGit && !rules.isGitException(path) && isInvisibleWorktreeState(plan, path, rules.gitLayout))
      return this.#refuseGitFile(path, 'It belongs to a worktree that exists on the host, outside the sandbox.');
    if (!state) return VERDICT_ALLOW;
    if (flags & AT_REMOVEDIR) return this.#removeDirectory(state);
    if (isSharedHead(inspector, path)) return this.#refuseGitFile(path);
    const { host, jobChange, type } = state;
    const guards = type === 'symlink' ? inspector.rules.getSymlinkGuards(path) : state.guards;
    const mode = guards.protect?.mode;
    const linkedGuards = type === 'symlink' && guards.hide ? findLinkedSecretGuards(inspector, path) : undefined;
    if (linkedGuards) return this.#refuseWrite(path, linkedGuards, 'Its target is hidden only through this symlink.');
    if (type === 'directory' || (!guards.protect && (type === 'symlink' ? !hasStrictGuard(guards) : !guards.hide)))
      return VERDICT_ALLOW;

    const isPending = shadows.isPending(path);
    const isVisible =
      isPending ||
      (mode !== 'gitConfigLock' && (jobChange?.change === 'write' || (host && jobChange?.change !== 'delete')));
    if (!isVisible) return createErrorVerdict('ENOENT');
    if (hasStrictGuard(guards)) return this.#refuseWrite(path, guards);
    const isNested = this.#view.recordRemoval(path);
    const isDisposable = isNested && (!isSecret(state) || this.#view.isBeingRemoved(path));
    const isOwnGitFile = mode === 'gitConfig' || mode === 'gitPointer';
    if (!isDisposable && !jobChange && !isPending && (isOwnGitFile || decideAccess('remove', state) === 'refuse'))
      return this.#refuseWrite(path, guards);
    if (!isDisposable && mode === 'gitConfig') return this.#refuseWrite(path, guards);
    if (this.#view.isStaged(path)) return isSecret(state) ? this.#refuseWrite(path, guards) : VERDICT_ALLOW;
    if (type === 'symlink')
      return isDisposable || inspector.isUserContent(path, pathToBytes(readLink(path)), true)
        ? VERDICT_ALLOW
        : this.#refuseWrite(path, guards);
    if (isDryRun) return VERDICT_DONE;

    shadows.remove(path);
    if (mode !== 'gitConfigLock') this.#committer.commitRemoval(state, isDisposable);
    return VERDICT_DONE;
  }

  /** Handles rename() and link(). */
  async handleMove(query: Query): Promise<Verdict> {
    const { operation, path: source, argument: destination, flags, isGit } = query;
    const { inspector, shadows } = this.#view;
    const isRename = operation === 'rename';
    const [from, to] = [source, destination].map((path) => this.#view.inspect(path, isGit));
    const isLockRename = isRename && source === `${destination}.lock`;
    if (isLockRename && from?.guards.protect?.mode === 'gitConfigLock') return this.#commitConfig(source, destination);
    if (isLockRename && this.#view.isStaged(source) && !from && to?.guards.protect?.mode === 'gitConfig')
      return VERDICT_ALLOW;

    const directions: [PathState | undefined, string][] = [[from, destination]];
    if (flags & RENAME_EXCHANGE) directions.push([to, source]);
    for (const [state, movedPath] of isRename ? directions : []) {
      if (state?.type !== 'directory') continue;
      if (!(flags & RENAME_EXCHANGE) && this.#listVirtualFiles(movedPath).length > 0)
        return createErrorVerdict('ENOTEMPTY');
      const guards =
        this.#findVirtualMoveGuards(state.path, movedPath) ??
        (await findDirectoryMoveGuards(inspector, state.path, movedPath));
      if (guards)
        return this.#refuseWrite(state.path, guards, 'The rename would change the rules for a path beneath it.');
      this.#hooks.onDirectoryMove(state.path, movedPath);
    }
    if (directions.every(([state]) => state?.type === 'directory')) return VERDICT_ALLOW;

    const isSymlink = from?.type === 'symlink';
    const [sourceGuards = {}, destinationGuards = {}] = [from, to].map((state) =>
      state && isSymlink ? inspector.rules.getSymlinkGuards(state.path) : state?.guards,
    );
    const refusal =
      this.#checkNewEntry(destination) ?? (isRename && isSharedHead(inspector, source) && this.#refuseGitFile(source));
    if (refusal) return refusal;
    const activeGuards = [sourceGuards, destinationGuards].find(({ hide, protect }) => hide ?? protect);
    if (!activeGuards && !(flags & RENAME_EXCHANGE && to?.type === 'symlink')) return VERDICT_ALLOW;
    if (flags & RENAME_EXCHANGE)
      return this.#refuseWrite(destination, activeGuards ?? inspector.rules.getSymlinkGuards(source));

    if (from && !from.jobChange && !shadows.isPending(source)) {
      if (!from.host) return createErrorVerdict('ENOENT');
      if (isSecret(from) || inspector.getReadView(from).withholdsContent)
        return this.#refuseWrite(source, { hide: from.guards.hide, protect: from.guards.protect });
    }
    const removalVerdict = isRename ? this.handleRemove({ path: source, flags: 0, isGit }, true) : VERDICT_ALLOW;
    if (removalVerdict.code < 0) return removalVerdict;
    const destinationExists =
      shadows.isPending(destination) ||
      (to !== undefined && (to.jobChange ? to.jobChange.change !== 'delete' : to.host !== undefined));
    if (destinationExists && (!isRename || flags & RENAME_NOREPLACE)) return createErrorVerdict('EEXIST');
    if (to && !to.jobChange && decideAccess('write', to) === 'refuse')
      return this.#refuseWrite(destination, destinationGuards);
    const replaceVerdict =
      to?.type === 'symlink' ? this.handleRemove({ path: destination, flags: 0, isGit }, true) : VERDICT_ALLOW;
    if (replaceVerdict.code < 0) return replaceVerdict;
    if (isSymlink)
      return destinationGuards.protect || (to && isSecret(to))
        ? this.#refuseWrite(destination, destinationGuards)
        : VERDICT_ALLOW;
    if (this.#view.isStaged(destination) && isRename && !(to && isSecret(to))) return VERDICT_ALLOW;
    // The source is removed after the copy, so the copy must not be discarded.
    const byteCount = from?.jobChange?.file.content.length ?? from?.host?.stats.size ?? 0;
    if (to && (to.guards.hide ?? to.guards.protect) && !this.#committer.canStore(to, byteCount))
      return this.#refuseWrite(destination, destinationGuards, TOO_LARGE_OUTCOME);
    if (to?.type === 'symlink') replaceHostFile(destination, getContentHash(to.host), undefined);
    return VERDICT_COPY;
  }

  /** Returns the files beneath `directory` that are visible to jobs and absent on the host. */
  #listVirtualFiles(directory: string): string[] {
    const { inspector, shadows } = this.#view;
    return [...inspector.store.quarantine.quarantinedPaths, ...shadows.pendingPaths].filter(
      (path) =>
        isWithin(dirname(path), directory) &&
        (shadows.isPending(path) || this.#view.inspect(path, false)?.jobChange?.change === 'write'),
    );
  }

  /** Returns the guards of a virtual file beneath `source` that cannot be moved to `destination`. */
  #findVirtualMoveGuards(source: string, destination: string): Guards | undefined {
    const { rules } = this.#view.inspector;
    const unmovablePath = this.#listVirtualFiles(source).find((path) => {
      const [oldMode, newMode] = [path, destination + path.slice(source.length)].map(
        (filePath) => rules.getGuards(filePath, false).protect?.mode,
      );
      return this.#view.shadows.isPending(path) || (oldMode !== undefined && newMode === undefined);
    });
    return unmovablePath === undefined ? undefined : rules.getGuards(unmovablePath, false);
  }

  #commitConfig(lockPath: string, configPath: string): Verdict {
    const { shadows } = this.#view;
    const editedFile = shadows.isPending(lockPath) ? shadows.readPending(lockPath) : undefined;
    if (!editedFile) return createErrorVerdict('ENOENT');
    const failure = this.#committer.commitGitConfig(configPath, this.#configBases.get(lockPath) ?? '', editedFile);
    if (failure) return this.#refuseGitFile(configPath, `The change was refused: ${failure}.`);
    shadows.remove(lockPath);
    return VERDICT_DONE;
  }

  #removeDirectory({ path, guards, type }: PathState): Verdict {
    if (type !== 'directory') return VERDICT_ALLOW;
    if (this.#listVirtualFiles(path).length > 0) return createErrorVerdict('ENOTEMPTY');
    const { inspector } = this.#view;
    const quarantinedPath = [...inspector.store.quarantine.quarantinedPaths].find(
      (filePath) => dirname(filePath) === path,
    );
    const childState = quarantinedPath === undefined ? undefined : this.#view.inspect(quarantinedPath, false);
    if (childState?.jobChange?.change === 'delete') {
      const outcome = `The removal of ${JSON.stringify(childState.path)} is held in quarantine: \`cordon quarantine restore ${childState.jobChange.entry}\` accepts it.`;
      this.#hooks.reportDenial(inspector.createWriteDenial(childState.path, childState.guards, outcome));
    }
    if (!hasStrictGuard(guards)) return VERDICT_ALLOW;
    // git calls rmdir() on each directory without checking that it is empty.
    return !guards.hide && listDirectory(path).length > 0
      ? createErrorVerdict('ENOTEMPTY')
      : this.#refuseWrite(path, guards);
  }

  #checkNewEntry(path: string): Verdict | undefined {
    const unsafePath = this.#view.isStaged(path) ? undefined : findUnsafeRepositoryFile(this.#view.inspector, path);
    if (unsafePath === undefined) return undefined;
    const outcome = `It would create a repository that contains ${JSON.stringify(unsafePath)}.`;
    return this.#refuseWrite(path, createGitGuards(unsafePath), outcome);
  }

  #refuseGitFile(path: string, outcome?: string): Verdict {
    return this.#refuseWrite(path, createGitGuards(path), outcome);
  }

  #refuseWrite(path: string, guards: Guards, outcome?: string): Verdict {
    this.#hooks.reportDenial(this.#view.inspector.createWriteDenial(path, guards, outcome));
    return createErrorVerdict('EACCES');
  }
}
