/**
 * A session's home directory. Like a scratch home, it must contain the sandbox's mount points, symlinks and generated
 * files, but jobs have written it, and may be writing it now. No operation follows a symlink in it.
 */
import { randomBytes } from 'node:crypto';
import { chmodSync, constants, lchownSync, lstatSync, mkdirSync, openSync, renameSync } from 'node:fs';
import { rmdirSync, type Stats, symlinkSync, unlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import { isMac } from '../../common/platform.ts';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { O_PATH, wrapFd } from '../../os/ffi/descriptors.ts';
import { setModeWithoutFollowing } from '../../os/ffi/macos.ts';
import { withParentDirFd } from '../../os/parent-directory-fd.ts';
import { comparePaths, getAncestors, toNativePath } from '../../os/paths.ts';
import { readStateFile, writeStateFile } from '../../os/state-file.ts';
import { BASELINE } from '../../policy/baselines.ts';
import type { Plan } from '../../policy/plan.ts';
import { computeSha256 } from '../../policy/policy.ts';
import type { HostUser } from '../launcher/launch.ts';

/** An entry of a sandbox's initial file tree. */
export type HomeEntry = { readonly path: string } & (
  | { readonly kind: 'directory' }
  | { readonly kind: 'file'; readonly content: string | Buffer; readonly mode: number }
  | { readonly kind: 'symlink'; readonly target: string }
);

/** The entries that Cordon created. `version` shows whether a job has changed one since. */
const manifestSchema = z.object({
  format: z.literal(1),
  entries: z.array(z.object({ path: z.string(), digest: z.string(), version: z.string() })),
});

const getDigest = (entry: HomeEntry): string =>
  `${entry.kind} ${entry.kind === 'directory' ? '' : computeSha256(entry.kind === 'file' ? entry.content : entry.target)}`;

const getVersion = (stats: Stats): string => (stats.isDirectory() ? '' : `${stats.ino} ${stats.size} ${stats.mtimeMs}`);

/** Gives the owner read and search permission for the directory at `path`, if a job has removed them. */
function restoreOwnerAccess(path: string | Buffer): void {
  const stats = lstatSync(path);
  if (!stats.isDirectory() || (stats.mode & 0o500) === 0o500) return;
  const mode = (stats.mode & 0o7777) | 0o700;
  if (isMac) setModeWithoutFollowing(path, mode);
  else {
    using directory = wrapFd(openSync(path, O_PATH | constants.O_DIRECTORY | constants.O_NOFOLLOW));
    chmodSync(directory.path, mode);
  }
}

/** Returns the path of the home directory, unless the plan grants the host's. */
export const findScratchHome = ({ scratch }: Plan): string | undefined =>
  scratch.find((path) => !BASELINE.system.scratch.includes(path));

export interface SessionHome {
  /** Its path on the host. */
  readonly directory: string;
  /** The manifest's path, which no job can access. */
  readonly manifestFile: string;
  readonly hostUser: HostUser | undefined;
  /** True if another session of the same name is running. Removing one of its mount points would detach the mount. */
  readonly isShared: boolean;
}

/**
 * Creates those of `sandboxEntries` that are beneath `sandboxPath`, the home directory's path in the sandbox, and removes
 * the obsolete ones of earlier sessions. A job's own file takes precedence over a generated file or a symlink. If it
 * has an invalid type for a mount point or a parent directory, it is renamed.
 */
export function populateSessionHome(
  home: SessionHome,
  sandboxPath: string,
  sandboxEntries: readonly HomeEntry[],
): void {
  const { directory, manifestFile, hostUser, isShared } = home;
  const entries = sandboxEntries
    .filter(({ path }) => path.startsWith(`${sandboxPath}/`))
    .map((entry) => ({ ...entry, path: entry.path.slice(sandboxPath.length) }));
  const parentPaths = entries.flatMap(({ path }) => getAncestors(path));
  const entriesByPath = new Map<string, HomeEntry>([
    ...entries.map((entry) => [entry.path, entry] as const),
    ...parentPaths.map((path) => [path, { path, kind: 'directory' }] as const),
  ]);
  const withEntryPath = <T>(path: string, operation: (entryPath: string | Buffer) => T): T =>
    withParentDirFd(join(directory, path), (entryPath) => operation(toNativePath(entryPath)));

  const previousEntries = ignoreError(() => readStateFile(manifestSchema, manifestFile))?.entries ?? [];
  const managedPaths = new Set([...entries, ...previousEntries].flatMap(({ path }) => [path, ...getAncestors(path)]));
  // Fails for an entry that does not exist yet.
  for (const path of ['', ...managedPaths].sort()) ignoreError(() => withEntryPath(path, restoreOwnerAccess));

  const manifest = new Map(previousEntries.map((record) => [record.path, record]));
  for (const { path, digest, version } of isShared ? [] : previousEntries.toSorted(comparePaths).reverse()) {
    const entry = entriesByPath.get(path);
    if (entry && getDigest(entry) === digest) continue;
    manifest.delete(path);
    // Fails if a job has removed the entry, or has added files to the directory.
    ignoreError(() =>
      withEntryPath(path, (entryPath) => {
        const stats = lstatSync(entryPath);
        if (getVersion(stats) === version) (stats.isDirectory() ? rmdirSync : unlinkSync)(entryPath);
      }),
    );
  }

  for (const entry of [...entriesByPath.values()].sort(comparePaths)) {
    withEntryPath(entry.path, (entryPath) => {
      const stats = lstatSync(entryPath, { throwIfNoEntry: false });
      const isUsable = { directory: stats?.isDirectory(), file: stats?.isFile(), symlink: stats }[entry.kind];
      if (isUsable) return;
      const suffix = `.renamed-${randomBytes(4).toString('hex')}`;
      if (stats) renameSync(entryPath, Buffer.concat([Buffer.from(entryPath), Buffer.from(suffix)]));
      if (entry.kind === 'directory') mkdirSync(entryPath, 0o700);
      else if (entry.kind === 'file') writeFileSync(entryPath, entry.content, { flag: 'wx', mode: entry.mode });
      else symlinkSync(toNativePath(entry.target), entryPath);
      if (hostUser) lchownSync(entryPath, hostUser.uid, hostUser.gid);
      const version = getVersion(lstatSync(entryPath));
      manifest.set(entry.path, { path: entry.path, digest: getDigest(entry), version });
    });
  }
  const updatedManifest = { format: 1, entries: [...manifest.values()] };
  writeStateFile(manifestFile, updatedManifest);
}
