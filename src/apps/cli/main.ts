import { type Command, CommanderError } from 'commander';
import { getErrorCode, getErrorMessage, Refusal } from '../../common/protocol/refusal.ts';
import { assertUtf8Arguments, createUsageError } from './arguments.ts';
import { EXIT_CORDON_FAILURE, getSignalStatus } from './exit-status.ts';
import { printJson, printMessage } from './output.ts';
import { createProgram, formatHelpHint, insertDefaultSubcommand } from './program.ts';

/** Prints `error` and returns the exit status. `helpHint` is appended to a usage error. */
async function printError(error: unknown, isJson: boolean, helpHint?: string): Promise<number> {
  if (getErrorCode(error) === 'EPIPE') return getSignalStatus('SIGPIPE');
  if (error instanceof CommanderError) {
    if (error.exitCode === 0) return 0;
    if (error.code === 'commander.help') return EXIT_CORDON_FAILURE;
    const message = error.message.replace(/^error: /, '');
    return printError(createUsageError(isJson || !helpHint ? message : `${message}\n${helpHint}`), isJson);
  }
  const details = error instanceof Refusal ? error.details : {};
  const message = getErrorMessage(error);
  const printText = (): Promise<void> => printMessage(message, 'red');
  if (isJson)
    await printJson({ error: { ...details, code: getErrorCode(error) ?? 'FAILED', message } }).catch(printText);
  else await printText();
  return EXIT_CORDON_FAILURE;
}

async function main(args: string[]): Promise<void> {
  // Detects `--json` for errors that occur before the arguments are parsed.
  let isJson = args.slice(0, args.includes('--') ? args.indexOf('--') : undefined).includes('--json');
  let program: Command | undefined, activeCommand: Command | undefined;
  try {
    assertUtf8Arguments(args);
    program = await createProgram(args[0]);
    await program
      .hook('preAction', (_, command) => void (activeCommand = command))
      .parseAsync(insertDefaultSubcommand(args), { from: 'user' });
  } catch (error) {
    if (activeCommand) isJson = activeCommand.opts().json === true;
    process.exitCode = await printError(error, isJson, program && formatHelpHint(program, args));
  }
  // Every write has been awaited. An open standard input must not keep the process alive.
  if (activeCommand) process.exit();
}

// Cordon's use of an experimental API, such as zlib's ZIP reader, is not something that a user can act on.
const warningListeners = process.listeners('warning');
process.removeAllListeners('warning').on('warning', (warning) => {
  if (warning.name !== 'ExperimentalWarning') for (const listener of warningListeners) listener(warning);
});

void main(process.argv.slice(2));
