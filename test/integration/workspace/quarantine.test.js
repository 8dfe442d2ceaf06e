import { lstatSync } from 'node:fs';
import { basename, join } from 'node:path';
import t from 'tap';
import {
  parseHintPolicy,
  runWithHostScript,
  assertQuarantined,
  assertHidden,
  CANARY,
  pathExists,
  assertFailed,
  assertDenied,
  readText,
  assertSucceeded,
  listTree,
  withFiles,
} from '../../support/assertions.js';
import { startDaemon, waitUntil } from '../../support/daemon.js';

const daemon = await startDaemon(t);
const listEntries = async (workspace) =>
  (await daemon.call('quarantine.list', {})).entries.filter(({ path }) => path.startsWith(`${workspace}/`));

t.test('a protected path that a job creates by any method is quarantined or denied', async (t) => {
  for (const [path, script] of [
    ['.envrc', 'echo x >.envrc'],
    ['.envrc', 'echo x >a; mv a .envrc'],
    ['.envrc', 'echo x >/tmp/a; mv /tmp/a .envrc'],
    ['.envrc', 'ln existing .envrc'],
    ['.envrc', 'ln -s existing .envrc'],
    ['.envrc', 'ln -s .envrc a; echo x >a'],
    ['.envrc', 'echo x >/proc/self/cwd/.envrc'],
    ['.envrc', 'exec 3<.; echo x >/dev/fd/3/.envrc'],
    ['.envrc', 'mkfifo .envrc'],
    ['.envrc', 'echo x >.envrc; chmod 0 .envrc'],
    ['.envrc', '(cd /tmp; echo x >.envrc; tar c .envrc) | tar x'],
    ['a/.envrc', 'mkdir a; ln -s a b; echo x >b/.envrc'],
    ['b/c/.envrc', 'mkdir -p a/c; echo x >a/c/.envrc; mv a b'],
    ['a/.envrc', 'mkdir -p node_modules/a; echo x >node_modules/a/.envrc; mv node_modules/a a'],
    ['.vscode/tasks.json', 'mkdir a; echo x >a/tasks.json; mv a .vscode'],
    ['.vscode', 'mkdir a; echo x >a/tasks.json; ln -s a .vscode'],
    ['.claude/settings.json', 'mkdir .claude; echo x >.claude/settings.json'],
    ['a/.envrc', 'mkdir a; echo x >a/.envrc; chmod 555 a'],
    ['a/b/.envrc', 'mkdir -p a/b; echo x >a/b/.envrc; chmod 0 a/b a'],
    ['a/.envrc', 'mkdir a; echo x >a/.envrc; chmod 111 a'],
    ['.idea/a/run.xml', 'mkdir -p .idea/a; echo x >.idea/a/run.xml; chmod 0 .idea/a .idea'],
    ['.envrc', 'echo x >.envrc; chmod 0 .'],
    ['.envrc', 'echo x >.envrc; kill -9 $$'],
  ]) {
    const workspace = daemon.createWorkspace({ existing: 'original' });
    const { denials } = await daemon.runShell(workspace, script);
    t.match(denials, { length: 1, 0: { kind: 'write', rule: /^filesystem\.protect/ } }, script);
    daemon.runOnHost('/', `chmod -R u+rwX ${workspace}`);
    t.notOk(listTree(workspace).includes(path));
    t.equal(readText(workspace, 'existing'), 'original');
  }
});

t.test("the policy in a denial's hint allows the write", async (t) => {
  for (const script of [
    'echo x >.envrc',
    'mkdir -p .idea/a; echo x >.idea/a/run.xml',
    'git init -q; echo >.git/hooks/a',
  ]) {
    const { denials } = await daemon.runShell(daemon.createWorkspace(), script);
    const result = await daemon.runShell(daemon.createWorkspace(), script, parseHintPolicy(denials[0]));
    assertSucceeded(t, result, '', script);
  }
});

t.test('quarantine.restore restores a listed entry with its mode, and never overwrites a file', async (t) => {
  const workspace = daemon.createWorkspace();
  const path = join(workspace, '.husky/pre-commit');
  const { runId, denials } = await daemon.runShell(
    workspace,
    'mkdir .husky; echo job >.husky/pre-commit; chmod 750 .husky/*',
  );
  const [listedEntry] = await listEntries(workspace);
  const { entry } = listedEntry;
  t.has(listedEntry, { path, runId, rule: 'filesystem.protect: .husky' });
  t.match(denials[0].hint, `cordon quarantine restore ${entry}`);
  t.strictSame(listTree(workspace), ['.husky']);

  daemon.runOnHost(workspace, 'echo user >.husky/pre-commit');
  await t.rejects(daemon.call('quarantine.restore', { entry }), {
    code: 'FORBIDDEN',
    message: /a different file exists/,
  });
  daemon.runOnHost(workspace, 'mv .husky other; ln -s other .husky; rm other/*');
  await t.rejects(daemon.call('quarantine.restore', { entry }), { code: 'FORBIDDEN', message: /symlink/ });
  daemon.runOnHost(workspace, 'rm .husky');
  t.strictSame(await daemon.call('quarantine.restore', { entry }), { path });
  t.strictSame([readText(path), lstatSync(path).mode & 0o777, await listEntries(workspace)], ['job\n', 0o750, []]);
  for (const missingEntry of [entry, '../config'])
    await t.rejects(daemon.call('quarantine.restore', { entry: missingEntry }), { code: 'NOT_FOUND' });
});

