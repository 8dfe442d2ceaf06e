/** Resolves paths as a job would. Init opens each directory, so the kernel applies the job's credentials and mounts. */
import { constants, openSync, type Stats } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { isMac } from '../../common/platform.ts';
import { getErrorCode, getErrorMessage, Refusal } from '../../common/protocol/refusal.ts';
import type { Denial } from '../../common/protocol/results.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import { wrapFd, O_PATH } from '../../os/ffi/descriptors.ts';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { isWithin, toNativePath, tryLstat, readLink } from '../../os/paths.ts';
import { withFsCredentials } from '../../os/user-account.ts';
import { findCoveringGrant, isWritable } from '../../policy/plan.ts';
import { type Redirect, toJobPath } from '../../sandbox/redirects.ts';
import type { Sandbox } from '../../sandbox/sandbox.ts';
import type { RecordedOperation } from '../../workspace/history/operation.ts';
import { decideAccess, isSecret } from '../../workspace/rules/decide-access.ts';
import { CREDENTIAL_RULE } from '../../workspace/rules/guard.ts';
import { isScratchPath, createNotGrantedDenial } from '../../workspace/rules/grant-denials.ts';
import type { HostFile } from '../../workspace/rules/host-file.ts';
import type { PathState, ReadView } from '../../workspace/rules/path-inspector.ts';
import { findLinkedSecretGuards, hasStrictGuard } from '../../workspace/rules/structure-checks.ts';

/** An entry in an open directory of the sandbox. */
export interface ResolvedPath extends Disposable {
  readonly directoryFd: number;
  readonly name: string;
  /** The absolute path, with the symlinks in its directory resolved. */
  readonly path: string;
  readonly stats: Stats | undefined;
}

export type Access = 'read' | 'write';

const MAX_SYMLINKS = 40;
const OBJECT_DENIAL = {
  rule: CREDENTIAL_RULE,
  hint: 'It is in a git object directory. Run git in the sandbox to use it.',
};
const PROC_DENIAL = { rule: '/proc', hint: 'Use run to access /proc.' };

export const createForbiddenError = ({ kind, target, rule, hint }: Denial): Refusal =>
  new Refusal('FORBIDDEN', `Cannot ${kind} ${quoteText(target)} (${rule}). ${hint}`, { rule, target });

export class SandboxPathResolver {
  readonly #sandbox: Sandbox;
  readonly #operation: RecordedOperation | undefined;

  /** `operation` records the directories that are created. */
  constructor(sandbox: Sandbox, operation?: RecordedOperation) {
    this.#sandbox = sandbox;
    this.#operation = operation;
  }

  /** Does not normalize `path`: only the kernel can resolve `..` after a symlink. */
  toAbsolutePath(path: string): string {
    const { plan, home, tmp } = this.#sandbox.paths;
    if (/^~(?:\/|$)/.test(path)) return home + path.slice(1);
    return path.startsWith('/') ? path : `${plan.workspace?.path ?? tmp}/${path}`;
  }

