/**
 * Jobs can write the workspace's repository, so the paths that it names get no grant. git would skip a hook, a filter
 * or an included file that it cannot access, and succeed.
 */
import { join } from 'node:path';
import type { ResolvedPath } from '../../os/fs-dependency-tracker.ts';
import { BASELINE } from '../baselines.ts';
import { expandHome, formatConfig, getSettingValues, type GitSetting, readConfig } from './config.ts';
import type { GitHost } from './named-paths.ts';
import { resolvePointerFile } from './repository.ts';
import type { SettingsCopier } from './settings-copier.ts';

/** Returns the settings that override those of the repository in `gitDirectory`. */
export function overrideRepositorySettings(
  gitDirectory: string,
  userSettings: readonly GitSetting[],
  copier: SettingsCopier,
  { home, tracker }: GitHost,
): GitSetting[] {
  const commonDirectory = resolvePointerFile(join(gitDirectory, 'commondir'), tracker)?.path ?? gitDirectory;
  if (!copier.paths.isGranted(tracker.resolvePath(commonDirectory))) return [];
  const isInaccessible = (target: ResolvedPath): boolean => !!target.stats && !copier.paths.isGranted(target);
  const files = [join(commonDirectory, 'config'), join(gitDirectory, 'config.worktree')];
  const settings = files.flatMap((file) => readConfig(file, { home, tracker, matchesCondition: () => false }).settings);
  for (const { section, subsection } of settings)
    if (section === 'filter' && subsection !== undefined) copier.filterNames.add(subsection);

  // The including files are copied too, since their later settings have precedence.
  const includedPaths = files.flatMap((file) => readConfig(file, { home, tracker }).includedPaths);
  const copiedFiles = includedPaths.some((path) => isInaccessible(tracker.resolvePath(path))) ? files : [];
  let text = copiedFiles.map((file) => copier.copyConfig(file, { isTrusted: false, sections: undefined })).join('');

  const usesDefaultHooks = getSettingValues([...userSettings, ...settings], 'core.hookspath').length === 0;
  const hooksPath = usesDefaultHooks
    ? join(commonDirectory, 'hooks')
    : expandHome(getSettingValues(settings, 'core.hookspath').at(-1) ?? '', home);
  const directory = hooksPath.startsWith('/') ? tracker.resolvePath(hooksPath) : undefined;
  if (directory?.stats?.isDirectory()) {
    const hookNames = tracker.listNames(directory.path).filter((name) => BASELINE.git.hooks.includes(name));
    const hooks = hookNames.map((name) => tracker.resolvePath(join(directory.path, name)));
    if ([directory, ...hooks].some(isInaccessible))
      text += formatConfig([
        { section: 'core', subsection: undefined, name: 'hooksPath', value: copier.wrapHooks(directory) },
      ]);
  }
  if (text === '') return [];
  const subsection = `gitdir:${gitDirectory.replace(/[*?[\\]/g, '\\$&')}`;
  return [{ section: 'includeif', subsection, name: 'path', value: copier.fileSet.addFile('repository', text) }];
}
