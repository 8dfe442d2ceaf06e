// History, undo, checkpoints and forks through the client, the CLI and the model's tools, on one daemon.
import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { testCordon } from 'cordon/testing';
import t from 'tap';
import { openToolbox } from '../../../src/client/integrations/toolbox.ts';
import { createShell, createSuccessResult } from '../../support/shell.js';

const { client, env, options, workspace: rootDirectory } = await testCordon(t);
const { runShell } = createShell(t, env);
const NO_CHANGES = { added: [], modified: [], deleted: [], omitted: 0 };

/** Creates a git repository that has committed `a` and `sub/b`. */
function createWorkspace(name) {
  const workspace = join(rootDirectory, name);
  mkdirSync(join(workspace, 'sub'), { recursive: true });
  for (const path of ['a', 'sub/b']) writeFileSync(join(workspace, path), 'old\n');
  const runGit = (...args) => execFileSync('git', args, { cwd: workspace, encoding: 'utf8' });
  runGit('init', '-q');
  runGit('add', '.');
  runGit('-c', 'user.name=Test', '-c', 'user.email=test@example.com', 'commit', '-qm', 'Initial commit');
  return {
    workspace,
    runGit,
    readFile: (path) => (existsSync(join(workspace, path)) ? readFileSync(join(workspace, path), 'utf8') : undefined),
    runScript: (script) => runShell(`set -e; cd '${workspace}'; ${script}`),
  };
}

async function openTools(t, toolboxOptions) {
  const { session, tools } = await openToolbox({ ...options, ...toolboxOptions });
  t.teardown(() => session.close());
  return {
    session,
    callTool: async (name, args) => {
      const tool = tools.find((candidate) => candidate.name === name);
      const reply = await tool.call(args);
      if (reply.data) t.same(tool.output.parse(reply.data), reply.data, `${name} matches its output schema`);
      return reply;
    },
    toolNames: tools.map(({ name }) => name).filter((name) => /history|undo|checkpoint|apply/.test(name)),
  };
}

t.test('cordon.history, diff and undo list, show and revert a job, and the undo can be undone', async (t) => {
  const { workspace, readFile } = createWorkspace('client');
  const { runId, changes } = await client.run({ workspace, shell: 'echo new >a; rm sub/b' });
  t.strictSame(changes, { ...NO_CHANGES, modified: ['a'], deleted: ['sub/b'] });
  t.match(await client.history({ workspace }), [{ runId, kind: 'job', changes, undone: false }]);
  t.match(await client.diff({ workspace, paths: ['a'] }), { runId, patch: /\n-old\n\+new\n$/ });
  const undoResult = await client.undo({ workspace });
  t.strictSame([undoResult.undone, readFile('a'), readFile('sub/b')], [runId, 'old\n', 'old\n']);
  await client.undo({ workspace, runId: undoResult.runId });
  t.strictSame([readFile('a'), readFile('sub/b')], ['new\n', undefined]);
});

t.test('sandbox.fork returns an independent handle, and apply takes a branch or paths', async (t) => {
  const { workspace, readFile, runGit } = createWorkspace('client-fork');
  await using sandbox = await client.open({ workspace, writes: 'staged' });
  await sandbox.files.write('a', 'parent\n');
  await using fork = await sandbox.fork();
  await fork.run({ shell: 'echo fork >>a' });
  t.match(await fork.apply({ branch: 'attempt' }), { branch: 'attempt' });
  t.strictSame([runGit('show', 'attempt:a'), readFile('a')], ['parent\nfork\n', 'old\n']);
  for (const selection of ['', null, new Set(['a'])])
    await t.rejects(sandbox.apply(selection), { code: 'INVALID_REQUEST' });
  await sandbox.apply(['a']);
  t.equal(readFile('a'), 'parent\n');
});

