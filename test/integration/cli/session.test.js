import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { createShell, createSuccessResult, waitUntil } from '../../support/shell.js';

const { runShell, startCli, workspace } = createShell(t);
const writePolicy = (name, policy) =>
  writeFileSync(join(workspace, name), JSON.stringify({ extends: 'workspace', ...policy }));

t.test('run names --session at wallTime, and run --session has sessionTime instead', async (t) => {
  writePolicy('short-job.json', { limits: { wallTime: '1ms', sessionTime: '1h' } });
  writePolicy('short-session.json', { limits: { sessionTime: '1ms' } });
  t.match(await runShell('cordon run -p short-job.json sleep 60'), { status: 124, stderr: /cordon run --session/ });
  t.strictSame(await runShell(`cordon run --session -p short-job.json -c 'sleep 0.1; exit 7'`), {
    status: 7,
    stdout: '',
    stderr: '',
  });
  t.match(await runShell('cordon run --session -p short-session.json sleep 60'), {
    status: 124,
    stderr: /sessionTime/,
  });
  t.match(await runShell('cordon run --session --json true'), { status: 125 });
});

t.test('run --session copies streams that exceed limits.output byte for byte, and forwards EOF', async (t) => {
  writePolicy('small-output.json', { limits: { output: '1KB' } });
  writeFileSync(join(workspace, 'random'), randomBytes(2 ** 20));
  const script = 'cat random | cordon run --session -p small-output.json cat | cmp random';
  t.strictSame(await runShell(script), createSuccessResult(''));
});

t.test('run --session forwards every SIGINT, and prints a denial once, on stderr, while the job runs', async (t) => {
  writePolicy('protect.json', { filesystem: { protect: ['protected.txt'] } });
  const script = `trap 'echo interrupt $((++count))' INT; touch protected.txt 2>/dev/null; echo ready
    while ((count < 3)); do sleep 0.05; done; exit 9`;
  const { child, waitForOutput } = startCli('run', '--session', '-p', 'protect.json', '-c', script);
  const closePromise = once(child, 'close');
  let stderr = '';
  child.stderr.on('data', (chunk) => (stderr += chunk));
  await waitForOutput('ready');
  await waitUntil(() => stderr.includes('protected.txt'));
  for (const count of [1, 2, 3]) {
    child.kill('SIGINT');
    await waitForOutput(`interrupt ${count}`);
  }
  t.strictSame(await closePromise, [9, null]);
  t.equal(stderr.match(/write denied/g).length, 1);
});
