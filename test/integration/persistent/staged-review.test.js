import t from 'tap';
import { isRoot, startDaemon } from '../../support/daemon.js';
import { openStagedSandbox } from '../../support/persistent-sandbox.js';

const daemon = await startDaemon(t);
const INITIAL_COMMIT_SCRIPT = 'git init -q -b main; git add -A; git commit -qm first';
const LIST_TREE_SCRIPT = `find . -name .git -prune -o -printf '%p %y %m %l\\n' | sort; find . -name .git -prune -o -type f -print | sort | xargs cat`;

/** Runs `setupScript` on the host, in a workspace with `files`, and opens a staged sandbox there. */
function openPreparedSandbox(files, setupScript, overrides) {
  const workspace = daemon.createWorkspace(files);
  daemon.runOnHost(workspace, setupScript);
  return openStagedSandbox(daemon, {}, { workspace, ...overrides });
}

async function listRunningProcesses({ call }) {
  const { processes } = await call('process.list');
  return processes.filter(({ running }) => running).map(({ process }) => process);
}

t.test('sandbox.discard of paths restores every kind of entry while a process keeps running', async (t) => {
  const files = { edited: 'a', 'removed/sub/b': 'b', 'partial/c': 'c', 'partial/d': 'd', 'replaced/e': 'e', file: 'f' };
  const ownerScript = isRoot ? `chmod a+x ${daemon.directory}; chown -hR 4321:4321 .` : '';
  const sandbox = await openPreparedSandbox(files, `ln -s edited link; chmod 555 removed/sub; ${ownerScript}`);
  const { call, getOutput, runOnHost, listChanges, startProcess } = sandbox;
  const server = await startProcess('sleep 600');
  await getOutput(`echo job >edited; chmod 0 edited; chmod -R u+w removed; rm -r removed partial replaced file link
    mkdir -p /tmp/outside added/sub file; touch added/sub/g file/h link retained; ln -s /tmp/outside replaced`);

  const paths = ['edited', 'removed', 'partial/c', 'replaced', 'file', 'link', 'added/sub/g'];
  t.equal((await call('sandbox.discard', { paths })).discarded.length, 9);
  t.strictSame(await listChanges(), ['deleted partial/d', 'added retained']);
  t.equal(await getOutput('ls /tmp/outside'), '', 'the staged symlink is not followed');
  await call('sandbox.discard', { paths: ['partial', 'retained'] });
  t.equal(await getOutput(LIST_TREE_SCRIPT), runOnHost(LIST_TREE_SCRIPT));
  t.strictSame(await listRunningProcesses(sandbox), [server]);

  runOnHost('echo host >edited; touch partial/new; chmod u+w removed/sub');
  t.strictSame(await listChanges(), [], 'later host edits are not staged changes');
  await call('process.signal', { process: server, signal: 'SIGKILL' });
  await call('process.wait', { process: server });
  t.equal(await getOutput(LIST_TREE_SCRIPT), runOnHost(LIST_TREE_SCRIPT));
});

t.test('sandbox.discard of paths kills only the commands that have them open for writing', async (t) => {
  const sandbox = await openStagedSandbox(daemon, { log: '', mapped: 'host', conflict: '' });
  const { call, getOutput, runOnHost, startProcess, waitForFile } = sandbox;
  const mapScript = `import ctypes, os, time
fd = os.open("mapped", os.O_RDWR); os.write(fd, b"job"); ctypes.CDLL(None).mmap(None, 4, 3, 1, fd, 0); os.close(fd)
open("/tmp/mapper", "w"); time.sleep(600)`;
  const writer = await startProcess('exec 3>>log; echo job >&3; touch /tmp/writer; sleep 600');
  const mapper = await startProcess(`python3 -c '${mapScript}'`);
  const reader = await startProcess('exec 3<log 4>other; echo job >conflict; touch /tmp/reader; sleep 600');
  for (const name of ['writer', 'mapper', 'reader']) await waitForFile(`/tmp/${name}`);
  runOnHost('echo host >conflict');
  await call('sandbox.discard', { paths: ['log', 'mapped', 'conflict'] });
  for (const process of [writer, mapper])
    t.has(await call('process.wait', { process }), { result: { outcome: 'cancelled' } });
  await getOutput('echo job >>conflict');
  await call('sandbox.apply');
  t.equal(runOnHost('cat log mapped conflict'), 'hosthost\njob\n');
  t.strictSame(await listRunningProcesses(sandbox), [reader]);
});

