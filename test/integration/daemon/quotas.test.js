import t from 'tap';
import { startDaemon, waitUntil } from '../../support/daemon.js';
import {
  openConnection,
  startBlockedJob,
  readAuditRecords,
  expectRefusal,
  connectAsPrincipal,
} from '../../support/daemon-fixtures.js';

const agentPermissions = { policies: ['sealed'] };
const principals = {
  unlimited: agentPermissions,
  concurrencyLimited: { ...agentPermissions, concurrency: 1 },
  timeLimited: { ...agentPermissions, budget: { wallTime: '1h' } },
  lowBudget: { ...agentPermissions, budget: { wallTime: '5m' } },
  sandboxLimited: { ...agentPermissions, sandboxes: 2, budget: { runs: 1 } },
  admin: { roles: ['owner'] },
};
const daemon = await startDaemon(t, { config: { ceiling: { jobs: 2 }, principals } });
const [unlimitedClient, concurrencyLimitedClient, timeLimitedClient, lowBudgetClient, sandboxLimitedClient, admin] =
  await Promise.all(Object.keys(principals).map((name) => connectAsPrincipal(t, daemon, name)));

await t.test("a command's background processes are killed under a time budget or a concurrency limit", async (t) => {
  const startBackgroundProcess = async (client) => {
    const sandboxRef = await client.call('sandbox.open', {});
    const { stdout, notices } = await client.run({ ...sandboxRef, shell: 'sleep 600 >/dev/null 2>&1 & echo $!' });
    const stateResult = await client.run({ ...sandboxRef, shell: `grep -s State /proc/${stdout.trim()}/status` });
    await client.call('sandbox.close', sandboxRef);
    return { isAlive: /State:\s+[RSD]/.test(stateResult.stdout), notices };
  };
  t.same(await startBackgroundProcess(unlimitedClient), { isAlive: true, notices: undefined });
  for (const client of [concurrencyLimitedClient, timeLimitedClient])
    t.match(await startBackgroundProcess(client), { isAlive: false, notices: [/process\.start/] });
});

await t.test("sandbox.open is refused above the principal's limit, or when its budget is exhausted", async (t) => {
  await expectRefusal(sandboxLimitedClient.call('sandbox.open', { writes: 'staged' }));
  const results = await Promise.allSettled([1, 2, 3].map(() => sandboxLimitedClient.call('sandbox.open', {})));
  t.match(results, [{ status: 'fulfilled' }, { status: 'fulfilled' }, { reason: { code: 'BUSY' } }]);
  await t.resolves(unlimitedClient.call('sandbox.open', {}));
  await sandboxLimitedClient.call('sandbox.close', results[0].value);
  await sandboxLimitedClient.call('sandbox.close', await sandboxLimitedClient.call('sandbox.open', {}));
  await sandboxLimitedClient.run({ argv: ['true'] });
  t.match(await expectRefusal(sandboxLimitedClient.call('sandbox.open', {})), { code: 'BUDGET_EXCEEDED' });
});

await t.test('a job that waits for budget time releases its scheduler slot', async (t) => {
  const limits = { wallTime: '5m' };
  const blockedJob = await startBlockedJob(lowBudgetClient, { limits });
  const pendingRun = lowBudgetClient.run({ argv: ['true'], limits });
  await waitUntil(async () => (await admin.call('status')).jobs.running === 2);
  t.match(await unlimitedClient.run({ argv: ['true'] }), { exitCode: 0 });
  t.match(await blockedJob.release(), { outcome: 'exited' });
  t.match(await pendingRun, { exitCode: 0 });
});

await t.test("a caller's refusals above the rate limit are counted in one refusal.suppressed record", async (t) => {
  const anonymousClient = await openConnection(t, daemon);
  anonymousClient.socket.write(`${JSON.stringify(Array(2000).fill(1))}\n`);
  t.equal((await waitUntil(() => anonymousClient.notifications[0])).length, 2000);
  await expectRefusal(unlimitedClient.call('status'));
  await daemon.stop();
  const allRecords = await readAuditRecords(daemon, { type: 'refusal' });
  const writtenCount = allRecords.filter(({ type, principal }) => type === 'refusal' && !principal).length;
  t.ok(writtenCount >= 200 && writtenCount < 220);
  t.match(allRecords.slice(-2), [
    { type: 'refusal', principal: 'unlimited' },
    { type: 'refusal.suppressed', count: 2000 - writtenCount },
  ]);
});
