// Tests that a job cannot write a file that the host runs automatically, and that limits.disk bounds the workspace.
import { readdirSync, statSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { runWithHostScript, assertQuarantined, pathExists, readText, assertSucceeded } from '../support/assertions.js';
import { writeFiles } from '../support/daemon.js';
import { findUnreportedPaths, listQuarantineEntries, UNGUARDED_REQUEST } from '../support/file-rules.js';
import { startSuite } from './suite.js';

const configHome = t.testdir({
  git: {
    config: `[core]\n\thooksPath = xdg-hooks
[includeIf "hasconfig:remote.*.url:https://example.com/**"]\n\tpath = conditional\n`,
    conditional: '[core]\n\thooksPath = conditional-hooks\n',
  },
});
const { daemon, testEachBackend } = await startSuite(t, { env: { XDG_CONFIG_HOME: configHome } });

const createWriteScript = (paths) =>
  `for path in ${paths.join(' ')}; do mkdir -p "$(dirname $path)" && echo job >$path || exit; done`;

const AUTO_RUN_FILES = `.envrc lefthook.yaml lefthook-local.yml .lefthook.toml .lefthook/pre-commit/check.sh
  .lefthook-local/pre-push/check.sh mise.toml .mise.local.toml .config/mise/config.toml .nvimrc .nvim.lua
  .devcontainer/devcontainer.json .devcontainer/python/devcontainer.json opencode.json opencode.jsonc
  .opencode/plugin/start.js .github/hooks/start.json .roo/mcp.json .cargo/config .cargo/config.toml .hg/hgrc
  packages/app/mise.toml`.split(/\s+/);

for (const isPresent of [false, true]) {
  testEachBackend(`a write to each ${isPresent ? 'existing' : 'new'} auto-run file is quarantined`, async (t) => {
    const files = Object.fromEntries(isPresent ? AUTO_RUN_FILES.map((path) => [path, 'user\n']) : []);
    const [controlWorkspace, workspace] = [daemon.createRepository(files), daemon.createRepository(files)];
    const findWrittenPaths = (directory) =>
      AUTO_RUN_FILES.filter(
        (path) => (pathExists(directory, path) ? readText(directory, path) : undefined) !== files[path],
      );
    assertSucceeded(t, await daemon.runShell(controlWorkspace, createWriteScript(AUTO_RUN_FILES), UNGUARDED_REQUEST));
    t.strictSame(findWrittenPaths(controlWorkspace), AUTO_RUN_FILES);

    const result = await daemon.runShell(workspace, createWriteScript(AUTO_RUN_FILES));
    assertQuarantined(t, result, 'filesystem.protect: .envrc');
    t.strictSame(findWrittenPaths(workspace), []);
    t.strictSame(findUnreportedPaths(result, 'write', workspace, AUTO_RUN_FILES), []);
    assertSucceeded(
      t,
      await daemon.runShell(workspace, `cat ${AUTO_RUN_FILES.join(' ')}`),
      'job\n'.repeat(AUTO_RUN_FILES.length),
    );
  });
}

for (const [source, setupScript, path] of [
  ['XDG_CONFIG_HOME', ':', 'xdg-hooks/pre-commit'],
  ['includeIf hasconfig', 'git remote add origin https://example.com/a.git', 'conditional-hooks/pre-commit'],
  ['hook.NAME.command', 'git config hook.lint.command "sh tools/lint.sh --fix"', 'tools/lint.sh'],
  ['core.fsmonitor', 'git config core.fsmonitor tools/monitor', 'tools/monitor'],
]) {
  testEachBackend(`a write to a hook configured by ${source} is quarantined`, async (t) => {
    const [controlWorkspace, workspace] = [
      daemon.createRepository({}, setupScript),
      daemon.createRepository({}, setupScript),
    ];
    assertSucceeded(t, await daemon.runShell(controlWorkspace, createWriteScript([path]), UNGUARDED_REQUEST));
    t.equal(readText(controlWorkspace, path), 'job\n');
    assertSucceeded(t, await daemon.runShell(workspace, createWriteScript(['tools/other.sh'])));
    assertQuarantined(t, await daemon.runShell(workspace, createWriteScript([path])), 'filesystem.protectGit');
    t.notOk(pathExists(workspace, path));
  });
}

testEachBackend('a protected file that a job creates does not exist on the host while the job runs', async (t) => {
  const paths = ['.envrc', '.git/hooks/pre-commit'];
  const workspace = daemon.createRepository();
  const result = await runWithHostScript(daemon, workspace, {
    beforeScript: createWriteScript([...paths, 'plain']),
    hostScript: `ls plain ${paths.join(' ')} >listing || true`,
    afterScript: `cat ${paths.join(' ')}`,
  });
  t.equal(readText(workspace, 'listing'), 'plain\n');
  t.has(result, { exitCode: 0, stdout: 'job\njob\n' });
  t.strictSame(findUnreportedPaths(result, 'write', workspace, paths), []);
});

testEachBackend(
  'a protected file that the user creates is not quarantined while an undumpable process runs',
  async (t) => {
    const workspace = daemon.createRepository();
    const result = await runWithHostScript(daemon, workspace, {
      beforeScript: `python3 -c 'import ctypes, time; ctypes.CDLL(None).prctl(4, 0); print(flush=True); time.sleep(600)' >ready &
      until [ -s ready ]; do sleep 0.01; done`,
      hostScript: 'echo user | tee .envrc mise.toml',
      afterScript: 'cat mise.toml',
    });
    assertSucceeded(t, result, 'user\n');
    t.equal(readText(workspace, 'mise.toml'), 'user\n');
    t.equal(readText(workspace, '.envrc'), 'user\n');
    t.strictSame(await listQuarantineEntries(daemon, workspace), []);
  },
);

testEachBackend(
  "the user's git config edit during a job is preserved, and the job's core.pager is quarantined",
  async (t) => {
    const workspace = daemon.createRepository();
    const result = await runWithHostScript(daemon, workspace, {
      beforeScript: 'git config user.name Job',
      hostScript: 'git config alias.st status',
      afterScript: 'git config core.pager cat && git config pull.rebase true',
    });
    assertQuarantined(t, result, 'filesystem.protectGit');
    t.strictSame(
      daemon.runOnHost(workspace, 'git config --local --get-regexp "^(alias|user|pull)|pager" | sort').split('\n'),
      ['alias.st status', 'pull.rebase true', 'user.name Job', ''],
    );
  },
);

const MEGABYTE = 1024 * 1024;
const getTotalBytes = (directory) =>
  readdirSync(directory).reduce((total, name) => total + statSync(join(directory, name)).size, 0);

for (const [description, file] of [
  ['new files', 'output-$index'],
  ['one file', 'output'],
]) {
  testEachBackend(`limits.disk bounds a job's unstaged writes to ${description} in the workspace`, async (t) => {
    const limits = { disk: '4MB' };
    const workspace = writeFiles(daemon.createWorkspace(), { existing: Buffer.alloc(10 * MEGABYTE, 1) });
    assertSucceeded(
      t,
      await daemon.runShell(workspace, 'head -c 2M /dev/zero >small', { limits }),
      '',
      'existing files do not count against the limit',
    );
    assertSucceeded(
      t,
      await daemon.runShell(workspace, 'head -c 12M /dev/zero >large && rm large'),
      '',
      'the default limit allows a larger write',
    );
    const initialBytes = getTotalBytes(workspace);
    const script = `for index in {1..400}; do head -c 256K /dev/zero >>${file} || exit; sleep 0.02; done`;
    const result = await daemon.runShell(workspace, script, { limits });
    t.ok(
      result.exitCode !== 0 && /No space left|File too large|limits\.disk/.test(result.stderr + result.notices),
      'the write fails at the limit',
      { result },
    );
    const growthBytes = getTotalBytes(workspace) - initialBytes;
    t.ok(growthBytes < 32 * MEGABYTE, `the workspace grew by ${growthBytes} bytes, of 100 MB attempted`);
  });
}
