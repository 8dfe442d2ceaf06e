// Three attempts at one task, each in its own fork, delivered as three git branches.
// Run it with: node examples/parallel-attempts.js [EMPTY_DIRECTORY]
import { execFileSync } from 'node:child_process';
import { mkdtempSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { connect } from 'cordon';

const TEST_SOURCE = `import assert from 'node:assert';
import { sum } from './sum.mjs';
assert.equal(sum([1, 2, 3]), 6);
`;
const SUM_BODIES = {
  loop: '{ let total = 0; for (const number of numbers) total += number; return total; }',
  recursion: '(numbers.length === 0 ? 0 : numbers[0] + sum(numbers.slice(1)))',
  reduce: 'numbers.reduce((total, number) => total + number, 0)',
};
const GIT_USER_ARGS = ['-c', 'user.name=Example', '-c', 'user.email=dev@example.com'];

const workspace = resolve(process.argv[2] ?? mkdtempSync(join(tmpdir(), 'cordon-example-')));
const runGit = (...args) => execFileSync('git', [...GIT_USER_ARGS, ...args], { cwd: workspace, encoding: 'utf8' });
const formatSource = (body) => `export const sum = (numbers) => ${body};\n`;

writeFileSync(join(workspace, 'sum.mjs'), formatSource('0'), { flag: 'wx' });
runGit('init', '--quiet', '--initial-branch=main');
runGit('add', 'sum.mjs');
runGit('commit', '--quiet', '--message=Declare sum');

async function runAttempt(parentSandbox, name, body) {
  await using forkedSandbox = await parentSandbox.fork();
  await forkedSandbox.files.write('sum.mjs', formatSource(body));
  const { exitCode } = await forkedSandbox.run({ argv: ['node', 'sum.test.mjs'] });
  const { branch } = await forkedSandbox.apply({ branch: `attempt/${name}` });
  // The branch has the changes, so the stage need not outlive the sandbox.
  await forkedSandbox.discard();
  return `${branch}: tests ${exitCode === 0 ? 'pass' : 'fail'}`;
}

const cordon = await connect();
await using sandbox = await cordon.open({ workspace, writes: 'staged' });

// Every fork starts with the commit that the attempts share.
await sandbox.files.write('sum.test.mjs', TEST_SOURCE);
await sandbox.run({ argv: ['git', 'add', 'sum.test.mjs'] });
await sandbox.run({ argv: ['git', ...GIT_USER_ARGS, 'commit', '--message=Test sum'] });

const reports = await Promise.all(Object.entries(SUM_BODIES).map(([name, body]) => runAttempt(sandbox, name, body)));
await sandbox.discard();
console.log(reports.join('\n'));
console.log(runGit('log', '--graph', '--oneline', '--decorate', '--branches'));
