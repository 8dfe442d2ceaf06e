import type { DaemonPaths } from '../../common/daemon-paths.ts';
import { getDaemonCodePaths } from '../../policy/installation-code.ts';
import type { ReservedPath } from '../../policy/plan.ts';
import type { Config } from './schema.ts';
import { getPolicyDirectory } from './settings.ts';

export function getReservedPaths(daemonPaths: DaemonPaths, { vault, backends, sharedSocket }: Config): ReservedPath[] {
  const { socket, stateDir, configFile } = daemonPaths;
  const backendPaths = [backends.bubblewrap.path, backends.firejail.path];
  const reservePaths = (effect: ReservedPath['effect'], reason: string, paths: (string | undefined)[]) =>
    paths.flatMap((path) => (path === undefined ? [] : [{ path, effect, reason }]));
  return [
    ...reservePaths('hide', "the daemon's socket", [socket, sharedSocket?.path]),
    ...reservePaths('hide', "the daemon's state", [stateDir, vault.keyFile]),
    ...reservePaths('hide', "the daemon's configuration", [configFile, getPolicyDirectory(configFile)]),
    ...reservePaths('protect', "the daemon's own code", [...getDaemonCodePaths(), ...backendPaths]),
  ];
}
