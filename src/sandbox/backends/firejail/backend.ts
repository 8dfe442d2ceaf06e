import { chmodSync, openSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { LAUNCHER_PATH } from '../../../common/installation.ts';
import type { Availability } from '../../../common/protocol/results.ts';
import { O_PATH, wrapFd } from '../../../os/ffi/descriptors.ts';
import { AF_INET, bindSocket, SOCK_STREAM } from '../../../os/ffi/sockets.ts';
import { getAncestors, isWithin } from '../../../os/paths.ts';
import { listLoopbackNames } from '../../../policy/network/resolver-files.ts';
import { findCoveringGrant, type Plan } from '../../../policy/plan.ts';
import type { FileRules } from '../../../workspace/rules/file-rules.ts';
import type { Backend, BackendInstance, SandboxOptions } from '../../backend.ts';
import { createInputFd } from '../../launcher/launch.ts';
import { Launcher } from '../../launcher/launcher.ts';
import { createHostedLayout, FIREJAIL_TMPFS_PATHS, type HostedLayout } from '../hosted/layout.ts';
import { addMountPoints } from '../linux/mount-points.ts';
import { populateDirectory } from '../hosted/populate-directory.ts';
import { addStore } from '../hosted/store-paths.ts';
import { BrokeredBackend } from '../linux/brokered-backend.ts';
import { encodeChecks, createNamespaceChecks } from '../linux/checks.ts';
import { findProgram, resolveHostPath, listGuestPrograms } from '../linux/host.ts';
import { createGrantRules, createSandboxRuleset } from '../linux/landlock-config.ts';
import type { RootOnlyFiles } from '../linux/root-only-files.ts';
import { MIN_ABI } from '../linux/rulesets.ts';
import { createUnenforceableError } from '../unsupported-rule.ts';
import {
  compileFirejail,
  FIREJAIL_ARGUMENTS,
  findUnsupportedFirejailRule,
  PRIVATE_DIRECTORY,
  listExposedTmpPaths,
} from './compile.ts';
import { diagnoseFailure } from './diagnosis.ts';
import { MountInspector } from './mount-inspection.ts';

const NAMESPACE_TYPES = ['pid', 'mnt', 'net', 'ipc'];
const PROBE_CONFIG = { minAbi: MIN_ABI.refer, minLinuxVersion: '5.19', hasNamespaces: true, diagnoseFailure };

async function bindSandboxSocket(launcher: Launcher, port: number): Promise<{ fd: number }> {
  using cleanup = new DisposableStack();
  const { fd } = cleanup.use(wrapFd(await launcher.createSocket(AF_INET, SOCK_STREAM, 0)));
  bindSocket(fd, [127, 0, 0, 1], port);
  cleanup.move();
  return { fd };
}

/**
 * Adds an empty directory for a workspace in /tmp that is not granted. firejail creates the parents of `exposedPaths` as
 * root, so an entry in one of them must be a redirect.
 */
function addEmptyWorkspace(layout: HostedLayout, exposedPaths: readonly { path: string }[]): HostedLayout {
  const { paths, initialFiles } = layout;
  const workspace = paths.plan.workspace?.path;
  if (!workspace?.startsWith('/tmp/') || findCoveringGrant(paths.plan, workspace)) return layout;
  const missingPath = [workspace, ...getAncestors(workspace, '/tmp')].findLast(
    (path) => !exposedPaths.some((entry) => isWithin(entry.path, path)),
  );
  if (missingPath === undefined) return layout;
  if (dirname(missingPath) === '/tmp')
    return { ...layout, initialFiles: { ...initialFiles, directories: [...initialFiles.directories, workspace] } };
  const redirect = { path: missingPath, target: join(PRIVATE_DIRECTORY, 'parents', missingPath) };
  return { ...layout, paths: { ...paths, redirects: [...paths.redirects, redirect] } };
}

/** Creates the initial files in the sandbox's private /tmp. `exposedPaths` are the host paths mounted in it. */
async function populateTmp(
  launcher: Launcher,
  { initialFiles, paths: { plan } }: HostedLayout,
  exposedPaths: readonly { path: string }[],
  sessionHome: SandboxOptions['sessionHome'],
): Promise<void> {
  using tmpDirectory = wrapFd(await launcher.open('/tmp', O_PATH));
  const toDaemonPath = (path: string): string => tmpDirectory.path + path.slice('/tmp'.length);
  populateDirectory(initialFiles, sessionHome, toDaemonPath);
  if (plan.account.uid !== 0) return;

  // firejail creates the parents of mount points as root, so they would be writable for a job with uid 0.
  const mountPointParents = new Set(exposedPaths.flatMap(({ path }) => getAncestors(path, '/tmp')));
  for (const path of mountPointParents)
    if (!exposedPaths.some((entry) => isWithin(path, entry.path))) chmodSync(toDaemonPath(path), 0o555);
}

/** firejail's private /dev/shm covers a state directory there. A job then has no caches, and cannot keep other files. */
function selectStoreDirectory(plan: Plan, { storeDirectory, sessionHome }: SandboxOptions): string | undefined {
  if (!isWithin(sessionHome?.directory ?? storeDirectory ?? '', '/dev/shm')) return storeDirectory;
  if (!sessionHome && plan.policy.persist.length === 0) return undefined;
  throw createUnenforceableError('firejail', {
    rule: sessionHome ? 'session' : 'filesystem.persist',
    action: 'keep files in a state directory in /dev/shm',
    workaround: 'Set CORDON_STATE_DIR to a directory on a disk',
  });
}

/** firejail creates the namespaces. The launcher verifies them, and adds Landlock and seccomp. */
export class Firejail extends BrokeredBackend implements Backend {
  readonly name = 'firejail';
  readonly findUnsupportedRule = findUnsupportedFirejailRule;
  readonly #configuredPath: string | undefined;
  #programPath: string | undefined;

  constructor(configuredPath: string | undefined, canaryPath: string, rootOnlyFiles: RootOnlyFiles) {
    super(canaryPath, rootOnlyFiles);
    this.#configuredPath = configuredPath;
  }

  async probeAvailability(sealedPlan: Plan): Promise<Availability> {
    const program = await findProgram('firejail', 'firejail', this.#configuredPath);
    if ('cause' in program) return { available: false, ...program };
    this.#programPath = program.path;
    return this.probeConfinement(sealedPlan, program.version, PROBE_CONFIG);
  }

  async openInstance(plan: Plan, options: SandboxOptions, rules: FileRules): Promise<BackendInstance> {
    const path = this.#programPath;
    if (!path) throw new Error('openInstance requires a successful probeAvailability of firejail');
    const { sessionHome } = options;
    const storeDirectory = selectStoreDirectory(plan, options);
    const storePaths = [storeDirectory, sessionHome?.directory].filter((directory) => directory !== undefined);
    const programs = listGuestPrograms(options.hasGuests).flatMap((program) => resolveHostPath(program)?.path ?? []);
    using profile = wrapFd(createInputFd(Buffer.from(compileFirejail(plan, programs, storePaths))));
    using executable = wrapFd(openSync(LAUNCHER_PATH, 'r'));
    const launcher = await Launcher.start({ argv: [path, ...FIREJAIL_ARGUMENTS], fds: [profile.fd, executable.fd] });
    await using cleanup = new AsyncDisposableStack();
    cleanup.defer(() => launcher.close());

    const host = { programs, abi: this.abi, resolvePath: resolveHostPath };
    const hostedLayout = createHostedLayout(plan, PRIVATE_DIRECTORY, this.name, sessionHome?.directory);
    const baseLayout = addStore(hostedLayout, storeDirectory, this.name);
    const exposedPaths = listExposedTmpPaths(plan, programs, storePaths);
    const layout = addMountPoints({ ...host, layout: addEmptyWorkspace(baseLayout, exposedPaths) });
    const checks = createNamespaceChecks(NAMESPACE_TYPES);
    // Precedes `populateTmp`, which would write to the host's /tmp if firejail had run the launcher unconfined.
    await launcher.request(['check', ...encodeChecks(checks)]);
    const inspector = await MountInspector.create(launcher);
    await inspector.assertScratchIsPrivate(exposedPaths);
    await inspector.assertGrantsAreExposed(plan);
    await populateTmp(launcher, layout, exposedPaths, sessionHome);
    const inputs = { ...host, layout };
    const sandboxRuleset = createSandboxRuleset(inputs, createGrantRules(inputs));
    const confinement = { layout, sandboxRuleset, checks, rules, diskLimit: options.limits.disk };
    const getSupervisorSetup = await this.confineLauncher(launcher, confinement);
    cleanup.move();
    return {
      launcher,
      paths: layout.paths,
      getSupervisorSetup,
      tmpfsPaths: FIREJAIL_TMPFS_PATHS,
      quota: { directory: '' },
      listenerProvider: {
        loopbackHosts: listLoopbackNames(plan),
        getListenOptions: (port) => bindSandboxSocket(launcher, port),
      },
      assertEnforceable: async () => (await MountInspector.create(launcher)).assertReadGrantsAreReadOnly(plan),
    };
  }
}