t.test('sandbox.discard does not copy a hidden host file into the stage', async (t) => {
  const { call, getOutput, runOnHost, startProcess } = await openStagedSandbox(daemon);
  const process = await startProcess('sleep 600');
  await getOutput('echo KEY=job >.env');
  runOnHost('echo KEY=canary >.env');
  await call('sandbox.discard', { paths: ['.env'] });
  t.match(await getOutput('cat .env'), /^# Cordon hides/);
  t.has(await call('process.wait', { process }), { result: { outcome: 'cancelled' } });
});

t.test('sandbox.changes and sandbox.diff fold ignored directories, which can still be selected', async (t) => {
  const files = {
    '.gitignore': 'node_modules/\nout*\n',
    'app/.gitignore': '!output\n/dist\n',
    'out/a': '',
    'out/b': '',
  };
  const setupScript = `${INITIAL_COMMIT_SCRIPT}; echo cache >.git/info/exclude`;
  const { call, getOutput, runOnHost } = await openPreparedSandbox(files, setupScript);
  await getOutput(`rm -r out
    for d in node_modules/x node_modules/y app/dist app/output/sub cache; do mkdir -p $d; echo job | tee $d/a $d/b; done`);
  t.strictSame((await call('sandbox.changes')).changes, [
    { path: 'app/dist', kind: 'added', count: 2 },
    { path: 'app/output/sub/a', kind: 'added' },
    { path: 'app/output/sub/b', kind: 'added' },
    { path: 'cache', kind: 'added', count: 2 },
    { path: 'node_modules', kind: 'added', count: 4 },
    { path: 'out', kind: 'deleted', count: 2 },
  ]);
  const getPatch = async (paths) => (await call('sandbox.diff', { paths })).patch;
  const countSections = async (paths) => (await getPatch(paths)).match(/^diff /gm).length;
  t.match(await getPatch(), /^# node_modules: ignored by git, 4 changes not shown$/m);
  const selections = [undefined, ['app'], ['node_modules'], ['node_modules/x/a', 'node_modules/y/a']];
  t.strictSame(await Promise.all(selections.map(countSections)), [2, 2, 4, 2]);
  await call('sandbox.discard', { paths: ['out', 'cache', 'app'] });
  await call('sandbox.apply', { paths: ['node_modules'] });
  t.equal(runOnHost('ls; cat node_modules/y/b'), 'app\nnode_modules\nout\njob\n');
  t.strictSame((await call('sandbox.changes')).changes, []);
});

t.test('sandbox.changes does not fold tracked or protected changes, or by a staged .gitignore', async (t) => {
  const files = { '.gitignore': 'ignored-*\n', 'ignored-tracked/a': '' };
  const setupScript = `${INITIAL_COMMIT_SCRIPT}; git add -f ignored-tracked; git init -q ignored-checkout`;
  const { getOutput, listChanges } = await openPreparedSandbox(files, setupScript);
  await getOutput(`echo source | tee -a .gitignore .git/info/exclude
    for d in source ignored-{tracked,added,checkout,protected/sub}; do mkdir -p $d; echo job | tee $d/a $d/b; done
    git add -f ignored-added/a; git rm -qf --cached ignored-tracked/a; echo job >ignored-protected/.mcp.json`);
  t.strictSame(
    (await listChanges()).map((change) => change.split(' ')[1]),
    [
      ...['.git', '.gitignore', 'ignored-added/a', 'ignored-added/b', 'ignored-checkout/a', 'ignored-checkout/b'],
      ...['ignored-protected/.mcp.json', 'ignored-protected/sub', 'ignored-tracked/a', 'ignored-tracked/b'],
      ...['source/a', 'source/b'],
    ],
  );
});

t.test('git mv renames a directory that exists on the host, and sandbox.apply reproduces it', async (t) => {
  const files = {
    'src/a': 'a',
    'src/sub/b': 'b',
    'src/read-only/c': 'c',
    'src/removed': '',
    'full/d': 'd',
    'other/e': 'e',
  };
  const setupScript = `ln -s a src/link; ln src/a src/hard; mkdir src/empty; chmod 555 src/read-only; ${INITIAL_COMMIT_SCRIPT}`;
  const { call, runShell, getOutput, runOnHost, listChanges } = await openPreparedSandbox(files, setupScript);
  const initialTree = runOnHost(LIST_TREE_SCRIPT);
  t.match((await runShell('mv -T other full')).stderr, /not empty/);
  t.strictSame(await listChanges(), []);

  const editScript = 'git rm -q src/removed; echo job >src/sub/new';
  const expectedTree = (await getOutput(`${editScript}; ${LIST_TREE_SCRIPT}`)).replaceAll('./src', './source');
  await getOutput('git mv src source; git commit -qm second');
  t.equal(await getOutput(LIST_TREE_SCRIPT), expectedTree);
  t.equal(runOnHost(LIST_TREE_SCRIPT), initialTree);
  await getOutput(`python3 -c 'import ctypes; assert ctypes.CDLL(None).renameat2(-100, b"source", -100, b"full", 2) == 0'
    mv full temp; mv source full; mv temp source`);
  t.strictSame((await call('sandbox.apply')).withheld, []);
  t.equal(runOnHost(LIST_TREE_SCRIPT), expectedTree);
  t.equal(runOnHost('git status -s; chmod u+w source/read-only'), '?? source/sub/new\n');
});

t.test('mv of a host directory changes nothing if it has a hidden file or exceeds limits.disk', async (t) => {
  const files = { 'secret/a': '', 'secret/sub/.env': 'KEY=canary', 'public/a': '', 'large/a': '' };
  const overrides = { limits: { disk: '1MB' } };
  const { runShell, getOutput, listChanges } = await openPreparedSandbox(files, 'seq 300000 >large/b', overrides);
  await getOutput('mv public moved; mv moved public');
  t.match(await runShell('mv secret moved'), { stderr: /Permission denied/, denials: [{ hint: /staged rename/ }] });
  t.match(await runShell('mv large moved'), { stderr: /No space left/ });
  t.strictSame(await listChanges(), []);
  t.match(await getOutput('cat secret/sub/.env'), /^# Cordon hides/);
});
