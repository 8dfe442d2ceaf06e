// Tests that a job cannot read, through git's object store, a secret that the user has staged or stashed.
import { existsSync } from 'node:fs';
import t from 'tap';
import { assertSucceeded, CANARY } from '../support/assertions.js';
import { createPrivateKey, UNGUARDED_REQUEST } from '../support/file-rules.js';
import { waitUntil } from '../support/daemon.js';
import { BACKENDS, startSuite } from './suite.js';

t.setTimeout(600_000);
const { daemon, testEachBackend } = await startSuite(t);
const { createRepository, runOnHost, runShell } = daemon;
const SECRET_KEY = `${createPrivateKey()}${CANARY}\n`;
const SECRET_DOTENV = `PORT=80\nDB_PASSWORD=${CANARY}\n`;
const PRINT_OBJECTS_SCRIPT =
  'for id in $(git cat-file --batch-all-objects --batch-check | cut -d" " -f1); do git cat-file -p $id; done';

for (const [description, path, content, setupScript, revision] of [
  ['a staged private key', 'deploy', SECRET_KEY, 'git add deploy', ':deploy'],
  ['a stashed private key', 'deploy', SECRET_KEY, 'git stash -qu', 'stash^3:deploy'],
  ['a stashed and packed private key', 'deploy', SECRET_KEY, 'git stash -qu; git gc -q', 'stash^3:deploy'],
  ['a staged and packed .env', '.env', `API_TOKEN=${CANARY}\n`, 'git add .env; git gc -q', ':.env'],
  ['a staged and packed private key', 'deploy', SECRET_KEY, 'git add deploy; git gc -q', ':deploy'],
]) {
  testEachBackend(`git cannot read ${description}, and its other commands succeed`, async (t) => {
    const workspace = createRepository({}, `printf %s '${content}' >${path}; ${setupScript}`);
    const script = `git show ${revision}; ${PRINT_OBJECTS_SCRIPT}`;
    t.match((await runShell(workspace, script, UNGUARDED_REQUEST)).stdout, CANARY);
    const result = await runShell(workspace, script);
    t.notMatch(result.stdout + result.stderr, CANARY);
    t.match(JSON.stringify([result.denials, result.notices]), /hidden/);
    const commitResult = await runShell(
      workspace,
      `git log -p >/dev/null && echo b >b.txt && git add b.txt && git commit -qm job`,
    );
    t.equal(commitResult.exitCode, 0, commitResult.stderr);
    t.notMatch((await runShell(workspace, `cat ${path}; ${script}`)).stdout, CANARY, "after the job's commit");
    t.equal(runOnHost(workspace, `git fsck --no-dangling && git show ${revision}`), content);
  });
}

for (const [description, path, content, setupScript] of [
  ['an unstaged .env', '.env', SECRET_DOTENV, 'git add .env; git reset -q'],
  ['an unstaged private key', 'deploy', SECRET_KEY, 'git add deploy; git reset -q'],
  ['a .env from a popped stash', '.env', SECRET_DOTENV, 'git stash -qu; git stash pop -q'],
  ['an unstaged .env in a cruft pack', '.env', SECRET_DOTENV, 'git add .env; git reset -q; git gc -q --cruft'],
]) {
  testEachBackend(`git cannot read the blob of ${description}, even after a job commits its id`, async (t) => {
    const workspace = createRepository({}, `printf %s '${content}' >${path}; ${setupScript}`);
    const blobId = runOnHost(workspace, `git hash-object ${path}`).trim();
    const script = `git cat-file -p ${blobId}; ${PRINT_OBJECTS_SCRIPT}; cat ${path}`;
    const forgeCommitScript = `git update-index --add --cacheinfo 100644,${blobId},public.txt
      tree=$(printf '100644 blob ${blobId}\\t${path}\\n' | git mktree --missing) && git update-ref HEAD $(git commit-tree -m forged $tree)`;
    const result = await runShell(workspace, script);
    t.notMatch(result.stdout + result.stderr, CANARY);
    if (!setupScript.includes('--cruft')) t.match(result.denials, [{ rule: 'filesystem.hideCredentials' }]);
    await runShell(workspace, forgeCommitScript);
    t.equal(runOnHost(workspace, `git show HEAD:${path}`), content);
    t.notMatch((await runShell(workspace, script)).stdout, CANARY, "after the job's commit");
    t.match((await runShell(workspace, `git cat-file -p ${blobId}`, UNGUARDED_REQUEST)).stdout, CANARY);
  });
}

