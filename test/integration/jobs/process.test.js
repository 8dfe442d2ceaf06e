import { randomBytes } from 'node:crypto';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { connectClient, startDaemon, waitUntil } from '../../support/daemon.js';
import { listDescendantPids, MB, getStreamedOutput } from '../../support/workloads.js';

const daemon = await startDaemon(t);
const { run, call, client } = daemon;

t.test(
  'run gives the same output in a pre-warmed sandbox as in a new one, and applies later workspace changes',
  async (t) => {
    const workspace = daemon.createWorkspace({ notes: 'text' });
    const shell = 'env; id; ulimit -a; umask; ls /proc/self/fd; cut -d" " -f5,6 /proc/self/mountinfo; cat notes .env';
    const { ready: initialReadyCount } = await call('status', {});
    const coldResult = await run({ workspace, shell });
    await waitUntil(async () => (await call('status', {})).ready > initialReadyCount);
    t.equal((await run({ workspace, shell })).stdout, coldResult.stdout);
    daemon.runOnHost(workspace, 'echo canary | tee .env > notes');
    t.equal((await run({ workspace, shell })).stdout.match(/canary/g).length, 1);
  },
);

t.test('run returns exit code 127 for a missing program, and 126 for a non-executable file', async (t) => {
  const workspace = daemon.createWorkspace({ 'notes.txt': 'text' });
  t.match(await run({ argv: ['missing-program'] }), { outcome: 'exited', exitCode: 127, stderr: /command not found/ });
  t.match(await run({ argv: ['./notes.txt'], workspace }), { exitCode: 126, stderr: /Permission denied/ });
  t.has(await run({ shell: 'exit 42' }), { outcome: 'exited', exitCode: 42, signal: null });
});

t.test('run passes argv unchanged, and rejects an argument above the kernel limit with TOO_LARGE', async (t) => {
  const args = ['', 'a b', '$HOME `id`', 'line\nbreak', '--flag', 'é😀'];
  t.equal((await run({ argv: ['printf', '%s|', ...args] })).stdout, `${args.join('|')}|`);
  await t.rejects(run({ argv: ['echo', 'x'.repeat(128 * 1024)] }), { code: 'TOO_LARGE' });
});

t.test('run reports the terminating signal, and starts a job with no signal blocked or ignored', async (t) => {
  t.has(await run({ shell: 'kill -TERM $$' }), { outcome: 'signaled', signal: 'SIGTERM', exitCode: null });
  const { stdout } = await run({ argv: ['grep', '-E', '^Sig(Blk|Ign)', '/proc/self/status'] });
  t.match(stdout, /^SigBlk:\s0+\nSigIgn:\s0+\n$/);
  t.has(await run({ shell: 'yes | head -1; echo ${PIPESTATUS[0]}' }), { stdout: 'y\n141\n', stderr: '' });
});

t.test('run.signal delivers a signal that the job can handle', async (t) => {
  const job = run({ shell: 'trap "exit 7" USR1; echo ready; while :; do sleep 0.05; done', stream: true });
  await waitUntil(() => getStreamedOutput(client, job));
  await call('run.signal', { id: job.id, signal: 'SIGUSR1' });
  t.has(await job, { outcome: 'exited', exitCode: 7 });
});

t.test('run accepts stdin from the request or from run.stdin, and defaults to empty input', async (t) => {
  t.equal((await run({ argv: ['wc', '-c'], stdin: 'x'.repeat(MB) })).stdout, `${MB}\n`);
  t.has(await run({ argv: ['cat'] }), { exitCode: 0, stdout: '' });
  t.has(await run({ argv: ['true'], stdin: 'x'.repeat(MB) }), { exitCode: 0 }, 'unread stdin is not an error');
  const job = run({ argv: ['cat'], stdinOpen: true });
  await call('run.stdin', { id: job.id, data: 'one ' });
  await call('run.stdin', { id: job.id, data: 'two', end: true });
  t.equal((await job).stdout, 'one two');
});

