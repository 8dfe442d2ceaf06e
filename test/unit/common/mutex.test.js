import { setImmediate } from 'node:timers/promises';
import t from 'tap';
import { Mutex } from '../../../src/common/mutex.ts';

t.test('withLock runs operations in FIFO order and continues after a rejection', async (t) => {
  const mutex = new Mutex();
  const events = [];
  const firstPromise = mutex.withLock(async () => {
    await setImmediate();
    events.push('first');
    throw new Error('first failed');
  });
  const secondPromise = mutex.withLock(() => events.push('second'));
  await mutex.waitForPending();
  t.strictSame(events, ['first', 'second']);
  await t.rejects(firstPromise, /first failed/);
  t.equal(await secondPromise, 2);
});
