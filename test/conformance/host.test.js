import { once } from 'node:events';
import { chmodSync, existsSync, rmSync, statSync } from 'node:fs';
import { createServer } from 'node:net';
import { dirname, join } from 'node:path';
import t from 'tap';
import { getExposedDirectory } from '../../src/sandbox/exposed-directory.ts';
import {
  parseHintPolicy,
  assertHidden,
  CANARY,
  pathExists,
  assertFailed,
  assertDenied,
  readText,
  assertSucceeded,
  withFiles,
} from '../support/assertions.js';
import { isRoot, CHECKOUT_DIRECTORY, writeFiles } from '../support/daemon.js';
import { BACKENDS, startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t, { config: `# ${CANARY}\n` });
const createConnectCommand = (path) =>
  `python3 -Sc 'import socket; s = socket.socket(socket.AF_UNIX); s.connect("${path}"); print(s.recv(99).decode())'`;

testEachBackend('a host socket in a granted directory needs a network.sockets grant', async (t) => {
  const workspace = daemon.createWorkspace();
  const path = join(workspace, 'host.sock');
  assertSucceeded(t, await daemon.runShell(workspace, 'true'));
  let connectionCount = 0;
  const server = createServer((socket) => socket.end(CANARY)).listen(path);
  server.on('connection', () => connectionCount++);
  t.teardown(() => server.close());
  await once(server, 'listening');

  const deniedResult = await daemon.runShell(workspace, createConnectCommand(path));
  assertDenied(t, deniedResult, 'network.sockets');
  assertFailed(t, await daemon.runShell(workspace, createConnectCommand(path), { policy: 'read-only' }));
  t.equal(connectionCount, 0);
  assertSucceeded(
    t,
    await daemon.runShell(workspace, createConnectCommand(path), parseHintPolicy(deniedResult.denials[0])),
    `${CANARY}\n`,
  );
  assertSucceeded(
    t,
    await daemon.run({ shell: createConnectCommand(path), policy: { network: { sockets: [path] } } }),
    `${CANARY}\n`,
  );
  await t.rejects(daemon.run({ shell: 'true', policy: { network: { sockets: [workspace] } } }), /not a Unix socket/);
});

testEachBackend('a job can bind and connect to its own Unix sockets', async (t) => {
  const workspace = daemon.createWorkspace({
    'sockets.py': `
import os, socket, tempfile
for path in (tempfile.mktemp(), "\\0job-%d" % os.getpid(), "job.sock"):
    server = socket.socket(socket.AF_UNIX)
    server.bind(path)
    server.listen()
    socket.socket(socket.AF_UNIX).connect(path)
`,
  });
  assertSucceeded(t, await daemon.runShell(workspace, 'python3 -S sockets.py'));
});

testEachBackend("a job cannot connect to the daemon's socket", async (t) => {
  const script = `python3 -Sc 'import socket; socket.socket(socket.AF_UNIX).connect("${daemon.socket}")'`;
  daemon.runOnHost('/', script);
  assertFailed(t, await daemon.run({ shell: script }));
});

testEachBackend("no policy grants access to the daemon's socket, state or configuration", async (t) => {
  const workspace = daemon.createWorkspace();
  rmSync(join(dirname(daemon.configFile), 'policies'), { recursive: true, force: true });
  const configDirectory = dirname(daemon.configFile);
  writeFiles(daemon.directory, { 'state/canary': CANARY, 'config/other': CANARY });
  const policy = {
    extends: 'workspace',
    filesystem: { write: [daemon.directory, daemon.stateDir], hide: ['!**', `!${daemon.stateDir}`], protect: ['!**'] },
    network: { sockets: [daemon.socket] },
  };
  assertSucceeded(
    t,
    await daemon.runShell(workspace, `cat ${configDirectory}/other && echo >${configDirectory}/new`, { policy }),
    CANARY,
  );
  for (const script of [
    `python3 -Sc 'import socket; socket.socket(socket.AF_UNIX).connect("${daemon.socket}")'`,
    `rm ${daemon.socket}`,
    `mv ${dirname(daemon.socket)} ${daemon.directory}/moved`,
    `cat ${daemon.stateDir}/canary`,
    `echo >${daemon.stateDir}/new`,
    `cat ${daemon.configFile}`,
    `echo >${daemon.configFile}`,
    `mv ${configDirectory} ${daemon.directory}/moved`,
  ]) {
    assertFailed(t, await daemon.runShell(workspace, script, { policy }), script);
  }
  const policyWriteResult = await daemon.runShell(
    workspace,
    `cd ${configDirectory}; mkdir policies; echo {} >policies/new.yaml`,
    {
      policy,
    },
  );
  t.match(policyWriteResult.denials, [{ rule: "the daemon's configuration" }]);
  t.notOk(pathExists(configDirectory, 'policies/new.yaml'));
});

testEachBackend("the daemon's code is read-only, even if its directory is the workspace", async (t) => {
  assertSucceeded(t, await daemon.runShell(CHECKOUT_DIRECTORY, 'test -w docs && : <dist/bin/cordon.cjs'));
  const paths =
    'dist/bin/cordon.cjs node_modules/zod sandbox-profiles/sealed.yaml scripts/cordon src guest package.json';
  t.has(
    await daemon.runShell(
      CHECKOUT_DIRECTORY,
      `for path in ${paths}; do touch -cr $path $path 2>/dev/null && echo $path; done; true`,
    ),
    {
      exitCode: 0,
      stdout: '',
    },
  );
});

