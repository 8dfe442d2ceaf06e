import { spawnSync } from 'node:child_process';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { testCordon } from 'cordon/testing';
import t from 'tap';
import { getAuditDirectory, queryRecords } from '../../../src/audit/readers.ts';
import { CLI_PATH, CHECKOUT_DIRECTORY, waitUntil } from '../../support/daemon.js';
import { startMcpClient } from './mcp-client.js';
import { assertTaskResults, TASK_FILES, DENIED_COMMAND, RUN_COMMAND, SUM_SCRIPT } from './task.js';

const doubleTool = {
  ...{ description: 'Doubles', code: 'input.n * 2', sideEffects: 'none' },
  arguments: { properties: { n: { type: 'number' } }, required: ['n'] },
};
const cordon = await testCordon(t, { files: TASK_FILES, config: { tools: { double: doubleTool } } });
const { workspace, env } = cordon;
const hasHostFile = (name) => existsSync(join(workspace, name));
const startServer = (t, flags = [], options = {}) =>
  startMcpClient(
    t,
    { command: process.execPath, args: [CLI_PATH, 'mcp', '--workspace', workspace, ...flags], env },
    options,
  );
const countOpenSandboxes = async () => (await cordon.client.sandboxes()).filter(({ state }) => state === 'open').length;

t.test('cordon mcp serves the official MCP client', async (t) => {
  const { callTool, tools, client } = await startServer(t);

  t.test('write_file and run_command write and run a file, and return a denial', async (t) => {
    await callTool('write_file', { path: 'sum.sh', content: SUM_SCRIPT });
    const [runResult, deniedResult] = [
      await callTool('run_command', { command: RUN_COMMAND }),
      await callTool('run_command', { command: DENIED_COMMAND }),
    ];
    assertTaskResults(t, workspace, runResult.content[0].text, deniedResult.content[0].text);
    t.match(runResult, { isError: false, structuredContent: { exitCode: 0, stdout: 'sum 42\n' } });
    t.match(deniedResult, {
      isError: true,
      structuredContent: { denials: [{ kind: 'write', target: join(workspace, '.envrc') }] },
    });
  });

  t.test('tool arguments cannot override the policy or the workspace', async (t) => {
    t.match(await callTool('run_command', { command: 'true', workspace: '/srv' }), {
      isError: true,
      content: [{ text: /unknown key/ }],
    });
    t.match((await callTool('run_command', { command: 'true', cwd: '..' })).content[0].text, /FORBIDDEN[^]*outside/);
    t.match((await callTool('read_file', { path: '.env' })).content[0].text, /FORBIDDEN/);
  });

  t.test('tools/list includes annotations and the declared tools', async (t) => {
    t.match(tools.read_file.annotations, { readOnlyHint: true, openWorldHint: false });
    t.match(tools.run_command.annotations, { readOnlyHint: false, destructiveHint: true });
    t.match(tools.double, {
      description: 'Doubles',
      inputSchema: { required: ['n'] },
      annotations: { readOnlyHint: true },
    });
    t.equal((await callTool('double', { n: 21 })).structuredContent.value, 42);
    t.match((await callTool('double', { n: 'x' })).content[0].text, /INVALID_REQUEST/);
  });

  t.test('run_code keeps variables between calls, and returns a figure as an image', async (t) => {
    const runPython = (code) => callTool('run_code', { runtime: 'python', code });
    await runPython('import matplotlib.pyplot as plt; n = 6');
    const { content, structuredContent } = await runPython('plt.figure(figsize=(1, 1)); n * 7');
    t.equal(structuredContent.value, 42);
    t.match(content[1], { type: 'image', mimeType: 'image/png', data: /^iVBORw0KGgo/ });
  });

  t.test("a call's traceparent is recorded in the audit log, and a malformed one is ignored", async (t) => {
    const traceId = 'a'.repeat(32);
    for (const traceparent of [`00-${traceId}-${'b'.repeat(16)}-01`, 'malformed']) {
      const request = { name: 'run_command', arguments: { command: 'true' }, _meta: { traceparent } };
      t.equal((await client.callTool(request)).isError, false);
    }
    const records = await Array.fromAsync(queryRecords(getAuditDirectory(env.CORDON_STATE_DIR), { traceId }));
    t.strictSame(
      records.map(({ type }) => type),
      ['run.start', 'run.end'],
    );
  });

  t.test('run_command sends progress notifications, and cancellation terminates the job', async (t) => {
    const controller = new AbortController();
    const progressReports = [];
    const options = { signal: controller.signal, onprogress: (report) => progressReports.push(report) };
    const pendingCall = callTool('run_command', { command: 'touch started; sleep 600' }, options);
    await waitUntil(() => progressReports.length > 0 && hasHostFile('started'));
    controller.abort();
    await t.rejects(pendingCall);
    await waitUntil(async () => (await cordon.client.status()).jobs.running === 0);
    t.match(progressReports[0], { progress: 1 });
  });
});

