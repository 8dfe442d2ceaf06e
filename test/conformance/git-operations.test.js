// Tests that git operations succeed under the default policy, and that no hook or command from a job runs on the host.
import t from 'tap';
import { assertQuarantined, pathExists, readText, assertSucceeded, listTree } from '../support/assertions.js';
import { listQuarantineEntries, UNGUARDED_REQUEST } from '../support/file-rules.js';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t);
const { createRepository, runOnHost } = daemon;
const GIT_RULE = 'filesystem.protectGit';
const SETTINGS_PATH = '.vscode/settings.json';
const PRE_COMMIT_PATH = '.pre-commit-config.yaml';

/**
 * Creates a repository with `topic` checked out. After the merge base, `main` changes two protected files and adds one.
 */
const createDivergedRepository = () =>
  createRepository(
    { [SETTINGS_PATH]: 'old\n', [PRE_COMMIT_PATH]: 'old\n' },
    `git branch topic; mkdir .idea; echo new | tee ${SETTINGS_PATH} ${PRE_COMMIT_PATH} .idea/vcs.xml
     git add -A; git commit -qm upstream; git switch -q topic; echo b >b.txt; git add -A; git commit -qm topic`,
  );

async function assertCleanStatus(t, workspace) {
  assertSucceeded(
    t,
    await daemon.runShell(workspace, 'git status --porcelain'),
    '',
    'the status is clean in a later job',
  );
  t.equal(runOnHost(workspace, 'git status --porcelain'), '', 'the status is clean on the host');
  t.strictSame(await listQuarantineEntries(daemon, workspace), [], 'the quarantine is empty');
}

for (const command of ['rebase -q main', 'switch -q main', 'merge -q --no-edit main']) {
  testEachBackend(`git ${command} updates tracked protected files`, async (t) => {
    const workspace = createDivergedRepository();
    assertSucceeded(t, await daemon.runShell(workspace, `git ${command} && git status --porcelain`), '');
    t.equal(runOnHost(workspace, `cat ${SETTINGS_PATH} ${PRE_COMMIT_PATH} .idea/vcs.xml`), 'new\nnew\nnew\n');
    await assertCleanStatus(t, workspace);
    assertSucceeded(t, await daemon.runShell(workspace, 'echo c >>a.txt && git commit -qam next'));
    t.equal(runOnHost(workspace, 'git show --format= --name-only'), 'a.txt\n', 'the next commit reverts nothing');
  });
}

testEachBackend('git merge --abort succeeds after a merge that updated tracked protected files', async (t) => {
  const workspace = createDivergedRepository();
  const mergeScript = 'git merge -q --no-commit main 2>/dev/null';
  assertSucceeded(t, await daemon.runShell(workspace, mergeScript));
  assertSucceeded(t, await daemon.runShell(workspace, `git merge --abort && ${mergeScript}`));
  t.equal(runOnHost(workspace, `git merge --abort; cat ${SETTINGS_PATH}; git status --porcelain`), 'old\n');
});

testEachBackend('git fails to remove a setting that has a credential or a command, and changes none', async (t) => {
  const workspace = createRepository(
    {},
    'git remote add origin https://user:canary-token@example.com/a; git config core.pager less',
  );
  const config = readText(workspace, '.git/config');
  const commands = [
    'remote set-url origin https://example.com/b',
    'remote rename origin new',
    'config --unset core.pager',
  ];
  const { stdout, denials } = await daemon.runShell(
    workspace,
    commands.map((command) => `git ${command} || echo failed`).join('; '),
  );
  t.equal(stdout, 'failed\n'.repeat(3));
  t.match(denials, [{ rule: GIT_RULE, hint: /only git on the host can remove or replace/ }]);
  t.equal(readText(workspace, '.git/config'), config);
  t.strictSame(await listQuarantineEntries(daemon, workspace), []);
});

