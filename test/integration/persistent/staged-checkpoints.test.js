import { mkdtempSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { CANARY, pathExists } from '../../support/assertions.js';
import { startDaemon, waitUntil } from '../../support/daemon.js';
import { captureRefusal, LIST_SLEEP_PROCESSES, openStagedSandbox } from '../../support/persistent-sandbox.js';
import { EDIT_SCRIPT, HOST_FILES, SNAPSHOT_SCRIPT } from '../../support/staged-tree.js';

const daemon = await startDaemon(t);

async function openSandbox(files, overrides, targetDaemon = daemon) {
  const sandbox = await openStagedSandbox(targetDaemon, files, overrides);
  return {
    ...sandbox,
    createCheckpoint: async () => (await sandbox.call('sandbox.checkpoint')).checkpoint,
    rollBack: (checkpoint) => sandbox.call('sandbox.rollback', { checkpoint }),
    /** Runs `setupScript` in the background, and resolves once its shell has executed `sleep duration`. */
    async startSleep(duration, setupScript = ':') {
      await sandbox.startProcess(`${setupScript}; exec sleep ${duration}`);
      await waitUntil(async () => (await sandbox.getOutput(LIST_SLEEP_PROCESSES)).includes(duration));
    },
  };
}

for (const hasServer of [false, true]) {
  t.test(
    `sandbox.rollback restores earlier and later checkpoints, ${hasServer ? 'with' : 'without'} a server`,
    async (t) => {
      const sandbox = await openSandbox(HOST_FILES);
      if (hasServer) await sandbox.startSleep('1000');
      const states = [];
      const editScript = hasServer ? EDIT_SCRIPT.replace('ln link-1', 'cp link-1') : EDIT_SCRIPT;
      for (const script of [':', editScript, 'echo NEW >edited; rm -r large private; mkdir large; chmod 600 kept']) {
        const snapshot = await sandbox.getOutput(`${script}; ${SNAPSHOT_SCRIPT}`);
        states.push({ snapshot, changes: await sandbox.listChanges(), checkpoint: await sandbox.createCheckpoint() });
      }
      t.strictSame(await sandbox.rollBack(states[1].checkpoint), {
        changes: { added: ['private/empty'], modified: ['edited', 'kept', 'large'], deleted: [], omitted: 0 },
        skipped: [],
        stopped: 0,
      });
      for (const index of [1, 0, 2, 0, 1]) {
        await sandbox.rollBack(states[index].checkpoint);
        t.equal(await sandbox.getOutput(SNAPSHOT_SCRIPT), states[index].snapshot);
        t.strictSame(await sandbox.listChanges(), states[index].changes);
      }
      t.equal(await sandbox.getOutput(LIST_SLEEP_PROCESSES), hasServer ? '1000\n' : '\n');
      t.match(await captureRefusal(sandbox.rollBack('../upper')), { code: 'NOT_FOUND' });
    },
  );
}

t.test('sandbox.rollback kills the writer of a restored file, and every job if it must remount', async (t) => {
  const sandbox = await openSandbox({ file: 'old\n' });
  const checkpoint = await sandbox.createCheckpoint();
  await sandbox.startSleep('1000');
  await sandbox.startSleep('2000', 'exec >log');
  t.match(await sandbox.rollBack(checkpoint), { changes: { deleted: ['log'] }, stopped: 1 });
  t.equal(await sandbox.getOutput(LIST_SLEEP_PROCESSES), '1000\n');

  await sandbox.getOutput('echo job >prod.env');
  sandbox.runOnHost(`echo TOKEN=${CANARY} >prod.env`);
  t.match(await sandbox.rollBack(checkpoint), { stopped: 1 });
  t.notMatch((await sandbox.runShell('cat prod.env')).stdout, CANARY);
});

t.test('a checkpoint includes a write through a mapping, which leaves the ctime unchanged', async (t) => {
  const sandbox = await openSandbox();
  const callPython = (code) => sandbox.call('run', { runtime: 'python', code });
  await sandbox.getOutput('printf 0 >file');
  await callPython(
    'import mmap, time\nfile = open("file", "r+b")\nview = mmap.mmap(file.fileno(), 1)\nview[0] = 49\ntime.sleep(0.05)',
  );
  await sandbox.createCheckpoint();
  await callPython('view[0] = 50');
  const checkpoint = await sandbox.createCheckpoint();
  await callPython('view[0] = 51');
  await sandbox.rollBack(checkpoint);
  t.equal(await sandbox.getOutput('cat file'), '2');
});

t.test('with the state directory on tmpfs, a checkpoint includes a write through a closed mapping', async (t) => {
  const stateDirectory = mkdtempSync('/dev/shm/cordon-');
  t.teardown(() => rmSync(stateDirectory, { recursive: true }));
  const tmpfsDaemon = await startDaemon(t, { env: { CORDON_STATE_DIR: stateDirectory } });
  const sandbox = await openSandbox({}, undefined, tmpfsDaemon);
  const incrementScript = `python3 -c 'import mmap; f = open("file", "r+b"); mmap.mmap(f.fileno(), 1)[0] += 1'`;
  await sandbox.getOutput('printf 0 >file; sleep 0.05');
  const firstCheckpoint = await sandbox.createCheckpoint();
  await sandbox.getOutput(incrementScript);
  const secondCheckpoint = await sandbox.createCheckpoint();
  for (const [checkpoint, expected] of [
    [firstCheckpoint, '0'],
    [secondCheckpoint, '1'],
    [secondCheckpoint, '1'],
  ]) {
    await sandbox.rollBack(checkpoint);
    t.equal(await sandbox.getOutput(`cat file; ${incrementScript}`), expected);
  }
  await sandbox.call('sandbox.discard');
  await sandbox.call('sandbox.close');
});

t.test('sandbox.rollback lists a repository as one path', async (t) => {
  const sandbox = await openSandbox();
  await sandbox.getOutput('git init -q');
  const checkpoint = await sandbox.createCheckpoint();
  await sandbox.getOutput('git commit -q --allow-empty -m one');
  t.strictSame((await sandbox.rollBack(checkpoint)).changes, {
    added: [],
    modified: ['.git'],
    deleted: [],
    omitted: 0,
  });
});

t.test('a restored change conflicts with a host edit made since the checkpoint', async (t) => {
  const sandbox = await openSandbox({ file: 'old\n' });
  await sandbox.getOutput('echo staged >file');
  const checkpoint = await sandbox.createCheckpoint();
  sandbox.runOnHost('echo host >file');
  await sandbox.call('sandbox.discard');
  await sandbox.rollBack(checkpoint);
  t.equal(await sandbox.getOutput('cat file'), 'staged\n');
  t.match(await captureRefusal(sandbox.call('sandbox.apply')), { conflicts: ['file'] });
});

t.test('checkpoints are bounded by limits.disk, and are removed at close and after a crash', async (t) => {
  const sandbox = await openSandbox({}, { limits: { disk: 2 ** 20 } });
  const checkpoints = [];
  for (const character of 'abc') {
    await sandbox.call('files.write', { path: 'file', data: character.repeat(400_000) });
    checkpoints.push(await sandbox.createCheckpoint());
  }
  t.match(await captureRefusal(sandbox.rollBack(checkpoints[0])), { code: 'NOT_FOUND', message: /limits\.disk/ });
  await sandbox.rollBack(checkpoints[1]);
  t.equal(await sandbox.getOutput('head -c1 file'), 'b');

  const fork = await sandbox.fork();
  t.match(await captureRefusal(fork.call('sandbox.rollback', { checkpoint: checkpoints[1] })), { code: 'NOT_FOUND' });
  await fork.call('sandbox.checkpoint');
  const checkDirectoriesExist = () =>
    [sandbox, fork].map(({ id }) => pathExists(join(daemon.stateDir, 'staged', id, 'checkpoints')));
  await sandbox.call('sandbox.close');
  t.strictSame(checkDirectoriesExist(), [false, true]);
  await daemon.stop('SIGKILL');
  await daemon.start();
  t.strictSame(await fork.listChanges(), ['added file']);
  t.strictSame(checkDirectoriesExist(), [false, false]);
});
