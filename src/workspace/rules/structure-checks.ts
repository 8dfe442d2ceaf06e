/** Checks for calls that change other files' rules: renaming a directory, or turning one into a repository. */
import { opendir } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import { decodePath, pathToBytes } from '../../common/path-encoding.ts';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { isWithin, listDirectory, tryLstat } from '../../os/paths.ts';
import { withFsCredentials } from '../../os/user-account.ts';
import { BASELINE } from '../../policy/baselines.ts';
import { parseConfig } from '../../policy/git/config.ts';
import { createWorktreeCheck } from './change-committer.ts';
import { isCredentialContent, MAX_INSPECTED_BYTES } from './credential-files.ts';
import { isSecret } from './decide-access.ts';
import { isSafeSetting } from './git-config.ts';
import { CONFIG_NAMES, locateInGitDirectory, pathExists } from './git-layout.ts';
import { GIT_RULE, type Guards, mergeGuards } from './guard.ts';
import { getContentHash, type HostFile, readHostFile, replaceHostFile } from './host-file.ts';
import { findObjectGuard } from './object-queries.ts';
import type { PathInspector } from './path-inspector.ts';

/** The files that are guarded in any directory that has a HEAD. */
export const REPOSITORY_FILE_NAMES = [
  ...CONFIG_NAMES,
  'commondir',
  'hooks',
  ...BASELINE.git.hooks.map((name) => `hooks/${name}`),
];

export const createGitGuards = (path: string): Guards => ({ protect: { mode: 'refuse', rule: GIT_RULE, path } });

export const hasStrictGuard = ({ hide, protect }: Guards): boolean =>
  protect?.mode === 'refuse' || (hide !== undefined && hide.mode !== 'uncommitted');

/** Yields every entry beneath `directory`, parents first, without following symlinks. */
export async function* walkDirectory(
  directory: string,
  shouldEnter: (path: string) => boolean = () => true,
): AsyncGenerator<{ path: string; isDirectory: boolean; isSymlink: boolean }> {
  const subdirectories = [];
  for await (const entry of await opendir(pathToBytes(directory), { encoding: 'latin1', bufferSize: 256 })) {
    const path = join(directory, decodePath(Buffer.from(entry.name, 'latin1')));
    yield { path, isDirectory: entry.isDirectory(), isSymlink: entry.isSymbolicLink() };
    if (entry.isDirectory() && shouldEnter(path)) subdirectories.push(path);
  }
  for (const subdirectory of subdirectories) yield* walkDirectory(subdirectory, shouldEnter);
}

/** In a git directory, a directory may move only within its top-level subdirectory, such as objects or refs. */
function findGitMoveGuards({ plan, rules }: PathInspector, source: string, destination: string): Guards | undefined {
  const [from, to] = [source, destination].map((path) => locateInGitDirectory(path, rules.gitLayout));
  const guardedPath = from ? source : destination;
  if (!plan.policy.protectGit || (!from && !to) || rules.isGitException(guardedPath)) return undefined;
  const [subdirectory = ''] = from?.components ?? [];
  const isSameSubdirectory = from?.gitDirectory === to?.gitDirectory && to?.components[0] === subdirectory;
  const isNested = [from, to].every((location) => (location?.components.length ?? 0) > 1);
  return isSameSubdirectory && isNested && subdirectory !== 'modules' ? undefined : createGitGuards(guardedPath);
}

/**
 * Returns the guards that forbid renaming a directory: those of a secret that would be readable afterwards, or of a
 * file that would become or cease to be protected. The search runs only if the two paths have different rules.
 */
