// Faults injected at a specific point of an operation.
import { chmodSync, existsSync, readdirSync, renameSync, symlinkSync } from 'node:fs';
import { dirname, join } from 'node:path';
import t from 'tap';
import { writeStateFile } from '../../../src/os/state-file.ts';
import { PrivateDirectories } from '../../../src/sandbox/backends/hosted/private-directories.ts';
import { isRoot, startDaemon, waitUntil, writeFiles } from '../../support/daemon.js';
import { startBlockedJob } from '../../support/daemon-fixtures.js';
import { adoptOrphans, listDescendants, killProcess } from './process-tree.js';
import { BACKGROUND_PROCESS_NAME } from './workload.js';

adoptOrphans();
const daemon = await startDaemon(t);

async function startUpload(sandbox, path, byteCount) {
  const { transfer } = await daemon.call('files.upload', { sandbox, path });
  await daemon.call('files.upload.write', { transfer, data: Buffer.alloc(byteCount).toString('base64') });
  return { transfer };
}

t.test('files.upload leaves no partial file when the daemon is killed', async (t) => {
  const workspace = daemon.createWorkspace();
  const { sandbox } = await daemon.call('sandbox.open', { workspace });
  await daemon.call('files.upload.commit', await startUpload(sandbox, 'committed', 10));
  await startUpload(sandbox, 'pending', 10);
  await daemon.stop('SIGKILL');
  await daemon.start();
  t.same(readdirSync(workspace), ['committed']);
});

t.test("files.upload counts against a stage's disk limit until files.upload.abort", async (t) => {
  const openParams = { workspace: daemon.createWorkspace(), writes: 'staged', limits: { disk: '1MB' } };
  const { sandbox } = await daemon.call('sandbox.open', openParams);
  const firstUpload = await startUpload(sandbox, 'a', 700_000);
  await t.rejects(startUpload(sandbox, 'b', 700_000), { code: 'TOO_LARGE' });
  await daemon.call('files.upload.abort', firstUpload);
  await daemon.call('files.upload.commit', await startUpload(sandbox, 'c', 700_000));
  t.same(await daemon.call('sandbox.changes', { sandbox }), { changes: [{ path: 'c', kind: 'added' }] });
});

t.test("run without a PID namespace returns SIGKILL when the job's reaper is killed", async (t) => {
  const { resultPromise: pendingRun } = await startBlockedJob(daemon.client, {
    backend: 'landlock',
    argv: ['bash', '-c', `exec -a ${BACKGROUND_PROCESS_NAME} cat`],
  });
  const findProcesses = (name) => listDescendants().filter(({ command }) => command.includes(name));
  await waitUntil(() => findProcesses(BACKGROUND_PROCESS_NAME).length > 0);
  for (const { pid, name } of findProcesses('launcher')) if (name === 'cordon-reaper') killProcess(pid);
  t.match(await pendingRun, { outcome: 'signaled', signal: 'SIGKILL' });
  await waitUntil(() => findProcesses(BACKGROUND_PROCESS_NAME).length === 0);
});

t.test('PrivateDirectories.removeDirectory retries after a failure', async (t) => {
  const directories = new PrivateDirectories(daemon.createWorkspace());
  const directory = writeFiles(directories.createDirectory(), { file: '' });
  const movedPath = `${dirname(directory)}-moved`;
  renameSync(dirname(directory), movedPath);
  await directories.removeDirectory(directory);
  renameSync(movedPath, dirname(directory));
  t.ok(existsSync(directory));
  await waitUntil(() => !existsSync(directory));
});

t.test('writeStateFile leaves no temporary file when the write fails', async (t) => {
  const directory = daemon.createWorkspace({ 'nonempty/child': '' });
  t.throws(() => writeStateFile(join(directory, 'nonempty'), { format: 1 }), { code: 'EISDIR' });
  t.same(readdirSync(directory), ['nonempty']);
});

t.test('run refuses an inaccessible read grant with INVALID_POLICY, and skips a missing one', async (t) => {
  const dataDirectory = daemon.createWorkspace({ 'inaccessible/file': 'content' });
  const runWithReadGrant = (name) =>
    daemon.run({
      policy: { filesystem: { read: [join(dataDirectory, name)] } },
      shell: `cat ${dataDirectory}/${name}`,
    });
  t.match(await runWithReadGrant('inaccessible/file'), { stdout: 'content' });
  t.match(await runWithReadGrant('absent/file'), { exitCode: 1 });
  symlinkSync('loop', join(dataDirectory, 'loop'));
  await t.rejects(runWithReadGrant('loop/file'), { code: 'INVALID_POLICY', message: /is not accessible.*ELOOP/ });
  chmodSync(join(dataDirectory, 'inaccessible'), 0);
  // Root bypasses directory permissions.
  if (!isRoot)
    await t.rejects(runWithReadGrant('inaccessible/file'), {
      code: 'INVALID_POLICY',
      message: /is not accessible.*EACCES/,
    });
});
