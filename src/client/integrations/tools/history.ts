import { z } from 'zod';
import { countChanges } from '../../../common/change-summary.ts';
import { Refusal } from '../../../common/protocol/refusal.ts';
import type { HistoryEntry, UndoResult } from '../../../common/protocol/results.ts';
import { quoteText } from '../../../common/protocol/validation.ts';
import type { AgentSession } from '../agent-session.ts';
import { abbreviateChanges, formatChanges, renderSections } from '../render.ts';
import { pathsInput } from './changes.ts';
import { changeSummarySchema } from './jobs.ts';
import { defineTool, describePage, type ModelTool } from './tool.ts';

/** The protocol's maximum `limit`. Other sessions' entries count towards it. */
const MAX_FETCHED_ENTRIES = 1000;
const MAX_LISTED_ENTRIES = 20;
const MAX_PATHS_PER_ENTRY = 5;
const MAX_DESCRIPTION_LENGTH = 200;

const entrySchema = z.object({
  runId: z.string(),
  kind: z.string().describe('job, files, undo or rollback'),
  description: z.string().describe('Untrusted'),
  undone: z.boolean(),
  changes: changeSummarySchema,
});

const abbreviateEntry = (entry: HistoryEntry): z.output<typeof entrySchema> => ({
  runId: entry.runId,
  kind: entry.kind,
  description: entry.description.slice(0, MAX_DESCRIPTION_LENGTH).toWellFormed(),
  undone: entry.undone,
  changes: abbreviateChanges(entry.changes, MAX_PATHS_PER_ENTRY),
});

const formatEntry = ({ runId, kind, undone, description, changes }: z.output<typeof entrySchema>): string =>
  `${runId} ${kind}${undone ? ' (undone)' : ''} ${JSON.stringify(description)}\n${formatChanges(changes)}\n`;

export const skippedSchema = z
  .array(z.string())
  .describe('Untrusted. Directories that were not restored, and must be rebuilt');

/** Renders the result of an undo or a rollback, after `trustedLines`. */
export function renderRestoredPaths(
  trustedLines: string[],
  { changes, skipped }: Pick<UndoResult, 'changes' | 'skipped'>,
  maxLength: number | undefined,
): string {
  const skippedLines = skipped.length > 0 ? ['The skipped directories are no longer retained: rebuild them.'] : [];
  const sections: [string, string][] = [
    ['changes', formatChanges(changes)],
    ['skipped', skipped.map((path) => JSON.stringify(path)).join('\n')],
  ];
  return renderSections([...trustedLines, ...skippedLines], sections, { maxLength });
}

function selectEntry(entries: HistoryEntry[], runId: string | undefined): HistoryEntry {
  const selectedEntry =
    runId === undefined
      ? entries.find(({ kind, undone }) => !undone && kind !== 'undo' && kind !== 'rollback')
      : entries.find((entry) => entry.runId === runId);
  if (selectedEntry) return selectedEntry;
  const subject = runId === undefined ? 'to undo' : `with runId ${quoteText(runId)}`;
  throw new Refusal('NOT_FOUND', `This session has no history entry ${subject}. list_history lists its entries.`);
}

/**
 * Creates the tools for live writes. They access only this session's entries: any other entry may have been written
 * under a wider policy, so undoing it would bypass the session's policy.
 */
export function createHistoryTools(session: AgentSession, workspace: string): ModelTool[] {
  const { maxLength } = session.options;
  const listSessionEntries = async (): Promise<HistoryEntry[]> =>
    (await session.cordon.history({ workspace, limit: MAX_FETCHED_ENTRIES })).filter(
      ({ sandbox }) => sandbox !== undefined && session.sandboxIds.has(sandbox),
    );

  return [
    defineTool({
      name: 'list_history',
      description: `Lists your calls that changed files, newest first, ${MAX_LISTED_ENTRIES} at a time, each with the runId that undo_changes takes.`,
      sideEffects: 'none',
      input: { offset: z.int().min(0).default(0).describe('Entries to skip') },
      output: z.object({ total: z.int(), entries: z.array(entrySchema) }),
      async call({ offset }) {
        const allEntries = await listSessionEntries();
        const entries = allEntries.slice(offset, offset + MAX_LISTED_ENTRIES).map(abbreviateEntry);
        const summary = describePage(offset + entries.length, allEntries.length);
        return {
          text: renderSections([summary], [['entries', entries.map(formatEntry).join('\n')]], { maxLength }),
          data: { total: allEntries.length, entries },
        };
      },
    }),
    defineTool({
      name: 'undo_changes',
      description:
        'Restores the files that one of your calls changed, including .git. If any of them has changed since, it ' +
        'restores nothing and names them. It does not undo network requests or changes to scratch files.',
      sideEffects: 'destructive',
      input: {
        runId: z.string().optional().describe('Default: your latest command or edit that is not undone'),
        ...pathsInput,
      },
      output: z.object({
        runId: z.string().nullable().describe('The runId that undoes this undo. Null if nothing changed'),
        undone: z.string(),
        changes: changeSummarySchema,
        skipped: skippedSchema,
      }),
      call: (args) =>
        session.withEditLock(async () => {
          const entry = selectEntry(await listSessionEntries(), args.runId);
          const result = await session.cordon.undo({ workspace, runId: entry.runId, paths: args.paths });
          const { runId, undone, skipped } = result;
          const changes = abbreviateChanges(result.changes);
          const trustedLines = [
            `Undid ${undone}. Paths changed: ${countChanges(changes)}.`,
            ...(runId === null ? [] : [`To reverse this, undo ${runId}.`]),
          ];
          return {
            text: renderRestoredPaths(trustedLines, { changes, skipped }, maxLength),
            data: { runId, undone, changes, skipped },
          };
        }),
    }),
  ];
}
