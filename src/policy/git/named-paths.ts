/** Exposes the host files that the user's git settings name: a copy of a data file, a read grant of a program. */
import { join } from 'node:path';
import { findCredentials } from '../../common/redaction/credentials.ts';
import type { FsDependencyTracker, ResolvedPath } from '../../os/fs-dependency-tracker.ts';
import { isWithin } from '../../os/paths.ts';
import type { GrantSet } from '../grant-set.ts';
import { isTrustedLocation, type PathTrust } from '../path-trust.ts';
import { findCoveringGrant, type Grant, type ReservedPath } from '../plan.ts';
import { containsSystemFiles, isSandboxInternalPath } from '../system-grants.ts';
import type { GitFileSet } from './file-set.ts';

export interface GitHost extends PathTrust {
  readonly home: string;
  /** The daemon's own files. */
  readonly reserved: readonly ReservedPath[];
  readonly grantSet: GrantSet;
  readonly tracker: FsDependencyTracker;
}

const PRIVATE_KEY_PATTERN = /^(?:-----BEGIN [A-Z ]*PRIVATE KEY|AGE-SECRET-KEY-|PuTTY-User-Key-File-)/m;
const SCRIPT_NAME_PATTERN = /\.(?:sh|bash|py|pl|rb|[cm]?[jt]s|awk|sed|jq|jar)$/;
const MAX_COPY_BYTES = 16 * 2 ** 20;
const MAX_DIRECTORY_ENTRIES = 256;

export class NamedPaths {
  /** The private keys in granted directories. */
  readonly hiddenPaths: ReservedPath[] = [];
  /** The grants that do not come from git's settings. */
  readonly grants: readonly Grant[];
  readonly #host: GitHost;
  readonly #fileSet: GitFileSet;

  constructor(host: GitHost, fileSet: GitFileSet) {
    this.#host = host;
    this.#fileSet = fileSet;
    this.grants = host.grantSet.buildGrants().grants;
  }

  isTrusted(target: ResolvedPath): boolean {
    return isTrustedLocation(this.#host, target);
  }

  isGranted({ path }: { readonly path: string }): boolean {
    return findCoveringGrant(this, path) !== undefined;
  }

  /** Whether a trusted setting may expose `target`. */
  canExpose(target: ResolvedPath): boolean {
    const { home, reserved, tracker } = this.#host;
    const { path } = target;
    const isDaemonFile = reserved.some(
      (entry) => entry.effect === 'hide' && isWithin(path, tracker.resolvePath(entry.path).path),
    );
    const isTooBroad = isWithin(home, path) || containsSystemFiles(path) || isSandboxInternalPath(path);
    return this.isTrusted(target) && !isDaemonFile && !isTooBroad;
  }

  /** Returns the path of a copy of the file `target` without keys and tokens, or undefined if it cannot be exposed. */
  copyFile(target: ResolvedPath): string | undefined {
    const bytes = this.canExpose(target) ? this.#host.tracker.readBytes(target.path, MAX_COPY_BYTES) : undefined;
    if (!bytes) return undefined;
    // latin1 preserves every byte.
    let text = bytes.toString('latin1');
    for (const { start, end, detectionMethod } of findCredentials(text).reverse())
      if (detectionMethod === 'format') text = text.slice(0, start) + text.slice(end);
    return this.#fileSet.addFile(this.#fileSet.createName('file', target.path), Buffer.from(text, 'latin1'));
  }

  /** Grants `target` if it is a program or a script. Any other argument of a command may be a key. */
  grantProgram(target: ResolvedPath, key: string): void {
    const { path, stats } = target;
    if (!stats?.isFile() || !(stats.mode & 0o100 || SCRIPT_NAME_PATTERN.test(path))) return;
    if (this.isGranted(target)) this.#host.grantSet.addLinks(this.isTrusted(target) ? target.links : []);
    else if (this.canExpose(target) && !this.#isPrivateKey(path)) this.grantPath(target, key);
  }

  /** Grants a directory of hooks or templates, and the programs that its symlinks refer to. Returns false if it cannot. */
  grantDirectory(target: ResolvedPath, key: string): boolean {
    const { tracker } = this.#host;
    if (!target.stats?.isDirectory() || !this.canExpose(target)) return false;
    const entries: ResolvedPath[] = [target];
    for (const { path, stats, links } of entries) {
      if (entries.length > MAX_DIRECTORY_ENTRIES) return false;
      if (!stats?.isDirectory() || !isWithin(path, target.path) || (links.length > 0 && links !== target.links))
        continue;
      const names = tracker.listNames(path);
      entries.push(...names.flatMap((name) => (name === '.git' ? [] : tracker.resolvePath(join(path, name)))));
      if (names.includes('.git')) this.#hidePath(join(path, '.git'), `the repository in git's ${key}`);
    }
    for (const entry of entries) {
      if (!isWithin(entry.path, target.path)) this.grantProgram(entry, key);
      else if (this.#isPrivateKey(entry.path)) this.#hidePath(entry.path, `a private key in git's ${key}`);
    }
    this.grantPath(target, key);
    return true;
  }

  grantPath(target: ResolvedPath, key: string): void {
    this.#host.grantSet.add(target, { access: 'read', source: 'toolchain', rule: `git's ${key}` });
  }

  #hidePath(path: string, reason: string): void {
    this.hiddenPaths.push({ path, effect: 'hide', reason });
  }

  #isPrivateKey(path: string): boolean {
    return PRIVATE_KEY_PATTERN.test(this.#host.tracker.readText(path) ?? '');
  }
}
