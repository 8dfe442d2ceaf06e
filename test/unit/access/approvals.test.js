import t from 'tap';
import { getApprovalReasons, formatSubject } from '../../../src/access/approval-subject.ts';
import { Approvals } from '../../../src/access/approvals.ts';
import { parseConfig, getTokenPrincipal, FakeRecorder, implicitOwner } from './fixtures.js';

const DENIED_ERROR = { code: 'APPROVAL_DENIED' };
const FORBIDDEN_ERROR = { code: 'FORBIDDEN' };
const config = parseConfig({ principals: { agent: {}, other: {}, reviewer: { roles: ['approver', 'agent'] } } });
const createActor = (name) => ({ principal: getTokenPrincipal(config, name), connection: Symbol() });
const subject = { method: 'run', request: { argv: ['pay', '5'], env: { A: '1' } }, policyHash: 'p' };
const baseRequest = { subject, reasons: ['the job makes a payment'], timeoutMs: 60_000 };

function startApproval(requester, overrides) {
  const auditLog = new FakeRecorder();
  const approvals = new Approvals(auditLog);
  const grantPromise = approvals.requestApproval(requester, { ...baseRequest, ...overrides });
  const [{ approval }] = approvals.listPending(requester.principal);
  const submitDecision = (approver, decision) =>
    approvals.submitDecision(approver, { approval, approve: true, ...decision });
  return { auditLog, approvals, grantPromise, submitDecision };
}

t.test(
  'getApprovalReasons reports policies, secrets and side effects; only allowTools exempts a destructive tool',
  async (t) => {
    const countReasons = (approvals, resourceUse) =>
      getApprovalReasons({ ...config.approvals, ...approvals }, { policies: [], secrets: [], ...resourceUse }).length;
    t.equal(
      countReasons({ policies: ['base'], secrets: ['K'] }, { policies: ['child', 'base'], secrets: ['K', 'L'] }),
      2,
    );
    const countReasonsByEffect = (rules) =>
      ['none', 'write', 'destructive'].map((sideEffects) => countReasons(rules, { tool: { name: 't', sideEffects } }));
    t.strictSame(countReasonsByEffect({}), [0, 1, 1]);
    t.strictSame(countReasonsByEffect({ allowWrites: true }), [0, 0, 1]);
    t.strictSame(countReasonsByEffect({ allowTools: ['t'] }), [0, 0, 0]);
    t.equal(
      countReasons(
        { allowTools: ['t'], secrets: ['K'] },
        { secrets: ['K'], tool: { name: 't', sideEffects: 'write' } },
      ),
      1,
    );
  },
);

t.test('requestApproval records the decision, and redeem succeeds only once', async (t) => {
  const { auditLog, grantPromise, submitDecision } = startApproval(createActor('agent'), { context: { runId: 'r' } });
  t.throws(() => submitDecision(createActor('reviewer'), { fingerprint: 'another' }), FORBIDDEN_ERROR);
  submitDecision(createActor('reviewer'));
  t.throws(() => submitDecision(createActor('reviewer')), { code: 'NOT_FOUND' });
  const grant = await grantPromise;
  grant.redeem(structuredClone(subject));
  t.throws(() => grant.redeem(subject), DENIED_ERROR);
  t.has(auditLog.events, [
    { type: 'approval.request', principal: 'agent', runId: 'r', policyHash: 'p' },
    { type: 'approval.end', outcome: 'approved', approver: 'reviewer', approval: grant.approval },
  ]);
});

t.test('redeem rejects a changed request, policy or manifest', async (t) => {
  for (const change of [
    { policyHash: 'q' },
    { manifestHash: 'm' },
    { request: { ...subject.request, env: { A: '2' } } },
  ]) {
    const { grantPromise, submitDecision } = startApproval(createActor('agent'));
    submitDecision(createActor('reviewer'));
    const grant = await grantPromise;
    t.throws(() => grant.redeem({ ...subject, ...change }), DENIED_ERROR);
  }
});

