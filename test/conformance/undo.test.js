// Tests that a job's changes to a live workspace are reported and can be undone, on every backend.
import t from 'tap';
import { assertSucceeded, pathExists, readText, runWithHostScript } from '../support/assertions.js';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t);
const { createRepository, createWorkspace, runOnHost, runShell } = daemon;
const LIST_TREE_SCRIPT =
  'find . -printf "%p %y %m %l\\n" -type f -printf "%n %T@\\n" -exec cksum {} + | sed -E "s/(\\.[0-9]{3})[0-9]{7}$/\\1/" | sort';
const undoChanges = (workspace, params) => daemon.call('workspace.undo', { workspace, ...params });

testEachBackend('workspace.undo restores the changes that git reset and git clean removed', async (t) => {
  const workspace = createRepository(
    { 'src/b.txt': 'b\n' },
    'echo edit >>a.txt; git add a.txt; mkdir new; echo c >new/c.txt',
  );
  const result = await runShell(workspace, 'git reset -q --hard; git clean -qfd');
  t.strictSame(result.changes, { added: [], modified: ['.git', 'a.txt'], deleted: ['new/c.txt'], omitted: 0 });
  // git status rewrites the index, which is neither a change nor a conflict.
  runOnHost(workspace, 'touch -d 2020-01-01 src/b.txt');
  t.strictSame((await runShell(workspace, 'git status')).changes, { added: [], modified: [], deleted: [], omitted: 0 });
  t.has(await undoChanges(workspace), { undone: result.runId, skipped: [] });
  t.equal(runOnHost(workspace, 'git status --short; cat a.txt new/c.txt'), 'M  a.txt\n?? new/\na\nedit\nc\n');
});

testEachBackend('workspace.undo restores a repository after rm -rf .git, and can itself be undone', async (t) => {
  const workspace = createRepository();
  const originalTree = runOnHost(workspace, LIST_TREE_SCRIPT);
  const { changes } = await runShell(workspace, 'rm -rf .git; git config -f a.txt a.b c');
  t.strictSame(changes.deleted, ['.git']);
  const modifiedTree = runOnHost(workspace, LIST_TREE_SCRIPT);
  t.not(modifiedTree, originalTree);
  const { runId } = await undoChanges(workspace);
  t.equal(runOnHost(workspace, LIST_TREE_SCRIPT), originalTree);
  await undoChanges(workspace, { runId });
  t.equal(runOnHost(workspace, LIST_TREE_SCRIPT), modifiedTree);
});

testEachBackend('workspace.undo reverts renames, writes, mappings, truncation, modes and links', async (t) => {
  const workspace = createWorkspace({
    'd/e/f': 'f\n',
    'd/g': 'g\n',
    h: 'h\n',
    mapped: 'mapped',
    forged: 'aaa',
    '.env.example': 'A=\n',
  });
  runOnHost(workspace, 'ln h d/link; ln -s h symlink; mkdir -m 555 empty; chmod 640 d/g');
  const originalTree = runOnHost(workspace, LIST_TREE_SCRIPT);
  const script = `set -e; mv d moved; echo more >>moved/e/f; gzip moved/g; mkdir d; echo new >d/g; truncate -s1 h
    ln -sfn d symlink; rmdir empty; echo file >empty; chmod 700 moved/e .env.example; echo B=1 >.env; git init -q
    copy=$(mktemp); cp -p forged $copy; printf bbb 1<>forged; touch -r $copy forged
    python3 -c 'import mmap; f = open("mapped", "r+b"); mmap.mmap(f.fileno(), 0)[0] = 65'`;
  assertSucceeded(t, await runShell(workspace, script));
  await undoChanges(workspace);
  t.equal(runOnHost(workspace, LIST_TREE_SCRIPT), originalTree);
});

testEachBackend('workspace.undo removes guarded files that a job created, moved and changed again', async (t) => {
  const workspace = createWorkspace({ 'a.txt': 'a\n' });
  const originalTree = runOnHost(workspace, LIST_TREE_SCRIPT);
  const script = `set -e; mkdir -p first/inner; echo A=1 >first/inner/.env; echo a=1 >first/.npmrc; git init -q first
    mv first second; echo A=2 >second/inner/.env; rm second/.npmrc; git -C second config user.name job
    mv second/inner second/renamed; echo A=3 >second/renamed/.env`;
  const result = await runShell(workspace, script);
  assertSucceeded(t, result);
  t.strictSame(result.changes, {
    added: ['second/.git', 'second/renamed/.env'],
    modified: [],
    deleted: [],
    omitted: 0,
  });
  await undoChanges(workspace);
  t.equal(runOnHost(workspace, LIST_TREE_SCRIPT), originalTree);
});

