// Scratch directories are bind mounts under bubblewrap. firejail and landlock emulate them with the broker's redirects.
import { randomUUID } from 'node:crypto';
import { existsSync, mkdtempSync, realpathSync, rmSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import t from 'tap';
import { getLandlockVersion } from '../../src/os/ffi/landlock.ts';
import { MIN_ABI } from '../../src/sandbox/backends/linux/rulesets.ts';
import { assertFailed, assertSucceeded, CANARY, readText } from '../support/assertions.js';
import { writeFiles } from '../support/daemon.js';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t);

function createHostDirectory(t, parentDirectory, files) {
  const directory = realpathSync(mkdtempSync(join(parentDirectory, 'cordon-test-')));
  t.teardown(() => rmSync(directory, { recursive: true, force: true }));
  writeFiles(directory, files);
  return directory;
}

const FILE_CALLS_SCRIPT = `
import ctypes, os, socket, subprocess, sys, threading
for root in ("/tmp", "/var/tmp", "/dev/shm"):
    base = f"{root}/{sys.argv[1]}"
    os.makedirs(f"{base}/a/b")
    with open(f"{base}/f", "w") as file: file.write("abc")
    os.link(f"{base}/f", f"{base}/g")
    os.rename(f"{base}/g", f"{base}/a/g")
    os.symlink(f"{base}/a", f"{base}/link")
    os.chmod(f"{base}/link/g", 0o640)
    assert os.stat(f"{base}/f")[0::6] == (0o100640, 3)
    assert os.access(f"{base}/link/b/../g", os.W_OK) and not os.path.exists(f"{base}/g")
    assert os.readlink(f"{base}/link") == os.path.realpath(f"{base}/link") == f"{base}/a"
    assert sorted(os.listdir(f"{base}/link")) == ["b", "g"]
    assert os.statvfs(base).f_bsize > 0
    assert os.path.samefile(f"{root}/..", os.path.dirname(root))
    fd = os.open(base, os.O_PATH | os.O_DIRECTORY)
    assert os.stat("link/g", dir_fd=fd).st_nlink == 2 and os.readlink(f"/proc/self/fd/{fd}") == base
    assert os.fstat(os.open(f"{base}/f", os.O_PATH)).st_size == 3

    thread = threading.Thread(target=os.chdir, args=[f"{base}/link"])
    thread.start(), thread.join()
    assert os.getcwd() == f"{base}/a"
    os.chdir("../../..")
    assert os.getcwd() == os.path.dirname(root)

    libc = ctypes.CDLL(None, use_errno=True)
    inotify_fd = libc.inotify_init()
    assert libc.inotify_add_watch(inotify_fd, base.encode(), 0x200) == 1, os.strerror(ctypes.get_errno())
    os.unlink(f"{base}/f")
    assert os.read(inotify_fd, 64)[16:18] == b"f\\0"

    server = socket.socket(socket.AF_UNIX)
    server.bind(f"{base}/socket"), server.listen(0)
    assert server.getsockname() == f"{base}/socket"
    clients = [socket.socket(socket.AF_UNIX) for _ in range(3)]
    threads = [threading.Thread(target=client.connect, args=[f"{base}/socket"]) for client in clients]
    for thread in threads: thread.start()
    for thread in threads: server.accept()
    print(root)
`;

for (const policy of ['sealed', 'workspace'])
  testEachBackend(`file calls work in /tmp, /var/tmp and /dev/shm, and stay private, under ${policy}`, async (t) => {
    const name = `cordon-test-${randomUUID()}`;
    const argv = ['python3', '-c', FILE_CALLS_SCRIPT, name];
    const result = await daemon.run({ workspace: daemon.createWorkspace(), policy, argv });
    assertSucceeded(t, result, '/tmp\n/var/tmp\n/dev/shm\n');
    for (const root of ['/tmp', '/var/tmp', '/dev/shm']) t.notOk(existsSync(join(root, name)), `absent in ${root}`);
  });

testEachBackend('a job executes programs, scripts and interpreters by their paths in /tmp', async (t) => {
  const shell = `set -e
    cd /tmp; pwd -P
    echo 'int main(void) { return 0; }' >a.c; cc -o a a.c; ./a; /tmp/a
    directory=$(mktemp -d -p /var/tmp); cp /bin/sh /bin/readlink $directory
    test "$($directory/readlink /proc/self/exe)" = $directory/readlink
    printf '#!/bin/sh\\necho $0 $@' >/tmp/script; chmod +x script; /tmp/script a b
    printf "#! $directory/sh -e \\necho \\$0 \\$- \\$@" >script; ./script c
    /tmp/script $(seq 2000) | wc -w
    /tmp/a.c 2>/dev/null || echo $?; /tmp/missing 2>/dev/null || echo $?`;
  assertSucceeded(
    t,
    await daemon.run({ policy: 'sealed', shell }),
    '/tmp\n/tmp/script a b\n./script e c\n2002\n126\n127\n',
  );
});

