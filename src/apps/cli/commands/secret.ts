import { createInterface } from 'node:readline';
import { isatty } from 'node:tty';
import type { Results } from '../../../common/protocol/responses.ts';
import { createUsageError } from '../arguments.ts';
import { addCommand, addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { getSignalStatus } from '../exit-status.ts';
import { readInput } from '../input.ts';
import { printResult, escapeLine, withPlaceholder, formatTable, writeOutput } from '../output.ts';
import { callDaemon } from '../requests.ts';

/** Reads a line from the terminal without echo. Returns undefined after Ctrl-C or Ctrl-D. */
async function promptWithoutEcho(prompt: string): Promise<string | undefined> {
  const reader = createInterface({ input: process.stdin, terminal: true, historySize: 0 });
  const lines: string[] = [];
  // A paste arrives in one chunk, so all of its lines are read before the reader closes.
  reader.on('line', (line) => lines.push(line) === 1 && setImmediate(() => reader.close()));
  const closePromise = new Promise((resolve) => reader.on('close', resolve));
  await writeOutput('stderr', prompt);
  await closePromise;
  await writeOutput('stderr', '\n');
  if (lines.length > 1 || (lines.length === 1 && reader.line)) {
    throw createUsageError('the terminal accepts 1 line: read a multi-line secret value from a file or a pipe');
  }
  return lines[0];
}

async function setSecret(name: string, flags: JsonFlag, command: CliCommand): Promise<void> {
  if (command.args.length > 1)
    throw createUsageError('pass the value on standard input: other users can read arguments');
  const value = isatty(0)
    ? await promptWithoutEcho(`Value of ${escapeLine(name)}: `)
    : (await readInput(`the value of ${name}`)).replace(/\r?\n$/, '');
  if (value === '') throw createUsageError(`the value of ${name} is empty`);
  const describeResult = (): string[] => withPlaceholder([], `stored ${escapeLine(name)}`);
  if (value === undefined) process.exitCode = getSignalStatus('SIGINT');
  else await printResult(flags, await callDaemon('secret.set', { name, value }), describeResult);
}

function describeSecrets({ secrets }: Results['secret.list']): string[] {
  const rows = secrets.map(({ name, updated }) => [name, updated]);
  return withPlaceholder(formatTable(rows, ['NAME', 'UPDATED']), 'no secrets are stored');
}

export function defineCommands(program: CliCommand): void {
  const parent = addCommand(program, 'secret', 'manage secrets that jobs can use but not read');
  parent.addExamples('cordon secret set API_TOKEN', 'cordon secret list');

  addJsonCommand(parent, 'set <name>', 'store a value from standard input, without its trailing newline')
    .addExamples(
      'cordon secret set API_TOKEN              # prompts, with no echo',
      'cordon secret set API_TOKEN < token.txt',
    )
    .allowExcessArguments()
    .action(setSecret);

  addJsonCommand(parent, 'list', 'list the names')
    .addExamples('cordon secret list')
    .setResultAction(() => callDaemon('secret.list', {}), describeSecrets);

  addJsonCommand(parent, 'rm <name>', 'remove a secret')
    .addExamples('cordon secret rm API_TOKEN')
    .setResultAction((name: string) => callDaemon('secret.remove', { name }));
}
