// Tests a workspace that is a subdirectory of a checkout.
import { join, relative } from 'node:path';
import t from 'tap';
import { assertDenied, assertSucceeded, CANARY, parseHintPolicy, pathExists, readText } from '../support/assertions.js';
import { connectAsPrincipal, writeConfig } from '../support/daemon-fixtures.js';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t);
const { runOnHost } = daemon;

const REPOSITORY_FILES = {
  'main/.gitignore': 'node_modules\n.env\n',
  'main/packages/app/index.js': 'console.log(require("library"))\n',
  'main/packages/app/old/removed': 'removed\n',
  'main/packages/other/test.key': 'committed\n',
  'main/root.txt': 'root\n',
};
/** Each script runs in the repository `main`. `checkout` is relative to its parent directory. */
const CHECKOUT_LAYOUTS = {
  'a .git directory': { script: ':', checkout: 'main' },
  'a worktree inside its bare repository': {
    script: 'git clone -q --bare . ../bare; git -C ../bare worktree add -q task',
    checkout: 'bare/task',
  },
  'a linked worktree': { script: 'git worktree add -q ../task', checkout: 'task' },
  'a submodule': {
    script: 'git init -q ../outer; cd ../outer; git -c protocol.file.allow=always submodule -q add ../main task',
    checkout: 'outer/task',
  },
  'a separate git directory': { script: 'git init -q --separate-git-dir ../metadata', checkout: 'main' },
  'a symlink as .git': { script: 'mv .git ../metadata; ln -s ../metadata .git', checkout: 'main' },
};

function createCheckout({ script, checkout } = CHECKOUT_LAYOUTS['a .git directory']) {
  const parent = daemon.createWorkspace(REPOSITORY_FILES);
  const root = join(parent, checkout);
  runOnHost(
    parent,
    `cd main; git init -qb main; git add -A; git commit -qm one; ${script}; cd ${root}
     mkdir node_modules; echo 'module.exports = 1' >node_modules/library.js; echo KEY=${CANARY} >.env`,
  );
  return { parent, root, workspace: join(root, 'packages/app') };
}

for (const [index, [name, layout]] of Object.entries(CHECKOUT_LAYOUTS).entries()) {
  // The other layouts differ only in how the plan is resolved.
  (index < 2 ? testEachBackend : t.test)(`in a subdirectory of a checkout with ${name}, git commits`, async (t) => {
    const { root, workspace } = createCheckout(layout);
    const script = 'git status -s; cat ../../node_modules/* ../other/*; echo new >new; git add -A; git commit -qm two';
    assertSucceeded(t, await daemon.runShell(workspace, script), 'module.exports = 1\ncommitted\n');
    t.equal(runOnHost(root, 'git status -s; git show --format=%s --name-only'), 'two\n\npackages/app/new\n');

    const result = await daemon.runShell(
      workspace,
      `cat ../../.env; echo job | tee ../../root.txt ../new; chmod 600 ../../root.txt; rm ../other/*; ln ../../root.txt link && echo job >link
       git config core.pager job; echo job >"$(git rev-parse --git-path hooks)/pre-commit"`,
    );
    t.notMatch(result.stdout, CANARY);
    const hostScript =
      'git status -s; git config core.pager || ls "$(git rev-parse --git-path hooks)" | grep -v sample || :';
    t.equal(runOnHost(root, hostScript), '');
    if (index > 1) assertSucceeded(t, await daemon.runShell(root, 'git log --format=%s'), 'two\none\n');
  });
}

testEachBackend('in a subdirectory, git changes nothing if it would have to write outside the workspace', async (t) => {
  const { root, workspace } = createCheckout();
  runOnHost(
    workspace,
    `ln -s index.js link; git add -A; git commit -qm link
     git switch -qc inside; git rm -qr old link; mkdir new; echo new | tee new/added index.js; git add -A; git commit -qm inside
     git switch -qc outside; echo new >../../root.txt; git commit -qam outside
     git switch -q main; echo b >b; git add b; git commit -qm b; echo dirty >>b`,
  );
  const stateScript = 'git status -sb; git rev-parse HEAD; git diff; find packages -printf "%p %y %m %u\\n" | sort';
  const initialState = runOnHost(root, stateScript);
  for (const command of ['checkout -f outside', 'reset --hard outside', 'merge --no-edit outside']) {
    const result = await daemon.runShell(workspace, `git ${command}`);
    assertDenied(t, result, 'filesystem.write', command);
    t.match(result.denials, { length: 1, 0: { target: join(root, 'root.txt'), hint: /working tree is unchanged/ } });
    t.equal(runOnHost(root, stateScript), initialState, command);
  }
  const result = await daemon.runShell(workspace, 'git stash -q; git rebase -q outside');
  t.equal(runOnHost(root, 'git status -sb'), '## main\n');
  assertSucceeded(
    t,
    await daemon.runShell(workspace, 'git rebase -q inside && git status -s && ls'),
    'b\nindex.js\nnew\n',
  );
  assertSucceeded(t, await daemon.runShell(workspace, 'git switch -q outside', parseHintPolicy(result.denials[0])));
});

