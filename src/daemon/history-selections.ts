/** Reads, authorizes and reverts history entries, for `workspace.undo` and for a live sandbox's rollback. */
import { authorizePolicy } from '../access/authorize.ts';
import { isMac } from '../common/platform.ts';
import { Refusal } from '../common/protocol/refusal.ts';
import type { UndoResult } from '../common/protocol/results.ts';
import { isWithin } from '../os/paths.ts';
import { createEmptySummary } from '../workspace/history/changes.ts';
import type { RecordingScope } from '../workspace/history/entry-files.ts';
import type { Entry } from '../workspace/history/entry-store.ts';
import { toHostPath } from '../workspace/history/file-state.ts';
import { recordAuthoredFiles } from '../workspace/history/review.ts';
import { type EntryChanges, readChanges, undoChanges, type UndoOptions } from '../workspace/history/undo.ts';
import type { PathInspector } from '../workspace/rules/path-inspector.ts';
import type { RequestContext } from './request-context.ts';

export function assertRecordsHistory(): void {
  if (isMac) throw new Refusal('UNENFORCEABLE', 'Undo and checkpoints require Linux.');
}

/** Reads the changes of `entries` at `paths`. Retention does not evict the entries until `cleanup` is disposed. */
export async function readSelections(
  { services, principal }: RequestContext,
  cleanup: DisposableStack,
  entries: readonly Entry[],
  paths?: ReadonlySet<string>,
): Promise<EntryChanges[]> {
  const { pinnedEntries } = services.history.entryStore;
  for (const entry of entries) pinnedEntries.add(cleanup.adopt(entry, () => void pinnedEntries.delete(entry)));
  const selections = [];
  for (const entry of entries) selections.push(await readChanges(entry, paths));
  // A path outside the workspace was granted by the job's policy, which the principal may since have lost.
  for (const { entry, scope, changes } of selections)
    if (!changes.every(({ path }) => isWithin(toHostPath(path), scope.workspace)))
      authorizePolicy(principal, entry.summary.policy ?? {});
  return selections;
}

export const getInspector = (
  { services }: RequestContext,
  { guards, workspace, client }: RecordingScope,
): PathInspector =>
  services.planner.planCache.get({ policy: guards, workspace, searchPath: '', account: client }).inspector;

export async function undoSelections(
  context: RequestContext,
  [newestSelection, ...olderSelections]: readonly EntryChanges[],
  options: Omit<UndoOptions, 'rules'>,
): Promise<Omit<UndoResult, 'undone'>> {
  if (!newestSelection) return { runId: null, changes: createEmptySummary(), skipped: [], quarantined: [] };
  const inspector = getInspector(context, newestSelection.scope);
  const result = await undoChanges(context.services.history, [newestSelection, ...olderSelections], {
    ...options,
    rules: inspector.rules,
  });
  for (const selection of [newestSelection, ...olderSelections]) await recordAuthoredFiles(selection, inspector);
  const { quarantine } = context.services;
  const runIds = [newestSelection, ...olderSelections].map(({ entry }) => entry.summary.runId);
  const quarantinedChanges = options.isPartial ? [] : quarantine.listChanges(new Set(runIds));
  // An undo can be undone, so it discards no content.
  for (const { entry, change } of quarantinedChanges) if (change === 'delete') quarantine.discard(entry);
  return {
    ...result,
    quarantined: quarantinedChanges.filter(({ change }) => change !== 'delete').map(({ path }) => path),
  };
}
