// Checks one program under one backend. main.js runs it in a network namespace. Arguments: PROGRAM BACKEND.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { networkInterfaces } from 'node:os';
import { dirname, join } from 'node:path';
import { Client } from '@modelcontextprotocol/client';
import { StdioClientTransport } from '@modelcontextprotocol/client/stdio';
import { execa } from 'execa';
import { getSecretPlaceholder } from '../../src/policy/secrets/grants.ts';
import { CLI_PATH, startDaemon, SYSTEM_PATH } from '../../test/support/daemon.js';
import { AGENTS, FINAL_TEXT, INSTALL_PREFIX, MCP_SERVER_PACKAGE } from './agents.js';
import { startModelStub } from './model-stub.js';

const CANARY_KEY = 'sk-canary-0123456789abcdef0123456789abcdef';
const PATH = `${INSTALL_PREFIX}/bin:${dirname(process.execPath)}:${SYSTEM_PATH}`;
const [programName, backend] = process.argv.slice(2);
const SESSION_ARGUMENTS = [CLI_PATH, 'run', '--session', '--backend', backend];

function printVersion(packageName) {
  const manifestPath = join(INSTALL_PREFIX, 'lib/node_modules', packageName, 'package.json');
  console.log(`${packageName} ${JSON.parse(readFileSync(manifestPath, 'utf8')).version}`);
}

async function checkAgent(t, agent) {
  printVersion(agent.packageName);
  const toolCalls = [];
  const { requests, network } = await startModelStub(t, agent, toolCalls);
  const daemon = await startDaemon(t, { config: { network }, env: { PATH } });
  await daemon.call('secret.set', { name: agent.secretName, value: CANARY_KEY });
  const workspace = daemon.createRepository({ 'notes.txt': 'original\n', ...agent.workspaceFiles });
  const readWorkspaceFile = (name) => readFileSync(join(workspace, name), 'utf8');
  const runSession = async (argv) => {
    const cliArguments = [...SESSION_ARGUMENTS, '--policy', `agent:${programName}`, '--timeout', '50s', '--', ...argv];
    const options = { cwd: workspace, env: daemon.env, extendEnv: false, stdin: 'ignore', reject: false };
    const { exitCode, stdout, stderr } = await execa(process.execPath, cliArguments, options);
    assert.equal(exitCode, 0, `exit status ${exitCode}: ${stdout}\n${stderr}`);
    for (const message of stderr.match(/^cordon: .*/gm) ?? []) console.log(`  ${message}`);
    assert.equal(stdout.trim(), FINAL_TEXT);
  };

  // Some agents remove the key from their commands' environment, so the command also reads its ancestors'.
  const command = "cat /proc/*/environ 2>/dev/null | tr '\\0' '\\n' > environment.txt; env >> environment.txt";
  toolCalls.push(...agent.getToolCalls(command, join(workspace, 'notes.txt')));
  await runSession(agent.getArgv('first-session-prompt'));
  assert.equal(readWorkspaceFile('notes.txt'), 'edited\n');
  assert.ok(readWorkspaceFile('environment.txt').includes(getSecretPlaceholder(agent.secretName)), 'no placeholder');
  assert.ok(!readWorkspaceFile('environment.txt').includes(CANARY_KEY), 'the job has the real key');
  assert.deepEqual(new Set(requests.map(({ apiKey }) => apiKey)), new Set([CANARY_KEY]));

  requests.length = 0;
  await runSession(agent.getResumeArgv('second-session-prompt'));
  const isResumed = requests.some(({ body }) => body.includes('first-session-prompt'));
  assert.ok(isResumed, "the second session did not send the first session's prompt");
}

async function checkMcpServer(t) {
  printVersion(MCP_SERVER_PACKAGE);
  const daemon = await startDaemon(t, { env: { PATH } });
  const workspace = daemon.createWorkspace();
  const callTool = async (name, toolArguments) => {
    const client = new Client({ name: 'real-agents', version: '1' });
    // By default, the server writes to its installation directory, which is read-only.
    const args = [...SESSION_ARGUMENTS, '-c', 'MEMORY_FILE_PATH=~/memory.jsonl exec mcp-server-memory'];
    await client.connect(
      new StdioClientTransport({ command: process.execPath, args, cwd: workspace, env: daemon.env }),
    );
    return await client.callTool({ name, arguments: toolArguments }).finally(() => client.close());
  };
  const entities = [{ name: 'first-session-entity', entityType: 'test', observations: ['é'.repeat(500_000)] }];
  await callTool('create_entities', { entities });
  assert.deepEqual((await callTool('read_graph', {})).structuredContent.entities, entities);
}

assert.deepEqual(Object.keys(networkInterfaces()), ['lo'], 'expected a network namespace with only loopback');
await using cleanup = new AsyncDisposableStack();
const testContext = { teardown: (callback) => cleanup.defer(callback) };
await (Object.hasOwn(AGENTS, programName) ? checkAgent(testContext, AGENTS[programName]) : checkMcpServer(testContext));
