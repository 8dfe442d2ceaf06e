/** A live sandbox's checkpoint is the sequence number of the history's newest entry, so it stores no file. */
import { randomBytes } from 'node:crypto';
import { Refusal } from '../common/protocol/refusal.ts';
import type { Results } from '../common/protocol/responses.ts';
import { quoteText } from '../common/protocol/validation.ts';
import type { PersistentSandbox } from '../jobs/persistent/persistent-sandbox.ts';
import type { Sandbox } from '../sandbox/sandbox.ts';
import { assertNoConflicts, omitCancelledEntries } from '../workspace/history/undo.ts';
import { assertRecordsHistory, readSelections, undoSelections } from './history-selections.ts';
import { createOrigin, type RequestContext } from './request-context.ts';

const MAX_CHECKPOINT_COUNT = 10_000;

const rotateRecordings = ({ operations }: Sandbox): Promise<unknown> =>
  Promise.all(operations.values().map((operation) => operation.rotateRecording()));

export async function createLiveCheckpoint(
  { services }: RequestContext,
  { sandbox, liveCheckpoints }: PersistentSandbox,
): Promise<string> {
  assertRecordsHistory();
  if (liveCheckpoints.size >= MAX_CHECKPOINT_COUNT)
    throw new Refusal('BUSY', `A sandbox has at most ${MAX_CHECKPOINT_COUNT} checkpoints.`);
  await rotateRecordings(sandbox);
  const checkpoint = randomBytes(8).toString('hex');
  liveCheckpoints.set(checkpoint, services.history.entryStore.lastSequence);
  return checkpoint;
}

/** Undoes the sandbox's entries since `checkpoint`. Kills each command that has one of their files open for writing. */
export function rollBackLiveSandbox(
  context: RequestContext,
  persistentSandbox: PersistentSandbox,
  checkpoint: string,
): Promise<Results['sandbox.rollback']> {
  const { entryStore, undoMutex } = context.services.history;
  const { sandbox, options, liveCheckpoints } = persistentSandbox;
  const sequence = liveCheckpoints.get(checkpoint);
  if (sequence === undefined) throw new Refusal('NOT_FOUND', `The sandbox has no checkpoint ${quoteText(checkpoint)}.`);
  const undoLaterEntries = async (): Promise<Results['sandbox.rollback']> => {
    using cleanup = new DisposableStack();
    await rotateRecordings(sandbox);
    const entries = await entryStore.listEntries(({ sandbox: id }) => id === options.id);
    if ((entryStore.evictedSequences.get(options.id) ?? 0) > sequence) {
      const cause = 'history.maxAge or history.maxSize removed its data';
      throw new Refusal('NOT_FOUND', `The checkpoint ${checkpoint} has expired: ${cause}.`);
    }
    const laterEntries = omitCancelledEntries(entries.filter((entry) => entry.sequence > sequence));
    const selections = await readSelections(context, cleanup, laterEntries);
    const paths = new Set(selections.flatMap(({ changes }) => changes.map(({ path }) => path)));
    const writers = [...sandbox.operations].filter(([, operation]) => operation.hasAnyPath(paths));
    if (writers.length > 0) await assertNoConflicts(selections);
    await Promise.all(writers.map(([job, operation]) => job.kill('cancelled').then(() => operation.rotateRecording())));
    const origin = createOrigin(context, {
      kind: 'rollback',
      getDescription: () => `rollback ${checkpoint}`,
      sandbox: options.id,
    });
    const { changes, skipped } = await undoSelections(context, selections, { origin });
    return { changes, skipped, stopped: writers.length };
  };
  return undoMutex.withLock(() => persistentSandbox.withJobsPaused(undoLaterEntries));
}
