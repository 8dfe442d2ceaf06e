import { once } from 'node:events';
import http2 from 'node:http2';
import { text } from 'node:stream/consumers';
import tls from 'node:tls';
import zlib from 'node:zlib';
import t from 'tap';
import WebSocket from 'ws';
import { getSecretPlaceholder } from '../../../src/policy/secrets/grants.ts';
import {
  createCertificates,
  startServer,
  computeSha256,
  startTcpServer,
  waitUntil,
  startWebServer,
  getAllowEntries,
} from '../../support/network.js';
import { openSandbox, readAll } from '../../support/network-namespace.js';

const SECRET = 'canary-$&-7f3a/9c1e+d2b8';
const REDACTED_TEXT = '*'.repeat(SECRET.length);
const PLACEHOLDER = getSecretPlaceholder('TOKEN');
const createSecrets = (...hosts) => [{ name: 'TOKEN', value: SECRET, hosts, reveal: false }];
const { caFile, ca, identity } = await createCertificates(t);
const config = { caFiles: [caFile] };

const createCompressedRoute = (coding, compress) => (_, response) => {
  const body = compress(Buffer.from(`<${SECRET}>`));
  response.writeHead(200, { 'content-encoding': coding, 'content-length': body.length }).end(body);
};
/** Creates a frame that declares a window of 2 ** `windowLog` bytes, and contains `body` as one raw block. */
function createZstdFrame(body, windowLog) {
  const header = Buffer.from([0x28, 0xb5, 0x2f, 0xfd, 0, (windowLog - 10) << 3, 0, 0, 0]);
  header.writeUIntLE((body.length << 3) | 1, 6, 3);
  return Buffer.concat([header, body]);
}
const routes = {
  '/gzip': createCompressedRoute('gzip', zlib.gzipSync),
  '/deflate': createCompressedRoute('deflate', zlib.deflateSync),
  '/br': createCompressedRoute('br', zlib.brotliCompressSync),
  '/zstd': createCompressedRoute('zstd', zlib.zstdCompressSync),
  '/zstd-frames': createCompressedRoute('zstd', (body) =>
    Buffer.concat([body.subarray(0, 9), body.subarray(9)].map((chunk) => zlib.zstdCompressSync(chunk))),
  ),
  '/zstd-8mb-window': createCompressedRoute('zstd', (body) => createZstdFrame(body, 23)),
  '/zstd-16mb-window': createCompressedRoute('zstd', (body) => createZstdFrame(body, 24)),
  '/zstd-truncated': createCompressedRoute('zstd', (body) => zlib.zstdCompressSync(body).subarray(0, -3)),
  '/gzip-br': createCompressedRoute('gzip, br', (body) => zlib.brotliCompressSync(zlib.gzipSync(body))),
  '/unknown': createCompressedRoute('rot13', (body) => body),
  '/corrupt': createCompressedRoute('gzip', (body) => body),
  '/empty': (_, response) => response.writeHead(204, { 'content-encoding': 'gzip' }).end(),
  '/aborted': (request, response) =>
    response.write('half', () => (request.stream ?? response).destroy(new Error('aborted'))),
  '/secret-in-all-parts'(_, response) {
    response.writeHead(200, { 'x-echo': SECRET, 'set-cookie': ['a=1', `b=${encodeURIComponent(SECRET)}`] });
    response.write(SECRET.slice(0, 9), () => {
      response.addTrailers({ 'x-last': SECRET });
      response.end(SECRET.slice(9));
    });
  },
};

const server = await startWebServer(t, { identity, routes });
const allow = [...getAllowEntries(server), `other.example.com:${server.port}`];
const sandbox = await openSandbox(t, { allow, secrets: createSecrets('api.example.com'), config });
const url = `https://api.example.com:${server.port}`;
const getLastHeaders = () => server.requests.at(-1).headers;

async function connectTls(sandbox, port, options) {
  const socket = await sandbox.connect('api.example.com', port);
  const tlsSocket = tls.connect({ socket, servername: 'api.example.com', ca: sandbox.files[1].content, ...options });
  await once(tlsSocket, 'secureConnect');
  return tlsSocket.on('error', () => {});
}