t.test('in a subdirectory, secrets that the user staged elsewhere in the checkout stay hidden', async (t) => {
  const { root, workspace } = createCheckout();
  runOnHost(
    root,
    `git add -f .env; printf -- '-----BEGIN PRIVATE KEY-----\\n${'MIIEvQIBADANBgkqhkiG9w0B'.repeat(3)}\\n' >notes`,
  );
  const policy = { extends: 'workspace', filesystem: { hide: ['!./.env', 'packages/other'] } };
  const script = 'git show :.env; cat ../../.env ../../notes; ls ../other; cat ../../root.txt';
  const { stdout } = await daemon.runShell(workspace, script, { policy });
  t.notMatch(stdout, new RegExp(`${CANARY}|BEGIN|test.key`));
  t.match(stdout, 'root\n');
});

t.test('in a subdirectory, workspace.undo reverts a commit', async (t) => {
  const { root, workspace } = createCheckout();
  assertSucceeded(t, await daemon.runShell(workspace, 'echo new >index.js; git commit -qam two'));
  await daemon.call('workspace.undo', { workspace });
  t.equal(runOnHost(root, 'git status -s; git log --format=%s'), 'one\n');
});

t.test("in a subdirectory, git's attempt to lock a read-only repository does not affect later denials", async (t) => {
  const { root, workspace } = createCheckout();
  const script = 'git add .; git diff --output=first; git diff --output=second';
  const { denials } = await daemon.runShell(workspace, script, { policy: 'read-only' });
  t.match(denials.slice(-2), [{ target: `${workspace}/first` }, { target: `${workspace}/second` }]);
  t.notOk(pathExists(root, '.git/index.lock'));
});

t.test('in a subdirectory, the repository is read-only under read-only and in a staged sandbox', async (t) => {
  const { root, workspace } = createCheckout();
  const script =
    'echo new >index.js; git status -s; git log --format=%s; git config user.name job; git commit -qam two';
  t.match(await daemon.runShell(workspace, script, { policy: 'read-only' }), { exitCode: 128, stdout: /^one\n$/ });
  const { sandbox } = await daemon.call('sandbox.open', { workspace, writes: 'staged', backend: 'bubblewrap' });
  t.match(await daemon.run({ sandbox, shell: script }), { exitCode: 128, stdout: ' M index.js\none\n' });
  await daemon.call('sandbox.apply', { sandbox });
  await daemon.call('sandbox.close', { sandbox });
  t.equal(
    runOnHost(root, 'git status -s; git log --format=%s; git config user.name'),
    ' M packages/app/index.js\none\nTest User\n',
  );
});

/** Returns whether a job in `workspace` can read `path`. */
const canRead = async (workspace, path, client = daemon) =>
  (await client.run({ workspace, argv: ['cat', path] })).exitCode === 0;

t.test('in a subdirectory, nothing is granted of a checkout at the home directory or in a shared one', async (t) => {
  runOnHost(daemon.home, 'git init -q; mkdir project; echo text | tee notes >project/a; git add -A');
  t.teardown(() => runOnHost(daemon.home, 'rm -rf .git'));
  const project = join(daemon.home, 'project');
  t.notOk(await canRead(project, '../notes'));
  runOnHost(project, 'echo "gitdir: ../.git" >.git');
  t.notOk(await canRead(project, '../.git/HEAD'), 'a gitfile does not grant it either');
  runOnHost(daemon.home, 'mkdir -p .config/editor; cd .config; git init -q; echo text >session');
  t.notOk(await canRead(join(daemon.home, '.config/editor'), '../session'));

  const { root, workspace } = createCheckout();
  t.ok(await canRead(workspace, '../../root.txt'));
  runOnHost(root, 'chmod 1777 .');
  t.notOk(await canRead(workspace, '../../root.txt'));
});

