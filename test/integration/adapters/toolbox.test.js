import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { testCordon } from 'cordon/testing';
import t from 'tap';
import { openToolbox } from '../../../src/client/integrations/toolbox.ts';
import { waitUntil } from '../../support/daemon.js';

const LONG_TEXT = `${'line é\n'.repeat(700)}${'😀'.repeat(900)}`;
const files = {
  ...{ 'long.txt': LONG_TEXT, 'dos.txt': '\ufeffone\r\ntwo\r\n', 'many.txt': 'a b c d d' },
  ...{ 'latin1.txt': Buffer.from('caf\xe9', 'latin1'), binary: Buffer.of(1, 0, 2) },
};
const declaredTool = { description: 'Writes', argv: ['touch', 'created'], policy: 'workspace' };
const cordon = await testCordon(t, { files, config: { tools: { createFile: declaredTool } } });
const readHostFile = (name) => readFileSync(join(cordon.workspace, name));

async function openTestToolbox(t, options) {
  const { session, tools } = await openToolbox({ ...cordon.options, maxLength: 2000, ...options });
  t.teardown(() => session.close());
  const callTool = (name, ...callArgs) => tools.find((tool) => tool.name === name).call(...callArgs);
  return { session, callTool, toolNames: tools.map(({ name }) => name) };
}

t.test('read_file returns pages that fit maxLength and concatenate to the file', async (t) => {
  const { callTool } = await openTestToolbox(t);
  let content = '';
  for (let offset = 0; offset !== undefined;) {
    const { text, data } = await callTool('read_file', { path: 'long.txt', offset });
    t.ok(text.length <= 2000 && text.includes(data.text));
    [content, offset] = [content + data.text, data.next];
  }
  t.equal(content, LONG_TEXT);
  t.match(await callTool('read_file', { path: 'binary' }), { failed: true, text: /is binary/ });
  t.match((await callTool('list_files')).data, { total: 5, entries: [{ name: 'binary', type: 'file', size: 3 }] });
});

t.test('edit_file preserves all other bytes, and concurrent edits are all applied', async (t) => {
  const { callTool } = await openTestToolbox(t);
  const editFile = (path, oldText, newText, shouldReplaceAll) =>
    callTool('edit_file', { path, oldText, newText, all: shouldReplaceAll });
  await editFile('dos.txt', 'one\ntwo', '1\n$&');
  t.equal(readHostFile('dos.txt').toString(), '\ufeff1\r\n$&\r\n');
  t.match(await editFile('latin1.txt', 'caf', 'x'), { failed: true, text: /not UTF-8/ });
  t.strictSame(readHostFile('latin1.txt'), files['latin1.txt']);
  t.match((await editFile('many.txt', 'd', '4')).text, /2 times/);
  t.match((await editFile('many.txt', 'z', '4')).text, /does not contain/);
  await Promise.all([...'abcd'].map((letter, index) => editFile('many.txt', letter, `${index}`, true)));
  t.equal(readHostFile('many.txt').toString(), '0 1 2 3 3');
});

t.test('read_file detects an image by its content, not its extension', async (t) => {
  const { callTool } = await openTestToolbox(t);
  const command = String.raw`echo Not found >failed.png; { printf '\xff\xd8\xff'; seq 2000; } >photo.png`;
  await callTool('run_command', { command });
  const [textReply, imageReply] = await Promise.all(
    ['failed.png', 'photo.png'].map((path) => callTool('read_file', { path })),
  );
  t.strictSame([textReply.data.text, textReply.images], ['Not found\n', undefined]);
  t.strictSame(imageReply.images, [{ mimeType: 'image/jpeg', data: readHostFile('photo.png').toString('base64') }]);
});

t.test("a reply's data has its invisible characters escaped", async (t) => {
  const { callTool } = await openTestToolbox(t);
  const name = 'a\u202e\u{e0041}';
  for (const { data } of [
    await callTool('run_code', { code: `({ '${name}': ['${name}'] })` }),
    await callTool('run_command', { command: `mkdir names; touch names/${name} /usr/${name}` }),
    await callTool('list_files', { path: 'names' }),
  ]) {
    t.match(JSON.stringify(data), String.raw`a\\u202e`);
    t.notMatch(JSON.stringify(data), /\p{Cf}/u);
  }
});