t.test('quarantine.restore adds quarantined git settings to the config', async (t) => {
  const workspace = daemon.createWorkspace();
  await daemon.runShell(workspace, 'git init -q; git config alias.s status');
  const [{ entry }] = await listEntries(workspace);
  await daemon.call('quarantine.restore', { entry });
  t.equal(daemon.runOnHost(workspace, 'git config alias.s'), 'status\n');
});

t.test('a protected file that the user creates during a job is not quarantined', async (t) => {
  for (const [path, beforeScript, hostScript] of [
    ['.envrc', ':', 'echo user >.envrc'],
    ['.envrc', 'echo 2>/dev/null >absent/.envrc', 'echo user >.envrc'],
    ['.mcp.json', 'cat .mcp.json', 'echo user >new; mv new .mcp.json'],
    ['a/.envrc', 'mkdir a', 'echo user >a/.envrc'],
    ['.envrc', 'echo >.envrc; rm .envrc', 'echo user >.envrc'],
    ['.git/hooks/pre-commit', ':', 'git init -q; git config alias.s status; echo user >.git/hooks/pre-commit'],
  ]) {
    const workspace = daemon.createWorkspace({ '.mcp.json': '' });
    await runWithHostScript(daemon, workspace, { beforeScript, hostScript });
    t.strictSame(
      [pathExists(workspace, path) && readText(workspace, path), await listEntries(workspace)],
      ['user\n', []],
      `${beforeScript}; ${hostScript}`,
    );
  }
});

t.test('a protected file that the user creates during a job is not reported', async (t) => {
  const workspace = daemon.createWorkspace();
  const shell = 'echo waiting; until [ -e .mcp.json ]; do sleep 0.01; done';
  const pendingRun = daemon.runShell(workspace, shell, { stream: true });
  await waitUntil(() => daemon.client.notifications.some(({ method }) => method === 'run.output'));
  daemon.runOnHost(workspace, 'echo user >.mcp.json');
  t.match(await pendingRun, { exitCode: 0, denials: { length: 0 }, notices: undefined });
});

t.test("the user's protected file is preserved when a job renames its directory", async (t) => {
  const workspace = daemon.createWorkspace({ 'a/.envrc': 'user', 'a/.idea/run.xml': 'user' });
  assertSucceeded(t, await daemon.runShell(workspace, 'mv a b'));
  t.equal(daemon.runOnHost(workspace, 'cat b/.envrc b/.idea/run.xml'), 'useruser');
});

t.test('a job cannot append to a file that the user has replaced during the job', async (t) => {
  const workspace = daemon.createWorkspace({ '.envrc': 'old' });
  const { denials } = await runWithHostScript(daemon, workspace, {
    hostScript: 'echo user >new; mv new .envrc',
    afterScript: 'echo job >>.envrc',
  });
  t.match(denials, [{ target: join(workspace, '.envrc') }]);
  t.equal(readText(workspace, '.envrc'), 'user\n');
});

t.test('a directory rename that would unhide a secret is refused', async (t) => {
  const workspace = daemon.createWorkspace({ 'a/.env': CANARY, 'node_modules/b/.env': 'public' });
  const result = await daemon.runShell(workspace, 'mv a node_modules/a && cat node_modules/a/.env');
  assertHidden(t, result);
  t.equal(readText(workspace, 'a/.env'), CANARY);
  const publicResult = await daemon.runShell(workspace, 'mv node_modules/b b && cat b/.env');
  assertSucceeded(t, publicResult, 'public', 'a public file stays readable');
  assertSucceeded(t, await daemon.runShell(workspace, 'cat a/.env', withFiles({ hide: ['!.env'] })), CANARY);
  const defaultPolicyResult = await daemon.runShell(workspace, 'cat a/.env');
  assertHidden(t, defaultPolicyResult, 'a wider policy does not unhide it for other policies');
});

t.test('a directory rename that would unprotect a file is refused', async (t) => {
  const workspace = daemon.createWorkspace({ 'a/.mcp.json': 'user', 'node_modules/b': '' });
  assertDenied(t, await daemon.runShell(workspace, 'mv a node_modules/a'), 'filesystem.protect: .mcp.json');
  t.equal(readText(workspace, 'a/.mcp.json'), 'user');
});

