import { writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import t from 'tap';
import { connect, renderResult } from '../../../src/client/index.ts';
import { startDaemon, waitUntil } from '../../support/daemon.js';
import {
  runCli,
  waitForApproval,
  startBlockedJob,
  readAuditRecords,
  expectRefusal,
  connectAsPrincipal,
  writeConfig,
  writePolicies,
} from '../../support/daemon-fixtures.js';

const daemon = await startDaemon(t, { env: { COLOUR: 'from-the-daemon', KEY: 'canary-key-9913' } });
const workspace = daemon.createWorkspace({ 'a.txt': 'text', '.env': 'hidden', 'deploy/run': '' });
writePolicies(daemon, {
  'pass-env': { env: { pass: ['COLOUR'] } },
  credentials: { secrets: { KEY: { fromEnv: 'KEY', reveal: true } } },
  deploy: {},
  release: { extends: 'deploy' },
  corrupt: {},
  editor: { extends: 'workspace', filesystem: { protect: ['deploy'] } },
});
const agentPermissions = { policies: ['sealed', 'pass-env', 'credentials', 'release', 'corrupt'] };
const fileArgumentSchema = { properties: { file: { type: 'string' } }, required: ['file'] };
const createFileTool = (program, access) => ({
  ...{ description: program, arguments: fileArgumentSchema, argv: [program, '{{file}}'], paths: { file: access } },
  ...{ policy: 'editor', workspace },
});
const config = {
  ceiling: { jobs: 2 },
  principals: {
    ann: { ...agentPermissions, tools: ['read', 'touch'], secrets: ['KEY'] },
    bob: { ...agentPermissions, concurrency: 1, workspaces: [daemon.stateDir] },
    admin: { roles: ['owner'] },
    approver: { roles: ['approver'] },
  },
  tools: { read: createFileTool('cat', 'read'), touch: createFileTool('touch', 'write') },
  approvals: { policies: ['deploy'], allowWrites: true },
};
writeConfig(daemon, config);
await daemon.call('reload');
const [ann, bob, owner, approver] = await Promise.all(
  Object.keys(config.principals).map((name) => connectAsPrincipal(t, daemon, name)),
);
const waitForQueueLength = (expectedLength) =>
  waitUntil(async () => (await owner.call('status')).jobs.queued === expectedLength);

await t.test("another principal's sandbox is NOT_FOUND", async (t) => {
  const sandboxRef = await ann.call('sandbox.open');
  t.match(await ann.run({ ...sandboxRef, argv: ['true'] }), { exitCode: 0 });
  t.same(await bob.call('sandbox.list'), { sandboxes: [] });
  const attempts = [
    ['run', { argv: ['true'] }],
    ['files.list'],
    ['process.list'],
    ['sandbox.changes'],
    ['sandbox.close'],
  ];
  for (const [method, params] of attempts) {
    t.match(await expectRefusal(bob.call(method, { ...sandboxRef, ...params })), { code: 'NOT_FOUND' }, method);
  }
  await ann.call('sandbox.close', sandboxRef);
});

await t.test("an agent gets neither the daemon's variables nor a secret that is not its own", async (t) => {
  const job = { policy: 'pass-env', shell: 'printf %s "$COLOUR"' };
  t.match(await owner.run(job), { stdout: 'from-the-daemon' });
  t.equal((await ann.run(job)).stdout, '');
  t.equal((await ann.run({ ...job, caller: { env: { COLOUR: 'own' } } })).stdout, 'own');
  t.match(await ann.run({ policy: 'credentials', shell: 'test -n "$KEY"' }), { exitCode: 0 });
  t.match(await expectRefusal(bob.run({ policy: 'credentials', argv: ['true'] })), {
    code: 'FORBIDDEN',
    message: /secret "KEY"/,
  });
});

await t.test("only an owner receives the details of an error in the operator's files", async (t) => {
  writeFileSync(join(dirname(daemon.configFile), 'policies/corrupt.json'), '{"extends": "absent"}');
  const job = { policy: 'corrupt', argv: ['true'] };
  t.match(await expectRefusal(owner.run(job)), { code: 'INVALID_POLICY', message: /corrupt.json/ });
  const { code, message } = await expectRefusal(ann.run(job));
  t.equal(code, 'INVALID_POLICY');
  t.notMatch(message, /corrupt|absent|editor/);
  t.match((await readAuditRecords(daemon, { type: 'refusal', principal: 'ann' })).at(-1), { message: /corrupt.json/ });
});

await t.test('only an owner receives the message of a PrivateRefusal', async (t) => {
  writePolicies(daemon, { corrupt: { secrets: { KEY: { fromEnv: 'UNSET_VARIABLE', reveal: true } } } });
  const job = { policy: 'corrupt', argv: ['true'] };
  t.match(await expectRefusal(owner.run(job)), { code: 'NOT_FOUND', message: /UNSET_VARIABLE/ });
  const { code, message } = await expectRefusal(ann.run(job));
  t.equal(code, 'NOT_FOUND');
  t.notMatch(message, /UNSET_VARIABLE/);
  t.match((await readAuditRecords(daemon, { type: 'refusal', principal: 'ann' })).at(-1), {
    message: /UNSET_VARIABLE/,
  });
  t.match(await expectRefusal(ann.run({ policy: 'the vault', argv: ['true'] })), { message: /may not use the policy/ });
});

await t.test('a refusal names the policy file only to an owner', async (t) => {
  const createNames = (prefix, length) => Array.from({ length }, (_, index) => `${prefix}${index}`);
  const grantDirectory = daemon.createWorkspace(Object.fromEntries(createNames('grant', 11).map((name) => [name, ''])));
  for (const [filesystem, code, expectedMessage] of [
    [{ hide: ['/etc/passwd'] }, 'UNENFORCEABLE', /^The request is refused: /],
    [
      { read: createNames(`${grantDirectory}/grant`, 11), hide: createNames('a', 950) },
      'TOO_LARGE',
      /^The request is refused: /,
    ],
    [{ read: createNames('/a', 1001) }, 'TOO_LARGE', /^The request is refused: /],
    [{ read: ['src'] }, 'INVALID_REQUEST', /^"filesystem.read: src" needs a workspace/],
  ]) {
    writePolicies(daemon, { corrupt: { filesystem } });
    const job = { policy: 'corrupt', argv: ['true'] };
    t.match(await expectRefusal(owner.run(job)), { code, message: /corrupt.json/ });
    const error = await expectRefusal(ann.run(job));
    t.match(error, { code, message: expectedMessage });
    t.notMatch(error.message, /corrupt.json/);
  }
});

await t.test(
  "an agent gets the cause of a refusal that quotes the agent's own path in the state directory",
  async (t) => {
    const error = await expectRefusal(
      bob.run({ policy: 'sealed', workspace: join(daemon.stateDir, 'absent'), argv: ['true'] }),
    );
    t.match(error, { code: 'INVALID_REQUEST', message: /^The workspace .* does not exist/ });
  },
);

await t.test("tools.call checks path arguments against the tool's policy", async (t) => {
  const cordon = await connect({ socket: daemon.socket, autostart: false, token: ann.token });
  t.teardown(() => cordon.close());
  t.match(await cordon.tools(), [{ name: 'read' }, { name: 'touch' }]);
  t.match(renderResult(await cordon.callTool('read', { file: 'a.txt' })), /<untrusted-.*\n\[stdout\]\ntext\n/);
  t.match(await cordon.callTool('touch', { file: '--help' }), { exitCode: 0, stdout: /^$/ });
  t.match(await cordon.callTool('read', { file: 'deploy/run' }), { exitCode: 0 });
  for (const [name, path] of [
    ['read', '.env'],
    ['read', '../x'],
    ['read', '/etc/passwd'],
    ['touch', 'deploy/run'],
  ]) {
    await t.rejects(cordon.callTool(name, { file: path }), { code: 'FORBIDDEN' }, path);
  }
});

await t.test(
  'the scheduler admits the principal with the fewest running jobs, within its concurrency limit',
  async (t) => {
    const [firstJob, secondJob] = await Promise.all([startBlockedJob(ann), startBlockedJob(ann)]);
    const queuedRuns = [1, 2, 3].map(() => ann.run({ argv: ['true'] }));
    await waitForQueueLength(3);
    const bobJobPromise = startBlockedJob(bob);
    await waitForQueueLength(4);
    await firstJob.release();
    const bobJob = await bobJobPromise;
    t.match(await owner.call('status'), { jobs: { queued: 3 } });
    await secondJob.release();
    await Promise.all(queuedRuns);
    const queuedRun = bob.run({ argv: ['true'] });
    await waitForQueueLength(1);
    await bobJob.release();
    t.match(await queuedRun, { exitCode: 0 });
  },
);

await t.test(
  'an approval rule applies to derived policies, to sandbox.open and to each job in the sandbox',
  async (t) => {
    const decideApproval = async (isApproved, client = approver) =>
      client.call('approvals.decide', { approval: (await waitForApproval(client)).approval, approve: isApproved });
    const [sandboxRef] = await Promise.all([ann.call('sandbox.open', { policy: 'release' }), decideApproval(true)]);
    for (const method of ['run', 'process.start']) {
      const [refusal] = await Promise.all([
        expectRefusal(ann.call(method, { ...sandboxRef, argv: ['true'] })),
        decideApproval(false),
      ]);
      t.match(refusal, { code: 'APPROVAL_DENIED' });
    }
    t.match(await Promise.all([ann.run({ ...sandboxRef, argv: ['true'] }), decideApproval(true)]), [{ exitCode: 0 }]);
    await ann.call('sandbox.close', sandboxRef);

    const refusalPromise = expectRefusal(owner.run({ policy: { extends: 'release' }, argv: ['true'] }));
    t.match(await expectRefusal(decideApproval(true, owner)), {
      code: 'FORBIDDEN',
      message: /granted by its requester/,
    });
    await decideApproval(false);
    t.match(await refusalPromise, { code: 'APPROVAL_DENIED' });
  },
);

await t.test('an approval is invalid if the policy changes while it is pending', async (t) => {
  const refusalPromise = expectRefusal(ann.run({ policy: 'release', argv: ['true'] }));
  const { approval } = await waitForApproval(approver);
  writePolicies(daemon, { deploy: { limits: { processes: 99 } } });
  await approver.call('approvals.decide', { approval, approve: true });
  t.match(await refusalPromise, { code: 'APPROVAL_DENIED', message: /changed/ });
});

await t.test("revoking a token ends its jobs and sandboxes, and no other token's", async (t) => {
  const revokedClient = await connectAsPrincipal(t, daemon, 'ann');
  const [job, unaffectedJob] = await Promise.all([startBlockedJob(revokedClient), startBlockedJob(ann)]);
  const { sandbox } = await revokedClient.call('sandbox.open');
  t.match(await runCli(daemon, ['token', 'revoke', revokedClient.tokenId]), { status: 0 });
  t.match(await job.resultPromise, { outcome: 'cancelled', notices: [/revoked/] });
  t.match(await expectRefusal(revokedClient.call('sandbox.list')), { code: 'FORBIDDEN' });
  t.match(await unaffectedJob.release(), { exitCode: 0 });
  const waitForRecord = (filter) => waitUntil(async () => (await readAuditRecords(daemon, filter))[0]);
  t.match(await waitForRecord({ type: 'sandbox.close', sandbox }), { reason: /revoked/ });
  t.match(await waitForRecord({ type: 'token.revoke' }), { tokenId: revokedClient.tokenId, holder: 'ann' });
});

await t.test('reload cancels a job that is no longer authorized, and an expired approval is a denial', async (t) => {
  const [job, annJob] = await Promise.all([startBlockedJob(bob, { policy: 'pass-env' }), startBlockedJob(ann)]);
  await bob.call('sandbox.open', { policy: 'pass-env' });
  const principals = { ...config.principals, bob: { policies: ['sealed'] } };
  writeConfig(daemon, { ...config, principals, approvals: { policies: ['deploy'], timeout: '20ms' } });
  await owner.call('reload');
  t.match(await job.resultPromise, { outcome: 'cancelled' });
  t.same(await bob.call('sandbox.list'), { sandboxes: [] });
  t.match(await annJob.release(), { exitCode: 0 });
  t.match(await expectRefusal(ann.run({ policy: 'release', argv: ['true'] })), { code: 'APPROVAL_DENIED' });
});
