import { randomBytes } from 'node:crypto';
import { existsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { createShell, createSuccessResult, waitUntil } from '../../support/shell.js';

const { runShell, runJson, startCli, workspace } = createShell(t);

t.test("run exits with the job's status, or with the status for a signal, limit or refusal", async (t) => {
  t.strictSame(await runShell(`cordon run -c 'echo out; echo err >&2; exit 7'`), {
    status: 7,
    stdout: 'out\n',
    stderr: 'err\n',
  });
  t.strictSame(await runShell(`cordon run -c 'kill -TERM $$'`), { status: 143, stdout: '', stderr: '' });
  t.match(await runShell('cordon run no-such-program'), { status: 127, stderr: /no-such-program/ });
  t.match(await runShell('cordon run -t 100ms sleep 60'), { status: 124, stderr: /time limit/ });
  t.match(await runShell('cordon run -p no-such-policy true'), { status: 125, stderr: /no-such-policy/ });
});

t.test('run --json prints the output or the refusal, with the same exit statuses', async (t) => {
  const { status, stdout, stderr } = await runShell(`echo é | cordon run --json -c 'cat; echo err >&2; exit 3'`);
  t.strictSame([status, stderr], [3, '']);
  t.has(JSON.parse(stdout), { outcome: 'exited', exitCode: 3, stdout: 'é\n', stderr: 'err\n' });
  t.has(await runJson(`cordon run --json --encoding base64 printf '\\377'`), { stdout: '/w==' });
  t.match(await runShell('cordon run --json --cwd / true'), { status: 125, stdout: /^{"error":{.*"code":"FORBIDDEN"/ });
});

t.test('run passes the variables in env.pass and the umask from the calling shell to the job', async (t) => {
  writeFileSync(join(workspace, 'policy.yaml'), 'extends: workspace\nenv: { pass: [PASSED] }\n');
  const script = `umask 027; PASSED=1 UNLISTED=2 cordon run -p policy.yaml -e SET=3 -c 'echo $PASSED,$UNLISTED,$SET $(umask)'`;
  t.strictSame(await runShell(script), createSuccessResult('1,,3 0027\n'));
});

t.test('run copies stdin, stdout and stderr byte for byte, through files and pipes', async (t) => {
  writeFileSync(join(workspace, 'random'), randomBytes(24 * 2 ** 20));
  t.strictSame(await runShell('cordon run cat <random >copy && cmp random copy'), createSuccessResult(''));
  t.strictSame(
    await runShell(`cat random | cordon run -c 'cat >&2' 2>&1 >/dev/null | cmp random`),
    createSuccessResult(''),
  );
});

t.test("run writes a tar archive to stdout that is identical to the host's", async (t) => {
  const script = `mkdir project && cd project && head -c 32M /dev/urandom >data && ln -s data link &&
    cordon run -- tar c --numeric-owner . >../out.tar && tar c --numeric-owner . | cmp ../out.tar`;
  t.strictSame(await runShell(script), createSuccessResult(''));
});

t.test("run connects the job's stdin to /dev/null if the CLI's stdin is /dev/null", async (t) => {
  const command = 'cordon run readlink /proc/self/fd/0';
  t.match(await runShell(`: | ${command}`), { stdout: /^pipe:/ });
  t.strictSame(await runShell(`${command} </dev/null`), createSuccessResult('/dev/null\n'));
});

t.test('run with 2>&1 preserves the order of stdout and stderr writes', async (t) => {
  const { stdout } = await runShell(`cordon run -c 'for n in {1..200}; do echo o$n; echo e$n >&2; done' 2>&1`);
  t.equal(stdout, Array.from({ length: 200 }, (_, n) => `o${n + 1}\ne${n + 1}\n`).join(''));
});

t.test('run prints no error when either end of a pipeline exits early', async (t) => {
  t.strictSame(await runShell('yes | cordon run -- head -1'), createSuccessResult('y\n'));
  t.strictSame(await runShell('cordon run -- yes | head -1; echo ${PIPESTATUS[0]}'), createSuccessResult('y\n141\n'));
});

t.test('run does not block on an idle or closed stdin, and -n leaves stdin unread', async (t) => {
  t.strictSame(await runShell('cordon run echo done'), createSuccessResult('done\n'));
  t.strictSame(await runShell('cordon run cat <&-'), createSuccessResult(''));
  t.strictSame(await runShell('echo unread | { cordon run -n wc -c; cat; }'), createSuccessResult('0\nunread\n'));
});

t.test('run keeps forwarding stdin while stdout is not being read', async (t) => {
  const { child, statusPromise } = startCli('run', '-c', 'head -c 4000000 /dev/zero & wc -c; wait');
  await new Promise((resolve) => child.stdin.end(Buffer.alloc(20_000_000), resolve));
  const output = Buffer.concat(await child.stdout.toArray()).toString();
  t.strictSame([output.length, output.replaceAll('\0', ''), await statusPromise], [4_000_009, '20000000\n', 0]);
});

t.test("run exits 125 when it cannot write the job's output", async (t) => {
  t.match(await runShell('cordon run echo text >/dev/full'), { status: 125, stderr: /cannot write.*ENOSPC/ });
  t.match(await runShell('cordon run yes >/dev/full'), { status: 125, stderr: /cannot write.*ENOSPC/ });
  t.match(await runShell('ulimit -f 1; cordon run head -c 2000 /dev/zero >truncated'), {
    status: 125,
    stderr: /EFBIG/,
  });
});

t.test('run forwards signals to the job', async (t) => {
  for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP', 'SIGQUIT']) {
    const { child, waitForOutput, statusPromise } = startCli(
      'run',
      '-c',
      `trap 'exit 9' ${signal}; echo ready; while :; do sleep 0.02; done`,
    );
    await waitForOutput('ready');
    child.kill(signal);
    t.equal(await statusPromise, 9, signal);
  }
});

t.test('run cancels the job on a second SIGINT if the job traps the first', async (t) => {
  const { child, waitForOutput, statusPromise } = startCli(
    'run',
    '-c',
    `trap 'echo trapped' INT; echo ready; while :; do sleep 0.02; done`,
  );
  await waitForOutput('ready');
  child.kill('SIGINT');
  await waitForOutput('trapped');
  child.kill('SIGINT');
  t.equal(await statusPromise, 130);
});

t.test('SIGTERM terminates run while the reader of stdout is blocked', async (t) => {
  const { child, statusPromise } = startCli('run', '-c', 'head -c 8000000 /dev/zero; touch written; exec yes');
  await waitUntil(() => existsSync(join(workspace, 'written')));
  child.kill('SIGTERM');
  t.equal(await statusPromise, 143);
});

t.test('the daemon cancels the job when run is killed with SIGKILL', async (t) => {
  const { child, waitForOutput } = startCli('run', '-c', 'echo ready; sleep 600');
  await waitForOutput('ready');
  const countRunningJobs = async () => (await runJson('cordon status --json')).jobs.running;
  t.ok(await waitUntil(async () => (await countRunningJobs()) === 1));
  child.kill('SIGKILL');
  await waitUntil(async () => (await countRunningJobs()) === 0);
});
