// Tests `cordon cache`, the separation of the stores, and their size limit.
import { readdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { startDaemon, waitUntil } from '../../support/daemon.js';
import { connectAsPrincipal, expectRefusal, runCli, writeConfig } from '../../support/daemon-fixtures.js';

const daemon = await startDaemon(t, { config: { caches: { maxSize: '1MB' } } });
const policy = { extends: 'workspace', filesystem: { persist: ['~/.state'] } };
const listNames = async (workspace, client = daemon) =>
  (await client.call('cache.list', { workspace })).entries.map(({ name }) => name.split('.')[0]).sort();

t.test('cache clear empties the caches of one workspace, also in an open sandbox, and keeps the rest', async (t) => {
  const [workspace, otherWorkspace] = [daemon.createWorkspace(), daemon.createWorkspace()];
  const script =
    'mkdir ~/.npm/locked; touch ~/.npm/locked/a; chmod 0 ~/.npm/locked; echo 1 | tee ~/.cache/pip/a >~/.state/a';
  for (const directory of [workspace, otherWorkspace]) await daemon.runShell(directory, script, { policy });
  const { sandbox } = await daemon.call('sandbox.open', { workspace, policy });
  t.match((await runCli(daemon, ['cache', 'list', '-w', workspace])).stdout, /^pip +\S+ +\S+ +owner +\S+\/ws1$/m);

  t.equal((await runCli(daemon, ['cache', 'clear', '-w', workspace, 'pip'])).status, 0);
  t.strictSame(await listNames(workspace), ['npm', 'persist']);
  await runCli(daemon, ['cache', 'clear', '-w', workspace]);
  t.strictSame(await listNames(workspace), ['persist']);
  t.equal((await daemon.run({ sandbox, shell: 'ls ~/.npm/; touch ~/.npm/b && ls ~/.npm/' })).stdout, 'b\n');
  t.strictSame(await listNames(otherWorkspace), ['npm', 'persist', 'pip']);
  t.match(await runCli(daemon, ['cache', 'clear', '--all', 'npn']), { status: 125, stderr: /no cache is named "npn"/ });
  await runCli(daemon, ['cache', 'clear', '--all', '--persist']);
  t.strictSame(await listNames(), []);
  await daemon.call('sandbox.close', { sandbox });
});

t.test('a staged job does not share the store of the jobs that write the workspace', async (t) => {
  const workspace = daemon.createWorkspace();
  const { sandbox } = await daemon.call('sandbox.open', { workspace, writes: 'staged' });
  t.equal((await daemon.run({ sandbox, shell: 'echo staged | tee ~/.npm/a' })).stdout, 'staged\n');
  t.equal((await daemon.runShell(workspace, 'ls ~/.npm/')).stdout, '');
  await daemon.call('sandbox.close', { sandbox });
});

t.test('a job that writes one subdirectory shares no store with jobs that have other write grants', async (t) => {
  const workspace = daemon.createWorkspace({ 'out/a': '' });
  const policies = ['read-only', { extends: 'read-only', filesystem: { write: ['./out'] } }, 'workspace'];
  for (const expectedOutput of ['', 'a\n'])
    for (const policy of policies)
      t.equal((await daemon.runShell(workspace, 'ls ~/.npm/; touch ~/.npm/a', { policy })).stdout, expectedOutput);
});

t.test('the daemon removes the entries that a job creates as siblings of the stored directories', async (t) => {
  const workspace = daemon.createWorkspace();
  const script = 'cd -P ~/.npm/..; mkdir __proto__; echo 1 | tee file __proto__/a >npm/a';
  t.equal((await daemon.runShell(workspace, script)).exitCode, 0);
  const listScript = 'cd -P ~/.npm/..; ls -d file __proto__ npm/a';
  await waitUntil(async () => {
    await listNames(workspace);
    return (await daemon.runShell(workspace, listScript)).stdout === 'npm/a\n';
  });
});

t.test('the daemon empties the least recently used caches when the stores exceed caches.maxSize', async (t) => {
  const [oldWorkspace, newWorkspace] = [daemon.createWorkspace(), daemon.createWorkspace()];
  for (const workspace of [oldWorkspace, newWorkspace])
    await daemon.runShell(workspace, 'head -c 600K /dev/urandom >~/.npm/a; echo 1 >~/.state/a', { policy });
  await waitUntil(async () => !(await listNames(oldWorkspace)).includes('npm'));
  t.strictSame([await listNames(oldWorkspace), await listNames(newWorkspace)], [['persist'], ['npm', 'persist']]);
});

t.test('the stores persist across a restart, except the caches of a workspace that was deleted', async (t) => {
  const [workspace, deletedWorkspace] = [daemon.createWorkspace(), daemon.createWorkspace()];
  for (const directory of [workspace, deletedWorkspace]) await daemon.runShell(directory, 'echo kept >~/.npm/a');
  const countStores = () => readdirSync(join(daemon.stateDir, 'caches')).length;
  const storeCount = countStores();
  await daemon.stop();
  rmSync(deletedWorkspace, { recursive: true });
  await daemon.start();
  t.equal((await daemon.runShell(workspace, 'cat ~/.npm/a')).stdout, 'kept\n');
  await waitUntil(() => countStores() === storeCount - 1);
  t.strictSame(await listNames(deletedWorkspace), []);
});

t.test('run refuses a filesystem.persist entry outside the home directory, or one that overlaps a grant', async (t) => {
  const workspace = daemon.createWorkspace();
  const runWithPersist = (path, read = []) =>
    expectRefusal(daemon.runShell(workspace, 'true', { policy: { filesystem: { persist: [path], read } } }));
  for (const path of ['~', '~/', '/var/lib/tool', 'state', '~/../other', '~/.'])
    t.match(await runWithPersist(path), { code: 'INVALID_POLICY', message: /inside the home directory/ }, path);
  t.match(await runWithPersist('~/.state', ['~']), { code: 'INVALID_POLICY', message: /overlaps/ });
});

t.test("a principal neither lists nor clears another principal's store", async (t) => {
  const workspace = daemon.createWorkspace();
  const agent = { policies: ['workspace'], workspaces: [workspace] };
  writeConfig(daemon, { principals: { first: agent, second: agent, admin: { roles: ['owner'] } } });
  await daemon.call('reload');
  const [firstClient, secondClient, ownerClient] = await Promise.all(
    ['first', 'second', 'admin'].map((name) => connectAsPrincipal(t, daemon, name)),
  );
  await firstClient.run({ workspace, shell: 'echo first >~/.npm/a' });
  t.equal((await secondClient.run({ workspace, shell: 'ls ~/.npm/' })).stdout, '');
  t.strictSame(await secondClient.call('cache.clear', { persist: true }), { entries: [] });
  t.strictSame(await listNames(undefined, secondClient), []);
  t.equal((await firstClient.run({ workspace, shell: 'cat ~/.npm/a' })).stdout, 'first\n');
  t.match((await ownerClient.call('cache.list', { workspace })).entries, [{ principal: 'first', name: 'npm' }]);
});
