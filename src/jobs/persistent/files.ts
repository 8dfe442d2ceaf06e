/** The `files.*` methods. Init opens every file, so a symlink or a race cannot give access outside the policy. */
import { constants, fstatSync, read, type Stats, writeFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import { promisify } from 'node:util';
import { Refusal } from '../../common/protocol/refusal.ts';
import type { FileInfo } from '../../common/protocol/results.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import { wrapFd, createMemfd } from '../../os/ffi/descriptors.ts';
import { listDirectory, tryLstat } from '../../os/paths.ts';
import type { Sandbox } from '../../sandbox/sandbox.ts';
import type { Sink } from '../../sandbox/stdio/output-reader.ts';
import type { EntryOrigin, RecordedOperation } from '../../workspace/history/operation.ts';
import { MAX_INSPECTED_BYTES } from '../../workspace/rules/credential-files.ts';
import { readOpenFile } from '../../workspace/rules/host-file.ts';
import type { ReadView } from '../../workspace/rules/path-inspector.ts';
import { createGitGuards, isSharedHead, walkDirectory } from '../../workspace/rules/structure-checks.ts';
import { createForbiddenError, SandboxPathResolver } from './path-resolver.ts';
import { createTransferAbortedError, Upload } from './upload.ts';
import type { StageMount } from './workspace-mount.ts';

export type { Upload };

const MAX_READ_BYTES = 16 * 2 ** 20;
const MAX_LISTED_ENTRY_COUNT = 200_000;
const CHUNK_BYTES = 2 ** 19;
const AT_REMOVEDIR = 0x200;
const ENOENT_ERROR = Object.assign(new Error('ENOENT: no such file or directory'), { code: 'ENOENT' });

type OpenFile = ReturnType<typeof wrapFd> & { readonly sandboxPath: string };

function getFileType(stats: Stats): FileInfo['type'] {
  if (stats.isFile()) return 'file';
  if (stats.isDirectory()) return 'directory';
  return stats.isSymbolicLink() ? 'symlink' : 'other';
}

function createFileInfo(name: string, stats: Stats): FileInfo {
  const { size, mode, mtime } = stats;
  return { name, type: getFileType(stats), size, mode: mode & 0o7777, modified: mtime.toISOString() };
}

/** Returns undefined for a file that is hidden from jobs. */
function getVisibleInfo(name: string, stats: Stats | undefined, view: ReadView | undefined): FileInfo | undefined {
  if (!view?.file) return stats && view?.effect !== 'absent' ? createFileInfo(name, stats) : undefined;
  const { content, mode, mtimeMs } = view.file;
  return { name, type: 'file', size: content.length, mode, modified: new Date(mtimeMs).toISOString() };
}

async function readRange(fd: number, position: number, length: number): Promise<Buffer> {
  const buffer = Buffer.allocUnsafe(length);
  let totalBytes = 0;
  for (let readBytes = 1; readBytes > 0 && totalBytes < length; totalBytes += readBytes) {
    readBytes = (await promisify(read)(fd, buffer, totalBytes, length - totalBytes, position + totalBytes)).bytesRead;
  }
  return buffer.subarray(0, totalBytes);
}

export class Files {
  readonly #sandbox: Sandbox;
  readonly #resolver: SandboxPathResolver;
  readonly #stageMount: StageMount | undefined;
  readonly #stalledDownloads = new Set<() => void>();
  #downloadBlockCount = 0;

  constructor(sandbox: Sandbox, stageMount: StageMount | undefined) {
    this.#sandbox = sandbox;
    this.#resolver = new SandboxPathResolver(sandbox);
    this.#stageMount = stageMount;
  }

  async read(path: string, offset: number, length = Infinity): Promise<{ data: Buffer; size: number }> {
    using file = await this.#openEntry(path, 'file');
    const stats = fstatSync(file.fd);
    const { size } = stats;
    const byteCount = Math.max(0, Math.min(length, size - offset));
    if (byteCount > MAX_READ_BYTES) {
      const message = `${quoteText(path)} has ${size} bytes, and one read returns at most 16 MB. Set offset and length, or download it.`;
      throw new Refusal('TOO_LARGE', message);
    }
    await this.#stageMount?.recordRead(file.sandboxPath, stats);
    return { data: await readRange(file.fd, offset, byteCount), size };
  }

  /** Stops at the file's size at open, since a job could append to it indefinitely. */
  async download(path: string, sendChunk: Sink, signal: AbortSignal): Promise<number> {
    using file = await this.#openEntry(path, 'file');
    const stats = fstatSync(file.fd);
    await this.#stageMount?.recordRead(file.sandboxPath, stats);
    let sentBytes = 0;
    while (!signal.aborted) {
      const chunk = await readRange(file.fd, sentBytes, Math.min(CHUNK_BYTES, stats.size - sentBytes));
      if (chunk.length === 0) break;
      if (this.#downloadBlockCount > 0) throw createTransferAbortedError(path);
      await this.#waitForSend(sendChunk(chunk));
      sentBytes += chunk.length;
    }
    return sentBytes;
  }

  async list(path: string): Promise<FileInfo[]> {
    using directory = await this.#openEntry(path, 'directory');
    const names = listDirectory(directory.path).map(({ name }) => name);
    if (names.length > MAX_LISTED_ENTRY_COUNT)
      throw new Refusal(
        'TOO_LARGE',
        `${quoteText(path)} has over ${MAX_LISTED_ENTRY_COUNT} entries. List it with a command.`,
      );
    const { quarantine } = this.#sandbox.jobView.inspector.store;
    const quarantinedPaths = [...quarantine.quarantinedPaths].filter((file) => dirname(file) === directory.sandboxPath);
    const entries = [];
    for (const name of [...new Set([...names, ...quarantinedPaths.map((file) => basename(file))])].sort()) {
      const view = this.#resolver.inspectPath(join(directory.sandboxPath, name))?.view;
      const info = getVisibleInfo(name, tryLstat(`${directory.path}/${name}`), view);
      if (info && entries.push(info) % 100 === 0) await yieldToEventLoop();
    }
    return entries;
  }

  /** Does not follow a final symlink, like lstat(). */
  async stat(path: string): Promise<FileInfo> {
    using entry = await this.#resolver.resolvePath(path, 'read', { follow: false });
    const view = this.#resolver.checkAccess(entry.path, 'read');
    const info = getVisibleInfo(basename(entry.path), entry.stats, view);
    if (!info) throw this.#resolver.translateError(ENOENT_ERROR, entry.path, 'read');
    return info;
  }

  async remove(path: string, recursive: boolean, origin: EntryOrigin): Promise<void> {
    using entry = await this.#resolver.resolvePath(path, 'write', { follow: false });
    const { jobView, plan } = this.#sandbox;
    this.#resolver.checkAccess(entry.path, 'write');
    const rootPaths = [...plan.scratch, ...plan.grants.map((grant) => grant.path)];
    if (['.', '..'].includes(entry.name) || rootPaths.includes(entry.path)) {
      const message = `${quoteText(path)} is ".", "..", a granted path or a scratch directory. Remove its contents instead.`;
      throw new Refusal('FORBIDDEN', message);
    }
    // Checks every descendant first, since a guarded path would otherwise leave the removal incomplete.
    const procPath = `/proc/self/fd/${entry.directoryFd}/${entry.name}`;
    if (recursive && entry.stats?.isDirectory() && jobView.inspector.rules.isGuarded(entry.path))
      for await (const descendant of walkDirectory(procPath))
        this.#resolver.checkRemoval(entry.path + descendant.path.slice(procPath.length));
    if (isSharedHead(jobView.inspector, entry.path))
      throw createForbiddenError(jobView.inspector.createWriteDenial(entry.path, createGitGuards(entry.path)));
    const isDirectory = entry.stats?.isDirectory() ?? false;
    await using operation = this.#sandbox.recordOperation(origin);
    await this.#unlinkEntry(operation, entry.directoryFd, entry.name, isDirectory, recursive).catch(
      (error: unknown) => {
        throw this.#resolver.translateError(error, entry.path, 'write');
      },
    );
  }

  upload(path: string, mode: number | undefined, origin: EntryOrigin): Promise<Upload> {
    return Upload.start(this.#sandbox, path, origin, mode, this.#stageMount);
  }

  /** Fails downloads until the result is disposed. A stalled reader could otherwise keep one open indefinitely. */
  blockDownloads(): Disposable {
    this.#downloadBlockCount++;
    for (const resumeDownload of this.#stalledDownloads) resumeDownload();
    return { [Symbol.dispose]: () => this.#downloadBlockCount-- };
  }

  async #waitForSend(pendingSend: Promise<void> | undefined): Promise<void> {
    if (!pendingSend) return;
    const { promise, resolve } = Promise.withResolvers<undefined>();
    const resumeDownload = (): void => resolve(undefined);
    this.#stalledDownloads.add(resumeDownload);
    await Promise.race([pendingSend, promise]).finally(() => this.#stalledDownloads.delete(resumeDownload));
  }

  async #openEntry(path: string, type: 'file' | 'directory'): Promise<OpenFile> {
    using entry = await this.#resolver.resolvePath(path, 'read');
    const view = this.#resolver.checkAccess(entry.path, 'read');
    try {
      if (view?.effect === 'absent') throw ENOENT_ERROR;
      // A stage identifies the version that was read by its inode, so it needs the host's file instead of a copy.
      const needsHostFile = view?.effect === 'snapshot' && this.#stageMount && !view.withholdsContent;
      if (view?.file && type === 'file' && !needsHostFile) {
        const memoryFile = wrapFd(createMemfd());
        writeFileSync(memoryFile.fd, view.file.content);
        return Object.assign(memoryFile, { sandboxPath: entry.path });
      }
      const flags = constants.O_RDONLY | constants.O_NOFOLLOW;
      const fd = await this.#sandbox.launcher.open(entry.name, flags, { directoryFd: entry.directoryFd });
      using cleanup = new DisposableStack();
      const file = cleanup.use(wrapFd(fd));
      const typeName = type === 'file' ? 'regular file' : 'directory';
      if (getFileType(fstatSync(file.fd)) !== type)
        throw new Refusal('INVALID_REQUEST', `${quoteText(path)} is not a ${typeName}.`);
      // The host may have replaced the file, or a job may have renamed its directory, since the check.
      const openedPath = this.#resolver.getEntryPath(file.fd).replace(/ \(deleted\)$/, '');
      const maxBytes = view?.file ? undefined : MAX_INSPECTED_BYTES;
      if (type === 'file') this.#resolver.checkAccess(openedPath, 'read', readOpenFile(file.fd, maxBytes));
      cleanup.move();
      return Object.assign(file, { sandboxPath: entry.path });
    } catch (error) {
      throw this.#resolver.translateError(error, entry.path, 'read');
    }
  }

  async #unlinkEntry(
    operation: RecordedOperation,
    parentFd: number,
    name: string,
    isDirectory: boolean,
    recursive: boolean,
  ): Promise<void> {
    const { launcher } = this.#sandbox;
    if (isDirectory && recursive) {
      const flags = constants.O_DIRECTORY | constants.O_NOFOLLOW;
      using directory = wrapFd(await launcher.open(name, flags, { directoryFd: parentFd }));
      for (const entry of listDirectory(directory.path))
        await this.#unlinkEntry(operation, directory.fd, entry.name, entry.isDirectory(), true);
    }
    await operation.preservePath(this.#resolver.getEntryPath(parentFd, name), 'remove');
    await launcher.request(['unlink', name, isDirectory ? AT_REMOVEDIR : 0], [parentFd]);
  }
}
