import { isDeepStrictEqual } from 'node:util';
import { canCallMethod, type Principal } from '../access/authorize.ts';
import { getBudgetScopes } from '../access/budgets/scopes.ts';
import { retainedParamsQuota } from '../common/heap-quota.ts';
import { Refusal } from '../common/protocol/refusal.ts';
import type { Request } from '../common/protocol/requests.ts';
import type { PersistentSandbox } from '../jobs/persistent/persistent-sandbox.ts';
import { type ConfinementRequest, getPolicyName } from '../jobs/planner.ts';
import { tryLstat } from '../os/paths.ts';
import type { Plan } from '../policy/plan.ts';
import { getStageRoots } from '../workspace/staging/roots.ts';
import { AuditScope } from './audit-scope.ts';
import { admitRequest, resolveAuthorizedPlan, sanitizeConfinement, trackAuthorization } from './authorization.ts';
import type { Settings } from './config/settings.ts';
import { createAuditContext, type RequestContext } from './request-context.ts';

/** The daemon applies staged changes with its own credentials, so the peer's uid must own a staged workspace. */
function assertOwnsWorkspace({ peer: { account } }: RequestContext, { workspace }: Plan): void {
  if (!account || !workspace || tryLstat(workspace.path)?.uid === account.uid) return;
  throw new Refusal('FORBIDDEN', `writes: "staged" requires that uid ${account.uid} owns ${workspace.path}.`);
}

/** A fork resolves its parent's policy and workspace by name, and either name may now resolve differently. */
function assertSamePlan(
  { services }: RequestContext,
  confinement: ConfinementRequest,
  parent: PersistentSandbox,
): void {
  const { id } = parent.options;
  const parentPlan = parent.sandbox.spec.cachedPlan.plan;
  const { plan } = services.planner.resolvePlan(confinement);
  if (plan.hash === parentPlan.hash && isDeepStrictEqual(getStageRoots(plan), getStageRoots(parentPlan))) return;
  const cause = `The policy or the workspace location of sandbox ${id} has changed since it was opened`;
  throw new Refusal('FORBIDDEN', `${cause}, so it cannot be forked. Restore it, or open a new sandbox.`);
}

/** Opens a staged sandbox with the parameters of `parent` and a copy of its staged changes, and returns its id. */
export function forkSandbox(context: RequestContext, parent: PersistentSandbox): Promise<string> {
  const { request } = context.services.registrations.getEntry(parent);
  return openSandbox(context, { ...request, writes: 'staged' }, parent);
}

/** Opens a persistent sandbox and returns its id. It is admitted like a job, because the file methods run no job. */
export async function openSandbox(
  context: RequestContext,
  request: Request<'sandbox.open'>,
  parent?: PersistentSandbox,
): Promise<string> {
  const { services, settings, principal, owner, peer, connection } = context;
  const { writes } = request;
  const confinement = { ...sanitizeConfinement(context, request), ...(writes === 'staged' && { isStaged: true }) };
  const access = { method: parent ? 'sandbox.fork' : 'sandbox.open', confinement } as const;
  let cachedPlan = resolveAuthorizedPlan(context, access);
  if (parent) assertSamePlan(context, confinement, parent);
  await services.secrets.loadGrants(cachedPlan.plan.policy.secrets, services.vault);
  let budgetScopes = getBudgetScopes(settings.config, principal);
  const auditContext = createAuditContext(context, cachedPlan.plan);
  const { revocationSignal } = peer;
  const signal = revocationSignal
    ? AbortSignal.any([connection.closeSignal, revocationSignal])
    : connection.closeSignal;
  const budgetRequest = { call: access.method, context: auditContext, signal };
  const params = parent ? { ...request, sandbox: parent.options.id } : request;
  const admission = await admitRequest(context, { access, cachedPlan, params, budgetScopes, budgetRequest });
  cachedPlan = admission.confirmPlan({ shouldRevalidate: admission.approvalId !== undefined });
  const { plan } = cachedPlan;
  if (writes === 'staged') assertOwnsWorkspace(context, plan);

  using rollback = new DisposableStack();
  rollback.use(retainedParamsQuota.reserve(JSON.stringify(request)));
  rollback.use(services.registrations.reserveSlot(principal));
  const openRequest = { ...request, caller: confinement.caller };
  const persistentSandbox = await services.sandboxes.openSandbox(cachedPlan, openRequest, owner, signal, parent);
  const sandbox = persistentSandbox.options.id;
  const closeSandbox = async (reason: string): Promise<void> => services.sandboxes.closeSandbox(sandbox, owner, reason);
  const subject = { getRedaction: () => persistentSandbox.sandbox.redaction, getBudgetScopes: () => budgetScopes };
  const auditScope = new AuditScope(services, { ...auditContext, sandbox }, subject);
  try {
    const policy = getPolicyName(confinement);
    auditScope.append({
      type: 'sandbox.open',
      sandbox,
      policy,
      workspace: plan.workspace?.path,
      writes,
      parent: parent?.options.id,
    });
    const resources = rollback.move();
    services.registrations.addEntry(persistentSandbox, { request, confinement, auditScope, resources });
    persistentSandbox.sandbox.listeners.defaultListener = auditScope;
    const onRevoke = (reason: string): void => {
      closeSandbox(reason).catch((err: unknown) => services.log.debug({ err }, 'the sandbox was already closing'));
    };
    const onRenew = ({ config }: Settings, reloadedPrincipal: Principal): void => {
      budgetScopes = getBudgetScopes(config, reloadedPrincipal);
      if (!canCallMethod(reloadedPrincipal, 'ports.expose')) persistentSandbox.ports.closeAllPorts();
    };
    resources.use(trackAuthorization(context, access, plan, { onRevoke, onRenew }));
    return sandbox;
  } catch (error) {
    await closeSandbox(`${access.method} failed`);
    throw error;
  }
}
