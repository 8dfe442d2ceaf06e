import t from 'tap';
import { pathExists } from '../../support/assertions.js';
import { startDaemon, TIMEOUT_SCALE, waitUntil } from '../../support/daemon.js';
import { createCpuLoad, createMemoryLoad, MB, createPythonArgv, getStreamedOutput } from '../../support/workloads.js';

const daemon = await startDaemon(t, { config: { ceiling: { memory: '300MB' } } });
const { run, call, client } = daemon;
const EXITED_RESULT = { outcome: 'exited', exitCode: 0 };

t.test('limits.wallTime kills the job, and the result includes its partial output', async (t) => {
  const workspace = daemon.createWorkspace();
  let [wallTime, result] = [250];
  // Under load the limit can expire before the job writes its output, so it doubles until the marker file exists.
  while (!pathExists(workspace, 'written') && wallTime < 30_000 * TIMEOUT_SCALE) {
    wallTime *= 2;
    result = await run({ workspace, shell: 'echo before; : >written; sleep 600', limits: { wallTime } });
  }
  t.has(result, { outcome: 'wallTime', exitCode: null, signal: 'SIGKILL', stdout: 'before\n' });
  t.ok(result.usage.wallTime >= wallTime - 50);
});

t.test('limits.cpuTime sums sequential child processes, and excludes sleep', async (t) => {
  const limits = { cpuTime: '400ms' };
  t.has(await run({ shell: `${createCpuLoad(0.1)}; sleep 0.5`, limits }), EXITED_RESULT);
  t.has(await run({ shell: `for i in $(seq 30); do ${createCpuLoad(0.1)}; done`, limits }), { outcome: 'cpuTime' });
});

const TOUCH_PAGES_CODE = 'for i in range(0, size, 4096): pages[i] = 1';
const SHARED_MEMORY_CASES = {
  'a shared mapping': ['pages = mmap.mmap(-1, size)', TOUCH_PAGES_CODE],
  'an unmapped memfd': ['fd = os.memfd_create("buffer")', 'os.posix_fallocate(fd, 0, size)'],
  'a mapped memfd': [
    'fd = os.memfd_create("buffer")',
    'os.ftruncate(fd, size)',
    'pages = mmap.mmap(fd, size)',
    TOUCH_PAGES_CODE,
  ],
  'detached System V segments': [
    'import ctypes; c = ctypes.CDLL(None); c.shmat.restype = ctypes.c_void_p',
    'for _ in range(size >> 22):',
    '  address = ctypes.c_void_p(c.shmat(c.shmget(0, 1 << 22, 0o600), None, 0)); ctypes.memset(address, 1, 1 << 22); c.shmdt(address)',
  ],
  'pages that forked children share': ['buffer = b"x" * size', 'os.fork(); os.fork()'],
};

for (const [kind, lines] of Object.entries(SHARED_MEMORY_CASES)) {
  t.test(`limits.memory counts ${kind} exactly once`, async (t) => {
    const createRequest = (sizeMb, seconds) => ({
      argv: createPythonArgv('import mmap, os, time', `size = ${sizeMb} << 20`, ...lines, `time.sleep(${seconds})`),
      limits: { memory: '64MB' },
    });
    const [belowLimitResult, aboveLimitResult] = await Promise.all([
      run(createRequest(40, 0.5)),
      run(createRequest(80, 60)),
    ]);
    t.has(belowLimitResult, EXITED_RESULT);
    t.equal(aboveLimitResult.outcome, 'memory');
  });
}

t.test(
  'limits.disk applies to the sum of all scratch directories, and writes beyond the limit fail with ENOSPC',
  async (t) => {
    const shell = 'for directory in /tmp ~ /dev/shm; do head -c 3M /dev/zero > $directory/file; echo $?; done';
    t.has(await run({ shell }), { stdout: '0\n0\n0\n' });
    t.match(await run({ shell, limits: { disk: '8MB' } }), {
      ...EXITED_RESULT,
      stdout: '0\n0\n1\n',
      stderr: /No space left/,
    });
    const emptyFilesResult = await run({ shell: 'cd /tmp; touch $(seq 2000)', limits: { disk: '1MB' } });
    t.match(emptyFilesResult.stderr, /No space left/, 'the number of empty files is also limited');
  },
);

