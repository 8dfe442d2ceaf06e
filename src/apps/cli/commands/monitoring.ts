import { connect } from '../../../client/cordon.ts';
import { requestHealth } from '../../../client/dial.ts';
import { resolveDaemonPaths } from '../../../common/daemon-paths.ts';
import type { Health } from '../../../common/protocol/monitoring.ts';
import { addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { EXIT_NEGATIVE_RESULT, EXIT_NOT_RUNNING } from '../exit-status.ts';
import { importBundle } from '../import-bundle.ts';
import { printResult, escapeLine, colourText, printJson, writeOutput } from '../output.ts';

const CHECK_FAILURE_MESSAGES: Record<keyof Health['checks'], string> = {
  accepting: 'the daemon is stopping',
  backend: 'no backend can confine a job: see "cordon doctor"',
  ledger: "the audit log cannot be written: see the daemon's log",
  build: 'the launcher or a guest file has changed since the daemon started; run "cordon stop"',
};

function describeHealth({ ok, checks }: Health): string[] {
  if (ok) return [colourText('green', 'healthy')];
  const checkNames = Object.keys(CHECK_FAILURE_MESSAGES) as (keyof typeof checks)[];
  // A stopping daemon does not probe its backends, so only `accepting` is meaningful.
  const failedChecks = checks.accepting ? checkNames.filter((name) => !checks[name]) : (['accepting'] as const);
  return failedChecks.map((name) => `${colourText('red', 'unhealthy')}: ${CHECK_FAILURE_MESSAGES[name]}`);
}

async function printHealth(flags: JsonFlag): Promise<void> {
  const { socket } = resolveDaemonPaths();
  const health = await requestHealth(socket);
  if (health) await printResult(flags, { running: true, ...health }, describeHealth);
  else await printResult(flags, { running: false, ok: false }, () => [`no daemon is running at ${escapeLine(socket)}`]);
  if (!health?.ok) process.exitCode = health ? EXIT_NEGATIVE_RESULT : EXIT_NOT_RUNNING;
}

async function printMetrics({ json }: JsonFlag): Promise<void> {
  const result = await (await connect({ autostart: false })).call('metrics', {});
  if (json) return printJson(result);
  const { formatMetrics } = await importBundle<typeof import('../../prometheus.ts')>('apps/prometheus');
  await writeOutput('stdout', await formatMetrics(result.metrics));
}

export function defineCommands(program: CliCommand): void {
  addJsonCommand(program, 'health', 'check that the daemon accepts jobs; exits 1 if not, and 3 if there is none')
    .addExamples('cordon health', 'cordon health --json')
    .action(printHealth);
  addJsonCommand(program, 'metrics', "print the daemon's metrics for Prometheus")
    .addExamples('cordon metrics', 'cordon metrics > cordon.tmp && mv cordon.tmp cordon.prom')
    .action(printMetrics);
}
