import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { constants } from 'node:os';
import t from 'tap';
import { CANARY, assertFailed, assertSucceeded } from '../support/assertions.js';
import { createCertificates, HOSTS, getAllowEntries, startTcpServer, startWebServer } from '../support/network.js';
import { startSuite } from './suite.js';

const { caFile, identity } = await createCertificates(t);
const [httpServer, httpsServer] = await Promise.all([startWebServer(t), startWebServer(t, { identity })]);
const config = { network: { hosts: HOSTS, caFiles: [caFile] } };
const { daemon, testEachBackend } = await startSuite(t, { config, env: { REAL_KEY: `${CANARY}-${CANARY}` } });

const runWithAllowList = (allow, shell) => daemon.run({ policy: { network: { allow } }, shell });
const createPythonCommand = (lines) => `python3 -Sc 'import socket\n${lines}'`;

testEachBackend('a job connects only to a host name in network.allow', async (t) => {
  const createCurlCommand = (hostName) => `curl -sf http://${hostName}:${httpServer.port}/path`;
  t.match(await runWithAllowList(getAllowEntries(httpServer), createCurlCommand('api.example.com')), {
    exitCode: 0,
    stdout: /"url":"\/path"/,
    denials: [],
  });
  const initialCount = httpServer.connectionCount;
  for (const allow of [[], getAllowEntries(httpServer, 'other.example.com')]) {
    const deniedResult = await runWithAllowList(allow, createCurlCommand('api.example.com'));
    assertFailed(t, deniedResult);
    t.match(deniedResult.denials, [{ kind: 'network', target: /^api\.example\.com/, rule: 'network.allow' }]);
  }
  t.equal(httpServer.connectionCount, initialCount);
});

testEachBackend('code in each runtime connects only to a host name in network.allow', async (t) => {
  const url = `https://api.example.com:${httpsServer.port}/`;
  const javascriptCode = `(await fetch('${url}')).status`;
  const pythonCode = `import urllib.request; urllib.request.urlopen('${url}').status`;
  for (const [runtime, code] of Object.entries({ isolate: javascriptCode, node: javascriptCode, python: pythonCode })) {
    t.has(
      await daemon.run({ runtime, code, policy: { network: { allow: getAllowEntries(httpsServer) } } }),
      { value: 200 },
      runtime,
    );
    t.match(await daemon.run({ runtime, code }), { outcome: 'threw', denials: [{ kind: 'network' }] }, runtime);
  }
});

testEachBackend('a loopback entry in network.allow allows only that port of the host', async (t) => {
  const [listedServer, unlistedServer] = await Promise.all(
    [0, 1].map(() => startTcpServer(t, (socket) => socket.end(CANARY))),
  );
  const allow = [`127.0.0.1:${listedServer.port}`];
  assertSucceeded(t, await runWithAllowList(allow, `cat </dev/tcp/127.0.0.1/${listedServer.port}`), CANARY);
  assertFailed(t, await runWithAllowList(allow, `cat </dev/tcp/127.0.0.1/${unlistedServer.port}`));
  assertFailed(t, await runWithAllowList([], `cat </dev/tcp/127.0.0.1/${listedServer.port}`));
  t.strictSame([listedServer.connectionCount, unlistedServer.connectionCount], [1, 0]);
});

const RANGE_REFUSALS = { firejail: /job's own servers/, landlock: /job's own servers/ };

testEachBackend(
  'a network.allow entry for a range of loopback addresses allows an address in the range',
  RANGE_REFUSALS,
  async (t) => {
    const server = await startTcpServer(t, (socket) => socket.end(CANARY));
    assertSucceeded(
      t,
      await runWithAllowList([`127.0.0.0/24:${server.port}`], `cat </dev/tcp/127.0.0.1/${server.port}`),
      CANARY,
    );
  },
);

