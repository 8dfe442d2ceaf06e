// A 64 MB tmpfs in a private mount namespace, for tests of ENOSPC.
import { appendFileSync, statfsSync } from 'node:fs';
import { join } from 'node:path';

/** Runs the tap file `script` as a subtest of `t`, with the tmpfs at `mountPoint`, which is also its argument. */
export function spawnWithSmallFileSystem(t, script, mountPoint) {
  const mountScript = 'mount -t tmpfs -o size=64m,mode=700 disk "$0" && exec "$@" "$0"';
  const [uid, gid] = [process.getuid(), process.getgid()];
  // An unprivileged user is mapped to root only for the mount.
  const [unshareFlags, nestedCommand] =
    uid === 0 ? ['-m', []] : ['-rm', ['unshare', `--map-user=${uid}`, `--map-group=${gid}`]];
  const args = [unshareFlags, 'sh', '-c', mountScript, mountPoint, ...nestedCommand, process.execPath, script];
  return t.spawn('unshare', args, { timeout: 0 });
}

/** Appends to a file in `mountPoint` until at most `freeBlocks` blocks are free, and returns the file's path. */
export function fillFileSystem(mountPoint, freeBlocks) {
  const paddingFile = join(mountPoint, 'padding');
  const { bavail, bsize } = statfsSync(mountPoint);
  try {
    appendFileSync(paddingFile, Buffer.alloc(Math.max(0, bavail - freeBlocks) * bsize));
  } catch (error) {
    if (error.code !== 'ENOSPC') throw error;
  }
  return paddingFile;
}
