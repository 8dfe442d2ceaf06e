/** Uses posix_spawn(), because Node's spawn() blocks the event loop while it copies the daemon's page tables. */
import { setTimeout as sleep } from 'node:timers/promises';
import { isMac } from '../../common/platform.ts';
import { closeFds } from './descriptors.ts';
import { bindFunction, checkResult } from './libc.ts';
import { MACOS } from './macos.ts';

const F_DUPFD_CLOEXEC = isMac ? MACOS.F_DUPFD_CLOEXEC : 1030;
const WNOHANG = 1;

const libc = {
  spawn: bindFunction(
    'int posix_spawn(void *pid, const char *path, void *actions, void *attr, const char **argv, void *env)',
  ),
  initActions: bindFunction('int posix_spawn_file_actions_init(void *actions)'),
  addDup2Action: bindFunction('int posix_spawn_file_actions_adddup2(void *actions, int from, int to)'),
  destroyActions: bindFunction('int posix_spawn_file_actions_destroy(void *actions)'),
  fcntl: bindFunction('int fcntl(int fd, int command, ...)'),
  waitpid: bindFunction('int waitpid(int pid, void *status, int options)'),
};

/** Starts a program with an empty environment and `fds` as descriptors 0, 1, 2… The caller must call `reapChild`. */
export function spawnProcess(path: string, args: readonly string[], fds: readonly number[]): number {
  const actions = Buffer.alloc(256);
  const pid = new Int32Array(1);
  const duplicateFds: number[] = [];
  libc.initActions(actions);
  try {
    fds.forEach((fd, targetFd) => {
      // A descriptor in the target range could be overwritten by an earlier dup2().
      if (fd < fds.length)
        duplicateFds.push((fd = checkResult(libc.fcntl(fd, F_DUPFD_CLOEXEC, 'int', fds.length), 'dup')));
      checkResult(-libc.addDup2Action(actions, fd, targetFd), 'spawn');
    });
    checkResult(-libc.spawn(pid, path, actions, null, [path, ...args, null], new BigUint64Array(1)), `spawn ${path}`);
    return pid[0] ?? 0;
  } finally {
    libc.destroyActions(actions);
    closeFds(duplicateFds);
  }
}

/** Polls waitpid() until `pid` exits. Call it after the child has closed its descriptors. */
export async function reapChild(pid: number): Promise<void> {
  for (let delayMs = 1; libc.waitpid(pid, null, WNOHANG) === 0; delayMs = Math.min(delayMs * 2, 500))
    await sleep(delayMs);
}