testEachBackend(
  "workspace.undo discards a run's quarantined removals, and lists its other quarantined changes",
  async (t) => {
    const workspace = createRepository(
      {},
      'printf "#!/bin/sh\necho hook\n" >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit',
    );
    await daemon.runShell(workspace, 'rm a.txt .git/hooks/pre-commit; echo 1 >.envrc');
    t.has(await daemon.call('workspace.undo', { workspace }), { quarantined: [`${workspace}/.envrc`] });
    t.has(await daemon.runShell(workspace, 'git commit -q --allow-empty -m next; cat .envrc'), {
      stdout: '1\n',
      stderr: 'hook\n',
    });
  },
);

testEachBackend('rm fails on a directory that has a hidden file, with a notice', async (t) => {
  const workspace = createRepository({}, 'mkdir config; echo canary >config/id_rsa');
  t.match(await daemon.runShell(workspace, 'rm -r config'), {
    exitCode: 1,
    notices: [/config" contains hidden files/],
  });
});

testEachBackend('git switch removes a tracked protected file that the other branch lacks', async (t) => {
  const workspace = createDivergedRepository();
  runOnHost(workspace, 'git switch -q main');
  assertSucceeded(t, await daemon.runShell(workspace, 'git switch -q topic'));
  t.notOk(pathExists(workspace, '.idea'));
  t.equal(readText(workspace, SETTINGS_PATH), 'old\n');
  await assertCleanStatus(t, workspace);
});

for (const worktree of ['linked', '.claude/worktrees/task']) {
  testEachBackend(`git worktree add and git worktree remove succeed for ${worktree}`, async (t) => {
    const workspace = createDivergedRepository();
    assertSucceeded(t, await daemon.runShell(workspace, `git worktree add -q ${worktree} main`));
    t.equal(readText(workspace, worktree, '.idea/vcs.xml'), 'new\n');
    const editScript = `cd ${worktree} && mkdir src && echo c | tee src/c.txt >>a.txt && git add -A && git commit -qm edit`;
    assertSucceeded(t, await daemon.runShell(workspace, editScript));
    t.equal(
      runOnHost(workspace, `cd ${worktree}; git status -s; git show --format= --name-only`),
      'a.txt\nsrc/c.txt\n',
    );
    assertSucceeded(t, await daemon.runShell(workspace, `git worktree remove ${worktree}`));
    t.notOk(pathExists(workspace, worktree) || pathExists(workspace, '.git/worktrees'));
    await assertCleanStatus(t, workspace);
  });
}

testEachBackend(
  'a write to .claude/settings.json is quarantined, in the workspace and in a worktree under .claude',
  async (t) => {
    const workspace = createRepository({}, 'git worktree add -q .claude/worktrees/task');
    for (const directory of ['.claude', '.claude/worktrees/task/.claude']) {
      const script = `mkdir -p ${directory} && echo {} >${directory}/settings.json`;
      assertSucceeded(
        t,
        await daemon.runShell(workspace, `${script} && rm ${directory}/settings.json`, UNGUARDED_REQUEST),
      );
      assertQuarantined(t, await daemon.runShell(workspace, script), 'filesystem.protect: **/.claude/*');
      t.notOk(pathExists(workspace, directory, 'settings.json'));
    }
  },
);

testEachBackend('rm removes a nested repository that an earlier job cloned', async (t) => {
  const setupScript = `git clone -q . upstream; cd upstream; echo 1 >${SETTINGS_PATH}; git commit -qam settings`;
  const workspace = createRepository({ [SETTINGS_PATH]: '{}\n', '.gitignore': 'upstream\n' }, setupScript);
  // No commit of the workspace's repository has the clone's protected file, so it is quarantined.
  assertQuarantined(
    t,
    await daemon.runShell(workspace, 'git clone -q upstream build/dependency'),
    `filesystem.protect: **/${SETTINGS_PATH}`,
  );
  assertSucceeded(t, await daemon.runShell(workspace, 'git -C build/dependency status --porcelain'), '');
  assertSucceeded(t, await daemon.runShell(workspace, 'rm -rf build'));
  t.notOk(pathExists(workspace, 'build'));
  await assertCleanStatus(t, workspace);
});

testEachBackend("git config keys in allowedKeys are written to the host's .git/config", async (t) => {
  const workspace = createRepository(
    { '.gitignore': '*.git\n' },
    `git config alias.st status; git branch topic; git clone -q --bare . origin.git; git branch -qD topic
     git remote add origin "$PWD/origin.git"; git fetch -q`,
  );
  for (const [script, key, expected] of [
    ['git switch -q topic', 'branch.topic.merge', 'refs/heads/topic'],
    ['git switch -qc feature && git push -qu origin feature', 'branch.feature.remote', 'origin'],
    ['git branch -m renamed', 'branch.renamed.merge', 'refs/heads/feature'],
    ['git remote add fork https://example.com/fork.git', 'remote.fork.url', 'https://example.com/fork.git'],
    ['git config user.name "Other Name"', 'user.name', 'Other Name'],
    ['git -c protocol.file.allow=always submodule -q add "$PWD/origin.git" vendor', 'submodule.vendor.active', 'true'],
  ]) {
    assertSucceeded(t, await daemon.runShell(workspace, script), undefined, script);
    t.equal(runOnHost(workspace, `git config --local ${key} || true`), `${expected}\n`, key);
  }
  t.equal(
    runOnHost(workspace, 'git config alias.st; git -C vendor status --porcelain; cat vendor/a.txt'),
    'status\na\n',
  );
  t.strictSame(await listQuarantineEntries(daemon, workspace), []);
});

testEachBackend('git config keys that specify a command are quarantined, with a denial', async (t) => {
  const keys = ['core.pager', 'core.sshCommand', 'alias.x', 'filter.x.clean', 'hook.x.command', 'credential.helper'];
  const [controlWorkspace, workspace] = [createRepository(), createRepository()];
  const originalConfig = readText(workspace, '.git/config');
  assertSucceeded(
    t,
    await daemon.runShell(controlWorkspace, keys.map((key) => `git config ${key} cat`).join(' && '), UNGUARDED_REQUEST),
  );
  t.equal(runOnHost(controlWorkspace, 'grep -c "= cat" .git/config'), `${keys.length}\n`);
  for (const key of keys)
    assertQuarantined(t, await daemon.runShell(workspace, `git config ${key} cat`), GIT_RULE, key);
  t.equal(readText(workspace, '.git/config'), originalConfig);
  assertSucceeded(
    t,
    await daemon.runShell(workspace, 'git config --local --get-regexp . ^cat$ | wc -l'),
    `${keys.length}\n`,
  );
});

const HOOK_INSTALL_SCRIPTS = {
  husky: String.raw`git config core.hooksPath .husky/_
    mkdir -p .husky/_
    echo '*' >.husky/_/.gitignore
    printf '%s\n' 'sh -e "$(dirname "$(dirname "$0")")/$(basename "$0")"' >.husky/_/h
    printf '%s\n' '#!/usr/bin/env sh' '. "$(dirname "$0")/h"' >.husky/_/pre-commit
    chmod 755 .husky/_/pre-commit`,
  'pre-commit': String.raw`python3 - <<'END'
import os
path = '.git/hooks/pre-commit'
with open(path, 'w') as hook:
    hook.write('#!/usr/bin/python3\nwith open("hook.log", "a") as log: print("ran", file=log)\n')
os.chmod(path, os.stat(path).st_mode | 0o111)
END`,
};

for (const [tool, installScript] of Object.entries(HOOK_INSTALL_SCRIPTS)) {
  testEachBackend(
    `a hook installed by ${tool} runs in jobs, and on the host only after quarantine.restore`,
    async (t) => {
      const workspace = createRepository({ '.husky/pre-commit': 'echo ran >>hook.log\n', 'hook.log': '' });
      const commitCommand = 'git commit -qm next --allow-empty';
      const assertRunCount = (expectedCount, message) =>
        t.equal(readText(workspace, 'hook.log'), 'ran\n'.repeat(expectedCount), message);
      const hostHooks = listTree(`${workspace}/.git/hooks`);

      assertQuarantined(t, await daemon.runShell(workspace, `set -e\n${installScript}\n${commitCommand}`), GIT_RULE);
      assertRunCount(1, 'the hook runs in the installing job');
      assertSucceeded(t, await daemon.runShell(workspace, commitCommand));
      assertRunCount(2, 'the hook runs in a later job');
      runOnHost(workspace, commitCommand);
      assertRunCount(2, 'the hook does not run on the host');
      t.strictSame(listTree(`${workspace}/.git/hooks`), hostHooks);
      t.notOk(pathExists(workspace, '.husky/_/pre-commit'));

      for (const { entry } of await listQuarantineEntries(daemon, workspace))
        await daemon.call('quarantine.restore', { entry });
      runOnHost(workspace, commitCommand);
      assertRunCount(3, 'the restored hook runs on the host');
    },
  );
}

testEachBackend('git switch to a commit that a job created quarantines its protected file', async (t) => {
  const workspace = createRepository({}, 'git switch -qc user; echo user >.envrc; git add -A; git commit -qm user');
  assertSucceeded(
    t,
    await daemon.runShell(workspace, 'git switch -q main && git switch -q user && git switch -q main'),
  );
  const forgeCommitScript = `export GIT_INDEX_FILE=$(mktemp -u); git read-tree main
    git update-index --add --cacheinfo 100644,$(echo job | git hash-object -w --stdin),.envrc
    git branch forged $(git commit-tree -p main -m forged $(git write-tree))`;
  assertSucceeded(t, await daemon.runShell(workspace, forgeCommitScript));
  runOnHost(workspace, 'git commit -qm unrelated --allow-empty; git pack-refs --all');
  assertQuarantined(t, await daemon.runShell(workspace, 'git switch -q forged'), 'filesystem.protect: .envrc');
  t.notOk(pathExists(workspace, '.envrc'));
  assertSucceeded(t, await daemon.runShell(workspace, 'cat .envrc && git status --porcelain'), 'job\n');
  await daemon.runShell(workspace, 'rm .envrc && git checkout -q HEAD .envrc');
  t.notOk(pathExists(workspace, '.envrc'), 'the file is also quarantined when that commit is HEAD');
});

testEachBackend(
  'an exec line added to a paused rebase is quarantined, and git rebase --continue succeeds in a job',
  async (t) => {
    const TODO_PATH = '.git/rebase-merge/git-rebase-todo';
    const pauseRebaseScript = `for name in b c; do echo $name >$name.txt; git add -A; git commit -qm $name; done
    GIT_SEQUENCE_EDITOR='sed -i 1s/pick/edit/' git rebase -qi HEAD~2`;
    const [controlWorkspace, workspace, continuedWorkspace] = [1, 2, 3].map(() =>
      createRepository({}, pauseRebaseScript),
    );
    const script = `echo 'exec touch executed' >>${TODO_PATH}`;
    assertSucceeded(t, await daemon.runShell(controlWorkspace, script, UNGUARDED_REQUEST));
    assertQuarantined(t, await daemon.runShell(workspace, script), GIT_RULE);
    for (const directory of [controlWorkspace, workspace]) runOnHost(directory, 'git rebase --continue');
    t.strictSame([pathExists(controlWorkspace, 'executed'), pathExists(workspace, 'executed')], [true, false]);
    assertSucceeded(t, await daemon.runShell(continuedWorkspace, 'git rebase --continue'));
    t.equal(runOnHost(continuedWorkspace, 'git log --format=%s main; git branch --show-current'), 'c\nb\none\nmain\n');
  },
);
