import t from 'tap';
import { classifyAddress } from '../../../../src/policy/network/address-classes.ts';
import { parseTarget } from '../../../../src/policy/network/destination.ts';
import { NetworkRules } from '../../../../src/policy/network/rules.ts';
import {
  allowedDestinationSchema,
  destinationSchema,
  networkConfigSchema,
  networkLimitsSchema,
} from '../../../../src/policy/network/schema.ts';

const isAllowed = (allow, target, deny = []) =>
  new NetworkRules({ allow, deny }).checkTarget(parseTarget(target, 443)).allowed;

t.test('destinationSchema returns one canonical form for equivalent inputs', async (t) => {
  const canonicalForms = {
    'API.Example.COM.': 'api.example.com',
    '*.Bücher.example:08443': '*.xn--bcher-kva.example:8443',
    'ａｐｉ。example.com': 'api.example.com',
    '0x7f.1:5432': '127.0.0.1:5432',
    '2130706433:1': '127.0.0.1:1',
    '0177.0.0.1.': '127.0.0.1',
    '[::FFFF:7f00:1]:80': '127.0.0.1:80',
    '[0:0:0:0:0:0:0:1]:80': '[::1]:80',
    '::1': '[::1]',
    'LocalHost:5432': 'localhost:5432',
    '10.0.0.0/8:443': '10.0.0.0/8:443',
    '10.1.2.3/32': '10.1.2.3',
    'fd00::/8:443': '[fd00::]/8:443',
    '[fd00::/8]:443': '[fd00::]/8:443',
    '::ffff:10.0.0.0/104': '10.0.0.0/8',
    'example.com:*': 'example.com:*',
    '*': '*',
  };
  for (const [text, expected] of Object.entries(canonicalForms)) {
    t.strictSame([destinationSchema.parse(text), destinationSchema.parse(expected)], [expected, expected], text);
  }
});

t.test('allowedDestinationSchema rejects an invalid destination with the cause', async (t) => {
  const inputsByCause = {
    'is a URL': ['https://example.com'],
    'has a path': ['example.com/v1', 'example.com/24', 'example.com/'],
    'port must be': ['example.com:0', 'example.com:65536', 'example.com:', 'example.com:http', 'example.com:1-9'],
    'first label': ['a.*.com', '*example.com', '*.*'],
    'not a host name': [
      '',
      'a b',
      'a..b',
      '.example.com',
      'me@example.com',
      'ex%61mple.com',
      '1.2.3.256',
      '[fe80::1%lo]',
      'a\n',
    ],
    'no subdomains': ['*.127.0.0.1'],
    'write 10.0.0.0/8': ['10.1.0.0/8'],
    'not a valid prefix length': ['10.0.0.0/33'],
    'needs one port': ['localhost:*', '127.0.0.0/8:*'],
    'expected a destination': [8080],
  };
  for (const [cause, texts] of Object.entries(inputsByCause)) {
    for (const text of texts)
      t.match(allowedDestinationSchema.safeParse(text).error?.issues[0].message, cause, String(text));
  }
});

t.test('networkLimitsSchema and networkConfigSchema parse valid input and reject invalid input', async (t) => {
  t.strictSame(networkLimitsSchema.parse({ bytes: '1MB' }), { bytes: 2 ** 20 });
  t.strictSame(networkConfigSchema.parse({ hosts: { a: '::1' } }).hosts, { a: ['::1'] });
  for (const invalidConfig of [
    { hosts: { a: 'b' } },
    { proxy: 'socks5://example.com' },
    { caFiles: ['ca.pem'] },
    { proxi: '' },
  ]) {
    t.notOk(networkConfigSchema.safeParse(invalidConfig).success, JSON.stringify(invalidConfig));
  }
});

t.test('checkTarget allows only the hosts and ports of an allow entry', async (t) => {
  const cases = [
    [
      'example.com',
      ['example.com:80', 'EXAMPLE.com.:443'],
      ['example.com:22', 'a.example.com', 'example.com.example.org'],
    ],
    ['*.example.com:8443', ['example.com:8443', 'a.b.example.com:8443'], ['a.example.com', 'badexample.com:8443']],
    ['example.com:*', ['example.com:22'], ['example.org:22']],
    ['*', ['example.org'], ['example.org:22', 'localhost', 'intranet', '127.0.0.1', '8.8.8.8']],
    ['localhost:5432', ['127.0.0.1:5432', '[::1]:5432', 'localhost:5432'], ['127.0.0.2:5432', '127.0.0.1:5433']],
    ['10.0.0.0/8:443', ['10.9.9.9', '[::ffff:10.0.0.1]'], ['11.0.0.1', '10.0.0.1:80']],
  ];
  for (const [entry, allowedTargets, deniedTargets] of cases) {
    for (const target of allowedTargets) t.ok(isAllowed([entry], target), `${entry} allows ${target}`);
    for (const target of deniedTargets) t.notOk(isAllowed([entry], target), `${entry} denies ${target}`);
  }
});

