// Measures a short job's latency while another client, in a separate process, loads the daemon.
import { setTimeout as sleep } from 'node:timers/promises';
import { measureCandidates, formatRatio, formatTime } from '../measure.js';
import { startOrigin } from '../targets/gateway.js';
import { createFileTree, MB, requireSuccess } from '../workloads.js';

/** The start-up time of the other client's CLI. */
const STARTUP_MS = 300;

/** `setUp` returns a function that generates load, which is called repeatedly while the short jobs are timed. */
export async function measureContention(setUp, bench) {
  const workspace = bench.createProject();
  const runLoad = await setUp(bench);
  const measureLatency = async () =>
    (await measureCandidates([{ run: () => bench.run({ workspace, argv: ['true'] }) }], { rounds: 200 }))[0];
  const idleLatency = await measureLatency();
  let isFinished = false;
  const repeatLoad = async () => {
    while (!isFinished) await runLoad();
  };
  const measurementPromise = sleep(STARTUP_MS)
    .then(measureLatency)
    .finally(() => (isFinished = true));
  const [contendedLatency] = await Promise.all([measurementPromise, repeatLoad()]);
  return [
    [
      ...[contendedLatency, idleLatency].flatMap(({ p50, p99 }) => [p50, p99].map(formatTime)),
      formatRatio(contendedLatency.p99 / idleLatency.p99),
    ],
  ];
}

const createShellLoad =
  (shell, ...flags) =>
  (bench) => {
    const cwd = bench.createProject();
    return () => bench.runCli(['run', ...flags, '-c', shell], { cwd, stdio: ['pipe', 'ignore', 'pipe'] });
  };

export const contentionRows = {
  'streams 500 MB of output': createShellLoad(`yes | head -c ${500 * MB}`),
  'writes 2,000 MB to a buffered result': createShellLoad(`yes | head -c ${2000 * MB}`, '--json'),
  'creates and removes 20,000 files': createShellLoad('mkdir d && cd d && seq 20000 | xargs touch && cd .. && rm -r d'),
  async 'downloads through the gateway'(bench) {
    const origin = await startOrigin(bench);
    const policy = { network: { allow: [origin] } };
    return () => bench.run({ policy, shell: `curl -fsS -o /dev/null http://${origin}/2000` });
  },
  async 'diffs 5,000 staged files'(bench) {
    const sandbox = await bench.cordon.open({ workspace: bench.createProject(createFileTree(5000)), writes: 'staged' });
    requireSuccess(await sandbox.run({ shell: 'for file in lib/*/*/*; do echo "// more" >> $file; done' }));
    return () => bench.runCli(['sandbox', 'diff', sandbox.id]);
  },
};
