// Prune and discard both build a new upper directory with only the retained differences, and replace the old one.
import { chmodSync, chownSync, existsSync, fstatSync, linkSync, mkdirSync, renameSync, rmSync } from 'node:fs';
import { type Stats, utimesSync } from 'node:fs';
import { basename } from 'node:path';
import { syncDirectory } from '../../os/atomic-file.ts';
import { createWhiteout } from '../../os/ffi/files.ts';
import { Baseline } from './baseline.ts';
import type { Difference, Layers } from './compare.ts';
import { isDirectory } from './entry.ts';
import type { StageLayout } from './layout.ts';
import { findEnclosingPath, getParentPath, type Path } from './paths.ts';
import { removeTree } from './remove-tree.ts';
import { getRepositoryLayer, REPOSITORY_PATH } from './roots.ts';
import { getPathsWithAncestors } from './selection.ts';
import { openUpperTree, Tree } from './tree.ts';

/** `retainedDifferences` must list parents first. The overlay must not be mounted. */
export async function rebuildUpper(
  layout: StageLayout,
  layers: Layers,
  retainedDifferences: Difference[],
): Promise<void> {
  try {
    const newBaseline = (await Baseline.scan(layers.host)).pinEntries(layers.baseline.pinnedEntries);
    mkdirSync(layout.nextUpper, 0o700);
    using nextUpper = openUpperTree(layout.nextUpper, layout.stageUnlockRecord, layers.host.hasExternalRepository);
    await populateUpper(nextUpper, newBaseline, layers, retainedDifferences);
    if (retainedDifferences.length > 0) await nextUpper.syncToDisk();
    await newBaseline.save(layout.nextBaseline);
  } finally {
    await finishRebuild(layout);
  }
}

/**
 * Discards all changes. Frees their space first, so it succeeds on a full disk. The stage has no baseline if the reset
 * is interrupted or `host` is undefined.
 */
export async function resetStage(layout: StageLayout, host: Tree | undefined, upper: Tree): Promise<void> {
  rmSync(layout.baseline, { force: true });
  await syncDirectory(layout.directory);
  for (const name of (await upper.listChildren('')).keys()) await removeTree(upper, name);
  if (host) await rebuildUpper(layout, { host, upper, baseline: new Baseline() }, []);
}

/** Completes an interrupted rebuild if `nextBaseline` exists, and otherwise removes its files. */
export async function finishRebuild(layout: StageLayout): Promise<void> {
  const overlays = [(directory: string) => directory, getRepositoryLayer].map((getLayer) => ({
    upper: getLayer(layout.upper),
    nextUpper: getLayer(layout.nextUpper),
    oldUpper: getLayer(layout.oldUpper),
  }));
  if (existsSync(layout.nextBaseline)) {
    for (const { upper, nextUpper, oldUpper } of overlays.filter((overlay) => existsSync(overlay.nextUpper))) {
      if (existsSync(upper)) renameSync(upper, oldUpper);
      renameSync(nextUpper, upper);
    }
    rmSync(layout.pruneMarker, { force: true });
    renameSync(layout.nextBaseline, layout.baseline);
    // rename() has no effect on two links to one inode, as after a rollback.
    rmSync(layout.nextBaseline, { force: true });
  }
  using stageTree = new Tree(layout.directory, layout.stageUnlockRecord);
  for (const staleDirectory of overlays.flatMap(({ nextUpper, oldUpper }) => [nextUpper, oldUpper]))
    if (existsSync(staleDirectory)) await removeTree(stageTree, basename(staleDirectory));
}

async function populateUpper(
  nextUpper: Tree,
  newBaseline: Baseline,
  { host, upper, baseline }: Layers,
  retainedDifferences: Difference[],
): Promise<void> {
  const differences = new Map(retainedDifferences.map((difference) => [difference.path, difference]));
  const nonDirectoryPaths = new Set<Path>();
  const directories: { path: Path; mode: number; templateStats: Stats }[] = [];
  const rootStats = fstatSync(upper.root.fd);
  const paths = getPathsWithAncestors(retainedDifferences);
  // The repository's overlay needs an upper directory even if it has no changes.
  if (host.hasExternalRepository) paths.add(REPOSITORY_PATH);

  for (const path of [...paths].sort()) {
    await nextUpper.yieldIfDue();
    const difference = differences.get(path);
    // A retained change uses its previous baseline entry, so that a host edit is still detected as a conflict.
    if (difference || !isDirectory(newBaseline.getEntry(path))) newBaseline.setEntry(path, baseline.getEntry(path));
    if (difference && baseline.isUncertain(path)) newBaseline.markUncertain(path);
    if (findEnclosingPath(getParentPath(path), nonDirectoryPaths) !== undefined) continue;

    if (difference && !isDirectory(difference.after)) {
      nonDirectoryPaths.add(path);
      newBaseline.deleteDescendants(path);
      if (difference.after)
        nextUpper.withEntryPath(path, (linkPath) =>
          upper.withEntryPath(path, (existingPath) => linkSync(existingPath, linkPath)),
        );
      else nextUpper.withEntryPath(path, createWhiteout);
    } else {
      nextUpper.withEntryPath(path, (procPath) => mkdirSync(procPath, 0o700));
      const stagedStats = upper.lstat(path) ?? (upper.getRepositoryRootPath(path) && rootStats);
      const templateStats = (stagedStats?.isDirectory() ? stagedStats : host.lstat(path)) ?? rootStats;
      const { mode } = difference?.after ?? newBaseline.getEntry(path) ?? templateStats;
      directories.push({ path, mode, templateStats });
    }
  }
  for (const path of baseline.appliedDeletions)
    if (findEnclosingPath(path, nonDirectoryPaths) !== undefined) newBaseline.appliedDeletions.add(path);

  directories.unshift({ path: '', mode: fstatSync(host.root.fd).mode & 0o7777, templateStats: rootStats });
  for (const { path, mode, templateStats } of directories.reverse()) {
    using directory = nextUpper.openPath(path);
    if (process.geteuid?.() === 0) chownSync(directory.path, templateStats.uid, templateStats.gid);
    utimesSync(directory.path, templateStats.atime, templateStats.mtime);
    chmodSync(directory.path, mode);
    await nextUpper.yieldIfDue();
  }
}
