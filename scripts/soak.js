// Runs mixed jobs from many clients against one daemon. Fails on an incorrect result, or if resource usage grows.
// Arguments: the job count (100000) and the client count (32).
import { setTimeout as sleep } from 'node:timers/promises';
import { getAuditDirectory, verifyAuditLog } from '../src/audit/readers.ts';
import {
  adoptOrphans,
  listDescendants,
  countDescriptors,
  getResidentMegabytes,
} from '../test/stress/faults/process-tree.js';
import { attemptJob, startEchoServer, openClient } from '../test/stress/faults/workload.js';
import { startDaemon, waitUntil } from '../test/support/daemon.js';

const [jobCount = 100_000, clientCount = 32] = process.argv.slice(2).map(Number);
if (![jobCount, clientCount].every((count) => Number.isInteger(count) && count > 0))
  throw new Error(
    `Expected positive integers for the job count and the client count, not: ${process.argv.slice(2).join(' ')}`,
  );

const PHASE_COUNT = 10;
/** Counts per 200 jobs. A job that needs a new sandbox or interpreter costs 10 to 50 times as much as the others. */
const JOB_WEIGHTS = {
  ...{ isolate: 70, persistent: 68, repl: 20, files: 8, refusal: 6, argv: 8, workspace: 8 },
  ...{ stream: 2, terminal: 2, timeout: 2, cancel: 2, network: 1, staged: 1, node: 1, python: 1 },
};
const JOB_SEQUENCE = Object.entries(JOB_WEIGHTS).flatMap(([kind, count]) => Array(count).fill(kind));
/** Coprime with the length of JOB_SEQUENCE, so that stepping by it visits every index and interleaves the kinds. */
const STRIDE = 77;
/** Allowed growth from the early to the late phases, since pool sizes and garbage collection vary. */
const MAX_GROWTH = { daemonMB: 40, descendantsMB: 150, descriptorCount: 40, processCount: 16 };

/** Samples resource usage once no job is running and finished sandboxes have been removed. */
async function sampleUsage(daemon) {
  const { pid } = daemon.process;
  await waitUntil(async () => (await daemon.call('status')).jobs.running === 0);
  await sleep(1000);
  const descendants = listDescendants().filter((entry) => entry.pid !== pid);
  return {
    daemonMB: Math.round(getResidentMegabytes(pid)),
    descendantsMB: Math.round(descendants.reduce((sum, { residentMegabytes }) => sum + residentMegabytes, 0)),
    descriptorCount: countDescriptors(pid),
    processCount: descendants.length,
  };
}

/** Skips the first two phases, in which the JIT compiler, the pools and the heap warm up. */
function findGrowth(samples) {
  const getMedian = (sampleWindow, metric) => sampleWindow.map((entry) => entry[metric]).sort((a, b) => a - b)[1];
  return Object.entries(MAX_GROWTH).flatMap(([metric, maxGrowth]) => {
    const [earlyMedian, lateMedian] = [getMedian(samples.slice(2, 5), metric), getMedian(samples.slice(-3), metric)];
    return lateMedian > earlyMedian + maxGrowth ? [`${metric} grew from ${earlyMedian} to ${lateMedian}`] : [];
  });
}

async function runSoakTest(t) {
  adoptOrphans();
  const [daemon, host] = [await startDaemon(t), await startEchoServer(t)];
  const clients = [];
  while (clients.length < clientCount) {
    const client = await openClient(daemon.socket, { workspace: daemon.createWorkspace(), host });
    t.teardown(() => client.socket.destroy());
    // Opens the client's sandbox and interpreter before the first sample.
    await attemptJob(client, 'repl', 'first');
    clients.push(client);
  }

  const [samples, failures] = [[], []];
  const startTime = performance.now();
  let startedCount = 0;
  for (let phase = 1; phase <= PHASE_COUNT; phase++) {
    const clientLoops = clients.map(async (client) => {
      while (startedCount < Math.round((jobCount * phase) / PHASE_COUNT)) {
        const { kind, tag, status, detail } = await attemptJob(
          client,
          JOB_SEQUENCE[(startedCount * STRIDE) % JOB_SEQUENCE.length],
          `tag${++startedCount}`,
        );
        if (status !== 'ok') failures.push(`${status}: ${kind} ${tag}: ${detail}`);
      }
    });
    await Promise.all(clientLoops);
    samples.push(await sampleUsage(daemon));
    const elapsedSeconds = Math.round((performance.now() - startTime) / 1000);
    console.log(
      JSON.stringify({ jobCount: startedCount, elapsedSeconds, failureCount: failures.length, ...samples.at(-1) }),
    );
  }

  const { ok, records } = await verifyAuditLog(getAuditDirectory(daemon.stateDir));
  console.log(`the audit log ${ok ? 'verifies' : 'fails verification'}: ${records} records`);
  await daemon.stop();
  const leakMessages = listDescendants().map(({ pid, command }) => `leaked process: ${pid} ${command}`);
  return [...findGrowth(samples), ...(ok ? [] : ['the audit log fails verification']), ...leakMessages, ...failures];
}

const teardowns = [];
try {
  const failures = await runSoakTest({ teardown: (callback) => teardowns.unshift(callback) });
  console.log(failures.slice(0, 20).join('\n') || 'every result was correct, and resource usage did not grow');
  process.exitCode = Number(failures.length > 0);
} finally {
  for (const teardown of teardowns) await teardown();
}
