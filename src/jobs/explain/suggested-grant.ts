/** Chooses the grant that a failed job's result suggests. Inspects host files, so only an owner may receive it. */
import { constants, type Stats } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import ignore from 'ignore';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { isWithin, tryLstat } from '../../os/paths.ts';
import { matchesPathList } from '../../policy/baselines.ts';
import { BUILT_IN_POLICIES } from '../../policy/load.ts';
import { findCoveringGrant, type Plan } from '../../policy/plan.ts';
import { containsSystemFiles } from '../../policy/system-grants.ts';
import { findCredentials } from '../../common/redaction/credentials.ts';
import { isCredentialContent, MAX_INSPECTED_BYTES } from '../../workspace/rules/credential-files.ts';
import { readHostFile } from '../../workspace/rules/host-file.ts';
import type { PathInspector } from '../../workspace/rules/path-inspector.ts';

/** The names of secrets in a workspace, applied here to any path and under any policy. */
const SECRET_NAMES = ignore().add(BUILT_IN_POLICIES.get('read-only')?.hideUncommitted.map(({ value }) => value) ?? []);
/** Directories of the home directory that many programs share. */
const SHARED_HOME_DIRECTORY_PATTERN = /^\/\.(?:config|cache|local(?:\/share|\/state)?)$/;

/** Whether a grant of `path` would expose far more than one program's files. */
export const isTooBroad = ({ account: { home }, workspace }: Plan, path: string): boolean =>
  dirname(path) === '/' ||
  containsSystemFiles(path) ||
  isWithin(home, path) ||
  isWithin(workspace?.path ?? '', path) ||
  (isWithin(path, home) && SHARED_HOME_DIRECTORY_PATTERN.test(path.slice(home.length)));

/** Whether the name, the mode or the content of `path` indicates a credential. `path` contains no symlink. */
export function mayBeCredential(inspector: PathInspector, path: string, stats: Stats): boolean {
  const { plan, rules } = inspector;
  const isDirectory = stats.isDirectory();
  if (rules.getGuards(path, isDirectory).hide || matchesPathList('excludedFromAddition', plan, path)) return true;
  if (path !== '/' && SECRET_NAMES.ignores(path.slice(1) + (isDirectory ? '/' : ''))) return true;
  const isSettings = matchesPathList('settings', plan, path);
  if (isSettings && !(stats.mode & constants.S_IROTH)) return true;
  const content = stats.isFile() ? readHostFile(path, MAX_INSPECTED_BYTES)?.file?.content : undefined;
  if (!content) return false;
  const isProgram = (stats.mode & constants.S_IXUSR) !== 0;
  return isCredentialContent(content) || (!isProgram && findCredentials(content.toString('latin1')).length > 0);
}

/** Returns the directory that has the modules or libraries of the program at `realPath`, if it has its own. */
function findInstallation(plan: Plan, realPath: string): string | undefined {
  const packageDirectory = /^.*?\/node_modules\/(?:@[^/]+\/)?[^/]+(?=\/)/.exec(realPath)?.[0];
  if (packageDirectory) return packageDirectory;
  const prefix = dirname(dirname(realPath));
  const hasLibraries = ['lib', 'lib64', 'libexec', 'share'].some((name) => tryLstat(join(prefix, name)));
  return basename(dirname(realPath)) === 'bin' && hasLibraries && !isTooBroad(plan, prefix) ? prefix : undefined;
}

/** Whether `path` exists, and is neither too broad nor a credential. */
export function isGrantable(inspector: PathInspector, path: string): boolean {
  const { path: realPath, stats } = new FsDependencyTracker().resolvePath(path);
  return stats !== undefined && !isTooBroad(inspector.plan, realPath) && !mayBeCredential(inspector, realPath, stats);
}

/** Returns the grants for the program at `path`. `entry` is `path` or its directory on PATH. */
export function listProgramGrants(plan: Plan, path: string, entry: string): string[] {
  const realPath = new FsDependencyTracker().resolvePath(path).path;
  const installation = findInstallation(plan, realPath) ?? (entry === path ? path : realPath);
  if (findCoveringGrant(plan, installation) ?? isWithin(installation, entry)) return [entry];
  return isWithin(entry, installation) ? [installation] : [entry, installation];
}
