import { flattenChangeSummary, formatFoldedCount } from '../../common/change-summary.ts';
import type { Change, Denial, Outcome, RunResult, UndoResult } from '../../common/protocol/results.ts';
import type { JsonFlag } from './command.ts';
import { EXIT_CORDON_FAILURE, EXIT_NEGATIVE_RESULT } from './exit-status.ts';
import { escapeLine, formatTable, printMessage, printResult, withPlaceholder } from './output.ts';

const formatSeconds = (milliseconds: number): string => `${(milliseconds / 1000).toFixed(1)}s`;

const LIMIT_MESSAGES: Partial<Record<Outcome, (result: RunResult) => string>> = {
  wallTime: ({ usage }) =>
    `the job was stopped at its time limit, after ${formatSeconds(usage.wallTime)} (limits.wallTime)`,
  cpuTime: ({ usage }) =>
    `the job was stopped at its CPU-time limit, after ${formatSeconds(usage.cpuTime)} (limits.cpuTime)`,
  memory: () => 'the job was stopped at its memory limit (limits.memory)',
};

const RESTORE_LABELS = { added: 'recreated', modified: 'restored', deleted: 'removed' };

export const describeDenial = ({ kind, target, rule, hint }: Denial): string =>
  `${escapeLine(`${kind} denied: ${target} (${rule})`)}\n${escapeLine(hint)}`;

export function describeChanges(changes: Change[], placeholder = ''): string[] {
  const rows = changes.map((change) => [change.kind, change.path + formatFoldedCount(change)]);
  return withPlaceholder(formatTable(rows), placeholder);
}

/** Prints the result of an undo or a rollback. The exit status is 1 if it skipped a directory. */
export async function printRestoredPaths(
  flags: JsonFlag,
  result: Pick<UndoResult, 'changes' | 'skipped'>,
  placeholder?: string,
): Promise<void> {
  const { changes, skipped } = result;
  const lines = formatTable(flattenChangeSummary(changes).map(({ kind, path }) => [RESTORE_LABELS[kind], path]));
  if (changes.omitted > 0) lines.push(`and ${changes.omitted} more`);
  if (skipped.length > 0) process.exitCode = EXIT_NEGATIVE_RESULT;
  await printResult(flags, result, () => (placeholder === undefined ? lines : withPlaceholder(lines, placeholder)));
  for (const path of flags.json ? [] : skipped)
    await printMessage(`skipped ${escapeLine(path)}: its content is no longer retained. Rebuild it`);
}

/** Prints to stderr the denials, notices and limits that the job's output and exit status do not show. */
export async function printDiagnostics(result: RunResult, exitStatus: number): Promise<void> {
  for (const denial of result.denials) await printMessage(describeDenial(denial));
  for (const notice of result.notices ?? []) await printMessage(escapeLine(notice));
  if (result.state === 'lost') await printMessage("the REPL's variables were lost");
  if (result.images) await printMessage(`the result has ${result.images.length} image(s); --json returns PNG data`);
  const limitMessage = LIMIT_MESSAGES[result.outcome]?.(result);
  if (limitMessage) await printMessage(limitMessage, 'red');
  if (result.outcome === 'cancelled' && exitStatus === EXIT_CORDON_FAILURE)
    await printMessage('the daemon cancelled the job', 'red');
}
