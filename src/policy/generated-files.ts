import type { Denial } from '../common/protocol/results.ts';
import type { FsDependencyTracker } from '../os/fs-dependency-tracker.ts';
import type { UserAccount } from '../os/user-account.ts';
import type { GeneratedFile } from './plan.ts';

/** The directory of Cordon's runtime files inside every sandbox. */
export const SANDBOX_RUNTIME_DIRECTORY = '/run/cordon';

/** Appends `line` to the passwd or group `table` if it has no entry for `id`, as for an LDAP user. */
function addMissingIdEntry(table: string, id: number, line: string): string {
  const lines = table.split('\n').filter(Boolean);
  if (!lines.some((entry) => entry.split(':')[2] === String(id))) lines.push(line);
  // Replaces the second field, in which old systems store password hashes.
  return lines.map((entry) => `${entry.replace(/:[^:]*/, ':x')}\n`).join('');
}

/** Returns the files that are mounted over the host's files inside a sandbox. */
export function generateSandboxFiles(
  { uid, gid, name, home }: UserAccount,
  tracker: FsDependencyTracker,
): GeneratedFile[] {
  const passwdEntry = `${name}:x:${uid}:${gid}::${home}:/bin/sh`;
  const files = {
    '/etc/passwd': addMissingIdEntry(tracker.readText('/etc/passwd') ?? '', uid, passwdEntry),
    '/etc/group': addMissingIdEntry(tracker.readText('/etc/group') ?? '', gid, `${name}:x:${gid}:`),
  };
  return Object.entries(files).map(([path, content]) => ({ path, content }));
}

export const quoteForShell = (word: string): string => `'${word.replaceAll("'", "'\\''")}'`;

/**
 * Returns a shell command that prints the hint of `denial` and exits. To add the denial to the job's result, it tries to
 * create a marker file in the root directory, which the broker reports. The marker is added to `denialsByMarker`.
 */
export function createFailureCommand(denial: Denial, denialsByMarker: Map<string, Denial>, exitCode = 1): string {
  const marker = `/cordon-denial-${denialsByMarker.size}`;
  denialsByMarker.set(marker, denial);
  const message = quoteForShell(`cordon: ${denial.target}: ${denial.hint}`);
  return `{ printf '%s\\n' ${message} >&2; true 2>/dev/null >${marker}; exit ${exitCode}; }`;
}
