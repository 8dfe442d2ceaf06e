import { readdirSync } from 'node:fs';
import t from 'tap';
import { startDaemon } from '../../support/daemon.js';
import { readAuditRecords, expectRefusal, startHttpServer } from '../../support/daemon-fixtures.js';

const budgets = {
  'ten-runs': { runs: 10 },
  'short-time': { wallTime: '300ms' },
  'two-requests': { networkRequests: 2 },
  'no-repeats': { repeats: 1 },
};
const daemon = await startDaemon(t, { config: { budgets } });
const BUDGET_EXCEEDED_ERROR = { code: 'BUDGET_EXCEEDED' };

await t.test('a budget with runs: 10 admits exactly 10 of 100 concurrent run requests', async (t) => {
  const workspace = daemon.createWorkspace();
  const calls = Array.from({ length: 100 }, (_, index) =>
    daemon.runShell(workspace, `touch ${index}`, { task: 'ten-runs' }),
  );
  const refusals = (await Promise.allSettled(calls)).flatMap(({ reason }) => reason?.rpc.data ?? []);
  t.equal(readdirSync(workspace).length, 10);
  t.equal(refusals.filter(({ code, limit }) => code === 'BUDGET_EXCEEDED' && limit === 'runs').length, 90);
  t.match(await readAuditRecords(daemon, { type: 'budget.warning' }), [{ percent: 75 }, { percent: 95 }]);
});

await t.test("a job's time limit is lowered to the remaining budget", async (t) => {
  t.match(await daemon.run({ argv: ['sleep', '600'], task: 'short-time' }), { outcome: 'wallTime' });
  t.match(await expectRefusal(daemon.run({ argv: ['true'], task: 'short-time' })), {
    ...BUDGET_EXCEEDED_ERROR,
    limit: 'wallTime',
  });
});

await t.test('the gateway blocks a network request that exceeds the budget', async (t) => {
  const { host, requests } = await startHttpServer(t);
  const job = {
    policy: { network: { allow: [host] } },
    shell: `curl -s -m 20 -H 'Connection: close' http://${host}/[1-4]`,
  };
  await daemon.run(job);
  t.equal(requests.splice(0).length, 4);
  t.match(await daemon.run({ ...job, task: 'two-requests' }), { denials: [{ rule: 'budget.networkRequests' }] });
  t.equal(requests.length, 2);
});

await t.test('the repeats budget refuses an identical call and admits a different one', async (t) => {
  const runCode = (code, limits) => daemon.run({ code, limits, task: 'no-repeats' });
  t.match([await runCode('1'), await runCode('2')], [{ value: 1 }, { value: 2 }]);
  t.match(await expectRefusal(runCode('1', { wallTime: '9s' })), { ...BUDGET_EXCEEDED_ERROR, limit: 'repeats' });
});

await t.test('budget usage persists across SIGKILL until the owner resets it', async (t) => {
  await daemon.stop('SIGKILL');
  await daemon.start();
  const job = { argv: ['true'], task: 'ten-runs' };
  t.match(await expectRefusal(daemon.run(job)), BUDGET_EXCEEDED_ERROR);
  await daemon.call('budgets.reset', { account: 'task:ten-runs' });
  t.match(await daemon.run(job), { exitCode: 0 });
});
