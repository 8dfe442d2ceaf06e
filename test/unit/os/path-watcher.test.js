import assert from 'node:assert';
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readFileSync, realpathSync, rmSync, utimesSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import t from 'tap';
import { FsDependencyTracker } from '../../../src/os/fs-dependency-tracker.ts';
import { PathWatcher } from '../../../src/os/path-watcher.ts';
import { getAncestors, isRecentlyChanged, tryLstat } from '../../../src/os/paths.ts';
import { CHECKOUT_DIRECTORY, waitUntil, writeFiles } from '../../support/daemon.js';

const rootDirectory = realpathSync(mkdtempSync(join(tmpdir(), 'cordon-')));
const watcher = new PathWatcher();
t.teardown(() => {
  watcher[Symbol.dispose]();
  rmSync(rootDirectory, { recursive: true });
});

const runShell = (cwd, script) => execFileSync('sh', ['-ec', script], { cwd });

/** Returns a tracker whose paths the watcher covers. Watches are added at the second check. */
function createWatchedTracker(readPaths) {
  const tracker = new FsDependencyTracker();
  readPaths(tracker);
  assert([1, 2, 3].every(() => tracker.isUnchanged(watcher)));
  return tracker;
}

async function createFixture() {
  const directory = writeFiles(mkdtempSync(join(rootDirectory, 'case-')), {
    'a/b/file': '',
    'a/text': 'text',
    'other/file': '',
  });
  runShell(directory, 'ln -s a/b link; ln a/b/file other/hardlink; ln -s ../other a/dirlink');
  await waitUntil(() => !isRecentlyChanged(tryLstat(join(directory, 'a/text'))));
  const tracker = createWatchedTracker((dependencies) => {
    for (const path of ['link/file', 'a/absent/child', 'a/dirlink']) dependencies.resolvePath(join(directory, path));
    dependencies.statPath(join(directory, 'a/dirlink/unresolved'));
    dependencies.readText(join(directory, 'a/text'));
  });
  return { directory, tracker };
}

for (const [change, script] of Object.entries({
  'a missing path is created': 'mkdir a/absent',
  'a file is replaced': 'touch other/new; mv other/new a/b/file',
  'a symlink target changes': 'ln -sfn other link',
  'an ancestor is renamed': 'mv "$PWD" "$PWD.moved"',
  "a directory's mode changes": 'chmod 711 a/b',
  "a file's mode changes through a hard link": 'chmod 700 other/hardlink',
  'a file is written in place': 'printf TEXT | dd of=a/text conv=notrunc status=none',
  'a path is created under an unresolved symlink': 'touch other/unresolved',
})) {
  t.test(`isUnchanged with a watcher returns false when ${change}`, async (t) => {
    const { directory, tracker } = await createFixture();
    runShell(directory, script);
    t.strictSame([tracker.isUnchanged(watcher), tracker.isUnchanged(watcher)], [false, false]);
  });
}

t.test('PathWatcher covers a resolved path and all its ancestors', async (t) => {
  let coveredPaths;
  const watcherSpy = { getEpoch: () => 0, watchPaths: (entries) => (coveredPaths = watcher.watchPaths(entries)) };
  const tracker = new FsDependencyTracker();
  tracker.resolvePath(rootDirectory);
  t.ok([1, 2].every(() => tracker.isUnchanged(watcherSpy)));
  t.strictSame([...coveredPaths], ['/', ...getAncestors(rootDirectory).reverse(), rootDirectory]);
});

t.test('PathWatcher covers 1,000 missing paths, and reports the creation of one', async (t) => {
  const directory = mkdtempSync(join(rootDirectory, 'missing-'));
  const paths = Array.from({ length: 1000 }, (_, index) => join(directory, `${index}`));
  const entries = ['/', ...getAncestors(paths[0]).reverse(), ...paths].map((path) => [path, tryLstat(path)]);
  t.equal(watcher.watchPaths(new Map(entries)).size, entries.length);
  const epoch = watcher.getEpoch();
  writeFiles(directory, { 999: '' });
  t.not(watcher.getEpoch(), epoch);
});

t.test('PathWatcher ignores changes to other names, but not a queue overflow', async (t) => {
  const { directory, tracker } = await createFixture();
  runShell(directory, 'touch a/x a/y');
  t.ok(tracker.isUnchanged(watcher));
  const maxEventCount = Number(readFileSync('/proc/sys/fs/inotify/max_queued_events', 'utf8'));
  for (let index = 0; index <= maxEventCount; index++) utimesSync(join(directory, index % 2 ? 'a/x' : 'a/y'), 1, 1);
  runShell(directory, 'mkdir a/absent');
  t.notOk(tracker.isUnchanged(watcher));
});

t.test('isUnchanged calls lstat every time on a file system without inotify events', async (t) => {
  const child = spawn('cat');
  const paths = ['/', '/proc', `/proc/${child.pid}`];
  t.strictSame([...watcher.watchPaths(new Map(paths.map((path) => [path, tryLstat(path)])))], ['/']);
  const tracker = createWatchedTracker((dependencies) => dependencies.resolvePath(paths.at(-1)));
  child.stdin.end();
  await once(child, 'close');
  t.notOk(tracker.isUnchanged(watcher));
});

t.test('isUnchanged with a watcher returns false when a directory is mounted over', async (t) => {
  const { directory } = await createFixture();
  const script = `
    import { execFileSync } from 'node:child_process';
    import { FsDependencyTracker } from './src/os/fs-dependency-tracker.ts';
    import { PathWatcher } from './src/os/path-watcher.ts';
    const [tracker, watcher] = [new FsDependencyTracker(), new PathWatcher()];
    tracker.resolvePath(process.argv[1] + '/b/file');
    const wasUnchanged = [1, 2, 3].every(() => tracker.isUnchanged(watcher));
    execFileSync('mount', ['-t', 'tmpfs', 'none', process.argv[1]]);
    console.log(JSON.stringify([wasUnchanged, tracker.isUnchanged(watcher)]));`;
  const args = ['-rm', process.execPath, '--input-type=module', '-e', script, join(directory, 'a')];
  t.strictSame(
    JSON.parse(execFileSync('unshare', args, { cwd: CHECKOUT_DIRECTORY, env: { PATH: process.env.PATH } })),
    [true, false],
  );
});

t.test('PathWatcher covers every component of a path on a local file system', async (t) => {
  const getCalls = t.capture(watcher, 'watchPaths', watcher.watchPaths);
  createWatchedTracker((dependencies) => dependencies.resolvePath(join(rootDirectory, 'absent/child')));
  const [{ args, returned: coveredPaths }] = getCalls();
  t.ok(coveredPaths.has(rootDirectory));
  t.strictSame([...coveredPaths], [...args[0].keys()]);
});
