/** Classifies the files of a git directory. Their names are listed in sandbox-profiles/baselines/git.yaml. */
import { basename, dirname, join } from 'node:path';
import { Minimatch } from 'minimatch';
import { isWithin, tryLstat } from '../../os/paths.ts';
import { BASELINE } from '../../policy/baselines.ts';
import { isWorktreeDirectory } from '../../policy/git/repository.ts';
import type { ProtectGuard } from './guard.ts';
import { createNameTrigger, createTrigger, type Trigger } from './triggers.ts';

export const CONFIG_NAMES = ['config', 'config.worktree'];
const CONFIG_LOCK_NAMES = CONFIG_NAMES.map((name) => `${name}.lock`);
/** Subdirectories of a git directory that need only a few triggers. */
const DATA_DIRECTORIES = ['objects', 'logs', 'lfs', 'rr-cache'];
const REF_STORE = /^(?:refs|reftable|packed-refs.*|HEAD(?:\.lock)?|commondir)$/i;
const WRITABLE_PATTERN = new Minimatch(`{${BASELINE.git.writable.join()}}`, { dot: true });

/** git treats any directory with a HEAD as a repository, so these triggers apply in every directory. */
export const GIT_TRIGGERS: readonly Trigger[] = [
  ...['.git', ...CONFIG_NAMES, ...CONFIG_LOCK_NAMES].map((name) => createNameTrigger(name, 'any')),
  ...['HEAD', 'commondir', 'worktrees', 'hooks', ...BASELINE.git.hooks].map((name) => createNameTrigger(name, 'write')),
];

/** A path's position in a git directory. */
export interface GitLocation {
  readonly gitDirectory: string;
  readonly components: readonly string[];
}

export interface GitLayoutHost {
  /** Git directories outside the workspace, which may have any name. */
  readonly sharedDirectories: readonly string[];
  /** The workspace's checkout, to which the shared directories belong. */
  readonly checkout?: string | undefined;
  /** Set if the workspace is inside a shared directory, as a bare repository's worktree may be. */
  readonly nestedWorkspace?: string | undefined;
  readonly foldCase: (text: string) => string;
  readonly exists: (path: string) => boolean;
}

export const pathExists = (path: string): boolean => tryLstat(path) !== undefined;

/** Locates `path` in a `.git` directory, or in that of one of its worktrees or submodules. */
export function locateInGitDirectory(path: string, host: GitLayoutHost): GitLocation | undefined {
  const { nestedWorkspace } = host;
  const workspaceLength = nestedWorkspace && isWithin(path, nestedWorkspace) ? nestedWorkspace.length : 0;
  const dotGitOffset = host.foldCase(`${path}/`).indexOf('/.git/', workspaceLength);
  let gitDirectory =
    host.sharedDirectories.find((directory) => workspaceLength === 0 && isWithin(path, directory)) ??
    (dotGitOffset < 0 ? undefined : path.slice(0, dotGitOffset + '/.git'.length));
  if (gitDirectory === undefined) return undefined;
  for (;;) {
    const outerPath: string = gitDirectory;
    const components = path.slice(outerPath.length).split('/').slice(1);
    const topName = host.foldCase(components[0] ?? '');
    // A submodule's name can contain slashes, so its directory is the first with a HEAD, a ref store or a config.
    const isModuleEnd = (_: string, index: number): boolean =>
      index > 0 &&
      (host.exists(join(outerPath, ...components.slice(0, index + 1), 'HEAD')) ||
        REF_STORE.test(components[index + 1] ?? '') ||
        (index === components.length - 2 && [...CONFIG_NAMES, ...CONFIG_LOCK_NAMES].includes(basename(path))));
    const nestedLength =
      topName === 'worktrees' ? 2 : topName === 'modules' ? components.findIndex(isModuleEnd) + 1 : 0;
    if (nestedLength === 0 || components.length < nestedLength) return { gitDirectory, components };
    gitDirectory = join(outerPath, ...components.slice(0, nestedLength));
  }
}

const stripWorktreeSuffix = (gitDirectory: string): string => gitDirectory.replace(/\/worktrees\/[^/]+$/, '');

/** If `path` is in the git directory of a checkout, returns where both are. */
export function locateRepository(
  path: string,
  host: GitLayoutHost,
): { commonDirectory: string; checkout: string; isObjectPath: boolean } | undefined {
  const { gitDirectory, components = [] } = locateInGitDirectory(path, host) ?? {};
  if (gitDirectory === undefined) return undefined;
  const commonDirectory = stripWorktreeSuffix(gitDirectory);
  // A submodule's name is normally its path.
  const checkout = host.sharedDirectories.includes(commonDirectory)
    ? host.checkout
    : commonDirectory.replace(/\/\.git(?:\/modules(?=\/)|$)/i, '');
  const isObjectPath = commonDirectory === gitDirectory && host.foldCase(components[0] ?? '') === 'objects';
  return checkout === undefined ? undefined : { commonDirectory, checkout, isObjectPath };
}

