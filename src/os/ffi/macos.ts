/** The C library calls of macOS that differ from Linux's. scripts/check-macos checks them against the headers. */
import { constants, openSync } from 'node:fs';
import { bindFunction, checkResult } from './libc.ts';

/** Each key is a C expression. */
export const MACOS = {
  SOL_SOCKET: 0xffff,
  SO_SNDBUF: 0x1001,
  SO_RCVBUF: 0x1002,
  SO_SNDLOWAT: 0x1003,
  SOL_LOCAL: 0,
  LOCAL_PEERPID: 2,
  MSG_DONTWAIT: 0x80,
  F_SETFD: 2,
  FD_CLOEXEC: 1,
  F_SETFL: 4,
  F_DUPFD_CLOEXEC: 67,
  O_NONBLOCK: 4,
  O_NOFOLLOW_ANY: 0x20000000,
  POLLOUT: 4,
  RLIMIT_NPROC: 7,
  PATH_MAX: 1024,
  'sizeof(struct cmsghdr)': 12,
  'sizeof(((struct sockaddr_un *)0)->sun_path)': 104,
} as const;

/** Must equal the value in native/launcher/common.h. */
const MAX_PACKET_BYTES = 512 * 1024;

// On Apple's arm64 ABI, variadic arguments are passed differently from named ones.
const libc = {
  fcntl: bindFunction('int fcntl(int fd, int command, ...)'),
  pipe: bindFunction('int pipe(void *fds)'),
  setsockopt: bindFunction('int setsockopt(int fd, int level, int name, const void *value, uint32_t length)'),
  getsockopt: bindFunction('int getsockopt(int fd, int level, int name, void *value, void *length)'),
  getpeereid: bindFunction('int getpeereid(int fd, void *uid, void *gid)'),
  fchdir: bindFunction('int fchdir(int fd)'),
  lchmod: bindFunction('int lchmod(const void *path, uint16_t mode)'),
  grantpt: bindFunction('int grantpt(int fd)'),
  ptsname: bindFunction('int ptsname_r(int fd, void *name, size_t size)'),
};

/** Sets FD_CLOEXEC, which pipe() and socketpair() cannot set on macOS. */
export function setCloseOnExec(fd: number): number {
  checkResult(libc.fcntl(fd, MACOS.F_SETFD, 'int', MACOS.FD_CLOEXEC), 'fcntl');
  return fd;
}

export const openPipe = (fds: Int32Array): number => libc.pipe(fds);

/** macOS lacks SOCK_SEQPACKET. With this SO_SNDLOWAT, a send on a stream socket is atomic. */
export function enableAtomicSends(senderFd: number, receiverFd: number): void {
  const setOption = (fd: number, option: number, value: number): void =>
    void checkResult(libc.setsockopt(fd, MACOS.SOL_SOCKET, option, Int32Array.of(value), 4), 'setsockopt');
  setOption(receiverFd, MACOS.SO_RCVBUF, 2 * MAX_PACKET_BYTES);
  setOption(senderFd, MACOS.SO_SNDBUF, 2 * MAX_PACKET_BYTES);
  setOption(senderFd, MACOS.SO_SNDLOWAT, MAX_PACKET_BYTES);
  // sendmsg() ignores MSG_DONTWAIT on macOS.
  checkResult(libc.fcntl(senderFd, MACOS.F_SETFL, 'int', MACOS.O_NONBLOCK), 'fcntl');
}

/** `pid` is 0 if the peer has already disconnected. */
export function getMacPeerCredentials(fd: number): { pid: number; uid: number; gid: number } {
  const [pid, uid, gid] = [new Uint32Array(1), new Uint32Array(1), new Uint32Array(1)];
  checkResult(libc.getpeereid(fd, uid, gid), 'getpeereid');
  libc.getsockopt(fd, MACOS.SOL_LOCAL, MACOS.LOCAL_PEERPID, pid, Uint32Array.of(4));
  return { pid: pid[0] ?? 0, uid: uid[0] ?? -1, gid: gid[0] ?? -1 };
}

/** Node's lchmod() opens the file for writing, which fails for a directory. */
export function setModeWithoutFollowing(path: string | Buffer, mode: number): void {
  checkResult(libc.lchmod(Buffer.concat([Buffer.from(path), Buffer.of(0)]), mode), 'lchmod');
}

/** Calls grantpt() on `masterFd` and returns the path of the pseudoterminal slave. */
export function getPtyName(masterFd: number): string {
  const name = Buffer.alloc(128);
  checkResult(libc.grantpt(masterFd), 'grantpt');
  checkResult(libc.ptsname(masterFd, name, name.length), 'ptsname');
  return name.toString('latin1', 0, name.indexOf(0));
}

/** Opens with the daemon's credentials, so it follows no symlink in `path`. Does not block on a FIFO. */
export const openNoFollowAny = (path: string, flags: number, mode?: number): number =>
  openSync(path, flags | MACOS.O_NOFOLLOW_ANY | constants.O_NONBLOCK | constants.O_NOCTTY, mode);

export const changeDirectory = (fd: number): void => void checkResult(libc.fchdir(fd), 'fchdir');
