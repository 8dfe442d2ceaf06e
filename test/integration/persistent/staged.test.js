import t from 'tap';
import { isRoot, startDaemon, waitUntil } from '../../support/daemon.js';
import { openStagedSandbox, captureRefusal, LIST_SLEEP_PROCESSES } from '../../support/persistent-sandbox.js';
import { getSandboxState, retryWithIdleTimeout } from '../../support/persistent-sandbox.js';

const daemon = await startDaemon(t);
const INITIAL_COMMIT_SCRIPT = 'git init -q -b main; git add -A; git commit -qm first';

function createRepository(files) {
  const workspace = daemon.createWorkspace(files);
  daemon.runOnHost(workspace, INITIAL_COMMIT_SCRIPT);
  return workspace;
}

const getWithheldPaths = ({ withheld }, workspace) =>
  withheld.map(({ target }) => target.slice(workspace.length + 1)).sort();

t.test('sandbox.apply copies staged changes to the host, and sandbox.discard reverts them', async (t) => {
  const { call, getOutput, runOnHost, listChanges } = await openStagedSandbox(daemon, {
    edited: 'old\n',
    removed: '',
    intact: '',
  });
  await getOutput('echo new >edited; rm removed; mkdir sub; echo run >sub/tool; chmod 4755 sub/tool; ln -s /etc link');
  t.strictSame(await listChanges(), ['modified edited', 'added link', 'deleted removed', 'added sub/tool']);
  t.equal(runOnHost('ls; cat edited'), 'edited\nintact\nremoved\nold\n');
  t.match((await call('sandbox.diff', { paths: ['edited'] })).patch, /^-old\n\+new\n$/m);
  t.has(await captureRefusal(call('sandbox.apply', { paths: ['../outside'] })), { code: 'FORBIDDEN' });
  await call('sandbox.apply', { paths: ['sub', 'link'] });
  t.equal(runOnHost('stat -c %a sub/tool; readlink link'), '755\n/etc\n');
  await call('sandbox.discard', { paths: ['removed'] });
  t.equal(await getOutput('ls; cat edited'), 'edited\nintact\nlink\nremoved\nsub\nnew\n');
  t.strictSame(await call('sandbox.discard'), { discarded: [{ path: 'edited', kind: 'modified' }] });
  t.equal(await getOutput('cat edited'), 'old\n');
});

t.test('sandbox.open refuses staged writes under a read-only policy', async (t) => {
  t.has(await captureRefusal(openStagedSandbox(daemon, {}, { policy: 'read-only' })), { code: 'UNENFORCEABLE' });
});

t.test('sandbox.apply applies each git commit atomically, as one change to .git', async (t) => {
  const { call, getOutput, runOnHost, listChanges } = await openStagedSandbox(
    daemon,
    {},
    { workspace: createRepository({ a: 'a' }) },
  );
  await getOutput('git status');
  t.strictSame(await listChanges(), []);
  for (const message of ['second', 'third']) {
    await getOutput(`echo ${message} >a; git commit -qam ${message}`);
    t.strictSame(await listChanges(), ['modified .git', 'modified a']);
    t.ok(await captureRefusal(call('sandbox.apply', { paths: ['.git/refs'] })));
    t.strictSame((await call('sandbox.apply')).withheld, []);
  }
  t.equal(runOnHost('git fsck --strict; git status -s; git log --format=%s'), 'third\nsecond\nfirst\n');
});

for (const state of ['open', 'closed']) {
  t.test(`sandbox.apply withholds protected paths, hooks and git settings that run programs (${state})`, async (t) => {
    const { workspace, call, getOutput, runOnHost } = await openStagedSandbox(daemon, { a: 'a', '.mcp.json': '{}' });
    await getOutput(
      `${INITIAL_COMMIT_SCRIPT}; echo run | tee .exrc .git/hooks/pre-commit plain; git config core.fsmonitor 'touch executed'`,
    );
    await getOutput('echo changed >.mcp.json');
    if (state === 'closed') await call('sandbox.close');
    t.strictSame(getWithheldPaths(await call('sandbox.apply'), workspace), [
      '.exrc',
      '.git/config',
      '.git/hooks/pre-commit',
      '.mcp.json',
    ]);
    t.equal(
      runOnHost('git status -s; git log --format=%s; test ! -e .git/hooks/pre-commit; cat .mcp.json'),
      '?? plain\nfirst\n{}',
    );
  });
}

