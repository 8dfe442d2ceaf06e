import { randomInt } from 'node:crypto';
import { openSync } from 'node:fs';
import { GUEST_DIRECTORY, LAUNCHER_PATH } from '../../../common/installation.ts';
import type { Availability } from '../../../common/protocol/results.ts';
import { wrapFd } from '../../../os/ffi/descriptors.ts';
import { listLoopbackNames } from '../../../policy/network/resolver-files.ts';
import type { Plan } from '../../../policy/plan.ts';
import type { FileRules } from '../../../workspace/rules/file-rules.ts';
import type { Backend, BackendInstance, SandboxOptions } from '../../backend.ts';
import { FIRST_BACKEND_FD, Launcher } from '../../launcher/launcher.ts';
import { readProcessTrees } from '../../limits/processes.ts';
import { sumAllocatedBytes, UnlinkedFiles } from '../../limits/unlinked-files.ts';
import { createHostedLayout } from '../hosted/layout.ts';
import { addMountPoints } from '../linux/mount-points.ts';
import { populateDirectory } from '../hosted/populate-directory.ts';
import type { PrivateDirectories } from '../hosted/private-directories.ts';
import { addStore } from '../hosted/store-paths.ts';
import { changeTreeOwner, copyGuests, getWorkspaceOwner, restrictPlanToUser } from '../hosted/workspace-owner.ts';
import { BrokeredBackend } from '../linux/brokered-backend.ts';
import { resolveHostPath, listGuestPrograms } from '../linux/host.ts';
import type { RootOnlyFiles } from '../linux/root-only-files.ts';
import { MIN_ABI } from '../linux/rulesets.ts';
import { compileLandlock, findUnsupportedLandlockRule } from './compile.ts';
import { addProcNet } from './proc-net.ts';

/** The even addresses from 127.64.0.0 to 127.127.255.252. A sandbox also has the odd address after its own. */
const LOOPBACK_RANGE = { firstAddress: 0x7f400000, addressCount: 2 ** 21 - 1 };

const PROBE_FIX = "In a container, the seccomp profile must allow the landlock and seccomp calls, as Docker's does.";
const PROBE_CONFIG = {
  minAbi: MIN_ABI.scopes,
  minLinuxVersion: '6.12',
  hasNamespaces: false,
  diagnoseFailure: (cause: string) => ({ cause, fix: PROBE_FIX }),
};

const formatIpv4 = (address: number): string => [24, 16, 8, 0].map((shift) => (address >>> shift) & 255).join('.');

/** Landlock and seccomp without namespaces. The launcher's reaper and broker emulate the namespaces. */
export class Landlock extends BrokeredBackend implements Backend {
  readonly name = 'landlock';
  readonly findUnsupportedRule = findUnsupportedLandlockRule;
  readonly getHostUser = getWorkspaceOwner;
  readonly #privateDirectories: PrivateDirectories;
  /** Starts at a random index, so that two daemons are unlikely to allocate the same address. */
  #nextAddressIndex = randomInt(LOOPBACK_RANGE.addressCount);

  constructor(canaryPath: string, privateDirectories: PrivateDirectories, rootOnlyFiles: RootOnlyFiles) {
    super(canaryPath, rootOnlyFiles);
    this.#privateDirectories = privateDirectories;
  }

  probeAvailability(sealedPlan: Plan): Promise<Availability> {
    return this.probeConfinement(sealedPlan, `ABI ${this.abi}`, PROBE_CONFIG);
  }

  override async assertEnforceable(plan: Plan): Promise<void> {
    if (!getWorkspaceOwner(plan)) await super.assertEnforceable(plan);
  }

  async openInstance(requestedPlan: Plan, options: SandboxOptions, rules: FileRules): Promise<BackendInstance> {
    const hostUser = getWorkspaceOwner(requestedPlan);
    const programs = listGuestPrograms(options.hasGuests).filter((path) => !hostUser || path !== GUEST_DIRECTORY);
    const plan = hostUser ? restrictPlanToUser(requestedPlan, hostUser, programs) : requestedPlan;
    await using cleanup = new AsyncDisposableStack();
    const directory = this.#privateDirectories.createDirectory({ isForOtherUser: hostUser !== undefined });
    const removeDirectory = (): Promise<void> => this.#privateDirectories.removeDirectory(directory);
    cleanup.defer(removeDirectory);
    // `hostUser` cannot reach the launcher by its path.
    using executable = wrapFd(openSync(LAUNCHER_PATH, 'r'));
    const argv = [hostUser ? `/proc/self/fd/${FIRST_BACKEND_FD}` : LAUNCHER_PATH, 'reaper'];
    const launcher = await Launcher.start({ argv, fds: [executable.fd], user: hostUser });
    cleanup.defer(() => launcher.close());
    const host = { programs, abi: this.abi, resolvePath: resolveHostPath };
    const { storeDirectory, sessionHome } = options;
    const hostedLayout = createHostedLayout(plan, directory, this.name, sessionHome?.directory);
    const baseLayout = addStore(addProcNet(hostedLayout), storeDirectory, this.name);
    let layout = addMountPoints({ ...host, layout: baseLayout });
    populateDirectory(layout.initialFiles, sessionHome);
    if (hostUser && options.hasGuests) layout = copyGuests(layout);
    if (hostUser) changeTreeOwner(directory, hostUser);
    const profile = compileLandlock({ ...host, layout });
    const failureMessage = 'the process can signal the daemon';
    const checks = [{ name: 'signalDenied', value: process.pid, failureMessage }] as const;
    const address = LOOPBACK_RANGE.firstAddress + 2 * (this.#nextAddressIndex++ % LOOPBACK_RANGE.addressCount);
    const emulation = { address, gatewayPorts: new Map<number, number>() };
    const confinement = {
      layout,
      ...profile,
      checks,
      emulation,
      rules,
      diskLimit: options.limits.disk,
    };
    const getSupervisorSetup = await this.confineLauncher(launcher, confinement);
    const unlinkedFiles = new UnlinkedFiles(`${directory}/`);
    const getDiskUsage = async (): Promise<number> => {
      const linkedBytes = await this.#privateDirectories.getDiskUsage(directory);
      const getProcessTree = await readProcessTrees('/proc', launcher.pid);
      return linkedBytes + sumAllocatedBytes(unlinkedFiles.scanProcesses(getProcessTree(launcher.pid)));
    };
    cleanup.move();
    return {
      launcher,
      hostUser,
      paths: layout.paths,
      getSupervisorSetup,
      tmpfsPaths: [],
      quota: { directory, getUsedBytes: getDiskUsage },
      listenerProvider: {
        loopbackHosts: [...listLoopbackNames(plan), formatIpv4(address)],
        getListenOptions: () => Promise.resolve({ host: formatIpv4(address), port: 0 }),
        onListening(requestedPort, listeningPort) {
          if (requestedPort > 0) emulation.gatewayPorts.set(requestedPort, listeningPort);
        },
      },
      loopbackAddresses: [formatIpv4(address), formatIpv4(address + 1)],
      cleanupPromise: launcher.terminated.then(removeDirectory),
    };
  }
}
