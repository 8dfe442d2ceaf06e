import { createHmac } from 'node:crypto';
import fs from 'node:fs';
import { join } from 'node:path';
import { execa } from 'execa';
import t from 'tap';
import { AuditLog } from '../../../src/audit/audit-log.ts';
import { verifyAuditLog } from '../../../src/audit/readers.ts';
import { auditSchema } from '../../../src/audit/schema.ts';
import { MAX_SECRET_BYTES } from '../../../src/common/protocol/wire.ts';
import { Redaction } from '../../../src/common/redaction/redactor.ts';
import {
  DAY_MS,
  listFiles,
  openAuditLog,
  readRecords,
  createRequestEvent,
  createTempDirectory,
  readEventTypes,
} from '../../support/audit-fixtures.js';
import { waitUntil } from '../../support/daemon.js';

const createStartEvent = (content, overrides) => ({ type: 'run.start', runId: 'r', ...overrides, content });

const computeHmac = (directory, text) =>
  createHmac('sha256', fs.readFileSync(`${directory}.key`))
    .update(text)
    .digest('hex');

t.test('append writes the record to a private file before it returns', async (t) => {
  const { directory, auditLog } = await openAuditLog(t);
  const context = { principal: 'a', policyHash: 'p', manifestHash: 'm' };
  auditLog.append(createStartEvent({ argv: ['echo', 'één\n'] }, context));
  const [file] = listFiles(directory);
  const record = JSON.parse(fs.readFileSync(file, 'utf8'));
  t.has(record, { v: 1, seq: 1, ...context, content: { argv: ['echo', 'één\n'] }, hash: auditLog.head.hash });
  t.strictSame([fs.statSync(directory).mode & 0o777, fs.statSync(file).mode & 0o777], [0o700, 0o600]);
});

t.test('append redacts a secret in every field, including across a truncation point', async (t) => {
  const secret = 'CANARY"\n-0123456789';
  const { directory, auditLog } = await openAuditLog(t, {
    captureContent: true,
    redact: (text) => text.replaceAll(secret, '*'),
  });
  auditLog.append(createStartEvent({ argv: [secret], input: { [secret]: [{ deep: secret }] } }, { cwd: secret }));
  for (let paddingLength = 4070; paddingLength < 4100; paddingLength++)
    auditLog.append(createStartEvent({ stdin: 'x'.repeat(paddingLength) + secret + 'y'.repeat(50_000) }));
  for (let paddingLength = 0; paddingLength < secret.length; paddingLength++)
    auditLog.append(createStartEvent({ stdin: 'x'.repeat(paddingLength) + secret.repeat(25_000) }));
  t.notMatch(fs.readFileSync(listFiles(directory)[0], 'utf8'), /CA/);
  t.has((await readRecords(directory))[0], { cwd: '*', content: { argv: ['*'], input: { '*': [{ deep: '*' }] } } });
});

t.test("append preserves hashes, and omits the credentials in a request's params", async (t) => {
  const { directory, auditLog } = await openAuditLog(t, { redact: (text) => text.replace(/[0-9a-f]{64}/g, '*') });
  const policyHash = 'a'.repeat(64);
  const params = {
    name: 'n',
    value: 'CANARY',
    token: 'CANARY',
    env: { K: 'CANARY' },
    caller: { env: { K: 'CANARY' } },
  };
  auditLog.append({ ...createRequestEvent('secret.set'), policyHash, content: { params } });
  const [record] = await readRecords(directory);
  t.equal(record.policyHash, policyHash);
  t.strictSame(record.content.params, { name: 'n', env: ['K'] });
});

