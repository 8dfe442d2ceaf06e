// Loopback servers that simulate internet hosts, and a CA for them. Each server is closed when its test ends.
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import http from 'node:http';
import http2 from 'node:http2';
import https from 'node:https';
import net from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { WebSocketServer } from 'ws';
import { CertificateAuthority } from '../../src/network/tls/certificate-authority.ts';

export { waitUntil } from './daemon.js';

export const HOST_NAMES = ['api.example.com', 'other.example.com', 'www.example.org'];

/** The `hosts` value for the daemon's network configuration. */
export const HOSTS = Object.fromEntries(HOST_NAMES.map((name) => [name, ['127.0.0.1']]));

export const computeSha256 = (bytes) => createHash('sha256').update(bytes).digest('hex');

export function createTempDirectory(t) {
  const directory = mkdtempSync(join(tmpdir(), 'cordon-network-'));
  t.teardown(() => rmSync(directory, { recursive: true, force: true }));
  return directory;
}

/** Returns the network.allow entries for a test server: `name`, and the address that overrides the loopback guard. */
export const getAllowEntries = ({ port }, name = 'api.example.com') => [`${name}:${port}`, `127.0.0.1:${port}`];

/** Formats each denial as its target and rule. */
export const formatDenials = ({ denials }) => denials.map(({ target, rule }) => `${target} ${rule}`);

/** Creates a CA, saved as `caFile`, and a server `identity` that it signed. */
export async function createCertificates(t, names = [...HOST_NAMES, 'localhost', '127.0.0.1']) {
  const authority = await CertificateAuthority.create();
  const caFile = join(createTempDirectory(t), 'ca.pem');
  writeFileSync(caFile, authority.certificate);
  return { ca: authority.certificate, caFile, identity: await authority.issueCertificate(names) };
}

/** Listens on a free port. `connectionCount` counts accepted connections, and `openSockets` contains the open ones. */
export async function startServer(t, server, host = '127.0.0.1') {
  const state = { server, connectionCount: 0, openSockets: new Set(), port: 0 };
  server.on('connection', (socket) => {
    state.connectionCount++;
    state.openSockets.add(socket.on('error', () => {}).on('close', () => state.openSockets.delete(socket)));
  });
  await once(server.listen(0, host), 'listening');
  state.port = server.address().port;
  t.teardown(() => {
    server.close();
    for (const socket of state.openSockets) socket.destroy();
  });
  return state;
}

export const startTcpServer = (t, onConnection, host) =>
  startServer(t, net.createServer({ allowHalfOpen: true, noDelay: true }, onConnection), host);

/** Responds with the request's headers, and the length and hash of its body. */
export async function echoRequest(request, response) {
  const body = await buffer(request).catch(() => Buffer.alloc(0));
  const { method, url, httpVersion, headers } = request;
  response.setHeader('content-type', 'application/json');
  response.end(JSON.stringify({ method, url, httpVersion, headers, length: body.length, sha256: computeSha256(body) }));
}

/**
 * Starts an HTTP server or, with `identity`, an HTTPS server that also offers HTTP/2 unless `h2` is false. `routes`
 * maps a path to a handler; other paths use `fallback`. `requests` records each request. `onWebSocket` defaults to an
 * echo.
 */
export async function startWebServer(
  t,
  { identity, h2 = true, routes = {}, fallback = echoRequest, onWebSocket } = {},
) {
  const requests = [];
  const handleRequest = (request, response) => {
    requests.push({ url: request.url, headers: request.headers, httpVersion: request.httpVersion });
    (routes[request.url] ?? fallback)(request, response);
  };
  const createSecureServer = () =>
    h2 ? http2.createSecureServer({ ...identity, allowHTTP1: true }) : https.createServer(identity);
  const server = (identity ? createSecureServer() : http.createServer()).on('request', handleRequest);
  const webSocketServer = new WebSocketServer({ noServer: true, perMessageDeflate: true });
  const echoMessages = (socket) => socket.on('message', (data, binary) => socket.send(data, { binary }));
  server.on('upgrade', (request, socket, head) => {
    requests.push({ url: request.url, headers: request.headers, httpVersion: request.httpVersion });
    webSocketServer.handleUpgrade(request, socket, head, (webSocket) =>
      (onWebSocket ?? echoMessages)(
        webSocket.on('error', () => {}),
        request,
      ),
    );
  });
  return Object.assign(await startServer(t, server), { requests });
}

/** Starts a CONNECT proxy that maps every host to 127.0.0.1. `tunnels` records each requested target. */
export async function startUpstreamProxy(t, credentials, identity, isForbidden = () => false) {
  const tunnels = [];
  const server = (identity ? https.createServer(identity) : http.createServer()).on('connect', (request, client) => {
    if (request.headers['proxy-authorization'] !== `Basic ${btoa(credentials)}`) {
      return client.end('HTTP/1.1 407 Proxy Authentication Required\r\n\r\n');
    }
    tunnels.push(request.url);
    if (isForbidden(request.url)) return client.end('HTTP/1.1 403 Forbidden\r\n\r\n');
    const serverSocket = net.connect(Number(request.url.split(':').pop()), '127.0.0.1', () => {
      client.write('HTTP/1.1 200 OK\r\n\r\n');
      client.pipe(serverSocket).pipe(client);
    });
    serverSocket.on('error', () => client.destroy());
    client.on('close', () => serverSocket.destroy());
  });
  return Object.assign(await startServer(t, server), { tunnels });
}
