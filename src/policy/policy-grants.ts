import { resolve } from 'node:path';
import { PrivateRefusal, Refusal } from '../common/protocol/refusal.ts';
import { quoteText } from '../common/protocol/validation.ts';
import type { FsDependencyTracker, ResolvedPath } from '../os/fs-dependency-tracker.ts';
import { isWithin, getStatErrorCode } from '../os/paths.ts';
import { expandHome } from './git/config.ts';
import type { GrantSet, GrantAttributes } from './grant-set.ts';
import { findUntrustedLink, type PathTrust } from './path-trust.ts';
import { type Policy, type Rule, formatRule } from './policy.ts';
import { isSandboxInternalPath } from './system-grants.ts';

/** Returns the absolute path of a grant rule, without resolving symlinks. */
export const getGrantPath = ({ value }: Rule, home: string, workspace = '/'): string =>
  resolve(workspace, expandHome(value, home).replace(/^\$WORKSPACE/, '.'));

/** Adds the policy's read, write and socket grants to `grants`. Returns the directories that jobs can modify. */
export function addPolicyGrants(
  policy: Policy,
  workspace: ResolvedPath | undefined,
  { home, mayBeJobWritten }: { readonly home: string } & Pick<PathTrust, 'mayBeJobWritten'>,
  grants: GrantSet,
  tracker: FsDependencyTracker,
): string[] {
  const resolveRule = (rule: Rule, attributes: Omit<GrantAttributes, 'rule'>) => {
    if (!workspace && !expandHome(rule.value, home).startsWith('/')) {
      const message = `"${formatRule(rule)}" needs a workspace, and the request has none.`;
      throw new PrivateRefusal('INVALID_REQUEST', `${rule.origin}: ${message}`, {}, message);
    }
    const target = tracker.resolvePath(getGrantPath(rule, home, workspace?.path));
    return { rule, target, attributes: { ...attributes, rule: formatRule(rule) } };
  };
  const writeGrants = policy.write.map((rule) => resolveRule(rule, { access: 'write', source: 'policy' }));
  const readGrants = policy.read.map((rule) => resolveRule(rule, { access: 'read', source: 'policy' }));
  const socketGrants = policy.sockets.map((rule) => resolveRule(rule, { access: 'read', source: 'socket' }));
  const untrustedRoots = [...(workspace ? [workspace.path] : []), ...writeGrants.map(({ target }) => target.path)];

  for (const { rule, target, attributes } of [...writeGrants, ...readGrants, ...socketGrants]) {
    const createError = (reason: string) =>
      new Refusal('INVALID_POLICY', `${rule.origin}: "${attributes.rule}" ${reason}.`);
    const untrustedLink = findUntrustedLink({ untrustedRoots, mayBeJobWritten }, target);
    if (untrustedLink) {
      const reason = `resolves through the symlink ${quoteText(untrustedLink.path)}, which a job could have created. Grant the symlink's target instead`;
      throw new PrivateRefusal('FORBIDDEN', `${rule.origin}: "${attributes.rule}" ${reason}.`);
    }
    if (isSandboxInternalPath(target.path))
      throw createError("would cover the sandbox's own /proc, /dev or /run. Grant a narrower path");
    if (attributes.source === 'socket' && target.stats && !target.stats.isSocket())
      throw createError('is not a Unix socket');
    const errorCode = target.stats ? undefined : getStatErrorCode(target.path);
    if (errorCode) throw createError(`is not accessible to this user (${errorCode}), so it would grant nothing`);
    const canBeCreated = writeGrants.some(({ target: root }) => root.stats && isWithin(target.path, root.path));
    if (attributes.access === 'write' && !target.stats && !canBeCreated)
      throw createError('does not exist. Create it first');
    grants.add(target, attributes);
  }
  return untrustedRoots;
}
