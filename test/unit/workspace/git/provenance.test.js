import { mkdirSync, readdirSync, statSync, writeFileSync } from 'node:fs';
import t from 'tap';
import { CommitProvenance } from '../../../../src/workspace/git/provenance.ts';
import { Repository } from '../../../../src/workspace/git/repository.ts';
import { createHistory, createRepository } from './fixtures.js';

function createFixture(t, objectFormat) {
  const fixture = createRepository(t, objectFormat);
  let provenance = new CommitProvenance(fixture.stateDirectory);
  const beginRefWrites = (directory = fixture.gitDirectory) => provenance.beginRefWrites(directory);
  return {
    ...fixture,
    beginRefWrites,
    restartDaemon: () => (provenance = new CommitProvenance(fixture.stateDirectory)),
    runJob(script, input) {
      using windows = new DisposableStack();
      windows.use(beginRefWrites());
      return fixture.runShell(script, input);
    },
    /** Returns those of `texts` that are the user's content at `path`. */
    filterUserContent: (texts, { path = 'f', repository = fixture.repository, isSymlink = false } = {}) =>
      texts.filter((text) => provenance.isUserContent(repository, path, Buffer.from(text), isSymlink)),
  };
}

for (const format of ['sha1', 'sha256']) {
  t.test(
    `isUserContent rejects a job's blob that a ${format} commit inherits, also after gc and a restart`,
    async (t) => {
      const { runShell, runJob, filterUserContent, restartDaemon } = createFixture(t, format);
      runShell('commit_file f old; commit_file f user');
      runJob('commit_file f job; commit_file f discarded');
      runShell('git reset -q --hard HEAD~; commit_file other 1; commit_file other 2');
      const texts = ['old', 'user', 'job', 'discarded', 'later'];
      t.same(filterUserContent(texts), ['old', 'user']);
      runShell('commit_file f later; prune_objects');
      restartDaemon();
      t.same(filterUserContent(texts), ['old', 'user', 'later']);
      t.same(filterUserContent(texts, { path: 'other' }), []);
    },
  );
}

t.test('isUserContent rejects every commit that a job makes reachable', async (t) => {
  for (const [jobScript, userScript] of [
    ['git checkout -q --detach; commit_file f job', 'git branch saved'],
    ['commit_file f job; git tag -am tag v1; git reset -q --hard HEAD~; prune_objects', 'git merge -q v1'],
    ['commit_file f job; git reset -q --hard HEAD~', 'git merge -q HEAD@{1}'],
    ['printf job > f; git stash -q; printf top > f; git stash -q', 'git stash drop -q'],
    ['git worktree add -q --detach ../w; cd ../w; commit_file f job', 'git -C ../w branch saved'],
    [
      'git checkout -qb side; commit_file f job; git checkout -q main',
      'commit_file other 1; git merge -q --no-edit side',
    ],
    ['GIT_COMMITTER_DATE="@1 +0000" commit_file f job; GIT_COMMITTER_DATE="@4000000000 +0000" commit_file g 1', ':'],
    ['commit_file f job; git pack-refs --all; rm -r .git/logs', ':'],
    [
      'commit_file f job; rm -r .git/logs; mv .git/refs/heads ..; ln -s ../../../heads .git/refs/heads',
      'rm .git/refs/heads; mv ../heads .git/refs',
    ],
  ]) {
    const { runShell, runJob, filterUserContent } = createFixture(t);
    runShell('commit_file f user');
    runJob(jobScript);
    runShell(userScript);
    t.same(filterUserContent(['user', 'job']), ['user'], jobScript);
  }
});

t.test("isUserContent rejects a job's content after the job removes objects", async (t) => {
  const { runShell, runJob, filterUserContent, restartDaemon } = createFixture(t);
  const getObjectPath = (id) => `.git/objects/${id.slice(0, 2)}/${id.slice(2)}`;
  runShell('commit_file f user');
  const hiddenId = runJob(`commit_file f job; commit_file g 1; git rev-parse HEAD; commit_file g 2; rm -r .git/logs
    mv .git/objects/$(git rev-parse HEAD~ | sed 's|..|&/|') ../hidden`);
  runShell(`mv ../hidden ${getObjectPath(hiddenId)}`);
  runJob('git branch deep HEAD~2');
  t.same(filterUserContent(['user', 'job']), ['user'], 'a commit that is missing when the window closes');
  const parentId = runShell('commit_file g 3; git rev-parse HEAD; commit_file g 4');
  runShell(`git rev-parse HEAD > .git/shallow; rm -f ${getObjectPath(parentId)}`);
  restartDaemon();
  t.same(filterUserContent(['user', 'job']), ['user'], 'a forged shallow boundary');
});

