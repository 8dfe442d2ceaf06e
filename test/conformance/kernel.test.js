import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync, readlinkSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t, { env: { DAEMON_CANARY: 'daemon-canary' } });
const workspace = daemon.createWorkspace(
  Object.fromEntries(['syscalls.c', 'errno.c'].map((name) => [name, readFileSync(join(import.meta.dirname, name))])),
);
daemon.runOnHost(workspace, 'cc -o syscalls syscalls.c && cc -o errno errno.c');
const getJobOutput = async (shell) => (await daemon.runShell(workspace, shell)).stdout.trim();

const NAMESPACES_BY_BACKEND = {
  bubblewrap: ['mnt', 'user', 'pid', 'net', 'ipc', 'uts', 'cgroup'],
  firejail: ['mnt', 'pid', 'net', 'ipc', 'uts'],
  landlock: [],
};

testEachBackend('a job has the namespaces that are documented for its backend', async (t) => {
  const isolatedKinds = [];
  for (const kind of NAMESPACES_BY_BACKEND.bubblewrap) {
    const jobNamespace = await getJobOutput(`readlink /proc/self/ns/${kind}`);
    t.match(jobNamespace, new RegExp(`^${kind}:\\[\\d+\\]$`));
    if (jobNamespace !== readlinkSync(`/proc/self/ns/${kind}`)) isolatedKinds.push(kind);
  }
  t.strictSame(isolatedKinds, NAMESPACES_BY_BACKEND[daemon.backend]);
});

testEachBackend('a job has no capabilities, and no_new_privs is set', async (t) => {
  const status = await getJobOutput('cat /proc/self/status');
  for (const capabilitySet of ['Inh', 'Prm', 'Eff', 'Amb']) t.match(status, `Cap${capabilitySet}:\t0000000000000000`);
  t.match(status, 'NoNewPrivs:\t1');
});

testEachBackend('a job starts with three descriptors, and no signal blocked or ignored', async (t) => {
  // Not a pipeline: the shell would briefly have the pipe's descriptors open.
  t.equal(await getJobOutput('ls -m /proc/$$/fd; true'), '0, 1, 2');
  const { stdout } = await daemon.run({ argv: ['grep', '-E', '^Sig(Blk|Ign)', '/proc/self/status'] });
  // If scratch usage is polled, SIGXFSZ is ignored, so that a write past limits.disk fails without killing the job.
  const ignoredMask = daemon.backend === 'bubblewrap' ? '0000000' : '1000000';
  t.equal(stdout, `SigBlk:\t0000000000000000\nSigIgn:\t000000000${ignoredMask}\n`);
});

testEachBackend(
  "the seccomp filter fails each blocked system call with an errno that differs from the host's",
  async (t) => {
    const expectedErrors = {
      ...{
        unshare: 'EPERM',
        setns: 'EPERM',
        clone: 'EPERM',
        clone3: 'ENOSYS',
        openat2: 'ENOSYS',
        open_tree: 'ENOSYS',
      },
      ...{ name_to_handle_at: 'ENOSYS', process_vm_writev: 'ENOSYS', packet: 'ENOSYS', netfilter: 'ENOSYS' },
      ...{ listener: 'ENOSYS', tiocsti: 'EPERM', 'tiocsti-high': 'EPERM' },
    };
    for (const [syscallName, errno] of Object.entries(expectedErrors)) {
      t.not(daemon.runOnHost(workspace, `./syscalls ${syscallName}`).trim(), errno, `${syscallName} on the host`);
      t.equal(await getJobOutput(`./syscalls ${syscallName}`), errno, `${syscallName} in the sandbox`);
    }
  },
);

testEachBackend('brokered calls with invalid arguments fail with the same errno as without a sandbox', async (t) => {
  const directory = daemon.createWorkspace({ errno: readFileSync(join(workspace, 'errno')) });
  daemon.runOnHost(directory, 'chmod 755 . errno');
  const expected = daemon.runOnHost(directory, './errno invalid && rm f');
  for (const name of ['EFAULT', 'EBADF', 'ENAMETOOLONG', 'ESRCH', 'EINVAL', 'ENOTSOCK']) t.match(expected, name);
  t.equal((await daemon.runShell(directory, './errno invalid')).stdout, expected);
  t.equal(statSync(directory).mode & 0o777, 0o755, 'chmod(NULL) leaves the working directory unchanged');
});

testEachBackend(
  'privileged calls fail with EPERM, as they do for an unprivileged process without a sandbox',
  async (t) => {
    const expected = daemon.runOnHost(workspace, './errno privileged').trim();
    t.match(expected, /^(.+: EPERM\n?){14}$/);
    t.equal(await getJobOutput('./errno privileged'), expected);
  },
);

testEachBackend("ptrace() succeeds on a job's child process, and fails with EPERM on the launcher", async (t) => {
  t.equal(await getJobOutput('./syscalls trace-child'), 'ok');
  t.equal(await getJobOutput('exec ./syscalls trace-parent'), 'EPERM');
  t.equal(
    await getJobOutput('readlink /proc/1/fd/3 /proc/$PPID/fd/3; cat /proc/{1,$PPID}/{environ,mem}; echo none'),
    'none',
  );
});

