/** Resolves a request to a plan that its principal may use, and obtains any approval that it needs. */
import { resolve } from 'node:path';
import { getApprovalReasons, type ApprovalSubject } from '../access/approval-subject.ts';
import type { ApprovalGrant } from '../access/approvals.ts';
import {
  authorizeMethod,
  authorizePolicy,
  authorizeSecrets,
  authorizeWorkspace,
  isOwner,
  type Principal,
} from '../access/authorize.ts';
import type { BudgetRequest } from '../access/budgets/budgets.ts';
import type { BudgetScope } from '../access/budgets/scopes.ts';
import type { Tool } from '../access/tools.ts';
import type { AuditContext } from '../audit/events.ts';
import { Refusal } from '../common/protocol/refusal.ts';
import type { Method } from '../common/protocol/requests.ts';
import { type ConfinementRequest, getEffectivePolicy, SYSTEM_PATH } from '../jobs/planner.ts';
import { FsDependencyTracker } from '../os/fs-dependency-tracker.ts';
import { type UserAccount, withFsCredentials } from '../os/user-account.ts';
import type { Plan } from '../policy/plan.ts';
import type { CachedPlan } from '../workspace/plan-cache.ts';
import type { Settings } from './config/settings.ts';
import type { RequestContext } from './request-context.ts';

/** The method and confinement that a principal requests. */
export interface AccessRequest {
  readonly method: Method;
  readonly confinement: ConfinementRequest;
  /** A declared tool defines its own policy, and may define its own workspace. */
  readonly tool?: Tool | undefined;
  /** Called if the request must wait for an approver. */
  readonly onApproval?: (reasons: readonly string[]) => void;
}

/**
 * Returns the confinement of `request` without the fields that its sender may not set. PATH grants toolchain
 * directories, so it is kept only if the job runs with the sender's credentials.
 */
export function sanitizeConfinement(context: RequestContext, request: ConfinementRequest): ConfinementRequest {
  const { principal, peer } = context;
  const { policy, workspace, backend, caller } = request;
  const { account, isDaemonUser } = peer;
  if (isOwner(principal) && isDaemonUser) return { policy, workspace, backend, caller };
  const path = (isDaemonUser || account ? caller?.path : undefined) ?? SYSTEM_PATH;
  const ignoresToolVariables = !isOwner(principal);
  return {
    policy,
    workspace,
    backend,
    caller: { ...caller, path, env: caller?.env ?? {} },
    account,
    ignoresToolVariables,
    workspaceRoots: getWorkspaceRoots(principal),
  };
}

/** Returns undefined for an owner, who may use any directory. */
export const getWorkspaceRoots = (principal: Principal): readonly string[] | undefined =>
  isOwner(principal) ? undefined : principal.workspaces;

/** Resolves the symlinks in `path` with the file system credentials of `account`. */
export const resolveRealPath = (path: string, account: UserAccount | undefined): string =>
  withFsCredentials(account, () => new FsDependencyTracker().resolvePath(path).path);

/** Checks the policy name and `workspace`, except where a declared tool defines them. */
function authorizeNames(principal: Principal, { confinement, tool }: AccessRequest, workspace?: string): void {
  if (!tool) authorizePolicy(principal, getEffectivePolicy(confinement));
  if (workspace !== undefined && tool?.workspace === undefined) authorizeWorkspace(principal, workspace);
}

function authorizePlan(principal: Principal, access: AccessRequest, { workspace, grants, policy }: Plan): void {
  authorizeNames(principal, access, workspace?.path);
  for (const { path, source } of grants)
    if (source === 'git' || source === 'checkout') authorizeWorkspace(principal, path);
  authorizeSecrets(principal, Object.keys(policy.secrets));
}

/** Names are checked before any policy file is read, so a refusal reveals nothing about files outside the grants. */
export function resolveAuthorizedPlan(context: RequestContext, access: AccessRequest): CachedPlan {
  const { services, principal, auditContext } = context;
  const { workspace, account } = access.confinement;
  if (!isOwner(principal)) {
    authorizeNames(principal, access, workspace && resolve(workspace));
    authorizeNames(principal, access, workspace && resolveRealPath(workspace, account));
  }
  const cachedPlan = services.planner.resolvePlan(access.confinement);
  auditContext.policyHash = cachedPlan.plan.hash;
  authorizePlan(principal, access, cachedPlan.plan);
  return cachedPlan;
}

