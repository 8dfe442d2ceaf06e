import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import t from 'tap';
import { HostFilter } from '../../../../src/jobs/persistent/host-filter.ts';

const createFilter = () => new HostFilter({ host: '127.0.0.1', port: 8000 });
const formatRequest = (host, headers = '', line = 'GET /') => `${line} HTTP/1.1\r\nHost: ${host}\r\n${headers}\r\n`;
const UPGRADE_HEADERS = 'Connection: Upgrade\r\nUpgrade: websocket\r\n';

async function filterText(text, chunkSize) {
  const chunks = text.match(new RegExp(`[^]{1,${chunkSize}}`, 'g')).map((chunk) => Buffer.from(chunk, 'latin1'));
  return (await buffer(Readable.from(chunks).pipe(createFilter()))).toString('latin1');
}

for (const chunkSize of [1, 5, 4096]) {
  t.test(`HostFilter passes loopback requests and other protocols unchanged, in chunks of ${chunkSize}`, async (t) => {
    const body = formatRequest('example.com');
    for (const text of [
      ['localhost:1', '127.0.0.1:8000', '[::1]', 'App.localhost'].map((host) => formatRequest(host)).join(''),
      formatRequest('localhost', `Content-Length: ${body.length}\r\n`, 'POST /') + body,
      formatRequest('localhost', 'Transfer-Encoding: chunked\r\n', 'POST /') + '2\r\nab\r\n0\r\n\r\n',
      formatRequest('localhost', UPGRADE_HEADERS) + '\x81\x80\0\0\0\0' + body,
      'GET / HTTP/1.0\r\n\r\n',
      'PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n',
      'GET /key\r\n',
      'GET /key',
      '\x16\x03\x01\xff',
    ]) {
      t.equal(await filterText(text, chunkSize), text);
    }
  });

  t.test(`HostFilter rejects any request with a non-loopback Host, in chunks of ${chunkSize}`, async (t) => {
    for (const text of [
      formatRequest('example.com'),
      formatRequest('example.com', UPGRADE_HEADERS),
      formatRequest('example.com', '', 'x-1! /path'),
      formatRequest('localhost', 'Host: example.com\r\n'),
      formatRequest('localhost') + formatRequest('example.com'),
      formatRequest('localhost', UPGRADE_HEADERS) + formatRequest('example.com'),
    ]) {
      await t.rejects(filterText(text, chunkSize), { host: 'example.com' });
    }
    for (const host of ['localhost.example.com', '127.0.0.1.example.com', 'notlocalhost']) {
      await t.rejects(filterText(formatRequest(host), chunkSize), { host });
    }
  });
}

t.test('HostFilter treats a request with a long method or path as HTTP', async (t) => {
  const padding = 'A'.repeat(200_000);
  await t.rejects(filterText(formatRequest('example.com', '', `${padding} /`), 4096), { host: 'example.com' });
  await t.rejects(filterText(formatRequest('example.com', '', `GET /${padding}`), 4096), /request line exceeds/);
});

t.test('HostFilter forwards a message with no line ending without buffering it', async (t) => {
  const filter = createFilter();
  filter.write('PING');
  t.equal(String(filter.read()), 'PING');
});
