// Runs a gateway and real clients in a network namespace that the test creates.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, mkdirSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import koffi from 'koffi';
import { Egress } from '../../src/network/egress.ts';
import { DNS_ADDRESS } from '../../src/policy/network/dns-address.ts';
import { DEFAULT_NETWORK_LIMITS } from '../../src/policy/network/rules.ts';
import { networkConfigSchema } from '../../src/policy/network/schema.ts';
import { HOSTS, createTempDirectory } from './network.js';

const syscall = koffi.load(null).func('long syscall(long, long, long, long)');
const [PIDFD_OPEN, PIDFD_GETFD] = [434, 438];
const PATH = `${dirname(process.execPath)}:/usr/bin:/bin:/usr/sbin:/sbin`;

export function createNamespace(t) {
  const directory = createTempDirectory(t);
  mkdirSync(join(directory, 'run/cordon'), { recursive: true });
  writeFileSync(join(directory, 'resolv.conf'), `nameserver ${DNS_ADDRESS}\nsearch .\n`);
  writeFileSync(join(directory, 'hosts'), '127.0.0.1 localhost\n::1 localhost\n');
  writeFileSync(join(directory, 'nsswitch.conf'), 'passwd: files\nhosts: files dns\n');
  const argv = ['-rnmu', process.execPath, join(import.meta.dirname, 'network-inside.js'), directory];
  const child = spawn('unshare', argv, { stdio: ['ignore', 'inherit', 'inherit', 'ipc'], env: { PATH } });
  const pidfd = syscall(PIDFD_OPEN, child.pid, 0, 0);
  const pendingRequests = [];
  child.on('message', ({ id, ...result }, handle) => pendingRequests[id](handle ? { handle } : result));
  const sendCommand = (command, args) =>
    new Promise((resolve) => child.send({ id: pendingRequests.push(resolve) - 1, command, ...args }));
  t.teardown(async () => {
    child.kill();
    closeSync(pidfd);
    await once(child, 'exit');
  });
  return {
    directory,
    async createSocket(domain, type, protocol) {
      const { fd } = await sendCommand('createSocket', { domain, type, protocol });
      const localFd = syscall(PIDFD_GETFD, pidfd, fd, 0);
      await sendCommand('closeSocket', { fd });
      return localFd;
    },
    run: (argv, env) => sendCommand('runProgram', { argv, env: { PATH, HOME: directory, ...env } }),
    /** Connects from inside the namespace, and returns the socket to the test. */
    async connect(host, port) {
      const { handle, error } = await sendCommand('connectSocket', { host, port });
      if (error) throw Object.assign(new Error(`cannot connect to ${host}:${port}: ${error}`), { code: error });
      t.teardown(() => handle.destroy());
      return Object.assign(handle.on('error', () => {}).setNoDelay(), { allowHalfOpen: true });
    },
  };
}

const rejectLookup = async (name) => {
  throw new Error(`cannot resolve ${name}`);
};

/** Opens a gateway in `options.namespace`, or else as a proxy. A stub resolver keeps every dial on loopback. */
export async function openGateway(t, options) {
  const { allow = [], deny = [], limits, secrets = [], config, daemonEnv = {}, resolver = rejectLookup } = options;
  const egress = await Egress.create(networkConfigSchema.parse({ hosts: HOSTS, ...config }), daemonEnv, resolver);
  const plan = { allow, deny, limits: { ...DEFAULT_NETWORK_LIMITS, ...limits } };
  const [denials, events] = [[], []];
  const callbacks = {
    onDenial: (denial) => denials.push(denial),
    onEvent: (event) => event.type === 'request' || events.push(event),
  };
  const gateway = await egress.openGateway({
    plan,
    secrets,
    transport: options.namespace ?? { getListenOptions: async () => ({ host: '127.0.0.1', port: 0 }) },
    hostname: 'sandbox',
    ...callbacks,
  });
  t.teardown(() => gateway.close(0));
  return { egress, gateway, denials, events, ...(await egress.prepareSandbox(plan, secrets)) };
}

/** Opens a namespace and its gateway. `run` and `runShell` use the variables and files that the gateway provides. */
export async function openSandbox(t, options) {
  const namespace = createNamespace(t);
  const fixture = await openGateway(t, { ...options, namespace });
  for (const { path, content } of fixture.files) writeFileSync(join(namespace.directory, path), content);
  const run = (...argv) => namespace.run(argv, fixture.env);
  return { ...fixture, namespace, run, runShell: (script) => run('bash', '-c', script), connect: namespace.connect };
}

/** Resolves with all the data that `socket` receives until it ends or closes, decoded as latin1. */
export function readAll(socket) {
  const chunks = [];
  return new Promise((resolve) => {
    const resolveOutput = () => resolve(Buffer.concat(chunks).toString('latin1'));
    socket
      .on('data', (chunk) => chunks.push(chunk))
      .on('end', resolveOutput)
      .on('close', resolveOutput);
    if (socket.destroyed) resolveOutput();
  });
}

const IS_ROOT = process.getuid() === 0;

/** Returns a daemon `wrapper` that runs `setupScript` in new network and mount namespaces, and then the daemon. */
export const createNamespaceWrapper = (setupScript) => [
  ...['unshare', '-nm', ...(IS_ROOT ? [] : ['--map-current-user', '--keep-caps']), 'sh', '-ec'],
  `(PATH=$PATH:/usr/sbin:/sbin; ip link set lo up; ${setupScript}); exec "$@"`,
  ...['sh', ...(IS_ROOT ? [] : ['setpriv', '--inh-caps=-all', '--ambient-caps=-all']), 'env'],
];

/** Returns the argv that runs `argv` outside any sandbox, in the namespaces of a daemon that has that wrapper. */
export const createEnterArgv = (daemon, argv) => [
  ...['nsenter', '-t', String(daemon.process.pid), '-n', '-m', ...(IS_ROOT ? [] : ['-U', '--preserve-credentials'])],
  ...argv,
];
