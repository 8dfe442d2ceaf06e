import { existsSync, readFileSync, statSync } from 'node:fs';
import { dirname, join } from 'node:path';

function findRoot(directory: string): string {
  return existsSync(join(directory, 'package.json')) || directory === '/' ? directory : findRoot(dirname(directory));
}

/** The directory that Cordon is installed in. */
export const INSTALL_DIRECTORY = findRoot(import.meta.dirname);
export const DAEMON_SCRIPT = join(INSTALL_DIRECTORY, 'dist/bundles/daemon/main.js');
export const INSTALLED_LAUNCHER = join(INSTALL_DIRECTORY, 'dist/bin/cordon-launcher');
const INSTALLED_GUEST_DIRECTORY = join(INSTALL_DIRECTORY, 'dist/guest');
export const PROFILE_DIRECTORY = join(INSTALL_DIRECTORY, 'sandbox-profiles');

/** The daemon sets these to its private copies, with `useBuildCopy`, before it creates a sandbox. */
export let [LAUNCHER_PATH, GUEST_DIRECTORY] = [INSTALLED_LAUNCHER, INSTALLED_GUEST_DIRECTORY];

export function useBuildCopy(launcherPath: string, guestDirectory: string): void {
  [LAUNCHER_PATH, GUEST_DIRECTORY] = [launcherPath, guestDirectory];
}

/** Returns a string that changes when the file at `path` is written, replaced or removed. */
export function readFileVersion(path: string): string {
  try {
    const { ino, ctimeMs } = statSync(path);
    return `${ino}:${ctimeMs}`;
  } catch {
    return 'missing';
  }
}

export const getInstalledVersion = (): string =>
  (JSON.parse(readFileSync(join(INSTALL_DIRECTORY, 'package.json'), 'utf8')) as { version: string }).version;

/** Returns an identifier that distinguishes builds of one version. */
export const getInstalledBuild = (): string => String(Math.trunc(statSync(INSTALLED_LAUNCHER).mtimeMs));
