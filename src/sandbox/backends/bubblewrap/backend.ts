import { closeSync, openSync, statSync } from 'node:fs';
import { LAUNCHER_PATH } from '../../../common/installation.ts';
import { getErrorMessage } from '../../../common/protocol/refusal.ts';
import type { Availability } from '../../../common/protocol/results.ts';
import { wrapFd } from '../../../os/ffi/descriptors.ts';
import { getLandlockVersion } from '../../../os/ffi/landlock.ts';
import type { UserAccount } from '../../../os/user-account.ts';
import { findCoveringGrant, type Plan } from '../../../policy/plan.ts';
import type { FileRules } from '../../../workspace/rules/file-rules.ts';
import type { Backend, BackendInstance, SandboxOptions } from '../../backend.ts';
import { GUEST_FILES } from '../../guest-files.ts';
import { prefixWithCount } from '../../launcher/frames.ts';
import { type HostUser, createInputFd } from '../../launcher/launch.ts';
import { Launcher } from '../../launcher/launcher.ts';
import { getMountedPaths } from '../../sandbox-paths.ts';
import { findScratchHome, type HomeEntry, populateSessionHome } from '../../stores/session-home.ts';
import { createBrokerSetup } from '../linux/broker-config.ts';
import { encodeChecks, createCommonChecks, createNamespaceChecks } from '../linux/checks.ts';
import { findProgram, getSocketNotes, tryCompileFilters } from '../linux/host.ts';
import { IdMaps, ROOT_JOB_USER } from '../linux/id-maps.ts';
import type { MountStep } from '../linux/mount-steps.ts';
import { runMountSteps } from '../linux/mounts.ts';
import { MIN_ABI, EMPTY_RULESET, encodeRuleset } from '../linux/rulesets.ts';
import type { Filters } from '../linux/seccomp-filters.ts';
import { runProbeJob } from '../probe.ts';
import {
  createBubblewrapArguments,
  type Mount,
  createMountSteps,
  SCRATCH_STAT_PATH,
  createSocketRuleset,
  createOverlaySteps,
  listStagedGrants,
} from './compile.ts';
import { diagnoseFailure } from './diagnosis.ts';

interface BubblewrapSettings {
  readonly path: string | undefined;
  /** The path of a daemon file that no sandbox may read. */
  readonly canaryPath: string;
}

interface Installation {
  readonly path: string;
  /** If false, only the seccomp filter prevents a job from creating a user namespace. */
  readonly canDisableUserns: boolean;
  readonly filters: Filters;
}

const NAMESPACE_TYPES = ['mnt', 'user', 'pid', 'net', 'ipc', 'uts', 'cgroup'];

/** Delays the spawn of a replacement idle launcher, so that it does not compete with the starting job for CPU time. */
const IDLE_LAUNCHER_DELAY_MS = 8;

const getHostUser = (account: UserAccount): HostUser | undefined =>
  account.isHostRoot ? ROOT_JOB_USER : account.groups && account;

const listGuestMounts = (): Mount[] =>
  GUEST_FILES.map(({ hostPath, sandboxPath: path }) => {
    const stats = statSync(hostPath);
    const tree = { path: hostPath, isWritable: false, owner: stats };
    return { path, isDirectory: stats.isDirectory(), steps: [{ kind: 'host', path, tree }] };
  });

const isEntryStep = (step: MountStep): step is MountStep & HomeEntry =>
  ['directory', 'file', 'symlink'].includes(step.kind);

const createArgv = (plan: Plan, { path, canDisableUserns }: Installation): string[] => [
  path,
  ...createBubblewrapArguments(plan, canDisableUserns),
];

/** bubblewrap creates the namespaces, and the launcher mounts the plan's grants into them from outside. */
export class Bubblewrap implements Backend {
  readonly name = 'bubblewrap';
  readonly findUnsupportedRule = (): undefined => undefined;
  readonly getHostUser = ({ account }: Plan): HostUser | undefined => getHostUser(account);
  readonly #features = { abi: getLandlockVersion(), sharesHostRoot: false, hasNamespaces: true };
  readonly #settings: BubblewrapSettings;
  readonly #idMaps = new IdMaps();
  /** bubblewrap executes the launcher through this descriptor, since the installation is not mounted in a sandbox. */
  readonly #launcherFd = openSync(LAUNCHER_PATH, 'r');
  #installation: Installation | undefined;
  /** A started launcher with no grants mounted, for the next job whose policy has no pre-warmed sandbox. */
  #idleLauncher: { argv: string; launcherPromise: Promise<Launcher | undefined> } | undefined;
  #idleLauncherTimer: NodeJS.Timeout | undefined;

  constructor(settings: BubblewrapSettings) {
    this.#settings = settings;
  }

