import { readdirSync, readFileSync, rmSync, symlinkSync } from 'node:fs';
import { userInfo } from 'node:os';
import { join } from 'node:path';
import t from 'tap';
import { ignoreError } from '../../../../src/common/protocol/refusal.ts';
import { SymlinkIndex } from '../../../../src/workspace/rules/symlink-index.ts';
import { waitUntil } from '../../../support/daemon.js';

const countWatches = () =>
  readdirSync('/proc/self/fdinfo').flatMap(
    (fd) => ignoreError(() => readFileSync(`/proc/self/fdinfo/${fd}`, 'utf8'))?.match(/^inotify /gm) ?? [],
  ).length;

t.test('the indexes share maxWatchCount, and find a new symlink in a directory without a watch', async (t) => {
  const createTree = () => ({ a: { b: { c: {} } } });
  const directory = t.testdir({ first: createTree(), second: createTree() });
  const maxWatchCount = 3;
  const initialCount = countWatches();
  using firstIndex = new SymlinkIndex(join(directory, 'first'), userInfo(), maxWatchCount);
  using secondIndex = new SymlinkIndex(join(directory, 'second'), userInfo(), maxWatchCount);
  t.strictSame([await firstIndex.listLinks(), await secondIndex.listLinks()], [[], []]);
  t.ok(countWatches() - initialCount <= maxWatchCount);
  const link = join(directory, 'second/a/b/c/.env');
  symlinkSync('target', link);
  t.strictSame(await secondIndex.listLinks(), [link]);
});

t.test('listLinks finds the symlinks beyond maxDirectoryCount, and polls for later ones', async (t) => {
  const directory = t.testdir({ a: { b: { é: { '.env': t.fixture('symlink', 'target') } } } });
  const [oldLink, newLink] = ['a/b/é/.env', 'a/b/.env'].map((path) => join(directory, path));
  using index = new SymlinkIndex(directory, userInfo(), Infinity, 2);
  t.strictSame(await index.listLinks(), [oldLink]);
  symlinkSync('target', newLink);
  await waitUntil(async () => (await index.listLinks()).includes(newLink));
  rmSync(join(directory, 'a/b'), { recursive: true });
  t.strictSame(await index.listLinks(), []);
});
