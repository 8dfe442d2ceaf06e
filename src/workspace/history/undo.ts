/** Undoes entries atomically, and recovers from a crash. */
import { statSync } from 'node:fs';
import { countChanges } from '../../common/change-summary.ts';
import { getErrorCode, getErrorMessage, ignoreError, Refusal } from '../../common/protocol/refusal.ts';
import type { UndoResult } from '../../common/protocol/results.ts';
import { comparePaths } from '../../os/paths.ts';
import { type FileRules, RESERVED_SUFFIX } from '../rules/file-rules.ts';
import { isDiskFull } from '../staging/errors.ts';
import { isGitIndex } from '../staging/git-index.ts';
import { findEnclosingPath, getParentPath, type Path } from '../staging/paths.ts';
import { Tree } from '../staging/tree.ts';
import { findUnsafePaths } from './bare-repositories.ts';
import { findBlobPath } from './blobs.ts';
import { computeChanges, createEmptySummary, formatChangedPath } from './changes.ts';
import { getEntryFiles, type EntryOrigin, type PathChange, readEntryFile, type RecordingScope } from './entry-files.ts';
import type { Entry } from './entry-store.ts';
import { isSameVersion } from './file-state.ts';
import type { History } from './history.ts';
import type { Recorder } from './recorder.ts';
import { findReferencedObjects } from './referenced-objects.ts';
import { createConflictError, planSteps, restoreChanges } from './restore.ts';

/** The maximum delay between the last update of an undo's journal and its last change. */
const CRASH_DELAY_MS = 1000;

export interface EntryChanges {
  readonly entry: Entry;
  readonly scope: RecordingScope;
  readonly changes: readonly PathChange[];
}

/** With `selectedPaths`, returns the changes at or beneath them, and those of the directories that they need. */
export async function readChanges(entry: Entry, selectedPaths?: ReadonlySet<Path>): Promise<EntryChanges> {
  const file = getEntryFiles(entry.directory).changes;
  const { scope, lines } = await readEntryFile<PathChange>(file);
  if (!scope) throw new Error(`${file} is empty`);
  if (!selectedPaths) return { entry, scope, changes: lines };
  const selection = new Set(lines.filter(({ path }) => findEnclosingPath(path, selectedPaths) !== undefined));
  const parentPaths = new Set<Path>();
  for (const change of lines.toReversed()) {
    if (parentPaths.has(change.path) && change.after?.type !== 'directory') selection.add(change);
    if (selection.has(change) && change.before) parentPaths.add(getParentPath(change.path));
  }
  return { entry, scope, changes: lines.filter((change) => selection.has(change)) };
}

/** Returns the entries among `entries`, which are newest first, that a later entry has undone. */
export function findUndoneEntries(entries: readonly Entry[]): Set<Entry> {
  const undoneSequences = new Set<number>();
  for (const { sequence, summary } of entries)
    if (!undoneSequences.has(sequence))
      for (const undoneSequence of summary.undoes) undoneSequences.add(undoneSequence);
  return new Set(entries.filter(({ sequence }) => undoneSequences.has(sequence)));
}

/** Omits from `entries`, which are newest first, each undo or rollback together with the entries just before it that it undid. */
export function omitCancelledEntries(entries: readonly Entry[]): Entry[] {
  const stack: Entry[] = [];
  for (const entry of entries.toReversed()) {
    const { undoes } = entry.summary;
    const isCancelling =
      undoes.length > 0 && undoes.every((sequence, index) => stack.at(-1 - index)?.sequence === sequence);
    if (isCancelling) stack.length -= undoes.length;
    else stack.push(entry);
  }
  return stack.reverse();
}

/** Returns the rebuildable directories in which a file's content is no longer stored. */
function findEvictedRoots(history: History, { entry, scope, changes }: EntryChanges): Path[] {
  return changes.flatMap(({ path, before, source }) => {
    const root = before?.type === 'file' && !source ? history.findRebuildableRoot(path, scope.workspace) : undefined;
    return root === undefined || (before && findBlobPath(entry.directory, before)) ? [] : root;
  });
}

/** Reverts what `recorder` has recorded, except the files whose ctime is after `maxCtimeMs`. */
async function revertRecording(history: History, recorder: Recorder, maxCtimeMs = Infinity): Promise<void> {
  const changes = await computeChanges(recorder);
  const isOwnChange = ({ path, after }: PathChange): boolean =>
    after?.type === 'directory' ||
    (recorder.tree.lstat(path)?.ctimeMs ?? 0) <= maxCtimeMs ||
    path.endsWith(RESERVED_SUFFIX);
  await restoreChanges(recorder, changes.filter(isOwnChange), recorder.directory);
  history.discardRecording(recorder);
}

