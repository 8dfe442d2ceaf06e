import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { chownSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { connect, DaemonError, Refusal } from 'cordon';
import { build } from 'esbuild';
import t from 'tap';
import { waitForever, RUN_RESULT, startScriptedDaemon } from '../../support/scripted-daemon.js';

const ROOT = join(import.meta.dirname, '../../..');
const TRUE_JOB = { argv: ['true'] };

async function connectToScriptedDaemon(t, script) {
  const daemon = await startScriptedDaemon(t, script);
  const cordon = await connect({ socket: daemon.socket, autostart: false });
  t.teardown(() => cordon.close());
  return { ...daemon, cordon };
}

t.test('the client imports no package', async (t) => {
  const options = { absWorkingDir: ROOT, bundle: true, platform: 'node', format: 'esm', write: false, metafile: true };
  const { metafile } = await build({ ...options, entryPoints: ['dist/src/client/index.js'] });
  const inputs = Object.keys(metafile.inputs);
  t.ok(inputs.includes('dist/src/client/job.js'));
  t.strictSame(
    inputs.filter((path) => !path.startsWith('dist/src/')),
    [],
  );
});

t.test('an idle client lets its process exit, and a pending call does not', async (t) => {
  const { socket } = await startScriptedDaemon(t);
  const code = `import { connect } from 'cordon';
    const cordon = await connect({ socket: process.argv[1], autostart: false });
    console.log((await cordon.run({ argv: ['true'], onStdout() {} })).outcome);`;
  const { stdout } = await promisify(execFile)(process.execPath, ['--input-type=module', '-e', code, socket], {
    cwd: ROOT,
  });
  t.equal(stdout, 'exited\n');
});

t.test('a refusal rejects with Refusal and its details, and any other error with DaemonError', async (t) => {
  const { cordon } = await connectToScriptedDaemon(t, {
    run: () => Promise.reject({ message: 'no', data: { code: 'FORBIDDEN', rule: 'hide' } }),
    status: () => Promise.reject({ message: 'internal error' }),
  });
  const refusal = await cordon.run(TRUE_JOB).catch((error) => error);
  t.type(refusal, Refusal);
  t.match(refusal, { code: 'FORBIDDEN', message: 'no', details: { rule: 'hide' } });
  const failure = await cordon.status().catch((error) => error);
  t.type(failure, DaemonError);
  t.match(failure, { code: 'DAEMON_FAILED', message: 'internal error' });
});

t.test('a lost connection rejects pending requests without a retry, and the next call reconnects', async (t) => {
  let runCount = 0;
  const { cordon, getRequests } = await connectToScriptedDaemon(t, {
    run(_, { socket }) {
      if (++runCount === 2) socket.destroy();
      return runCount > 2 ? RUN_RESULT : waitForever();
    },
  });
  await Promise.all([1, 2].map(() => t.rejects(cordon.run(TRUE_JOB), { code: 'CONNECTION_LOST' })));
  t.equal(getRequests('run').length, 2);
  t.equal((await cordon.run(TRUE_JOB)).outcome, 'exited');
});

t.test('a request that was not delivered to a closed connection is retried, and runs once', async (t) => {
  const { cordon, getRequests, disconnectPeers } = await connectToScriptedDaemon(t);
  for (const options of [{}, { onStdout() {} }]) {
    disconnectPeers();
    t.equal((await cordon.sandbox('s').run({ ...TRUE_JOB, ...options })).outcome, 'exited');
  }
  t.equal(getRequests('run').length, 2);
});

t.test('close disconnects running jobs and rejects further calls', async (t) => {
  const requestResolvers = Promise.withResolvers();
  const { cordon } = await connectToScriptedDaemon(t, {
    run: (_, { socket }) => (requestResolvers.resolve(socket), waitForever()),
  });
  const pendingRun = cordon.run({ ...TRUE_JOB, onStdout() {} });
  const closePromise = once(await requestResolvers.promise, 'close');
  await cordon[Symbol.asyncDispose]();
  await t.rejects(pendingRun, { message: 'the client was closed' });
  await t.rejects(cordon.status(), { message: 'the client was closed' });
  await closePromise;
});

t.test('connect reports a missing daemon, a protocol mismatch and a non-JSON response', async (t) => {
  const { socket, directory } = await startScriptedDaemon(t, { version: () => ({ protocol: 99, daemon: '9.0.0' }) });
  await t.rejects(connect({ socket }), { code: 'PROTOCOL_MISMATCH', message: /9\.0\.0.*protocol 99.*cordon stop/ });
  await t.rejects(connect({ socket: join(directory, 'absent'), autostart: false }), { code: 'NO_DAEMON' });
  const httpServer = await startScriptedDaemon(t, { version: (_, peer) => peer.socket.write('HTTP/1.1 400\n') });
  await t.rejects(connect({ socket: httpServer.socket }), { code: 'DAEMON_FAILED', message: /cannot parse/ });
});

t.test("connect sends nothing to another user's socket", async (t) => {
  const { socket, getRequests } = await startScriptedDaemon(t);
  (await connect({ socket })).close();
  // Only root can chown the socket. Other users mock geteuid instead.
  if (process.geteuid() === 0) chownSync(socket, 12345, 12345);
  else t.capture(process, 'geteuid', () => statSync(socket).uid + 1);
  await t.rejects(connect({ socket }), { code: 'UNTRUSTED_SOCKET' });
  t.equal(getRequests('version').length, 1);
});

t.test('an oversized request is refused before it is sent, and the connection stays usable', async (t) => {
  const { cordon, getRequests } = await connectToScriptedDaemon(t);
  await t.rejects(cordon.eval(' '.repeat(2 ** 25)), { code: 'TOO_LARGE' });
  await cordon.eval('1');
  t.strictSame(
    getRequests('run').map(({ code }) => code),
    ['1'],
  );
});

t.test('caller.env has only the variables that the policy passes, and a sandbox job has no caller', async (t) => {
  const { cordon, getRequests } = await connectToScriptedDaemon(t, { 'sandbox.open': () => ({ sandbox: 's' }) });
  Object.assign(process.env, { PASSED_VARIABLE: '1', OMITTED_VARIABLE: '2' });
  const originalUmask = process.umask(0o027);
  t.teardown(() => process.umask(originalUmask));
  await cordon.run(TRUE_JOB);
  await (await cordon.open()).run(TRUE_JOB);
  const caller = { path: process.env.PATH, env: { PASSED_VARIABLE: '1' }, umask: 0o027 };
  t.strictSame(getRequests('run'), [
    { ...TRUE_JOB, caller },
    { ...TRUE_JOB, sandbox: 's' },
  ]);
  t.strictSame(getRequests('sandbox.open'), [{ caller }]);
});

t.test('policy.passes is not cached for a policy file', async (t) => {
  const { cordon, getRequests } = await connectToScriptedDaemon(t);
  const options = { ...TRUE_JOB, policy: { extends: '/etc/policy.yaml' } };
  await cordon.run(options);
  await cordon.run(options);
  t.equal(getRequests('policy.passes').length, 2);
});
