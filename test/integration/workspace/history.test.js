// Tests the selection, conflicts, patches and retention of a workspace's history.
import { readFileSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { assertSucceeded, CANARY, pathExists, readText } from '../../support/assertions.js';
import { startDaemon } from '../../support/daemon.js';
import { writeConfig } from '../../support/daemon-fixtures.js';

const daemon = await startDaemon(t);
const { createRepository, createWorkspace, runOnHost, runShell } = daemon;
const undoRun = (workspace, params) => daemon.call('workspace.undo', { workspace, ...params });
const listEntries = async (workspace) => (await daemon.call('workspace.history', { workspace })).entries;
const PRINT_UNSAFE_CONFIG_SCRIPT = "printf '[core]\\npager = job-pager\\n'";

async function setRetention(t, history) {
  const reloadConfig = (config) => (writeConfig(daemon, config), daemon.call('reload', {}));
  t.teardown(() => reloadConfig({}));
  await reloadConfig({ history });
}

t.test('workspace.undo reverts the jobs that changed a file, newest first', async (t) => {
  const workspace = createWorkspace({ a: '0' });
  for (const shell of ['printf 1 >a', 'printf 2 >a', 'cat a; touch b; rm b']) await runShell(workspace, shell);
  for (const expected of ['1', '0']) {
    await undoRun(workspace);
    t.equal(readText(workspace, 'a'), expected);
  }
  await t.rejects(undoRun(workspace), { code: 'NOT_FOUND' });
  await t.rejects(undoRun(workspace, { runId: 'unknown' }), { code: 'NOT_FOUND', message: /no run "unknown"/ });
  t.strictSame(
    (await listEntries(workspace)).map(({ kind, description, undone }) => [
      kind === 'job' ? description : kind,
      undone,
    ]),
    [['undo', false], ['undo', false], ['printf 2 >a', true], ['printf 1 >a', true]], // prettier-ignore
  );
});

t.test('workspace.undo changes nothing if a path has changed since, and names that path', async (t) => {
  const workspace = createWorkspace({ a: 'a', b: 'b', 'd/c': 'c' });
  const { runId } = await runShell(workspace, 'printf 1 >a; printf 1 >b; rm -r d; mkdir new');
  runOnHost(workspace, 'printf 2 >b; printf user >new/file');
  await t.rejects(undoRun(workspace), { code: 'FORBIDDEN', message: /"b", "new\/file"/ });
  t.equal(runOnHost(workspace, 'ls -A; cat a b'), 'a\nb\nnew\n12');
  await t.rejects(undoRun(workspace, { paths: ['other'] }), { code: 'NOT_FOUND', message: /did not change "other"/ });
  await undoRun(workspace, { runId: runId.slice(0, 8), paths: ['a', join(workspace, 'd/c')] });
  t.equal(runOnHost(workspace, 'cat a b d/c new/file'), 'a2cuser');
});

t.test('a result and its audit record list at most 100 changed paths, and count the rest', async (t) => {
  const workspace = createWorkspace();
  const { runId, changes } = await runShell(workspace, 'mkdir node_modules; touch node_modules/{1..150} z');
  t.strictSame([changes.added.length, changes.added[0], changes.omitted], [100, 'z', 51]);
  const auditDirectory = join(daemon.stateDir, 'audit');
  const lines = readdirSync(auditDirectory).flatMap((name) =>
    readFileSync(join(auditDirectory, name), 'utf8').split('\n'),
  );
  t.match(
    lines.find((line) => line.includes(runId) && line.includes('"run.end"')),
    /"added":\["z".*"omitted":51/,
  );
});

t.test('workspace.diff returns a patch, without the content of hidden files', async (t) => {
  const workspace = createRepository({}, `mkdir d; echo API_TOKEN=${CANARY} | tee d/.env >d/settings`);
  await runShell(workspace, 'echo b >>a.txt; mv d e; git add a.txt');
  const { patch } = await daemon.call('workspace.diff', { workspace });
  t.match(patch, '--- a/a.txt\n+++ b/a.txt\n@@ -1,1 +1,2 @@\n a\n+b\n');
  t.match(patch, '# .git: changed, not shown\n# d/.env: hidden, not shown\n# d/settings: hidden, not shown\n');
  t.notMatch(patch, CANARY);
  await undoRun(workspace);
  t.notMatch((await runShell(workspace, 'cat d/.env d/settings')).stdout, CANARY);
});

t.test('a .env file that a job wrote is still readable after its removal is undone', async (t) => {
  const workspace = createWorkspace();
  for (const shell of ['echo A=1 >.env', 'rm .env']) await runShell(workspace, shell);
  await undoRun(workspace);
  assertSucceeded(t, await runShell(workspace, 'cat .env'), 'A=1\n');
});

t.test("undo and rollback refuse to restore a job's git config in a directory with a HEAD", async (t) => {
  const expectedRefusal = { code: 'FORBIDDEN', message: /git repository: "d\/config"/ };
  for (const removalScript of ['rm d/config', ': >d/config']) {
    const workspace = createWorkspace();
    const { sandbox } = await daemon.call('sandbox.open', { workspace });
    await runShell(workspace, `mkdir d; ${PRINT_UNSAFE_CONFIG_SCRIPT} >d/config`);
    const checkpoint = await daemon.call('sandbox.checkpoint', { sandbox });
    const { runId } = await daemon.run({ sandbox, shell: removalScript });
    assertSucceeded(t, await runShell(workspace, 'echo ref: refs/heads/main >d/HEAD'));
    await t.rejects(undoRun(workspace, { runId, force: true }), expectedRefusal);
    if (removalScript.startsWith('rm'))
      await t.rejects(daemon.call('sandbox.rollback', { sandbox, ...checkpoint }), expectedRefusal);
  }
});

t.test("workspace.undo restores a bare repository's own config, regardless of a later job's writes", async (t) => {
  const workspace = createWorkspace();
  runOnHost(workspace, 'git init -q --bare r; git -C r config core.pager user');
  const { runId } = await runShell(workspace, 'mv r moved; rm moved/HEAD');
  const script = 'cp -p moved/config $TMPDIR; sed s/user/job1/ $TMPDIR/config >moved/config';
  assertSucceeded(t, await runShell(workspace, `TMPDIR=$(mktemp -d); ${script}; touch -r $TMPDIR/config moved/config`));
  await undoRun(workspace, { runId });
  t.equal(runOnHost(workspace, 'ls; git -C r config core.pager'), 'r\nuser\n');

  const removalResult = await runShell(workspace, 'rm r/HEAD; cp -p r/config r/copy; echo >>r/config');
  await runShell(workspace, 'sed s/user/job1/ r/copy >r/config; touch -r r/copy r/config');
  await undoRun(workspace, { runId: removalResult.runId });
  t.equal(runOnHost(workspace, 'git -C r config core.pager'), 'user\n');
});

t.test("workspace.undo keeps a job's git objects if a later ref may depend on them", async (t) => {
  const workspace = createRepository();
  const countObjects = () => runOnHost(workspace, 'git count-objects');
  const initialCount = countObjects();
  await runShell(workspace, 'echo b >>a.txt; git commit -qam job');
  await undoRun(workspace);
  t.equal(countObjects(), initialCount);
  await runShell(workspace, 'echo b >b.txt; git stash -qu; git stash clear');
  await undoRun(workspace);
  t.equal(countObjects(), initialCount, 'a rewritten index with the same entries is no reference');

  await runShell(workspace, 'echo b >>a.txt; git commit -qam job');
  runOnHost(workspace, 'git branch topic');
  await undoRun(workspace);
  t.equal(runOnHost(workspace, 'git fsck; git log --format=%s main; git show topic:a.txt'), 'one\na\nb\n');

  const worktree = join(workspace, 'task');
  runOnHost(workspace, 'git clone -q --bare . .bare; git -C .bare worktree add -q ../task');
  await runShell(worktree, 'echo c >>a.txt; git commit -qam job');
  runOnHost(worktree, 'git tag user-tag');
  await undoRun(worktree);
  t.equal(runOnHost(worktree, 'git fsck; git show user-tag:a.txt'), 'a\nc\n');
});

t.test('workspace.undo marks an entry as undone if its paths already have their original state', async (t) => {
  const workspace = createWorkspace();
  for (const shell of ['touch first', 'touch second']) await runShell(workspace, shell);
  runOnHost(workspace, 'rm second');
  t.has(await undoRun(workspace), { runId: null });
  await undoRun(workspace);
  t.notOk(pathExists(workspace, 'first'));
});

t.test('workspace.undo with force overwrites later changes, keeps new files, and can be undone', async (t) => {
  const workspace = createWorkspace({ a: '0', b: '0' });
  await runShell(workspace, 'printf 1 >a; rm b; mkdir -p d/e; touch d/e/job');
  runOnHost(workspace, 'printf 22 >a; printf 22 >b; touch d/e/user');
  await t.rejects(undoRun(workspace), { code: 'FORBIDDEN', message: /"a", "b", "d\/e\/user".*--force/ });
  const { runId } = await undoRun(workspace, { force: true });
  t.equal(runOnHost(workspace, 'cat a b; ls d/e'), '00user\n');
  await undoRun(workspace, { runId });
  t.equal(runOnHost(workspace, 'cat a b; ls d/e'), '2222job\nuser\n');
});

t.test('workspace.diff shows a file replaced by a symlink as a deletion and an addition', async (t) => {
  const workspace = createWorkspace({ a: 'a\n' });
  await runShell(workspace, 'ln -sf target a');
  t.match(
    (await daemon.call('workspace.diff', { workspace })).patch,
    /deleted file mode 100644.*new file mode 120000/s,
  );
});

t.test('workspace.diff shows a file that later jobs have changed', async (t) => {
  const workspace = createWorkspace({ a: '0\n' });
  const { runId } = await runShell(workspace, 'echo 1 >a');
  for (const shell of ['echo 22 >a', 'rm a']) await runShell(workspace, shell);
  t.match((await daemon.call('workspace.diff', { workspace, runId })).patch, '\n-0\n+1\n');
});

t.test("a checkout's history is shared with its subdirectories, except those of a nested checkout", async (t) => {
  const workspace = createRepository({ 'src/b.txt': 'b\n' }, 'git init -q nested');
  const [subdirectory, nestedCheckout] = ['src', 'nested'].map((name) => join(workspace, name));
  await runShell(workspace, 'rm a.txt');
  await runShell(subdirectory, 'rm b.txt; mkdir .git');
  await runShell(nestedCheckout, 'touch c.txt');
  const listDeletions = async (directory) => (await listEntries(directory)).map(({ changes }) => changes.deleted);
  t.strictSame(await listDeletions(workspace), [['src/b.txt'], ['a.txt']]);
  t.strictSame(await listDeletions(subdirectory), [['b.txt']]);
  t.match((await daemon.call('workspace.diff', { workspace })).patch, '--- a/src/b.txt');
  t.strictSame((await undoRun(workspace)).changes.added, ['src/b.txt']);
  t.strictSame((await listDeletions(subdirectory)).at(-1), ['../a.txt']);
  t.strictSame((await undoRun(subdirectory, { paths: ['../a.txt'] })).changes.added, ['../a.txt']);
});

t.test('a job that writes to open files during workspace.diff can be undone completely', async (t) => {
  const workspace = createWorkspace({ log: 'log\n', data: 'data\n', removed: 'removed\n' });
  const { sandbox } = await daemon.call('sandbox.open', { workspace });
  const shell = 'rm removed; exec 3>>log 4<>data; echo ready; while :; do echo >&3; done & read; echo job >&4; kill $!';
  const job = { sandbox, ...(await daemon.call('process.start', { sandbox, shell })) };
  await daemon.call('process.read', { ...job, wait: '60s' });
  for (let count = 0; count < 3; count++) await daemon.call('workspace.diff', { workspace });
  await daemon.call('process.write', { ...job, data: '\n' });
  await daemon.call('process.wait', job);
  await daemon.call('sandbox.close', { sandbox });
  await undoRun(workspace);
  t.equal(runOnHost(workspace, 'cat log data removed'), 'log\ndata\nremoved\n');
});

t.test('sandbox.rollback ignores the changes that an earlier rollback reverted', async (t) => {
  const workspace = createWorkspace({ a: '0', b: '0' });
  const { sandbox } = await daemon.call('sandbox.open', { workspace });
  const request = { sandbox, ...(await daemon.call('sandbox.checkpoint', { sandbox })) };
  await daemon.run({ sandbox, shell: 'printf 1 >a' });
  t.strictSame((await daemon.call('sandbox.rollback', request)).changes.modified, ['a']);
  t.strictSame((await daemon.call('sandbox.rollback', request)).changes.modified, []);
  runOnHost(workspace, 'printf user >a');
  await daemon.run({ sandbox, shell: 'printf 1 >b' });
  await daemon.call('sandbox.rollback', request);
  t.equal(runOnHost(workspace, 'cat a b'), 'user0');
});

t.test('a refused sandbox.rollback kills no command', async (t) => {
  const workspace = createWorkspace({ a: '0' });
  const { sandbox } = await daemon.call('sandbox.open', { workspace });
  const request = { sandbox, ...(await daemon.call('sandbox.checkpoint', { sandbox })) };
  await daemon.run({ sandbox, shell: 'printf 1 >a' });
  const job = { sandbox, ...(await daemon.call('process.start', { sandbox, shell: 'exec 3>log; echo ready; cat' })) };
  await daemon.call('process.read', { ...job, wait: '60s' });
  runOnHost(workspace, 'printf user >a');
  for (const shell of [':', 'printf job >a']) {
    await daemon.run({ sandbox, shell });
    await t.rejects(daemon.call('sandbox.rollback', request), { code: 'FORBIDDEN', message: /"a"/ });
  }
  t.has(await daemon.call('process.wait', { ...job, timeout: '1ms' }), { running: true });
  await daemon.call('sandbox.close', { sandbox });
});

t.test('workspace.undo reverts files.remove and sandbox.apply', async (t) => {
  const workspace = createWorkspace({ 'd/a': 'a', b: 'b' });
  const liveSandbox = await daemon.call('sandbox.open', { workspace });
  await daemon.call('files.remove', { ...liveSandbox, path: 'd', recursive: true });
  const stagedSandbox = await daemon.call('sandbox.open', { workspace, writes: 'staged' });
  t.equal(
    (await daemon.call('run', { ...stagedSandbox, shell: 'printf 1 >b; mkdir e; touch e/f' })).changes,
    undefined,
  );
  await daemon.call('sandbox.apply', stagedSandbox);
  t.strictSame(
    (await listEntries(workspace)).map(({ kind }) => kind),
    ['apply', 'files'],
  );
  await undoRun(workspace);
  await undoRun(workspace);
  t.equal(runOnHost(workspace, 'ls -A; cat d/a b'), 'b\nd\nab');
});

t.test('a call fails with a denial if it would destroy a file that cannot be saved', async (t) => {
  await setRetention(t, { maxSize: '1MB' });
  const workspace = createWorkspace({ data: 'x'.repeat(2 ** 21), 'node_modules/data': 'x'.repeat(2 ** 21), a: 'a' });
  const { denials, exitCode } = await runShell(workspace, 'rm -r a node_modules && ! rm data && ! truncate -s0 data');
  t.equal(exitCode, 0);
  t.match(denials, [{ kind: 'write', rule: 'history', target: join(workspace, 'data'), hint: /history\.maxSize/ }]);
  t.has(await undoRun(workspace), { skipped: ['node_modules'] });
  t.equal(runOnHost(workspace, 'ls; wc -c <data'), `a\ndata\n${2 ** 21}\n`);
});

t.test('a job that fills the history can be undone, after a later small job too', async (t) => {
  await setRetention(t, { maxSize: '1MB' });
  const workspace = createWorkspace(
    Object.fromEntries(Array.from({ length: 50 }, (_, index) => [`file${index}`, 'x'.repeat(2 ** 15)])),
  );
  const { runId, exitCode } = await runShell(workspace, 'for file in file*; do echo >$file; done; rm file*');
  t.equal(exitCode, 1);
  await runShell(workspace, 'touch other');
  await undoRun(workspace, { runId });
  t.equal(runOnHost(workspace, 'cat file* | wc -c'), `${50 * 2 ** 15}\n`);
});

t.test('an undo that is too large to be saved evicts no entry', async (t) => {
  await setRetention(t, { maxSize: '1MB' });
  const [otherWorkspace, workspace] = [createWorkspace({ data: 'x'.repeat(300_000) }), createWorkspace()];
  await runShell(otherWorkspace, 'rm data');
  await runShell(workspace, 'for name in {1..30}; do yes | head -c 40000 >$name; done');
  await t.rejects(undoRun(workspace), { code: 'TOO_LARGE', message: /history\.maxSize/ });
  await undoRun(otherWorkspace);
  t.ok(pathExists(otherWorkspace, 'data'));
});

t.test('workspace.undo refuses a run whose first entry was evicted, unless it is forced', async (t) => {
  await setRetention(t, { maxSize: '1MB' });
  const content = 'x'.repeat(600_000);
  const workspace = createWorkspace({ first: content, second: content });
  const { sandbox } = await daemon.call('sandbox.open', { workspace });
  const shell = 'rm first; echo ready; read; rm second';
  const job = { sandbox, ...(await daemon.call('process.start', { sandbox, shell })) };
  await daemon.call('process.read', { ...job, wait: '60s' });
  await daemon.call('sandbox.checkpoint', { sandbox });
  await daemon.call('process.write', { ...job, data: '\n' });
  await daemon.call('process.wait', job);
  await t.rejects(undoRun(workspace), { code: 'NOT_FOUND', message: /removed the first changes/ });
  t.strictSame((await undoRun(workspace, { force: true })).changes.added, ['second']);
});

t.test('history.maxAge needs a unit, and history.rebuildable rejects a pattern', async (t) => {
  await setRetention(t, { maxAge: '90d' });
  await t.rejects(setRetention(t, { maxAge: 7 }), { message: /maxAge.*with a unit.*got 7/ });
  await t.rejects(setRetention(t, { rebuildable: ['di*'] }), { message: /no slash or wildcard/ });
});

t.test('retention evicts rebuildable content first, then the oldest entries', async (t) => {
  await setRetention(t, { maxSize: '1MB' });
  const content = 'x'.repeat(400_000);
  const workspace = createWorkspace({ first: content, 'node_modules/m': content, second: content, third: content });
  const { sandbox } = await daemon.call('sandbox.open', { workspace });
  const checkpoint = await daemon.call('sandbox.checkpoint', { sandbox });
  const removePath = (path) => daemon.call('run', { sandbox, shell: `rm -r ${path}` });
  const listDescriptions = async () => (await listEntries(workspace)).map(({ description }) => description.slice(6));
  for (const path of ['first', 'node_modules', 'second']) await removePath(path);
  t.strictSame(await listDescriptions(), ['second', 'node_modules', 'first']);
  await removePath('third');
  t.strictSame(await listDescriptions(), ['third', 'second', 'node_modules']);
  await t.rejects(daemon.call('sandbox.rollback', { sandbox, ...checkpoint }), {
    code: 'NOT_FOUND',
    message: /expired/,
  });
  await t.rejects(daemon.call('sandbox.rollback', { sandbox, checkpoint: 'unknown' }), { code: 'NOT_FOUND' });
  await setRetention(t, { maxAge: '1ms' });
  t.strictSame(await listEntries(workspace), []);
  t.notOk(pathExists(workspace, 'first'));
});

t.test("the user's files are not treated as rebuildable after a job moves them into node_modules", async (t) => {
  await setRetention(t, { maxSize: '1MB' });
  const workspace = createWorkspace({ 'src/data': 'x'.repeat(2 ** 21) });
  const result = await runShell(workspace, 'mkdir node_modules; mv src node_modules; rm -r node_modules');
  t.match(result, { exitCode: 1, denials: [{ rule: 'history' }] });
  t.ok(pathExists(workspace, 'node_modules/src/data'));
});
