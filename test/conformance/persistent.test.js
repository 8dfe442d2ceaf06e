import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import {
  assertQuarantined,
  assertHidden,
  CANARY,
  pathExists,
  assertFailed,
  readText,
  assertSucceeded,
} from '../support/assertions.js';
import { waitUntil, writeFiles } from '../support/daemon.js';
import { openSandbox, captureRefusal } from '../support/persistent-sandbox.js';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t);
const outsideDirectory = writeFiles(join(daemon.directory, 'outside'), { data: CANARY });

testEachBackend('code runs in every runtime, and can read only granted paths', async (t) => {
  const workspace = daemon.createWorkspace({ inside: 'inside' });
  t.has(await daemon.run({ code: '6 * 7' }), { value: 42, backend: daemon.backend });
  for (const [runtime, createReadCode] of Object.entries({
    node: (path) => `(await import('node:fs')).readFileSync('${path}', 'utf8')`,
    python: (path) => `open('${path}').read()`,
  })) {
    t.has(await daemon.run({ runtime, code: '6 * 7' }), { value: 42, denials: [] }, runtime);
    t.has(
      await daemon.run({ workspace, runtime, code: createReadCode('inside') }),
      { value: 'inside', denials: [] },
      runtime,
    );
    t.has(
      await daemon.run({ workspace, runtime, code: createReadCode(`${outsideDirectory}/data`) }),
      { outcome: 'threw' },
      runtime,
    );
  }
});

testEachBackend('run with pty gives the job its own terminal of the requested size', async (t) => {
  const shell = 'stty size; test -t 0 && echo a >/dev/tty && echo b >/dev/stdout';
  assertSucceeded(t, await daemon.run({ shell, pty: { cols: 90, rows: 30 } }), '30 90\r\na\r\nb\r\n');
  assertFailed(t, await daemon.run({ shell: 'echo >/dev/tty' }), 'a job without pty has no terminal');
});

testEachBackend('scratch files, processes and variables persist between commands', async (t) => {
  const sandbox = await openSandbox(daemon);
  await sandbox.getOutput('echo saved >~/file; sleep 60 >/dev/null 2>&1 & echo $! >~/pid');
  t.equal(await sandbox.getOutput('cat ~/file; kill $(cat ~/pid)'), 'saved\n');
  await sandbox.call('run', { runtime: 'python', code: 'x = 6' });
  t.has(await sandbox.call('run', { runtime: 'python', code: 'x * 7' }), { value: 42 });
  t.has(await sandbox.runShell('sleep 60', { limits: { wallTime: 200 } }), { outcome: 'wallTime' });
  t.equal(await sandbox.getOutput('cat ~/file'), 'saved\n', 'a timeout kills only its own command');
  await sandbox.call('sandbox.close');
});

testEachBackend("the files.* methods have the job's permissions and mounts", async (t) => {
  const sandbox = await openSandbox(daemon);
  sandbox.runOnHost(`ln -s ${outsideDirectory} out`);
  for (const path of ['sub/new', '~/new']) {
    await sandbox.call('files.write', { path, data: 'new' });
    t.has(await sandbox.call('files.read', { path }), { data: 'new' });
    t.equal(await sandbox.getOutput(`cat ${path}`), 'new');
  }
  for (const path of [`${outsideDirectory}/data`, 'out/data', daemon.configFile]) {
    for (const [method, overrides] of [['read'], ['stat'], ['remove'], ['write', { data: '' }]])
      t.has(
        await captureRefusal(sandbox.call(`files.${method}`, { path, ...overrides })),
        { code: 'FORBIDDEN' },
        `${method} ${path}`,
      );
  }
  t.has(await captureRefusal(sandbox.call('files.list', { path: outsideDirectory })), { code: 'FORBIDDEN' });
  t.equal(readText(outsideDirectory, 'data'), CANARY);
  await sandbox.call('sandbox.close');
});

testEachBackend('ports.expose forwards a host port to a port in network.expose', async (t) => {
  const port = 20000 + (process.pid % 10000);
  const sandbox = await openSandbox(
    daemon,
    { page: CANARY },
    { policy: { extends: 'workspace', network: { expose: [port] } } },
  );
  await sandbox.startProcess(`exec python3 -m http.server ${port}`);
  const { hostPort } = await sandbox.call('ports.expose', { port });
  const fetchPage = () => fetch(`http://127.0.0.1:${hostPort}/page`).then((response) => response.text());
  t.equal(await waitUntil(() => fetchPage().catch(() => undefined)), CANARY);
  await sandbox.call('sandbox.close');
});

testEachBackend('a secret file that is created between commands is hidden from the next command', async (t) => {
  const sandbox = await openSandbox(daemon, { plain: CANARY, '.env.old': CANARY });
  t.teardown(() => sandbox.call('sandbox.close'));
  assertSucceeded(t, await sandbox.runShell('cat plain'), CANARY);
  sandbox.runOnHost('echo >>.env.old');
  assertHidden(t, await sandbox.runShell('cat .env.old'), 'a secret that is edited in place stays hidden');
  writeFileSync(join(sandbox.workspace, '.env'), CANARY);
  assertHidden(t, await sandbox.runShell('cat .env'));
});

testEachBackend('a protected file stays protected after the user edits it between jobs', async (t) => {
  const workspace = daemon.createWorkspace({ '.mcp.json': '' });
  for (const shell of ['true', 'true']) assertSucceeded(t, await daemon.runShell(workspace, shell));
  daemon.runOnHost(workspace, 'echo edited >>.mcp.json');
  for (let jobIndex = 0; jobIndex < 3; jobIndex++)
    assertQuarantined(
      t,
      await daemon.runShell(workspace, `echo ${jobIndex} >.mcp.json`),
      'filesystem.protect: .mcp.json',
    );
  t.equal(readText(workspace, '.mcp.json'), 'edited\n');
});

testEachBackend('a protected file that a job creates is quarantined', async (t) => {
  const workspace = daemon.createWorkspace();
  t.match((await daemon.runShell(workspace, 'echo >.mcp.json; echo >plain')).denials, [{ rule: /protect/ }]);
  t.strictSame([pathExists(workspace, '.mcp.json'), pathExists(workspace, 'plain')], [false, true]);
});

testEachBackend(
  'staged writes are written to the host only by sandbox.apply',
  { firejail: /overlay/, landlock: /overlay/ },
  async (t) => {
    const sandbox = await openSandbox(daemon, {}, { writes: 'staged', policy: 'workspace-unmasked' });
    await sandbox.getOutput('echo >new');
    t.strictSame([await sandbox.listChanges(), pathExists(sandbox.workspace, 'new')], [['added new'], false]);
    await sandbox.call('sandbox.apply');
    t.ok(pathExists(sandbox.workspace, 'new'));
    await sandbox.call('sandbox.close');
  },
);

testEachBackend('--explain reports a denied read', async (t) => {
  const { denials } = await daemon.run({ shell: `cat ${outsideDirectory}/data`, explain: true });
  t.match(denials, [{ kind: 'read', target: `${outsideDirectory}/data` }]);
});
