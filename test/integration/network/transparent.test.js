import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import t from 'tap';
import { computeSha256, startTcpServer, waitUntil, getAllowEntries } from '../../support/network.js';
import { openSandbox, readAll } from '../../support/network-namespace.js';

const startHelloServer = (t, host) => startTcpServer(t, (socket) => socket.end('hello'), host);
const connectAndRead = async (sandbox, host, port) => readAll(await sandbox.connect(host, port));
const lookupAddress = async (sandbox, name) => (await sandbox.run('getent', 'ahostsv4', name)).stdout.split(' ')[0];

t.test(
  'the gateway connects to an allowed name, and reports one denial for an unlisted name without resolving it',
  async (t) => {
    const server = await startHelloServer(t);
    const resolvedNames = [];
    const resolveName = async (name) => resolvedNames.push(name) && ['127.0.0.1'];
    const sandbox = await openSandbox(t, { allow: getAllowEntries(server, '*.example.net'), resolver: resolveName });
    t.equal(await connectAndRead(sandbox, 'A.Example.NET.', server.port), 'hello');
    t.equal(await connectAndRead(sandbox, 'example.net', server.port), 'hello');
    t.strictSame(sandbox.denials, []);
    for (let attempt = 0; attempt < 2; attempt++)
      await t.rejects(sandbox.connect('badexample.net', server.port), { code: 'ENOTFOUND' });
    t.match(sandbox.denials, [{ kind: 'network', target: 'badexample.net', hint: 'allow: ["badexample.net"]' }]);
    t.equal(sandbox.denials.length, 1);
    t.strictSame(resolvedNames, ['a.example.net', 'example.net']);
    t.match(sandbox.events[0], { type: 'connected', target: `a.example.net:${server.port}`, address: '127.0.0.1' });
  },
);

t.test(
  'the DNS server reports no denial for AAAA, PTR or sandbox host name queries, and ignores a malformed query',
  async (t) => {
    const sandbox = await openSandbox(t, { allow: ['api.example.com'] });
    const script = `const dns = require('dns').promises, udp = require('dgram').createSocket('udp4');
    udp.send(Buffer.from('0001010000010000000000 00c00c'.replace(' ', ''), 'hex'), 53, '127.0.0.53', async () => {
      udp.close();
      const queries = [dns.resolve6('api.example.com'), dns.resolve6('x.example.org'), dns.reverse('127.9.9.9'), dns.resolve4('sandbox')];
      console.log((await Promise.allSettled(queries)).map((result) => result.value ?? result.reason.code).join());
    })`;
    t.equal((await sandbox.run('node', '-e', script)).stdout, 'ENODATA,ENOTFOUND,ENOTFOUND,127.0.0.1\n');
    t.match(await lookupAddress(sandbox, 'api.example.com'), /^127\./, 'getent uses AI_ADDRCONFIG');
    t.strictSame(sandbox.denials, []);
  },
);

t.test('the gateway dials only the resolved addresses that are allowed', async (t) => {
  const server = await startHelloServer(t, '127.0.0.2');
  const allow = [`two.example.net:${server.port}`, `127.0.0.2:${server.port}`, `127.0.0.3:${server.port}`];
  const sandbox = await openSandbox(t, { allow, resolver: async () => ['127.0.0.1', '127.0.0.3', '::ffff:127.0.0.2'] });
  t.equal(await connectAndRead(sandbox, 'two.example.net', server.port), 'hello');
  t.match(sandbox.events, [{ address: '127.0.0.2' }]);
});

t.test('the gateway intercepts connections to listed addresses and ranges, and applies network.deny', async (t) => {
  // Every entry is also denied, so that the gateway accepts each connection but opens no outbound connection.
  const entries = ['192.0.2.7:81', '198.51.100.0/24:82', '203.0.113.0/24:*', '[2001:db8::7]:83', '[2001:db8:1::]/48:*'];
  const sandbox = await openSandbox(t, { allow: entries, deny: entries });
  const targets = [['192.0.2.7', 81], ['198.51.100.9', 82], ['203.0.113.5', 4321], ['2001:db8::7', 83], ['2001:db8:1::5', 4322]]; // prettier-ignore
  for (const [host, port] of targets) await connectAndRead(sandbox, host, port).catch(() => {});
  await waitUntil(() => sandbox.denials.length === entries.length);
  t.strictSame(
    sandbox.denials.map(({ rule }) => rule),
    entries.map((entry) => `network.deny: ${entry}`),
  );
  t.equal(sandbox.denials[2].target, '203.0.113.5:4321');
  await t.rejects(sandbox.connect('192.0.2.8', 81), { code: 'ENETUNREACH' });
});

