/** Finds the paths that are guarded because a symlink or a git setting on the host refers to them. */
import { isAbsolute, join } from 'node:path';
import type { FsDependencyTracker, ResolvedPath } from '../../os/fs-dependency-tracker.ts';
import { isWithin } from '../../os/paths.ts';
import { BASELINE } from '../../policy/baselines.ts';
import { expandHome, getSettingKey, readConfig, type GitSetting, getSettingValues } from '../../policy/git/config.ts';
import { findGitDirectory, resolvePointerFile, resolveRelativePath } from '../../policy/git/repository.ts';
import { isWritable, type Plan } from '../../policy/plan.ts';
import { GIT_RULE, type Guards } from './guard.ts';

/** `guards` apply at and beneath `path`. If `alias` is set, the guards of that path apply too. */
export interface Reference {
  readonly path: string;
  readonly guards?: Guards;
  readonly alias?: string;
}

/** A larger directory is not searched for symlinks, which bounds a job's startup time. */
const MAX_LISTED_DIRECTORY_BYTES = 256 * 1024;
const MAX_MODULE_DEPTH = 4;

/** Also protects each of `links`, since replacing one would make the path resolve to another file. */
function createReferences({ path, links }: ResolvedPath, guards: Guards): Reference[] {
  const source = guards.protect ?? guards.hide;
  const linkGuards = source && ({ protect: { ...source, mode: 'refuse' } } as const);
  return [{ path, guards }, ...links.map((link) => ({ path: link.path, ...(linkGuards && { guards: linkGuards }) }))];
}

export const findReservedReferences = ({ reserved }: Plan, tracker: FsDependencyTracker): Reference[] =>
  reserved.flatMap(({ path, effect, reason }) => {
    const source = { rule: reason, path, isReserved: true };
    const guards: Guards =
      effect === 'hide' ? { hide: { ...source, mode: 'always' } } : { protect: { ...source, mode: 'refuse' } };
    return createReferences(tracker.resolvePath(path), guards);
  });

/** Gives the guards of `link` to its target and to each intermediate symlink. */
export function findAliasReferences(link: string, tracker: FsDependencyTracker): Reference[] {
  const { path, links } = tracker.resolvePath(link);
  if (links.length === 0) return [];
  return [path, ...links.map((symlink) => symlink.path)].flatMap((target) =>
    isWithin(link, target) ? [] : { path: target, alias: link },
  );
}

/** Follows the symlinks in `directory` whose names are guarded, and those in its guarded subdirectories. */
export function findSymlinkReferences(
  directory: string,
  isGuardedName: (path: string) => boolean,
  tracker: FsDependencyTracker,
  depth = 2,
): Reference[] {
  if (depth === 0 || (tracker.statPath(directory)?.size ?? Infinity) > MAX_LISTED_DIRECTORY_BYTES) return [];
  const paths = tracker.listNames(directory).map((name) => join(directory, name));
  return paths.filter(isGuardedName).flatMap((path) => {
    const stats = tracker.statPath(path);
    if (stats?.isSymbolicLink()) return findAliasReferences(path, tracker);
    return stats?.isDirectory() ? findSymlinkReferences(path, isGuardedName, tracker, depth - 1) : [];
  });
}

/** Returns the tokens of configured commands that may be file paths. */
const getCommandTokens = (settings: readonly GitSetting[]): string[] =>
  settings
    .filter((setting) => BASELINE.git.commandKeys.has(getSettingKey(setting)))
    .flatMap(({ value = '' }) => [value, ...value.split(/[\s!'";&|()]+/)])
    .filter((token) => /^[^-]*[./]/.test(token));

/** The files through which a job could make the host's git run a command in `checkout`. */
export function findGitReferences(plan: Plan, checkout: string, tracker: FsDependencyTracker): Reference[] {
  const { home } = plan.account;
  const references: Reference[] = [];
  const visitedDirectories = new Set<string>();
  const protectPath = (resolvedPath: ResolvedPath): void => {
    const path = resolvedPath.links[0]?.path ?? resolvedPath.path;
    references.push(...createReferences(resolvedPath, { protect: { mode: 'quarantine', rule: GIT_RULE, path } }));
  };
  const protectHookTargets = (directory: string): void => {
    for (const hook of tracker.listNames(directory).map((name) => join(directory, name)))
      if (tracker.statPath(hook)?.isSymbolicLink()) protectPath(tracker.resolvePath(hook));
  };

  const visitGitDirectory = (gitDirectory: string, inheritedWorktree: string): void => {
    if (visitedDirectories.has(gitDirectory)) return;
    visitedDirectories.add(gitDirectory);
    const configPaths = ['config', 'config.worktree'].map((name) => join(gitDirectory, name));
    const configs = configPaths.map((file) => readConfig(file, { home, tracker }));
    const settings = [...plan.gitSettings, ...configs.flatMap((config) => config.settings)];
    const [configuredWorktree] = getSettingValues(settings, 'core.worktree').slice(-1);
    const worktree = configuredWorktree
      ? resolveRelativePath(gitDirectory, configuredWorktree, tracker).path
      : inheritedWorktree;
    const resolveSetting = (value: string): ResolvedPath =>
      resolveRelativePath(worktree, expandHome(value, home), tracker);

    for (const file of configs.flatMap(({ includedPaths }) => includedPaths)) protectPath(tracker.resolvePath(file));
    for (const resolvedPath of [...configPaths, join(gitDirectory, 'hooks')].map((path) => tracker.resolvePath(path)))
      if (resolvedPath.links.length > 0) protectPath(resolvedPath);
    protectHookTargets(join(gitDirectory, 'hooks'));
    for (const hooks of getSettingValues(settings, 'core.hookspath').map(resolveSetting)) {
      // A directory that contains the checkout cannot be protected entirely.
      if (isWithin(worktree, hooks.path))
        for (const name of BASELINE.git.hooks) protectPath(tracker.resolvePath(join(hooks.path, name)));
      else protectPath(hooks);
      if (isWritable(plan, hooks.path)) protectHookTargets(hooks.path);
    }
    for (const token of getCommandTokens(settings)) {
      const program = resolveSetting(token);
      if (program.stats ? program.stats.isFile() : isAbsolute(token) || token.includes('/')) protectPath(program);
    }

    const commonDirectory = resolvePointerFile(join(gitDirectory, 'commondir'), tracker)?.path;
    if (commonDirectory) visitGitDirectory(commonDirectory, worktree);
    visitModules(join(gitDirectory, 'modules'), MAX_MODULE_DEPTH);
  };
  const visitModules = (directory: string, depth: number): void => {
    for (const path of depth > 0 ? tracker.listNames(directory).map((name) => join(directory, name)) : []) {
      if (tracker.statPath(join(path, 'HEAD'))) visitGitDirectory(path, path);
      else visitModules(path, depth - 1);
    }
  };

  const gitDirectory = findGitDirectory(checkout, tracker);
  if (gitDirectory?.stats?.isDirectory()) visitGitDirectory(gitDirectory.path, checkout);
  return references.filter(({ path }) => isWritable(plan, path));
}
