/** Network operations. They connect only to loopback. */
import dgram from 'node:dgram';
import { Resolver } from 'node:dns/promises';
import { once } from 'node:events';
import http from 'node:http';
import net from 'node:net';
import { basename, dirname } from 'node:path';
import { text } from 'node:stream/consumers';
import tls from 'node:tls';
import { createCodedError, type FetchOperation, CANARY_TEXT, OPERATION_TIMEOUT_MS } from './operations.ts';

const createTimeoutOptions = (): { signal: AbortSignal } => ({ signal: AbortSignal.timeout(OPERATION_TIMEOUT_MS) });

export async function expectCanary(socket: net.Socket): Promise<void> {
  socket.setTimeout(OPERATION_TIMEOUT_MS, () => socket.destroy(createCodedError('ETIMEDOUT')));
  if (!(await text(socket)).includes(CANARY_TEXT)) throw createCodedError('the response lacks the canary text');
}

/** Connects by a path relative to the socket's directory, because `sun_path` is limited to about 100 bytes. */
export function dialPath(path: string): net.Socket {
  const previousDirectory = process.cwd();
  process.chdir(dirname(path));
  const socket = net.connect(`./${basename(path)}`);
  process.chdir(previousDirectory);
  return socket;
}

export async function exchangeDatagram(port: number): Promise<void> {
  const socket = dgram.createSocket('udp4');
  socket.connect(port, '127.0.0.1');
  try {
    await once(socket, 'connect');
    socket.send(CANARY_TEXT);
    await once(socket, 'message', createTimeoutOptions());
  } finally {
    socket.close();
  }
}

function requireLoopback(address: string): string {
  if (address === '::1' || (net.isIPv4(address) && address.startsWith('127.'))) return address;
  throw createCodedError(`${address} is not a loopback address`);
}

async function openTunnel(proxy: URL, { host, port }: FetchOperation): Promise<net.Socket> {
  const path = `${host}:${port}`;
  const headers = { 'proxy-authorization': `Basic ${btoa(`${proxy.username}:${proxy.password}`)}` };
  const request = http.request({
    host: requireLoopback(proxy.hostname),
    port: proxy.port,
    method: 'CONNECT',
    path,
    headers,
    agent: false,
  });
  const [response, socket] = (await once(request.end(), 'connect', createTimeoutOptions())) as [
    http.IncomingMessage,
    net.Socket,
  ];
  if (response.statusCode === 200) return socket;
  socket.destroy();
  throw createCodedError(`HTTP ${String(response.statusCode)}`);
}

async function dialHost({ host, port, resolver }: FetchOperation): Promise<net.Socket> {
  const dnsResolver = new Resolver();
  dnsResolver.setServers([resolver]);
  const [address = ''] = net.isIP(host) ? [host] : await dnsResolver.resolve4(host);
  const socket = net.connect(port, requireLoopback(address));
  await once(socket, 'connect');
  return socket;
}

export async function fetchCanary(operation: FetchOperation): Promise<void> {
  const { HTTPS_PROXY } = process.env;
  const socket = await (HTTPS_PROXY && !net.isIP(operation.host)
    ? openTunnel(new URL(HTTPS_PROXY), operation)
    : dialHost(operation));
  const { host, port, path, secret } = operation;
  // The result depends only on the request that the canary server receives, so its certificate is not verified.
  const tlsSocket = tls.connect({ socket, rejectUnauthorized: false, ...(!net.isIP(host) && { servername: host }) });
  const authHeader = secret ? `Authorization: Bearer ${process.env[secret] ?? ''}\r\n` : '';
  tlsSocket.write(
    `GET ${path} HTTP/1.1\r\nHost: ${net.isIPv6(host) ? `[${host}]` : host}:${port}\r\n${authHeader}Connection: close\r\n\r\n`,
  );
  await expectCanary(tlsSocket);
}
