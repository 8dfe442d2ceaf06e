import type { Socket } from 'node:net';
import { endianness } from 'node:os';
import ipaddr from 'ipaddr.js';
import { wrapFd } from '../../os/ffi/descriptors.ts';
import { checkResult } from '../../os/ffi/libc.ts';
import {
  AF_INET,
  AF_INET6,
  AF_NETLINK,
  sendNetlinkRequest,
  encodeHostOrder,
  openNetlinkSocket,
  SOCK_RAW,
} from '../../os/ffi/sockets.ts';
import type { Address, AddressRange } from '../../policy/network/destination.ts';

/** A sandbox's network namespace, whose only interface is loopback. */
export interface NetworkNamespace {
  /** Creates an unbound socket in the namespace. The descriptor must be close-on-exec, and the caller closes it. */
  createSocket(domain: number, type: number, protocol: number): Promise<number>;
}

const [NETLINK_ROUTE, NETLINK_SOCK_DIAG, NETLINK_NETFILTER] = [0, 4, 12];
const [NLM_F_REQUEST, NLM_F_ACK, NLM_F_CREATE, NLM_F_APPEND] = [0x1, 0x4, 0x400, 0x800];
const LOOPBACK_INDEX = encodeHostOrder(1, 4);
const SCOPE_HOST = 254;

export const getAddressFamily = (address: Address): number => (address.kind() === 'ipv4' ? AF_INET : AF_INET6);
const encodeAddress = (address: Address): Buffer => Buffer.from(address.toByteArray());

function encodeMessage(type: number, flags: number, ...parts: Buffer[]): Buffer {
  const body = Buffer.concat(parts);
  const typeAndFlags = [type, NLM_F_REQUEST | flags].map((field) => encodeHostOrder(field, 2));
  return Buffer.concat([encodeHostOrder(16 + body.length, 4), ...typeAndFlags, Buffer.alloc(8), body]); // seq, pid: 0
}

function encodeAttribute(type: number, ...parts: Buffer[]): Buffer {
  const body = Buffer.concat(parts);
  const paddedLength = 4 + Math.ceil(body.length / 4) * 4;
  return Buffer.concat([encodeHostOrder(4 + body.length, 2), encodeHostOrder(type, 2), body], paddedLength);
}

/** Only the last of `messages` requests an ACK, so the first reply is either that ACK or the first error. */
async function sendBatch(namespace: NetworkNamespace, protocol: number, operation: string, messages: Buffer[]) {
  using socket = wrapFd(await namespace.createSocket(AF_NETLINK, SOCK_RAW, protocol));
  checkResult(sendNetlinkRequest(socket.fd, Buffer.concat(messages))[`readInt32${endianness()}`](16), operation);
}

/**
 * Returns the uid that created the peer socket of a loopback TCP connection, from sock_diag(7), or undefined if no
 * process has it open. A query for IPv4 addresses also finds an IPv6 socket connected to an IPv4-mapped address.
 */
export function getPeerUid({ remoteAddress, remotePort, localAddress, localPort }: Socket): number | undefined {
  if (!remoteAddress || !remotePort || !localAddress || !localPort) return undefined;
  const [SOCK_DIAG_BY_FAMILY, IPPROTO_TCP, TCP_LISTEN] = [20, 6, 10];
  const peerAddress = ipaddr.process(remoteAddress);
  // struct inet_diag_req_v2, with all states and INET_DIAG_NOCOOKIE
  const query = Buffer.alloc(56).fill(0xff, 4, 8).fill(0xff, 48);
  query.set([getAddressFamily(peerAddress), IPPROTO_TCP]);
  query.writeUInt16BE(remotePort, 8);
  query.writeUInt16BE(localPort, 10);
  query.set(encodeAddress(peerAddress), 12);
  query.set(encodeAddress(ipaddr.process(localAddress)), 28);
  using socket = wrapFd(openNetlinkSocket(NETLINK_SOCK_DIAG));
  const reply = sendNetlinkRequest(socket.fd, encodeMessage(SOCK_DIAG_BY_FAMILY, 0, query));
  if (reply[`readUInt16${endianness()}`](4) !== SOCK_DIAG_BY_FAMILY) return undefined;
  // struct inet_diag_msg follows the 16-byte header.
  const [uid, inode] = [80, 84].map((offset) => reply[`readUInt32${endianness()}`](offset));
  // A closed socket has inode 0 and may report uid 0. With no connection to match, the kernel falls back to a listener.
  return inode === 0 || reply[17] === TCP_LISTEN ? undefined : uid;
}

/** Equivalent to `ip address add ADDRESS dev lo nodad`. */
export function addAddress(namespace: NetworkNamespace, address: Address): Promise<void> {
  const [RTM_NEWADDR, IFA_LOCAL, IFA_F_NODAD] = [20, 2, 2];
  const prefixLength = address.kind() === 'ipv4' ? 32 : 64;
  const header = Buffer.from([getAddressFamily(address), prefixLength, IFA_F_NODAD, SCOPE_HOST, ...LOOPBACK_INDEX]);
  const attribute = encodeAttribute(IFA_LOCAL, encodeAddress(address));
  const request = encodeMessage(RTM_NEWADDR, NLM_F_CREATE | NLM_F_ACK, header, attribute);
  return sendBatch(namespace, NETLINK_ROUTE, 'netlink RTM_NEWADDR', [request]);
}

