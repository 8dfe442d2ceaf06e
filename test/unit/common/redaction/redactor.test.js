import t from 'tap';
import { RecordRedaction } from '../../../../src/audit/record-redaction.ts';
import { Redaction } from '../../../../src/common/redaction/redactor.ts';
import { redactionPatternSchema } from '../../../../src/policy/secrets/schema.ts';

const SECRET = 'canary/é "q"+>>>???~(42)';
const KEY_LABEL = '[redacted:KEY]';
const secretRedaction = Redaction.createWithLabels([{ name: 'KEY', value: SECRET }]);

function redactChunks(redaction, chunks) {
  const stream = redaction.createStream();
  return Buffer.concat([...chunks.map((chunk) => stream.push(chunk)), stream.end()]).toString('latin1');
}

/** Returns the distinct outputs for every split of `text` into two chunks, and for one-byte chunks. */
function collectOutputs(redaction, text) {
  const bytes = Buffer.from(text);
  const chunkPairs = [...bytes.keys()].map((offset) => [bytes.subarray(0, offset), bytes.subarray(offset)]);
  return [
    ...new Set(
      [...chunkPairs, [...bytes].map((byte) => Buffer.of(byte))].map((chunks) => redactChunks(redaction, chunks)),
    ),
  ];
}

t.test('StreamRedactor replaces each encoding of a value for any chunk boundary', async (t) => {
  const bytes = Buffer.from(SECRET);
  const encodings = [
    SECRET,
    ...['base64', 'base64url', 'hex'].map((encoding) => bytes.toString(encoding)),
    bytes.toString('hex').toUpperCase(),
    encodeURIComponent(SECRET),
    encodeURI(SECRET),
    new URLSearchParams({ a: SECRET }).toString().slice(2),
    JSON.stringify(SECRET).slice(1, -1),
    JSON.stringify(SECRET).slice(1, -1).replace('é', '\\u00e9'),
  ];
  for (const encodedValue of encodings)
    t.strictSame(
      collectOutputs(secretRedaction, `<${encodedValue}|${encodedValue}>`),
      [`<${KEY_LABEL}|${KEY_LABEL}>`],
      encodedValue,
    );
});

t.test('Redaction matches base64 at every alignment and across wrapped lines', async (t) => {
  for (const encoding of ['base64', 'base64url']) {
    for (const prefix of ['', 'a', 'ab']) {
      const text = Buffer.from(`${prefix}${SECRET}\n`).toString(encoding);
      t.match(secretRedaction.redactText(text), /^.{0,3}\[redacted:KEY\].{0,4}$/);
    }
  }
  const value = 'canary-0123456789'.repeat(6);
  const wrappedBase64 = btoa(value).replace(/.{76}/g, '$&\n');
  t.equal(Redaction.createWithLabels([{ name: 'KEY', value }]).redactText(wrappedBase64), KEY_LABEL);
});

t.test('Redaction fully redacts overlapping and nested values', async (t) => {
  const values = { A: 'one-two', B: 'two-three', C: 'one-two-four' };
  const redaction = Redaction.createWithLabels(Object.entries(values).map(([name, value]) => ({ name, value })));
  t.strictSame(collectOutputs(redaction, 'one-two-three one-two-four one-two-f'), [
    '[redacted:A] [redacted:C] [redacted:A]-f',
  ]);
  t.strictSame(collectOutputs(Redaction.createWithMasks(Object.values(values)), '<one-two-three>'), [
    `<${'*'.repeat(13)}>`,
  ]);
});

t.test('StreamRedactor buffers only a possible match prefix, and passes other bytes unchanged', async (t) => {
  const stream = secretRedaction.createStream();
  t.equal(String(stream.push(Buffer.from('prompt> '))), 'prompt> ');
  t.equal(String(stream.push(Buffer.from('a can'))), 'a ');
  t.equal(String(stream.push(Buffer.from('dle, a cana'))), 'candle, a ');
  t.equal(String(stream.end()), 'cana');
  const binaryData = Buffer.from([...Array(256).keys()]);
  t.equal(redactChunks(secretRedaction, [binaryData]), binaryData.toString('latin1'));
});

