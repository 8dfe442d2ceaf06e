// The audit and profile commands. They need no daemon, so only the CLI has them.
import { randomUUID } from 'node:crypto';
import { AuditLog } from '../../../src/audit/audit-log.ts';
import { getAuditDirectory } from '../../../src/audit/readers.ts';
import { createFileTree } from '../workloads.js';

const createAuditRow = (...args) => ({
  baseSize: 10_000,
  unit: 'records',
  rounds: 3,
  async setUp(bench, recordCount) {
    const stateDir = bench.daemon.createWorkspace();
    const auditLog = await AuditLog.open(getAuditDirectory(stateDir));
    for (let index = 0; index < recordCount; index++) {
      const params = { shell: `npm test -- --shard ${index}`, workspace: '/home/user/project' };
      auditLog.append({ type: 'request', method: 'run', principal: 'owner', runId: randomUUID(), content: { params } });
    }
    await auditLog.close();
    return {
      cli: () => bench.runCli(['audit', ...args], { env: { ...bench.daemon.env, CORDON_STATE_DIR: stateDir } }),
    };
  },
});

const createProfileRow = (...args) => ({
  baseSize: 5000,
  unit: 'files',
  rounds: 3,
  setUp(bench, fileCount) {
    const cwd = bench.createProject(createFileTree(fileCount));
    return { cli: () => bench.runCli(['profile', ...args], { cwd }) };
  },
});

export const auditRows = {
  '`audit query`, every record': createAuditRow('query', '--json'),
  '`audit query --text`, one record': createAuditRow('query', '--text', 'shard 9999"'),
  '`audit verify`': createAuditRow('verify'),
  '`profile show`': createProfileRow('show', 'workspace'),
  '`profile verify`': createProfileRow('verify', 'workspace'),
  '`profile why`': createProfileRow('why', 'workspace', 'read', 'src/main.c'),
};
