import t from 'tap';
import { getSecretPlaceholder } from '../../../src/policy/secrets/grants.ts';
import { startDaemon, waitUntil } from '../../support/daemon.js';
import { expectRefusal, startBlockedJob, writePolicies } from '../../support/daemon-fixtures.js';

const daemon = await startDaemon(t, { config: { ceiling: { jobs: 1, sandboxes: 1 } } });
const workspace = daemon.createWorkspace();

t.test('a session counts against ceiling.sandboxes instead of ceiling.jobs', async (t) => {
  const { release } = await startBlockedJob(daemon.client, { session: true });
  t.has(await daemon.run({ argv: ['true'] }), { exitCode: 0 });
  const expectedRefusal = { code: 'BUSY', message: /ceiling\.sandboxes/ };
  t.match(await expectRefusal(daemon.run({ argv: ['true'], session: true })), expectedRefusal);
  t.match(await expectRefusal(daemon.call('sandbox.open', {})), expectedRefusal);
  await release();
  t.has(await daemon.run({ argv: ['true'], session: true }), { exitCode: 0 });
});

t.test("run refuses a session with code, with a sandbox, or with a wallTime above the policy's", async (t) => {
  t.has(await expectRefusal(daemon.run({ code: '1', session: true })), { code: 'INVALID_REQUEST' });
  t.has(await expectRefusal(daemon.run({ argv: ['true'], sandbox: 'a', session: true })), { code: 'INVALID_REQUEST' });
  const request = { argv: ['true'], session: true, policy: { limits: { wallTime: '1m' } }, limits: { wallTime: '2m' } };
  t.has(await expectRefusal(daemon.run(request)), { code: 'FORBIDDEN' });
});

const SECRET_NAMES = {
  'agent:claude-code': 'ANTHROPIC_API_KEY',
  'agent:codex': 'CODEX_API_KEY',
  'agent:gemini-cli': 'GEMINI_API_KEY',
};
for (const [policy, name] of Object.entries(SECRET_NAMES)) {
  t.test(`${policy} gives the job a placeholder for ${name}`, async (t) => {
    const request = { argv: ['printenv', name], session: true, policy, workspace };
    t.match(await expectRefusal(daemon.run(request)), { message: `cordon secret set ${name}` });
    await daemon.call('secret.set', { name, value: 'sk-canary-value' });
    t.has(await daemon.run(request), { stdout: `${getSecretPlaceholder(name)}\n` });
  });
}

t.test('a session with a secret delivers a prompt whose suffix is a prefix of the secret', async (t) => {
  const request = { shell: 'printf prompt-s; cat', session: true, policy: 'agent:codex', workspace, stream: true };
  const { resultPromise, release } = await startBlockedJob(daemon.client, { ...request, argv: undefined });
  const getOutput = () =>
    daemon.client.notifications
      .filter(({ method, params }) => method === 'run.output' && params.id === resultPromise.id)
      .map(({ params }) => params.data)
      .join('');
  await waitUntil(() => getOutput() === 'prompt-s');
  await release();
  t.equal(getOutput(), 'prompt-s');
});

t.test("a user's policy takes precedence over an agent policy of the same name", async (t) => {
  writePolicies(daemon, { 'agent:codex': { env: { set: { SOURCE: 'user' } } } });
  t.has(await daemon.run({ argv: ['printenv', 'SOURCE'], policy: 'agent:codex' }), { stdout: 'user\n' });
});
