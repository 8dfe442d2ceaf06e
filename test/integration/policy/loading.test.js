import { dirname, join } from 'node:path';
import t from 'tap';
import { CANARY, assertFailed, assertDenied, assertSucceeded } from '../../support/assertions.js';
import { startDaemon, writeFiles } from '../../support/daemon.js';

const daemon = await startDaemon(t);
const policyDirectory = join(dirname(daemon.configFile), 'policies');
const writePolicyFile = (text, name = 'policy.yaml') => join(daemon.createWorkspace({ [name]: text }), name);
const runWithPolicy = (policy, shell = 'true', params = {}) => daemon.run({ policy, shell, ...params });
const getPolicyHash = async (policy) =>
  (await runWithPolicy(policy, 'true', { workspace: daemon.createWorkspace() })).policyHash;

t.test('run rejects an invalid policy with the file, the line, the key and a fix', async (t) => {
  for (const [text, line, message, name] of [
    ['# a\nfilesystem:\n  writes: [/tmp]', 3, 'unknown key "filesystem.writes". Did you mean "write"?'],
    ['{\n"limits": {\n"walltime": 1}}', 3, 'unknown key "limits.walltime". Did you mean "wallTime"?', 'policy.json'],
    ['netwrok: {}', 1, 'Did you mean "network"?'],
    ['\nextends: workspce', 2, 'Did you mean "workspace"?'],
    ['extends: ./absent.yaml', 1, 'does not exist'],
    ['limits:\n  memory: lots', 2, '"limits.memory": expected a positive size'],
    ['limits:\n  memory: 1GB\n  memory: 2GB', 3, 'unique'],
    ['filesystem:\n  read: /opt', 2, '"filesystem.read": expected array'],
    ['filesystem:\n  hide:\n    - a\n    - !b', 4, 'must be in quotes'],
    ['filesystem:\n  hide:\n    - *.db', 3, 'must be in quotes'],
    ['filesystem:\n  read:\n    - /opt\n    - /opt/*', 4, 'Patterns belong in hide and protect'],
    ['filesystem:\n  write: [/absent-7f3a]', 2, 'does not exist'],
    ['filesystem:\n  read: [/proc]', 2, "the sandbox's own"],
    ['filesystem:\n  hide: [$HOME/a]', 2, 'only ~ and $WORKSPACE expand'],
    ['filesystem:\n  hide: [$workspace/a]', 2, 'only ~ and $WORKSPACE expand'],
    ['filesystem:\n  hide: ["*.{pem,key}"]', 2, 'braces do not expand'],
    ['filesystem:\n  hide: [secrets\\key]', 2, 'Separate directories with "/"'],
    ['filesystem:\n  hide: [../a]', 2, 'cannot contain ".."'],
    ['limits: {}\n---\nlimits: {}', 2, 'more than one document'],
    ['```yaml\nlimits: {}\n```', 1, 'Markdown fence'],
    ['// a\n{\n"limits": {}\n}', 1, 'a comment starts with', 'policy.json'],
    ['# a\nextends:\u00a0sealed\nlimits: {}', 2, 'no-break space'],
    [Buffer.from('limits: {}', 'utf16le'), 1, 'Save the file as UTF-8'],
  ]) {
    const file = writePolicyFile(text, name);
    const error = await runWithPolicy({ extends: file }).catch((refusal) => refusal);
    t.equal(error.code, 'INVALID_POLICY');
    t.ok(error.message.startsWith(`${file}:${line}: `) && error.message.includes(message), error.message);
  }
  await t.rejects(runWithPolicy({ limit: {} }), { code: 'INVALID_POLICY', message: /"limit". Did you mean "limits"/ });
  await t.rejects(runWithPolicy({ extends: writePolicyFile('#'.repeat(2 ** 20 + 1)) }), { code: 'TOO_LARGE' });
  await t.rejects(runWithPolicy('workspace'), { code: 'INVALID_REQUEST', message: /needs a workspace/ });
});

t.test('policyHash does not depend on the format of the policy', async (t) => {
  const inlinePolicy = { extends: 'workspace', filesystem: { read: ['/opt', '/srv'] }, limits: { wallTime: 60_000 } };
  const yamlText = 'limits: { wallTime: 1m }\nfilesystem:\n  read: [/srv/, /opt]\n  hide:\nextends: workspace\n';
  const hash = await getPolicyHash(inlinePolicy);
  t.match(hash, /^[\da-f]{64}$/);
  for (const text of [
    yamlText,
    `# a\n${yamlText}`.replaceAll('\n', '\r'),
    `\ufeff${yamlText.replaceAll('\n', '\r\n')}`,
  ])
    t.equal(await getPolicyHash({ extends: writePolicyFile(text) }), hash);
  t.equal(
    await getPolicyHash({ extends: writePolicyFile(JSON.stringify(inlinePolicy, null, '\t'), 'policy.json') }),
    hash,
  );
  t.not(await getPolicyHash({ ...inlinePolicy, limits: { wallTime: 60_001 } }), hash);
  t.not(
    await getPolicyHash({ filesystem: { hide: ['a', '!a'] } }),
    await getPolicyHash({ filesystem: { hide: ['!a', 'a'] } }),
  );
});

