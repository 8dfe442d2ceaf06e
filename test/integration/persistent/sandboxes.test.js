import { existsSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { connectClient, startDaemon, waitUntil } from '../../support/daemon.js';
import { openSandbox, captureRefusal, LIST_SLEEP_PROCESSES } from '../../support/persistent-sandbox.js';
import { getSandboxState, retryWithIdleTimeout } from '../../support/persistent-sandbox.js';

const daemon = await startDaemon(t);

t.test('sandbox.list includes a sandbox until sandbox.close, after which its methods return NOT_FOUND', async (t) => {
  const { id, workspace, call, runShell, waitForFile } = await openSandbox(daemon);
  t.has((await daemon.call('sandbox.list', {})).sandboxes, [{ sandbox: id, state: 'open', workspace, writes: 'live' }]);
  t.has(await captureRefusal(call('sandbox.changes')), { code: 'INVALID_REQUEST' });
  const pendingRun = runShell('touch /tmp/started; sleep 600');
  await waitForFile('/tmp/started');
  await call('sandbox.close');
  t.equal((await pendingRun).outcome, 'cancelled');
  t.equal(await getSandboxState(daemon, id), undefined);
  const requests = {
    run: { shell: 'true' },
    'sandbox.close': {},
    'sandbox.apply': {},
    'process.list': {},
    'files.list': {},
    'ports.expose': { port: 80 },
  };
  for (const [method, params] of Object.entries(requests)) {
    for (const sandbox of [id, '../..', ''])
      t.has(await captureRefusal(call(method, { ...params, sandbox })), { code: 'NOT_FOUND' }, method);
  }
});

t.test('sandbox.close causes each concurrent request to return a result or NOT_FOUND', async (t) => {
  for (const writes of ['live', 'staged']) {
    const { call, runShell } = await openSandbox(daemon, { a: 'a' }, { writes });
    const requests = [
      runShell('true'),
      call('run', { code: '1', runtime: 'python' }),
      call('process.start', { shell: 'sleep 600' }),
      call('files.write', { path: '/tmp/a', data: 'a' }),
      call('files.read', { path: 'a' }),
      ...(writes === 'staged' ? [call('sandbox.discard'), call('sandbox.apply')] : []),
      call('sandbox.close'),
    ];
    const refusals = await Promise.all(requests.map(captureRefusal));
    t.strictSame(
      refusals.filter((error) => error && error.code !== 'NOT_FOUND'),
      [],
    );
  }
});

t.test('run retains scratch files and processes across commands and connections, within one sandbox', async (t) => {
  const { id, workspace, getOutput } = await openSandbox(daemon);
  const secondClient = await connectClient(daemon.socket);
  await secondClient.run({ sandbox: id, shell: 'echo marker | tee /tmp/note ~/note; sleep 600 &' });
  secondClient.run({ sandbox: id, shell: 'sleep 601' }).catch(() => undefined);
  await waitUntil(async () => (await getOutput(LIST_SLEEP_PROCESSES)) === '600 601\n');
  secondClient.socket.destroy();
  await waitUntil(async () => (await getOutput(LIST_SLEEP_PROCESSES)) === '600\n');
  t.equal(await getOutput('cat /tmp/note ~/note'), 'marker\nmarker\n');
  const secondSandbox = await openSandbox(daemon, {}, { workspace });
  t.equal(await secondSandbox.getOutput(`test ! -e /tmp/note; ${LIST_SLEEP_PROCESSES}`), '\n');
});

t.test('sandbox.open with idleTimeout closes an idle sandbox, but not during a request', async (t) => {
  const { id, workspace, output } = await retryWithIdleTimeout(async (idleTimeoutMs) => {
    const sandbox = await openSandbox(daemon, {}, { idleTimeout: idleTimeoutMs });
    const lockScript = 'flock lock sleep 600 & while flock -n lock true; do :; done; echo ok';
    return { ...sandbox, output: await sandbox.getOutput(`sleep ${(idleTimeoutMs + 200) / 1000}; ${lockScript}`) };
  });
  t.equal(output, 'ok\n');
  await waitUntil(async () => (await getSandboxState(daemon, id)) === undefined);
  t.equal(daemon.runOnHost(workspace, 'flock -w 60 lock echo unlocked'), 'unlocked\n');
});

t.test('run executes commands concurrently in one sandbox', async (t) => {
  const { getOutput } = await openSandbox(daemon);
  await getOutput('mkfifo /tmp/pipe');
  t.strictSame(await Promise.all([getOutput('cat /tmp/pipe'), getOutput('echo data >/tmp/pipe')]), ['data\n', '']);
});

t.test("limits.wallTime kills a command's whole process tree and no other process", async (t) => {
  const { runShell, getOutput, startProcess } = await openSandbox(daemon);
  await startProcess('sleep 600');
  await getOutput('mkfifo /tmp/fifo; sleep 601 &');
  await waitUntil(async () => (await getOutput(LIST_SLEEP_PROCESSES)) === '600 601\n');
  const concurrentRun = runShell('read </tmp/fifo');
  const detachingScript = 'trap "" TERM HUP; (setsid sleep 700 &); nohup sleep 701 & sleep 702';
  t.equal((await runShell(detachingScript, { limits: { wallTime: 300 } })).outcome, 'wallTime');
  t.equal(await getOutput(`${LIST_SLEEP_PROCESSES}; echo >/tmp/fifo`), '600 601\n');
  t.equal((await concurrentRun).exitCode, 0);
});

t.test('limits.memory applies to the sum of all commands', async (t) => {
  const { call, startProcess, waitForFile } = await openSandbox(daemon, {}, { limits: { memory: '160MB' } });
  const createAllocationScript = (name, sizeMb) =>
    `exec python3 -c 'b = b"x" * (${sizeMb} << 20); open("/tmp/${name}", "w"); input()'`;
  const largeProcess = await startProcess(createAllocationScript('large', 100));
  await waitForFile('/tmp/large');
  const smallProcess = await startProcess(createAllocationScript('small', 70));
  t.has(await call('process.wait', { process: largeProcess }), { result: { outcome: 'memory' } });
  await waitForFile('/tmp/small');
  t.has(await call('process.wait', { process: smallProcess, timeout: 1 }), { running: true });
});

t.test('limits.processes and limits.disk apply to the sum of all commands', async (t) => {
  const { runShell, getOutput } = await openSandbox(daemon, {}, { limits: { processes: 16, disk: '4MB' } });
  await getOutput('head -c 3M /dev/zero >/tmp/first');
  t.match((await runShell('head -c 3M /dev/zero >/tmp/second')).stderr, /No space left/);
  const forkTenScript = `exec sh -c 'for n in 0 1 2 3 4 5 6 7 8 9; do sleep 600 & done'`;
  await getOutput(forkTenScript);
  t.match((await runShell(forkTenScript)).stderr, /fork/);
});

t.test("run cannot raise the sandbox's limits or change its policy", async (t) => {
  const { runShell } = await openSandbox(daemon, {}, { limits: { memory: '200MB' } });
  t.equal((await runShell('true', { limits: { memory: '100MB' } })).exitCode, 0);
  t.has(await captureRefusal(runShell('true', { limits: { memory: '300MB' } })), {
    code: 'FORBIDDEN',
    rule: 'limits.memory',
  });
  t.has(await captureRefusal(runShell('true', { limits: { disk: '1MB' } })), {
    code: 'UNENFORCEABLE',
    rule: 'limits.disk',
  });
  t.has(await captureRefusal(runShell('true', { policy: 'workspace' })), { code: 'INVALID_REQUEST' });
});

for (const writes of ['live', 'staged']) {
  t.test(`file rules apply to files that the host creates or replaces after sandbox.open (${writes})`, async (t) => {
    const { call, runShell, getOutput, runOnHost } = await openSandbox(
      daemon,
      { '.env': 'old', '.exrc': 'old' },
      { writes },
    );
    const createReplaceScript = (name) => `echo canary >new; mv new ${name}`;
    runOnHost(`mkdir sub; ${['.env', '.exrc', 'sub/.env', 'plain'].map(createReplaceScript).join('; ')}`);
    t.equal(await getOutput('cat plain; echo changed >plain'), 'canary\n');
    t.equal(await getOutput('cat .env sub/.env'), '# Cordon hides the values in this file from jobs.\n'.repeat(2));
    t.match((await runShell('echo changed >.exrc')).denials, writes === 'live' ? [{ target: /\.exrc$/ }] : []);
    runOnHost(createReplaceScript('.env.local'));
    t.has(await captureRefusal(call('files.read', { path: '.env.local' })), { code: 'FORBIDDEN' });
    t.equal(runOnHost('cat .exrc'), 'canary\n');
  });
}

t.test('run returns NOT_FOUND until a replaced workspace directory is restored', async (t) => {
  const { workspace, runShell, getOutput } = await openSandbox(daemon, { a: 'a' });
  daemon.runOnHost('/', `mv ${workspace} ${workspace}-old; mkdir ${workspace}`);
  t.match(await captureRefusal(runShell('true')), { code: 'NOT_FOUND', message: /removed or replaced/ });
  daemon.runOnHost('/', `mv -T ${workspace}-old ${workspace}`);
  t.equal(await getOutput('cat a'), 'a');
});

t.test(
  'run can create and use a repository, but its hooks and core.fsmonitor are not written to the host',
  async (t) => {
    const { workspace, runShell, getOutput, runOnHost } = await openSandbox(daemon, { a: 'a' });
    await getOutput('git init -q');
    await getOutput('git config user.name Job');
    await getOutput('git remote add origin https://example.com/r.git; git add a; git commit -qm first');
    const { denials } = await runShell(
      `git config core.fsmonitor 'touch executed'; echo 'touch executed' >.git/hooks/pre-commit`,
    );
    t.strictSame(denials.map(({ target }) => target.slice(workspace.length)).sort(), [
      '/.git/config',
      '/.git/hooks/pre-commit',
    ]);
    // Jobs read the quarantined setting and hook. Both are disabled, so only the host's git could create `executed`.
    await getOutput(
      'git config user.email job@example.com; git -c core.fsmonitor=false commit -qn --allow-empty -m second',
    );
    t.equal(runOnHost('git log -1 --format="%an %ae"; git status -s; git remote'), 'Job job@example.com\norigin\n');
    t.notOk(existsSync(join(workspace, '.git/hooks/pre-commit')) || existsSync(join(workspace, 'executed')));
  },
);
