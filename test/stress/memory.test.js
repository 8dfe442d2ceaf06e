import t from 'tap';
import { startDaemon, waitUntil } from '../support/daemon.js';
import { openConnection, startBlockedJob } from '../support/daemon-fixtures.js';

const getOutcome = (responsePromise) =>
  responsePromise.then(
    () => 'ok',
    ({ code, message }) => code ?? message,
  );

t.test('run succeeds or gets BUSY for 72 queued requests with 950,000 objects each', async (t) => {
  const daemon = await startDaemon(t, { config: { ceiling: { jobs: 1 } } });
  const blockedJob = await startBlockedJob(await openConnection(t, daemon));
  const input = Array(950_000).fill({});
  const pendingOutcomes = Array.from({ length: 72 }, () => getOutcome(daemon.run({ code: '1', input })));
  t.equal(await pendingOutcomes.at(-1), 'BUSY');
  t.match(await daemon.call('health'), { ok: true });
  await blockedJob.release();
  t.same(new Set(await Promise.all(pendingOutcomes)), new Set(['ok', 'BUSY']));
});

t.test('process.read retains at most 256 MB for 64 finished processes with 20 MB of output each', async (t) => {
  const daemon = await startDaemon(t);
  const { sandbox } = await daemon.call('sandbox.open', { workspace: daemon.createWorkspace() });
  const processIds = [];
  for (let processCount = 0; processCount < 64; processCount++) {
    const shell = 'head -c 10000000 /dev/zero; head -c 10000000 /dev/zero >&2';
    const { process } = await daemon.call('process.start', { sandbox, shell });
    await daemon.call('process.wait', { sandbox, process });
    processIds.push(process);
  }
  let retainedBytes = 0;
  for (const process of processIds) {
    for (const stream of ['stdout', 'stderr'])
      retainedBytes +=
        1e7 - (await daemon.call('process.read', { sandbox, process, stream, encoding: 'base64' })).offset;
  }
  t.ok(retainedBytes > 0 && retainedBytes <= 256 * 2 ** 20, `${retainedBytes} bytes are retained`);
  const { metrics } = await daemon.call('metrics');
  const residentBytes = metrics.find(({ name }) => name === 'process_resident_memory_bytes').values[0].value;
  t.ok(residentBytes < 2 ** 30, `${residentBytes} bytes are resident`);
});

t.test('process.start gets BUSY when retained parameters fill their quota, until the sandbox closes', async (t) => {
  const daemon = await startDaemon(t);
  const openSandbox = async () => (await daemon.call('sandbox.open', { workspace: daemon.createWorkspace() })).sandbox;
  const argv = ['true', ...Array(100_000).fill('')];
  const startProcess = (sandbox) => getOutcome(daemon.call('process.start', { sandbox, argv }));
  const sandbox = await openSandbox();
  let outcome = 'ok';
  for (let processCount = 0; processCount < 64 && outcome === 'ok'; processCount++)
    outcome = await startProcess(sandbox);
  t.equal(outcome, 'BUSY');
  await daemon.call('sandbox.close', { sandbox });
  t.equal(await startProcess(await openSandbox()), 'ok');
});

t.test('a tool call throws when pending arguments fill their quota, and run.cancel releases the quota', async (t) => {
  const daemon = await startDaemon(t);
  const code = `const args = Array(4_000_000).fill(0);
    await Promise.race([1, 2, 3, 4].map(() => tools.wait(args))).catch((error) => tools.report(error.message))`;
  const pendingRun = daemon.run({ code, tools: ['wait', 'report'] });
  const toolCall = await waitUntil(() => daemon.client.notifications.find(({ params }) => params.name === 'report'));
  t.match(toolCall.params.args, /tool arguments of running code may use at most/);
  await daemon.call('run.cancel', { id: pendingRun.id });
  await pendingRun;
  t.equal((await daemon.run({ code: 'Array(4_000_000).fill(0)' })).value.length, 4_000_000);
});