testEachBackend("sendto() and sendmsg() reach a Unix datagram socket in /tmp, with the sender's path", async (t) => {
  const script = `import socket
try: server, client = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in range(2))
except PermissionError: raise SystemExit(print("refused"))
server.bind("/tmp/socket"); client.bind("/tmp/client")
client.sendto(b"text", "/tmp/socket"); print(*server.recvfrom(8))
client.sendmsg([b"pa", b"rts"], [], 0, "/tmp/socket"); print(*server.recvmsg(8)[::3])`;
  const expected =
    getLandlockVersion() >= MIN_ABI.unixSockets ? "b'text' /tmp/client\nb'parts' /tmp/client\n" : 'refused\n';
  assertSucceeded(t, await daemon.run({ policy: 'sealed', argv: ['python3', '-Sc', script] }), expected);
});

for (const root of ['/tmp', '/var/tmp'])
  testEachBackend(`a workspace in ${root} is the host's, and the host's other files there are absent`, async (t) => {
    const directory = createHostDirectory(t, root, { 'project/a': 'a', secret: CANARY });
    const workspace = join(directory, 'project');
    const shell = `set -e; echo b >$PWD/b; ls ..; cat ../project/a; cd ..; pwd -P; test ! -e secret`;
    assertSucceeded(t, await daemon.runShell(workspace, shell), `${basename(workspace)}\na${dirname(workspace)}\n`);
    t.equal(readText(workspace, 'b'), 'b\n');
    assertFailed(t, await daemon.runShell(workspace, 'touch ../c'));
  });

testEachBackend("the file methods access the job's /tmp and /var/tmp", async (t) => {
  const directory = createHostDirectory(t, '/var/tmp', { secret: CANARY });
  const { sandbox } = await daemon.call('sandbox.open', { policy: 'sealed' });
  await daemon.call('files.write', { sandbox, path: '/var/tmp/a/b', data: 'text' });
  const shell = `cat /var/tmp/a/b; ln -s /var/tmp /tmp/link; ln -s ${directory} /tmp/host`;
  assertSucceeded(t, await daemon.run({ sandbox, shell }), 'text');
  t.match(await daemon.call('files.read', { sandbox, path: '/tmp/link/a/b' }), { data: 'text' });
  t.match(await daemon.call('files.list', { sandbox, path: '/tmp/link' }), { entries: [{ name: 'a' }] });
  await t.rejects(daemon.call('files.stat', { sandbox, path: '/tmp/host/secret' }), { code: /NOT_FOUND|FORBIDDEN/ });
  await daemon.call('sandbox.close', { sandbox });
});

/** Executes itself from a second thread, argv[1] times, while the first thread makes calls that are restarted. */
const EXECVE_RACE_SOURCE = `#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
static char remaining_count[16];
static void *execute_self(void *unused) {
  usleep(rand() % 2000);
  exit(execl("./program", "program", remaining_count, NULL));
}
int main(int argc, char **argv) {
  char text[64] = "";
  if (read(open("private", O_RDONLY), text, sizeof text - 1) > 0) return puts(text) < 0;
  if (atoi(argv[1]) == 0) return puts("hidden") < 0;
  sprintf(remaining_count, "%d", atoi(argv[1]) - 1);
  srand(atoi(argv[1]));
  pthread_create(&(pthread_t){0}, NULL, execute_self, NULL);
  for (;;) close(open("/tmp", O_PATH | O_DIRECTORY));
}`;

testEachBackend("file rules still apply after an execve() interrupts another thread's restarted call", async (t) => {
  const workspace = daemon.createWorkspace({ 'program.c': EXECVE_RACE_SOURCE, private: CANARY });
  daemon.runOnHost(workspace, 'cc -pthread -o program program.c');
  const policy = { extends: 'workspace', filesystem: { hide: ['private'] } };
  t.match(await daemon.runShell(workspace, './program 60', { policy }), { exitCode: 0, stdout: /^hidden\n$/ });
});
