// The daemon runs under a seccomp filter that refuses namespaces and pidfd_getfd, as a container's default filter does.
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { constants } from 'node:os';
import t from 'tap';
import { SCMP_ACT, Libseccomp } from '../../../src/os/ffi/seccomp.ts';
import { assertSucceeded, pathExists, readText } from '../../support/assertions.js';
import { startDaemon } from '../../support/daemon.js';

const CLONE_NEWUSER = 0x10000000;
const action = SCMP_ACT.fail(constants.errno.EPERM);
const seccompFilter = new Libseccomp().compileFilter(process.arch, SCMP_ACT.allow, [
  ...['unshare', 'setns', 'mount', 'pidfd_getfd'].map((syscall) => ({ syscall, action, conditions: [] })),
  { syscall: 'clone', action, conditions: [{ argument: 0, mask: CLONE_NEWUSER, equals: CLONE_NEWUSER }] },
  { syscall: 'clone3', action: SCMP_ACT.fail(constants.errno.ENOSYS), conditions: [] },
]);
const EXEC_WITH_FILTER = `import ctypes, os, struct, sys
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
prctl, instructions = ctypes.CDLL(None).prctl, ctypes.create_string_buffer(bytes.fromhex(sys.argv[1]))
program = struct.pack("HP", len(instructions) // 8, ctypes.addressof(instructions))
assert prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 and prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program) == 0
os.execv(sys.argv[2], sys.argv[2:])`;
const daemon = await startDaemon(t, { wrapper: ['python3', '-c', EXEC_WITH_FILTER, seccompFilter.toString('hex')] });

t.test('run selects landlock, enforces the file rules and records the changes', async (t) => {
  const workspace = daemon.createRepository({}, 'echo TOKEN=canary >.env; echo canary >id_rsa');
  const result = await daemon.runShell(workspace, 'cat .env; ls; echo job >.envrc; git commit -qm two --allow-empty');
  t.has(result, { exitCode: 0, backend: 'landlock' });
  t.match(result.stdout, /TOKEN=\na\.txt\n$/);
  t.notMatch(result.stdout, /canary/);
  t.notOk(pathExists(workspace, '.envrc'));

  await daemon.runShell(workspace, 'echo job >a.txt');
  await daemon.call('workspace.undo', { workspace });
  t.equal(readText(workspace, 'a.txt'), 'a\n');
});

t.test('bind fails for a socket of which the broker has no duplicate', async (t) => {
  const workspace = daemon.createWorkspace();
  const code = `import socket
socket.socket(socket.AF_UNIX).bind("created.sock")
try: socket.socketpair()[0].bind("pair.sock")
except PermissionError: print("refused")`;
  assertSucceeded(t, await daemon.run({ workspace, argv: ['python3', '-c', code] }), 'refused\n');
  t.strictSame([pathExists(workspace, 'created.sock'), pathExists(workspace, 'pair.sock')], [true, false]);
});

t.test("UDP between a job's sockets and the listing of interfaces need no pidfd_getfd", async (t) => {
  const code = readFileSync(new URL('../../conformance/loopback.py', import.meta.url), 'utf8');
  const argv = ['python3', '-Sc', code, 'send_datagrams'];
  const { stdout } = await daemon.run({ argv });
  t.equal(stdout, execFileSync(argv[0], argv.slice(1), { env: daemon.env, encoding: 'utf8' }));
  assertSucceeded(
    t,
    await daemon.run({ argv: argv.with(-1, 'list_interfaces') }),
    "['lo'] [b'lo'] 1 lo\n127.0.0.1 ENODEV\n",
  );
});
