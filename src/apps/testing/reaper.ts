/**
 * The process that owns a test's daemon and directory. It starts the daemon at the first byte on standard input, and
 * removes both at end-of-file, which also occurs if the test process is killed.
 */
import { type ChildProcess, spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { DAEMON_SCRIPT } from '../../common/installation.ts';

const KILL_TIMEOUT_MS = 15_000;

async function stopDaemon(daemon: ChildProcess): Promise<void> {
  if (daemon.exitCode !== null || daemon.signalCode !== null) return;
  daemon.kill('SIGTERM');
  setTimeout(() => daemon.kill('SIGKILL'), KILL_TIMEOUT_MS).unref();
  await once(daemon, 'exit');
}

async function superviseDaemon(directory: string): Promise<void> {
  const shutdownPromise = new Promise((resolve) => {
    process.stdin.once('close', resolve);
    for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(signal, resolve);
  });
  // Writes fail with EPIPE after the test process has exited.
  for (const stream of [process.stdout, process.stderr]) stream.on('error', () => undefined);

  if (await Promise.race([once(process.stdin, 'data'), shutdownPromise.then(() => undefined)])) {
    const daemon = spawn(process.execPath, [DAEMON_SCRIPT], { stdio: ['ignore', 'ignore', 'pipe'] });
    daemon.stderr.on('data', (chunk: Buffer) => process.stderr.write(chunk));
    daemon.on('close', () => process.stdout.write('ended'));
    await shutdownPromise;
    await stopDaemon(daemon);
  }
  // A job can leave directories that are inaccessible, or nested too deeply for Node's `rm`.
  spawnSync('chmod', ['-R', 'u+rwX', directory]);
  process.exit(spawnSync('rm', ['-rf', directory], { stdio: 'inherit' }).status ?? 1);
}

const [directory] = process.argv.slice(2);
if (directory) await superviseDaemon(directory);
