import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, mkdtempSync, realpathSync, rmSync, symlinkSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { CLI_PATH, waitUntil } from './daemon.js';

export { waitUntil };

/** Arguments for `env`. The test runner adds hooks, including signal handlers, to each child's NODE_OPTIONS. */
export const UNSET_NODE_OPTIONS = ['-u', 'NODE_OPTIONS'];

/**
 * Creates a shell environment with `cordon` on its PATH and its own home, workspace and state directory. The daemon
 * starts on demand.
 */
export function createShell(t, variables = {}) {
  const root = realpathSync(mkdtempSync(join(tmpdir(), 'cordon-cli-')));
  const [binDirectory, home, workspace] = ['bin', 'home', 'workspace'].map((name) => join(root, name));
  for (const directory of [binDirectory, home, workspace]) mkdirSync(directory);
  symlinkSync(CLI_PATH, join(binDirectory, 'cordon'));
  const env = {
    PATH: `${binDirectory}:${dirname(process.execPath)}:/usr/bin:/bin`,
    HOME: home,
    LANG: 'C.UTF-8',
    CORDON_STATE_DIR: join(root, 'state'),
    ...variables,
  };
  const options = { cwd: workspace, env };

  /** Standard input is an open, empty pipe unless `script` redirects it. */
  const runShell = (script) =>
    new Promise((resolve) => {
      execFile('env', [...UNSET_NODE_OPTIONS, 'bash', '--norc', '-c', script], options, (error, stdout, stderr) =>
        resolve({ status: error?.code ?? error?.signal ?? 0, stdout, stderr }),
      );
    });

  /** Spawns the CLI, for a test that interacts with it while it runs. */
  function startCli(...args) {
    const child = spawn('env', [...UNSET_NODE_OPTIONS, 'cordon', ...args], options);
    let output = '';
    const waitForOutput = (text) => {
      if (child.stdout.listenerCount('data') === 0) child.stdout.on('data', (chunk) => (output += chunk));
      return waitUntil(() => output.includes(text));
    };
    return { child, waitForOutput, statusPromise: once(child, 'exit').then(([status, signal]) => status ?? signal) };
  }

  t.teardown(async () => {
    await runShell('env -u CORDON_SOCKET cordon stop');
    rmSync(root, { recursive: true, maxRetries: 5 });
  });
  return {
    root,
    workspace,
    env,
    runShell,
    startCli,
    runJson: async (script) => JSON.parse((await runShell(script)).stdout),
  };
}

export const createSuccessResult = (stdout) => ({ status: 0, stdout, stderr: '' });
