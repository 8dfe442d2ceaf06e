import { isWithin } from '../os/paths.ts';

/** A job's calls at or beneath `path` operate on the host path `target`, as with a bind mount. Neither has a symlink. */
export interface Redirect {
  readonly path: string;
  readonly target: string;
}

function replacePrefix(redirects: readonly Redirect[], path: string, from: keyof Redirect, to: keyof Redirect): string {
  const [bestMatch] = redirects
    .filter((redirect) => isWithin(path, redirect[from]))
    .sort((a, b) => b[from].length - a[from].length);
  return bestMatch ? bestMatch[to] + path.slice(bestMatch[from].length) : path;
}

export const toHostPath = (redirects: readonly Redirect[], jobPath: string): string =>
  replacePrefix(redirects, jobPath, 'path', 'target');

export const toJobPath = (redirects: readonly Redirect[], hostPath: string): string =>
  replacePrefix(redirects, hostPath, 'target', 'path');
