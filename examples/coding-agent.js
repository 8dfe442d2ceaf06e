// A coding agent's task, with its edits staged for review until the tests pass.
// Run it with: node examples/coding-agent.js [EMPTY_DIRECTORY]
import { execFileSync } from 'node:child_process';
import { mkdtempSync, readFileSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { connect } from 'cordon';

const SERVER_PORT = 3000;
const PROJECT_FILES = {
  'greet.mjs': 'export const greet = (name) => `Hello ${name}`;\n',
  'greet.test.mjs': `import assert from 'node:assert';
import { greet } from './greet.mjs';
assert.equal(greet('world'), 'Hello, world!');
`,
  'server.mjs': `import { createServer } from 'node:http';
import { greet } from './greet.mjs';
createServer((request, response) => response.end(greet(request.url.slice(1))))
  .listen(${SERVER_PORT}, '127.0.0.1', () => console.log('listening'));
`,
};

/** Creates a git repository with a failing test. */
function createRepository(directory) {
  for (const [name, text] of Object.entries(PROJECT_FILES)) writeFileSync(join(directory, name), text, { flag: 'wx' });
  const runGit = (...args) => execFileSync('git', args, { cwd: directory });
  runGit('init', '--quiet', '--initial-branch=main');
  runGit('add', ...Object.keys(PROJECT_FILES));
  runGit('-c', 'user.name=Example', '-c', 'user.email=dev@example.com', 'commit', '--quiet', '--message=Greet');
  return directory;
}

async function runTests(sandbox) {
  const { exitCode } = await sandbox.run({ argv: ['node', '--test'] });
  console.log(`tests: ${exitCode === 0 ? 'pass' : 'fail'}`);
}

async function editGreeting(sandbox, greeting) {
  const source = await sandbox.files.readText('greet.mjs');
  await sandbox.files.write('greet.mjs', source.replace('Hello ${name}', greeting));
}

async function checkServer(sandbox) {
  const server = await sandbox.start({ argv: ['node', 'server.mjs'] });
  for await (const { data } of server.follow()) if (data.includes('listening')) break;

  const curlResult = await sandbox.run({ argv: ['curl', '--silent', `http://127.0.0.1:${SERVER_PORT}/sandbox`] });
  console.log(`from the next command: ${curlResult.stdout}`);

  const { host, hostPort } = await sandbox.expose(SERVER_PORT);
  console.log(`from the host: ${await (await fetch(`http://${host}:${hostPort}/host`)).text()}`);

  await sandbox.unexpose(SERVER_PORT);
  await server.signal('SIGTERM');
  await server.wait();
}

const workspace = createRepository(resolve(process.argv[2] ?? mkdtempSync(join(tmpdir(), 'cordon-example-'))));
const printHostFile = () => console.log(`on the host: ${readFileSync(join(workspace, 'greet.mjs'), 'utf8').trim()}`);

const cordon = await connect();
const policy = { extends: 'workspace', network: { expose: [SERVER_PORT] } };
const sandbox = await cordon.open({ workspace, policy, writes: 'staged' });
try {
  await runTests(sandbox);

  console.log('\nA first attempt');
  await editGreeting(sandbox, 'Hello, ${name}');
  await runTests(sandbox);
  await checkServer(sandbox);
  console.log(await sandbox.diff());
  await sandbox.discard();

  console.log('A second attempt');
  await editGreeting(sandbox, 'Hello, ${name}!');
  await runTests(sandbox);
  await checkServer(sandbox);
  printHostFile();

  for (const { kind, path } of (await sandbox.apply()).applied) console.log(`applied: ${kind} ${path}`);
  printHostFile();
} finally {
  await sandbox.close();
}
