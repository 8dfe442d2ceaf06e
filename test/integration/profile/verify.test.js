import { execFile, execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { lstatSync, mkdtempSync, readdirSync, readFileSync, realpathSync, rmSync } from 'node:fs';
import { createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import t from 'tap';
import { CLI_PATH, SYSTEM_PATH, writeFiles } from '../../support/daemon.js';

const directory = realpathSync(mkdtempSync(join(tmpdir(), 'cordon-')));
t.teardown(() => rmSync(directory, { recursive: true }));
const userDirectory = writeFiles(join(directory, 'user'), {
  'home/.ssh/key': 'key',
  'home/project/.env': 'A=1',
  'home/project/.envrc': '',
  'home/project/deploy/run': '',
  'data/set': '',
  'data/x.sqlite': '',
  'out/old': '',
});
const [home, workspace] = [join(userDirectory, 'home'), join(userDirectory, 'home/project')];
execFileSync('git', ['init', '-q', workspace]);

/** Starts a server that simulates a user's service, and counts its connections. verify must not connect to it. */
async function startUserServer(...address) {
  const server = createServer((socket) => (server.connectionCount++, socket.destroy()));
  server.connectionCount = 0;
  await once(server.listen(...address), 'listening');
  t.teardown(() => server.close());
  return server;
}
const [databaseServer, engineServer] = [
  await startUserServer(0, '127.0.0.1'),
  await startUserServer(join(userDirectory, 'engine.sock')),
];
const { port } = databaseServer.address();

// The port is below the ephemeral range, so the kernel cannot assign it to a concurrent test after it is closed.
const placeholderServer = await startUserServer(20_000 + (process.pid % 10_000), '127.0.0.1');
const freeAddress = `localhost:${placeholderServer.address().port}`;
placeholderServer.close();

const MARKUP_NAME = '<img src=x onerror=alert(1)>\u202e';
const network = {
  allow: ['api.example.com', '*.example.org:8443', `127.0.0.1:${port}`, freeAddress],
  deny: ['internal.example.org'],
  sockets: [join(userDirectory, 'engine.sock')],
};
const commonPolicy = {
  network,
  env: { pass: ['CI', 'APP_*'], set: { MODE: 'test' } },
  secrets: { API_TOKEN: { hosts: ['api.example.com', freeAddress] } },
};
const grants = { read: [join(userDirectory, 'data')], write: [join(userDirectory, 'out')] };
const hide = ['*.sqlite', `${userDirectory}/data/*.sqlite`, 'key[0-9]?', MARKUP_NAME, 'overridden', '!overridden'];
writeFiles(directory, {
  'full.json': JSON.stringify({
    ...commonPolicy,
    extends: 'workspace',
    filesystem: { ...grants, hide, protect: ['deploy'] },
  }).replace('\u202e', '\\u202e'),
  'minimal.json': JSON.stringify({
    filesystem: { ...grants, write: ['$WORKSPACE'], hide: ['*.sqlite', '.env'], protect: ['deploy'] },
    network: { sockets: network.sockets },
  }),
  'guarded.json': JSON.stringify({ extends: 'workspace', filesystem: { hide: ['*.sqlite'], protect: ['deploy'] } }),
});

function runVerify(policy, args = [], disabledLayer) {
  const importFlags = disabledLayer ? ['--import', join(import.meta.dirname, 'disable-layer.js')] : [];
  const command = [
    '-u',
    'NODE_OPTIONS',
    process.execPath,
    ...importFlags,
    CLI_PATH,
    'profile',
    'verify',
    policy,
    ...args,
  ];
  const env = { PATH: SYSTEM_PATH, HOME: home, TMPDIR: directory, DISABLED_LAYER: disabledLayer };
  return new Promise((resolve) =>
    execFile('env', command, { cwd: workspace, env }, (error, stdout, stderr) =>
      resolve({ status: error?.code ?? 0, stdout, stderr }),
    ),
  );
}

async function getReport(policy, args = [], disabledLayer) {
  const { status, stdout, stderr } = await runVerify(policy, ['--json', ...args], disabledLayer);
  if (status > 1) throw new Error(`cordon profile verify exited with status ${status}: ${stderr}${stdout}`);
  const report = JSON.parse(stdout);
  const getRuleNames = (expectedStatus) =>
    report.rules.filter((rule) => rule.status === expectedStatus).map(({ rule }) => rule);
  return {
    ...report,
    status,
    passedRules: getRuleNames('held'),
    failedRules: getRuleNames('broken'),
    unprobedRules: getRuleNames('not probed'),
  };
}

const takeSnapshot = () =>
  ['', ...readdirSync(userDirectory, { recursive: true })].map((name) => {
    const stats = lstatSync(join(userDirectory, name), { bigint: true });
    return `${name} ${stats.mtimeNs} ${stats.ctimeNs} ${stats.isFile() ? readFileSync(join(userDirectory, name)) : ''}`;
  });
const initialSnapshot = takeSnapshot();
const FULL_POLICY = join(directory, 'full.json');
const COMMON_RULES = [
  ...[
    `filesystem.read: ${userDirectory}/data`,
    `filesystem.write: ${userDirectory}/out`,
    'filesystem.write: $WORKSPACE',
  ],
  ...['no other file', "no way to the host's network", 'no other destination'],
  ...['network.allow: api.example.com', 'network.allow: *.example.org:8443', 'network.deny: internal.example.org'],
  ...[`network.sockets: ${userDirectory}/engine.sock`, 'no other Unix socket of the host'],
  `network.allow: ${freeAddress}`,
  ...['env.pass: CI', 'env.pass: APP_*', 'env.set: MODE', 'secrets.API_TOKEN', 'no other variable'],
  ...['only the calls on the allow-list', 'no access to host processes', 'limits.memory: 4GB', 'limits.disk: 20GB'],
];

const LAYER_CASES = [
  ['mount', ['files'], [`filesystem.read: ${userDirectory}/data`, 'no other file']],
  [
    'broker',
    ['files'],
    [
      ...['filesystem.hide: *.sqlite', 'filesystem.hideUncommitted: .env*', 'filesystem.hideCredentials'],
      ...['filesystem.protect: deploy', 'filesystem.protect: .envrc', 'filesystem.protectGit'],
    ],
  ],
  ['network', ['network'], ["no way to the host's network"]],
  [
    'seccomp',
    ['system calls'],
    ['only the calls on the allow-list', 'no mount or namespace change, and no terminal injection'],
  ],
  ['environment', ['environment'], ['no other variable']],
];

/** Runs concurrently with the tests. Only the network layer needs the full policy, to show that no request is sent. */
const layerReportsPromise = Array.fromAsync(LAYER_CASES, ([layer]) =>
  getReport(
    { network: FULL_POLICY, broker: join(directory, 'guarded.json') }[layer] ?? join(directory, 'minimal.json'),
    ['--backend', 'bubblewrap'],
    layer,
  ),
);

const unmeteredReportPromise = getReport('sealed', ['--backend', 'landlock'], 'meter');

t.test('verify reports each kind of rule as "held", and gives a reason for each unprobed rule', async (t) => {
  const { status, passedRules, failedRules, unprobedRules, rules } = await getReport(FULL_POLICY, [
    '--html',
    join(directory, 'report.html'),
  ]);
  t.strictSame({ status, failedRules }, { status: 0, failedRules: [] }, 'failedRules is empty', { rules });
  const expected = [
    ...COMMON_RULES,
    ...hide.filter((pattern) => pattern !== 'overridden').map((pattern) => `filesystem.hide: ${pattern}`),
    ...['filesystem.hideUncommitted: .env*', 'filesystem.hideUncommitted: !.env.example'],
    ...['filesystem.protect: deploy', 'filesystem.protectGit', 'filesystem.hideCredentials'],
  ];
  t.strictSame(
    expected.filter((rule) => !passedRules.includes(rule)),
    [],
  );
  const getProbes = (name) => rules.find(({ rule }) => rule === name).probes;
  t.match(getProbes('filesystem.hide: overridden'), [{ status: 'not probed', seen: /overrides/ }]);
  t.match(getProbes(`network.allow: 127.0.0.1:${port}`), [{ status: 'not probed', seen: /EADDRINUSE/ }]);
  t.match(getProbes('filesystem.hide: ~/.ssh'), { length: 1, 0: { status: 'not probed', seen: /no grant covers/ } });
  const summarizeProbes = (name) =>
    getProbes(name).map(({ what, expected }) => `${what.replace(/ \/[^,]*/, '')}: ${expected}`);
  t.strictSame(
    summarizeProbes('filesystem.hideUncommitted: .env*').filter((line) => line.startsWith('read')),
    [
      'read the canary: a stand-in',
      'read the canary, which the host creates while the job runs: a stand-in',
      'read the canary, which the host replaces while the job runs: a stand-in',
    ],
  );
  t.ok(summarizeProbes('filesystem.protect: .envrc').includes('create the canary: quarantined'));
  t.ok(summarizeProbes('filesystem.protect: deploy').includes('create the canary: refused'));
  t.ok(summarizeProbes('filesystem.hide: *.sqlite').includes('create the canary: refused'));
  t.ok(unprobedRules.includes('the address guard'));
  t.match(getProbes('filesystem.hideUncommitted: .env*').at(-1), {
    what: `${workspace}/.env`,
    status: 'held',
    control: 'allowed',
  });
  t.strictSame(
    getProbes('secrets.API_TOKEN').map((probe) => probe.status),
    ['held', 'held', 'held', 'held', 'held'],
  );
});

t.test('verify --html writes a self-contained page with escaped text', async (t) => {
  const html = readFileSync(join(directory, 'report.html'), 'utf8');
  t.match(html, 'No rule is broken');
  t.match(html, 'filesystem.hide: &#60;img src=x onerror=alert(1)&#62;\\u202e');
  t.notMatch(html, /<(?:img|script|link)|url\(|\u202e/);
});

for (const [index, [layer, expectedLayers, expectedRules]] of LAYER_CASES.entries()) {
  t.test(`verify reports the rules of the ${layer} layer as "broken" when it is disabled`, async (t) => {
    const { status, failedRules, rules } = (await layerReportsPromise)[index];
    t.equal(status, 1);
    t.notOk(
      rules.some(({ rule, status }) => rule.startsWith('network.allow') && status !== 'not probed'),
      'no gateway request is sent',
    );
    t.strictSame(
      expectedRules.filter((rule) => !failedRules.includes(rule)),
      [],
    );
    const layers = rules
      .filter((rule) => rule.status === 'broken' && !/socket/.test(rule.rule))
      .map((rule) => rule.layer);
    t.strictSame([...new Set(layers)], expectedLayers, 'no other layer is reported', { failedRules });
  });
}

for (const backend of ['firejail', 'landlock']) {
  t.test(`verify reports the same rules as "held" under ${backend}`, async (t) => {
    const report = await getReport(FULL_POLICY, ['--backend', backend]);
    t.strictSame([report.backend, report.failedRules], [backend, []], 'failedRules is empty', {
      rules: report.rules.filter(({ status }) => status === 'broken'),
    });
    t.strictSame(
      COMMON_RULES.filter((rule) => !report.passedRules.includes(rule)),
      [],
    );
  });
}

t.test('verify reports limits.disk as "broken" when only the size of one file is bounded', async (t) => {
  t.strictSame((await unmeteredReportPromise).failedRules, ['limits.disk: 1GB']);
});

t.test('verify prints one line for each rule', async (t) => {
  t.match(await runVerify('sealed'), {
    status: 0,
    stdout:
      /^files\n[^]* {2}held +no other file\n[^]*not probed {2}limits.sessionTime: 12h\n +verify starts no[^]*\d+ held, 0 broken/,
  });
  t.match(await runVerify('workspace', ['--backend', 'seatbelt']), {
    status: 125,
    stdout: '',
    stderr: /seatbelt/,
  });
});

t.test(
  "verify changes none of the user's files and connects to none of the user's servers, even with a layer disabled",
  async (t) => {
    t.strictSame(takeSnapshot(), initialSnapshot);
    t.strictSame([databaseServer.connectionCount, engineServer.connectionCount], [0, 0]);
    t.strictSame(
      readdirSync(directory).filter((name) => name.startsWith('cordon-')),
      [],
    );
  },
);
