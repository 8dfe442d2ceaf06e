import { spawnSync } from 'node:child_process';
import { chmodSync, symlinkSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import t from 'tap';
import { connect } from '../../../src/client/index.ts';
import { CLI_PATH, connectClient, startDaemon, writeFiles } from '../../support/daemon.js';

const homeFiles = {
  '.bashrc': '',
  '.netrc': '',
  '.cache/old': '',
  '.config/tool/rc': 'rc\n',
  '.ssh/key': 'key\n',
  'st*r': '',
};
const daemon = await startDaemon(t, { home: homeFiles });
const runExplained = (workspace, shell, params) => daemon.runShell(workspace, shell, { explain: true, ...params });
const listDenials = ({ denials }) => denials.map(({ kind, target }) => `${kind} ${target}`).sort();

function runCli(targetDaemon, cwd, ...args) {
  const command = ['-u', 'NODE_OPTIONS', process.execPath, CLI_PATH, ...args];
  return spawnSync('env', command, { cwd, env: targetDaemon.env, encoding: 'utf8' });
}

t.test("run reports a successful job's read outside the grants only with explain", async (t) => {
  const [workspace, outsidePath] = [daemon.createWorkspace({ '.env': 'A=1' }), daemon.createWorkspace({ data: '' })];
  const shell = `cat ${outsidePath}/data ${outsidePath}/data ${outsidePath}/absent .env absent; true`;
  t.strictSame(listDenials(await daemon.runShell(workspace, shell)), [`read ${workspace}/.env`]);
  const client = await connect({ socket: daemon.socket });
  t.teardown(() => client.close());
  const result = await client.run({ workspace, shell, explain: true });
  t.strictSame(listDenials(result), [`read ${workspace}/.env`, `read ${outsidePath}/data`].sort());
  t.strictSame(result.addition, { filesystem: { read: [`${outsidePath}/data`], hide: ['!./.env'] } });
  const { sandbox } = await daemon.call('sandbox.open', { workspace });
  t.strictSame(
    (await daemon.run({ sandbox, shell, explain: true })).addition,
    result.addition,
    'in a persistent sandbox',
  );
  await t.rejects(daemon.run({ code: '1', explain: true }), { code: 'INVALID_REQUEST', message: /explain requires/ });
});

t.test('run with explain returns an addition that allows the denied access when added to the policy', async (t) => {
  const outsidePath = daemon.createWorkspace({
    'a "b": #c': '',
    'parent/child/file': '',
    tool: '#!/bin/sh\n',
    log: '',
    'st*r/x': '',
  });
  chmodSync(join(outsidePath, 'tool'), 0o755);
  symlinkSync(join(outsidePath, 'parent'), join(outsidePath, 'link'));
  const cases = [
    ['a name with YAML metacharacters', { argv: ['cat', join(outsidePath, 'a "b": #c')] }],
    ['a name with a glob character', { argv: ['cat', join(outsidePath, 'st*r/x')] }],
    ['a program', { argv: [join(outsidePath, 'tool')] }],
    ['a directory', { shell: `ls ${outsidePath}/parent` }],
    ['a symlink outside', { shell: `cat ${outsidePath}/link/child/file` }],
    ['a symlink in the workspace', { shell: 'cat external/child/file' }],
    ['a hidden directory', { shell: 'cat .aws/config' }],
    ['a hidden file outside the grants', { shell: 'cat ~/.ssh/key' }],
    ['a configuration file', { shell: 'cat ~/.config/tool/rc' }],
    ['an append', { shell: `echo >>${outsidePath}/log` }],
    ['a new file', { shell: `echo >${outsidePath}/new` }],
    ['a removal', { shell: 'rm sub/file' }, 'read-only'],
    ['a hidden file, read-only', { shell: 'echo >>.env' }, 'read-only'],
    ['a hidden and protected file', { shell: 'echo >>.envrc' }],
    ['a new protected file', { shell: 'echo >.mcp.json' }],
    ["git's config", { shell: 'git config a.b c' }],
  ];
  for (const [description, command, policy = 'workspace'] of cases) {
    const workspace = daemon.createWorkspace({ '.env': 'A=1', '.envrc': 'A=1', '.aws/config': 'key', 'sub/file': '' });
    symlinkSync(join(outsidePath, 'parent'), join(workspace, 'external'));
    if (description.includes('git')) daemon.runOnHost(workspace, 'git init -q');
    const { addition } = await daemon.run({ ...command, workspace, policy, explain: true });
    const retryResult = await daemon.run({ ...command, workspace, policy: { extends: policy, ...addition } });
    t.strictSame([Boolean(addition), retryResult.exitCode, retryResult.denials], [true, 0, []], description, {
      addition,
      retryResult,
    });
  }
});

t.test('run with explain returns an addition that names only the denied paths', async (t) => {
  const workspace = daemon.createWorkspace({ '.env': 'A=1', 'sub/.env': 'B=nested' });
  const outsidePath = daemon.createWorkspace({ 'parent/child/file': '' });
  const { addition } = await runExplained(
    workspace,
    `test -d ${outsidePath}/parent; cat .env ${outsidePath}/parent/child/file ${daemon.configFile}`,
  );
  t.strictSame(addition, { filesystem: { read: [`${outsidePath}/parent/child/file`], hide: ['!./.env'] } });
  const policy = { extends: 'workspace', ...addition };
  t.has(await daemon.runShell(workspace, 'grep -h = .env; grep nested sub/.env', { policy }), {
    exitCode: 1,
    stdout: 'A=1\n',
  });
  t.has(
    await runExplained(workspace, 'cat ~/.netrc'),
    { denials: [{ kind: 'read' }], addition: undefined },
    'no addition for a credential file',
  );
  t.has(
    await runExplained(workspace, 'cat ~/"st*r"'),
    { denials: [{ kind: 'read' }], addition: undefined },
    'no addition for the whole home directory',
  );
  const { addition: networkAddition } = await runExplained(workspace, 'getent hosts api.example.com');
  t.strictSame(networkAddition, { network: { allow: ['api.example.com'] } });
});

t.test('run --explain prints a valid policy file', async (t) => {
  const [workspace, outsidePath] = [
    daemon.createWorkspace({ '.env': 'A=1\n' }),
    daemon.createWorkspace({ 'é\x1b[2J': 'data\n' }),
  ];
  const jobArgs = ['-c', `cat .env "${outsidePath}/é\x1b[2J" 2>/dev/null`];
  const { stderr, status } = runCli(daemon, workspace, 'run', '--explain', ...jobArgs);
  t.equal(status, 1);
  t.notMatch(stderr, '\x1b');
  writeFileSync(join(outsidePath, 'extended.yaml'), stderr.slice(stderr.indexOf('extends:')));
  t.has(runCli(daemon, workspace, 'run', '--explain', '--policy', join(outsidePath, 'extended.yaml'), ...jobArgs), {
    status: 0,
    stdout: 'A=1\ndata\n',
    stderr: 'cordon: no operation was denied\n',
  });
});

t.test('explain reports no denial for a job within its policy', async (t) => {
  const workspace = daemon.createWorkspace({ '.env': 'A=1', 'm.py': '', 'a.c': 'int main(void) { return 0; }' });
  writeFiles(daemon.home, { '.config/git/ignore': '' });
  symlinkSync(daemon.home, join(workspace, 'external'));
  const shell = `git init -q && git add -A && git commit -qm one && git status && ls -l && python3 -c 'import m, ssl' &&
    cc a.c && ./a.out && mkdir -p ~/.cache/tool && bash -lc true && ! test -e /no/such/path`;
  const { exitCode, denials, addition } = await runExplained(workspace, shell);
  t.strictSame({ exitCode, denials, addition }, { exitCode: 0, denials: [], addition: undefined });
});

for (const backend of ['firejail', 'landlock']) {
  t.test(
    `explain under ${backend} returns an addition for denied reads, and no denial for a job within its policy`,
    async (t) => {
      const [workspace, outsidePath] = [daemon.createWorkspace({ 'm.py': '' }), daemon.createWorkspace({ data: '' })];
      const [policy, shell] = ['workspace-unmasked', `cat ${outsidePath}/data ~/.config/tool/rc`];
      const { addition } = await runExplained(workspace, shell, { policy, backend });
      t.strictSame(addition, { filesystem: { read: [join(daemon.home, '.config/tool/rc'), `${outsidePath}/data`] } });
      t.has(await daemon.runShell(workspace, shell, { policy: { extends: policy, ...addition }, backend }), {
        exitCode: 0,
      });
      const allowedResult = await runExplained(
        workspace,
        `git init -q && git status && ls -l && python3 -c 'import m'`,
        {
          policy,
          backend,
        },
      );
      t.strictSame([allowedResult.exitCode, allowedResult.denials], [0, []]);
    },
  );
}

t.test('explain lists at most 100 denials', async (t) => {
  const outsidePath = daemon.createWorkspace(
    Object.fromEntries(Array.from({ length: 150 }, (_, index) => [index, ''])),
  );
  const { denials, notices } = await runExplained(daemon.createWorkspace(), `cat ${outsidePath}/{0..149}`);
  t.equal(denials.length, 100);
  t.match(notices, [/first 100/]);
});

t.test('explain returns the same denials to a non-owner whether or not the host files exist', async (t) => {
  const agentPermissions = { roles: ['agent'], policies: ['team'], workspaces: [daemon.directory] };
  const principals = { admin: { roles: ['owner'] }, agent: { ...agentPermissions, uids: [process.getuid()] } };
  const sharedDaemon = await startDaemon(t);
  writeFiles(join(dirname(sharedDaemon.configFile), 'policies'), {
    'team.yaml': '{ extends: workspace, filesystem: { hide: [.aws] } }',
  });
  writeFileSync(sharedDaemon.configFile, JSON.stringify({ principals }));
  await sharedDaemon.stop();
  await sharedDaemon.start();
  const owner = await connectClient(sharedDaemon.socket);
  t.teardown(() => owner.socket.destroy());
  const { token } = JSON.parse(runCli(sharedDaemon, '/', 'token', 'create', '--json', 'admin').stdout);
  await owner.call('hello', { token });

  const workspace = daemon.createWorkspace({ '.aws/other': '' });
  const outsidePath = `${workspace}-outside`;
  const shell = `cat ${outsidePath}/a .aws/config; echo >${outsidePath}/b; ls ${outsidePath}/c`;
  const getReport = async (client) => {
    const { denials, addition, notices, stderr } = await client.run({
      workspace,
      shell,
      policy: 'team',
      explain: true,
    });
    return { denials, addition, notices, stderr };
  };
  const getFailure = async () =>
    (await sharedDaemon.run({ workspace, shell: `cat ${outsidePath}/a`, policy: 'team' })).denials;
  const initialReport = await getReport(sharedDaemon);
  writeFiles(outsidePath, { a: '', b: '', 'c/d': '' });
  writeFiles(workspace, { '.aws/config': '' });
  t.ok(listDenials(await getReport(owner)).includes(`read ${outsidePath}/a`), 'an owner gets the denial');
  t.strictSame(await getReport(sharedDaemon), initialReport);
  t.strictSame(await getFailure(), [], 'without explain');
  t.strictSame(listDenials(initialReport), [`read ${workspace}/.aws`, `write ${outsidePath}/b`]);
});
