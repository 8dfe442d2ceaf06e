import { connect } from '../../../client/cordon.ts';
import type { SandboxInfo } from '../../../common/protocol/results.ts';
import { parseOptionsAfterId, parsePort } from '../arguments.ts';
import { addCommand, addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { type ConfinementFlags, getConfinementParams, withConfinementFlags } from '../job-flags.ts';
import { printResult, withPlaceholder, formatTable } from '../output.ts';
import { withProgress } from '../progress.ts';
import { callDaemon } from '../requests.ts';
import { type EvalFlags, evaluateCode, withEvalFlags } from './eval.ts';
import { runCommand, type RunFlags, withRunFlags } from './run.ts';
import { defineChangeCommands } from './sandbox-changes.ts';
import { defineCheckpointCommands } from './sandbox-checkpoints.ts';
import { defineFileCommands } from './sandbox-files.ts';
import { defineProcessCommands } from './sandbox-processes.ts';

interface OpenFlags extends JsonFlag, ConfinementFlags {
  staged?: boolean;
  memory?: string;
  idleTimeout?: string;
}

async function openSandbox(flags: OpenFlags): Promise<void> {
  const { staged, memory, idleTimeout } = flags;
  const limits = memory === undefined ? undefined : { memory };
  const writes = staged ? 'staged' : 'live';
  const pendingSandbox = (await connect()).open({ ...getConfinementParams(flags), limits, idleTimeout, writes });
  const { id } = await withProgress('opening the sandbox, or waiting for approval', pendingSandbox);
  await printResult(flags, { sandbox: id }, () => [id]);
}

function describeSandboxes({ sandboxes }: { sandboxes: SandboxInfo[] }): string[] {
  const rows = sandboxes.map(({ sandbox, state, writes, opened, ports, workspace }) => {
    const portMappings = ports.map(({ port, hostPort }) => `${hostPort}->${port}`).join(',');
    return [sandbox, state, writes, opened, portMappings || '-', workspace ?? '-'];
  });
  const table = formatTable(rows, ['SANDBOX', 'STATE', 'WRITES', 'OPENED', 'PORTS', 'WORKSPACE']);
  return withPlaceholder(table, 'no sandbox is open');
}

function defineLifecycleCommands(parent: CliCommand): void {
  addJsonCommand(parent, 'open', 'open a sandbox and print its id')
    .addExamples('id=$(cordon sandbox open)', 'cordon sandbox open --staged --idle-timeout 10m')
    .addFlags(withConfinementFlags)
    .option('--staged', 'stage changes to the workspace for review')
    .option('-m, --memory <size>', 'memory limit over the whole sandbox')
    .option('--idle-timeout <time>', 'close the sandbox after it is idle for this duration')
    .action(openSandbox);

  addJsonCommand(parent, 'list', 'list open sandboxes, and closed ones with staged changes')
    .addExamples('cordon sandbox list')
    .setResultAction(() => callDaemon('sandbox.list', {}), describeSandboxes);

  addJsonCommand(parent, 'close <id>', 'terminate all processes; staged changes persist')
    .addExamples('cordon sandbox close $id')
    .setResultAction((sandbox: string) =>
      withProgress('closing the sandbox', callDaemon('sandbox.close', { sandbox })),
    );

  addJsonCommand(parent, 'run <id> [argv...]', 'run a command in the sandbox')
    .addExamples('cordon sandbox run $id -- npm test', "cordon sandbox run $id -c 'make && ./a.out'")
    .addFlags(withRunFlags)
    .action((sandbox: string, args: string[], _: unknown, command: CliCommand) =>
      runCommand(parseOptionsAfterId(command, args), { ...command.opts<RunFlags>(), sandbox }),
    );

  addJsonCommand(parent, 'eval <id> <code>', 'evaluate code in the sandbox; variables persist between calls')
    .addExamples("cordon sandbox eval $id 'const n = 20'", "cordon sandbox eval $id 'n + 1'")
    .addFlags(withEvalFlags)
    .action((sandbox: string, code: string, flags: EvalFlags) => evaluateCode(code, { ...flags, sandbox }));
}

function definePortCommands(parent: CliCommand): void {
  addJsonCommand(parent, 'expose <id>', 'forward a host loopback port to the sandbox, and print the address')
    .addExamples('cordon sandbox expose $id 3000')
    .argument('<port>', "a port in the policy's network.expose", parsePort)
    .option('--host-port <port>', 'the port on the host (default: a free port)', parsePort)
    .action(async (sandbox: string, port: number, flags: JsonFlag & { hostPort?: number }) => {
      const address = await callDaemon('ports.expose', { sandbox, port, hostPort: flags.hostPort });
      await printResult(flags, address, ({ host, hostPort }) => [`${host}:${hostPort}`]);
    });

  addJsonCommand(parent, 'unexpose <id>', 'close an exposed port')
    .addExamples('cordon sandbox unexpose $id 3000')
    .argument('<port>', 'the port in the sandbox', parsePort)
    .setResultAction((sandbox: string, port: number) => callDaemon('ports.close', { sandbox, port }));
}

export function defineCommands(program: CliCommand): void {
  const parent = addCommand(program, 'sandbox', 'manage persistent sandboxes').addExamples(
    'id=$(cordon sandbox open --staged)',
    'cordon sandbox run $id -- npm run fix',
    'cordon sandbox diff $id',
    'cordon sandbox apply $id src',
    'cordon sandbox close $id',
  );
  defineLifecycleCommands(parent.commandsGroup('Sandboxes:'));
  defineChangeCommands(parent.commandsGroup('Staged changes:'));
  defineCheckpointCommands(parent.commandsGroup('Checkpoints and forks:'));
  defineProcessCommands(parent.commandsGroup('Background processes:'));
  defineFileCommands(parent.commandsGroup('Files:'));
  definePortCommands(parent.commandsGroup('Ports:'));
}