t.test('sandbox.discard leaves the hide and protect rules in effect', async (t) => {
  const { workspace, call, getOutput } = await openStagedSandbox(daemon, {
    '.env': 'KEY=canary',
    '.exrc': '',
    plain: 'plain',
  });
  await getOutput('touch new');
  await call('sandbox.discard');
  const output = await getOutput('cat plain .env; echo changed >.exrc');
  t.match(output, /^plain# Cordon hides/);
  t.notMatch(output, /canary/);
  t.strictSame(getWithheldPaths(await call('sandbox.apply'), workspace), ['.exrc']);
});

t.test('sandbox.apply reports a conflict until a file that job and host both changed is discarded', async (t) => {
  const { call, getOutput, runOnHost } = await openStagedSandbox(daemon, { a: '', b: '' });
  await getOutput('echo job | tee a b');
  runOnHost('echo host >a');
  t.has(await captureRefusal(call('sandbox.apply')), { code: 'FORBIDDEN', conflicts: ['a'] });
  t.equal(runOnHost('cat a b'), 'host\n');
  await call('sandbox.discard', { paths: ['a'] });
  await getOutput('echo job >>a');
  await call('sandbox.apply');
  t.equal(runOnHost('cat a b'), 'host\njob\njob\n');
});

t.test(
  'run reads host changes in an idle sandbox, and sandbox.apply rejects files changed or read before them',
  async (t) => {
    const { call, getOutput, runOnHost } = await openStagedSandbox(daemon, {
      changed: '',
      read: '',
      reread: '',
      later: '',
      marker: 'old',
    });
    await getOutput('echo job >changed; cat marker');
    for (const path of ['read', 'reread']) await call('files.read', { path });
    runOnHost('for name in *; do echo host >new; mv new $name; done');
    await waitUntil(async () => (await getOutput('cat marker')) === 'host\n');
    t.has(await call('files.read', { path: 'reread' }), { data: 'host\n' });
    await getOutput('echo job >>later');
    for (const path of ['read', 'reread']) await call('files.write', { path, data: 'job\n' });
    t.has(await captureRefusal(call('sandbox.apply')), { code: 'FORBIDDEN', conflicts: ['changed', 'read'] });
    await call('sandbox.apply', { paths: ['later', 'reread'] });
    t.equal(runOnHost('cat changed read reread later'), 'host\nhost\njob\nhost\njob\n');
  },
);

t.test('sandbox.apply preserves processes, and sandbox.discard kills all except the isolate REPL', async (t) => {
  const { call, getOutput, runOnHost, startProcess, waitForFile } = await openStagedSandbox(daemon);
  await call('run', { code: 'let n = 1' });
  await call('run', { code: 'n = 1', runtime: 'python' });
  const process = await startProcess('exec 3>log; while read line; do echo $line >&3; touch /tmp/$line; done');
  await getOutput('sleep 600 &');
  for (const line of ['one', 'two']) {
    await call('process.write', { process, data: `${line}\n` });
    await waitForFile(`/tmp/${line}`);
    await call('sandbox.apply');
  }
  t.equal(runOnHost('cat log'), 'one\ntwo\n');
  await call('sandbox.discard');
  t.has(await call('process.wait', { process }), { result: { outcome: 'cancelled' } });
  t.equal(await getOutput(`${LIST_SLEEP_PROCESSES}; ls /tmp/one`), '\n/tmp/one\n');
  t.has(await call('run', { code: 'n' }), { value: 1 });
  t.match(await call('run', { code: 'n', runtime: 'python' }), { outcome: 'threw', notices: [/no variables/] });
});

t.test("sandbox.apply preserves the foreground and stopped states of a shell's jobs", async (t) => {
  const { call, getOutput, startProcess, waitForFile } = await openStagedSandbox(daemon);
  const process = await startProcess('bash --norc -i', { pty: true });
  const writeInput = (data) => call('process.write', { process, data });
  await writeInput(
    `sh -c 'echo $$ >/tmp/stopped; kill -STOP $$'; sh -c 'echo $$ >/tmp/pid; mv /tmp/pid /tmp/foreground; exec cat'\n`,
  );
  await waitForFile('/tmp/foreground');
  for (let round = 0; round < 10; round++) await call('sandbox.apply');
  const getProcessState = (name) => getOutput(`cut -d' ' -f3 /proc/$(</tmp/${name})/stat`);
  t.equal(await getProcessState('stopped'), 'T\n');
  t.not(await getProcessState('foreground'), 'T\n');
  t.equal((await call('process.read', { process })).data.match(/Stopped/g).length, 1);
});

t.test('sandbox.apply applies a consistent snapshot while a job is writing', async (t) => {
  const { call, runOnHost, startProcess, waitForFile } = await openStagedSandbox(daemon);
  await startProcess('while :; do echo >>a; echo >>b; sleep 0.001; done');
  await waitForFile('b');
  for (let round = 0; round < 3; round++) {
    await call('sandbox.apply');
    t.match(runOnHost('echo $(( $(wc -c <a) - $(wc -c <b) ))'), /^[01]\n$/);
  }
  await call('sandbox.close');
});

t.test('limits.disk bounds staged data, and sandbox.discard frees space', async (t) => {
  const { call, runShell, getOutput } = await openStagedSandbox(daemon, {}, { limits: { disk: '2MB' } });
  t.match((await runShell('head -c 3M /dev/zero >large')).stderr, /File too large/);
  await waitUntil(async () => /No space left/.test((await runShell('echo >>small')).stderr));
  t.has(await captureRefusal(call('files.write', { path: 'more', data: 'x' })), {
    code: 'TOO_LARGE',
    rule: 'limits.disk',
  });
  await call('sandbox.discard');
  const fillScript =
    'for n in 3 4 5 6 7 8; do eval "exec $n>$n"; done; for n in 3 4 5 6 7 8; do head -c 1M /dev/zero >&$n; sleep 0.1; done';
  t.match(await runShell(`${fillScript}; while echo >&8; do head -c 4K /dev/zero >&3; sleep 0.1; done`), {
    signal: 'SIGKILL',
    notices: [/limits\.disk/],
  });
  await call('sandbox.discard');
  t.equal(await getOutput('echo freed >small; cat small'), 'freed\n');
});

t.test('files.write calls count cumulatively against limits.disk, and files.remove frees space', async (t) => {
  const { call } = await openStagedSandbox(daemon, {}, { limits: { disk: '1MB' } });
  const writeFile = (path) => captureRefusal(call('files.write', { path, data: 'x'.repeat(400_000) }));
  t.strictSame([await writeFile('a'), await writeFile('b')], [undefined, undefined]);
  t.has(await writeFile('c'), { code: 'TOO_LARGE' });
  await call('files.remove', { path: 'a' });
  t.equal(await writeFile('c'), undefined);
});

t.test("sandbox.apply creates files with the workspace's owner, for any daemon user", async (t) => {
  const workspace = daemon.createWorkspace({ 'sub/old': '' });
  if (isRoot) daemon.runOnHost(workspace, `chmod a+x ${daemon.directory}; chown -R 4321:4321 .`);
  const { call, getOutput, runOnHost } = await openStagedSandbox(daemon, {}, { workspace });
  await getOutput('echo a >sub/old; mkdir new; touch new/a discarded');
  await call('files.write', { path: 'written/b', data: 'b' });
  await call('sandbox.discard', { paths: ['discarded'] });
  await getOutput('touch sub/after new/after after');
  t.equal((await call('sandbox.apply')).applied.length, 6);
  t.equal(runOnHost('find . -printf "%U:%G\\n" | sort -u'), runOnHost('stat -c %u:%g .'));
});

t.test(
  'sandbox.changes persists across close, idle timeout, restart and SIGKILL, until apply or discard',
  async (t) => {
    const closeMethods = {
      close: ({ call }) => call('sandbox.close'),
      idle: ({ id }) => waitUntil(async () => (await getSandboxState(daemon, id)) === 'closed'),
      restart: () => daemon.stop().then(daemon.start),
      kill: () => daemon.stop('SIGKILL').then(daemon.start),
    };
    for (const [name, closeSandbox] of Object.entries(closeMethods)) {
      const sandbox = await retryWithIdleTimeout(async (idleTimeoutMs) => {
        const overrides = name === 'idle' ? { idleTimeout: idleTimeoutMs } : {};
        const newSandbox = await openStagedSandbox(daemon, { old: '' }, overrides);
        await newSandbox.getOutput('rm old; echo staged | tee new unused; sleep 600 &');
        return newSandbox;
      });
      await closeSandbox(sandbox);
      t.equal(await getSandboxState(daemon, sandbox.id), 'closed', name);
      t.has(await captureRefusal(sandbox.runShell('true')), { code: 'NOT_FOUND' });
      t.strictSame(await sandbox.listChanges(), ['added new', 'deleted old', 'added unused']);
      await sandbox.call('sandbox.discard', { paths: ['unused'] });
      await sandbox.call('sandbox.apply');
      t.equal(sandbox.runOnHost('ls -A; cat new'), 'new\nstaged\n');
      t.equal(await getSandboxState(daemon, sandbox.id), undefined);
    }
  },
);
