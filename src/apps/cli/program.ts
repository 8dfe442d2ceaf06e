import type { Command } from 'commander';
import { CliCommand } from './command.ts';
import { writeOutput } from './output.ts';

type CommandModule = [names: string[], loadModule: () => Promise<{ defineCommands(program: CliCommand): void }>];

/** Each command module, with the command names that it defines. Only the invoked command's module is loaded. */
const COMMAND_MODULES: Record<string, CommandModule[]> = {
  'Running jobs:': [
    [['run'], () => import('./commands/run.ts')],
    [['eval'], () => import('./commands/eval.ts')],
    [['sandbox'], () => import('./commands/sandbox.ts')],
    [['mcp'], () => import('./commands/mcp.ts')],
    [['cache'], () => import('./commands/cache.ts')],
  ],
  'Reviewing:': [
    [['history', 'diff', 'undo'], () => import('./commands/history.ts')],
    [['console'], () => import('./commands/console.ts')],
    [['approvals'], () => import('./commands/approvals.ts')],
    [['audit'], () => import('./commands/audit.ts')],
    [['profile'], () => import('./commands/profile.ts')],
    [['quarantine'], () => import('./commands/quarantine.ts')],
  ],
  'Access:': [
    [['secret'], () => import('./commands/secret.ts')],
    [['token'], () => import('./commands/token.ts')],
    [['budgets'], () => import('./commands/budgets.ts')],
  ],
  'The daemon:': [
    [['doctor', 'serve', 'status', 'stop', 'reload'], () => import('./commands/daemon.ts')],
    [['health', 'metrics'], () => import('./commands/monitoring.ts')],
  ],
};

/** Builds the command tree: only the command `name` if it exists, otherwise all commands. */
export async function createProgram(name = ''): Promise<Command> {
  const program = new CliCommand('cordon')
    .addExamples(
      'cordon run -- npm test              # confined to this directory, with no network',
      'cordon run --staged -- ./codemod    # stages the changes for review',
      "cordon eval '6 * 7'",
      'cordon doctor                       # probes the backends and runtimes',
    )
    .description('Runs untrusted commands and code, confined by a declared policy.')
    .enablePositionalOptions()
    .exitOverride()
    .configureOutput({
      outputError: () => undefined,
      // Ignores EPIPE: help is often piped to a reader that exits early.
      writeOut: (text) => void writeOutput('stdout', text).catch(() => undefined),
      writeErr: (text) => void writeOutput('stderr', text).catch(() => undefined),
    })
    .configureHelp({ subcommandTerm: (command) => `${command.name()} ${formatArguments(command)}`.trim() });
  for (const [names, loadModule] of Object.values(COMMAND_MODULES).flat()) {
    if (!names.includes(name)) continue;
    (await loadModule()).defineCommands(program);
    return program;
  }
  const { getInstalledVersion } = await import('../../common/installation.ts');
  program.version(getInstalledVersion(), '-V, --version', 'print the version');
  for (const [heading, definitions] of Object.entries(COMMAND_MODULES)) {
    for (const [, loadModule] of definitions) (await loadModule()).defineCommands(program.commandsGroup(heading));
  }
  return program.commandsGroup('Help:').helpCommand(true);
}

/** Returns the usage of `command` without "[options]" and "[command]". */
const formatArguments = (command: Command): string =>
  command.usage().replace('[options]', '').replace('[command]', '').trim();

/** Inserts `list` after a bare command group. A commander default would take a misspelt subcommand as its argument. */
export function insertDefaultSubcommand(args: string[]): string[] {
  const [name = '', ...remainingArgs] = args;
  const hasNoSubcommand = ['approvals', 'budgets'].includes(name) && remainingArgs.every((arg) => arg === '--json');
  return hasNoSubcommand ? [name, 'list', ...remainingArgs] : args;
}

/** Returns the `--help` hint for the deepest command that `args` names. */
export function formatHelpHint(program: Command, args: string[]): string {
  const commandPath = [program];
  for (const arg of args) {
    const subcommand = commandPath.at(-1)?.commands.find((command) => command.name() === arg);
    if (!subcommand) break;
    commandPath.push(subcommand);
  }
  const hint = `See: ${commandPath.map((command) => command.name()).join(' ')} --help`;
  return commandPath.length > 1 ? hint : `${hint}. To confine a program: cordon run -- PROGRAM`;
}
