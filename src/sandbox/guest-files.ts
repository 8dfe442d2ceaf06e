import { readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { GUEST_DIRECTORY } from '../common/installation.ts';
import { isMac } from '../common/platform.ts';
import { isWithin } from '../os/paths.ts';
import { SANDBOX_RUNTIME_DIRECTORY } from '../policy/generated-files.ts';
import { isInSystemDirectory } from '../policy/system-grants.ts';

export const SANDBOX_GUESTS_PATH = `${SANDBOX_RUNTIME_DIRECTORY}/guest`;

const isSystemNode = isInSystemDirectory(process.execPath);
export const SANDBOX_NODE_PATH = isSystemNode ? process.execPath : `${SANDBOX_RUNTIME_DIRECTORY}/node/bin/node`;

/** Some builds of Node load shared libraries from ../lib, relative to the executable. */
function findNodeLibraries(): { hostPath: string; sandboxPath: string }[] {
  const libraryDirectory = join(dirname(dirname(process.execPath)), 'lib');
  const loadedLibraries = isMac
    ? (process.report.getReport() as { sharedObjects: string[] }).sharedObjects
    : [...readFileSync('/proc/self/maps', 'utf8').matchAll(/ (\/.*\.so[.\d]*)$/gm)].map(([, path]) => path ?? '');
  return loadedLibraries.some((path) => isWithin(path, libraryDirectory))
    ? [{ hostPath: libraryDirectory, sandboxPath: `${SANDBOX_RUNTIME_DIRECTORY}/node/lib` }]
    : [];
}

/** The files of Cordon's installation that a sandbox needs to run a guest. */
export const GUEST_FILES: readonly { hostPath: string; sandboxPath: string }[] = [
  {
    get hostPath() {
      return GUEST_DIRECTORY;
    },
    sandboxPath: SANDBOX_GUESTS_PATH,
  },
  ...(isSystemNode ? [] : [{ hostPath: process.execPath, sandboxPath: SANDBOX_NODE_PATH }, ...findNodeLibraries()]),
];
