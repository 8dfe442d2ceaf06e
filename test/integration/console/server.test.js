import { request } from 'node:http';
import { text } from 'node:stream/consumers';
import t from 'tap';
import { SessionTokens } from '../../../src/apps/console/session-tokens.ts';
import { startDaemon } from '../../support/daemon.js';
import { runCli, connectAsPrincipal, writeConfig } from '../../support/daemon-fixtures.js';
import { startConsole } from './fixtures.js';

/** Uses node:http, because `fetch` cannot set the Host header. */
const sendRequest = ({ port }, path, { body, method = body === undefined ? 'GET' : 'POST', ...headers } = {}) =>
  new Promise((resolve, reject) => {
    const onResponse = async (response) =>
      resolve({ status: response.statusCode, headers: response.headers, body: await text(response) });
    request({ host: '127.0.0.1', port, path, method, headers, agent: false }, onResponse).on('error', reject).end(body);
  });

const postQuery = (server, name, bearerToken, params = {}, headers = {}) =>
  sendRequest(server, `/api/${name}`, {
    ...{
      body: JSON.stringify(params),
      origin: `http://127.0.0.1:${server.port}`,
      authorization: `Bearer ${bearerToken}`,
    },
    ...headers,
  });

const getLoginToken = (url) => url.split('#token=')[1];
const openSession = async (server) =>
  JSON.parse((await postQuery(server, 'session', getLoginToken(server.url))).body).session;

const daemon = await startDaemon(t);
const server = await startConsole(t, daemon, { args: ['--metrics'] });
const session = await openSession(server);

t.test('a login token is single-use, expires after 15 minutes, and is not a session token', async (t) => {
  t.equal((await postQuery(server, 'budgets', session)).status, 200);
  t.equal((await postQuery(server, 'session', getLoginToken(server.url))).status, 401);
  const token = getLoginToken(await server.createLoginUrl());
  for (const bearerToken of [token, '', 'invalid']) {
    for (const name of ['budgets', 'live']) t.equal((await postQuery(server, name, bearerToken)).status, 401);
  }
  const response = await postQuery(server, 'session', token);
  t.same([response.status, response.headers['set-cookie']], [200, undefined]);
  const tokens = new SessionTokens();
  t.notOk(tokens.redeemLoginToken(tokens.issueLoginToken(0), 15 * 60_000));
  t.ok(tokens.redeemLoginToken(tokens.issueLoginToken(0), 15 * 60_000 - 1));
});

t.test('a request with another Host or Origin, including another port, gets 403 even with a session', async (t) => {
  const localHost = `localhost:${server.port}`;
  t.equal(
    (await postQuery(server, 'budgets', session, {}, { host: localHost, origin: `http://${localHost}` })).status,
    200,
  );
  for (const origin of [`http://127.0.0.1:${server.port + 1}`, 'http://example.com', 'null', '']) {
    t.equal((await postQuery(server, 'budgets', session, {}, { origin })).status, 403, origin);
  }
  t.equal((await sendRequest(server, '/api/budgets', { body: '{}', authorization: `Bearer ${session}` })).status, 403);
  for (const path of ['/', '/metrics', '/healthz']) {
    t.equal((await sendRequest(server, path)).status, 200);
    t.equal((await sendRequest(server, path, { host: `example.com:${server.port}` })).status, 403);
  }
  t.match(
    (await sendRequest(server, '/')).headers['content-security-policy'],
    /^default-src 'none';.*frame-ancestors 'none'/,
  );
});

t.test('an invalid request gets an error with the cause, and an unknown query or path gets 404', async (t) => {
  t.match(await postQuery(server, 'auditLog', session, { count: 1e6 }), { status: 400, body: /count/ });
  t.match(await postQuery(server, 'auditLog', session, {}, { body: '{' }), { status: 400, body: /not JSON/ });
  t.equal((await postQuery(server, 'auditLog', session, { text: 'x'.repeat(66_000) })).status, 413);
  t.match(await postQuery(server, 'profile', session, { policy: daemon.configFile, workspace: '' }), {
    body: /Unknown policy/,
  });
  for (const name of ['run', 'constructor']) t.equal((await postQuery(server, name, session)).status, 404);
  t.equal((await sendRequest(server, '/../package.json')).status, 404);
  t.match(await runCli(daemon, ['console', '--port', String(server.port)]), { status: 125, stderr: /is in use/ });
});

t.test('the console of an approver serves no audit log, policies or metrics', async (t) => {
  writeConfig(daemon, { principals: { reviewer: { roles: ['approver'] } } });
  t.equal((await postQuery(server, 'auditLog', session, { count: 1 })).status, 200);
  await daemon.call('reload');
  t.match(await postQuery(server, 'auditLog', session, { count: 1 }), { status: 400, body: /requires the role/ });
  const approverServer = await startConsole(t, daemon, {
    env: { CORDON_TOKEN: (await connectAsPrincipal(t, daemon, 'reviewer')).token },
  });
  const bearerToken = await openSession(approverServer);
  for (const name of ['history', 'verify', 'policies'])
    t.match((await postQuery(approverServer, name, bearerToken)).body, /requires the role/);
  t.match(await sendRequest(approverServer, '/metrics'), { status: 404, body: /--metrics/ });
});

t.test('with no daemon, /healthz and /metrics return 503 and do not start one', async (t) => {
  await daemon.stop();
  t.match(await sendRequest(server, '/metrics'), { status: 503 });
  t.match(await sendRequest(server, '/healthz'), { status: 503, body: '{"running":false,"ok":false}' });
});
