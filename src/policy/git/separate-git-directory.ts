import { type BigIntStats, lstatSync } from 'node:fs';
import { join } from 'node:path';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { type FsDependencyTracker, readFileBounded } from '../../os/fs-dependency-tracker.ts';
import { getAncestors, listDirectory, toNativePath } from '../../os/paths.ts';
import { getSettingValues, parseConfig } from './config.ts';
import { findGitDirectory } from './repository.ts';

const MAX_INDEX_BYTES = 128 * 2 ** 20;
const MAX_EXAMINED_PATHS = 500;
/** The offset of the inode number in an index entry, which starts with the ctime. */
const INODE_OFFSET = 20;

function encodeUint32(...values: bigint[]): Buffer {
  const bytes = Buffer.alloc(4 * values.length);
  for (const [index, value] of values.entries()) bytes.writeUInt32BE(Number(BigInt.asUintN(32, value)), 4 * index);
  return bytes;
}

function hasEntry(index: Buffer, { ctimeNs, ino }: BigIntStats): boolean {
  const [ctime, inode] = [encodeUint32(ctimeNs / 10n ** 9n, ctimeNs % 10n ** 9n), encodeUint32(ino)];
  for (let offset = index.indexOf(ctime); offset >= 0; offset = index.indexOf(ctime, offset + 1))
    if (inode.equals(index.subarray(offset + INODE_OFFSET, offset + INODE_OFFSET + inode.length))) return true;
  return false;
}

/** Whether the index has the inode number and ctime of a file in `checkout`. A job can choose neither. */
function hasIndexedFile(gitDirectory: string, checkout: string, tracker: FsDependencyTracker): boolean {
  const indexPath = join(gitDirectory, 'index');
  const index = readFileBounded(indexPath, MAX_INDEX_BYTES);
  const paths = index ? [checkout] : [];
  for (const path of paths) {
    const stats = ignoreError(() => lstatSync(toNativePath(path), { bigint: true }));
    if (index && stats?.isFile() && hasEntry(index, stats)) return true;
    const entries = (stats?.isDirectory() && ignoreError(() => listDirectory(path))) || [];
    paths.push(...entries.slice(0, MAX_EXAMINED_PATHS - paths.length).map(({ name }) => join(path, name)));
  }
  // Only a negative result depends on the index, which most git commands rewrite.
  tracker.readBytes(indexPath, 0);
  return false;
}

/**
 * Whether the host's git uses `gitDirectory` for `checkout`, as after `git init --separate-git-dir` or with a symlink
 * as `.git`. Such a directory has no path to its checkout.
 */
export function isSeparateGitDirectory(gitDirectory: string, checkout: string, tracker: FsDependencyTracker): boolean {
  // The index of an enclosing checkout, such as a dotfiles repository's, also has the files of `checkout`.
  const { settings } = parseConfig(tracker.readText(join(gitDirectory, 'config')) ?? '');
  const isBare = getSettingValues(settings, 'core.bare').at(-1) !== 'false';
  const isUsedByAncestor = [...getAncestors(checkout), '/'].some(
    (directory) => findGitDirectory(directory, tracker)?.path === gitDirectory,
  );
  if (isBare || isUsedByAncestor || getSettingValues(settings, 'core.worktree').length > 0) return false;
  return hasIndexedFile(gitDirectory, checkout, tracker);
}
