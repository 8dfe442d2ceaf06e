/** Resolves a request to its plan, backend and sandbox specification. */
import type { Limits } from '../common/protocol/quantities.ts';
import { Refusal } from '../common/protocol/refusal.ts';
import type { Request } from '../common/protocol/requests.ts';
import type { BackendName } from '../common/protocol/results.ts';
import type { UserAccount } from '../os/user-account.ts';
import { selectToolVariables } from '../policy/environment.ts';
import { resolveSecrets, type SecretStore } from '../policy/secrets/grants.ts';
import type { Backend, SandboxOptions } from '../sandbox/backend.ts';
import type { BackendSelector } from '../sandbox/backends/selection.ts';
import { SandboxTerminatedError } from '../sandbox/launcher/launcher.ts';
import type { SandboxSpec } from '../sandbox/sandbox.ts';
import type { CachedPlan, PlanCache } from '../workspace/plan-cache.ts';
import type { Output } from './output.ts';
import { type Caller, narrowLimits, createProcessSpec } from './process-spec.ts';
import type { Run } from './run.ts';
import type { JobSpec } from './runtimes/process.ts';

export type ConfinementRequest = Pick<Request<'run'>, 'policy' | 'workspace' | 'backend' | 'caller'> & {
  /** Under a root daemon, the user that the job runs as. Set from the peer credentials, never from the request. */
  readonly account?: UserAccount | undefined;
  /** Set for a sender that is not an owner: its variables could add hosts to the allow-list or name files to read. */
  readonly ignoresToolVariables?: boolean;
  /** Set for a sender that is not an owner. */
  readonly workspaceRoots?: readonly string[] | undefined;
  readonly isStaged?: boolean;
};

/** Creates a run's output once its limits are known. */
export type OutputFactory = (limits: Limits) => Output;

export interface AcquireRequest {
  readonly spec: JobSpec;
  readonly run: Run;
  /** Disposing this stack releases the sandbox, whether or not the job started. */
  readonly cleanup: AsyncDisposableStack;
}

export const SYSTEM_PATH = '/usr/local/bin:/usr/bin:/bin';

const isIsolate = ({ code, runtime = 'isolate' }: JobSpec['request']): boolean =>
  code !== undefined && runtime === 'isolate';

export const getEffectivePolicy = (request: ConfinementRequest): NonNullable<ConfinementRequest['policy']> =>
  request.policy ?? (request.workspace === undefined ? 'sealed' : 'workspace');

/** Returns the name of the effective policy, or undefined for an inline policy. */
export function getPolicyName(confinement: ConfinementRequest): string | undefined {
  const policy = getEffectivePolicy(confinement);
  return typeof policy === 'string' ? policy : undefined;
}

export function createJobSpec(
  cachedPlan: CachedPlan,
  caller: Caller,
  policyLimits: CachedPlan['plan']['policy']['limits'],
  request: JobSpec['request'],
  createOutput: OutputFactory,
  isSession = Boolean(request.pty ?? request.session),
): JobSpec {
  const limits = narrowLimits(policyLimits, request.limits, isSession);
  return { request, limits, processSpec: createProcessSpec(cachedPlan, caller, request), output: createOutput(limits) };
}

export class Planner {
  readonly planCache: PlanCache;
  readonly backends: BackendSelector;
  readonly #vault: SecretStore;
  readonly #daemonToolEnv = selectToolVariables(process.env);

  constructor(planCache: PlanCache, backends: BackendSelector, vault: SecretStore) {
    this.planCache = planCache;
    this.backends = backends;
    this.#vault = vault;
  }

  /** Without `request.caller`, the daemon's own PATH and environment apply. */
  resolvePlan(request: ConfinementRequest): CachedPlan {
    const { workspace, caller, account } = request;
    const callerEnv = request.ignoresToolVariables ? {} : caller?.env;
    return this.planCache.get({
      policy: getEffectivePolicy(request),
      workspace,
      workspaceRoots: request.workspaceRoots,
      isStaged: request.isStaged,
      searchPath: caller?.path ?? process.env.PATH ?? SYSTEM_PATH,
      configHome: callerEnv?.XDG_CONFIG_HOME ?? (account ? undefined : process.env.XDG_CONFIG_HOME),
      toolEnv: callerEnv ? selectToolVariables(callerEnv) : account ? {} : this.#daemonToolEnv,
      account,
    });
  }

  selectBackend({ plan }: CachedPlan, backendName: BackendName | undefined, isStaged = false): Promise<Backend> {
    return this.backends.selectBackend(backendName, { plan, isStaged });
  }

  async createSandboxSpec(cachedPlan: CachedPlan, backend: Backend, options: SandboxOptions): Promise<SandboxSpec> {
    const secrets = await resolveSecrets(cachedPlan.plan.policy.secrets, this.#vault, process.env);
    return { cachedPlan, backend, options, secrets };
  }

  /** Returns the plan for one job's sandbox. An isolate has no file system access, so its plan grants no files. */
  getJobPlan(cachedPlan: CachedPlan, request: JobSpec['request']): CachedPlan {
    return isIsolate(request) ? this.planCache.getNetworkOnlyPlan(cachedPlan.plan) : cachedPlan;
  }

  /** `cachedPlan` must be the result of `getJobPlan`. */
  createOneShotSpec(cachedPlan: CachedPlan, { request, limits }: JobSpec, backend: Backend): Promise<SandboxSpec> {
    const hasGuests = request.code !== undefined;
    const sandboxLimits = isIsolate(request) ? { ...limits, disk: 2 ** 20 } : limits;
    return this.createSandboxSpec(cachedPlan, backend, { limits: sandboxLimits, hasGuests });
  }

  /** Maps SandboxTerminatedError to NO_BACKEND and invalidates the backend probes. Returns other errors unchanged. */
  translateError(error: unknown): unknown {
    if (!(error instanceof SandboxTerminatedError)) return error;
    this.backends.invalidateProbes();
    const message = `The sandbox could not be created, so the job was not started: ${error.message}. See \`cordon doctor\`.`;
    return new Refusal('NO_BACKEND', message);
  }
}
