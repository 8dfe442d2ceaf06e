// Runs in a private mount namespace, and simulates a user who mounts a volume inside a workspace.
import { join } from 'node:path';
import t from 'tap';
import { startDaemon, waitUntil } from '../../support/daemon.js';

const daemon = await startDaemon(t);

for (const [title, fileName, isReadable] of [
  ['run hides a .env file on a file system that was mounted after the previous run', '.env', false],
  ['run in a pre-warmed sandbox lists a new mount, not the directory that it shadows', 'notes', true],
]) {
  await t.test(title, async (t) => {
    const workspace = daemon.createWorkspace({ 'volume/shadowed': '' });
    const { ready: initialReadyCount } = await daemon.call('status', {});
    t.equal((await daemon.runShell(workspace, 'ls volume')).stdout, 'shadowed\n');
    await waitUntil(async () => (await daemon.call('status', {})).ready > initialReadyCount);
    daemon.runOnHost(workspace, `mount -t tmpfs none volume; echo canary >volume/${fileName}`);
    t.teardown(() => daemon.runOnHost('/', `umount -l ${join(workspace, 'volume')}`));
    // These runs exhaust the pre-warmed sandboxes, so the last runs use new sandboxes.
    for (let runIndex = 0; runIndex < 4; runIndex++) {
      const { stdout } = await daemon.runShell(workspace, `ls -A volume; cat volume/${fileName}`);
      t.equal(
        stdout,
        `${fileName}\n${isReadable ? 'canary\n' : '# Cordon hides the values in this file from jobs.\n'}`,
      );
    }
  });
}
