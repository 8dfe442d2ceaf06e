import { dirname, join, resolve } from 'node:path';
import { minimatch } from 'minimatch';
import type { FsDependencyTracker } from '../../../os/fs-dependency-tracker.ts';
import { getAncestors } from '../../../os/paths.ts';
import { expandHome } from '../../git/config.ts';
import { isTrustedContent, isTrustedLocation, type PathTrust } from '../../path-trust.ts';

export interface SettingsHost extends PathTrust {
  readonly home: string;
  readonly workspace: string | undefined;
  /** The caller's PATH. */
  readonly searchPath: string;
  /** The caller's variables that match TOOL_VARIABLES. */
  readonly env: Readonly<Record<string, string | undefined>>;
  /** The names of the variables that the policy's `secrets` give a job. */
  readonly secretNames: readonly string[];
  /** Returns true if a job can already read `path`, which has no symlink. */
  readonly isGranted: (path: string) => boolean;
  readonly tracker: FsDependencyTracker;
}

const MAX_PATH_DIRECTORIES = 256;

export const isTrustedPath = (host: SettingsHost, path: string): boolean =>
  isTrustedLocation(host, host.tracker.resolvePath(path));

export const isTrustedFile = (host: SettingsHost, path: string): boolean =>
  isTrustedContent(host, host.tracker.resolvePath(path));

/** Returns the path of `program` in each PATH directory that has it, except those that a project provides. */
export const findPrograms = (host: SettingsHost, program: string): string[] =>
  [...new Set(host.searchPath.split(':'))]
    .filter((directory) => directory.startsWith('/') && !directory.includes('/node_modules/.bin'))
    .slice(0, MAX_PATH_DIRECTORIES)
    .filter((directory) => isTrustedPath(host, directory))
    .map((directory) => join(directory, program))
    .filter((path) => host.tracker.resolvePath(path).stats?.isFile());

function expandWildcards(host: SettingsHost, pattern: string): string[] {
  const [, directory, glob, suffix = ''] = /^([^*]*)\/([^/]*\*[^/]*)(.*)$/.exec(pattern) ?? [];
  if (directory === undefined || glob === undefined) return [pattern];
  const names = isTrustedPath(host, directory) ? host.tracker.listNames(directory) : [];
  return names
    .filter((name) => minimatch(name, glob) && !name.includes('*'))
    .sort()
    .flatMap((name) => expandWildcards(host, `${directory}/${name}${suffix}`));
}

/** Expands a path of tools.yaml to absolute paths, which may not exist. `getValue` returns the value of a `${name}`. */
export function expandPath(
  host: SettingsHost,
  template: string,
  getValue = (name: string) => host.env[name],
): string[] {
  const [, name, fallback, suffix = ''] = /^\$\{(\w+)(?::-([^}]*))?\}(.*)$/.exec(template) ?? [];
  const [, mode, program = '', programSuffix = ''] = /^<(bin|bins|real):([\w.-]+)>(.*)$/.exec(template) ?? [];
  let paths = [template];
  if (name) {
    const value = getValue(name) || fallback;
    paths = value ? (name.endsWith('_DIRS') ? value.split(':') : [value]).map((base) => base + suffix) : [];
  } else if (mode) {
    const resolveProgram = (path: string): string => (mode === 'real' ? host.tracker.resolvePath(path).path : path);
    const programs = findPrograms(host, program).slice(0, mode === 'bins' ? undefined : 1);
    paths = programs
      .filter((path) => mode !== 'real' || isTrustedPath(host, path))
      .map((path) => dirname(resolveProgram(path)) + programSuffix);
  } else if (template.startsWith('<parents>')) {
    const parents = getAncestors(host.workspace ?? '/').filter((directory) => directory !== host.home);
    paths = parents.map((directory) => join(directory, template.slice('<parents>'.length)));
  }
  return paths
    .map((path) => expandHome(path, host.home))
    .filter((path) => path.startsWith('/'))
    .flatMap((path) => (template.includes('*') ? expandWildcards(host, resolve(path)) : resolve(path)));
}
