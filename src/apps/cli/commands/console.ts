import { createInterface } from 'node:readline';
import { isatty } from 'node:tty';
import { parsePort } from '../arguments.ts';
import { addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { importBundle } from '../import-bundle.ts';
import { isInForeground } from '../input.ts';
import { printResult, printMessage } from '../output.ts';

async function serveConsole(flags: JsonFlag & { port?: number; metrics?: boolean }): Promise<void> {
  const { startConsole } = await importBundle<typeof import('../../console/server.ts')>('apps/console/server');
  const server = await startConsole(flags);
  const stopPromise = new Promise((resolve) => process.on('SIGINT', resolve).on('SIGTERM', resolve));
  const printLoginUrl = (): Promise<void> =>
    printResult(flags, { url: server.createLoginUrl(), port: server.port }, ({ url }) => [url]);
  const printNewLink = (): void => void printLoginUrl().catch(() => undefined);
  const isInteractive = isatty(0) && isInForeground();
  process.on('SIGUSR2', printNewLink);
  if (isInteractive) createInterface({ input: process.stdin }).on('line', printNewLink);
  if (!flags.json) {
    const hint = isInteractive ? 'Enter prints a new link; Ctrl-C exits.' : `New link: kill -USR2 ${process.pid}`;
    await printMessage(`open this link in a browser. It is single-use, and expires in 15 minutes. ${hint}`, 'cyan');
  }
  await printLoginUrl();
  await stopPromise;
}

export function defineCommands(program: CliCommand): void {
  addJsonCommand(program, 'console', 'watch jobs, decide approvals and search the audit log in a browser')
    .addExamples('cordon console', 'cordon console --port 9464 --metrics')
    .option('--port <port>', 'the port to listen on at 127.0.0.1 (default: a free port)', parsePort)
    .option('--metrics', 'also serve /metrics for Prometheus, with no token')
    .action(serveConsole);
}
