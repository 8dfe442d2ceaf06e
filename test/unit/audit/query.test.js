import { appendFileSync } from 'node:fs';
import t from 'tap';
import { AuditLog } from '../../../src/audit/audit-log.ts';
import { formatRecord, followRecords, replayRecords, tailRecords, toEscapedJson } from '../../../src/audit/readers.ts';
import { DAY_MS, listFiles, openAuditLog, readRecords, createRequestEvent } from '../../support/audit-fixtures.js';

const getSequenceNumbers = (records) => records.map(({ seq }) => seq);
const startMs = Date.UTC(2030, 0, 1);
let nowMs = startMs;
const { directory, auditLog } = await openAuditLog(t, { now: () => nowMs });
for (const event of [
  { type: 'sandbox.open', sandbox: 'box', principal: 'ann', writes: 'live' },
  { type: 'run.start', runId: 'r1', sandbox: 'box', principal: 'ann', content: { shell: 'echo "Hi" r2' } },
  { type: 'run.start', runId: 'r2', principal: 'anna', content: { shell: 'box' } },
  { type: 'denial', runId: 'r1', kind: 'write', target: '/x', rule: 'r', hint: 'h' },
  { type: 'run.end', runId: 'r2', principal: 'anna', outcome: 'wallTime' },
  { type: 'run.end', runId: 'r1', principal: 'ann', outcome: 'exited' },
]) {
  auditLog.append(event);
  nowMs += DAY_MS / 2;
}

t.test('queryRecords yields the records that match every filter field', async (t) => {
  for (const [filter, expected] of [
    [{ principal: 'ann' }, [1, 2, 6]],
    [{ type: 'run' }, [2, 3, 5, 6]],
    [{ type: 'ru' }, []],
    [{ type: 'run.end', principal: 'anna' }, [5]],
    [{ runId: 'r2' }, [3, 5]],
    [{ outcome: 'wallTime' }, [5]],
    [{ text: 'echo "hI"' }, [2]],
    [{ since: new Date(startMs + DAY_MS / 2), until: new Date(startMs + 2 * DAY_MS) }, [2, 3, 4]],
  ]) {
    t.strictSame(getSequenceNumbers(await readRecords(directory, filter)), expected);
    t.strictSame(getSequenceNumbers(await tailRecords(directory, 2, filter)), expected.slice(-2));
  }
  await t.rejects(readRecords(directory, { since: new Date('invalid') }), { code: 'INVALID_REQUEST' });
  t.strictSame(await readRecords(`${directory}/absent`), []);
});

t.test('tailRecords reads long files backward and skips an incomplete line', async (t) => {
  const { directory, auditLog } = await openAuditLog(t);
  for (let i = 0; i < 400; i++) auditLog.append(createRequestEvent('€'.repeat(i * 3)));
  appendFileSync(listFiles(directory).at(-1), '{"v":1');
  t.strictSame(await tailRecords(directory, 1000), await readRecords(directory));
  t.strictSame(await tailRecords(directory, 0), []);
});

t.test('replayRecords yields one run, or a sandbox with its runs', async (t) => {
  t.strictSame(getSequenceNumbers(await Array.fromAsync(replayRecords(directory, 'r2'))), [3, 5]);
  t.strictSame(getSequenceNumbers(await Array.fromAsync(replayRecords(directory, 'box'))), [1, 2, 4, 6]);
  await t.rejects(Array.fromAsync(replayRecords(directory, 'r')), { code: 'NOT_FOUND' });
});

t.test('followRecords yields each record once across segments, a torn line and a restart', async (t) => {
  const { directory, auditLog } = await openAuditLog(t, { fileSize: 700 });
  for (let i = 0; i < 4; i++) auditLog.append(createRequestEvent('m'));
  const abortController = new AbortController();
  const sequenceNumbers = [];
  for await (const { seq } of followRecords(directory, 2, {}, abortController.signal)) {
    sequenceNumbers.push(seq);
    if (seq === 3) for (let i = 0; i < 6; i++) auditLog.append(createRequestEvent('m'));
    if (seq === 11) abortController.abort();
    if (seq !== 10) continue;
    await auditLog.close();
    appendFileSync(listFiles(directory).at(-1), '{"v":1');
    await (await AuditLog.open(directory)).close();
  }
  t.strictSame(sequenceNumbers, [3, 4, 5, 6, 7, 8, 9, 10, 11]);
});

t.test('formatRecord returns one line without terminal control characters', async (t) => {
  const { directory, auditLog } = await openAuditLog(t);
  const shell = 'a\n\x1b[2J\x9b\u202e\u{e0041}';
  auditLog.append({ type: 'run.start', runId: 'r', content: { shell } });
  const [record] = await readRecords(directory);
  t.equal(
    formatRecord(record).slice(25),
    String.raw`#1 run.start runId=r shell="a\n\u001b[2J\u009b\u202e\udb40\udc41"`,
  );
  t.match(toEscapedJson(record), /^[ -~]+$/);
  t.strictSame(JSON.parse(toEscapedJson(record)), record);
});
