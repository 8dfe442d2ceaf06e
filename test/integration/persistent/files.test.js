import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { connect } from 'cordon';
import t from 'tap';
import { connectClient, startDaemon, waitUntil } from '../../support/daemon.js';
import { openSandbox, openStagedSandbox, captureRefusal } from '../../support/persistent-sandbox.js';

const daemon = await startDaemon(t, { home: { '.ssh/key': 'canary', 'notes.txt': 'canary' } });
const cordon = await connect({ socket: daemon.socket, autostart: false });
const toBase64 = (text) => Buffer.from(text).toString('base64');

for (const writes of ['live', 'staged']) {
  t.test(`files.read, write, list, stat and remove match a job's view (${writes})`, async (t) => {
    const { id, getOutput, runOnHost } = await openSandbox(daemon, { 'old/a': 'abcdef', run: '' }, { writes });
    const { files } = cordon.sandbox(id);
    t.equal(await files.readText('old/a', { offset: 1, length: 3 }), 'bcd');
    t.equal(await files.readText('old/a', { offset: 99 }), '');
    await getOutput('chmod 750 run; ln -s old/a link');
    await files.write('run', 'mode retained');
    await files.write('link', 'target');
    await files.write('new/deep/é \n', Uint8Array.of(0, 255), { mode: 0o600 });
    await files.write('~/note', 'home');
    t.equal(
      await getOutput('stat -c %a run new/deep/*; od -An -tx1 new/deep/*; cat old/a ~/note'),
      '750\n600\n 00 ff\ntargethome',
    );
    t.strictSame(
      (await files.list()).map(({ name, type }) => `${type} ${name}`),
      ['symlink link', 'directory new', 'directory old', 'file run'],
    );
    t.has(await files.stat('run'), { name: 'run', type: 'file', size: 13, mode: 0o750 });
    await files.remove('link');
    await t.rejects(files.remove('old'), { code: 'INVALID_REQUEST', message: /not empty/ });
    await getOutput(String.raw`ln -s ../new old/link; mkdir old/$'\xff'; touch old/$'\xff/\xfe'`);
    await files.remove('old', { recursive: true });
    t.equal(await getOutput('ls -A . new'), '.:\nnew\nrun\n\nnew:\ndeep\n');
    t.equal(runOnHost('ls -A'), writes === 'live' ? 'new\nrun\n' : 'old\nrun\n');
  });

  t.test(`files.* refuse a hidden, protected or ungranted path, also through symlinks (${writes})`, async (t) => {
    const outsideDirectory = daemon.createWorkspace({ secret: 'canary' });
    const files = { '.env': 'canary', 'sub/.exrc': 'canary', 'sub/plain': 'plain' };
    const { call, getOutput, runOnHost } = await openSandbox(daemon, files, { writes });
    await getOutput(
      `ln -s .env to-hidden; ln -s sub/.exrc to-protected; ln -s ${outsideDirectory} to-outside; ln -s sub/plain to-plain`,
    );
    await call('files.write', { path: 'to-plain', data: 'granted' });
    t.has(await call('files.read', { path: 'to-plain' }), { data: 'granted' });
    t.has(await call('files.read', { path: 'to-protected' }), { data: 'canary' });
    const outsidePaths = [
      `${outsideDirectory}/secret`,
      'to-outside/secret',
      `../${outsideDirectory.split('/').at(-1)}/secret`,
    ];
    const cases = [
      ['files.read', ['.env', 'to-hidden', 'sub/../.env', '~/.ssh/key'], /hide|filesystem\.read/],
      ['files.read', [...outsidePaths, '~/notes.txt', daemon.configFile], /filesystem\.read/],
      ['files.read', ['/proc/self/environ', '/proc/1/root/etc/passwd', '/dev/fd/3'], /./],
      ['files.list', [outsideDirectory, 'to-outside'], /filesystem\.read/],
      ['files.write', ['.env', 'to-hidden'], /hide/],
      ['files.write', ['sub/.exrc', 'to-protected', '.mcp.json', '.claude/new/file'], /protect/],
      ['files.write', [...outsidePaths, '/usr/new', '/etc/new/file'], /filesystem\.write/],
      ['files.remove', ['.env', 'sub/.exrc', 'sub'], /hide|protect/],
    ];
    const extraParams = { 'files.write': { data: 'changed' }, 'files.remove': { recursive: true } };
    for (const [method, paths, rule] of cases) {
      for (const path of paths)
        t.match(
          await captureRefusal(call(method, { path, ...extraParams[method] })),
          { code: 'FORBIDDEN', rule },
          `${method} ${path}`,
        );
    }
    t.equal(runOnHost(`cat .env sub/.exrc ${outsideDirectory}/secret; ls sub`), 'canarycanarycanaryplain\n');
  });
}

t.test('files.* refuse a missing path or an invalid file type, with the path in the message', async (t) => {
  const { call, getOutput } = await openSandbox(daemon, { 'directory/text': 'é' });
  await getOutput('mkfifo pipe; ln -s loop loop; truncate -s 17M /tmp/large');
  const cases = {
    NOT_FOUND: [
      ...['absent', 'absent/child', '/tmp/absent', 'directory/text/child'].map((path) => ['read', path]),
      ...['stat', 'list', 'remove', 'download'].map((method) => [method, 'absent']),
    ],
    INVALID_REQUEST: [
      ...['directory', 'pipe', 'loop', '/dev/zero'].map((path) => ['read', path]),
      ...['directory', 'pipe', 'new-directory/'].map((path) => ['write', path, { data: '' }]),
      ['list', 'directory/text'],
      ['read', 'directory/text', { length: 1 }],
    ],
    TOO_LARGE: [['read', '/tmp/large']],
    FORBIDDEN: ['.', '/tmp'].map((path) => ['remove', path, { recursive: true }]),
  };
  for (const [code, requests] of Object.entries(cases)) {
    for (const [method, path, params] of requests)
      t.match(
        await captureRefusal(call(`files.${method}`, { path, ...params })),
        { code, message: path },
        `${method} ${path}`,
      );
  }
});

