import t from 'tap';
import { createShell, createSuccessResult } from '../../support/shell.js';

const { runShell, runJson } = createShell(t);

t.test('eval prints a string unquoted, nothing for null, and other values as JSON', async (t) => {
  t.strictSame(await runShell(`cordon eval '"a" + "b"'`), createSuccessResult('ab\n'));
  t.strictSame(await runShell(`cordon eval 'console.log("logged")'`), createSuccessResult('logged\n'));
  t.strictSame(
    await runShell(`cordon eval --input '{"n": 20}' '[input.n + 1, false]'`),
    createSuccessResult('[21,false]\n'),
  );
  t.has(await runJson(`cordon eval --json 'console.log("logged"); 0'`), { value: 0, stdout: 'logged\n' });
});

t.test('eval runs node and python in the current directory, and reads code from stdin', async (t) => {
  await runShell('printf content >file');
  t.strictSame(
    await runShell(`echo 'open("file").read()' | cordon eval -r python -`),
    createSuccessResult('content\n'),
  );
  t.strictSame(
    await runShell(`cordon eval -r node '(await import("node:fs")).readFileSync("file", "utf8")'`),
    createSuccessResult('content\n'),
  );
});

t.test('eval exits 1 with the stack on an exception, and 124 on a timeout', async (t) => {
  t.match(await runShell(`cordon eval $'\\nthrow new RangeError("message\\e[2J")'`), {
    status: 1,
    stdout: /^$/,
    stderr: /^RangeError: message\\x1b\[2J\n +at .*:2:/,
  });
  t.match(await runShell(`cordon eval -t 100ms 'for (;;);'`), { status: 124, stderr: /time limit/ });
});
