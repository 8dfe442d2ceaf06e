import { basename, dirname, join, resolve } from 'node:path';
import type { FsDependencyTracker, ResolvedPath } from '../../os/fs-dependency-tracker.ts';
import { isGitDirectory } from './repository.ts';

const MAX_ALTERNATES = 16;

/** Returns the absolute paths in `text`, the content of the alternates file of `objectDirectory`. */
export const parseAlternates = (text: string, objectDirectory: string): string[] =>
  text.split('\n').flatMap((line) => (line === '' || line.startsWith('#') ? [] : resolve(objectDirectory, line)));

/**
 * Returns the object directories that the repository in `commonDirectory` uses as alternates. Only a list inside a
 * `.git` counts, because protectGit prevents jobs from adding a path there that they cannot read. A relative path
 * does not count: a job can change its target by moving the checkout.
 */
export function findAlternates(commonDirectory: string, tracker: FsDependencyTracker): ResolvedPath[] {
  const ownDirectory = tracker.resolvePath(join(commonDirectory, 'objects'));
  const directories = [ownDirectory];
  for (const { path } of directories) {
    const file = tracker.resolvePath(join(path, 'info/alternates'));
    if (!file.stats || file.links.length + ownDirectory.links.length > 0 || !path.includes('/.git/')) continue;
    const absoluteLines = (tracker.readText(file.path) ?? '').split('\n').filter((line) => line.startsWith('/'));
    for (const entry of parseAlternates(absoluteLines.join('\n'), path).slice(0, MAX_ALTERNATES)) {
      const target = tracker.resolvePath(entry);
      // A job could have replaced a directory that it can write with a symlink.
      const isTrusted = target.links.length === 0 && target.stats?.uid === ownDirectory.stats?.uid;
      const isNew = directories.length <= MAX_ALTERNATES && !directories.some((other) => other.path === target.path);
      if (isTrusted && isNew && basename(entry) === 'objects' && isGitDirectory(dirname(entry), tracker))
        directories.push(target);
    }
  }
  return directories.slice(1);
}

/** Returns the checkout to which `objectDirectory` belongs, if that is in a `.git` directory. */
export const getAlternateCheckout = (objectDirectory: string): string | undefined =>
  /^(.+)\/\.git\/objects$/s.exec(objectDirectory)?.[1];
