/** Decides which host files may widen a policy: only those that no job could have written. */
import type { ResolvedPath, Symlink } from '../os/fs-dependency-tracker.ts';
import { isWithin } from '../os/paths.ts';

export interface PathTrust {
  /** The directories that this plan's jobs can modify. */
  readonly untrustedRoots: readonly string[];
  /** Returns true if a job of any earlier plan could have written `path`. */
  readonly mayBeJobWritten: (path: string) => boolean;
}

export const isJobWritable = ({ untrustedRoots }: Pick<PathTrust, 'untrustedRoots'>, path: string): boolean =>
  untrustedRoots.some((root) => isWithin(path, root));

export const findUntrustedLink = (trust: PathTrust, { links }: ResolvedPath): Symlink | undefined =>
  links.find(({ path }) => isJobWritable(trust, path) || trust.mayBeJobWritten(path));

export const hasUntrustedLink = (trust: PathTrust, target: ResolvedPath): boolean =>
  findUntrustedLink(trust, target) !== undefined;

/** Returns true if no job could have chosen which file `target` is, and this plan's jobs cannot modify it. */
export const isTrustedLocation = (trust: PathTrust, target: ResolvedPath): boolean =>
  !isJobWritable(trust, target.path) && !hasUntrustedLink(trust, target);

/** Returns true if no job could have written `target`. Call after reading it, since a job may be running. */
export const isTrustedContent = (trust: PathTrust, target: ResolvedPath): boolean =>
  isTrustedLocation(trust, target) && !trust.mayBeJobWritten(target.path);
