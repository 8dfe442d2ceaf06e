// Features whose cost grows with the number of round trips or of files.
import { join } from 'node:path';
import { spawn } from 'node-pty';
import { CLI_PATH } from '../../../test/support/daemon.js';
import { startMcp } from '../mcp.js';
import { assertEqual, createFileTree, requireSuccess } from '../workloads.js';

/** Times `roundTripCount` round trips of one key and its echo. `startTerminal` receives the output callback. */
async function measureEcho(roundTripCount, startTerminal) {
  let echoResolvers = Promise.withResolvers();
  const terminal = startTerminal(() => echoResolvers.resolve());
  await echoResolvers.promise;
  const startTime = performance.now();
  for (let remainingCount = roundTripCount; remainingCount > 0; remainingCount--) {
    echoResolvers = Promise.withResolvers();
    terminal.write('x');
    await echoResolvers.promise;
  }
  const timesMs = [performance.now() - startTime];
  await terminal.stop();
  return { timesMs };
}

const ECHO_SCRIPT = 'stty raw -echo; printf .; exec cat';

export const callRows = {
  'terminal echo': {
    baseSize: 100,
    unit: 'keys',
    setUp(bench, keyCount) {
      const workspace = bench.createProject();
      function startClientTerminal(onStdout) {
        const job = bench.cordon.job({ workspace, shell: ECHO_SCRIPT, pty: true, stdinOpen: true, onStdout });
        return { write: (key) => job.write(key), stop: () => job.cancel().then(() => job.result) };
      }
      function startCliTerminal(onData) {
        const cli = spawn(process.execPath, [CLI_PATH, 'run', '-c', ECHO_SCRIPT], {
          cwd: workspace,
          env: bench.daemon.env,
        });
        cli.onData(onData);
        return {
          write: (key) => cli.write(key),
          stop: () => new Promise((resolve) => (cli.onExit(resolve), cli.kill())),
        };
      }
      return {
        client: () => measureEcho(keyCount, startClientTerminal),
        cli: () => measureEcho(keyCount, startCliTerminal),
      };
    },
  },
  ...Object.fromEntries(
    ['isolate', 'node', 'python'].map((runtime) => [
      `one call of a REPL, \`${runtime}\``,
      {
        baseSize: 1000,
        unit: 'array elements',
        rounds: 20,
        async setUp(bench, elementCount) {
          const workspace = bench.createProject();
          const [sandbox, callTool] = [await bench.cordon.open({ workspace }), await startMcp(bench, workspace)];
          const code = runtime === 'python' ? `list(range(${elementCount}))` : `[...Array(${elementCount}).keys()]`;
          return {
            client: async () => assertEqual((await sandbox.eval(code, { runtime })).value.length, elementCount),
            cli: () => bench.runCli(['sandbox', 'eval', '--runtime', runtime, sandbox.id, code]),
            mcp: () => callTool('run_code', { runtime, code }),
          };
        },
      },
    ]),
  ),
  'sequential host tool calls from an isolate': {
    baseSize: 100,
    unit: 'calls',
    setUp(bench, callCount) {
      const code = `let count = 0; while (count < ${callCount}) count = await tools.increment(count); count`;
      return {
        client: async () =>
          assertEqual((await bench.cordon.eval(code, { tools: { increment: (value) => value + 1 } })).value, callCount),
      };
    },
  },
  'first `true` in a large workspace': {
    baseSize: 5000,
    unit: 'files',
    rounds: 3,
    setUp(bench, fileCount) {
      const parentDirectory = bench.daemon.createWorkspace(createFileTree(fileCount, '0/lib'));
      let index = 0;
      const prepare = () => (
        bench.daemon.runOnHost(parentDirectory, `mv ${index} ${++index}`),
        join(parentDirectory, String(index))
      );
      return {
        client: { prepare, run: (workspace) => bench.cordon.run({ workspace, argv: ['true'] }).then(requireSuccess) },
        cli: { prepare, run: (cwd) => bench.runCli(['run', 'true'], { cwd }) },
      };
    },
  },
  '`true` among many hidden files': {
    baseSize: 200,
    unit: 'files',
    async setUp(bench, fileCount) {
      const workspace = bench.createProject(
        Object.fromEntries(Array.from({ length: fileCount }, (_, index) => [`apps/${index}/.env`, 'KEY=canary\n'])),
      );
      const callTool = await startMcp(bench, workspace);
      return {
        mcp: () => callTool('run_command', { command: 'true' }),
        client: () => bench.cordon.run({ workspace, argv: ['true'] }).then(requireSuccess),
        cli: () => bench.runCli(['run', 'true'], { cwd: workspace }),
      };
    },
  },
};