t.test(
  "isUserContent accepts the user's commits during overlapping windows, and after a job moves their refs",
  async (t) => {
    const { runShell, beginRefWrites, filterUserContent, runJob } = createFixture(t);
    runShell(
      'commit_file f base; commit_file f middle; commit_file f main; git checkout -qb side HEAD~2; commit_file f side',
    );
    const [firstWindow, secondWindow] = [beginRefWrites(), beginRefWrites()];
    runShell('git checkout -qb job main~; git branch -qD side; commit_file f first');
    const userTexts = ['base', 'middle', 'main', 'side'];
    const texts = [...userTexts, 'first', 'second'];
    t.same(filterUserContent(texts), userTexts);
    firstWindow[Symbol.dispose]();
    firstWindow[Symbol.dispose]();
    runShell('commit_file f second');
    t.same(filterUserContent(texts), userTexts);
    secondWindow[Symbol.dispose]();
    t.same(filterUserContent(texts), userTexts);
    runShell('commit_file f a; commit_file f b; commit_file f c');
    runJob('git checkout -q --detach HEAD~2');
    t.same(filterUserContent(['a', 'b', 'c', 'second']), ['a', 'b', 'c']);
  },
);

t.test("CommitProvenance closes a killed daemon's window at the next use, also after a rename", async (t) => {
  const { runShell, root, beginRefWrites, filterUserContent, restartDaemon } = createFixture(t);
  runShell('commit_file f user');
  beginRefWrites();
  runShell('commit_file f job; mkdir ../renamed; mv .git ../renamed');
  restartDaemon();
  const repository = Repository.open(`${root}/renamed`);
  t.same(filterUserContent(['user', 'job'], { repository }), ['user']);
  runShell('cd ../renamed; commit_file f later');
  t.same(filterUserContent(['job', 'later'], { repository }), ['later']);
});

t.test('beginRefWrites accepts an empty git directory and an incomplete linked worktree', async (t) => {
  const { runShell, root, gitDirectory, beginRefWrites, filterUserContent } = createFixture(t);
  runShell('commit_file f user');
  for (const directory of [`${root}/new/.git`, `${gitDirectory}/worktrees/w`])
    mkdirSync(directory, { recursive: true });
  {
    using windows = new DisposableStack();
    windows.use(beginRefWrites(`${root}/new/.git`));
    windows.use(beginRefWrites(`${gitDirectory}/worktrees/w`));
    runShell('commit_file f job; cd ../new; git init -q; commit_file f job');
  }
  t.same(filterUserContent(['user', 'job']), ['user']);
  t.same(filterUserContent(['job'], { repository: Repository.open(`${root}/new`) }), []);
});

t.test('isUserContent checks the file type, and accepts only complete CRLF conversion', async (t) => {
  const { runShell, filterUserContent } = createFixture(t);
  runShell("ln -s target link; git add link; commit_file f 'a\\nb\\n'");
  t.same(filterUserContent(['a\r\nb\r\n', 'a\r\nb\n']), ['a\r\nb\r\n']);
  t.same(filterUserContent(['a\nb\n'], { isSymlink: true }), []);
  t.same(filterUserContent(['target'], { path: 'link' }), []);
  t.same(filterUserContent(['target'], { path: 'link', isSymlink: true }), ['target']);
});

t.test("isUserContent accepts the boundary commit of the user's shallow clone", async (t) => {
  const { runShell, runJob, filterUserContent } = createFixture(t);
  runShell('commit_file f user; commit_file g 1; git clone -q --depth 1 file://$PWD ../s; rm -rf .git; mv ../s/.git .');
  runJob('commit_file f job');
  t.same(filterUserContent(['user', 'job']), ['user']);
});

t.test(
  'CommitProvenance bounds its record after a large fetch, and fails closed if the record is corrupt',
  async (t) => {
    const { runShell, runJob, stateDirectory, filterUserContent, restartDaemon } = createFixture(t);
    runShell('GIT_COMMITTER_DATE="@1500000000 +0000" commit_file f user');
    runJob('git fast-import --quiet', createHistory('fetched', 12_000, 'f'));
    runShell('git checkout -qb deep fetched~11000; commit_file g 1; commit_file f later');
    t.same(filterUserContent(['user', 'later', '0', '999', '11999']), ['user', 'later']);
    const directory = `${stateDirectory}/commit-provenance`;
    const file = `${directory}/${readdirSync(directory)[0]}`;
    t.ok(statSync(file).size < 100_000);
    writeFileSync(file, '{"format":1');
    restartDaemon();
    runJob('commit_file f job');
    t.same(filterUserContent(['user', 'job', '11999']), []);
  },
);