testEachBackend("workspace.undo keeps a file that the host adds to a job's new directory during the job", async (t) => {
  const workspace = createWorkspace({ 'd/a': 'a\n' });
  const { changes } = await runWithHostScript(daemon, workspace, {
    beforeScript: 'mkdir -p out/inner; echo job >out/inner/job; ln d/a out/link; echo job >d/new; mv d moved',
    hostScript: 'echo user | tee out/inner/user moved/user',
    afterScript: 'mv out/inner out/renamed',
  });
  t.notMatch(changes.added.join(), 'user');
  await t.rejects(undoChanges(workspace), { code: 'FORBIDDEN', message: /"moved\/user", "out\/renamed\/user"\./ });
  await undoChanges(workspace, { force: true });
  t.equal(runOnHost(workspace, 'find */ -type f | sort'), 'd/a\nmoved/user\nout/renamed/user\n');
});

testEachBackend('sandbox.rollback restores the files, and kills only a command that is writing one', async (t) => {
  const workspace = createWorkspace({ 'a.txt': 'a\n' });
  const { sandbox } = await daemon.call('sandbox.open', { workspace });
  const runCommand = (shell) => daemon.call('run', { sandbox, shell });
  const startProcess = async (shell) => (await daemon.call('process.start', { sandbox, shell })).process;
  const idleProcess = await startProcess('exec cat');
  const logProcess = await startProcess('exec 3>log; echo ready; exec cat >&3');
  await daemon.call('process.read', { sandbox, process: logProcess, wait: '60s' });
  const hostSignals = [];
  process.on('SIGCONT', (signal) => hostSignals.push(signal));
  const firstCheckpoint = await daemon.call('sandbox.checkpoint', { sandbox });
  await runCommand('echo b >a.txt; mkdir d; echo c >d/c.txt');
  await daemon.call('files.write', { sandbox, path: 'new/e.txt', data: 'e' });
  const secondCheckpoint = await daemon.call('sandbox.checkpoint', { sandbox });
  t.has(await daemon.call('sandbox.rollback', { sandbox, ...firstCheckpoint }), { stopped: 0 });
  t.equal(runOnHost(workspace, 'ls; cat a.txt'), 'a.txt\nlog\na\n');

  await daemon.call('process.write', { sandbox, process: logProcess, data: 'line\n' });
  await runCommand('until [ -s log ]; do sleep 0.01; done');
  t.has(await daemon.call('sandbox.rollback', { sandbox, ...secondCheckpoint }), { stopped: 1 });
  t.strictSame(
    [readText(workspace, 'a.txt'), readText(workspace, 'log'), pathExists(workspace, 'new/e.txt')],
    ['b\n', '', true],
  );
  t.has(await daemon.call('process.wait', { sandbox, process: idleProcess, timeout: '1ms' }), { running: true });
  await daemon.call('sandbox.close', { sandbox });
  t.strictSame(hostSignals, [], 'a process outside the sandbox is not paused');
});

testEachBackend("sandbox.rollback removes a command's files from a directory that a running one created", async (t) => {
  const workspace = createWorkspace();
  const { sandbox } = await daemon.call('sandbox.open', { workspace });
  const checkpoint = await daemon.call('sandbox.checkpoint', { sandbox });
  const { process } = await daemon.call('process.start', { sandbox, shell: 'mkdir out; echo ready; exec cat' });
  await daemon.call('process.read', { sandbox, process, wait: '60s' });
  await daemon.call('run', { sandbox, shell: 'mkdir out/inner; echo a | tee out/a out/inner/b' });
  await daemon.call('sandbox.rollback', { sandbox, ...checkpoint });
  t.equal(pathExists(workspace, 'out'), false);
  await daemon.call('sandbox.close', { sandbox });
});

testEachBackend('a job cannot change a saved file through a descriptor of the file that it deleted', async (t) => {
  const workspace = createWorkspace({ 'a.txt': 'a\n' });
  await runShell(
    workspace,
    'exec 3<a.txt; rm a.txt; echo job >/proc/self/fd/3; ln -L /proc/self/fd/3 b.txt && echo job >b.txt',
  );
  await undoChanges(workspace);
  t.equal(runOnHost(workspace, 'ls; cat a.txt'), 'a.txt\na\n');
});
