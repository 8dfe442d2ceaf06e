import { homedir } from 'node:os';
import { join, resolve } from 'node:path';

export interface DaemonPaths {
  readonly socket: string;
  readonly stateDir: string;
  readonly configFile: string;
}

/** Resolves the paths from the CORDON_* variables, else the XDG defaults. An empty variable counts as unset. */
export function resolveDaemonPaths(env = process.env): DaemonPaths {
  const readPathVariable = (name: string): string | undefined => (env[name] ? resolve(env[name]) : undefined);
  const home = readPathVariable('HOME') ?? homedir();
  const stateHome = readPathVariable('XDG_STATE_HOME') ?? join(home, '.local/state');
  const configHome = readPathVariable('XDG_CONFIG_HOME') ?? join(home, '.config');
  const stateDir = readPathVariable('CORDON_STATE_DIR') ?? join(stateHome, 'cordon');
  // One daemon owns a state directory, so a custom state directory also contains the socket.
  const runtimeDir = readPathVariable('CORDON_STATE_DIR') ? undefined : readPathVariable('XDG_RUNTIME_DIR');
  const socketDir = runtimeDir ? join(runtimeDir, 'cordon') : stateDir;
  const socket = readPathVariable('CORDON_SOCKET') ?? join(socketDir, 'cordon.sock');
  const configFile = readPathVariable('CORDON_CONFIG') ?? join(configHome, 'cordon/config.yaml');
  return { stateDir, socket, configFile };
}
