// Property tests of the gateway's parsers for job and server input.
import assert from 'node:assert/strict';
import { EventEmitter } from 'node:events';
import net from 'node:net';
import { Duplex, Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import tls from 'node:tls';
import packet from 'dns-packet';
import * as fc from 'fast-check';
import t from 'tap';
import { Redaction } from '../../../src/common/redaction/redactor.ts';
import { FrameRedactor } from '../../../src/network/http/websocket.ts';
import { serveDns } from '../../../src/network/listeners/dns.ts';
import { sniffProtocol } from '../../../src/network/protocol-sniffer.ts';
import { getAllowEntries, waitUntil, startWebServer } from '../../support/network.js';
import { openGateway } from '../../support/network-namespace.js';
import { chunkSplitter, generateMutations, testProperty } from './generators.js';

const HOST_NAME = 'api.example.com';

const server = await startWebServer(t);
const { gateway } = await openGateway(t, { allow: getAllowEntries(server) });

const clientHello = await new Promise((resolve) =>
  tls.connect({
    socket: new Duplex({ read() {}, write: (bytes) => resolve(bytes) }),
    servername: HOST_NAME,
    ALPNProtocols: ['h2'],
    ecdhCurve: 'X25519',
  }),
);
const encodeTlsRecord = (part) => Buffer.concat([Buffer.of(22, 3, 1, part.length >> 8, part.length & 255), part]);

testProperty(
  t,
  'sniffProtocol detects a ClientHello only when complete, in any number of records',
  300,
  chunkSplitter,
  fc.nat(),
  (splitBytes, randomInteger) => {
    const bytes = Buffer.concat(splitBytes(clientHello.subarray(5)).map(encodeTlsRecord));
    assert.equal(sniffProtocol(bytes.subarray(0, 1 + (randomInteger % (bytes.length - 1))), true), undefined);
    assert.deepEqual(sniffProtocol(bytes, true), { kind: 'tls', serverName: HOST_NAME, protocols: ['h2'] });
  },
);

testProperty(
  t,
  'sniffProtocol returns only a server name that a corrupted ClientHello contains',
  2000,
  generateMutations([clientHello]),
  (bytes) => {
    assert.ok(bytes.includes(sniffProtocol(bytes, true)?.serverName ?? '', 0, 'latin1'));
  },
);

const SECRET = 'secret-7f3a-value';
const encodeFrame = (flags, payload) => {
  const length = payload.length < 126 ? [payload.length] : [126, payload.length >> 8, payload.length & 255];
  return Buffer.concat([Buffer.of(flags, ...length), payload]);
};
/** Encodes `parts` as the fragments of one message, with a ping after each. */
const encodeFragments = (parts) =>
  parts.flatMap((part, index) => [
    encodeFrame((index === 0 ? 2 : 0) | (index === parts.length - 1 ? 0x80 : 0), part),
    encodeFrame(0x89, Buffer.of()),
  ]);
const redaction = Redaction.createWithMasks([SECRET]);
const redactFrames = (chunks) => buffer(Readable.from(chunks).pipe(new FrameRedactor(redaction)));
const messageArbitrary = fc.string({
  unit: fc.constantFrom(SECRET, SECRET.slice(0, 9), 'a', 'b'.repeat(120)),
  minLength: 1,
});

testProperty(
  t,
  'FrameRedactor redacts a secret for any fragmentation and chunking',
  300,
  fc.array(messageArbitrary, { maxLength: 3 }),
  chunkSplitter,
  chunkSplitter,
  async (texts, splitMessage, splitBytes) => {
    const encodeMessages = (transform) =>
      Buffer.concat(texts.flatMap((text) => encodeFragments(splitMessage(transform(Buffer.from(text))))));
    const redactedBytes = await redactFrames(splitBytes(encodeMessages((bytes) => bytes)));
    assert.deepEqual(redactedBytes, encodeMessages((bytes) => redaction.redactBytes(bytes))); // prettier-ignore
    assert.ok(!redactedBytes.includes(SECRET));
  },
);

const validFrames = Buffer.concat([
  ...encodeFragments([Buffer.from('abc'), Buffer.alloc(130, 'd')]),
  encodeFrame(0x81, Buffer.from('e')),
]);
testProperty(
  t,
  'FrameRedactor forwards corrupted frames unchanged, or fails with a WebSocket error',
  500,
  generateMutations([validFrames]),
  chunkSplitter,
  (bytes, splitBytes) =>
    redactFrames(splitBytes(bytes)).then(
      (output) => assert.deepEqual(output, bytes.subarray(0, output.length)),
      (error) => assert.match(error.message, /^(?:the server sent|cannot redact secrets in) .*WebSocket/),
    ),
);

const queries = ['A', 'TXT'].map((type) =>
  packet.encode({ type: 'query', id: 7, questions: [{ type, name: HOST_NAME }] }),
);
const replies = [];
const dnsSocket = Object.assign(new EventEmitter(), { send: (reply) => replies.push(reply) });
serveDns(dnsSocket, {
  isLocalhost: () => false,
  hasName: (name) => name === HOST_NAME,
  resolveName: async (name) => (name === HOST_NAME ? '127.0.0.9' : undefined),
});

testProperty(
  t,
  'serveDns responds to a corrupted query at most once, with an address only for a known name',
  1000,
  generateMutations(queries, ['.', '\xc0\x0c']),
  async (query) => {
    dnsSocket.emit('message', query, {});
    await yieldToEventLoop();
    const [reply, secondReply] = replies.splice(0);
    assert.equal(secondReply, undefined);
    if (queries[0].equals(query)) assert.equal(packet.decode(reply).answers[0].data, '127.0.0.9');
    if (!reply) return;
    assert.equal(reply.readUInt16BE(0), query.readUInt16BE(0));
    if (reply.readUInt16BE(6) > 0)
      assert.equal(packet.decode(reply).answers[0].name.toLowerCase().replace(/\.$/, ''), HOST_NAME);
  },
);

const { username, password, port } = new URL(gateway.env.HTTPS_PROXY);
const host = `${HOST_NAME}:${server.port}`;
const authorizationHeader = `Proxy-Authorization: Basic ${btoa(`${username}:${password}`)}\r\n`;
const connectRequest = `CONNECT ${host} HTTP/1.1\r\n${authorizationHeader}\r\n`;
const requests = [
  `POST /a HTTP/1.1\r\nHost: ${host}\r\nContent-Length: 3\r\n\r\nabcGET /b HTTP/1.1\r\nHost: ${host}\r\n\r\n`,
  `POST /c HTTP/1.1\r\nHost: ${host}\r\nTransfer-Encoding: chunked\r\nTrailer: T\r\n\r\n3\r\nabc\r\n0\r\nT: t\r\n\r\n`,
  `GET /d HTTP/1.1\r\nHost: ${host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nExpect: 100-continue\r\n\r\n`,
];
const httpTokens = [
  '\r\n',
  '\n',
  ' ',
  ':',
  '@',
  'Host: other.example.com\r\n',
  'Content-Length: 1\r\n',
  'Transfer-Encoding: chunked\r\n',
];
const proxyRequests = requests.map((text) =>
  text.replace(/ (\/\w HTTP\/1.1\r\n)/g, ` http://${host}$1${authorizationHeader}`),
);
const clientInputArbitrary = fc.oneof(
  generateMutations(requests, httpTokens).map((bytes) => Buffer.concat([Buffer.from(connectRequest), bytes])),
  generateMutations([...proxyRequests, connectRequest], httpTokens),
);

testProperty(
  t,
  'the proxy closes the connection after a corrupted request, and never forwards its credentials',
  200,
  clientInputArbitrary,
  async (bytes) => {
    const client = net.connect(Number(port), '127.0.0.1');
    await new Promise((resolve) =>
      client
        .on('error', () => undefined)
        .on('close', resolve)
        .resume()
        .end(bytes),
    );
    assert.ok(server.requests.every(({ headers }) => !('proxy-authorization' in headers)));
  },
);

t.test('the proxy has no open connections after the corrupted requests, and forwarded some of them', async (t) => {
  await waitUntil(() => gateway.usage.connections === 0 && server.openSockets.size === 0);
  t.ok(server.requests.length > 10);
});
