import { execFileSync } from 'node:child_process';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Agent, Runner } from '@openai/agents';
import { Manifest } from '@openai/agents/sandbox';
import { UnixLocalSandboxClient } from '@openai/agents/sandbox/local';
import { cordonTools } from 'cordon/openai-agents';
import { testCordon } from 'cordon/testing';
import t from 'tap';
import { createOpenaiModel } from './models.js';
import { assertTaskResults, assertFailsClosed, TASK_FILES, DENIED_COMMAND, RUN_COMMAND, SUM_SCRIPT } from './task.js';

const cordon = await testCordon(t, { files: { ...TASK_FILES, 'old.txt': 'one\ntwo\n' } });
const { tools, shell, editor, close } = await cordonTools(cordon.options);
const createPatchCall = (operation) => ({ type: 'apply_patch_call', operation });

t.test('cordonTools under Runner writes and runs a file, and returns a denial', async (t) => {
  const model = await createOpenaiModel([
    createPatchCall({ type: 'create_file', path: 'sum.sh', diff: `+${SUM_SCRIPT}` }),
    { type: 'shell_call', action: { commands: [RUN_COMMAND, DENIED_COMMAND] } },
    createPatchCall({ type: 'delete_file', path: '.envrc' }),
  ]);
  const { finalOutput } = await new Runner({ tracingDisabled: true }).run(
    new Agent({ name: 'a', model, tools }),
    'Add',
  );
  const [, { output }, refusal] = model.lastCall.request.input.filter(({ type }) => type.endsWith('_output'));
  t.equal(finalOutput, 'done');
  assertTaskResults(t, cordon.workspace, output[0].stdout, output[1].stdout);
  t.strictSame(
    output.map(({ outcome }) => outcome.exitCode),
    [0, 1],
  );
  t.match(refusal, { status: 'failed', output: /FORBIDDEN[^]*\.envrc/ });
});

t.test("shell.run lets a model lower the operator's limits but not raise them", async (t) => {
  const runCommand = async (command, limits) => (await shell.run({ commands: [command], ...limits })).output[0];
  t.strictSame((await runCommand('sleep 60', { timeoutMs: 50 })).outcome, { type: 'timeout' });
  await using limitedAdapter = await cordonTools({ ...cordon.options, limits: { wallTime: '1s' } });
  for (const timeoutMs of [1e9, 1e15]) {
    const { output } = await limitedAdapter.shell.run({ commands: ['sleep 600'], timeoutMs });
    t.strictSame(output[0].outcome, { type: 'timeout' });
  }
  t.ok((await runCommand('seq 99999', { maxOutputLength: 3000 })).stdout.length <= 3000);
  t.ok((await runCommand('seq 99999', { maxOutputLength: 1e9 })).stdout.length <= 20_000);
});

t.test('updateFile patches and moves a file, and changes nothing if the patch does not apply', async (t) => {
  const updateAndMove = (diff) => editor.updateFile({ path: 'old.txt', diff, moveTo: 'a b/$(new).txt' });
  t.match(await updateAndMove('@@\n-three\n+3\n'), { status: 'failed', output: /does not apply/ });
  t.strictSame(await updateAndMove('@@\n one\n-two\n+2\n'), { status: 'completed' });
  t.equal(readFileSync(join(cordon.workspace, 'a b/$(new).txt'), 'utf8'), 'one\n2\n');
  t.notOk(existsSync(join(cordon.workspace, 'old.txt')));
});

t.test("editor operations give the same status and files as the SDK's local editor", async (t) => {
  const session = await new UnixLocalSandboxClient().create(new Manifest());
  t.teardown(() => session.close());
  const diff = '@@\n-one\n+1\n';
  const operations = [
    ['createFile', { path: 'source', diff: '+new' }],
    ['createFile', { path: 'directory', diff: '+new' }],
    ['createFile', { path: 'nested/new', diff: '+new' }],
    ['updateFile', { path: 'absent', diff }],
    ['updateFile', { path: 'source', diff, moveTo: 'directory' }],
    ['updateFile', { path: 'source', diff, moveTo: 'destination' }],
    ['updateFile', { path: 'same', diff, moveTo: './same' }],
    ['deleteFile', { path: 'directory' }],
    ['deleteFile', { path: 'absent' }],
  ];
  async function applyOperations(target, root) {
    const runScript = (script) => execFileSync('sh', ['-c', script], { cwd: root, encoding: 'utf8' });
    runScript('mkdir directory; echo one >source; echo one >same; echo old >destination');
    const results = [];
    for (const [method, operation] of operations) {
      const { status } = await target[method]({ type: method.replace('File', '_file'), ...operation }).catch(() => ({
        status: 'failed',
      }));
      results.push([
        method,
        status === 'failed',
        runScript('grep -rs "" source same destination directory nested || true'),
      ]);
    }
    return results;
  }
  const expected = await applyOperations(session.createEditor(), session.state.workspaceRootPath);
  t.strictSame(await applyOperations(editor, cordon.workspace), expected);
});

t.test('createFile succeeds once when two sandboxes race, and refuses a guarded path', async (t) => {
  await using secondAdapter = await cordonTools(cordon.options);
  const results = await Promise.all(
    [editor, secondAdapter.editor].map((target, index) => target.createFile({ path: 'raced', diff: `+${index}` })),
  );
  const statuses = results.map(({ status }) => status);
  t.strictSame(statuses.toSorted(), ['completed', 'failed']);
  t.equal(readFileSync(join(cordon.workspace, 'raced'), 'utf8'), String(statuses.indexOf('completed')));
  t.match(await editor.createFile({ path: 'nested/.envrc', diff: '+x' }), { status: 'failed', output: /FORBIDDEN/ });
  t.notOk(existsSync(join(cordon.workspace, 'nested/.envrc')));
});

t.test('cordonTools throws and runs nothing when the daemon is unreachable', async (t) => {
  await close();
  await assertFailsClosed(t, cordon, cordonTools, (adapter, command) => adapter.shell.run({ commands: [command] }));
});
