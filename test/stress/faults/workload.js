// Jobs of every kind, each of which must return its `tag`. Shared by the fault tests and scripts/soak.js.
import { once } from 'node:events';
import { createServer } from 'node:http';
import { inspect, isDeepStrictEqual } from 'node:util';
import { connectClient } from '../../support/daemon.js';

const createOutputResult = (stdout) => ({ outcome: 'exited', exitCode: 0, stdout });
const createValueResult = (value) => ({ outcome: 'exited', value });
/** The argv[0] that identifies a process that is still running after its job has ended. */
export const BACKGROUND_PROCESS_NAME = 'background-job';
const SLEEP_COMMAND = `(exec -a ${BACKGROUND_PROCESS_NAME} sleep 600)`;

const createBackendJob =
  (backend) =>
  async ({ run }, tag) => [
    await run({ backend, shell: `${SLEEP_COMMAND} & echo ${tag} >~/a && cat ~/a` }),
    createOutputResult(`${tag}\n`),
  ];

/** Each function returns the actual result and the expected subset of its fields. */
export const JOB_KINDS = {
  argv: async ({ run }, tag) => [await run({ argv: ['printf', tag] }), createOutputResult(tag)],
  firejail: createBackendJob('firejail'),
  landlock: createBackendJob('landlock'),
  async workspace({ run, workspace }, tag) {
    const shell = `${SLEEP_COMMAND} & cat >$TAG && cat $TAG && rm $TAG`;
    return [await run({ workspace, shell, stdin: tag, env: { TAG: tag } }), createOutputResult(tag)];
  },
  async stream({ run, notifications }, tag) {
    const pendingRun = run({ shell: `yes ${tag} | head -20000`, stream: true });
    const result = await pendingRun;
    const chunks = notifications.filter(({ params }) => params?.id === pendingRun.id && params.stream === 'stdout');
    return [
      { ...result, stdout: chunks.map(({ params }) => params.data).join('') },
      createOutputResult(`${tag}\n`.repeat(20000)),
    ];
  },
  terminal: async ({ run }, tag) => [await run({ argv: ['printf', tag], pty: true }), createOutputResult(tag)],
  async network({ run, host }, tag) {
    const policy = { network: { allow: [host] } };
    return [await run({ policy, argv: ['curl', '-fsS', `http://${host}/${tag}`] }), createOutputResult(`/${tag}`)];
  },
  timeout: async ({ run }) => [await run({ shell: SLEEP_COMMAND, limits: { wallTime: 20 } }), { outcome: 'wallTime' }],
  async cancel({ run, call }) {
    const pendingRun = run({ shell: SLEEP_COMMAND });
    call('run.cancel', { id: pendingRun.id }).catch(() => undefined);
    return [await pendingRun, { outcome: 'cancelled' }];
  },
  async refusal({ run }, tag) {
    const { code, message } = await run({ argv: ['true'], cwd: `/${tag}` }).catch((error) => error);
    return [{ code, hasPath: message?.includes(`"/${tag}"`) }, { code: 'FORBIDDEN', hasPath: true }]; // prettier-ignore
  },
  isolate: async ({ run }, tag) => [await run({ code: 'input', input: tag }), createValueResult(tag)],
  node: async ({ run }, tag) => [await run({ runtime: 'node', code: 'input', input: tag }), createValueResult(tag)],
  python: async ({ run }, tag) => [await run({ runtime: 'python', code: 'input', input: tag }), createValueResult(tag)],
  persistent: async ({ run, getSandbox }, tag) => [
    await run({ sandbox: await getSandbox(), argv: ['printf', tag] }),
    createOutputResult(tag),
  ],
  async repl({ run, getSandbox }, tag) {
    return [
      await run({ sandbox: await getSandbox(), runtime: 'python', code: 'input', input: tag }),
      createValueResult(tag),
    ];
  },
  async files({ run, call, getSandbox }, tag) {
    await call('files.write', { sandbox: await getSandbox(), path: tag, data: tag });
    return [await run({ sandbox: await getSandbox(), shell: `cat ${tag} && rm ${tag}` }), createOutputResult(tag)];
  },
  async staged({ run, call, workspace }, tag) {
    const { sandbox } = await call('sandbox.open', { workspace, writes: 'staged' });
    const result = await run({ sandbox, shell: `echo >${tag}` });
    const { discarded } = await call('sandbox.discard', { sandbox });
    await call('sandbox.close', { sandbox });
    return [{ ...result, discarded }, { ...createOutputResult(''), discarded: [{ path: tag, kind: 'added' }] }]; // prettier-ignore
  },
};

/** Opens a connection. Its persistent sandbox is opened on first use. */
export async function openClient(socket, { workspace, host }) {
  const client = await connectClient(socket);
  client.socket.on('error', () => undefined);
  let openPromise;
  const getSandbox = async () => (await (openPromise ??= client.call('sandbox.open', { workspace }))).sandbox;
  return { ...client, workspace, host, getSandbox };
}

/** `status` is `ok` for the expected result. Otherwise it is `mismatch` if the exit code is 0, else `failed`. */
export async function attemptJob(client, kind, tag) {
  try {
    const [result, expected] = await JOB_KINDS[kind](client, tag);
    const { runId, exitCode } = result;
    if (Object.entries(expected).every(([key, value]) => isDeepStrictEqual(result[key], value)))
      return { kind, status: 'ok', runId, outcome: result.outcome };
    return {
      kind,
      tag,
      status: exitCode === 0 ? 'mismatch' : 'failed',
      detail: inspect(result, { maxStringLength: 300 }),
    };
  } catch (error) {
    return { kind, tag, status: 'failed', detail: `${error.code}: ${error.message}` };
  } finally {
    client.notifications.length = 0;
  }
}

/** Starts an HTTP server that responds with the request's path. */
export async function startEchoServer(t) {
  const server = createServer((request, response) => response.end(request.url));
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => server.close().closeAllConnections());
  return `127.0.0.1:${server.address().port}`;
}
