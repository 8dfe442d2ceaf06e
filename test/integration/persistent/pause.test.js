import { closeSync, openSync } from 'node:fs';
import t from 'tap';
import { withProcessesPaused } from '../../../src/jobs/persistent/pause.ts';
import { startDaemon, writeFiles } from '../../support/daemon.js';
import { openSandbox, openStagedSandbox } from '../../support/persistent-sandbox.js';

const daemon = await startDaemon(t);

t.test('sandbox.discard kills a writer whose main thread has exited, or that has its own descriptors', async (t) => {
  const script = `import ctypes, sys, threading, time
libc = ctypes.CDLL(None)
def write_file():
    if sys.argv[1] == "unshared": assert libc.syscall(436, 999, 999, 2) == 0  # close_range(CLOSE_RANGE_UNSHARE)
    with open(sys.argv[1], "w") as file:
        print("job", file=file, flush=True)
        while sys.argv[1] == "exited" and ") Z " not in open("/proc/self/stat").read(): time.sleep(0.01)
        open("/tmp/" + sys.argv[1], "w"); time.sleep(600)
threading.Thread(target=write_file).start()
if sys.argv[1] == "exited": libc.pthread_exit(0)`;
  const { call, startProcess, waitForFile } = await openStagedSandbox(daemon, { 'write.py': script });
  for (const name of ['exited', 'unshared']) {
    const process = await startProcess(`python3 write.py ${name}`);
    await waitForFile(`/tmp/${name}`);
    await call('sandbox.discard', { paths: [name] });
    t.has(await call('process.wait', { process }), { result: { outcome: 'cancelled' } }, name);
  }
});

t.test('a pause accepts a blocked vfork() and open(), and leaves a stopped process stopped', async (t) => {
  const { call, getOutput, startProcess, waitForFile } = await openStagedSandbox(daemon);
  // The child blocks before exec, in the open() of a FIFO.
  const spawnScript = `import os; os.posix_spawn("/bin/true", ["true"], {}, file_actions=[
  (os.POSIX_SPAWN_OPEN, 8, "/tmp/spawned", os.O_CREAT, 0o600), (os.POSIX_SPAWN_OPEN, 9, "/tmp/fifo", os.O_RDONLY, 0)])`;
  const process = await startProcess(`sleep 600 & kill -STOP $!; until grep -q ') T ' /proc/$!/stat; do sleep 0.01; done
    mkfifo /tmp/fifo; python3 -c '${spawnScript}'; cut -d' ' -f3 /proc/$!/stat >/tmp/state; kill -9 $!`);
  await waitForFile('/tmp/spawned');
  await call('sandbox.checkpoint');
  await getOutput(': >/tmp/fifo');
  await call('process.wait', { process });
  t.equal(await getOutput('cat /tmp/state'), 'T\n');
});

for (const pin of ['bubblewrap', 'landlock'])
  t.test(`sandbox.rollback stops and continues a process under ${pin}`, async (t) => {
    const { call, startProcess, waitForFile } = await openSandbox(
      await startDaemon(t, { config: { backends: { pin } } }),
      {},
    );
    const process = await startProcess(`trap 'exit 7' CONT; touch started; for _ in {1..1200}; do sleep 0.05; done`);
    await waitForFile('started');
    await call('sandbox.rollback', await call('sandbox.checkpoint'));
    t.has(await call('process.wait', { process }), { result: { exitCode: 7 } });
  });

t.test('withProcessesPaused is BUSY while any thread of a descendant runs, and ignores other processes', async (t) => {
  // Regular files mock /proc, so no signal can be delivered.
  const procDirectory = writeFiles(`${daemon.directory}/proc`, {
    '2/stat': '2 (supervisor) S 1',
    '2/task/2/children': '3',
    '3/stat': '3 (job) Z 2',
    '3/task/3/stat': '3 (job) Z 2',
    '3/task/4/stat': '4 (job) R 2',
  });
  const procFd = openSync(procDirectory);
  t.teardown(() => closeSync(procFd));
  let timeMs = 0;
  t.capture(performance, 'now', () => (timeMs += 500));
  const pauseJobs = (pid) => withProcessesPaused({ launcher: { procFd, pid }, activeJobs: [{ pid: 2 }] }, () => 'ran');
  await t.rejects(pauseJobs(1), { code: 'BUSY' });
  t.equal(await pauseJobs(9), 'ran', "a supervisor's reused pid has another parent");
  writeFiles(procDirectory, { '3/task/4/stat': '4 (job) T 2' });
  t.equal(await pauseJobs(1), 'ran');
});
