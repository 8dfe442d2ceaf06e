import { once } from 'node:events';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import t from 'tap';
import { startDaemon, writeFiles } from '../../support/daemon.js';

const [abi6Daemon, abi2Daemon] = await Promise.all([6, 2].map((landlockAbi) => startDaemon(t, { landlockAbi })));
// The directory is outside /tmp, which firejail replaces.
const directory = mkdtempSync('/var/tmp/cordon-');
t.teardown(() => rmSync(directory, { recursive: true }));

/** Returns the argv of a program that evaluates each of `operations`, and prints the names of those that succeed. */
const createProbeArgv = (operations) => [
  'python3',
  '-Sc',
  `import os, socket, tempfile
def connect_unix(path): socket.socket(socket.AF_UNIX).connect(path)
def connect_to_job_server(family, address):
    server = socket.socket(family); server.bind(address); server.listen(); socket.socket(family).connect(server.getsockname())
for name, operation in dict(${Object.entries(operations).map(([name, expression]) => `${name}=lambda: ${expression}`)}).items():
    try: operation(); print(name, end=" ")
    except OSError: pass`,
];

for (const [backend, daemon] of Object.entries({
  bubblewrap: abi2Daemon,
  firejail: abi2Daemon,
  landlock: abi6Daemon,
})) {
  t.test(
    `before ABI 9, ${backend} denies connections to ungranted host Unix sockets, and allows connections to the job's sockets`,
    async (t) => {
      const workspace = daemon.createWorkspace();
      const paths = [join(directory, `${backend}.sock`), join(workspace, 'host.sock')];
      for (const path of paths) {
        const server = createServer((socket) => socket.end()).listen(path);
        t.teardown(() => server.close());
        await once(server, 'listening');
      }
      const argv = createProbeArgv({
        outside: `connect_unix("${paths[0]}")`,
        inside: `connect_unix("${paths[1]}")`,
        symlink: `(os.symlink("${paths[0]}", link := tempfile.mktemp()), connect_unix(link))`,
        hardLink: `(os.link("${paths[1]}", link := tempfile.mktemp()), connect_unix(link))`,
        daemon: `connect_unix("${daemon.socket}")`,
        pathname: 'connect_to_job_server(socket.AF_UNIX, tempfile.mktemp())',
        abstract: 'connect_to_job_server(socket.AF_UNIX, "\\0job-%d" % os.getpid())',
        tcp: 'connect_to_job_server(socket.AF_INET, ("127.0.0.1", 0))',
        pair: 'socket.socketpair()',
      });
      const runProbe = (sockets) =>
        daemon.run({ backend, workspace, argv, policy: { extends: 'workspace-unmasked', network: { sockets } } });
      t.equal((await runProbe([])).stdout, 'pathname abstract tcp pair ');
      t.equal((await runProbe(paths)).stdout, 'outside inside symlink pathname abstract tcp pair ');
    },
  );
}

t.test('before ABI 9, a job cannot create a Unix datagram socket, which could send to any path', async (t) => {
  const argv = createProbeArgv({
    datagram: 'socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)',
    raw: 'socket.socket(socket.AF_UNIX, socket.SOCK_RAW)',
    pair: 'socket.socketpair(type=socket.SOCK_DGRAM)',
  });
  for (const backend of ['bubblewrap', 'firejail', 'landlock'])
    t.has(await abi6Daemon.run({ backend, argv }), { exitCode: 0, stdout: '' });
});

t.test('before ABI 3, a firejail job cannot truncate a file in a read grant', async (t) => {
  const file = join(writeFiles(directory, { file: 'original' }), 'file');
  const argv = createProbeArgv({
    truncate: `os.truncate("${file}", 0)`,
    readOnly: `os.open("${file}", os.O_TRUNC)`,
    noAccess: `os.open("${file}", os.O_TRUNC | 3)`,
    writeOnly: `os.open("${file}", os.O_TRUNC | os.O_WRONLY)`,
  });
  const runProbe = (filesystem) => abi2Daemon.run({ backend: 'firejail', argv, policy: { filesystem } });
  t.strictSame([(await runProbe({ read: [directory] })).stdout, readFileSync(file, 'utf8')], ['', 'original']);
  t.equal((await runProbe({ write: [directory] })).stdout, 'writeOnly ');
});

t.test('before ABI 6, run with landlock rejects with NO_BACKEND and the required Linux version', async (t) => {
  await t.rejects(abi2Daemon.run({ backend: 'landlock', argv: ['true'] }), {
    code: 'NO_BACKEND',
    message: /ABI 2.*6\.12/,
  });
});
