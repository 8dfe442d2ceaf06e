/** Resolves the tools' caches and `filesystem.persist` to the directories that are kept between sandboxes. */
import { dirname, resolve } from 'node:path';
import { isMac } from '../common/platform.ts';
import { PrivateRefusal } from '../common/protocol/refusal.ts';
import { quoteText } from '../common/protocol/validation.ts';
import { isWithin } from '../os/paths.ts';
import { expandHome } from './git/config.ts';
import { isTrustedLocation, type PathTrust } from './path-trust.ts';
import { findCoveringGrant, type GeneratedFile, type Grant, type StoredDirectory } from './plan.ts';
import { computeSha256, formatRule, type Policy, type Rule } from './policy.ts';
import { containsSystemFiles, isSandboxInternalPath } from './system-grants.ts';
import { type CacheHost, findHostCachePath } from './tools/cache-locations.ts';
import type { CacheDefinition } from './tools/cache-schema.ts';
import { TOOLS } from './tools/catalog.ts';

const PERSIST_PREFIX = 'persist.';

/** Whether the stored directory `name` is an entry of `filesystem.persist`, as opposed to a cache. */
export const isPersistName = (name: string): boolean => name.startsWith(PERSIST_PREFIX);

/** Returns the stored directory name of a session's home. Its readable part omits assignments, which may be secret. */
export function getSessionDirectoryName(sessionName: string): string {
  const readableName = sessionName.replace(/\S+/g, (word) => (word.includes('=') ? '' : word)).replace(/[^\w-]+/g, '_');
  return `${PERSIST_PREFIX}session.${readableName.slice(-32)}.${computeSha256(sessionName).slice(0, 8)}`;
}

interface StoreInputs extends CacheHost, PathTrust {
  readonly policy: Policy;
  readonly grants: readonly Grant[];
  readonly files: readonly GeneratedFile[];
}

/** Returns a path inside `directory` that the sandbox provides, and that a stored directory would cover. */
const findProvidedPath = ({ grants, files }: StoreInputs, directory: string): string | undefined =>
  [...grants, ...files].find(({ path }) => isWithin(path, directory))?.path;

function resolvePersistRule(rule: Rule, inputs: StoreInputs): StoredDirectory {
  const path = resolve(expandHome(rule.value, inputs.home));
  const overlappingPath = findCoveringGrant(inputs, path)?.path ?? findProvidedPath(inputs, path);
  if (overlappingPath !== undefined) {
    const reason = `"${formatRule(rule)}" overlaps ${quoteText(overlappingPath)}, which is granted or generated`;
    throw new PrivateRefusal('INVALID_POLICY', `${rule.origin}: ${reason}. Name a directory that does not.`);
  }
  const relativePath = path.slice(inputs.home.length + 1);
  const readableName = relativePath.replace(/[^\w-]+/g, '_').slice(0, 40);
  return { name: `${PERSIST_PREFIX}${readableName}.${computeSha256(relativePath).slice(0, 8)}`, path };
}

function resolveCache(cache: CacheDefinition, inputs: StoreInputs): StoredDirectory[] {
  const { home, tracker } = inputs;
  const defaultPath = expandHome((isMac && cache.macosPath) || cache.path, home);
  const hostPath = findHostCachePath(cache, defaultPath, inputs);
  const hostDirectory = tracker.resolvePath(hostPath);
  const isUsable =
    !isMac &&
    !isWithin(home, hostDirectory.path) &&
    !containsSystemFiles(hostDirectory.path) &&
    !isSandboxInternalPath(hostPath) &&
    isTrustedLocation(inputs, hostDirectory);
  const isAtHostPath = isUsable && (cache.pathVariable !== undefined || cache.pathSettings.length > 0);
  const isRelocated =
    !!cache.relocationVariable &&
    inputs.grants.some(({ path, source }) => source === 'toolchain' && isWithin(path, defaultPath));
  const pathVariable = isAtHostPath ? cache.pathVariable : isRelocated ? cache.relocationVariable : undefined;
  const path = isAtHostPath ? hostPath : `${defaultPath}${isRelocated ? '-cache' : ''}`;
  // A policy that grants the host's cache gets it. A toolchain or a system directory may contain the mount point.
  const grant = findCoveringGrant(inputs, path);
  const isMountable =
    (grant?.source === 'toolchain' || grant?.source === 'system') && isAtHostPath && hostDirectory.stats;
  if ((grant && !isMountable) || findProvidedPath(inputs, path) !== undefined) return [];
  const hasImports = isUsable && cache.imports.length > 0 && hostDirectory.stats?.isDirectory();
  const hostCache = hasImports ? { ...cache, path: hostDirectory.path } : undefined;
  // A redirect of the parent directory would not apply behind a symlink.
  const parentVariable = tracker.resolvePath(dirname(path)).links.length > 0 ? undefined : cache.parentVariable;
  return [
    { name: cache.name, path, isAtHostPath, pathVariable, hostPath: hostDirectory.path, parentVariable, hostCache },
  ];
}

/** A directory inside another is omitted, since it is stored with that one. */
export function resolveStoredDirectories(inputs: StoreInputs): StoredDirectory[] {
  const { persist, toolchains } = inputs.policy;
  const caches = toolchains ? TOOLS.flatMap((tool) => tool.caches) : [];
  const directories = [
    ...persist.map((rule) => resolvePersistRule(rule, inputs)),
    ...caches.flatMap((cache) => resolveCache(cache, inputs)),
  ];
  return directories.filter(({ path }, index) =>
    directories.every((other, otherIndex) => (other.path === path ? otherIndex >= index : !isWithin(path, other.path))),
  );
}
