import { appendFileSync, renameSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { WriteGrantLog } from '../../../../src/workspace/rules/write-grant-log.ts';

t.test('mayBeJobWritten is true only for a file that has changed since a write grant covered it', async (t) => {
  const home = t.testdir({ early: { file: '' }, late: { file: '' }, never: { file: '' } });
  const logFile = join(home, 'log');
  const createPlan = (path) => ({ grants: [{ path, access: 'write' }], account: { home } });
  const log = new WriteGrantLog(logFile);
  log.recordGrants(createPlan(home), 0);
  log.recordGrants(createPlan(join(home, 'early')), Date.now() - 600_000);
  appendFileSync(logFile, '\n0123');
  log.recordGrants(createPlan(join(home, 'late')), Date.now() + 600_000);
  renameSync(join(home, 'early'), join(home, 'renamed'));
  for (const instance of [log, new WriteGrantLog(logFile)]) {
    const results = ['renamed', 'late', 'never'].map((name) => instance.mayBeJobWritten(join(home, name, 'file')));
    t.strictSame(results, [true, false, false]);
    const removedResults = ['renamed', 'never'].map((name) => instance.mayBeJobWritten(join(home, name, 'removed')));
    t.strictSame(removedResults, [true, false], 'a job may have removed a file after the daemon read it');
  }
});
