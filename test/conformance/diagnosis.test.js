import { once } from 'node:events';
import { mkdirSync, statSync, symlinkSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import t from 'tap';
import { isRoot, SYSTEM_PATH, writeFiles } from '../support/daemon.js';
import { startSuite } from './suite.js';

const home = {
  '.toolrc': 'a',
  '.cache/tool/index': '',
  '.ssh/config': '',
  '.servicerc': 'url = https://user:k8Zq3vTx91@example.com/\n',
};
const { daemon, testEachBackend } = await startSuite(t, { home });
const outside = daemon.createWorkspace({
  'data/a.csv': '1\n',
  'data/.env': 'A=1\n',
  'modules/helper.py': '',
  'modules/other.py': '',
  'sdk/bin/sdk-tool': '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/../lib/version"\n',
  'sdk/lib/version': '1\n',
  ...Object.fromEntries([1, 2, 3, 4, 5].map((index) => [`many/${index}`, ''])),
});
daemon.runOnHost(outside, 'chmod +x sdk/bin/sdk-tool; cp /bin/sh sdk/bin/sdk-shell');
mkdirSync(join(outside, 'links'));
symlinkSync('../sdk/bin/sdk-tool', join(outside, 'links/linked-tool'));
const server = createServer((socket) => socket.end()).listen(join(outside, 'service.sock'));
await once(server, 'listening');
t.teardown(() => server.close());
daemon.runOnHost(outside, 'chmod a+rw service.sock');

const workspace = daemon.createWorkspace({
  script: `#!${outside}/sdk/bin/sdk-shell\n`,
  'quiet.py': `try: open("/var/lib/dpkg/status")\nexcept OSError: raise SystemExit("invalid configuration")\n`,
  'connect.py': `import socket; socket.socket(socket.AF_UNIX).connect("${outside}/service.sock")\n`,
  'probe.sh': 'true 2>/dev/null >"$(printf %s/probe-%s /usr 1)"; true\n',
  Makefile: 'all:\n\t@./program32\n',
});
// The header of a 32-bit ELF file. The broker records it even if the kernel cannot run it.
daemon.runOnHost(workspace, String.raw`printf '\177ELF\1\1\1\0\0\0' >program32; chmod +x script program32`);

const caller = { path: `${outside}/sdk/bin:${outside}/links:${SYSTEM_PATH}` };
const listDenials = ({ denials }) => denials.map(({ kind, target }) => `${kind} ${target}`);

testEachBackend('a failed job gets a denial whose suggested grant makes it succeed', async (t) => {
  const createReadPolicy = (...paths) => ({ filesystem: { read: paths.map((path) => join(outside, path)) } });
  const cases = [
    [{ shell: `cat ${outside}/data/a.csv ${outside}/data/a.csv` }, createReadPolicy('data/a.csv')],
    [{ shell: `cat ../$(basename ${outside})/data/a.csv` }, createReadPolicy('data/a.csv')],
    [{ shell: `python3 -c 'import os; os.listdir("${outside}/modules")'` }, createReadPolicy('modules')],
    [{ shell: 'python3 quiet.py' }, { filesystem: { read: ['/var/lib/dpkg/status'] } }],
    [{ argv: ['linked-tool'], env: { PATH: caller.path } }, createReadPolicy('links/linked-tool', 'sdk')],
    [{ shell: 'sdk-tool', caller }, createReadPolicy('sdk')],
    [
      { argv: ['linked-tool'], caller },
      createReadPolicy(daemon.backend === 'bubblewrap' ? 'links/linked-tool' : 'links', 'sdk'),
    ],
    [{ argv: ['./script'] }, createReadPolicy('sdk')],
    [
      { shell: 'python3 -c "import helper, other"', env: { PYTHONPATH: `${outside}/modules` } },
      createReadPolicy('modules'),
    ],
    [{ shell: 'python3 connect.py' }, { network: { sockets: [`${outside}/service.sock`] } }],
    [{ shell: 'cat ~/.toolrc' }, { filesystem: { read: [join(daemon.home, '.toolrc')] } }],
  ];
  for (const [command, addition] of cases) {
    const description = JSON.stringify(command.argv ?? command.shell);
    const { denials, stderr } = await daemon.run({ ...command, workspace });
    const suggestedPaths = denials.map(({ hint }) => JSON.parse(/\[.*\]/.exec(hint)));
    t.strictSame(suggestedPaths, [addition.filesystem?.read ?? addition.network.sockets], description, { stderr });
    const policy = { extends: 'workspace', ...addition };
    t.has(await daemon.run({ ...command, workspace, policy }), { exitCode: 0 }, `${description} with the grant`);
  }
});

testEachBackend('code that throws gets a denial for the path in its error', async (t) => {
  const result = await daemon.run({ runtime: 'python', code: `open("${outside}/data/a.csv")` });
  t.strictSame(listDenials(result), [`read ${outside}/data/a.csv`]);
});

testEachBackend('a failed job gets at most three causes, and those in its errors come first', async (t) => {
  const result = await daemon.runShell(
    workspace,
    `cat ${outside}/many/{1,2}; cat ${outside}/many/[3-5] ${outside}/many/{3,4,5} 2>/dev/null`,
  );
  t.strictSame(
    listDenials(result),
    [2, 1].map((index) => `read ${outside}/many/${index}`),
  );
  t.equal((await daemon.runShell(workspace, `cat ${outside}/many/{1..5}`)).denials.length, 3);
});

testEachBackend('an ordinary failure gets no denial and no notice', async (t) => {
  for (const shell of [
    'false',
    'grep absent quiet.py',
    `cat absent ${outside}/absent`,
    'absent-command',
    'git log',
    'python3 -c "import absent"',
    'f=.tool; cat ~/${f}rc 2>/dev/null; python3 -c "assert 1 == 2"',
    'mkdir -p ~/.cache/tool; test ! -d ~/.cache/tool',
    'unshare -U true 2>/dev/null; echo 1 test failed; false',
  ]) {
    const { exitCode, denials, notices } = await daemon.runShell(workspace, shell, { caller });
    t.strictSame([exitCode > 0, denials, notices], [true, [], undefined], shell);
  }
});

testEachBackend('a failed job gets no suggestion to grant a credential', async (t) => {
  const { denials } = await daemon.runShell(workspace, `cat ~/.ssh/config ~/.servicerc ${outside}/data/.env`);
  t.equal(denials.length, 3);
  for (const { hint } of denials) t.match(hint, /no grant is suggested\.$/);
});

testEachBackend('a job that succeeded gets no grant suggestion', async (t) => {
  t.strictSame(
    (await daemon.runShell(workspace, `cat ${outside}/data/a.csv; unshare -U true; bash probe.sh`)).denials,
    [],
  );
  t.strictSame(listDenials(await daemon.runShell(workspace, 'bash probe.sh; false')), ['write /usr/probe-1']);
  t.strictSame((await daemon.runShell(workspace, 'touch /usr/output; true')).denials, [
    { kind: 'write', target: '/usr/output', rule: 'filesystem.write', hint: 'No grant covers it.' },
  ]);
});

testEachBackend("a failed write to a directory of the host's home gets a write grant suggestion", async (t) => {
  const directory = writeFiles(join(daemon.home, 'output'), { existing: '' });
  for (const shell of ['touch ~/output/new', 'echo text >~/output/existing'])
    t.match((await daemon.runShell(workspace, shell)).denials, {
      length: 1,
      0: { kind: 'write', hint: `write: ["${directory}"]` },
    });
  t.strictSame((await daemon.runShell(workspace, 'touch ~/absent/new')).denials, []);
});

testEachBackend('a failed job gets a denial for a refused system call and for a 32-bit program', async (t) => {
  t.strictSame(listDenials(await daemon.runShell(workspace, 'unshare -U true')), ['syscall unshare']);
  t.strictSame(listDenials(await daemon.run({ shell: '/usr/sbin/chroot / true' })), ['syscall chroot']);
  // CLONE_NEWUSER | SIGCHLD
  const cloneScript =
    'from ctypes import *; libc = CDLL(None); exit(libc.clone(libc.getpid, byref(c_buffer(8192), 4096), 0x10000011, None))';
  t.strictSame(listDenials(await daemon.run({ argv: ['python3', '-c', cloneScript] })), ['syscall clone']);
  t.match((await daemon.runShell(workspace, 'make')).denials, [
    { kind: 'syscall', target: `${workspace}/program32`, hint: /32-bit/ },
  ]);
  const { notices } = await daemon.run({
    shell: `python3 -c 'import ctypes, os; ctypes.CDLL(None, use_errno=True).syscall(425, 0, 0); exit(os.strerror(ctypes.get_errno()))'`,
  });
  t.match(notices, [/ENOSYS.*io_uring/]);
});

testEachBackend(
  'chown() to another id succeeds with no effect for root, and fails with EPERM for a user',
  async (t) => {
    const directory = daemon.createWorkspace({ file: '' });
    const archiveScript = 'tar -c --owner=5 --group=5 file | tar -x -C extracted';
    const copyScript = `cp -p /usr/bin/env a && cp -a /etc/ld.so.conf.d b && mkdir extracted && ${archiveScript}`;
    t.has(await daemon.runShell(directory, copyScript), { exitCode: 0, stderr: '' });
    const fakerootResult = await daemon.runShell(directory, `fakeroot sh -c 'chown 5:5 file; stat -c %u file'`);
    t.has(fakerootResult, { exitCode: 0, stdout: '5\n' });
    for (const shell of [
      'chown 5:5 file',
      'install -o 5 file installed',
      `python3 -c 'import os; os.fchown(os.open("file", 0), 5, 5)'`,
    ]) {
      const { exitCode, stderr, denials, notices } = await daemon.runShell(directory, shell);
      if (isRoot) t.match({ exitCode, notices }, { exitCode: 0, notices: [/chown had no effect/] }, shell);
      else t.match(stderr, /Operation not permitted/, shell);
      t.strictSame(denials, []);
    }
    t.has(statSync(join(directory, 'file')), { uid: process.getuid(), gid: process.getgid() });
    t.equal((await daemon.runShell(directory, 'chown 5:5 /usr/bin/env')).exitCode, 1);
  },
);