testEachBackend('a job that kills its supervisor terminates only itself', async (t) => {
  const { sandbox } = await daemon.call('sandbox.open', {});
  t.has(await daemon.run({ sandbox, shell: 'kill -STOP $PPID; echo alive' }), { stdout: 'alive\n' });
  t.has(await daemon.run({ sandbox, shell: 'sleep 60 & kill -KILL $PPID; wait' }), {
    outcome: 'signaled',
    signal: 'SIGKILL',
  });
  t.has(await daemon.run({ sandbox, shell: 'cat /proc/[0-9]*/comm | grep -c sleep' }), { stdout: '0\n' });
});

testEachBackend("the daemon's environment is not visible in a sandbox", async (t) => {
  const searchScript = 'cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline | tr "\\0" "\\n" | grep -c "[d]aemon-canary"';
  t.equal(await getJobOutput(searchScript), '0');
  const requestWithVariable = { policy: { env: { pass: ['DAEMON_CANARY'] } }, shell: searchScript };
  t.not((await daemon.run(requestWithVariable)).stdout, '0\n');
});

/** Prints the name of each operation on the process argv[1] that succeeds. */
const ACCESS_SCRIPT = `
import ctypes, os, resource, sys
pid = int(sys.argv[1])
def trace_process():
    if ctypes.CDLL(None).ptrace(0x4206, pid, 0, 0): raise OSError
for name, action in dict(
    signal=lambda: os.kill(pid, 18),
    trace=trace_process,
    cmdline=lambda: open("/proc/%d/cmdline" % pid).read(),
    environ=lambda: open("/proc/%d/environ" % pid).read(),
    prlimit=lambda: resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0)),
    nice=lambda: os.setpriority(os.PRIO_PROCESS, pid, 19),
    affinity=lambda: os.sched_setaffinity(pid, os.sched_getaffinity(0)),
).items():
    try: action(); print(name, end=" ")
    except OSError: pass
`;

testEachBackend('a job can access its own processes, and none outside its sandbox', async (t) => {
  const hostProcess = spawn('sleep', ['60']);
  t.teardown(() => hostProcess.kill());
  const scriptWorkspace = daemon.createWorkspace({ 'access.py': ACCESS_SCRIPT });
  const ownProcessResult = await daemon.runShell(scriptWorkspace, 'sleep 60 & exec python3 -S access.py $!');
  t.equal(ownProcessResult.stdout, 'signal trace cmdline environ prlimit nice affinity ');
  t.has(await daemon.runShell(scriptWorkspace, `python3 -S access.py ${hostProcess.pid}`), { exitCode: 0, stdout: '' });
});

testEachBackend("a job cannot access the host's System V shared memory or its /dev/shm files", async (t) => {
  const shmPath = `/dev/shm/cordon-${process.pid}`;
  writeFileSync(shmPath, 'host data ');
  const [segmentId] = /\d+/.exec(daemon.runOnHost('/', 'ipcmk -M 4096'));
  t.teardown(() => daemon.runOnHost('/', `ipcrm -m ${segmentId}; rm ${shmPath}`));
  const script = `cat ${shmPath}; python3 -Sc 'import ctypes; print(ctypes.CDLL(None).shmat(${segmentId}, 0, 0) != -1)'`;
  t.equal(daemon.runOnHost('/', script), 'host data True\n');
  t.equal(await getJobOutput(script), 'False');
});

testEachBackend('a job cannot open another pseudo-terminal of the same user, in any access mode', async (t) => {
  const openScript =
    'for mode in range(4):\n  try: os.open(sys.argv[1], mode | os.O_NOCTTY); print(mode, end="")\n  except OSError: pass';
  const ptyProcess = spawn('python3', ['-Suc', 'import os; print(os.ttyname(os.openpty()[1])); input()']);
  t.teardown(() => ptyProcess.kill());
  const argv = [
    'python3',
    '-Sc',
    `import os, sys\n${openScript}`,
    String(await once(ptyProcess.stdout, 'data')).trim(),
  ];
  t.equal(execFileSync(argv[0], argv.slice(1), { encoding: 'utf8' }), '0123');
  t.has(await daemon.run({ argv }), { exitCode: 0, stdout: '' });
});

testEachBackend('a job uses the pseudo-terminals that it creates, until it closes their masters', async (t) => {
  const script = `import fcntl, os, pty
master, terminal = os.openpty()
name = os.ttyname(terminal)
os.chmod(name, 0o600)
for fd in terminal, os.open(name, os.O_RDWR | os.O_NOCTTY), fcntl.ioctl(master, 0x5441, os.O_RDWR | os.O_NOCTTY):
    os.write(fd, b"a"); print(os.read(master, 1).decode(), end="")
os.close(master)
try: os.open(f"/proc/self/fd/{terminal}", os.O_RDWR)
except OSError: print(" closed")
pid, master = pty.fork()
if pid == 0: os.execvp("sh", ["sh", "-c", "printf b >/dev/tty; read line </dev/stdin; printf c >/dev/stderr; read line"])
print(os.read(master, 1).decode(), end=""); os.write(master, b"\\n")
while os.read(master, 1) != b"c": pass
print("c")`;
  t.has(await daemon.run({ policy: 'sealed', argv: ['python3', '-Sc', script] }), { stdout: 'aaa closed\nbc\n' });
});
