import t from 'tap';
import { allowAllPaths, formatChanges, prepareStage } from '../../support/overlay.js';
import { captureRejection, snapshotTree, createWithholdFilter } from '../../support/overlay.js';

const createRepositoryScript = (options = '', version = 2) =>
  `git init -qb main ${options}; mkdir src; echo 1 | tee a src/b >src/bb; git add .; git commit -qm first
   git update-index --index-version ${version}`;
const COMMIT_SCRIPT = 'echo 2 >a; git commit -qam second';
const REFRESH_INDEX_SCRIPT =
  'checksum=$(cksum .git/index); touch -d @1000 src/b; git status -s; [ "$checksum" != "$(cksum .git/index)" ]';

for (const [options, version] of [
  ['', 2],
  ['', 4],
  ['--object-format=sha256', 2],
]) {
  t.test(`apply transfers a complete commit after git status on the host (index ${version} ${options})`, async (t) => {
    const { stage, runOnHost, listChanges } = await prepareStage(
      t,
      createRepositoryScript(options, version),
      COMMIT_SCRIPT,
    );
    runOnHost(REFRESH_INDEX_SCRIPT);
    t.strictSame(await listChanges(), ['modified .git', 'modified a']);
    t.match(await stage.diff(['.git'], allowAllPaths), /^# \.git: repository changed, not shown\n$/);
    await stage.apply(undefined, allowAllPaths);
    t.equal(runOnHost('git fsck; git status -s; git log --format=%s'), 'second\nfirst\n');
  });
}

t.test('changes is empty after git status rewrites the index in the sandbox', async (t) => {
  const { listChanges } = await prepareStage(t, createRepositoryScript(), REFRESH_INDEX_SCRIPT);
  t.strictSame(await listChanges(), []);
});

for (const hostScript of [
  'touch c; git add c',
  'git update-index --assume-unchanged a',
  'git commit -q --allow-empty -m x',
]) {
  t.test(`apply reports a conflict for .git after the host ran: ${hostScript}`, async (t) => {
    const { stage, runOnHost, workspace } = await prepareStage(t, createRepositoryScript(), COMMIT_SCRIPT);
    runOnHost(hostScript);
    const initialTree = snapshotTree(workspace);
    t.strictSame((await captureRejection(stage.apply(undefined, allowAllPaths))).details, { conflicts: ['.git'] });
    t.strictSame(snapshotTree(workspace), initialTree);
  });
}

t.test('apply calls the filter for paths in a nested .git, and omits withheld hooks', async (t) => {
  const { stage, runOnHost, listChanges } = await prepareStage(
    t,
    '',
    `mkdir lib; cd lib; ${createRepositoryScript()}; touch .git/hooks/run`,
  );
  const { applied, withheld } = await stage.apply(['lib/.git'], createWithholdFilter(/hooks\//));
  t.strictSame(formatChanges(applied), ['added lib/.git']);
  t.ok(withheld.some(({ target }) => target === 'lib/.git/hooks/run'));
  t.equal(runOnHost('git -C lib log --format=%s; find . -path "*hooks/*"'), 'first\n');
  t.equal((await listChanges())[0], 'modified lib/.git');
});

t.test('apply never deletes part of a repository', async (t) => {
  const { stage, runOnHost } = await prepareStage(t, createRepositoryScript(), 'rm -rf .git');
  t.strictSame((await stage.apply(undefined, createWithholdFilter(/^\.git\/config$/))).applied, []);
  t.equal(runOnHost('git log --format=%s'), 'first\n');
  t.strictSame(formatChanges((await stage.apply(undefined, allowAllPaths)).applied), ['deleted .git']);
  t.equal(runOnHost('ls -A'), 'a\nsrc\n');
});