interface AuthorizationHooks {
  readonly onRevoke: (reason: string) => void;
  /** Called after a reload that still allows the access, with the new settings. */
  readonly onRenew?: (settings: Settings, principal: Principal) => void;
}

/** Calls `onRevoke` when the token is revoked or a reload disallows `access`. Throws if a reload already has. */
export function trackAuthorization(
  context: RequestContext,
  access: AccessRequest,
  plan: Plan,
  { onRevoke, onRenew }: AuthorizationHooks,
): Disposable {
  const { services, peer } = context;
  const validateAccess = (settings: Settings): void => {
    const principal = peer.resolvePrincipal(settings);
    authorizeMethod(principal, access.method);
    if (access.tool) settings.manifest.find(principal, access.tool.name);
    authorizePlan(principal, access, plan);
    onRenew?.(settings, principal);
  };
  if (services.settings !== context.settings) validateAccess(services.settings);
  return services.authorizations.addEntry({ signal: peer.revocationSignal, validateAccess, onRevoke });
}

interface AdmissionRequest {
  readonly access: AccessRequest;
  readonly cachedPlan: CachedPlan;
  /** The request parameters that are displayed to an approver. */
  readonly params: object;
  readonly budgetScopes: readonly BudgetScope[];
  readonly budgetRequest: Pick<BudgetRequest, 'cost' | 'call'> & { context: AuditContext; signal: AbortSignal };
}

interface Admission {
  /** Undefined if no approval rule matched. */
  readonly approvalId: string | undefined;
  /**
   * Call once, after the last wait. Throws if the configuration, the policy or the approved request has changed.
   * With `shouldRevalidate`, the plan is resolved and authorized again.
   */
  confirmPlan(options: { shouldRevalidate: boolean }): CachedPlan;
}

/**
 * Checks the budgets, then waits for an approver if an approval rule matches. Rejects with BUDGET_EXCEEDED,
 * APPROVAL_DENIED, or the reason of `budgetRequest.signal`.
 */
export async function admitRequest(context: RequestContext, request: AdmissionRequest): Promise<Admission> {
  const { services, settings } = context;
  const { access, cachedPlan, params, budgetScopes, budgetRequest } = request;
  const rules = settings.config.approvals;
  services.budgets.checkRequest(budgetScopes, budgetRequest);
  const secrets = Object.keys(cachedPlan.plan.policy.secrets);
  const reasons = getApprovalReasons(rules, { policies: cachedPlan.plan.extendsChain, secrets, tool: access.tool });
  // The subject is displayed to the approver, and the approval is valid only for an identical subject.
  const createSubject = (plan: Plan): ApprovalSubject => {
    const { method, confinement } = access;
    const [policy, workspace] = [getEffectivePolicy(confinement), plan.workspace?.path];
    return {
      method,
      request: { ...params, policy, workspace, caller: confinement.caller, uid: plan.account.uid },
      policyHash: plan.hash,
      manifestHash: method === 'tools.call' ? services.settings.manifest.hash : undefined,
    };
  };
  let grant: ApprovalGrant | undefined;
  if (reasons.length > 0) {
    const approvalRequest = { subject: createSubject(cachedPlan.plan), reasons, timeoutMs: rules.timeout };
    const { context: auditContext, signal } = budgetRequest;
    access.onApproval?.(reasons);
    grant = await services.approvals.requestApproval(context, { ...approvalRequest, context: auditContext, signal });
  }
  return {
    approvalId: grant?.approval,
    confirmPlan({ shouldRevalidate }) {
      if (services.settings.hash !== settings.hash)
        throw new Refusal('BUSY', `The configuration changed while ${access.method} was pending. Retry it.`);
      const currentPlan = shouldRevalidate ? resolveAuthorizedPlan(context, access) : cachedPlan;
      if (grant) grant.redeem(createSubject(currentPlan.plan));
      else if (currentPlan.plan.hash !== cachedPlan.plan.hash)
        throw new Refusal('BUSY', `The policy changed while ${access.method} was pending. Retry it.`);
      return currentPlan;
    },
  };
}