t.test('a deny entry overrides allow, and matches every port if it has none', async (t) => {
  const allow = ['*.example.com:*', '8.8.8.8'];
  t.ok(isAllowed(allow, 'a.example.com:22', ['a.example.com:25']));
  t.notOk(isAllowed(allow, 'a.example.com:22', ['a.example.com']));
  t.notOk(isAllowed(allow, '8.8.8.8', ['*']));
  const rules = new NetworkRules({
    allow: ['a.example.com', 'b.example.com'],
    deny: ['a.example.com:80', 'b.example.com', '8.8.0.0/16'],
  });
  t.strictSame(rules.checkHost('a.example.com').ports, [443]);
  t.match(rules.checkHost('b.example.com'), { allowed: false, rule: 'network.deny: b.example.com' });
  for (const address of ['8.8.8.8', '64:ff9b::808:808']) {
    t.equal(rules.checkResolvedAddress({ host: 'a.example.com', port: 443 }, address).rule, 'network.deny: 8.8.0.0/16');
  }
});

t.test("the allow entry in a denial's hint allows the denied target", async (t) => {
  for (const text of ['example.com:443', 'example.com:22', '10.0.0.1:80', '[::1]:5432', '169.254.169.254:80']) {
    const { hint } = new NetworkRules({ allow: [], deny: [] }).checkTarget(parseTarget(text));
    t.ok(isAllowed(JSON.parse(/allow: (\[.*\])/.exec(hint)[1]), text), hint);
  }
});

t.test('classifyAddress returns the class of IPv4, IPv6, mapped and NAT64 addresses', async (t) => {
  const addressesByClass = {
    public: ['8.8.8.8', '2606:4700::1', '64:ff9b::808:808'],
    loopback: ['127.9.9.9', '::1', '::ffff:127.0.0.1', '64:ff9b::7f00:1'],
    private: ['10.0.0.1', '172.31.0.1', '192.168.0.1', '100.64.0.1', 'fd00::1', '::ffff:a00:1'],
    'link-local': ['169.254.1.1', 'fe80::1'],
    multicast: ['224.0.0.1', 'ff02::1'],
    reserved: [
      '0.0.0.0',
      '0.1.2.3',
      '::',
      '::7f00:1',
      '255.255.255.255',
      '240.0.0.1',
      '198.18.0.1',
      '192.0.2.1',
      '2002:7f00:1::',
      '2001::1',
      'fec0::1',
    ],
    metadata: ['169.254.169.254', '::ffff:a9fe:a9fe', 'fd00:ec2:0::254', '168.63.129.16', '100.100.100.200'],
  };
  for (const [name, addresses] of Object.entries(addressesByClass)) {
    for (const address of addresses) t.equal(classifyAddress(address), name, address);
  }
});

t.test('checkResolvedAddress allows a non-public address only with an entry for that address and port', async (t) => {
  const isAddressAllowed = (entry, address) =>
    new NetworkRules({ allow: ['*', entry], deny: [] }).checkResolvedAddress(
      { host: 'example.com', port: 443 },
      address,
    ).allowed;
  t.ok(isAddressAllowed('example.com', '8.8.8.8'));
  t.ok(isAddressAllowed('10.0.0.0/8', '10.0.0.1'));
  t.ok(isAddressAllowed('169.254.169.254', '169.254.169.254'));
  t.notOk(isAddressAllowed('example.com', '10.0.0.1'));
  t.notOk(isAddressAllowed('10.0.0.1:80', '10.0.0.1'));
  t.notOk(isAddressAllowed('0.0.0.0/0', '10.0.0.1'));
  t.notOk(isAddressAllowed('0.0.0.0/0', '0.0.0.0'));
  t.notOk(isAddressAllowed('[::]/0', '::'));
  t.notOk(isAddressAllowed('169.254.0.0/16', '169.254.169.254'));
  t.ok(isAllowed(['0.0.0.0/0'], '8.8.8.8'));
  t.notOk(isAllowed(['0.0.0.0/0'], '127.0.0.1'));
});
