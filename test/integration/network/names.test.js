import { once } from 'node:events';
import net from 'node:net';
import tls from 'node:tls';
import t from 'tap';
import WebSocket from 'ws';
import { RequestChecker } from '../../../src/network/http/request-checker.ts';
import { sniffProtocol } from '../../../src/network/protocol-sniffer.ts';
import {
  createCertificates,
  startTcpServer,
  waitUntil,
  startWebServer,
  getAllowEntries,
} from '../../support/network.js';
import { openSandbox, readAll } from '../../support/network-namespace.js';

const formatRequest = (host, extraHeaders = '') => `GET / HTTP/1.1\r\nHost: ${host}\r\n${extraHeaders}\r\n`;

async function captureClientHello(t, servername) {
  const chunkResolvers = Promise.withResolvers();
  const { port } = await startTcpServer(t, (socket) => socket.once('data', chunkResolvers.resolve));
  const socket = net.connect(port, '127.0.0.1');
  const client = tls.connect({ socket, servername, ALPNProtocols: ['h2'] }).on('error', () => {});
  return chunkResolvers.promise.finally(() => client.destroy());
}

function splitIntoRecords(recordSize, clientHello) {
  const records = [];
  for (let offset = 5; offset < clientHello.length; offset += recordSize) {
    const fragment = clientHello.subarray(offset, offset + recordSize);
    records.push(Buffer.from([22, 3, 1, fragment.length >> 8, fragment.length]), fragment);
  }
  return Buffer.concat(records);
}

function checkChunks(...chunks) {
  const checker = new RequestChecker({ host: 'api.example.com', port: 80 }, () => {});
  return chunks.map((chunk) => checker.push(Buffer.from(chunk))).join('');
}

t.test('sniffProtocol parses a ClientHello at any record size, and never throws on a corrupted one', async (t) => {
  const clientHello = await captureClientHello(t, 'api.example.com');
  for (const recordSize of [1, 3, 100, 16384]) {
    const records = splitIntoRecords(recordSize, clientHello);
    t.strictSame(sniffProtocol(records, true), { kind: 'tls', serverName: 'api.example.com', protocols: ['h2'] });
    for (const splitIndex of [1, 4, 6, records.length - 1])
      t.equal(sniffProtocol(records.subarray(0, splitIndex), true), undefined);
  }
  const kinds = new Set(
    Array.from(
      { length: 300 },
      (_, offset) => sniffProtocol(Buffer.from(clientHello).fill(255, offset, offset + 1), true)?.kind,
    ),
  );
  t.strictSame(kinds, new Set(['other', 'tls', 'malformed', undefined]));
});

t.test('RequestChecker forwards requests unchanged at any chunk boundary, and does not parse bodies', async (t) => {
  const nestedRequest = formatRequest('other.example.com');
  const data =
    formatRequest('API.example.com.:80', `Content-Length: ${nestedRequest.length}\r\n`) + nestedRequest +
    formatRequest('api.example.com', 'Transfer-Encoding: chunked\r\n') + `${nestedRequest.length.toString(16)};x=1\r\n${nestedRequest}\r\n0\r\nSum: 1\r\n\r\n` +
    'GET http://api.example.com/ HTTP/1.0\r\nhost:api.example.com\r\n\r\n'; // prettier-ignore
  const results = Array.from(data, (_, splitIndex) => checkChunks(data.slice(0, splitIndex), data.slice(splitIndex)));
  t.strictSame(new Set([...results, checkChunks(...data)]), new Set([data]));
  t.throws(() => checkChunks(data + nestedRequest), /other.example.com/);
});

