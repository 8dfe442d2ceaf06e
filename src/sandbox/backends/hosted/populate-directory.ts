import { chmodSync, mkdirSync, symlinkSync, writeFileSync } from 'node:fs';
import { dirname } from 'node:path';
import { isWithin, toNativePath } from '../../../os/paths.ts';
import { populateSessionHome, type SessionHome } from '../../stores/session-home.ts';
import type { InitialFiles } from './layout.ts';

/** Creates the entries of `initialFiles` that are in `sessionHome`, and returns the others. */
function takeSessionEntries(initialFiles: InitialFiles, sessionHome: SessionHome): InitialFiles {
  const { directories, files, links } = initialFiles;
  populateSessionHome(sessionHome, sessionHome.directory, [
    ...directories.map((path) => ({ kind: 'directory', path }) as const),
    ...links.map((link) => ({ kind: 'symlink', ...link }) as const),
    ...files.map((file) => ({ kind: 'file', ...file, mode: file.isExecutable ? 0o755 : 0o644 }) as const),
  ]);
  const isOutside = ({ path }: { path: string }): boolean => !isWithin(path, sessionHome.directory);
  return {
    directories: directories.filter((path) => isOutside({ path })),
    files: files.filter(isOutside),
    links: links.filter(isOutside),
    modes: initialFiles.modes.filter(isOutside),
  };
}

/** Call before the sandbox's first job. `toDaemonPath` maps a sandbox path to one that the daemon can open. */
export function populateDirectory(
  initialFiles: InitialFiles,
  sessionHome: SessionHome | undefined,
  toDaemonPath = (path: string): string => path,
): void {
  const { directories, files, links, modes } = sessionHome
    ? takeSessionEntries(initialFiles, sessionHome)
    : initialFiles;
  const parentDirectories = [...files, ...links].map(({ path }) => dirname(path));
  for (const path of new Set([...directories, ...parentDirectories]))
    mkdirSync(toNativePath(toDaemonPath(path)), { recursive: true, mode: 0o700 });
  // Files are written before symlinks exist, so that no write follows a symlink to a user's file.
  for (const { path, content, isExecutable } of files)
    writeFileSync(toNativePath(toDaemonPath(path)), content, { mode: isExecutable ? 0o777 : 0o666 });
  for (const { path, target } of links)
    if (!files.some((file) => `${file.path}/`.startsWith(`${path}/`)))
      symlinkSync(toNativePath(target), toNativePath(toDaemonPath(path)));
  for (const { path, mode } of modes) chmodSync(toNativePath(toDaemonPath(path)), mode);
}