  async probeAvailability(sealedPlan: Plan): Promise<Availability> {
    const program = await findProgram('bubblewrap', 'bwrap', this.#settings.path);
    if ('cause' in program) return { available: false, ...program };
    const filters = tryCompileFilters(this.#features);
    if ('cause' in filters) return { available: false, ...filters };
    const canDisableUserns = program.version.localeCompare('0.8', 'en', { numeric: true }) >= 0;
    const installation = (this.#installation = { path: program.path, canDisableUserns, filters });
    try {
      await runProbeJob(this.openInstance.bind(this), sealedPlan, this.#settings.canaryPath);
    } catch (error) {
      return { available: false, ...diagnoseFailure(getErrorMessage(error)) };
    }
    this.#spawnIdleLauncher(sealedPlan, installation);
    return { available: true, version: program.version, notes: getSocketNotes(this.#features.abi) };
  }

  async openInstance(
    plan: Plan,
    options: SandboxOptions,
    rules: FileRules,
    isUrgent: boolean,
  ): Promise<BackendInstance> {
    const installation = this.#installation;
    if (!installation) throw new Error('openInstance requires a successful probeAvailability of bubblewrap');
    const { filters } = installation;
    const features = this.#features;
    const { canaryPath } = this.#settings;
    const checks = encodeChecks([
      ...createNamespaceChecks(NAMESPACE_TYPES),
      // If a grant contains `canaryPath`, only the broker hides the file, so init can open it.
      ...createCommonChecks(findCoveringGrant(plan, canaryPath) ? undefined : canaryPath),
      { name: 'readonly', path: '/', failureMessage: 'the root directory is writable' },
    ]);
    const { stageDirectory, sessionHome } = options;
    let steps = createMountSteps(plan, options, options.hasGuests ? listGuestMounts() : []);
    const sessionHomePath = sessionHome && findScratchHome(plan);
    if (sessionHome && sessionHomePath) {
      populateSessionHome(sessionHome, sessionHomePath, steps.filter(isEntryStep));
      steps = steps.filter((step) => !isEntryStep(step) || !step.path.startsWith(`${sessionHomePath}/`));
    }
    const idleLauncher = isUrgent ? await this.#takeIdleLauncher(plan, installation) : undefined;
    const launcher = idleLauncher ?? (await this.#startLauncher(plan, installation));
    const runSteps = (mountSteps: readonly MountStep[]): Promise<void> =>
      runMountSteps(launcher, mountSteps, getHostUser(plan.account), this.#idMaps);
    try {
      await runSteps(steps);
      // A staged file reaches the workspace only when the stage is applied, which clears the setuid bit.
      const denyList = plan.account.isHostRoot && !stageDirectory ? filters.rootDenyList : filters.denyList;
      const ruleset = features.abi < MIN_ABI.unixSockets ? EMPTY_RULESET : createSocketRuleset(plan);
      await Promise.all([
        launcher.request(['confine', ...prefixWithCount([denyList]), ...encodeRuleset(ruleset)]),
        // Each supervisor repeats these checks, but the gateway opens earlier and needs the network namespace.
        launcher.request(['check', ...checks]),
      ]);
    } catch (error) {
      void launcher.close();
      throw error;
    } finally {
      if (isUrgent) this.#scheduleIdleLauncher(plan, installation);
    }
    const paths = getMountedPaths(plan, options.storeDirectory !== undefined);
    const getBrokerFields = createBrokerSetup({
      plan: paths.plan,
      store: paths.store,
      home: plan.account.home,
      sessionHomePath,
      rules,
      features,
      filters,
      diskLimit: options.limits.disk,
    });
    return {
      launcher,
      hostUser: getHostUser(plan.account),
      paths,
      getSupervisorSetup: (explain) => [...checks, ...getBrokerFields(explain)],
      tmpfsPaths: [SCRATCH_STAT_PATH],
      async withWorkspaceUnmounted(callback) {
        if (!stageDirectory) return callback();
        const grants = listStagedGrants(plan);
        await runSteps(grants.toReversed().map(({ path }) => ({ kind: 'unmount', path })));
        try {
          return await callback();
        } finally {
          await runSteps(grants.flatMap((grant) => createOverlaySteps(plan, grant, stageDirectory)));
        }
      },
    };
  }

  async [Symbol.asyncDispose](): Promise<void> {
    clearTimeout(this.#idleLauncherTimer);
    this.#installation = undefined;
    await (await this.#idleLauncher?.launcherPromise)?.close();
    await this.#idMaps[Symbol.asyncDispose]();
    closeSync(this.#launcherFd);
  }

  #spawnIdleLauncher(plan: Plan, installation: Installation): void {
    this.#idleLauncher ??= {
      argv: createArgv(plan, installation).join(),
      launcherPromise: this.#startLauncher(plan, installation).catch(() => undefined),
    };
  }

  #scheduleIdleLauncher(plan: Plan, installation: Installation): void {
    clearTimeout(this.#idleLauncherTimer);
    if (this.#installation)
      this.#idleLauncherTimer = setTimeout(() => this.#spawnIdleLauncher(plan, installation), IDLE_LAUNCHER_DELAY_MS);
  }

  async #takeIdleLauncher(plan: Plan, installation: Installation): Promise<Launcher | undefined> {
    const idleLauncher = this.#idleLauncher;
    if (idleLauncher?.argv !== createArgv(plan, installation).join()) return undefined;
    this.#idleLauncher = undefined;
    const launcher = await idleLauncher.launcherPromise;
    return launcher?.isOpen ? launcher : undefined;
  }

  async #startLauncher(plan: Plan, installation: Installation): Promise<Launcher> {
    using filter = wrapFd(createInputFd(installation.filters.allowList));
    const fds = [filter.fd, this.#launcherFd];
    return await Launcher.start({ argv: createArgv(plan, installation), fds, user: getHostUser(plan.account) });
  }
}
