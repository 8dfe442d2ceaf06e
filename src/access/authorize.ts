/** Identifies a caller and checks its permissions. Each `authorize…` function returns nothing or throws FORBIDDEN. */
import { posix } from 'node:path';
import { Refusal } from '../common/protocol/refusal.ts';
import type { Method } from '../common/protocol/requests.ts';
import { quoteText } from '../common/protocol/validation.ts';
import { METHOD_RULES, type MethodRules } from './method-rules.ts';
import type { AdmissionConfig, PrincipalConfig } from './schema.ts';

export interface Principal extends PrincipalConfig {
  readonly name: string;
  /** True for the daemon's own user when no principals are configured. */
  readonly implicit: boolean;
}

export interface Credentials {
  /** The socket peer's uid, as reported by the kernel. */
  readonly uid: number;
  /** The result of `TokenStore.authenticate`. */
  readonly token?: { readonly principal: string } | undefined;
}

const IMPLICIT_OWNER: Principal = {
  ...{ name: 'owner', implicit: true, roles: ['owner'], uids: [], exposePorts: true, declaredToolsOnly: false },
  ...{ policies: [], workspaces: [], tools: [], secrets: [], tasks: [], sandboxes: Infinity },
};

const createForbiddenError = (message: string): Refusal => new Refusal('FORBIDDEN', message);
const formatAllowedNames = (names: readonly string[]): string => `Allowed: ${names.join(', ') || 'none'}.`;

/** A token takes precedence: if its principal is not configured, there is no fallback to `uid`. */
export function identifyPrincipal(config: AdmissionConfig, daemonUid: number, { uid, token }: Credentials): Principal {
  if (token) {
    const name = token.principal;
    const principal = config.principals?.get(name);
    if (principal) return { ...principal, name, implicit: false };
    throw createForbiddenError(`The token belongs to ${quoteText(name)}, which is not a configured principal.`);
  }
  if (!config.principals && uid === daemonUid) return IMPLICIT_OWNER;
  for (const [name, principal] of config.principals ?? []) {
    if (principal.uids.includes(uid)) return { ...principal, name, implicit: false };
  }
  const hint = 'Send a token: the operator creates one with "cordon token create".';
  throw createForbiddenError(`No principal has uid ${uid}. ${hint}`);
}

export const isOwner = ({ roles }: Principal): boolean => roles.includes('owner');
export const isApprover = (principal: Principal): boolean => isOwner(principal) || principal.roles.includes('approver');
const isAgent = ({ roles }: Principal): boolean => roles.includes('agent');
const canRunCommands = (principal: Principal): boolean => isAgent(principal) && !principal.declaredToolsOnly;

const PERMISSION_CHECKS: Readonly<Record<MethodRules['permission'], (principal: Principal) => boolean>> = {
  anyone: () => true,
  owner: isOwner,
  approver: isApprover,
  agent: isAgent,
  runCommands: canRunCommands,
  exposePorts: (principal) => canRunCommands(principal) && principal.exposePorts,
};

export const canCallMethod = (principal: Principal, method: Method): boolean =>
  isOwner(principal) ||
  (Object.hasOwn(METHOD_RULES, method) && PERMISSION_CHECKS[METHOD_RULES[method].permission](principal));

export function authorizeMethod(principal: Principal, method: Method): void {
  if (canCallMethod(principal, method)) return;
  const hint = principal.declaredToolsOnly ? ' It is limited to declared tools: see tools.list.' : '';
  throw createForbiddenError(`"${principal.name}" may not call ${quoteText(method)}.${hint}`);
}

type ResourceKind = 'policies' | 'tools' | 'secrets' | 'tasks';

export const canUseResource = (principal: Principal, kind: ResourceKind, name: string): boolean =>
  isOwner(principal) || principal[kind].includes(name);

/** `policy` is the requested or default policy. Not called for a declared tool's policy, which needs no grant. */
export function authorizePolicy(principal: Principal, policy: string | object): void {
  if (typeof policy === 'string' ? canUseResource(principal, 'policies', policy) : isOwner(principal)) return;
  const action = typeof policy === 'string' ? `use the policy ${quoteText(policy)}` : 'send an inline policy or a file';
  throw createForbiddenError(`"${principal.name}" may not ${action}. ${formatAllowedNames(principal.policies)}`);
}

/** `workspace` must be a real path. Roots are not resolved, so replacing a root with a symlink grants nothing. */
export const canUseWorkspace = (principal: Principal, workspace: string): boolean =>
  isOwner(principal) ||
  principal.workspaces.some((root) => posix.join(workspace, '/').startsWith(posix.join(root, '/')));

export function authorizeWorkspace(principal: Principal, workspace: string): void {
  if (canUseWorkspace(principal, workspace)) return;
  // The message omits `workspace`, which would disclose a symlink's target.
  const allowedHint = formatAllowedNames(principal.workspaces);
  throw createForbiddenError(`"${principal.name}" may not use the requested workspace. ${allowedHint}`);
}

/** `secrets` are the names in the resolved policy. A declared tool's policy is checked too. */
export function authorizeSecrets(principal: Principal, secrets: readonly string[]): void {
  for (const name of secrets) {
    if (canUseResource(principal, 'secrets', name)) continue;
    throw createForbiddenError(`The policy uses the secret ${quoteText(name)}, which "${principal.name}" may not use.`);
  }
}
