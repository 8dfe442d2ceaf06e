import { readdirSync, readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';

const MEASUREMENT_DELAY_MS = 2000;
const SANDBOX_COUNT = 500;

/** Returns the proportional set size of process `pid` and its descendants, in MB. A shared page counts once. */
function getTreeMemory(pid) {
  const [, sizeKb = 0] = /^Pss:\s+(\d+)/m.exec(readFileSync(`/proc/${pid}/smaps_rollup`, 'utf8')) ?? [];
  const childPids = readdirSync(`/proc/${pid}/task`).flatMap(
    (task) => readFileSync(`/proc/${pid}/task/${task}/children`, 'utf8').match(/\d+/g) ?? [],
  );
  return childPids.reduce((sum, childPid) => sum + getTreeMemory(childPid), sizeKb / 1024);
}

async function measureIdleMemory({ daemon }) {
  await sleep(MEASUREMENT_DELAY_MS);
  return getTreeMemory(daemon.process.pid);
}

const formatMemoryRow = (sizeMb, target) => [[`${sizeMb.toFixed(1)} MB`, `${target} MB`]];

export const memoryRows = {
  async 'an idle daemon and its pool, after 50 commands and 50 isolates'(bench) {
    const workspace = bench.createProject();
    for (let remainingCount = 50; remainingCount > 0; remainingCount--) {
      await bench.run({ workspace, argv: ['true'] });
      await bench.run({ code: '1+1' });
    }
    return formatMemoryRow(await measureIdleMemory(bench), 200);
  },
  async [`each of ${SANDBOX_COUNT} concurrently open, idle sandboxes, after one command each`](bench) {
    const workspace = bench.createProject();
    const initialMegabytes = await measureIdleMemory(bench);
    for (let remainingCount = SANDBOX_COUNT; remainingCount > 0; remainingCount--) {
      const { sandbox } = await bench.daemon.call('sandbox.open', { workspace });
      await bench.run({ sandbox, argv: ['true'] });
    }
    return formatMemoryRow(((await measureIdleMemory(bench)) - initialMegabytes) / SANDBOX_COUNT, 3);
  },
};
