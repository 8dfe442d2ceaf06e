import { execFile } from 'node:child_process';
import { writeFileSync } from 'node:fs';
import net from 'node:net';
import { join } from 'node:path';
import t from 'tap';
import {
  createCertificates,
  startUpstreamProxy,
  createTempDirectory,
  startTcpServer,
  waitUntil,
  startWebServer,
  getAllowEntries,
} from '../../support/network.js';
import { openGateway, readAll } from '../../support/network-namespace.js';

const { caFile, identity } = await createCertificates(t);
const tlsServer = await startWebServer(t, { identity });
const plainServer = await startWebServer(t);

/** Opens a proxy-mode gateway. `runCurl` sends its requests through the proxy. */
async function openProxy(t, options) {
  const fixture = await openGateway(t, options);
  const env = { ...fixture.gateway.env, NO_PROXY: '', no_proxy: '' };
  const bundlePath = join(createTempDirectory(t), 'bundle.pem');
  writeFileSync(bundlePath, fixture.files[0]?.content ?? '');
  const runCurl = (...args) =>
    new Promise((resolve) => {
      const argv = ['-qsS', '--cacert', fixture.files.length > 0 ? bundlePath : caFile, ...args];
      execFile('/usr/bin/curl', argv, { env }, (_, stdout, stderr) => resolve(stdout + stderr));
    });
  return { ...fixture, runCurl, proxy: new URL(env.HTTPS_PROXY) };
}

t.test('the proxy applies the same rules to CONNECT and to plain requests', async (t) => {
  const sandbox = await openProxy(t, { allow: [...getAllowEntries(tlsServer), ...getAllowEntries(plainServer)] });
  t.match(JSON.parse(await sandbox.runCurl(`https://api.example.com:${tlsServer.port}/a`)), {
    url: '/a',
    httpVersion: '2.0',
  });
  const output = await sandbox.runCurl('-d', 'abc', `http://{api,other}.example.com:${plainServer.port}/b?c`);
  t.match(output, /"url":"\/b\?c".*"length":3.*Refused by Cordon: other.example.com/);
  t.notMatch(Object.keys(plainServer.requests[0].headers).join(), 'proxy');
  t.match(await sandbox.runCurl(`https://other.example.com:${tlsServer.port}`), '403');
  t.match(
    await sandbox.runCurl('-H', 'Host: other.example.com', `http://api.example.com:${plainServer.port}`),
    'Refused by Cordon',
  );
  t.strictSame(
    sandbox.denials.map(({ rule }) => rule),
    ['network.allow', 'network.allow', 'guard: one name for each connection'],
  );
  t.equal(plainServer.requests.length, 1);
  await waitUntil(() => sandbox.gateway.usage.connections === 0 && plainServer.openSockets.size === 0);
});

t.test('the proxy responds with 407 to missing credentials or those of another job', async (t) => {
  const [sandbox, otherSandbox] = [await openProxy(t, { allow: getAllowEntries(plainServer) }), await openProxy(t, {})];
  const url = `http://api.example.com:${plainServer.port}`;
  t.match(await sandbox.runCurl(url), '"method":"GET"');
  const initialCount = plainServer.connectionCount;
  for (const credential of ['', `cordon:${otherSandbox.proxy.password}@`]) {
    for (const mode of ['-i', '-p'])
      t.match(await sandbox.runCurl(mode, '-x', `http://${credential}${sandbox.proxy.host}`, url), '407');
  }
  t.equal(plainServer.connectionCount, initialCount);
  t.strictSame(sandbox.denials, []);
});

t.test('the proxy injects and redacts a secret', async (t) => {
  const secrets = [{ name: 'KEY', value: 'canary-1234', hosts: ['api.example.com'], reveal: false }];
  const sandbox = await openProxy(t, { allow: getAllowEntries(tlsServer), secrets, config: { caFiles: [caFile] } });
  t.match(
    await sandbox.runCurl('-H', `x-key: ${sandbox.env.KEY}`, `https://api.example.com:${tlsServer.port}`),
    '"x-key":"***********"',
  );
  t.equal(tlsServer.requests.at(-1).headers['x-key'], 'canary-1234');
});

t.test('a CONNECT tunnel forwards early client data, and data that the server sends first', async (t) => {
  const server = await startTcpServer(t, (socket) => socket.write('220 ready\n', () => socket.pipe(socket)));
  const { proxy } = await openProxy(t, { allow: getAllowEntries(server) });
  const client = net.connect({ port: proxy.port, host: proxy.hostname, allowHalfOpen: true });
  const credential = `Proxy-Authorization: Basic ${btoa(`cordon:${proxy.password}`)}`;
  client.end(`CONNECT api.example.com:${server.port} HTTP/1.1\r\n${credential}\r\n\r\nearly`);
  t.match(await readAll(client), /^HTTP\/1.1 200.*\r\n\r\n220 ready\nearly$/);
});

