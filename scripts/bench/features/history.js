// Undo, checkpoints and forks, and the cost of recording the history.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { CHECKOUT_DIRECTORY, startDaemon } from '../../../test/support/daemon.js';
import { createTypeScriptProject, TSC_COMMAND } from '../targets/tools.js';
import { assertEqual, createFileTree, requireSuccess, runOnHost } from '../workloads.js';

const CHANGED_FILE_COUNT = 1000;
const EDIT_SCRIPT = 'for file in src/*/*/*; do echo "// more" >> $file; done';

const INSTALL_COMMAND = 'npm install --offline --ignore-scripts --no-audit --no-fund';
/** The history cannot be disabled. With this configuration it still writes its journal, but saves no content. */
const MINIMAL_HISTORY_CONFIG = { history: { rebuildable: ['*'], maxSize: 1 } };

const countChanges = ({ added, modified, deleted, omitted }) =>
  added.length + modified.length + deleted.length + omitted;

/** Each operation runs after a job has changed 1,000 of the workspace's 100,000 files. */
async function createSandboxOperations(bench, writes) {
  const { daemon } = bench;
  const workspace = bench.createProject({
    ...createFileTree(CHANGED_FILE_COUNT, 'src'),
    ...createFileTree(100_000 - CHANGED_FILE_COUNT),
  });
  const { sandbox } = await daemon.call('sandbox.open', { workspace, writes });
  const editFiles = () => bench.run({ sandbox, shell: EDIT_SCRIPT });
  const createCheckpoint = () => daemon.call('sandbox.checkpoint', { sandbox });
  let fork;
  const createFork = async () => (fork = await daemon.call('sandbox.fork', { sandbox }));
  async function prepareFork() {
    for (const method of fork ? ['sandbox.discard', 'sandbox.close'] : []) await daemon.call(method, fork);
    fork = undefined;
    await editFiles();
  }
  return [
    { name: 'checkpoint', targetMs: 10, prepare: editFiles, run: createCheckpoint },
    {
      name: 'rollback',
      async prepare() {
        const { checkpoint } = await createCheckpoint();
        await editFiles();
        return checkpoint;
      },
      async run(checkpoint) {
        const { changes } = await daemon.call('sandbox.rollback', { sandbox, checkpoint });
        assertEqual(countChanges(changes), CHANGED_FILE_COUNT);
      },
    },
    { name: 'fork', targetMs: 30, prepare: prepareFork, run: createFork },
    {
      name: 'fork, then a command that edits one file',
      prepare: prepareFork,
      run: async () => bench.run({ ...(await createFork()), shell: 'echo "// more" >> lib/0/0/0.js' }),
    },
    {
      name: 'fork, then `sandbox.changes`',
      prepare: prepareFork,
      run: async () => daemon.call('sandbox.changes', await createFork()),
    },
  ];
}

/** Each row returns its operations, which are candidates with a `name` and an optional `targetMs`. */
export const historyRows = {
  'a live sandbox, 1,000 of 100,000 files changed': (bench) => createSandboxOperations(bench, 'live'),
  'a staged sandbox, 1,000 of 100,000 files changed': (bench) => createSandboxOperations(bench, 'staged'),
  '`rm -rf` of 5,000 files'(bench) {
    const workspace = bench.createProject(createFileTree(5000));
    return [
      { name: 'the job', run: () => bench.run({ workspace, argv: ['rm', '-rf', 'lib'] }) },
      {
        name: 'undo',
        async run() {
          await bench.daemon.call('workspace.undo', { workspace });
          assertEqual(readFileSync(join(workspace, 'lib/0/0/0.js'), 'utf8'), 'export const value = 0;\n');
        },
      },
    ];
  },
};

/** Returns a workspace that depends on the tarballs of two packages from this checkout. */
function createNpmProject(bench) {
  const packageNames = ['typescript', 'zod'];
  const dependencies = Object.fromEntries(packageNames.map((name) => [name, `file:${name}.tgz`]));
  const workspace = bench.createProject({ 'package.json': JSON.stringify({ dependencies }) });
  for (const name of packageNames)
    bench.daemon.runOnHost(workspace, `tar czf ${name}.tgz -C '${CHECKOUT_DIRECTORY}/node_modules' ${name}`);
  return workspace;
}

/** Each candidate has its own workspace, in which `prepareScript` runs on the host before each round. */
async function createOverheadComparison(bench, createWorkspace, shell, prepareScript = ':') {
  const { teardown, daemon } = bench;
  const referenceDaemon = await startDaemon(
    { teardown },
    { config: MINIMAL_HISTORY_CONFIG, env: { PATH: daemon.env.PATH } },
  );
  const createCandidate = (run) => {
    const workspace = createWorkspace(bench);
    return { prepare: () => daemon.runOnHost(workspace, prepareScript), run: () => run(workspace) };
  };
  const createJobCandidate = ({ run }) =>
    createCandidate((workspace) => run({ workspace, shell }).then(requireSuccess));
  return {
    cordon: createJobCandidate(daemon),
    references: [
      { name: 'a history that saves no content', target: 1.05, ...createJobCandidate(referenceDaemon) },
      {
        name: 'unsandboxed',
        ...createCandidate((cwd) => runOnHost(['bash', '--norc', '-c', shell], { cwd, env: daemon.env })),
      },
    ],
    rounds: 10,
  };
}

export const historyOverheadRows = {
  'tsc, overwriting 400 output files': (bench) => createOverheadComparison(bench, createTypeScriptProject, TSC_COMMAND),
  'offline `npm install`': (bench) =>
    createOverheadComparison(bench, createNpmProject, INSTALL_COMMAND, 'rm -rf node_modules'),
  'offline `npm install`, after `rm -rf node_modules` in the job': (bench) =>
    createOverheadComparison(bench, createNpmProject, `rm -rf node_modules && ${INSTALL_COMMAND}`),
};