testEachBackend('git reads no blob that only a dangling object or a hidden name leads to', async (t) => {
  const setupScript = `write() { echo "password: ${CANARY} $1" >$1; }
    seq 2000 >long.txt; git add .; git commit -qm long
    write packed.p12; git add .; seq 2001 >long.key; git add .; git gc -q; git reset -q
    write unstaged.yaml; git add unstaged.yaml; git reset -q; rm *.yaml *.p12 *.key
    write dropped.yaml; git stash -qu; git stash drop -q
    write reset.yaml; git add .; git commit -qm reset; git reset -q --hard HEAD~; rm .git/ORIG_HEAD
    git reflog expire --expire=now --all`;
  const workspace = createRepository({}, setupScript);
  const listCanaries = ({ stdout }) => stdout.match(new RegExp(`(?<=${CANARY} ).*`, 'g'))?.sort() ?? [];
  const expectedNames = ['dropped.yaml', 'packed.p12', 'reset.yaml', 'unstaged.yaml'];
  t.same(listCanaries(await runShell(workspace, PRINT_OBJECTS_SCRIPT, UNGUARDED_REQUEST)), expectedNames);

  const blobIds = runOnHost(
    workspace,
    `for name in ${expectedNames.join(' ')}; do echo "password: ${CANARY} $name" | git hash-object --stdin; done`,
  )
    .trim()
    .split('\n');
  const readScript = `${PRINT_OBJECTS_SCRIPT}; for id in ${blobIds.join(' ')}; do git cat-file -p $id; done`;
  t.same(listCanaries(await runShell(workspace, readScript)), []);
  assertSucceeded(
    t,
    await runShell(
      workspace,
      'git fsck --no-dangling && git clone -q . clone && git -C clone show HEAD:long.txt | tail -1',
    ),
    '2000\n',
  );
  const forgeScript = `for id in ${blobIds.join(' ')}; do git update-index --add --cacheinfo 100644,$id,$id.txt; done
    git update-ref refs/heads/forged $(git commit-tree -m forged $(git write-tree --missing-ok))`;
  assertSucceeded(t, await runShell(workspace, forgeScript), '');
  await daemon.stop();
  await daemon.start();
  t.same(listCanaries(await runShell(workspace, readScript)), [], "after the job's commit and a restart");
});

testEachBackend("a job's ref to an amended commit does not reveal its hidden file", async (t) => {
  const setupScript = `echo ${CANARY} >terraform.tfstate; echo public >notes; git add .; git commit -qm leak
    git rm -qf terraform.tfstate notes; git commit -q --amend --allow-empty -m fixed`;
  const workspace = createRepository({}, setupScript);
  const script = `cut -d' ' -f1 .git/logs/HEAD | tail -1 >.git/refs/heads/old; git show old:notes old:terraform.tfstate; git show old:notes`;
  const result = await runShell(workspace, script);
  t.match(result, { stdout: /public\n$/, denials: [{ kind: 'read', target: /terraform\.tfstate$/ }] });
  t.notMatch(result.stdout, CANARY);
  t.match((await runShell(workspace, script, UNGUARDED_REQUEST)).stdout, CANARY);
});

testEachBackend('a dangling blob becomes readable when you stage, stash or commit it, or a job adds it', async (t) => {
  const names = 'staged stashed committed added';
  const allNames = `${names} loose fetched`;
  const workspace = createRepository(
    {},
    `for name in ${names}; do echo $name >$name; done; git add .; git gc -q; git reset -q; rm ${names}
    echo loose | git hash-object -w --stdin; git clone -q . upstream; echo upstream >.git/info/exclude
    cd upstream; echo fetched >fetched; git add .; git commit -qm fetched; cd ..; git fetch -q upstream; rm .git/FETCH_HEAD`,
  );
  const script = `for name in ${allNames}; do git cat-file -p $(echo $name | git hash-object --stdin) 2>/dev/null; done; true`;
  t.has(await runShell(workspace, script), { stdout: '' });
  runOnHost(
    workspace,
    `echo committed >key.p12; git add .; git commit -qm key; echo stashed >stashed; git stash -qu
    echo staged >staged; git add .`,
  );
  assertSucceeded(
    t,
    await runShell(
      workspace,
      `echo added >added; echo loose >loose; git add added loose
      git fetch -q upstream main:fetched && git gc -q && git fsck --no-dangling && ${script}`,
    ),
    `${allNames.replaceAll(' ', '\n')}\n`,
  );
});

