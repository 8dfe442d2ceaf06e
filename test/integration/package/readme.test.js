// Runs every code block of README.md, as a user would in a project that has Cordon installed.
import { globSync, mkdirSync, readdirSync, readFileSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { testCordon } from 'cordon/testing';
import t from 'tap';
import { CHECKOUT_DIRECTORY, writeFiles } from '../../support/daemon.js';
import { createShell, createSuccessResult } from '../../support/shell.js';
import { startMcpClient } from '../adapters/mcp-client.js';

const readProjectFile = (path) => readFileSync(join(CHECKOUT_DIRECTORY, path), 'utf8');
const untestedBlocks = new Set(
  [...readProjectFile('README.md').matchAll(/^```.*\n([^]*?)^```/gm)].map(([, text]) => text),
);

/** Removes the code block that contains `text` from `untestedBlocks`, and returns it. */
function takeBlock(text) {
  const block = [...untestedBlocks].find((candidate) => candidate.includes(text));
  if (!untestedBlocks.delete(block))
    throw new Error(`README.md has no untested code block that contains ${JSON.stringify(text)}`);
  return block;
}

const { runShell, root, workspace, env } = createShell(t, { CHECKOUT: CHECKOUT_DIRECTORY });
mkdirSync(join(root, 'node_modules/@openai'), { recursive: true });
symlinkSync(CHECKOUT_DIRECTORY, join(root, 'node_modules/cordon'));
for (const name of ['ai', '@openai/agents', 'deepagents'])
  symlinkSync(join(CHECKOUT_DIRECTORY, 'node_modules', name), join(root, 'node_modules', name));

const runProgram = (source, flags = '') => {
  writeFiles(root, { 'program.mjs': source });
  return runShell(`node ${flags} ../program.mjs`);
};

t.test("the README's first commands succeed", async (t) => {
  // Runs one test file: the full suite would include this test.
  const script = takeBlock('scripts/cordon run').replace(
    /^npm test/m,
    '$& -- test/unit/common/protocol/line-splitter.test.js',
  );
  writeFiles(root, { 'first.sh': script });
  const { status, stdout, stderr } = await runShell(
    `cd "$CHECKOUT" && PATH=$PATH:${process.env.PATH} bash -e ${root}/first.sh`,
  );
  t.equal(status, 0, stderr);
  t.match(stdout, /^hello\n42\n[^]*bubblewrap[^]* passed, 0 failed\n$/);
});

t.test("the README's install commands are the ones that scripts/test-install runs", async (t) => {
  const [, program] = /awk -v RS='```' '(.*)' README\.md/.exec(readProjectFile('scripts/test-install'));
  writeFiles(root, { 'install.awk': program });
  const { stdout } = await runShell(`awk -v RS='\`\`\`' -f ../install.awk "$CHECKOUT/README.md"`);
  t.equal(stdout.trim(), takeBlock('npm pack').trim());
});

t.test("the README's client example runs a job and reports a denial", async (t) => {
  await runShell('git init -q');
  t.match(await runProgram(takeBlock("from 'cordon';")), {
    status: 0,
    stdout: /^hello\n[^]*\.git\/config[^]*protectGit/,
  });
});

t.test("the README's policy injects the secret and hides it from the job", async (t) => {
  const file = join(writeFiles(root, { 'policy.yaml': takeBlock('extends:') }), 'policy.yaml');
  const options = { policy: file, secrets: { API_TOKEN: 'canary-value' }, upstream: { 'api.example.com': 'pong' } };
  const { run, requests } = await testCordon(t, options);
  const { stdout } = await run(
    'curl -sS -H "X-Key: $API_TOKEN" https://api.example.com; echo "${API_TOKEN/canary/LEAK}"',
  );
  t.match(stdout, /^pong(?!LEAK)./);
  t.equal(requests[0].headers['x-key'], 'canary-value');
});

t.test("the README's MCP settings start a working server", async (t) => {
  const { mcpServers } = JSON.parse(takeBlock('mcpServers').replace('/path/to/project', workspace));
  const { callTool } = await startMcpClient(t, { ...mcpServers.cordon, env });
  t.equal((await callTool('run_command', { command: 'pwd' })).structuredContent.stdout, `${workspace}\n`);
});

for (const [name, model] of Object.entries({
  ai: "createAiModel([['run_command', { command }]])",
  'openai-agents': "createOpenaiModel([{ type: 'shell_call', action: { commands: [command] } }])",
  deepagents: "createLangchainModel([['execute', { command }]])",
})) {
  t.test(`the README's five-line example for cordon/${name} runs a command`, async (t) => {
    const source = takeBlock(`'cordon/${name}'`);
    const preamble = `import * as models from ${JSON.stringify(join(CHECKOUT_DIRECTORY, 'test/integration/adapters/models.js'))};
      const command = 'touch by-${name}', model = await models.${model};\n`;
    t.equal(source.trim().split('\n').length, 5);
    t.strictSame(await runProgram(preamble + source), createSuccessResult(''));
    t.ok(readdirSync(workspace).includes(`by-${name}`));
  });
}

t.test("the README's cordon/testing example passes", async (t) => {
  t.match(await runProgram(takeBlock('cordon/testing'), '--test-reporter=tap'), { status: 0, stdout: /^# pass 1$/m });
});

t.test('the Python client prints a value, streamed output, a denial and a refusal', async (t) => {
  const examplePath = join(CHECKOUT_DIRECTORY, 'examples/python_client.py');
  const lines = [
    'value: 42',
    `streamed from ${workspace}`,
    `denied: write ${workspace}/note.txt`,
    'refused: FORBIDDEN',
  ];
  t.strictSame(await runShell(`python3 "${examplePath}"`), createSuccessResult(`${lines.join('\n')}\n`));
  t.match((await runShell(`CORDON_SOCKET=absent python3 "${examplePath}"`)).stderr, 'Start one with: cordon serve');
});

t.test('every README block and every example is tested', async (t) => {
  t.strictSame([...untestedBlocks], []);
  const testSources = globSync('test/**/*.test.js', { cwd: CHECKOUT_DIRECTORY }).map(readProjectFile).join();
  t.strictSame(
    readdirSync(join(CHECKOUT_DIRECTORY, 'examples')).filter((name) => !testSources.includes(`examples/${name}`)),
    [],
  );
});
