// Loopback servers for real clients: HTTP (a git repository, npm and pip registries), PostgreSQL and SSH.
import { execFile, execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { chmodSync, readdirSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import net from 'node:net';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { isRoot, SYSTEM_PATH, waitUntil, writeFiles } from './daemon.js';
import { startServer, createTempDirectory, startWebServer } from './network.js';

const env = { PATH: SYSTEM_PATH, LC_ALL: 'C' };
const WHEEL_NAME = 'greeting-1.0-py3-none-any.whl';

/** Serves `/file`, `/repo.git`, and a package `greeting` under `/npm/` and `/pip/`. Each contains the text "hi". */
export async function startSiteServer(t, identity) {
  const directory = writeFiles(createTempDirectory(t), {
    file: 'hi\n',
    'package/package.json': '{"name": "greeting", "version": "1.0.0"}',
    'package/file': 'hi\n',
    'greeting.txt': 'hi\n',
    'greeting-1.0.dist-info/METADATA': 'Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n',
    'greeting-1.0.dist-info/WHEEL': 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n',
    'greeting-1.0.dist-info/RECORD': '',
  });
  const script = `git init -q .; git add file; git -c user.name=t -c user.email=t@example.com commit -qm one
    git clone -q --bare . repo.git; git -C repo.git update-server-info
    tar czf greeting.tgz package; python3 -m zipfile -c ${WHEEL_NAME} greeting.txt greeting-1.0.dist-info`;
  execFileSync('bash', ['--norc', '-ec', script], { cwd: directory, env });
  const routes = {
    '/npm/greeting'({ headers }, response) {
      const tarball = `${identity ? 'https' : 'http'}://${headers.host ?? headers[':authority']}/greeting.tgz`;
      const versions = { '1.0.0': { name: 'greeting', version: '1.0.0', dist: { tarball } } };
      response.end(JSON.stringify({ name: 'greeting', 'dist-tags': { latest: '1.0.0' }, versions }));
    },
    '/pip/greeting/': (_, response) =>
      response.writeHead(200, { 'content-type': 'text/html' }).end(`<a href="/${WHEEL_NAME}">${WHEEL_NAME}</a>`),
  };
  const fallback = (request, response) =>
    readFile(join(directory, request.url.replace(/\?.*/, ''))).then(
      (content) => response.end(content),
      () => response.writeHead(404).end(),
    );
  return startWebServer(t, { identity, routes, fallback });
}

/** Shell commands that install the package of `startSiteServer` and print its text. */
export const getNpmInstallCommand = (flags = '') =>
  `cd /tmp && npm install --loglevel error --no-audit --no-update-notifier --fetch-retries 0 ${flags} greeting >&2 && cat node_modules/greeting/file`;
export const getPipInstallCommand = (flags = '') =>
  `python3 -m pip install -q --disable-pip-version-check --retries 0 --target /tmp/site ${flags} greeting && cat /tmp/site/greeting.txt`;

async function findFreePort() {
  const server = net.createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  const { port } = server.address();
  await once(server.close(), 'close');
  return port;
}

/** Starts a new cluster with TLS and trust authentication for the user `test`. */
export async function startPostgres(t, { key, cert }) {
  const binDirectory = join('/usr/lib/postgresql', readdirSync('/usr/lib/postgresql').sort().at(-1), 'bin');
  const cwd = writeFiles(createTempDirectory(t), { 'server.key': key, 'server.crt': cert });
  chmodSync(join(cwd, 'server.key'), 0o600);
  // PostgreSQL refuses to run as root.
  const options = { cwd, env, ...(isRoot && { uid: 65534, gid: 65534 }) };
  if (isRoot) execFileSync('chown', ['-R', '65534:65534', cwd]);
  await promisify(execFile)(
    join(binDirectory, 'initdb'),
    ['--no-sync', '--auth=trust', '--username=test', 'data'],
    options,
  );
  const port = await findFreePort();
  const tlsArgs = ['--ssl=on', `--ssl-key-file=${cwd}/server.key`, `--ssl-cert-file=${cwd}/server.crt`];
  const server = spawn(
    join(binDirectory, 'postgres'),
    ['-FD', 'data', '-h', '127.0.0.1', '-p', port, '-k', '', ...tlsArgs],
    options,
  );
  const closePromise = once(server, 'close');
  t.teardown(() => (server.kill('SIGQUIT'), closePromise));
  let log = '';
  server.stderr.on('data', (text) => (log += text));
  await waitUntil(() => {
    if (server.exitCode !== null)
      throw new Error(`PostgreSQL exited with status ${server.exitCode} during startup: ${log}`);
    return log.includes('ready to accept connections');
  });
  return { port };
}

/** Rejects every login. Its banner, "hi", is sent after the key exchange, over the encrypted channel. */
export async function startSshServer(t) {
  const cwd = writeFiles(createTempDirectory(t), { banner: 'hi\n' });
  const keygenOutput = execFileSync('dropbearkey', ['-t', 'ed25519', '-f', 'key'], { cwd, env, stdio: 'pipe' });
  const server = net.createServer({ pauseOnConnect: true }, (socket) => {
    const argv = ['-i', '-s', '-w', '-r', `${cwd}/key`, '-b', `${cwd}/banner`];
    spawn('dropbear', argv, { env, stdio: [socket, socket, 'ignore'] }).on('exit', () => socket.destroy());
  });
  return Object.assign(await startServer(t, server), { hostKey: /ssh-ed25519 \S+/.exec(keygenOutput)[0] });
}
