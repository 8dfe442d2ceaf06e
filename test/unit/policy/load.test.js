import { join } from 'node:path';
import t from 'tap';
import { loadConfig } from '../../../src/daemon/config/schema.ts';
import { FsDependencyTracker } from '../../../src/os/fs-dependency-tracker.ts';
import { loadPolicy } from '../../../src/policy/load.ts';
import { hashPolicy } from '../../../src/policy/policy.ts';
import { writeFiles } from '../../support/daemon.js';

const directory = t.testdir();
const writeDocument = (text) => join(writeFiles(directory, { 'f.yaml': text }), 'f.yaml');
const loadPolicyText = (text) =>
  loadPolicy(writeDocument(text), { policyDirectory: '/absent', home: '/home/a' }, new FsDependencyTracker()).policy;
const loadConfigText = (text) => loadConfig(writeDocument(text), true).value;
const generateLines = (lineCount, formatLine) =>
  Array.from({ length: lineCount }, (_, index) => formatLine(index)).join('\n');

const assertRejected = (t, loadText, text, lineNumber, cause, code = 'INVALID_POLICY') =>
  t.throws(() => loadText(text), { code, message: new RegExp(`f\\.yaml:${lineNumber}: .*${cause}`) }, cause);

t.test('hashPolicy is equal for equivalent units, hosts and empty lists', async (t) => {
  const hashVariant = (memory, wallTime, host, extraText = '') =>
    hashPolicy(
      loadPolicyText(
        `limits:\n  memory: ${memory}\n  wallTime: ${wallTime}\nnetwork:\n  allow: [${host}]\n${extraText}`,
      ),
    );
  const expected = hashVariant('512MB', '2m', 'api.example.com');
  for (const memory of ['512mb', '512 MiB', '512Mi', '512m', '0.5 GB', '512\u00a0MB', '536870912', '"536870912"'])
    t.equal(hashVariant(memory, '2m', 'api.example.com'), expected, memory);
  for (const wallTime of ['120 s', '120 Seconds', '2 mins', '2 minutes', '120000'])
    t.equal(hashVariant('512MB', wallTime, 'api.example.com'), expected, wallTime);
  t.equal(
    hashVariant('512MB', '2m', 'API.Example.COM.', '  deny:\n  limits:\nfilesystem:\n  hide:\nenv:\nsecrets:'),
    expected,
  );
  t.same(loadPolicyText('secrets:\n  A:\n    hosts:\n    reveal: true').secrets.A.hosts, []);
});

t.test('loadConfig returns the same value for equivalent encodings and syntax', async (t) => {
  const expected = 'audit:\n  retention: 30d\nprincipals:\n  a: {}\nceiling: { memory: 8GB }\n';
  for (const text of [
    `\ufeff${expected.replaceAll('\n', '\r\n')}`,
    expected.replace('30d', '30 days').replace('8GB', '8 gib'),
    `${expected.replace(' {}', '')}redact:\ntools:\napprovals:\nbudgets:\nnetwork:\nvault:\n`,
    `${expected.replace(' {}', '\n    policies:\n    workspaces:')}network:\n  caFiles:\n  hosts:\n`,
    '{"audit": {"retention": "30d"},\r\n\t"principals": {"a": {}}, "ceiling": {"memory": "8GB"},}',
  ])
    t.same(loadConfigText(text), loadConfigText(expected));
});

t.test('loadConfig reads operations.allow with no value as an empty list', async (t) => {
  const { tools } = loadConfigText(
    `tools:\n  a:\n${['description: b', 'code: "1"', 'arguments: { properties: { action: {} } }', 'operations:', '  allow:'].map((line) => `    ${line}\n`).join('')}`,
  );
  t.same(tools.get('a').operations.allow, []);
});

t.test('loadPolicy rejects a likely typo in a pattern with its line, unless the pattern is quoted', async (t) => {
  for (const [entry, cause] of [
    ['a.key, b.key', 'is one entry'],
    ['a.key\n      - b.key', 'continues on the next line'],
    ['a.key# old', 'includes the comment'],
    ['“a.key”', 'curly quotes'],
  ]) {
    assertRejected(t, loadPolicyText, `filesystem:\n  hide:\n    - ${entry}`, 3, cause);
    t.equal(loadPolicyText(`filesystem:\n  hide:\n    - ${JSON.stringify(entry)}`).hide.at(-1).value, entry);
  }
  assertRejected(t, loadPolicyText, 'filesystem:\n  hide: [a.key\n    b.key]', 2, 'continues on');
});

t.test('loadPolicy and loadConfig reject an ambiguous or mistyped value with its line and a fix', async (t) => {
  assertRejected(t, loadPolicyText, 'limits:\n  memory: 1,5GB', 2, 'such as 512MB or 4GB, got "1,5GB"');
  assertRejected(t, loadPolicyText, 'limits:\n  memory:', 2, 'expected a positive size');
  assertRejected(t, loadPolicyText, 'limits:\n  processes: 1.5', 2, 'an integer from 1 to');
  assertRejected(t, loadPolicyText, 'filesystem:\n  protectGit: yes', 2, 'Write true or false');
  assertRejected(t, loadPolicyText, 'filesystem:\n  hide:\n    - 2024', 3, 'Put it in quotes');
  assertRejected(t, loadPolicyText, 'filesystem:\n  read: [~]', 2, 'need quotes');
  assertRejected(t, loadPolicyText, 'env:\n  pass: [$CI]', 2, 'expected one name');
  assertRejected(t, loadConfigText, 'ceiling:\n  queue: "5"', 2, 'with no quotes');
  assertRejected(t, loadConfigText, 'ceiling:\n  <<: 5', 2, 'Merge');
});

t.test('loadPolicy rejects a file over a size limit with TOO_LARGE, and loads a large valid file', async (t) => {
  const createAliasBomb = (formatValue) =>
    `a0: &a0 { k: v }\n${generateLines(40, (index) => `a${index + 1}: &a${index + 1} ${formatValue(`*a${index}`)}`)}`;
  const assertTooLarge = (text, cause) => assertRejected(t, loadPolicyText, text, '\\d+', cause, 'TOO_LARGE');
  assertTooLarge(createAliasBomb((alias) => `[${alias}, ${alias}]`), '50000 values'); // prettier-ignore
  assertTooLarge(createAliasBomb((alias) => `{ <<: [${alias}, ${alias}] }`), '50000 values'); // prettier-ignore
  assertTooLarge('a: &a [*a]', '50000 values');
  assertTooLarge(`a: [${'a, '.repeat(300_000)}]`, '50000 values');
  assertTooLarge(`a: [&a b${', *a'.repeat(1001)}]`, '1000 aliases');
  assertTooLarge('['.repeat(100_000), '64 levels deep');
  assertTooLarge('- '.repeat(100_000), '64 levels deep');
  assertTooLarge(`filesystem:\n  hide:\n${generateLines(1001, (index) => `    - a${index}`)}`, '1000 patterns');
  assertTooLarge(`filesystem:\n  read:\n${generateLines(1001, (index) => `    - /a${index}`)}`, '1000 grants');

  t.equal(
    loadPolicyText(`network:\n  allow:\n${generateLines(10_000, (index) => `    - h${index}.example.com`)}`).network
      .allow.length,
    10_000,
  );
  const teamConfig = `principals:\n  base: &base { policies: [sealed] }\n${generateLines(500, (index) => `  p${index}: { <<: *base }`)}`;
  t.same(loadConfigText(teamConfig).principals.get('p499').policies, ['sealed']);
});
