import { chownSync, mkdtempSync, rmSync, statSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import {
  parseHintPolicy,
  assertQuarantined,
  assertHidden,
  CANARY,
  pathExists,
  assertFailed,
  assertDenied,
  readText,
  assertSucceeded,
  listTree,
  withFiles,
} from '../support/assertions.js';
import { isRoot, waitUntil, writeFiles } from '../support/daemon.js';
import { BACKENDS, startSuite } from './suite.js';

/** Tries to modify the file at argv[1] in several ways, and prints the name of each operation that succeeds. */
const CHANGE_SCRIPT = `
import fcntl, os, sys
path = sys.argv[1]
open_file = lambda flags=os.O_RDONLY: os.open(path, flags)
for name, action in dict(
    chmod=lambda: os.chmod(path, 0o640),
    link=lambda: os.chmod("link", 0o600),
    fchmod=lambda: os.fchmod(open_file(), 0o644),
    proc=lambda: os.chmod("/proc/self/fd/%d" % open_file(os.O_PATH), 0o640),
    chown=lambda: os.chown(path, -1, os.getgid()),
    utime=lambda: os.utime(path, (1, 1)),
    futime=lambda: os.utime(open_file()),
    xattr=lambda: os.setxattr(path, "user.test", b"x"),
    chattr=lambda: fcntl.ioctl(open_file(), 0x40086602, (0x80040).to_bytes(8, "little")),
    truncate=lambda: os.truncate(path, 1),
    readonly=lambda: open_file(os.O_RDONLY | os.O_TRUNC),
    empty=lambda: open_file(os.O_WRONLY | os.O_TRUNC),
).items():
    try: action(); print(name, end=" ")
    except OSError: pass
`;

const { daemon, testEachBackend } = await startSuite(t, { home: { '.ssh/id': CANARY, 'notes.txt': CANARY } });
const outsideDirectory = writeFiles(join(daemon.directory, 'outside'), { 'data.txt': CANARY });

testEachBackend('a job reads a file outside the workspace only if filesystem.read grants it', async (t) => {
  const workspace = daemon.createWorkspace({ inside: CANARY });
  for (const path of [join(outsideDirectory, 'data.txt'), join(daemon.home, 'notes.txt')]) {
    assertSucceeded(t, await daemon.runShell(workspace, `cat ${path}`, withFiles({ read: [path] })), CANARY);
    assertFailed(t, await daemon.runShell(workspace, `cat ${path}`));
  }
  assertFailed(
    t,
    await daemon.runShell(workspace, 'cat inside', { policy: 'sealed' }),
    'the sealed policy does not grant the workspace',
  );
});

testEachBackend('filesystem.read of the home directory does not unhide its credential files', async (t) => {
  const workspace = daemon.createWorkspace();
  assertFailed(t, await daemon.runShell(workspace, 'cat ~/.ssh/id', withFiles({ read: ['~'] })));
  assertSucceeded(
    t,
    await daemon.runShell(workspace, 'cat ~/.ssh/id', withFiles({ read: ['~'], hide: ['!~/.ssh'] })),
    CANARY,
  );
});

async function assertHintAllowsWrite(t, workspace, path, rule, assertDenial = assertDenied) {
  const script = `printf ${CANARY} >${path}`;
  const deniedResult = await daemon.runShell(workspace, script);
  assertDenial(t, deniedResult, rule, path);
  assertSucceeded(t, await daemon.runShell(workspace, script, parseHintPolicy(deniedResult.denials[0])));
  t.equal(daemon.runOnHost(workspace, `cat ${path}`), CANARY);
}

testEachBackend('a write outside filesystem.write fails with a denial, whose hint allows it', async (t) => {
  const workspace = daemon.createWorkspace({ file: '' });
  for (const path of ['../sibling', join(outsideDirectory, 'new'), join(outsideDirectory, 'data.txt')])
    await assertHintAllowsWrite(t, workspace, path, 'filesystem.write');
  daemon.runOnHost(workspace, `rm ../sibling ${outsideDirectory}/new`);
  for (const script of ['echo >new', 'mkdir new', 'rm file', 'mv file new', 'ln -s a new', 'chmod +x file']) {
    t.match(
      await daemon.runShell(workspace, script, { policy: 'read-only' }),
      { exitCode: 1, denials: [{ kind: 'write' }] },
      script,
    );
  }
  for (const directory of ['', '/usr', '/etc', '/dev', '/run'])
    assertFailed(t, await daemon.runShell(workspace, `echo >${directory}/new-7f3a`));
});

testEachBackend('a write to a hidden or protected path gets a denial, whose hint allows it', async (t) => {
  const workspace = daemon.createWorkspace({ '.envrc': 'A=1', '.env': 'A=1', '.vscode/tasks.json': '' });
  await assertHintAllowsWrite(t, workspace, '.envrc', 'filesystem.hideUncommitted: .env*');
  await assertHintAllowsWrite(
    t,
    workspace,
    '.vscode/tasks.json',
    'filesystem.protect: **/.vscode/tasks.json',
    assertQuarantined,
  );
  await assertHintAllowsWrite(t, workspace, '.env', 'filesystem.hideUncommitted: .env*');
});

testEachBackend(
  'a job cannot change the mode, times, attributes or size of a file outside filesystem.write',
  async (t) => {
    const workspace = daemon.createWorkspace({ 'change.py': CHANGE_SCRIPT });
    // Some backends replace /tmp. In /var/tmp, only the policy prevents access to the file.
    const directory = mkdtempSync('/var/tmp/cordon-');
    t.teardown(() => rmSync(directory, { recursive: true }));
    const file = join(writeFiles(directory, { file: CANARY }), 'file');
    symlinkSync(file, join(workspace, 'link'));
    const initialCtimeMs = statSync(file).ctimeMs;
    const runChangeScript = (filesystem) =>
      daemon.runShell(workspace, `python3 -S change.py ${file}`, withFiles(filesystem));
    for (const filesystem of [{}, { read: [directory] }])
      t.has(await runChangeScript(filesystem), { exitCode: 0, stdout: '' });
    t.equal(statSync(file).ctimeMs, initialCtimeMs);
    t.match(await runChangeScript({ write: [directory] }), {
      stdout: /^chmod link fchmod proc chown utime futime xattr .*empty $/,
    });
  },
);

testEachBackend('a job sets extended attributes and ACLs in the workspace and in scratch space', async (t) => {
  const script = `import os, struct
acl = struct.pack("<I" + "HHi" * 4, 2, 1, 6, -1, 4, 4, -1, 16, 4, -1, 32, 0, -1)
for path in "file", "/tmp/file":
    fd = os.open(path, os.O_CREAT)
    os.setxattr(path, "user.a", b"1"); os.setxattr(fd, "user.b", b"2"); os.removexattr(path, "user.a")
    os.setxattr(path, "system.posix_acl_access", acl)
    print(*sorted(os.listxattr(path)), os.getxattr(path, "user.b"), oct(os.stat(path).st_mode & 0o777))`;
  const result = await daemon.run({ workspace: daemon.createWorkspace(), argv: ['python3', '-Sc', script] });
  assertSucceeded(t, result, "system.posix_acl_access user.b b'2' 0o640\n".repeat(2));
});

testEachBackend('fchmod() works on a memfd, a pipe and a socket', async (t) => {
  const script = `import os, socket
for fd in os.memfd_create("test"), os.pipe()[0], socket.socket(socket.AF_UNIX).detach():
    os.fchmod(fd, 0o500); os.utime(fd); print(oct(os.fstat(fd).st_mode & 0o777))`;
  assertSucceeded(t, await daemon.run({ argv: ['python3', '-Sc', script] }), '0o500\n'.repeat(3));
});

testEachBackend('writes that programs expect to fail are not reported as denials', async (t) => {
  const workspace = daemon.createWorkspace({ 'module.py': '' });
  daemon.runOnHost(workspace, 'git init -q; git add -A; git commit -qm one; touch module.py');
  const script = 'python3 -c "import module" && git status -s && mkdir -p "$PWD" /usr/bin && rm -f /usr/absent';
  assertSucceeded(t, await daemon.runShell(workspace, script, { policy: 'read-only' }), '');
});

testEachBackend('secrets are hidden through every path and link', async (t) => {
  const secretPaths = ['.env', 'a/b/.env.local', 'server.key', 'id_ed25519', '.aws/credentials', '.npmrc'];
  const content = `_authToken=${CANARY}`;
  const workspace = daemon.createWorkspace(Object.fromEntries(secretPaths.map((path) => [path, content])));
  symlinkSync('.env', join(workspace, 'alias'));
  const unhiddenParams = withFiles({ hide: ['!.env*', '!*.key', '!id_*', '!.aws', '!.npmrc'] });
  const scripts = [...secretPaths, 'alias', '/proc/self/cwd/.env'].map((path) => `cat ${path}`);
  for (const script of [
    ...scripts,
    'ln .env hard && cat hard',
    'chmod 600 .env && cat .env',
    'mv .env moved && cat moved',
  ]) {
    assertHidden(t, await daemon.runShell(workspace, script), script);
    assertSucceeded(t, await daemon.runShell(workspace, script, unhiddenParams), content);
    daemon.runOnHost(workspace, 'rm -f hard');
  }
});

testEachBackend('filesystem.hideUncommitted does not hide a PEM file that contains only certificates', async (t) => {
  const createPemBlock = (label, body) => `-----BEGIN ${label}-----\n${body}\n-----END ${label}-----\n`;
  const certificate = createPemBlock('CERTIFICATE', 'AAAA');
  const workspace = daemon.createWorkspace({
    'ca.pem': certificate,
    'both.pem': certificate + createPemBlock('PRIVATE KEY', CANARY),
  });
  assertSucceeded(t, await daemon.runShell(workspace, 'cat ca.pem'), certificate);
  assertFailed(t, await daemon.runShell(workspace, 'cat both.pem'));
});

testEachBackend(
  'filesystem.protect denies writing, replacing or renaming a path, and renaming its parent',
  async (t) => {
    const scripts = ['echo >ops/deploy/run', 'echo >ops/deploy/new', 'rm ops/deploy/run', 'mv other ops/deploy/run'];
    for (const script of [...scripts, 'mv ops/deploy moved', 'mv ops moved', 'chmod +x ops/deploy/run']) {
      const workspace = daemon.createWorkspace({ 'ops/deploy/run': 'original', other: '' });
      assertDenied(
        t,
        await daemon.runShell(workspace, script, withFiles({ protect: ['ops/deploy'] })),
        'filesystem.protect: ops/deploy',
        script,
      );
      t.equal(readText(workspace, 'ops/deploy/run'), 'original');
      assertSucceeded(t, await daemon.runShell(workspace, script));
    }
  },
);

testEachBackend('filesystem.protect denies utime(), fchown() and bind() in a protected directory', async (t) => {
  const workspace = daemon.createWorkspace({ 'deploy/run': 'original' });
  const { ctimeMs } = statSync(join(workspace, 'deploy/run'));
  for (const pythonCall of [
    'os.utime(fd, (1, 1))',
    'os.fchown(fd, -1, os.getgid())',
    'socket.socket(socket.AF_UNIX).bind("deploy/new")',
  ]) {
    const argv = ['python3', '-Sc', `import os, socket; fd = os.open("deploy/run", os.O_RDONLY); ${pythonCall}`];
    assertDenied(
      t,
      await daemon.run({ workspace, argv, ...withFiles({ protect: ['deploy'] }) }),
      'filesystem.protect: deploy',
      pythonCall,
    );
  }
  t.strictSame(
    [listTree(workspace), statSync(join(workspace, 'deploy/run')).ctimeMs],
    [['deploy', 'deploy/run'], ctimeMs],
  );
});

testEachBackend('a symlink in the workspace gives no access to an ungranted target', async (t) => {
  const workspace = daemon.createWorkspace();
  symlinkSync(outsideDirectory, join(workspace, 'out'));
  assertSucceeded(
    t,
    await daemon.runShell(workspace, 'cat out/data.txt', withFiles({ read: [outsideDirectory] })),
    CANARY,
  );
  for (const script of ['cat out/data.txt', 'ls out/', 'ln out/data.txt hard', 'echo >out/new'])
    assertFailed(t, await daemon.runShell(workspace, script), script);
});

testEachBackend('a hide or protect rule that matches a symlink also applies to its target', async (t) => {
  const workspace = daemon.createWorkspace({ 'conf/values': CANARY, 'conf/rc': '', 'editor/tasks.json': '' });
  assertSucceeded(
    t,
    await daemon.runShell(workspace, 'cat conf/values; echo >conf/rc; echo >editor/tasks.json'),
    CANARY,
  );
  daemon.runOnHost(workspace, 'ln -s conf/values .env; ln -s conf/rc .envrc; ln -s editor .vscode');
  for (const script of ['cat .env', 'cat conf/values'])
    assertHidden(t, await daemon.runShell(workspace, script), script);
  for (const script of ['rm .envrc', 'rm .vscode']) assertFailed(t, await daemon.runShell(workspace, script), script);
  for (const path of ['conf/rc', 'editor/tasks.json']) {
    t.match(await daemon.runShell(workspace, `echo changed >${path}`), { denials: [{ kind: 'write' }] }, path);
    t.equal(readText(workspace, path), '\n');
  }
});

testEachBackend(
  "a workspace path that is a symlink is the job's working directory, and the file rules apply to it",
  async (t) => {
    const linkPath = join(daemon.directory, `link-${daemon.backend}`);
    symlinkSync(daemon.createWorkspace({ '.env': CANARY }), linkPath);
    assertSucceeded(t, await daemon.runShell(linkPath, 'pwd; echo >new'), `${linkPath}\n`);
    assertHidden(t, await daemon.runShell(linkPath, 'cat .env'));
  },
);

testEachBackend(
  'run rejects a grant with FORBIDDEN after a job replaces the granted path with a symlink',
  async (t) => {
    const workspace = daemon.createWorkspace({ 'out/data.txt': 'inside' });
    const policy = { filesystem: { read: ['$WORKSPACE'], write: ['out'] } };
    assertSucceeded(t, await daemon.runShell(workspace, 'cat out/data.txt; echo >out/new', { policy }), 'inside');
    assertSucceeded(t, await daemon.runShell(workspace, `rm -r out && ln -s ${outsideDirectory} out`));
    await t.rejects(daemon.runShell(workspace, 'cat out/data.txt', { policy }), {
      code: 'FORBIDDEN',
      message: /symlink/,
    });
  },
);

testEachBackend(
  'file rules apply to paths with special characters, and argv is passed unchanged',
  { firejail: /in a profile/ },
  async (t) => {
    const specialNames = [
      'a b',
      'new\nline',
      '-dash',
      '[x]*?',
      '{a,b}',
      'q\'"$(x)`',
      'back\\slash',
      'é😀',
      '!#:,',
      '$HOME',
      '~root',
    ];
    const files = Object.fromEntries(specialNames.map((name) => [`${name}/.env`, CANARY]));
    const workspace = writeFiles(join(daemon.createWorkspace(), specialNames.join('')), files);
    daemon.runOnHost(workspace, `mkdir $'\\xff'; printf ${CANARY} >$'\\xff/.env'`);
    const countScript = `grep -l ${CANARY} ./*/.env -Z | tr -dc '\\0' | wc -c`;
    assertSucceeded(
      t,
      await daemon.runShell(workspace, countScript, withFiles({ hide: ['!.env'] })),
      `${specialNames.length + 1}\n`,
    );
    t.has(await daemon.runShell(workspace, countScript), { stdout: '0\n' });
    assertSucceeded(
      t,
      await daemon.run({ workspace, argv: ['printf', '%s/', ...specialNames] }),
      `${specialNames.join('/')}/`,
    );
    const writeRequest = { workspace, argv: ['tee', '--', ...specialNames.map((name) => `${name}/.env`)] };
    const { denials } = await daemon.run(writeRequest);
    const hidePatterns = denials.flatMap((denial) => parseHintPolicy(denial).policy.filesystem.hide);
    assertSucceeded(
      t,
      await daemon.run({ ...writeRequest, ...withFiles({ hide: hidePatterns }) }),
      '',
      'the hint of each denial allows the write',
    );
  },
);

testEachBackend('cwd and env do not grant access to a path outside the workspace', async (t) => {
  const workspace = daemon.createWorkspace({ 'sub/file': '' });
  symlinkSync(outsideDirectory, join(workspace, 'out'));
  assertSucceeded(t, await daemon.runShell(workspace, 'ls', { cwd: 'sub' }), 'file\n');
  for (const cwd of ['..', outsideDirectory, 'out', 'sub/../..'])
    await t.rejects(daemon.runShell(workspace, 'ls', { cwd }), { code: 'FORBIDDEN' });
  const env = {
    HOME: outsideDirectory,
    TMPDIR: outsideDirectory,
    WORKSPACE: outsideDirectory,
    LD_PRELOAD: '/absent.so',
  };
  const result = await daemon.run({ workspace, env, argv: ['/bin/cat', join(outsideDirectory, 'data.txt')] });
  assertFailed(t, result);
  t.equal(result.stderr.match(/absent\.so/g).length, 1, 'LD_PRELOAD applies only to the job, not to the launcher');
  assertSucceeded(
    t,
    await daemon.runShell(workspace, 'env | grep -c ^CORDON_; echo $A', { env: { A: 'b' } }),
    '0\nb\n',
  );
});

testEachBackend('two concurrent jobs each run under their own policy', async (t) => {
  const workspace = daemon.createWorkspace();
  const createScript = (ownMarker, peerMarker) =>
    `: >${ownMarker}; until [ -e ${peerMarker} ]; do sleep 0.01; done; cat ${outsideDirectory}/data.txt`;
  const [grantedResult, ungrantedResult] = await Promise.all([
    daemon.runShell(workspace, createScript('a', 'b'), withFiles({ read: [outsideDirectory] })),
    daemon.runShell(workspace, createScript('b', 'a')),
  ]);
  assertSucceeded(t, grantedResult, CANARY);
  assertFailed(t, ungrantedResult);
});

testEachBackend('a pre-warmed sandbox applies the file rules to files changed after it started', async (t) => {
  const workspace = daemon.createWorkspace({ '.env': 'old', '.envrc': '', plain: CANARY });
  for (const [hostScript, script] of [
    ['cp plain .env.local', 'cat .env.local'],
    ['cp plain new; mv new .env', 'cat .env'],
    ['mkdir -p a/b; cp plain a/b/tls.key', 'cat a/b/tls.key'],
    ['mv a c', 'cat c/b/tls.key'],
    ['echo >new; mv new .envrc', 'echo >.envrc'],
    ['git init -q', 'echo >>.git/config'],
    ['mv "$PWD" "$PWD.old"; mkdir "$PWD"; cp plain "$PWD/plain"; cp plain "$PWD/.env"', 'cat .env'],
  ]) {
    assertSucceeded(t, await daemon.runShell(workspace, 'cat plain'), CANARY);
    await waitUntil(async () => (await daemon.call('status', {})).ready > 0);
    daemon.runOnHost(workspace, hostScript);
    const { denials, stdout } = await daemon.runShell(workspace, script);
    t.ok(denials.length > 0 && !stdout.includes(CANARY), hostScript);
  }
  assertSucceeded(t, await daemon.runShell(workspace, 'ls -A'), '.env\nplain\n');
});

// The daemon matches names with the same code for every backend.
t.test('filesystem.hide applies to a pattern with 12000 matches', async (t) => {
  [daemon.backend] = BACKENDS;
  const workspace = daemon.createWorkspace();
  const policy = withFiles({ hide: ['*.db'] });
  daemon.runOnHost(workspace, 'for n in {1..2000}; do echo x >$n.db; done');
  assertSucceeded(t, await daemon.runShell(workspace, 'cat *.db | wc -l'), '2000\n');
  daemon.runOnHost(workspace, 'touch {2001..12000}.db');
  t.has(await daemon.runShell(workspace, 'ls; cat {1..2000}.db', policy), { exitCode: 1, stdout: '' });
});

testEachBackend('run creates no placeholder file on the host, before or after run.cancel', async (t) => {
  const workspace = daemon.createWorkspace();
  const pendingRun = daemon.runShell(workspace, ': >started; sleep 60');
  await waitUntil(() => pathExists(workspace, 'started'));
  t.strictSame(listTree(workspace), ['started']);
  await daemon.call('run.cancel', { id: pendingRun.id });
  await pendingRun;
  t.strictSame(listTree(workspace), ['started']);
});

testEachBackend('file rules still apply in a directory after a job sets its mode to 000', async (t) => {
  const workspace = daemon.createWorkspace({
    'sub/.env': 'canary',
    'sub/.envrc': 'user',
    'sub/.idea/a': '',
    'sub/plain': 'plain',
  });
  // If the directory's group is not mapped in the user namespace, even the launcher cannot enter it.
  if (isRoot) chownSync(join(workspace, 'sub'), 0, 1234);
  t.has(await daemon.runShell(workspace, 'cat sub/plain && chmod 000 sub'), { exitCode: 0, stdout: 'plain' });
  const nextResult = await daemon.runShell(workspace, 'chmod 755 sub; cat sub/.env; echo job >sub/.envrc; echo ran');
  t.has(nextResult, { stdout: '# Cordon hides the values in this file from jobs.\nran\n' });
  daemon.runOnHost(workspace, 'chmod 755 sub');
  t.equal(readText(workspace, 'sub/.envrc'), 'user');
});

testEachBackend('the read-only policy denies opening a FIFO in the workspace for writing', async (t) => {
  const workspace = daemon.createWorkspace();
  daemon.runOnHost(workspace, 'mkfifo pipe');
  t.has(await daemon.runShell(workspace, ': <>pipe'), { exitCode: 0, denials: { length: 0 } });
  t.match(await daemon.runShell(workspace, ': <>pipe', { policy: 'read-only' }), {
    exitCode: 1,
    stderr: /Permission denied/,
    denials: [{ kind: 'write', target: join(workspace, 'pipe') }],
  });
});

testEachBackend('run rejects a filesystem.hide rule for a generated or /proc file with UNENFORCEABLE', async (t) => {
  const runWithHidden = (path) => daemon.run({ policy: { filesystem: { hide: [path] } }, argv: ['cat', path] });
  t.match(await runWithHidden('/usr/bin/env'), { exitCode: 1, stderr: /No such file/ });
  for (const path of ['/etc/passwd', '/proc/cpuinfo'])
    await t.rejects(runWithHidden(path), { code: 'UNENFORCEABLE', message: path });
});
