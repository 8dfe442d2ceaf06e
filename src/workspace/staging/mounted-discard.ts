// Discards changes while the overlay is mounted: the host's versions are copied over them, and added to the baseline.
import { writeFile } from 'node:fs/promises';
import type { Change } from '../../common/protocol/results.ts';
import { compareLayers, type Layers } from './compare.ts';
import { tryComputeDigest } from './content.ts';
import { type Entry, isDirectory } from './entry.ts';
import type { StageLayout } from './layout.ts';
import type { Path } from './paths.ts';
import { recordSyncedDifferences } from './record-synced.ts';
import { getRemainingDifferences, listChanges, selectDifferences } from './selection.ts';
import type { Tree } from './tree.ts';

/** Write access to the mounted overlay. */
export interface OverlayWriter {
  canCopyHostEntry(path: Path): boolean;
  restorePaths(restorations: { path: Path; source: Tree; entry: Entry | undefined }[]): Promise<number>;
}

/** Returns undefined, and changes nothing, if a host entry cannot be copied. */
export async function discardThroughMount(
  layout: StageLayout,
  layers: Layers,
  request: { workspace: string; paths: readonly string[]; writer: OverlayWriter },
): Promise<{ discarded: Change[]; restoredPaths: Path[] } | undefined> {
  const { host, baseline } = layers;
  const { workspace, paths, writer } = request;
  const allDifferences = await compareLayers(layers);
  const selection = selectDifferences(allDifferences, workspace, paths);
  const remainingDifferences = new Set(getRemainingDifferences(allDifferences, selection));
  const restoredDifferences = [];
  for (const difference of allDifferences.filter((candidate) => !remainingDifferences.has(candidate))) {
    const { path, hostEntry } = difference;
    await host.yieldIfDue();
    if (hostEntry && !writer.canCopyHostEntry(path)) return undefined;
    const hasContent = hostEntry !== undefined && !isDirectory(hostEntry);
    const digest = hasContent ? await tryComputeDigest(host, path, hostEntry) : undefined;
    if (hasContent && digest === undefined) return undefined;
    restoredDifferences.push({ ...difference, after: hostEntry && { ...hostEntry, digest } });
  }
  await writeFile(layout.pruneMarker, '');
  await writer.restorePaths(restoredDifferences.map(({ path, after }) => ({ path, source: host, entry: after })));
  await recordSyncedDifferences(layers, restoredDifferences, allDifferences);
  await baseline.save(layout.baseline);
  return { discarded: listChanges(selection), restoredPaths: restoredDifferences.map(({ path }) => path) };
}
