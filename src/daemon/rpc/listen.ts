import { once } from 'node:events';
import fs from 'node:fs';
import { connect, type Server } from 'node:net';
import { dirname, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { DaemonPaths } from '../../common/daemon-paths.ts';
import { isMac } from '../../common/platform.ts';
import { wrapFd, O_PATH, tryLock } from '../../os/ffi/descriptors.ts';
import { MACOS } from '../../os/ffi/macos.ts';
import { getFileIdentity, tryLstat } from '../../os/paths.ts';

/** Thrown if a daemon is already listening on the socket path. */
export class AlreadyRunningError extends Error {}

const MAX_SOCKET_PATH_BYTES = isMac ? MACOS['sizeof(((struct sockaddr_un *)0)->sun_path)'] - 1 : 107;
/** The time allowed for a starting daemon to listen, or for a stopping daemon to exit. */
const LOCK_TIMEOUT_MS = 20_000;
const STICKY_BIT = 0o1000;

export const getLockFilePath = (stateDir: string): string => join(stateDir, 'daemon.lock');

/** Creates `directory` if it is missing. Throws if another user could replace files in it. */
function ensurePrivateDirectory(directory: string, { isSharingAllowed }: { isSharingAllowed: boolean }): void {
  fs.mkdirSync(directory, { recursive: true, mode: 0o700 });
  const { uid, mode } = fs.statSync(directory);
  const hasTrustedOwner = uid === process.getuid?.() || (isSharingAllowed && uid === 0);
  const fix = `Use a private directory, or run: chmod 700 ${directory}`;
  if (hasTrustedOwner && (!(mode & 0o002) || (isSharingAllowed && mode & STICKY_BIT))) return;
  throw new Error(`${directory} (uid ${uid}, mode ${(mode & 0o7777).toString(8)}) is writable by other users. ${fix}`);
}

function checkSocketPathLength(socket: string, setting: string): void {
  if (Buffer.byteLength(socket) <= MAX_SOCKET_PATH_BYTES) return;
  throw new Error(`${setting}: the socket path ${socket} exceeds the kernel limit of ${MAX_SOCKET_PATH_BYTES} bytes`);
}

async function isSocketListening(socket: string): Promise<boolean> {
  const client = connect(socket);
  try {
    await once(client, 'connect');
    return true;
  } catch {
    return false;
  } finally {
    client.destroy();
  }
}

/** Locks the state directory exclusively. The kernel releases the lock when the process exits. */
export async function lockStateDirectory({ socket, stateDir }: DaemonPaths): Promise<Disposable> {
  checkSocketPathLength(socket, 'CORDON_SOCKET');
  ensurePrivateDirectory(stateDir, { isSharingAllowed: false });
  ensurePrivateDirectory(dirname(socket), { isSharingAllowed: true });
  const lockPath = getLockFilePath(stateDir);
  using rollback = new DisposableStack();
  const { O_RDWR, O_CREAT, O_NOFOLLOW } = fs.constants;
  const { fd } = rollback.use(wrapFd(fs.openSync(lockPath, O_RDWR | O_CREAT | O_NOFOLLOW, 0o600)));
  const deadline = performance.now() + LOCK_TIMEOUT_MS;
  for (;;) {
    const isLocked = tryLock(fd);
    if (await isSocketListening(socket)) throw new AlreadyRunningError(`a daemon is already listening at ${socket}`);
    if (isLocked) break;
    const holderSocket = fs.readFileSync(lockPath, 'utf8');
    const isHolderListening = holderSocket !== '' && holderSocket !== socket && (await isSocketListening(holderSocket));
    if (isHolderListening || performance.now() > deadline) {
      const cause = `the state directory ${stateDir} is locked by the daemon at ${holderSocket}`;
      throw new Error(`${cause}. Set a different CORDON_STATE_DIR`);
    }
    await sleep(20);
  }
  if (tryLstat(socket)?.isSocket() === false) throw new Error(`${socket} exists and is not a socket`);
  fs.ftruncateSync(fd, fs.writeSync(fd, socket, 0));
  return rollback.move();
}

/** Listens on a temporary path, sets its mode, and renames it to `socket` atomically. Disposal unlinks `socket`. */
export async function listenOnSocket(server: Server, socket: string, gid?: number): Promise<Disposable> {
  // Binds through the directory's descriptor, because the temporary name may be longer than the socket's.
  const directory = wrapFd(fs.openSync(dirname(socket), O_PATH));
  const tempPath = isMac
    ? join(dirname(socket), `.${process.pid.toString(36)}`)
    : `${directory.path}/.cordon-${process.pid}`;
  checkSocketPathLength(tempPath, 'CORDON_SOCKET');
  fs.rmSync(tempPath, { force: true });
  const umask = process.umask(gid === undefined ? 0o177 : 0o117);
  server.listen({ path: tempPath, backlog: 4096 });
  process.umask(umask);
  await once(server, 'listening');
  if (gid !== undefined) fs.chownSync(tempPath, -1, gid);
  const socketIdentity = getFileIdentity(fs.statSync(tempPath));
  fs.renameSync(tempPath, socket);
  return {
    [Symbol.dispose]() {
      const stats = tryLstat(socket);
      if (stats && getFileIdentity(stats) === socketIdentity) fs.rmSync(socket);
      server.close();
      directory[Symbol.dispose]();
    },
  };
}

/** Listens on `path`, to which members of the group `gid` can connect. */
export async function listenOnGroupSocket(server: Server, path: string, gid: number): Promise<Disposable> {
  checkSocketPathLength(path, 'sharedSocket.path');
  if (process.getuid?.() !== 0 && !process.getgroups?.().includes(gid)) {
    throw new Error(`sharedSocket.gid is ${gid}, but the daemon's user is not a member of that group`);
  }
  fs.mkdirSync(dirname(path), { recursive: true, mode: 0o755 });
  ensurePrivateDirectory(dirname(path), { isSharingAllowed: true });
  if (tryLstat(path)?.isSocket() === false) throw new Error(`${path} exists and is not a socket`);
  if (await isSocketListening(path))
    throw new Error(`sharedSocket.path: another process is already listening at ${path}`);
  return listenOnSocket(server, path, gid);
}