t.test("a job's copy of a secret's content does not unhide the user's file", async (t) => {
  const workspace = daemon.createWorkspace({ 'sub/.env': CANARY, 'server.key': CANARY });
  const script = `mv sub moved; mkdir sub; printf ${CANARY} | tee sub/.env other.key >/dev/null; rm -r sub; mv moved sub`;
  assertSucceeded(t, await daemon.runShell(workspace, script));
  for (const path of ['sub/.env', 'server.key']) assertHidden(t, await daemon.runShell(workspace, `cat ${path}`), path);
  assertSucceeded(t, await daemon.runShell(workspace, 'cat other.key'), CANARY);
});

t.test('later jobs read a restored file, and quarantine.discard removes its entry', async (t) => {
  const workspace = daemon.createWorkspace();
  await daemon.runShell(workspace, 'echo A=1 >.envrc; echo {} >.mcp.json');
  const entries = Object.fromEntries((await listEntries(workspace)).map(({ path, entry }) => [basename(path), entry]));
  await daemon.call('quarantine.restore', { entry: entries['.envrc'] });
  await daemon.call('quarantine.discard', { entry: entries['.mcp.json'] });
  assertSucceeded(t, await daemon.runShell(workspace, 'ls -A; cat .envrc'), '.envrc\nA=1\n');
  t.strictSame(await listEntries(workspace), []);
});

t.test("in a persistent sandbox, a job can configure and remove an earlier job's repository", async (t) => {
  const workspace = daemon.createWorkspace();
  const { sandbox } = await daemon.call('sandbox.open', { workspace });
  for (const shell of ['git init -q a', 'git -C a remote add origin https://example.com/a', 'rm -rf a']) {
    assertSucceeded(t, await daemon.run({ sandbox, shell }), '', shell);
  }
  assertQuarantined(t, await daemon.run({ sandbox, shell: 'echo >.envrc' }), 'filesystem.protect: .envrc');
  daemon.runOnHost(workspace, 'echo user >.envrc');
  assertFailed(t, await daemon.run({ sandbox, shell: 'echo >.envrc' }));
  t.equal(readText(workspace, '.envrc'), 'user\n');
  await daemon.call('sandbox.close', { sandbox });
});

t.test("a background process's protected writes are quarantined, and the user's settings are kept", async (t) => {
  const workspace = daemon.createWorkspace();
  const { sandbox } = await daemon.call('sandbox.open', { workspace });
  const shell = 'until [ -e stop ]; do [ -e .mcp.json ] || echo >.mcp.json; sleep 0.001; done; : >stopped; sleep 60';
  await daemon.call('process.start', { sandbox, shell });
  for (const command of ['git init -q', 'git config core.pager x', 'git config user.name Job', ': >stop']) {
    t.equal((await daemon.run({ sandbox, shell: command })).exitCode, 0, command);
  }
  await waitUntil(() => pathExists(workspace, 'stopped'));
  daemon.runOnHost(workspace, 'git config alias.s status');
  await daemon.call('sandbox.close', { sandbox });
  t.notOk(pathExists(workspace, '.mcp.json'));
  t.equal(
    daemon.runOnHost(workspace, 'git config --local --get-regexp "user|alias|pager"'),
    'user.name Job\nalias.s status\n',
  );
});

t.test("a job's protected files are not on the host after the daemon is killed", async (t) => {
  const workspace = daemon.createWorkspace({ 'old/.envrc': 'user' });
  daemon.runOnHost(workspace, 'git init -q; git config alias.s status');
  const script =
    'git checkout -qb topic; mv old new; echo >.envrc; echo x >.git/commondir; exec 3>.git/hooks/pre-commit; echo x >&3; : >done; sleep 60';
  const rejectionAssertion = t.rejects(daemon.runShell(workspace, script));
  await waitUntil(() => pathExists(workspace, 'done'));
  await daemon.stop('SIGKILL');
  await rejectionAssertion;
  daemon.runOnHost(workspace, 'echo user >.mcp.json');
  await daemon.start();
  for (const path of ['.envrc', '.git/commondir', '.git/hooks/pre-commit']) t.notOk(pathExists(workspace, path), path);
  t.match(await listEntries(workspace), [{ path: join(workspace, '.envrc') }]);
  t.equal(daemon.runOnHost(workspace, 'git config alias.s; cat .mcp.json new/.envrc'), 'status\nuser\nuser');
});

t.test("a job cannot remove the user's untracked protected file by opening or copying it first", async (t) => {
  const workspace = daemon.createWorkspace({ '.mcp.json': 'user' });
  await daemon.runShell(workspace, ': >>.mcp.json; cp .mcp.json copy.key; rm .mcp.json');
  t.equal(readText(workspace, '.mcp.json'), 'user');
});
