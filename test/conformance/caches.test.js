// Tests the caches and persistent directories that are kept between jobs, and that the host's caches never change.
import { existsSync, linkSync, mkdirSync, statSync, symlinkSync, utimesSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { assertSucceeded, readText } from '../support/assertions.js';
import { SYSTEM_PATH, writeFiles } from '../support/daemon.js';
import { startSuite } from './suite.js';

const NPM_CONTENT = '.npm/_cacache/content-v2';
const PNPM_STORE = '.local/share/pnpm/store';
const { daemon, testEachBackend } = await startSuite(t, {
  home: {
    [`${NPM_CONTENT}/a/one`]: 'one\n',
    [`${NPM_CONTENT}/a/two`]: 'two\n',
    [`${NPM_CONTENT}/b/deep/three`]: 'three\n',
    '.npm/_cacache/index-v5/public': '{"url":"https://example.com/a"}\n',
    '.npm/_cacache/index-v5/header': '{"reqHeaders":{"authorization":"Bearer canary-12345678"}}\n',
    '.npm/_cacache/index-v5/url': '{"url":"https://user:canary@example.com/a"}\n',
    '.cache/pre-commit/db.db': '\0https://user:canary@example.com/hooks\0',
    '.gradle/caches/modules-2/metadata-2.106/resource-at-url.bin': '\0https://user:canary@example.com/a.jar\0',
    '.npm/_logs/debug.log': 'canary\n',
    '.cargo/git/db/repository/HEAD': 'ref\n',
    '.cargo/git/db/repository/HEAD.lock': '',
    '.cache/ms-playwright/chromium-1/chrome': '#!/bin/sh\necho started\n',
    '.ssh/id': 'canary\n',
    [`${PNPM_STORE}/v11/files/00/existing`]: 'existing\n',
  },
});
const { home, createWorkspace, runOnHost, runShell } = daemon;
runOnHost(home, 'chmod +x .cache/ms-playwright/chromium-1/chrome');
symlinkSync(join(home, NPM_CONTENT, 'a/one'), join(home, NPM_CONTENT, 'inner-link'));
symlinkSync(join(home, '.ssh/id'), join(home, NPM_CONTENT, 'outer-link'));

testEachBackend("run keeps a job's downloads for the next job in the same workspace only", async (t) => {
  const [workspace, otherWorkspace] = [createWorkspace(), createWorkspace()];
  const directories = `~/.npm ~/.cache/pip ~/.m2/repository ~/${PNPM_STORE}`;
  const result = await runShell(workspace, `for path in ${directories} ~; do echo kept >$path/file; done`);
  t.has(result, { exitCode: 0, denials: [] });
  const script = `for path in ${directories} ~; do cat $path/file 2>/dev/null; done; true`;
  t.equal((await runShell(workspace, script)).stdout, 'kept\n'.repeat(4));
  t.equal((await runShell(otherWorkspace, script)).stdout, '');
  t.equal((await runShell(workspace, script, { policy: 'read-only' })).stdout, '', 'read-only jobs have another store');
  t.notOk(existsSync(join(home, '.npm/file')));
});

testEachBackend('run keeps the directories of filesystem.persist, which start empty', async (t) => {
  const workspace = createWorkspace();
  const policy = { extends: 'workspace', filesystem: { persist: ['~/.ssh', '~/.config/tool'] } };
  const script = 'ls ~/.ssh; echo run >>~/.config/tool/log; cat ~/.config/tool/log';
  t.equal((await runShell(workspace, script, { policy })).stdout, 'run\n');
  t.equal((await runShell(workspace, script, { policy })).stdout, 'run\nrun\n');
});

testEachBackend("run reads, lists and executes the entries of the host's caches", async (t) => {
  const script = `cd ~/${NPM_CONTENT}; cat inner-link; python3 -c 'import os; print(os.listdir("b/deep"))'; ls a; cat a/two
    mv b moved; cat moved/deep/three; ~/.cache/ms-playwright/chromium-1/chrome; ls ~/.cargo/git/db/repository`;
  const result = await runShell(createWorkspace(), script);
  t.equal(result.stdout, "one\n['three']\none\ntwo\ntwo\nthree\nstarted\nHEAD\n", result.stderr);
});

testEachBackend("run imports an entry of the host's cache after lookups of missing sibling entries", async (t) => {
  const script = `cd ~/${NPM_CONTENT}; cat a/on a/one/x ab/one b/dee/x ../absent/a 2>/dev/null; cat a/one b/deep/three`;
  t.equal((await runShell(createWorkspace(), script)).stdout, 'one\nthree\n');
});

testEachBackend("run does not expose the credentials, logs or hidden paths in the host's caches", async (t) => {
  const script = `grep -aR canary ~/.npm/ ~/.cache/pre-commit/ ~/.gradle/caches/ 2>/dev/null; ls ~/.npm/ ~/.npm/_cacache/index-v5 | grep -v /; cat ~/${NPM_CONTENT}/a/*`;
  const policy = { extends: 'workspace', filesystem: { hide: [`~/${NPM_CONTENT}/a/two`] } };
  t.equal((await runShell(createWorkspace(), script, { policy })).stdout, '_cacache\n\npublic\none\n');
});

testEachBackend("run changes and removes its own copy of an entry of the host's cache", async (t) => {
  const workspace = createWorkspace();
  const script = `cd ~/${NPM_CONTENT}/a; echo changed >>one; chmod 600 one; rm two; ls; cat one`;
  t.equal((await runShell(workspace, script)).stdout, 'one\none\nchanged\n');
  t.equal(runOnHost(join(home, NPM_CONTENT, 'a'), 'cat one two; stat -c %a one'), 'one\ntwo\n644\n');
});

testEachBackend("run reads the host's index again after the host has updated it", async (t) => {
  const [workspace, path] = [createWorkspace(), '.cargo/registry/index/example.com/.cache/crate'];
  for (const [index, content] of ['1.0\n', '1.1\n'].entries()) {
    writeFiles(home, { [path]: content });
    utimesSync(join(home, path), 1000 + index, 1000 + index);
    t.equal((await runShell(workspace, `cat ~/${path}`)).stdout, content);
  }
});

testEachBackend("run cannot change the host's cache through a hard link in the workspace", async (t) => {
  const workspace = createWorkspace({ 'pair/a': 'pair\n' });
  const scriptsByPath = {
    'node_modules/append': 'echo job >>node_modules/append',
    'node_modules/mode': 'chmod 600 node_modules/mode',
    'node_modules/times': 'touch -c -d @1000 node_modules/times',
    'node_modules/truncate': `python3 -c 'import os; os.truncate("node_modules/truncate", 1)'`,
    'node_modules/moved': 'mv node_modules/moved moved; ln moved linked; echo job >linked',
    'node_modules/descriptor': 'exec 3<node_modules/descriptor; rm node_modules/descriptor; echo job >/dev/fd/3',
    'other/directory': 'echo job >other/directory',
  };
  const cacheDirectory = join(home, PNPM_STORE, 'v11/files', daemon.backend);
  const getCachePath = (path) => join(cacheDirectory, path);
  writeFiles(cacheDirectory, Object.fromEntries(Object.keys(scriptsByPath).map((path) => [path, 'host\n'])));
  for (const directory of ['node_modules', 'other']) mkdirSync(join(workspace, directory));
  for (const path of Object.keys(scriptsByPath)) linkSync(getCachePath(path), join(workspace, path));
  linkSync(join(workspace, 'pair/a'), join(workspace, 'pair/b'));

  await runShell(workspace, `echo job >>pair/a; ${Object.values(scriptsByPath).join('; ')}`);
  for (const path of Object.keys(scriptsByPath))
    t.strictSame([readText(getCachePath(path)), statSync(getCachePath(path)).mode & 0o777], ['host\n', 0o644], path);
  t.not(statSync(getCachePath('node_modules/times')).mtimeMs, 1_000_000);
  t.equal(statSync(join(workspace, 'node_modules/times')).mtimeMs, 1_000_000);
  const readScript = 'cat node_modules/append other/directory pair/b; stat -c %a node_modules/mode';
  t.equal(runOnHost(workspace, `${readScript}; cat moved`), 'host\njob\njob\npair\njob\n600\njob\n');
  await daemon.call('workspace.undo', { workspace });
  t.equal(runOnHost(workspace, `${readScript}; cat node_modules/moved`), 'host\nhost\npair\n644\nhost\n');
});

testEachBackend('run links a cached file into the workspace as a copy, and no other file across a store', async (t) => {
  const workspace = createWorkspace({ own: '' });
  const policy = { extends: 'workspace', filesystem: { persist: ['~/.tool'] } };
  const script = `cd ~/.npm; echo 1 >file; chmod 750 file; touch -d @1000 file ~/.tool/file; ln file link; stat -c %h file; cd "$OLDPWD"
    ln ~/.npm/file out; stat -c '%h %a %Y' out; echo 2 >>~/.npm/file; cat out; ln ~/.npm/file own
    ln own ~/.npm/own; ln ~/.npm/file ~/scratch; ln ~/.tool/file tool; mv ~/.npm/link moved; stat -c %h moved`;
  const { stdout, stderr, denials, changes } = await runShell(workspace, script, { policy });
  t.equal(stdout, '2\n1 750 1000\n1\n1\n');
  const errors = stderr.match(/[\w -]+$/gm).map((text) => text.trim());
  t.strictSame(errors, ['File exists', ...Array(3).fill('Invalid cross-device link')]);
  t.strictSame([denials, changes.added], [[], ['moved', 'out']]);
});

testEachBackend('run leaves no file when the link of a cached file exceeds limits.disk', async (t) => {
  const workspace = createWorkspace();
  assertSucceeded(t, await runShell(workspace, 'head -c 3M /dev/urandom >~/.npm/large'));
  const { stdout, stderr } = await runShell(workspace, 'ln ~/.npm/large out; ls', { limits: { disk: '2MB' } });
  t.equal(stdout, '');
  t.match(stderr, /No space left on device/);
});

testEachBackend("limits.disk bounds a job's growth of the store", async (t) => {
  const script = 'for index in $(seq 40); do head -c 1M /dev/urandom >~/.npm/$index || exit 1; sleep 0.03; done';
  const workspace = createWorkspace();
  const { exitCode, stderr } = await runShell(workspace, script, { limits: { disk: '4MB' } });
  t.equal(exitCode, 1);
  t.match(stderr, /No space left on device/);
});

testEachBackend("run gives pnpm's store the host's path", async (t) => {
  const script =
    'path=$(sed -n "s/^storeDir: //p" ~/.config/pnpm/config.yaml); echo $path; cat $path/v11/files/00/existing';
  t.equal((await runShell(createWorkspace(), script)).stdout, `${join(home, PNPM_STORE)}\nexisting\n`);
});

testEachBackend("run finds the host's cache where a setting or a variable has moved it", async (t) => {
  const directory = writeFiles(join(daemon.directory, 'moved'), {
    'npm/_cacache/content-v2/entry': 'npm\n',
    'go/pkg/mod/cache/download/entry': 'go\n',
    npmrc: `cache=${daemon.directory}/moved/npm\n`,
  });
  const caller = {
    path: SYSTEM_PATH,
    env: { npm_config_userconfig: `${directory}/npmrc`, GOPATH: `${directory}/go:/other` },
  };
  const script = `cat ~/${NPM_CONTENT}/entry "$GOMODCACHE/cache/download/entry"`;
  t.equal((await runShell(createWorkspace(), script, { caller })).stdout, 'npm\ngo\n');
});
