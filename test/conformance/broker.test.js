import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t);
const buildDirectory = daemon.createWorkspace({ 'calls.c': readFileSync(join(import.meta.dirname, 'broker-calls.c')) });
daemon.runOnHost(buildDirectory, 'cc -o calls calls.c');

function createWorkspace() {
  const executable = readFileSync(join(buildDirectory, 'calls'));
  const workspace = daemon.createWorkspace({ calls: executable, existing: 'old', '.vscode/tasks.json': '{}' });
  daemon.runOnHost(workspace, 'chmod 755 calls');
  return workspace;
}

for (const [callGroup, name, expectedPattern] of [
  ['leases', 'open() and truncate() wait for a lease while other calls proceed', /EAGAIN\n.*: ok\nstatus: 0/],
  [
    'open',
    'open() of an existing file returns the same errno and status flags as on the host',
    /EEXIST[^]*ELOOP[^]*ENOTDIR/,
  ],
  ['truncate', "truncate() applies the caller's RLIMIT_FSIZE", /4096\): ok\n.*4097\): EFBIG/],
  [
    'move',
    'rename() and link() of a protected file preserve the content of both files',
    /existing: {}\nhard-link: old/,
  ],
  [
    'umask',
    'open() and mkdir() apply the current umask',
    /thread: 600.*\n.*\nchild: 666.*\nparent: 600.*\nthread: 640/,
  ],
]) {
  testEachBackend(name, async (t) => {
    const expected = daemon.runOnHost(createWorkspace(), `./calls ${callGroup}`);
    t.match(expected, expectedPattern);
    t.equal((await daemon.runShell(createWorkspace(), `./calls ${callGroup}`)).stdout, expected);
  });
}

testEachBackend('long symlinks count towards limits.disk', async (t) => {
  const workspace = daemon.createWorkspace({});
  const script = 'for (1..1000) { symlink("x" x 4000, $_) or die "$!\\n" }';
  const result = await daemon.run({ workspace, argv: ['perl', '-e', script], limits: { disk: '1MB' } });
  t.equal(result.stderr, 'No space left on device\n');
  const symlinkCount = readdirSync(workspace).length;
  t.ok(symlinkCount > 200 && symlinkCount < 300, `${symlinkCount} symlinks`);
});
