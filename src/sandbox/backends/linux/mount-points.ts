/** Pure: completes a layout's redirects, so that they behave as a tree of bind mounts. */
import { basename, dirname, join } from 'node:path';
import { comparePaths, getAncestors, isWithin } from '../../../os/paths.ts';
import { getMountPointParents } from '../../../policy/mount-point-parents.ts';
import { findCoveringGrant, isWritable } from '../../../policy/plan.ts';
import { type Redirect, toHostPath } from '../../redirects.ts';
import type { RulesetInputs } from './landlock-config.ts';
import type { HostedLayout } from '../hosted/layout.ts';

/**
 * Adds an identity redirect for each accessible host path that a redirect would shadow, such as a workspace in /tmp,
 * and the entries that make each redirect appear in its parent directory.
 */
export function addMountPoints({ layout, programs, resolvePath }: RulesetInputs): HostedLayout {
  const { paths, initialFiles, privateDirectory, hostFiles } = layout;
  const { plan } = paths;
  const redirects: Redirect[] = [...paths.redirects];
  const isRedirected = (path: string): boolean => toHostPath(redirects, path) !== path;
  const filePaths = new Set<string>();
  const hostEntries = [
    ...plan.grants,
    ...[...programs, ...hostFiles].filter(isRedirected).flatMap((path) => resolvePath(path) ?? []),
    ...[paths.generatedDirectory, ...plan.scratch].map((path) => ({ path, isDirectory: true })),
  ];
  for (const { path, isDirectory } of hostEntries.sort(comparePaths)) {
    if (!isRedirected(path) || redirects.some((redirect) => redirect.path === path)) continue;
    redirects.push({ path, target: path });
    if (!isDirectory) filePaths.add(path);
  }

  const directories = [...initialFiles.directories];
  const files = [...initialFiles.files];
  const isPrivate = (path: string): boolean =>
    isWithin(path, privateDirectory) && !initialFiles.links.some((link) => isWithin(path, link.path));
  for (const { path } of redirects.toSorted(comparePaths)) {
    const directory = dirname(path);
    // In a write grant, the job may create a missing parent itself.
    if (!isRedirected(directory) && !isWithin(directory, privateDirectory) && !isWritable(plan, directory)) {
      const absentPath = resolvePath(directory) ? undefined : getAncestors(path).findLast((name) => !resolvePath(name));
      if (absentPath) redirects.push({ path: absentPath, target: join(privateDirectory, 'parents', absentPath) });
    }
    const mountPoint = join(toHostPath(redirects, directory), basename(path));
    if (!isPrivate(mountPoint)) continue;
    if (filePaths.has(path)) files.push({ path: mountPoint, content: '' });
    else directories.push(mountPoint);
  }

  const listPrivatePaths = (path: string): string[] =>
    isRedirected(path) ? [toHostPath(redirects, path)].filter(isPrivate) : [];
  const workspace = plan.workspace?.path;
  if (workspace && !findCoveringGrant(plan, workspace)) directories.push(...listPrivatePaths(workspace));
  const links = plan.links.flatMap(({ path, target }) => listPrivatePaths(path).map((path) => ({ path, target })));
  const parentPaths = [...getMountPointParents(plan), ...getAncestors(privateDirectory)]
    .filter((path) => !plan.scratch.includes(path))
    .flatMap(listPrivatePaths);
  const readOnlyDirectories = [...directories, ...files.map(({ path }) => dirname(path))]
    .flatMap((path) => [path, ...getAncestors(path)])
    .filter((path) => parentPaths.some((parentPath) => isWithin(path, parentPath)));
  for (const [index, path] of plan.replacedFiles.entries())
    if (!isRedirected(path)) redirects.push({ path, target: join(paths.generatedDirectory, `missing-${index}`) });
  const hasParents = redirects.some(({ target }) => isWithin(target, join(privateDirectory, 'parents')));
  return {
    ...layout,
    paths: { ...paths, redirects },
    hostScratch: [...layout.hostScratch, ...(hasParents ? [join(privateDirectory, 'parents')] : [])],
    initialFiles: {
      directories,
      files,
      links: [...initialFiles.links, ...links],
      modes: [...initialFiles.modes, ...[...new Set(readOnlyDirectories)].map((path) => ({ path, mode: 0o555 }))],
    },
  };
}
