/** Keeps the daemon on the build that it started with when the installation is replaced or removed. */
import { accessSync, constants, cpSync, readdirSync, realpathSync, rmSync } from 'node:fs';
import { basename, join } from 'node:path';
import { readFileVersion, GUEST_DIRECTORY, LAUNCHER_PATH, useBuildCopy } from '../common/installation.ts';
import { isMac } from '../common/platform.ts';
import { isWithin } from '../os/paths.ts';
import { loadPty } from '../sandbox/stdio/streams.ts';

export interface PinnedBuild extends Disposable {
  /** False if the launcher or a guest file that jobs use has changed since the daemon started. */
  isIntact(): boolean;
}

/** Copies the launcher and the guests to `directory`. If it is mounted noexec, jobs use the installed files. */
function copyPrograms(directory: string): void {
  const [launcherPath, guestsPath] = [
    join(directory, basename(LAUNCHER_PATH)),
    join(directory, basename(GUEST_DIRECTORY)),
  ];
  cpSync(LAUNCHER_PATH, launcherPath);
  try {
    accessSync(launcherPath, constants.X_OK);
  } catch {
    return;
  }
  cpSync(GUEST_DIRECTORY, guestsPath, { recursive: true, filter: (path) => basename(path) !== '__pycache__' });
  useBuildCopy(launcherPath, guestsPath);
}

/** The caller must hold the lock of `stateDir`. No job can write there, so none can change the copy. */
export function pinBuild(stateDir: string): PinnedBuild {
  const directory = join(realpathSync(stateDir), 'build');
  const removeCopy = (): void => rmSync(directory, { recursive: true, force: true });
  removeCopy();
  // A firejail sandbox has a private /dev, in which it could not find the guests.
  if (!isMac && !isWithin(directory, '/dev')) copyPrograms(directory);
  // If the addon cannot be loaded, each job that requests a terminal reports the error.
  Promise.try(loadPty).catch(() => undefined);
  const guestFiles = readdirSync(GUEST_DIRECTORY, { recursive: true, withFileTypes: true }).filter((entry) =>
    entry.isFile(),
  );
  const paths = [LAUNCHER_PATH, ...guestFiles.map(({ parentPath, name }) => join(parentPath, name))];
  const versions = paths.map(readFileVersion);
  return {
    isIntact: () => paths.every((path, index) => readFileVersion(path) === versions[index]),
    [Symbol.dispose]: removeCopy,
  };
}
