import { spawn } from 'node:child_process';
import { resolve } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { DAEMON_SCRIPT } from '../common/installation.ts';
import { DaemonError } from './daemon-error.ts';
import { dialDaemon, type Handshake } from './dial.ts';

const START_TIMEOUT_MS = 30_000;
const POLL_INTERVAL_MS = 10;
/** A daemon exits 0 if another one owns the socket. The socket's owner may be shutting down, so respawn after this delay. */
const RESPAWN_DELAY_MS = 1000;

function createDaemonEnvironment(): NodeJS.ProcessEnv {
  const env: NodeJS.ProcessEnv = { ...process.env, NODE_OPTIONS: undefined };
  // The daemon's working directory is "/", so relative paths are resolved here.
  for (const name of ['CORDON_STATE_DIR', 'CORDON_CONFIG', 'XDG_STATE_HOME', 'XDG_CONFIG_HOME']) {
    if (env[name]) env[name] = resolve(env[name]);
  }
  return env;
}

/** Spawns Node with `args` and polls `socketPath`. Returns undefined at `deadline`, or when a respawn is due. */
async function spawnDaemon(socketPath: string, args: string[], deadline: number): Promise<Handshake | undefined> {
  const daemon = spawn(process.execPath, args, {
    detached: true,
    cwd: '/',
    env: createDaemonEnvironment(),
    stdio: ['ignore', 'ignore', 'pipe'],
  });
  const state = { stderr: '', errorMessage: '', deadline };
  daemon.stderr.setEncoding('utf8').on('data', (text: string) => (state.stderr += text));
  daemon.on('error', (error) => (state.stderr = error.message));
  daemon.on('close', (exitCode, signal) => {
    if (exitCode === 0) state.deadline = Math.min(deadline, performance.now() + RESPAWN_DELAY_MS);
    else state.errorMessage = state.stderr.trim().replace(/^cordon: /, '') || `exit status ${signal ?? exitCode ?? ''}`;
  });
  try {
    while (performance.now() < state.deadline) {
      await sleep(POLL_INTERVAL_MS);
      const handshake = await dialDaemon(socketPath);
      if (handshake) return handshake;
      if (state.errorMessage)
        throw new DaemonError('START_FAILED', `the daemon could not start: ${state.errorMessage}`);
    }
    return undefined;
  } finally {
    daemon.stderr.destroy();
    daemon.unref();
  }
}

/** Starts a daemon that exits when idle, and connects to it or to one that was started concurrently. */
export async function autostartDaemon(socketPath: string, configPath: string | undefined): Promise<Handshake> {
  const args = [DAEMON_SCRIPT, '--idle-exit', '--socket', socketPath, ...(configPath ? ['--config', configPath] : [])];
  const deadline = performance.now() + START_TIMEOUT_MS;
  while (performance.now() < deadline) {
    const handshake = await spawnDaemon(socketPath, args, deadline);
    if (handshake) return handshake;
  }
  throw new DaemonError(
    'START_FAILED',
    `no daemon started listening at ${socketPath} within ${START_TIMEOUT_MS / 1000} seconds. Run "cordon serve" to see the cause.`,
  );
}
