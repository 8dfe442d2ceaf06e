import t from 'tap';
import { startDaemon } from '../../support/daemon.js';
import { createCertificates, HOSTS, getAllowEntries, formatDenials } from '../../support/network.js';
import {
  getNpmInstallCommand,
  getPipInstallCommand,
  startPostgres,
  startSiteServer,
  startSshServer,
} from '../../support/network-services.js';

const { caFile, identity } = await createCertificates(t);
const [database, siteServer, sshServer, daemon] = await Promise.all([
  startPostgres(t, identity),
  startSiteServer(t, identity),
  startSshServer(t),
  startDaemon(t, { config: { network: { hosts: HOSTS, caFiles: [caFile] } }, env: { CANARY: 'canary-1234' } }),
]);

const policy = { network: { allow: [siteServer, database, sshServer].flatMap((server) => getAllowEntries(server)) } };
const secretPolicy = {
  ...policy,
  secrets: { TOKEN: { fromEnv: 'CANARY', hosts: [`api.example.com:${siteServer.port}`] } },
};
const getOrigin = (host) => `https://${host}:${siteServer.port}`;
const createNodeRequest = (code) => ({ runtime: 'node', code });

/**
 * Maps a client's name to a function that creates its run request. Each client prints "hi" if it connects to `host`.
 */
const WEB_CLIENTS = {
  curl: (host) => ({ shell: `curl -fsS ${getOrigin(host)}/file` }),
  'Node fetch': (host) =>
    createNodeRequest(`process.stdout.write(await (await fetch('${getOrigin(host)}/file')).text())`),
  'Python urllib': (host) => ({
    argv: [
      'python3',
      '-c',
      `import urllib.request as u; print(u.urlopen('${getOrigin(host)}/file').read().decode(), end='')`,
    ],
  }),
  'git clone': (host) => ({ shell: `git clone -q ${getOrigin(host)}/repo.git && cat repo/file` }),
  'npm install': (host) => ({ shell: getNpmInstallCommand(`--registry ${getOrigin(host)}/npm/`) }),
  'pip install': (host) => ({ shell: getPipInstallCommand(`--index-url ${getOrigin(host)}/pip/`) }),
  'a Java client': (host) => ({
    shell: 'cat > Get.java && java -XX:TieredStopAtLevel=1 -XX:+UseSerialGC Get.java',
    stdin: `import java.net.http.*;
      class Get { public static void main(String[] args) throws Exception {
        var request = HttpRequest.newBuilder(java.net.URI.create("${getOrigin(host)}/file")).build();
        System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
      } }`,
  }),
  'a WebSocket': (host) =>
    createNodeRequest(`const socket = new WebSocket('${getOrigin(host)}');
      socket.onopen = () => socket.send('hi');
      console.log((await new Promise((onmessage, onerror) => Object.assign(socket, { onmessage, onerror }))).data);
      socket.close()`),
  'an HTTP/2 client': (host) =>
    createNodeRequest(`const session = (await import('node:http2')).connect('${getOrigin(host)}').on('error', () => {});
      process.stdout.write((await session.request({ ':path': '/file' }).toArray()).join(''));
      session.close()`),
};

const OTHER_CLIENTS = {
  psql: (host) => ({
    shell: `psql "host=${host} port=${database.port} user=test dbname=postgres sslmode=verify-full sslrootcert=$SSL_CERT_FILE" -Atc "select 'hi'"`,
  }),
  ssh: (host) => ({
    shell: `echo 'server ${sshServer.hostKey}' > known_hosts
      ssh -o BatchMode=yes -o HostKeyAlias=server -o UserKnownHostsFile=known_hosts -p ${sshServer.port} no-such-user@${host} 2>&1 | grep -x hi`,
  }),
};

t.test('a job with network access has no proxy environment variables', async (t) => {
  const { stdout } = await daemon.run({ policy: secretPolicy, argv: ['env'] });
  t.match(stdout, /^TOKEN=/m);
  t.notMatch(stdout, /proxy/i);
});

function assertSucceeded(t, { exitCode, stdout, stderr, error, denials }) {
  t.strictSame({ exitCode, stdout, denials }, { exitCode: 0, stdout: 'hi\n', denials: [] }, { stderr, error });
}

t.jobs = 2;
for (const [name, createRequest] of Object.entries({ ...WEB_CLIENTS, ...OTHER_CLIENTS })) {
  t.test(`${name} connects to an allowed host, and is denied an unlisted host`, async (t) => {
    assertSucceeded(t, await daemon.run({ policy, ...createRequest('api.example.com') }));
    const deniedResult = await daemon.run({ policy, ...createRequest('other.example.com') });
    t.not(deniedResult.exitCode, 0);
    t.strictSame(formatDenials(deniedResult), ['other.example.com network.allow']);
  });
}

for (const [name, createRequest] of Object.entries(WEB_CLIENTS)) {
  t.test(`${name} trusts the gateway's CA at a secret's host`, async (t) => {
    assertSucceeded(t, await daemon.run({ policy: secretPolicy, ...createRequest('api.example.com') }));
  });
}
