/** Pure: compiles a plan to bubblewrap's arguments and the launcher's mount steps. */
import type { Symlink } from '../../../os/fs-dependency-tracker.ts';
import { getAncestors, comparePaths } from '../../../os/paths.ts';
import { BASELINE } from '../../../policy/baselines.ts';
import { SANDBOX_RUNTIME_DIRECTORY } from '../../../policy/generated-files.ts';
import { getMountPointParents } from '../../../policy/mount-point-parents.ts';
import type { Grant, Plan } from '../../../policy/plan.ts';
import { containsSystemFiles } from '../../../policy/system-grants.ts';
import { getRepositoryLayer, getStageRoots, REPOSITORY_PATH } from '../../../workspace/staging/roots.ts';
import type { SandboxOptions } from '../../backend.ts';
import { FIRST_BACKEND_FD } from '../../launcher/launcher.ts';
import { getTmpfsBytes } from '../../limits/disk-meter.ts';
import { getMountedPaths } from '../../sandbox-paths.ts';
import { findScratchHome, type SessionHome } from '../../stores/session-home.ts';
import type { HostTree, MountStep } from '../linux/mount-steps.ts';
import { type Ruleset, createSocketRules } from '../linux/rulesets.ts';

/** A mount point, and the steps that mount onto it. */
export interface Mount {
  readonly path: string;
  readonly isDirectory: boolean;
  readonly steps: readonly MountStep[];
  readonly isGrant?: boolean;
}

const SCRATCH_MOUNT = `${SANDBOX_RUNTIME_DIRECTORY}/scratch`;
/** Unlike /tmp, this directory is on the scratch file system under every policy. */
export const SCRATCH_STAT_PATH = `${SANDBOX_RUNTIME_DIRECTORY}/tmp`;
/** Created with mode 0, so that no job can access the overlay's layers. */
const LAYER_DIRECTORY = `${SANDBOX_RUNTIME_DIRECTORY}/layers`;
const [LOWER_PATH, STAGE_PATH] = [`${LAYER_DIRECTORY}/lower`, `${LAYER_DIRECTORY}/stage`];
/** Even an empty file uses kernel memory, so the inode count is limited in proportion to the tmpfs size. */
const BYTES_PER_INODE = 4096;

/** bubblewrap itself mounts the system directories, since the launcher may load libraries from them. */
const isSystemDirectory = ({ path }: { path: string }): boolean => BASELINE.system.directories.includes(path);

/** Returns the same arguments for every policy, so that a sandbox can be started before its policy is known. */
export function createBubblewrapArguments({ grants, links, account }: Plan, canDisableUserns: boolean): string[] {
  return [
    ['--unshare-user', '--unshare-pid', '--unshare-net', '--unshare-ipc', '--unshare-uts', '--unshare-cgroup'],
    canDisableUserns ? ['--disable-userns'] : [],
    ['--uid', String(account.uid), '--gid', String(account.gid), '--cap-drop', 'ALL'],
    ['--die-with-parent', '--new-session', '--as-pid-1', '--seccomp', String(FIRST_BACKEND_FD)],
    grants.filter(isSystemDirectory).flatMap(({ path }) => ['--ro-bind', path, path]),
    links.filter(isSystemDirectory).flatMap(({ path, target }) => ['--symlink', target, path]),
    ['--proc', '/proc', '--dev', '/dev'],
    ['--', `/proc/self/fd/${FIRST_BACKEND_FD + 1}`, 'init'],
  ].flat();
}

/** A mount namespace does not block connections to the host's Unix sockets inside a grant. */
export const createSocketRuleset = (plan: Plan): Ruleset => ({
  handledRights: ['resolveUnix', 'refer'],
  // Any ruleset denies renames between directories unless it grants `refer`.
  rules: [{ path: '/', rights: ['refer'] }, ...createSocketRules(plan)],
});

function createHostTree({ account }: Plan, { path, access, source, owner }: Grant): HostTree {
  const isWritable = access === 'write';
  // With an id map, root's jobs could read root-only system files. Mounts for other users' jobs are never id-mapped.
  const isIdMapped = account.isHostRoot && (isWritable || (source !== 'system' && !containsSystemFiles(path)));
  return { path, isWritable, owner: isIdMapped ? owner : undefined };
}

