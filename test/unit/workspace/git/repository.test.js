import { readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { deflateSync } from 'node:zlib';
import t from 'tap';
import { readIndex } from '../../../../src/workspace/git/index-file.ts';
import { ObjectStore } from '../../../../src/workspace/git/object-store.ts';
import { readReflog, readTips } from '../../../../src/workspace/git/refs.ts';
import { Repository } from '../../../../src/workspace/git/repository.ts';
import { createRepository } from './fixtures.js';

const HISTORY_SCRIPT = 'for n in $(seq 8); do commit_file d/f "$(seq $((n * 4000)))"; done; git tag -am tag v1';
const listObjects = (runShell) =>
  runShell("git cat-file --batch-all-objects --batch-check='%(objectname) %(objecttype) %(objectsize)'");
const replaceFile = (path, content) => {
  rmSync(path);
  writeFileSync(path, content);
};

for (const format of ['sha1', 'sha256']) {
  t.test(`ObjectStore reads every ${format} object, loose and with both delta kinds`, async (t) => {
    const { runShell, gitDirectory, repository } = createRepository(t, format);
    for (const script of [
      HISTORY_SCRIPT,
      'git gc -q',
      'git -c repack.useDeltaBaseOffset=false repack -qadf',
      'p=$(echo .git/objects/pack/*.pack); rm -f ${p%pack}idx; git index-pack --index-version=2,100 $p',
    ]) {
      runShell(script);
      using store = new ObjectStore(gitDirectory);
      const expected = listObjects(runShell).split('\n');
      const actual = expected.map((line) => {
        const [id] = line.split(' ');
        return `${id} ${store.readObject(id)?.type} ${store.readObject(id)?.content.length}`;
      });
      t.same(actual, expected, script);
      const content = Buffer.from(runShell('git show HEAD:d/f'));
      t.same(repository.readHeadFile('d/f'), { id: runShell('git rev-parse HEAD:d/f'), mode: 0o100644, content });
      t.same(readTips(gitDirectory).sort(), runShell('git rev-parse main v1 | sort').split('\n'));
    }
  });

  t.test(`readIndex matches git ls-files for each ${format} index layout`, async (t) => {
    const { runShell, gitDirectory } = createRepository(t, format);
    for (const script of [
      'mkdir d; for n in $(seq 300); do echo $n > d/é$n; done; git add .',
      'touch new; git add -N new',
      'git update-index --index-version 4',
      'git config splitIndex.maxPercentChange 100; git update-index --split-index',
      'echo changed | tee d/é7 d/é250 added; rm d/é1??; git add -A',
    ]) {
      runShell(script);
      const actual = readIndex(gitDirectory).entries.map(
        ({ mode, id, path }) => `${mode.toString(8)} ${id} 0\t${path}`,
      );
      t.same(actual.sort(), runShell('git -c core.quotePath=false ls-files -s').split('\n').sort(), script);
    }
  });

  // The fixtures come from git 2.56 with reftable.blockSize=512: git before 2.45 cannot write this format.
  t.test(`the ref readers decode a ${format} reftable stack that git wrote`, async (t) => {
    const gitDirectory = `${import.meta.dirname}/reftable-${format}`;
    const expected = JSON.parse(readFileSync(`${gitDirectory}/expected.json`, 'utf8'));
    t.same(readTips(gitDirectory).sort(), expected.tips);
    t.same(readReflog(gitDirectory, 'refs/stash').sort(), expected.stashes);
  });
}

t.test('Repository.open reads linked worktrees, submodules and shallow clones', async (t) => {
  const { runShell, root, checkout, gitDirectory } = createRepository(t);
  runShell(`commit_file f one; commit_file f two; git worktree add -q --detach ../linked HEAD~
      git clone -q --depth 1 file://$PWD ../shallow; git submodule -q add $PWD sub`);
  const readText = (path) => Repository.open(path).readHeadFile('f').content.toString();
  t.same([`${root}/linked`, `${root}/shallow`, `${checkout}/sub`].map(readText), ['one', 'two', 'two']);
  t.equal(Repository.open(`${root}/linked`).commonDirectory, gitDirectory);
  t.equal(Repository.open(root), undefined);
  runShell('echo $PWD/../shallow/.git > .git/commondir');
  t.equal(Repository.open(checkout), undefined, 'a forged commondir');
});

t.test('isInHead accepts CRLF conversion, and ignores the index and replace refs', async (t) => {
  const { runShell, repository } = createRepository(t);
  const isInHead = (path, text) => repository.isInHead(path, Buffer.from(text));
  t.notOk(isInHead('f', ''), 'an unborn branch');
  runShell(`commit_file f 'a\\nb\\n'; commit_file "$(printf 'x\\377')" c; printf staged > f; git add f
      git replace $(git rev-parse HEAD:f :f)`);
  t.same([isInHead('f', 'a\nb\n'), isInHead('f', 'a\r\nb\r\n'), isInHead('x\udcff', 'c')], [true, true, true]);
  t.same([isInHead('f', 'staged'), isInHead('g', 'a\nb\n'), isInHead('f/g', '')], [false, false, false]);
});

t.test('readHeadFile returns undefined for a corrupt or redirected object', async (t) => {
  const corruptionsByName = {
    'other content': (path) => replaceFile(path, deflateSync('blob 4\0fake')),
    'a decompression bomb': (path) => replaceFile(path, deflateSync(Buffer.alloc(2 ** 25))),
    'a FIFO': (path, runShell) => runShell(`rm -f ${path}; mkfifo ${path}`),
    'a symlink': (path, runShell) => runShell(`mv ${path} ../moved; ln -s $PWD/../moved ${path}`),
    'a symlinked directory': (_, runShell) => runShell('mv .git/objects ..; ln -s ../../objects .git/objects'),
    alternates: (_, runShell) =>
      runShell('mv .git/objects ..; mkdir -p .git/objects/info; echo ../../../objects > .git/objects/info/alternates'),
    'a symref cycle': (_, runShell) => runShell('echo ref: refs/heads/main > .git/refs/heads/main'),
  };
  for (const [name, corruptObject] of Object.entries(corruptionsByName)) {
    const { runShell, repository, gitDirectory } = createRepository(t);
    const id = runShell('commit_file f original; git rev-parse HEAD:f');
    t.ok(repository.readHeadFile('f'));
    corruptObject(`${gitDirectory}/objects/${id.slice(0, 2)}/${id.slice(2)}`, runShell);
    t.equal(repository.readHeadFile('f'), undefined, name);
  }
});

t.test(
  'readHeadFile returns the correct content or undefined for a corrupt pack, and leaks no descriptor',
  async (t) => {
    const { runShell, repository } = createRepository(t);
    const id = runShell('commit_file f original; git gc -q; git rev-parse HEAD:f');
    const descriptorCount = readdirSync('/dev/fd').length;
    const results = new Set();
    const [idxPath, packPath] = runShell('ls $PWD/.git/objects/pack/*.{idx,pack}').split('\n');
    for (const path of [idxPath, packPath]) {
      const originalBytes = readFileSync(path);
      for (let offset = 0; offset < originalBytes.length; offset++) {
        replaceFile(path, originalBytes.with(offset, originalBytes[offset] ^ 0xa5));
        results.add(repository.readHeadFile('f')?.content.toString());
      }
      replaceFile(path, originalBytes);
    }
    t.same([...results].sort(), ['original', undefined]);

    const offset = Number(runShell(`git show-index < ${idxPath} | grep ${id} | cut -d' ' -f1`));
    const selfDelta = Buffer.concat([Buffer.of(0x74), Buffer.from(id, 'hex'), deflateSync(Buffer.of(4, 4, 0x90, 4))]);
    replaceFile(packPath, Buffer.concat([readFileSync(packPath).subarray(0, offset), selfDelta]));
    t.equal(repository.readHeadFile('f'), undefined, 'a delta cycle');
    t.equal(readdirSync('/dev/fd').length, descriptorCount);
  },
);
