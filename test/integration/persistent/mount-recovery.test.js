import assert from 'node:assert';
import { chmodSync, mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import t from 'tap';
import { startDaemon, writeFiles } from '../../support/daemon.js';
import { openStagedSandbox } from '../../support/persistent-sandbox.js';

// The daemon reads the file with the credentials of a job.
const crashDirectory = mkdtempSync(join(tmpdir(), 'cordon-crash-'));
chmodSync(crashDirectory, 0o755);
t.teardown(() => rmSync(crashDirectory, { recursive: true }));
const daemon = await startDaemon(t, {
  env: { CRASH_FILE: join(crashDirectory, 'crash') },
  wrapper: [`NODE_OPTIONS=--import=${import.meta.resolve('../../support/crash-at-call.js')}`],
});

/** Restarts the daemon after it has killed itself at `crashPoint`, during `sendRequest`. */
async function crashDaemon(crashPoint, sendRequest) {
  writeFiles(crashDirectory, { crash: crashPoint });
  await assert.rejects(sendRequest(), /the connection closed/);
  await daemon.exitPromise;
  rmSync(join(crashDirectory, 'crash'));
  await daemon.start();
}

// The crash follows some moves of files, the removal of a subdirectory, that of the root, and the final rename.
for (const crashPoint of ['renameSync 3', 'rmdirSync 2', 'renameSync 5', 'utimesSync 1'])
  t.test(`a crash at ${crashPoint} of a directory copy-up does not alter the staged changes`, async (t) => {
    const files = { 'src/a': 'a', 'src/deleted': '', 'src/sub/b': 'b', 'src/sub/deleted': '' };
    const workspace = daemon.createWorkspace(files);
    daemon.runOnHost(workspace, 'chmod 550 src/sub');
    const { call, getOutput, runShell, runOnHost, listChanges } = await openStagedSandbox(daemon, {}, { workspace });
    await getOutput(
      'chmod u+w src/sub; rm src/{,sub/}deleted; printf job | tee src/a src/{,sub/}new; chmod 550 src/sub',
    );
    const expectedChanges = await listChanges();
    await crashDaemon(crashPoint, () => runShell('mv src source'));
    t.strictSame(await listChanges(), expectedChanges);
    await call('sandbox.apply');
    t.equal(runOnHost('ls -A; cat src/{a,new} src/sub/*; stat -c %a src/sub'), 'src\njobjobbjob550\n');
  });

t.test('a crash during sandbox.discard leaves no temporary file in the stage', async (t) => {
  const { call, getOutput, startProcess, listChanges } = await openStagedSandbox(daemon, { 'src/a': 'host' });
  await getOutput('echo job >src/a');
  await startProcess('sleep 600');
  await crashDaemon('renameSync 1', () => call('sandbox.discard', { paths: ['src/a'] }));
  t.strictSame(await listChanges(), ['modified src/a']);
});
