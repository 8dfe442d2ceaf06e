import { basename, dirname, join, resolve } from 'node:path';
import { Minimatch } from 'minimatch';
import { FsDependencyTracker, type ResolvedPath } from '../os/fs-dependency-tracker.ts';
import { isWithin } from '../os/paths.ts';
import { BASELINE } from './baselines.ts';
import type { GrantSet } from './grant-set.ts';
import { hasUntrustedLink, isJobWritable, type PathTrust } from './path-trust.ts';
import { findCoveringGrant, type Plan, type ReservedPath } from './plan.ts';
import { containsSystemFiles, isInSystemDirectory } from './system-grants.ts';

interface ToolchainSearch extends PathTrust {
  readonly searchPath: string;
  readonly home: string;
}

const { programs } = BASELINE.toolchains;
const toolchains = BASELINE.toolchains.toolchains.map((toolchain) => ({
  ...toolchain,
  glob: new Minimatch(toolchain.directory, { dot: true }),
}));
const MAX_PATH_DIRECTORIES = 256;
export const MAX_DIRECTORY_NAMES = 16_384;

export const isExecutable = ({ stats }: ResolvedPath): boolean => !!stats?.isFile() && (stats.mode & 0o111) !== 0;

/** Returns the absolute entries of `searchPath` that are directories. */
export const listPathDirectories = (
  searchPath: string,
  tracker: FsDependencyTracker,
): { entry: string; directory: ResolvedPath }[] =>
  [...new Set(searchPath.split(':').filter((entry) => entry.startsWith('/')))]
    .slice(0, MAX_PATH_DIRECTORIES)
    .map((entry) => ({ entry, directory: tracker.resolvePath(entry) }))
    .filter(({ directory }) => directory.stats?.isDirectory());

