import { readdirSync, readFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import t from 'tap';
import { startDaemon } from '../../support/daemon.js';
import {
  createCertificates,
  HOSTS,
  getAllowEntries,
  formatDenials,
  startTcpServer,
  waitUntil,
  startWebServer,
} from '../../support/network.js';
import { readAll } from '../../support/network-namespace.js';

const { caFile, identity } = await createCertificates(t);
const sendRedirect = (request, response) => response.writeHead(302, { location: request.headers['x-to'] }).end();
const routes = { '/large': (_, response) => response.end(Buffer.alloc(2 ** 22)), '/redirect': sendRedirect };
const [server, secondServer, tlsServer] = await Promise.all(
  [{}, {}, { identity }].map((options) => startWebServer(t, { routes, ...options })),
);
const daemon = await startDaemon(t, { config: { network: { hosts: HOSTS, caFiles: [caFile] } } });

const getUrl = (host = 'api.example.com', { port } = server) => `http://${host}:${port}`;
const runShell = (network, shell) => daemon.run({ policy: { network }, shell });
const runNode = (network, code) => daemon.run({ policy: { network }, runtime: 'node', code });
const getCurlCommand = (target) => `curl -s -o /dev/null -w '%{http_code} ' ${target}`;

t.test('run with an empty or absent network.allow makes no connection to the server', async (t) => {
  const script = `${getCurlCommand(getUrl())}; ${getCurlCommand(getUrl('127.0.0.1'))}`;
  t.equal((await runShell({ allow: getAllowEntries(server) }, script)).stdout, '200 200 ');
  const initialCount = server.connectionCount;
  for (const result of [
    await runShell({ allow: [] }, script),
    await daemon.runShell(daemon.createWorkspace(), script),
  ]) {
    t.equal(result.stdout, '000 000 ');
    t.match(result.denials, [{ kind: 'network', target: 'api.example.com', hint: 'allow: ["api.example.com"]' }]);
  }
  t.equal(server.connectionCount, initialCount);
});

t.test('concurrent runs each use their own network.allow', async (t) => {
  const sockets = [];
  const barrierServer = await startTcpServer(
    t,
    (socket) => sockets.push(socket) === 2 && sockets.forEach((peer) => peer.end()),
  );
  const script = `cat < /dev/tcp/127.0.0.1/${barrierServer.port}; ${getCurlCommand(getUrl())}; ${getCurlCommand(getUrl('other.example.com', secondServer))}`;
  const [firstResult, secondResult] = await Promise.all(
    [getAllowEntries(server), getAllowEntries(secondServer, 'other.example.com')].map((allow) =>
      runShell({ allow: [...allow, `127.0.0.1:${barrierServer.port}`] }, script),
    ),
  );
  t.strictSame([firstResult.stdout, formatDenials(firstResult)], ['200 000 ', ['other.example.com network.allow']]);
  t.strictSame([secondResult.stdout, formatDenials(secondResult)], ['000 200 ', ['api.example.com network.allow']]);
});

t.test('run denies an allowed name that resolves to a guarded address, until the hinted entry is added', async (t) => {
  const initialCount = server.connectionCount;
  const allow = [`api.example.com:${server.port}`];
  const deniedResult = await runShell({ allow }, getCurlCommand(getUrl()));
  t.strictSame(formatDenials(deniedResult), [`api.example.com:${server.port} guard: loopback address`]);
  t.equal(server.connectionCount, initialCount);
  const hintedEntries = JSON.parse(/\[.*\]/.exec(deniedResult.denials[0].hint)[0]);
  t.equal((await runShell({ allow: [...allow, ...hintedEntries] }, getCurlCommand(getUrl()))).stdout, '200 ');
});

t.test('network.allow and network.deny match equivalent forms of a host', async (t) => {
  const allow = [`*.EXAMPLE.com.:${server.port}`, `0x7f.1:${server.port}`];
  const hosts = ['API.Example.COM.', '2130706433', '[::ffff:127.0.0.1]', 'OTHER.example.com.'];
  const result = await runShell(
    { allow, deny: ['ｏther.example.com'] },
    hosts.map((host) => getCurlCommand(getUrl(host))).join(';'),
  );
  t.equal(result.stdout, '200 200 200 000 ');
  t.strictSame(formatDenials(result), ['other.example.com network.deny: other.example.com']);
});

t.test('run reports a denial for an unlisted address or port, with the network.allow entry as its hint', async (t) => {
  // The sandbox's namespace has no route to these documentation addresses, so nothing is sent.
  const targets = [`api.example.com:${secondServer.port}`, '192.0.2.1:443', '[2001:db8::1]:22'];
  const result = await runShell(
    { allow: getAllowEntries(server) },
    targets.map((target) => getCurlCommand(`http://${target}`)).join(';'),
  );
  t.equal(result.stdout, '000 000 000 ');
  t.match(
    result.denials,
    targets.map((target) => ({ target, rule: 'network.allow', hint: `allow: ["${target}"]` })),
  );
  t.strictSame(formatDenials(await runShell({}, getCurlCommand('http://192.0.2.1'))), ['192.0.2.1:80 network.allow']);
});

t.test('a localhost entry allows one host port over IPv4 and IPv6', async (t) => {
  const targets = [getUrl('localhost'), getUrl('127.0.0.1'), getUrl('[::1]'), getUrl('localhost', secondServer)];
  const { stdout } = await runShell({ allow: [`localhost:${server.port}`] }, targets.map(getCurlCommand).join(';'));
  t.equal(stdout, '200 200 200 000 ');
});

t.test('an entry with port * allows every port that is not denied', async (t) => {
  const allow = ['api.example.com:*', `127.0.0.1:${server.port}`, `127.0.0.1:${secondServer.port}`];
  const deniedTarget = `api.example.com:${secondServer.port}`;
  const result = await runShell(
    { allow, deny: [deniedTarget] },
    `${getCurlCommand(getUrl())}; ${getCurlCommand(deniedTarget)}`,
  );
  t.strictSame([result.stdout, formatDenials(result)], ['200 000 ', [`${deniedTarget} network.deny: ${deniedTarget}`]]);
});

t.test('a job can listen on a port that network.allow lists for a host name', async (t) => {
  const code = `const server = (await import('node:http')).createServer((_, response) => response.writeHead(201).end());
    await new Promise((resolve) => server.listen(8080, '0.0.0.0', resolve).unref());
    [(await fetch('${getUrl()}')).status, (await fetch('http://localhost:8080')).status]`;
  const { value, denials } = await runNode({ allow: ['api.example.com:8080', ...getAllowEntries(server)] }, code);
  t.strictSame([value, denials], [[200, 201], []]);
});

t.test('run denies a Host header or TLS server name that differs from the dialled name', async (t) => {
  const allow = [...getAllowEntries(server), ...getAllowEntries(tlsServer)];
  const initialCount = server.requests.length + tlsServer.requests.length;
  const result = await runShell(
    { allow },
    `curl -H 'Host: other.example.com' ${getUrl()}; curl --connect-to ::api.example.com: https://other.example.com:${tlsServer.port}`,
  );
  t.strictSame(
    formatDenials(result),
    [server, tlsServer].map(({ port }) => `api.example.com:${port} guard: one name for each connection`),
  );
  t.equal(server.requests.length + tlsServer.requests.length, initialCount);
});

t.test('run completes 200 concurrent requests', async (t) => {
  const code = `const responses = Array.from({ length: 200 }, (_, index) => fetch('${getUrl()}/' + index).then((response) => response.json()));
    new Set((await Promise.all(responses)).map(({ url }) => url)).size`;
  t.match(await runNode({ allow: getAllowEntries(server) }, code), { value: 200, denials: { length: 0 } });
});

t.test('a job without network access connects to its own localhost server, and gets no denial', async (t) => {
  const code = `import socket
has_ipv6 = any(entry[0] == socket.AF_INET6 for entry in socket.getaddrinfo('localhost', 0))
server = socket.create_server(('', 0), family=socket.AF_INET6 if has_ipv6 else socket.AF_INET, dualstack_ipv6=has_ipv6)
for family in (socket.AF_INET, socket.AF_UNSPEC):
    for name in ('localhost', 'app.localhost', socket.gethostname()):
        addresses = socket.getaddrinfo(name, server.getsockname()[1], family, socket.SOCK_STREAM, 0, socket.AI_ADDRCONFIG)
        socket.create_connection(addresses[0][4][:2]).sendall(b'.')
        print(server.accept()[0].recv(1).decode(), end='')`;
  const { stdout, stderr, denials } = await daemon.run({ argv: ['python3', '-c', code] });
  t.strictSame({ stdout, stderr, denials }, { stdout: '......', stderr: '', denials: [] });
});

t.test('the gateway delivers data that a job sends just before it exits', async (t) => {
  const messages = [];
  const sinkServer = await startTcpServer(t, (socket) =>
    readAll(socket).then((text) => (messages.push(text), socket.end())),
  );
  for (const host of ['api.example.com', '127.0.0.1']) {
    for (const byteCount of [1, 2 ** 23]) {
      const script = `exec head -c ${byteCount} /dev/zero > /dev/tcp/${host}/${sinkServer.port}`;
      t.equal((await runShell({ allow: getAllowEntries(sinkServer) }, script)).exitCode, 0);
      await waitUntil(() => messages.length > 0);
      t.equal(messages.pop().length, byteCount);
    }
  }
  await runShell(
    { allow: getAllowEntries(sinkServer) },
    `for _ in {1..100}; do echo > /dev/tcp/127.0.0.1/${sinkServer.port}; done`,
  );
  await waitUntil(() => messages.length === 100);
  t.equal(messages.join(''), '\n'.repeat(100));
});

t.test('the audit log records a connection that a job makes just before it exits', async (t) => {
  const sinkServer = await startTcpServer(t, (socket) => socket.resume().end());
  const { runId } = await runShell(
    { allow: getAllowEntries(sinkServer) },
    `echo > /dev/tcp/127.0.0.1/${sinkServer.port}`,
  );
  const auditDirectory = join(daemon.stateDir, 'audit');
  const readAuditLines = () =>
    readdirSync(auditDirectory).flatMap((name) => readFileSync(join(auditDirectory, name), 'utf8').split('\n'));
  const record = await waitUntil(() =>
    readAuditLines().find((line) => line.includes(runId) && line.includes('"network"')),
  );
  t.match(record, `"127.0.0.1:${sinkServer.port}"`);
});

t.test('env.set overrides the CA bundle variables', async (t) => {
  const policy = { network: { allow: getAllowEntries(tlsServer) }, env: { set: { JAVA_TOOL_OPTIONS: '-Xmx1g' } } };
  const { stdout } = await daemon.run({ policy, shell: 'echo $JAVA_TOOL_OPTIONS $SSL_CERT_FILE' });
  t.equal(stdout, '-Xmx1g /run/cordon/ca-bundle.pem\n');
});

t.test("the gateway closes a job's connections at exit, even if the server keeps them open", async (t) => {
  const streamingServer = await startTcpServer(t, (socket) => {
    const timer = setInterval(() => socket.write('.'), 5);
    socket.on('close', () => clearInterval(timer));
  });
  t.equal(
    (
      await runShell(
        { allow: getAllowEntries(streamingServer) },
        `head -c 1 < /dev/tcp/api.example.com/${streamingServer.port}`,
      )
    ).stdout,
    '.',
  );
  await waitUntil(() => streamingServer.openSockets.size === 0);
});

t.test('run reports a denial when each of network.limits is exceeded', async (t) => {
  const runWithLimits = (limits, script) => runShell({ allow: getAllowEntries(server), limits }, script);
  t.match(await runWithLimits({ requests: 2 }, `curl -s -w '%{stderr}%{http_code} ' ${getUrl()}/[1-3]`), {
    stderr: /^200 200 000 $/,
    denials: [{ rule: 'network.limits.requests', hint: 'requests: 4' }],
  });
  t.match(
    await runWithLimits(
      { bytes: '1MB' },
      `${getCurlCommand(getUrl())}; curl -s -o /dev/null ${getUrl()}/large || echo truncated`,
    ),
    {
      stdout: '200 truncated',
      denials: [{ rule: 'network.limits.bytes', hint: 'bytes: 2MB' }],
    },
  );
  const twoConnectionScript = `exec 3<> /dev/tcp/api.example.com/${server.port}; ${getCurlCommand(getUrl())}`;
  t.equal((await runWithLimits({ connections: 2 }, twoConnectionScript)).stdout, '200 ');
  t.match(await runWithLimits({ connections: 1 }, twoConnectionScript), {
    stdout: '000',
    denials: [{ rule: 'network.limits.connections' }],
  });
});

t.test('each run in a persistent sandbox reports its own denials', async (t) => {
  const { sandbox } = await daemon.call('sandbox.open', { policy: { network: { allow: getAllowEntries(server) } } });
  for (const [host, expectedCount] of [
    ['other', 1],
    ['api', 0],
    ['other', 1],
  ]) {
    // prettier-ignore
    t.equal((await daemon.run({ sandbox, shell: getCurlCommand(getUrl(`${host}.example.com`)) })).denials.length, expectedCount);
  }
  await daemon.call('sandbox.close', { sandbox });
});

t.test('fetch in an isolate applies network.allow to every redirect', async (t) => {
  const policy = { network: { allow: [...getAllowEntries(tlsServer), ...getAllowEntries(server, 'www.example.org')] } };
  const code = `const response = await fetch('https://api.example.com:${tlsServer.port}/redirect', { headers: { 'x-to': input } });
    (await response.json()).url`;
  const fetchWithRedirect = (input) => daemon.run({ policy, code, input });
  t.match(await fetchWithRedirect(`${getUrl('www.example.org')}/end`), { value: '/end', denials: { length: 0 } });
  const initialCount = server.connectionCount + secondServer.connectionCount;
  for (const [location, target] of [
    [getUrl('other.example.com'), 'other.example.com'],
    [getUrl('www.example.org', secondServer), `www.example.org:${secondServer.port}`],
  ]) {
    t.match(await fetchWithRedirect(location), { outcome: 'threw', denials: [{ target, rule: 'network.allow' }] });
  }
  t.match(await fetchWithRedirect(getUrl('127.0.0.1', secondServer)), { outcome: 'threw' });
  t.match(await daemon.run({ code: `await fetch('${getUrl()}')` }), {
    outcome: 'threw',
    denials: [{ target: 'api.example.com' }],
  });
  t.equal(server.connectionCount + secondServer.connectionCount, initialCount);
});

t.test('a job connects to a host Unix socket only if network.sockets lists its path', async (t) => {
  const workspace = daemon.createWorkspace();
  const path = `${workspace}/service.sock`;
  const unixServer = createServer((socket) => socket.end('hi')).listen(path);
  t.teardown(() => unixServer.close());
  const script = `python3 -c "import socket; s = socket.socket(socket.AF_UNIX); s.connect('${path}'); print(s.recv(2).decode())"`;
  t.equal(
    (await daemon.runShell(workspace, script, { policy: { extends: 'workspace', network: { sockets: [path] } } }))
      .stdout,
    'hi\n',
  );
  t.match(await daemon.runShell(workspace, script), { exitCode: 1, stdout: /^$/ });
});
