import { parseNonEmpty } from '../arguments.ts';
import { addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { EXIT_NEGATIVE_RESULT } from '../exit-status.ts';
import { escapeLine, printJson, printMessage, printResult } from '../output.ts';
import { printPatch } from '../patch.ts';
import { withProgress } from '../progress.ts';
import { describeChanges, describeDenial } from '../report.ts';
import { attachSandbox } from '../requests.ts';

const toPathFilter = (paths: string[]): string[] | undefined => (paths.length > 0 ? paths : undefined);

async function printDiff(id: string, paths: string[], { json }: JsonFlag): Promise<void> {
  const patch = await withProgress('generating the patch', (await attachSandbox(id)).diff(toPathFilter(paths)));
  return json ? printJson({ patch }) : printPatch(patch);
}

async function applyChanges(id: string, paths: string[], flags: JsonFlag & { branch?: string }): Promise<void> {
  const options = { paths: toPathFilter(paths), branch: flags.branch };
  const result = await withProgress('applying', (await attachSandbox(id)).apply(options));
  const { applied, withheld, branch, commit } = result;
  if (withheld.length > 0) process.exitCode = EXIT_NEGATIVE_RESULT;
  await printResult(flags, result, () => describeChanges(applied, 'nothing was applied'));
  if (flags.json) return;
  for (const denial of withheld) await printMessage(describeDenial(denial));
  if (branch && commit) await printMessage(escapeLine(`created branch ${branch} at ${commit}`), 'cyan');
}

export function defineChangeCommands(parent: CliCommand): void {
  addJsonCommand(parent, 'changes <id>', 'list the staged changes')
    .addExamples('cordon sandbox changes $id')
    .action(async (id: string, flags: JsonFlag) => {
      const changes = await withProgress('comparing with the workspace', (await attachSandbox(id)).changes());
      await printResult(flags, { changes }, () => describeChanges(changes, 'nothing is staged'));
    });

  addJsonCommand(parent, 'diff <id> [paths...]', 'show the staged changes as a patch')
    .addExamples('cordon sandbox diff $id', 'cordon sandbox diff $id src > changes.patch')
    .action(printDiff);

  addJsonCommand(parent, 'apply <id> [paths...]', 'write staged changes to the workspace; exits 1 if any were withheld')
    .addExamples(
      'cordon sandbox apply $id',
      'cordon sandbox apply $id src README.md',
      'cordon sandbox apply $id --branch attempt-1',
    )
    .option('-b, --branch <name>', 'create this git branch instead of changing the work tree', parseNonEmpty)
    .action(applyChanges);

  addJsonCommand(parent, 'discard <id> [paths...]', 'discard staged changes')
    .addExamples('cordon sandbox discard $id', 'cordon sandbox discard $id package-lock.json')
    .action(async (id: string, paths: string[], flags: JsonFlag) => {
      const result = await withProgress('discarding', (await attachSandbox(id)).discard(toPathFilter(paths)));
      await printResult(flags, result, () => describeChanges(result.discarded, 'nothing was staged'));
    });
}