t.test('an address range entry forwards to the dialled address', async (t) => {
  const server = await startHelloServer(t, '127.0.0.5');
  const sandbox = await openSandbox(t, { allow: [`127.0.0.5:${server.port}`, `127.0.0.4/30:${server.port}`] });
  t.equal(await connectAndRead(sandbox, '127.0.0.5', server.port), 'hello');
});

t.test('the gateway keeps at most 256 listeners after 300 name lookups', async (t) => {
  const server = await startHelloServer(t);
  const sandbox = await openSandbox(t, { allow: getAllowEntries(server, '*.example.com') });
  const countListeners = () => process.getActiveResourcesInfo().filter((kind) => kind === 'TCPServerWrap').length;
  const initialCount = countListeners();
  await sandbox.run(
    'node',
    '-e',
    `(async () => { for (let i = 0; i < 300; i++) await dns.promises.resolve4(i + '.example.com') })()`,
  );
  await waitUntil(() => countListeners() - initialCount === 256);
  t.equal(await connectAndRead(sandbox, 'api.example.com', server.port), 'hello');
});

t.test('the gateway forwards bytes unchanged in both directions, and propagates a half-close', async (t) => {
  const server = await startTcpServer(t, (socket) => socket.pipe(socket));
  const sandbox = await openSandbox(t, { allow: getAllowEntries(server) });
  for (const data of [
    Buffer.concat([Buffer.from([0]), randomBytes(24 * 2 ** 20)]),
    Buffer.from('GET key\r\n'),
    Buffer.alloc(0),
  ]) {
    const client = await sandbox.connect('api.example.com', server.port);
    t.equal(computeSha256(Buffer.from(await readAll(client.end(data)), 'latin1')), computeSha256(data));
  }
  await waitUntil(() => sandbox.gateway.usage.connections === 0 && server.openSockets.size === 0);
});

t.test('a client can still send after the server half-closes', async (t) => {
  let serverDataPromise;
  const server = await startTcpServer(t, (socket) => (serverDataPromise = readAll(socket.end('bye'))));
  const sandbox = await openSandbox(t, { allow: getAllowEntries(server) });
  const client = await sandbox.connect('api.example.com', server.port);
  t.equal(await readAll(client), 'bye');
  client.end('late data');
  t.equal(await serverDataPromise, 'late data');
});

t.test('the gateway applies back-pressure while a job does not read, then delivers every byte', async (t) => {
  const data = randomBytes(2 ** 20);
  const CHUNK_COUNT = 96;
  let writtenCount = 0;
  const server = await startTcpServer(t, async (socket) => {
    for (; writtenCount < CHUNK_COUNT; writtenCount++) if (!socket.write(data)) await once(socket, 'drain');
    socket.end();
  });
  const sandbox = await openSandbox(t, { allow: getAllowEntries(server) });
  const client = (await sandbox.connect('api.example.com', server.port)).pause();
  let [previousCount, stalledPollCount] = [0, 0];
  await waitUntil(() => {
    stalledPollCount = writtenCount === previousCount && writtenCount > 0 ? stalledPollCount + 1 : 0;
    previousCount = writtenCount;
    return stalledPollCount > 20;
  });
  t.ok(sandbox.gateway.usage.bytes < (CHUNK_COUNT / 2) * data.length);
  const receivedData = Buffer.concat(await client.toArray());
  t.ok(receivedData.equals(Buffer.concat(Array(CHUNK_COUNT).fill(data))));
});

t.test("the gateway propagates a server's TCP RST, and reports ECONNREFUSED as a failed event", async (t) => {
  const server = await startTcpServer(t, (socket) => socket.once('data', () => socket.resetAndDestroy()));
  const sandbox = await openSandbox(t, { allow: getAllowEntries(server) });
  const client = await sandbox.connect('api.example.com', server.port);
  client.write('\0');
  t.match(await once(client, 'error'), [{ code: 'ECONNRESET' }]);
  server.server.close();
  await connectAndRead(sandbox, 'api.example.com', server.port).catch(() => {});
  await waitUntil(() => sandbox.events.length === 2);
  t.match(sandbox.events[1], { type: 'failed', cause: /ECONNREFUSED/ });
  t.strictSame(sandbox.denials, []);
});

t.test('Gateway.close closes every listener, and every connection still open after drainTimeoutMs', async (t) => {
  const server = await startTcpServer(t, (socket) => socket.pipe(socket));
  const sandbox = await openSandbox(t, { allow: getAllowEntries(server) });
  const client = await sandbox.connect('api.example.com', server.port);
  await waitUntil(() => server.openSockets.size === 1);
  sandbox.gateway.close(0);
  await readAll(client);
  await waitUntil(() => server.openSockets.size === 0);
  await t.rejects(sandbox.connect('127.0.0.1', server.port), { code: 'ECONNREFUSED' });
});
