// Runs a daemon under load, injects a fault after a random delay, and checks the invariants afterwards.
import { globSync, readdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import * as fc from 'fast-check';
import { getAuditDirectory, verifyAuditLog } from '../../../src/audit/readers.ts';
import { startDaemon, waitUntil, writeFiles } from '../../support/daemon.js';
import { readAuditRecords } from '../../support/daemon-fixtures.js';
import { getRunParameters, ROUND_MULTIPLIER, SEED } from '../../support/seeded.js';
import { adoptOrphans, listDescendants } from './process-tree.js';
import { attemptJob, startEchoServer, JOB_KINDS, BACKGROUND_PROCESS_NAME, openClient } from './workload.js';

const CLIENT_COUNT = 3;
/** Idle sandboxes that `status.ready` does not count: the pre-forked sandbox and the isolate workers. */
const MAX_IDLE_SANDBOXES = 5;
const TEMPORARY_FILE_PATTERN = /(?:^|\/)\.cordon-|\.(?:new|tmp)$/;

const jobOrderArbitrary = fc.shuffledSubarray(Object.keys(JOB_KINDS), { minLength: Object.keys(JOB_KINDS).length });
const roundArbitrary = fc.record({
  jobOrders: fc.array(jobOrderArbitrary, { minLength: CLIENT_COUNT, maxLength: CLIENT_COUNT }),
  delayMs: fc.nat(300),
  /** A random value for the fault to use. */
  randomValue: fc.nat(9999),
});

/** Polls until `findItems` returns an empty array, and returns its last result on timeout. */
async function waitUntilEmpty(findItems) {
  // Shorter than the daemon's idle timeout: closing an idle sandbox could hide a leak.
  const deadline = Date.now() + 40_000;
  return waitUntil(async () => {
    const items = await findItems();
    return (items.length === 0 || Date.now() > deadline) && items;
  });
}

export async function createHarness(t, { stateDir } = {}) {
  adoptOrphans();
  t.setTimeout(ROUND_MULTIPLIER * 600_000);
  const daemon = await startDaemon(t, { env: stateDir && { CORDON_STATE_DIR: stateDir } });
  daemon.stateDir = stateDir ?? daemon.stateDir;
  const host = await startEchoServer(t);
  const storedStage = { workspace: daemon.createWorkspace() };
  Object.assign(storedStage, await daemon.call('sandbox.open', { workspace: storedStage.workspace, writes: 'staged' }));
  await daemon.run({ sandbox: storedStage.sandbox, shell: 'echo stored >staged' });
  await daemon.call('sandbox.close', { sandbox: storedStage.sandbox });
  await daemon.call('secret.set', { name: 'STORED', value: 'a stored value' });
  const workspace = daemon.createWorkspace();
  let tagCount = 0;

  /** Each client runs jobs until `injectFault` returns. A job may fail, but it must terminate. */
  async function runUnderLoad({ jobOrders, delayMs, randomValue }, injectFault) {
    const clients = await Promise.all(jobOrders.map(() => openClient(daemon.socket, { workspace, host })));
    const attempts = [];
    let isFaultDone = false;
    const clientLoops = clients.map(async (client, clientIndex) => {
      for (let jobIndex = 0; !isFaultDone && client.socket.writable; jobIndex++)
        attempts.push(
          await attemptJob(
            client,
            jobOrders[clientIndex][jobIndex % jobOrders[clientIndex].length],
            `tag${++tagCount}`,
          ),
        );
    });
    const waitForJobs = (jobCount) => {
      const targetCount = attempts.length + jobCount;
      return waitUntil(() => attempts.length >= targetCount);
    };
    try {
      await sleep(delayMs);
      await injectFault({ randomValue, clients, waitForJobs, attempts });
    } finally {
      isFaultDone = true;
    }
    await Promise.all(clientLoops);
    for (const { socket } of clients) socket.destroy();
    return attempts;
  }

  async function assertInvariants(t, attempts) {
    t.same(attempts.filter(({ status }) => status === 'mismatch'), [], 'no job reports success with an incorrect result'); // prettier-ignore
    await waitUntil(async () => (await daemon.call('status')).jobs.running === 0);
    writeFiles(workspace, {});
    const leakedProcesses = await waitUntilEmpty(async () => {
      for (const { sandbox, state, writes } of (await daemon.call('sandbox.list')).sandboxes) {
        if (state === 'open') await daemon.call('sandbox.close', { sandbox }).catch(() => undefined);
        if (writes === 'staged' && sandbox !== storedStage.sandbox)
          await daemon.call('sandbox.discard', { sandbox }).catch(() => undefined);
      }
      const { ready: readyCount } = await daemon.call('status');
      const processes = listDescendants().filter(({ pid }) => pid !== daemon.process.pid);
      if (processes.filter(({ isInit }) => isInit).length > readyCount + MAX_IDLE_SANDBOXES) return processes;
      // A sandbox keeps running if bubblewrap is killed during startup. The daemon owns it, and it was counted above.
      const isSandboxInit = (entry) => entry.isInit && entry.name === 'cordon';
      const orphans = processes.filter(({ parentPid }) => parentPid === process.pid);
      const zombies = processes.filter(({ isZombie }) => isZombie).slice(orphans.filter(isSandboxInit).length);
      return [
        ...orphans.filter((entry) => !isSandboxInit(entry)),
        ...zombies,
        ...processes.filter(({ command }) => command.includes(BACKGROUND_PROCESS_NAME)),
      ];
    });
    t.same(leakedProcesses, [], 'no process is leaked');
    t.notMatch(readFileSync('/proc/self/mountinfo', 'utf8'), daemon.directory, 'no mount is leaked');
    const listTemporaryFiles = () =>
      [daemon.stateDir, workspace, dirname(daemon.socket)]
        .flatMap((directory) => listPathsRecursively(directory))
        .filter((name) => TEMPORARY_FILE_PATTERN.test(name));
    t.same(await waitUntilEmpty(listTemporaryFiles), [], 'no temporary file is leaked');
    const listExtraScratchDirectories = async () =>
      globSync('scratch/*', { cwd: daemon.stateDir }).slice((await daemon.call('status')).ready);
    t.same(await waitUntilEmpty(listExtraScratchDirectories), [], 'only pre-warmed sandboxes have a scratch directory');

    const { patch } = await daemon.call('sandbox.diff', { sandbox: storedStage.sandbox });
    const secretResult = await daemon.run({
      policy: { secrets: { STORED: { reveal: true } } },
      shell: 'echo ${#STORED}',
    });
    t.match([patch, secretResult.stdout], [/^\+stored$/m, '14\n'], 'the staged change and the secret are intact');
    const client = await openClient(daemon.socket, { workspace, host });
    for (const kind of ['argv', 'workspace', 'isolate'])
      t.match(await attemptJob(client, kind, `tag${++tagCount}`), { status: 'ok' }, `the next job runs: ${kind}`);
    client.socket.destroy();

    t.match(await verifyAuditLog(getAuditDirectory(daemon.stateDir)), { ok: true }, 'the audit log verifies');
    const auditRecords = await readAuditRecords(daemon);
    const endedRunIds = new Set(auditRecords.flatMap(({ type, runId }) => (type === 'run.end' ? [runId] : [])));
    const unfinishedRecords = auditRecords.filter(({ type, runId }) => type === 'run.start' && !endedRunIds.has(runId));
    const unrecordedAttempts = attempts.filter(({ runId, outcome }) => outcome === 'exited' && !endedRunIds.has(runId));
    t.same([...unfinishedRecords, ...unrecordedAttempts], [], 'every job has a run.end record');
  }

  const testFault = (name, roundCount, injectFault) =>
    t.test(name, { timeout: 0 }, async (t) => {
      for (const parameters of await fc.sample(fc.noBias(roundArbitrary), {
        ...getRunParameters(roundCount),
        seed: SEED + name.length,
      })) {
        await assertInvariants(t, await runUnderLoad(parameters, (context) => injectFault(t, context)));
        if (!t.passing()) return;
      }
    });
  return { daemon, workspace, testFault };
}

/** Ignores errors: an overlay's work directory is unreadable, and a directory may be removed during the walk. */
function listPathsRecursively(directory) {
  try {
    return readdirSync(directory).flatMap((name) => [
      join(directory, name),
      ...listPathsRecursively(join(directory, name)),
    ]);
  } catch {
    return [];
  }
}