t.test('scratch files count toward limits.disk and not limits.memory, even when mapped', async (t) => {
  const limits = { memory: '32MB', disk: '96MB' };
  const diskFullResult = await run({ shell: 'head -c 128M /dev/zero > /tmp/file; sleep 0.3', limits });
  t.match(diskFullResult, { ...EXITED_RESULT, stderr: /No space left/ });
  const argv = createPythonArgv(
    'import mmap, os, time; size = 64 << 20; time.sleep(0.2)',
    'fd = os.open("/dev/shm/file", os.O_RDWR | os.O_CREAT); os.ftruncate(fd, size); pages = mmap.mmap(fd, size)',
    TOUCH_PAGES_CODE,
    'time.sleep(0.3)',
  );
  t.has(await run({ argv, limits }), EXITED_RESULT);
});

t.test('limits.output retains the head and the tail of the output, and sets truncated', async (t) => {
  const shell = 'seq 200000; echo warning >&2';
  t.equal((await run({ shell })).truncated, false);
  const result = await run({ shell, limits: { output: '1KB' } });
  t.match(result, { ...EXITED_RESULT, truncated: true, stderr: 'warning\n' });
  t.match(result.stdout, /^1\n2\n3\n[\d\n]+\[cordon: \d+ bytes truncated\][\d\n]+199999\n200000\n$/);
  t.ok(result.stdout.length + result.stderr.length <= 1024);
});

t.test('ceiling.memory kills only the job with the highest usage', async (t) => {
  const smallJob = run({ shell: createMemoryLoad(60), stream: true });
  await waitUntil(() => getStreamedOutput(client, smallJob));
  t.has(await run({ shell: createMemoryLoad(120, 0.3) }), EXITED_RESULT);
  t.equal((await run({ shell: createMemoryLoad(260) })).outcome, 'memory');
  const scratchResult = await run({ shell: 'head -c 260M /dev/zero > /tmp/file; sleep 60' });
  t.equal(scratchResult.outcome, 'memory', 'scratch files are on a tmpfs, so they count as memory');
  await call('run.cancel', { id: smallJob.id });
  t.equal((await smallJob).outcome, 'cancelled');
});

t.test('ceiling.memory counts pages that forked children share only once', async (t) => {
  const forkingArgv = createPythonArgv(
    'import os, time',
    'buffer = b"x" * (60 << 20)',
    'os.fork(); os.fork()',
    'time.sleep(0.8)',
  );
  const results = await Promise.all([run({ argv: forkingArgv }), run({ shell: createMemoryLoad(90, 0.8) })]);
  t.has(results, [EXITED_RESULT, EXITED_RESULT]);
});

t.test('run accepts limits equal to those of the policy, and rejects each higher limit with FORBIDDEN', async (t) => {
  const policyLimits = { wallTime: 60_000, cpuTime: 60_000, memory: 64 * MB, processes: 64, output: MB, disk: MB };
  const policy = { limits: policyLimits };
  t.has(await run({ argv: ['true'], policy, limits: policyLimits }), EXITED_RESULT);
  for (const [name, limit] of Object.entries(policyLimits)) {
    const refusal = { code: 'FORBIDDEN', message: new RegExp(`limits.${name} is .* above the policy's`) };
    await t.rejects(run({ argv: ['true'], policy, limits: { [name]: limit + 1 } }), refusal);
  }
});

t.test('usage reports the CPU time, wall time and peak memory of the whole process tree', async (t) => {
  const { usage } = await run({ shell: `${createCpuLoad(0.1)}; ${createMemoryLoad(50, 0.2)}; ${createCpuLoad(0.1)}` });
  t.ok(usage.cpuTime >= 200 && usage.wallTime >= 400, JSON.stringify(usage));
  t.ok(usage.peakMemory >= 50 * MB && usage.peakMemory < 100 * MB, JSON.stringify(usage));
});

t.test(
  'limits.memory of a persistent sandbox applies to the sum of its commands, and kills the command with the highest usage',
  async (t) => {
    const { sandbox } = await call('sandbox.open', { limits: { memory: '96MB' } });
    const smallJob = run({ sandbox, shell: createMemoryLoad(30), stream: true });
    await waitUntil(() => getStreamedOutput(client, smallJob));
    t.equal((await run({ sandbox, shell: createMemoryLoad(70) })).outcome, 'memory');
    await call('sandbox.close', { sandbox });
    t.equal((await smallJob).outcome, 'cancelled');
  },
);
