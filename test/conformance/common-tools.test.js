import { dirname, join } from 'node:path';
import t from 'tap';
import { CANARY, pathExists, assertFailed, readText, assertSucceeded, withFiles } from '../support/assertions.js';
import { TIMEOUT_SCALE, SYSTEM_PATH, writeFiles } from '../support/daemon.js';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t, { env: { TZ: 'America/New_York' } });
const nodeParams = {
  caller: { path: `${dirname(process.execPath)}:${SYSTEM_PATH}` },
  // A copy of conda's Node reads OpenSSL's configuration from the original installation path.
  env: { OPENSSL_CONF: '/dev/null' },
};

testEachBackend('run compiles a C program with cc and executes it', async (t) => {
  const workspace = daemon.createWorkspace({
    'sum.c': '#include <stdio.h>\nint main(void) { printf("%d\\n", 6 * 7); }\n',
  });
  assertSucceeded(t, await daemon.runShell(workspace, 'cc -O1 -o sum sum.c && ./sum'), '42\n');
  t.equal(daemon.runOnHost(workspace, './sum'), '42\n', 'the executable exists on the host');
});

testEachBackend('Python multiprocessing works with each start method, and with a Manager', async (t) => {
  const workspace = daemon.createWorkspace({
    'pool.py': `
import multiprocessing
from multiprocessing import shared_memory
if __name__ == "__main__":
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(method, pool.map(abs, [-1, -2]))
    with multiprocessing.Manager() as manager:
        print(dict(manager.dict(a=1)))
    memory = shared_memory.SharedMemory(create=True, size=8)
    memory.close()
    memory.unlink()
`,
  });
  assertSucceeded(
    t,
    await daemon.runShell(workspace, 'python3 pool.py'),
    "fork [1, 2]\nspawn [1, 2]\nforkserver [1, 2]\n{'a': 1}\n",
  );
});

