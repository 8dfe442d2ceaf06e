// Runs examples/access unchanged, except for its directory and its two hosts.
import { existsSync, readFileSync, symlinkSync } from 'node:fs';
import { dirname, join } from 'node:path';
import t from 'tap';
import { CHECKOUT_DIRECTORY, startDaemon, writeFiles } from '../../support/daemon.js';
import {
  runCli,
  openConnection,
  waitForApproval,
  readAuditRecords,
  expectRefusal,
  connectAsPrincipal,
  startHttpServer,
} from '../../support/daemon-fixtures.js';

const API_KEY = 'canary-billing-key-5531';
const [invoiceServer, mailServer, unlistedServer] = await Promise.all([
  startHttpServer(t),
  startHttpServer(t),
  startHttpServer(t),
]);
const daemon = await startDaemon(t);
const reportsWorkspace = daemon.createWorkspace({ 'q1.txt': 'profit' });
const payrollWorkspace = daemon.createWorkspace({ 'pay.txt': 'private' });

const readExample = (name) =>
  readFileSync(join(CHECKOUT_DIRECTORY, 'examples/access', name), 'utf8')
    .replaceAll('/srv/reports', reportsWorkspace)
    .replaceAll('https:', 'http:')
    .replaceAll('invoices.example.com:443', invoiceServer.host)
    .replaceAll('mail.example.com:443', mailServer.host);
const fileNames = ['config.yaml', 'policies/billing.yaml'];
writeFiles(dirname(daemon.configFile), Object.fromEntries(fileNames.map((name) => [name, readExample(name)])));
await daemon.call('reload');

const tokenResult = await runCli(daemon, ['token', 'create', 'operator', '--expires', '30d']);
const operatorEnv = { CORDON_TOKEN: tokenResult.stdout.trim() };
const [operator, partner, billing] = await Promise.all(
  ['operator', 'partner', 'billing'].map((name) => connectAsPrincipal(t, daemon, name)),
);
await operator.call('secret.set', { name: 'BILLING_KEY', value: API_KEY });
const FORBIDDEN_ERROR = { code: 'FORBIDDEN' };
const sendInvoice = (id, note) => billing.call('tools.call', { name: 'send-invoice', arguments: { id, note } });

await t.test("a missing or invalid token is refused, even for the daemon's uid", async (t) => {
  t.match(await expectRefusal(daemon.run({ argv: ['true'] })), { ...FORBIDDEN_ERROR, message: /Send a token/ });
  t.match(await expectRefusal(daemon.call('stop')), FORBIDDEN_ERROR);
  const anonymousClient = await openConnection(t, daemon);
  const token = `${operator.token.slice(0, -4)}AAAA`;
  const responses = [anonymousClient.call('hello', { token }), anonymousClient.call('status')].map(expectRefusal);
  t.match(await Promise.all(responses), [FORBIDDEN_ERROR, FORBIDDEN_ERROR]);
});

await t.test('the partner can read the reports workspace, and gets FORBIDDEN for a writable policy', async (t) => {
  const job = { policy: 'read-only', workspace: reportsWorkspace, shell: 'cat q1.txt; touch new' };
  t.match(await partner.run(job), { stdout: 'profit', exitCode: 1 });
  t.notOk(existsSync(join(reportsWorkspace, 'new')));
  t.match(await operator.run({ ...job, policy: 'workspace' }), { exitCode: 0 });
  for (const policy of [undefined, 'workspace', 'billing', { extends: 'read-only' }, daemon.configFile]) {
    t.match(await expectRefusal(partner.run({ ...job, policy })), FORBIDDEN_ERROR);
    t.match(
      await expectRefusal(partner.call('sandbox.open', { policy, workspace: reportsWorkspace })),
      FORBIDDEN_ERROR,
    );
  }
});

await t.test('the partner is refused other directories, with the same error whether or not they exist', async (t) => {
  symlinkSync(payrollWorkspace, join(reportsWorkspace, 'link'));
  const readPayroll = (client, workspace) => client.run({ policy: 'read-only', workspace, argv: ['cat', 'pay.txt'] });
  t.match(await readPayroll(operator, payrollWorkspace), { stdout: 'private' });
  const expected = await expectRefusal(readPayroll(partner, payrollWorkspace));
  t.match(expected, FORBIDDEN_ERROR);
  for (const workspace of [
    `${payrollWorkspace}-absent`,
    join(reportsWorkspace, 'link'),
    join(reportsWorkspace, 'link/pay.txt'),
    `${reportsWorkspace}/..`,
  ]) {
    t.same(await expectRefusal(readPayroll(partner, workspace)), expected);
  }
});

