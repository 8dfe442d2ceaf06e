import { existsSync, readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { writeFiles } from '../support/daemon.js';
import { expectRefusal, startBlockedJob } from '../support/daemon-fixtures.js';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t, { home: { '.npmrc': 'save-exact=true\n' } });
let workspaceCount = 0;
/** The workspace is in the home directory, so that a session's home contains its mount point. */
const createWorkspace = () => writeFiles(join(daemon.home, `projects/p${++workspaceCount}`), { 'a.txt': 'a\n' });
const runSession = (workspace, shell, overrides) => daemon.runShell(workspace, shell, { session: 'a', ...overrides });

testEachBackend("a session's home is kept for its program and workspace, and no other job has it", async (t) => {
  const workspace = createWorkspace();
  const script =
    'mkdir -p ~/.tool; echo x >> ~/.tool/state; cp ~/.tool/state ~/new; mv ~/new ~/.state; cat ~/.state a.txt';
  for (const name of ['one.sh', 'two.sh']) writeFileSync(join(workspace, name), script);
  const runProgram = (...argv) => daemon.run({ workspace, argv, session: true });
  t.has(await runProgram('sh', 'one.sh'), { stdout: 'x\na\n', stderr: '', denials: [] });
  t.has(await runProgram('sh', 'one.sh', '--resume'), { stdout: 'x\nx\na\n' });
  t.has(await runProgram('sh', 'two.sh'), { stdout: 'x\na\n' });
  t.has(await daemon.run({ workspace, argv: ['sh', 'one.sh'] }), { stdout: 'x\na\n' });
  t.notOk(existsSync(join(daemon.home, '.state')));

  const cachesDirectory = join(daemon.stateDir, 'caches');
  const statePaths = readdirSync(cachesDirectory).flatMap((id) => {
    const filesDirectory = join(cachesDirectory, id, 'files');
    return readdirSync(filesDirectory).map((name) => join(filesDirectory, name, '.state'));
  });
  t.ok(statePaths.some(existsSync));
  const shell = `cat ${statePaths.filter(existsSync).join(' ')} ~/.npm/../*/.state`;
  t.has(await daemon.runShell(workspace, shell), { stdout: '' });
});

testEachBackend("a session's generated settings follow the host's until it edits them", async (t) => {
  const workspace = createWorkspace();
  const setAndReadSetting = async (value, script = '') => {
    writeFileSync(join(daemon.home, '.npmrc'), `save-prefix=${value}\n`);
    return (await runSession(workspace, `${script} cat ~/.npmrc`)).stdout;
  };
  t.match(await setAndReadSetting('first'), /first/);
  t.match(await setAndReadSetting('second', 'echo edited >> ~/.npmrc;'), /second[^]*edited/);
  t.match(await setAndReadSetting('third'), /second[^]*edited/);
});

testEachBackend("a session that has edited its git config keeps the user's includes", async (t) => {
  const workspace = createWorkspace();
  const setIncludes = (...names) =>
    writeFiles(daemon.home, {
      '.gitconfig': names.map((name) => `[include]\npath = ~/${name}\n`).join(''),
      first: '[user]\nemail = first@example.com\n',
      second: '[user]\nemail = second@example.com\n',
    });
  setIncludes('second');
  await runSession(workspace, 'git config --global color.ui never');
  setIncludes('first', 'second');
  const { stdout } = await runSession(workspace, 'git config color.ui; git config user.email');
  t.equal(stdout, 'never\nsecond@example.com\n');
});

testEachBackend(
  'a symlink that a session leaves in place of a parent directory is renamed, not followed',
  async (t) => {
    const [workspace, targetDirectory] = [createWorkspace(), daemon.createWorkspace()];
    const policy = { filesystem: { persist: ['~/.parent/child'] } };
    await runSession(workspace, `ln -s ${targetDirectory} ~/.parent`, { policy: {} });
    const result = await runSession(workspace, 'touch ~/.parent/child/a; readlink ~/.parent.renamed-*', { policy });
    t.has(result, { stdout: `${targetDirectory}\n`, stderr: '' });
    t.strictSame(readdirSync(targetDirectory), []);
  },
);

testEachBackend('a session starts again after it has removed the permissions of its directories', async (t) => {
  const workspace = createWorkspace();
  t.has(await runSession(workspace, 'mkdir ~/own; chmod 000 ~/own ~/.local/share ~/.local ~'), { exitCode: 0 });
  const result = await runSession(workspace, 'for path in ~ ~/.local/share ~/own; do ls -ld $path | cut -c-4; done');
  t.has(result, { stdout: 'drwx\ndrwx\nd---\n', stderr: '' });
});

testEachBackend('concurrent sessions share a home, which cache.clear empties only after they end', async (t) => {
  const workspace = createWorkspace();
  const request = daemon.withBackend({ workspace, session: 'a', argv: ['sh', '-c', 'cat; cat ~/state a.txt'] });
  const { release } = await startBlockedJob(daemon.client, request);
  await runSession(workspace, 'echo shared > ~/state');
  t.has(await expectRefusal(daemon.call('cache.clear', { workspace, persist: true })), { code: 'BUSY' });
  t.has(await release(), { stdout: 'shared\na\n' });
  await daemon.call('cache.clear', { workspace, persist: true });
  t.has(await runSession(workspace, 'cat ~/state a.txt'), { stdout: 'a\n' });
});

testEachBackend("limits.disk bounds a session's growth of its home, also without a workspace", async (t) => {
  const shell = 'for i in $(seq 400); do head -c 100000 /dev/zero > ~/file$i || exit 3; sleep 0.02; done';
  const result = await daemon.run({ shell, session: daemon.backend, limits: { disk: '2MB' } });
  t.match(result, { exitCode: 3, stderr: /No space left on device/ });
});
