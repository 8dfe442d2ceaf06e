import t from 'tap';
import { CANARY } from '../../support/assertions.js';
import { readAuditRecords, writePolicies } from '../../support/daemon-fixtures.js';
import { startDaemon } from '../../support/daemon.js';
import { captureRefusal, openSandbox, openStagedSandbox } from '../../support/persistent-sandbox.js';
import { EDIT_SCRIPT, HOST_FILES, SNAPSHOT_SCRIPT } from '../../support/staged-tree.js';

const daemon = await startDaemon(t, { config: { ceiling: { sandboxes: 4 } } });
t.afterEach(async () => {
  for (const { sandbox, state } of (await daemon.call('sandbox.list', {})).sandboxes)
    if (state === 'open') await daemon.call('sandbox.close', { sandbox });
});

const openRepository = (files, setupScript, overrides) =>
  openStagedSandbox(daemon, undefined, { workspace: daemon.createRepository(files, setupScript), ...overrides });
const HOST_STATE_SCRIPT = 'cat .git/HEAD; cksum .git/index; git --no-optional-locks status -s; cat a.txt';

t.test('sandbox.fork copies every kind of staged entry, and the copies are independent', async (t) => {
  const parentSandbox = await openStagedSandbox(daemon, HOST_FILES);
  await parentSandbox.getOutput(`${EDIT_SCRIPT}; mkfifo fifo`);
  const childSandbox = await parentSandbox.fork();
  const snapshot = await parentSandbox.getOutput(SNAPSHOT_SCRIPT);
  t.equal(await childSandbox.getOutput(SNAPSHOT_SCRIPT), snapshot);
  t.strictSame(await childSandbox.listChanges(), await parentSandbox.listChanges());
  const usageScript = 'du -k sparse | cut -f1';
  t.equal(await childSandbox.getOutput(usageScript), await parentSandbox.getOutput(usageScript));

  t.equal(await childSandbox.getOutput('echo child >>link-1; cat link-2'), 'linked\nchild\n');
  t.equal(await parentSandbox.getOutput(SNAPSHOT_SCRIPT), snapshot);
  await parentSandbox.call('sandbox.discard');
  await parentSandbox.call('sandbox.close');
  await childSandbox.call('sandbox.apply', { paths: ['edited', 'replaced'] });
  t.equal(childSandbox.runOnHost('cat edited; ls replaced'), 'new\nfresh\n');
});

t.test("a fork detects conflicts against its parent's baseline", async (t) => {
  const parentSandbox = await openStagedSandbox(daemon, { file: 'old\n' });
  await parentSandbox.getOutput('echo staged >file');
  parentSandbox.runOnHost('echo host >file');
  const childSandbox = await parentSandbox.fork();
  t.match(await captureRefusal(childSandbox.call('sandbox.apply')), { code: 'FORBIDDEN', conflicts: ['file'] });
});

t.test('a fork of a large live workspace keeps its changes and detects conflicts after SIGKILL', async (t) => {
  const dedicatedDaemon = await startDaemon(t);
  const files = Object.fromEntries(Array.from({ length: 3000 }, (_, index) => [`${index % 50}/${index}`, 'old\n']));
  const childSandbox = await (await openSandbox(dedicatedDaemon, files)).fork();
  await childSandbox.getOutput('echo staged | tee 8/8 8/58 9/9');
  childSandbox.runOnHost('echo host >8/8; rm 9/9');
  await dedicatedDaemon.stop('SIGKILL');
  await dedicatedDaemon.start();
  t.match(await captureRefusal(childSandbox.call('sandbox.apply')), { code: 'FORBIDDEN', conflicts: ['8/8', '9/9'] });
  await childSandbox.call('sandbox.apply', { paths: ['8/58'] });
  t.equal(childSandbox.runOnHost('cat 8/8 8/58'), 'host\nstaged\n');
});

t.test('a fork of a live sandbox is staged, has its limits, and is audited and counted', async (t) => {
  const parentSandbox = await openSandbox(daemon, {}, { limits: { processes: 50 } });
  await parentSandbox.getOutput('echo live >file');
  const childSandbox = await parentSandbox.fork();
  t.equal(await childSandbox.getOutput('cat file; echo staged >file'), 'live\n');
  t.equal(parentSandbox.runOnHost('cat file'), 'live\n');
  t.match(await captureRefusal(childSandbox.runShell(':', { limits: { processes: 51 } })), {
    rule: 'limits.processes',
  });
  const records = await readAuditRecords(daemon);
  t.match(
    records.find(({ type, sandbox }) => type === 'sandbox.open' && sandbox === childSandbox.id),
    { parent: parentSandbox.id, writes: 'staged' },
  );
  await childSandbox.fork();
  await childSandbox.fork();
  t.match(await captureRefusal(childSandbox.fork()), { code: 'BUSY', message: /ceiling\.sandboxes/ });
  t.match(await captureRefusal(childSandbox.call('sandbox.fork', { sandbox: 'unknown' })), { code: 'NOT_FOUND' });
});