  /** Returns the path at which a job sees the entry `name` of the open directory `fd`, or `fd` itself. */
  getEntryPath(fd: number, name = ''): string {
    return join(toJobPath(this.#sandbox.paths.redirects, readLink(`/proc/self/fd/${fd}`)), name);
  }

  /** Returns a job's view of `path`, which must contain no symlink. Returns undefined outside the guarded roots. */
  inspectPath(path: string, openFile?: HostFile): { state: PathState; view: ReadView } | undefined {
    const { jobView } = this.#sandbox;
    const { inspector } = jobView;
    const state = inspector.rules.isGuarded(path) ? jobView.inspect(path, false, openFile) : undefined;
    return state && { state, view: inspector.getReadView(state) };
  }

  /** Throws FORBIDDEN unless the plan permits `access` to `path`. A protected write is refused, not quarantined. */
  checkAccess(path: string, access: Access, openFile?: HostFile): ReadView | undefined {
    const { jobView, plan, paths } = this.#sandbox;
    // /proc/self would refer to init, which jobs must not inspect.
    if (isWithin(path, '/proc')) throw createForbiddenError({ kind: access, target: path, ...PROC_DENIAL });
    // Landlock does not restrict path lookup, so the daemon could otherwise return the metadata of any host file.
    if (paths.hasVisibleHostFiles && !findCoveringGrant(plan, path) && !isScratchPath(plan, path))
      throw createForbiddenError(createNotGrantedDenial(plan, access, path, access === 'read'));
    const { inspector } = jobView;
    inspector.store.commitClosedFiles();
    inspector.refresh(dirname(path));
    const pathInfo = this.inspectPath(path, openFile);
    // Whether an object is hidden depends on a search that only a job's system call can wait for.
    if (pathInfo?.state.type === 'file' && inspector.rules.isObjectPath(path))
      throw createForbiddenError({ kind: access, target: path, ...OBJECT_DENIAL });
    if (access === 'read') {
      // A dotenv placeholder is refused, because a client could not distinguish it from the real file.
      const isEditable = pathInfo?.view.file !== undefined && pathInfo.state.standIn !== 'dotenv';
      if (pathInfo?.view.withholdsContent && !isEditable)
        throw createForbiddenError(inspector.createReadDenial(pathInfo.state, { ...pathInfo.view, file: undefined }));
      return pathInfo?.view;
    }
    const guards =
      pathInfo?.state.guards ?? (inspector.rules.isGuarded(path) ? inspector.rules.getGuards(path, false) : {});
    if (pathInfo?.state.type === 'symlink') this.checkRemoval(path);
    if (pathInfo && isSecret(pathInfo.state)) throw createForbiddenError(inspector.createWriteDenial(path, guards));
    this.#checkWriteGrant(path);
    if (!guards.protect) return pathInfo?.view;
    const denial = inspector.createWriteDenial(path, guards, 'It is protected.');
    throw createForbiddenError({ ...denial, rule: guards.protect.rule });
  }

  /** A faster form of `checkAccess`, for a `path` whose ancestor directory has passed `checkAccess`. */
  checkRemoval(path: string): void {
    const { state } = this.inspectPath(path) ?? {};
    if (!state) return;
    const { inspector } = this.#sandbox.jobView;
    const isSymlink = state.type === 'symlink';
    const guards = isSymlink ? inspector.rules.getSymlinkGuards(path) : state.guards;
    // The file methods do not support quarantine, so they refuse every protected path.
    const isRefused = guards.protect !== undefined || decideAccess('remove', state) === 'refuse';
    if (isRefused || (isSymlink && guards.hide && findLinkedSecretGuards(inspector, path)))
      throw createForbiddenError(inspector.createWriteDenial(path, guards));
  }

  /** With `create`, creates missing parent directories. With `follow`, follows a final symlink. */
  async resolvePath(inputPath: string, access: Access, { follow = true, create = false } = {}): Promise<ResolvedPath> {
    if (isMac) throw new Refusal('UNENFORCEABLE', 'The files.* methods require Linux. On macOS, use run instead.');
    const { inspector } = this.#sandbox.jobView;
    await inspector.refreshSymlinks();
    let requestedPath = this.toAbsolutePath(inputPath);
    for (let symlinkCount = 0; symlinkCount < MAX_SYMLINKS; symlinkCount++) {
      const name = basename(requestedPath) || '.';
      const directoryFd = await this.#openDirectory(dirname(requestedPath), create).catch(async (error: unknown) => {
        throw await this.#translateDirectoryError(error, requestedPath, access);
      });
      const directory = wrapFd(directoryFd);
      const path = this.getEntryPath(directoryFd, name);
      // A ref that is written before this update would count as the user's.
      if (access === 'write')
        await Promise.try(() => inspector.getHiddenObjects(path)?.classifyNewObjects()).catch((error: unknown) => {
          using _ = directory;
          throw error;
        });
      const redirect = this.#sandbox.paths.redirects.find((entry) => entry.path === path);
      if (redirect || (name === '..' && this.#sandbox.paths.redirects.length > 0)) {
        using _ = directory;
        return await this.#openMountPoint(path, redirect);
      }
      const stats = tryLstat(`${directory.path}/${name}`);
      if (!follow || !stats?.isSymbolicLink())
        return { directoryFd, name, path, stats, [Symbol.dispose]: directory[Symbol.dispose] };
      using _ = directory;
      this.checkAccess(dirname(path), 'read');
      try {
        const target = readLink(`${directory.path}/${name}`);
        requestedPath = target.startsWith('/') ? target : `${dirname(path)}/${target}`;
      } catch {
        // A job replaced the symlink after lstat(), so the next iteration retries the same path.
      }
    }
    throw new Refusal('INVALID_REQUEST', `${quoteText(inputPath)} exceeds the limit of ${MAX_SYMLINKS} symlinks.`);
  }

  /** Converts a system error to a Refusal. If a policy rule caused `error`, returns or throws one with that rule. */
  translateError(error: unknown, requestedPath: string, access: Access): unknown {
    const code = getErrorCode(error);
    if (error instanceof Refusal || code === undefined) return error;
    const { plan } = this.#sandbox;
    const { path } = new FsDependencyTracker().resolvePath(requestedPath);
    this.checkAccess(path, access);
    if (code === 'ENOENT' && !findCoveringGrant(plan, path) && !this.#isSandboxScratch(path))
      return createForbiddenError(createNotGrantedDenial(plan, access, path, access === 'read'));
    const message = `${quoteText(requestedPath)}: ${getErrorMessage(error).replace(/, [^]*/, '')}`;
    if (code === 'ENOENT' || code === 'ENOTDIR') return new Refusal('NOT_FOUND', message, { errno: code });
    if (code === 'ENOSPC' || code === 'EDQUOT')
      return new Refusal('TOO_LARGE', message, { errno: code, rule: 'limits.disk' });
    const isDenied = ['EACCES', 'EPERM', 'EROFS', 'EBUSY'].includes(code);
    return new Refusal(isDenied ? 'FORBIDDEN' : 'INVALID_REQUEST', message, { errno: code });
  }

  /** A lookup in the parent directory would not follow a redirect. */
  async #openMountPoint(path: string, redirect: Redirect | undefined): Promise<ResolvedPath> {
    const isFile = redirect !== undefined && tryLstat(redirect.target)?.isDirectory() === false;
    const name = isFile ? basename(redirect.target) : '.';
    const directory = wrapFd(
      isFile ? openSync(toNativePath(dirname(redirect.target)), O_PATH) : await this.#openDirectory(path, false),
    );
    const stats = tryLstat(`${directory.path}/${name}`);
    return { directoryFd: directory.fd, name, path, stats, [Symbol.dispose]: directory[Symbol.dispose] };
  }

  #checkWriteGrant(path: string): void {
    const { plan } = this.#sandbox;
    if (!isWritable(plan, path) && !isScratchPath(plan, path))
      throw createForbiddenError(createNotGrantedDenial(plan, 'write', path));
  }

