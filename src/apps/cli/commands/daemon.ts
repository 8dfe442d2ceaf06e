import { existsSync } from 'node:fs';
import { resolve } from 'node:path';
import { connect, type Cordon } from '../../../client/cordon.ts';
import { dialDaemon, sendHello } from '../../../client/dial.ts';
import { resolveDaemonPaths } from '../../../common/daemon-paths.ts';
import { getInstalledBuild, getInstalledVersion } from '../../../common/installation.ts';
import { getErrorCode, getErrorMessage } from '../../../common/protocol/refusal.ts';
import type { Availability, Doctor, Status } from '../../../common/protocol/results.ts';
import { parseNonEmpty } from '../arguments.ts';
import { addCommand, addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { EXIT_CORDON_FAILURE, EXIT_NOT_RUNNING } from '../exit-status.ts';
import { importBundle } from '../import-bundle.ts';
import { colourText, escapeLine, escapeText, formatTable, printMessage, printResult } from '../output.ts';
import { withProgress } from '../progress.ts';

const NAME_WIDTH = 12;

async function warnOnBuildMismatch(cordon: Cordon): Promise<void> {
  const { daemon, build } = await cordon.call('version', {});
  if (daemon === getInstalledVersion() && build === getInstalledBuild()) return;
  await printMessage(
    `the daemon (${daemon}) is a different build from this command. After "cordon stop", the next job starts this build.`,
  );
}

function describeComponent(component: { name: string } & Availability): string {
  const status = component.available ? colourText('green', 'yes') : colourText('red', 'no ');
  const details = component.available
    ? [component.version, ...component.notes]
    : [component.cause, `Fix: ${component.fix}`];
  const text = escapeText(details.join('\n')).replaceAll('\n', `\n${' '.repeat(NAME_WIDTH + 7)}`);
  return `  ${component.name.padEnd(NAME_WIDTH)}${status}  ${text}`.trimEnd();
}

const describeDoctorReport = ({ ok, node, backends, runtimes, limits }: Doctor): string[] => [
  colourText('bold', 'Backends'),
  ...backends.map(describeComponent),
  colourText('bold', 'Runtimes'),
  ...runtimes.map(describeComponent),
  colourText('bold', 'Host'),
  `  ${'node'.padEnd(NAME_WIDTH)}${node}`,
  `  ${'limits'.padEnd(NAME_WIDTH)}${limits.mechanism}: ${escapeText(limits.reason)}`,
  '',
  ok ? colourText('green', 'Jobs can run on this host.') : colourText('red', 'No job can run on this host.'),
];

async function runDoctor(flags: JsonFlag): Promise<void> {
  const cordon = await connect();
  const report = await withProgress('probing each backend and runtime', cordon.doctor());
  await printResult(flags, report, describeDoctorReport);
  await warnOnBuildMismatch(cordon);
  if (!report.ok) process.exitCode = EXIT_CORDON_FAILURE;
}

async function serveDaemon({ socket, config }: { socket?: string; config?: string }): Promise<void> {
  const daemon = await importBundle<typeof import('../../../daemon/serve.ts')>('daemon/serve');
  await daemon.runDaemon({ socket: socket && resolve(socket), config: config && resolve(config), idleExit: false });
}

function describeStatus(status: Status): string[] {
  const { pid, version, socket, stateDir, configFile, uptime, jobs, ready, sandboxes } = status;
  const [hourCount, minuteCount] = [Math.floor(uptime / 3_600_000), Math.floor(uptime / 60_000) % 60];
  const uptimeText = uptime < 60_000 ? `${Math.floor(uptime / 1000)}s` : `${hourCount}h ${minuteCount}m`;
  return formatTable([
    ['daemon', `Cordon ${version}, pid ${pid}, up ${uptimeText}`],
    ['socket', socket],
    ['state', stateDir],
    ['config', existsSync(configFile) ? configFile : `none (${configFile} does not exist)`],
    ['jobs', `${jobs.running} running, ${jobs.queued} queued, ${jobs.finished} finished`],
    ['sandboxes', `${sandboxes} open, ${ready} pre-warmed`],
  ]);
}

async function printStatus(flags: JsonFlag): Promise<void> {
  try {
    const cordon = await connect({ autostart: false });
    await printResult(flags, { running: true, ...(await cordon.status()) }, describeStatus);
    await warnOnBuildMismatch(cordon);
  } catch (error) {
    if (getErrorCode(error) !== 'NO_DAEMON') throw error;
    await printResult(flags, { running: false, socket: resolveDaemonPaths().socket }, () => [getErrorMessage(error)]);
    process.exitCode = EXIT_NOT_RUNNING;
  }
}

async function stopDaemon(flags: JsonFlag & { now?: boolean }): Promise<void> {
  // Bypasses `connect`, which rejects a protocol version mismatch: a mismatched daemon must still be stoppable.
  const handshake = await dialDaemon(resolveDaemonPaths().socket);
  if (handshake) await sendHello(handshake.connection);
  if (handshake) await withProgress('waiting for running jobs', handshake.connection.call('stop', { now: flags.now }));
  const message = handshake ? 'the daemon has stopped' : 'no daemon was running';
  await printResult(flags, { stopped: handshake !== undefined }, () => [message]);
}

async function reloadDaemon(flags: JsonFlag): Promise<void> {
  const cordon = await connect({ autostart: false });
  await printResult(flags, await cordon.call('reload', {}), ({ file }) => [`reloaded ${escapeLine(file)}`]);
}

export function defineCommands(program: CliCommand): void {
  addJsonCommand(program, 'doctor', 'probe each backend and runtime, and print a fix for each failure')
    .addExamples('cordon doctor', 'cordon doctor --json')
    .action(runDoctor);
  addCommand(program, 'serve', 'run the daemon in the foreground; other commands start one automatically')
    .addExamples('cordon serve', 'cordon serve --config /etc/cordon/config.yaml')
    .option('--socket <path>', 'the socket to listen on (default: CORDON_SOCKET, else the XDG location)', parseNonEmpty)
    .option('--config <file>', 'the configuration (default: CORDON_CONFIG, else the XDG location)', parseNonEmpty)
    .action(serveDaemon);
  addJsonCommand(program, 'status', 'show the running daemon; exits 3 if there is none')
    .addExamples('cordon status', 'cordon status --json')
    .action(printStatus);
  addJsonCommand(program, 'stop', 'stop the daemon and its jobs')
    .addExamples('cordon stop', 'cordon stop --now')
    .option('--now', 'kill running jobs immediately')
    .action(stopDaemon);
  addJsonCommand(program, 'reload', 'reload the daemon configuration; an invalid file changes nothing')
    .addExamples('cordon reload')
    .action(reloadDaemon);
}
