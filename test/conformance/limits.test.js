import t from 'tap';
import { TIMEOUT_SCALE } from '../support/daemon.js';
import { createCpuLoad, createMemoryLoad, createPythonArgv } from '../support/workloads.js';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t);
const { run } = daemon;
const EXITED_RESULT = { outcome: 'exited', exitCode: 0 };

testEachBackend('limits.cpuTime applies to the sum over all children', async (t) => {
  const limits = { cpuTime: 400 * TIMEOUT_SCALE };
  t.has(await run({ shell: createCpuLoad(0.1), limits }), EXITED_RESULT);
  const result = await run({
    shell: `for i in $(seq 8); do (${createCpuLoad(0.2 * TIMEOUT_SCALE)} &); done; sleep 60`,
    limits,
  });
  t.equal(result.outcome, 'cpuTime');
  t.ok(result.usage.cpuTime >= limits.cpuTime);
});

testEachBackend('limits.memory applies to the sum over all children', async (t) => {
  const limits = { memory: '96MB' };
  t.has(await run({ shell: createMemoryLoad(40, 0.1), limits }), EXITED_RESULT);
  t.has(await run({ shell: `for i in 1 2 3; do ${createMemoryLoad(40)} & done; wait`, limits }), {
    outcome: 'memory',
    exitCode: null,
  });
});

testEachBackend('fork() fails with EAGAIN above limits.processes, and the job continues', async (t) => {
  const argv = createPythonArgv(
    'import errno, os, time',
    'try:',
    '  for count in range(1, 41):',
    '    if os.fork() == 0: time.sleep(60); os._exit(0)',
    '  print("no limit")',
    'except OSError as error: print(count, errno.errorcode[error.errno])',
  );
  t.has(await run({ argv }), { ...EXITED_RESULT, stdout: 'no limit\n' });
  const limits = { processes: 10 };
  t.has(await run({ argv, limits }), { ...EXITED_RESULT, stdout: '10 EAGAIN\n' });
  t.has(
    await run({ shell: 'for i in {1..50}; do /bin/true || exit; done', limits }),
    EXITED_RESULT,
    'exited processes do not count',
  );
});

testEachBackend('limits.disk bounds scratch space, and a write past the limit fails', async (t) => {
  const limits = { disk: '2MB' };
  const createWriteCommand = (size) => `head -c ${size} /dev/zero >"$(mktemp)"`;
  t.has(await run({ shell: createWriteCommand('1M'), limits }), EXITED_RESULT);
  t.match(await run({ shell: createWriteCommand('3M'), limits }), {
    exitCode: 1,
    stderr: /No space left|File too large/,
  });
  // Some backends poll the usage, so after 600 files the job writes single bytes until a write fails.
  const shell = 'for ((i = 0; ; i++)); do head -c $((i < 600 ? 65536 : 1)) /dev/zero >~/$i || exit; sleep 0.01; done';
  t.match(await run({ shell, limits: { ...limits, wallTime: '2m' } }), { exitCode: 1, stderr: /No space left/ });
});

testEachBackend('limits.disk bounds scratch space used by deleted files that are still open', async (t) => {
  const argv = createPythonArgv(
    'import errno, tempfile, time',
    'files = []',
    'try:',
    '  for _ in range(47):',
    '    files.append(tempfile.TemporaryFile(buffering=0))',
    '    files[-1].write(bytes(64 << 10))',
    '  while True: tempfile.TemporaryFile(buffering=0).close(); time.sleep(0.05)',
    'except OSError as error: print(errno.errorcode[error.errno], len(files) > 24)',
  );
  t.has(await run({ argv, limits: { disk: '2MB', wallTime: '2m' } }), { ...EXITED_RESULT, stdout: 'ENOSPC True\n' });
});
