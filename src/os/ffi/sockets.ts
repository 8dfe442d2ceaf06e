import { endianness } from 'node:os';
import { bindFunction, checkResult } from './libc.ts';

/** Linux's address family and socket type constants. */
export const AF_INET = 2;
export const AF_INET6 = 10;
export const AF_NETLINK = 16;
export const SOCK_STREAM = 1;
export const SOCK_DGRAM = 2;
export const SOCK_RAW = 3;

const SOCK_CLOEXEC = 0x80000;
const MSG_DONTWAIT = 0x40;

/** The `level` and `optname` arguments of setsockopt(). The IP level also applies to IPv6 sockets. */
const SOCKET_OPTIONS = {
  SO_REUSEADDR: [1, 2],
  IP_FREEBIND: [0, 15],
  IP_TRANSPARENT: [0, 19],
  IPV6_V6ONLY: [41, 26],
} as const;

export type SocketOption = keyof typeof SOCKET_OPTIONS;

const socket = bindFunction('int socket(int, int, int)');
const bindAddress = bindFunction('int bind(int, const void *, uint32_t)');
const setsockopt = bindFunction('int setsockopt(int, int, int, const void *, uint32_t)');
const sendto = bindFunction('long sendto(int, const void *, size_t, int, const void *, uint32_t)');
const recv = bindFunction('long recv(int, void *, size_t, int)');

/** Encodes `value` in host byte order. */
export function encodeHostOrder(value: number, byteCount: 2 | 4): Buffer {
  const bytes = Buffer.alloc(byteCount);
  bytes[`writeUInt${endianness()}`](value, 0, byteCount);
  return bytes;
}

/** Opens a netlink socket in the daemon's network namespace. The caller closes the descriptor. */
export const openNetlinkSocket = (protocol: number): number =>
  checkResult(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, protocol), 'opening a netlink socket');

export function enableOption(fd: number, option: SocketOption): void {
  checkResult(setsockopt(fd, ...SOCKET_OPTIONS[option], encodeHostOrder(1, 4), 4), `setting ${option}`);
}

/** `address` is 4 or 16 bytes. */
export function bindSocket(fd: number, address: readonly number[], port: number): void {
  const isIPv4 = address.length === 4;
  const socketAddress = Buffer.alloc(isIPv4 ? 16 : 28);
  socketAddress.set(encodeHostOrder(isIPv4 ? AF_INET : AF_INET6, 2));
  socketAddress.writeUInt16BE(port, 2);
  socketAddress.set(address, isIPv4 ? 4 : 8);
  checkResult(bindAddress(fd, socketAddress, socketAddress.length), `binding port ${port}`);
}

/**
 * Sends netlink messages and returns the first reply, which the kernel queues before sendto() returns. With an explicit
 * address, the kernel checks only the sender's capabilities, not those of the socket's creator.
 */
export function sendNetlinkRequest(fd: number, messages: Buffer): Buffer {
  const kernelAddress = Buffer.concat([encodeHostOrder(AF_NETLINK, 2)], 12);
  checkResult(sendto(fd, messages, messages.length, 0, kernelAddress, kernelAddress.length), 'sending to netlink');
  const reply = Buffer.alloc(1024);
  return reply.subarray(0, checkResult(recv(fd, reply, reply.length, MSG_DONTWAIT), 'reading from netlink'));
}
