import { PrivateRefusal, Refusal } from '../../../common/protocol/refusal.ts';
import { type HostUser, spawnLauncher, getUserFields } from '../../launcher/launch.ts';
import { type Launcher, SandboxTerminatedError } from '../../launcher/launcher.ts';
import type { IdMaps } from './id-maps.ts';
import { type MountStep, encodeMountSteps } from './mount-steps.ts';

const FIRST_ID_MAP_FD = 4;
const MOUNT_TIMEOUT_SECONDS = 60;

/** A granted path was moved or replaced between the plan and the mount. `cause` may name a stage's directory. */
export function createRaceError(cause: string): Refusal {
  const summary = "The sandbox's paths changed while it was being created";
  const fix = 'Send the request again.';
  return new PrivateRefusal('BUSY', `${summary} (${cause}). ${fix}`, {}, `${summary}. ${fix}`);
}

function createMountError(output: string): Error {
  if (output.startsWith('id map: ')) {
    const reason =
      'A root daemon needs an id-mapped mount of each writable directory, and a file system does not support id mapping';
    const message = `filesystem.write: ${output.slice(8)}. ${reason}. Run Cordon as an ordinary user.`;
    return new PrivateRefusal('UNENFORCEABLE', message, {}, `${reason}.`);
  }
  if (output.startsWith('overlay: ')) {
    const requirement =
      'An overlay requires a state directory on a local file system with extended attributes, and a workspace that contains no mounts';
    return new Refusal('UNENFORCEABLE', `writes: "staged" is not supported on this host (${output}). ${requirement}.`);
  }
  const hasMoved = /: (?:No such file|Not a directory|Too many levels|Stale file|Invalid argument)[^:]*$/.test(output);
  return hasMoved
    ? createRaceError(output)
    : new SandboxTerminatedError(output || 'the mount process exited without a result');
}

/** Runs `steps` in the mount namespace of `launcher`, whose sandbox runs as `user`. */
export async function runMountSteps(
  launcher: Launcher,
  steps: readonly MountStep[],
  user: HostUser | undefined,
  idMaps: IdMaps,
): Promise<void> {
  const owners = steps.flatMap((step) => (step.kind === 'host' && step.tree.owner ? [step.tree.owner] : []));
  const idMapFds = user ? await Promise.all(owners.map((owner) => idMaps.getNamespaceFd(owner, user))) : [];
  const fds = [...new Set(idMapFds)];
  const fields = encodeMountSteps(steps, ({ owner }) => {
    const idMapFd = owner && idMapFds[owners.indexOf(owner)];
    return idMapFd === undefined ? -1 : FIRST_ID_MAP_FD + fds.indexOf(idMapFd);
  });
  if (!launcher.isOpen) throw new SandboxTerminatedError('cannot mount: the sandbox has terminated');
  const child = spawnLauncher('mount', [...getUserFields(user), ...fields], [launcher.mountNamespaceFd, ...fds]);
  const timeoutResolvers = Promise.withResolvers<never>();
  using _ = setTimeout(() => {
    child.kill();
    const message = `Mounting the grants timed out after ${MOUNT_TIMEOUT_SECONDS} s. A grant may be on an unresponsive file system.`;
    timeoutResolvers.reject(new Refusal('BUSY', message));
  }, MOUNT_TIMEOUT_SECONDS * 1000);
  const output = await Promise.race([child.output, timeoutResolvers.promise]);
  if (output !== 'done') throw createMountError(output);
}
