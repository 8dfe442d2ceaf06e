import { getBudgetScopes } from '../access/budgets/scopes.ts';
import { TIME_LIMIT_KEYS } from '../access/budgets/usage.ts';
import type { Slot } from '../access/scheduler.ts';
import type { Method, Request } from '../common/protocol/requests.ts';
import type { RunResult } from '../common/protocol/results.ts';
import { createBufferedOutput } from '../jobs/output.ts';
import { createJobSpec, type OutputFactory } from '../jobs/planner.ts';
import type { Run } from '../jobs/run.ts';
import { AuditedRun } from './audited-run.ts';
import type { AccessRequest } from './authorization.ts';
import { admitRequest, resolveAuthorizedPlan, sanitizeConfinement, trackAuthorization } from './authorization.ts';
import { createAuditContext, type RequestContext } from './request-context.ts';
import type { DaemonServices } from './services.ts';

export interface JobRequest {
  readonly method: Method;
  readonly command: Request<'run'>;
  /** By default, the output is buffered and returned in the result. */
  readonly createOutput?: OutputFactory | undefined;
  /** For a declared tool: its confinement, and the call parameters that are displayed to an approver. */
  readonly toolCall?: { readonly access: AccessRequest; readonly params: object };
}

/** A plan is validated against the file system again if it is older than this when its job starts. */
const MAX_PLAN_AGE_MS = 2;

/**
 * The only path from a request to a running job, for one-shot and persistent sandboxes.
 *
 * Before this, `Connection` has checked the request's size, depth and syntax, and the limits on requests in flight.
 * `RequestHandler.handle` has identified the principal, checked its role and rate limit and that the daemon is not
 * stopping, validated the parameters and audited the request. `checkRunRequest` has checked their combination. For a
 * declared tool, `tools.call` has checked the tool's grant and its arguments. After this, the sandbox's init and the
 * job's supervisor each verify their own confinement before `exec` (`run_supervisor` in native/launcher/supervisor.c).
 */
