// Features whose cost grows with the bytes or files transferred.
import { join } from 'node:path';
import { startMcp } from '../mcp.js';
import { assertEqual, createFileTree, MB, requireSuccess } from '../workloads.js';

const createOutputCommand = (sizeMb) => `yes 'a line of output, as a build might print it' | head -c ${sizeMb * MB}`;

async function openSandbox(bench, files) {
  const workspace = bench.createProject(files);
  return { workspace, sandbox: await bench.cordon.open({ workspace }) };
}

const EDIT_SCRIPT = 'for file in lib/*/*/*; do echo "// more" >> $file; done';

/** Before each round, `fileCount` files are changed in a staged sandbox. */
async function createStagedRow(bench, fileCount, { callClient, subcommand, tool }) {
  const sandbox = await bench.cordon.open({
    workspace: bench.createProject(createFileTree(fileCount)),
    writes: 'staged',
  });
  const callTool = await startMcp(bench, bench.createProject(createFileTree(fileCount)), '--staged', '--allow-apply');
  const prepare = () => sandbox.run({ shell: EDIT_SCRIPT }).then(requireSuccess);
  return {
    client: { prepare, run: () => callClient(sandbox) },
    cli: { prepare, run: () => bench.runCli(['sandbox', subcommand, sandbox.id]) },
    mcp: { prepare: () => callTool('run_command', { command: EDIT_SCRIPT }), run: () => callTool(tool) },
  };
}

export const dataRows = {
  'output, streamed': {
    baseSize: 20,
    unit: 'MB',
    setUp(bench, sizeMb) {
      const [workspace, shell] = [bench.createProject(), createOutputCommand(sizeMb)];
      return {
        async client() {
          let receivedBytes = 0;
          await bench.cordon.run({ workspace, shell, onStdout: (chunk) => (receivedBytes += chunk.length) });
          assertEqual(receivedBytes, sizeMb * MB);
        },
        cli: () => bench.runCli(['run', '-c', shell], { cwd: workspace }),
      };
    },
  },
  'output, in the result': {
    baseSize: 1,
    unit: 'MB',
    async setUp(bench, sizeMb) {
      const [workspace, shell] = [bench.createProject(), createOutputCommand(sizeMb)];
      const callTool = await startMcp(bench, workspace);
      return {
        mcp: () => callTool('run_command', { command: shell }),
        client: async () => assertEqual((await bench.cordon.run({ workspace, shell })).stdout.length, sizeMb * MB),
        cli: () => bench.runCli(['run', '--json', '-c', shell], { cwd: workspace }),
      };
    },
  },
  'input, streamed': {
    baseSize: 20,
    unit: 'MB',
    setUp(bench, sizeMb) {
      const [workspace, input] = [bench.createProject(), Buffer.alloc(sizeMb * MB)];
      const assertByteCount = ({ stdout }) => assertEqual(Number(stdout), input.length);
      return {
        client: () => bench.cordon.run({ workspace, argv: ['wc', '-c'], stdin: input }).then(assertByteCount),
        cli: () => bench.runCli(['run', 'wc', '-c'], { cwd: workspace, input }).then(assertByteCount),
      };
    },
  },
  'a text file, written and read back': {
    baseSize: 20,
    unit: 'KB',
    rounds: 10,
    async setUp(bench, sizeKb) {
      const content = 'fifteen letters\n'.repeat(64 * sizeKb);
      const { workspace, sandbox } = await openSandbox(bench);
      const callTool = await startMcp(bench, workspace);
      return {
        async client() {
          await sandbox.files.write('text', content);
          assertEqual(await sandbox.files.readText('text'), content);
        },
        async cli() {
          await bench.runCli(['sandbox', 'write', sandbox.id, 'text'], { input: content });
          await bench.runCli(['sandbox', 'cat', sandbox.id, 'text']);
        },
        async mcp() {
          await callTool('write_file', { path: 'text', content });
          for (let offset = 0; offset !== undefined;)
            offset = (await callTool('read_file', { path: 'text', offset })).next;
        },
      };
    },
  },
  'file upload': {
    baseSize: 10,
    unit: 'MB',
    async setUp(bench, sizeMb) {
      const content = Buffer.alloc(sizeMb * MB, 'x');
      const { workspace, sandbox } = await openSandbox(bench, { source: content });
      return {
        client: () => sandbox.files.upload('copy', content),
        cli: () => bench.runCli(['sandbox', 'upload', sandbox.id, join(workspace, 'source'), 'copy']),
      };
    },
  },
  'file download': {
    baseSize: 10,
    unit: 'MB',
    async setUp(bench, sizeMb) {
      const { sandbox } = await openSandbox(bench, { source: Buffer.alloc(sizeMb * MB, 'x') });
      return {
        client: async () =>
          assertEqual(
            await sandbox.files.download('source').reduce((sum, chunk) => sum + chunk.length, 0),
            sizeMb * MB,
          ),
        cli: () => bench.runCli(['sandbox', 'cat', sandbox.id, 'source']),
      };
    },
  },
  'staged diff': {
    baseSize: 500,
    unit: 'files',
    rounds: 3,
    setUp: (bench, fileCount) =>
      createStagedRow(bench, fileCount, {
        callClient: (sandbox) => sandbox.diff(),
        subcommand: 'diff',
        tool: 'diff_changes',
      }),
  },
  'staged apply': {
    baseSize: 500,
    unit: 'files',
    rounds: 3,
    setUp: (bench, fileCount) =>
      createStagedRow(bench, fileCount, {
        callClient: (sandbox) => sandbox.apply(),
        subcommand: 'apply',
        tool: 'apply_changes',
      }),
  },
};
