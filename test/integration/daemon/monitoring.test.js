import t from 'tap';
import { getTokenDirectory, TokenStore } from '../../../src/access/tokens.ts';
import { connect } from '../../../src/client/index.ts';
import { startDaemon, waitUntil } from '../../support/daemon.js';
import {
  runCli,
  openConnection,
  startBlockedJob,
  readAuditRecords,
  expectRefusal,
  connectAsPrincipal,
  writeConfig,
  writePolicies,
} from '../../support/daemon-fixtures.js';

const agentPermissions = { policies: ['sealed', 'restricted'], tools: ['greet'] };
const greetTool = { description: 'Greets', argv: ['echo', 'hello'], sideEffects: 'none' };
const daemon = await startDaemon(t);
writePolicies(daemon, { restricted: {} });
const config = {
  logLevel: 'info',
  principals: {
    admin: { roles: ['owner'] },
    auditor: { roles: ['owner'] },
    ann: agentPermissions,
    bob: agentPermissions,
  },
  tools: { greet: greetTool },
  approvals: { policies: ['restricted'] },
};
writeConfig(daemon, config);
await daemon.call('reload');
const admin = await connectAsPrincipal(t, daemon, 'admin');
const adminEnv = { CORDON_TOKEN: admin.token };

async function startWatcher(t, principal) {
  const client = await connectAsPrincipal(t, daemon, principal);
  const watchErrorPromise = client.call('watch').catch((error) => error);
  await waitUntil(() => client.notifications.length > 0);
  const collectUpdates = (key) => client.notifications.flatMap(({ params }) => params[key] ?? []);
  const waitForEnd = ({ runId }) =>
    waitUntil(() => collectUpdates('jobs').find((job) => job.runId === runId && job.ending));
  const getOutput = () => collectUpdates('output').reduce((text, { data }) => text + data, '');
  return { ...client, watchErrorPromise, collectUpdates, waitForEnd, getOutput };
}

await t.test('watch sends every job to an owner, and only its own approvals to an agent', async (t) => {
  const [ownerWatcher, annWatcher, bobWatcher] = await Promise.all(
    ['admin', 'ann', 'bob'].map((name) => startWatcher(t, name)),
  );
  const ann = await connectAsPrincipal(t, daemon, 'ann');
  const runningJob = await startBlockedJob(ann);
  await ann.call('run.stdin', { id: runningJob.resultPromise.id, data: 'live output\n' });
  await waitUntil(() => ownerWatcher.getOutput() === 'live output\n');
  t.match(await ownerWatcher.waitForEnd(await runningJob.release()), {
    principal: 'ann',
    command: 'cat',
    ending: { exitCode: 0 },
  });
  t.match(await ownerWatcher.waitForEnd(await ann.call('tools.call', { name: 'greet' })), {
    command: 'greet',
    runtime: 'tool',
  });
  t.match(await expectRefusal(bobWatcher.call('watch')), { code: 'BUSY' });

  const pendingRun = expectRefusal(ann.run({ policy: 'restricted', argv: ['true'] }));
  const { approval } = await waitUntil(() => ownerWatcher.collectUpdates('approvals')[0]);
  await waitUntil(() => annWatcher.collectUpdates('approvals')[0]);
  await admin.call('approvals.decide', { approval, approve: false });
  await pendingRun;
  t.match(await waitUntil(() => ownerWatcher.collectUpdates('jobs').find((job) => job.ending && !job.started)), {
    ending: { outcome: 'refused', message: 'admin denied the request.' },
  });
  t.same(
    [annWatcher.collectUpdates('jobs'), annWatcher.collectUpdates('output'), bobWatcher.collectUpdates('approvals')],
    [[], [], []],
  );
});

await t.test('watch redacts commands, output and values', async (t) => {
  const ownerWatcher = await startWatcher(t, 'admin');
  await admin.call('secret.set', { name: 'WORD', value: 'canary-value' });
  const text = `canary-value ghp_${'canary'.repeat(5)}`;
  const result = await admin.run({ code: `console.log('${text}'); '${text}'` });
  t.equal(result.value, text);
  t.match(await ownerWatcher.waitForEnd(result), { ending: { value: '"[redacted:WORD] [redacted]"' } });
  t.equal(ownerWatcher.getOutput(), '[redacted:WORD] [redacted]\n');
  t.notMatch(JSON.stringify(ownerWatcher.notifications), /canary/);
});

await t.test('a watcher that does not read does not block a job', async (t) => {
  const ownerWatcher = await startWatcher(t, 'admin');
  ownerWatcher.socket.pause();
  const result = await admin.run({ shell: 'yes | head -c 50000000', limits: { output: 1000 } });
  t.match(result, { outcome: 'exited', exitCode: 0 });
});

await t.test('watch ends when its role is removed or its token is revoked', async (t) => {
  const auditorWatcher = await startWatcher(t, 'auditor');
  writeConfig(daemon, { ...config, principals: { ...config.principals, auditor: agentPermissions } });
  await admin.call('reload');
  t.match(await auditorWatcher.watchErrorPromise, {
    code: 'FORBIDDEN',
    message: /roles of principal "auditor" changed/,
  });
  const { watchErrorPromise, tokenId } = await startWatcher(t, 'ann');
  await new TokenStore(getTokenDirectory(daemon.stateDir)).revoke(tokenId);
  t.match(await watchErrorPromise, { code: 'FORBIDDEN' });
});