export async function executeJob(context: RequestContext, run: Run, job: JobRequest): Promise<RunResult> {
  const { services, settings, principal, owner } = context;
  const { planner, budgets } = services;
  const { method, command, toolCall } = job;
  const createOutput: OutputFactory =
    job.createOutput ?? (({ output }) => createBufferedOutput(output, command.encoding));
  const { sandbox: sandboxId, task } = command;
  const params = toolCall?.params ?? command;
  const signal = run.abortSignal;
  using _run = run;

  // 1. Authorize. A persistent sandbox must be the caller's own; its policy was authorized by `sandbox.open`.
  // A one-shot job needs access to its policy, that policy's secrets and its workspace. Caller variables that would
  // widen the policy are dropped.
  const persistentSandbox = sandboxId === undefined ? undefined : services.sandboxes.getSandbox(sandboxId, owner);
  const confinement = persistentSandbox
    ? services.registrations.getEntry(persistentSandbox).confinement
    : sanitizeConfinement(context, command);
  const access = toolCall?.access ?? { method, confinement };
  const cachedPlan = persistentSandbox?.sandbox.spec.cachedPlan ?? resolveAuthorizedPlan(context, access);
  const { plan } = cachedPlan;
  const jobPlan = persistentSandbox ? cachedPlan : planner.getJobPlan(cachedPlan, command);
  const plannedAt = performance.now();
  const isPlanStale = (): boolean => performance.now() - plannedAt > MAX_PLAN_AGE_MS;
  // Not a check: the values of the policy's secrets must be known, so that they are redacted from every record.
  if (!persistentSandbox) await services.secrets.loadGrants(plan.policy.secrets, services.vault);
  // The request may lower the policy's limits but not raise them, and its cwd must be inside the workspace.
  const spec =
    persistentSandbox?.createJobSpec(command, createOutput, run.isBackground || undefined) ??
    createJobSpec(cachedPlan, access.confinement.caller, plan.policy.limits, command, createOutput);
  // A backend must be able to enforce every rule of the plan.
  const backend = persistentSandbox?.sandbox.spec.backend ?? (await planner.selectBackend(jobPlan, command.backend));
  const budgetScopes = getBudgetScopes(settings.config, principal, task);
  // Access is checked again after a reload. From here on, a revoked token or a loss of access cancels the job.
  using _authorization = trackAuthorization(context, access, plan, { onRevoke: (reason) => run.cancel(reason) });

  const auditContext = { ...createAuditContext(context, plan), runId: run.id, sandbox: sandboxId, task };
  using auditedRun = new AuditedRun(context, run, { access, plan, spec, params, auditContext, budgetScopes });
  const confinementInfo = { backend: backend.name, policyHash: plan.hash };
  let result: RunResult;
  try {
    await using cleanup = new AsyncDisposableStack();

    // 2. Refuse an exhausted budget, then wait for approval if a rule matches.
    // `call` identifies the request for the `repeats` budget.
    const { code, runtime, input, stdin, env } = command;
    const { argv, cwd } = spec.processSpec;
    const call = { argv, cwd, code, runtime, input, stdin, env, sandbox: sandboxId, policy: plan.hash };
    const budgetRequest = { limits: spec.limits, cost: access.tool?.cost, call, signal, context: auditContext };
    const admission = await admitRequest(context, { access, cachedPlan, params, budgetScopes, budgetRequest });

    // 3. Schedule. A session counts towards `ceiling.sandboxes`.
    const slot = cleanup.use(await scheduleJob(context, run));

    // 4. Reserve budget. A job that never starts is not charged.
    const reservation =
      budgetScopes.length > 0
        ? await budgets.reserve(budgetScopes, { ...budgetRequest, wrapWait: slot.releaseUntil })
        : undefined;
    cleanup.defer(() => (auditedRun.hasStarted ? reservation?.[Symbol.dispose]() : reservation?.cancel()));
    const limits = { ...spec.limits, ...reservation?.limits };
    const finalSpec = { ...spec, limits, output: auditedRun.observeOutput(spec.output) };

    // Steps 2 to 4 can wait. The configuration, the policy and the approved request must not have changed since step 1.
    const shouldRevalidate = !persistentSandbox && (admission.approvalId !== undefined || isPlanStale());
    const currentPlan = admission.confirmPlan({ shouldRevalidate });

    // 5. Acquire a sandbox.
    let sandboxLease;
    if (persistentSandbox) {
      // A process that outlives its command holds no slot and is charged to no budget.
      const hasTimeBudget = budgetScopes.some(({ budget }) => TIME_LIMIT_KEYS.some((key) => budget[key] !== undefined));
      const isBackgroundAllowed = principal.concurrency === undefined && !hasTimeBudget;
      sandboxLease = await persistentSandbox.acquireJob({ spec: finalSpec, run, cleanup }, isBackgroundAllowed);
    } else {
      const isUnchanged = currentPlan === cachedPlan && !isPlanStale();
      const finalPlan = isUnchanged ? jobPlan : planner.getJobPlan(currentPlan, command);
      const finalBackend = isUnchanged ? backend : await planner.selectBackend(finalPlan, backend.name);
      const sandboxSpec = await planner.createOneShotSpec(finalPlan, finalSpec, finalBackend);
      sandboxLease = await services.oneShots.acquireSandbox(sandboxSpec, { spec: finalSpec, run, cleanup }, owner);
    }

    // 6. Append `run.start`. This throws if the audit log cannot be written, so the job does not start.
    auditedRun.recordStart(sandboxLease.sandbox, admission.approvalId);

    // 7. Start the job, wait for it to end, and store its changes in the workspace's history.
    result = run.createResult(await run.addChanges(await sandboxLease.runJob()), confinementInfo);
    reservation?.commitUsage(result.usage);
  } catch (error) {
    if (!signal.aborted || error !== signal.reason) {
      const failure = persistentSandbox ? error : planner.translateError(error);
      auditedRun.recordFailure(failure);
      throw failure;
    }
    result = run.createResult({ outcome: 'cancelled' }, confinementInfo);
  }

  // 8. Append `run.end`.
  auditedRun.recordEnd(result);
  return result;
}

interface JobSlot extends Disposable {
  /** Releases the slot until `waitPromise` resolves, then queues for another. */
  readonly releaseUntil: (waitPromise: Promise<void>) => Promise<void>;
}

/**
 * A background process or a session can run for hours, so it takes a slot only if its principal has a `concurrency`
 * limit. `ceiling.sandboxes` bounds both.
 */
async function scheduleJob({ services, principal }: RequestContext, run: Run): Promise<JobSlot> {
  // `services.runs` already includes `run`.
  if (run.isSession) services.sandboxes.assertBelowCeiling(0);
  let slot: Slot | undefined;
  const acquireSlot = async (): Promise<void> => {
    if ((run.isBackground || run.isSession) && principal.concurrency === undefined) return;
    slot = await services.scheduler.admit(principal, { signal: run.abortSignal });
  };
  const releaseSlot = (): void => slot?.[Symbol.dispose]();
  await acquireSlot();
  return {
    releaseUntil(waitPromise) {
      releaseSlot();
      return waitPromise.then(acquireSlot);
    },
    [Symbol.dispose]: releaseSlot,
  };
}

/** Starts the isolate worker for the default policy, so that the first `eval` does not wait for one. Runs no job. */
export async function prewarmDefaultWorker({ planner, oneShots }: DaemonServices, owner: string): Promise<void> {
  const cachedPlan = planner.resolvePlan({});
  const command = { code: '', encoding: 'utf8' } as const;
  const createOutput: OutputFactory = () => createBufferedOutput(1, 'utf8');
  const spec = createJobSpec(cachedPlan, undefined, cachedPlan.plan.policy.limits, command, createOutput);
  const jobPlan = planner.getJobPlan(cachedPlan, command);
  const sandboxSpec = await planner.createOneShotSpec(jobPlan, spec, await planner.selectBackend(jobPlan, undefined));
  await oneShots.prewarmWorker(sandboxSpec, spec, owner);
}
