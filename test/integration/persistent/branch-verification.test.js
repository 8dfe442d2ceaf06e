import t from 'tap';
import { CANARY } from '../../support/assertions.js';
import { startDaemon } from '../../support/daemon.js';
import { captureRefusal, openStagedSandbox } from '../../support/persistent-sandbox.js';

const daemon = await startDaemon(t);
/** `create_tree BASE PATH...` adds each path to the tree of BASE. `create_commit TREE PARENT...` prints the commit. */
const GIT_HELPERS_SCRIPT = `base=$(git rev-parse base); blob=$(git rev-parse base:a.txt)
create_tree() ( export GIT_INDEX_FILE=/tmp/index; git read-tree $1; shift
  for path; do git update-index --add --cacheinfo 100644,$blob,$path; done; git write-tree )
create_commit() { git commit-tree -m job $1 $(shift; for parent; do echo -p $parent; done); }`;

/** `applyCommit` delivers the commit that the shell expression `commit` evaluates to, and returns the refusal, if any. */
async function openRepository(t, files, setupScript = ':') {
  const workspace = daemon.createRepository(files, `${setupScript}\ngit tag base`);
  const sandbox = await openStagedSandbox(daemon, undefined, { workspace });
  t.teardown(() => sandbox.call('sandbox.close'));
  let branchCount = 0;
  const applyCommit = async (commit, command = 'update-ref HEAD') => {
    await sandbox.getOutput(`${GIT_HELPERS_SCRIPT}\ngit ${command} ${commit}`);
    return captureRefusal(sandbox.call('sandbox.apply', { branch: `attempt-${++branchCount}` }));
  };
  return { ...sandbox, applyCommit };
}

t.test('sandbox.apply refuses a branch that makes a directory with a config or a hook a repository', async (t) => {
  const files = { 'tracked/config': '', 'fixture/HEAD': '', 'fixture/config': '' };
  const { applyCommit } = await openRepository(t, files, 'mkdir untracked; touch untracked/config');
  const addPaths = (paths, parent = '$base') => `$(create_commit $(create_tree ${parent} ${paths}) ${parent})`;
  const merge = `$(create_commit $(create_tree base r/{HEAD,config}) ${addPaths('r/HEAD')} ${addPaths('r/config')})`;
  for (const [commit, path] of [
    [addPaths('r/{HEAD,config,objects/k,refs/k}'), 'r/config'],
    [addPaths('r/{HEAD,hooks/pre-commit}'), 'r/hooks/pre-commit'],
    [addPaths('r/HEAD', addPaths('r/config')), 'r/config'],
    [addPaths('tracked/HEAD'), 'tracked/HEAD'],
    [addPaths('untracked/HEAD'), 'untracked/HEAD'],
    [`$(create_commit base^{tree} ${merge})`, 'r/config'],
  ])
    t.match(await applyCommit(commit), { rule: 'filesystem.protectGit', message: `changes ${path},` }, commit);
  t.equal(await applyCommit(addPaths('a/HEAD a/hooks/use-state.js b/config fixture/refs/k')), undefined);
});

t.test("sandbox.apply refuses a branch that names the host's unreachable or stashed objects", async (t) => {
  const setupScript = `mkdir app; echo TOKEN=${CANARY} >app/.env; git stash -qu; git rev-parse stash^3 >.git/info/popped
    git stash pop -q; git add -f app; git commit -qm secret; git rev-parse HEAD >.git/info/amended
    git rm -qr --cached app; git commit -q --amend --allow-empty -m two
    git stash -qu; git stash apply -q; git pack-refs --all`;
  const { applyCommit, runOnHost } = await openRepository(t, {}, setupScript);
  const ids = runOnHost('cat .git/info/{popped,amended}; git rev-parse stash^3').trim().split('\n');
  const treeId = runOnHost('git rev-parse stash^3:app').trim();
  const treeExpression = `$(printf '040000 tree ${treeId}\\tapp\\n' | git mktree)`;
  for (const commit of [
    ...ids.map((id) => `$(create_commit base^{tree} $base ${id})`),
    `$(create_commit ${treeExpression} $base)`,
  ])
    t.match(await applyCommit(commit), { code: 'FORBIDDEN', message: /app\/\.env.* is hidden/ }, commit);
  t.equal(runOnHost('git branch --list "attempt-*"'), '');
});

t.test('sandbox.apply accepts a branch whose parent the host has since amended', async (t) => {
  const { applyCommit, runOnHost } = await openRepository(
    t,
    {},
    'touch .mcp.json; git add .mcp.json; git commit -qm two',
  );
  const baseId = runOnHost('git rev-parse HEAD').trim();
  runOnHost('touch later; git add later; git commit -qm later');
  const laterId = runOnHost('git rev-parse HEAD').trim();
  runOnHost('git tag -f base HEAD~2; git reset -q --soft base; git commit -qm squashed');
  for (const id of [baseId, laterId]) t.equal(await applyCommit(`$(create_commit ${id}^{tree} ${id})`), undefined);
});

t.test("sandbox.apply accepts a merge's change to a protected path only if a host commit made it", async (t) => {
  const setupScript = `git switch -qc stale; git commit -q --allow-empty -m stale; git switch -q main
    echo one >.mcp.json; git add .mcp.json; git commit -qm add
    git switch -qc updated; echo two >.mcp.json; git commit -qam update
    git switch -qc removed main; git rm -q .mcp.json; git commit -qm remove
    git switch -q main; git commit -q --allow-empty -m diverge`;
  const { applyCommit } = await openRepository(t, {}, setupScript);
  const orphanCommit = '$(create_commit stale^{tree})';
  for (const parents of [`$base ${orphanCommit}`, `${orphanCommit} $base`, '$base base~2', '$base stale']) {
    const expected = { code: 'FORBIDDEN', message: /a merge changes \.mcp\.json, which is protected/ };
    t.match(await applyCommit(`$(create_commit stale^{tree} ${parents})`, 'reset -q --hard'), expected, parents);
  }
  for (const merge of ['updated^{tree} $base updated', 'removed^{tree} $base removed', 'base^{tree} stale $base'])
    t.equal(await applyCommit(`$(create_commit ${merge})`, 'reset -q --hard'), undefined, merge);
});

t.test('a branch has the changes to assume-unchanged and skip-worktree files', async (t) => {
  const files = { assumed: '', deleted: '', skipped: '', sparse: '', local: '' };
  const setupScript = `git update-index --assume-unchanged assumed deleted local; echo user >local
    git update-index --skip-worktree skipped sparse`;
  const { call, getOutput } = await openRepository(t, files, setupScript);
  await getOutput('echo job | tee assumed skipped; rm deleted sparse');
  t.strictSame(
    (await call('sandbox.apply', { branch: 'attempt' })).applied.map(({ kind, path }) => `${kind} ${path}`),
    ['modified assumed', 'deleted deleted', 'modified skipped'],
  );
});