t.test('the sandbox receives a placeholder and certificates, but no secret value or private key', async (t) => {
  t.equal(sandbox.env.TOKEN, PLACEHOLDER);
  t.notMatch(JSON.stringify(sandbox.env) + sandbox.files.map(({ content }) => content).join(), /canary|PRIVATE KEY/);
  const revealedSetup = await sandbox.egress.prepareSandbox({ allow: [] }, [
    { name: 'TOKEN', value: SECRET, hosts: [], reveal: true },
  ]);
  t.strictSame(revealedSetup, { env: { TOKEN: SECRET }, files: [] });
});

for (const version of ['1.1', '2']) {
  const runCurl = (args) => sandbox.runShell(`curl -sS --http${version} ${args}`);

  t.test(`HTTP/${version}: the gateway injects a secret into a header, and redacts it in the response`, async (t) => {
    const initialEventCount = sandbox.events.length;
    const { stdout } = await runCurl(`-H "Authorization: Bearer $TOKEN" -d "$TOKEN" "${url}/?$TOKEN"`);
    t.equal(getLastHeaders().authorization, `Bearer ${SECRET}`);
    t.match(JSON.parse(stdout), { headers: { authorization: `Bearer ${REDACTED_TEXT}` }, httpVersion: version });
    t.match(
      JSON.parse(stdout),
      { url: `/?${PLACEHOLDER}`, sha256: computeSha256(PLACEHOLDER) },
      'no secret is injected into the URL or body',
    );
    const secretEvent = sandbox.events.slice(initialEventCount).find(({ type }) => type === 'secret');
    t.match(secretEvent, { name: 'TOKEN' });
  });

  t.test(
    `HTTP/${version}: the gateway injects a secret into Basic credentials, and redacts their base64`,
    async (t) => {
      const { stdout } = await runCurl(`-u "me:$TOKEN" ${url}`);
      t.equal(getLastHeaders().authorization, `Basic ${btoa(`me:${SECRET}`)}`);
      t.match(JSON.parse(stdout).headers.authorization, /^Basic \*+$/);
    },
  );

  t.test(`HTTP/${version}: the gateway redacts headers, a chunked body and trailers`, async (t) => {
    const { stdout } = await runCurl(`-i ${url}/secret-in-all-parts`);
    for (const expectedText of [
      `x-echo: ${REDACTED_TEXT}`,
      'set-cookie: a=1',
      'set-cookie: b=***',
      `\r\n\r\n${REDACTED_TEXT}`,
      `x-last: ${REDACTED_TEXT}`,
    ]) {
      t.match(stdout, expectedText);
    }
    t.notMatch(stdout, 'canary');
  });

  t.test(`HTTP/${version}: the gateway redacts a compressed body, or fails if it cannot decode it`, async (t) => {
    const { stdout } = await runCurl(
      `--compressed ${url}/{gzip,empty,deflate,br,gzip-br,zstd,zstd-frames,zstd-8mb-window}`,
    );
    t.equal(stdout, `<${REDACTED_TEXT}>`.repeat(7));
    await runCurl(`-H "Accept-Encoding: zstd, dcz, gzip;q=0.5" ${url}`);
    t.equal(getLastHeaders()['accept-encoding'], 'zstd, gzip;q=0.5');
    t.match((await runCurl(`-I ${url}/gzip`)).stdout, 'content-encoding: gzip');
    t.match((await runCurl(`-i ${url}/unknown`)).stdout, /502[^]*unsupported encoding/);
    for (const path of ['corrupt', 'aborted', 'zstd-truncated', 'zstd-16mb-window']) {
      const result = await runCurl(`-f ${url}/${path}`);
      t.not(result.code, 0, `${path} is an error`);
      t.notMatch(result.stdout, 'canary');
    }
  });

  t.test(`HTTP/${version}: the gateway forwards a large upload intact`, async (t) => {
    const { stdout } = await sandbox.runShell(`head -c 5000000 /dev/zero | curl -sS --http${version} -T - ${url}/up`);
    t.match(JSON.parse(stdout), { length: 5_000_000, sha256: computeSha256(Buffer.alloc(5_000_000)) });
  });

  t.test(`HTTP/${version}: the gateway denies a request for another host on the same connection`, async (t) => {
    sandbox.gateway.resetReportedDenials();
    const initialCount = server.requests.length;
    t.match((await runCurl(`-i -H "Host: other.example.com" -H "X-Key: $TOKEN" ${url}`)).stdout, /^HTTP\S+ 403/);
    t.equal(server.requests.length, initialCount);
    t.match(sandbox.denials.pop(), { rule: 'guard: one name for each connection' });
  });
}