  /** A missing directory may resolve outside the grants through a symlink that exists only in the sandbox. */
  async #translateDirectoryError(error: unknown, requestedPath: string, access: Access): Promise<unknown> {
    const directError = this.translateError(error, requestedPath, access);
    if (getErrorCode(error) !== 'ENOENT' || getErrorCode(directError) !== 'NOT_FOUND') return directError;
    using directory = await this.resolvePath(dirname(requestedPath), access);
    return this.translateError(error, join(directory.path, basename(requestedPath)), access);
  }

  /** Scratch directories shadow host directories. A `path` that exists on the host is treated as the host file. */
  #isSandboxScratch(path: string): boolean {
    const { plan } = this.#sandbox;
    const isOnHost = (hostPath: string): boolean =>
      withFsCredentials(plan.account, () => tryLstat(hostPath) !== undefined);
    const isToolDirectory =
      path.startsWith(`${plan.account.home}/.`) &&
      !plan.hide.positivePatterns.some(({ prefix, isLiteral }) => isLiteral && isWithin(path, prefix));
    return (
      isScratchPath(plan, path) &&
      (isToolDirectory || (!isOnHost(path) && (plan.scratch.includes(dirname(path)) || !isOnHost(dirname(path)))))
    );
  }

  async #openDirectory(path: string, create: boolean): Promise<number> {
    const { launcher, plan } = this.#sandbox;
    const openFd = (): Promise<number> => launcher.open(path, O_PATH | constants.O_DIRECTORY);
    try {
      return await openFd();
    } catch (error) {
      if (!create || getErrorCode(error) !== 'ENOENT') throw error;
    }
    using entry = await this.resolvePath(path, 'write', { create });
    const { inspector } = this.#sandbox.jobView;
    const guards = inspector.rules.getGuards(entry.path, true);
    if (hasStrictGuard(guards)) throw createForbiddenError(inspector.createWriteDenial(entry.path, guards));
    this.#checkWriteGrant(entry.path);
    if (!findCoveringGrant(plan, entry.path) && !this.#isSandboxScratch(entry.path))
      throw createForbiddenError(createNotGrantedDenial(plan, 'write', entry.path, false));
    await this.#operation?.preservePath(entry.path, 'create');
    await launcher.request(['mkdir', entry.name, 0o755], [entry.directoryFd]).catch((error: unknown) => {
      if (getErrorCode(error) !== 'EEXIST') throw error;
    });
    return await openFd();
  }
}
