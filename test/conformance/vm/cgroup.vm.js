import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { waitUntil } from '../../support/daemon.js';
import { createCpuLoad, createMemoryLoad, MB, createPythonArgv, getStreamedOutput } from '../../support/workloads.js';
import { listSubdirectories, createCgroup, NOBODY_UID, readCgroupFile, startDaemonInCgroup } from './machine.js';

const EXITED_RESULT = { outcome: 'exited', exitCode: 0 };
const config = { ceiling: { memory: '400MB' } };
const getCgroup = ({ pid }) => `/sys/fs/cgroup${readCgroupFile(`/proc/${pid}`, 'cgroup').slice('0::'.length)}`;
const countOomKills = (cgroup) => Number(/oom_kill (\d+)/.exec(readCgroupFile(cgroup, 'memory.events'))[1]);

/** Starts a job that sleeps. Returns its pending result and its cgroup path. */
async function startSleepingJob(daemon, jobsCgroup, overrides) {
  const pendingRun = daemon.run({ shell: 'cat /proc/self/cgroup; sleep 600', stream: true, ...overrides });
  pendingRun.catch(() => undefined);
  const [name] = await waitUntil(() => /sandbox-.*(?=\n)/.exec(getStreamedOutput(daemon, pendingRun)));
  return { pendingRun, cgroup: join(jobsCgroup, name) };
}

async function assertJobsRun(t, { run, call, workspace }) {
  const doctorReport = await call('doctor', {});
  t.strictSame([doctorReport.backends[0], ...doctorReport.runtimes].filter(({ available }) => !available), []); // prettier-ignore
  const shell = 'cat file > copy; cat copy; echo x > /usr/new';
  t.has(await run({ shell, workspace }), { stdout: 'text', denials: [{ kind: 'write', target: '/usr/new' }] });
  const { sandbox } = await call('sandbox.open', { workspace, writes: 'staged' });
  t.has(await run({ sandbox, shell: 'echo new > added' }), EXITED_RESULT);
  t.strictSame(await call('sandbox.changes', { sandbox }), { changes: [{ path: 'added', kind: 'added' }] });
  await call('sandbox.close', { sandbox });
  return doctorReport.limits;
}

