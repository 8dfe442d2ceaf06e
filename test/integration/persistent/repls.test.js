import { connect } from 'cordon';
import t from 'tap';
import { startDaemon } from '../../support/daemon.js';

const daemon = await startDaemon(t);
const cordon = await connect({ socket: daemon.socket, autostart: false });
const openSandbox = () => cordon.open({ workspace: daemon.createWorkspace(), caller: { path: daemon.env.PATH } });
const sandbox = await openSandbox();

const JAVASCRIPT_SNIPPETS = {
  definitions: 'let n = 41; const getNext = () => n + 1; console.log("output")',
  throwError: 'n = 50; throw new RangeError("too large")',
  longSleep: 'await tools.notifyStart(); await new Promise((resolve) => setTimeout(resolve, 600000))',
  busyLoop: 'for (;;);',
  tools: 'await Promise.all([tools.addN({ n }), tools.setN({ n: 2 }), tools.throwError().catch(({ name }) => name)])',
};
const SNIPPETS_BY_RUNTIME = {
  isolate: JAVASCRIPT_SNIPPETS,
  node: JAVASCRIPT_SNIPPETS,
  python: {
    definitions: 'import asyncio\nn = 41\ndef getNext(): return n + 1\nprint("output")',
    throwError: 'n = 50\nclass RangeError(Exception): pass\nraise RangeError("too large")',
    longSleep: 'await tools.notifyStart()\nawait asyncio.sleep(600)',
    busyLoop: 'while True: pass',
    tools: `a, b, c = await asyncio.gather(tools.addN(n=n), tools.setN(n=2), tools.throwError(), return_exceptions=True)
[a, b, type(c).__name__]`,
  },
};

/** Starts a job, and resolves when its code has called `tools.notifyStart`. */
async function startJob(options) {
  const { promise, resolve } = Promise.withResolvers();
  const job = sandbox.job({ ...options, tools: { notifyStart: () => resolve() } });
  await Promise.race([promise, job.result]);
  return job;
}

for (const [runtime, code] of Object.entries(SNIPPETS_BY_RUNTIME)) {
  const evaluateCode = (source, options) => sandbox.eval(source, { runtime, ...options });

  t.test(`sandbox.eval (${runtime}) retains variables across calls and errors, separately for each REPL`, async (t) => {
    t.has(await evaluateCode(code.definitions), { outcome: 'exited', value: null, stdout: 'output\n', state: 'kept' });
    t.has(await evaluateCode('getNext() + input', { input: 100 }), { value: 142, stdout: '' });
    t.has(await evaluateCode(code.throwError), {
      outcome: 'threw',
      error: { name: 'RangeError', message: 'too large' },
    });
    t.has(await evaluateCode('('), { outcome: 'threw', error: { name: 'SyntaxError' }, state: 'kept' });
    t.has(await evaluateCode('n'), { value: 50 });
    t.has(await evaluateCode('n', { repl: 'other' }), { outcome: 'threw', state: 'kept' });
    t.has(await evaluateCode('n', { repl: false }), { outcome: 'threw', state: undefined });
  });

  t.test(`sandbox.eval (${runtime}) exposes only the tools of its request, and calls them concurrently`, async (t) => {
    const operandResolvers = Promise.withResolvers();
    const tools = {
      addN: async ({ n }) => n + (await operandResolvers.promise),
      setN: ({ n }) => operandResolvers.resolve(n),
      throwError: () => Promise.reject(new Error('no such row')),
    };
    t.strictSame((await evaluateCode(code.tools, { tools })).value, [52, null, 'ToolError']);
    t.has(await evaluateCode('await tools.setN({})'), { outcome: 'threw' });
  });

  t.test(`sandbox.job (${runtime}) retains variables after SIGINT, cancellation or a timeout`, async (t) => {
    const signalledJob = await startJob({ runtime, code: code.longSleep });
    await signalledJob.signal('SIGINT');
    t.has(await signalledJob.result, { outcome: 'signaled', signal: 'SIGINT', state: 'kept' });
    const cancelledJob = await startJob({ runtime, code: code.longSleep });
    await cancelledJob.cancel();
    t.has(await cancelledJob.result, { outcome: 'cancelled', state: 'kept' });
    t.has(await evaluateCode('n'), { value: 50 });

    t.has(await evaluateCode(code.busyLoop, { limits: { wallTime: 100 } }), { outcome: 'wallTime', state: 'kept' });
    t.has(await evaluateCode('n'), { value: 50 });
  });
}

