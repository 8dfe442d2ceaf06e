import { readFileSync } from 'node:fs';
import t from 'tap';
import { startDaemon, waitUntil } from '../../support/daemon.js';
import { openSandbox } from '../../support/persistent-sandbox.js';

const daemon = await startDaemon(t);

function readFileOrEmpty(path) {
  try {
    return readFileSync(path, 'utf8');
  } catch {
    return '';
  }
}

const listChildPids = (pid) => readFileOrEmpty(`/proc/${pid}/task/${pid}/children`).match(/\d+/g) ?? [];

/** Returns the pids of the pre-forked processes (daemon > bubblewrap > init > supervisor > child) before their exec. */
const listPreforkedPids = () =>
  [1, 2, 3, 4]
    .reduce((pids) => pids.flatMap(listChildPids), [daemon.process.pid])
    .filter((pid) => readFileOrEmpty(`/proc/${pid}/comm`) === 'cordon\n');

const { call, runShell, getOutput, startProcess, runOnHost, waitForFile } = await openSandbox(daemon);

async function waitForPrefork() {
  await getOutput('true');
  await waitUntil(() => listPreforkedPids().length > 0);
}

t.test('run with a pre-forked supervisor hides a .env file created after the fork', async (t) => {
  await waitForPrefork();
  runOnHost('echo KEY=canary > .env; echo public > notes');
  const { stdout } = await runShell('cat notes .env');
  t.match(stdout, /^public\n# Cordon hides/);
  t.notMatch(stdout, /canary/);
});

t.test('run with pty allocates a terminal when a pre-forked supervisor is idle', async (t) => {
  await waitForPrefork();
  t.has(await runShell('test -t 0', { pty: true }), { exitCode: 0 });
});

t.test('kill(-1) from Python code does not affect a later run', async (t) => {
  await waitForPrefork();
  const code = 'import os\ntry: os.kill(-1, 15)\nexcept ProcessLookupError: pass';
  t.has(await call('run', { runtime: 'python', code, repl: false }), { outcome: 'exited' });
  t.has(await runShell('true'), { outcome: 'exited', exitCode: 0 });
});

t.test('kill(-1) from a background process does not affect a later run', async (t) => {
  const process = await startProcess('read -r; kill -TERM -1; touch sent; read -r');
  await getOutput('true');
  await call('process.write', { process, data: '\n' });
  await waitForFile('sent');
  t.has(await runShell('true'), { outcome: 'exited', exitCode: 0 });
});
