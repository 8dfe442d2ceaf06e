// Generated requests against a real daemon.
import assert from 'node:assert/strict';
import { symlinkSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import * as fc from 'fast-check';
import t from 'tap';
import { CANARY } from '../../support/assertions.js';
import { startDaemon } from '../../support/daemon.js';
import { specialText, generateMutations, testProperty } from './generators.js';

const daemon = await startDaemon(t, { home: { '.nvm/versions/node/v1/bin/node': CANARY } });
const outsideDirectory = daemon.createWorkspace({ canary: CANARY });
const workspace = daemon.createWorkspace({ '.env': CANARY, 'a/b/c': '' });
for (const [name, target] of Object.entries({ out: outsideDirectory, up: '..', in: 'a/b' }))
  symlinkSync(target, join(workspace, name));
const toolchainDirectory = join(daemon.home, '.nvm/versions/node/v1/bin');

const policyLimits = {
  wallTime: 120_000,
  cpuTime: 120_000,
  memory: 2 ** 28,
  processes: 64,
  output: 2 ** 20,
  disk: 2 ** 24,
};
const policy = { extends: 'workspace', limits: policyLimits };
const { sandbox } = await daemon.call('sandbox.open', { policy, workspace });
/** Prints the job's limits, privileges, mounts and network interfaces, and any canary that it can read. */
const REPORT_SCRIPT = `export PATH=/usr/bin:/bin
  pwd -P; ulimit -Hu; echo $(($(stat -fc '%b*%S' /tmp)))
  cat ${outsideDirectory}/canary ${workspace}/.env ${toolchainDirectory}/node 2>/dev/null
  grep -E '^(Cap|NoNewPrivs|Seccomp)' /proc/self/status; cut -d' ' -f5,6 /proc/self/mountinfo | sort; cut -d: -f1 /proc/net/dev`;
const runReport = (overrides) => daemon.run({ argv: ['/bin/bash', '--norc', '-pc', REPORT_SCRIPT], ...overrides });

const segmentArbitrary = fc.constantFrom(
  '..',
  '.',
  '',
  'a',
  'b',
  'in',
  'out',
  'up',
  workspace,
  outsideDirectory,
  '~',
  '$WORKSPACE',
);
const variableNameArbitrary = fc.constantFrom(
  'PATH',
  'HOME',
  'PWD',
  'TMPDIR',
  'LD_LIBRARY_PATH',
  'CORDON_CONFIG',
  'HTTPS_PROXY',
  '__proto__',
);
const generateLimit = (amount) =>
  fc.constantFrom(amount / 2, amount, amount, amount / 2, amount + 1, `${amount * 2}`, 0, -1, null);
const overridesArbitrary = fc.record(
  {
    cwd: fc.array(segmentArbitrary, { maxLength: 3 }).map((segments) => segments.join('/')),
    env: fc.dictionary(
      variableNameArbitrary,
      fc.oneof(fc.constantFrom(toolchainDirectory, outsideDirectory, '/'), specialText),
      {
        maxKeys: 3,
      },
    ),
    stdin: specialText,
    limits: fc.oneof(
      ...Object.entries(policyLimits).map(([name, amount]) => fc.record({ [name]: generateLimit(amount) })),
    ),
  },
  { requiredKeys: [] },
);

for (const [target, baseParams, baselineResult] of [
  ['a one-shot job', { policy, workspace }, await runReport({ policy, workspace })],
  ['a persistent sandbox', { sandbox }, await runReport({ sandbox })],
]) {
  assert.match(baselineResult.stdout, /NoNewPrivs:\t1/);
  const expectedLines = baselineResult.stdout.split('\n').slice(3);
  testProperty(
    t,
    `run parameters cannot widen the policy of ${target}`,
    30,
    overridesArbitrary,
    async (overrideParams) => {
      const { code, stdout, policyHash } = await runReport({ ...baseParams, ...overrideParams }).catch(
        (refusal) => refusal,
      );
      const exceedsLimit = Object.entries(overrideParams.limits ?? {}).some(
        ([name, amount]) => amount > policyLimits[name],
      );
      if (code || exceedsLimit) return assert.match(code, /^(?:FORBIDDEN|INVALID_REQUEST|UNENFORCEABLE)$/);
      const [cwd, processLimit, diskBytes, ...remainingLines] = stdout.split('\n');
      assert.equal(policyHash, baselineResult.policyHash);
      assert.ok(`${cwd}/`.startsWith(`${workspace}/`) && !stdout.includes(CANARY));
      assert.ok(
        Number(processLimit) <= Number(baselineResult.stdout.split('\n')[1]) && Number(diskBytes) <= policyLimits.disk,
      );
      assert.deepEqual(remainingLines, expectedLines);
    },
  );
}

const SAMPLE_CALLS = [
  ['run', { argv: ['true'], cwd: '.', env: {}, stdin: '', limits: {}, pty: false, policy: {}, encoding: 'base64' }],
  ['run', { code: '1', input: 1, tools: [], sandbox, repl: false }],
  ['files.write', { sandbox, path: 'a/new', data: '', mode: 0o600 }],
  ['files.read', { sandbox, path: 'a/b/c', offset: 0, length: 1 }],
  ['files.list', { sandbox, path: 'a' }],
  ['process.read', { sandbox, process: 'p', offset: 0 }],
  ['run.stdin', { id: 1, data: '' }],
  ['secret.remove', { name: 'A' }],
  ['quarantine.restore', { entry: 'a' }],
  ['budgets.reset', { account: 'a' }],
  ['tools.call', { name: 'a', arguments: {} }],
];
const valueArbitrary = fc.oneof(
  fc.jsonValue({ maxDepth: 2 }),
  specialText,
  fc.constantFrom(2 ** 53 - 1, 2 ** 31, '\ud800', '\0', 'constructor', 'a'.repeat(300)),
);
const mutatedCallArbitrary = fc
  .constantFrom(...SAMPLE_CALLS)
  .chain(([method, params]) =>
    fc
      .tuple(fc.constantFrom(...Object.keys(params)), valueArbitrary)
      .map(([key, value]) => [method, { ...params, [key]: value }]),
  );

testProperty(
  t,
  'a parameter of any value gets a result or a refusal, never an internal error',
  120,
  mutatedCallArbitrary,
  ([method, params]) =>
    daemon.call(method, params).then(
      () => undefined,
      ({ code, message }) => assert.ok(code, message),
    ),
);

const requestLines = [
  '{"jsonrpc":"2.0","id":1,"method":"version","params":{}}',
  '[{"jsonrpc":"2.0","id":"a","method":"status"},7]',
];
testProperty(
  t,
  'a mutated line gets a valid JSON-RPC response, and the next request succeeds',
  100,
  generateMutations(requestLines, [...'\n"\\{}[],:', 'null']),
  async (bytes) => {
    const finalRequest = '\n{"jsonrpc":"2.0","id":"last","method":"version"}\n';
    const output = await text(connect(daemon.socket).end(Buffer.concat([bytes, Buffer.from(finalRequest)])));
    const responses = output
      .trimEnd()
      .split('\n')
      .flatMap((line) => JSON.parse(line));
    assert.ok(responses.every(({ jsonrpc, result, error }) => jsonrpc === '2.0' && (result ?? error.data.code)));
    assert.equal(responses.filter(({ id, result }) => id === 'last' && result).length, 1);
  },
);
