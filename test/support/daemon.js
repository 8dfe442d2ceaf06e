// A real daemon with a private home, state directory and socket, and a raw JSON-RPC client.
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdirSync, mkdtempSync, realpathSync, rmSync, writeFileSync } from 'node:fs';
import { connect } from 'node:net';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';

export const CHECKOUT_DIRECTORY = join(import.meta.dirname, '../..');
export const CLI_PATH = join(CHECKOUT_DIRECTORY, 'dist/bin/cordon.cjs');
export const SYSTEM_PATH = '/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin';
export const isRoot = process.getuid() === 0;
/** The multiplier for timeouts on an emulated machine. */
export const TIMEOUT_SCALE = Number(process.env.CORDON_TEST_TIMEOUT_SCALE ?? 1);

/** Polls until `condition` returns a truthy value, and returns it. `description` is a string, or returns one. */
export async function waitUntil(condition, description = String(condition)) {
  for (const deadline = Date.now() + 60_000 * TIMEOUT_SCALE; Date.now() < deadline; await sleep(10 * TIMEOUT_SCALE)) {
    const value = await condition();
    if (value) return value;
  }
  const conditionText = typeof description === 'function' ? await description() : description;
  throw new Error(`timed out after ${60 * TIMEOUT_SCALE} s waiting for ${conditionText}`);
}

export function writeFiles(directory, files) {
  mkdirSync(directory, { recursive: true });
  for (const [path, content] of Object.entries(files)) {
    mkdirSync(dirname(join(directory, path)), { recursive: true });
    writeFileSync(join(directory, path), content);
  }
  return directory;
}

/**
 * Connects to `path`. A refused call rejects with an error whose `code` is `data.code` and whose `rpc` is the JSON-RPC
 * error.
 */
export async function connectClient(path) {
  const socket = connect(path);
  await once(socket, 'connect');
  const pendingRequests = new Map();
  /** Notifications, and responses whose id matches no pending request. */
  const notifications = [];
  let lastRequestId = 0;
  createInterface({ input: socket })
    .on('error', () => undefined)
    .on('line', (line) => {
      const message = JSON.parse(line);
      const { resolve, reject } = pendingRequests.get(message.id) ?? {};
      pendingRequests.delete(message.id);
      if (!resolve) notifications.push(message);
      else if (!message.error) resolve(message.result);
      else
        reject(Object.assign(new Error(message.error.message), { code: message.error.data?.code, rpc: message.error }));
    });
  socket.on('close', () =>
    pendingRequests.forEach(({ reject }) => reject(new Error(`the connection closed: ${path}`))),
  );
  /** The returned promise has the request's `id` as a property. */
  const call = (method, params) => {
    const id = ++lastRequestId;
    socket.write(`${JSON.stringify({ jsonrpc: '2.0', id, method, params })}\n`);
    return Object.assign(new Promise((resolve, reject) => pendingRequests.set(id, { resolve, reject })), { id });
  };
  return { socket, notifications, call, run: (params) => call('run', params) };
}

/**
 * Stops the daemon and removes its directories at teardown. `config` is YAML or an object; `home` maps paths to
 * content. `wrapper` is the argv of a program that executes the daemon's command line.
 */
export async function startDaemon(t, options = {}) {
  const { config, env = {}, home: homeFiles = {}, landlockAbi, cli = CLI_PATH, wrapper = [] } = options;
  const directory = realpathSync(mkdtempSync(join(tmpdir(), 'cordon-')));
  const gitConfigText = '[user]\n\tname = Test User\n\temail = test@example.com\n';
  const home = writeFiles(join(directory, 'home'), { '.gitconfig': gitConfigText, ...homeFiles });
  const [socket, stateDir, configFile] = ['run/cordon.sock', 'state', 'config/config.yaml'].map((name) =>
    join(directory, name),
  );
  writeFiles(dirname(configFile), {
    'config.yaml': typeof config === 'string' ? config : JSON.stringify(config ?? {}),
  });
  const cordonEnv = { CORDON_SOCKET: socket, CORDON_STATE_DIR: stateDir, CORDON_CONFIG: configFile };
  let workspaceCount = 0;

  const daemon = {
    ...{ directory, home, socket, stateDir, configFile, log: '' },
    env: { PATH: SYSTEM_PATH, HOME: home, LANG: 'C.UTF-8', ...cordonEnv, ...env },
    /** Creates a workspace. `files` maps relative paths to content. */
    createWorkspace: (files = {}) => writeFiles(join(directory, `projects/ws${++workspaceCount}`), files),
    /** Creates a git repository with one commit, and runs `setupScript` in it on the host. */
    createRepository(files = {}, setupScript = ':') {
      const workspace = daemon.createWorkspace({ 'a.txt': 'a\n', ...files });
      daemon.runOnHost(workspace, `git init -qb main; git add -A; git commit -qm one; ${setupScript}`);
      return workspace;
    },
    /** Runs `shell` as a job in `workspace`, under the default policy unless `overrides` sets another. */
    runShell: (workspace, shell, overrides) => daemon.run({ workspace, shell, ...overrides }),
    /** Runs `script` outside any sandbox, and returns its stdout. */
    runOnHost: (cwd, script) =>
      execFileSync('bash', ['--norc', '-ec', script], { cwd, env: daemon.env, encoding: 'utf8', stdio: 'pipe' }),
    async start() {
      // The test runner adds NODE_OPTIONS to each child's environment, and `env -u` removes it.
      const nodeCommand = landlockAbi
        ? [`LANDLOCK_ABI=${landlockAbi}`, process.execPath, '--import', join(import.meta.dirname, 'older-landlock.js')]
        : [process.execPath];
      const child = spawn('env', ['-u', 'NODE_OPTIONS', ...wrapper, ...nodeCommand, cli, 'serve'], {
        env: daemon.env,
        stdio: ['ignore', 'ignore', 'pipe'],
      });
      child.stderr.on('data', (text) => (daemon.log += text));
      Object.assign(daemon, { process: child, exitPromise: once(child, 'close') });
      const client = await waitUntil(() => {
        if (child.exitCode !== null)
          throw new Error(`the daemon exited with status ${child.exitCode} during startup: ${daemon.log}`);
        return existsSync(socket) && connectClient(socket).catch(() => undefined);
      });
      Object.assign(daemon, { client, call: client.call, run: client.run });
    },
    async stop(signal = 'SIGTERM') {
      // Signals before disconnecting: otherwise the daemon could cancel the client's jobs before SIGKILL arrives.
      daemon.process.kill(signal);
      daemon.client?.socket.destroy();
      await daemon.exitPromise;
    },
  };
  t.teardown(async () => {
    await daemon.stop();
    execFileSync('chmod', ['-R', 'u+rwX', directory]);
    rmSync(directory, { recursive: true, force: true });
  });
  await daemon.start();
  return daemon;
}
