/** Restores a checkpoint, either by replacing the upper directory or by writing through the mounted overlay. */
import { linkSync, mkdirSync, statSync, writeFileSync } from 'node:fs';
import { setFileTimes } from '../../os/ffi/files.ts';
import { isStaged, type PathPair } from './checkpoint-diff.ts';
import type { Checkpoint, CheckpointEntry, CheckpointStore } from './checkpoint-store.ts';
import { hasUnreliableCtimes } from './checkpoint-store.ts';
import { isDirectory } from './entry.ts';
import type { OverlayWriter } from './mounted-discard.ts';
import { finishRebuild } from './rebuild.ts';
import { getPathsWithAncestors } from './selection.ts';
import type { StageFiles } from './stage.ts';
import { openUpperTree, type Tree } from './tree.ts';
import { scanUpper, writeUpper } from './upper-copy.ts';
import { waitForClockTick } from '../../common/yielder.ts';

export interface Rollback extends StageFiles {
  readonly store: CheckpointStore;
  readonly id: string;
  readonly checkpoint: Checkpoint;
}

/** Writes `entries` to the stage's `nextUpper`, which `finishRebuild` installs or removes. */
async function createNextUpper({ layout, store, host }: Rollback, entries: readonly CheckpointEntry[]): Promise<Tree> {
  mkdirSync(layout.nextUpper, 0o700);
  using cleanup = new DisposableStack();
  const nextUpper = cleanup.use(openUpperTree(layout.nextUpper, layout.stageUnlockRecord, host.hasExternalRepository));
  await writeUpper(nextUpper, entries, store.openContent);
  cleanup.move();
  return nextUpper;
}

/** Conflicts are detected against the baseline that the checkpoint's changes were made on, so it is restored too. */
async function commitRollback({ layout, checkpoint, readEntries }: Rollback, isPruneDue: boolean): Promise<void> {
  const getInode = (file: string): bigint => statSync(file, { bigint: true }).ino;
  const isSameBaseline = getInode(checkpoint.baselineFile) === getInode(layout.baseline);
  linkSync(checkpoint.baselineFile, layout.nextBaseline);
  await finishRebuild(layout);
  if (isPruneDue || checkpoint.isPruneDue || !isSameBaseline) writeFileSync(layout.pruneMarker, '');
  readEntries.clear();
  for (const [path, entry] of checkpoint.readEntries) readEntries.set(path, entry);
}

/** Atomic. The overlay must not be mounted. */
export async function replaceUpper(rollback: Rollback): Promise<void> {
  const { layout, store, id, checkpoint } = rollback;
  try {
    using nextUpper = await createNextUpper(rollback, checkpoint.entries);
    const locations = new Map(checkpoint.entries.map(({ path, location }) => [path, location]));
    const restoredEntries = (await scanUpper(nextUpper)).map((entry) => ({
      ...entry,
      location: locations.get(entry.path),
    }));
    await Promise.all([nextUpper.syncToDisk(), waitForClockTick()]);
    await commitRollback(rollback, false);
    store.recordRestoredFiles(id, hasUnreliableCtimes(nextUpper) ? [] : restoredEntries);
  } finally {
    await finishRebuild(layout);
  }
}

/**
 * Restores only the paths that differ, and returns the number of jobs that were killed. Returns undefined, and changes
 * nothing, if that needs a hard link, a special file, a host file that jobs may not read, or over `limitBytes`.
 */
export async function restoreThroughMount(
  rollback: Rollback,
  pairs: readonly PathPair[],
  writer: OverlayWriter & { readonly tree: Tree },
  limitBytes: number,
): Promise<number | undefined> {
  const { layout, host, checkpoint } = rollback;
  // The checkpoint's baseline treats an applied path that is absent from the upper directory as a deletion.
  const changedPairs = pairs.filter(
    ({ currentEntry, targetEntry, isEqual, hasSameLinks }) =>
      !isEqual || !hasSameLinks || (isStaged(targetEntry) && !isStaged(currentEntry)),
  );
  const entriesByInode = Map.groupBy(checkpoint.entries, ({ inode }) => inode);
  let totalBytes = 0;
  for (const { path, targetEntry } of changedPairs) {
    await host.yieldIfDue();
    if (!targetEntry) continue;
    const isSupported = isStaged(targetEntry)
      ? targetEntry.type !== 'special' && entriesByInode.get(targetEntry.inode)?.length === 1
      : writer.canCopyHostEntry(path);
    if (!isSupported || (totalBytes += targetEntry.size) > limitBytes) return undefined;
  }

  const neededPaths = getPathsWithAncestors(changedPairs.filter(({ targetEntry }) => isStaged(targetEntry))).add('');
  let stoppedCount;
  try {
    using source = await createNextUpper(
      rollback,
      checkpoint.entries.filter(({ path }) => neededPaths.has(path)),
    );
    stoppedCount = await writer.restorePaths(
      changedPairs.map(({ path, targetEntry }) =>
        isStaged(targetEntry)
          ? { path, source, entry: source.getEntry(path) }
          : { path, source: host, entry: targetEntry },
      ),
    );
  } finally {
    await finishRebuild(layout);
  }
  const changedPairSet = new Set(changedPairs);
  for (const pair of pairs) {
    const { path, currentEntry, targetEntry } = pair;
    if (!targetEntry || isDirectory(targetEntry)) continue;
    if (!changedPairSet.has(pair) && currentEntry?.mtime === targetEntry.mtime) continue;
    writer.tree.withEntryPath(path, (procPath) => setFileTimes(procPath, targetEntry.mtime, targetEntry.mtime));
    await host.yieldIfDue();
  }
  // A copy of a host file hides the host's later edits until the stage is pruned.
  await commitRollback(
    rollback,
    pairs.some(({ targetEntry }) => !isStaged(targetEntry)),
  );
  return stoppedCount;
}
