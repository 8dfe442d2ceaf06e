// The listing and the patch that a user reviews.
import type { Change } from '../../common/protocol/results.ts';
import { filterChanges } from './change-filtering.ts';
import { compareLayers, type Layers } from './compare.ts';
import { findFoldedDirectories, type FoldingOptions, listFoldedChanges } from './folding.ts';
import { renderPatch } from './patch.ts';
import { resolveSelectedPath, selectDifferences } from './selection.ts';

export async function listReviewChanges(layers: Layers, options: FoldingOptions): Promise<Change[]> {
  const differences = await compareLayers(layers);
  return listFoldedChanges(differences, await findFoldedDirectories(layers, differences, options));
}

/** An ignored directory is folded unless `paths` selects it or one of its descendants. */
export async function renderReviewPatch(
  layers: Layers,
  options: FoldingOptions & { workspace: string; paths: readonly string[] | undefined },
): Promise<string> {
  const { workspace, paths, filter } = options;
  const allDifferences = await compareLayers(layers);
  const selection = selectDifferences(allDifferences, workspace, paths);
  const expandedPaths = (paths ?? []).map((name) => resolveSelectedPath(workspace, name));
  const foldedDirectories = await findFoldedDirectories(layers, selection, { ...options, expandedPaths });
  return renderPatch(layers, await filterChanges(layers.upper, allDifferences, selection, filter), foldedDirectories);
}
