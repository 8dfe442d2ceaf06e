import { chmodSync, existsSync, mkdtempSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import t from 'tap';
import { diagnoseFailure } from '../../../src/sandbox/backends/bubblewrap/diagnosis.ts';
import { startDaemon, waitUntil } from '../../support/daemon.js';

const binDirectory = mkdtempSync(join(tmpdir(), 'cordon-bwrap-'));
chmodSync(binDirectory, 0o755);
t.teardown(() => rmSync(binDirectory, { recursive: true }));
const bwrapPath = join(binDirectory, 'bwrap');
const daemon = await startDaemon(t, { config: { backends: { pin: 'bubblewrap', bubblewrap: { path: bwrapPath } } } });

/** Replaces the script atomically, since the daemon may be executing it to pre-warm a sandbox. */
function installBwrapScript(script) {
  writeFileSync(`${bwrapPath}.tmp`, `#!/bin/bash\n${script}\n`, { mode: 0o755 });
  renameSync(`${bwrapPath}.tmp`, bwrapPath);
}

const REAL_BWRAP_SCRIPT = 'exec /usr/bin/bwrap "$@"';
/** Returns a script that runs the real bwrap without `option` and its `valueCount` values. */
const createScriptWithoutOption = (option, valueCount = 0) =>
  `args=(); while [ $# -gt 0 ]; do if [ "$1" = ${option} ]; then shift ${valueCount}; else args+=("$1"); fi; shift; done
   exec /usr/bin/bwrap "\${args[@]}"`;

async function assertNoBackend(t, cause) {
  const { ok, backends } = await daemon.call('doctor');
  t.equal(ok, false);
  t.match(backends, [{ name: 'bubblewrap', available: false, cause, fix: /\w/ }]);
  const workspace = daemon.createWorkspace();
  for (const job of [{ shell: `touch ${workspace}/ran` }, { code: '1' }, { runtime: 'node', code: '1' }]) {
    await t.rejects(daemon.run({ workspace, ...job }), { code: 'NO_BACKEND', message: cause });
  }
  await t.rejects(daemon.call('sandbox.open', { workspace }), { code: 'NO_BACKEND' });
  t.notOk(existsSync(join(workspace, 'ran')));
}

t.test('run rejects with NO_BACKEND if bwrap is not installed', (t) => assertNoBackend(t, /not installed/));

t.test('run rejects with NO_BACKEND if bwrap executes the command unconfined', (t) => {
  installBwrapScript('while [ $# -gt 0 ] && [ "$1" != -- ]; do shift; done; shift; exec "$@"');
  return assertNoBackend(t, /without confining/);
});

t.test('run rejects with NO_BACKEND if bwrap exits 0 without running the command', (t) => {
  installBwrapScript('exit 0');
  return assertNoBackend(t, /could not create a sandbox/);
});

for (const [layer, script, cause] of [
  ['network namespace', createScriptWithoutOption('--unshare-net'), /net namespace/],
  ['IPC namespace', createScriptWithoutOption('--unshare-ipc'), /ipc namespace/],
  ['seccomp allow-list', createScriptWithoutOption('--seccomp', 1), /seccomp/],
]) {
  t.test(`run rejects with NO_BACKEND if bwrap omits the ${layer}`, (t) => {
    installBwrapScript(script);
    return assertNoBackend(t, cause);
  });
}

t.test('run succeeds without a daemon restart once bwrap is restored', async (t) => {
  installBwrapScript(REAL_BWRAP_SCRIPT);
  t.has(await waitUntil(() => daemon.run({ shell: 'echo ran' }).catch(() => undefined)), {
    stdout: 'ran\n',
    backend: 'bubblewrap',
  });
});

t.test('run rejects with NO_BACKEND if bwrap stops confining after a successful probe', async (t) => {
  installBwrapScript(createScriptWithoutOption('--unshare-net'));
  const workspace = daemon.createWorkspace();
  // Sandboxes that were started before the change are still confined, and may be used first.
  const refusal = await waitUntil(() =>
    daemon.runShell(daemon.createWorkspace(), 'readlink /proc/self/ns/net').then(
      () => undefined,
      (error) => error,
    ),
  );
  t.match(refusal, { code: 'NO_BACKEND', message: /net namespace/ });
  await t.rejects(daemon.runShell(workspace, 'touch ran'), { code: 'NO_BACKEND' });
  t.notOk(existsSync(join(workspace, 'ran')));
});

t.test('diagnoseFailure returns different fixes for the AppArmor restriction and for a container', async (t) => {
  const errorMessage = 'bwrap: setting up uid map: Permission denied';
  const getUbuntuSysctl = (name) => (name === 'kernel/apparmor_restrict_unprivileged_userns' ? '1' : undefined);
  t.match(diagnoseFailure(errorMessage, getUbuntuSysctl), { cause: /AppArmor.*uid map/, fix: /userns,/ });
  t.match(
    diagnoseFailure(errorMessage, () => undefined),
    { cause: /containers/, fix: /--security-opt/ },
  );
});
