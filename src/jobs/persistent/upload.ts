import { closeSync, constants, fsync, writeFile } from 'node:fs';
import { promisify } from 'node:util';
import { Mutex } from '../../common/mutex.ts';
import { getErrorCode, Refusal } from '../../common/protocol/refusal.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import type { Sandbox } from '../../sandbox/sandbox.ts';
import type { EntryOrigin } from '../../workspace/history/operation.ts';
import { isCredentialContent, MAX_INSPECTED_BYTES } from '../../workspace/rules/credential-files.ts';
import { findRefRepository } from '../../workspace/rules/git-layout.ts';
import { readOpenFile } from '../../workspace/rules/host-file.ts';
import { createGitGuards, findUnsafeRepositoryFile } from '../../workspace/rules/structure-checks.ts';
import { createTempName } from './mount-writer.ts';
import { createForbiddenError, type ResolvedPath, SandboxPathResolver } from './path-resolver.ts';
import type { StageMount } from './workspace-mount.ts';

/** A temporary file in the directory of its destination. */
interface TempFile {
  readonly destination: ResolvedPath;
  readonly name: string;
  readonly fd: number;
  readonly hasName: boolean;
}

export const O_TMPFILE = 0o20000000 | constants.O_DIRECTORY;

/** Uses O_TMPFILE, so that a daemon crash leaves no file. Falls back to a named file on ENOTSUP. */
async function openTempFile({ launcher }: Sandbox, destination: ResolvedPath, mode: number): Promise<TempFile> {
  const name = createTempName();
  const openFile = (path: string, flags: number): Promise<number> =>
    launcher.open(path, constants.O_WRONLY | flags, { mode, directoryFd: destination.directoryFd });
  try {
    return { destination, name, fd: await openFile('.', O_TMPFILE), hasName: false };
  } catch (error) {
    if (getErrorCode(error) !== 'ENOTSUP') throw error;
  }
  return { destination, name, fd: await openFile(name, constants.O_CREAT | constants.O_EXCL), hasName: true };
}

export const createTransferAbortedError = (path: string): Refusal =>
  new Refusal('NOT_FOUND', `The transfer of ${quoteText(path)} was aborted by sandbox.close or sandbox.discard.`);

/** Writes a temporary file in the destination's directory, and renames it atomically on `commit`. */
export class Upload {
  readonly path: string;
  byteCount = 0;
  readonly #sandbox: Sandbox;
  readonly #tempFile: TempFile;
  readonly #origin: EntryOrigin;
  readonly #stageMount: StageMount | undefined;
  readonly #mutex = new Mutex();
  #isOpen = true;
  #reservedBytes = 0;
  #failurePromise: Promise<never> | undefined;

  /** `mode` defaults to the mode of the file that is replaced, or 0o644. */
  static async start(
    sandbox: Sandbox,
    path: string,
    origin: EntryOrigin,
    mode?: number,
    stageMount?: StageMount,
  ): Promise<Upload> {
    // New directories and the file are two entries of one origin, since an upload's duration is unbounded.
    await using operation = sandbox.recordOperation(origin);
    const resolver = new SandboxPathResolver(sandbox, operation);
    const { inspector } = sandbox.jobView;
    // Checked before any parent directory is created, and again after symlinks are resolved.
    const requestedPath = resolver.toAbsolutePath(path);
    if (inspector.rules.isGuarded(requestedPath) && inspector.rules.getGuards(requestedPath, false).protect)
      resolver.checkAccess(requestedPath, 'write');
    const destination = await resolver.resolvePath(path, 'write', { create: true });
    try {
      resolver.checkAccess(destination.path, 'write');
      if (destination.stats?.isFile() === false || path.endsWith('/'))
        throw new Refusal('INVALID_REQUEST', `${quoteText(path)} is not a regular file.`);
      mode ??= (destination.stats?.mode ?? 0o644) & 0o777;
      return new Upload(sandbox, await openTempFile(sandbox, destination, mode), origin, stageMount);
    } catch (error) {
      destination[Symbol.dispose]();
      throw resolver.translateError(error, destination.path, 'write');
    }
  }

