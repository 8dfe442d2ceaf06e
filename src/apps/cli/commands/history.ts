import { realpathSync } from 'node:fs';
import { basename, dirname, join, resolve } from 'node:path';
import { countChanges } from '../../../common/change-summary.ts';
import { ignoreError } from '../../../common/protocol/refusal.ts';
import type { Params } from '../../../common/protocol/requests.ts';
import type { ChangeSummary, HistoryEntry } from '../../../common/protocol/results.ts';
import { formatCommandLine } from '../../../daemon/monitoring/command-line.ts';
import { createUsageError, parseUnsignedInteger } from '../arguments.ts';
import { addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { withWorkspaceFlag } from '../job-flags.ts';
import { escapeLine, formatTable, printJson, printMessage, withPlaceholder } from '../output.ts';
import { printPatch } from '../patch.ts';
import { withProgress } from '../progress.ts';
import { printRestoredPaths } from '../report.ts';
import { callDaemon } from '../requests.ts';

interface HistoryFlags extends JsonFlag {
  workspace?: string;
  limit?: number;
  force?: boolean;
}

/** A run id or a prefix of one. As in git, a prefix has at least four hexadecimal digits. */
const RUN_ID_PATTERN = /^[\da-f]{4}[\da-f-]*$/;
const MAX_DESCRIPTION_LENGTH = 100;
const OPERANDS_HELP = `
"run" is an id from "cordon history", or a unique prefix of one. Default: the
latest entry that is not undone, and is not an undo or a rollback. Paths are
relative to the current directory. Put "--" before one that resembles an id.`;

const abbreviateRunId = (runId: string): string => runId.slice(0, 8);
const getWorkspace = ({ workspace = '.' }: HistoryFlags): string => resolve(workspace);

/** Returns the number of operands that precede the paths. */
function countRunOperands({ args: operands, parent }: CliCommand): number {
  // commander removes "--" from a command's own arguments, but not from its parent's.
  const rawArgs = parent?.args ?? [];
  if (!rawArgs.includes('--')) return RUN_ID_PATTERN.test(operands[0] ?? '') ? 1 : 0;
  return operands.length - (rawArgs.length - rawArgs.indexOf('--') - 1);
}

/** Resolves the symlinks among the existing directories of `path`, since the history has real paths. */
const resolveParent = (path: string): string =>
  path === '/'
    ? path
    : join(ignoreError(() => realpathSync(dirname(path))) ?? resolveParent(dirname(path)), basename(path));

/** Converts the operands `[RUN] [--] [PATH...]` to request parameters. */
function parseSelection(command: CliCommand): Params<'workspace.diff'> {
  const runCount = countRunOperands(command);
  if (runCount > 1) throw createUsageError(`expected at most one run id before "--", got ${runCount} arguments`);
  // An unset shell variable must not select the whole current directory.
  if (command.args.includes('')) throw createUsageError('expected a run id or a path, got an empty string');
  const paths = command.args.slice(runCount).map((path) => resolveParent(resolve(path)));
  return {
    workspace: getWorkspace(command.opts()),
    runId: runCount === 1 ? command.args[0] : undefined,
    paths: paths.length > 0 ? paths : undefined,
  };
}

/** The daemon does not report the kinds of omitted paths, so a truncated summary shows only its total. */
function formatChangeCounts(changes: ChangeSummary): string {
  if (changes.omitted > 0) return `${countChanges(changes)} paths`;
  return `+${changes.added.length} ~${changes.modified.length} -${changes.deleted.length}`;
}

function describeEntries({ entries }: { entries: HistoryEntry[] }): string[] {
  const rows = entries.map(({ runId, time, kind, undone, changes, description }) => [
    abbreviateRunId(runId),
    time,
    undone ? `${kind} (undone)` : kind,
    formatChangeCounts(changes),
    description.length > MAX_DESCRIPTION_LENGTH ? `${description.slice(0, MAX_DESCRIPTION_LENGTH)}…` : description,
  ]);
  const table = formatTable(rows, ['RUN', 'TIME', 'KIND', 'CHANGES', 'DESCRIPTION']);
  return withPlaceholder(table, 'this workspace has no history; --workspace selects another');
}

async function printDiff(command: CliCommand): Promise<void> {
  const result = await withProgress('generating the patch', callDaemon('workspace.diff', parseSelection(command)));
  return command.opts<HistoryFlags>().json ? printJson(result) : printPatch(result.patch);
}

async function undoChanges(command: CliCommand): Promise<void> {
  const { json, workspace, force } = command.opts<HistoryFlags>();
  const result = await withProgress('undoing', callDaemon('workspace.undo', { ...parseSelection(command), force }));
  await printRestoredPaths({ json }, result);
  if (json) return;
  for (const path of result.quarantined) {
    const discardCommand = formatCommandLine({ argv: ['cordon', 'quarantine', 'discard', path] });
    await printMessage(`jobs still see a quarantined change. To remove it: ${escapeLine(discardCommand)}`);
  }
  const undoneId = abbreviateRunId(result.undone);
  if (result.runId === null) return printMessage(`undoing ${undoneId} changed nothing`, 'cyan');
  const workspaceArgs = workspace === undefined ? [] : ['--workspace', workspace];
  const redoCommand = formatCommandLine({ argv: ['cordon', 'undo', ...workspaceArgs, abbreviateRunId(result.runId)] });
  return printMessage(`undid ${undoneId}. To undo this: ${escapeLine(redoCommand)}`, 'cyan');
}

export function defineCommands(program: CliCommand): void {
  addJsonCommand(program, 'history', 'list the jobs that changed the workspace, newest first')
    .addExamples('cordon history', 'cordon history --workspace ~/project --limit 5')
    .addFlags(withWorkspaceFlag)
    .option('-n, --limit <count>', 'the maximum number of entries, 1 to 1000 (default: 100)', parseUnsignedInteger)
    .setResultAction(
      (flags: HistoryFlags) => callDaemon('workspace.history', { workspace: getWorkspace(flags), limit: flags.limit }),
      describeEntries,
    );

  addJsonCommand(program, 'diff [run] [paths...]', "show a job's changes as a patch")
    .addHelpText('after', OPERANDS_HELP)
    .addExamples('cordon diff', 'cordon diff 3f9c2a71 src', 'cordon diff -- package.json')
    .addFlags(withWorkspaceFlag)
    .action((_run, _paths, _flags, command: CliCommand) => printDiff(command));

  addJsonCommand(program, 'undo [run] [paths...]', 'restore what a job changed; exits 1 if a directory was skipped')
    .addHelpText('after', OPERANDS_HELP)
    .addExamples('cordon undo', 'cordon undo 3f9c2a71', 'cordon undo -- package.json')
    .option('--force', 'also overwrite the paths that have changed since; undo the undo to get them back')
    .addFlags(withWorkspaceFlag)
    .action((_run, _paths, _flags, command: CliCommand) => undoChanges(command));
}
