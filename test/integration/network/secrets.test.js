import { spawnSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { CLI_PATH, startDaemon, SYSTEM_PATH, waitUntil } from '../../support/daemon.js';
import { createCertificates, HOSTS, getAllowEntries, startWebServer } from '../../support/network.js';

const createCanary = () => `Canary-${randomBytes(12).toString('hex')}`;
const [VAULT_SECRET, ENV_SECRET] = [createCanary(), createCanary()];
const REDACTION_LABEL = '[redacted:TOKEN]';

const { caFile, identity } = await createCertificates(t);
const sendRedirect = (request, response) => response.writeHead(302, { location: request.headers['x-to'] }).end();
const server = await startWebServer(t, { identity, routes: { '/redirect': sendRedirect } });
const daemon = await startDaemon(t, {
  config: { logLevel: 'debug', network: { hosts: HOSTS, caFiles: [caFile] } },
  env: { UPSTREAM: ENV_SECRET, UPTIME: 'long' },
});

const getOrigin = (host = 'api.example.com') => `https://${host}:${server.port}`;
const network = { allow: [...getAllowEntries(server), `other.example.com:${server.port}`] };
const injectPolicy = { network, secrets: { TOKEN: { hosts: ['api.example.com'] } } };
const revealPolicy = { secrets: { TOKEN: { reveal: true } } };
const getLastAuthorization = () => server.requests.at(-1).headers.authorization;
const runCurl = (policy = injectPolicy) =>
  daemon.run({ policy, shell: `curl -fsS -H "Authorization: $TOKEN" ${getOrigin()}` });
const runCli = (args, input) =>
  spawnSync('env', ['-u', 'NODE_OPTIONS', process.execPath, CLI_PATH, ...args], {
    env: daemon.env,
    input,
    encoding: 'utf8',
  });

t.test('cordon secret set, list and rm update the vault, and never print a value', async (t) => {
  for (const name of ['TOKEN', 'UNUSED']) t.match(runCli(['secret', 'set', name], `${VAULT_SECRET}\n`), { status: 0 });
  t.match(runCli(['secret', 'rm', 'UNUSED']), { status: 0 });
  t.match(runCli(['secret', 'list']).stdout, /^NAME +UPDATED\nTOKEN +[\dTZ:.-]+\n$/);
  t.match(runCli(['secret', 'rm', 'UNUSED']), { status: 125, stderr: 'no secret "UNUSED"' });
});

/**
 * Prints the locations that match the regular expression in argv[1]. A pattern is used so that argv omits the secret.
 */
const SEARCH_SCRIPT = `import glob, os, re, sys, urllib.request
request = urllib.request.Request('${getOrigin()}', headers={'Authorization': 'Bearer ' + os.environ['TOKEN']})
response_body = urllib.request.urlopen(request).read()
open('response', 'wb').write(response_body)
print(response_body.decode(), file=sys.stderr)
locations = set()
def search_data(location, data):
    if re.search(sys.argv[1].encode(), data): locations.add(location)
for process in glob.glob('/proc/[0-9]*'):
    try:
        for name in ('environ', 'cmdline'): search_data(name, open(f'{process}/{name}', 'rb').read())
        memory = open(f'{process}/mem', 'rb', 0)
        for line in open(f'{process}/maps').readlines():
            start, end = (int(part, 16) for part in line.split()[0].split('-'))
            if line.split()[1].startswith('rw'): search_data('memory', os.pread(memory.fileno(), end - start, start))
    except PermissionError: pass
for root in ('.', '/etc', '/run', '/tmp', '/var', '/dev/shm', os.environ['HOME']):
    for directory, _, names in os.walk(root):
        for path in (os.path.join(directory, name) for name in names):
            if os.path.isfile(path) and os.access(path, os.R_OK): search_data('files', open(path, 'rb').read())
print(*sorted(locations))`;

t.test(
  'a job makes an authenticated request, and the secret is not in its environment, memory, files or output',
  async (t) => {
    const runSearch = (policy, value) =>
      daemon.run({
        policy: { extends: 'workspace', ...policy },
        workspace: daemon.createWorkspace(),
        argv: ['python3', '-c', SEARCH_SCRIPT, value.replace(/./g, '[$&]')],
      });
    t.equal(
      (await runSearch({ network, ...revealPolicy }, VAULT_SECRET)).stdout,
      'environ files memory\n',
      'the search finds a revealed secret',
    );
    const fromEnvPolicy = {
      network,
      env: { pass: ['UP*'] },
      secrets: { TOKEN: { ...injectPolicy.secrets.TOKEN, fromEnv: 'UPSTREAM' } },
    };
    for (const [policy, value] of [
      [injectPolicy, VAULT_SECRET],
      [fromEnvPolicy, ENV_SECRET],
    ]) {
      // prettier-ignore
      const result = await runSearch(policy, value);
      t.equal(getLastAuthorization(), `Bearer ${value}`);
      t.match(result, {
        exitCode: 0,
        stdout: /^\n$/,
        stderr: `"Bearer ${'*'.repeat(value.length)}"`,
        denials: { length: 0 },
      });
      t.notMatch(JSON.stringify(result), value);
    }
  },
);

t.test('fetch in an isolate injects a secret, but not after a redirect to another host', async (t) => {
  const code = `const headers = { 'x-key': env.TOKEN, 'x-to': input };
    (await (await fetch('${getOrigin()}/redirect', { headers })).json()).headers['x-key']`;
  t.match(await daemon.run({ policy: injectPolicy, code, input: getOrigin() }), {
    value: '*'.repeat(VAULT_SECRET.length),
  });
  t.equal(server.requests.at(-1).headers['x-key'], VAULT_SECRET);
  t.match(await daemon.run({ policy: injectPolicy, code, input: getOrigin('other.example.com') }), {
    value: /^cordon_placeholder_/,
  });
  t.match(server.requests.at(-1).headers['x-key'], /^cordon_placeholder_/);
});

t.test('a revealed secret is redacted in output, values, errors, denials and tool calls', async (t) => {
  const runRevealed = (request) => daemon.run({ policy: revealPolicy, ...request });
  const shellResult = await runRevealed({
    shell: 'echo ${#TOKEN} $TOKEN; printf $TOKEN | base64 >&2; getent hosts $TOKEN.example.com',
  });
  t.match(shellResult, {
    stdout: `${VAULT_SECRET.length} ${REDACTION_LABEL}\n`,
    stderr: `${REDACTION_LABEL}\n`,
    denials: [{ target: `${REDACTION_LABEL}.example.com` }],
  });
  t.equal((await runRevealed({ shell: 'echo $TOKEN', pty: true })).stdout, `${REDACTION_LABEL}\r\n`);
  t.equal(atob((await runRevealed({ shell: 'printf $TOKEN', encoding: 'base64' })).stdout), REDACTION_LABEL);
  for (const [runtime, expression, throwPrefix] of [
    ['isolate', 'env.TOKEN', 'throw new Error'],
    ['node', 'process.env.TOKEN', 'throw new Error'],
    ['python', "__import__('os').environ['TOKEN']", 'raise Exception'],
  ]) {
    t.strictSame((await runRevealed({ runtime, code: `[${expression}]` })).value, [REDACTION_LABEL], runtime);
    const errorResult = await runRevealed({ runtime, code: `${throwPrefix}(${expression})` });
    t.equal(errorResult.error.message, REDACTION_LABEL);
    t.notMatch(JSON.stringify(errorResult), VAULT_SECRET);
  }
  const pendingRun = runRevealed({ code: 'await tools.saveNote(env.TOKEN)', tools: ['saveNote'] });
  const { params } = await waitUntil(() => daemon.client.notifications.find(({ method }) => method === 'run.tool'));
  await daemon.call('run.toolResult', { id: params.id, call: params.call });
  await pendingRun;
  t.match(JSON.stringify(params.args), REDACTION_LABEL);
});

/** Prints the first half of TOKEN, waits for a line on stdin, then prints the second half. */
const SPLIT_OUTPUT_SCRIPT = 'printf "<${TOKEN:0:10}"; read -r; printf "${TOKEN:10}>"';

t.test('a revealed secret is redacted in a stream, across chunks', async (t) => {
  const pendingRun = daemon.run({ policy: revealPolicy, shell: SPLIT_OUTPUT_SCRIPT, stream: true, stdinOpen: true });
  const getChunks = () =>
    daemon.client.notifications.filter(({ method, params }) => method === 'run.output' && params.id === pendingRun.id);
  await waitUntil(() => getChunks().length > 0);
  await daemon.call('run.stdin', { id: pendingRun.id, data: '\n' });
  await pendingRun;
  t.strictSame(
    getChunks().map(({ params }) => params.data),
    ['<', `${REDACTION_LABEL}>`],
  );
});

t.test('a revealed secret is redacted in background processes and REPLs', async (t) => {
  const { sandbox } = await daemon.call('sandbox.open', { policy: revealPolicy });
  const processRef = { sandbox, ...(await daemon.call('process.start', { sandbox, shell: SPLIT_OUTPUT_SCRIPT })) };
  t.equal((await daemon.call('process.read', { ...processRef, wait: '1m' })).data, '<');
  await daemon.call('process.write', { ...processRef, data: '\n' });
  await daemon.call('process.wait', processRef);
  t.equal((await daemon.call('process.read', processRef)).data, `<${REDACTION_LABEL}>`);
  for (const [runtime, assignCode, printCode] of [
    ['isolate', 'const token = env.TOKEN', 'console.log(token); token'],
    ['node', 'const token = process.env.TOKEN', 'console.log(token); token'],
    ['python', "import os; token = os.environ['TOKEN']", 'print(token); token'],
  ]) {
    await daemon.run({ sandbox, runtime, code: assignCode });
    t.match(
      await daemon.run({ sandbox, runtime, code: printCode }),
      { stdout: `${REDACTION_LABEL}\n`, value: REDACTION_LABEL },
      runtime,
    );
  }
  await daemon.call('sandbox.close', { sandbox });
});

t.test('secret.set and secret.remove apply to the next run, even with a pre-warmed sandbox', async (t) => {
  const warmPool = () => waitUntil(async () => (await runCurl()) && (await daemon.call('status', {})).ready > 0);
  for (const value of [createCanary(), createCanary()]) {
    await warmPool();
    await daemon.call('secret.set', { name: 'TOKEN', value });
    await runCurl();
    t.equal(getLastAuthorization(), value);
  }
  await daemon.call('secret.remove', { name: 'TOKEN' });
  await t.rejects(runCurl(), { code: 'NOT_FOUND', message: 'cordon secret set TOKEN' });
});

t.test('env.pass passes a secret-like variable by its exact name, but not by a pattern', async (t) => {
  const env = { APP_MODE: '1', APP_TOKEN: '2', app_password: '3', APP_API_KEY: '4', OTHER: '5' };
  const getPassedNames = async (...pass) => {
    const { stdout } = await daemon.run({
      policy: { env: { pass } },
      argv: ['env'],
      caller: { path: SYSTEM_PATH, env },
    });
    return Object.keys(env).filter((name) => stdout.includes(`${name}=`));
  };
  t.strictSame(await getPassedNames('*'), ['APP_MODE', 'OTHER']);
  t.strictSame(await getPassedNames('APP_*', '*_KEY', 'APP_TOKEN'), ['APP_MODE', 'APP_TOKEN']);
});

t.test('the audit log records the run, and no secret is in the state directory or the daemon log', async (t) => {
  await daemon.call('secret.set', { name: 'TOKEN', value: VAULT_SECRET });
  const { runId } = await daemon.run({
    policy: injectPolicy,
    shell: `curl -H "Authorization: $TOKEN" ${getOrigin()} # ${VAULT_SECRET}`,
  });
  await daemon.stop();
  const readAllFiles = (directory) =>
    readdirSync(directory, { recursive: true, withFileTypes: true })
      .filter((entry) => entry.isFile())
      .map(({ parentPath, name }) => readFileSync(join(parentPath, name), 'latin1'))
      .join('\n');
  const records = `${readAllFiles(daemon.stateDir)}${daemon.log}`.toLowerCase();
  for (const value of [VAULT_SECRET, ENV_SECRET]) {
    for (const encoding of ['utf8', 'base64url', 'hex']) {
      t.notOk(records.includes(Buffer.from(value).toString(encoding).toLowerCase()), encoding);
    }
  }
  const auditLines = readAllFiles(join(daemon.stateDir, 'audit')).split('\n');
  const runRecords = auditLines.filter((line) => line.includes(runId)).join('\n');
  t.match(runRecords, `# ${REDACTION_LABEL}`, 'the audit log contains the command');
  t.match(runRecords, /"secret\.use".*"TOKEN"/);
  t.match(runRecords, '"run.end"');
});
