// Consumes a budget until it is killed, and prints a line for each successful reservation.
import { writeSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { Budgets } from '../../../src/access/budgets/budgets.ts';

const budgets = new Budgets(process.argv[2], { appendOrBuffer() {} });
const limits = { wallTime: 1000, cpuTime: 1000 };
for (let jobIndex = 0; jobIndex < 2000; jobIndex++) {
  const reservation = await budgets.reserve([{ account: 'task:t', budget: { runs: 1e6 } }], { limits });
  writeSync(1, 'started\n');
  reservation.commitUsage({ wallTime: 1, cpuTime: 1 });
}
await sleep(60_000);
