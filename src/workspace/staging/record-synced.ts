import type { Difference, Layers } from './compare.ts';

/** Records in the baseline that the host and the sandbox both have the `after` entry of each of `syncedDifferences`. */
export async function recordSyncedDifferences(
  { host, baseline }: Layers,
  syncedDifferences: Difference[],
  allDifferences: Difference[],
): Promise<void> {
  for (const { path, after, opaqueRoot } of syncedDifferences) {
    baseline.setEntry(path, after);
    if (after) baseline.appliedPaths.add(path);
    else baseline.appliedPaths.delete(path);
    if (!after) baseline.appliedDeletions.add(path);
    else if (opaqueRoot === undefined) baseline.appliedDeletions.delete(path);
    await host.yieldIfDue();
  }
  const syncedPaths = new Set(syncedDifferences.map(({ path }) => path));
  const incompleteOpaqueRoots = new Set(
    allDifferences.filter(({ path, after }) => !after && !syncedPaths.has(path)).map(({ opaqueRoot }) => opaqueRoot),
  );
  for (const { opaqueRoot } of syncedDifferences)
    if (opaqueRoot !== undefined && !incompleteOpaqueRoots.has(opaqueRoot)) baseline.appliedDeletions.add(opaqueRoot);
}
