import t from 'tap';
import { startDaemon, waitUntil } from '../../support/daemon.js';
import { waitForApproval, startBlockedJob, readAuditRecords, expectRefusal } from '../../support/daemon-fixtures.js';

const env = { PENDING: 'canary-pending-4471', REFUSED: 'canary-refused-5582', NAMED: 'canary-named-6693' };
const config = { approvals: { policies: ['read-only'] }, budgets: { none: { runs: 0 } } };
const daemon = await startDaemon(t, { config, env });
const createSecretPolicy = (name) => ({ secrets: { [name]: { fromEnv: name, reveal: true } } });
const SHA256_PATTERN = /^[0-9a-f]{64}$/;
const readLastRecord = async (type) => (await readAuditRecords(daemon, { type })).at(-1);

await t.test('a secret is redacted from the records of requests that never ran', async (t) => {
  await expectRefusal(daemon.run({ policy: createSecretPolicy('REFUSED'), argv: ['echo', env.REFUSED], cwd: '/etc' }));
  t.same((await readLastRecord('refusal')).content.params.argv, ['echo', '[redacted:REFUSED]']);

  const policy = { extends: 'read-only', ...createSecretPolicy('PENDING'), env: { set: { PIN: 'canary-pin' } } };
  const job = daemon.run({ policy, workspace: daemon.createWorkspace(), argv: ['echo', env.PENDING] });
  await waitForApproval(daemon);
  await daemon.call('run.cancel', { id: job.id });
  await job;
  t.match((await readLastRecord('approval.request')).content.request, {
    argv: ['echo', '[redacted:PENDING]'],
    policy: { env: { set: ['PIN'] } },
  });
  t.same(await readAuditRecords(daemon, { text: 'canary' }), []);
});

await t.test('a secret is redacted from the names of staged changes', async (t) => {
  const policy = { filesystem: { write: ['$WORKSPACE'] }, ...createSecretPolicy('NAMED') };
  const sandboxRef = await daemon.call('sandbox.open', {
    policy,
    workspace: daemon.createWorkspace(),
    writes: 'staged',
  });
  await daemon.run({ ...sandboxRef, shell: 'touch a-$NAMED' });
  await daemon.call('sandbox.apply', sandboxRef);
  await daemon.run({ ...sandboxRef, shell: 'touch b-$NAMED' });
  await daemon.call('sandbox.close', sandboxRef);
  await daemon.call('sandbox.discard', sandboxRef);
  t.match(await readLastRecord('sandbox.apply'), { content: { changes: [{ path: 'a-[redacted:NAMED]' }] } });
  t.match(await readLastRecord('sandbox.discard'), { content: { changes: [{ path: 'b-[redacted:NAMED]' }] } });
});

await t.test('request and refusal records include the sandbox, task and policy hash', async (t) => {
  const sandboxRef = await daemon.call('sandbox.open', {});
  const commonFields = { ...sandboxRef, manifestHash: SHA256_PATTERN, policyHash: SHA256_PATTERN };
  await daemon.call('process.list', sandboxRef);
  t.match(await readLastRecord('request'), { ...commonFields, method: 'process.list' });
  await expectRefusal(daemon.run({ ...sandboxRef, argv: ['true'], task: 'none' }));
  t.match(await readLastRecord('refusal'), { ...commonFields, task: 'none', code: 'BUDGET_EXCEEDED' });
  await expectRefusal(daemon.run({ argv: ['true'], cwd: '/etc' }));
  t.match(await readLastRecord('refusal'), {
    manifestHash: SHA256_PATTERN,
    policyHash: SHA256_PATTERN,
    code: 'FORBIDDEN',
  });
});

await t.test('a denial is recorded once, while its job is running', async (t) => {
  const shell = 'echo > /usr/denied; echo > /usr/denied; cat';
  const job = await startBlockedJob(daemon.client, { argv: undefined, shell });
  const readDenials = () => readAuditRecords(daemon, { type: 'denial', text: '/usr/denied' });
  const { runId } = await waitUntil(async () => (await readDenials())[0]);
  t.match(await job.release(), { runId });
  t.equal((await readDenials()).length, 1);
});
