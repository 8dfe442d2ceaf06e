import t from 'tap';
import { connectClient, TIMEOUT_SCALE, startDaemon, waitUntil } from '../support/daemon.js';
import { listDescendantPids, createUniqueSleep, createPythonArgv } from '../support/workloads.js';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t);

/**
 * Starts a job with a child, an orphan in a new session, and a child that ignores SIGTERM, SIGHUP and SIGINT. If
 * `limits.wallTime` expires before all three are observed, retries with twice that limit.
 */
async function startProcessTree(client, overrides) {
  const { command, countProcesses } = createUniqueSleep();
  const shell = `${command} & (setsid ${command} &); (trap '' TERM HUP INT; exec ${command}) & wait`;
  const pendingRun = client.run(daemon.withBackend({ shell, ...overrides }));
  let hasTimedOut = false;
  pendingRun.then(({ outcome }) => (hasTimedOut = outcome === 'wallTime')).catch(() => undefined);
  await waitUntil(() => hasTimedOut || countProcesses() === 3);
  if (hasTimedOut) return startProcessTree(client, { limits: { wallTime: 2 * overrides.limits.wallTime } });
  return { pendingRun, countProcesses };
}

testEachBackend('limits.wallTime kills every descendant process', async (t) => {
  const { pendingRun, countProcesses } = await startProcessTree(daemon.client, {
    limits: { wallTime: 5000 * TIMEOUT_SCALE },
  });
  t.equal((await pendingRun).outcome, 'wallTime');
  t.equal(countProcesses(), 0);
});

testEachBackend('run.cancel kills every descendant process', async (t) => {
  const { pendingRun, countProcesses } = await startProcessTree(daemon.client);
  await daemon.call('run.cancel', { id: pendingRun.id });
  t.has(await pendingRun, { outcome: 'cancelled', exitCode: null });
  t.equal(countProcesses(), 0);
});

testEachBackend('a client disconnect kills every descendant process', async (t) => {
  const client = await connectClient(daemon.socket);
  const { countProcesses } = await startProcessTree(client);
  client.socket.destroy();
  await t.resolves(waitUntil(() => countProcesses() === 0));
});

testEachBackend('run returns when the first process exits, after its background processes are killed', async (t) => {
  const { command, countProcesses } = createUniqueSleep();
  t.has(await daemon.run({ shell: `${command} & echo ok` }), { outcome: 'exited', exitCode: 0, stdout: 'ok\n' });
  t.equal(countProcesses(), 0);
});

testEachBackend('a job that kills its supervisor is terminated, and one that stops it exits normally', async (t) => {
  const { command, countProcesses } = createUniqueSleep();
  const killResult = await daemon.run({ shell: `${command} & kill -KILL $PPID; wait` });
  t.has(killResult, { outcome: 'signaled', signal: 'SIGKILL' });
  t.equal(countProcesses(), 0);
  t.has(await daemon.run({ shell: 'kill -STOP $PPID; exit 3' }), { outcome: 'exited', exitCode: 3 });
});

testEachBackend('all processes of a job are terminated after it kills or stops the launcher', async (t) => {
  for (const signal of ['KILL', 'STOP']) {
    const { command, countProcesses } = createUniqueSleep();
    const launcherPids = `$(grep -lx cordon /proc/[0-9]*/comm 2>/dev/null | cut -d/ -f3)`;
    const shell = `(setsid ${command} &); kill -${signal} ${launcherPids} $PPID; ${command}`;
    t.not((await daemon.run({ shell, limits: { wallTime: 1000 * TIMEOUT_SCALE } })).outcome, 'exited');
    await t.resolves(waitUntil(() => countProcesses() === 0));
  }
});

testEachBackend("run.cancel kills a child that blocks its parent's exit with PTRACE_O_TRACEEXIT", async (t) => {
  const { command, countProcesses } = createUniqueSleep();
  const argv = createPythonArgv(
    'import ctypes, os',
    'ctypes.CDLL(None).prctl(0x59616D61, -1, 0, 0, 0)  # PR_SET_PTRACER, PR_SET_PTRACER_ANY',
    'if os.fork(): os.wait()',
    'assert ctypes.CDLL(None).ptrace(0x4206, os.getppid(), 0, 0x40) == 0  # PTRACE_SEIZE, PTRACE_O_TRACEEXIT',
    `os.execvp("sleep", "${command}".split())`,
  );
  const pendingRun = daemon.run({ argv });
  await waitUntil(() => countProcesses() === 1);
  await daemon.call('run.cancel', { id: pendingRun.id });
  await pendingRun;
  t.equal(countProcesses(), 0);
});

testEachBackend('SIGKILL of the daemon terminates every job and pre-warmed sandbox', async (t) => {
  const killedDaemon = await startDaemon(t);
  const { countProcesses } = await startProcessTree(killedDaemon.client);
  const { pid } = killedDaemon.process;
  const descendantPids = listDescendantPids(pid);
  await killedDaemon.stop('SIGKILL');
  await waitUntil(() => countProcesses() === 0);
  await t.resolves(
    waitUntil(() => descendantPids.every((descendantPid) => listDescendantPids(descendantPid).length === 0)),
  );
});
