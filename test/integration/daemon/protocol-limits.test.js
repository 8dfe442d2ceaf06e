import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { join } from 'node:path';
import t from 'tap';
import { splitLines } from '../../../src/common/protocol/line-splitter.ts';
import { BufferQuota } from '../../../src/daemon/rpc/buffer-quota.ts';
import { Connection } from '../../../src/daemon/rpc/connection.ts';
import { connectClient, startDaemon, waitUntil } from '../../support/daemon.js';

const daemon = await startDaemon(t);
const createArray = (length, createItem) => Array.from({ length }, (_, index) => createItem(index));
const createRequest = (id, method, params) => ({ jsonrpc: '2.0', id, method, params });

await t.test('a request with too many values is refused, and the error names the limit', async (t) => {
  const directory = daemon.createWorkspace(Object.fromEntries(createArray(110, (index) => [`f${index}`, ''])));
  const filesystem = {
    read: createArray(110, (index) => `${directory}/f${index}`),
    hide: createArray(100, (index) => `*.x${index}`),
  };
  for (const [params, code, message] of [
    [{ argv: undefined, code: '1', input: Array(2_000_001).fill(0) }, 'TOO_LARGE', /2000000 JSON values/],
    [{ argv: Array(250_001).fill(0) }, 'TOO_LARGE', /250000 entries/],
    [{ policy: { $schema: 'a'.repeat(2 ** 20) } }, 'TOO_LARGE', /size of "policy" is 1MB/],
    [{ policy: { filesystem } }, 'TOO_LARGE', /each pattern applies to each grant/],
    [{ policy: { extends: '/a'.repeat(400_000) } }, 'INVALID_POLICY', /4096/],
    [{ policy: { network: { allow: [`[${':'.repeat(400_000)}`] } } }, 'INVALID_POLICY', /^.{0,400}not a host name/],
    [{ policy: { env: { pass: ['*a*a*a*a*b'] } } }, 'INVALID_POLICY', /two wildcards/],
    [{ caller: { path: '/a'.repeat(60_000) } }, 'INVALID_REQUEST', /4096/],
  ])
    await t.rejects(daemon.run({ argv: ['true'], ...params }), { code, message });
  t.match(await daemon.run({ code: 'input.length', input: '[,\\"'.repeat(1_100_000) }), { value: 4_400_000 });

  daemon.client.socket.write(`${JSON.stringify(createArray(8193, (id) => createRequest(id, 'version')))}\n`);
  t.match(await waitUntil(() => daemon.client.notifications[0]), {
    error: { message: /8192/, data: { code: 'TOO_LARGE' } },
  });
});

await t.test('files.read is deferred while the client does not read, and completes when it resumes', async (t) => {
  const workspace = daemon.createWorkspace({ large: 'a'.repeat(4 * 2 ** 20), small: 'old' });
  const { sandbox } = await daemon.call('sandbox.open', { workspace });
  const stalledClient = await connectClient(daemon.socket);
  t.teardown(() => stalledClient.socket.destroy());
  stalledClient.socket.pause().cork();
  const pendingReads = createArray(40, () =>
    stalledClient.call('files.read', { sandbox, path: 'large' }).then(({ data }) => data.length),
  );
  const lastRead = stalledClient.call('files.read', { sandbox, path: 'small' });
  stalledClient.socket.uncork();
  // These round trips give the daemon time to process the stalled reads, if it did not wait.
  for (let round = 0; round < 10; round++) await daemon.call('files.read', { sandbox, path: 'large' });
  await daemon.call('files.write', { sandbox, path: 'small', data: 'new' });
  stalledClient.socket.resume();
  t.same(new Set(await Promise.all(pendingReads)), new Set([4 * 2 ** 20]));
  t.match(await lastRead, { data: 'new' });
});

/** Starts a server that passes each request to `handleRequest`, and returns its socket path. */
async function startServer(t, name, handleRequest, overrides) {
  const userQuota = {
    uid: 0,
    inFlightBytes: 0,
    incompleteLines: new BufferQuota(Infinity),
    unreadResponses: new BufferQuota(Infinity),
    ...overrides,
  };
  const handler = { handle: handleRequest, recordFailure: (error) => error };
  const path = join(daemon.directory, name);
  const server = createServer({ allowHalfOpen: true }, (socket) => new Connection(socket, userQuota, () => handler));
  await once(server.listen(path), 'listening');
  t.teardown(() => server.close());
  return path;
}