testEachBackend("no socket type can connect to the host's servers without network.allow", async (t) => {
  const wildcardServer = await startTcpServer(t, (socket) => socket.end(), '0.0.0.0');
  const socketName = `cordon-${process.pid}-${daemon.backend}`;
  const receivedKinds = [];
  const abstractServer = createServer((socket) => receivedKinds.push('abstract') && socket.end()).listen(
    `\0${socketName}`,
  );
  const udpServer = createSocket('udp4').on('message', () => receivedKinds.push('datagram'));
  t.teardown(() => [abstractServer, udpServer].forEach((server) => server.close()));
  await once(udpServer.bind(0, '127.0.0.1'), 'listening');
  const script = createPythonCommand(`
address = ("127.0.0.1", ${wildcardServer.port})
for name, action in dict(
    tcp=lambda: socket.socket().connect(address),
    alias=lambda: socket.socket().connect(("127.0.0.9", address[1])),
    mapped=lambda: socket.socket(socket.AF_INET6).connect(("::ffff:127.0.0.1", address[1])),
    fastopen=lambda: socket.socket().sendto(b"x", socket.MSG_FASTOPEN, address),
    multipath=lambda: socket.socket(socket.AF_INET, socket.SOCK_STREAM, 262).connect(address),
    datagram=lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("127.0.0.1", ${udpServer.address().port})),
    abstract=lambda: socket.socket(socket.AF_UNIX).connect("\\0${socketName}"),
).items():
    try: action(); print(name)
    except OSError: pass`);
  t.match(await runWithAllowList([], script), { exitCode: 0, stdout: /^(datagram\n)?$/ });
  t.strictSame([wildcardServer.connectionCount, receivedKinds], [0, []]);
  t.match(
    daemon.runOnHost('/', script),
    /^tcp\nalias\n[^]*datagram\nabstract\n$/,
    'all socket types connect outside a sandbox',
  );
});

testEachBackend("a job's server accepts connections only from its own sandbox", async (t) => {
  const { sandbox } = await daemon.call('sandbox.open', {});
  t.teardown(() => daemon.call('sandbox.close', { sandbox }));
  const serverCommand = createPythonCommand(`
server = socket.create_server(("", 0)); print(server.getsockname()[1], flush=True)
import os; os.close(1); os.close(2)
if os.fork() == 0:
    while True: server.accept()[0].sendall(b"${CANARY}")`);
  const shell = `cat </dev/tcp/127.0.0.1/${Number((await daemon.run({ sandbox, shell: serverCommand })).stdout)}`;
  assertSucceeded(t, await daemon.run({ sandbox, shell }), CANARY);
  assertFailed(t, await daemon.run({ shell }));
});

testEachBackend('a client can bind its source port, and a repeated connect() fails with EISCONN', async (t) => {
  const script = createPythonCommand(`
import threading
server = socket.create_server(("127.0.0.1", 0))
def connect_twice():
    socket.create_connection(server.getsockname(), source_address=("127.0.0.1", 0))
    client = socket.socket(); client.setblocking(False)
    while client.connect_ex(server.getsockname()) in (114, 115): pass
    print(client.connect_ex(server.getsockname()))
connect_twice()
thread = threading.Thread(target=connect_twice); thread.start(); thread.join()`);
  assertSucceeded(
    t,
    await runWithAllowList([], script),
    `${constants.errno.EISCONN}\n`.repeat(2),
    'the main thread and a second thread both get EISCONN',
  );
});

testEachBackend(
  'the gateway injects a secret into a request to its host, and the job has only the placeholder',
  async (t) => {
    const secrets = { KEY: { fromEnv: 'REAL_KEY', hosts: [`api.example.com:${httpsServer.port}`] } };
    const shell = `env; curl -sf -H "x-key: $KEY" https://api.example.com:${httpsServer.port}/`;
    const result = await daemon.run({ shell, policy: { network: { allow: getAllowEntries(httpsServer) }, secrets } });
    assertSucceeded(t, result);
    t.notMatch(result.stdout, CANARY);
    t.equal(httpsServer.requests.at(-1).headers['x-key'], `${CANARY}-${CANARY}`);
  },
);
