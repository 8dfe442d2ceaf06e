// Tests `run` with `code` for the isolate, node and python runtimes, in real sandboxes.
import { execFileSync } from 'node:child_process';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { CLI_PATH, startDaemon, waitUntil } from '../../support/daemon.js';
import { createUniqueSleep } from '../../support/workloads.js';

const daemon = await startDaemon(t);
const { run, call, client } = daemon;
const getToolCalls = ({ id }) =>
  client.notifications
    .filter(({ method, params }) => method === 'run.tool' && params.id === id)
    .map(({ params }) => params);

const JS_CODE = {
  value: 'console.log("out"); console.error("err"); const n: number = await input.n; ({ doubled: n * 2 })',
  error: ['const a = 1;\n\nthrow new RangeError("invalid")', 'RangeError', /<code>:3\b/],
  tools: '[await tools.add({ a: 1 }), await tools.add({ a: 2 }).catch((error) => error.name + error.message)]',
  loop: 'for (;;);',
  allocation:
    'const items = []; for (let i = 0; i < 400; i++) items.push(new Array(131072).fill(i)); await new Promise((r) => setTimeout(r, 6e4))',
};
const PYTHON_CODE = {
  value: 'import sys; print("out"); print("err", file=sys.stderr); {"doubled": input["n"] * 2}',
  error: ['a = 1\n\nraise ValueError("invalid")', 'ValueError', /"<code>", line 3\b/],
  tools:
    'first = await tools.add(a=1)\ntry: await tools.add(a=2)\nexcept Exception as e: second = type(e).__name__ + str(e)\n[first, second]',
  loop: 'while True: pass',
  allocation: 'import time; data = b"x" * (200 << 20); time.sleep(60)',
};

for (const [runtime, code] of Object.entries({ isolate: JS_CODE, node: JS_CODE, python: PYTHON_CODE })) {
  t.test(`run (${runtime}) returns an error whose stack has the line number in the submitted code`, async (t) => {
    const [source, name, stack] = code.error;
    const result = await run({ runtime, code: source });
    t.match(result, { outcome: 'threw', exitCode: null, error: { name, message: 'invalid', stack } });
  });

  t.test(
    `run (${runtime}): a tool call returns the value of run.toolResult, or throws ToolError for its error`,
    async (t) => {
      const job = run({ runtime, code: code.tools, tools: ['add'] });
      for (const [index, toolResult] of [{ value: 11 }, { error: ': unavailable' }].entries()) {
        const toolCall = await waitUntil(() => getToolCalls(job)[index]);
        t.has(toolCall, { name: 'add', args: { a: index + 1 } });
        await call('run.toolResult', { id: job.id, call: toolCall.call, ...toolResult });
      }
      t.strictSame((await job).value, [11, 'ToolError: unavailable']);
    },
  );

  t.test(`run (${runtime}) enforces limits.wallTime, cpuTime and memory, and the next job succeeds`, async (t) => {
    t.equal((await run({ runtime, code: code.loop, limits: { wallTime: '100ms' } })).outcome, 'wallTime');
    t.equal((await run({ runtime, code: code.loop, limits: { cpuTime: '100ms' } })).outcome, 'cpuTime');
    const limits = { memory: '96MB' };
    t.equal((await run({ runtime, code: code.allocation, limits })).outcome, 'memory');
    const result = await run({ runtime, code: code.value, input: { n: 21 }, limits });
    t.has(result, { outcome: 'exited', exitCode: 0, value: { doubled: 42 }, stdout: 'out\n', stderr: 'err\n' });
  });
}

t.test('run reports V8 heap exhaustion, stack overflow or abort(), and the next job succeeds', async (t) => {
  const limits = { memory: '96MB' };
  t.equal((await run({ code: 'new Array(3e7).fill(0.5).length', limits })).outcome, 'memory');
  t.has(await run({ code: 'const f = () => f() + 1; f()', limits }), {
    outcome: 'threw',
    error: { name: 'RangeError' },
  });
  t.has(await run({ runtime: 'node', code: 'process.abort()' }), { outcome: 'signaled', signal: 'SIGABRT' });
  t.equal((await run({ code: '6 * 7', limits })).value, 42);
});