t.test('extends appends lists and overrides other values', async (t) => {
  const dataDirectory = daemon.createWorkspace({ a: 'a', b: 'b' });
  writeFiles(policyDirectory, {
    'team.yml': `filesystem: { read: [${dataDirectory}/a] }\nenv: { set: { A: team, B: team } }`,
  });
  const directory = daemon.createWorkspace({
    'base/base.json': JSON.stringify({ extends: 'team', filesystem: { read: [`${dataDirectory}/b`] } }),
    'top.yaml': 'extends: base/base.json\nenv: { set: { B: top } }',
  });
  const script = `cat ${dataDirectory}/*; echo " $A $B"`;
  assertSucceeded(t, await runWithPolicy('team', script), 'a team team\n');
  assertSucceeded(t, await runWithPolicy({ extends: join(directory, 'top.yaml') }, script), 'ab team top\n');
  writeFiles(policyDirectory, { 'team.yml': 'env: { set: { A: edited } }' });
  assertSucceeded(
    t,
    await runWithPolicy({ extends: join(directory, 'top.yaml') }, script),
    'b edited top\n',
    'an edit applies to the next run',
  );
});

t.test('run rejects a cycle of extends and an ambiguous policy name', async (t) => {
  writeFiles(policyDirectory, {
    'a.yaml': 'extends: b',
    'b.yaml': 'extends: ./a.yaml',
    'c.yaml': '',
    'c.json': '{}',
    'packages.yaml': '',
  });
  await t.rejects(runWithPolicy('a'), {
    code: 'INVALID_POLICY',
    message: /cycle of extends: .*a\.yaml > .*b\.yaml > .*a\.yaml/,
  });
  await t.rejects(runWithPolicy('c'), { code: 'INVALID_POLICY', message: /both c\./ });
  await t.rejects(runWithPolicy('packages'), { code: 'INVALID_POLICY', message: /name of a built-in policy/ });
  await t.rejects(runWithPolicy({ extends: 'a.yaml' }), { code: 'INVALID_POLICY', message: /absolute path/ });
  await t.rejects(runWithPolicy('../config'), { code: 'INVALID_POLICY' });
});

t.test('a job cannot change the policy file that it runs under', async (t) => {
  const file = writePolicyFile('extends: workspace');
  const workspace = dirname(file);
  assertDenied(t, await runWithPolicy({ extends: file }, 'echo >>policy.yaml', { workspace }), 'the policy itself');
  assertSucceeded(t, await daemon.runShell(workspace, 'echo >>policy.yaml'));
});

t.test('env.set keeps the source text of values, and a wildcard in env.pass skips secret names', async (t) => {
  const file = writePolicyFile('env:\n  pass: ["APP_*", APP_OWN_KEY]\n  set: { A: 1.10, B: 007, C: True, D: "1.0" }');
  const caller = { env: { APP_MODE: 'm', APP_TOKEN: CANARY, APP_OWN_KEY: 'k', OTHER: CANARY } };
  const script = 'echo $A $B $C $D $APP_MODE $APP_TOKEN $APP_OWN_KEY $OTHER';
  assertSucceeded(t, await runWithPolicy({ extends: file }, script, { caller }), '1.10 007 True 1.0 m k\n');
});

t.test('filesystem.hide patterns match as in .gitignore', async (t) => {
  const files = ['x.db', 'a/x.db', 'a/b/x.db', 'a/b/y.txt', 'b'];
  const workspace = daemon.createWorkspace(Object.fromEntries(files.map((path) => [path, ''])));
  const script = `for f in ${files.join(' ')}; do cat $f 2>/dev/null || echo -n "$f "; done`;
  for (const [hide, expectedHidden] of [
    [[], ''],
    [['*.db'], 'x.db a/x.db a/b/x.db '],
    [['/x.db'], 'x.db '],
    [['./x.db', '$WORKSPACE/b'], 'x.db b '],
    [['a/*.db'], 'a/x.db '],
    [['a/**/?.db'], 'a/x.db a/b/x.db '],
    [['a/**'], 'a/x.db a/b/x.db a/b/y.txt '],
    [['b/'], 'a/b/x.db a/b/y.txt '],
    [['[xy].*', '!a/x.db', '!*.txt'], 'x.db a/b/x.db '],
    [['b', '!y.txt'], 'a/b/x.db a/b/y.txt b '],
    [[`${workspace}/a/b/*.txt`], 'a/b/y.txt '],
  ]) {
    const result = await runWithPolicy({ extends: 'workspace', filesystem: { hide } }, script, { workspace });
    const otherDenials = result.denials.filter(({ rule }) => !rule.startsWith('filesystem.hide: '));
    t.strictSame(
      [result.exitCode, result.stdout, otherDenials, result.notices],
      [0, expectedHidden, [], undefined],
      hide.join(' '),
    );
  }
});

t.test('a hide pattern matches an accented name in both NFC and NFD', async (t) => {
  const workspace = daemon.createWorkspace({ 'caf\u00e9': 'a', 'cafe\u0301': 'b' });
  for (const [hide, expectedOutput] of [
    [[], 'ba'],
    [['caf\u00e9'], ''],
    [['cafe\u0301'], ''],
  ]) {
    t.equal(
      (await runWithPolicy({ extends: 'workspace', filesystem: { hide } }, 'cat *', { workspace })).stdout,
      expectedOutput,
    );
  }
});

t.test('filesystem.hide overrides a grant outside the workspace', async (t) => {
  const dataDirectory = daemon.createWorkspace({ 'a/x.db': CANARY });
  const script = `cat ${dataDirectory}/a/x.db`;
  const filesystem = { read: [`${dataDirectory}/a/x.db`], write: [dataDirectory] };
  for (const workspace of [undefined, daemon.createWorkspace()]) {
    assertSucceeded(t, await runWithPolicy({ filesystem }, script, { workspace }), CANARY);
    for (const pattern of [`${dataDirectory}/a`, `${dataDirectory}/**/*.db`, dirname(dataDirectory)]) {
      assertFailed(
        t,
        await runWithPolicy({ filesystem: { ...filesystem, hide: [pattern] } }, script, { workspace }),
        pattern,
      );
    }
  }
});
