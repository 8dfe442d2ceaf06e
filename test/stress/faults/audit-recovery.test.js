import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { appendFileSync, mkdirSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import t from 'tap';
import { AuditLog } from '../../../src/audit/audit-log.ts';
import { verifyAuditLog } from '../../../src/audit/readers.ts';
import {
  editLines,
  listFiles,
  openAuditLog,
  readRecords,
  createRequestEvent,
  createTempDirectory,
  readEventTypes,
} from '../../support/audit-fixtures.js';

const reopenAuditLog = async (directory) => (await AuditLog.open(directory)).close();

t.test('verifyAuditLog passes after 50 SIGKILLs under load, and every started job has one run.end', async (t) => {
  const directory = createTempDirectory(t);
  const startedRunIds = [];
  for (let round = 0; round < 50; round++) {
    const args = [join(import.meta.dirname, 'audit-writer.js'), directory, round];
    const child = spawn(process.execPath, args, { stdio: ['ignore', 'pipe', 'inherit'], env: {} });
    const killAtCount = startedRunIds.length + 1 + ((round * 7) % 60);
    createInterface(child.stdout).on(
      'line',
      (runId) => startedRunIds.push(runId) === killAtCount && child.kill('SIGKILL'),
    );
    t.strictSame(await once(child, 'close'), [null, 'SIGKILL']);
  }
  t.ok((await verifyAuditLog(directory)).ok);
  await reopenAuditLog(directory);
  t.has(await verifyAuditLog(directory), { ok: true, unfinishedBytes: 0 });
  const recordedRunIds = new Set((await readRecords(directory, { type: 'run.start' })).map(({ runId }) => runId));
  const endRecords = await readRecords(directory, { type: 'run.end' });
  t.strictSame(
    startedRunIds.filter((runId) => !recordedRunIds.has(runId)),
    [],
  );
  t.equal(
    endRecords
      .map(({ runId }) => runId)
      .sort()
      .join(),
    [...recordedRunIds].sort().join(),
  );
  t.ok(endRecords.filter(({ outcome }) => outcome === 'interrupted').length >= 50);
});

t.test('AuditLog.open removes and records a torn line, and ends an interrupted job once', async (t) => {
  const { directory, auditLog } = await openAuditLog(t, { fileSize: 2000 });
  auditLog.append({ type: 'run.start', runId: 'old', principal: 'a', policyHash: 'p' });
  for (let i = 0; i < 30; i++) {
    auditLog.append({ type: 'run.start', runId: `r${i}` });
    auditLog.append({ type: 'run.end', runId: `r${i}`, outcome: 'exited' });
  }
  await auditLog.close();
  appendFileSync(listFiles(directory).at(-1), '{"v":1,"se');
  t.has(await verifyAuditLog(directory), { ok: true, unfinishedBytes: 10 });
  await reopenAuditLog(directory);
  await reopenAuditLog(directory);
  t.has((await readRecords(directory)).slice(-2), [
    { type: 'ledger.recovered', bytes: 10, content: { line: '{"v":1,"se' } },
    { type: 'run.end', runId: 'old', outcome: 'interrupted', principal: 'a', policyHash: 'p', running: 0 },
  ]);
  t.has(await verifyAuditLog(directory), { ok: true, records: 63 });
});

t.test('AuditLog.open reads no segment older than the oldest running job', async (t) => {
  const { directory, auditLog } = await openAuditLog(t, { fileSize: 1 });
  auditLog.append(createRequestEvent('first'));
  auditLog.append({ type: 'run.start', runId: 'r' });
  auditLog.append(createRequestEvent('last'));
  await auditLog.close();
  const [firstFile] = listFiles(directory);
  rmSync(firstFile);
  mkdirSync(firstFile);
  await reopenAuditLog(directory);
  rmSync(firstFile, { recursive: true });
  t.strictSame(await readEventTypes(directory), ['run.start', 'request', 'run.end']);
});

t.test('AuditLog.open recovers a valid chain from an empty, torn or zero-filled segment', async (t) => {
  for (const content of ['', '{"v"', '\0'.repeat(300_000)]) {
    const { directory, auditLog } = await openAuditLog(t);
    auditLog.append(createRequestEvent('m'));
    await auditLog.close();
    writeFileSync(join(directory, '000000000002-2001-01-01.jsonl'), content);
    const reopenedLog = await AuditLog.open(directory);
    reopenedLog.append(createRequestEvent('m'));
    await reopenedLog.close();
    t.has(await verifyAuditLog(directory), { ok: true, records: content ? 3 : 2 });
  }
});

t.test('AuditLog.open preserves a corrupt last record, and appends after it', async (t) => {
  const { directory, auditLog } = await openAuditLog(t);
  for (const method of 'abc') auditLog.append(createRequestEvent(method));
  await auditLog.close();
  editLines(listFiles(directory)[0], (lines) => (lines[2] = 'x'.repeat(300_000)));
  const reopenedLog = await AuditLog.open(directory);
  reopenedLog.append(createRequestEvent('d'));
  await reopenedLog.close();
  const { problems, head } = await verifyAuditLog(directory);
  t.strictSame([problems.map(({ seq }) => seq), head.seq], [[3], 4]);
});

t.test('AuditLog.open refuses a newer format version', async (t) => {
  const { directory, auditLog } = await openAuditLog(t);
  auditLog.append(createRequestEvent('m'));
  await auditLog.close();
  editLines(listFiles(directory)[0], (lines) => (lines[0] = lines[0].replace('"v":1', '"v":2')));
  await t.rejects(AuditLog.open(directory), { code: 'AUDIT_UNAVAILABLE', message: /format version 2/ });
});
