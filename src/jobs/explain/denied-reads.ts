/** Decides whether a read that failed in a sandbox would have succeeded on the host. */
import { accessSync, constants } from 'node:fs';
import { dirname } from 'node:path';
import type { Denial } from '../../common/protocol/results.ts';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { isWithin, toNativePath } from '../../os/paths.ts';
import { matchesPathList } from '../../policy/baselines.ts';
import { findCoveringGrant, isWritable, type Plan } from '../../policy/plan.ts';
import { findMissingSymlinks } from '../../policy/symlinks.ts';
import { isSandboxInternalPath } from '../../policy/system-grants.ts';
import type { SandboxPaths } from '../../sandbox/sandbox-paths.ts';
import { createNotGrantedDenial } from '../../workspace/rules/grant-denials.ts';

/** If the sandbox has a different home directory, maps `sandboxPath` back to the host's. */
export const mapToHostHome = ({ home, plan }: SandboxPaths, sandboxPath: string): string =>
  isWithin(sandboxPath, home) ? plan.account.home + sandboxPath.slice(home.length) : sandboxPath;

function isReadable(path: string): boolean {
  try {
    accessSync(toNativePath(path), constants.R_OK);
    return true;
  } catch {
    return false;
  }
}

/** Returns true if programs commonly probe `path`: for settings, on PATH, or in an ancestor of the workspace. */
export function isSpeculativeRead(plan: Plan, path: string, wasOpened: boolean): boolean {
  const directory = dirname(path);
  const isSearched = plan.env.PATH?.split(':').includes(directory) || isWithin(plan.workspace?.path ?? '', directory);
  return matchesPathList('settings', plan, path) || (!wasOpened && isSearched && !findCoveringGrant(plan, path));
}

/**
 * Returns the denial for a read of `path`, or undefined if the plan allows the read or it would also fail on the host.
 * Inspects host files, so only an owner may receive the result.
 */
export function findReadDenial(plan: Plan, path: string): Denial | undefined {
  if (isSandboxInternalPath(path) || matchesPathList('harmlessReads', plan, path) || !isReadable(path))
    return undefined;
  const { path: realPath, links } = new FsDependencyTracker().resolvePath(path);
  if (isSandboxInternalPath(realPath)) return undefined;
  const missingLinks = findMissingSymlinks(plan, links);
  if (findCoveringGrant(plan, realPath) && missingLinks.length === 0) return undefined;
  // A grant includes the symlinks on its path, so `path` is suggested only if no job could have created any of them.
  const hasUntrustedLink = links.some(
    (link) => isWritable(plan, link.path) || isWithin(link.path, plan.workspace?.path ?? '/proc'),
  );
  return createNotGrantedDenial(plan, 'read', missingLinks.length > 0 && !hasUntrustedLink ? path : realPath, true);
}
