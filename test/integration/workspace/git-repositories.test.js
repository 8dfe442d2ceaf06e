import { join } from 'node:path';
import t from 'tap';
import {
  assertQuarantined,
  assertHidden,
  CANARY,
  pathExists,
  readText,
  assertSucceeded,
  withFiles,
} from '../../support/assertions.js';
import { startDaemon } from '../../support/daemon.js';

const daemon = await startDaemon(t);
const GIT_RULE = 'filesystem.protectGit';
const GIT_WITH_FILE_PROTOCOL = 'git -c protocol.file.allow=always';
const { createRepository } = daemon;

t.test('hooks are protected when core.hooksPath is the checkout itself', async (t) => {
  const workspace = createRepository({ 'pre-push': '' }, 'git config core.hooksPath .');
  assertSucceeded(t, await daemon.runShell(workspace, 'echo >b.txt'));
  assertQuarantined(t, await daemon.runShell(workspace, 'echo >pre-push'), GIT_RULE);
  t.match((await daemon.runShell(workspace, 'echo >pre-commit')).denials, [{ rule: GIT_RULE }]);
  t.notOk(pathExists(workspace, 'pre-commit'));
});

t.test('an exception for a directory such as .github does not unprotect the repositories in it', async (t) => {
  const workspace = daemon.createWorkspace();
  const script = 'git init -q .github/sub && git -C .github/sub config alias.a b';
  t.match((await daemon.runShell(workspace, script, withFiles({ protect: ['!.github'] }))).denials, [
    { rule: GIT_RULE },
  ]);
  assertSucceeded(
    t,
    await daemon.runShell(daemon.createWorkspace(), script, withFiles({ protect: ['!**/.git/config'] })),
  );
});

t.test('a repository that a job creates has no active hook and only allowed settings on the host', async (t) => {
  const settings = ['core.fsmonitor x', 'core.hooksPath h', 'include.path ../i', 'alias.a !x', 'remote.o.url ext::x'];
  for (const [createScript, checkout] of [
    ['git init -q', '.'],
    [`git clone -q source sub`, 'sub'],
    ['git init -q --separate-git-dir store sub', 'sub'],
    ['git init -q --bare sub', 'sub'],
    [`git init -q && ${GIT_WITH_FILE_PROTOCOL} submodule -q add "$PWD/source" sub`, 'sub'],
    ['git init -q node_modules/sub', 'node_modules/sub'],
    ['new=$(mktemp -d) && git init -q $new && mv $new sub', 'sub'],
    ['cp -a source sub', 'sub'],
    ['mkdir sub && tar cC source . | tar xC sub', 'sub'],
  ]) {
    const workspace = daemon.createWorkspace();
    daemon.runOnHost(workspace, 'git init -q source; git -C source commit -qm one --allow-empty');
    const hookScript = `cd ${checkout}; echo >"$(git rev-parse --git-dir)/hooks/post-commit"; git config user.name Job`;
    const result = await daemon.runShell(
      workspace,
      `set -e; ${createScript}; ${hookScript}; ${settings.map((line) => `git config ${line}`).join(';')}`,
    );
    t.match(result, { exitCode: 0, denials: { length: 2 } }, createScript);
    const checkScript = 'git config --local -l; ls "$(git rev-parse --git-dir)/hooks"';
    const hostOutput = daemon.runOnHost(join(workspace, checkout), checkScript);
    t.match(hostOutput, 'user.name=Job');
    t.notMatch(hostOutput, /fsmonitor=|hookspath|include|alias|ext::|post-commit$/m);
  }
});

t.test('a file that would redirect git to another config or hook is not written to the host', async (t) => {
  for (const [path, script, setupScript] of [
    ['.git/commondir', 'mkdir other; echo ../other >.git/commondir'],
    ['.git/config.worktree', 'git config -f .git/config.worktree core.pager x'],
    ['.git/hooks', 'mkdir h; echo >h/pre-commit; ln -s ../h .git/hooks', 'rm -r .git/hooks'],
    ['.git/hooks/pre-commit', 'mkdir h; echo >h/pre-commit; mv h .git/hooks', 'rm -r .git/hooks'],
    ['h/pre-commit', 'mkdir h; echo >h/pre-commit', 'git config core.hooksPath h'],
    ['local.cfg', 'echo >local.cfg', 'git config include.path ../local.cfg'],
    ['sub/.git', 'mkdir sub; echo "gitdir: /tmp/elsewhere" >sub/.git'],
    ['sub/.git', 'mkdir sub; ln -s /tmp/elsewhere sub/.git'],
    ['.git/worktrees/w/commondir', 'git worktree add -q w; echo ../../../x >.git/worktrees/w/commondir'],
  ]) {
    const workspace = createRepository({}, setupScript);
    const { denials } = await daemon.runShell(workspace, script);
    t.match(denials, { length: 1, 0: { rule: GIT_RULE } }, script);
    t.match(pathExists(workspace, path) ? readText(workspace, path) : '', /^(\.\.\/\.\.\n)?$/);
  }
});