t.test('sandbox.fork is refused after the policy file has changed', async (t) => {
  writePolicies(daemon, { editable: { extends: 'workspace' } });
  const parentSandbox = await openStagedSandbox(daemon, {}, { policy: 'editable' });
  await parentSandbox.fork();
  writePolicies(daemon, { editable: { extends: 'workspace', filesystem: { hide: ['notes'] } } });
  t.match(await captureRefusal(parentSandbox.fork()), { code: 'FORBIDDEN', message: /policy .* has changed/ });
});

t.test('sandbox.apply with branch delivers commits and uncommitted changes, and only adds files', async (t) => {
  const files = { '.gitignore': 'build\n', 'b.txt': 'b\n', 'src/c': 'c\n', 'to-directory': '' };
  const setupScript = `git gc -q; echo user >b.txt; echo TOKEN=${CANARY} >.env; touch notes`;
  const firstSandbox = await openRepository(files, setupScript);
  const secondSandbox = await firstSandbox.fork();
  const hostState = firstSandbox.runOnHost(HOST_STATE_SCRIPT);
  const listGitFiles = () => firstSandbox.runOnHost('find .git -type f -printf "%p %i %T@\\n"').split('\n');
  const oldGitFiles = new Set(listGitFiles());
  await firstSandbox.getOutput(`echo 111 >a.txt; mv src lib; git add a.txt src lib; git commit -qm two
    echo a >a.txt; mkdir build; touch build/out .envrc $'odd \\n\\xff*'; ln -s a.txt link
    rm to-directory; mkdir to-directory; echo : >to-directory/run; chmod +x to-directory/run`);
  await secondSandbox.getOutput('echo 22 >a.txt');
  const sandboxState = await firstSandbox.getOutput('git rev-parse HEAD; git status -s; ls /tmp');

  const result = await firstSandbox.call('sandbox.apply', { branch: 'attempt/1' });
  await secondSandbox.call('sandbox.apply', { branch: 'attempt/2' });
  t.equal(firstSandbox.runOnHost('git rev-parse attempt/1').trim(), result.commit);
  t.strictSame(
    result.applied.map(({ kind, path }) => `${kind} ${path}`),
    [
      'added lib/c',
      'added link',
      'added odd \n\udcff*',
      'deleted src/c',
      'deleted to-directory',
      'added to-directory/run',
    ],
  );
  t.match(result.withheld, [{ kind: 'write', target: /\.envrc$/ }]);
  t.equal(
    firstSandbox.runOnHost('git log --format=%s attempt/1'),
    `Uncommitted changes of sandbox ${firstSandbox.id}\ntwo\none\n`,
  );
  t.equal(
    firstSandbox.runOnHost('git show attempt/1~:a.txt attempt/1:a.txt attempt/2:a.txt attempt/1:b.txt'),
    '111\na\n22\nb\n',
  );
  t.equal(firstSandbox.runOnHost('git ls-tree -r attempt/1 link to-directory | cut -c1-6'), '120000\n100755\n');
  t.equal(firstSandbox.runOnHost('git fsck --strict 2>&1'), '');
  const newGitFiles = new Set(listGitFiles());
  t.ok(oldGitFiles.isSubsetOf(newGitFiles));
  for (const line of newGitFiles.difference(oldGitFiles))
    t.match(line, /^\.git\/(objects\/\w\w\/\w{38}|refs\/heads\/attempt\/\d) /);
  t.equal(firstSandbox.runOnHost(HOST_STATE_SCRIPT), hostState);
  t.equal(await firstSandbox.getOutput('git rev-parse HEAD; git status -s; ls /tmp'), sandboxState);

  const records = (await readAuditRecords(daemon)).filter(({ sandbox }) => sandbox === secondSandbox.id);
  t.match(records.filter(({ type }) => ['run.start', 'sandbox.branch'].includes(type)).slice(1), [
    { type: 'run.start' },
    { type: 'sandbox.branch', branch: 'attempt/2', count: 1 },
  ]);
});

