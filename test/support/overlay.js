// A workspace and a stage in a temporary directory, and a shell that accesses them through a real overlay.
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, mkdtempSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { StageStore } from '../../src/workspace/staging/stages.ts';

const SHELL_ENV = {
  PATH: process.env.PATH,
  GIT_CONFIG_GLOBAL: '/dev/null',
  ...{ GIT_AUTHOR_NAME: 'test', GIT_AUTHOR_EMAIL: 'test@example.com' },
  ...{ GIT_COMMITTER_NAME: 'test', GIT_COMMITTER_EMAIL: 'test@example.com' },
};
const BWRAP_ARGUMENTS = ['--unshare-user', '--die-with-parent', '--ro-bind', '/', '/', '--dev', '/dev'];

export const allowAllPaths = () => undefined;
export const createDenial = (target) => ({ kind: 'write', target, rule: 'protect', hint: 'Protected.' });
export const createWithholdFilter = (pattern) => (path) =>
  pattern.test(path) ? { withhold: createDenial(path) } : undefined;
export const formatChanges = (changes) => changes.map(({ kind, path }) => `${kind} ${path}`);
export const captureRejection = (promise) =>
  promise.then(
    () => undefined,
    (error) => error,
  );

const runProgram = (program, args, options) =>
  execFileSync(program, args, { env: SHELL_ENV, encoding: 'latin1', ...options });
export const runBash = (cwd, script, input) =>
  runProgram('bash', ['--norc', '-ec', `umask 022\n${script}`], { cwd, input });

/** Runs `script` with the privileges of a staged sandbox, but directly on `directory`. */
export const runWithoutOverlay = (directory, script) =>
  runProgram('bwrap', [
    ...BWRAP_ARGUMENTS,
    '--bind',
    directory,
    directory,
    '--chdir',
    directory,
    'bash',
    '--norc',
    '-c',
    `umask 022\n${script}`,
  ]);

/** Lists every path with its type, mode, target and checksum. A user namespace makes inaccessible entries readable. */
export function snapshotTree(directory) {
  const script = `find . -mindepth 1 -printf '%y %m %P %l\\0'; find . -type f -exec cksum -z {} +`;
  return runProgram('unshare', ['-r', 'bash', '--norc', '-ec', script], { cwd: directory })
    .split('\0')
    .filter(Boolean)
    .sort();
}

export function createTempDirectory(t) {
  const directory = mkdtempSync(join(tmpdir(), 'cordon-staging-'));
  t.teardown(() => runProgram('unshare', ['-r', 'rm', '-rf', directory]));
  return directory;
}

/** Mounts the stage's overlay until `unmount`. `run` returns a script's stdout, and throws if it fails. */
export function mountOverlay({ workspace, directory }) {
  // bubblewrap has no --overlay option before 0.11.
  const options = `lowerdir=${workspace},upperdir=${directory}/upper,workdir=${directory}/work,userxattr`;
  const mountArguments = [
    '-rm',
    'sh',
    '-c',
    'mount -t overlay -o "$0" stage "$1" && shift && exec "$@"',
    options,
    workspace,
  ];
  const userArguments = ['--uid', `${process.getuid()}`, '--gid', `${process.getgid()}`];
  const workspaceArguments = ['--bind', workspace, workspace, '--chdir', workspace];
  const loopScript = `umask 022; while IFS= read -rd '' script; do (eval "$script") </dev/null; echo "ended $?"; done`;
  const shell = spawn(
    'unshare',
    [
      ...mountArguments,
      'bwrap',
      ...BWRAP_ARGUMENTS,
      ...userArguments,
      ...workspaceArguments,
      'bash',
      '--norc',
      '-c',
      loopScript,
    ],
    {
      env: SHELL_ENV,
      stdio: ['pipe', 'pipe', 'inherit'],
    },
  );
  const closePromise = once(shell, 'close');
  const lines = createInterface({ input: shell.stdout })[Symbol.asyncIterator]();
  return {
    async run(script) {
      shell.stdin.write(`${script}\0`);
      for (let output = ''; ;) {
        const { value = 'ended before the script completed' } = await lines.next();
        if (value === 'ended 0') return output;
        if (value.startsWith('ended ')) throw new Error(`${value}: ${script}`);
        output += `${value}\n`;
      }
    },
    async unmount() {
      shell.stdin.end();
      await closePromise;
    },
  };
}

/** Runs one script over the overlay, stopping at the first command that fails. */
export async function runStaged(stage, script) {
  const sandbox = mountOverlay(stage);
  try {
    return await sandbox.run(`set -e\n${script}`);
  } finally {
    await sandbox.unmount();
  }
}

/** Creates a workspace with `setupScript`, and a stage with the changes that `jobScript` makes. */
export async function prepareStage(t, setupScript, jobScript, rootDirectory = createTempDirectory(t)) {
  const [workspace, storeDirectory] = [join(rootDirectory, 'workspace'), join(rootDirectory, 'stages')];
  mkdirSync(workspace, { recursive: true });
  const runOnHost = (script, input) => runBash(workspace, script, input);
  runOnHost(setupScript);
  const stages = await StageStore.open(storeDirectory);
  const stage = await stages.create('one', { workspace, meta: { owner: 'test' } });
  await stage.activate();
  if (jobScript) await runStaged(stage, jobScript);
  return {
    rootDirectory,
    workspace,
    storeDirectory,
    stages,
    stage,
    runOnHost,
    listChanges: async () => formatChanges(await stage.listChanges()),
  };
}
