import type { Json } from '../../src/common/protocol/wire.ts';
import { withCallerStack, type Inspect } from './errors.ts';
import { encodeArguments } from './values.ts';

/** Creates the global `tools`. `sendCall` takes the argument as JSON text. */
export function createTools(
  names: string[],
  inspect: Inspect,
  sendCall: (name: string, args: string) => Promise<Json>,
) {
  const callTool = async (name: string, args: unknown): Promise<Json> =>
    withCallerStack(sendCall(name, encodeArguments(args, inspect)));
  return Object.freeze(Object.fromEntries(names.map((name) => [name, (args: unknown) => callTool(name, args)])));
}

export const createToolError = (message: string): Error => Object.assign(new Error(message), { name: 'ToolError' });
