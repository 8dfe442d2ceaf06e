import { basename, dirname, join } from 'node:path';
import { Minimatch } from 'minimatch';
import type { FsDependencyTracker } from '../os/fs-dependency-tracker.ts';
import { isWithin } from '../os/paths.ts';
import { BASELINE } from './baselines.ts';
import { SANDBOX_RUNTIME_DIRECTORY } from './generated-files.ts';
import type { GrantSet } from './grant-set.ts';

const { directories, entries } = BASELINE.system;
const WILDCARD_MATCHERS = new Map(
  [...directories, ...entries]
    .filter((entry) => entry.includes('*'))
    .map((entry) => [entry, new Minimatch(basename(entry))]),
);

/** Returns true if `path` is in a system directory, which every job can read. */
export const isInSystemDirectory = (path: string): boolean =>
  directories.some((directory) => isWithin(path, directory));

/** Returns true for a directory such as /etc or /usr, which may contain files that only root can read. */
export const containsSystemFiles = (path: string): boolean =>
  ['/boot', '/var/log', ...directories, ...entries].some((entry) => isWithin(entry, path));

export function addSystemGrants(grants: GrantSet, tracker: FsDependencyTracker): void {
  const listings = new Map<string, string[]>();
  const expandEntry = (entry: string): string[] => {
    const [pattern, directory] = [WILDCARD_MATCHERS.get(entry), dirname(entry)];
    if (!pattern) return [entry];
    const names = listings.getOrInsertComputed(directory, () => tracker.listNames(directory));
    return names.filter((name) => pattern.match(name)).map((name) => join(directory, name));
  };
  for (const path of [...directories, ...entries].flatMap(expandEntry)) {
    grants.add(tracker.resolvePath(path), { access: 'read', source: 'system', rule: 'system folders' });
  }
}

/** Returns true if `path` overlaps the sandbox's own /proc, /dev or /run/cordon, which no grant can replace. */
export const isSandboxInternalPath = (path: string): boolean =>
  isWithin(SANDBOX_RUNTIME_DIRECTORY, path) ||
  [SANDBOX_RUNTIME_DIRECTORY, '/proc', '/dev'].some(
    (internalPath) => isWithin(path, internalPath) && !isWithin(path, '/dev/shm'),
  );
