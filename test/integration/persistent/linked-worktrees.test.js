import t from 'tap';
import { CANARY } from '../../support/assertions.js';
import { isRoot, startDaemon } from '../../support/daemon.js';
import { snapshotTree } from '../../support/overlay.js';
import { captureRefusal, getSandboxState, openStagedSandbox } from '../../support/persistent-sandbox.js';

const daemon = await startDaemon(t);
t.afterEach(async () => {
  for (const { sandbox, state } of (await daemon.call('sandbox.list', {})).sandboxes)
    if (state === 'open') await daemon.call('sandbox.close', { sandbox });
});

const CREATE_MAIN_SCRIPT = 'git init -qb main main; cd main; echo a >a; git add a; git commit -qm one';
/** Each layout has its checkout in `checkout`, and its common git directory in `repository`. */
const LAYOUTS = {
  'a linked worktree': { script: 'git worktree add -q ../task', checkout: 'task', repository: 'main/.git' },
  'a worktree of a bare repository': {
    script: 'git clone -q --bare . ../bare; git -C ../bare worktree add -q ../task',
    checkout: 'task',
    repository: 'bare',
  },
  'a worktree inside its bare repository': {
    script: 'git clone -q --bare . ../bare; git -C ../bare worktree add -q task',
    checkout: 'bare/task',
    repository: 'bare',
  },
  'a submodule': {
    script: `git init -q ../outer; cd ../outer; git -c protocol.file.allow=always submodule -q add ../main task`,
    checkout: 'outer/task',
    repository: 'outer/.git/modules/task',
  },
};
const COMMIT_SCRIPT = 'echo b >a; git commit -qam two';
const STATE_SCRIPT = 'git status -s; git log --format=%s';

async function openCheckout({ script, checkout, repository } = LAYOUTS['a linked worktree'], setupScript = ':') {
  const root = daemon.createWorkspace();
  const workspace = `${root}/${checkout}`;
  daemon.runOnHost(root, `${CREATE_MAIN_SCRIPT}; ${script}; cd ${workspace}; ${setupScript}`);
  const sandbox = await openStagedSandbox(daemon, undefined, { workspace });
  return { ...sandbox, root, repository: `${root}/${repository}` };
}