/** Returns the grants that a stage overlays: the workspace, and its repository if that is outside it. */
export function listStagedGrants(plan: Plan): Grant[] {
  const { root, repository } = getStageRoots(plan);
  return plan.grants.filter(({ path }) => path === root || path === repository);
}

/** Returns the steps that mount a staged grant as an overlay, with its upper layer in `stageDirectory`. */
export function createOverlaySteps(plan: Plan, grant: Grant, stageDirectory: string): MountStep[] {
  const { repository } = getStageRoots(plan);
  const isRepository = grant.path === repository;
  const getLayer = (name: string): string => `${STAGE_PATH}/${isRepository ? getRepositoryLayer(name) : name}`;
  const layerOptions = [`lowerdir=${LOWER_PATH}`, `upperdir=${getLayer('upper')}`, `workdir=${getLayer('work')}`];
  // The stage's `.git` is the repository, so it cannot record a change to the gitfile.
  const gitfileSteps: MountStep[] =
    repository && !isRepository
      ? [{ kind: 'bind', path: `${grant.path}/${REPOSITORY_PATH}`, isWritable: false, isOptional: true }]
      : [];
  return [
    { kind: 'host', path: LOWER_PATH, tree: { ...createHostTree(plan, grant), isWritable: false } },
    { kind: 'host', path: STAGE_PATH, tree: { path: stageDirectory, isWritable: true, owner: { uid: 0, gid: 0 } } },
    { kind: 'filesystem', path: grant.path, type: 'overlay', options: [...layerOptions, 'userxattr'] },
    { kind: 'unmount', path: LOWER_PATH },
    { kind: 'unmount', path: STAGE_PATH },
    ...gitfileSteps,
  ];
}

function createScratchMount(path: string, index: number): Mount {
  const source = `${SCRATCH_MOUNT}/${index}`;
  const steps: MountStep[] = [
    { kind: 'directory', path: source, mode: BASELINE.system.scratch.includes(path) ? 0o1777 : 0o700 },
    { kind: 'bind', path, source, isWritable: true },
  ];
  return { path, isDirectory: true, steps };
}

/** Unlike a grant, it gets mount points and generated files. The daemon creates them: see `populateSessionHome`. */
const createSessionHomeMount = (path: string, { directory }: SessionHome): Mount => ({
  ...{ path, isDirectory: true },
  steps: [{ kind: 'host', path, tree: { path: directory, isWritable: true, isDaemonPath: true } }],
});

function createGrantMount(plan: Plan, grant: Grant, stageDirectory: string | undefined): Mount {
  const { path, isDirectory } = grant;
  if (stageDirectory && listStagedGrants(plan).includes(grant))
    return { path, isDirectory, isGrant: true, steps: createOverlaySteps(plan, grant, stageDirectory) };
  return { path, isDirectory, isGrant: true, steps: [{ kind: 'host', path, tree: createHostTree(plan, grant) }] };
}

/** Returns the mounts of the store and of its directories that have the host's path, and the others' symlinks. */
function createStoreEntries(plan: Plan, storeDirectory: string | undefined): { mounts: Mount[]; links: Symlink[] } {
  const { store } = getMountedPaths(plan, storeDirectory !== undefined);
  if (!store || storeDirectory === undefined) return { mounts: [], links: [] };
  const createMount = (path: string, hostPath: string): Mount => ({
    ...{ path, isDirectory: true, isGrant: true },
    steps: [{ kind: 'host', path, tree: { path: hostPath, isWritable: true, isDaemonPath: true } }],
  });
  const { true: mountedDirectories = [], false: linkedDirectories = [] } = Object.groupBy(
    store.directories,
    ({ path, realPath }) => `${path === realPath}`,
  );
  return {
    mounts: [
      createMount(store.path, storeDirectory),
      ...mountedDirectories.map(({ path, name }) => createMount(path, `${storeDirectory}/${name}`)),
    ],
    links: linkedDirectories.map(({ path, realPath }) => ({ path, target: realPath })),
  };
}