t.test('files.upload and files.download transfer a binary larger than limits.output unchanged', async (t) => {
  const { id, workspace } = await openSandbox(daemon, {}, { limits: { output: 100 } });
  const { files } = cordon.sandbox(id);
  const bytes = randomBytes(40 * 2 ** 20 + 1);
  await files.upload('large', bytes);
  t.ok(readFileSync(join(workspace, 'large')).equals(bytes));
  t.ok(Buffer.concat(await files.download('large').toArray()).equals(bytes));
});

t.test('files.upload replaces the file only on commit, and leaves no temporary file after a failure', async (t) => {
  const { id, workspace, call, getOutput } = await openSandbox(daemon, { file: 'old' }, { limits: { disk: '1MB' } });
  const startUpload = async (client) => {
    const { transfer } = await client.call('files.upload', { sandbox: id, path: 'file' });
    await client.call('files.upload.write', { transfer, data: toBase64('new') });
    return { transfer };
  };
  const disconnectedClient = await connectClient(daemon.socket);
  await startUpload(disconnectedClient);
  disconnectedClient.socket.destroy();
  await daemon.call('files.upload.abort', await startUpload(daemon));
  await waitUntil(() => readdirSync(workspace).length === 1);
  const committedUpload = await startUpload(daemon);
  t.equal(await getOutput('cat file; echo original >/tmp/file'), 'old');
  await daemon.call('files.upload.commit', committedUpload);
  const oversizedWrite = call('files.write', { path: '/tmp/file', data: 'x'.repeat(2 ** 21) });
  t.has(await captureRefusal(oversizedWrite), { code: 'TOO_LARGE', rule: 'limits.disk' });
  const { transfer } = await call('files.upload', { path: '/tmp/file' });
  const diskLimitRefusal = { code: 'TOO_LARGE', rule: 'limits.disk' };
  t.has(
    await captureRefusal(daemon.call('files.upload.write', { transfer, data: toBase64('x'.repeat(2 ** 21)) })),
    diskLimitRefusal,
  );
  t.has(
    await captureRefusal(daemon.call('files.upload.commit', { transfer })),
    diskLimitRefusal,
    "commit repeats the write's error",
  );
  t.equal(await getOutput('cat file /tmp/file; ls -A . /tmp | grep -c ^.cordon- || :'), 'neworiginal\n0\n');
});

for (const method of ['sandbox.discard', 'sandbox.close']) {
  t.test(`${method} aborts an upload and a stalled download`, async (t) => {
    const { id, call, getOutput, runOnHost } = await openStagedSandbox(daemon);
    await getOutput('truncate -s 64M large');
    const { transfer } = await call('files.upload', { path: 'file' });
    const stalledClient = await connectClient(daemon.socket);
    const downloadPromise = captureRefusal(stalledClient.call('files.download', { sandbox: id, path: 'large' }));
    await once(stalledClient.socket, 'data');
    stalledClient.socket.pause();
    await call(method);
    stalledClient.socket.resume();
    t.has(await downloadPromise, { code: 'NOT_FOUND' });
    t.has(await captureRefusal(daemon.call('files.upload.write', { transfer, data: toBase64('late') })), {
      code: 'NOT_FOUND',
    });
    t.has(await captureRefusal(daemon.call('files.upload.commit', { transfer })), { code: 'NOT_FOUND' });
    t.equal(runOnHost('ls -A'), '');
    stalledClient.socket.destroy();
  });
}

t.test('files.read and files.write enforce the policy while a job exchanges a directory with symlinks', async (t) => {
  const outsideDirectory = daemon.createWorkspace({ file: 'canary' });
  const policy = { extends: 'workspace', filesystem: { hide: ['/hidden'] } };
  const { call, startProcess, waitForFile, runOnHost } = await openSandbox(
    daemon,
    { 'hidden/file': 'canary', 'a/file': 'plain' },
    { policy },
  );
  await startProcess(`ln -s ${outsideDirectory} b; ln -s hidden c; touch /tmp/ready; exec python3 -c '
import ctypes, itertools, time
for link_name in itertools.cycle([b"b", b"b", b"c", b"c"]):
    ctypes.CDLL(None).renameat2(-100, b"a", -100, link_name, 2)
    time.sleep(0.0005)'`);
  await waitForFile('/tmp/ready');
  const outcomes = new Set();
  for (let round = 0; round < 100 || outcomes.size < 2; round++) {
    outcomes.add(
      await call('files.read', { path: 'a/file' }).then(
        ({ data }) => data,
        ({ code }) => (code ? 'refused' : 'failed'),
      ),
    );
    await captureRefusal(call('files.write', { path: 'a/file', data: 'plain' }));
  }
  await call('sandbox.close');
  t.strictSame([...outcomes].sort(), ['plain', 'refused']);
  t.equal(runOnHost(`cat hidden/* ${outsideDirectory}/*`), 'canarycanary');
});