t.test('an unprivileged daemon in a delegated cgroup', async (t) => {
  const delegatedCgroup = createCgroup('user', { ownerUid: NOBODY_UID });
  const jobsCgroup = join(delegatedCgroup, 'cordon-jobs');
  const daemon = await startDaemonInCgroup(t, delegatedCgroup, NOBODY_UID, config);
  const { run, call } = daemon;

  await t.test('jobs run, and doctor reports the cgroup mechanism', async (t) => {
    t.has(await assertJobsRun(t, daemon), { mechanism: 'cgroup' });
    t.equal(getCgroup(daemon), join(delegatedCgroup, 'cordon-daemon'));
    t.strictSame(
      [readCgroupFile(jobsCgroup, 'memory.max'), readCgroupFile(jobsCgroup, 'memory.swap.max')],
      [String(400 * MB), '0'],
    );
  });

  await t.test('each job has a cgroup with its limits, which is removed with its sandbox', async (t) => {
    const { pendingRun, cgroup } = await startSleepingJob(daemon, jobsCgroup, {
      limits: { memory: '64MB', disk: '8MB', processes: 9 },
    });
    t.equal(readCgroupFile(cgroup, 'memory.max'), String((64 + 12 + 16) * MB));
    t.equal(readCgroupFile(cgroup, 'pids.max'), '11');
    await call('run.cancel', { id: pendingRun.id });
    await t.resolves(waitUntil(() => !listSubdirectories(jobsCgroup).includes(join(cgroup, '..'))));
  });

  await t.test(
    'limits.memory applies to the sum over all children, and a write past limits.disk fails with ENOSPC',
    async (t) => {
      const limits = { memory: '48MB', disk: '96MB' };
      t.has(await run({ shell: createMemoryLoad(20, 1), limits }), EXITED_RESULT);
      t.equal(
        (await run({ shell: `for i in 1 2 3; do ${createMemoryLoad(20)} & done; wait`, limits })).outcome,
        'memory',
      );
      const diskFullResult = await run({ shell: 'head -c 128M /dev/zero > /tmp/file; sleep 1', limits });
      t.match(diskFullResult, { ...EXITED_RESULT, stderr: /No space left/ });
    },
  );

  await t.test('limits.memory counts a memfd that no process maps', async (t) => {
    const argv = createPythonArgv(
      'import os, socket, time',
      'sender, receiver = socket.socketpair()',
      'for _ in range(20):',
      '  fd = os.memfd_create("sent"); os.posix_fallocate(fd, 0, 4 << 20); socket.send_fds(sender, [b"x"], [fd]); os.close(fd)',
      'time.sleep(60)',
    );
    t.equal((await run({ argv, limits: { memory: '48MB' } })).outcome, 'memory');
  });

  await t.test('an OOM kill gives the outcome "memory", and terminates only that job of the sandbox', async (t) => {
    const { sandbox } = await call('sandbox.open', { limits: { disk: '1MB' } });
    const otherJob = await startSleepingJob(daemon, jobsCgroup, { sandbox });
    const initialKillCount = countOomKills(jobsCgroup);
    // With the daemon stopped, only the kernel can kill the job.
    const shell = `echo ready; sleep 3; ${createMemoryLoad(100)}; echo survived`;
    const pendingOomRun = run({ sandbox, shell, stream: true, limits: { memory: '32MB' } });
    await waitUntil(() => getStreamedOutput(daemon, pendingOomRun));
    process.kill(daemon.pid, 'SIGSTOP');
    await waitUntil(() => countOomKills(jobsCgroup) > initialKillCount).finally(() =>
      process.kill(daemon.pid, 'SIGCONT'),
    );
    t.has(await pendingOomRun, { outcome: 'memory', exitCode: null });
    t.has(await run({ sandbox, argv: ['true'] }), EXITED_RESULT);
    await call('sandbox.close', { sandbox });
    t.equal((await otherJob.pendingRun).outcome, 'cancelled');
  });

  await t.test('CPU time includes children that are never waited for', async (t) => {
    const argv = createPythonArgv(
      'import os, signal, time',
      'signal.signal(signal.SIGCHLD, signal.SIG_IGN)',
      'for _ in range(40):',
      '  if os.fork() == 0:',
      '    while time.process_time() < 0.3: pass',
      '    os._exit(0)',
      '  try: os.wait()',
      '  except ChildProcessError: pass',
    );
    t.equal((await run({ argv, limits: { cpuTime: '5s' } })).outcome, 'cpuTime');
    t.ok((await run({ shell: createCpuLoad(1) })).usage.cpuTime >= 1000);
  });

  await t.test('ceiling.memory kills the job that exceeds it', async (t) => {
    t.equal((await run({ shell: createMemoryLoad(450) })).outcome, 'memory');
    t.has(await run({ code: '6 * 7' }), { value: 42 });
  });

  await t.test("a daemon removes a killed daemon's cgroups at startup, and its own when it stops", async (t) => {
    const { cgroup } = await startSleepingJob(daemon, jobsCgroup);
    await daemon.stop('SIGKILL');
    await waitUntil(() => readCgroupFile(delegatedCgroup, 'cgroup.events').includes('populated 0'));
    t.ok(listSubdirectories(jobsCgroup).includes(join(cgroup, '..')));
    const nextDaemon = await startDaemonInCgroup(t, join(delegatedCgroup, 'cordon-daemon'), NOBODY_UID, config);
    await waitUntil(() => !listSubdirectories(jobsCgroup).includes(join(cgroup, '..')));
    await startSleepingJob(nextDaemon, jobsCgroup);
    await nextDaemon.stop();
    t.strictSame(listSubdirectories(jobsCgroup), []);
  });
});

t.test('a root daemon uses a cgroup that has the user.delegate xattr', async (t) => {
  const delegatedCgroup = createCgroup('delegated', { hasDelegateXattr: true });
  const daemon = await startDaemonInCgroup(t, delegatedCgroup, 0, config);
  t.has(await assertJobsRun(t, daemon), { mechanism: 'cgroup' });
  t.equal((await daemon.run({ shell: createMemoryLoad(80), limits: { memory: '48MB' } })).outcome, 'memory');
  const argv = createPythonArgv('import os, time', 'for _ in range(20): os.fork() or (time.sleep(60), os._exit(0))');
  t.match(await daemon.run({ argv, limits: { processes: 5 } }), { stderr: /Resource temporarily unavailable/ });
});

t.test('a root daemon does not modify an undelegated cgroup, and the watchdog enforces limits.memory', async (t) => {
  const undelegatedCgroup = createCgroup('undelegated');
  const daemon = await startDaemonInCgroup(t, undelegatedCgroup, 0, config);
  t.equal((await daemon.run({ shell: createMemoryLoad(80), limits: { memory: '48MB' } })).outcome, 'memory');
  t.equal(getCgroup(daemon), undelegatedCgroup);
  t.strictSame(
    [listSubdirectories(undelegatedCgroup), readCgroupFile(undelegatedCgroup, 'cgroup.subtree_control')],
    [[], ''],
  );
});

t.test('an unprivileged daemon does not modify a cgroup with a child cgroup that it did not create', async (t) => {
  const sharedCgroup = createCgroup('shared', { ownerUid: NOBODY_UID });
  mkdirSync(join(sharedCgroup, 'other'));
  const daemon = await startDaemonInCgroup(t, sharedCgroup, NOBODY_UID, config);
  t.has(await daemon.run({ argv: ['true'] }), EXITED_RESULT);
  t.equal(getCgroup(daemon), sharedCgroup);
});