t.test('run returns the outcome `memory` for a fatal out-of-memory error in an isolate', async (t) => {
  const result = await run({
    code: 'const items = new Map(); for (let i = 0; ; i++) items.set(i, i)',
    limits: { memory: '64MB' },
  });
  // The Map's last rehash allocates so much memory that the watchdog may kill the job first.
  const heapLimitResult = { signal: null, error: { name: 'RangeError', message: /limit of 64 MB/ } };
  t.match(result, { outcome: 'memory', ...(result.signal !== 'SIGKILL' && heapLimitResult) });
});

t.test('run does not count the memory of an earlier isolate job against limits.memory', async (t) => {
  const createAllocatingCode = (itemCount, allocation) =>
    `const items = Array.from({ length: ${itemCount} }, () => ${allocation}.fill(1)); await new Promise((r) => setTimeout(r, 400)); 1`;
  for (const code of [createAllocatingCode(3900, 'new Uint8Array(60000)'), createAllocatingCode(290, 'new Array(1e5)')])
    t.has(await run({ code, limits: { memory: '256MB' } }), { outcome: 'exited' });
});

t.test('run calls FinalizationRegistry callbacks in a one-shot isolate', async (t) => {
  const code = `let finalizedCount = 0; const registry = new FinalizationRegistry(() => finalizedCount++);
    for (let i = 0; i < 200; i++) { registry.register({}, new Array(1e5).fill(1)); await new Promise((r) => setTimeout(r)); }
    finalizedCount > 0`;
  t.has(await run({ code, limits: { memory: '64MB' } }), { outcome: 'exited', value: true });
});

t.test('cordon eval throws RangeError for infinite recursion under a 2 MB RLIMIT_STACK', async (t) => {
  const smallStackDaemon = await startDaemon(t);
  await smallStackDaemon.stop();
  const script =
    'ulimit -s 2048; "$0" "$1" eval "const f = () => f(); try { f() } catch ({ name }) { name }"; "$0" "$1" stop';
  const argv = ['-u', 'NODE_OPTIONS', 'bash', '-c', script, process.execPath, CLI_PATH];
  t.match(execFileSync('env', argv, { env: smallStackDaemon.env, encoding: 'utf8' }), /RangeError/);
});

t.test('run does not expose the globals, timers, env, input or tools of an earlier isolate job', async (t) => {
  const code = 'globalThis.leaked = Object.prototype.injected = 1; setTimeout(() => console.log("late"), 5); throw 1';
  t.equal((await run({ code, env: { NOTE: 'first' }, input: 'first', tools: ['first'] })).outcome, 'threw');
  const nextCode =
    'await new Promise((r) => setTimeout(r, 30)); [globalThis.leaked, {}.injected, env.NOTE, input, tools.first]';
  t.has(await run({ code: nextCode }), { value: [null, null, null, null, null], stdout: '' });
  t.strictSame((await run({ code: '[typeof process, typeof require]' })).value, ['undefined', 'undefined']);
});

t.test('run limits tool calls to 64 concurrent and 10,000 in total', async (t) => {
  const job = run({ code: 'await Promise.all(Array.from({ length: 100 }, () => tools.wait(0)))', tools: ['wait'] });
  await waitUntil(() => getToolCalls(job).length >= 64);
  await call('run.toolResult', { id: job.id, call: 1 });
  await call('run.cancel', { id: job.id });
  t.equal((await job).outcome, 'cancelled');
  t.ok(getToolCalls(job).length <= 65);

  const code = 'await Promise.all(Array.from({ length: 10001 }, () => tools.wait(0)))';
  t.match(await run({ runtime: 'node', code, tools: ['wait'] }), {
    outcome: 'threw',
    error: { message: /at most 10000/ },
  });
});

t.test('run (node) imports workspace packages, compiles TypeScript, and writes workspace files', async (t) => {
  const workspace = daemon.createWorkspace({
    'node_modules/cjs/index.js': 'module.exports = "required"',
    'node_modules/esm/package.json': '{ "type": "module", "exports": "./main.js" }',
    'node_modules/esm/main.js': 'export default "imported"',
  });
  const code =
    'import text from "esm"; enum Side { Left }; fs.writeFileSync("output", text); [text, require("cjs"), Side.Left]';
  t.strictSame((await run({ runtime: 'node', code, workspace })).value, ['imported', 'required', 0]);
  t.equal(readFileSync(join(workspace, 'output'), 'utf8'), 'imported');
});

