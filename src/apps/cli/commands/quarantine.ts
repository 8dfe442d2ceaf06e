import { resolve } from 'node:path';
import { connect } from '../../../client/cordon.ts';
import type { Results } from '../../../common/protocol/responses.ts';
import { createUsageError } from '../arguments.ts';
import { addCommand, addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { escapeLine, formatTable, printResult, withPlaceholder } from '../output.ts';
import { callDaemon } from '../requests.ts';

const ENTRY_ID_PATTERN = /^[\da-f]{12}$/;
const RESULT_LABELS = { restore: 'restored', discard: 'discarded' };

/** Restores or discards `target`: an entry id, or a path that selects every entry at or beneath it. */
async function applyEntryAction(action: 'restore' | 'discard', target: string, flags: JsonFlag): Promise<void> {
  // An unset shell variable must not select the whole current directory.
  if (target === '') throw createUsageError('expected an entry id or a path, got an empty string');
  const cordon = await connect();
  const directory = resolve(target);
  const { entries } = ENTRY_ID_PATTERN.test(target) ? { entries: [] } : await cordon.call('quarantine.list', {});
  const selectedIds = entries
    .filter(({ path, rule }) => `${path}/`.startsWith(`${directory}/`) && !rule.startsWith('replaced by'))
    .map(({ entry }) => entry);
  for (const entry of selectedIds.length > 0 ? selectedIds : [target]) {
    const result = await cordon.call(`quarantine.${action}`, { entry });
    await printResult(flags, result, ({ path }) => [`${RESULT_LABELS[action]} ${escapeLine(path)}`]);
  }
}

function describeEntries({ entries, damaged: corruptEntries = [] }: Results['quarantine.list']): string[] {
  const rows = entries.map(({ entry, time, rule, change, path, file }) => [entry, time, rule, change, path, file]);
  const placeholder = corruptEntries.length > 0 ? 'the quarantine has no readable entry' : 'the quarantine is empty';
  return [
    ...withPlaceholder(formatTable(rows, ['ENTRY', 'TIME', 'RULE', 'CHANGE', 'PATH', 'CONTENT']), placeholder),
    ...corruptEntries.map(({ entry, message }) => escapeLine(`${entry} is corrupt: ${message}`)),
  ];
}

export function defineCommands(program: CliCommand): void {
  const parent = addCommand(program, 'quarantine', 'manage quarantined changes to protected files');
  parent.addExamples('cordon quarantine list', 'cordon quarantine restore $entry');

  addJsonCommand(parent, 'list', 'list the changes, each with the path of its content')
    .addExamples('cordon quarantine list')
    .setResultAction(() => callDaemon('quarantine.list', {}), describeEntries);

  addJsonCommand(parent, 'restore <entry|path>', 'apply a change to the host, whose programs may then run the file')
    .addExamples('cordon quarantine restore $entry', 'cordon quarantine restore .husky')
    .action((target: string, flags: JsonFlag) => applyEntryAction('restore', target, flags));

  addJsonCommand(parent, 'discard <entry|path>', "delete a change, so that jobs read the host's file again")
    .addExamples('cordon quarantine discard $entry')
    .action((target: string, flags: JsonFlag) => applyEntryAction('discard', target, flags));
}
