import { release } from 'node:os';
import { LAUNCHER_PATH } from '../../../common/installation.ts';
import { getErrorMessage } from '../../../common/protocol/refusal.ts';
import type { Availability } from '../../../common/protocol/results.ts';
import type { Plan } from '../../../policy/plan.ts';
import type { FileRules } from '../../../workspace/rules/file-rules.ts';
import type { Backend, BackendInstance, SandboxOptions } from '../../backend.ts';
import { GUEST_FILES } from '../../guest-files.ts';
import type { Job } from '../../job.ts';
import { Launcher } from '../../launcher/launcher.ts';
import type { Measurement, UsageSample } from '../../limits/meter.ts';
import { createHostedLayout } from '../hosted/layout.ts';
import { populateDirectory } from '../hosted/populate-directory.ts';
import type { PrivateDirectories } from '../hosted/private-directories.ts';
import { addStore } from '../hosted/store-paths.ts';
import { runProbeJob } from '../probe.ts';
import { createUnenforceableError } from '../unsupported-rule.ts';
import { Confinement } from './confinement.ts';
import { createProbeWorkspace, PROBE_SCRIPT } from './probe-script.ts';
import { findUnsupportedSeatbeltRule } from './unsupported-rules.ts';

const AVAILABILITY_NOTES = [
  'a job has no private /tmp or loopback interface, and reaches the network only through the proxy',
  'refused writes are not reported as denials',
  'file rules match by name only, so the built-in policies do not set filesystem.hideCredentials',
];

/** Homebrew's Node loads libraries from other packages, through the links in opt. */
function listGuestPrograms(): string[] {
  const [, homebrewPrefix] = /^(.*)\/Cellar\//.exec(process.execPath) ?? [];
  const libraryPaths = homebrewPrefix ? [`${homebrewPrefix}/Cellar`, `${homebrewPrefix}/opt`] : [];
  return [...GUEST_FILES.map(({ hostPath }) => hostPath), ...libraryPaths];
}

/** The launcher identifies a command's processes, and sums their usage from libproc. */
async function measureUsage(launcher: Launcher, jobs: readonly Job[]): Promise<Measurement> {
  const measureJob = async (job: Job): Promise<[Job, UsageSample]> => {
    const requests = [launcher.request(['memory', job.pid]), launcher.request(['cpu'])] as const;
    // The requests fail only if the sandbox has terminated.
    const [memory, cpuMicroseconds] = await Promise.all(requests).catch(() => [0, 0] as const);
    return [job, { memory, cpuTime: cpuMicroseconds / 1000 }];
  };
  return { jobs: new Map(await Promise.all(jobs.map(measureJob))), sharedBytes: 0, scratchBytes: 0 };
}

/** The macOS backend. The launcher runs outside the sandbox, and starts each command through sandbox-exec. */
export class Seatbelt implements Backend {
  readonly name = 'seatbelt';
  readonly findUnsupportedRule = findUnsupportedSeatbeltRule;
  readonly #canaryPath: string;
  readonly #privateDirectories: PrivateDirectories;

  constructor(canaryPath: string, privateDirectories: PrivateDirectories) {
    this.#canaryPath = canaryPath;
    this.#privateDirectories = privateDirectories;
  }

  /** Seatbelt is undocumented and changes between releases, so the probe tests each feature that the profile relies on. */
  async probeAvailability(sealedPlan: Plan): Promise<Availability> {
    const directory = this.#privateDirectories.createDirectory();
    try {
      const { plan, workspace } = createProbeWorkspace(sealedPlan, directory);
      const probeOptions = { extraScript: PROBE_SCRIPT, workspace };
      const openInstance = this.#createInstance.bind(this, true);
      const { hasBackgroundProcesses } = await runProbeJob(openInstance, plan, this.#canaryPath, probeOptions);
      if (!hasBackgroundProcesses)
        throw new Error('the launcher did not detect the orphaned process of the probe job, so it cannot kill orphans');
      return { available: true, version: `Darwin ${release()}`, notes: AVAILABILITY_NOTES };
    } catch (error) {
      const fix = 'Start Cordon outside any other sandbox, on macOS 13 or newer. If this persists, report a bug.';
      return { available: false, cause: getErrorMessage(error), fix };
    } finally {
      await this.#privateDirectories.removeDirectory(directory);
    }
  }

  openInstance(plan: Plan, options: SandboxOptions, rules: FileRules): Promise<BackendInstance> {
    return this.#createInstance(false, plan, options, rules);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return Promise.resolve();
  }

  async #createInstance(
    isProbe: boolean,
    plan: Plan,
    { hasGuests, storeDirectory, sessionHome }: SandboxOptions,
    rules: FileRules,
  ): Promise<BackendInstance> {
    const directory = this.#privateDirectories.createDirectory();
    try {
      const { paths, initialFiles } = addStore(
        createHostedLayout(plan, directory, this.name, sessionHome?.directory),
        storeDirectory,
        this.name,
      );
      const programs = [LAUNCHER_PATH, ...(hasGuests ? listGuestPrograms() : [])];
      const generatedFiles = initialFiles.files.map(({ path }) => path);
      const inputs = {
        privateDirectory: directory,
        storeDirectory,
        sessionHomePath: sessionHome?.directory,
        generatedFiles,
        programs,
      };
      const confinement = new Confinement(rules, { ...inputs, canaryPath: this.#canaryPath, isProbe });
      populateDirectory(initialFiles, sessionHome);
      const launcher = await Launcher.start({ argv: [LAUNCHER_PATH, 'init'], fds: [] });
      return {
        launcher,
        // zsh writes here-documents to /tmp regardless of TMPDIR, unless TMPPREFIX is set.
        paths: { ...paths, env: { ...paths.env, TMPPREFIX: `${paths.tmp}/zsh` } },
        getSupervisorSetup(explain) {
          if (!explain) return confinement.getSetupFields();
          throw createUnenforceableError('seatbelt', { rule: 'explain', action: 'report the paths that a job opens' });
        },
        tmpfsPaths: [],
        quota: { directory, getUsedBytes: () => this.#privateDirectories.getDiskUsage(directory) },
        listenerProvider: {
          getListenOptions: () => Promise.resolve({ host: '127.0.0.1', port: 0 }),
          onListening: (_, proxyPort) => confinement.setProxyPort(proxyPort),
          isProxyOnly: true,
        },
        meter: { measureUsage: (jobs) => measureUsage(launcher, jobs) },
        cleanupPromise: launcher.terminated.then(() => this.#privateDirectories.removeDirectory(directory)),
      };
    } catch (error) {
      await this.#privateDirectories.removeDirectory(directory);
      throw error;
    }
  }
}
