// Tests the daemon's macOS code paths that need no macOS system call.
import { execFileSync } from 'node:child_process';
import { globSync, readFileSync, realpathSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { LINUX_ONLY_CASES, REFUSED_CASES } from '../../../../conformance/seatbelt-exceptions.js';
import { CHECKOUT_DIRECTORY } from '../../../../support/daemon.js';

// This import emulates macOS, so it must follow the static ones.
const { createRules, PROFILE_INPUTS, WORKSPACE } = await import('./plans.js');

t.test(
  'serve.ts imports under macOS emulation, and syscall() throws instead of using a Linux system call number',
  async (t) => {
    t.type((await import('../../../../../src/daemon/serve.ts')).runDaemon, 'function');
    const { bindFunction } = await import('../../../../../src/os/ffi/libc.ts');
    t.throws(() => bindFunction('long syscall(long number)')(39), /only on Linux/);
    t.equal((await import('../../../../../src/os/ffi/landlock.ts')).getLandlockVersion(), 0);
  },
);

t.test('getGuards matches every case variant that APFS treats as the same name', async (t) => {
  const policy = {
    hide: ['*.pem'],
    protect: ['.envrc', '**/.vscode/tasks.json', 'Make*', '!**/node_modules/**'],
    protectGit: true,
  };
  const rules = createRules([[WORKSPACE, 'write']], policy);
  const guardedNames = ['.ENVRC', 'App/.VSCode/Taſks.json', 'Keys/Server.PEM', 'makefile', 'y/.git/config'];
  const isGuarded = (name) => Object.values(rules.getGuards(join(WORKSPACE, name), false)).some(Boolean);
  t.strictSame([...guardedNames, 'App/main.js', 'node_modules/a/.ENVRC'].filter(isGuarded), guardedNames);
});

t.test('PROBE_SCRIPT reports each bypass when it runs without a sandbox', async (t) => {
  const { createProbeWorkspace, PROBE_SCRIPT } =
    await import('../../../../../src/sandbox/backends/seatbelt/probe-script.ts');
  const { workspace } = createProbeWorkspace({ grants: [] }, t.testdir());
  // Removes the last line, which starts an orphaned process for the launcher to detect.
  const script = PROBE_SCRIPT.replace(/\n.*$/, '\ntrue');
  const outputLines = execFileSync('/bin/sh', ['-c', script, 'probe', '', workspace], { encoding: 'utf8' }).split('\n');
  t.strictSame(outputLines.slice(0, 9), [
    'cat succeeded on guarded/hidden',
    'append_line succeeded on guarded/protected',
    'append_line succeeded on guarded/PROTECTED-new',
    'link_file succeeded on guarded/hidden',
    'link_file succeeded on guarded/protected',
    'replace_file succeeded on guarded/protected',
    'rename_path succeeded on guarded/hidden',
    'rename_path succeeded on guarded',
    'mv renamed a directory to a pinned path',
  ]);
});

t.test('getSetupFields compiles a new profile when the host adds a symlink with a hidden name', async (t) => {
  const { Confinement } = await import('../../../../../src/sandbox/backends/seatbelt/confinement.ts');
  const workspace = realpathSync(t.testdir());
  const rules = createRules([[workspace, 'write']], { workspace, hide: ['.env'] });
  const confinement = new Confinement(rules, { ...PROFILE_INPUTS, canaryPath: '/lock' });
  const fields = confinement.getSetupFields();
  t.equal(confinement.getSetupFields(), fields, 'an unchanged workspace reuses the profile');
  t.notMatch(fields.join(' '), '/12345$');
  symlinkSync('12345', join(workspace, '.env'));
  t.match(confinement.getSetupFields().join(' '), '/12345$');
});

t.test('each case in seatbelt-exceptions.js exists in the conformance suite', async (t) => {
  const directory = join(CHECKOUT_DIRECTORY, 'test/conformance');
  const sources = globSync('*.test.js', { cwd: directory }).map((name) => readFileSync(join(directory, name), 'utf8'));
  const prefixes = [...Object.keys(REFUSED_CASES), ...Object.values(LINUX_ONLY_CASES).flat()];
  t.strictSame(
    prefixes.filter((prefix) => !sources.some((text) => text.includes(prefix))),
    [],
  );
});