for (const [name, layout] of Object.entries(LAYOUTS)) {
  t.test(`sandbox.apply delivers the commits of ${name}, and workspace.undo reverts them`, async (t) => {
    const { call, runShell, getOutput, runOnHost, listChanges, root, workspace } = await openCheckout(layout);
    const initialTree = snapshotTree(root);
    await getOutput(COMMIT_SCRIPT);
    await call('sandbox.discard');
    await getOutput('git status');
    t.strictSame(await listChanges(), []);
    const result = await runShell(`set -e; git branch base; git switch -qc topic; echo new >new; git add new
      git commit -qm topic; git switch -q base; ${COMMIT_SCRIPT}; git switch -q topic; git rebase -q base
      echo stashed >a; git stash -q`);
    t.has(result, { exitCode: 0, stderr: '' });
    t.strictSame([result.denials, result.notices], [[], undefined]);
    t.strictSame(snapshotTree(root), initialTree);
    t.strictSame((await daemon.call('workspace.history', { workspace })).entries, []);
    t.strictSame(await listChanges(), ['modified .git', 'modified a', 'added new']);
    t.match((await call('sandbox.diff')).patch, /^# \.git: repository changed, not shown$/m);

    t.strictSame((await call('sandbox.apply')).withheld, []);
    const checkScript = `git fsck --no-dangling 2>&1; git branch --show-current; ${STATE_SCRIPT}; git show stash:a`;
    t.equal(runOnHost(checkScript), 'topic\ntopic\ntwo\none\nstashed\n');
    t.equal(await getOutput(checkScript), 'topic\ntopic\ntwo\none\nstashed\n');
    t.strictSame(await listChanges(), []);
    await daemon.call('workspace.undo', { workspace });
    t.equal(runOnHost(`git stash list; git branch --list topic; ${STATE_SCRIPT}`), 'one\n');
  });
}

t.test('commits in another worktree do not conflict, and a commit in the same worktree does', async (t) => {
  const { call, getOutput, runOnHost } = await openCheckout();
  // With this many objects, both sides create some of the same fan-out directories.
  const createCommitScript = (name) =>
    `for i in {1..60}; do echo ${name}$i >f$i; done; git add .; git commit -qm ${name}`;
  await getOutput(createCommitScript('job'));
  runOnHost(`cd ../main; ${createCommitScript('user')}`);
  await call('sandbox.apply');
  t.equal(runOnHost(`git fsck 2>&1; ${STATE_SCRIPT}; cd ../main; ${STATE_SCRIPT}`), 'job\none\nuser\none\n');

  await getOutput(COMMIT_SCRIPT);
  runOnHost('git commit -q --allow-empty -m host');
  t.match(await captureRefusal(call('sandbox.apply')), { code: 'FORBIDDEN', conflicts: ['.git'] });
  t.equal(runOnHost(`cat a; ${STATE_SCRIPT}`), 'a\nhost\njob\none\n');
});

t.test('sandbox.discard and sandbox.rollback restore the repository, with and without a running process', async (t) => {
  const { call, getOutput, listChanges, startProcess } = await openCheckout();
  await getOutput(COMMIT_SCRIPT);
  await call('sandbox.discard');
  t.equal(await getOutput(`${STATE_SCRIPT}; ${COMMIT_SCRIPT}`), 'one\n');
  const { checkpoint } = await call('sandbox.checkpoint');
  for (const hasProcess of [false, true]) {
    if (hasProcess) await startProcess('sleep 600');
    await getOutput('echo c >a; git commit -qam three');
    t.has(await call('sandbox.rollback', { checkpoint }), { stopped: 0 });
    t.equal(await getOutput(`git fsck 2>&1; ${STATE_SCRIPT}`), 'two\none\n');
    await call('sandbox.discard', { paths: ['.git'] });
    t.equal(await getOutput(STATE_SCRIPT), ' M a\none\n');
    t.strictSame(await listChanges(), ['modified a']);
    await call('sandbox.rollback', { checkpoint });
    t.equal(await getOutput(STATE_SCRIPT), 'two\none\n');
  }
  t.match((await call('process.list')).processes, [{ running: true }]);
});

t.test('forks commit independently, and each is delivered as a branch', async (t) => {
  const parentSandbox = await openCheckout();
  await parentSandbox.getOutput(COMMIT_SCRIPT);
  const childSandbox = await parentSandbox.fork();
  for (const [branch, sandbox] of Object.entries({ parent: parentSandbox, child: childSandbox }))
    await sandbox.getOutput(`echo ${branch} >a; git commit -qam ${branch}`);
  for (const [branch, sandbox] of Object.entries({ parent: parentSandbox, child: childSandbox })) {
    await sandbox.call('sandbox.apply', { branch });
    t.equal(sandbox.runOnHost(`git log --format=%s ${branch}`), `${branch}\ntwo\none\n`);
  }
  t.equal(parentSandbox.runOnHost(`git fsck 2>&1; ${STATE_SCRIPT}`), 'one\n');
});

t.test('the file rules cover the staged repository, and the gitfile is read-only', async (t) => {
  const setupScript = `echo ${CANARY} >.env; git add .env; git rev-parse :.env >id; git rm -q --cached .env
    cd ../main; echo ${CANARY} >.env; git add .env`;
  const { call, runShell, getOutput, runOnHost, repository } = await openCheckout(undefined, setupScript);
  const readScript = 'git cat-file -p $(cat id)';
  t.match(runOnHost(readScript), CANARY);
  // Setting an object's times would copy it to the upper directory, whose files are the job's own.
  await runShell(`touch -c ${repository}/objects/$(sed 's|..|&/|' id)`);
  t.match(await runShell(readScript), { exitCode: 128, stdout: /^$/ });
  for (const script of ['rm .git', 'echo >>.git', 'mv a .git']) t.not((await runShell(script)).exitCode, 0, script);

  await getOutput(`${COMMIT_SCRIPT}; echo : >${repository}/hooks/pre-commit
    git config core.fsmonitor /bin/true; git config pull.rebase true`);
  const { withheld } = await call('sandbox.apply');
  t.strictSame(withheld.map(({ target }) => target).sort(), [`${repository}/config`, `${repository}/hooks/pre-commit`]);
  const checkScript = `test ! -e ${repository}/hooks/pre-commit; git config --get-regexp 'fsmonitor|pull'`;
  t.equal(runOnHost(`${checkScript}; git log --format=%s`), 'pull.rebase true\ntwo\none\n');
});

t.test('sandbox.changes does not fold an ignored directory with a path in the staged index', async (t) => {
  const { getOutput, listChanges } = await openCheckout(undefined, 'echo out >.gitignore');
  await getOutput('mkdir out; touch out/a out/b');
  t.strictSame(await listChanges(), ['added out']);
  await getOutput('git add -f out/a');
  t.strictSame(await listChanges(), ['modified .git', 'added out/a', 'added out/b']);
});

t.test('the files of a closed sandbox can be applied after its repository is deleted', async (t) => {
  const { id, call, getOutput, runOnHost } = await openCheckout();
  await getOutput(COMMIT_SCRIPT);
  await call('sandbox.close');
  runOnHost('rm -rf ../main');
  t.match(await call('sandbox.apply'), { applied: [{ path: 'a' }] });
  t.equal(runOnHost('ls -A . .. | xargs; cat a'), '.: .git a ..: task\nb\n');
  await call('sandbox.discard', { paths: ['.git'] });
  t.equal(await getSandboxState(daemon, id), undefined);
});

t.test("staged commits survive a killed daemon, and are applied with the repository's owner", async (t) => {
  const ownerScript = isRoot ? `chmod a+x ${daemon.directory}; chown -R 4321:4321 . ; chown -R 4322:4322 ../main` : ':';
  const { id, call, getOutput, runOnHost, repository } = await openCheckout(undefined, ownerScript);
  await getOutput(COMMIT_SCRIPT);
  await call('sandbox.discard');
  await getOutput(COMMIT_SCRIPT);
  await daemon.stop('SIGKILL').then(daemon.start);

  runOnHost('mv .git ../gitfile');
  t.match(await call('sandbox.apply'), { applied: [{ path: 'a' }], withheld: [{ hint: /no longer a checkout/ }] });
  runOnHost('mv ../gitfile .git');
  t.strictSame(await call('sandbox.apply'), { applied: [{ path: '.git', kind: 'modified' }], withheld: [] });
  t.equal(runOnHost(`export GIT_OPTIONAL_LOCKS=0 GIT_DIR=${repository}/worktrees/task; ${STATE_SCRIPT}`), 'two\none\n');
  t.equal(runOnHost(`find ${repository} -printf '%U:%G\\n' | sort -u`), runOnHost(`stat -c %u:%g ${repository}`));
  t.equal(await getSandboxState(daemon, id), undefined);
});
