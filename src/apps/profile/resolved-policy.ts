import { cpSync, existsSync, mkdtempDisposableSync, symlinkSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { resolveDaemonPaths } from '../../common/daemon-paths.ts';
import type { BackendName } from '../../common/protocol/results.ts';
import { getReservedPaths } from '../../daemon/config/reserved-paths.ts';
import type { Config } from '../../daemon/config/schema.ts';
import { loadSettings, getPolicyDirectory, type Settings } from '../../daemon/config/settings.ts';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { getDaemonAccount } from '../../os/user-account.ts';
import { selectToolVariables } from '../../policy/environment.ts';
import { loadPolicy, type PolicySource } from '../../policy/load.ts';
import type { Plan } from '../../policy/plan.ts';
import type { Policy } from '../../policy/policy.ts';
import type { PlanHost, PlanRequest } from '../../policy/resolve.ts';
import { PlanCache } from '../../workspace/plan-cache.ts';
import type { PathInspector } from '../../workspace/rules/path-inspector.ts';
import { RuleStore } from '../../workspace/rules/rule-store.ts';

/** A policy resolved against the current state of the host, as the daemon would resolve it. */
export interface ResolvedPolicy extends Disposable {
  readonly plan: Plan;
  readonly inspector: PathInspector;
  /** The pinned backend, or else the default for this platform. */
  readonly defaultBackend: BackendName;
}

export const loadUserSettings = (): Promise<Settings> => loadSettings(resolveDaemonPaths().configFile, false);

export const getUserPolicyDirectory = (): string => getPolicyDirectory(resolveDaemonPaths().configFile);

export function loadUserPolicy(source: PolicySource): Policy {
  const locations = { policyDirectory: getUserPolicyDirectory(), home: getDaemonAccount().home };
  return loadPolicy(source, locations, new FsDependencyTracker()).policy;
}

/** Loads the `PlanHost` and the configuration that this user's daemon would use. */
export async function loadHost(): Promise<{ host: PlanHost; config: Config }> {
  const { config } = await loadUserSettings();
  const reservedPaths = getReservedPaths(resolveDaemonPaths(), config);
  const host = { account: getDaemonAccount(), policyDirectory: getUserPolicyDirectory(), reserved: reservedPaths };
  return { host, config };
}

/** Returns the plan request that `cordon run` would send from this process's environment. */
export function createPlanRequest(policy: PolicySource, workspace: string | undefined): PlanRequest {
  return { policy, workspace, searchPath: process.env.PATH ?? '', toolEnv: selectToolVariables(process.env) };
}

/** Resolves `policy` for `workspace` without a daemon or a backend. */
export async function resolveUserPolicy(policy: PolicySource, workspace: string | undefined): Promise<ResolvedPolicy> {
  const { host, config } = await loadHost();
  const { stateDir } = resolveDaemonPaths();
  using disposables = new DisposableStack();
  // RuleStore updates records as it reads them, so it gets a copy of the daemon's. It does not write to the quarantine.
  const { path } = disposables.use(mkdtempDisposableSync(join(tmpdir(), 'cordon-profile-')));
  if (existsSync(join(stateDir, 'rules')))
    cpSync(join(stateDir, 'rules'), join(path, 'rules'), { recursive: true, filter: (file) => !file.endsWith('.new') });
  symlinkSync(join(stateDir, 'quarantine'), join(path, 'quarantine'));
  const { plan, inspector } = new PlanCache(host, new RuleStore(path)).get(createPlanRequest(policy, workspace));
  const defaultBackend = config.backends.pin ?? (process.platform === 'darwin' ? 'seatbelt' : 'bubblewrap');
  const resources = disposables.move();
  return { plan, inspector, defaultBackend, [Symbol.dispose]: () => resources.dispose() };
}
