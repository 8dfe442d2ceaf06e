import { closeSync, constants, openSync } from 'node:fs';
import type { Socket } from 'node:net';
import { constants as osConstants } from 'node:os';
import koffi from 'koffi';
import { isMac } from '../../common/platform.ts';
import { bindFunction, checkResult } from './libc.ts';
import { setCloseOnExec, MACOS, openPipe, getMacPeerCredentials, enableAtomicSends, getPtyName } from './macos.ts';

export const O_PATH = isMac ? constants.O_RDONLY : 0o10000000;
const O_CLOEXEC = 0o2000000;
const AF_UNIX = 1;
const SOCKET_TYPES = { stream: 1, packets: 5 };
const SOL_SOCKET = isMac ? MACOS.SOL_SOCKET : 1;
const SCM_RIGHTS = 1;
const SO_PEERCRED = 17;
const MSG_DONTWAIT = isMac ? MACOS.MSG_DONTWAIT : 0x40;
const MSG_NOSIGNAL = isMac ? 0 : 0x4000;
const MSG_CMSG_CLOEXEC = 0x40000000;
const [F_SETSIG, F_SETLEASE, F_RDLCK, F_UNLCK] = [10, 1024, 0, 2];
const [MFD_CLOEXEC, MFD_ALLOW_SEALING, F_ADD_SEALS, ALL_SEALS] = [1, 2, 1033, 15];
const LOCK_EX_NB = 2 | 4;
const TIOCGPTPEER = 0x5441;
const POLLIN = 1;
const POLLPRI = 2;
const POLLHUP = 0x10;
/** The 32-bit word count of a `cmsghdr`: length (two on a 64-bit Linux), level and type. */
const CMSGHDR_WORDS = isMac ? MACOS['sizeof(struct cmsghdr)'] / 4 : 4;

const libc = {
  pipe2: bindFunction('int pipe2(void *fds, int flags)'),
  socketpair: bindFunction('int socketpair(int domain, int type, int protocol, void *fds)'),
  sendmsg: bindFunction('long sendmsg(int fd, void *message, int flags)'),
  recvmsg: bindFunction('long recvmsg(int fd, void *message, int flags)'),
  getsockopt: bindFunction('int getsockopt(int fd, int level, int name, void *value, void *length)'),
  fcntl: bindFunction('int fcntl(int fd, int command, long argument)'),
  flock: bindFunction('int flock(int fd, int operation)'),
  poll: bindFunction('int poll(void *fds, unsigned long count, int timeout)'),
  ioctl: bindFunction('int ioctl(int fd, unsigned long request, long argument)'),
  unlockpt: bindFunction('int unlockpt(int fd)'),
  memfd_create: bindFunction('int memfd_create(const char *name, uint32_t flags)'),
};

function createFdPair(fillFds: (fds: Int32Array) => number, context: string): [number, number] {
  const fds = new Int32Array(2);
  checkResult(fillFds(fds), context);
  if (isMac) fds.forEach(setCloseOnExec);
  return [...fds] as [number, number];
}

/** Returns the read end and the write end. */
export const createPipe = (): [number, number] =>
  createFdPair(isMac ? openPipe : (fds) => libc.pipe2(fds, O_CLOEXEC), 'pipe');

/** For the type `packets`, the first descriptor is the sender. */
export function createSocketPair(type: keyof typeof SOCKET_TYPES): [number, number] {
  const socketType = isMac ? SOCKET_TYPES.stream : SOCKET_TYPES[type] | O_CLOEXEC;
  const socketFds = createFdPair((fds) => libc.socketpair(AF_UNIX, socketType, 0, fds), 'socketpair');
  if (isMac && type === 'packets') enableAtomicSends(...socketFds);
  return socketFds;
}

export const createMemfd = ({ isSealable = false } = {}): number =>
  checkResult(libc.memfd_create('cordon', MFD_CLOEXEC | (isSealable ? MFD_ALLOW_SEALING : 0)), 'memfd_create');

/** Forbids every later change to the content and the size of `fd`. */
export const sealMemfd = (fd: number): number => checkResult(libc.fcntl(fd, F_ADD_SEALS, ALL_SEALS), 'F_ADD_SEALS');

/** Closes `fd` on disposal. `path` is valid only on Linux. */
export const wrapFd = (fd: number): Disposable & { fd: number; path: string } => ({
  fd,
  path: `/proc/self/fd/${fd}`,
  [Symbol.dispose]: () => closeSync(fd),
});

export function closeFds(fds: Iterable<number>): void {
  for (const fd of new Set(fds)) closeSync(fd);
}