t.test('run with encoding base64 preserves binary data on stdin, stdout and stderr', async (t) => {
  const stdin = randomBytes(200_000).toString('base64');
  const { stdout, stderr } = await run({ argv: ['tee', '/dev/stderr'], stdin, encoding: 'base64' });
  t.ok(stdout === stdin && stderr === stdin);
});

t.test('run with stream delivers all output, and blocks the job while the client does not read', async (t) => {
  const workspace = daemon.createWorkspace();
  const slowClient = await connectClient(daemon.socket);
  t.teardown(() => slowClient.socket.destroy());
  slowClient.socket.pause();
  const shell = 'touch started; yes é | head -c 15M; touch finished';
  const job = slowClient.run({ shell, workspace, stream: true, limits: { output: '1KB' } });
  await waitUntil(() => existsSync(join(workspace, 'started')));
  await sleep(400);
  t.notOk(existsSync(join(workspace, 'finished')));
  slowClient.socket.resume();
  t.has(await job, { exitCode: 0, truncated: false, stdout: '' });
  t.ok(getStreamedOutput(slowClient, job) === 'é\n'.repeat(5 * MB));
});

t.test("run.closeOutput causes SIGPIPE on the job's next write", async (t) => {
  const job = run({ shell: 'while :; do echo more; sleep 0.02; done', stream: true });
  await waitUntil(() => getStreamedOutput(client, job));
  await call('run.closeOutput', { id: job.id, stream: 'stdout' });
  t.has(await job, { outcome: 'signaled', signal: 'SIGPIPE' });
});

t.test('run passes env to the job, and not to the launcher or the backend', async (t) => {
  const env = { LD_PRELOAD: '/absent/canary.so' };
  const job = run({ shell: 'echo $LD_PRELOAD; read line', env, stream: true, stdinOpen: true });
  // The loader's warning on stderr and the line on stdout arrive in either order.
  await waitUntil(() => ['be preloaded', 'canary.so\n'].every((text) => getStreamedOutput(client, job).includes(text)));
  const hasCanary = (pid) => {
    try {
      return readFileSync(`/proc/${pid}/environ`, 'latin1').includes('canary.so');
    } catch {
      return false;
    }
  };
  const matchingPids = listDescendantPids(daemon.process.pid).filter(hasCanary);
  t.strictSame(matchingPids.map((pid) => readFileSync(`/proc/${pid}/comm`, 'latin1')), ['bash\n']); // prettier-ignore
  await call('run.cancel', { id: job.id });
  await job;
  t.equal(getStreamedOutput(client, job).match(/cannot be preloaded/g).length, 1);
  t.has(await run({ shell: 'echo "[$LD_PRELOAD$CORDON_SOCKET]"' }), { stdout: '[]\n', stderr: '' });
});

t.test('run accepts a cwd in the workspace, and rejects a cwd outside it with FORBIDDEN', async (t) => {
  const workspace = daemon.createWorkspace({ 'src/file': '' });
  daemon.runOnHost(workspace, 'ln -s /usr out');
  t.equal((await run({ argv: ['pwd'], workspace, cwd: 'src' })).stdout, `${workspace}/src\n`);
  for (const cwd of ['..', '/usr', 'out'])
    await t.rejects(run({ argv: ['pwd'], workspace, cwd }), { code: 'FORBIDDEN' });
  await t.rejects(run({ argv: ['pwd'], workspace, cwd: 'absent' }), { code: 'INVALID_REQUEST', message: /absent/ });
});

t.test('run does not expose the scratch files of an earlier job', async (t) => {
  const shell = 'cat /tmp/note ~/note 2>/dev/null; echo marker | tee /tmp/note ~/note';
  for (let round = 0; round < 3; round++) t.equal((await run({ shell })).stdout, 'marker\n');
});
