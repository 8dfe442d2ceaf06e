import { once } from 'node:events';
import net from 'node:net';
import tls from 'node:tls';
import t from 'tap';
import { ConnectionTracker } from '../../../src/network/connection-tracker.ts';
import { Http1Relay } from '../../../src/network/http/http1.ts';
import { SecretBindings } from '../../../src/network/http/secret-injector.ts';
import { DEFAULT_NETWORK_LIMITS } from '../../../src/policy/network/rules.ts';
import { createCertificates, startTcpServer, startWebServer } from '../../support/network.js';
import { readAll } from '../../support/network-namespace.js';

const { ca, identity } = await createCertificates(t);

/** Resolves with a TLS 1.3 socket whose session tickets are in the kernel's receive queue, unread. */
async function dialWithUnreadTickets(t, port) {
  const ticketResolvers = Promise.withResolvers();
  let isHandshakeDone = false;
  const forwarder = await startTcpServer(t, (downstream) => {
    const upstream = net.connect(port, '127.0.0.1').on('error', () => {});
    downstream.pipe(upstream).pipe(downstream);
    // A loopback write is synchronous, and the promise's continuation runs before the event loop polls again.
    upstream.on('data', () => isHandshakeDone && ticketResolvers.resolve());
  });
  const socket = tls.connect({ host: '127.0.0.1', port: forwarder.port, ca, minVersion: 'TLSv1.3' });
  await once(socket, 'secureConnect');
  isHandshakeDone = true;
  await ticketResolvers.promise;
  return socket;
}

for (const [name, headers, expected] of [
  ['a request', 'Connection: close', /^HTTP\/1.1 200/],
  [
    'a WebSocket handshake',
    `Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: ${btoa('k'.repeat(16))}`,
    /^HTTP\/1.1 101/,
  ],
]) {
  t.test(`Http1Relay forwards ${name} over a connection with unread TLS session tickets`, async (t) => {
    const server = await startWebServer(t, { identity, h2: false, onWebSocket: (socket) => socket.terminate() });
    const channel = {
      target: { host: '127.0.0.1', port: server.port },
      isSecure: true,
      tracker: new ConnectionTracker(DEFAULT_NETWORK_LIMITS, { onDenial: (denial) => t.fail(denial.hint) }),
      secretBindings: new SecretBindings([]),
      countRequest() {},
    };
    const relay = new Http1Relay(channel, () => dialWithUnreadTickets(t, server.port));
    const gateway = await startTcpServer(t, (client) => relay.serveConnection(client));
    const client = net.connect(gateway.port, '127.0.0.1');
    client.write(`GET / HTTP/1.1\r\nHost: 127.0.0.1\r\n${headers}\r\n\r\n`);
    t.match(await readAll(client), expected);
    t.equal(server.requests.length, 1);
  });
}