testEachBackend('npm test starts a server on localhost and fetches from it, with no network access', async (t) => {
  const workspace = daemon.createWorkspace({
    'package.json': JSON.stringify({ type: 'module', scripts: { test: 'node --test --test-reporter=tap' } }),
    'node_modules/greeting/index.js': 'module.exports = "hello";',
    'server.test.js': `
      import { equal } from 'node:assert';
      import { once } from 'node:events';
      import { createServer } from 'node:http';
      import test from 'node:test';
      import greeting from 'greeting';
      test('the server responds', async () => {
        const server = createServer((_, response) => response.end(greeting)).listen(0, '127.0.0.1');
        await once(server, 'listening');
        equal(await (await fetch('http://localhost:' + server.address().port)).text(), 'hello');
        server.close().closeAllConnections();
      });`,
  });
  const result = await daemon.runShell(workspace, 'npm test --no-update-notifier', nodeParams);
  assertSucceeded(t, result);
  t.match(result.stdout, /^# pass 1$/m);
});

testEachBackend('shell commands print the same output as on the host', async (t) => {
  const workspace = daemon.createWorkspace();
  for (const script of [
    'id -un; id -u; id -gn; whoami; getent passwd "$(id -u)" | cut -d: -f1,3,6; stat -c %U .',
    'locale charmap; echo é | wc -m; date -d @0 "+%F %T %Z"; TZ= date -d @0; (unset TZ; date -d @0)',
    '{ echo a >/dev/stdout; echo b >/dev/fd/1; echo c | cat /dev/stdin; cat <(echo d); } | cat',
    'head -c 4 /dev/urandom | wc -c; head -c 2 /dev/zero | od -An; echo >/dev/null; echo 2>/dev/null >/dev/full || echo full',
    'trap "echo caught" USR1; kill -USR1 $$; yes | head -1; echo "${PIPESTATUS[0]}"; grep SigBlk /proc/self/status',
    'hostname; pwd -P; nproc; mkfifo pipe; echo e >pipe & cat pipe; rm pipe; cat <<<f; awk "BEGIN { print 1 }"',
  ]) {
    assertSucceeded(t, await daemon.runShell(workspace, script), daemon.runOnHost(workspace, script), script);
  }
  const result = await daemon.runShell(workspace, 'cat /dev/stdin >/dev/stdout; echo err >/dev/stderr', {
    stdin: 'in',
  });
  t.has(
    result,
    { exitCode: 0, stdout: 'in', stderr: 'err\n', denials: [] },
    'the standard streams can be opened through /dev',
  );
});

testEachBackend("dash's fork() is not interrupted by the exit of another child", async (t) => {
  const script = `for i in $(seq ${Math.ceil(150 / TIMEOUT_SCALE)}); do true | true | true | true | true | true; done; echo done`;
  assertSucceeded(t, await daemon.run({ argv: ['sh', '-c', script] }), 'done\n');
});

testEachBackend('scratch space is writable, and isolated from the host and from other jobs', async (t) => {
  const workspace = daemon.createWorkspace();
  writeFiles(daemon.home, { '.cache/host': CANARY });
  const scratchDirectories = '~/.cache ~/.local/state ${TMPDIR:-/tmp} /dev/shm';
  const writeScript = `mkdir -p ~/.cache ~/.local/state && for d in ${scratchDirectories}; do echo x >$d/marker-7f3a; done`;
  assertSucceeded(
    t,
    await daemon.runShell(workspace, `${writeScript} && echo x >"$(mktemp)" && find ~/.cache -type f -printf '%f\\n'`),
    'marker-7f3a\n',
  );
  t.notOk(
    pathExists(daemon.home, '.local/state/marker-7f3a') ||
      pathExists('/tmp/marker-7f3a') ||
      pathExists('/dev/shm/marker-7f3a'),
    'no file is created on the host',
  );
  const readScript = `for d in ${scratchDirectories}; do cat $d/marker-7f3a 2>/dev/null; done; true`;
  assertSucceeded(t, await daemon.runShell(workspace, readScript), '', 'the next job has none of the files');
});

testEachBackend(
  'filesystem.toolchains grants the toolchains in the home directory, and hides their credentials',
  async (t) => {
    const createScript = (body) => `#!/bin/sh\n${body}\n`;
    const secretPaths = ['.nvm/versions/node/v1/etc/npmrc', '.cargo/credentials.toml', 'conda/.condarc', 'bin/unknown'];
    secretPaths.push('.pyenv/versions/2/pip.conf');
    writeFiles(daemon.home, {
      '.nvm/versions/node/v1/bin/node': createScript('cat "${0%/*}/../lib/name"'),
      '.nvm/versions/node/v1/lib/name': 'nvm\n',
      '.pyenv/shims/python3': createScript('exec ~/.pyenv/versions/"$(cat ~/.pyenv/version)"/bin/python3'),
      '.pyenv/version': '3',
      '.pyenv/versions/3/bin/python3': createScript('echo pyenv'),
      '.cargo/bin/rustup': createScript('exec ~/.rustup/toolchains/stable/bin/"${0##*/}"'),
      '.rustup/toolchains/stable/bin/cargo': createScript('echo rustup'),
      'conda/conda-meta/R.json': '{}',
      'conda/bin/Rscript': createScript('echo conda'),
      ...Object.fromEntries(secretPaths.map((path) => [path, CANARY])),
    });
    daemon.runOnHost(daemon.home, 'ln -sf rustup .cargo/bin/cargo; chmod -R +x .nvm .pyenv .cargo .rustup conda');
    const directories = ['.nvm/versions/node/v1/bin', '.pyenv/shims', '.cargo/bin', 'conda/bin', 'bin'];
    const caller = { path: [...directories.map((directory) => join(daemon.home, directory)), SYSTEM_PATH].join(':') };
    const workspace = daemon.createWorkspace();

    assertSucceeded(
      t,
      await daemon.runShell(workspace, 'node; python3; cargo; Rscript', { caller }),
      'nvm\npyenv\nrustup\nconda\n',
    );
    for (const path of secretPaths)
      assertFailed(t, await daemon.runShell(workspace, `cat ~/${path}`, { caller }), path);
    assertFailed(
      t,
      await daemon.runShell(workspace, 'echo >>~/.cargo/bin/rustup', { caller }),
      'a toolchain is read-only',
    );
    t.equal(
      (await daemon.runShell(workspace, 'Rscript', { caller, ...withFiles({ toolchains: false }) })).exitCode,
      127,
    );
    const ungrantedResult = await daemon.runShell(workspace, 'Rscript', { env: { PATH: caller.path } });
    t.ok(ungrantedResult.exitCode >= 126, 'env.PATH grants no toolchain');
    assertSucceeded(
      t,
      await daemon.runShell(workspace, 'node -p process.version', nodeParams),
      `${process.version}\n`,
      'the host Node runs',
    );
  },
);

testEachBackend('the default hide and protect patterns do not apply to installed packages', async (t) => {
  const files = ['node_modules/a/test/key.pem', 'node_modules/a/.env', 'node_modules/a/.vscode/settings.json'];
  files.push('.env/lib/python3/site-packages/pip/_vendor/certifi/cacert.pem', '.env.example');
  const workspace = daemon.createWorkspace(Object.fromEntries(files.map((path) => [path, 'x'])));
  daemon.runOnHost(workspace, 'git init -q node_modules/b');
  assertSucceeded(t, await daemon.runShell(workspace, `cat ${files.join(' ')} && rm -rf node_modules .env`), 'xxxxx');
  assertSucceeded(
    t,
    await daemon.runShell(workspace, 'mkdir -p node_modules/c/.idea && echo x >node_modules/c/.idea/a'),
  );
  t.equal(readText(workspace, 'node_modules/c/.idea/a'), 'x\n');
});
