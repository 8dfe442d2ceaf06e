import fs from 'node:fs';
import { basename, dirname, join, relative, resolve } from 'node:path';
import type { Minimatch } from 'minimatch';
import { getErrorCode, ignoreError } from '../../common/protocol/refusal.ts';
import { wrapFd } from '../../os/ffi/descriptors.ts';
import { AT_FDCWD, openWithoutSymlinks, renameAtomically, setFileTimes } from '../../os/ffi/files.ts';
import { isWithin, tryLstat } from '../../os/paths.ts';
import { withFsCredentials } from '../../os/user-account.ts';
import type { CacheDefinition } from '../../policy/tools/cache-schema.ts';
import { copyBlob } from '../../workspace/history/blobs.ts';
import type { FileRules } from '../../workspace/rules/file-rules.ts';
import { type Query, type Verdict, VERDICT_ALLOW, VERDICT_DONE } from '../../workspace/rules/query.ts';
import { isDiskFull } from '../../workspace/staging/errors.ts';
import { getParentPath, latin1PathToBuffer, parsePath } from '../../workspace/staging/paths.ts';
import { type Descriptor, getChildPath } from '../../workspace/staging/tree.ts';
import { createYielder } from '../../common/yielder.ts';
import type { HostUser } from '../launcher/launch.ts';
import type { StoreLayout } from './layout.ts';
import type { Store } from './store.ts';

