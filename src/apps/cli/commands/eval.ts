import { isatty } from 'node:tty';
import { type Command, Option } from 'commander';
import { connect } from '../../../client/cordon.ts';
import type { JobError, RuntimeName } from '../../../common/protocol/results.ts';
import type { Json } from '../../../common/protocol/wire.ts';
import { parseJsonValue } from '../arguments.ts';
import { addJsonCommand, type CliCommand } from '../command.ts';
import { readInput } from '../input.ts';
import { getJobParams, getTargetParams, type JobFlags, withJobFlags, withTargetFlags } from '../job-flags.ts';
import { escapeText, printLines, printJson, toJson, writeOutput } from '../output.ts';
import { printDiagnostics } from '../report.ts';
import { runAttached } from '../run-attached.ts';

export interface EvalFlags extends JobFlags {
  runtime: RuntimeName;
  input?: { value: Json };
  repl?: string | false;
}

const RUNTIME_NAMES: RuntimeName[] = ['isolate', 'node', 'python'];

export const withEvalFlags = (command: Command): Command =>
  withJobFlags(command)
    .addOption(new Option('-r, --runtime <name>', 'the runtime for the code').choices(RUNTIME_NAMES).default('isolate'))
    .option('--input <json>', 'the value of the global "input"', parseJsonValue)
    .option('--repl <name>', 'in a sandbox, the REPL that stores the variables (default: main)')
    .option('--no-repl', 'in a sandbox, run the code without a REPL');

function describeError({ name, message, stack }: JobError): string {
  const text = stack.includes(message) && stack.includes(name) ? stack : `${name}: ${message}\n${stack}`;
  return `${escapeText(text.trimEnd())}\n`;
}

function describeValue(value: Json): string {
  if (typeof value !== 'string') return toJson(value, isatty(1) ? 2 : undefined);
  return isatty(1) ? escapeText(value) : value;
}

export async function evaluateCode(source: string, flags: EvalFlags): Promise<void> {
  const { json, runtime, input, repl } = flags;
  const code = source === '-' ? await readInput('the code') : source;
  const jobParams = { ...getTargetParams(flags, runtime !== 'isolate'), ...getJobParams(flags) };
  const request = { ...jobParams, code, runtime, repl, input: input?.value };
  const { result, exitStatus } = await runAttached(await connect(), request, { json, stdin: false, pty: false });
  process.exitCode = exitStatus;
  if (json) return printJson(result);
  if (result.value !== null) await printLines([describeValue(result.value)]);
  if (result.error) await writeOutput('stderr', describeError(result.error));
  await printDiagnostics(result, exitStatus);
}

export function defineCommands(program: CliCommand): void {
  addJsonCommand(program, 'eval <code>', 'evaluate code and print its value; "-" reads standard input')
    .addExamples(
      "cordon eval '[1, 2, 3].map((n) => n * 2)'",
      `cordon eval --input '{"n": 20}' 'input.n + 1'`,
      'cordon eval --runtime python - < analysis.py',
    )
    .addFlags(withTargetFlags, withEvalFlags)
    .action(evaluateCode);
}
