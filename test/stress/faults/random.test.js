import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { CLI_PATH, connectClient, waitUntil, writeFiles } from '../../support/daemon.js';
import { createHarness } from './harness.js';
import { listDescendants, countDescriptors, killProcess, getResidentMegabytes } from './process-tree.js';
import { spawnWithSmallFileSystem } from './small-file-system.js';
import { BACKGROUND_PROCESS_NAME } from './workload.js';

const { daemon, workspace, testFault } = await createHarness(t);

/** Kills a descendant of the daemon that matches `isTarget`, four times, with two jobs between kills. */
async function killDescendants({ randomValue, waitForJobs }, isTarget) {
  for (let round = 1; round <= 4; round++) {
    const targetProcesses = await waitUntil(() => {
      const matchingProcesses = listDescendants(daemon.process.pid).filter(isTarget);
      return matchingProcesses.length > 0 && matchingProcesses;
    });
    killProcess(targetProcesses[(randomValue * round) % targetProcesses.length].pid);
    await waitForJobs(2);
  }
}

await testFault('the daemon restarts and recovers after SIGKILL', 2, async (t) => {
  await daemon.stop('SIGKILL');
  await waitUntil(() => listDescendants().length === 0, "the daemon's descendants to exit");
  await daemon.start();
  t.match(await daemon.call('status'), { jobs: { running: 0 } });
});

await testFault('the daemon recovers when launchers are killed', 1, (t, context) =>
  killDescendants(context, ({ name }) => /^(?:bwrap|firejail|cordon)/.test(name)),
);

await testFault('the daemon recovers when workers are killed', 1, (t, context) =>
  killDescendants(context, ({ command: envArgs }) => /node .*\/guest\//.test(envArgs)),
);

await testFault('the daemon terminates the jobs of killed clients', 1, async (t, { randomValue, clients }) => {
  const shell = `touch started${randomValue}; exec -a ${BACKGROUND_PROCESS_NAME} yes`;
  const envArgs = ['-u', 'NODE_OPTIONS', process.execPath, CLI_PATH, 'run', '-c', shell];
  const cliProcess = spawn('env', envArgs, { cwd: workspace, env: daemon.env, stdio: ['pipe', 'pipe', 'ignore'] });
  for (const { socket } of clients) socket.destroy();
  await waitUntil(() => existsSync(join(workspace, `started${randomValue}`)));
  cliProcess.kill('SIGKILL');
  await once(cliProcess, 'exit');
  cliProcess.stdout.destroy();
});

await testFault('the daemon recovers from EMFILE', 1, async (t, { randomValue, waitForJobs, attempts }) => {
  const { pid } = daemon.process;
  const [, originalLimit] = /^Max open files +(\d+)/m.exec(readFileSync(`/proc/${pid}/limits`, 'utf8'));
  const setDescriptorLimit = (descriptorLimit) =>
    execFileSync('prlimit', [`--pid=${pid}`, `--nofile=${descriptorLimit}:`]);
  try {
    // Lowers the limit in steps, so that different call sites are the first to get EMFILE.
    for (
      let descriptorLimit = countDescriptors(pid) + 10;
      descriptorLimit > 20;
      descriptorLimit -= 5 + (randomValue % 11)
    ) {
      setDescriptorLimit(descriptorLimit);
      await waitForJobs(3);
    }
    await waitUntil(() => attempts.some(({ status }) => status === 'failed'));
  } finally {
    setDescriptorLimit(originalLimit);
  }
});

await testFault(
  'run with a stalled stream reader blocks no other job and loses no output',
  1,
  async (t, { randomValue, waitForJobs }) => {
    const stalledClient = await connectClient(daemon.socket);
    const initialMegabytes = getResidentMegabytes(daemon.process.pid);
    stalledClient.socket.pause();
    const finiteRun = stalledClient.run({ argv: ['seq', '1000000'], stream: true });
    stalledClient
      .run({ shell: `exec -a ${BACKGROUND_PROCESS_NAME} yes ${randomValue}`, stream: true })
      .catch(() => undefined);
    await waitForJobs(15);
    t.ok(
      getResidentMegabytes(daemon.process.pid) - initialMegabytes < 200,
      "other jobs proceed, and the daemon's memory stays bounded",
    );
    stalledClient.socket.resume();
    await finiteRun;
    stalledClient.socket.destroy();
    const chunks = stalledClient.notifications.flatMap(({ params }) =>
      params.id === finiteRun.id ? (params.data ?? []) : [],
    );
    t.ok(
      chunks.join('') === Array.from({ length: 1e6 }, (_, index) => `${index + 1}\n`).join(''),
      'the finite stream is complete',
    );
  },
);

await testFault(
  'the daemon recovers when the workspace is deleted and recreated',
  1,
  async (t, { randomValue, waitForJobs }) => {
    rmSync(workspace, { recursive: true, force: true, maxRetries: 100 });
    await waitForJobs(1 + (randomValue % 6));
    writeFiles(workspace, {});
    await waitForJobs(6);
  },
);

await t.test("the daemon recovers when the state directory's file system is full", { timeout: 0 }, (t) =>
  spawnWithSmallFileSystem(t, join(import.meta.dirname, 'full-disk.js'), daemon.createWorkspace()),
);
