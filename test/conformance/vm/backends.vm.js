import { execFileSync } from 'node:child_process';
import { mkdtempSync } from 'node:fs';
import { release } from 'node:os';
import t from 'tap';
import { getLandlockVersion } from '../../../src/os/ffi/landlock.ts';
import { writeFiles } from '../../support/daemon.js';
import { createMemoryLoad, createPythonArgv } from '../../support/workloads.js';
import { createCgroup, NOBODY_UID, startDaemonInCgroup } from './machine.js';

const landlockAbi = getLandlockVersion();
const daemon = await startDaemonInCgroup(t, createCgroup('backends', { hasDelegateXattr: true }), 0);
const tmpfsDirectory = mkdtempSync('/var/tmp/memory-');
execFileSync('mount', ['-t', 'tmpfs', 'memory', tmpfsDirectory]);

/**
 * Asserts that `pendingCall` gives `expectedResult` on kernel `minRelease` or newer, and otherwise `expectedError`.
 */
const assertRequiresKernel = (t, minRelease, pendingCall, expectedResult, expectedError) =>
  release().localeCompare(minRelease, 'en', { numeric: true }) >= 0
    ? t.resolveMatch(pendingCall, expectedResult, 'the request succeeds')
    : t.rejects(pendingCall, expectedError, 'the request is refused');

for (const backend of landlockAbi < 6 ? ['firejail'] : ['firejail', 'landlock']) {
  t.test(`a cgroup enforces limits.memory and limits.processes under ${backend}`, async (t) => {
    const limits = { memory: '48MB', processes: 5 };
    t.match(await daemon.run({ backend, shell: createMemoryLoad(20, 0), limits }), { exitCode: 0 });
    t.equal((await daemon.run({ backend, shell: createMemoryLoad(80), limits })).outcome, 'memory');
    const argv = createPythonArgv('import os, time', 'for _ in range(20): os.fork() or (time.sleep(60), os._exit(0))');
    t.match(await daemon.run({ backend, argv, limits }), { stderr: /Resource temporarily unavailable/ });
  });
}

t.test("doctor reports the features that this kernel's Landlock lacks", async (t) => {
  const expectedOtherBackend = { available: true, notes: landlockAbi < 9 ? [/Unix sockets/] : [] };
  const expectedLandlock =
    landlockAbi < 6 ? { available: false, cause: `ABI ${landlockAbi}`, fix: /Linux 6\.12/ } : { available: true };
  t.match(await daemon.call('doctor', {}), {
    limits: { mechanism: 'cgroup' },
    backends: [expectedOtherBackend, expectedOtherBackend, expectedLandlock],
  });
});

t.test("the landlock backend requires Landlock's signal scoping", async (t) => {
  const pendingCall = daemon.run({ backend: 'landlock', argv: ['true'] });
  await assertRequiresKernel(
    t,
    '6.12',
    pendingCall,
    { exitCode: 0 },
    { code: 'NO_BACKEND', message: /ABI \d.*Linux 6\.12/ },
  );
});

t.test("a root daemon's job needs an id-mapped mount to write to a tmpfs, but not to read it", async (t) => {
  const workspace = writeFiles(`${tmpfsDirectory}/project`, { file: 'text' });
  t.has(await daemon.run({ workspace, policy: 'read-only', shell: 'cat file' }), { stdout: 'text' });
  const pendingCall = daemon.run({ workspace, shell: 'echo >new' });
  await assertRequiresKernel(
    t,
    '6.3',
    pendingCall,
    { exitCode: 0 },
    { code: 'UNENFORCEABLE', message: /id-mapped.*ordinary user/ },
  );
});

t.test('staging in a tmpfs needs user xattrs, which mark a directory as opaque', async (t) => {
  const { call, run, workspace } = await startDaemonInCgroup(t, createCgroup('memory'), NOBODY_UID, {}, tmpfsDirectory);
  t.has(await run({ workspace, shell: 'mkdir directory && echo >directory/old' }), { exitCode: 0 });
  const pendingCall = call('sandbox.open', { workspace, writes: 'staged' }).then(async ({ sandbox }) => ({
    ...(await run({ sandbox, shell: 'rm -r directory && mkdir directory' })),
    ...(await call('sandbox.changes', { sandbox })),
  }));
  const expectedResult = { exitCode: 0, changes: [{ path: 'directory/old', kind: 'deleted' }] };
  const expectedError = { code: 'UNENFORCEABLE', message: /extended attributes/ };
  await assertRequiresKernel(t, '6.6', pendingCall, expectedResult, expectedError);
});