  private constructor(sandbox: Sandbox, tempFile: TempFile, origin: EntryOrigin, stageMount: StageMount | undefined) {
    this.#origin = origin;
    this.path = tempFile.destination.path;
    this.#sandbox = sandbox;
    this.#tempFile = tempFile;
    this.#stageMount = stageMount;
  }

  write(data: Buffer): Promise<void> {
    return this.#runStep(async ({ fd, hasName }) => {
      if ((await this.#stageMount?.reserveBytes(this.path, data.length)) === false)
        throw Object.assign(new Error(`ENOSPC: ${data.length} more bytes exceed limits.disk`), { code: 'ENOSPC' });
      this.byteCount += data.length;
      this.#reservedBytes += data.length;
      await promisify(writeFile)(fd, data);
      if (hasName) this.#releaseReservation();
    });
  }

  commit(): Promise<void> {
    const { launcher, jobView } = this.#sandbox;
    return this.#runStep(async ({ fd, name, destination, hasName }) => {
      await promisify(fsync)(fd);
      await using operation = this.#sandbox.recordOperation(this.#origin);
      const { inspector } = jobView;
      const { rules, store } = inspector;
      // A job may have renamed the directory since `start`.
      const resolver = new SandboxPathResolver(this.#sandbox);
      const path = resolver.getEntryPath(destination.directoryFd, destination.name);
      resolver.checkAccess(path, 'write');
      const isLive = rules.isGuarded(path) && !jobView.isStaged(path);
      const unsafePath = isLive ? findUnsafeRepositoryFile(inspector, path) : undefined;
      if (unsafePath !== undefined)
        throw createForbiddenError(inspector.createWriteDenial(path, createGitGuards(unsafePath)));
      const gitDirectory = isLive ? findRefRepository(path, rules.gitLayout) : undefined;
      using _ = gitDirectory === undefined ? undefined : store.provenance.beginRefWrites(gitDirectory);
      const { hide } = rules.getGuards(path, false);
      const hostFile = isLive ? readOpenFile(fd, hide ? undefined : MAX_INSPECTED_BYTES) : undefined;
      if (hostFile?.file && (hide ?? isCredentialContent(hostFile.file.content)))
        inspector.recordAuthoredFile(hostFile);
      await operation.preservePath(path, 'remove');
      const fds = hasName ? [destination.directoryFd] : [destination.directoryFd, fd];
      await launcher.request(['rename', name, destination.name], fds);
      this.#closeFiles();
    });
  }

  abort(): Promise<void> {
    return this.#runStep(() => this.#discardTempFile()).catch(() => undefined);
  }

  /** Serializes steps. After a failure, later steps reject with the same error, so no partial file is committed. */
  #runStep(step: (tempFile: TempFile) => Promise<void>): Promise<void> {
    return this.#mutex.withLock(() => {
      // After #closeFiles, the descriptor numbers may refer to other files.
      if (!this.#isOpen) return this.#failurePromise ?? Promise.reject(createTransferAbortedError(this.path));
      return step(this.#tempFile).catch((error: unknown) => (this.#failurePromise = this.#handleFailure(error)));
    });
  }

  async #handleFailure(error: unknown): Promise<never> {
    if (this.#isOpen) await this.#discardTempFile();
    throw new SandboxPathResolver(this.#sandbox).translateError(error, this.path, 'write');
  }

  async #discardTempFile(): Promise<void> {
    const { name, destination } = this.#tempFile;
    await this.#sandbox.launcher.request(['unlink', name, 0], [destination.directoryFd]).catch(() => undefined);
    this.#closeFiles();
  }

  #releaseReservation(): void {
    this.#stageMount?.releaseBytes(this.path, this.#reservedBytes);
    this.#reservedBytes = 0;
  }

  #closeFiles(): void {
    this.#releaseReservation();
    this.#isOpen = false;
    closeSync(this.#tempFile.fd);
    this.#tempFile.destination[Symbol.dispose]();
  }
}