t.test('append redacts a maximum-size secret in its longest encoding, and a numeric secret', async (t) => {
  const largeSecret = `CANARY${'\x01'.repeat(MAX_SECRET_BYTES - 6)}`;
  const redaction = Redaction.createWithLabels([
    { name: 'A', value: largeSecret },
    { name: 'B', value: '12345678' },
  ]);
  const { directory, auditLog } = await openAuditLog(t, {
    captureContent: true,
    redact: (text) => redaction.redactText(text),
  });
  auditLog.append(
    createStartEvent({ stdin: 'x'.repeat(4000) + JSON.stringify(largeSecret).repeat(3), input: [12345678, 5] }),
  );
  const [{ content }] = await readRecords(directory);
  t.notMatch(content.stdin.start, /CA/);
  t.strictSame(content.input, ['[redacted:B]', 5]);
});

t.test('append applies its redact argument only to that event', async (t) => {
  const { directory, auditLog } = await openAuditLog(t);
  const redact = (text) => text.replaceAll('word', '*');
  auditLog.append(createStartEvent({ shell: 'word' }), redact);
  auditLog.appendOrBuffer(createStartEvent({ shell: 'word' }), redact);
  auditLog.append(createStartEvent({ shell: 'word' }));
  t.strictSame(
    (await readRecords(directory)).map(({ content }) => content.shell),
    ['*', '*', 'word'],
  );
});

t.test('append truncates and hashes long content, so that no record exceeds 64KB', async (t) => {
  const { directory, auditLog } = await openAuditLog(t, { captureContent: true });
  const longText = '\x01'.repeat(1e6);
  const nestedArray = JSON.parse('['.repeat(200) + ']'.repeat(200));
  const content = { stdin: longText, shell: longText, code: longText, argv: Array(1e5).fill(''), input: nestedArray };
  auditLog.append(createStartEvent(content, { cwd: longText, env: Array(1e5).fill('NAME') }));
  t.ok(fs.statSync(listFiles(directory)[0]).size <= 64 * 1024);
  const [record] = await readRecords(directory);
  t.match(record.content.stdin, { start: /^.{100,}…$/, bytes: 1e6, hmac: computeHmac(directory, longText) });
  t.equal(record.content.input.bytes, 400);
});

t.test("append with captureContent false stores only the content's size and HMAC", async (t) => {
  const { directory, auditLog } = await openAuditLog(t);
  auditLog.append(createStartEvent({ shell: 'ls' }));
  auditLog.configure({ captureContent: false });
  auditLog.append(createStartEvent({ shell: 'ls' }));
  const storedValues = (await readRecords(directory)).map(({ content }) => content.shell);
  t.strictSame(storedValues, ['ls', { bytes: 2, hmac: computeHmac(directory, 'ls') }]);
});

t.test('append throws on a full disk without a torn line, and appendOrBuffer loses no event', async (t) => {
  const mountPoint = createTempDirectory(t);
  const mountArguments = ['--dev-bind', '/', '/', '--size', String(256 * 1024), '--tmpfs', mountPoint];
  const { stdout } = await execa('bwrap', [
    ...mountArguments,
    process.execPath,
    join(import.meta.dirname, 'full-disk.js'),
    mountPoint,
  ]);
  const { writtenCount, refusal, verificationWhileFull, lastRecords, finalVerification } = JSON.parse(stdout);
  t.match(refusal, { code: 'AUDIT_UNAVAILABLE', message: /ENOSPC/ });
  t.has(verificationWhileFull, { ok: true, records: writtenCount, unfinishedBytes: 0 });
  t.match(lastRecords, [
    { type: 'run.end', runId: 'early', occurred: String },
    { type: 'run.start', runId: 'late' },
    { type: 'ledger.resumed', refused: 1, lost: 0 },
  ]);
  t.ok(finalVerification.ok);
});

t.test('append continues the chain after the file is removed, and verifyAuditLog reports the gap', async (t) => {
  const { directory, auditLog } = await openAuditLog(t);
  auditLog.append(createRequestEvent('before'));
  fs.rmSync(directory, { recursive: true });
  auditLog.append(createRequestEvent('after'));
  t.strictSame(await readEventTypes(directory), ['ledger.disturbed', 'request']);
  t.has((await verifyAuditLog(directory)).problems, [{ kind: 'removed', seq: 1 }]);
});