t.test('an upstream proxy receives its credentials and only allowed, non-loopback host names', async (t) => {
  for (const [scheme, proxyIdentity] of [['http'], ['https', identity]]) {
    const upstreamProxy = await startUpstreamProxy(t, 'me:p@ss', proxyIdentity);
    const daemonEnv = {
      HTTPS_PROXY: `${scheme}://me:p%40ss@127.0.0.1:${upstreamProxy.port}`,
      NODE_EXTRA_CA_CERTS: caFile,
    };
    const secrets = [
      { name: 'KEY', value: 'canary-1234', hosts: [`www.example.org:${tlsServer.port}`], reveal: false },
    ];
    const allow = ['*.example.com:*', 'www.example.org:*', `127.0.0.1:${plainServer.port}`];
    const sandbox = await openProxy(t, { allow, secrets, daemonEnv, config: { hosts: {}, proxyResolves: true } });
    t.match(await sandbox.runCurl(`https://api.example.com:${tlsServer.port}`), '"method":"GET"');
    t.match(
      await sandbox.runCurl(
        '--http1.1',
        '-H',
        `x-key: ${sandbox.env.KEY}`,
        `https://www.example.org:${tlsServer.port}`,
      ),
      '"x-key":"***',
    );
    t.match(await sandbox.runCurl(`http://127.0.0.1:${plainServer.port}`), '"method":"GET"');
    t.match(await sandbox.runCurl(`https://example.net:${tlsServer.port}`), '403');
    t.strictSame(upstreamProxy.tunnels, [`api.example.com:${tlsServer.port}`, `www.example.org:${tlsServer.port}`]);
  }
});

t.test('with an upstream proxy, the gateway applies the address guard and NO_PROXY, and reports a 407', async (t) => {
  const upstreamProxy = await startUpstreamProxy(t, 'me:valid');
  const sandbox = await openProxy(t, {
    allow: ['*:*', 'example.net:*'],
    daemonEnv: { NO_PROXY: 'invalid entry/,.example.org' },
    config: { hosts: { 'api.example.com': '127.0.0.1' }, proxy: `http://me:invalid@127.0.0.1:${upstreamProxy.port}` },
  });
  t.match(await sandbox.runCurl(`http://api.example.com:${plainServer.port}`), 'is a loopback address');
  t.match(await sandbox.runCurl(`http://www.example.org:${plainServer.port}`), 'cannot resolve www.example.org');
  t.equal(upstreamProxy.connectionCount, 0);
  t.match(
    await sandbox.runCurl(`http://example.net:${plainServer.port}`),
    'the upstream proxy responded with status 407',
  );
});

t.test('an upstream proxy receives checked addresses, and no name that only a wildcard allows', async (t) => {
  // These documentation addresses are never dialled: they appear only in requests to the test's proxy.
  const dnsRecords = { 'a.example.net': ['192.0.2.9', '2001:db8::1', '192.0.2.1'], 'b.example.net': ['192.0.2.1'] };
  const upstreamProxy = await startUpstreamProxy(t, 'me:valid', undefined, (target) => target.startsWith('192.'));
  const sandbox = await openProxy(t, {
    allow: ['*.example.net:*', 'inner.example.net:*', '192.0.2.1:*', '[2001:db8::1]:*'],
    resolver: async (name) => dnsRecords[name] ?? Promise.reject(new Error('no such name')),
    config: { proxy: `http://me:valid@127.0.0.1:${upstreamProxy.port}` },
  });
  const fetchSubdomain = (name) => sandbox.runCurl(`http://${name}.example.net:${plainServer.port}`);
  t.match(await fetchSubdomain('a'), '"method":"GET"');
  t.match(sandbox.events, [{ type: 'connected', address: '2001:db8::1' }]);
  t.match(await fetchSubdomain('b'), /refused the address of b.example.net.*proxyResolves: true/);
  t.match(await fetchSubdomain('unknown'), /only a wildcard entry allows it.*proxyResolves: true/);
  t.match(await fetchSubdomain('inner'), '"method":"GET"');
  t.strictSame(
    upstreamProxy.tunnels,
    ['192.0.2.1', '[2001:db8::1]', '192.0.2.1', 'inner.example.net'].map((host) => `${host}:${plainServer.port}`),
  );
});

t.test('Egress.create rejects an unusable CA file or HTTPS_PROXY', async (t) => {
  await t.rejects(openGateway(t, { config: { caFiles: [import.meta.filename] } }), /contains no PEM certificate/);
  await t.rejects(openGateway(t, { daemonEnv: { HTTPS_PROXY: 'socks5://example.com' } }), /HTTPS_PROXY is not/);
});
