import { chmodSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { assertSucceeded, parseHintPolicy } from '../support/assertions.js';
import { SYSTEM_PATH, writeFiles } from '../support/daemon.js';
import { startSiteServer } from '../support/network-services.js';
import { startSuite } from './suite.js';

const { port } = await startSiteServer(t);
const registryUrl = `http://registry.example.com:${port}`;
const { daemon, testEachBackend } = await startSuite(t, {
  config: { network: { hosts: { 'registry.example.com': ['127.0.0.1'] } } },
  home: {
    '.npmrc': `ignore-scripts=true\nmin-release-age=7\nregistry=${registryUrl.replace('//', '//me:canary@')}/npm/\n`,
    '.cargo/config.toml': 'token = "canary',
    '.npm-global/lib/node_modules/first/cli': '#!/bin/sh\necho first\n',
    '.npm-global/bin/.keep': '',
    '.local/share/pnpm/second': '#!/bin/sh\nsh "${0%/*}/global/5/cli"\n',
    '.local/share/pnpm/global/5/cli': 'echo second\n',
  },
});
const getHomePath = (path) => join(daemon.home, path);
symlinkSync('../lib/node_modules/first/cli', getHomePath('.npm-global/bin/first'));
for (const path of ['.npm-global/bin/first', '.local/share/pnpm/second']) chmodSync(getHomePath(path), 0o755);
writeFiles(daemon.home, {
  'pins.txt': 'greeting==1.0\n',
  '.config/pip/pip.conf': `[install]\nconstraint = ${getHomePath('pins.txt')}\n`,
});

testEachBackend("a job has the user's settings without credentials, and the files that they name", async (t) => {
  // The generated files also have the test machine's system-wide settings.
  const shell = `grep -E '^(ignore-scripts|min-release-age|registry)=' ~/.npmrc | sort
    cat $(grep -o '/.*pins.txt' ~/.config/pip/pip.conf)
    ! grep -s canary ~/.cargo/config.toml ${getHomePath('.npmrc')} ${getHomePath('.cargo/config.toml')}`;
  const expectedOutput = `ignore-scripts=true\nmin-release-age=7\nregistry=${registryUrl}/npm/\ngreeting==1.0\n`;
  assertSucceeded(t, await daemon.runShell(daemon.createWorkspace(), shell), expectedOutput);
});

testEachBackend("the packages policy reaches the user's registry on a guarded address", async (t) => {
  const runCurl = (policy) => daemon.runShell(daemon.createWorkspace(), `curl -fsS ${registryUrl}/file`, { policy });
  assertSucceeded(t, await runCurl('packages'), 'hi\n');
  const { denials } = await runCurl({ extends: 'workspace', network: { allow: [`registry.example.com:${port}`] } });
  t.match(denials, [{ rule: 'guard: loopback address' }]);
});

testEachBackend("programs that npm and pnpm installed globally run from the caller's PATH", async (t) => {
  const path = `${getHomePath('.npm-global/bin')}:${getHomePath('.local/share/pnpm')}:${SYSTEM_PATH}`;
  const result = await daemon.runShell(daemon.createWorkspace(), 'first && second', { caller: { path, env: {} } });
  assertSucceeded(t, result, 'first\nsecond\n');
});

t.test("a tool's failure names its unusable settings file, and another command's failure does not", async (t) => {
  const runShell = (shell) => daemon.runShell(daemon.createWorkspace(), shell);
  t.match((await runShell('cargo() { false; }; cargo build')).notices, [/config.toml.*not valid toml/]);
  t.match((await runShell('echo npm error E401; false')).notices, [
    /npm's settings without the credentials in "registry"/,
  ]);
  t.equal((await runShell('echo npm test failed; false')).notices, undefined);
});

t.test("settings that PATH selects widen the policy only if no workspace's job could have written them", async (t) => {
  const { port: indexPort } = await startSiteServer(t);
  const dataPath = join(writeFiles(getHomePath('data'), { 'list.txt': 'canary\n' }), 'list.txt');
  const venvSetupScript = `mkdir -p venv/bin venv/etc; touch venv/pyvenv.cfg venv/bin/python3; ln -s /usr/bin/git venv/bin/git
    printf '[global]\\nindex-url = http://registry.example.com:${indexPort}\\nconstraint = ${dataPath}\\n' >venv/pip.conf
    printf '[core]\\nexcludesFile = ${dataPath}\\n' >venv/etc/gitconfig`;
  const [userDirectory, jobDirectory] = [daemon.createWorkspace(), daemon.createWorkspace()];
  daemon.runOnHost(userDirectory, venvSetupScript);
  assertSucceeded(t, await daemon.runShell(jobDirectory, venvSetupScript));

  const shell = `grep -c :${indexPort} ~/.config/pip/pip.conf; cat ${dataPath} "$(git config core.excludesFile)"
    curl -s http://registry.example.com:${indexPort}`;
  const runWithVenv = async (directory) => {
    const caller = { path: `${directory}/venv/bin:${SYSTEM_PATH}` };
    const { stdout, denials } = await daemon.runShell(daemon.createWorkspace(), shell, { caller, policy: 'packages' });
    return [stdout.match(/^(?:1|canary)$/gm), denials.some(({ rule }) => rule === 'network.allow')];
  };
  t.strictSame(await runWithVenv(userDirectory), [['1', 'canary', 'canary'], false]);
  t.strictSame(await runWithVenv(jobDirectory), [['1'], true]);
});

testEachBackend('a result names the files in the home directory that are not kept', async (t) => {
  const workspace = daemon.createWorkspace();
  const tempFilesScript = 'mkdir -p ~/.cache/a ~/empty; echo >~/.cache/a/b; rm "$(mktemp -p ~)"; echo >/tmp/a';
  assertSucceeded(t, await daemon.runShell(workspace, tempFilesScript));
  const { notices } = await daemon.runShell(workspace, 'git config --global a.b c');
  t.match(notices, [/changes to "~\/.gitconfig" are not kept.*--session/]);
  const script = 'mkdir -p ~/.local/lib/a; echo 1 >~/.local/lib/a/b';
  const [hint] = (await daemon.runShell(workspace, script)).notices;
  t.match(hint, 'filesystem: { persist: ["~/.local/lib"] }');
  assertSucceeded(t, await daemon.runShell(workspace, script, parseHintPolicy({ hint })));
  assertSucceeded(t, await daemon.runShell(workspace, 'cat ~/.local/lib/a/b', parseHintPolicy({ hint })), '1\n');
});
