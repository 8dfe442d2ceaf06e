import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { MAX_GUEST_LINE_BYTES } from '../../../src/common/guest-messages.ts';
import { MAX_JSON_DEPTH } from '../../../src/common/protocol/wire.ts';
import { evaluateInNewGuest, createSampleTools, startGuest } from './fixtures.js';

const evaluateOneShot = (t, code, options) => evaluateInNewGuest(t, 'python', code, options);
const getDepth = (value) => (Array.isArray(value) ? 1 + getDepth(value[0]) : 0);

await t.test('eval returns the value of the last expression', async (t) => {
  const { evaluateInRepl } = await startGuest(t, 'python');
  for (const [code, expectedValue] of [
    ['1+1', 2],
    ['', null],
    ['x = 1', null],
    ['"é\\ud800"', 'é\ud800'],
    ['{"a": (1, None), 2: True}', { a: [1, null], 2: true }],
    ['if x:\n  "yes"\nelse:\n  "no"', 'yes'],
    ['try:\n  1/0\nexcept Exception:\n  "caught"', 'caught'],
    ['import asyncio\nawait asyncio.sleep(0, 3)', 3],
    ['asyncio.sleep(0, 4)', 4],
    ['asyncio.run(asyncio.sleep(0, 5))', 5],
    [
      '[float("nan"), 2**64, {1}, b"a", {1: 1, "1": 2}]',
      ['nan', '18446744073709551616', '{1}', "b'a'", "{1: 1, '1': 2}"],
    ],
    ['c = [1]; c.append(c); c', [1, '[Circular]']],
    ['callable(input)', true],
  ]) {
    const result = await evaluateInRepl(code);
    t.strictSame([result.value, result.error, result.stderr], [expectedValue, null, ''], code);
  }
  t.strictSame((await evaluateInRepl('input', { input: [0] })).value, [0]);
  t.equal((await evaluateInRepl('callable(input)')).value, true);
  t.equal(getDepth((await evaluateInRepl('d = []\nfor _ in range(999): d = [d]\nd')).value), MAX_JSON_DEPTH);
  t.equal((await evaluateInRepl(`"x" * ${MAX_GUEST_LINE_BYTES - 1000}`)).outcome, 'exited');
  t.match((await evaluateInRepl(`"x" * ${MAX_GUEST_LINE_BYTES - 10}`)).error.message, /limit of 16 MB/);
});

await t.test("eval returns a traceback with the code's lines and no guest frame", async (t) => {
  const { error } = await evaluateOneShot(t, 'async def f():\n  await tools.fail()\n\nawait f()', {
    tools: createSampleTools(),
  });
  t.match(error, { name: 'ToolError', message: 'no such row', stack: /await tools.fail\(\)/ });
  t.strictSame(error.stack.match(/File .*line \d+/g), ['File "<code>", line 4', 'File "<code>", line 2']);
  const syntaxResult = await evaluateOneShot(t, '1\nx = = 2');
  t.strictSame(
    [syntaxResult.error.name, syntaxResult.error.stack.match(/File .*/g)],
    ['SyntaxError', ['File "<code>", line 2']],
  );
});

await t.test('eval supports concurrent tool calls, in any event loop', async (t) => {
  const { evaluateInRepl } = await startGuest(t, 'python', { tools: createSampleTools() });
  const concurrentResult = await evaluateInRepl(
    'import asyncio\nawait asyncio.gather(tools.barrier(q=1), tools.barrier([2]))',
  );
  t.strictSame(concurrentResult.value, [{ q: 1 }, [2]]);
  t.equal((await evaluateInRepl('asyncio.run(tools.echo("new loop"))')).value, 'new loop');
  t.match((await evaluateInRepl('await tools.echo({1})')).error, { name: 'TypeError', message: /JSON only/ });
  t.match(await evaluateOneShot(t, 'tools.echo(1)', { tools: createSampleTools() }), { value: 1, stderr: /^$/ });
});

await t.test('eval provides the same argv, environment, sys.path and exit status as `python3 -c`', async (t) => {
  const code = `import os, sys, local_module, path_module, multiprocessing
def square(n): return n * n
with multiprocessing.get_context("fork").Pool(2) as pool: squares = pool.map(square, [2, 3])
[dict(os.environ), os.umask(0), sys.argv, __name__, squares, "matplotlib" in sys.modules]`;
  const request = { env: { PYTHONPATH: 'lib' }, umask: 0o77 };
  const { value } = await evaluateOneShot(t, code, {
    files: { 'local_module.py': '', 'lib/path_module.py': '' },
    request,
  });
  t.strictSame(value, [{ PYTHONPATH: 'lib' }, 0o77, ['-c'], '__main__', [4, 9], false]);
  t.match(await evaluateOneShot(t, 'import sys; print("output", end=""); sys.exit(3)'), {
    status: 3,
    stdout: 'output',
  });
});

await t.test('eval joins threads, runs exit handlers and flushes open files before it sends `done`', async (t) => {
  const guest = await startGuest(t, 'python');
  const { stdout } = await guest.evaluateCode(`import atexit, threading
files = [open("out", "w")]; files[0].write("flushed")
atexit.register(print, "last", end="")
threading.Timer(0.02, print, ["thread"]).start()`);
  guest.child.kill('SIGKILL');
  t.strictSame([stdout, readFileSync(join(guest.cwd, 'out'), 'utf8')], ['thread\nlast', 'flushed']);
});

await t.test('interrupt stops the call and preserves the variables', async (t) => {
  const { evaluateInRepl, waitForOutput, interruptCall } = await startGuest(t, 'python', {
    tools: createSampleTools(),
  });
  interruptCall();
  await evaluateInRepl('import asyncio, time; counter = 1');
  for (const code of ['while True: pass', 'time.sleep(99)', 'await tools.hang(); counter = 2']) {
    const pendingResult = evaluateInRepl(`await asyncio.sleep(0); print("started")\n${code}`);
    await waitForOutput('started');
    interruptCall();
    t.match(await pendingResult, { outcome: 'interrupted', reusable: true }, code);
    t.match(await evaluateInRepl('await asyncio.sleep(0.01); counter'), { value: 1, stderr: /^$/ });
  }
});
await t.test('SIGINT during the first tool call leaves the REPL usable', async (t) => {
  const { evaluateInRepl } = await startGuest(t, 'python', { tools: createSampleTools() });
  const code = `import os, signal, threading
start_thread = threading.Thread.start
threading.Thread.start = lambda thread: (os.kill(os.getpid(), signal.SIGINT), start_thread(thread))
await tools.hang()`;
  t.match(await evaluateInRepl(code), { outcome: 'interrupted', reusable: true });
  t.equal((await evaluateInRepl('await tools.echo(1)')).value, 1);
});

await t.test('eval returns each open matplotlib figure once, as PNG', async (t) => {
  const guest = await startGuest(t, 'python');
  const request = { env: { HOME: guest.cwd, PATH: '/usr/bin' } };
  const plotCode = 'import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.show()';
  const { images, stderr } = await guest.evaluateInRepl(plotCode, request);
  t.strictSame(
    images.map(({ mimeType, data }) => [mimeType, Buffer.from(data, 'base64').toString('latin1', 1, 4)]),
    [['image/png', 'PNG']],
  );
  t.notMatch(stderr, /Warning/);
  t.strictSame((await guest.evaluateInRepl('1', request)).images, []);
  const exitResult = await guest.evaluateCode(`${plotCode}\nraise SystemExit(2)`, request);
  t.match(exitResult, { exitCode: 2, reusable: false, images: { length: 1 } });
});