await t.test('batch responses use bounded memory, and each request gets a response', async (t) => {
  const largeResult = 'a'.repeat(64 * 2 ** 20);
  const path = await startServer(t, 'batch', async ({ id }) => (id < 20 ? largeResult : 'small'));
  let [receivedBytes, lastBytes] = [0, Buffer.alloc(0)];
  for await (const chunk of connect(path).end(`${JSON.stringify(createArray(21, (id) => createRequest(id, 'a')))}\n`)) {
    receivedBytes += chunk.length;
    lastBytes = Buffer.concat([lastBytes, chunk.subarray(-2000)]).subarray(-2000);
  }
  t.equal(Math.floor(receivedBytes / largeResult.length), 16);
  const lastResponses = JSON.parse(`[${lastBytes.toString().replace(/^a+"\},/, '')}`);
  t.match(lastResponses, [
    ...createArray(4, (index) => ({ id: 16 + index, error: { message: /was executed.*1GB/ } })),
    { result: 'small' },
  ]);
});

await t.test(
  'above the quota for in-flight request bytes, a large request gets BUSY and a small one succeeds',
  async (t) => {
    const handlerResolvers = Promise.withResolvers();
    const quotaOverrides = { inFlightBytes: 511 * 2 ** 20 };
    const client = await connectClient(
      await startServer(
        t,
        'inFlightBytes',
        async ({ method }) => method === 'immediate' || handlerResolvers.promise,
        quotaOverrides,
      ),
    );
    t.teardown(() => client.socket.destroy());
    const largeParams = { data: 'a'.repeat(700_000) };
    const deferredCall = client.call('deferred', largeParams);
    await t.rejects(client.call('immediate', largeParams), { code: 'BUSY', message: /512MB/ });
    t.equal(await client.call('immediate'), true);
    handlerResolvers.resolve(true);
    await deferredCall;
    t.equal(await client.call('immediate', largeParams), true);
  },
);

async function connectSocket(t, path) {
  const client = await connectClient(path);
  t.teardown(() => client.socket.destroy());
  return client;
}

await t.test(
  "above the quota for unfinished lines the oldest gets BUSY, and another client's line is served",
  async (t) => {
    const path = await startServer(t, 'lines', async () => true, { incompleteLines: new BufferQuota(8 * 2 ** 20) });
    const stalledClients = [];
    for (let clientCount = 0; clientCount < 2; clientCount++) {
      const client = await connectSocket(t, path);
      const partialLine = `{"jsonrpc":"2.0","id":"partial","method":"a","params":["${'a'.repeat(3 * 2 ** 20)}`;
      await new Promise((resolve) => client.socket.write(partialLine, resolve));
      stalledClients.push(client);
    }
    t.equal(await (await connectSocket(t, path)).call('a', ['a'.repeat(4 * 2 ** 20)]), true);
    const [oldestClient, newestClient] = stalledClients;
    t.match(await waitUntil(() => oldestClient.notifications[0]), {
      id: 'partial',
      error: { message: /8MB/, data: { code: 'BUSY' } },
    });
    for (const { socket } of stalledClients) socket.write('"]}\n');
    t.match(await waitUntil(() => newestClient.notifications[0]), { id: 'partial', result: true });
    t.equal(await oldestClient.call('a'), true, 'the connection stays open');
    t.equal(oldestClient.notifications.length, 1);
  },
);

await t.test(
  'above the quota for unread responses the oldest connection closes, and a reading client is served',
  async (t) => {
    let requestCount = 0;
    const handleRequest = async ({ params: [sizeMb] }) => (requestCount++, 'a'.repeat(sizeMb * 2 ** 20));
    const path = await startServer(t, 'responses', handleRequest, { unreadResponses: new BufferQuota(8 * 2 ** 20) });
    const stalledClients = [];
    for (let clientCount = 1; clientCount <= 2; clientCount++) {
      const client = await connectSocket(t, path);
      stalledClients.push({ socket: client.socket.pause(), responsePromise: client.call('a', [3]) });
      await waitUntil(() => requestCount === clientCount);
    }
    t.equal((await (await connectSocket(t, path)).call('a', [4])).length, 4 * 2 ** 20);
    const [oldestClient, newestClient] = stalledClients;
    // Discards the partial line, which is not valid JSON.
    oldestClient.socket.removeAllListeners('data').removeAllListeners('end').resume();
    await t.rejects(oldestClient.responsePromise, /the connection closed/);
    newestClient.socket.resume();
    t.equal((await newestClient.responsePromise).length, 3 * 2 ** 20);
  },
);

await t.test('BufferQuota evicts from the uid with the most bytes, and skips small buffers', async (t) => {
  const quota = new BufferQuota(100);
  const byteCounts = [40, 1, 25, 25, 25];
  for (const [index, uid] of [1, 2, 2, 2, 2].entries())
    quota.update({ uid, getByteCount: () => byteCounts[index], evict: () => (byteCounts[index] = 0) });
  t.same(byteCounts, [40, 1, 0, 25, 25]);
});

await t.test('splitLines reassembles a line that arrives one byte at a time', async (t) => {
  const line = 'é'.repeat(5000);
  const receivedLines = [];
  const feedChunk = splitLines(20_000, { onLine: (text) => receivedLines.push(text) });
  for (const byte of Buffer.from(`${line}\n`)) feedChunk(Buffer.of(byte));
  t.same(receivedLines, [line]);
});