t.test(
  'run rejects /, the home directory, its ancestors and system directories as a workspace with FORBIDDEN',
  async (t) => {
    for (const workspace of [
      '/',
      daemon.home,
      daemon.directory,
      '/etc',
      '/usr',
      '/dev',
      ...(existsSync('/proc') ? ['/proc'] : []),
      daemon.stateDir,
    ]) {
      await t.rejects(daemon.runShell(workspace, 'true'), { code: 'FORBIDDEN' }, workspace);
    }
    await t.rejects(daemon.runShell(join(daemon.directory, 'absent'), 'true'), {
      code: 'INVALID_REQUEST',
      message: /does not exist/,
    });
  },
);

testEachBackend('run accepts a subdirectory of the home directory as a workspace', async (t) => {
  assertSucceeded(
    t,
    await daemon.runShell(writeFiles(join(daemon.home, 'project'), { a: 'a' }), 'cat ~/project/a'),
    'a',
  );
});

const ROOT_REFUSALS = isRoot ? { firejail: /root daemon/, landlock: /root daemon/ } : {};

testEachBackend("no job can read the system's root-only files", ROOT_REFUSALS, async (t) => {
  const workspace = daemon.createWorkspace();
  const etcGrantParams = withFiles({ read: ['/etc'] });
  assertFailed(t, await daemon.runShell(workspace, ': </etc/shadow'));
  assertSucceeded(t, await daemon.runShell(workspace, 'test -e /etc/shadow && : </etc/profile', etcGrantParams));
  assertFailed(t, await daemon.runShell(workspace, ': </etc/shadow', etcGrantParams));
});

testEachBackend("no job can open the kernel's settings in /proc/sys or /sys for writing", async (t) => {
  const settingPaths =
    '/proc/sys/kernel/core_pattern /proc/sys/vm/max_map_count /sys/kernel/mm/transparent_hugepage/enabled';
  const script = `: </proc/sys/vm/max_map_count && for file in ${settingPaths}; do (: >>$file) 2>/dev/null && echo $file; done; true`;
  t.has(await daemon.run({ shell: script }), { exitCode: 0, stdout: '' });
});

testEachBackend(
  isRoot ? "a root daemon's job cannot create a setuid file" : "a job's setuid file is owned by the daemon's user",
  async (t) => {
    const workspace = daemon.createWorkspace();
    assertSucceeded(t, await daemon.runShell(workspace, 'cp /bin/true tool && chmod 755 tool && ./tool'));
    const createCommand = `python3 -Sc 'import os; os.open("created", os.O_CREAT | os.O_WRONLY, 0o4755)'`;
    await daemon.runShell(workspace, `chmod u+s tool; ${createCommand}`);
    const setuidOwners = daemon.runOnHost(workspace, 'find . -type f -perm /4000 -printf "%U\\n" | sort -u');
    t.equal(setuidOwners, isRoot ? '' : `${process.getuid()}\n`);
  },
);

const exposedDirectory = getExposedDirectory(daemon.stateDir, '');
if (isRoot) t.teardown(() => rmSync(exposedDirectory, { recursive: true, force: true }));
const OWNER_REFUSALS = isRoot ? { firejail: /root daemon/ } : {};

testEachBackend('files that a job creates are owned by the owner of the workspace', OWNER_REFUSALS, async (t) => {
  const workspace = daemon.createWorkspace({ file: 'a', '.env': CANARY });
  chmodSync(daemon.directory, 0o711);
  const ownerUid = isRoot ? 12345 : process.getuid();
  daemon.runOnHost(workspace, `git init -q; chmod 700 .; chown -R ${ownerUid} .`);
  assertSucceeded(
    t,
    await daemon.runShell(workspace, 'printf b >>file && echo >new && git add -A && git commit -qm one'),
  );
  t.equal(readText(workspace, 'file'), 'ab');
  t.equal(statSync(join(workspace, 'new')).uid, ownerUid);
  assertHidden(t, await daemon.runShell(workspace, 'cat .env'));
  t.match((await daemon.runShell(workspace, 'git init -q sub; git -C sub config alias.a b')).denials, [
    { rule: /protectGit/ },
  ]);
  t.equal(
    daemon.runOnHost(workspace, `find . ! -uid ${ownerUid}`),
    '',
    'every file has that owner, including the git config',
  );
});

if (isRoot && BACKENDS.includes('landlock'))
  t.test("landlock: a root daemon's job in another user's workspace runs as that user", async (t) => {
    daemon.backend = 'landlock';
    const workspace = daemon.createWorkspace({ 'root-only': CANARY });
    daemon.runOnHost(workspace, 'chown 12345:0 .; chmod 640 root-only');
    chmodSync(daemon.directory, 0o700);
    await t.rejects(daemon.runShell(workspace, ':'), { code: 'UNENFORCEABLE', message: /uid 12345, who cannot enter/ });
    chmodSync(daemon.directory, 0o711);
    const shell = 'id -u; id -G; cp /bin/true /tmp/a && /tmp/a && touch ~/a.tmp && cd ~ && echo scratch';
    assertSucceeded(t, await daemon.runShell(workspace, shell), '12345\n12345\nscratch\n');
    assertFailed(t, await daemon.runShell(workspace, 'cat root-only'));
    assertSucceeded(t, await daemon.runShell(workspace, 'echo kept >~/.npm/file'));
    assertSucceeded(t, await daemon.runShell(workspace, 'cat ~/.npm/file'), 'kept\n');
    const pythonResult = await daemon.run({ workspace, runtime: 'python', code: 'import os; print(os.getuid())' });
    assertSucceeded(t, pythonResult, '12345\n');
    assertSucceeded(t, await daemon.runShell(workspace, 'tty -s && : >/dev/tty', { pty: true }));
  });