t.test('large output is truncated in both text and data', async (t) => {
  const { callTool } = await openTestToolbox(t);
  for (const reply of [
    await callTool('run_command', { command: 'seq 200000; seq 200000 >&2' }),
    await callTool('run_code', { code: 'Array(50000).fill(7)' }),
  ]) {
    t.ok(reply.text.length <= 2000 && JSON.stringify(reply.data).length < 4000);
    t.equal(reply.data.truncated, true);
  }
});

t.test('the process tools return each part of the output once, and the exit status', async (t) => {
  const { callTool } = await openTestToolbox(t);
  const { data } = await callTool('start_process', {
    command: 'echo ready; read a; echo "got $a" >&2; read; exit 3',
    wait: 60,
  });
  const { process } = data;
  t.match(data, { running: true, stdout: /^ready\n$/ });
  t.match((await callTool('write_process', { process, text: 'it\n', wait: 60 })).data, { stdout: /^got it\n$/ });
  t.match((await callTool('read_process', { process, wait: 0 })).text, /no new output/);
  await callTool('write_process', { process, text: '', end: true, wait: 0 });
  t.match((await callTool('read_process', { process, wait: 60 })).data, { running: false, exitCode: 3 });

  const sleepProcess = (await callTool('start_process', { command: 'sleep 600', wait: 0 })).data.process;
  t.match(await callTool('stop_process', { process: sleepProcess }), { failed: false, data: { signal: 'SIGTERM' } });
  t.match((await callTool('stop_process', { process })).data, { exitCode: 3 }, 'stop_process is idempotent');
  t.match((await callTool('list_processes')).data.processes, [{ running: false }, { command: 'sleep 600' }]);
  t.match(await callTool('read_process', { process: 'none' }), { failed: true, text: /NOT_FOUND/ });
});

t.test('a cancelled start_process kills the process', async (t) => {
  const { session, callTool } = await openTestToolbox(t);
  await t.rejects(callTool('start_process', { command: 'sleep 600', wait: 0 }, { signal: AbortSignal.abort() }));
  const [{ process }] = await session.sandbox.processes();
  t.equal((await session.sandbox.process(process).wait()).result.signal, 'SIGKILL');
  t.match((await callTool('write_process', { process, text: 'late' })).text, /standard input of process \S+ is closed/);
});

t.test('a closed sandbox is replaced, and the refusal names the sandbox with the staged changes', async (t) => {
  const { session, callTool } = await openTestToolbox(t, { writes: 'staged' });
  await callTool('write_file', { path: 'staged.txt', content: 'x' });
  const closedSandbox = session.sandbox;
  await closedSandbox.close();
  const replies = await Promise.all([callTool('run_command', { command: 'true' }), callTool('list_files')]);
  for (const { text } of replies) t.match(text, `remain in sandbox ${closedSandbox.id}`);
  t.equal((await callTool('run_command', { command: 'true' })).failed, false);
  t.strictSame(await closedSandbox.changes(), [{ path: 'staged.txt', kind: 'added' }]);
  await waitUntil(async () => (await cordon.client.sandboxes()).filter(({ state }) => state === 'open').length === 1);
});

t.test('a declared tool with side effects is not offered when writes are staged', async (t) => {
  t.ok((await openTestToolbox(t)).toolNames.includes('createFile'));
  t.notOk((await openTestToolbox(t, { writes: 'staged' })).toolNames.includes('createFile'));
});

t.test('openToolbox rejects invalid options', async (t) => {
  await t.rejects(openTestToolbox(t, { maxLength: 10 }), /at least 2000/);
  await t.rejects(openTestToolbox(t, { allowApply: true }), /requires staged writes/);
  await t.rejects(openTestToolbox(t, { policy: 'workspac' }), { code: 'INVALID_POLICY' });
});

t.test('close does not start a daemon that the operator has stopped', async (t) => {
  Object.assign(process.env, cordon.env);
  const { session } = await openTestToolbox(t, { autostart: true });
  await cordon.client.stop({ now: true });
  await session.close();
  await t.rejects(cordon.client.status(), { code: 'NO_DAEMON' });
});
