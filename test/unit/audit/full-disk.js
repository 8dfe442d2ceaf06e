// Fills the small file system mounted at argv[2], frees it, and prints the results.
import { rmSync, writeFileSync } from 'node:fs';
import { AuditLog } from '../../../src/audit/audit-log.ts';
import { verifyAuditLog } from '../../../src/audit/readers.ts';
import { readRecords } from '../../support/audit-fixtures.js';

const [mountPoint] = process.argv.slice(2);
const directory = `${mountPoint}/audit`;
writeFileSync(`${mountPoint}/padding`, Buffer.alloc(128 * 1024));
const auditLog = await AuditLog.open(directory, { captureContent: true });
auditLog.append({ type: 'run.start', runId: 'early' });
let writtenCount = 1;
let refusal;
try {
  for (; writtenCount < 1000; writtenCount++) auditLog.append({ type: 'request', method: 'm'.repeat(3000) });
} catch ({ code, message }) {
  refusal = { code, message };
}
const verificationWhileFull = await verifyAuditLog(directory);
auditLog.appendOrBuffer({ type: 'run.end', runId: 'early', outcome: 'exited', content: { stdout: 'x'.repeat(4000) } });
rmSync(`${mountPoint}/padding`);
auditLog.append({ type: 'run.start', runId: 'late' });
await auditLog.close();
const lastRecords = (await readRecords(directory)).slice(writtenCount);
console.log(
  JSON.stringify({
    writtenCount,
    refusal,
    verificationWhileFull,
    lastRecords,
    finalVerification: await verifyAuditLog(directory),
  }),
);
