import type { ProcessInfo } from '../../../common/protocol/results.ts';
import { parseOptionsAfterId, parseUnsignedInteger } from '../arguments.ts';
import { addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { getExitStatus, EXIT_LIMIT_REACHED, EXIT_NEGATIVE_RESULT } from '../exit-status.ts';
import { getCommandParams, getJobParams, type JobFlags, withCommandFlags } from '../job-flags.ts';
import { createOutputFilter, formatTable, printMessage, printResult, withPlaceholder, writeOutput } from '../output.ts';
import { JOB_PENDING_LABEL, withProgress } from '../progress.ts';
import { printDiagnostics } from '../report.ts';
import { attachSandbox, callDaemon } from '../requests.ts';

interface LogsFlags extends JsonFlag {
  stderr?: boolean;
  follow?: boolean;
  offset?: number;
}

async function startProcess(id: string, args: string[], _: unknown, command: CliCommand): Promise<void> {
  const argv = parseOptionsAfterId(command, args);
  const flags = command.opts<JobFlags & { shell?: string; pty?: boolean }>();
  const options = { ...getCommandParams(argv, flags.shell), ...getJobParams(flags), pty: flags.pty };
  const startedProcess = await withProgress(JOB_PENDING_LABEL, (await attachSandbox(id)).start(options));
  await printResult(flags, { process: startedProcess.id }, () => [startedProcess.id]);
}

function describeProcesses({ processes }: { processes: ProcessInfo[] }): string[] {
  const rows = processes.map(({ process, argv, result }) => {
    const state = result ? `${result.outcome} ${result.exitCode ?? result.signal ?? ''}`.trim() : 'running';
    return [process, state, argv.join(' ')];
  });
  return withPlaceholder(formatTable(rows, ['PROCESS', 'STATE', 'COMMAND']), 'the sandbox has no background processes');
}

async function printLogs(id: string, processId: string, flags: LogsFlags): Promise<void> {
  const { json, stderr, follow } = flags;
  let offset = flags.offset ?? 0;
  const backgroundProcess = (await attachSandbox(id)).process(processId);
  const options = { stream: stderr ? 'stderr' : 'stdout', encoding: json ? 'utf8' : 'base64', offset } as const;
  const filterOutput = createOutputFilter('stdout');
  for await (const slice of follow ? backgroundProcess.follow(options) : [await backgroundProcess.read(options)]) {
    if (!json && slice.offset > offset)
      await printMessage(`${slice.offset - offset} bytes of older output were dropped`);
    if (json) await printResult(flags, slice);
    else await writeOutput('stdout', filterOutput(Buffer.from(slice.data, 'base64')));
    offset = slice.next;
  }
}

async function waitForProcess(id: string, processId: string, flags: JsonFlag & { timeout?: string }): Promise<void> {
  const pendingInfo = (await attachSandbox(id)).process(processId).wait({ timeout: flags.timeout });
  const info = await withProgress('waiting for the process to exit', pendingInfo);
  const exitStatus = info.result ? getExitStatus(info.result) : EXIT_LIMIT_REACHED;
  if (flags.json) await printResult(flags, info);
  else await (info.result ? printDiagnostics(info.result, exitStatus) : printMessage('the process is still running'));
  process.exitCode = exitStatus;
}

export function defineProcessCommands(parent: CliCommand): void {
  addJsonCommand(parent, 'start <id> [argv...]', 'start a background process and print its id')
    .addExamples('server=$(cordon sandbox start $id -- npm run dev)')
    .addFlags(withCommandFlags)
    .option('--pty', 'allocate a pseudo-terminal')
    .action(startProcess);

  addJsonCommand(parent, 'ps <id>', 'list the background processes')
    .addExamples('cordon sandbox ps $id')
    .setResultAction((sandbox: string) => callDaemon('process.list', { sandbox }), describeProcesses);

  addJsonCommand(parent, 'logs <id> <process>', "print a process's output")
    .addExamples('cordon sandbox logs $id $server --follow')
    .option('--stderr', 'print its standard error instead')
    .option('-f, --follow', 'print new output until the process exits')
    .option('--offset <bytes>', 'the byte offset to start at', parseUnsignedInteger)
    .action(printLogs);

  addJsonCommand(parent, 'send <id> <process>', 'copy standard input to a process; exits 1 if its input is closed')
    .addExamples('echo quit | cordon sandbox send $id $server --end')
    .option('--end', 'then close the standard input of the process')
    .setResultAction(async (id: string, processId: string, flags: { end?: boolean }) => {
      const backgroundProcess = (await attachSandbox(id)).process(processId);
      const isOpen = await backgroundProcess.write(process.stdin);
      if (flags.end) await backgroundProcess.end();
      if (!isOpen) process.exitCode = EXIT_NEGATIVE_RESULT;
      return { open: isOpen };
    });

  addJsonCommand(parent, 'resize <id> <process>', "resize a process's terminal")
    .addExamples('cordon sandbox resize $id $server 120 40')
    .argument('<cols>', 'columns', parseUnsignedInteger)
    .argument('<rows>', 'rows', parseUnsignedInteger)
    .setResultAction((sandbox: string, processId: string, cols: number, rows: number) =>
      callDaemon('process.resize', { sandbox, process: processId, cols, rows }),
    );

  addJsonCommand(parent, 'kill <id> <process>', 'send a process a signal')
    .addExamples('cordon sandbox kill $id $server --signal INT')
    .option('-s, --signal <name>', 'the signal, such as INT or SIGKILL', 'TERM')
    .setResultAction((sandbox: string, processId: string, flags: { signal: string }) => {
      const signal = flags.signal.toUpperCase().replace(/^(SIG)?/, 'SIG') as NodeJS.Signals;
      return callDaemon('process.signal', { sandbox, process: processId, signal });
    });

  addJsonCommand(parent, 'wait <id> <process>', 'wait for a process to exit, and exit with its status')
    .addExamples('cordon sandbox wait $id $server --timeout 30s')
    .option('-t, --timeout <time>', 'exit with status 124 after this duration')
    .action(waitForProcess);
}
