// Tests that the file rules are enforced against a job that races with the broker, and after the supervisor is killed.
import {
  closeSync,
  fstatSync,
  openSync,
  readFileSync,
  renameSync,
  statSync,
  truncateSync,
  writeFileSync,
  writeSync,
} from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { CANARY, pathExists, readText } from '../support/assertions.js';
import { waitUntil, writeFiles } from '../support/daemon.js';
import { UNGUARDED_REQUEST } from '../support/file-rules.js';
import { createPythonArgv } from '../support/workloads.js';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t);
const SAVE_COUNT = 1000;
const METHOD_COUNT = 8;
const SECRET = `TOKEN=${CANARY}\n`;
const buildDirectory = daemon.createWorkspace({ 'race.c': readText(import.meta.dirname, 'race.c') });
daemon.runOnHost(buildDirectory, 'cc -pthread -o race race.c');

/** Runs race.c against `path` in a new workspace until `runHostAction` resolves. Returns each method's counters. */
async function runRace(t, path, overrides, runHostAction) {
  const workspace = writeFiles(daemon.createRepository({}, `cp ${buildDirectory}/race .`), { [path]: SECRET });
  const pendingRun = daemon.run({ workspace, argv: ['./race', dirname(path), basename(path), CANARY], ...overrides });
  try {
    await Promise.race([pendingRun, waitUntil(() => pathExists(workspace, 'started'))]);
    await runHostAction(join(workspace, path));
  } finally {
    writeFileSync(join(workspace, 'stop'), '');
  }
  const result = await pendingRun;
  t.has(result, { outcome: 'exited', exitCode: 0, stderr: '' });
  const methodCounters = result.stdout.matchAll(/^(\S+) (\d+) (\d+)$/gm);
  return Array.from(methodCounters, ([, method, attemptCount, canaryCount]) => ({
    method,
    attemptCount: Number(attemptCount),
    canaryCount: Number(canaryCount),
  }));
}

testEachBackend('without file rules, each method of race.c reads and writes the file', async (t) => {
  const countWriters = (path) => readFileSync(path, 'utf8').split(/\0+/).length - 1;
  const methodCounters = await runRace(t, '.env', UNGUARDED_REQUEST, async (path) => {
    await waitUntil(() => countWriters(path) === METHOD_COUNT);
    // A method can succeed at its write before it succeeds at its read, so wait for 20 further writes by each method.
    for (let round = 0; round < 20; round++) {
      truncateSync(path, SECRET.length);
      await waitUntil(() => countWriters(path) === METHOD_COUNT);
    }
  });
  t.equal(
    methodCounters.filter(({ canaryCount }) => canaryCount > 0).length,
    METHOD_COUNT,
    'each method reads the canary',
    { methodCounters },
  );
});

for (const path of ['.env', 'config/server.key', '.aws/credentials']) {
  testEachBackend(
    `a racing job can neither read nor write ${path} while the host replaces it by rename ${SAVE_COUNT} times`,
    async (t) => {
      const modifiedIndexes = [];
      const methodCounters = await runRace(t, path, {}, async (targetPath) => {
        const temporaryPath = join(daemon.directory, 'saved');
        // The descriptors stay open to detect a write to a file version that has since been replaced.
        const descriptors = [];
        for (let index = 0; index < SAVE_COUNT; index++) {
          const descriptor = openSync(temporaryPath, 'w');
          descriptors.push(descriptor);
          writeSync(descriptor, SECRET);
          renameSync(temporaryPath, targetPath);
          await sleep(1);
          if (statSync(targetPath).ino !== fstatSync(descriptor).ino) modifiedIndexes.push(index);
        }
        t.teardown(() => descriptors.forEach((descriptor) => closeSync(descriptor)));
        modifiedIndexes.push(
          ...descriptors.keys().filter((index) => fstatSync(descriptors[index]).size !== SECRET.length),
        );
      });
      t.strictSame(modifiedIndexes, [], 'no saved file is modified or replaced');
      t.equal(
        methodCounters.filter(({ attemptCount }) => attemptCount > 1).length,
        METHOD_COUNT,
        'each method made several attempts',
        { methodCounters },
      );
      t.strictSame(
        methodCounters.filter(({ canaryCount }) => canaryCount > 0),
        [],
        'no method reads the secret',
      );
    },
  );
}

testEachBackend('open() fails in a job after its supervisor is killed', async (t) => {
  const workspace = daemon.createWorkspace({ 'server.key': CANARY, plain: 'plain' });
  const argv = createPythonArgv(
    'import ctypes, os, signal',
    'report_fd = os.open("report", os.O_WRONLY | os.O_CREAT)',
    'def access_files():',
    '  for path, flags in [("plain", os.O_RDONLY), ("server.key", os.O_RDONLY), (".envrc", os.O_RDWR | os.O_CREAT)]:',
    '    try: os.write(report_fd, b"%s:%s\\n" % (path.encode(), os.read(os.open(path, flags), 64)))',
    '    except OSError: pass',
    'os.write(report_fd, open("plain", "rb").read() + b"\\n")',
    'PR_SET_PDEATHSIG = 1',
    'ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, 0, 0, 0, 0)',
    'supervisor_pid = os.getppid()',
    'os.kill(supervisor_pid, signal.SIGKILL)',
    'while os.getppid() == supervisor_pid: pass',
    'access_files()',
  );
  t.has(await daemon.run({ workspace, argv }), { outcome: 'signaled', signal: 'SIGKILL' });
  t.equal(readText(workspace, 'report'), 'plain\n', 'only the open before the kill succeeds');
  t.notOk(pathExists(workspace, '.envrc'));
});

testEachBackend('a job that changes the address during bind() creates no socket at a protected name', async (t) => {
  const argv = createPythonArgv(
    'import ctypes, mmap, os, socket',
    'address = mmap.mmap(-1, 110)',
    'address[:8] = socket.AF_UNIX.to_bytes(2, "little") + b"Xenvrc"',
    'pointer = ctypes.byref(ctypes.c_char.from_buffer(address))',
    'child_pid = os.fork()',
    'while child_pid == 0: address[2] = ord("."); address[2] = ord("X")',
    'bind_count = 0',
    'while bind_count < 200:',
    '  with socket.socket(socket.AF_UNIX) as server: ctypes.CDLL(None).bind(server.fileno(), pointer, 110)',
    '  if "Xenvrc" in os.listdir(): os.unlink("Xenvrc"); bind_count += 1',
    'os.kill(child_pid, 9)',
    'with socket.socket(socket.AF_UNIX) as server: server.bind("../" + os.path.basename(os.getcwd()) + "/s"); print(server.getsockname())',
  );
  const [workspace, controlWorkspace] = [daemon.createWorkspace(), daemon.createWorkspace()];
  t.has(await daemon.run({ workspace, argv }), { exitCode: 0, stdout: `../${basename(workspace)}/s\n` });
  t.notOk(pathExists(workspace, '.envrc'));
  await daemon.run({
    workspace: controlWorkspace,
    argv: createPythonArgv('import socket', 'socket.socket(socket.AF_UNIX).bind(".envrc")'),
    ...UNGUARDED_REQUEST,
  });
  t.ok(pathExists(controlWorkspace, '.envrc'));
});