t.test('cordon history, diff and undo take an id prefix, and undo prints a command that reverses it', async (t) => {
  const { workspace, readFile, runScript } = createWorkspace('cli workspace');
  t.strictSame(await runScript(`cordon run -c 'echo new >a; rm sub/b; touch c'`), createSuccessResult(''));
  const { stdout: table } = await runScript('cordon history');
  t.match(table, /^RUN .*\n[\da-f]{8} +\S+ +job +\+1 ~1 -1 +echo new >a; rm sub\/b; touch c\n$/);
  const [runId] = /^[\da-f]{8}/m.exec(table);
  t.match((await runScript(`cordon diff ${runId} a`)).stdout, /^diff --git a\/a b\/a\n[^]*\n-old\n\+new\n$/);

  const { status, stdout, stderr } = await runShell(`cordon undo -w '${workspace}' ${runId}`);
  t.strictSame([status, stdout], [0, 'removed    c\nrestored   a\nrecreated  sub/b\n']);
  t.strictSame(['a', 'sub/b', 'c'].map(readFile), ['old\n', 'old\n', undefined]);
  t.match(await runShell(`${/cordon undo .*/.exec(stderr)[0]} --json`), { status: 0, stdout: '"added":["c"]' });
  t.strictSame(['a', 'sub/b', 'c'].map(readFile), ['new\n', undefined, '']);
});

t.test('cordon undo resolves paths against the current directory, and exits 125 on a conflict', async (t) => {
  const { workspace, readFile, runScript } = createWorkspace('cli-paths');
  await client.run({ workspace, shell: 'echo new | tee a sub/b' });
  symlinkSync(workspace, `${workspace}-link`);
  t.match(await runScript(`cd sub; cordon undo -w ${workspace}-link b`), { status: 0, stdout: 'restored  sub/b\n' });
  t.strictSame([readFile('a'), readFile('sub/b')], ['new\n', 'old\n']);
  t.match(await runScript('echo edit >a; cordon undo'), { status: 125, stdout: /^$/, stderr: /"a"/ });
  t.equal(readFile('a'), 'edit\n');
  t.match(await runScript('cordon undo --json 00000000'), { status: 125, stdout: '"NOT_FOUND"' });
});

t.test('cordon sandbox checkpoint, rollback, fork and apply --branch deliver an attempt as a branch', async (t) => {
  const { readFile, runGit, runScript } = createWorkspace('cli-fork');
  const result = await runScript(`
    id=$(cordon sandbox open --staged)
    checkpoint=$(cordon sandbox checkpoint $id)
    cordon sandbox run $id rm sub/b
    attempt=$(cordon sandbox fork $id)
    cordon sandbox rollback $id $checkpoint
    cordon sandbox apply $attempt --branch attempt`);
  t.strictSame(result, {
    status: 0,
    stdout: 'recreated  sub/b\ndeleted  sub/b\n',
    stderr: `cordon: created branch attempt at ${runGit('rev-parse', 'attempt')}`,
  });
  t.strictSame([runGit('ls-tree', '-r', '--name-only', 'attempt'), readFile('sub/b')], ['a\n', 'old\n']);
});

t.test("list_history and undo_changes access only the session's own entries", async (t) => {
  const { workspace, readFile } = createWorkspace('tools');
  const { callTool, session } = await openTools(t, { workspace });
  const { text, data } = await callTool('run_command', { command: 'rm a' });
  t.match(text, /<untrusted-.*\n\[changes\]\ndeleted "a"\n<\/untrusted-/);
  t.strictSame(data.changes, { ...NO_CHANGES, deleted: ['a'] });
  const operatorJob = await client.run({ workspace, shell: 'echo operator >sub/b' });
  await session.sandbox.close();
  t.match(await callTool('list_files'), { failed: true, text: /A new sandbox is open/ });

  t.match((await callTool('list_history')).data, { total: 1, entries: [{ runId: data.runId, description: 'rm a' }] });
  t.match(await callTool('undo_changes', { runId: operatorJob.runId }), { failed: true, text: /NOT_FOUND/ });
  const undoReply = await callTool('undo_changes');
  t.strictSame([undoReply.data.undone, readFile('a'), readFile('sub/b')], [data.runId, 'old\n', 'operator\n']);
  t.match(await callTool('undo_changes'), { failed: true, text: /no history entry to undo/ });
  await callTool('undo_changes', { runId: undoReply.data.runId });
  t.equal(readFile('a'), undefined);
});

