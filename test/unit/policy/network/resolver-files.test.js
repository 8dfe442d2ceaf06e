import t from 'tap';
import { generateHostsFile } from '../../../../src/policy/network/resolver-files.ts';

t.test('generateHostsFile keeps the loopback entries in order, without comments', async (t) => {
  const text = `\uFEFF# private.example.com\r
127.0.0.1\tlocalhost  app.test # staging\r
10.0.0.7 private.example.com box\r
0.0.0.0 ads.example.com\r
::1 localhost ip6-localhost\r
127.0.0.9`;
  t.equal(
    generateHostsFile(text, 'box', []),
    '127.0.0.1 localhost app.test\n::1 localhost ip6-localhost\n127.0.0.1 box\n',
  );
});

t.test('generateHostsFile adds localhost and the host name if the file is missing', async (t) => {
  t.equal(generateHostsFile(undefined, 'box', []), '127.0.0.1 localhost\n::1 localhost\n127.0.0.1 box\n');
});

t.test('generateHostsFile omits a name that network.allow lists', async (t) => {
  const text = '127.0.0.1 localhost box API.example.com app.test\n127.0.0.2 db.example.org\n';
  const allow = ['api.example.com', '*.example.org:5432', 'localhost:8080', '*'];
  t.equal(generateHostsFile(text, 'box', allow), '127.0.0.1 localhost box app.test\n');
});

t.test('generateHostsFile keeps at most 1,000 entries', async (t) => {
  const text = `127.0.0.1 localhost box\n${'127.0.0.1 ads.example.com\n'.repeat(5000)}`;
  t.equal(generateHostsFile(text, 'box', []).split('\n').length, 1001);
});