/** Returns the mount steps, parents before children. The last steps make everything outside the grants read-only. */
export function createMountSteps(plan: Plan, options: SandboxOptions, guestMounts: readonly Mount[]): MountStep[] {
  const { limits, stageDirectory, sessionHome } = options;
  const steps: MountStep[] = [];
  const existingPaths = new Set(['/dev', '/dev/shm', '/proc']);
  const hostMountPaths = new Set(plan.grants.filter(isSystemDirectory).map(({ path }) => path));
  const isInHostMount = (path: string): boolean =>
    [path, ...getAncestors(path), '/'].some((entry) => hostMountPaths.has(entry));
  const addEntry = (step: MountStep): void => {
    if (existingPaths.has(step.path)) return;
    const [parentPath] = getAncestors(step.path);
    if (parentPath !== undefined) addEntry({ kind: 'directory', path: parentPath, mode: 0o755 });
    if (!isInHostMount(step.path)) steps.push(step);
    existingPaths.add(step.path);
  };
  const addMountPoint = (path: string, isDirectory: boolean): void =>
    addEntry(isDirectory ? { kind: 'directory', path, mode: 0o755 } : { kind: 'file', path, mode: 0o444, content: '' });

  // Host mounts propagate into bubblewrap's bind mounts with their own flags, so they could be writable.
  for (const path of hostMountPaths) steps.push({ kind: 'freeze', path });
  if (stageDirectory) addEntry({ kind: 'directory', path: LAYER_DIRECTORY, mode: 0 });
  if (stageDirectory) for (const path of [LOWER_PATH, STAGE_PATH]) addMountPoint(path, true);
  addMountPoint(SCRATCH_MOUNT, true);
  const scratchBytes = getTmpfsBytes(limits.disk);
  const sizeOptions = [`size=${scratchBytes}`, `nr_inodes=${Math.ceil(scratchBytes / BYTES_PER_INODE) + 256}`];
  steps.push({ kind: 'filesystem', path: SCRATCH_MOUNT, type: 'tmpfs', options: sizeOptions });

  const mountPointParents = getMountPointParents(plan).filter((path) => !plan.scratch.includes(path));
  const grants = plan.grants.filter((grant) => !isSystemDirectory(grant) || grant.source !== 'system');
  const storeEntries = createStoreEntries(plan, options.storeDirectory);
  const mounts: Mount[] = [
    ...[...plan.scratch, SCRATCH_STAT_PATH].map((path, index) =>
      sessionHome && path === findScratchHome(plan)
        ? createSessionHomeMount(path, sessionHome)
        : createScratchMount(path, index),
    ),
    ...mountPointParents.map((path): Mount => ({
      path,
      isDirectory: true,
      steps: [{ kind: 'bind', path, isWritable: true }],
    })),
    ...grants.map((grant) => createGrantMount(plan, grant, stageDirectory)),
    ...storeEntries.mounts,
    ...guestMounts,
  ];
  for (const mount of mounts.sort(comparePaths)) {
    addMountPoint(mount.path, mount.isDirectory);
    steps.push(...mount.steps);
    if (mount.isGrant) hostMountPaths.add(mount.path);
  }

  for (const { path, target } of [...plan.links.filter((link) => !isSystemDirectory(link)), ...storeEntries.links])
    addEntry({ kind: 'symlink', path, target });
  if (plan.workspace) addMountPoint(plan.workspace.path, true);
  for (const [index, { path, content, isExecutable }] of plan.files.entries()) {
    const source = isInHostMount(path) ? `${SANDBOX_RUNTIME_DIRECTORY}/file-${index}` : path;
    addEntry({ kind: 'file', path: source, mode: isExecutable ? 0o755 : 0o644, content });
    if (source !== path) steps.push({ kind: 'bind', path, source, isWritable: false, isOptional: true });
  }
  steps.push({ kind: 'unmount', path: SCRATCH_MOUNT });
  for (const path of [...mountPointParents, '/dev', '/']) steps.push({ kind: 'readonly', path });
  return steps;
}