const MAX_METADATA_BYTES = 64 * 2 ** 20;
/** A password or a long token in a URL, or a request header that a `Vary` response header made a tool record. */
const URL_CREDENTIAL_PATTERN = /:\/\/(?:[^\s/:@"']*:[^\s/@"']+|[\w%-]{20,})@/;
const HEADER_CREDENTIAL_PATTERNS = [/authorization/i, /(?:Basic|Bearer) [\w+/=.~-]{8}/];

const containsCredential = (text: string): boolean =>
  URL_CREDENTIAL_PATTERN.test(text) || HEADER_CREDENTIAL_PATTERNS.every((pattern) => pattern.test(text));

/** Whether one of `globs` matches the relative `path` or an ancestor. With `isPartial`, or could match a descendant. */
function matchesSubtree(globs: readonly Minimatch[], path: string, isPartial = false): boolean {
  if (globs.some((glob) => glob.match(path, isPartial))) return true;
  return path.includes('/') && matchesSubtree(globs, dirname(path));
}

/** An entry of a stored directory, and of the host's cache. */
interface CachePath {
  readonly cache: CacheDefinition;
  /** Relative to the cache, whose root is ''. */
  readonly path: string;
}

interface ImporterOptions {
  readonly store: Store;
  readonly layout: StoreLayout;
  readonly rules: FileRules;
  readonly hostUser: HostUser | undefined;
  readonly maxBytes: number;
  readonly onDiskFull: () => void;
}

/**
 * Copies an entry of a host's cache into the store when a job first uses its path, so that the job sees the union of
 * both. A job never has the host's file, so it cannot change it.
 */
export class CacheImporter {
  readonly #options: ImporterOptions;
  readonly #yieldIfDue = createYielder();
  readonly #checkedIndexes = new Set<string>();
  #importedBytes = 0;

  constructor(options: ImporterOptions) {
    this.#options = options;
  }

  /** Handles an `import` query (docs/launcher.md). Returns VERDICT_DONE if the broker must resolve the path again. */
  async handleQuery({ path: sandboxPath, argument }: Query): Promise<Verdict> {
    const directory = this.#options.layout.directories.find(({ realPath }) => isWithin(sandboxPath, realPath));
    if (!directory?.hostCache || resolve('/', sandboxPath) !== sandboxPath) return VERDICT_ALLOW;
    const cachePath = { cache: directory.hostCache, path: relative(directory.realPath, sandboxPath) };
    if (argument === 'index') return (await this.#refreshIndex(cachePath)) ? VERDICT_DONE : VERDICT_ALLOW;
    const missingPath = this.#findMissingAncestor(cachePath);
    if (missingPath !== undefined) return { ...VERDICT_ALLOW, fields: [join(directory.realPath, missingPath)] };
    if (argument === 'absent') return (await this.#importPath(cachePath)) ? VERDICT_DONE : VERDICT_ALLOW;
    await this.#importChildren(cachePath, argument === 'descendants');
    return VERDICT_ALLOW;
  }

  /** Returns the outermost of `path` and its ancestors that the host's cache lacks, or that `imports` does not cover. */
  #findMissingAncestor({ cache, path }: CachePath): string | undefined {
    const ancestor = path === '' ? undefined : this.#findMissingAncestor({ cache, path: getParentPath(path) });
    if (ancestor !== undefined) return ancestor;
    const isCovered = path === '' || matchesSubtree(cache.imports, path, true);
    return isCovered && this.#readAsUser(() => tryLstat(join(cache.path, path))) ? undefined : path;
  }

  /** Replaces a stored file if the host's is newer, once in each job. Returns true if it did. */
  async #refreshIndex({ cache, path }: CachePath): Promise<boolean> {
    const key = join(cache.name, path);
    if (this.#checkedIndexes.has(key)) return false;
    this.#checkedIndexes.add(key);
    using parent = this.#openStoredDirectory({ cache, path: getParentPath(path) });
    if (!parent) return false;
    const storedPath = join(parent.path, basename(path));
    const hostStats = this.#readAsUser(() => tryLstat(join(cache.path, path)));
    // A copy's mtime is rounded. SQLite would apply a database's log to the file that replaced it.
    const isNewer = hostStats?.isFile() && hostStats.mtimeMs > (tryLstat(storedPath)?.mtimeMs ?? Infinity) + 1;
    if (!isNewer || ['-wal', '-journal'].some((suffix) => tryLstat(storedPath + suffix))) return false;
    return await this.#importEntry({ cache, path }, parent, true);
  }

  /** Imports `path`, after the ancestors that the store lacks. Returns true if it imported any. */
  async #importPath({ cache, path }: CachePath): Promise<boolean> {
    if (path === '') return false;
    const parentPath = getParentPath(path);
    using parent = this.#openStoredDirectory({ cache, path: parentPath });
    // The broker resolves the path again, and follows the ancestor if that is a symlink.
    return parent
      ? await this.#importEntry({ cache, path }, parent)
      : await this.#importPath({ cache, path: parentPath });
  }

  async #importChildren({ cache, path }: CachePath, isRecursive: boolean): Promise<void> {
    using hostDirectory = this.#openHostEntry({ cache, path }, fs.constants.O_DIRECTORY);
    using directory = this.#openStoredDirectory({ cache, path });
    if (!hostDirectory || !directory) return;
    const storedNames = new Set(ignoreError(() => fs.readdirSync(directory.path)));
    for (const entry of this.#readAsUser(() => fs.readdirSync(hostDirectory.path, { withFileTypes: true })) ?? []) {
      const child = { cache, path: join(path, entry.name) };
      if (!storedNames.has(entry.name)) await this.#importEntry(child, directory);
      if (isRecursive && entry.isDirectory()) await this.#importChildren(child, true);
      await this.#yieldIfDue();
    }
  }

  /** Returns true if the entry is now in `parent`, which is its directory in the store. */
  async #importEntry({ cache, path }: CachePath, parent: Descriptor, shouldReplace = false): Promise<boolean> {
    const { store, rules, hostUser } = this.#options;
    const key = join(cache.name, path);
    if ((store.importedPaths.has(key) && !shouldReplace) || !matchesSubtree(cache.imports, path, true)) return false;
    using source = this.#openHostEntry({ cache, path }, fs.constants.O_NOFOLLOW);
    if (!source) return false;
    const stats = fs.fstatSync(source.fd);
    const isImportable =
      (stats.isDirectory() || matchesSubtree(cache.imports, path)) &&
      !matchesSubtree(cache.excludes, path) &&
      rules.getGuards(join(cache.path, path), stats.isDirectory()).hide?.mode !== 'always';
    if (!isImportable) return false;

    const tempPath = store.createTempPath();
    try {
      if (stats.isDirectory()) fs.mkdirSync(tempPath, (stats.mode & 0o777) | 0o700);
      else if (stats.isSymbolicLink()) fs.symlinkSync(readRelativeLink({ cache, path }), tempPath);
      else if (!stats.isFile() || !(await this.#copyFile({ cache, path }, source, stats, tempPath))) return false;
      if (hostUser) fs.lchownSync(tempPath, hostUser.uid, hostUser.gid);
      const storedPath = getChildPath(parent, parsePath(basename(path)));
      if (shouldReplace) fs.renameSync(tempPath, storedPath);
      else renameAtomically(Buffer.from(tempPath), storedPath, 'noReplace');
      store.importedPaths.add(key);
      return true;
    } catch (error) {
      fs.rmSync(tempPath, { recursive: true, force: true });
      if (isDiskFull(error)) this.#options.onDiskFull();
      // A tool downloads what its cache lacks, so any other failure is a cache miss.
      return getErrorCode(error) === 'EEXIST';
    }
  }

  /** Returns false if the file is unreadable, or is metadata with a credential. */
  async #copyFile({ cache, path }: CachePath, source: Descriptor, stats: fs.Stats, tempPath: string): Promise<boolean> {
    using file = this.#readAsUser(() => wrapFd(fs.openSync(source.path, 'r')));
    if (!file) return false;
    if (this.#importedBytes + stats.size > this.#options.maxBytes)
      throw Object.assign(new Error(`the imports exceed ${this.#options.maxBytes} bytes`), { code: 'ENOSPC' });
    const isMetadata = matchesSubtree(cache.metadata, path);
    if (isMetadata && stats.size > MAX_METADATA_BYTES) return false;
    await copyBlob(file, stats.size, tempPath, this.#yieldIfDue);
    if (isMetadata && containsCredential(fs.readFileSync(tempPath, 'latin1'))) {
      fs.rmSync(tempPath);
      return false;
    }
    this.#importedBytes += stats.size;
    fs.chmodSync(tempPath, stats.mode & 0o777);
    setFileTimes(Buffer.from(tempPath), stats.atimeMs, stats.mtimeMs);
    return true;
  }

  #openStoredDirectory({ cache, path }: CachePath): Descriptor | undefined {
    const storedPath = join(this.#options.store.filesDirectory, cache.name, path);
    return ignoreError(() => openPath(storedPath, fs.constants.O_DIRECTORY));
  }

  #openHostEntry({ cache, path }: CachePath, flags: number): Descriptor | undefined {
    return this.#readAsUser(() => openPath(join(cache.path, path), flags));
  }

  /** Runs `operation` with the credentials of the job's user. Returns undefined if it throws. */
  #readAsUser<T>(operation: () => T): T | undefined {
    return ignoreError(() => withFsCredentials(this.#options.rules.plan.account, operation));
  }
}

const openPath = (path: string, flags: number): Descriptor =>
  wrapFd(openWithoutSymlinks(AT_FDCWD, latin1PathToBuffer(parsePath(path)), flags));

/** An absolute link into the cache becomes relative, since the cache may have another path in the sandbox. */
function readRelativeLink({ cache, path }: CachePath): string {
  const linkPath = join(cache.path, path);
  const target = fs.readlinkSync(linkPath);
  return isWithin(target, cache.path) ? relative(dirname(linkPath), target) : target;
}