export async function findDirectoryMoveGuards(
  inspector: PathInspector,
  source: string,
  destination: string,
): Promise<Guards | undefined> {
  const { rules } = inspector;
  const ownGuards = [source, destination].map((path) => rules.getGuards(path, true)).find(hasStrictGuard);
  const blockingGuards =
    ownGuards ??
    findGitMoveGuards(inspector, source, destination) ??
    rules.findGuardsBeneath(source) ??
    rules.findGuardsBeneath(destination) ??
    rules.references
      .values()
      .map(({ alias }) => (alias && isWithin(alias, source) ? findLinkedSecretGuards(inspector, alias) : undefined))
      .find(Boolean);
  if (blockingGuards || rules.hasSameRules(source, destination)) return blockingGuards;

  const getDestination = (path: string): string => destination + path.slice(source.length);
  const existsAfterMove = (path: string): boolean =>
    pathExists(isWithin(path, destination) ? source + path.slice(destination.length) : path);
  const newlyHiddenFiles: HostFile[] = [];
  for await (const { path, isDirectory, isSymlink } of walkDirectory(
    source,
    (subdirectory) => !rules.hasSameRules(subdirectory, getDestination(subdirectory)),
  )) {
    const movedPath = getDestination(path);
    const oldGuards = isSymlink ? rules.getSymlinkGuards(path) : rules.getGuards(path, isDirectory);
    const newGuards = isSymlink
      ? rules.getSymlinkGuards(movedPath)
      : rules.getGuards(movedPath, isDirectory, existsAfterMove);
    const changesProtection = oldGuards.protect?.mode !== newGuards.protect?.mode;
    if (isDirectory && hasStrictGuard(oldGuards) !== hasStrictGuard(newGuards))
      return mergeGuards(oldGuards, newGuards);
    if (!isDirectory && changesProtection) return { protect: mergeGuards(oldGuards, newGuards).protect };
    // A worktree's `commondir` refers to its repository by a relative path.
    if (basename(path) === 'commondir' && oldGuards.protect && dirname(dirname(path)) === source) return oldGuards;
    if (isDirectory || isSymlink) continue;
    // An object directory has its own inventory, so its objects stay hidden only if it moves as a whole.
    const leavesInventory = rules.isObjectPath(path) && (rules.isObjectPath(source) || !rules.isObjectPath(movedPath));
    const objectStats = leavesInventory ? tryLstat(path) : undefined;
    const objectGuard = objectStats && (await findObjectGuard(inspector, path, objectStats));
    if (objectGuard) return { hide: objectGuard };
    if (
      oldGuards.hide?.mode === newGuards.hide?.mode &&
      rules.isContentInspected(path) === rules.isContentInspected(movedPath)
    )
      continue;

    const state = inspector.inspect(path);
    if (isSecret(state) || newGuards.hide?.mode === 'always') return isSecret(state) ? state.guards : newGuards;
    const host = withFsCredentials(rules.plan.account, () =>
      readHostFile(path, newGuards.hide ? undefined : MAX_INSPECTED_BYTES),
    );
    if (host?.file && (newGuards.hide ?? isCredentialContent(host.file.content))) newlyHiddenFiles.push(host);
  }
  // These files were readable at their source paths, so they stay readable.
  for (const host of newlyHiddenFiles) inspector.recordAuthoredFile(host);
  return undefined;
}

/** Creating `headPath` turns its directory into a repository. Returns the first unguarded file that git would use. */
export function findUnsafeRepositoryFile(
  { plan, rules }: PathInspector,
  headPath: string,
  { trustsSafeConfig = true } = {},
): string | undefined {
  if (rules.gitLayout.foldCase(basename(headPath)) !== rules.gitLayout.foldCase('HEAD')) return undefined;
  if (!plan.policy.protectGit || pathExists(headPath)) return undefined;
  const directory = dirname(headPath);
  const existsWithHead = (path: string): boolean => path === join(directory, 'HEAD') || pathExists(path);
  return REPOSITORY_FILE_NAMES.map((name) => join(directory, name)).find((path) => {
    const stats = tryLstat(path);
    if (!stats || stats.isDirectory() || rules.getGuards(path, false).protect) return false;
    const mode = rules.getGuards(path, false, existsWithHead).protect?.mode;
    if (mode !== 'gitConfig' || !trustsSafeConfig) return mode !== undefined;
    return withFsCredentials(plan.account, () => {
      const host = readHostFile(path);
      const { settings, isValid } = parseConfig(host?.file?.content.toString() ?? '\0');
      const isSafe = isValid && settings.every((setting) => isSafeSetting(setting, createWorktreeCheck(plan, path)));
      // Creates a new inode, because the job may have a descriptor or a hard link for the current one.
      return !isSafe || !replaceHostFile(path, getContentHash(host), host?.file);
    });
  });
}

/** Whether `path` is the HEAD of a bare repository with credentials or worktrees, whose config must stay guarded. */
export function isSharedHead(inspector: PathInspector, path: string): boolean {
  const { plan, rules } = inspector;
  if (basename(path).toUpperCase() !== 'HEAD' || locateInGitDirectory(path, rules.gitLayout)) return false;
  const config = inspector.inspect(join(dirname(path), 'config'));
  return (
    (plan.policy.protectGit && pathExists(join(dirname(path), 'worktrees'))) ||
    (config.guards.protect?.mode === 'gitConfig' && inspector.getReadView(config).withholdsContent)
  );
}

/** The guard of a secret that is hidden only through the symlink `link`, and would be readable without it. */
export function findLinkedSecretGuards(inspector: PathInspector, link: string): Guards | undefined {
  const { rules } = inspector;
  const { path, stats } = new FsDependencyTracker().resolvePath(link);
  if (!stats || !rules.isGuarded(path) || rules.isHiddenByName(path, stats.isDirectory())) return undefined;
  rules.addSymlink(link);
  const state = inspector.inspect(path);
  return state.guards.hide && (stats.isDirectory() || isSecret(state)) ? { hide: state.guards.hide } : undefined;
}

/** Whether a symlink from `link` to `target` would give a protected name to content that the user has not committed. */
export function exposesJobContent(inspector: PathInspector, link: string, target: string): boolean {
  const { path, stats } = new FsDependencyTracker().resolvePath(target);
  const { rules } = inspector;
  if (!stats || !rules.isGuarded(path) || !rules.getSymlinkGuards(link).protect) return false;
  if (stats.isDirectory())
    return listDirectory(path).some(
      ({ name }) =>
        tryLstat(join(path, name))?.isSymbolicLink() === true ||
        exposesJobContent(inspector, join(link, name), join(path, name)),
    );
  const content = readHostFile(path)?.file?.content;
  return !content || !inspector.isUserContent(path, content);
}
