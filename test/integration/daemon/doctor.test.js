import t from 'tap';
import { startDaemon } from '../../support/daemon.js';
import { openConnection, startBlockedJob } from '../../support/daemon-fixtures.js';

t.test('doctor reports a runtime probe that gets BUSY as inconclusive', async (t) => {
  const daemon = await startDaemon(t, { config: { ceiling: { jobs: 1, queue: 0 } } });
  const blockedJob = await startBlockedJob(await openConnection(t, daemon));
  const { runtimes } = await daemon.call('doctor');
  t.match(runtimes, Array(4).fill({ available: false, fix: /inconclusive/ }));
  await blockedJob.release();
});
