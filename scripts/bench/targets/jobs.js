// The latency of starting and ending a job.
import ivm from 'isolated-vm';
import { createSrtCommand, startSrt } from '../srt.js';
import { createHostCandidate, createFileTree, runOnHost } from '../workloads.js';

const BWRAP_ARGV = ['bwrap', '--unshare-all', '--ro-bind', '/', '/', '--proc', '/proc', '--dev', '/dev', 'true'];
const SYSTEM_PYTHON = '/usr/bin/python3';

const createJobCandidate = (bench, params) => ({ run: () => bench.run(params) });
const createTrueCandidate = (bench, workspace) => createJobCandidate(bench, { workspace, argv: ['true'] });
const createSpawnReference = (target) => ({ ...createHostCandidate('`spawn`', ['true']), target });

async function createSrtReference(bench, workspace, target) {
  const runInSrt = await startSrt(bench);
  return { name: 'srt', run: () => runInSrt(workspace, 'true'), target };
}

const repeatCandidate = (candidate, clientCount, runCount) => ({
  ...candidate,
  async run() {
    const runClient = async () => {
      for (let remainingCount = runCount; remainingCount > 0; remainingCount--) await candidate.run();
    };
    await Promise.all(Array.from({ length: clientCount }, runClient));
  },
});
const repeatConcurrently = (candidate) => repeatCandidate(candidate, 8, 10);
const repeatSequentially = (candidate) => repeatCandidate(candidate, 1, 20);

function runInProcessIsolate() {
  const isolate = new ivm.Isolate();
  isolate.createContextSync().evalSync('1+1');
  isolate.dispose();
}

export const jobRows = {
  '`true`, fresh sandbox, paced': async (bench) => ({
    cordon: createTrueCandidate(bench, bench.createProject()),
    references: [createSpawnReference(1), await createSrtReference(bench, bench.createProject(), 1 / 15)],
    rounds: 100,
  }),
  '`true`, first use of a policy and a workspace': (bench) => ({
    cordon: {
      prepare: () => bench.createProject(),
      run: (workspace) =>
        bench.run({
          workspace,
          policy: { extends: 'workspace', env: { set: { WORKSPACE_PATH: workspace } } },
          argv: ['true'],
        }),
    },
    references: [{ ...createHostCandidate('bare bubblewrap', BWRAP_ARGV), target: 2 }],
    rounds: 60,
  }),
  '`true`, 50,000 files in a cached workspace': (bench) => ({
    cordon: createTrueCandidate(bench, bench.createProject(createFileTree(50_000))),
    references: [{ name: 'a small workspace', ...createTrueCandidate(bench, bench.createProject()), target: 1.5 }],
    rounds: 100,
  }),
  '80 `true` jobs, fresh sandboxes, 8 concurrent clients': async (bench) => ({
    cordon: repeatConcurrently(createTrueCandidate(bench, bench.createProject())),
    references: [
      await createSrtReference(bench, bench.createProject(), 1 / 4),
      createHostCandidate('bare bubblewrap', BWRAP_ARGV),
    ].map(repeatConcurrently),
    rounds: 5,
  }),
  '`true` in an open sandbox, sequential': async (bench) => {
    const { sandbox } = await bench.daemon.call('sandbox.open', { workspace: bench.createProject() });
    // Measured in bursts: if the candidates alternated call by call, each could pre-warm during the other's call.
    const repeatInBurst = ({ run, ...candidate }) => ({
      ...candidate,
      async run() {
        const timesMs = [];
        while (timesMs.length < 100) {
          const startTime = performance.now();
          await run();
          timesMs.push(performance.now() - startTime);
        }
        return { timesMs };
      },
    });
    return {
      cordon: repeatInBurst(createJobCandidate(bench, { sandbox, argv: ['true'] })),
      references: [repeatInBurst(createSpawnReference(0.6))],
      rounds: 15,
    };
  },
  '`true` in an open sandbox, paced': async (bench) => ({
    cordon: createJobCandidate(bench, {
      ...(await bench.daemon.call('sandbox.open', { workspace: bench.createProject() })),
      argv: ['true'],
    }),
    references: [createSpawnReference()],
    rounds: 100,
  }),
  '`1+1`, fresh isolate, paced': (bench) => ({
    cordon: createJobCandidate(bench, { code: '1+1' }),
    references: [{ name: 'a new isolate in process', run: runInProcessIsolate, target: 0.5 }],
    rounds: 100,
  }),
  '`1+1`, fresh `node` job, paced': (bench) => ({
    cordon: createJobCandidate(bench, { workspace: bench.createProject(), runtime: 'node', code: '1+1' }),
    references: [
      { ...createHostCandidate('`node -e`', [process.execPath, '-e', '1+1'], { env: bench.daemon.env }), target: 0.25 },
    ],
    rounds: 40,
  }),
  '20 sequential `1+1` jobs, fresh isolates': (bench) => ({
    cordon: repeatSequentially(createJobCandidate(bench, { code: '1+1' })),
    references: [repeatSequentially({ name: 'a new isolate in process', run: runInProcessIsolate })],
    rounds: 10,
  }),
  '20 sequential `1+1` jobs, fresh `node` processes': (bench) => ({
    cordon: repeatSequentially(
      createJobCandidate(bench, { workspace: bench.createProject(), runtime: 'node', code: '1+1' }),
    ),
    references: [
      repeatSequentially(createHostCandidate('`node -e`', [process.execPath, '-e', '1+1'], { env: bench.daemon.env })),
    ],
    rounds: 3,
  }),
  '`1+1`, fresh `python` job, paced': (bench) => ({
    cordon: createJobCandidate(bench, {
      workspace: bench.createProject(),
      runtime: 'python',
      code: '1+1',
      caller: { path: '/usr/bin' },
    }),
    references: [
      { ...createHostCandidate('`python3 -c`', [SYSTEM_PYTHON, '-c', '1+1'], { env: bench.daemon.env }), target: 0.25 },
    ],
    rounds: 60,
  }),
  'CLI, `cordon run -- true`': async (bench) => {
    const options = { cwd: bench.createProject(), env: bench.daemon.env };
    const srtArgv = await createSrtCommand(bench);
    return {
      cordon: { run: () => bench.runCli(['run', '--', 'true'], options) },
      references: [
        { ...createHostCandidate('`node -e 1`', [process.execPath, '-e', '1'], options), target: 1.4 },
        { name: "srt's CLI", run: () => runOnHost([...srtArgv, 'true'], options) },
      ],
      rounds: 20,
    };
  },
  async 'CLI, `cordon run -- true`, with no daemon running'(bench) {
    const options = { cwd: bench.createProject(), env: bench.daemon.env };
    const srtArgv = await createSrtCommand(bench);
    const stopDaemon = () => bench.runCli(['stop']);
    bench.teardown(stopDaemon);
    return {
      cordon: { prepare: stopDaemon, run: () => bench.runCli(['run', '--', 'true'], options) },
      references: [{ name: "srt's CLI", prepare: stopDaemon, run: () => runOnHost([...srtArgv, 'true'], options) }],
      rounds: 5,
    };
  },
};
