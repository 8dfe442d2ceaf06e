import t from 'tap';
import { startDaemon, waitUntil } from '../../support/daemon.js';
import { openSandbox, captureRefusal, LIST_SLEEP_PROCESSES } from '../../support/persistent-sandbox.js';

const daemon = await startDaemon(t);
const { call, startProcess, getOutput } = await openSandbox(daemon);
const readOutput = (process, params) => call('process.read', { process, wait: '60s', ...params });
const waitForResult = async (process) => (await call('process.wait', { process })).result;

t.test(
  'process.write sends input, process.read returns output from an offset, and process.list and wait report status',
  async (t) => {
    const process = await startProcess('cat; echo error >&2; exit 3');
    t.strictSame(await readOutput(process, { wait: 1 }), { data: '', offset: 0, next: 0, ended: false });
    t.strictSame(await call('process.write', { process, data: 'one\n' }), { open: true });
    t.strictSame(await readOutput(process), { data: 'one\n', offset: 0, next: 4, ended: false });
    t.has((await call('process.list')).processes, [{ process, running: true, result: null }]);
    await call('process.write', { process, data: 'two\n', end: true });
    t.has(await waitForResult(process), { outcome: 'exited', exitCode: 3 });
    t.strictSame(await readOutput(process, { offset: 2 }), { data: 'e\ntwo\n', offset: 2, next: 8, ended: true });
    t.has(await readOutput(process, { offset: 99 }), { data: '', ended: true });
    t.has(await readOutput(process, { stream: 'stderr' }), { data: 'error\n' });
    t.strictSame(await call('process.write', { process, data: 'late' }), { open: false });
  },
);

t.test('process.read never splits a UTF-8 character, and returns arbitrary bytes as base64', async (t) => {
  const process = await startProcess(String.raw`printf 'a\303'; read; printf '\251\377'`);
  t.has(await readOutput(process), { data: 'a', next: 1 });
  await call('process.write', { process, data: '\n' });
  await waitForResult(process);
  t.equal((await readOutput(process, { offset: 1 })).data, 'é\ufffd');
  t.equal(Buffer.from((await readOutput(process, { encoding: 'base64' })).data, 'base64').toString('hex'), '61c3a9ff');
});

t.test('process.read returns the last limits.output bytes, with their offset', async (t) => {
  const process = await startProcess('seq 100000', { limits: { output: 13 } });
  t.has(await waitForResult(process), { exitCode: 0, truncated: true });
  t.strictSame(await readOutput(process), { data: '99999\n100000\n', offset: 588882, next: 588895, ended: true });
});

t.test('process.signal delivers the signal, and SIGKILL or limits.wallTime kills the process tree', async (t) => {
  const trappingProcess = await startProcess(`trap 'exit 9' TERM; echo ready; while :; do sleep 0.05; done`);
  await readOutput(trappingProcess);
  await call('process.signal', { process: trappingProcess });
  t.equal((await waitForResult(trappingProcess)).exitCode, 9);

  const parentProcess = await startProcess('setsid sleep 600 & sleep 601');
  await waitUntil(async () => (await getOutput(LIST_SLEEP_PROCESSES)) === '600 601\n');
  await call('process.signal', { process: parentProcess, signal: 'SIGKILL' });
  t.has(await waitForResult(parentProcess), { outcome: 'signaled', signal: 'SIGKILL' });
  t.equal((await waitForResult(await startProcess('sleep 602', { limits: { wallTime: 50 } }))).outcome, 'wallTime');
  t.equal(await getOutput(LIST_SLEEP_PROCESSES), '\n');
});

t.test('process.resize and Ctrl-C are delivered to a process with pty', async (t) => {
  // bash ignores a SIGINT that arrives while its child exits, so `cat` replaces it before the size is printed.
  const process = await startProcess('read; exec cat <(stty size) -', { pty: true });
  await call('process.resize', { process, cols: 99, rows: 33 });
  await call('process.write', { process, data: '\r' });
  await waitUntil(async () => (await readOutput(process)).data.includes('33 99'));
  await call('process.write', { process, data: '\x03' });
  t.has(await waitForResult(process), { outcome: 'signaled', signal: 'SIGINT' });
});

t.test('run lets a background process write output after its command has exited', async (t) => {
  await getOutput('(until [ -e /tmp/start ]; do sleep 0.02; done; seq 200000; touch /tmp/done) &');
  t.equal(await getOutput('touch /tmp/start; until [ -e /tmp/done ]; do sleep 0.02; done; echo ok'), 'ok\n');
});

t.test('process.start refuses invalid parameters, and gives exit code 127 for a missing program', async (t) => {
  t.has(await captureRefusal(call('process.start', {})), { code: 'INVALID_REQUEST' });
  t.has(await captureRefusal(startProcess('true', { cwd: '/' })), { code: 'FORBIDDEN' });
  t.match(
    await captureRefusal(
      startProcess('true', { cwd: 'absent' })
        .then(waitForResult)
        .then(({ error }) => Promise.reject(error)),
    ),
    {
      message: /absent/,
    },
  );
  t.has(await captureRefusal(readOutput('absent')), { code: 'NOT_FOUND' });
  t.equal((await waitForResult((await call('process.start', { argv: ['absent'] })).process)).exitCode, 127);
});

t.test('sandbox.close resolves pending process.wait and process.read requests', async (t) => {
  const process = await startProcess('sleep 600');
  const pendingRequests = Promise.all([waitForResult(process), readOutput(process)]);
  await call('sandbox.close');
  t.has(await pendingRequests, [{ outcome: 'cancelled' }, { ended: true }]);
});