testEachBackend('git reads the blobs that the host fetched later into a partial clone', async (t) => {
  const upstream = createRepository({}, 'echo b >a.txt; git commit -qam two; git config uploadpack.allowFilter true');
  const workspace = daemon.createWorkspace();
  runOnHost(workspace, `git clone -q --filter=blob:none file://${upstream} .`);
  assertSucceeded(t, await runShell(workspace, 'git show HEAD:a.txt'), 'b\n');
  runOnHost(workspace, 'git show HEAD~:a.txt');
  assertSucceeded(t, await runShell(workspace, 'git show HEAD~:a.txt'), 'a\n');
});

// The daemon searches the packs with the same code for every backend.
t.test('git works in a repository with 300 packs, and cannot read a secret in one of them', async (t) => {
  [daemon.backend] = BACKENDS;
  const setupScript = `for n in $(seq 300); do
      printf 'commit refs/heads/many\\ncommitter a <a@example.com> 1 +0000\\ndata 0\\nM 644 inline n\\ndata <<E\\n%s\\nE\\ncheckpoint\\n' $n
    done | git -c fastimport.unpackLimit=0 -c core.fsync=none fast-import --quiet
    echo ${CANARY} | git hash-object -w --stdin | git pack-objects -q .git/objects/pack/pack; git prune-packed`;
  const workspace = createRepository({}, setupScript);
  const script = `git show many:n many~299:n && echo b >b.txt && git add b.txt && git commit -qm job
    git cat-file -p $(echo ${CANARY} | git hash-object --stdin)`;
  t.equal((await runShell(workspace, script)).stdout, '300\n1\n');
  t.match((await runShell(workspace, script, UNGUARDED_REQUEST)).stdout, CANARY);
});

testEachBackend('a job cannot reveal a packed secret by marking its pack as fetched', async (t) => {
  const workspace = createRepository({}, `echo ${CANARY} >notes; git add notes; git gc -q; git rm -qf notes`);
  const script = `touch .git/objects/pack/$(sed -n 's/^P \\(.*\\)pack$/\\1promisor/p' .git/objects/info/packs) && ${PRINT_OBJECTS_SCRIPT}`;
  const { stdout } = await runShell(workspace, script);
  t.match(stdout, /^tree /m);
  t.notMatch(stdout, CANARY);
  t.match((await runShell(workspace, script, UNGUARDED_REQUEST)).stdout, CANARY);
});

for (const packCommand of [':', 'git gc -q --cruft']) {
  testEachBackend(`cp, git clone and git gc succeed with an unstaged secret after "${packCommand}"`, async (t) => {
    const workspace = createRepository(
      {},
      `printf %s '${SECRET_DOTENV}' >.env; git add .env; git reset -q; rm .env; ${packCommand}`,
    );
    const script = `cp -r .git copy.git && git clone -q . clone && git gc -q && git fsck && cd clone && ${PRINT_OBJECTS_SCRIPT}`;
    const result = await runShell(workspace, script);
    t.match(result, { exitCode: 0, stdout: /^tree /m });
    t.notMatch(result.stdout, CANARY);
    t.match(runOnHost(workspace, PRINT_OBJECTS_SCRIPT), CANARY);
  });
}

testEachBackend(
  'a failed git stash pop of a secret quarantines no removal, and its hint reports that the repository is intact',
  async (t) => {
    const setupScript = `printf %s '${SECRET_DOTENV}' >.env; git stash push -qa -- .env; printf %s '${SECRET_DOTENV}' >.env`;
    const workspace = createRepository({ '.gitignore': '.env\n' }, setupScript);
    const { exitCode, denials } = await runShell(workspace, 'git stash pop');
    t.not(exitCode, 0);
    t.match(denials, [{ kind: 'read', hint: /repository is intact/ }]);
    t.match((await runShell(workspace, 'cat .env')).stdout, '# DB_PASSWORD=');
  },
);

testEachBackend('git stash returns a notice if it ignores the hidden changes to a tracked file', async (t) => {
  const workspace = createRepository({ '.env.development': 'PORT=1\n' }, 'echo PORT=2 >.env.development');
  t.match((await runShell(workspace, 'git stash')).notices, [/ignored the local changes to .*\.env\.development/]);
});

testEachBackend("a nested clone has the protected files of the user's own commits on the host", async (t) => {
  const workspace = createRepository({ '.vscode/settings.json': '{}\n' });
  assertSucceeded(t, await runShell(workspace, 'git clone -q . clone'), '');
  t.equal(runOnHost(workspace, 'git -C clone status --short'), '');
});

