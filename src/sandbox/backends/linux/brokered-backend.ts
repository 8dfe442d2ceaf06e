import { getErrorMessage } from '../../../common/protocol/refusal.ts';
import type { Availability, BackendName } from '../../../common/protocol/results.ts';
import { getLandlockVersion } from '../../../os/ffi/landlock.ts';
import { findCoveringGrant, type Plan } from '../../../policy/plan.ts';
import type { FileRules } from '../../../workspace/rules/file-rules.ts';
import type { BackendInstance, GetSupervisorSetup, SandboxOptions } from '../../backend.ts';
import type { Launcher } from '../../launcher/launcher.ts';
import type { HostedLayout } from '../hosted/layout.ts';
import { runProbeJob } from '../probe.ts';
import { createBrokerSetup, type NamespaceEmulation } from './broker-config.ts';
import { type Check, encodeChecks, createCommonChecks } from './checks.ts';
import { tryCompileFilters, type Diagnosis, getSocketNotes } from './host.ts';
import type { RootOnlyFiles } from './root-only-files.ts';
import { EMPTY_RULESET, type Ruleset, encodeRuleset } from './rulesets.ts';
import { type Filters, encodeLauncherFilters, type KernelFeatures } from './seccomp-filters.ts';

interface ProbeConfig {
  readonly minAbi: number;
  /** The first Linux version with `minAbi`. */
  readonly minLinuxVersion: string;
  readonly hasNamespaces: boolean;
  readonly diagnoseFailure: (errorMessage: string) => Diagnosis;
}

interface ConfinementConfig {
  readonly layout: HostedLayout;
  readonly sandboxRuleset: Ruleset;
  readonly jobRuleset?: Ruleset;
  /** The backend's checks, which run after those of `createCommonChecks`. */
  readonly checks: readonly Check[];
  readonly emulation?: NamespaceEmulation;
  readonly rules: FileRules;
  readonly diskLimit: number;
}

/** The base of the firejail and landlock backends, which both confine with Landlock, seccomp and the broker. */
export abstract class BrokeredBackend {
  abstract readonly name: BackendName;
  protected readonly abi = getLandlockVersion();
  readonly #canaryPath: string;
  readonly #rootOnlyFiles: RootOnlyFiles;
  #probeResult: { filters: Filters; features: KernelFeatures } | undefined;

  /** `canaryPath` is a daemon file that no sandbox may read. */
  constructor(canaryPath: string, rootOnlyFiles: RootOnlyFiles) {
    this.#canaryPath = canaryPath;
    this.#rootOnlyFiles = rootOnlyFiles;
  }

  abstract openInstance(plan: Plan, options: SandboxOptions, rules: FileRules): Promise<BackendInstance>;

  assertEnforceable(plan: Plan): Promise<void> {
    return this.#rootOnlyFiles.assertNoneReadable(this.name, plan);
  }

  [Symbol.asyncDispose](): Promise<void> {
    this.#rootOnlyFiles[Symbol.dispose]();
    return Promise.resolve();
  }

  /** Runs the probe job in a sandbox with `sealedPlan`. `version` is reported if that succeeds. */
  protected async probeConfinement(sealedPlan: Plan, version: string, config: ProbeConfig): Promise<Availability> {
    const { abi } = this;
    if (abi < config.minAbi) {
      const cause =
        abi === 0 ? 'this kernel has no Landlock, or it is disabled' : `this kernel has only Landlock ABI ${abi}`;
      const fix = `Use Linux ${config.minLinuxVersion} or newer, for ABI ${config.minAbi}, with landlock among its security modules (the lsm= boot option).`;
      return { available: false, cause, fix };
    }
    const features = { abi, sharesHostRoot: true, hasNamespaces: config.hasNamespaces };
    const filters = tryCompileFilters(features);
    if ('cause' in filters) return { available: false, ...filters };
    this.#probeResult = { filters, features };
    try {
      await runProbeJob(this.openInstance.bind(this), sealedPlan, this.#canaryPath);
      return { available: true, version, notes: getSocketNotes(abi) };
    } catch (error) {
      return { available: false, ...config.diagnoseFailure(getErrorMessage(error)) };
    }
  }

  /** Loads the seccomp filters and the sandbox ruleset in `launcher`, and verifies them. */
  protected async confineLauncher(launcher: Launcher, confinement: ConfinementConfig): Promise<GetSupervisorSetup> {
    const { layout, sandboxRuleset, jobRuleset = EMPTY_RULESET, emulation, rules, diskLimit } = confinement;
    const plan = { ...layout.paths.plan, scratch: layout.hostScratch };
    const { redirects, store, home } = layout.paths;
    if (!this.#probeResult) throw new Error(`openInstance requires a successful probeAvailability of ${this.name}`);
    const { filters, features } = this.#probeResult;
    // Inside a grant only the broker hides the canary, so the check opens / to verify that Landlock is active.
    const canaryPath = findCoveringGrant(plan, this.#canaryPath) ? '/' : this.#canaryPath;
    const checks = encodeChecks([...createCommonChecks(canaryPath), ...confinement.checks]);
    await launcher.request(['confine', ...encodeLauncherFilters(filters, plan), ...encodeRuleset(sandboxRuleset)]);
    await Promise.all([
      launcher.request(['check', ...checks]),
      launcher.request(['redirect', redirects.length, ...redirects.flatMap(({ path, target }) => [path, target])]),
    ]);
    // Without namespaces, /proc and the terminals are the host's, and only the launcher may open them.
    const sharedPaths = emulation ? ['/proc', '/dev/pts', '/dev/ptmx', '/dev/pts/ptmx'] : [];
    const readablePaths = [...sandboxRuleset.rules, ...jobRuleset.rules.filter(({ path }) => path.startsWith('/proc/'))]
      .filter(({ path, rights }) => rights.includes('readFile') && !sharedPaths.includes(path))
      .map(({ path }) => path);
    const config = { plan, home, store, rules, features, filters, diskLimit, readablePaths, emulation, jobRuleset };
    const getBrokerFields = createBrokerSetup({ ...config, sessionHomePath: layout.sessionHomePath });
    return (explain) => [...checks, ...getBrokerFields(explain)];
  }
}
