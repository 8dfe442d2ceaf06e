import type dgram from 'node:dgram';
import { isIP } from 'node:net';
import packet from 'dns-packet';
import { canonicalizeHost } from '../../policy/network/destination.ts';

const [NOERROR, SERVFAIL, NXDOMAIN] = [0, 2, 3];
const TTL_SECONDS = 5;
/** New queries are dropped while the pending query count is at this limit. */
const MAX_PENDING_QUERIES = 1024;

export interface DnsZone {
  hasName(name: string): boolean;
  /** True if `name` also has the address ::1. */
  isLocalhost(name: string): boolean;
  /** Returns undefined if `name` is denied. */
  resolveName(name: string): Promise<string | undefined>;
}

async function resolveQuestion(zone: DnsZone, question: packet.Question): Promise<[rcode: number, packet.Answer[]]> {
  const name = canonicalizeHost(question.name);
  if (name === undefined || isIP(name)) return [NXDOMAIN, []];
  if (question.type === 'AAAA' && zone.isLocalhost(name))
    return [NOERROR, [{ type: 'AAAA', name: question.name, ttl: TTL_SECONDS, data: '::1' }]];
  if (question.type !== 'A') return [zone.hasName(name) ? NOERROR : NXDOMAIN, []];
  try {
    const data = await zone.resolveName(name);
    if (data === undefined) return [NXDOMAIN, []];
    return [NOERROR, [{ type: 'A', name: question.name, ttl: TTL_SECONDS, data }]];
  } catch {
    return [SERVFAIL, []];
  }
}

/** Responds to the DNS queries on `socket` from `zone`. No query is forwarded to another server. */
export function serveDns(socket: dgram.Socket, zone: DnsZone): void {
  let pendingCount = 0;
  const handleQuery = async (datagram: Buffer, sender: dgram.RemoteInfo): Promise<void> => {
    const { id, type, questions: [question] = [] } = packet.decode(datagram);
    if (type !== 'query' || !question) return;
    const [rcode, answers] = await resolveQuestion(zone, question);
    const flags = packet.RECURSION_DESIRED | packet.RECURSION_AVAILABLE | packet.AUTHORITATIVE_ANSWER | rcode;
    const response = packet.encode({ id, type: 'response', flags, questions: [question], answers });
    socket.send(response, sender.port, sender.address);
  };
  socket.on('message', (datagram, sender) => {
    if (datagram.length > 512 || pendingCount >= MAX_PENDING_QUERIES) return;
    pendingCount++;
    // A malformed query gets no response.
    void handleQuery(datagram, sender)
      .catch(() => undefined)
      .then(() => pendingCount--);
  });
}
