// The daemon's host is a network namespace with one private interface and its own /etc/hosts.
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import t from 'tap';
import { assertSucceeded } from '../support/assertions.js';
import { createEnterArgv, createNamespaceWrapper } from '../support/network-namespace.js';
import { BACKENDS, startSuite } from './suite.js';

const etcDirectory = t.testdir({
  hosts: `127.0.0.1 localhost app.test # a comment
127.0.1.1 ${hostname()}.example.com ${hostname()}
192.0.2.7 private.example.com
::1 localhost ip6-localhost
`,
  'host.conf': 'multi on\n',
});
const wrapper = createNamespaceWrapper(`ip link add private0 type veth peer private1; ip link set private0 up
ip address add 192.0.2.1/24 dev private0; ip address add 2001:db8::1/64 dev private0 nodad
for name in hosts host.conf; do mount --bind '${etcDirectory}'/$name /etc/$name; done`);
const { daemon, testEachBackend } = await startSuite(t, { wrapper });

const createArgv = (file, ...args) => [
  'python3',
  '-Sc',
  readFileSync(join(import.meta.dirname, file), 'utf8'),
  ...args,
];

function runOnHost(argv) {
  const [program, ...args] = createEnterArgv(daemon, argv);
  return execFileSync(program, args, { env: daemon.env, encoding: 'utf8' });
}

for (const [name, title] of Object.entries({
  send_datagrams: "UDP between a job's sockets behaves as on the host",
  bind_both_families: 'IPv4, IPv6-only and dual-stack servers behave as on the host',
  reuse_client_port: 'closing a UDP client releases its port',
  read_netlink_response: 'a netlink response can be read without blocking',
  check_unix_socket_names: 'getsockname() and getpeername() return the path that a job bound',
  resolve_names: 'getaddrinfo() and gethostbyaddr() return what they do on the host for loopback names',
})) {
  const argv = createArgv('loopback.py', name);
  const expectedOutput = runOnHost(argv);
  testEachBackend(title, async (t) => t.has(await daemon.run({ argv }), { stdout: expectedOutput, stderr: '' }));
}

testEachBackend("the host's other names are unknown, and absent from /etc/hosts", async (t) => {
  t.match(runOnHost(['getent', 'hosts', 'private.example.com']), /192\.0\.2\.7/);
  const shell = `cat /etc/hosts; getent hosts 192.0.2.7; python3 -Sc 'import socket; socket.getaddrinfo("private.example.com", 80)'`;
  const { stdout, stderr } = await daemon.run({ shell });
  t.match(stdout, /^127\.0\.0\.1 localhost app\.test\n/);
  t.notMatch(stdout, /private|192\.0/);
  t.match(stderr, /Name or service not known/);
});

testEachBackend("curl reaches a job's server by a loopback alias and by the host name", async (t) => {
  const code = `const server = require('http').createServer((_, response) => response.end('ok '));
server.listen(0, () => {
  const urls = ['app.test', 'app.localhost', '${hostname()}'].map((name) => name + ':' + server.address().port);
  require('child_process').spawn('curl', ['-sS', ...urls], { stdio: 'inherit' }).on('exit', process.exit);
});`;
  assertSucceeded(t, await daemon.run({ argv: ['node', '-e', code] }), 'ok ok ok ');
});

// firejail's loopback interface has only 127.0.0.1 and ::1, as on a host that is offline.
for (const backend of BACKENDS.filter((name) => name !== 'firejail')) {
  t.test(`${backend}: getaddrinfo() with AI_ADDRCONFIG accepts either address family`, async (t) => {
    const argv = createArgv('loopback.py', 'resolve_each_family');
    assertSucceeded(t, await daemon.run({ backend, argv }), runOnHost(argv));
  });
}