t.test('append records ledger.disturbed after the file is replaced with a copy, and loses no record', async (t) => {
  const { directory, auditLog } = await openAuditLog(t);
  auditLog.append(createRequestEvent('before'));
  const [file] = listFiles(directory);
  fs.copyFileSync(file, `${file}.copy`);
  fs.renameSync(`${file}.copy`, file);
  auditLog.append(createRequestEvent('after'));
  t.strictSame(await readEventTypes(directory), ['request', 'ledger.disturbed', 'request']);
  t.ok((await verifyAuditLog(directory)).ok);
});

t.test('append records ledger.disturbed after the file is truncated', async (t) => {
  const { directory, auditLog } = await openAuditLog(t);
  auditLog.append(createRequestEvent('before'));
  fs.truncateSync(listFiles(directory)[0]);
  auditLog.append(createRequestEvent('after'));
  t.strictSame(await readEventTypes(directory), ['ledger.disturbed', 'request']);
  t.has((await verifyAuditLog(directory)).problems, [{ kind: 'removed', seq: 1 }]);
});

t.test('appendOrBuffer buffers an event during an outage, and the retry timer writes it', async (t) => {
  const errors = [];
  const { directory, auditLog } = await openAuditLog(t, { onError: (error) => errors.push(error.code) });
  auditLog.append(createStartEvent());
  fs.renameSync(directory, `${directory}.moved`);
  fs.writeFileSync(directory, '');
  t.throws(() => auditLog.append(createRequestEvent('refused')), { code: 'AUDIT_UNAVAILABLE' });
  auditLog.appendOrBuffer({ type: 'run.end', runId: 'r', outcome: 'exited' });
  t.ok(auditLog.outageCause);
  fs.rmSync(directory);
  fs.renameSync(`${directory}.moved`, directory);
  await waitUntil(() => !auditLog.outageCause);
  const types = (await readEventTypes(directory)).filter((type) => type !== 'ledger.disturbed');
  t.strictSame(types, ['run.start', 'run.end', 'ledger.resumed']);
  t.ok((await verifyAuditLog(directory)).ok);
  t.ok(errors.length > 0);
});

t.test('append batches fdatasync calls, and throws after a failed sync until one succeeds', async (t) => {
  const { directory, auditLog } = await openAuditLog(t);
  const syncError = new Error('EIO');
  const fdatasyncStub = t.capture(fs, 'fdatasync', (_, callback) => callback(syncError));
  const fdatasyncSyncStub = t.capture(fs, 'fdatasyncSync', () => {
    throw syncError;
  });
  for (let i = 0; i < 100; i++) auditLog.append(createRequestEvent('m'));
  await waitUntil(() => fdatasyncStub.calls.length > 0);
  t.strictSame([fdatasyncStub.calls.length, fdatasyncSyncStub.calls.length], [1, 0]);
  t.throws(() => auditLog.append(createRequestEvent('m')), { code: 'AUDIT_UNAVAILABLE', message: /EIO/ });
  fdatasyncStub.restore();
  fdatasyncSyncStub.restore();
  auditLog.append(createRequestEvent('m'));
  t.has(await verifyAuditLog(directory), { ok: true, records: 102 });
});

t.test('append throws on a closed log, and open rejects an unusable directory', async (t) => {
  const { directory, auditLog } = await openAuditLog(t);
  auditLog.append(createRequestEvent('m'));
  await auditLog.close();
  t.throws(() => auditLog.append(createRequestEvent('m')), { code: 'AUDIT_UNAVAILABLE' });
  await t.rejects(AuditLog.open(listFiles(directory)[0]), { code: 'AUDIT_UNAVAILABLE', message: /ENOTDIR/ });
});

t.test('auditSchema accepts retention in days or "forever", and rejects a bare number', async (t) => {
  t.strictSame(auditSchema.parse(undefined), { retention: 90 * DAY_MS });
  t.equal(auditSchema.parse({ retention: 'forever' }).retention, Infinity);
  t.throws(() => auditSchema.parse({ retention: 90 }), /number of days/);
});
