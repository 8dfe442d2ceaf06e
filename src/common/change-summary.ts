import type { Change, ChangeSummary } from './protocol/results.ts';

/** Most destructive first. */
const CHANGE_KINDS = ['deleted', 'modified', 'added'] as const;

export const flattenChangeSummary = (summary: ChangeSummary): Change[] =>
  CHANGE_KINDS.flatMap((kind) => summary[kind].map((path) => ({ path, kind })));

/** Returns the suffix for a `change` that is a folded git-ignored directory, otherwise an empty string. */
export const formatFoldedCount = ({ count }: Change): string => (count === undefined ? '' : ` (${count} paths)`);

/** Returns the number of changed paths, including the omitted ones. */
export const countChanges = ({ added, modified, deleted, omitted }: ChangeSummary): number =>
  added.length + modified.length + deleted.length + omitted;

/** Keeps `maxPaths` paths, taken from each kind in turn and mapped with `formatPath`. Adds the others to `omitted`. */
export function truncateChangeSummary(
  summary: ChangeSummary,
  maxPaths: number,
  formatPath = (path: string): string => path,
): ChangeSummary {
  const changes = CHANGE_KINDS.flatMap((kind) => summary[kind].map((path, index) => ({ path, kind, index })))
    .sort((a, b) => a.index - b.index)
    .slice(0, maxPaths);
  const omitted = countChanges(summary) - changes.length;
  const truncatedSummary: ChangeSummary = { added: [], modified: [], deleted: [], omitted };
  for (const { kind, path } of changes) truncatedSummary[kind].push(formatPath(path));
  return truncatedSummary;
}