for (const writes of ['live', 'staged']) {
  t.test(`rollback_to_checkpoint restores the files of a ${writes} session`, async (t) => {
    const { callTool, session } = await openTools(t, { workspace: createWorkspace(writes).workspace, writes });
    await callTool('write_file', { path: 'a', content: 'first' });
    const { checkpoint } = (await callTool('create_checkpoint')).data;
    await callTool('run_command', { command: 'echo second >a' });
    t.strictSame((await callTool('rollback_to_checkpoint', { checkpoint })).data, {
      changes: { ...NO_CHANGES, modified: ['a'] },
      skipped: [],
      stopped: 0,
    });
    t.equal(await session.sandbox.files.readText('a'), 'first');
    t.match(await callTool('rollback_to_checkpoint', { checkpoint: 'unknown' }), { failed: true, text: /NOT_FOUND/ });
  });
}

t.test('list_changes and cordon sandbox changes show the count of a folded directory', async (t) => {
  const { workspace } = createWorkspace('folded');
  writeFileSync(join(workspace, '.gitignore'), 'build\n');
  const { callTool, session } = await openTools(t, { workspace, writes: 'staged' });
  await callTool('run_command', { command: 'mkdir build; touch build/{1..30}' });
  t.match((await callTool('list_changes')).text, 'added "build" (30 paths)');
  t.match((await runShell(`cordon sandbox changes ${session.sandbox.id}`)).stdout, 'added  build (30 paths)');
});

t.test('a staged session has no undo tool, and creates a branch only with allowApply', async (t) => {
  const { workspace, readFile, runGit } = createWorkspace('tools-branch');
  t.strictSame((await openTools(t, { workspace: undefined })).toolNames, []);
  const { toolNames } = await openTools(t, { workspace, writes: 'staged' });
  t.strictSame(toolNames, ['create_checkpoint', 'rollback_to_checkpoint']);
  const { callTool } = await openTools(t, { workspace, writes: 'staged', allowApply: true });
  await callTool('write_file', { path: 'a', content: 'new\n' });
  t.match((await callTool('apply_changes', { branch: 'attempt' })).text, /^Created the branch/);
  t.strictSame([runGit('show', 'attempt:a'), readFile('a')], ['new\n', 'old\n']);
});

t.test("create_fork and select_sandbox keep attempts apart, and reach only the session's sandboxes", async (t) => {
  const { workspace, runGit } = createWorkspace('tools-fork');
  const { callTool, session } = await openTools(t, { workspace, writes: 'staged', allowApply: true });
  const { parent, sandbox: fork } = (await callTool('create_fork')).data;
  for (const [branch, sandbox] of Object.entries({ fork, parent })) {
    await callTool('select_sandbox', { sandbox });
    await callTool('run_command', { command: `echo ${branch} >>a` });
    await callTool('apply_changes', { branch });
    t.equal(runGit('show', `${branch}:a`), `old\n${branch}\n`);
  }
  await using operatorSandbox = await client.open({ workspace });
  t.match(await callTool('select_sandbox', { sandbox: operatorSandbox.id }), { failed: true, text: /NOT_FOUND/ });
  await session.close();
  const states = (await client.sandboxes()).flatMap(({ sandbox, state }) =>
    [parent, fork].includes(sandbox) ? state : [],
  );
  t.strictSame(
    states.map((state) => state === 'open'),
    [false, false],
  );
});
