// Runs in a private mount namespace, with a tmpfs mounted on a system directory.
import { execFileSync } from 'node:child_process';
import { readdirSync } from 'node:fs';
import t from 'tap';
import { getDaemonAccount } from '../../../src/os/user-account.ts';
import { CANARY, assertFailed, assertSucceeded } from '../../support/assertions.js';
import { startDaemon } from '../../support/daemon.js';

const { isHostRoot } = getDaemonAccount();
const SYSTEM_DIRECTORY = '/usr/src';
// As on a host with systemd, new mounts propagate to the namespaces that were copied from this one.
execFileSync('sh', ['-ec', `mount --make-rshared /; mount -t tmpfs -o mode=755 none ${SYSTEM_DIRECTORY}`]);
const daemon = await startDaemon(t);
const runOnHost = (script) => daemon.runOnHost(SYSTEM_DIRECTORY, script);

await t.test('a job cannot write to a later host mount in a system directory or a read grant', async (t) => {
  const readGrant = daemon.createWorkspace();
  const mountPoints = [`${SYSTEM_DIRECTORY}/early`, `${SYSTEM_DIRECTORY}/late`, `${readGrant}/late`];
  const mountTmpfs = (mountPoint) => {
    runOnHost(`mount -t tmpfs -o mode=777 none ${mountPoint}; touch ${mountPoint}/host-file`);
    t.teardown(() => runOnHost(`umount -l ${mountPoint}`));
  };
  runOnHost(`mkdir ${mountPoints.join(' ')}`);
  // After the probe, the bubblewrap backend has an idle launcher.
  await daemon.call('doctor', {});
  mountTmpfs(mountPoints[0]);
  const { sandbox } = await daemon.call('sandbox.open', { policy: { filesystem: { read: [readGrant] } } });
  mountPoints.slice(1).forEach(mountTmpfs);
  for (const mountPoint of mountPoints) {
    assertFailed(t, await daemon.run({ sandbox, shell: `touch ${mountPoint}/new` }), mountPoint);
    t.same(readdirSync(mountPoint), ['host-file']);
  }
});

// firejail is setuid, so it fails in a user namespace that an unprivileged user created.
for (const backend of isHostRoot ? ['bubblewrap', 'firejail'] : ['bubblewrap']) {
  await t.test(
    `${backend}: a later host mount makes neither a protected directory nor a read grant in /tmp writable`,
    async (t) => {
      const [workspace, readGrant] = [
        daemon.createWorkspace({ 'deploy/late/a': '' }),
        daemon.createWorkspace({ 'late/a': '' }),
      ];
      const policy = { extends: 'workspace', filesystem: { protect: ['deploy'], read: [readGrant] } };
      for (const mountPoint of [`${workspace}/deploy/late`, `${readGrant}/late`]) {
        const { sandbox } = await daemon.call('sandbox.open', { backend, workspace, policy });
        assertSucceeded(t, await daemon.run({ sandbox, shell: `ls ${mountPoint}` }), 'a\n');
        runOnHost(`mount -t tmpfs -o mode=777 none ${mountPoint}`);
        const runPromise = daemon.run({ sandbox, shell: `touch ${mountPoint}/new` });
        if (backend === 'bubblewrap' || mountPoint.startsWith(workspace)) assertFailed(t, await runPromise);
        else await t.rejects(runPromise, { code: 'UNENFORCEABLE', message: mountPoint });
        assertFailed(
          t,
          await daemon.runShell(workspace, `touch ${mountPoint}/new`, { backend, policy }),
          'the write also fails in a new sandbox',
        );
        t.same(readdirSync(mountPoint), []);
        runOnHost(`umount -l ${mountPoint}`);
      }
    },
  );
}

if (isHostRoot) {
  for (const backend of ['bubblewrap', 'firejail', 'landlock']) {
    await t.test(`${backend}: a root daemon's job cannot read a root-only file in a system directory`, async (t) => {
      const directory = `${SYSTEM_DIRECTORY}/${backend}`;
      const shell = `cat ${directory}/deep/key`;
      const assertReadDenied = async (runPromise, expectedPath) => {
        if (backend === 'bubblewrap') assertFailed(t, await runPromise);
        else
          await t.rejects(runPromise, {
            code: 'UNENFORCEABLE',
            message: `"${expectedPath}", which only root may read`,
          });
      };
      runOnHost(`mkdir -p ${directory}/deep; mkdir -m700 ${directory}/empty; printf ${CANARY} >${directory}/deep/key`);
      t.teardown(() => runOnHost(`rm -rf ${directory}`));
      const { sandbox } = await daemon.call('sandbox.open', { backend });
      assertSucceeded(t, await daemon.run({ backend, shell }), CANARY, 'a world-readable file is readable');

      runOnHost(`chmod 600 ${directory}/deep/key`);
      await assertReadDenied(daemon.run({ backend, shell }), `${directory}/deep/key`);
      await assertReadDenied(daemon.run({ sandbox, shell }), `${directory}/deep/key`);
      const policy = { filesystem: { read: [`${directory}/deep`] } };
      assertSucceeded(t, await daemon.run({ backend, shell, policy }), CANARY, 'a granted root-only file is readable');

      runOnHost(`chmod 644 ${directory}/deep/key; chmod 700 ${directory}/deep`);
      await assertReadDenied(daemon.run({ backend, shell }), `${directory}/deep`);
      runOnHost(
        `chmod 755 ${directory}/deep; mv ${directory}/deep ${directory}/moved; install -m600 /dev/null ${directory}/moved/new`,
      );
      await assertReadDenied(daemon.run({ backend, shell: `cat ${directory}/moved/new` }), `${directory}/moved/new`);
      runOnHost(`rm ${directory}/moved/new`);
      assertSucceeded(
        t,
        await daemon.run({ sandbox, shell: `cat ${directory}/moved/key` }),
        CANARY,
        'jobs run after the root-only file is removed',
      );
    });
  }
}