t.test('sandbox.apply refuses a branch name that is invalid or in use', async (t) => {
  const sandbox = await openRepository({}, 'git branch packed/x; git pack-refs --all; git branch loose/x');
  const applyBranch = (branch, paths) => captureRefusal(sandbox.call('sandbox.apply', { branch, paths }));
  for (const branch of [
    '../x',
    '-x',
    'refs/heads/a',
    'a b',
    'a//b',
    'a/',
    '/a',
    'a.lock',
    'a/.b',
    'a@{1}',
    'HEAD',
    'a\nb',
    'a.',
  ])
    t.match(await applyBranch(branch), { code: 'INVALID_REQUEST' }, JSON.stringify(branch));
  for (const branch of ['main', 'packed', 'packed/x', 'packed/x/y', 'loose', 'loose/x', 'loose/x/y'])
    t.match(await applyBranch(branch), { code: 'FORBIDDEN', message: /exists/ }, branch);
  t.match(await applyBranch('x/objects'), { code: 'FORBIDDEN', rule: 'filesystem.protectGit' });
  t.match(await applyBranch('new', ['a.txt']), { code: 'INVALID_REQUEST', message: /excludes paths/ });
  t.equal(await applyBranch('loose/y'), undefined);
  t.equal(
    sandbox.runOnHost('git branch --points-at main --format="%(refname:short)" | xargs'),
    'loose/x loose/y main packed/x\n',
  );

  await sandbox.getOutput('touch file');
  await sandbox.call('sandbox.close');
  t.match(await applyBranch('new'), { code: 'INVALID_REQUEST', message: /is closed/ });
  const nonGitSandbox = await openStagedSandbox(daemon, {});
  t.match(await captureRefusal(nonGitSandbox.call('sandbox.apply', { branch: 'new' })), {
    message: /root of a git checkout/,
  });
});

t.test('sandbox.apply refuses a commit of a protected file or a hidden blob, and writes nothing', async (t) => {
  const sandbox = await openRepository({}, `echo TOKEN=${CANARY} >.env; cp .env prod.env; git add .env`);
  const hostObjects = sandbox.runOnHost('find .git/objects .git/refs');
  const createCommit = (cacheInfo) => `git update-ref HEAD $(export GIT_INDEX_FILE=/tmp/index; git read-tree $first
    git update-index --add --cacheinfo 100644,${cacheInfo}; git commit-tree -p $first -m two $(git write-tree --missing-ok))`;
  const secretId = sandbox.runOnHost('git rev-parse :.env').trim();
  for (const [cacheInfo, message] of [
    ['$(git rev-parse HEAD:a.txt),.envrc', /\.envrc, which is protected/],
    ['$(git rev-parse HEAD:a.txt),prod.env', /prod\.env, which is hidden/],
    [`${secretId},copy`, /^The branch was not created/],
  ]) {
    await sandbox.getOutput(`first=$(git rev-list --max-parents=0 HEAD); ${createCommit(cacheInfo)}`);
    t.match(await captureRefusal(sandbox.call('sandbox.apply', { branch: 'new' })), { code: 'FORBIDDEN', message });
  }
  t.equal(sandbox.runOnHost('find .git/objects .git/refs'), hostObjects);
});

t.test('the commits of a branch are attributed to a job, not to the user', async (t) => {
  const sandbox = await openRepository();
  await sandbox.getOutput('echo "echo job" >run.sh');
  await sandbox.call('sandbox.apply', { branch: 'job' });
  sandbox.runOnHost(
    'git switch -qc user; echo "echo user" >user.sh; git add user.sh; git commit -qm user; git switch -q main',
  );
  const policy = { extends: 'workspace' };
  sandbox.runOnHost('git config core.fsmonitor ./run.sh; git config core.pager ./user.sh');
  await daemon.runShell(sandbox.workspace, 'echo "echo job" >run.sh; echo "echo user" >user.sh', { policy });
  t.equal(sandbox.runOnHost('ls *.sh'), 'user.sh\n', "only the content of the user's commit is trusted");
});

t.test('a branch does not revert a commit that the host made after the sandbox opened', async (t) => {
  const sandbox = await openRepository();
  await sandbox.call('files.write', { path: 'a.txt', data: 'staged\n' });
  sandbox.runOnHost('echo host >a.txt; git commit -qam host');
  await sandbox.call('sandbox.apply', { branch: 'attempt' });
  t.equal(sandbox.runOnHost('git log --format=%s attempt~; git show attempt:a.txt'), 'one\nstaged\n');
});

t.test('sandbox.apply creates a branch from a linked worktree of a SHA-256 repository', async (t) => {
  const root = daemon.createWorkspace();
  daemon.runOnHost(
    root,
    `git init -qb main --object-format=sha256 main; cd main
    git commit -q --allow-empty -m one; git worktree add -q ../linked`,
  );
  const sandbox = await openStagedSandbox(daemon, undefined, { workspace: `${root}/linked` });
  await sandbox.getOutput('echo new >file');
  await sandbox.call('sandbox.apply', { branch: 'attempt' });
  t.equal(sandbox.runOnHost('git fsck --strict 2>&1; git status -s; git show attempt:file'), 'new\n');
});