/** A `msghdr` followed by its one `iovec`. The caller keeps `data` and `control` alive across the call. */
function createMessageHeader(data: Uint8Array, control: Int32Array, controlBytes: number): BigUint64Array {
  const header = new BigUint64Array(new ArrayBuffer(72));
  const controlAddress = controlBytes > 0 ? koffi.address(control) : 0n;
  header.set([0n, 0n, koffi.address(header) + 56n, 1n, controlAddress, BigInt(controlBytes), 0n]);
  header.set([koffi.address(data), BigInt(data.length)], 7);
  return header;
}

/** Sends one packet with copies of `fds`, without blocking. Returns -errno on failure. */
export function sendPacket(socketFd: number, data: Buffer, fds: readonly number[]): number {
  const controlBytes = 4 * (CMSGHDR_WORDS + fds.length);
  const control = new Int32Array(new ArrayBuffer(controlBytes));
  control[0] = controlBytes;
  control.set([SOL_SOCKET, SCM_RIGHTS, ...fds], CMSGHDR_WORDS - 2);
  const packet = { data, control, header: createMessageHeader(data, control, fds.length > 0 ? controlBytes : 0) };
  return libc.sendmsg(socketFd, packet.header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/** Receives the single descriptor of a packet that is already queued. */
export function receiveDescriptor(socketFd: number): number {
  const controlBytes = 4 * (CMSGHDR_WORDS + 1);
  const control = new Int32Array(new ArrayBuffer(controlBytes));
  const data = new Uint8Array(new ArrayBuffer(1));
  const header = createMessageHeader(data, control, controlBytes);
  checkResult(libc.recvmsg(socketFd, header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC), 'recvmsg');
  const [messageLength, , level, type, fd] = control;
  if (messageLength !== controlBytes || level !== SOL_SOCKET || type !== SCM_RIGHTS || fd === undefined) {
    throw new Error(`recvmsg on fd ${socketFd} returned no descriptor: the daemon may have too many open files`);
  }
  return fd;
}

const getSocketFd = (socket: Socket): number => (socket as Socket & { _handle: { fd: number } })._handle.fd;

/** Returns the peer credentials of a Unix socket. */
export function getPeerCredentials(socket: Socket): { pid: number; uid: number; gid: number } {
  const fd = getSocketFd(socket);
  if (isMac) return getMacPeerCredentials(fd);
  const credentials = new Uint32Array(3);
  const optionLength = Uint32Array.of(credentials.byteLength);
  checkResult(libc.getsockopt(fd, SOL_SOCKET, SO_PEERCRED, credentials, optionLength), 'SO_PEERCRED');
  const [pid, uid, gid] = [...credentials] as [number, number, number];
  return { pid, uid, gid };
}

/** Whether any process has the file open for writing: the kernel then refuses a read lease. `fd` is read-only. */
export function isOpenForWriting(fd: number): boolean {
  // An open() during the lease would send SIGIO, which terminates the process. SIGURG is ignored by default.
  libc.fcntl(fd, F_SETSIG, osConstants.signals.SIGURG);
  const isLeased = libc.fcntl(fd, F_SETLEASE, F_RDLCK) === 0;
  if (isLeased) libc.fcntl(fd, F_SETLEASE, F_UNLCK);
  return !isLeased;
}

/** Takes an exclusive flock() without blocking. It is released when `fd` is closed or the process exits. */
export const tryLock = (fd: number): boolean => libc.flock(fd, LOCK_EX_NB) === 0;

function pollEvent(fd: number, event: number, requestedEvents = event): boolean {
  const request = Int32Array.of(fd, requestedEvents);
  return libc.poll(request, 1, 0) > 0 && (((request[1] ?? 0) >> 16) & event) !== 0;
}

export const hasInput = (fd: number): boolean => pollEvent(fd, POLLIN);

/** For /proc/self/mountinfo: whether the mount table has changed since the last call. */
export const hasMountChanged = (fd: number): boolean => pollEvent(fd, POLLPRI);

/** False for a half-closed socket. macOS reports that as POLLHUP when polled for input, so it polls for POLLOUT. */
export const hasHungUp = (socket: Socket): boolean =>
  pollEvent(getSocketFd(socket), POLLHUP, isMac ? MACOS.POLLOUT : POLLHUP);

/** Opens the slave end of the pseudoterminal `masterFd`. On Linux this involves no path lookup. */
export function openPtyPeer(masterFd: number): number {
  checkResult(libc.unlockpt(masterFd), 'unlockpt');
  const flags = constants.O_RDWR | constants.O_NOCTTY;
  if (isMac) return openSync(getPtyName(masterFd), flags);
  return checkResult(libc.ioctl(masterFd, TIOCGPTPEER, flags | O_CLOEXEC), 'TIOCGPTPEER');
}
