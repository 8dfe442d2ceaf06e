// state-v1.tar.gz contains a state directory, its configuration and its workspaces, written by commit 7d13120.
// The daemon was killed during a job, and an apply was killed after it wrote its journal. All values are canaries.
import { execFileSync } from 'node:child_process';
import { globSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { Vault } from '../../../src/access/vault.ts';
import { verifyAuditLog } from '../../../src/audit/readers.ts';
import { startDaemon } from '../../support/daemon.js';
import { runCli, readAuditRecords } from '../../support/daemon-fixtures.js';

const ORIGINAL_ROOT = '/tmp/cordon-state-v1';

const daemon = await startDaemon(t);
const root = daemon.directory;
const readText = (path) => readFileSync(join(root, path), 'utf8');
await daemon.stop();
rmSync(daemon.stateDir, { recursive: true });
const archive = join(import.meta.dirname, 'state-v1.tar.gz');
execFileSync('tar', ['-C', root, '--xattrs', '--no-same-owner', '-xzf', archive]);
// Relocates the absolute paths. The audit log is not modified.
const patterns = ['state/staged/*/stage.jsonl', 'state/quarantine/**/*.json*', 'state/last-config.json'];
for (const path of globSync(patterns, { cwd: root }))
  writeFileSync(join(root, path), readText(path).replaceAll(ORIGINAL_ROOT, root));
const { token, stages, head } = JSON.parse(readText('expected.json'));
await daemon.start();

await t.test('hello accepts a stored token', async (t) => {
  t.has(await daemon.call('hello', { token }), { principal: 'agent' });
});

await t.test(
  'verifyAuditLog accepts the stored log, which retains the recorded stdout and a run.end for the interrupted job',
  async (t) => {
    t.has(await verifyAuditLog(join(daemon.stateDir, 'audit'), { head }), { ok: true });
    const endRecords = await readAuditRecords(daemon, { type: 'run.end' });
    t.strictSame(
      endRecords.map(({ outcome }) => outcome),
      [...Array(5).fill('exited'), 'interrupted'],
    );
    t.equal(endRecords[0].content.stdout, 'canary-output\n');
  },
);

await t.test('Vault.get decrypts a stored secret', async (t) => {
  t.equal(await new Vault(daemon.stateDir, {}, {}).get('CANARY'), 'canary-vault-value');
});

await t.test('run is refused with BUDGET_EXCEEDED for a stored, exhausted budget', async (t) => {
  await t.rejects(daemon.run({ argv: ['true'], task: 'nightly' }), { code: 'BUDGET_EXCEEDED', message: /2 of 2/ });
});

await t.test('sandbox.changes and sandbox.diff return all stored staged changes', async (t) => {
  const { changes } = await daemon.call('sandbox.changes', { sandbox: stages.staged });
  t.strictSame(changes.map(({ path }) => path).sort(), ['added', 'deleted', 'edited']);
  const { patch } = await daemon.call('sandbox.diff', { sandbox: stages.staged });
  for (const line of ['+new', '-old', '-before', '+after']) t.ok(patch.split('\n').includes(line), line);
});

await t.test('startup rolls back the interrupted apply, and sandbox.apply then succeeds', async (t) => {
  t.strictSame(readdirSync(join(root, 'applying')), ['keep']);
  t.strictSame(globSync('state/staged/*/journal.jsonl', { cwd: root }), []);
  await daemon.call('sandbox.apply', { sandbox: stages.applying });
  t.strictSame([readText('applying/one'), readText('applying/two')], ['one\n', 'two\n']);
});

await t.test("quarantine.restore restores a stored entry and the interrupted job's file", async (t) => {
  const { entries } = await daemon.call('quarantine.list', {});
  t.strictSame(entries.map(({ path }) => path).sort(), [join(root, 'crashed/.envrc'), join(root, 'live/.envrc')]);
  for (const { entry } of entries) await daemon.call('quarantine.restore', { entry });
  t.strictSame([readText('live/.envrc'), readText('crashed/.envrc')], ['canary-quarantined\n', 'canary-crashed\n']);
});

await t.test('profile lock --check lists only the policies whose rules have changed', async (t) => {
  const { stdout, stderr } = await runCli(daemon, ['profile', 'lock', '--check']);
  t.strictSame((stdout + stderr).match(/(?<=policies\.)[\w-]+(?= has changed)/g).sort(), [
    'packages',
    'read-only',
    'workspace',
    'workspace-unmasked',
  ]);
});
