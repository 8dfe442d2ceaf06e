import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import {
  parseHintPolicy,
  assertQuarantined,
  assertHidden,
  CANARY,
  assertFailed,
  assertDenied,
  assertSucceeded,
  withFiles,
} from '../support/assertions.js';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t, { home: { '.config/git/ignore': '*.swp\n' } });
const GIT_RULE = 'filesystem.protectGit';
const GIT_WITH_FILE_PROTOCOL = 'git -c protocol.file.allow=always';
const { createRepository } = daemon;

testEachBackend("common git commands succeed, and use the user's name and ignore list", async (t) => {
  const workspace = daemon.createWorkspace({ 'a.txt': 'a\n', 'a.swp': '' });
  assertSucceeded(t, await daemon.runShell(workspace, 'git init -qb main && git add -A && git commit -qm one'));
  for (const script of [
    'git checkout -qb topic && echo b >b.txt && git stash -qu && git stash pop -q && git add -A && git commit -qm two',
    'mkdir sub && git mv b.txt sub && git commit -qm three && git rebase -q main && git tag v1 && git gc -q',
    'git clone -q . $(mktemp -d) && git clone -q . copy && git clone -q --bare . bare.git',
    'git worktree add -q linked && git -C linked commit -qm four --allow-empty',
  ]) {
    assertSucceeded(t, await daemon.runShell(workspace, script), undefined, script);
  }
  t.equal(
    daemon.runOnHost(workspace, 'git log --format="%an %ae" linked -- | uniq -c').trim(),
    '4 Test User test@example.com',
  );
  t.equal(
    daemon.runOnHost(workspace, 'cd copy; git pull -q; git fsck --no-dangling; git ls-files'),
    'a.txt\nsub/b.txt\n',
  );
});

testEachBackend('a worktree inside its bare repository is writable, and the others there are hidden', async (t) => {
  const otherWorktrees = ['testing', 'branches/topic', 'a/b/c/d/e'];
  const script = `git clone -q --bare . bare.git; cd bare.git
    for path in task ${otherWorktrees.join(' ')}; do git worktree add -q $path; echo KEY=${CANARY} >$path/.env; done`;
  const workspace = join(createRepository({}, script), 'bare.git/task');
  assertSucceeded(t, await daemon.runShell(workspace, 'echo b >>a.txt && git commit -qam two'));
  t.equal(daemon.runOnHost(workspace, 'git log -1 --format=%s; cat a.txt'), 'two\na\nb\n');
  const accessScript = `cat .env; cd ..; mv a moved; for path in ${otherWorktrees.join(' ')} moved/b/c/d/e
    do cat $path/.env $path/a.txt; echo job >$path/a.txt; rm -f $path/.git; done`;
  const { stdout, denials } = await daemon.runShell(workspace, accessScript);
  t.match(stdout, /KEY=\n$/);
  t.ok(denials.some(({ kind, rule }) => kind === 'read' && rule === 'another worktree'));
  for (const path of otherWorktrees)
    t.equal(daemon.runOnHost(join(workspace, '..', path), 'git status -s'), '?? .env\n');
  assertQuarantined(t, await daemon.runShell(workspace, 'echo >../hooks/pre-commit'), GIT_RULE);
});

testEachBackend('git gc and git worktree prune keep a worktree that is inaccessible to the job', async (t) => {
  const otherWorktree = join(daemon.createWorkspace(), 'other');
  const script = `git worktree add -q ${otherWorktree}; git worktree add -q removed; rm -r removed
    git config gc.worktreePruneExpire now; cd ${otherWorktree}; echo b >a.txt; git add a.txt`;
  const workspace = createRepository({}, script);
  t.has(await daemon.runShell(workspace, 'git gc -q && git worktree prune'), { exitCode: 0 });
  t.equal(daemon.runOnHost(otherWorktree, 'git status -s; git reflog exists HEAD'), 'M  a.txt\n');
  t.equal(daemon.runOnHost(workspace, 'ls .git/worktrees'), 'other\n');
});

for (const [kind, createScript, commonDirectory] of [
  ['linked worktree', () => 'git worktree add -q checkout', '.git'],
  [
    'submodule',
    () => `${GIT_WITH_FILE_PROTOCOL} submodule -q add ${createRepository()} checkout`,
    '.git/modules/checkout',
  ],
]) {
  testEachBackend(`git commit succeeds in a ${kind}, and the shared config and hooks stay protected`, async (t) => {
    const mainCheckout = createRepository({ 'main.txt': CANARY }, createScript());
    const workspace = join(mainCheckout, 'checkout');
    assertSucceeded(t, await daemon.runShell(workspace, 'echo b >b.txt && git add -A && git commit -qm two'));
    t.equal(daemon.runOnHost(workspace, 'git log -1 --format=%s'), 'two\n');
    for (const script of ['git config alias.a b', `echo >${mainCheckout}/${commonDirectory}/hooks/pre-commit`])
      assertQuarantined(t, await daemon.runShell(workspace, script), GIT_RULE, script);
    for (const script of ['echo >.git', 'rm .git'])
      assertDenied(t, await daemon.runShell(workspace, script), GIT_RULE, script);
    assertFailed(t, await daemon.runShell(workspace, 'cat ../main.txt'));
    assertQuarantined(t, await daemon.runShell(mainCheckout, 'git -C checkout config alias.b c'), GIT_RULE);
    t.equal(
      daemon.runOnHost(
        workspace,
        `git config --get-regexp ^alias || ls ${mainCheckout}/${commonDirectory}/hooks | grep -v sample || true`,
      ),
      '',
    );
    const quarantinedResult = await daemon.runShell(workspace, 'git config alias.c d');
    assertSucceeded(
      t,
      await daemon.runShell(workspace, 'git config alias.c d', parseHintPolicy(quarantinedResult.denials[0])),
    );
    t.equal(daemon.runOnHost(workspace, 'git config alias.c'), 'd\n');
  });
}