t.test('with --staged only the operator can apply changes, and they persist after the server exits', async (t) => {
  const { callTool, tools, client, getStderr } = await startServer(t, ['--staged'], {
    versionNegotiation: { mode: 'auto' },
  });
  t.equal(client.getProtocolEra(), 'modern');
  t.notOk(tools.apply_changes);
  await callTool('run_command', { command: 'echo new | tee retained discarded' });
  await callTool('discard_changes', { paths: ['discarded'] });
  t.strictSame((await callTool('list_changes')).structuredContent.changes, [{ path: 'retained', kind: 'added' }]);
  t.match((await callTool('diff_changes')).content[0].text, '+new');
  await client.close();
  await waitUntil(async () => (await countOpenSandboxes()) === 0);
  t.notOk(hasHostFile('retained'));
  await cordon.client.sandbox(/cordon sandbox diff (\S+)/.exec(getStderr())[1]).apply();
  t.ok(hasHostFile('retained'));
});

t.test('--allow-apply offers apply_changes, and SIGTERM closes the sandbox', async (t) => {
  const { callTool, pid } = await startServer(t, ['--staged', '--allow-apply']);
  await callTool('write_file', { path: 'applied', content: 'x' });
  t.notOk(hasHostFile('applied'));
  t.equal((await callTool('apply_changes')).structuredContent.total, 1);
  t.ok(hasHostFile('applied'));
  process.kill(pid, 'SIGTERM');
  await waitUntil(async () => (await countOpenSandboxes()) === 0);
});

t.test('--declared-only offers only the declared tools and opens no sandbox', async (t) => {
  t.strictSame(Object.keys((await startServer(t, ['--declared-only'])).tools), ['double']);
  t.equal(await countOpenSandboxes(), 0);
});

t.test("a declared tool's progress gives the approval reason until its job starts", async (t) => {
  const wipeTool = { description: 'Wipes', argv: ['sleep', '600'], sideEffects: 'destructive' };
  const approvalCordon = await testCordon(t, { config: { tools: { wipe: wipeTool } } });
  const args = [CLI_PATH, 'mcp', '--declared-only', '--workspace', approvalCordon.workspace];
  const { callTool } = await startMcpClient(t, { command: process.execPath, args, env: approvalCordon.env });
  const controller = new AbortController();
  let latestMessage;
  const pendingCall = callTool(
    'wipe',
    {},
    { signal: controller.signal, onprogress: ({ message }) => (latestMessage = message) },
  );
  t.match(
    await waitUntil(() => latestMessage?.includes(':') && latestMessage),
    /an approver, because the tool "wipe" is destructive$/,
  );
  await approvalCordon.client.approve((await approvalCordon.client.approvals())[0].approval);
  await waitUntil(() => latestMessage.endsWith('elapsed'));
  controller.abort();
  await t.rejects(pendingCall);
});

t.test('an invalid flag fails at startup and prints nothing to stdout', async (t) => {
  const options = { env: { PATH: process.env.PATH, ...env }, cwd: workspace, encoding: 'utf8' };
  const { status, stdout, stderr } = spawnSync(process.execPath, [CLI_PATH, 'mcp', '--policy', 'workspac'], options);
  t.strictSame([status, stdout], [125, '']);
  t.match(stderr, /^cordon: .*Did you mean "workspace"/);
});

t.test("the SDK is not in the CLI's bundle", async (t) => {
  t.notMatch(
    readFileSync(join(CHECKOUT_DIRECTORY, 'dist/bin/cli.cjs'), 'utf8'),
    /node_modules\/(?:@modelcontextprotocol|zod)\//,
  );
});
