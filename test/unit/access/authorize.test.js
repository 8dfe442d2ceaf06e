import t from 'tap';
import * as access from '../../../src/access/authorize.ts';
import { RateLimiter } from '../../../src/access/rate-limiter.ts';
import { parseConfig, DAEMON_UID, getTokenPrincipal, implicitOwner } from './fixtures.js';

const FORBIDDEN_ERROR = { code: 'FORBIDDEN' };
const config = parseConfig({
  principals: {
    partner: { uids: [2000], policies: ['read-only'], workspaces: ['/srv/reports/'], secrets: ['KEY'] },
    bot: { declaredToolsOnly: true },
    web: { exposePorts: true },
    reviewer: { roles: ['approver'] },
    operator: { roles: ['owner'] },
  },
});
const partner = getTokenPrincipal(config, 'partner');
const getPrincipalName = (config, credentials) => access.identifyPrincipal(config, DAEMON_UID, credentials).name;

function isAllowed(authorize, ...args) {
  try {
    authorize(...args);
    return true;
  } catch (error) {
    if (error.code !== 'FORBIDDEN') throw error;
    return false;
  }
}

t.test(
  "without principals, the daemon's uid passes every check, and identifyPrincipal rejects other callers",
  async (t) => {
    t.ok(isAllowed(access.authorizeMethod, implicitOwner, 'stop'));
    t.ok(isAllowed(access.authorizePolicy, implicitOwner, { extends: 'workspace' }));
    t.ok(isAllowed(access.authorizeWorkspace, implicitOwner, '/anywhere'));
    t.ok(isAllowed(access.authorizeSecrets, implicitOwner, ['ANY']));
    t.throws(() => getPrincipalName(parseConfig({}), { uid: 0 }), FORBIDDEN_ERROR);
    t.throws(
      () => getTokenPrincipal(parseConfig({}), 'partner'),
      FORBIDDEN_ERROR,
      'a token of a removed principal is not the implicit owner',
    );
  },
);

t.test('identifyPrincipal prefers a token to a uid, and rejects an unconfigured uid or principal', async (t) => {
  t.equal(getPrincipalName(config, { uid: 2000 }), 'partner');
  t.equal(getPrincipalName(config, { uid: 2000, token: { principal: 'bot' } }), 'bot');
  t.throws(() => getPrincipalName(config, { uid: DAEMON_UID }), FORBIDDEN_ERROR);
  for (const principal of ['removed', 'constructor'])
    t.throws(() => getPrincipalName(config, { uid: 2000, token: { principal } }), FORBIDDEN_ERROR);
});

t.test('authorizeMethod allows each role its methods, and only an owner an unlisted method', async (t) => {
  const expectedNamesByMethod = {
    version: 'partner bot web reviewer operator',
    run: 'partner web operator',
    'files.upload.write': 'partner web operator',
    'sandbox.open': 'partner web operator',
    'tools.call': 'partner bot web operator',
    'run.cancel': 'partner bot web operator',
    'run.stdin': 'partner web operator',
    'ports.expose': 'web operator',
    'approvals.decide': 'reviewer operator',
    ...Object.fromEntries(
      ['stop', 'status', 'secret.set', 'quarantine.restore', 'budgets.reset', 'toString'].map((method) => [
        method,
        'operator',
      ]),
    ),
  };
  for (const [method, names] of Object.entries(expectedNamesByMethod)) {
    const allowedNames = [...config.principals.keys()].filter((name) =>
      isAllowed(access.authorizeMethod, getTokenPrincipal(config, name), method),
    );
    t.equal(allowedNames.join(' '), names, method);
  }
});

t.test(
  'authorizePolicy, authorizeWorkspace and authorizeSecrets allow an agent only its configured resources',
  async (t) => {
    const checkValues = (authorize, values) => values.map((value) => isAllowed(authorize, partner, value));
    t.strictSame(checkValues(access.authorizePolicy, ['read-only', 'workspace', { extends: 'read-only' }]), [
      true,
      false,
      false,
    ]);
    t.strictSame(checkValues(access.authorizeWorkspace, ['/srv/reports', '/srv/reports/a']), [true, true]);
    t.strictSame(checkValues(access.authorizeWorkspace, ['/srv', '/srv/reports2', '/srv/reports/../x']), [
      false,
      false,
      false,
    ]);
    t.strictSame(checkValues(access.authorizeSecrets, [[], ['KEY'], ['KEY', 'OTHER']]), [true, true, false]);
  },
);

t.test('consumeToken allows a burst, refills evenly, and throws BUSY with retryAfter', async (t) => {
  let nowMs = 0;
  const limiter = new RateLimiter(() => nowMs);
  const principal = { name: 'a', rateLimit: { requests: 3, per: 3000 } };
  const exhaustTokens = (requestCount) => {
    for (let i = 0; i < requestCount; i++) limiter.consumeToken(principal);
    t.throws(() => limiter.consumeToken(principal), { code: 'BUSY', details: { retryAfter: 1000 } });
  };
  exhaustTokens(3);
  limiter.consumeToken({ ...principal, name: 'b' });
  nowMs += 1000;
  exhaustTokens(1);
  nowMs += 1e9;
  exhaustTokens(3);
});
