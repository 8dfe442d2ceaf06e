import { decodePath, pathToBytes } from '../../common/path-encoding.ts';

/** A path relative to a tree's root, which is ''. Encoded as Latin-1, because a name need not be valid UTF-8. */
export type Path = string;

export const latin1PathToBuffer = (path: Path): Buffer => Buffer.from(path, 'latin1');
export const joinPath = (directory: Path, name: string): Path => (directory === '' ? name : `${directory}/${name}`);
export const getParentPath = (path: Path): Path => path.slice(0, Math.max(0, path.lastIndexOf('/')));
export const getBaseName = (path: Path): string => path.slice(path.lastIndexOf('/') + 1);

/** Returns the nearest of `path` and its ancestors that is in `paths`. */
export function findEnclosingPath(path: Path, paths: { has(path: Path): boolean }): Path | undefined {
  for (let candidate = path; ; candidate = getParentPath(candidate)) {
    if (paths.has(candidate)) return candidate;
    if (candidate === '') return undefined;
  }
}

/** Returns the outermost `.git` that equals or contains `path`. */
export const findRepository = (path: Path): Path | undefined => /^(?:[^/]+\/)*?\.git(?=\/|$)/.exec(path)?.[0];

/** Converts to the encoding of `decodePath`, which rules and the protocol use. */
export const formatPath = (path: Path): string => decodePath(latin1PathToBuffer(path));

/** The inverse of `formatPath`. */
export const parsePath = (text: string): Path => pathToBytes(text).toString('latin1');

/** Quotes `path` as git does. The result is always one line of printable ASCII. */
export function quotePath(path: Path): string {
  if (!/[^!-~]|["\\]/.test(path)) return path;
  const escapedPath = path
    .replace(/["\\]/g, '\\$&')
    .replace(/[^ -~]/g, (byte) => `\\${byte.charCodeAt(0).toString(8).padStart(3, '0')}`);
  return `"${escapedPath}"`;
}
