import { readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import t from 'tap';
import { AuditLog } from '../../../src/audit/audit-log.ts';
import { verifyAuditLog } from '../../../src/audit/readers.ts';
import {
  DAY_MS,
  editLines,
  listFiles,
  openAuditLog,
  readRecords,
  createRequestEvent,
} from '../../support/audit-fixtures.js';

/** Creates a log of three days, with three records each. The first and the last day have a security event. */
async function createThreeDayLog(t, firstEvent = createRequestEvent('old')) {
  const clock = { timeMs: Date.UTC(2030, 0, 1, 12), offsetMs: 0 };
  const { directory, auditLog } = await openAuditLog(t, {
    now: () => clock.timeMs + clock.offsetMs,
    monotonicNow: () => clock.timeMs,
  });
  await auditLog.prune();
  for (const day of [0, 1, 2]) {
    auditLog.append(day === 0 ? firstEvent : createRequestEvent('old'));
    auditLog.append({ type: 'refusal', method: 'run', code: day === 1 ? 'BUSY' : 'FORBIDDEN', message: 'no' });
    auditLog.append(createRequestEvent('old'));
    clock.timeMs += DAY_MS;
  }
  const pruneOnDay = (day) => {
    clock.timeMs = Date.UTC(2030, 0, 1 + day, 12);
    auditLog.append(createRequestEvent('new'));
    return auditLog.prune();
  };
  return { directory, auditLog, clock, pruneOnDay };
}

t.test('prune after 90 days retains only security events, and the chain verifies', async (t) => {
  const { directory, auditLog, clock, pruneOnDay } = await createThreeDayLog(t);
  await pruneOnDay(90);
  t.has(await verifyAuditLog(directory), { ok: true, prunedThrough: null });
  await pruneOnDay(92);
  t.has(await verifyAuditLog(directory), { ok: true, prunedThrough: '2030-01-02' });
  t.strictSame((await readRecords(directory)).map(({ seq }) => seq).slice(0, 3), [2, 7, 8]);

  await pruneOnDay(400);
  t.has(await verifyAuditLog(directory, { head: auditLog.head }), { ok: true }, 'ledger.pruned records are not pruned');
  t.strictSame(
    (await readRecords(directory, { type: 'refusal' })).map(({ seq }) => seq),
    [2, 8],
  );
  t.strictSame(await readRecords(directory, { text: '"old"' }), []);
  await auditLog.close();
  const reopenedLog = await AuditLog.open(directory, { now: () => clock.timeMs });
  reopenedLog.append(createRequestEvent('m'));
  await reopenedLog.close();
  t.ok((await verifyAuditLog(directory)).ok);
});

t.test('verifyAuditLog detects an edit or removal of retained records', async (t) => {
  for (const [seq, modifyFiles] of [
    [2, (files) => editLines(files[0], (lines) => (lines[0] = lines[0].replace('"no"', '"ok"')))],
    [1, (files) => editLines(files[0], (lines) => lines.pop())],
    [1, (files) => rmSync(files[0])],
    [4, (files) => rmSync(files[1])],
    [7, (files) => renameSync(files[2], files[2].replace('.jsonl', '.kept.jsonl'))],
  ]) {
    const { directory, pruneOnDay } = await createThreeDayLog(t);
    await pruneOnDay(92);
    modifyFiles(listFiles(directory));
    t.equal((await verifyAuditLog(directory)).problems[0].seq, seq);
  }
});

t.test('prune succeeds again after a crash that left the original segment, and the log verifies', async (t) => {
  const { directory, auditLog, pruneOnDay } = await createThreeDayLog(t);
  const [file] = listFiles(directory);
  const bytes = readFileSync(file);
  await pruneOnDay(91);
  writeFileSync(file, bytes);
  t.has(await verifyAuditLog(directory), { ok: true, prunedThrough: null });
  t.equal((await readRecords(directory, { type: 'refusal' })).length, 3);
  await auditLog.prune();
  t.has(await verifyAuditLog(directory), { ok: true, prunedThrough: '2030-01-01' });
});

t.test('prune skips a corrupt segment and prunes the others', async (t) => {
  const { directory, pruneOnDay } = await createThreeDayLog(t);
  editLines(listFiles(directory)[0], (lines) => lines.splice(1, 1));
  await pruneOnDay(200);
  t.has(await verifyAuditLog(directory), { problems: [{ kind: 'removed', seq: 2 }], prunedThrough: '2030-01-03' });
});

t.test('prune retains the run.start record of a running job', async (t) => {
  const { directory, auditLog, pruneOnDay } = await createThreeDayLog(t, { type: 'run.start', runId: 'r' });
  await pruneOnDay(200);
  t.equal((await verifyAuditLog(directory)).prunedThrough, null);
  auditLog.append({ type: 'run.end', runId: 'r', outcome: 'exited' });
  await auditLog.prune();
  t.has(await verifyAuditLog(directory), { ok: true, prunedThrough: '2030-01-03' });
});

t.test('verifyAuditLog reports a stored head that was pruned', async (t) => {
  const { directory, pruneOnDay } = await createThreeDayLog(t);
  const [firstRecord, , thirdRecord] = await readRecords(directory);
  await pruneOnDay(200);
  t.match((await verifyAuditLog(directory, { head: firstRecord })).problems, [{ kind: 'head', message: /newer head/ }]);
  t.ok((await verifyAuditLog(directory, { head: thirdRecord })).ok);
});

for (const offsetMs of [400 * DAY_MS, -400 * DAY_MS]) {
  t.test(`prune removes nothing on a clock jump of ${offsetMs / DAY_MS} days, and resumes afterwards`, async (t) => {
    const { directory, auditLog, clock, pruneOnDay } = await createThreeDayLog(t);
    clock.offsetMs = offsetMs;
    await pruneOnDay(3);
    clock.offsetMs = 0;
    await pruneOnDay(4);
    await pruneOnDay(6);
    t.has(await verifyAuditLog(directory), { ok: true, prunedThrough: null });
    await pruneOnDay(92);
    t.has(await verifyAuditLog(directory), { ok: true, prunedThrough: '2030-01-02' });
    await auditLog.close();
  });
}

t.test('prune in a short-lived daemon waits until segments of three days confirm the date', async (t) => {
  const { directory, auditLog } = await createThreeDayLog(t);
  await auditLog.close();
  for (const [day, prunedThrough] of [
    [1, null],
    [2, null],
    [3, '2030-01-03'],
  ]) {
    await using reopenedLog = await AuditLog.open(directory, { now: () => Date.UTC(2031, 0, day) });
    reopenedLog.append(createRequestEvent('new'));
    await reopenedLog.prune();
    t.has(await verifyAuditLog(directory), { ok: true, prunedThrough });
  }
});
