// Starts daemons in cgroups that the test creates. Runs only in the virtual machine of scripts/test-in-qemu.
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { CLI_PATH, connectClient, SYSTEM_PATH, writeFiles } from '../../support/daemon.js';

const CGROUP_ROOT = '/sys/fs/cgroup';
export const NOBODY_UID = 65534;

if (readFileSync('/proc/1/cmdline', 'latin1') !== '/bin/bash\0/mnt/run\0')
  throw new Error('This test changes cgroups. Run it with scripts/test-in-qemu.');
writeFileSync(join(CGROUP_ROOT, 'cgroup.subtree_control'), '+memory +pids');

export const listSubdirectories = (path) =>
  readdirSync(path, { withFileTypes: true }).flatMap((entry) => (entry.isDirectory() ? [join(path, entry.name)] : []));
export const readCgroupFile = (cgroup, file) => readFileSync(join(cgroup, file), 'latin1').trim();

/** `hasDelegateXattr` sets the user.delegate xattr, as systemd does for a unit with Delegate=yes. */
export function createCgroup(name, { ownerUid = 0, hasDelegateXattr = false } = {}) {
  const path = join(CGROUP_ROOT, name);
  mkdirSync(path);
  execFileSync('chown', [String(ownerUid), path, join(path, 'cgroup.procs'), join(path, 'cgroup.subtree_control')]);
  if (hasDelegateXattr)
    execFileSync('python3', ['-Sc', 'import os, sys; os.setxattr(sys.argv[1], "user.delegate", b"1")', path]);
  return path;
}

/** Creates the daemon's state directory and workspace under `parentDirectory`. */
export async function startDaemonInCgroup(t, cgroup, uid, config = {}, parentDirectory = '/tmp') {
  const directory = writeFiles(mkdtempSync(`${parentDirectory}/cordon-`), {
    'config/config.yaml': JSON.stringify(config),
    'home/.keep': '',
    'project/file': 'text',
  });
  execFileSync('chown', ['-R', `${uid}:${uid}`, directory]);
  const socket = join(directory, 'run/cordon.sock');
  const env = {
    PATH: SYSTEM_PATH,
    HOME: join(directory, 'home'),
    NODE_COMPILE_CACHE: `/tmp/compiled-${uid}`,
    CORDON_SOCKET: socket,
    CORDON_STATE_DIR: join(directory, 'state'),
    CORDON_CONFIG: join(directory, 'config/config.yaml'),
  };
  const enterScript =
    'echo $$ > "$1/cgroup.procs"; exec setpriv --reuid "$2" --regid "$2" --clear-groups env -u NODE_OPTIONS "${@:3}"';
  const argv = ['--norc', '-ec', enterScript, 'enter', cgroup, String(uid), process.execPath, CLI_PATH, 'serve'];
  const child = spawn('bash', argv, { env, stdio: ['ignore', 'ignore', 'inherit'] });
  const closePromise = once(child, 'close');
  while (!existsSync(socket) && child.exitCode === null) await sleep(500);

  // The daemon accepts only clients with its own uid, which the kernel records at connect().
  process.seteuid(uid);
  const pendingClient = connectClient(socket);
  process.seteuid(0);
  const client = await pendingClient;
  const stopDaemon = async (signal = 'SIGTERM') => {
    client.socket.destroy();
    child.kill(signal);
    await closePromise;
  };
  t.teardown(() => stopDaemon());
  return { ...client, pid: child.pid, workspace: join(directory, 'project'), stop: stopDaemon };
}
