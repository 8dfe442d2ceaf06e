import { existsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { createShell, createSuccessResult, waitUntil } from '../../support/shell.js';

t.test('status exits 3 and stop exits 0 with no daemon, and neither starts one', async (t) => {
  const { runShell, env } = createShell(t);
  t.match(await runShell('cordon status'), { status: 3, stdout: /no daemon is running/ });
  t.strictSame(await runShell('cordon stop'), createSuccessResult('no daemon was running\n'));
  t.notOk(existsSync(env.CORDON_STATE_DIR));
});

t.test('concurrent commands share one autostarted daemon, and a new one starts after a stop or a crash', async (t) => {
  const { runShell, runJson } = createShell(t);
  t.strictSame(
    await runShell('for n in 1 2 3 4; do cordon run echo ok & done; wait'),
    createSuccessResult('ok\n'.repeat(4)),
  );
  // The daemons that failed to acquire the lock may still be exiting.
  const countDaemonsCommand = `grep -lsz -e '--idle-[e]xit' $(grep -lszx "CORDON_STATE_DIR=$CORDON_STATE_DIR" /proc/[0-9]*/environ |
    sed s/environ/cmdline/) | wc -l`;
  await waitUntil(async () => (await runShell(countDaemonsCommand)).stdout === '1\n');
  t.has(await runJson('cordon status --json'), { running: true, jobs: { finished: 4 } });
  t.strictSame(
    await runShell('cordon stop && cordon run echo ok'),
    createSuccessResult('the daemon has stopped\nok\n'),
  );
  const { pid } = await runJson('cordon status --json');
  process.kill(pid, 'SIGKILL');
  await waitUntil(async () => (await runShell('cordon status')).status === 3);
  t.strictSame(await runShell('cordon run echo ok'), createSuccessResult('ok\n'));
});

t.test('an autostarted daemon does not inherit the working directory, descriptors or NODE_OPTIONS', async (t) => {
  const { runShell, root } = createShell(t);
  writeFileSync(join(root, 'hook.cjs'), 'if (process.argv.includes("--idle-exit")) process.exit(9);');
  const script = `CORDON_STATE_DIR=../state NODE_OPTIONS='-r ../hook.cjs' cordon run echo ok 3>&1 | cat`;
  t.strictSame(await runShell(script), createSuccessResult('ok\n'));
  t.match(await runShell('cordon status'), { status: 0, stdout: `${root}/state\n`, stderr: /^$/ });
});

t.test('run and serve print the cause when the daemon cannot start', async (t) => {
  const { runShell, workspace } = createShell(t);
  writeFileSync(join(workspace, 'config.yaml'), 'unknownKey: 1\n');
  t.match(await runShell('CORDON_CONFIG=config.yaml cordon run true'), {
    status: 125,
    stderr: /could not start.*unknownKey/,
  });
  t.match(await runShell('cordon serve --config config.yaml'), { status: 125, stderr: /unknownKey/ });
});

t.test('serve runs the daemon in the foreground until stop', async (t) => {
  const { runShell, runJson, startCli, env } = createShell(t);
  const { child, statusPromise } = startCli('serve');
  await waitUntil(() => existsSync(join(env.CORDON_STATE_DIR, 'cordon.sock')));
  t.equal((await runJson('cordon status --json')).pid, child.pid);
  t.match(await runShell('cordon doctor'), { status: 0, stdout: /bubblewrap +yes[^]*Jobs can run/, stderr: /^$/ });
  await runShell('cordon stop');
  t.equal(await statusPromise, 0);
});

t.test('quarantine lists and restores a protected file that a job created', async (t) => {
  const { runShell, runJson, workspace } = createShell(t);
  t.match(await runShell(`cordon run -c 'echo x >.envrc'`), { stderr: /write denied: .*\.envrc/ });
  t.match((await runShell('cordon quarantine restore ""')).stderr, /got an empty string/);
  const [{ entry }] = (await runJson('cordon quarantine list --json')).entries;
  t.match(
    (await runShell('cordon quarantine list')).stdout,
    new RegExp(`^ENTRY.*\n${entry} .* write .*\\.envrc .*/${entry}\n$`),
  );
  t.strictSame(
    await runShell(`cordon quarantine restore ${entry} && cat .envrc`),
    createSuccessResult(`restored ${workspace}/.envrc\nx\n`),
  );
});