testEachBackend('a job lists only the loopback interface', async (t) => {
  const argv = createArgv('loopback.py', 'list_interfaces');
  t.match(runOnHost(argv), /'private0'.*b'private0'/);
  assertSucceeded(t, await daemon.run({ argv }), "['lo'] [b'lo'] 1 lo\n127.0.0.1 ENODEV\n");
  const { stdout } = await daemon.run({
    shell: 'ip address && ip link show lo && ip route && ip neighbour && cat /proc/net/if_inet6',
  });
  t.match(stdout, /^1: lo: <LOOPBACK,UP,LOWER_UP> mtu 65536[^]*inet 127\.0\.0\.1\/8[^]*inet6 ::1\/128[^]*\n1: lo/);
  t.match(stdout, /^0{31}1 01 80 10 80 +lo$/m);
  t.notMatch(stdout, /private|192\.0/);
  const code = 'Object.keys(process.getBuiltinModule("os").networkInterfaces())';
  t.has(await daemon.run({ runtime: 'node', code }), { value: ['lo'] });
});

testEachBackend("no datagram or connection reaches the host's sockets, even if the job races", async (t) => {
  const [program, ...args] = createEnterArgv(daemon, createArgv('loopback-escape.py', 'serve_sockets'));
  const server = spawn(program, args, { env: daemon.env, stdio: ['pipe', 'pipe', 'inherit'] });
  const lines = createInterface(server.stdout)[Symbol.asyncIterator]();
  const listReachedHosts = async () => (server.stdin.write('\n'), (await lines.next()).value);
  await lines.next();
  const argv = createArgv('loopback-escape.py', 'send_probes');
  t.has(await daemon.run({ argv }), { exitCode: 0, stdout: '', stderr: '' });
  t.equal(await listReachedHosts(), '[]');
  t.equal(runOnHost(argv), 'joined a multicast group\n');
  t.equal(await listReachedHosts(), "['0.0.0.0', '127.0.0.1', '192.0.2.1', '::', '::1']");
  server.stdin.end();
  await lines.next();
});

testEachBackend('a pending connection does not reach a server that the host starts later', async (t) => {
  const { sandbox } = await daemon.call('sandbox.open', {});
  t.teardown(() => daemon.call('sandbox.close', { sandbox }));
  assertSucceeded(t, await daemon.run({ sandbox, argv: createArgv('loopback-escape.py', 'leave_connection_pending') }));
  const [program, ...args] = createEnterArgv(daemon, createArgv('loopback-escape.py', 'listen_on_wildcard'));
  const hostServer = spawn(program, args, { env: daemon.env, stdio: ['pipe', 'pipe', 'inherit'] });
  await once(hostServer.stdout, 'data');
  assertSucceeded(t, await daemon.run({ sandbox, shell: 'cat ~/result' }), 'ECONNREFUSED');
  hostServer.stdin.end();
  await once(hostServer, 'exit');
});

testEachBackend('a connected UDP client gets replies from a port that the host has on 127.0.0.1', async (t) => {
  const [program, ...args] = createEnterArgv(daemon, createArgv('loopback-escape.py', 'serve_sockets'));
  const hostServer = spawn(program, args, { env: daemon.env, stdio: ['pipe', 'pipe', 'inherit'] });
  await once(hostServer.stdout, 'data');
  assertSucceeded(t, await daemon.run({ argv: createArgv('loopback-escape.py', 'echo_datagram') }), 'echo\n');
  hostServer.stdin.end();
  await once(hostServer, 'exit');
});

testEachBackend("a job's wildcard UDP socket receives only from its own sandbox", async (t) => {
  const { sandbox } = await daemon.call('sandbox.open', {});
  t.teardown(() => daemon.call('sandbox.close', { sandbox }));
  assertSucceeded(t, await daemon.run({ sandbox, argv: createArgv('loopback-escape.py', 'receive_datagram') }));
  const createSendArgv = (text) => createArgv('loopback-escape.py', 'send_text', text);
  runOnHost(createSendArgv('host'));
  assertSucceeded(t, await daemon.run({ argv: createSendArgv('other sandbox') }));
  assertSucceeded(t, await daemon.run({ sandbox, argv: createSendArgv('own sandbox') }));
  assertSucceeded(t, await daemon.run({ sandbox, shell: 'cat ~/received' }), 'own sandbox');
});
