import { readdirSync } from 'node:fs';
import { setImmediate, setTimeout as sleep } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import t from 'tap';
import { Pool } from '../../../src/jobs/pool.ts';
import { WorkerPool } from '../../../src/jobs/runtimes/workers.ts';
import { startDaemon, waitUntil } from '../../support/daemon.js';
import { listDescendantPids } from '../../support/workloads.js';

const ROUND_COUNT = 25;
const PREWARMED_SANDBOX_USAGE = { fdCount: 9, processCount: 3 };

/** Returns a factory of fake sandboxes and workers, and the set of open fakes. */
function createFakeFactory() {
  const openFakes = new Set();
  const createFake = async () => {
    const fake = { isUsable: true, close: async () => void openFakes.delete(fake) };
    openFakes.add(Object.assign(fake, { sandbox: fake }));
    return fake;
  };
  return { openFakes, createFake };
}

t.test(
  'Pool.refillBucket limits the pool to 12 entries for any number of keys, and idle entries are closed',
  async (t) => {
    const { openFakes, createFake } = createFakeFactory();
    const pool = new Pool(50);
    for (let index = 0; index < 40; index++) {
      const entries = await Promise.all(
        [1, 2, 3, 4, 5].map(() => pool.acquireEntry(`key ${index}`, createFake, () => true)),
      );
      for (const entry of entries) await entry.close();
      pool.refillBucket(`key ${index}`);
    }
    t.equal(pool.size, 12);
    await waitUntil(() => pool.size + openFakes.size === 0);
  },
);

t.test('Pool.acquireEntry closes an entry that fails isCurrent, and returns a new one', async (t) => {
  const { openFakes, createFake } = createFakeFactory();
  const pool = new Pool();
  await (await pool.acquireEntry('key', createFake, () => true)).close();
  pool.refillBucket('key');
  const [staleEntry] = openFakes;
  const newEntry = await pool.acquireEntry('key', createFake, (entry) => entry !== staleEntry);
  await pool[Symbol.asyncDispose]();
  t.ok(openFakes.size === 1 && openFakes.has(newEntry) && newEntry !== staleEntry);
});

t.test('Pool.acquireEntry shortens the refill delay only after a pool miss', async (t) => {
  let creationPromise;
  const createFake = () => (creationPromise = sleep(1, { close: async () => undefined }));
  const getTimerCalls = t.capture(globalThis, 'setTimeout', setTimeout);
  const pool = new Pool();
  t.teardown(() => pool[Symbol.asyncDispose]());
  const getRefillDelay = async () => {
    await pool.acquireEntry('key', createFake, () => true);
    const [, delayMs] = getTimerCalls().at(-1).args;
    pool.refillBucket('key');
    return delayMs;
  };
  const initialDelayMs = await getRefillDelay();
  await creationPromise;
  await setImmediate();
  t.equal(await getRefillDelay(), initialDelayMs, 'the bucket had an idle sandbox');
  t.ok((await getRefillDelay()) < initialDelayMs, 'the bucket was still being refilled');
});

t.test(
  'WorkerPool retains the 4 newest idle workers, and evicts all except the pinned worker after the idle timeout',
  async (t) => {
    const { openFakes, createFake } = createFakeFactory();
    const workers = new WorkerPool(50);
    await workers.pinWorker('default', createFake);
    const [pinnedWorker] = openFakes;
    let lastWorker;
    for (let index = 0; index < 10; index++)
      workers.releaseWorker(`key ${index}`, (lastWorker = await workers.acquireWorker(`key ${index}`, createFake)));
    t.equal(workers.idleCount, 4);
    t.ok(openFakes.has(lastWorker));
    await waitUntil(() => openFakes.size === 1);
    t.ok(openFakes.has(pinnedWorker));
    await workers[Symbol.asyncDispose]();
    t.equal(openFakes.size, 0);
  },
);

t.test('run leaks no file descriptor or process over 250 mixed jobs', async (t) => {
  const daemon = await startDaemon(t);
  const workspace = daemon.createWorkspace({ file: 'text' });
  const cases = [
    [{ argv: ['true'] }, 'exited'],
    [{ argv: ['cat'], stdin: 'text' }, 'exited'],
    [{ argv: ['missing-program'] }, 'exited'],
    [{ argv: ['sleep', '60'], limits: { wallTime: '30ms' } }, 'wallTime'],
    [{ argv: ['tty'], pty: true }, 'exited'],
    [{ shell: 'sleep 60 & cat file', workspace, stream: true }, 'exited'],
    [{ shell: 'kill -SEGV $$' }, 'signaled'],
    [{ argv: ['true'], cwd: 'absent' }, 'INVALID_REQUEST'],
    [{ code: '1 + 1' }, 'exited'],
    [{ code: 'throw new Error("no")' }, 'threw'],
  ];
  const getOutcome = (request) => daemon.run(request).then(({ outcome }) => outcome, ({ code }) => code); // prettier-ignore
  const outcomes = new Set();
  const runRounds = async (roundCount) => {
    for (let round = 0; round < roundCount; round++)
      for (const [request, expected] of cases) outcomes.add(`${await getOutcome(request)} = ${expected}`);
  };
  const { pid } = daemon.process;
  /** Waits for the daemon's descriptor and process counts to be stable. Excludes those of pre-warmed sandboxes. */
  const countResources = async () => {
    let previousCounts;
    return waitUntil(async () => {
      const { ready } = await daemon.call('status', {});
      const fdCount = readdirSync(`/proc/${pid}/fd`).length - PREWARMED_SANDBOX_USAGE.fdCount * ready;
      const resourceCounts = {
        fdCount,
        processCount: listDescendantPids(pid).length - PREWARMED_SANDBOX_USAGE.processCount * ready,
      };
      const isStable = isDeepStrictEqual(resourceCounts, previousCounts);
      previousCounts = resourceCounts;
      await sleep(100);
      return isStable && resourceCounts;
    });
  };

  await runRounds(2);
  const initialCounts = await countResources();
  await runRounds(ROUND_COUNT);
  for (const outcome of outcomes) t.match(outcome, /^(\w+) = \1$/);
  // One leak per round would exceed this margin.
  const isWithinMargin = (resourceCounts) =>
    resourceCounts.fdCount - initialCounts.fdCount < ROUND_COUNT &&
    resourceCounts.processCount - initialCounts.processCount < ROUND_COUNT / 2;
  await t.resolves(waitUntil(async () => isWithinMargin(await countResources())));
});