t.test('an allowed host with no bound secret receives the placeholder, without TLS interception', async (t) => {
  const otherUrl = `https://other.example.com:${server.port}`;
  t.equal((await sandbox.runShell(`curl -sS --cacert ${caFile} -H "X-Key: $TOKEN" ${otherUrl}`)).code, 0);
  t.equal(getLastHeaders()['x-key'], PLACEHOLDER);
});

t.test('the gateway denies an absolute request target that names another host', async (t) => {
  const client = await connectTls(sandbox, server.port);
  client.write(`GET https://other.example.com/ HTTP/1.1\r\nHost: api.example.com\r\nX-Key: ${PLACEHOLDER}\r\n\r\n`);
  t.match(await readAll(client), /^HTTP\/1.1 403/);
});

t.test('the gateway sends no request to a server whose certificate fails verification', async (t) => {
  const invalidCertificates = [await createCertificates(t), await createCertificates(t, ['www.example.org'])];
  for (const { identity } of invalidCertificates) {
    const server = await startWebServer(t, { identity });
    const config = { caFiles: [invalidCertificates[1].caFile] };
    const sandbox = await openSandbox(t, {
      allow: getAllowEntries(server),
      secrets: createSecrets('api.example.com'),
      config,
    });
    t.not((await sandbox.runShell(`curl -sk -H "X-Key: $TOKEN" https://api.example.com:${server.port}`)).code, 0);
    t.strictSame(server.requests, []);
    t.match(sandbox.denials, [{ rule: 'secrets: verified TLS only', hint: 'network.caFiles' }]);
  }
});

t.test('the gateway injects a secret into plain HTTP only for a loopback host', async (t) => {
  const plainServer = await startWebServer(t);
  const secrets = createSecrets('api.example.com', `localhost:${plainServer.port}`);
  const sandbox = await openSandbox(t, { allow: getAllowEntries(plainServer), secrets });
  for (const flag of ['', '--http2']) {
    const { stdout } = await sandbox.runShell(
      `curl -sS ${flag} -H "X-Key: $TOKEN" -d body http://127.0.0.1:${plainServer.port}`,
    );
    t.match(JSON.parse(stdout), { headers: { 'x-key': REDACTED_TEXT }, length: 4 });
    t.equal(plainServer.requests.at(-1).headers['x-key'], SECRET);
  }
  t.strictSame(sandbox.denials, []);
  await sandbox.runShell(`curl -s -H "X-Key: $TOKEN" http://api.example.com:${plainServer.port}`);
  t.equal(plainServer.requests.at(-1).headers['x-key'], PLACEHOLDER);
  t.match(sandbox.denials, [{ hint: 'Use https' }]);
  const rawSocket = await sandbox.connect('127.0.0.1', plainServer.port);
  t.equal(
    await readAll(rawSocket.end('\r\nGET / HTTP/1.1\r\nHost: localhost\r\n\r\n')),
    '',
    'a malformed request cannot bypass redaction',
  );
});

t.test('the gateway relays an HTTP/2-capable client to an HTTP/1.1 server that closes each connection', async (t) => {
  const handleRequest = (_, response) => response.writeHead(200, { connection: 'close' }).end('ok');
  const server = await startWebServer(t, { identity, h2: false, fallback: handleRequest });
  const sandbox = await openSandbox(t, {
    allow: getAllowEntries(server),
    secrets: createSecrets('*.example.com'),
    config,
  });
  t.equal((await sandbox.runShell(`curl -sS --http2 https://api.example.com:${server.port}/[1-3]`)).stdout, 'okokok');
});

