import { existsSync, rmSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { startDaemon, waitUntil } from '../../support/daemon.js';
import {
  runCli,
  startBlockedJob,
  readAuditRecords,
  expectRefusal,
  connectAsPrincipal,
  startHttpServer,
  writeConfig,
  writePolicies,
} from '../../support/daemon-fixtures.js';

const daemon = await startDaemon(t);
const [workspace, otherWorkspace] = [daemon.createWorkspace(), daemon.createWorkspace()];
const { host, requests } = await startHttpServer(t);
writePolicies(daemon, { server: { network: { allow: [host], expose: [8000] } } });
const permissions = {
  policies: ['sealed', 'workspace', 'server'],
  workspaces: [workspace, otherWorkspace],
  exposePorts: true,
};
const createConfig = (permissionOverrides, overrides) => ({
  principals: { ann: { ...permissions, ...permissionOverrides }, admin: { roles: ['owner'] } },
  ...overrides,
});
writeConfig(daemon, createConfig());
await daemon.call('reload');
const [ann, admin] = await Promise.all(['ann', 'admin'].map((name) => connectAsPrincipal(t, daemon, name)));
const reloadConfig = (...overrides) => {
  writeConfig(daemon, createConfig(...overrides));
  return admin.call('reload');
};

await t.test('staged changes can only be discarded after a reload removes access to their workspace', async (t) => {
  const link = join(otherWorkspace, 'link');
  symlinkSync(workspace, link);
  const sandboxRef = await ann.call('sandbox.open', { workspace: link, writes: 'staged' });
  await ann.run({ ...sandboxRef, shell: 'echo new > file' });
  await ann.call('sandbox.close', sandboxRef);
  t.match(await ann.call('sandbox.diff', sandboxRef), { patch: /\+new/ });
  await reloadConfig({ workspaces: [otherWorkspace] });
  for (const method of ['sandbox.changes', 'sandbox.diff', 'sandbox.apply'])
    t.match(await expectRefusal(ann.call(method, sandboxRef)), { code: 'FORBIDDEN' });
  t.notOk(existsSync(join(workspace, 'file')));
  t.match(await ann.call('sandbox.discard', sandboxRef), { discarded: [{ path: 'file' }] });
});

await t.test('a queued run gets BUSY if a reload changes the configuration', async (t) => {
  const queueDuringReload = async (overrides) => {
    await reloadConfig({ concurrency: 1 });
    const blockedJob = await startBlockedJob(ann);
    const pendingResults = Promise.allSettled([ann.run({ argv: ['true'] })]);
    await waitUntil(async () => (await admin.call('status')).jobs.queued === 1);
    await reloadConfig({ concurrency: 1 }, overrides);
    await blockedJob.release();
    return (await pendingResults)[0];
  };
  t.match(await queueDuringReload(), { value: { exitCode: 0 } });
  t.match(await queueDuringReload({ approvals: { policies: ['sealed'] } }), { reason: { code: 'BUSY' } });
});

await t.test("reload closes an open sandbox's ports and applies its new budget", async (t) => {
  await reloadConfig();
  const sandboxRef = await ann.call('sandbox.open', { policy: 'server' });
  const countPorts = async () => (await ann.call('sandbox.list')).sandboxes[0].ports.length;
  await ann.call('ports.expose', { ...sandboxRef, port: 8000 });
  const curlCommand = `curl -s -H 'Connection: close' http://${host}/[1-2]`;
  await ann.run({ ...sandboxRef, shell: `(until [ -e run ]; do sleep 0.02; done; ${curlCommand}) >/dev/null 2>&1 &` });
  await reloadConfig();
  t.equal(await countPorts(), 1);
  await reloadConfig({ exposePorts: false, budget: { networkRequests: 1 } });
  t.equal(await countPorts(), 0);
  await ann.call('files.write', { ...sandboxRef, path: 'run', data: '' });
  await waitUntil(async () => (await readAuditRecords(daemon, { type: 'denial', text: 'budget.networkRequests' }))[0]);
  t.equal(requests.length, 1);
});

await t.test('a missing configuration file is treated as empty, unless principals were configured', async (t) => {
  const expectedFailure = { status: 125, stderr: /config\.yaml does not exist.*create an empty file/ };
  const tokenDirectory = join(daemon.stateDir, 'tokens');
  const startWithoutConfig = async () => {
    await daemon.stop();
    rmSync(daemon.configFile);
    return runCli(daemon, ['serve']);
  };
  await daemon.stop();
  rmSync(tokenDirectory, { recursive: true });
  t.match(await startWithoutConfig(), expectedFailure, 'the last configuration had principals');

  writeConfig(daemon, '');
  await daemon.start();
  await connectAsPrincipal(t, daemon, 'ann').catch(() => undefined);
  t.match(await startWithoutConfig(), expectedFailure, 'the state directory contains a token');

  rmSync(tokenDirectory, { recursive: true });
  await daemon.start();
  t.match(await daemon.run({ argv: ['true'] }), { exitCode: 0 });
});
