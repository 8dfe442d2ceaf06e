/** Detects whether a cgroup is delegated to the daemon, and if so creates the daemon's hierarchy in it. */
import { existsSync, mkdirSync, readFileSync, statfsSync, statSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { isMac } from '../../common/platform.ts';
import { getErrorMessage } from '../../common/protocol/refusal.ts';
import { readAttribute } from '../../os/ffi/files.ts';
import { Cgroup, REQUIRED_CONTROLLERS, SUBTREE_CONTROL_VALUE } from './cgroup.ts';

const CGROUP_MOUNT = '/sys/fs/cgroup';
const CGROUP2_MAGIC = 0x63677270;
const DAEMON_CGROUP = 'cordon-daemon';
const JOBS_CGROUP = 'cordon-jobs';

/** The properties that determine whether the daemon may manage a cgroup. */
export interface DelegationState {
  readonly path: string;
  readonly uid: number;
  readonly ownerUid: number;
  /** True if the cgroup has the extended attribute that systemd sets for a unit with Delegate=yes. */
  readonly hasDelegationMarker: boolean;
  /** True if the cgroup contains another process, or a child cgroup that Cordon did not create. */
  readonly isShared: boolean;
  readonly controllers: readonly string[];
}

/** Returns the reason that the daemon must not manage the cgroup, or undefined if it may. */
export function findDelegationFailure(state: DelegationState): string | undefined {
  const { path, uid, ownerUid, hasDelegationMarker, isShared, controllers } = state;
  // Root owns every undelegated cgroup, so ownership does not prove delegation to root.
  if (ownerUid !== uid || (uid === 0 && !hasDelegationMarker))
    return `the cgroup ${path} is not delegated to the daemon`;
  if (isShared) return `the cgroup ${path} contains other processes or cgroups`;
  const missingController = REQUIRED_CONTROLLERS.find((name) => !controllers.includes(name));
  return missingController && `the cgroup ${path} has no ${missingController} controller`;
}

function readDelegationState(cgroup: Cgroup): DelegationState {
  const { path } = cgroup;
  const pids = [cgroup, cgroup.getChild(DAEMON_CGROUP)].flatMap((group) => group.readFields('cgroup.procs'));
  const childNames = cgroup.listChildren().map((child) => basename(child.path));
  return {
    path,
    uid: process.geteuid?.() ?? -1,
    ownerUid: statSync(path).uid,
    hasDelegationMarker: ['trusted.delegate', 'user.delegate'].some((name) => readAttribute(path, name) === '1'),
    isShared:
      pids.some((pid) => Number(pid) !== process.pid) ||
      childNames.some((name) => name !== DAEMON_CGROUP && name !== JOBS_CGROUP),
    controllers: cgroup.readFields('cgroup.controllers'),
  };
}

function findCurrentCgroup(): Cgroup | undefined {
  const [, name] = /^0::(\/.*)$/m.exec(readFileSync('/proc/self/cgroup', 'utf8')) ?? [];
  if (name === undefined || !existsSync(CGROUP_MOUNT) || statfsSync(CGROUP_MOUNT).type !== CGROUP2_MAGIC)
    return undefined;
  const path = join(CGROUP_MOUNT, name);
  // After `createHierarchy` the delegated cgroup cannot contain processes, so a restarted daemon starts in the leaf.
  return new Cgroup(basename(path) === DAEMON_CGROUP ? dirname(path) : path);
}

/** A cgroup that enables controllers for its children cannot contain processes, so the daemon first moves to a leaf. */
function createHierarchy(delegatedCgroup: Cgroup): Cgroup {
  const [leafCgroup, jobsCgroup] = [delegatedCgroup.getChild(DAEMON_CGROUP), delegatedCgroup.getChild(JOBS_CGROUP)];
  for (const { path } of [leafCgroup, jobsCgroup]) mkdirSync(path, { recursive: true });
  leafCgroup.setValue('cgroup.procs', process.pid);
  for (const parent of [delegatedCgroup, jobsCgroup]) parent.setValue('cgroup.subtree_control', SUBTREE_CONTROL_VALUE);
  // memory.swap.max does not exist if the kernel has no swap support.
  if (jobsCgroup.readFields('memory.swap.max').length > 0) jobsCgroup.setValue('memory.swap.max', 0);
  for (const staleCgroup of jobsCgroup.listChildren()) void staleCgroup.remove();
  return jobsCgroup;
}

/** `jobsCgroup` is the parent cgroup of all sandboxes. Call before the daemon spawns any process. */
export function acquireCgroup(): { jobsCgroup?: Cgroup; reason: string } {
  if (isMac) return { reason: 'macOS has no cgroups' };
  try {
    const cgroup = findCurrentCgroup();
    if (!cgroup) return { reason: `cgroup v2 is not mounted at ${CGROUP_MOUNT}` };
    const failureReason = findDelegationFailure(readDelegationState(cgroup));
    if (failureReason) return { reason: failureReason };
    return { jobsCgroup: createHierarchy(cgroup), reason: `the cgroup ${cgroup.path} is delegated to the daemon` };
  } catch (error) {
    return { reason: `the daemon's cgroup cannot be used: ${getErrorMessage(error)}` };
  }
}
