import { join } from 'node:path';
import t from 'tap';
import { getClientAccount } from '../../../src/os/user-account.ts';
import { StageStore } from '../../../src/workspace/staging/stages.ts';
import { isRoot } from '../../support/daemon.js';
import { allowAllPaths, runBash, captureRejection, createTempDirectory } from '../../support/overlay.js';

const CLIENT_UID = isRoot ? 4321 : process.getuid();

/** Creates a workspace owned by CLIENT_UID. As root, adds a file and a directory that only root can access. */
async function prepareWorkspace(t, client) {
  const tempDirectory = createTempDirectory(t);
  const workspace = join(tempDirectory, 'workspace');
  runBash(
    tempDirectory,
    `mkdir -p workspace/root-owned; cd workspace; echo canary >secret; chmod 600 secret; echo old >client-owned`,
  );
  runBash(workspace, `chown ${CLIENT_UID} . client-owned; chmod 755 ${tempDirectory}`);
  await (await StageStore.open(join(tempDirectory, 'stages'))).create('one', { workspace, meta: null, client });
  // Reloads the stage from disk, as after a restart.
  const stage = (await StageStore.open(join(tempDirectory, 'stages'))).get('one');
  runBash(
    join(stage.directory, 'upper'),
    'mkdir root-owned new; for name in secret client-owned root-owned/a new/a; do echo job >$name; done',
  );
  return { stage, runOnHost: (script) => runBash(workspace, script) };
}

t.test(
  "diff and apply access the workspace with the client's credentials if set, and otherwise with the daemon's",
  async (t) => {
    const daemonFixture = await prepareWorkspace(t);
    t.match(await daemonFixture.stage.diff(undefined, allowAllPaths), /^-canary$/m);
    t.equal((await daemonFixture.stage.apply(undefined, allowAllPaths)).applied.length, 4);
    daemonFixture.runOnHost(`chown -R ${process.getuid()} .`);
    if (!isRoot) return;

    const { stage, runOnHost } = await prepareWorkspace(t, getClientAccount(CLIENT_UID, CLIENT_UID));
    const patch = await stage.diff(undefined, allowAllPaths);
    t.match(patch, /^# secret: unreadable[^]*^-old$/m);
    t.notMatch(patch, /canary/);
    t.has(await captureRejection(stage.apply(undefined, allowAllPaths)), {
      code: 'FORBIDDEN',
      details: { errno: 'EACCES' },
    });
    await stage.apply(['client-owned', 'new'], allowAllPaths);
    t.equal(
      runOnHost('ls -A . root-owned | xargs; stat -c %u client-owned new new/a | xargs'),
      `.: client-owned new root-owned secret root-owned:\n${CLIENT_UID} ${CLIENT_UID} ${CLIENT_UID}\n`,
    );

    runBash(join(stage.directory, 'upper'), 'echo more >client-owned');
    runOnHost('chmod 700 root-owned');
    for (const operation of [
      () => stage.listChanges(),
      () => stage.diff(undefined, allowAllPaths),
      () => stage.apply(['client-owned'], allowAllPaths),
    ])
      t.match(await captureRejection(operation()), { code: 'FORBIDDEN', message: /root-owned.*cannot be read/ });
    await stage.discard();
    t.strictSame(await stage.listChanges(), [], 'discard succeeds although a host directory is unreadable');
    // Cleanup runs in a user namespace, which cannot remove another uid's files.
    runOnHost('chown -R 0 .');
  },
);