testEachBackend('a gitfile that refers to an unrelated repository does not grant access to it', async (t) => {
  const otherRepository = createRepository({ secret: CANARY });
  assertFailed(
    t,
    await daemon.runShell(
      daemon.createWorkspace({ '.git': `gitdir: ${otherRepository}/.git\n` }),
      'git show HEAD:secret',
    ),
  );
  assertSucceeded(t, await daemon.runShell(otherRepository, 'git show HEAD:secret'), CANARY);
});

testEachBackend(
  'an untracked secret is git-ignored only inside the sandbox, and a committed one is readable',
  async (t) => {
    const workspace = createRepository({ '.env': 'public' }, `echo ${CANARY} >.env.local; echo b >b.txt`);
    const script =
      'git status -s && git stash -qu && git stash pop >/dev/null && git add -A && git commit -qm two && cat .env';
    assertSucceeded(t, await daemon.runShell(workspace, script), '?? b.txt\npublic');
    assertHidden(t, await daemon.runShell(workspace, 'cat .env.local'));
    t.equal(daemon.runOnHost(workspace, 'git status -s; cat .env.local'), `?? .env.local\n${CANARY}\n`);
    assertFailed(
      t,
      await daemon.runShell(workspace, 'cat .env', withFiles({ hide: ['.env'] })),
      '`hide` applies to committed files too',
    );
  },
);

testEachBackend('a committed secret with local edits is hidden, and git commands preserve it', async (t) => {
  const workspace = createRepository({ '.env': 'public' });
  assertSucceeded(t, await daemon.runShell(workspace, 'cat .env'), 'public');
  daemon.runOnHost(workspace, `printf ${CANARY} >.env`);
  const originalIndex = readFileSync(join(workspace, '.git/index'));
  assertHidden(t, await daemon.runShell(workspace, 'cat .env'));
  t.strictSame(readFileSync(join(workspace, '.git/index')), originalIndex);
  const { stdout } = await daemon.runShell(
    workspace,
    'git diff; git add -A; git commit -am two; git stash -u; git reset --hard',
  );
  t.notMatch(stdout, CANARY);
  t.equal(daemon.runOnHost(workspace, 'git show HEAD:.env :.env; cat .env'), `publicpublic${CANARY}`);
});

testEachBackend("a git alias is quarantined, unless the policy includes the rule from the denial's hint", async (t) => {
  const workspace = createRepository();
  const script = 'git config alias.s status';
  const quarantinedResult = await daemon.runShell(workspace, script);
  assertQuarantined(t, quarantinedResult, GIT_RULE);
  const hintParams = parseHintPolicy(quarantinedResult.denials[0]);
  t.strictSame(hintParams.policy.filesystem, { protect: ['!.git/config'] });
  assertSucceeded(t, await daemon.runShell(workspace, script, hintParams));
  t.equal(daemon.runOnHost(workspace, 'git config alias.s'), 'status\n');
  assertQuarantined(
    t,
    await daemon.runShell(workspace, 'echo >.git/hooks/pre-commit', hintParams),
    GIT_RULE,
    'the hooks stay protected',
  );
});

testEachBackend('filesystem.protectGit protects every file that .git/config refers to', async (t) => {
  const setupScript = `git config core.hooksPath tools/hooks; git config include.path ../shared.cfg; git config --worktree a.b c
    touch .git/config.worktree; ln -s ../../tools/check .git/hooks/pre-push`;
  const workspace = createRepository(
    { 'tools/hooks/pre-commit': '', 'tools/check': '', 'shared.cfg': '' },
    setupScript,
  );
  const writePaths = ['tools/hooks/pre-commit', 'tools/hooks/new', 'tools/check', 'shared.cfg', '.git/config.worktree'];
  const moveCommands = ['tools', '.git/hooks', '.git'].map((path) => `mv ${path} ${path}-moved`);
  for (const script of [...writePaths.map((path) => `echo changed >>${path}`), ...moveCommands])
    t.match(await daemon.runShell(workspace, script), { denials: [{ rule: GIT_RULE }] }, script);
  t.equal(
    daemon.runOnHost(workspace, 'grep -rl changed tools shared.cfg .git/config.worktree || find . -name "*-moved"'),
    '',
  );
  const combinedScript = [...writePaths.map((path) => `echo >>${path}`), ...moveCommands].join(' && ');
  assertSucceeded(t, await daemon.runShell(workspace, combinedScript, withFiles({ protectGit: false })));
});
