import { Command } from 'commander';
import { type JsonFlag, printResult } from './output.ts';

export type { JsonFlag };

export class CliCommand extends Command {
  override createCommand(name?: string): CliCommand {
    return new CliCommand(name);
  }

  addExamples(...examples: string[]): this {
    return this.addHelpText('after', ['\nExamples:', ...examples].join('\n  '));
  }

  /** Adds groups of options that several commands share. */
  addFlags(...flagGroups: ((command: Command) => Command)[]): this {
    for (const addGroup of flagGroups) addGroup(this);
    return this;
  }

  /** Like `action`, and passes the result of `handler` to `printResult`. */
  setResultAction<Result>(handler: (...args: never[]) => Promise<Result>, format?: (result: Result) => string[]): this {
    return this.action(async (...args) => printResult(this.opts(), await handler(...(args as never[])), format));
  }
}

/** Adds a command without a `--json` option. */
export const addCommand = (parent: CliCommand, usage: string, description: string): CliCommand =>
  parent.command(usage).description(description);

/** Adds a command with a `--json` option. */
export const addJsonCommand = (parent: CliCommand, usage: string, description: string): CliCommand =>
  addCommand(parent, usage, description).option('--json', 'print JSON');
