import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { dirname, join } from 'node:path';
import { getTokenDirectory, TokenStore } from '../../src/access/tokens.ts';
import { getAuditDirectory, queryRecords } from '../../src/audit/readers.ts';
import { CLI_PATH, connectClient, waitUntil, writeFiles } from './daemon.js';

export const readAuditRecords = (daemon, filter) =>
  Array.fromAsync(queryRecords(getAuditDirectory(daemon.stateDir), filter));

/** Returns the error data that `responsePromise` rejects with, and throws if it resolves. */
export const expectRefusal = (responsePromise) =>
  responsePromise.then(
    (result) => Promise.reject(new Error(`expected a refusal, got ${JSON.stringify(result)}`)),
    ({ code, message, rpc }) => ({ ...rpc?.data, code, message }),
  );

export function runCli(daemon, args, env = {}) {
  const command = ['-u', 'NODE_OPTIONS', process.execPath, CLI_PATH, ...args];
  return new Promise((resolve) => {
    const options = { env: { ...daemon.env, ...env }, cwd: daemon.directory };
    execFile('env', command, options, (error, stdout, stderr) =>
      resolve({ status: error?.code ?? 0, stdout, stderr }),
    ).stdin.end();
  });
}

/** Opens a connection that is closed at teardown. */
export async function openConnection(t, daemon) {
  const client = await connectClient(daemon.socket);
  t.teardown(() => client.socket.destroy());
  return client;
}

/** Opens a connection authenticated as `principal` with a new token. */
export async function connectAsPrincipal(t, daemon, principal) {
  const { token, id } = new TokenStore(getTokenDirectory(daemon.stateDir)).create(principal);
  const client = await openConnection(t, daemon);
  await client.call('hello', { token });
  return { ...client, token, tokenId: id };
}

export const writePolicies = (daemon, policies) =>
  writeFiles(
    join(dirname(daemon.configFile), 'policies'),
    Object.fromEntries(Object.entries(policies).map(([name, policy]) => [`${name}.json`, JSON.stringify(policy)])),
  );

export const writeConfig = (daemon, config) =>
  writeFileSync(daemon.configFile, typeof config === 'string' ? config : JSON.stringify(config));

/** Starts a job that runs until `release` closes its stdin. */
export async function startBlockedJob(client, overrides = {}) {
  const resultPromise = client.run({ argv: ['cat'], stdinOpen: true, ...overrides });
  resultPromise.catch(() => undefined);
  await waitUntil(() => client.notifications.some(({ params }) => params?.id === resultPromise.id));
  const release = () => client.call('run.stdin', { id: resultPromise.id, end: true }).then(() => resultPromise);
  return { resultPromise, release };
}

export const waitForApproval = (client) => waitUntil(async () => (await client.call('approvals.list')).approvals[0]);

/** Starts an HTTP server on loopback that records each request. */
export async function startHttpServer(t) {
  const requests = [];
  const server = createServer(async (request, response) => {
    const body = Buffer.concat(await Array.fromAsync(request)).toString();
    requests.push({ url: request.url, authorization: request.headers.authorization, body });
    response.end('served');
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => server.close().closeAllConnections());
  return { requests, host: `127.0.0.1:${server.address().port}` };
}
