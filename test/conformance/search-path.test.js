// Tests that a job runs the program that the caller's PATH selects on the host, or fails with the cause.
import { chmodSync, chownSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { assertFailed, assertSucceeded, CANARY, parseHintPolicy, withFiles } from '../support/assertions.js';
import { isRoot, SYSTEM_PATH, writeFiles } from '../support/daemon.js';
import { BACKENDS, startSuite } from './suite.js';

const PRINT_NAME_SCRIPT = '#!/bin/sh\necho "user ${0##*/}"\n';
const { daemon, testEachBackend } = await startSuite(t, {
  home: {
    'project/node_modules/a/cli': PRINT_NAME_SCRIPT,
    'project/node_modules/.cache/bundle': CANARY,
    '.npm/_npx/1/node_modules/a/cli': PRINT_NAME_SCRIPT,
    'opt/single/program': PRINT_NAME_SCRIPT,
    'opt/single/data': CANARY,
    'opt/node_modules/a/cli': `#!/bin/sh\n. "$(dirname "$(readlink -f "$0")")/../b/library"\n`,
    'opt/node_modules/b/library': PRINT_NAME_SCRIPT,
    '.local/bin/user-only': PRINT_NAME_SCRIPT,
    'bin/expr': `${PRINT_NAME_SCRIPT}# ${CANARY}\n`,
    'private/node_modules/a/cli': `${PRINT_NAME_SCRIPT}# ${CANARY}\n`,
  },
});
daemon.runOnHost(
  daemon.home,
  `for d in project .npm/_npx/1; do mkdir $d/node_modules/.bin; done
   ln -s ../a/cli project/node_modules/.bin/sort; ln -s ../a/cli .npm/_npx/1/node_modules/.bin/uniq
   ln -s ~/opt/single/program .local/bin/paste; ln -s ~/opt/node_modules/a/cli .local/bin/join
   ln -s ~/.local/bin/user-only bin/comm
   cp /bin/sh opt/sh; printf '#!%s\\necho user\\n' ~/opt/sh >.local/bin/fold
   chmod -R +x project .npm opt .local bin private`,
);
const directories = ['bin', '.npm/_npx/1/node_modules/.bin', 'project/node_modules/.bin', '.local/bin'];
const caller = { path: [...directories.map((directory) => join(daemon.home, directory)), SYSTEM_PATH].join(':') };

testEachBackend('programs in node_modules/.bin and symlinks on PATH run instead of those of the system', async (t) => {
  const workspace = daemon.createWorkspace();
  const shell = `sort; uniq; paste; join; comm; ! cat ~/opt/single/data 2>/dev/null`;
  const expectedOutput = 'user sort\nuser uniq\nuser paste\nuser join\nuser comm\n';
  assertSucceeded(t, await daemon.runShell(workspace, shell, { caller }), expectedOutput);
  assertFailed(t, await daemon.runShell(workspace, 'cat ~/project/node_modules/.cache/bundle', { caller }));
  await daemon.runShell(workspace, 'echo kept >"$npm_config_cache/entry"', { caller });
  const cacheResult = await daemon.runShell(workspace, 'cat "$npm_config_cache/entry"', { caller });
  assertSucceeded(t, cacheResult, 'kept\n', "npm's cache is stored although ~/.npm contains a toolchain");
});

testEachBackend('a program or an interpreter outside the grants fails, and the suggested grant suffices', async (t) => {
  const workspace = daemon.createWorkspace();
  for (const [name, directory, expectedOutput] of [
    ['expr', 'bin', 'user expr\n'],
    ['fold', '.local/bin', 'user\n'],
  ]) {
    const result = await daemon.run({ workspace, argv: [name], caller });
    t.match(result, { exitCode: 126, stderr: /It is first on PATH, but no grant covers it/ });
    t.match(result.denials, [{ target: join(daemon.home, directory, name), rule: 'filesystem.read' }]);
    const grantedResult = await daemon.run({ workspace, argv: [name], caller, ...parseHintPolicy(result.denials[0]) });
    assertSucceeded(t, grantedResult, expectedOutput);
  }
});

t.test('a program that is added to a PATH directory applies to the next job', async (t) => {
  const workspace = daemon.createWorkspace();
  // The third request is the first that relies on inotify.
  for (let index = 0; index < 4; index++)
    assertSucceeded(t, await daemon.runShell(workspace, 'seq 1', { caller }), '1\n');
  writeFiles(daemon.home, { 'bin/seq': PRINT_NAME_SCRIPT });
  chmodSync(join(daemon.home, 'bin/seq'), 0o755);
  t.equal((await daemon.runShell(workspace, 'seq 1', { caller })).exitCode, 126);
});

t.test("a job's symlink on PATH grants nothing, in its own workspace or in another", async (t) => {
  const [workspace, otherWorkspace] = [daemon.createWorkspace(), daemon.createWorkspace()];
  const target = join(daemon.home, 'private/node_modules/a/cli');
  const script = `mkdir -p node_modules/.bin; for name in node sort; do ln -s ${target} node_modules/.bin/$name; done`;
  assertSucceeded(t, await daemon.runShell(workspace, script));
  const caller = { path: `${workspace}/node_modules/.bin:${SYSTEM_PATH}` };
  for (const directory of [workspace, otherWorkspace]) {
    assertFailed(t, await daemon.runShell(directory, `cat ${target}`, { caller }));
    t.match(await daemon.runShell(directory, 'sort', { caller }), { exitCode: 126, stderr: /symlink's target/ });
    const params = withFiles({ read: [`${workspace}/node_modules/.bin/sort`] });
    await t.rejects(daemon.runShell(directory, ':', params), {
      code: 'FORBIDDEN',
      message: /a job could have created/,
    });
  }
});

t.test("a job's marker directory does not make its workspace a toolchain for other workspaces", async (t) => {
  const workspace = daemon.createWorkspace({ 'bin/tool': '', 'share/data': CANARY });
  assertSucceeded(t, await daemon.runShell(workspace, 'mkdir conda-meta Cellar'));
  const caller = { path: `${workspace}/bin:${SYSTEM_PATH}` };
  assertFailed(t, await daemon.runShell(daemon.createWorkspace(), `cat ${workspace}/share/data`, { caller }));
});

// Only root can chown a workspace to another user.
if (isRoot && BACKENDS.includes('landlock')) {
  t.test("landlock: a toolchain that the workspace's owner cannot enter fails with that cause", async (t) => {
    const workspace = daemon.createWorkspace();
    chownSync(workspace, 4242, 4242);
    chmodSync(daemon.directory, 0o711);
    chmodSync(daemon.home, 0o700);
    for (const name of ['paste', 'user-only']) {
      const { exitCode, denials } = await daemon.runShell(workspace, name, { caller, backend: 'landlock' });
      t.ok(exitCode >= 126);
      t.match(denials, [{ target: join(daemon.home, '.local/bin', name), hint: /uid 4242, who cannot enter/ }]);
    }
  });
}

testEachBackend("a command's program is the one that execvp() selects", async (t) => {
  const workspace = daemon.createWorkspace({
    'first/not-executable': PRINT_NAME_SCRIPT,
    'first/no-interpreter': '#!/missing\n',
    'first/no-shebang': 'echo first\n',
    'first/directory/file': '',
    'first/both': '#!/bin/sh\necho first\n',
    'relative/overridden': '#!/bin/sh\necho relative\n',
    ...Object.fromEntries(
      ['not-executable', 'no-interpreter', 'no-shebang', 'directory', 'both', 'overridden', 'last'].map((name) => [
        `second/${name}`,
        '#!/bin/sh\necho second\n',
      ]),
    ),
  });
  daemon.runOnHost(workspace, 'chmod +x first/no-* first/both relative/* second/*');
  const env = { PATH: `/missing:${workspace}/first:relative:${workspace}/second` };
  const expectedOutputs = {
    ...{ both: 'first', 'no-shebang': 'first', overridden: 'relative' },
    ...{ 'not-executable': 'second', 'no-interpreter': 'second', directory: 'second', last: 'second' },
  };
  for (const [name, output] of Object.entries(expectedOutputs))
    assertSucceeded(t, await daemon.run({ workspace, env, argv: [name] }), `${output}\n`);
});
