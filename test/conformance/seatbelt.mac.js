// Requires macOS, so `npm test` does not run it by default. See docs/macos.md.
import { once } from 'node:events';
import { existsSync, readdirSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import t from 'tap';
import { CANARY, assertFailed, assertSucceeded, withFiles } from '../support/assertions.js';
import { startDaemon, waitUntil } from '../support/daemon.js';

const daemon = await startDaemon(t);
const openSandbox = async (workspace) => (await daemon.call('sandbox.open', { workspace })).sandbox;
/** Forks an orphan in a new session, and prints its pid. */
const DAEMONIZE_COMMAND = `perl -MPOSIX -e 'fork and exit; setsid; $| = 1; print "$$\\n"; open STDOUT, ">/dev/null"; sleep 120' | head -n 1`;

function isProcessAlive(pid) {
  try {
    return process.kill(Number(pid), 0);
  } catch {
    return false;
  }
}

t.test('run executes a shell command and code in every runtime under seatbelt', async (t) => {
  const shell = 'cat; echo error >&2; echo a >"$TMPDIR/a" && cat "$TMPDIR/a"; exit 3';
  const expected = { backend: 'seatbelt', exitCode: 3, stdout: 'in\na\n', stderr: 'error\n' };
  t.has(await daemon.run({ shell, stdin: 'in\n' }), expected);
  t.has(await daemon.run({ argv: ['no-such-program'] }), { exitCode: 127 });
  for (const runtime of ['isolate', 'node', 'python'])
    t.has(await daemon.run({ runtime, code: '6 * 7' }), { value: 42 });
});

t.test('a secret is hidden through every path and link', async (t) => {
  const scripts = ['cat .ENV', 'cat alias', 'ln .env a && cat a', 'cp -c .env a && cat a', 'mv sub a && cat a/.env'];
  for (const script of scripts) {
    const workspace = daemon.createWorkspace({ '.env': CANARY, 'sub/.env': CANARY });
    daemon.runOnHost(workspace, 'ln -s .env alias');
    assertFailed(t, await daemon.runShell(workspace, script), script);
    assertSucceeded(t, await daemon.runShell(workspace, script, withFiles({ hide: ['!.env'] })), CANARY, script);
  }
  const workspace = daemon.createWorkspace({ '.env': CANARY });
  for (const script of ['cat "/System/Volumes/Data$PWD/.env"', 'cat /.vol/$(stat -f %d/%i .env)']) {
    t.equal(daemon.runOnHost(workspace, script), CANARY);
    assertFailed(t, await daemon.runShell(workspace, script), script);
  }
});

t.test('a job cannot modify a read-only workspace', async (t) => {
  for (const script of ['echo >a', 'echo >b', 'rm a', 'chmod +x a', 'touch a', 'xattr -w x y a', 'ln a "$TMPDIR"']) {
    const workspace = daemon.createWorkspace({ a: '' });
    assertFailed(t, await daemon.runShell(workspace, script, { policy: 'read-only' }), script);
    assertSucceeded(t, await daemon.runShell(workspace, script), '', script);
  }
});

t.test("a job cannot access the host's sockets or processes", async (t) => {
  const workspace = daemon.createWorkspace();
  const path = join(workspace, 'host.sock');
  const servers = [[path], [0, '127.0.0.1']].map((address) =>
    createServer((_, response) => response.end(CANARY)).listen(...address),
  );
  t.teardown(() => servers.forEach((server) => server.close()));
  await Promise.all(servers.map((server) => once(server, 'listening')));
  const createConnectCommand = (socket) => `curl -fsS --noproxy '*' --unix-socket ${socket} http://example.com/`;
  const withSocketGrant = (socket) => ({ policy: { extends: 'workspace', network: { sockets: [socket] } } });
  assertSucceeded(t, await daemon.runShell(workspace, createConnectCommand(path), withSocketGrant(path)), CANARY);
  assertFailed(t, await daemon.runShell(workspace, createConnectCommand(path)));
  const createSocketCommand = (statement) => `python3 -Sc 'from socket import *; ${statement}'`;
  for (const script of [
    createSocketCommand(`socket(AF_UNIX).connect("${daemon.socket}")`),
    createSocketCommand(`socket().connect(("127.0.0.1", ${servers[1].address().port}))`),
    createSocketCommand('socket().bind(("127.0.0.1", 0))'),
    `kill -0 ${process.pid}`,
  ]) {
    daemon.runOnHost(workspace, script);
    assertFailed(t, await daemon.runShell(workspace, script, withSocketGrant(daemon.socket)), script);
  }
});

t.test('run with pty gives the job its own terminal of the requested size', async (t) => {
  const { stdout } = await daemon.run({ shell: 'stty size </dev/tty', pty: { cols: 91, rows: 17 } });
  t.equal(stdout, '17 91\r\n');
});

t.test('a daemonized process is killed with its job, and those of other jobs keep running', async (t) => {
  const sandbox = await openSandbox(daemon.createWorkspace());
  const persistentResult = await daemon.run({ sandbox, shell: DAEMONIZE_COMMAND });
  const finishedResult = await daemon.run({ shell: DAEMONIZE_COMMAND });
  const timedOutResult = await daemon.run({
    sandbox,
    shell: `${DAEMONIZE_COMMAND}; sleep 120`,
    limits: { wallTime: 3000 },
  });
  t.equal(timedOutResult.outcome, 'wallTime');
  for (const { stdout } of [finishedResult, timedOutResult]) {
    t.match(stdout, /^\d+\n$/);
    await waitUntil(() => !isProcessAlive(stdout));
  }
  t.ok(isProcessAlive(persistentResult.stdout));
  await daemon.call('sandbox.close', { sandbox });
  await waitUntil(() => !isProcessAlive(persistentResult.stdout));
});

t.test('limits.memory and limits.cpuTime apply to an orphaned process', async (t) => {
  const runOrphan = (code, limits) => daemon.run({ shell: `(perl -e '${code}' &); sleep 60`, limits });
  t.has(await runOrphan('$a = "x" x (400 << 20); sleep 60', { memory: '100MB' }), { outcome: 'memory' });
  t.has(await runOrphan('1 while 1', { cpuTime: 300 }), { outcome: 'cpuTime' });
});

t.test('the proxy forwards only the connections that the policy allows', async (t) => {
  const server = createServer((_, response) => response.end('hello')).listen(0, '127.0.0.1');
  t.teardown(() => server.close());
  await once(server, 'listening');
  const target = `127.0.0.1:${server.address().port}`;
  const shell = `curl -fsS http://${target}/`;
  t.has(await daemon.run({ shell, policy: { network: { allow: [target] } } }), { stdout: 'hello' });
  t.match(await daemon.run({ shell }), { stdout: /^$/, denials: [{ kind: 'network', target }] });
});

t.test("the proxy's port is not allowed on ::1, where another program may listen", async (t) => {
  const { sandbox } = await daemon.call('sandbox.open', { policy: { network: { allow: ['example.com'] } } });
  const { port } = new URL((await daemon.run({ sandbox, shell: 'printf %s "$HTTPS_PROXY"' })).stdout);
  const server = createServer((_, response) => response.end(CANARY)).listen(port, '::1');
  t.teardown(() => server.close());
  await once(server, 'listening');
  const createConnectCommand = (host) => `python3 -Sc 'import socket; socket.create_connection(("${host}", ${port}))'`;
  daemon.runOnHost('/', createConnectCommand('::1'));
  t.has(await daemon.run({ sandbox, shell: createConnectCommand('127.0.0.1') }), { exitCode: 0 });
  assertFailed(t, await daemon.run({ sandbox, shell: createConnectCommand('::1') }));
});

t.test("a protected file that a job creates is quarantined, and the user's file is preserved", async (t) => {
  const workspace = daemon.createWorkspace({ '.envrc': 'old\n' });
  const pendingRun = daemon.runShell(workspace, 'echo x >.MCP.json; until [ -e go ]; do sleep 0.05; done');
  await waitUntil(() => existsSync(join(workspace, '.MCP.json')));
  writeFileSync(join(workspace, 'temp'), 'new\n');
  renameSync(join(workspace, 'temp'), join(workspace, '.envrc'));
  writeFileSync(join(workspace, 'go'), '');
  t.equal((await pendingRun).denials.length, 1);
  t.strictSame(readdirSync(workspace).sort(), ['.envrc', 'go']);
  t.equal(readFileSync(join(workspace, '.envrc'), 'utf8'), 'new\n');
});

t.test('features that macOS lacks are refused as UNENFORCEABLE', async (t) => {
  const workspace = daemon.createWorkspace({ a: '' });
  const expectedError = { code: 'UNENFORCEABLE' };
  await t.rejects(daemon.call('sandbox.open', { workspace, writes: 'staged' }), expectedError);
  await t.rejects(daemon.run({ shell: 'true', policy: { network: { expose: [3000] } } }), expectedError);
  const sandbox = await openSandbox(workspace);
  await t.rejects(daemon.call('files.read', { sandbox, path: 'a' }), expectedError);
  await daemon.run({ sandbox, shell: DAEMONIZE_COMMAND });
  writeFileSync(join(workspace, '.env'), 'canary');
  await t.rejects(daemon.run({ sandbox, shell: 'true' }), { ...expectedError, message: /\.env.*running already/ });
});

t.test('a secret file that is created between two commands is hidden from the second command', async (t) => {
  const workspace = daemon.createWorkspace({ a: 'canary' });
  const sandbox = await openSandbox(workspace);
  t.has(await daemon.run({ sandbox, shell: 'cat a' }), { stdout: 'canary' });
  renameSync(join(workspace, 'a'), join(workspace, '.env'));
  t.has(await daemon.run({ sandbox, shell: 'cat .env' }), { exitCode: 1, stdout: '' });
});

t.test(
  'SIGKILL of the daemon terminates every process, and the next daemon removes its scratch directories',
  async (t) => {
    const sandbox = await openSandbox(daemon.createWorkspace());
    const { stdout } = await daemon.run({
      sandbox,
      shell: `mkdir -p ~/a/b; chmod 0 ~/a; echo ~; ${DAEMONIZE_COMMAND}`,
    });
    const [home, pid] = stdout.split('\n');
    t.ok(isProcessAlive(pid) && existsSync(home));
    await daemon.stop('SIGKILL');
    await waitUntil(() => !isProcessAlive(pid));
    await daemon.start();
    await waitUntil(() => !existsSync(home));
  },
);