/** Grants the supported toolchains on `searchPath`. Returns their credential files, which must be hidden. */
export function addToolchainGrants(
  search: ToolchainSearch,
  grants: GrantSet,
  tracker: FsDependencyTracker,
): ReservedPath[] {
  const { searchPath, home } = search;
  const credentialFiles: ReservedPath[] = [];
  const grantResults = new Map<string, boolean>();
  let currentGrants: Pick<Plan, 'grants'> | undefined;
  const isGranted = (path: string): boolean => !!findCoveringGrant((currentGrants ??= grants.buildGrants()), path);
  const addGrant = (target: ResolvedPath, rule: string): void => {
    grants.add(target, { access: 'read', source: 'toolchain', rule });
    currentGrants = undefined;
  };

  /** Returns true if `path` exists and is not a symlink. Resolves its parent first, so that a PathWatcher covers it. */
  const isExistingNonSymlink = (path: string): boolean =>
    tracker.statPath(join(tracker.resolvePath(dirname(path)).path, basename(path)))?.isSymbolicLink() === false;

  /** Returns `pattern` if it has no `*` component, and otherwise the existing paths that it matches. */
  const expandWildcards = (pattern: string): string[] => {
    const [, directory, suffix] = /^(.*?)\/\*(\/.*)$/s.exec(pattern) ?? [];
    if (directory === undefined || suffix === undefined) return [pattern];
    const paths = tracker.listNames(directory).flatMap((name) => expandWildcards(join(directory, name) + suffix));
    return paths.filter((path) => tracker.resolvePath(path).stats);
  };

  const grantToolchain = (directory: string, isUserSelected: boolean): boolean => {
    const resolveEntry = (path: string): string =>
      path.startsWith('~/') ? join(home, path.slice(2)) : resolve(directory, path);
    if (dirname(directory) === home || isJobWritable(search, directory)) return false;
    // A job's marker must not expose the other files of its workspace. A policy may let jobs update a tool in ~/.*.
    const isToolDirectory = directory.startsWith(`${home}/.`);
    const toolchain = toolchains.find(({ glob, marker, grant, isProjectLocal }) => {
      const acceptsJobMarker = isProjectLocal || (isToolDirectory && !grant.includes('..'));
      const isMarker = (path: string): boolean =>
        isExistingNonSymlink(path) && (acceptsJobMarker || path === directory || !search.mayBeJobWritten(path));
      return glob.match(directory) && marker.map(resolveEntry).some(isMarker);
    });
    if (!toolchain || (toolchain.isProjectLocal && (!isUserSelected || isGranted(directory)))) return false;
    const rule = `toolchain on PATH: ${toolchain.name}`;
    const listFiles = (): string[] =>
      tracker
        .listNames(directory)
        .map((name) => join(directory, name))
        .filter((path) => !tracker.resolvePath(path).stats?.isDirectory());
    for (const path of toolchain.grant.flatMap((entry) => (entry === './*' ? listFiles() : resolveEntry(entry)))) {
      const resolvedPath = tracker.resolvePath(path);
      const { path: realPath, stats, links } = resolvedPath;
      // Only the user can have created a symlink directly in the home directory.
      if (!links.every((link) => dirname(link.path) === home)) grants.addLinks(stats ? links : []);
      else if (!isWithin(home, realPath) && !containsSystemFiles(realPath)) addGrant(resolvedPath, rule);
    }
    for (const path of toolchain.hide.map(resolveEntry).flatMap(expandWildcards))
      credentialFiles.push({ path, effect: 'hide', reason: `credentials of ${toolchain.name}` });
    return true;
  };

  /** `target` is `directory`, or a program in it. */
  const tryGrantDirectory = (directory: string, target: ResolvedPath): boolean => {
    if (isInSystemDirectory(directory)) return true;
    const isUserSelected = !hasUntrustedLink(search, target);
    const key = `${isUserSelected} ${directory}`;
    return grantResults.getOrInsertComputed(key, () => grantToolchain(directory, isUserSelected));
  };

  const directories = listPathDirectories(searchPath, tracker);
  for (const { directory } of directories)
    if (tryGrantDirectory(directory.path, directory) || isGranted(directory.path)) grants.addLinks(directory.links);

  // A directory can have thousands of symlinks, so only those that leave the grants are dependencies of the plan.
  const scanner = new FsDependencyTracker();
  for (const { entry, directory } of directories) {
    const isUserDirectory = !isInSystemDirectory(directory.path) && !isJobWritable(search, directory.path);
    const isToolchain = isUserDirectory && grantResults.get(`true ${directory.path}`);
    const listLinkNames = (): string[] =>
      tracker.listEntries(directory.path).flatMap((file) => (file.isSymbolicLink() ? file.name : []));
    for (const name of isUserDirectory ? listLinkNames().slice(0, MAX_DIRECTORY_NAMES) : programs) {
      const isRuntime = programs.includes(name);
      if (!(isRuntime ? tracker : scanner).statPath(join(directory.path, name))?.isSymbolicLink()) continue;
      const { path, links } = scanner.resolvePath(join(directory.path, name));
      if (!isRuntime && [path, ...links.map((link) => link.path)].every(isGranted)) continue;
      const target = tracker.resolvePath(join(entry, name));
      const isUserLink = !hasUntrustedLink(search, target);
      if (!isExecutable(target) || !(isUserLink || isRuntime)) continue;
      // A package's program needs the other packages, as it does if npm's symlink to it is on PATH.
      const modulesDirectory = /^.*?\/node_modules(?=\/)/.exec(target.path)?.[0];
      const isInToolchain =
        tryGrantDirectory(dirname(target.path), target) ||
        (!!modulesDirectory && tryGrantDirectory(`${modulesDirectory}/.bin`, target));
      if (isInToolchain || isGranted(target.path)) grants.addLinks(target.links);
      // A symlink in a toolchain is one of its programs, like a file there.
      else if (isUserLink && isToolchain) addGrant(target, `program on PATH: ${name}`);
    }
  }
  return credentialFiles;
}