t.test('the gateway forwards each streamed event immediately, with or without compression', async (t) => {
  const client = await connectTls(sandbox, server.port, { ALPNProtocols: ['h2'] });
  const session = http2.connect(url, { createConnection: () => client });
  t.teardown(() => session.destroy());
  const requestWithHttp1 = async () => {
    const socket = await connectTls(sandbox, server.port);
    socket.write('GET /events HTTP/1.1\r\nHost: api.example.com\r\n\r\n');
    return socket;
  };
  for (const openStream of [requestWithHttp1, () => session.request({ ':path': '/events' })]) {
    for (const isCompressed of [false, true]) {
      const responseResolvers = Promise.withResolvers();
      routes['/events'] = (_, response) => responseResolvers.resolve(response);
      let output = '';
      const stream = (await openStream()).on('data', (chunk) => (output += chunk));
      const response = await responseResolvers.promise;
      response.writeHead(200, isCompressed ? { 'content-encoding': 'gzip' } : {});
      const bodyStream = isCompressed ? zlib.createGzip({ flush: zlib.constants.Z_SYNC_FLUSH }) : response;
      if (isCompressed) bodyStream.pipe(response);
      bodyStream.write(`data: ${SECRET}\n\n`);
      await waitUntil(() => output.includes(`data: ${REDACTED_TEXT}\n\n`));
      stream.destroy();
      await once(response, 'close');
      t.pass('the server response closes when the job disconnects');
    }
  }
});

t.test('the gateway relays a bidirectional cleartext HTTP/2 stream with trailers, as in gRPC', async (t) => {
  const onStream = (stream, headers) => {
    if (headers[':path'] === '/headers-only') return stream.respond({ 'grpc-status': '5' }, { endStream: true });
    stream.respond({}, { waitForTrailers: true });
    stream.on('wantTrailers', () => stream.sendTrailers({ 'grpc-message': headers['x-key'] })).pipe(stream);
  };
  const grpcServer = await startServer(t, http2.createServer().on('stream', onStream));
  const sandbox = await openSandbox(t, {
    allow: getAllowEntries(grpcServer),
    secrets: createSecrets(`127.0.0.1:${grpcServer.port}`),
  });
  const socket = await sandbox.connect('127.0.0.1', grpcServer.port);
  const session = http2.connect(`http://127.0.0.1:${grpcServer.port}`, { createConnection: () => socket });
  t.teardown(() => session.destroy());
  const grpcStream = session.request({ ':method': 'POST', 'x-key': PLACEHOLDER, te: 'trailers' });
  grpcStream.write('one.');
  await once(grpcStream, 'readable');
  const [body, [trailers]] = await Promise.all([text(grpcStream.end('two.')), once(grpcStream, 'trailers')]);
  t.strictSame([body, trailers['grpc-message']], ['one.two.', REDACTED_TEXT]);
  const [headers, flags] = await once(session.request({ ':path': '/headers-only' }).resume(), 'response');
  t.strictSame([headers['grpc-status'], flags & 1], ['5', 1]);
});

t.test('the gateway injects a secret into a WebSocket handshake, and redacts it across fragments', async (t) => {
  const onWebSocket = (socket) => {
    socket.send(SECRET.slice(0, 5), { fin: false });
    socket.ping(SECRET);
    socket.send(SECRET.slice(5), { fin: true });
    socket.send('ends in canary');
    socket.on('message', (data) => socket.send(data));
  };
  const server = await startWebServer(t, { identity, h2: false, onWebSocket });
  const sandbox = await openSandbox(t, {
    allow: getAllowEntries(server),
    secrets: createSecrets('api.example.com'),
    config,
  });
  const openWebSocket = async (options) => {
    const connection = await connectTls(sandbox, server.port);
    return new WebSocket(`wss://api.example.com:${server.port}/`, { createConnection: () => connection, ...options });
  };
  const socket = await openWebSocket({ headers: { 'x-key': PLACEHOLDER } });
  const output = [];
  for (const event of ['message', 'ping']) socket.on(event, (data) => output.push(String(data)));
  await waitUntil(() => output.length === 3);
  socket.send('x'.repeat(200_000));
  await waitUntil(() => output.length === 4);
  t.strictSame(output, [REDACTED_TEXT, REDACTED_TEXT, 'ends in canary', 'x'.repeat(200_000)]);
  t.equal(server.requests[0].headers['x-key'], SECRET);
  socket.close(1000);
  t.equal((await once(socket, 'close'))[0], 1000);

  const invalidClient = await connectTls(sandbox, server.port);
  invalidClient.write('GET / HTTP/1.1\r\nHost: api.example.com\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n');
  t.match(
    await readAll(invalidClient),
    /^HTTP\/1.1 400[^]*Sec-WebSocket-Key/,
    "the server's error response is forwarded",
  );
  await waitUntil(() => sandbox.gateway.usage.connections === 0 && server.openSockets.size === 0);
});