/** Returns the message of a node:fs error without its system call and path, which may be in the state directory. */
export const describeFileError = (error: unknown): string => getErrorMessage(error).replace(/, \w+ '.*/s, '');

function toUndoError(error: unknown): unknown {
  const errno = getErrorCode(error);
  if (error instanceof Refusal || errno === undefined) return error;
  const message = `Nothing was undone: ${describeFileError(error)}.`;
  return new Refusal(isDiskFull(error) ? 'TOO_LARGE' : 'FORBIDDEN', message, { errno });
}

/** Throws if reverting `selections`, which are newest first, would conflict with a change made between or after them. */
export async function assertNoConflicts(selections: readonly EntryChanges[]): Promise<void> {
  const [newestSelection] = selections;
  if (!newestSelection) return;
  const netChanges = new Map<Path, PathChange>();
  for (const change of selections.flatMap(({ changes }) => changes)) {
    const { path, before, after } = change;
    const laterChange = netChanges.get(path);
    const isContinuous =
      !laterChange || isGitIndex(path) || [after, before].some((state) => isSameVersion(state, laterChange.before));
    if (!isContinuous) throw createConflictError([path], newestSelection.scope.workspace, 'changed');
    netChanges.set(path, { ...change, after: (laterChange ?? change).after });
  }
  using tree = new Tree('/', getEntryFiles(newestSelection.entry.directory).unlockRecord, newestSelection.scope.client);
  await planSteps({ tree, scope: newestSelection.scope }, [...netChanges.values()].sort(comparePaths));
}

export interface UndoOptions {
  readonly origin: EntryOrigin;
  readonly rules: FileRules;
  /** If true, only some paths are selected, so the entries are not marked as undone. */
  readonly isPartial?: boolean;
  /** If true, a path that has changed since is saved and overwritten. */
  readonly shouldOverwrite?: boolean | undefined;
}

/**
 * Reverts `selections`, newest first, as one entry. The caller holds `history.undoMutex`, and has pinned the entries.
 */
export async function undoChanges(
  history: History,
  selections: readonly [EntryChanges, ...EntryChanges[]],
  { origin, rules, isPartial, shouldOverwrite }: UndoOptions,
): Promise<Omit<UndoResult, 'undone' | 'quarantined'>> {
  const [{ scope }] = selections;
  const paths = new Set(selections.flatMap(({ changes }) => changes.map(({ path }) => path)));
  const openPaths = [...history.recorders].flatMap(({ originalStates }) =>
    [...originalStates.keys()].filter((path) => paths.has(path)),
  );
  if (openPaths.length > 0) throw createConflictError(openPaths, scope.workspace, 'open');
  const skippedRoots = new Set(selections.flatMap((selection) => findEvictedRoots(history, selection)));

  const recorder = history.startRecording(scope, origin);
  try {
    for (const { entry, changes, scope: entryScope } of selections) {
      const retainedObjects = await findReferencedObjects(recorder.tree, changes, entryScope.startTimeMs);
      const revertedChanges = changes.filter(
        (change) => !retainedObjects.has(change) && findEnclosingPath(change.path, skippedRoots) === undefined,
      );
      const unsafePaths = findUnsafePaths(recorder.tree, revertedChanges, rules);
      if (unsafePaths.length > 0) throw createConflictError(unsafePaths, scope.workspace, 'repository');
      await restoreChanges(recorder, revertedChanges, entry.directory, shouldOverwrite);
    }
  } catch (error) {
    await revertRecording(history, recorder).catch(async (cause: unknown) => {
      await history.finishRecording(recorder);
      const message = `The undo failed (${getErrorMessage(error)}), and could not be reverted (${getErrorMessage(cause)}).`;
      throw new Error(`${message} Nothing is lost: undo ${origin.runId} to revert it.`, { cause });
    });
    throw toUndoError(error);
  }
  const undoes = isPartial ? [] : selections.map(({ entry }) => entry);
  const changes = (await history.finishRecording(recorder, { undoes }))?.summary.changes ?? createEmptySummary();
  const skipped = [...skippedRoots].map((path) => formatChangedPath(path, scope.workspace));
  return { runId: countChanges(changes) > 0 ? origin.runId : null, changes, skipped };
}

/** Reverts an interrupted undo, and stores the changes of an interrupted job as an entry. Call before any job starts. */
export async function recoverHistory(history: History, onError: (error: unknown) => void): Promise<void> {
  for await (const recorder of history.resumeRecordings()) {
    ignoreError(() => recorder.tree.restoreMode());
    const finishRecording = (): Promise<unknown> => history.finishRecording(recorder).catch(onError);
    if (recorder.origin.kind !== 'undo' && recorder.origin.kind !== 'rollback') await finishRecording();
    else {
      const crashTimeMs = statSync(getEntryFiles(recorder.directory).journal).mtimeMs + CRASH_DELAY_MS;
      await revertRecording(history, recorder, crashTimeMs).catch(
        (error: unknown) => (onError(error), finishRecording()),
      );
    }
  }
}