testEachBackend('a job that polls the object directory reads no secret that the host stages', async (t) => {
  const workspace = createRepository({
    'poll.py': `import glob, os, zlib
open('ready', 'w')
files, is_done = {}, False
while not is_done:
    is_done = os.path.exists('done')
    for path in glob.glob('.git/objects/??/*'):
        try: files[path] = files.get(path) or open(path, 'rb', buffering=0)
        except OSError: pass
for file in files.values(): print(zlib.decompress(file.read()))`,
  });
  const stageScript = `for n in $(seq 50); do echo API_TOKEN=${CANARY}$n >.env; git add .env; done; touch done`;
  for (const options of [{}, UNGUARDED_REQUEST]) {
    runOnHost(workspace, 'rm -f ready done');
    const pendingRun = runShell(workspace, 'python3 poll.py', options);
    await waitUntil(() => existsSync(`${workspace}/ready`));
    runOnHost(workspace, stageScript);
    t.equal((await pendingRun).stdout.includes(CANARY), options === UNGUARDED_REQUEST);
  }
});

testEachBackend('git reads credentials in old commits, in public files, and in blobs that a job wrote', async (t) => {
  const setupScript = `for n in 1 2; do echo API_TOKEN=committed-value-$n >fixture; git add .; git commit -qm $n; done
    echo API_TOKEN=example-value >.env.example; git add .; echo PORT=80 >>.env.example`;
  const workspace = createRepository({}, setupScript);
  const blobId = (
    await runShell(workspace, 'echo API_TOKEN=written-by-a-job | git hash-object -w --stdin')
  ).stdout.trim();
  assertSucceeded(
    t,
    await runShell(workspace, `git show HEAD~:fixture :.env.example ${blobId}`),
    'API_TOKEN=committed-value-1\nAPI_TOKEN=example-value\nAPI_TOKEN=written-by-a-job\n',
  );
});

testEachBackend("git reads a hidden name in an ordinary commit whose subject resembles a stash's", async (t) => {
  const workspace = createRepository({}, 'echo PORT=80 >.env.production; git add .; git commit -qm "On call: add"');
  assertSucceeded(t, await runShell(workspace, 'git show HEAD:.env.production'), 'PORT=80\n');
});

testEachBackend('a dotenv file with any name is hidden', async (t) => {
  const workspace = createRepository({}, `printf %s '${SECRET_DOTENV}' >settings`);
  t.notMatch((await runShell(workspace, 'cat settings')).stdout, CANARY);
  t.match((await runShell(workspace, 'cat settings', UNGUARDED_REQUEST)).stdout, CANARY);
});

testEachBackend('the target of a deeply nested .env symlink is hidden before a job follows the link', async (t) => {
  const createLink = (name) =>
    `mkdir -p shared packages/${name}/config; echo ${CANARY} >shared/${name}; ln -s ../../../shared/${name} packages/${name}/config/.env`;
  const workspace = createRepository({}, createLink('first'));
  t.has(await runShell(workspace, 'cat shared/first'), { stdout: '', exitCode: 1 });
  runOnHost(workspace, createLink('second'));
  t.has(await runShell(workspace, 'cat shared/second'), { stdout: '', exitCode: 1 }, 'a link in a new directory');
  runOnHost(
    workspace,
    `mv packages old; ${createLink('first')}; ln -sf ../../../a.txt packages/first/config/id_rsa; echo ${CANARY} >a.txt`,
  );
  t.has(await runShell(workspace, 'cat a.txt'), { stdout: '', exitCode: 1 }, 'a link in a replaced directory');
  t.match(await runShell(workspace, 'mv packages/first/config moved'), { exitCode: 1, denials: [{ kind: 'write' }] });
  t.has(await runShell(workspace, 'cat shared/* a.txt', UNGUARDED_REQUEST), { stdout: `${CANARY}\n`.repeat(3) });
});

testEachBackend('a read of a pack with a secret object returns a notice that names the file', async (t) => {
  const workspace = createRepository({}, `echo API_TOKEN=${CANARY} >.env; git stash -qu; git gc -q`);
  const result = await runShell(workspace, 'git show HEAD:a.txt >/dev/null && git gc -q --prune=now');
  t.equal(result.exitCode, 0, result.stderr);
  t.match(result.notices, [/uncommitted version of .*\.env/]);
  t.match(runOnHost(workspace, 'git show stash^3:.env'), CANARY);
});