t.test('submitDecision rejects the requester and a non-approver, and listPending omits other principals', async (t) => {
  const { approvals, grantPromise, submitDecision } = startApproval(createActor('reviewer'));
  t.throws(() => submitDecision(createActor('reviewer')), FORBIDDEN_ERROR);
  t.throws(() => submitDecision(createActor('other'), { approve: false }), FORBIDDEN_ERROR);
  t.strictSame(approvals.listPending(createActor('other').principal), []);
  submitDecision(createActor('reviewer'), { approve: false, message: 'not now' });
  await t.rejects(grantPromise, { ...DENIED_ERROR, message: /not now/ });
});

t.test('submitDecision without principals accepts the owner only from another connection', async (t) => {
  const requester = { principal: implicitOwner, connection: 1 };
  const { grantPromise, submitDecision } = startApproval(requester);
  t.throws(() => submitDecision(requester), FORBIDDEN_ERROR);
  submitDecision({ ...requester, connection: 2 });
  await t.resolves(grantPromise);
});

t.test('requestApproval rejects on timeout and on abort, and records expired or withdrawn', async (t) => {
  const expiredRequest = startApproval(createActor('agent'), { timeoutMs: 1 });
  await t.rejects(expiredRequest.grantPromise, { ...DENIED_ERROR, message: /approval request timed out/ });
  const abortController = new AbortController();
  const withdrawnRequest = startApproval(createActor('agent'), { signal: abortController.signal });
  abortController.abort(new Error('client disconnected'));
  await t.rejects(withdrawnRequest.grantPromise, /client disconnected/);
  t.strictSame(
    [expiredRequest, withdrawnRequest].map(({ auditLog }) => auditLog.events[1].outcome),
    ['expired', 'withdrawn'],
  );
  for (const { submitDecision } of [expiredRequest, withdrawnRequest])
    t.throws(() => submitDecision(createActor('reviewer')), { code: 'NOT_FOUND' });
});

t.test('submitDecision throws and leaves the request pending if the approval cannot be recorded', async (t) => {
  const { auditLog, approvals, grantPromise, submitDecision } = startApproval(createActor('agent'));
  auditLog.isUnwritable = true;
  t.throws(() => submitDecision(createActor('reviewer')), { code: 'AUDIT_UNAVAILABLE' });
  await t.rejects(approvals.requestApproval(createActor('agent'), baseRequest), { code: 'AUDIT_UNAVAILABLE' });
  t.equal(approvals.listPending(implicitOwner).length, 1);
  submitDecision(createActor('reviewer'), { approve: false });
  await t.rejects(grantPromise, DENIED_ERROR);
});

t.test('requestApproval rejects with BUSY past 32 pending requests, and with TOO_LARGE past 256KB', async (t) => {
  const approvals = new Approvals(new FakeRecorder());
  const shortTimeoutRequest = { ...baseRequest, timeoutMs: 1 };
  const results = await Promise.allSettled(
    [...Array(33).fill('agent'), 'other'].map((name) =>
      approvals.requestApproval(createActor(name), shortTimeoutRequest),
    ),
  );
  t.strictSame(
    results.slice(-3).map(({ reason }) => reason.code),
    ['APPROVAL_DENIED', 'BUSY', 'APPROVAL_DENIED'],
  );
  const oversizedRequest = { ...shortTimeoutRequest, subject: { ...subject, request: { stdin: 'x'.repeat(2 ** 18) } } };
  await t.rejects(approvals.requestApproval(createActor('agent'), oversizedRequest), { code: 'TOO_LARGE' });
});

t.test('formatSubject includes every character, escaped so that no value can forge a field', async (t) => {
  const request = { shell: 'ls\r\x1b[2K\u202e\u200b\u00a0\x9b\\n\ncwd: "x"', argv: ['a b', ''], stdin: undefined };
  t.strictSame(formatSubject('agent', ['the job makes a payment'], { ...subject, request }).split('\n'), [
    'agent requests run. Approval is required because the job makes a payment.',
    '  shell:',
    String.raw`    "ls\r\u001b[2K\u202e\u200b\u00a0\u009b\\n\n"`,
    String.raw`    "cwd: \"x\""`,
    '  argv: ["a b",""]',
    'Policy hash: p',
  ]);
});
