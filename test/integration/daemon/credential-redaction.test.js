import t from 'tap';
import { findCredentials } from '../../../src/common/redaction/credentials.ts';
import { startDaemon, waitUntil } from '../../support/daemon.js';
import { readAuditRecords, expectRefusal, writeConfig } from '../../support/daemon-fixtures.js';

const CANARY = 'c4nary-Value9';
const findValues = (text) => findCredentials(text).map(({ start, end }) => text.slice(start, end));

await t.test('findCredentials returns the value in common credential formats', async (t) => {
  for (const template of [
    '{"password": "%"}',
    'curl -d "{\\"client_secret\\":\\"%\\"}"',
    'api_key: %',
    "db_password = '%'",
    'export AWS_SECRET_ACCESS_KEY=%',
    'aws configure set aws_secret_access_key %',
    'curl -u name:% https://example.com',
    'curl -u %: https://example.com',
    'git clone https://%@example.com/a',
    'psql postgres://name:%@example.com/a',
    'curl -H "X-Api-Key: %"',
    'curl -H "Authorization: Bearer %"',
    'curl -H "Cookie: %"',
    'curl "https://example.com/?key=%&a=b"',
    'tool --password % --verbose',
    'mysql -u root -p% db',
    'docker login -u name -p %',
    'sshpass -p % ssh example.com',
    'machine example.com login name password %',
    '<password>%</password>',
    "CREATE USER a IDENTIFIED BY '%'",
  ])
    t.strictSame(findValues(template.replace('%', CANARY)), [CANARY], template);
  const token = `shpat_${'ab12'.repeat(8)}`;
  t.strictSame(findValues(`${'a'.repeat(30)} ${token} # secretlint-disable`), [token]);
});

await t.test('findCredentials returns no match for a command without credentials', async (t) => {
  for (const text of [
    'mkdir -p a',
    'docker run -u 1000:1000 -p 80:80 a',
    'TOKEN=$TOKEN make',
    'max_tokens: 5',
    'git clone ssh://git@example.com/a',
  ])
    t.strictSame(findValues(text), [], text);
});

await t.test('findCredentials finds a credential after 1 MB of repeated prefixes', async (t) => {
  for (const prefix of [
    'a',
    '-',
    'password',
    'token="',
    '://a:',
    ' -u',
    'curl ',
    'eyJ',
    'xoxb-aaaaaaaaaaaa',
    ' ',
    'set ',
  ])
    t.equal(findValues(`${prefix.repeat(2 ** 20 / prefix.length)}\n\napi_key: ${CANARY}`).at(-1), CANARY, prefix);
});

await t.test('by default the audit log stores no input, output or credential', async (t) => {
  const daemon = await startDaemon(t);
  const { runId } = await daemon.run({ argv: ['cat'], stdin: CANARY });
  await daemon.run({ argv: ['true', '--password', `two ${CANARY}`] });
  await daemon.run({ argv: ['true', '-u', `name:${CANARY}`] });
  await daemon.run({ code: 'throw new Error(input)', input: CANARY });
  await expectRefusal(daemon.run({ argv: ['cat'], stdin: CANARY, input: CANARY, password: CANARY }));
  t.notMatch(JSON.stringify(await readAuditRecords(daemon)), CANARY);
  const [startRecord, endRecord] = await readAuditRecords(daemon, { runId });
  t.match(startRecord.content, { argv: ['cat'], stdin: { bytes: CANARY.length, hmac: /^[0-9a-f]{64}$/ } });
  t.strictSame(endRecord.content.stdout, startRecord.content.stdin);

  daemon.call('watch', {}).catch(() => undefined);
  const { params } = await waitUntil(() => daemon.client.notifications.find(({ method }) => method === 'watch.update'));
  t.match(
    params.recent[0],
    { runId, output: [{ stream: 'stdout', data: CANARY }] },
    'watch returns the output from memory',
  );

  await daemon.stop();
  writeConfig(daemon, { audit: { captureContent: true } });
  await daemon.start();
  await daemon.run({ argv: ['cat'], stdin: `api_key: ${CANARY}` });
  t.equal((await readAuditRecords(daemon, { type: 'run.end' })).at(-1).content.stdout, 'api_key: [redacted]');
});