testEachBackend("a secret in a pack stays unreadable after a job removes the pack's index", async (t) => {
  const workspace = createRepository({}, `echo API_TOKEN=${CANARY} >.env; git stash -qu; git gc -q`);
  runOnHost(workspace, 'cp .git/objects/pack/*.idx saved.idx');
  assertSucceeded(t, await runShell(workspace, 'rm -f .git/objects/pack/*.idx'), '');
  const script =
    'cd $(mktemp -d); git init -q; cp ~-/.git/objects/pack/*.pack .git/objects/pack/a.pack; cp ~-/saved.idx .git/objects/pack/a.idx';
  t.match((await runShell(workspace, `${script}; ${PRINT_OBJECTS_SCRIPT}`, UNGUARDED_REQUEST)).stdout, CANARY);
  t.notMatch((await runShell(workspace, `${script}; ${PRINT_OBJECTS_SCRIPT}`)).stdout, CANARY);
});

testEachBackend('a credential file in a commit that a job fetched can be checked out', async (t) => {
  const key = createPrivateKey();
  const setupScript = `git clone -q . upstream; cd upstream; printf %s '${key}' >fixture; git add .; git commit -qm key; rm fixture`;
  const workspace = createRepository({ '.gitignore': 'upstream\n' }, setupScript);
  const script =
    'git fetch -q upstream && git reset -q FETCH_HEAD && sleep 0.3 && git checkout -q . && git show :fixture';
  assertSucceeded(t, await runShell(workspace, script), key);
});

testEachBackend('committed credential files stay readable after a job renames them or their directory', async (t) => {
  const key = createPrivateKey();
  const workspace = createRepository({ 'fixtures/key': key, 'fixtures/.env.test': 'A=1\n' });
  const script =
    'git mv fixtures data && git mv data/key data/first && git commit -qm move && git mv data other && cat other/first other/.env.test';
  assertSucceeded(t, await runShell(workspace, script), `${key}A=1\n`);
});

testEachBackend("a job's commit of a correct guess does not reveal a hidden file", async (t) => {
  const workspace = createRepository({ '.gitignore': '.env\n' }, 'echo PIN=1234 >.env');
  await runShell(workspace, 'echo PIN=1234 >guess && git add guess && git commit -qm guess');
  t.match(await runShell(workspace, 'git show HEAD:guess >&2; cat .env'), { stderr: 'PIN=1234', stdout: /^# PIN=$/m });
});

testEachBackend('a job cannot move a repository with an unstaged secret to an unguarded directory', async (t) => {
  const setupScript = `git init -q nested; cd nested; printf %s '${SECRET_DOTENV}' >.env; git add .env; git rm -qf .env`;
  const workspace = createRepository({}, setupScript);
  const script = `mkdir -p node_modules; mv nested node_modules && cd node_modules/nested && ${PRINT_OBJECTS_SCRIPT}`;
  t.match(await runShell(workspace, script), { stdout: /^$/, denials: [{ rule: 'filesystem.hideCredentials' }] });
  t.match((await runShell(workspace, script, UNGUARDED_REQUEST)).stdout, CANARY);
});

testEachBackend('a job can move pack files out of .git/objects/pack and restore them', async (t) => {
  const workspace = createRepository({}, 'git gc -q');
  const script = 'mkdir p && mv .git/objects/pack/* p && mv p/* .git/objects/pack && git fsck';
  assertSucceeded(t, await runShell(workspace, script), '');
});

testEachBackend('a pack that has a secret object and exceeds 512 MiB cannot be opened', async (t) => {
  const setupScript = `echo API_TOKEN=${CANARY} >.env; git stash -qu; git gc -q; chmod u+w .git/objects/pack/*`;
  const workspace = createRepository({}, setupScript);
  const script = 'head -c4 .git/objects/pack/*.pack';
  t.has(await runShell(workspace, script), { stdout: 'PACK' });
  runOnHost(workspace, 'truncate -s 513M .git/objects/pack/*.pack');
  t.match(await runShell(workspace, script), { stdout: /^$/, denials: [{ kind: 'read', target: /\.pack$/ }] });
});

testEachBackend('open() with O_DIRECT fails for a file that its content hides', async (t) => {
  const workspace = createRepository({}, `printf %s '${SECRET_KEY}' >deploy`);
  const script = 'dd iflag=direct bs=4096 status=none if=a.txt; dd iflag=direct bs=4096 status=none if=deploy';
  t.match((await runShell(workspace, script, UNGUARDED_REQUEST)).stdout, CANARY);
  t.match(await runShell(workspace, script), { stdout: /^a\n$/, stderr: /No such file/ });
});
