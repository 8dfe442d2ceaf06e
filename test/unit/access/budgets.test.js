import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { appendFileSync, mkdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { createInterface } from 'node:readline';
import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import t from 'tap';
import { Budgets } from '../../../src/access/budgets/budgets.ts';
import { getBudgetScopes, getVisibleBudgetScopes } from '../../../src/access/budgets/scopes.ts';
import { DAY_MS, createTempDirectory } from '../../support/audit-fixtures.js';
import { parseConfig, getTokenPrincipal, FakeRecorder } from './fixtures.js';

const MINUTE_MS = 60_000;
const baseRequest = { limits: { wallTime: 10 * MINUTE_MS, cpuTime: Infinity }, call: 'same' };
const createExpectedError = (limit) => ({ code: 'BUDGET_EXCEEDED', message: limit, details: { limit } });

function openBudgets(t, budget, options, path = join(createTempDirectory(t), 'state/budgets.jsonl')) {
  const auditLog = new FakeRecorder();
  const budgets = new Budgets(path, auditLog, options);
  t.teardown(() => budgets[Symbol.asyncDispose]());
  const scopes = [{ account: 'principal:a', budget }];
  const reserveBudget = (overrides) => budgets.reserve(scopes, { ...baseRequest, ...overrides });
  const consumeBudget = async (overrides) => (await reserveBudget(overrides)).commitUsage({ wallTime: 1, cpuTime: 1 });
  const getSpentAmounts = () => budgets.getReport(scopes)[0].spent;
  return {
    budgets,
    scopes,
    auditLog,
    path,
    reserveBudget,
    consumeBudget,
    getSpentAmounts,
    reopenBudgets: () => openBudgets(t, budget, options, path),
  };
}

t.test('reserve admits exactly 10 of 100 parallel calls against a budget of 10', async (t) => {
  for (const [limit, allowedAmount] of Object.entries({
    runs: 10,
    repeats: 10,
    cost: 1,
    wallTime: 1000,
    cpuTime: 1000,
  })) {
    const { reserveBudget } = openBudgets(t, { [limit]: allowedAmount });
    const runJob = async () => {
      const reservation = await reserveBudget({ cost: 0.1 });
      await yieldToEventLoop();
      reservation.commitUsage({ wallTime: 100, cpuTime: 100 });
    };
    const rejections = (await Promise.allSettled(Array.from({ length: 100 }, runJob))).filter(({ reason }) => reason);
    t.strictSame(
      rejections.map(({ reason }) => reason.details.limit),
      Array(90).fill(limit),
      limit,
    );
  }
});

t.test('reserve lowers the limits to the remaining time', async (t) => {
  const { reserveBudget } = openBudgets(t, { wallTime: MINUTE_MS, cpuTime: 5000 });
  const firstReservation = await reserveBudget();
  t.strictSame(firstReservation.limits, { wallTime: MINUTE_MS, cpuTime: 5000 });
  const pendingReservation = reserveBudget();
  firstReservation.commitUsage({ wallTime: 20_000, cpuTime: 1000 });
  firstReservation.commitUsage({ wallTime: 20_000, cpuTime: 1000 });
  t.strictSame((await pendingReservation).limits, { wallTime: 40_000, cpuTime: 4000 });
});

t.test('reserve never allocates time that a running job has reserved', async (t) => {
  const { reserveBudget } = openBudgets(t, { wallTime: 15 * MINUTE_MS }, { waitTimeoutMs: 5 });
  t.strictSame(
    [(await reserveBudget()).limits.wallTime, (await reserveBudget()).limits.wallTime],
    [10 * MINUTE_MS, 5 * MINUTE_MS],
  );
  await t.rejects(reserveBudget(), { ...createExpectedError('wallTime'), message: /running jobs have reserved/ });
});

t.test("reserve rejects with the signal's reason if it aborts during the wait", async (t) => {
  const { reserveBudget } = openBudgets(t, { wallTime: MINUTE_MS });
  await reserveBudget();
  const abortController = new AbortController();
  const pendingReservation = reserveBudget({ signal: abortController.signal });
  abortController.abort(new Error('client disconnected'));
  await t.rejects(pendingReservation, /client disconnected/);
});

t.test('cancel refunds a reservation, and disposal charges the elapsed time', async (t) => {
  let nowMs = 0;
  const { reserveBudget, getSpentAmounts } = openBudgets(t, { runs: 1, repeats: 1 }, { now: () => nowMs });
  (await reserveBudget({ cost: 3 })).cancel();
  t.has(getSpentAmounts(), { runs: 0, cost: 0 });
  const reservation = await reserveBudget();
  nowMs += 700;
  reservation[Symbol.dispose]();
  t.has(getSpentAmounts(), { runs: 1, wallTime: 700 });
});

t.test('reserve records one budget.warning at 75% and one at 95%', async (t) => {
  const { consumeBudget, auditLog } = openBudgets(t, { runs: 20 });
  for (let i = 0; i < 20; i++) await consumeBudget({ context: { principal: 'a' } });
  t.strictSame(
    auditLog.events.map(({ percent, spent }) => [percent, spent]),
    [
      [75, 15],
      [95, 19],
    ],
  );
  t.has(auditLog.events[0], { type: 'budget.warning', principal: 'a', limit: 'runs', allowed: 20 });
});

t.test('Budgets persists networkRequests and repeats usage across a restart until reset', async (t) => {
  const originalFixture = openBudgets(t, { networkRequests: 2, repeats: 1 });
  await originalFixture.consumeBudget({ call: { a: 1, b: 2 } });
  await originalFixture.consumeBudget({ call: { a: 2 } });
  originalFixture.budgets.chargeNetworkRequest(originalFixture.scopes);
  const { budgets, scopes, consumeBudget, reopenBudgets } = originalFixture.reopenBudgets();
  budgets.chargeNetworkRequest(scopes);
  t.throws(() => budgets.chargeNetworkRequest(scopes), createExpectedError('networkRequests'));
  await t.rejects(consumeBudget({ call: { b: 2, a: 1 } }), createExpectedError('repeats'));
  t.throws(() => budgets.checkRequest(scopes, { call: { a: 2 } }), createExpectedError('repeats'));
  budgets.reset(scopes[0]);
  await t.resolves(reopenBudgets().consumeBudget({ call: { a: 2 } }));
});

t.test('reserve resets usage in a new period, but not when the clock moves backward', async (t) => {
  let nowMs = Date.UTC(2030, 0, 5, 1);
  const { consumeBudget, reopenBudgets } = openBudgets(t, { runs: 1, per: 'day' }, { now: () => nowMs });
  await consumeBudget();
  for (const stepMs of [DAY_MS / 2, -DAY_MS, DAY_MS]) {
    nowMs += stepMs;
    await t.rejects(consumeBudget(), createExpectedError('runs'));
  }
  nowMs += DAY_MS / 2;
  await consumeBudget();
  await t.rejects(reopenBudgets().consumeBudget(), createExpectedError('runs'));
});

t.test('reserve charges both the task and the principal budget, and neither on a refusal', async (t) => {
  const principals = { a: { tasks: ['x'], budget: { runs: 2 } }, b: {}, admin: { roles: ['owner'] } };
  const config = parseConfig({ principals, budgets: { x: { runs: 1 } } });
  const { budgets } = openBudgets(t, {});
  const reserveBudget = (task) =>
    budgets.reserve(getBudgetScopes(config, getTokenPrincipal(config, 'a'), task), baseRequest);
  await reserveBudget('x');
  await t.rejects(reserveBudget('x'), { details: { account: 'task:x' } });
  await reserveBudget();
  await t.rejects(reserveBudget(), { details: { account: 'principal:a' } });
  t.throws(() => getBudgetScopes(config, getTokenPrincipal(config, 'b'), 'x'), { code: 'NOT_FOUND' });
  t.strictSame(
    Object.keys(principals).map((name) => getVisibleBudgetScopes(config, getTokenPrincipal(config, name)).length),
    [2, 0, 2],
  );
});

t.test('Budgets charges a job interrupted by a crash its maximum usage once', async (t) => {
  let nowMs = 0;
  const { reserveBudget, reopenBudgets, path } = openBudgets(t, { wallTime: 60 * MINUTE_MS }, { now: () => nowMs });
  await reserveBudget();
  appendFileSync(path, '[{"name":"torn');
  nowMs = 5000;
  t.has(reopenBudgets().getSpentAmounts(), { runs: 1, wallTime: 5000 });
  nowMs = DAY_MS;
  t.has(reopenBudgets().getSpentAmounts(), { runs: 1, wallTime: 5000 });
});

t.test('Budgets counts every reserved run after SIGKILL', async (t) => {
  const path = join(createTempDirectory(t), 'budgets.jsonl');
  let startedCount = 0;
  for (let iteration = 0; iteration < 5; iteration++) {
    const args = [join(import.meta.dirname, 'budget-consumer.js'), path];
    const child = spawn(process.execPath, args, { stdio: ['ignore', 'pipe', 'inherit'], env: {} });
    const killAtCount = startedCount + 1 + iteration * 20;
    createInterface(child.stdout).on('line', () => ++startedCount === killAtCount && child.kill('SIGKILL'));
    t.strictSame(await once(child, 'close'), [null, 'SIGKILL']);
  }
  const [{ spent }] = openBudgets(t, {}, {}, path).budgets.getReport([{ account: 'task:t', budget: {} }]);
  t.ok(spent.runs >= startedCount && spent.runs <= startedCount + 5, `${spent.runs} charged for ${startedCount}`);
});

t.test('Budgets compacts its file, and recreates it if removed', async (t) => {
  const { consumeBudget, path, reopenBudgets } = openBudgets(t, { runs: 1e6 });
  for (let i = 0; i < 15_000; i++) await consumeBudget();
  t.ok(statSync(path).size < 4.1 * 2 ** 20);
  rmSync(path);
  await consumeBudget();
  t.equal(reopenBudgets().getSpentAmounts().runs, 15_001);
});

t.test('reserve rejects with AUDIT_UNAVAILABLE if the file is unwritable or corrupt', async (t) => {
  const { consumeBudget, path, getSpentAmounts, reopenBudgets } = openBudgets(t, { runs: 5 });
  await consumeBudget();
  rmSync(dirname(path), { recursive: true });
  writeFileSync(dirname(path), '');
  await t.rejects(consumeBudget(), { code: 'AUDIT_UNAVAILABLE' });
  rmSync(dirname(path));
  mkdirSync(dirname(path));
  await consumeBudget();
  t.strictSame([getSpentAmounts().runs, reopenBudgets().getSpentAmounts().runs], [2, 2]);
  for (const text of ['', '{"version":2}\n', '{"version":1}\n[{}]\n']) {
    writeFileSync(path, text);
    await t.rejects(reopenBudgets().consumeBudget(), { code: 'AUDIT_UNAVAILABLE', message: path });
  }
});

t.test('reserve resets usage daily after a forward clock jump is corrected, across restarts', async (t) => {
  const startMs = Date.UTC(2030, 0, 5, 1);
  let nowMs = startMs + 400 * DAY_MS;
  const { consumeBudget, reopenBudgets } = openBudgets(t, { runs: 1, per: 'day' }, { now: () => nowMs });
  await consumeBudget();
  nowMs = startMs;
  await t.rejects(reopenBudgets().consumeBudget(), createExpectedError('runs'));
  for (const day of [1, 2]) {
    nowMs = startMs + day * DAY_MS;
    await t.resolves(reopenBudgets().consumeBudget());
    await t.rejects(reopenBudgets().consumeBudget(), createExpectedError('runs'));
  }
});

t.test('reserve with a budget rejects after truncation at any byte, until the file is restored', async (t) => {
  const { consumeBudget, path, budgets, scopes } = openBudgets(t, { runs: 2 });
  await consumeBudget();
  await consumeBudget();
  await budgets[Symbol.asyncDispose]();
  const bytes = readFileSync(path);
  const messages = new Set();
  let truncatedBudgets;
  for (let length = 0; length < bytes.length; length++) {
    writeFileSync(path, bytes.subarray(0, length));
    truncatedBudgets = new Budgets(path, new FakeRecorder());
    messages.add(await truncatedBudgets.reserve(scopes, baseRequest).catch(({ message }) => message));
  }
  const recoveryHint = 'Restore it from a backup, or remove it to reset every budget.';
  t.strictSame([...messages], [`Cannot read the budget usage from ${path}: the file is truncated. ${recoveryHint}`]);
  await t.resolves(truncatedBudgets.reserve([], baseRequest));
  writeFileSync(path, bytes);
  await t.rejects(truncatedBudgets.reserve(scopes, baseRequest), createExpectedError('runs'));
});
