import type * as Mcp from '../../../client/integrations/mcp/serve.ts';
import { parseNonEmpty, parseUnsignedInteger } from '../arguments.ts';
import { addCommand, type CliCommand } from '../command.ts';
import { importBundle } from '../import-bundle.ts';
import { type ConfinementFlags, getConfinementParams, withConfinementFlags } from '../job-flags.ts';
import { printMessage } from '../output.ts';

interface McpFlags extends ConfinementFlags {
  staged?: boolean;
  allowApply?: boolean;
  declaredOnly?: boolean;
  task?: string;
  maxLength?: number;
}

async function startMcpServer(flags: McpFlags): Promise<void> {
  const { serveMcp } = await importBundle<typeof Mcp>('client/integrations/mcp/serve');
  const { staged, allowApply, declaredOnly, task, maxLength } = flags;
  const confinement = getConfinementParams(flags, !declaredOnly);
  const writes = staged ? 'staged' : 'live';
  await serveMcp({ ...confinement, writes, allowApply, declaredOnly, task, maxLength }, printMessage);
}

export function defineCommands(program: CliCommand): void {
  addCommand(program, 'mcp', 'serve a sandbox to an MCP client over standard input and output')
    .addExamples('cordon mcp --workspace ~/project', 'cordon mcp --workspace ~/project --policy packages --staged')
    .addFlags(withConfinementFlags)
    .option('--staged', 'stage changes to the workspace for review')
    .option('--allow-apply', 'let the model apply its own staged changes')
    .option('--declared-only', "offer only the daemon's declared tools")
    .option('--task <name>', 'a named budget to charge every job to', parseNonEmpty)
    .option('--max-length <characters>', 'the maximum length of a result (default: 20000)', parseUnsignedInteger)
    .action(startMcpServer);
}
