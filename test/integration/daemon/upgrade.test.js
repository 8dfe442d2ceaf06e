import { cpSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import t from 'tap';
import { CHECKOUT_DIRECTORY, startDaemon } from '../../support/daemon.js';
import { writeConfig } from '../../support/daemon-fixtures.js';

const NATIVE_ADDON_PATHS = ['node_modules/koffi', 'node_modules/@koromix', 'node_modules/node-pty'];
const GREET_TOOL = {
  description: 'Greets.',
  argv: ['echo'],
  policy: 'sealed',
  sideEffects: 'none',
  arguments: { type: 'object', properties: {} },
};
const CODE_BY_RUNTIME = { isolate: '6 * 7', node: '6 * 7', python: '6 * 7' };

function createTempDirectory(t) {
  const root = mkdtempSync(join(tmpdir(), 'cordon-installation-'));
  t.teardown(() => rmSync(root, { recursive: true, force: true }));
  return root;
}

function copyInstallation(t) {
  const root = createTempDirectory(t);
  for (const name of ['package.json', 'dist', 'sandbox-profiles', ...NATIVE_ADDON_PATHS])
    cpSync(join(CHECKOUT_DIRECTORY, name), join(root, name), { recursive: true });
  return root;
}

/** Writes invalid content, so that any use of the new files fails. The running launcher is unlinked first (ETXTBSY). */
function overwriteFiles(root) {
  for (const entry of readdirSync(join(root, 'dist'), { recursive: true, withFileTypes: true })) {
    const path = join(entry.parentPath, entry.name);
    if (entry.name === 'cordon-launcher') rmSync(path);
    if (entry.isFile()) writeFileSync(path, '}{');
  }
}

function recreateDirectory(root) {
  rmSync(root, { recursive: true });
  cpSync(join(CHECKOUT_DIRECTORY, 'dist'), join(root, 'dist'), { recursive: true });
  overwriteFiles(root);
}

for (const backend of process.platform === 'linux' ? ['bubblewrap', 'landlock', 'firejail'] : []) {
  for (const replaceInstallation of [recreateDirectory, ...(backend === 'bubblewrap' ? [overwriteFiles] : [])]) {
    t.test(`${backend}: jobs and open sandboxes work after ${replaceInstallation.name}`, async (t) => {
      const root = copyInstallation(t);
      const daemon = await startDaemon(t, { cli: join(root, 'dist/bin/cordon.cjs') });
      const workspace = daemon.createWorkspace();
      const { sandbox } = await daemon.call('sandbox.open', { workspace, backend, policy: 'workspace-unmasked' });
      replaceInstallation(root);

      for (const target of [{ sandbox }, { workspace, backend, policy: 'workspace-unmasked' }]) {
        t.match(await daemon.run({ ...target, shell: 'echo ok' }), { stdout: 'ok\n', backend });
        for (const [runtime, code] of Object.entries(CODE_BY_RUNTIME))
          t.match(await daemon.run({ ...target, runtime, code }), { value: 42, stderr: /^$/ }, runtime);
      }
      const pty = { cols: 80, rows: 24 };
      t.match(await daemon.run({ sandbox, shell: 'stty size', pty }), { stdout: '24 80' }, 'node-pty is loaded');

      await daemon.call('secret.set', { name: 'TOKEN', value: 'canary-value' });
      const secrets = { TOKEN: { hosts: ['api.example.com'] } };
      const policy = { extends: 'workspace-unmasked', network: { allow: ['api.example.com'] }, secrets };
      const result = await daemon.run({ workspace, backend, policy, shell: 'echo ok' });
      t.match(result, { stdout: 'ok\n' }, 'the certificate authority loads');
      writeConfig(daemon, { tools: { greet: GREET_TOOL } });
      await t.resolves(daemon.call('reload'), 'the schema validator loads');
      t.match(await daemon.call('health'), { ok: true });
    });
  }

  t.test(`${backend}: a job cannot write the daemon's copy of the guests`, async (t) => {
    const daemon = await startDaemon(t, { env: { HOME: createTempDirectory(t) } });
    const path = join(daemon.stateDir, 'build/guest/python.py');
    const expected = readFileSync(path, 'utf8');
    const policy = {
      extends: 'workspace-unmasked',
      filesystem: {
        write: [dirname(daemon.stateDir)],
        read: [join(CHECKOUT_DIRECTORY, 'dist'), dirname(dirname(process.execPath))],
      },
    };
    const code = `import os\nos.system("echo >> ${path}")`;
    const request = { workspace: daemon.createWorkspace(), backend, policy, runtime: 'python', code };
    const result = await daemon.run(request);
    t.match(result, { outcome: 'exited', exitCode: 0, value: Number });
    t.not(result.value, 0);
    t.equal(readFileSync(path, 'utf8'), expected);

    rmSync(path);
    t.match(await daemon.call('health'), { ok: false, checks: { build: false } }, 'health reports a corrupt copy');
  });
}
