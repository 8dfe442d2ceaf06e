import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import t from 'tap';
import { isRoot, startDaemon } from '../../support/daemon.js';
import { readAuditRecords } from '../../support/daemon-fixtures.js';
import { readAll } from '../../support/network-namespace.js';
import { openSandbox, captureRefusal } from '../../support/persistent-sandbox.js';

const daemon = await startDaemon(t);
const policy = { extends: 'workspace', network: { expose: [8000, 8001] } };

/** A server that reads until EOF, then responds with its `name` argument followed by the input. */
const ECHO_SERVER_SOURCE = `import socket, sys
host, name = sys.argv[1:]
server = socket.create_server((host, 8000), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
open("/tmp/ready", "w")
while True:
    with server.accept()[0] as client:
        client.sendall(name.encode() + client.makefile("rb").read())`;

async function startServer(name, host = '127.0.0.1') {
  const sandbox = await openSandbox(daemon, { 'server.py': ECHO_SERVER_SOURCE }, { policy });
  await sandbox.startProcess(`python3 server.py ${host} ${name}`);
  await sandbox.waitForFile('/tmp/ready');
  return { ...sandbox, exposedPort: await sandbox.call('ports.expose', { port: 8000 }) };
}

const sendRequest = async ({ host, hostPort }, data = '') =>
  Buffer.concat(await connect(hostPort, host).end(data).toArray());

t.test("ports.expose forwards bytes unchanged from the host's loopback to each sandbox's server", async (t) => {
  const [serverA, serverB] = await Promise.all([startServer('a'), startServer('b', '::1')]);
  t.equal(serverA.exposedPort.host, '127.0.0.1');
  const bytes = randomBytes(4_000_000);
  t.ok((await sendRequest(serverA.exposedPort, bytes)).subarray(1).equals(bytes));
  const responses = await Promise.all(
    Array.from({ length: 20 }, (_, index) => sendRequest([serverA, serverB][index % 2].exposedPort)),
  );
  t.equal(responses.join(''), 'ab'.repeat(10));
  t.strictSame(await serverA.call('ports.expose', { port: 8000 }), serverA.exposedPort);
  const { sandboxes } = await daemon.call('sandbox.list', {});
  t.strictSame(sandboxes.find(({ sandbox }) => sandbox === serverA.id).ports, [serverA.exposedPort]);
});

t.test('ports.close and sandbox.close close open connections and refuse new ones', async (t) => {
  for (const [method, params] of [['ports.close', { port: 8000 }], ['sandbox.close']]) {
    const { call, exposedPort } = await startServer('a');
    const client = connect(exposedPort.hostPort, exposedPort.host).on('error', () => undefined);
    const closePromise = new Promise((resolve) => client.resume().on('close', resolve));
    await once(client, 'connect');
    await call(method, params);
    await closePromise;
    await t.rejects(sendRequest(exposedPort), { code: 'ECONNREFUSED' });
  }
});

t.test('ports.expose requires a grant and a free hostPort, and resets a connection if no server listens', async (t) => {
  const { call } = await openSandbox(daemon, {}, { policy });
  const conflictingServer = createServer().listen(0, '127.0.0.1');
  await once(conflictingServer, 'listening');
  t.has(await captureRefusal(call('ports.expose', { port: 8000, hostPort: conflictingServer.address().port })), {
    code: 'BUSY',
  });
  conflictingServer.close();
  await t.rejects(sendRequest(await call('ports.expose', { port: 8000 })));
  t.has(await captureRefusal(call('ports.expose', { port: 8002 })), { code: 'FORBIDDEN', rule: 'network.expose' });
  t.has(await captureRefusal(call('ports.close', { port: 8001 })), { code: 'NOT_FOUND' });
  t.has(await captureRefusal((await openSandbox(daemon)).call('ports.expose', { port: 8000 })), { code: 'FORBIDDEN' });
});

const readPortRecords = (sandbox, type) => readAuditRecords(daemon, { sandbox, type: `port.${type}` });

t.test('ports.expose forwards a request for localhost, refuses another Host, and records both', async (t) => {
  const { id, exposedPort } = await startServer('a');
  const formatRequest = (host) => `GET / HTTP/1.1\r\nHost: ${host}\r\n\r\n`;
  t.equal(String(await sendRequest(exposedPort, formatRequest('localhost'))), `a${formatRequest('localhost')}`);
  t.match(String(await sendRequest(exposedPort, formatRequest('example.com'))), /^HTTP\/1.1 403[^]*Host is localhost/);
  const expected = { principal: 'owner', port: 8000, uid: process.getuid() };
  t.match(await readPortRecords(id, 'connection'), [expected, expected]);
  t.match(await readPortRecords(id, 'refusal'), [{ ...expected, reason: 'host', host: 'example.com' }]);
});

t.test('ports.expose supports a server that sends first, and counts connections beyond the record limit', async (t) => {
  const serverSource = `import socket
server = socket.create_server(("127.0.0.1", 8000))
open("/tmp/ready", "w")
while True:
    with server.accept()[0] as client:
        client.sendall(b"220 ready")`;
  const { id, call, startProcess, waitForFile } = await openSandbox(daemon, { 'server.py': serverSource }, { policy });
  await startProcess('python3 server.py');
  await waitForFile('/tmp/ready');
  const { hostPort, host } = await call('ports.expose', { port: 8000 });
  const banners = new Set();
  for (let index = 0; index < 230; index++) banners.add(await readAll(connect(hostPort, host)));
  t.strictSame([...banners], ['220 ready']);
  await call('sandbox.close');
  // A slow run has several summaries, because they are also flushed on a timer.
  const summaries = await readPortRecords(id, 'suppressed');
  const suppressedCount = summaries.reduce((sum, { count }) => sum + count, 0);
  t.strictSame([...new Set(summaries.map(({ kind }) => kind))], ['admitted']);
  t.equal(suppressedCount + (await readPortRecords(id, 'connection')).length, 230);
});

// Only root can create a socket as another user.
if (isRoot) {
  t.test('ports.expose resets and records a connection from another uid', async (t) => {
    const { id, exposedPort } = await startServer('a');
    const runClient = (uid, host) => {
      const script = `exec 3<>/dev/tcp/${host}/${exposedPort.hostPort} && read -t 20 <&3`;
      return once(spawn('/bin/bash', ['-c', script], { uid, cwd: '/', stdio: 'ignore' }), 'exit');
    };
    t.equal(String(await sendRequest(exposedPort)), 'a');
    for (const host of ['127.0.0.1', '::ffff:127.0.0.1']) t.strictSame(await runClient(61001, host), [1, null]);
    const expected = { port: 8000, reason: 'uid', uid: 61001 };
    t.match(await readPortRecords(id, 'refusal'), [expected, expected]);
    t.equal((await readPortRecords(id, 'connection')).length, 1);
  });
}
