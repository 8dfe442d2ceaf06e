// Runs in a test's namespaces, where it creates sockets and runs clients for test/support/network-namespace.js.
import { execFile, execFileSync } from 'node:child_process';
import { closeSync } from 'node:fs';
import net from 'node:net';
import koffi from 'koffi';

const libc = koffi.load(null);
const createSocket = libc.func('int socket(int, int, int)');
const SOCK_CLOEXEC = 0x80000;
const [directory] = process.argv.slice(2);

libc.func('int sethostname(const char *, size_t)')('sandbox', 7);
execFileSync('ip', ['link', 'set', 'lo', 'up']);
for (const name of ['resolv.conf', 'hosts', 'nsswitch.conf']) {
  execFileSync('mount', ['--bind', `${directory}/${name}`, `/etc/${name}`]);
}
execFileSync('mount', ['--bind', `${directory}/run`, '/run']);

const commandHandlers = {
  createSocket: ({ domain, type, protocol }, sendReply) =>
    sendReply({ fd: createSocket(domain, type | SOCK_CLOEXEC, protocol) }),
  closeSocket: ({ fd }, sendReply) => sendReply(closeSync(fd)),
  runProgram({ argv: [program, ...args], env }, sendReply) {
    execFile(program, args, { env, cwd: directory, timeout: 120_000 }, (error, stdout, stderr) =>
      sendReply({ code: error ? (error.code ?? error.signal) : 0, stdout, stderr }),
    );
  },
  connectSocket({ host, port }, sendReply) {
    const client = net.connect({ host, port, allowHalfOpen: true }).pause();
    client.on('connect', () => sendReply({}, client)).on('error', ({ code }) => sendReply({ error: code }));
  },
};

process.on('message', ({ id, command, ...args }) =>
  commandHandlers[command](args, (result, handle) => process.send({ id, ...result }, handle)),
);
process.on('disconnect', () => process.exit());