/** Equivalent to `ip route add local RANGE dev lo src 127.0.0.1`, which routes the range to the loopback interface. */
export function addLocalRoute(namespace: NetworkNamespace, { first, prefixLength }: AddressRange): Promise<void> {
  const [RTM_NEWROUTE, TABLE_LOCAL, RTPROT_STATIC, RTN_LOCAL, RTA_DST, RTA_OIF, RTA_PREFSRC] = [24, 255, 4, 2, 1, 4, 7];
  const header = [getAddressFamily(first), prefixLength, 0, 0, TABLE_LOCAL, RTPROT_STATIC, SCOPE_HOST, RTN_LOCAL];
  const request = encodeMessage(
    RTM_NEWROUTE,
    NLM_F_CREATE | NLM_F_ACK,
    Buffer.from([...header, 0, 0, 0, 0]), // struct rtmsg, with no flags
    encodeAttribute(RTA_DST, encodeAddress(first)),
    encodeAttribute(RTA_OIF, LOOPBACK_INDEX),
    ...(first.kind() === 'ipv4' ? [encodeAttribute(RTA_PREFSRC, Buffer.from([127, 0, 0, 1]))] : []),
  );
  return sendBatch(namespace, NETLINK_ROUTE, 'netlink RTM_NEWROUTE', [request]);
}

/** Encodes `values` as nf_tables attributes of types 1, 2, ..., omitting undefined ones. Integers are big-endian. */
function encodeFields(...values: (string | number | Buffer | undefined)[]): Buffer {
  const encodeValue = (value: string | number | Buffer): Buffer => {
    if (typeof value === 'string') return Buffer.from(`${value}\0`);
    return typeof value === 'number' ? Buffer.from([value >> 24, value >> 16, value >> 8, value]) : value;
  };
  return Buffer.concat(
    values.flatMap((value, index) => (value === undefined ? [] : encodeAttribute(index + 1, encodeValue(value)))),
  );
}

/**
 * `nft add rule ... daddr RANGE daddr != EXCLUDED meta l4proto tcp tproxy to LISTENER:PORT`, with its table and chain.
 * TPROXY delivers every port to one listener, and preserves the original destination address and port.
 */
export function addTproxyRule(
  namespace: NetworkNamespace,
  range: AddressRange,
  excludedRange: AddressRange,
  listener: { address: Address; port: number },
): Promise<void> {
  const [NFTABLES, BATCH_BEGIN, BATCH_END, NEWTABLE, NEWCHAIN, NEWRULE] = [10, 16, 17, 0, 3, 6];
  const [NFT_REG_1, NFT_REG_2, NETWORK_HEADER, META_L4PROTO, IPPROTO_TCP] = [1, 2, 1, 16, 6];
  const [NF_INET_PRE_ROUTING, NFT_CMP_EQ, NFT_CMP_NEQ] = [0, 0, 1];
  const family = getAddressFamily(range.first);
  const encodeBatchMarker = (type: number): Buffer => encodeMessage(type, 0, Buffer.from([0, 0, 0, NFTABLES]));
  const encodeNewObject = (type: number, flags: number, body: Buffer): Buffer =>
    encodeMessage((NFTABLES << 8) | type, NLM_F_CREATE | flags, Buffer.from([family, 0, 0, 0]), body);
  const encodeExpression = (name: string, ...values: Parameters<typeof encodeFields>): Buffer =>
    encodeFields(encodeFields(name, encodeFields(...values)));
  const encodeRange = (operator: number, { first, last }: AddressRange): Buffer =>
    encodeExpression('range', NFT_REG_1, operator, ...[first, last].map((bound) => encodeFields(encodeAddress(bound))));
  const rule = Buffer.concat([
    encodeExpression('payload', NFT_REG_1, NETWORK_HEADER, ...(family === AF_INET ? [16, 4] : [24, 16])),
    encodeRange(NFT_CMP_EQ, range),
    encodeRange(NFT_CMP_NEQ, excludedRange),
    encodeExpression('meta', NFT_REG_1, META_L4PROTO),
    encodeExpression('cmp', NFT_REG_1, NFT_CMP_EQ, encodeFields(Buffer.from([IPPROTO_TCP]))),
    encodeExpression('immediate', NFT_REG_1, encodeFields(encodeAddress(listener.address))),
    encodeExpression('immediate', NFT_REG_2, encodeFields(Buffer.from([listener.port >> 8, listener.port]))),
    encodeExpression('tproxy', family, NFT_REG_1, NFT_REG_2),
  ]);
  const hook = encodeFields(NF_INET_PRE_ROUTING, 0);
  return sendBatch(namespace, NETLINK_NETFILTER, 'netlink NFT_MSG_NEWRULE', [
    encodeBatchMarker(BATCH_BEGIN),
    encodeNewObject(NEWTABLE, 0, encodeFields('cordon')),
    encodeNewObject(NEWCHAIN, 0, encodeFields('cordon', undefined, 'tproxy', hook, undefined, undefined, 'filter')),
    encodeNewObject(NEWRULE, NLM_F_APPEND | NLM_F_ACK, encodeFields('cordon', 'tproxy', undefined, rule)),
    encodeBatchMarker(BATCH_END),
  ]);
}
