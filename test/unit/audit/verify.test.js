import { hash } from 'node:crypto';
import { cpSync, renameSync, rmSync, statSync, truncateSync } from 'node:fs';
import { execa } from 'execa';
import t from 'tap';
import { parseHead, formatHead, verifyAuditLog } from '../../../src/audit/readers.ts';
import {
  editLines,
  listFiles,
  openAuditLog,
  createRequestEvent,
  createTempDirectory,
} from '../../support/audit-fixtures.js';

// Writes twelve records, four per segment.
const { directory: originalDirectory, auditLog } = await openAuditLog(t, {
  fileSize: 800,
  now: () => Date.UTC(2030, 0, 1),
});
for (let seq = 1; seq <= 12; seq++) auditLog.append(createRequestEvent('method'));
const { head } = auditLog;

function verifyModifiedCopy(t, modifyFiles, options) {
  const directory = createTempDirectory(t);
  cpSync(originalDirectory, directory, { recursive: true });
  modifyFiles(listFiles(directory));
  return verifyAuditLog(directory, options);
}

const createEditor = (seq, modifyLines) => (files) =>
  editLines(files[(seq - 1) >> 2], (lines) => modifyLines(lines, (seq - 1) % 4));

function forgeRecord(line) {
  const body = line.slice(0, line.indexOf(',"hash"')).replace(':"method"', ':"forged"');
  return `${body},"hash":"${hash('sha256', body)}"}`;
}

t.test(
  'verifyAuditLog accepts an unmodified log with its stored head, and parseHead rejects a malformed head',
  async (t) => {
    t.has(await verifyAuditLog(originalDirectory, { head: parseHead(formatHead(head)) }), {
      ok: true,
      records: 12,
      files: 3,
      head,
    });
    t.throws(() => parseHead('12'), { code: 'INVALID_REQUEST' });
  },
);

for (const [name, kind, modifyLines] of [
  ['an edited', 'edited', (lines, index) => (lines[index] = lines[index].replace(':"method"', ':"forged"'))],
  ['a whitespace-padded', 'edited', (lines, index) => (lines[index] += ' ')],
  ['a corrupt', 'edited', (lines, index) => (lines[index] = 'null')],
  ['an edited and rehashed', 'edited', (lines, index) => (lines[index] = forgeRecord(lines[index]))],
  ['a removed', 'removed', (lines, index) => lines.splice(index, 1)],
]) {
  t.test(`verifyAuditLog reports ${name} record at any position`, async (t) => {
    for (let seq = 1; seq < 12; seq++) {
      const { ok, problems } = await verifyModifiedCopy(t, createEditor(seq, modifyLines));
      t.strictSame([ok, problems.map((problem) => [problem.kind, problem.seq])], [false, [[kind, seq]]]);
    }
  });
}

t.test('verifyAuditLog reports a reordered or repeated record', async (t) => {
  for (const seq of [1, 2, 3, 5, 11]) {
    const swapLines = (lines, index) => lines.splice(index, 2, lines[index + 1], lines[index]);
    t.has((await verifyModifiedCopy(t, createEditor(seq, swapLines))).problems[0], { kind: 'reordered', seq });
  }
  const repeatLine = (lines, index) => lines.splice(index, 0, lines[index]);
  t.has((await verifyModifiedCopy(t, createEditor(6, repeatLine))).problems[0], { kind: 'reordered', seq: 7, line: 3 });
});

t.test('verifyAuditLog reports a removed, truncated or renamed segment', async (t) => {
  const getFirstProblem = async (modifyFiles) => (await verifyModifiedCopy(t, modifyFiles)).problems[0];
  t.match(await getFirstProblem((files) => rmSync(files[0])), { seq: 1, message: /records 1 to 4 are missing/ });
  t.match(await getFirstProblem((files) => rmSync(files[1])), { seq: 5, message: /records 5 to 8 are missing/ });
  t.has(await getFirstProblem(([file]) => truncateSync(file, statSync(file).size - 5)), { seq: 4 });
  t.has(await getFirstProblem((files) => renameSync(files[1], files[1].replace('-2030-', '-2020-'))), { seq: 5 });
});

t.test('verifyAuditLog detects a truncated or rewritten tail only with a stored head', async (t) => {
  const removeLastSegment = (files) => rmSync(files[2]);
  t.ok((await verifyModifiedCopy(t, removeLastSegment)).ok);
  t.has((await verifyModifiedCopy(t, removeLastSegment, { head })).problems, [{ kind: 'cut', seq: 9 }]);
  const forgeLastRecord = createEditor(12, (lines, index) => (lines[index] = forgeRecord(lines[index])));
  t.has((await verifyModifiedCopy(t, forgeLastRecord, { head })).problems, [{ kind: 'head', seq: 12 }]);
  t.has((await verifyAuditLog(createTempDirectory(t), { head })).problems, [{ kind: 'cut', seq: 1 }]);
});

t.test('verifyAuditLog accepts a log larger than the heap', async (t) => {
  const { directory, auditLog } = await openAuditLog(t);
  for (let i = 0; i < 12_000; i++) auditLog.append(createRequestEvent('m'.repeat(3000)));
  const readersUrl = new URL('../../../src/audit/readers.ts', import.meta.url);
  const script = `import(process.argv[1]).then(async ({ verifyAuditLog }) => console.log(JSON.stringify(await verifyAuditLog(process.argv[2]))))`;
  const args = ['--max-old-space-size=16', '-e', script, readersUrl.href, directory];
  const { stdout } = await execa(process.execPath, args, { extendEnv: false, env: {} });
  t.has(JSON.parse(stdout), { ok: true, records: 12_000 });
});
