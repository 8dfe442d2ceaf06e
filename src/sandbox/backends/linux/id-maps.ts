/**
 * A process with uid 0 owns root's files even without capabilities, and RLIMIT_NPROC does not apply to it.
 * So root's jobs run as an unused uid, and each grant is mounted with an id map from its owner to that uid.
 */
import { closeSync, openSync, read, writeFileSync } from 'node:fs';
import { promisify } from 'node:util';
import { createSocketPair, wrapFd } from '../../../os/ffi/descriptors.ts';
import { type HostUser, spawnLauncher } from '../../launcher/launch.ts';

/** An id in a range that neither distributions nor container managers assign. */
const UNUSED_ID = 1_900_000_000;
export const ROOT_JOB_USER = { uid: UNUSED_ID, gid: UNUSED_ID };

/** Returns a uid_map or gid_map that maps `ownerId` to `jobId`, and every other id to itself. */
function formatIdMap(ownerId: number, jobId: number): string {
  const [minId, maxId] = [Math.min(ownerId, jobId), Math.max(ownerId, jobId)];
  const identityRanges = [
    [0, minId],
    [minId + 1, maxId],
    [maxId + 1, 2 ** 32 - 1],
  ] as const;
  const lines = identityRanges
    .filter(([start, end]) => end > start)
    .map(([start, end]) => `${start} ${start} ${end - start}\n`);
  return `${ownerId} ${jobId} 1\n${lines.join('')}`;
}

async function createUserNamespace(owner: HostUser, jobUser: HostUser): Promise<number> {
  const [daemonFd, childFd] = createSocketPair('stream');
  using socket = wrapFd(daemonFd);
  const child = spawnLauncher('userns', childFd);
  try {
    const { bytesRead } = await promisify(read)(socket.fd, Buffer.alloc(64), 0, 64, null);
    if (bytesRead === 0) throw new Error(await child.output);
    writeFileSync(`/proc/${child.pid}/uid_map`, formatIdMap(owner.uid, jobUser.uid));
    writeFileSync(`/proc/${child.pid}/gid_map`, formatIdMap(owner.gid, jobUser.gid));
    return openSync(`/proc/${child.pid}/ns/user`, 'r');
  } finally {
    child.kill();
  }
}

export class IdMaps implements AsyncDisposable {
  readonly #namespaces = new Map<string, Promise<number>>();

  /** Returns the descriptor of a user namespace that maps `owner` to `jobUser`. */
  getNamespaceFd(owner: HostUser, jobUser: HostUser): Promise<number> {
    const key = [owner.uid, owner.gid, jobUser.uid, jobUser.gid].join();
    const fdPromise = this.#namespaces.getOrInsertComputed(key, () => createUserNamespace(owner, jobUser));
    fdPromise.catch(() => this.#namespaces.delete(key));
    return fdPromise;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    for (const result of await Promise.allSettled(this.#namespaces.values()))
      if (result.status === 'fulfilled') closeSync(result.value);
  }
}