await t.test('metrics counts jobs and refusals, requires the owner role, and has a fixed set of series', async (t) => {
  const scrapeMetrics = async () => (await runCli(daemon, ['metrics'], adminEnv)).stdout;
  const getMetricValue = (text, series) => Number(text.split(`\n${series} `)[1].split('\n')[0]);
  const listSeries = (text) => text.split('\n').map((line) => line.replace(/ \S+$/, ''));
  const metricsBefore = await scrapeMetrics();
  await admin.run({ code: 'throw new Error()' });
  await admin.run({ workspace: daemon.createWorkspace(), shell: 'touch /usr/nothing' });
  await expectRefusal(admin.call('unknown-method'));
  const metricsAfter = await scrapeMetrics();
  const getIncrease = (name) => getMetricValue(metricsAfter, name) - getMetricValue(metricsBefore, name);
  t.equal(getIncrease('cordon_jobs_total{outcome="threw"}'), 1);
  t.equal(getIncrease('cordon_refusals_total{code="INVALID_REQUEST"}'), 1);
  t.equal(getIncrease('cordon_denials_total{kind="write"}'), 1);
  t.equal(getIncrease('cordon_job_duration_seconds_bucket{le="+Inf"}'), 2);
  t.equal(getIncrease('cordon_job_wait_seconds_count'), 2);
  t.same(listSeries(metricsAfter), listSeries(metricsBefore));
  t.match(await expectRefusal((await connectAsPrincipal(t, daemon, 'ann')).call('metrics')), { code: 'FORBIDDEN' });
});

await t.test('health needs no token, writes no audit record, and fails without a backend or a daemon', async (t) => {
  t.same(await runCli(daemon, ['health']), { status: 0, stdout: 'healthy\n', stderr: '' });
  t.same(await readAuditRecords(daemon, { text: '"method":"health"' }), []);
  t.match(await runCli(daemon, ['health'], { CORDON_SOCKET: `${daemon.socket}2` }), { status: 3, stdout: /no daemon/ });
  const unhealthyDaemon = await startDaemon(t, {
    config: { backends: { pin: 'bubblewrap', bubblewrap: { path: '/nonexistent/bwrap' } } },
  });
  t.same((await unhealthyDaemon.call('health')).checks, { accepting: true, backend: false, ledger: true, build: true });
  t.match(await runCli(unhealthyDaemon, ['health']), { status: 1, stdout: /^unhealthy: no backend/ });
});

await t.test('a traceparent from a request, a client or the CLI is in the audit log and the daemon log', async (t) => {
  const createTraceparent = (digit) => `00-${digit.repeat(32)}-${'b'.repeat(16)}-01`;
  const readRecordTypes = async (digit) =>
    (await readAuditRecords(daemon, { traceId: digit.repeat(32) })).map(({ type }) => type);
  await admin.run({
    workspace: daemon.createWorkspace(),
    shell: 'touch /usr/nothing',
    traceparent: createTraceparent('1'),
  });
  t.same(await readRecordTypes('1'), ['run.start', 'denial', 'run.end']);
  await waitUntil(() => daemon.log.includes(`"traceId":"${'1'.repeat(32)}","spanId":"${'b'.repeat(16)}"`));
  await expectRefusal(admin.run({ misspelt: true, traceparent: createTraceparent('2') }));
  t.same(await readRecordTypes('2'), ['refusal']);
  await waitUntil(() => daemon.log.includes(`"code":"INVALID_REQUEST","traceId":"${'2'.repeat(32)}"`));
  t.equal(daemon.log.match(/"job ended"/g).length, 1, 'the earlier jobs had no traceparent, and were not logged');

  const cordon = await connect({ socket: daemon.socket, token: admin.token, traceparent: createTraceparent('3') });
  t.teardown(() => cordon.close());
  const sandbox = await cordon.open({ workspace: daemon.createWorkspace() });
  await sandbox.files.write('note', 'text');
  await sandbox.run({ argv: ['true'], traceparent: createTraceparent('4') });
  t.ok((await readRecordTypes('3')).includes('file.write'));
  t.same(await readRecordTypes('4'), ['run.start', 'run.end']);

  await runCli(daemon, ['eval', '1'], { ...adminEnv, TRACEPARENT: createTraceparent('5') });
  t.match((await runCli(daemon, ['audit', 'query', '--trace', '5'.repeat(32)])).stdout, /run\.start[^]*run\.end/);
  t.match(await runCli(daemon, ['eval', '1'], { ...adminEnv, TRACEPARENT: 'malformed' }), { status: 0, stdout: '1\n' });
  const client = await openConnection(t, daemon);
  for (const traceparent of [
    'malformed',
    createTraceparent('0'),
    `${createTraceparent('1')}-more`,
    `ff${createTraceparent('1').slice(2)}`,
  ]) {
    t.match(await expectRefusal(client.call('hello', { traceparent })), { code: 'INVALID_REQUEST', message: /W3C/ });
  }
  await admin.run({ code: '1', traceparent: `01${createTraceparent('6').slice(2)}-more` });
  t.same(await readRecordTypes('6'), ['run.start', 'run.end']);
});