t.test("a client that does not trust the gateway's CA fails the handshake, and leaks no connection", async (t) => {
  await t.rejects(connectTls(sandbox, server.port, { ca }), { code: 'UNABLE_TO_VERIFY_LEAF_SIGNATURE' });
  await waitUntil(() => sandbox.gateway.usage.connections === 0 && server.openSockets.size === 0);
});

t.test('the gateway responds to a malformed server response with a 502 that contains no secret', async (t) => {
  const responses = [
    `HTTP/1.1 200 \x01${SECRET}\r\nContent-Length: 0\r\n\r\n`,
    'HTTP/1.1 099 Low\r\nContent-Length: 0\r\n\r\n',
    `HTTP/1.1 101 Unrequested\r\nConnection: Upgrade\r\nUpgrade: x\r\n\r\n${SECRET}`,
    `HTTP/1.1 200 OK\r\nTransfer-Encoding: rot13, chunked\r\n\r\n0\r\n\r\n`,
    SECRET,
    '',
  ];
  const malformedServer = await startTcpServer(t, (socket) => socket.once('data', () => socket.end(responses.shift())));
  const sandbox = await openSandbox(t, {
    allow: getAllowEntries(malformedServer),
    secrets: createSecrets('127.0.0.1'),
  });
  while (responses.length > 0) {
    const client = await sandbox.connect('127.0.0.1', malformedServer.port);
    const text = await readAll(client.end('GET / HTTP/1.1\r\nHost: localhost\r\n\r\n'));
    t.match(text, /^HTTP\/1.1 502/);
    t.notMatch(text, 'canary');
  }
});

t.test('a malformed request closes only its own connection', async (t) => {
  const plainServer = await startWebServer(t, { routes: { '/no-response': () => {} } });
  const sandbox = await openSandbox(t, { allow: getAllowEntries(plainServer), secrets: createSecrets('127.0.0.1') });
  const formatRequest = (line, extraHeaders = '') => `${line} HTTP/1.1\r\nHost: localhost\r\n${extraHeaders}\r\n`;
  const inputs = [
    formatRequest('GET /no-response').repeat(1000),
    formatRequest('GET /') + formatRequest('GET /', 'Connection: Upgrade\r\nUpgrade: websocket\r\n'),
    formatRequest('CONNECT localhost:1'),
    formatRequest('GET /\xff', 'Trailer: x\r\nExpect: more\r\n'),
    formatRequest('POST /', 'Transfer-Encoding: chunked\r\n') + 'zz\r\n',
    formatRequest('POST /', 'Content-Length: 9\r\n') + 'short',
    'PRI * HTTP/2.0\r\n\r\nSM\r\n\r\nno frames here',
    '\x16\x03\x01\x00\x04\x01\x00\x00\x00',
  ];
  for (const input of inputs)
    await readAll((await sandbox.connect('127.0.0.1', plainServer.port)).end(input, 'latin1'));
  await waitUntil(() => sandbox.gateway.usage.connections === 0 && plainServer.openSockets.size === 0);
  t.equal((await sandbox.runShell(`curl -fs http://127.0.0.1:${plainServer.port}`)).code, 0);
});

for (const [coding, compress] of Object.entries({ gzip: zlib.gzipSync, zstd: zlib.zstdCompressSync })) {
  t.test(`network.limits.bytes counts the decompressed size of a ${coding} body`, async (t) => {
    const compressedBody = compress(Buffer.alloc(2 ** 23));
    const handleRequest = (_, response) => response.writeHead(200, { 'content-encoding': coding }).end(compressedBody);
    const server = await startWebServer(t, { identity, fallback: handleRequest });
    for (const version of ['1.1', '2']) {
      const options = {
        allow: getAllowEntries(server),
        secrets: createSecrets('api.example.com'),
        config,
        limits: { bytes: 2 ** 20 },
      };
      const sandbox = await openSandbox(t, options);
      t.not(
        (await sandbox.runShell(`curl -s --http${version} -o /dev/null https://api.example.com:${server.port}`)).code,
        0,
      );
      t.match(sandbox.denials, [{ rule: 'network.limits.bytes' }]);
    }
  });
}
