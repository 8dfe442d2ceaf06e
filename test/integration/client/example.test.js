import { join } from 'node:path';
import t from 'tap';
import { createShell } from '../../support/shell.js';

t.test('examples/coding-agent.js stages, discards and applies its edits', async (t) => {
  const { runShell } = createShell(t, { EXAMPLE: join(import.meta.dirname, '../../../examples/coding-agent.js') });
  const { status, stdout, stderr } = await runShell('node "$EXAMPLE" .');
  t.strictSame([status, stderr], [0, '']);
  const formatSource = (greeting) => `export const greet = (name) => \`${greeting}\`;`;
  t.strictSame(
    stdout.split('\n').filter((line) => /^(tests|from|on the host|applied|[-+]export)/.test(line)),
    [
      'tests: fail',
      'tests: fail',
      'from the next command: Hello, sandbox',
      'from the host: Hello, host',
      `-${formatSource('Hello ${name}')}`,
      `+${formatSource('Hello, ${name}')}`,
      'tests: pass',
      'from the next command: Hello, sandbox!',
      'from the host: Hello, host!',
      `on the host: ${formatSource('Hello ${name}')}`,
      'applied: modified greet.mjs',
      `on the host: ${formatSource('Hello, ${name}!')}`,
    ],
  );
  t.equal((await runShell('git status --short')).stdout, ' M greet.mjs\n');
});

t.test('examples/parallel-attempts.js forks three attempts and ends with three branches', async (t) => {
  const { runShell } = createShell(t, { EXAMPLE: join(import.meta.dirname, '../../../examples/parallel-attempts.js') });
  const { status, stdout, stderr } = await runShell('node "$EXAMPLE" .');
  t.strictSame([status, stderr], [0, '']);
  const branches = ['attempt/loop', 'attempt/recursion', 'attempt/reduce'];
  t.strictSame(
    stdout.split('\n', 3),
    branches.map((branch) => `${branch}: tests pass`),
  );
  t.equal((await runShell('git fsck --strict && git status --short --branch && ls')).stdout, '## main\nsum.mjs\n');
  const script = `for branch in ${branches.join(' ')}; do
    git log -1 --format=%s $branch~; git show $branch:sum.mjs | grep -oE 'for|slice|reduce'; done`;
  t.equal((await runShell(script)).stdout, 'Test sum\nfor\nTest sum\nslice\nTest sum\nreduce\n');
});
