import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { promisify } from 'node:util';
import { connect } from 'cordon';
import { testCordon } from 'cordon/testing';
import t from 'tap';
import { CHECKOUT_DIRECTORY, SYSTEM_PATH, waitUntil } from '../../support/daemon.js';
import { UNSET_NODE_OPTIONS } from '../../support/shell.js';
import { createTempDirectory } from './scratch.js';

const RUNNERS_PATH = 'test/integration/testing/runners';
const isAlive = (pid) => existsSync(`/proc/${pid}`);
const getNodeSpawnArgs = (args, env) => [
  'env',
  [...UNSET_NODE_OPTIONS, process.execPath, ...args],
  { cwd: CHECKOUT_DIRECTORY, env: { PATH: SYSTEM_PATH, ...env } },
];

t.test('testCordon runs an unmodified policy against stubbed hosts', async (t) => {
  let directory, pid;
  await t.test('run reaches the stubbed hosts, and denials lists the refused requests', async (t) => {
    const { run, requests, denials, options, workspace, client } = await testCordon(t, {
      policy: {
        extends: 'workspace',
        network: { allow: ['api.example.com', '*.example.org'] },
        secrets: { TOKEN: { hosts: ['api.example.com'] } },
      },
      secrets: { TOKEN: 'canary-value' },
      upstream: {
        'api.example.com': ({ body }) => Response.json({ received: body }, { status: 201 }),
        'www.example.org': 'page',
        'denied.example.com': 'unreachable',
      },
    });
    const postResult = await run(`curl -sS -w ' %{http_code}' -H "X-Key: $TOKEN" -d text https://api.example.com/a?b`);
    t.equal(postResult.stdout, '{"received":"text"} 201');
    t.equal((await run('curl -sS http://www.example.org https://www.example.org')).stdout, 'pagepage');
    t.match(requests, [
      { method: 'POST', url: 'https://api.example.com/a?b', headers: { 'x-key': 'canary-value' }, body: 'text' },
      { url: 'http://www.example.org/' },
      { url: 'https://www.example.org/' },
    ]);
    t.strictSame(await denials(), []);

    const secondClient = await connect(options);
    const result = await secondClient.run({
      workspace,
      policy: options.policy,
      shell: 'curl https://denied.example.com',
    });
    t.match(result.denials, [{ kind: 'network' }]);
    t.strictSame(await denials(), result.denials, 'denials includes the jobs of another client');
    t.equal(requests.length, 3);

    await run('mkdir -p inaccessible/child && chmod 0 inaccessible');
    await (await secondClient.open({ workspace, writes: 'staged' })).start({ shell: 'touch staged; sleep 600' });
    [directory, { pid }] = [dirname(workspace), await client.status()];
  });
  t.strictSame([existsSync(directory), isAlive(pid)], [false, false], 'the directory and the daemon are removed');
});

t.test("testCordon allows stubbed hosts by default, and close rethrows a handler's error", async (t) => {
  const failure = new Error('an assertion');
  const { run, close } = await testCordon(undefined, { upstream: { 'example.com': () => Promise.reject(failure) } });
  t.equal((await run('curl -sS example.com')).stdout, 'an assertion');
  await t.rejects(close(), failure);
});

t.test('testCordon rejects invalid options and leaves no files', async (t) => {
  const directory = createTempDirectory(t);
  const originalTmpdir = tmpdir();
  process.env.TMPDIR = directory;
  t.teardown(() => (process.env.TMPDIR = originalTmpdir));
  await t.rejects(testCordon(t, { config: { ceilng: {} } }), /Did you mean "ceiling"/);
  await t.rejects(testCordon(t, { files: { '../out': '' } }), /is outside/);
  await t.rejects(testCordon(t, { upstream: { 'https://example.com': '' } }), /must be a host name/);
  await t.rejects(testCordon({ files: {} }), /t must be a tap/);
  t.strictSame(readdirSync(directory), []);
});

for (const [description, terminateChild] of [
  ['is killed, with its whole process group', (child) => process.kill(-child.pid, 'SIGKILL')],
  ['exits without calling close', (child) => child.stdin.end()],
]) {
  t.test(`testCordon cleans up when the test process ${description}`, async (t) => {
    const directory = createTempDirectory(t);
    const script = `const { client, workspace } = await (await import('cordon/testing')).testCordon();
      await (await client.open({ workspace })).start({ shell: 'sleep 600' });
      console.log(String((await client.status()).pid));
      process.stdin.resume();`;
    const [command, args, options] = getNodeSpawnArgs(['--input-type=module', '-e', script], { TMPDIR: directory });
    const child = spawn(command, args, { ...options, detached: true });
    const pid = Number(await once(child.stdout, 'data'));
    t.strictSame([isAlive(pid), readdirSync(directory).length], [true, 1]);
    terminateChild(child);
    await waitUntil(() => readdirSync(directory).length === 0);
    t.notOk(isAlive(pid));
  });
}

for (const [runner, args] of [
  ['node:test', ['--test', `${RUNNERS_PATH}/node.js`]],
  ['Vitest', ['node_modules/vitest/vitest.mjs', 'run', '--no-cache', '--hookTimeout=120000', '--dir', RUNNERS_PATH]],
]) {
  t.test(`under ${runner}, fixtures run concurrently and are removed when their test ends`, async (t) => {
    const directory = createTempDirectory(t);
    await promisify(execFile)(
      ...getNodeSpawnArgs(args, {
        REPORT_PATH: join(directory, 'report'),
        TMPDIR: directory,
        HOME: createTempDirectory(t),
      }),
    );
    t.equal(readFileSync(join(directory, 'report'), 'utf8'), '[false,false]');
  });
}
