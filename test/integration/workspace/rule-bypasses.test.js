// Sequences of individually allowed calls that would change which rules apply to a file.
import { generateKeyPairSync } from 'node:crypto';
import { mkdirSync, renameSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { assertHidden, assertSucceeded, CANARY, pathExists, readText } from '../../support/assertions.js';
import { startDaemon } from '../../support/daemon.js';

const daemon = await startDaemon(t);
const { createRepository, createWorkspace, runOnHost, runShell } = daemon;
const KEY_PEM = generateKeyPairSync('ed25519').privateKey.export({ type: 'pkcs8', format: 'pem' }) + CANARY;
const listEntries = async (workspace) =>
  (await daemon.call('quarantine.list', {})).entries.filter(({ path }) => path.startsWith(`${workspace}/`));

t.test('a job cannot create a repository inside a writable subdirectory of .git', async (t) => {
  for (const directory of ['objects/x', 'objects', 'refs/x', 'logs', 'lfs', 'lfs/objects', 'modules', 'tmp1']) {
    const workspace = createRepository();
    const layoutScript = 'mkdir -p objects refs; echo "ref: refs/heads/a" >HEAD; echo ../.. >commondir';
    await runShell(workspace, `mkdir -p .git/${directory}; cd .git/${directory}; ${layoutScript}`);
    t.equal(runOnHost(workspace, `git rev-parse --resolve-git-dir .git/${directory} || :`), '', directory);
  }
});

t.test('a symlink through which a file is hidden cannot be removed or replaced', async (t) => {
  const workspace = createWorkspace({ 'settings/values': CANARY, '.env.real': CANARY });
  runOnHost(workspace, 'ln -s settings/values .env; ln -s .env.real .env.local');
  for (const script of ['rm .env', 'mv .env moved', 'echo >new; mv new .env', 'ln -sf absent .env']) {
    assertHidden(t, await runShell(workspace, `${script}; cat settings/values`), script);
    assertHidden(t, await runShell(workspace, 'cat settings/values'), `${script}, then a job with an empty zone cache`);
  }
  const { sandbox } = await daemon.call('sandbox.open', { workspace });
  await t.rejects(daemon.call('files.remove', { sandbox, path: '.env' }), { code: 'FORBIDDEN' });
  assertSucceeded(t, await runShell(workspace, 'echo A=1 >new; mv new .env.local; cat .env.local'), 'A=1\n');
});

t.test("a job can recreate a committed symlink only while its target has the user's content", async (t) => {
  const workspace = createRepository(
    { 'shared/tasks.json': 'user' },
    'ln -s shared .vscode; git add -A; git commit -qm two',
  );
  assertSucceeded(t, await runShell(workspace, 'rm .vscode; git checkout -q .'));
  await runShell(workspace, 'rm .vscode');
  t.has(await runShell(workspace, 'echo job >shared/tasks.json; ln -s shared .vscode'), { exitCode: 1 });
  t.notOk(pathExists(workspace, '.vscode'));
});

t.test(
  "a symlink's target stays hidden in a directory over 1 MiB, and among over 4,096 guarded symlinks",
  async (t) => {
    const workspace = createWorkspace({ target: CANARY, 'a/b/large/empty': '' });
    const directory = join(workspace, 'a/b/large');
    const createLinks = (extension) => {
      for (let n = 0; n < 4100; n++) symlinkSync('empty', join(directory, String(n).padEnd(240, '-') + extension));
    };
    createLinks('.txt');
    symlinkSync('../../../target', join(directory, '.env'));
    t.has(await runShell(workspace, 'cat target'), { stdout: '', exitCode: 1 });
    renameSync(directory, join(workspace, 'a/b/moved'));
    mkdirSync(directory);
    createLinks('.pem');
    t.match(await runShell(workspace, 'cat target'), { stdout: /^$/, notices: [/over 4096 symlinks/] });
  },
);

t.test('a staged secret stays hidden after a job exceeds the symlink reference limit', async (t) => {
  const workspace = createRepository({}, `echo ${CANARY} >.env; git add -f .env`);
  const script = 'import os\nfor n in range(280): os.symlink(f"t{n}", f"{n}.pem"); os.path.exists(f"{n}.pem")';
  await daemon.run({
    workspace,
    argv: ['python3', '-Sc', `import os; os.makedirs("a/b"); os.chdir("a/b")\n${script}`],
  });
  t.notMatch((await runShell(workspace, 'git show :.env')).stdout, CANARY);
});

t.test('a private key stays hidden after a directory rename moves it to a tracked path', async (t) => {
  const workspace = createRepository({ 'src/data.txt': 'tracked' }, `mkdir keys; echo '${KEY_PEM}' >keys/data.txt`);
  assertHidden(t, await runShell(workspace, 'mv src old; mv keys src; cat src/data.txt'));
});

t.test("removing a nested repository moves the user's untracked guarded files to the quarantine", async (t) => {
  const workspace = createWorkspace({ 'sub/data.txt': KEY_PEM, 'sub/.mcp.json': 'user' });
  t.has(await runShell(workspace, 'git init -q sub; rm -rf sub/.git sub'), { exitCode: 0 });
  for (const { entry } of await listEntries(workspace)) await daemon.call('quarantine.restore', { entry });
  t.strictSame([readText(workspace, 'sub/data.txt'), readText(workspace, 'sub/.mcp.json')], [KEY_PEM, 'user']);
});

t.test("a bare repository's credentials stay hidden without its HEAD", async (t) => {
  const workspace = createWorkspace();
  runOnHost(workspace, `git init -q --bare m; git -C m remote add o https://user:${CANARY}@example.com/a`);
  assertHidden(t, await runShell(workspace, 'rm m/HEAD; cat m/config'));
});

t.test("a rename fails and keeps its source if the file exceeds the quarantine's size limit", async (t) => {
  const workspace = createWorkspace();
  runOnHost(workspace, 'truncate -s 70M large; truncate -s 20M medium; mkdir .idea');
  t.has(await runShell(workspace, 'mv large slides.key || mv medium .idea/medium'), { exitCode: 1 });
  t.ok(pathExists(workspace, 'large') && pathExists(workspace, 'medium'));
});

t.test('a directory rename fails if an open shadow file or a quarantined file cannot move with it', async (t) => {
  for (const script of ['mkdir a; exec 3>a/.env; mv a b', 'mkdir .husky; echo >.husky/a; mv .husky b'])
    t.has(await runShell(createWorkspace(), script), { exitCode: 1 }, script);
});

t.test('a quarantine entry gets a new name when its content changes', async (t) => {
  const workspace = createWorkspace();
  await runShell(workspace, 'echo reviewed >.mcp.json');
  const [{ entry }] = await listEntries(workspace);
  await runShell(workspace, 'echo changed >.mcp.json');
  await t.rejects(daemon.call('quarantine.restore', { entry }), { code: 'NOT_FOUND' });
  t.equal((await listEntries(workspace)).length, 1);
});

t.test("the host keeps its version of a protected file when git's new version is quarantined", async (t) => {
  const workspace = createRepository({ '.vscode/settings.json': 'user' });
  const script =
    'git switch -qc topic; echo job >.vscode/settings.json; git commit -qam two; git switch -q main; git merge -q topic';
  t.has(await runShell(workspace, `${script}; cat .vscode/settings.json`), { exitCode: 0, stdout: 'job\n' });
  t.equal(readText(workspace, '.vscode/settings.json'), 'user');
});

t.test('a job can read files whose content would cause regular expression backtracking', async (t) => {
  const workspace = createWorkspace({ 'a.txt': `-----BEGIN PRIVATE KEY-----\n${'a: '.repeat(60)}` });
  const script = 'yes "" | head -c 2000000 >.npmrc; cat a.txt .npmrc | wc -c';
  assertSucceeded(t, await runShell(workspace, script), '2000208\n');
});

t.test('git reads the pack that git gc wrote in a staged workspace', async (t) => {
  const { sandbox } = await daemon.call('sandbox.open', { workspace: createRepository(), writes: 'staged' });
  for (const shell of ['git gc -q', 'git log -p >/dev/null && git fsck'])
    assertSucceeded(t, await daemon.call('run', { sandbox, shell }), '');
});