/** Any directory with a HEAD may be a repository, so only its config, `commondir` and hooks are guarded. */
function locateInBareRepository(path: string, { exists, foldCase }: GitLayoutHost): GitLocation | undefined {
  const name = foldCase(basename(path));
  const isHook = foldCase(basename(dirname(path))) === 'hooks' && BASELINE.git.hooks.includes(name);
  if (!isHook && ![...CONFIG_NAMES, ...CONFIG_LOCK_NAMES, 'commondir', 'hooks'].includes(name)) return undefined;
  const gitDirectory = isHook ? dirname(dirname(path)) : dirname(path);
  return exists(join(gitDirectory, 'HEAD'))
    ? { gitDirectory, components: isHook ? ['hooks', name] : [name] }
    : undefined;
}

/**
 * A gitfile can refer to any directory that has a HEAD and either `objects` or `commondir`. In a writable part of a git
 * directory, its config and hooks would be unguarded, so one of those names is refused there.
 */
const isNestedRepositoryMarker = (relativePath: string): boolean =>
  /^lfs\/head$|^(?!lfs\/objects$|modules\/.+\/).+\/(?:objects|commondir)$/is.test(relativePath);

/** Returns the protect mode of `path` as a git file, and the path that a policy exception must name. */
export function classifyGitPath(
  path: string,
  isDirectory: boolean,
  host: GitLayoutHost,
): Pick<ProtectGuard, 'mode' | 'path'> | undefined {
  const location = locateInGitDirectory(path, host) ?? locateInBareRepository(path, host);
  if (!location) return undefined;
  const { gitDirectory, components } = location;
  const [topName] = components;
  if (topName === undefined) return isDirectory ? undefined : { mode: 'gitPointer', path };
  const relativePath = host.foldCase(components.join('/'));
  if (!isDirectory) {
    if (CONFIG_NAMES.includes(relativePath)) return { mode: 'gitConfig', path };
    if (CONFIG_LOCK_NAMES.includes(relativePath))
      return { mode: 'gitConfigLock', path: path.slice(0, -'.lock'.length) };
    if (relativePath === 'commondir' || relativePath === 'objects/info/alternates') return { mode: 'gitPointer', path };
    if (Object.hasOwn(BASELINE.git.sequencerFiles, relativePath)) return { mode: 'gitSequencer', path };
  }
  if (isNestedRepositoryMarker(relativePath)) return { mode: 'refuse', path };
  // A HEAD in an ancestor directory would otherwise assign a submodule's config to another repository.
  if (
    !isDirectory &&
    CONFIG_NAMES.includes(basename(relativePath)) &&
    !WRITABLE_PATTERN.match(topName) &&
    host.exists(join(dirname(path), 'HEAD'))
  )
    return { mode: 'gitConfig', path };
  const isHookData = path.endsWith('.sample') || (isDirectory && components.length === 1);
  const isWritable = host.foldCase(topName) === 'hooks' ? isHookData : WRITABLE_PATTERN.match(topName);
  return isWritable ? undefined : { mode: 'quarantine', path: join(gitDirectory, topName) };
}

/** Whether `location` is in the workspace's shared repository, and outside the directories that git fills. */
export function canContainWorktree(
  { gitDirectory, components: [topName = ''] }: GitLocation,
  host: GitLayoutHost,
): boolean {
  if (isWorktreeDirectory(gitDirectory) && host.exists(join(gitDirectory, 'gitdir'))) return false;
  const isShared = host.sharedDirectories.some((directory) => isWithin(gitDirectory, directory));
  return isShared && ![...DATA_DIRECTORIES, 'refs'].includes(topName);
}

/** The triggers of a zone in a git directory, or undefined for any other zone. */
export function getGitZoneTriggers(directory: string, host: GitLayoutHost): readonly Trigger[] | undefined {
  const location = locateInGitDirectory(directory, host);
  if (!location) return undefined;
  const [topName = ''] = location.components;
  // Any directory there may be another worktree, whose files are hidden.
  if (canContainWorktree(location, host)) return [...GIT_TRIGGERS, createTrigger('*', 'any')];
  if (!DATA_DIRECTORIES.includes(topName) || isWorktreeDirectory(location.gitDirectory))
    return [...GIT_TRIGGERS, createTrigger('*', 'write')];
  return ['objects', 'commondir', 'alternates', ...(topName === 'lfs' ? ['HEAD'] : [])].map((name) =>
    createNameTrigger(name, 'write'),
  );
}

/** Returns the common git directory whose reachable commits a write to `path` can change. */
export function findRefRepository(path: string, host: GitLayoutHost): string | undefined {
  const location = locateInGitDirectory(path, host);
  return location && REF_STORE.test(location.components[0] ?? '')
    ? stripWorktreeSuffix(location.gitDirectory)
    : undefined;
}