t.test('run (node) applies --permission, which node.allow can widen and env cannot', async (t) => {
  const { command, countProcesses } = createUniqueSleep();
  const code = `child_process.spawn("sh", ["-c", "${command}"], { stdio: "ignore" }).unref(); String(child_process.execSync("echo child"))`;
  const policy = { extends: 'workspace', node: { allow: ['childProcess'] } };
  t.equal((await run({ runtime: 'node', code, policy, workspace: daemon.createWorkspace() })).value, 'child\n');
  t.equal(countProcesses(), 0);
  const deniedResult = { outcome: 'threw', error: { message: /restricted/ } };
  t.match(await run({ runtime: 'node', code, env: { NODE_OPTIONS: '--allow-child-process' } }), deniedResult);
  const writeRequest = {
    runtime: 'node',
    code: 'fs.writeFileSync("/usr/output", "")',
    env: { LD_PRELOAD: '/absent/canary.so' },
  };
  t.match(await run(writeRequest), deniedResult);
  const mapsRequest = { ...writeRequest, code: 'fs.readFileSync("/proc/self/maps", "utf8").includes("libresolv")' };
  t.equal(
    (await run({ ...mapsRequest, env: { LD_PRELOAD: 'libresolv.so.2' } })).value,
    false,
    'env.LD_PRELOAD loads no native library',
  );
});

t.test(
  "run (python) executes a workspace sitecustomize.py under the job's limits, and never during pre-warming",
  async (t) => {
    const workspace = daemon.createWorkspace({
      'slow/sitecustomize.py': 'import time; time.sleep(600)',
      'counted/sitecustomize.py': 'open("starts", "a").write("x")',
    });
    const runPython = (directory, limits) =>
      run({ runtime: 'python', code: '6 * 7', workspace, env: { PYTHONPATH: join(workspace, directory) }, limits });
    t.equal((await runPython('counted')).value, 42);
    const slowResult = await runPython('slow', { wallTime: '300ms' });
    t.ok(slowResult.outcome === 'wallTime' && slowResult.usage.wallTime >= 250, 'usage.wallTime includes the startup');
    t.equal(readFileSync(join(workspace, 'starts'), 'utf8'), 'x');
  },
);

t.test('run returns exit code 127 if the interpreter is not on PATH', async (t) => {
  const result = await run({ runtime: 'python', code: '1', env: { PATH: '/absent' } });
  t.match(result, { outcome: 'exited', exitCode: 127, stderr: /python3: command not found/ });
});

t.test('run creates no protected file if the code forges a `done` message and continues', async (t) => {
  const doneMessage = { type: 'done', outcome: 'exited', value: 1, error: null, images: [], reusable: false };
  const line = `${JSON.stringify({ ...doneMessage, cpuTime: 0, peakMemory: 0 })}\n`;
  const code = `const writeEnvrc = () => { try { fs.writeFileSync('.envrc', 'echo injected'); } catch {} };
    if (input.writesFirst) writeEnvrc();
    fs.writeSync(3, input.line);
for (const deadline = performance.now() + input.delayMs; performance.now() < deadline; );
    for (;;) writeEnvrc();`;
  const workspace = daemon.createWorkspace();
  const runForgery = (input) => run({ workspace, runtime: 'node', code, input: { line, delayMs: 0, ...input } });
  t.match(await runForgery({ writesFirst: true }), { value: 1, denials: [{ target: join(workspace, '.envrc') }] });
  for (const delayMs of [0, 0.3, 0.6, 1, 2, 4])
    t.match(await runForgery({ delayMs }), { value: 1, notices: undefined });
  await run({ workspace, runtime: 'node', code: '1' });
  t.strictSame(readdirSync(workspace), []);
});

t.test('run kills a job that writes an invalid message to its control channel', async (t) => {
  const result = await run({
    runtime: 'python',
    code: 'import os, time\nfor fd in range(3, 20):\n  try: os.write(fd, b"invalid\\n")\n  except OSError: pass\ntime.sleep(60)',
  });
  t.match(result, { outcome: 'signaled', notices: [/control channel/] });
});
