// Runs real agent CLIs and a real MCP server as sessions, against a stub model server. These programs contact their
// vendors by default, so each check runs in a network namespace that has only loopback.
// Arguments: names of programs and backends. The default is all of them.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { execa } from 'execa';
import { createNamespace } from '../../test/support/network-namespace.js';
import { AGENTS, INSTALL_PREFIX, MCP_SERVER_PACKAGE } from './agents.js';

const BACKENDS = ['bubblewrap', 'landlock'];
const PROGRAMS = [...Object.keys(AGENTS), 'mcp-server'];

async function installPackages() {
  const packages = [...Object.values(AGENTS).map(({ packageName }) => packageName), MCP_SERVER_PACKAGE];
  const getDirectory = (name) => join(INSTALL_PREFIX, 'lib/node_modules', name);
  if (packages.every((name) => existsSync(getDirectory(name)))) return;
  const npmArguments = ['install', '--global', '--ignore-scripts', '--prefix', INSTALL_PREFIX, ...packages];
  await execa('npm', npmArguments, { stdio: 'inherit' });
  // The package's install script links its native binary.
  await runInNamespace([process.execPath, join(getDirectory(AGENTS['claude-code'].packageName), 'install.cjs')]);
}

async function runInNamespace(argv) {
  await using cleanup = new AsyncDisposableStack();
  const { code, stdout, stderr } = await createNamespace({ teardown: (callback) => cleanup.defer(callback) }).run(argv);
  process.stdout.write(stdout + stderr);
  if (code !== 0) process.exitCode = 1;
  return code === 0;
}

const names = process.argv.slice(2);
const validNames = [...PROGRAMS, ...BACKENDS];
const unknownName = names.find((name) => !validNames.includes(name));
if (unknownName) throw new Error(`Unknown name "${unknownName}". Expected one of: ${validNames.join(', ')}`);
const selectNames = (candidates) =>
  candidates.some((name) => names.includes(name)) ? candidates.filter((name) => names.includes(name)) : candidates;

await installPackages();
for (const program of selectNames(PROGRAMS)) {
  for (const backend of selectNames(BACKENDS)) {
    const hasPassed = await runInNamespace([process.execPath, join(import.meta.dirname, 'check.js'), program, backend]);
    console.log(`${hasPassed ? 'passed' : 'FAILED'}: ${program} under ${backend}`);
  }
}