t.test('sandbox.eval reports state "lost" for a killed REPL, and the next call starts a new REPL', async (t) => {
  const evaluatePython = (code, options) => sandbox.eval(code, { runtime: 'python', repl: 'killed', ...options });
  await evaluatePython('import os, signal, time; n = 1; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])');
  t.has(await evaluatePython('sum(range(10**14))', { limits: { wallTime: 50 } }), {
    outcome: 'wallTime',
    state: 'lost',
  });
  const { value, state } = await evaluatePython('import os; assert "n" not in globals(); [os.getpid(), os.getppid()]');
  const [pid, supervisorPid] = value;
  t.equal(state, 'kept');
  // The supervisor exits after it has reported the guest's exit to the daemon.
  const waitScript = `while [ -e /proc/${pid} ] || [ -e /proc/${supervisorPid} ]; do sleep 0.01; done`;
  await sandbox.run({ shell: `kill -KILL ${pid}; ${waitScript}` });
  t.match(await evaluatePython('1'), { value: 1, notices: [/no variables/] });
});

t.test('sandbox.eval serializes the calls to one REPL, and skips a call that is cancelled while queued', async (t) => {
  const repl = 'queue';
  const releaseResolvers = Promise.withResolvers();
  const startResolvers = Promise.withResolvers();
  const waitForRelease = () => (startResolvers.resolve(), releaseResolvers.promise);
  const firstCall = sandbox.eval('const order = []; await tools.wait(); order.push(1)', {
    repl,
    tools: { wait: waitForRelease },
  });
  await startResolvers.promise;
  const cancelledJob = sandbox.job({ code: 'order.push(2)', repl });
  const thirdCall = sandbox.eval('order.push(3); order', { repl });
  await sandbox.run({ argv: ['true'] });
  await cancelledJob.cancel();
  t.equal((await cancelledJob.result).outcome, 'cancelled');
  releaseResolvers.resolve();
  await firstCall;
  t.strictSame((await thirdCall).value, [1, 3]);
});

t.test('sandbox.eval does not apply the limits of a call after it returns', async (t) => {
  const evaluatePython = (code, options) => sandbox.eval(code, { runtime: 'python', repl: 'limits', ...options });
  const cpuBoundCode = `import os, threading, time
def consume_cpu():
    while not os.path.exists("/tmp/start"): time.sleep(0.01)
    deadline = time.process_time() + 1
    while time.process_time() < deadline: pass
    open("/tmp/done", "w")
threading.Thread(target=consume_cpu).start()`;
  await evaluatePython(cpuBoundCode, { limits: { cpuTime: 400 } });
  await sandbox.run({ shell: 'touch /tmp/start; until [ -e /tmp/done ]; do sleep 0.05; done' });
  t.has(await evaluatePython('consume_cpu.__name__'), { value: 'consume_cpu' });
});

t.test('sandbox.eval reads files that a command wrote, and returns each figure once, as PNG', async (t) => {
  await sandbox.run({ shell: 'echo 1 4 9 >/tmp/points' });
  const plotCode = 'import matplotlib.pyplot as plt\nplt.plot(open("/tmp/points").read().split())\nplt.show()';
  const { images, error } = await sandbox.eval(plotCode, { runtime: 'python' });
  t.equal(error, null);
  t.strictSame(
    images.map(({ mimeType, data }) => [mimeType, Buffer.from(data, 'base64').toString('latin1', 1, 4)]),
    [['image/png', 'PNG']],
  );
  t.equal((await sandbox.eval('1', { runtime: 'python' })).images, undefined);
});
