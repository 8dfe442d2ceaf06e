/**
 * An unprivileged overlay cannot rename a directory that has a lower layer: rename() fails with EXDEV. Such a directory
 * is recreated in the upper layer with the same entries, after which the kernel can rename it.
 */
import { mkdirSync, rmdirSync, type Stats, utimesSync } from 'node:fs';
import { dirname, resolve } from 'node:path';
import { getErrorMessage } from '../../common/protocol/refusal.ts';
import { isWithin, tryLstat } from '../../os/paths.ts';
import type { SandboxEventListener } from '../../sandbox/event-listeners.ts';
import type { DiskMeter } from '../../sandbox/limits/disk-meter.ts';
import { decideAccess, isSecret } from '../../workspace/rules/decide-access.ts';
import type { Guards } from '../../workspace/rules/guard.ts';
import type { JobView } from '../../workspace/rules/job-view.ts';
import { createErrorVerdict, VERDICT_DONE, type Query, type Verdict } from '../../workspace/rules/query.ts';
import { ConcurrentModificationError } from '../../workspace/staging/content.ts';
import { createEntry, isUnmodified } from '../../workspace/staging/entry.ts';
import { isDiskFull } from '../../workspace/staging/errors.ts';
import { getParentPath, joinPath, parsePath, type Path, quotePath } from '../../workspace/staging/paths.ts';
import { moveEntry, recordTempEntries } from '../../workspace/staging/temp-entries.ts';
import { createTempName, type MountWriter } from './mount-writer.ts';

const RENAME_EXCHANGE = 2;

type EntryList = [Path, Stats][];

interface CopyUpContext {
  readonly writer: MountWriter;
  readonly jobView: JobView;
  readonly meter: DiskMeter;
  readonly listener: SandboxEventListener | undefined;
}

/** Returns the guards that forbid moving the host's entry at `path`. Throws if it cannot be copied for another reason. */
function checkHostEntry({ writer, jobView }: CopyUpContext, path: Path, stats: Stats): Guards | undefined {
  const hostPath = writer.getHostPath(path);
  const canCopy = writer.canCopyHostEntry(path);
  const state = jobView.inspector.inspect(hostPath);
  if (isSecret(state) || decideAccess('remove', state) === 'refuse') return state.guards;
  if (!canCopy) throw new Error(`${quotePath(path)} is a special file, a git object, partly hidden or another user's.`);
  if (stats.isDirectory()) return undefined;
  // The rules were checked on the host's file, and the overlay may have cached one that the host has since replaced.
  const hostStats = tryLstat(hostPath);
  if (hostStats && isUnmodified(createEntry(stats), { ...createEntry(hostStats), inode: stats.ino })) return undefined;
  throw new ConcurrentModificationError(path);
}

/** Moves `entries`, which list `rootPath` first, to a new directory, and renames that. Reverts them on an error. */
async function recreateDirectory(
  { tree, tempJournal }: MountWriter,
  rootPath: Path,
  entries: EntryList,
): Promise<void> {
  const tempRoot = joinPath(getParentPath(rootPath), createTempName());
  const getTempPath = (path: Path): Path => tempRoot + path.slice(rootPath.length);
  const createDirectory = (path: Path): void => tree.withEntryPath(path, (procPath) => mkdirSync(procPath, 0o700));
  const removeDirectory = (path: Path): void => tree.withEntryPath(path, (procPath) => rmdirSync(procPath));
  const directories = entries.filter(([, stats]) => stats.isDirectory()).reverse();
  const modes = directories.map(([path, { mode }]) => [path, mode & 0o7777] as const);
  using _ = await recordTempEntries(tempJournal, [{ tempPath: tempRoot, source: { path: rootPath, modes } }]);
  const revertSteps: (() => void)[] = [];
  try {
    for (const [path, stats] of entries) {
      await tree.yieldIfDue();
      if (stats.isDirectory()) {
        createDirectory(getTempPath(path));
        revertSteps.push(() => removeDirectory(getTempPath(path)));
        // A read-only directory would reject the removal of its entries.
        tree.chmodDirectory(path, stats.mode | 0o700);
        continue;
      }
      // The host may have written a secret since `checkHostEntry`. Moving one hard link changes the others' ctime.
      const currentEntry = tree.getEntry(path);
      if (currentEntry?.size !== stats.size || currentEntry.mtime !== stats.mtimeMs)
        throw new ConcurrentModificationError(path);
      moveEntry(tree, path, getTempPath(path));
      revertSteps.push(() => moveEntry(tree, getTempPath(path), path));
    }
    for (const [path] of directories) {
      await tree.yieldIfDue();
      removeDirectory(path);
      revertSteps.push(() => createDirectory(path));
    }
    moveEntry(tree, tempRoot, rootPath);
  } catch (error) {
    for (const revertStep of revertSteps.reverse()) {
      await tree.yieldIfDue();
      revertStep();
    }
    throw error;
  } finally {
    for (const [path, { atime, mtime, mode }] of directories) {
      await tree.yieldIfDue();
      tree.withDirectory(path, (directory) => utimesSync(directory.path, atime, mtime));
      tree.chmodDirectory(path, mode & 0o7777);
    }
  }
}

async function copyUpDirectory(context: CopyUpContext, rootPath: Path): Promise<Verdict> {
  const { writer, jobView, meter, listener } = context;
  const entries: EntryList = [];
  let byteCount = 0;
  if (!writer.tree.lstat(rootPath)?.isDirectory()) return VERDICT_DONE;
  for await (const [path, stats] of writer.tree.walkEntries(rootPath)) {
    await writer.tree.yieldIfDue();
    writer.assertOnOverlay(path, stats);
    entries.push([path, stats]);
    if (!stats.isDirectory() && jobView.getStagedPath(writer.getHostPath(path))) continue;
    byteCount += stats.size;
    const guards = checkHostEntry(context, path, stats);
    if (!guards) continue;
    const outcome = 'It contains a hidden or protected file, which a staged rename cannot move.';
    listener?.reportDenial(jobView.inspector.createWriteDenial(writer.getHostPath(rootPath), guards, outcome));
    return createErrorVerdict('EACCES');
  }
  if (!(await meter.reserve(byteCount))) return createErrorVerdict('ENOSPC');
  await recreateDirectory(writer, rootPath, entries).finally(() => meter.release(byteCount));
  return VERDICT_DONE;
}

/** Handles a `copyUp` query. The broker has locked the workspace, so no job changes it meanwhile. */
export async function handleCopyUp(context: CopyUpContext, { path, argument, flags }: Query): Promise<Verdict> {
  const workspace = context.writer.roots.root;
  const isStaged = (hostPath: string): boolean =>
    resolve(hostPath) === hostPath && isWithin(dirname(hostPath), workspace);
  if (![path, argument].every(isStaged)) return createErrorVerdict('EXDEV');
  try {
    for (const hostPath of flags & RENAME_EXCHANGE ? [path, argument] : [path]) {
      const verdict = await copyUpDirectory(context, parsePath(hostPath.slice(workspace.length + 1)));
      if (verdict !== VERDICT_DONE) return verdict;
    }
    return VERDICT_DONE;
  } catch (error) {
    if (isDiskFull(error)) return createErrorVerdict('ENOSPC');
    const cause = getErrorMessage(error);
    context.listener?.addNotice?.(`Renaming the staged directory ${JSON.stringify(path)} failed with EXDEV: ${cause}`);
    return createErrorVerdict('EXDEV');
  }
}
