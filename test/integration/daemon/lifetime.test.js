import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, rmSync, statSync } from 'node:fs';
import { dirname } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { DAEMON_SCRIPT } from '../../../src/common/installation.ts';
import { connectClient, startDaemon, waitUntil } from '../../support/daemon.js';
import {
  runCli,
  startBlockedJob,
  readAuditRecords,
  expectRefusal,
  writeConfig,
} from '../../support/daemon-fixtures.js';

const daemon = await startDaemon(t);

await t.test('only the owner can access the socket and the state directory', async (t) => {
  const modes = [daemon.socket, dirname(daemon.socket), daemon.stateDir].map((path) => statSync(path).mode & 0o777);
  t.same(modes, [0o600, 0o700, 0o700]);
});

await t.test('a second serve on the same socket exits 125, and the first daemon keeps running', async (t) => {
  t.match(await runCli(daemon, ['serve']), { status: 125, stderr: /already listening/ });
  t.equal((await daemon.call('status')).pid, daemon.process.pid);
});

await t.test('reload applies a valid configuration, and keeps the previous one if the file is invalid', async (t) => {
  const tools = { two: { description: 'Two', code: '2', sideEffects: 'none' } };
  writeConfig(daemon, { tools });
  t.match(await runCli(daemon, ['reload']), { status: 0 });
  t.match(await daemon.call('tools.call', { name: 'two' }), { value: 2 });

  const invalidConfigs = [
    ['tools: {}\nceilling: {}', /config.yaml:2: .*Did you mean "ceiling"/],
    [{ approvals: { policies: ['workspce'] } }, /unknown policy "workspce"/],
    [{ approvals: { secrets: ['KEY'] } }, /unknown secret "KEY"/],
    [{ redact: ['x'], vault: { keyFile: '/key' } }, /"redact", "vault" cannot change/],
  ];
  for (const [config, message] of invalidConfigs) {
    writeConfig(daemon, config);
    t.match(await expectRefusal(daemon.call('reload')), { code: 'INVALID_POLICY', message });
  }
  rmSync(daemon.configFile);
  t.match(await expectRefusal(daemon.call('reload')), { message: /missing, unreadable/ });
  t.match(await daemon.call('tools.list'), { tools: [{ name: 'two' }] });
  t.equal((await readAuditRecords(daemon, { type: 'config.rejected' })).length, 5);
});

await t.test('SIGHUP reloads the configuration without stopping jobs', async (t) => {
  const job = await startBlockedJob(daemon.client);
  writeConfig(daemon, {});
  daemon.process.kill('SIGHUP');
  await waitUntil(async () => (await daemon.call('tools.list')).tools.length === 0);
  t.match(await job.release(), { exitCode: 0 });
});

await t.test('a daemon replaces the stale socket of a killed daemon', async (t) => {
  await daemon.stop('SIGKILL');
  t.ok(existsSync(daemon.socket));
  await daemon.start();
  t.match(await daemon.run({ argv: ['true'] }), { exitCode: 0 });
});

await t.test('a stopping daemon finishes running jobs and refuses new ones', async (t) => {
  const job = await startBlockedJob(daemon.client);
  daemon.process.kill('SIGTERM');
  await waitUntil(() => !existsSync(daemon.socket));
  t.match(await expectRefusal(daemon.run({ argv: ['true'] })), { code: 'BUSY', message: /stopping/ });
  t.match(await job.release(), { outcome: 'exited', exitCode: 0 });
  t.same(await daemon.exitPromise, [0, null]);
  t.match((await readAuditRecords(daemon)).at(-1), { type: 'daemon.stop', reason: 'SIGTERM' });
});

await t.test('stop --now kills every job', async (t) => {
  await daemon.start();
  const job = await startBlockedJob(daemon.client);
  t.match(await runCli(daemon, ['stop', '--now']), { status: 0 });
  t.match(await job.resultPromise, { outcome: 'cancelled' });
  await daemon.exitPromise;
  t.match((await readAuditRecords(daemon)).at(-1), { reason: 'asked to stop now' });
});

await t.test('an autostarted daemon exits after idleExit, unless a sandbox is open', async (t) => {
  writeConfig(daemon, { idleExit: '500ms' });
  const command = ['-u', 'NODE_OPTIONS', process.execPath, DAEMON_SCRIPT, '--idle-exit'];
  let child, exitPromise;
  t.teardown(() => child.kill());
  const openSandbox = async () => {
    const client = await connectClient(daemon.socket);
    return client.call('sandbox.open').finally(() => client.socket.destroy());
  };
  const sandboxRef = await waitUntil(() => {
    // Under load, idleExit can expire before the first connection, so respawn a daemon that has exited.
    if (!child || child.exitCode !== null) {
      child = spawn('env', command, { env: daemon.env, stdio: 'ignore' });
      exitPromise = once(child, 'exit');
    }
    return openSandbox().catch(() => undefined);
  });
  // Exceeds two idleExit periods.
  await sleep(1200);
  const client = await connectClient(daemon.socket);
  await client.call('sandbox.close', sandboxRef);
  client.socket.destroy();
  t.same(await exitPromise, [0, null]);
  t.match((await readAuditRecords(daemon)).at(-1), { reason: 'idle' });
});
