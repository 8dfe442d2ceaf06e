import { inspect as nodeInspect } from 'node:util';
import { runInThisContext } from 'node:vm';
import type { Evaluation } from '../../src/common/guest-messages.ts';
import type { Channel, EvaluationOutcome } from '../javascript/channel.ts';
import { compileProgram, LINE_OFFSET } from '../javascript/compile.ts';
import { cleanStack, describeError } from '../javascript/errors.ts';
import { createScope, defineGlobal, type Platform, type Program } from '../javascript/scope.ts';
import { createTools } from '../javascript/tools.ts';
import { INSPECT_OPTIONS, renderValue } from '../javascript/values.ts';
import { createModuleLoader } from './process-state.ts';

const GUEST_FILE = `${import.meta.dirname}/node.cjs`;

const inspectValue = (value: unknown): string => cleanStack(nodeInspect(value, INSPECT_OPTIONS), GUEST_FILE);

export const createErrorOutcome = (thrownValue: unknown): EvaluationOutcome => ({
  type: 'threw',
  error: describeError(thrownValue, inspectValue, GUEST_FILE),
});

export function defineRequestGlobals({ input, tools }: Evaluation, channel: Channel): void {
  defineGlobal('input', input);
  defineGlobal('tools', createTools(tools, inspectValue, channel.callTool.bind(channel)));
}

/** Compiles and runs `code`. Returns an error as a `threw` outcome, and never rejects. */
export async function evaluateCode(
  { code, isRepl, cwd }: Pick<Evaluation, 'code' | 'isRepl' | 'cwd'>,
  filename: string,
  runContinuation: Platform['runContinuation'],
): Promise<EvaluationOutcome> {
  try {
    const program = runInThisContext(compileProgram(code, filename, isRepl), {
      filename,
      lineOffset: LINE_OFFSET,
    }) as Program;
    const valuePromise = Promise.resolve().then(program(createScope({ ...createModuleLoader(cwd), runContinuation })));
    // The program is neither called nor awaited directly, so that the job's stack traces contain no guest frame.
    const value = await new Promise((resolve, reject) => void valuePromise.then((result) => resolve(result), reject));
    return { type: 'exited', value: renderValue(value, inspectValue) };
  } catch (error) {
    return createErrorOutcome(error);
  }
}
