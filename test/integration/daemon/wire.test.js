import t from 'tap';
import { MAX_REQUEST_BYTES } from '../../../src/common/protocol/wire.ts';
import { startDaemon, waitUntil } from '../../support/daemon.js';
import { openConnection, startBlockedJob, expectRefusal } from '../../support/daemon-fixtures.js';

const daemon = await startDaemon(t, { config: { ceiling: { jobs: 4, queue: 60 } } });
const { client } = daemon;
const runningJob = await startBlockedJob(client);

async function sendLine(line) {
  const responseIndex = client.notifications.length;
  client.socket.write(Buffer.concat([Buffer.from(line), Buffer.from('\n')]));
  return waitUntil(() => client.notifications[responseIndex]);
}

await t.test('an invalid request gets the predefined JSON-RPC error', async (t) => {
  for (const line of ['{"jsonrpc":', 'hello', Buffer.from([0xff, 0x00, 0xfe])]) {
    t.match(await sendLine(line), { id: null, error: { code: -32700, message: /not JSON/ } });
  }
  for (const line of ['null', '7', '[]', '{}', '{"jsonrpc":"1.0","method":"version"}']) {
    t.match(await sendLine(line), { id: null, error: { code: -32600, data: { code: 'INVALID_REQUEST' } } }, line);
  }
  t.match(await sendLine('{"jsonrpc":"2.0","id":"x","method":5}'), { id: 'x', error: { code: -32600 } });
});

await t.test('the error for an unknown method suggests the most similar one', async (t) => {
  await t.rejects(daemon.call('statuss'), { rpc: { code: -32601 }, message: /Did you mean "status"/ });
  await t.rejects(daemon.call('constructor'), { rpc: { code: -32601 } });
});

await t.test('the error for a parameter with an invalid type or name identifies the parameter', async (t) => {
  const cases = [
    [{ argv: 'true' }, /"argv".*array/],
    [{ argv: ['a\0b'] }, /NUL/],
    [{ argv: ['true'], limits: { wallTime: 'soon' } }, /limits.wallTime/],
    [{ argv: ['true'], workspce: '/' }, /Did you mean "workspace"/],
    [{ argv: ['true'], shell: 'true' }, /exactly one/],
    ['true', /object/],
  ];
  for (const [params, message] of cases)
    t.match(await expectRefusal(daemon.run(params)), { code: 'INVALID_REQUEST', message });
});

await t.test('a request above the size or depth limit gets TOO_LARGE with its id', async (t) => {
  const sizeRefusal = await expectRefusal(daemon.run({ code: 'x'.repeat(MAX_REQUEST_BYTES) }));
  t.match(sizeRefusal, { code: 'TOO_LARGE', message: /32MB/ });
  const nestedJson = `${'['.repeat(100_000)}${']'.repeat(100_000)}`;
  const depthResponse = await sendLine(
    `{"jsonrpc":"2.0","id":"deep","method":"run","params":{"code":"1","input":${nestedJson}}}`,
  );
  t.match(depthResponse, { id: 'deep', error: { data: { code: 'TOO_LARGE' } } });
});

await t.test('a batch gets one response, which omits its notifications', async (t) => {
  const createRequest = (id) => ({ jsonrpc: '2.0', id, method: 'version' });
  const responses = await sendLine(JSON.stringify([createRequest('a'), createRequest(undefined), createRequest('b')]));
  t.same(
    responses.map(({ id, result }) => [id, result.protocol]),
    [
      ['a', 1],
      ['b', 1],
    ],
  );
});

await t.test('invalid requests do not affect a running job on the same connection', async (t) => {
  await client.call('run.stdin', { id: runningJob.resultPromise.id, data: 'input' });
  t.match(await runningJob.release(), { exitCode: 0, stdout: 'input' });
});

await t.test('each concurrent request gets its own response', async (t) => {
  const labels = Array.from({ length: 60 }, (_, index) => `job-${index}`);
  const results = await Promise.all(labels.map((label) => daemon.run({ argv: ['printf', label] })));
  t.same(
    results.map(({ stdout }) => stdout),
    labels,
  );
});

await t.test("run gets BUSY when the queue is full, and a disconnect frees the client's slots", async (t) => {
  const secondClient = await openConnection(t, daemon);
  await Promise.all([1, 2, 3, 4].map(() => startBlockedJob(secondClient)));
  const queuedRuns = Array.from({ length: 60 }, () => secondClient.run({ argv: ['true'] }));
  void Promise.allSettled(queuedRuns);
  await waitUntil(async () => (await daemon.call('status')).jobs.queued === 60);
  t.match(await expectRefusal(daemon.run({ argv: ['true'] })), { code: 'BUSY', running: 4, queued: 60 });
  await secondClient.call('run.cancel', { id: queuedRuns[0].id });
  t.match(await queuedRuns[0], { outcome: 'cancelled' });
  secondClient.socket.destroy();
  await waitUntil(async () => (await daemon.call('status')).jobs.running === 0);
  t.match(await daemon.run({ argv: ['true'] }), { exitCode: 0 });
});

t.test('run returns long output intact across serialization slice boundaries', async (t) => {
  const line = 'a"\\\t😀é\u0001\n';
  const shell = `yes "$LINE" | head -n 90000; yes "$LINE" | head -n 30000 >&2`;
  const result = await daemon.run({ shell, env: { LINE: line.slice(0, -1) } });
  t.has(result, { outcome: 'exited', truncated: false });
  t.ok(result.stdout === line.repeat(90_000) && result.stderr === line.repeat(30_000));
});
