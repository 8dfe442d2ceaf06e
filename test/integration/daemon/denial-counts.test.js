import t from 'tap';
import { ConnectionTracker } from '../../../src/network/connection-tracker.ts';
import { startDaemon } from '../../support/daemon.js';
import { readAuditRecords } from '../../support/daemon-fixtures.js';

const daemon = await startDaemon(t);
const sumCounts = (entries) => entries.reduce((total, { count }) => total + count, 0);

await t.test("above the denial limit, run lists each rule's first denial and counts the omitted denials", async (t) => {
  const workspace = daemon.createWorkspace({ '.env': 'canary' });
  const shell = 'for i in $(seq 150); do echo > /usr/denied-$i; done; echo > .env';
  const { denials, omittedDenials, runId } = await daemon.runShell(workspace, shell);
  t.equal(denials.length, 101);
  t.equal(denials.at(-1).target, `${workspace}/.env`);
  t.strictSame(omittedDenials, [{ kind: 'write', rule: 'filesystem.write', count: 50 }]);
  t.equal((await readAuditRecords(daemon, { runId, type: 'denial' })).length, 101);
  t.equal(sumCounts(await readAuditRecords(daemon, { runId, type: 'denials.omitted' })), 50);
  const { metrics } = await daemon.call('metrics', {});
  const { values } = metrics.find(({ name }) => name === 'cordon_denials_total');
  t.equal(values.find(({ labels }) => labels.kind === 'write').value, 151);
});

await t.test('ConnectionTracker.reportDenial reports each distinct target once', async (t) => {
  const reportedTargets = [];
  const tracker = new ConnectionTracker({}, { onDenial: ({ target }) => reportedTargets.push(target) });
  const targets = Array.from({ length: 250 }, (_, index) => `${index}.example.com:443`);
  for (const target of [...targets, ...targets]) tracker.reportDenial(target, { rule: 'network.allow', hint: '' });
  t.strictSame(reportedTargets, targets);
});