t.test('Redaction matches a multi-line value with CRLF line endings', async (t) => {
  t.equal(Redaction.createWithLabels([{ name: 'KEY', value: 'one\ntwo' }]).redactText('one\r\ntwo'), KEY_LABEL);
});

t.test('Redaction redacts JSON strings, keys and numbers, and preserves other values', async (t) => {
  const mergedRedaction = secretRedaction.mergeWith(Redaction.createWithLabels([{ name: 'PIN', value: '90210417' }]));
  const value = { [SECRET]: [`a${SECRET}`, 90210417, 7, null, true, '\ud800'] };
  t.strictSame(mergedRedaction.redactJson(value), {
    [KEY_LABEL]: [`a${KEY_LABEL}`, '[redacted:PIN]', 7, null, true, '\ud800'],
  });
  t.equal(JSON.stringify(mergedRedaction.redactJson(JSON.parse('{"__proto__":1}'))), '{"__proto__":1}');
});

t.test("RecordRedaction also redacts credential formats and the operator's patterns", async (t) => {
  const recordRedaction = new RecordRedaction([redactionPatternSchema.parse('(TICKET-\\d+)?')]);
  const formatPemBoundary = (keyword) => `-----${keyword} EC PRIVATE KEY-----`;
  const cases = [
    [`x ghp_${'a'.repeat(36)} y`, 'x [redacted] y'],
    [`cordon_${'0'.repeat(12)}_${'a'.repeat(43)}`, '[redacted]'],
    [`AKIA${'A'.repeat(16)}`, '[redacted]'],
    [`${formatPemBoundary('BEGIN')}\nabc\n${formatPemBoundary('END')}!`, '[redacted]!'],
    ['-H "Authorization: Bearer abcdefgh.123"', '-H "Authorization: Bearer [redacted]"'],
    ['https://me:canary@example.com/a', 'https://me:[redacted]@example.com/a'],
    ['DB_PASSWORD=canary-123 make', 'DB_PASSWORD=[redacted] make'],
    [`TICKET-12 token=${SECRET}`, `[redacted] token=${KEY_LABEL}`],
  ];
  for (const [text, expected] of cases)
    t.strictSame(recordRedaction.redactJson({ argv: [text] }, secretRedaction), { argv: [expected] });
  const benignText = `git checkout ${'ab12'.repeat(10)} && task-runner-with-a-very-long-name token=$TOKEN https://example.com:8443/a@b`;
  t.equal(recordRedaction.redactText(benignText), benignText);
  t.notOk(redactionPatternSchema.safeParse('(').success);
});

t.test(
  'releasePrefix returns up to three buffered bytes once, and the rest of a secret is still replaced',
  async (t) => {
    const redaction = Redaction.createWithLabels([{ name: 'KEY', value: 'sk-canary-value' }]);
    const redactWithReleases = (...chunks) => {
      const stream = redaction.createStream();
      const outputs = chunks.map((chunk) => `${stream.push(Buffer.from(chunk))}${stream.releasePrefix()}`);
      return [...outputs, `${stream.releasePrefix()}${stream.end()}`];
    };
    // The value starts with "c" in base64.
    t.strictSame(redactWithReleases('\x1b[c', 's', 'k', 'ip'), ['\x1b[c', 's', 'k', 'ip', '']);
    t.strictSame(redactWithReleases('sk', '-can', 'ary-value!'), ['sk', '', `${KEY_LABEL}!`, '']);
    t.strictSame(redactWithReleases('sk-c', 'anary-value'), ['', KEY_LABEL, '']);
    t.strictSame(redactWithReleases('sk', '-can'), ['sk', '', '-can']);
  },
);

t.test('releasePrefix returns no part of a short secret', async (t) => {
  const stream = Redaction.createWithLabels([{ name: 'KEY', value: '4711' }]).createStream();
  const outputs = ['pin 471', '1\n'].map((chunk) => `${stream.push(Buffer.from(chunk))}${stream.releasePrefix()}`);
  t.strictSame(outputs, ['pin ', `${KEY_LABEL}\n`]);
});
