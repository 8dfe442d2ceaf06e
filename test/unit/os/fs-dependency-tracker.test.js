import { execFileSync } from 'node:child_process';
import { mkdtempSync, realpathSync, rmSync, symlinkSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import t from 'tap';
import { decodePath, pathToBytes } from '../../../src/common/path-encoding.ts';
import { createListingCache, FsDependencyTracker } from '../../../src/os/fs-dependency-tracker.ts';
import { isRecentlyChanged, tryLstat } from '../../../src/os/paths.ts';
import { waitUntil, writeFiles } from '../../support/daemon.js';

const directory = writeFiles(realpathSync(mkdtempSync(join(tmpdir(), 'cordon-'))), {
  'a/b/file': '',
  'a/text': 'text',
});
t.teardown(() => rmSync(directory, { recursive: true }));

t.test('resolvePath matches the kernel, and isUnchanged is true until a symlink changes', async (t) => {
  symlinkSync('a/b', join(directory, 'link'));
  symlinkSync('loop', join(directory, 'loop'));
  const tracker = new FsDependencyTracker();
  t.has(tracker.resolvePath(`${directory}/link/../text`), {
    path: `${directory}/a/text`,
    links: [{ path: `${directory}/link` }],
  });
  t.equal(tracker.resolvePath(`${directory}/loop`).stats, undefined);
  t.ok(tracker.isUnchanged());
  execFileSync('ln', ['-sfn', 'a', join(directory, 'link')]);
  t.notOk(tracker.isUnchanged());
});

t.test('readText and readBytes return undefined for a FIFO or an oversized file', async (t) => {
  execFileSync('mkfifo', [join(directory, 'fifo')]);
  const tracker = new FsDependencyTracker();
  t.equal(tracker.readText(`${directory}/a/text`), 'text');
  t.strictSame(
    [tracker.readText(`${directory}/fifo`), tracker.readBytes(`${directory}/a/text`, 3)],
    [undefined, undefined],
  );
});

t.test('isUnchanged is false when a missing ancestor of a resolved path is created', async (t) => {
  const tracker = new FsDependencyTracker();
  for (const name of ['a/text', 'a/missing/child', 'a/missing/../b/file']) tracker.resolvePath(`${directory}/${name}`);
  t.equal(tracker.resolvePath(`${directory}/a/missing/child`).stats, undefined);
  t.ok(tracker.resolvePath(`${directory}/a/missing/../b/file`).stats.isFile());
  t.ok(tracker.isUnchanged());
  writeFiles(directory, { 'a/missing/child': '' });
  t.notOk(tracker.isUnchanged());
});

t.test('listEntries reuses a cached listing only until the directory changes', async (t) => {
  const listedDirectory = writeFiles(join(directory, 'listed'), { first: '' });
  const listingCache = createListingCache();
  const listEntries = () => new FsDependencyTracker(listingCache).listEntries(listedDirectory);
  await waitUntil(() => !isRecentlyChanged(tryLstat(listedDirectory)));
  t.equal(listEntries(), listEntries());
  for (const name of ['second', 'third']) {
    writeFiles(listedDirectory, { [name]: '' });
    t.ok(listEntries().some((entry) => entry.name === name));
  }
});

t.test('decodePath and pathToBytes preserve the bytes of a non-UTF-8 name', async (t) => {
  for (const hex of ['c3a9', 'ff', 'c3a92ffe2ff09f9880', 'c3a9ff', 'eda080', 'efbfbd']) {
    t.equal(pathToBytes(decodePath(Buffer.from(hex, 'hex'))).toString('hex'), hex);
  }
});
