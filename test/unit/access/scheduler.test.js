import { getEventListeners } from 'node:events';
import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import t from 'tap';
import { Scheduler } from '../../../src/access/scheduler.ts';

const principalA = { name: 'a' };
const principalB = { name: 'b' };
const releaseSlot = (slot) => slot[Symbol.dispose]();

t.test('admit acquires a free slot synchronously, and disposal is idempotent', async (t) => {
  const scheduler = new Scheduler({ concurrency: 2, queue: 0 });
  const slotPromises = [scheduler.admit(principalA), scheduler.admit(principalA)];
  t.equal(scheduler.running, 2);
  await t.rejects(scheduler.admit(principalA), { code: 'BUSY' });
  const slot = await slotPromises[0];
  releaseSlot(slot);
  releaseSlot(slot);
  t.equal(scheduler.running, 1);
});

t.test('admit alternates between principals, in FIFO order for each', async (t) => {
  const scheduler = new Scheduler({ concurrency: 1, queue: 9 });
  const startOrder = [];
  const runJob = async (name) => {
    const slot = await scheduler.admit({ name: name[0] });
    startOrder.push(name);
    await yieldToEventLoop();
    releaseSlot(slot);
  };
  await Promise.all(['a1', 'a2', 'a3', 'a4', 'b1', 'b2', 'c1'].map(runJob));
  t.strictSame(startOrder, ['a1', 'b1', 'c1', 'a2', 'b2', 'a3', 'a4']);
  t.strictSame([scheduler.running, scheduler.queued], [0, 0]);
});

t.test('admit queues a principal at its concurrency limit without blocking other principals', async (t) => {
  const scheduler = new Scheduler({ concurrency: 3, queue: 9 });
  const limitedPrincipal = { name: 'a', concurrency: 1 };
  const firstSlot = await scheduler.admit(limitedPrincipal);
  const pendingSlot = scheduler.admit(limitedPrincipal);
  await scheduler.admit(principalB);
  t.strictSame([scheduler.running, scheduler.queued], [2, 1]);
  releaseSlot(firstSlot);
  await pendingSlot;
  t.strictSame([scheduler.running, scheduler.queued], [2, 0]);
});

t.test('admit on a full queue evicts a job of the principal with the most waiters', async (t) => {
  const scheduler = new Scheduler({ concurrency: 1, queue: 4 });
  await scheduler.admit(principalA);
  const refusals = [];
  for (const name of ['a1', 'a2', 'a3', 'a4', 'a5', 'b1', 'b2', 'b3']) {
    scheduler.admit({ name: name[0] }).catch((error) => refusals.push(`${name} ${error.code}`));
  }
  await yieldToEventLoop();
  t.strictSame(refusals.sort(), ['a3 BUSY', 'a4 BUSY', 'a5 BUSY', 'b3 BUSY']);
  t.equal(scheduler.queued, 4);
});

t.test('admit dequeues a waiter on abort, and removes its abort listener when the job starts', async (t) => {
  const scheduler = new Scheduler({ concurrency: 1, queue: 2 });
  const firstSlot = await scheduler.admit(principalA);
  const [abortedController, remainingController] = [new AbortController(), new AbortController()];
  const abortedAdmission = scheduler.admit(principalA, abortedController);
  const nextAdmission = scheduler.admit(principalA, remainingController);
  abortedController.abort(new Error('client disconnected'));
  await t.rejects(abortedAdmission, /client disconnected/);
  releaseSlot(firstSlot);
  releaseSlot(await nextAdmission);
  t.strictSame(getEventListeners(remainingController.signal, 'abort'), []);
  await t.rejects(scheduler.admit(principalA, abortedController), /client disconnected/);
  t.strictSame([scheduler.running, scheduler.queued], [0, 0]);
});

t.test('resize to a larger capacity starts queued jobs', async (t) => {
  const scheduler = new Scheduler({ concurrency: 1, queue: 2 });
  const admissions = [principalA, principalA, principalB].map((principal) => scheduler.admit(principal));
  scheduler.resize({ concurrency: 3, queue: 2 });
  await Promise.all(admissions);
  t.equal(scheduler.running, 3);
});