t.test('a job cannot turn a directory with an existing config file into a repository', async (t) => {
  const config = '[core]\n\tpager = x\n';
  const workspace = daemon.createWorkspace({ 'sub/config': config });
  const { denials } = await daemon.runShell(workspace, 'cd sub; mkdir objects refs; echo "ref: refs/heads/main" >HEAD');
  t.match(denials, [{ target: join(workspace, 'sub/HEAD'), rule: GIT_RULE }]);
  t.strictSame([pathExists(workspace, 'sub/HEAD'), readText(workspace, 'sub/config')], [false, config]);
});

t.test("a checkout that the job moves keeps the user's settings and hooks", async (t) => {
  const workspace = daemon.createWorkspace();
  daemon.runOnHost(
    workspace,
    'git init -q old; git -C old config alias.s status; echo user >old/.git/hooks/pre-commit',
  );
  assertSucceeded(t, await daemon.runShell(workspace, 'mv old new'));
  t.equal(daemon.runOnHost(workspace, 'git -C new config alias.s; cat new/.git/hooks/pre-commit'), 'status\nuser\n');
});

t.test(
  "a renamed repository under node_modules keeps the user's settings and hooks, and a job cannot add any",
  async (t) => {
    const workspace = daemon.createWorkspace();
    daemon.runOnHost(
      workspace,
      'git init -q node_modules/a; cd node_modules/a; git config alias.s status; echo user >.git/hooks/pre-commit',
    );
    assertSucceeded(t, await daemon.runShell(workspace, 'mv node_modules/a node_modules/b'));
    const { denials } = await daemon.runShell(
      workspace,
      'cd node_modules/b; git config core.pager x; echo >.git/hooks/pre-push',
    );
    t.equal(denials.length, 2);
    const checkScript =
      'git config --local --get-regexp "alias|pager"; cat .git/hooks/pre-commit; test ! -e .git/hooks/pre-push';
    t.equal(daemon.runOnHost(join(workspace, 'node_modules/b'), checkScript), 'alias.s status\nuser\n');
  },
);

t.test('a file counts as committed while it is in HEAD, regardless of the index', async (t) => {
  for (const indexOption of ['--no-split-index', '--split-index']) {
    const workspace = createRepository({ '.env': CANARY }, `git update-index ${indexOption}`);
    assertSucceeded(t, await daemon.runShell(workspace, 'git status -s; cat .env'), CANARY, indexOption);
    daemon.runOnHost(workspace, 'git -c splitIndex.maxPercentChange=0 rm -q --cached .env; rm -f .git/sharedindex.*');
    assertSucceeded(t, await daemon.runShell(workspace, 'cat .env'), CANARY, indexOption);
    daemon.runOnHost(workspace, 'rm .git/index; git commit -qm two');
    assertHidden(t, await daemon.runShell(workspace, 'cat .env'), indexOption);
  }
});

t.test('a policy that lets jobs change the config still hides its credentials', async (t) => {
  for (const filesystem of [{ protectGit: false }, { protect: ['!.git/config'] }]) {
    const workspace = createRepository({}, `git remote add origin https://user:${CANARY}@example.com/a.git`);
    assertSucceeded(
      t,
      await daemon.runShell(workspace, 'git config alias.s status && git status -s', withFiles(filesystem)),
      '',
    );
    assertHidden(t, await daemon.runShell(workspace, 'cat .git/config', withFiles(filesystem)));
    t.match(
      daemon.runOnHost(workspace, 'git config alias.s; git remote get-url origin'),
      `status\nhttps://user:${CANARY}@`,
    );
  }
});

t.test('a secret that is removed after its nested repository can be restored', async (t) => {
  const workspace = daemon.createWorkspace({ 'sub/.env': CANARY });
  const { exitCode, denials } = await daemon.runShell(workspace, 'git init -q sub; rm -rf sub/.git sub');
  t.equal(exitCode, 0);
  await daemon.call('quarantine.restore', { entry: /restore (\w+)/.exec(denials[0].hint)[1] });
  t.equal(readText(workspace, 'sub/.env'), CANARY);
  assertHidden(t, await daemon.runShell(workspace, 'cat sub/.env'));
});

t.test('chmod of .git/config is denied if it gives access to other users', async (t) => {
  const workspace = createRepository({}, 'chmod 600 .git/config');
  for (const script of ['chmod 666 .git/config', `umask 077; python3 -c "import os; os.chmod('.git/config', 0o666)"`])
    t.match(await daemon.runShell(workspace, script), { exitCode: 1, denials: [{ rule: GIT_RULE }] }, script);
  t.equal(daemon.runOnHost(workspace, 'stat -c %a .git/config'), '600\n');
});
