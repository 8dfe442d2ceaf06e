import { spawnSync } from 'node:child_process';
import { existsSync, mkdirSync, readdirSync, readFileSync, renameSync, rmdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { createBackendTable } from '../../../scripts/backend-table.js';
import { CLI_PATH, CHECKOUT_DIRECTORY, startDaemon, waitUntil, writeFiles } from '../../support/daemon.js';
import { createTempDirectory } from '../../support/network.js';

const MISSING_BACKEND_CONFIG = { path: '/absent' };
const getSelectedBackend = async (daemon, request) => (await daemon.run({ argv: ['true'], ...request })).backend;

t.test('run selects the strongest backend, unless the request specifies another', async (t) => {
  const daemon = await startDaemon(t);
  t.equal(await getSelectedBackend(daemon, { workspace: daemon.createWorkspace() }), 'bubblewrap');
  for (const backend of ['firejail', 'landlock']) t.equal(await getSelectedBackend(daemon, { backend }), backend);
  await t.rejects(getSelectedBackend(daemon, { backend: 'seatbelt' }), {
    code: 'NO_BACKEND',
    message: /seatbelt does not run/,
  });
  const stagedRequest = { backend: 'landlock', workspace: daemon.createWorkspace(), writes: 'staged' };
  await t.rejects(daemon.call('sandbox.open', stagedRequest), {
    code: 'UNENFORCEABLE',
    message: /landlock cannot .*overlay.*bubblewrap can/,
    rpc: { data: { rule: 'writes: "staged"' } },
  });
});

t.test('without bubblewrap, run selects the strongest backend that enforces the whole policy', async (t) => {
  const daemon = await startDaemon(t, { config: { backends: { bubblewrap: MISSING_BACKEND_CONFIG } } });
  t.equal(await getSelectedBackend(daemon, { workspace: daemon.createWorkspace() }), 'firejail');
  const workspace = writeFiles(join(daemon.createWorkspace(), 'a&b'), {});
  t.equal(await getSelectedBackend(daemon, { workspace }), 'landlock');
  await t.rejects(daemon.call('sandbox.open', { workspace, writes: 'staged' }), {
    code: 'UNENFORCEABLE',
    message: /firejail cannot .*landlock cannot .*apt-get install bubblewrap/,
  });
});

t.test('backends.pin selects that backend, with no fallback to another', async (t) => {
  const daemon = await startDaemon(t, { config: { backends: { pin: 'landlock' } } });
  t.equal(await getSelectedBackend(daemon), 'landlock');
  await t.rejects(getSelectedBackend(daemon, { backend: 'bubblewrap' }), {
    code: 'FORBIDDEN',
    message: /pins the landlock/,
  });
  await t.rejects(daemon.call('sandbox.open', { workspace: daemon.createWorkspace(), writes: 'staged' }), {
    code: 'UNENFORCEABLE',
  });
  t.match((await daemon.call('doctor')).backends, [{ cause: /pins/ }, { cause: /pins/ }, { available: true }]);

  const scratchRoot = join(daemon.stateDir, 'scratch');
  const { sandbox } = await daemon.call('sandbox.open', {});
  await daemon.run({ sandbox, shell: 'mkdir -p ~/a/b; echo >~/a/b/c; chmod 0 ~/a/b ~/a' });
  const staleNames = readdirSync(scratchRoot);
  await daemon.stop('SIGKILL');
  await daemon.start();
  await t.resolves(
    waitUntil(() => staleNames.every((name) => !existsSync(join(scratchRoot, name)))),
    'a restarted daemon removes the scratch directories of a killed daemon',
  );
  await daemon.stop();
  t.strictSame(readdirSync(scratchRoot), []);
});

t.test('run rejects if firejail ignores the whitelist, net or private-dev directive', async (t) => {
  const path = join(createTempDirectory(t), 'firejail');
  const daemon = await startDaemon(t, { config: { backends: { pin: 'firejail', firejail: { path } } } });
  const runWithoutDirective = (directive) => {
    // The replacement is atomic, since the daemon may be executing the script to pre-warm a sandbox.
    writeFileSync(`${path}.tmp`, `#!/bin/sh\nexec /usr/bin/firejail '--ignore=${directive}' "$@"\n`, { mode: 0o755 });
    renameSync(`${path}.tmp`, path);
    const workspace = daemon.createWorkspace({ '.env': '', '.vscode/tasks.json': '' });
    return daemon.runShell(workspace, 'echo ran');
  };
  t.has(await waitUntil(() => runWithoutDirective('nothing').catch(() => undefined)), { stdout: 'ran\n' });
  for (const [directive, message] of Object.entries({
    whitelist: /cannot grant/,
    net: /net namespace/,
    'private-dev': /shares the host's \/dev\/shm/,
  })) {
    await t.rejects(runWithoutDirective(directive), { message }, directive);
    await waitUntil(() => runWithoutDirective('nothing').catch(() => undefined));
  }
});

t.test('run selects landlock and rejects firejail in a PID namespace with user namespaces disabled', async (t) => {
  const directory = writeFiles(createTempDirectory(t), { 'home/.keep': '', 'project/.keep': '' });
  // This limit applies only to the test's user namespace.
  const script = `echo 0 >/proc/sys/user/max_user_namespaces
    for command in 'doctor --json' 'run --json -p sealed true' 'run --json -p sealed --backend firejail true' 'run --json true'
    do "$@" $command | tr -d '\\n'; echo; done; "$@" stop`;
  const env = { PATH: '/usr/bin:/bin', HOME: join(directory, 'home'), CORDON_STATE_DIR: join(directory, 'state') };
  const innerArgv = ['env', '-u', 'NODE_OPTIONS', 'sh', '-c', script, 'sh', process.execPath, CLI_PATH];
  const { stdout } = spawnSync('unshare', ['-Urpf', '--mount-proc', ...innerArgv], {
    env,
    cwd: join(directory, 'project'),
    encoding: 'utf8',
  });
  const [doctorReport, sealedResult, firejailResult, workspaceResult] = stdout
    .split('\n', 4)
    .map((line) => JSON.parse(line));
  t.match(doctorReport, {
    ok: true,
    backends: [
      { name: 'bubblewrap', available: false, cause: /user namespaces are disabled/, fix: /max_user_namespaces/ },
      { name: 'firejail', available: false, cause: /without confining/, fix: /landlock/ },
      { name: 'landlock', available: true },
    ],
    runtimes: Array(4).fill({ available: true }),
  });
  t.has(sealedResult, { exitCode: 0, backend: 'landlock' });
  t.has(firejailResult.error, { code: 'NO_BACKEND' });
  t.has(workspaceResult, { exitCode: 0, backend: 'landlock' });
});

t.test("firejail does not expose the host's /tmp/.X11-unix", async (t) => {
  // Every host with systemd has this directory.
  if (mkdirSync('/tmp/.X11-unix', { recursive: true })) t.teardown(() => rmdirSync('/tmp/.X11-unix'));
  const daemon = await startDaemon(t);
  t.has(await daemon.run({ backend: 'firejail', shell: 'ls /tmp/.X11-unix' }), { exitCode: 2 });
});

t.test('docs/backends.md contains the output of createBackendTable', async (t) => {
  t.ok(
    readFileSync(join(CHECKOUT_DIRECTORY, 'docs/backends.md'), 'utf8').includes(createBackendTable()),
    'run scripts/backend-table.js',
  );
});