t.test('RequestChecker denies a request that two parsers could interpret differently', async (t) => {
  const formatAllowedRequest = (extraHeaders) => formatRequest('api.example.com', extraHeaders);
  const requests = [
    formatAllowedRequest('Host: other.example.com\r\n'),
    formatAllowedRequest('X: a\nHost: other.example.com\r\n'),
    formatAllowedRequest('Host : other.example.com\r\n'),
    formatAllowedRequest(' folded\r\n'),
    formatAllowedRequest('Content-Length: 1\r\nContent-Length: 2\r\n'),
    formatAllowedRequest('Content-Length: +1\r\n'),
    formatAllowedRequest('Content-Length: 1\r\nTransfer-Encoding: chunked\r\n'),
    formatAllowedRequest('Transfer-Encoding: xchunked\r\n'),
    formatAllowedRequest('Transfer-Encoding: chunked\r\n') + '1\r\nab\r\n',
    formatAllowedRequest('Transfer-Encoding: chunked\r\n') + '1;\nx\r\n',
    formatAllowedRequest(`X: ${'a'.repeat(70_000)}\r\n`),
    formatRequest('api.example.com@other.example.com'),
    'GET / HTTP/1.0\r\n\r\n',
    'GET / HTTP/1.1\nHost: api.example.com\n\n',
    'GET http://other.example.com/ HTTP/1.1\r\nHost: api.example.com\r\n\r\n',
    'CONNECT other.example.com:443 HTTP/1.1\r\nHost: api.example.com\r\n\r\n',
  ];
  for (const request of requests)
    t.throws(() => checkChunks(request), { rule: /^guard/ }, JSON.stringify(request.slice(0, 99)));
});

t.test('the gateway denies a TLS server name that differs from the dialled name', async (t) => {
  const { identity } = await createCertificates(t);
  const server = await startWebServer(t, { identity });
  const sandbox = await openSandbox(t, { allow: getAllowEntries(server) });
  const sendClientHello = async (name) => {
    const client = await sandbox.connect('api.example.com', server.port);
    return readAll(client.end(splitIntoRecords(50, await captureClientHello(t, name))));
  };
  t.equal((await sendClientHello('api.example.com')).charCodeAt(0), 22, 'the server continues the handshake');
  t.equal(await sendClientHello('other.example.com'), '');
  t.match(sandbox.denials, [{ rule: 'guard: one name for each connection', hint: '"other.example.com"' }]);
});

t.test('the gateway checks the Host header of every request on a keep-alive connection', async (t) => {
  const server = await startWebServer(t);
  const sandbox = await openSandbox(t, { allow: getAllowEntries(server) });
  for (const firstRequest of [
    formatRequest('api.example.com'),
    formatRequest('api.example.com', 'Connection: Upgrade\r\nUpgrade: h2c\r\n'),
  ]) {
    const client = await sandbox.connect('api.example.com', server.port);
    const readPromise = readAll(client);
    for (const request of [firstRequest, formatRequest('api.example.com')]) {
      const [initialBytes, initialCount] = [client.bytesRead, server.requests.length];
      client.write(request);
      await waitUntil(() => server.requests.length > initialCount && client.bytesRead > initialBytes);
    }
    client.write(formatRequest('other.example.com'));
    await readPromise;
  }
  t.strictSame(
    server.requests.map(({ headers }) => headers.host),
    Array(4).fill('api.example.com'),
  );
  t.match(sandbox.denials, [{ rule: 'guard: one name for each connection' }]);
});

t.test('the gateway forwards a plain WebSocket with compression', async (t) => {
  const server = await startWebServer(t);
  const sandbox = await openSandbox(t, { allow: getAllowEntries(server) });
  const connection = await sandbox.connect('api.example.com', server.port);
  const socket = new WebSocket(`ws://api.example.com:${server.port}`, { createConnection: () => connection });
  await once(socket, 'open');
  socket.send('x'.repeat(5000));
  t.equal(String((await once(socket, 'message'))[0]), 'x'.repeat(5000));
  t.equal(socket.extensions, 'permessage-deflate');
  socket.terminate();
});

t.test('the gateway denies traffic to ports 80 and 443 whose host name it cannot check', async (t) => {
  const sandbox = await openSandbox(t, { allow: ['api.example.com', '127.0.0.1'] });
  const cases = [
    [443, await captureClientHello(t, undefined), 'guard: one name for each connection'],
    [443, 'SSH-2.0-x\r\n', 'guard: web traffic only'],
    [80, `\r\n${formatRequest('other.example.com')}`, 'guard: web traffic only'],
  ];
  for (const [port, bytes, rule] of cases) {
    t.equal(await readAll((await sandbox.connect('api.example.com', port)).end(bytes)), '');
    t.match(sandbox.denials.pop(), { target: `api.example.com:${port}`, rule });
  }
  t.strictSame(sandbox.events, [], 'the gateway opened no outbound connection');
});
