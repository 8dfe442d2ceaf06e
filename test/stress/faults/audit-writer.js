// Appends run.start and run.end records until killed, and prints each runId after `append` returns.
import { writeSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { AuditLog } from '../../../src/audit/audit-log.ts';

const [directory, round] = process.argv.slice(2);
const auditLog = await AuditLog.open(directory, { fileSize: 300_000 });
for (let jobIndex = 0; jobIndex < 2000; jobIndex++) {
  const runId = `${round}-${jobIndex}`;
  auditLog.append({
    type: 'run.start',
    runId,
    principal: 'agent',
    content: { stdin: 'x'.repeat((jobIndex * 997) % 5000) },
  });
  writeSync(1, `${runId}\n`);
  if (jobIndex >= 3) auditLog.appendOrBuffer({ type: 'run.end', runId: `${round}-${jobIndex - 3}`, outcome: 'exited' });
}
await sleep(60_000);
