/** Resolves the host path of a tool's cache, and configures the tool in a sandbox with that path. */
import { join, resolve } from 'node:path';
import { ignoreError } from '../../common/protocol/refusal.ts';
import type { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { getAncestors } from '../../os/paths.ts';
import { expandHome } from '../git/config.ts';
import type { GeneratedFile, StoredDirectory } from '../plan.ts';
import type { CacheDefinition } from './cache-schema.ts';
import { TOOLS } from './catalog.ts';
import { FORMATS, isTable } from './settings/formats.ts';
import { getToolSetting, type ToolSettings } from './settings/index.ts';

export interface CacheHost {
  readonly home: string;
  readonly uid: number;
  readonly workspace: string | undefined;
  /** The caller's variables that configure tools. */
  readonly env: Readonly<Record<string, string | undefined>>;
  readonly toolSettings: ToolSettings;
  readonly tracker: FsDependencyTracker;
}

/** Expands `$NAME/suffix` or `tool:key`. Returns undefined unless the value is an absolute path. */
function expandRelocation(relocation: string, { env, home, toolSettings }: CacheHost): string | undefined {
  const [source = '', ...components] = relocation.split('/');
  const [toolName = '', key] = source.split(':');
  const value = key === undefined ? env[source.slice(1)] : getToolSetting(toolSettings, toolName, key);
  // GOPATH is a list, and Maven's settings may refer to the home directory.
  const [firstValue] = key === 'gopath' ? (value?.split(':') ?? []) : [value];
  const path = expandHome(firstValue?.replace(/^\$\{(?:user\.home|env\.HOME|HOME)\}/, '~') ?? '', home);
  return path.startsWith('/') ? resolve(join(path, ...components)) : undefined;
}

/**
 * If the workspace is on another file system than `defaultPath`, returns `name` in the workspace's outermost writable
 * directory on that file system, since hard links cannot cross file systems.
 */
function findVolumePath(name: string, defaultPath: string, { workspace, uid, tracker }: CacheHost): string | undefined {
  const getStats = (path: string) => tracker.resolvePath(path).stats;
  const device = workspace && getStats(workspace)?.dev;
  const defaultDevice = getAncestors(defaultPath).values().map(getStats).find(Boolean)?.dev;
  if (!workspace || device === defaultDevice) return undefined;
  const directory = [workspace, ...getAncestors(workspace), '/'].findLast((path) => {
    const stats = getStats(path);
    return stats !== undefined && stats.dev === device && (uid === 0 || stats.uid === uid || (stats.mode & 0o2) !== 0);
  });
  return join(directory ?? workspace, name);
}

export function findHostCachePath(cache: CacheDefinition, defaultPath: string, host: CacheHost): string {
  const findRelocation = (relocations: readonly string[]): string | undefined =>
    relocations.map((relocation) => expandRelocation(relocation, host)).find(Boolean);
  const rootPath = host.uid === 0 && cache.rootPath && host.tracker.resolvePath(cache.rootPath).stats && cache.rootPath;
  const homePath = findRelocation(cache.relocations) ?? (rootPath || defaultPath);
  const isConfigured = findRelocation(cache.relocations.filter((relocation) => !relocation.includes('/')));
  return (!isConfigured && cache.volumeName ? findVolumePath(cache.volumeName, homePath, host) : undefined) ?? homePath;
}

/** Returns `files` with the path of each cache that has `pathSettings`. A project's own setting takes precedence. */
export function addPathSettings(
  files: readonly GeneratedFile[],
  directories: readonly StoredDirectory[],
  home: string,
): GeneratedFile[] {
  const filesByPath = new Map(files.map((file) => [file.path, file]));
  for (const { name, pathSettings } of TOOLS.flatMap(({ caches }) => caches)) {
    const directory = directories.find((candidate) => candidate.name === name && candidate.isAtHostPath);
    if (!directory) continue;
    for (const { file, format, key } of pathSettings) {
      const path = expandHome(file, home);
      // A file that makes the tool fail does not parse, and is left unchanged.
      const table = ignoreError(() => FORMATS[format].parse(filesByPath.get(path)?.content.toString() ?? '') ?? {});
      if (isTable(table))
        filesByPath.set(path, { path, content: FORMATS[format].stringify({ ...table, [key]: directory.path }) });
    }
  }
  return [...filesByPath.values()];
}