t.test('in a subdirectory, a job gains no repository by writing or removing a .git', async (t) => {
  const [victim, { root, workspace }] = [createCheckout(), createCheckout()];
  runOnHost(workspace, 'git init -q');
  await daemon.runShell(workspace, 'mv .git moved; rm -rf .git');
  t.notOk(await canRead(workspace, '../../root.txt'));

  const script = `rm -rf .git packages/app/.git; echo "gitdir: ${victim.root}/.git" >.git`;
  await daemon.runShell(root, script, { policy: 'workspace-unmasked' });
  t.match(readText(root, '.git'), victim.root);
  t.notOk(pathExists(workspace, '.git'));
  for (const directory of [root, workspace]) t.notOk(await canRead(directory, `${victim.root}/.git/HEAD`));
});

t.test("in a subdirectory, git reads the user's alternates, and a job cannot add one", async (t) => {
  const victim = createCheckout();
  const { parent, root, workspace } = createCheckout({ script: 'git clone -q --shared . ../task', checkout: 'task' });
  const secretId = runOnHost(`${parent}/main`, `echo PIN=${CANARY} >.env; git add -f .env; git rev-parse :.env`);
  const script = 'git status -s; cat ../other/*; echo new >new; git add new; git commit -qm two; git log --format=%s';
  assertSucceeded(t, await daemon.runShell(workspace, script), 'committed\ntwo\none\n');
  t.match(await daemon.runShell(root, `git show ${secretId}`), { exitCode: 128, stdout: /^$/ });

  await daemon.runShell(
    root,
    `cd .git/objects; mkdir new; echo ${victim.root}/.git/objects | tee new/alternates >>info/alternates
     mv new/alternates info/; mv info old; mv -T new info`,
  );
  const objectName = runOnHost(victim.root, 'git rev-parse HEAD').trim().replace(/^../, '$&/');
  t.notOk(await canRead(root, `${victim.root}/.git/objects/${objectName}`));

  // The relative path is in the workspace until its repository moves.
  const entry = relative(`${root}/moved/.git/objects`, `${victim.root}/.git/objects`);
  const moveScript = `git init -q a/b/c/moved; echo ${entry} >a/b/c/moved/.git/objects/info/alternates; mv a/b/c/moved .`;
  assertSucceeded(t, await daemon.runShell(root, moveScript));
  t.notOk(await canRead(`${root}/moved`, `${victim.root}/.git/objects/${objectName}`));
});

// This test is last, because it configures principals, and the daemon's user is not one of them.
t.test("a principal gets a checkout or a repository only if it is in the principal's workspaces", async (t) => {
  const { root, workspace } = createCheckout();
  const createPrincipal = (directory) => ({ policies: ['workspace'], workspaces: [directory] });
  let admin = daemon;
  const setPrincipals = (principals) => {
    writeConfig(daemon, { principals: { ...principals, admin: { roles: ['owner'] } } });
    return admin.call('reload');
  };
  await setPrincipals({ narrow: createPrincipal(workspace), wide: createPrincipal(root) });
  admin = await connectAsPrincipal(t, daemon, 'admin');
  const [narrow, wide] = [await connectAsPrincipal(t, daemon, 'narrow'), await connectAsPrincipal(t, daemon, 'wide')];
  for (const path of ['../../root.txt', '../../.git/HEAD'])
    t.strictSame([await canRead(workspace, path, narrow), await canRead(workspace, path, wide)], [false, true]);

  const worktree = createCheckout(CHECKOUT_LAYOUTS['a linked worktree']);
  const principals = { narrow: createPrincipal(worktree.root), wide: createPrincipal(worktree.parent) };
  await setPrincipals(principals);
  const headPath = join(worktree.parent, 'main/.git/HEAD');
  for (const directory of [worktree.root, worktree.workspace])
    t.strictSame([await canRead(directory, headPath, narrow), await canRead(directory, headPath, wide)], [false, true]);

  const { sandbox } = await wide.call('sandbox.open', { workspace: worktree.root });
  await setPrincipals({ wide: principals.narrow });
  await t.rejects(wide.run({ sandbox, shell: ':' }), 'a reload that excludes the repository closes the sandbox');
});
