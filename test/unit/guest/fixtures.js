// Runs a built guest and acts as the daemon on its control channel, without a sandbox.
import { spawn } from 'node:child_process';
import { EventEmitter, once } from 'node:events';
import { mkdirSync, mkdtempSync, readFileSync, rmSync, openSync, closeSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { createInterface } from 'node:readline';
import { GUEST_DIRECTORY } from '../../../src/common/installation.ts';

const NODE_COMMAND = [process.execPath, '--permission', '--allow-net', `--allow-fs-read=${GUEST_DIRECTORY}`];

const COMMAND_FACTORIES = {
  isolate: () => [
    ...NODE_COMMAND,
    '--no-node-snapshot',
    '--allow-addons',
    '--stack-size=7000',
    join(GUEST_DIRECTORY, 'isolate.cjs'),
    '64',
  ],
  node: (cwd) => [
    ...NODE_COMMAND,
    `--allow-fs-read=${cwd}`,
    `--allow-fs-write=${cwd}`,
    join(GUEST_DIRECTORY, 'node.cjs'),
  ],
  python: () => [process.env.TEST_PYTHON ?? '/usr/bin/python3', join(GUEST_DIRECTORY, 'python.py')],
};

/** Redirects output to files, so that all output written before the `done` message is readable when it arrives. */
export async function startGuest(t, runtime, { files = {}, tools = {}, isStdoutPiped = false } = {}) {
  const tempDirectory = mkdtempSync(join(tmpdir(), 'cordon-guest-'));
  const cwd = join(tempDirectory, 'workspace');
  mkdirSync(cwd);
  for (const [path, text] of Object.entries(files)) {
    mkdirSync(dirname(join(cwd, path)), { recursive: true });
    writeFileSync(join(cwd, path), text);
  }
  const outputFds = ['stdout', 'stderr'].map((name) => openSync(join(tempDirectory, name), 'a'));
  const stdio = ['pipe', isStdoutPiped ? 'pipe' : outputFds[0], outputFds[1], 'pipe'];
  // tap adds its loader to the NODE_OPTIONS of every child process, regardless of the `env` option.
  const child = spawn('/usr/bin/env', ['-i', 'STARTUP_VARIABLE=1', ...COMMAND_FACTORIES[runtime](cwd)], { stdio });
  outputFds.forEach((fd) => closeSync(fd));
  const closePromise = once(child, 'close');
  t.teardown(async () => {
    child.kill('SIGKILL');
    await closePromise;
    rmSync(tempDirectory, { recursive: true });
  });

  const channel = child.stdio[3].on('error', () => {});
  const sendMessage = (message) => channel.write(`${JSON.stringify(message)}\n`);
  const events = new EventEmitter();
  createInterface({ input: channel })
    .on('error', () => {})
    .on('line', (line) => {
      const message = JSON.parse(line);
      events.emit(message.type, message);
    });
  events.on('tool', async ({ call, name, args }) => {
    try {
      sendMessage({ type: 'toolResult', call, value: await tools[name](args) });
    } catch (error) {
      sendMessage({ type: 'toolResult', call, error: error.message });
    }
  });
  const readOutput = (name) => readFileSync(join(tempDirectory, name), 'utf8');
  const waitForMessage = (type) =>
    Promise.race([once(events, type).then(([message]) => message), closePromise.then(([status]) => ({ status }))]);
  if ((await waitForMessage('ready')).type !== 'ready')
    throw new Error(`The ${runtime} guest did not start: ${readOutput('stderr')}`);

  const offsets = { stdout: 0, stderr: 0 };
  function readNewOutput(name) {
    const text = readOutput(name).slice(offsets[name]);
    offsets[name] += text.length;
    return text;
  }
  async function evaluateCode(code, request = {}) {
    const defaults = { input: null, tools: Object.keys(tools), isRepl: false, cwd, env: {}, umask: 0o22 };
    sendMessage({ type: 'eval', code, ...defaults, ...request });
    return { ...(await waitForMessage('done')), stdout: readNewOutput('stdout'), stderr: readNewOutput('stderr') };
  }
  return {
    child,
    cwd,
    closePromise,
    evaluateCode,
    evaluateInRepl: (code, request) => evaluateCode(code, { isRepl: true, ...request }),
    async waitForOutput(text) {
      while (!readOutput('stdout').slice(offsets.stdout).includes(text))
        await new Promise((resolve) => setTimeout(resolve, 5));
    },
    interruptCall() {
      child.kill('SIGINT');
      sendMessage({ type: 'interrupt' });
    },
  };
}

export const evaluateInNewGuest = async (t, runtime, code, { request, ...options } = {}) =>
  (await startGuest(t, runtime, options)).evaluateCode(code, request);

/** Returns mock tools. `barrier` resolves only after two calls are pending concurrently. */
export function createSampleTools() {
  const barrier = Promise.withResolvers();
  let callCount = 0;
  return {
    echo: (args) => args,
    fail: () => Promise.reject(new Error('no such row')),
    hang: () => new Promise(() => {}),
    barrier: (args) => (++callCount === 2 && barrier.resolve(), barrier.promise.then(() => args)),
  };
}
