import { mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { AuditLog } from '../../src/audit/audit-log.ts';
import { queryRecords } from '../../src/audit/readers.ts';

export const DAY_MS = 864e5;

export function createTempDirectory(t) {
  const directory = mkdtempSync(join(tmpdir(), 'cordon-test-'));
  t.teardown(() => rmSync(directory, { recursive: true, force: true }));
  return directory;
}

/** Opens an audit log in a temporary directory. Teardown closes it before removing the directory. */
export async function openAuditLog(t, options) {
  const directory = join(createTempDirectory(t), 'audit');
  const auditLog = await AuditLog.open(directory, options);
  t.teardown(() => auditLog.close());
  return { directory, auditLog };
}

export const createRequestEvent = (method) => ({ type: 'request', method });
export const listFiles = (directory) =>
  readdirSync(directory)
    .sort()
    .map((name) => join(directory, name));
export const readRecords = (directory, filter) => Array.fromAsync(queryRecords(directory, filter));
export const readEventTypes = async (directory) => (await readRecords(directory)).map(({ type }) => type);

export function editLines(path, applyEdit) {
  const lines = readFileSync(path, 'utf8').split('\n').slice(0, -1);
  applyEdit(lines);
  writeFileSync(path, lines.map((line) => `${line}\n`).join(''));
}