await t.test('the partner gets an empty tools.list, and FORBIDDEN for owner methods', async (t) => {
  t.same(await partner.call('tools.list'), { tools: [] });
  const { message } = await expectRefusal(partner.call('tools.call', { name: 'show-invoice' }));
  t.match(await expectRefusal(partner.call('tools.call', { name: 'x' })), {
    message: message.replace('show-invoice', 'x'),
  });
  for (const method of ['stop', 'reload', 'status', 'doctor', 'secret.list', 'quarantine.list', 'budgets.reset']) {
    t.match(await expectRefusal(partner.call(method)), FORBIDDEN_ERROR, method);
  }
});

await t.test("the billing agent's tools.call injects its secret, and run and sandbox.open are FORBIDDEN", async (t) => {
  const showInvoice = (id) => billing.call('tools.call', { name: 'show-invoice', arguments: { id } });
  t.match(await showInvoice('17'), { stdout: 'served' });
  t.match(invoiceServer.requests, [{ url: '/invoices/17', authorization: `Bearer ${API_KEY}` }]);
  t.match(await expectRefusal(showInvoice('../admin')), { code: 'INVALID_REQUEST' });
  t.match(await expectRefusal(billing.run({ policy: 'billing', shell: 'env' })), FORBIDDEN_ERROR);
  t.match(await expectRefusal(billing.call('sandbox.open')), FORBIDDEN_ERROR);
  t.match(await readAuditRecords(daemon, { type: 'secret.use' }), [{ principal: 'billing', secret: 'BILLING_KEY' }]);
});

await t.test('the billing policy allows two hosts, and injects the secret for one', async (t) => {
  const createCurlCommand = (host) => `curl -s -m 20 -H "Authorization: $BILLING_KEY" http://${host}/probe`;
  const shell = `echo $BILLING_KEY; ${createCurlCommand(mailServer.host)}; ${createCurlCommand(unlistedServer.host)}`;
  const result = await operator.run({ policy: 'billing', shell });
  t.match(result, { stdout: /^cordon_placeholder_.*\nserved$/, exitCode: 7 });
  t.same(unlistedServer.requests, []);
  t.notMatch(JSON.stringify([result, mailServer.requests.splice(0)]), API_KEY);
  await operator.run({
    policy: { network: { allow: [unlistedServer.host] } },
    shell: createCurlCommand(unlistedServer.host),
  });
  t.equal(unlistedServer.requests.length, 1);
});

await t.test('send-invoice runs only after the operator approves it', async (t) => {
  const note = '$(touch x)\x1b[2J';
  const pendingCall = sendInvoice('17', note);
  const { approval } = await waitForApproval(billing);
  t.same(await partner.call('approvals.list'), { approvals: [] });
  for (const client of [billing, partner]) {
    t.match(await expectRefusal(client.call('approvals.decide', { approval, approve: true })), FORBIDDEN_ERROR);
  }
  const { stdout } = await runCli(daemon, ['approvals'], operatorEnv);
  t.match(stdout, '"$(touch x)\\u001b[2J"');
  t.same(mailServer.requests, []);
  t.match(await runCli(daemon, ['approvals', 'approve', approval], operatorEnv), { status: 0 });
  t.match(await pendingCall, { stdout: 'served' });
  t.same(
    mailServer.requests.map(({ body }) => new URLSearchParams(body).get('note')),
    [note],
  );
  t.match(await readAuditRecords(daemon, { type: 'run.start', text: approval }), [
    { principal: 'billing', tool: 'send-invoice' },
  ]);
});

await t.test('a denied send-invoice call is not run or charged, and the budget refuses later calls', async (t) => {
  const decideApproval = async (isApproved) =>
    operator.call('approvals.decide', { approval: (await waitForApproval(operator)).approval, approve: isApproved });
  const [approvalRefusal] = await Promise.all([expectRefusal(sendInvoice('18')), decideApproval(false)]);
  t.match(approvalRefusal, { code: 'APPROVAL_DENIED' });
  await Promise.all([sendInvoice('19'), decideApproval(true)]);
  t.match(await expectRefusal(sendInvoice('20')), { code: 'BUDGET_EXCEEDED', limit: 'cost' });
  t.same(
    mailServer.requests.map(({ url }) => url),
    ['/send/17', '/send/19'],
  );
  t.match((await runCli(daemon, ['budgets'], operatorEnv)).stdout, /principal:billing +cost +2 +2 +day/);
});

await t.test("run gets BUSY with retryAfter above the partner's rate limit", async (t) => {
  const refusals = await Promise.all(Array.from({ length: 70 }, () => expectRefusal(partner.run({ argv: ['true'] }))));
  t.match(refusals[0], FORBIDDEN_ERROR);
  t.match(refusals.at(-1), { code: 'BUSY', retryAfter: Number });
});

await t.test('the audit log contains neither the secret nor a token', async (t) => {
  const text = JSON.stringify(await readAuditRecords(daemon));
  for (const key of [API_KEY, operator.token, billing.token, operator.token.slice(0, -4)]) t.notOk(text.includes(key));
});
