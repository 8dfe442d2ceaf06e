import { lstatSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { allowAllPaths, runBash, formatChanges, createDenial, prepareStage } from '../../support/overlay.js';
import { captureRejection, snapshotTree, runStaged, createWithholdFilter } from '../../support/overlay.js';

t.test('apply preserves modes and symlinks, drops set-id bits, and withholds a FIFO with a denial', async (t) => {
  const jobScript = 'echo 1 | tee tool >private; chmod 6755 tool; chmod 600 private; ln -s /no/such link; mkfifo pipe';
  const { stage, runOnHost, listChanges } = await prepareStage(t, '', jobScript);
  t.match((await stage.apply(undefined, allowAllPaths)).withheld, [{ target: 'pipe', hint: 'never applied' }]);
  t.equal(runOnHost("stat -c '%a %N' *"), "777 'link' -> '/no/such'\n600 'private'\n755 'tool'\n");
  t.strictSame(await listChanges(), ['added pipe']);
});

t.test("apply creates files owned by the workspace's owner", async (t) => {
  const { stage, workspace, runOnHost } = await prepareStage(t, '', 'mkdir d; touch d/file; ln -s file d/link');
  const ownerUid = process.getuid() || 12345;
  runOnHost(`chown ${ownerUid} .`);
  await stage.apply(undefined, allowAllPaths);
  for (const path of ['d', 'd/file', 'd/link']) t.equal(lstatSync(join(workspace, path)).uid, ownerUid);
  runOnHost(`chown -hR ${process.getuid()} .`);
});

t.test('changes, diff, apply and discard handle inaccessible and read-only entries', async (t) => {
  const { stage, runOnHost, workspace, listChanges } = await prepareStage(
    t,
    'mkdir ro inaccessible; echo 1 | tee ro/a ro/b >inaccessible/a; chmod 444 ro/*; chmod 555 ro; chmod 0 inaccessible/a inaccessible',
    `chmod -R u+rwX ro; echo 2 >ro/a; rm ro/b; chmod 444 ro/a; chmod 555 ro
     chmod 700 inaccessible inaccessible/a; echo 2 >inaccessible/a; chmod 0 inaccessible/a inaccessible
     mkdir -p new/in; echo 2 >new/in/a; chmod 0 new/in/a new/in new`,
  );
  const upperTree = snapshotTree(join(stage.directory, 'upper'));
  t.strictSame(await listChanges(), ['modified inaccessible/a', 'added new/in/a', 'modified ro/a', 'deleted ro/b']);
  t.equal((await stage.diff(undefined, allowAllPaths)).match(/^\+2$/gm).length, 3);
  const readStagedFile = (path, file) =>
    void (file && statSync(file).isFile() && t.equal(readFileSync(file, 'utf8'), '2\n'));
  await stage.apply(['ro', 'inaccessible'], readStagedFile);
  t.strictSame(snapshotTree(join(stage.directory, 'upper')), upperTree);
  await stage.prune();
  await stage.apply(undefined, allowAllPaths);
  const listing = runOnHost(`unshare -r find . -mindepth 1 -printf '%P %m\\n' | sort`);
  t.equal(listing, 'inaccessible 0\ninaccessible/a 0\nnew 0\nnew/in 0\nnew/in/a 0\nro 555\nro/a 444\n');
  t.equal(runOnHost('unshare -r cat new/in/a ro/a inaccessible/a'), '2\n2\n2\n');

  await stage.discard();
  await runStaged(stage, 'chmod 700 new new/in inaccessible; rm -rf new inaccessible');
  await stage.apply(undefined, allowAllPaths);
  t.strictSame(runBash(workspace, 'ls -A'), 'ro\n');
});

t.test('changes and apply handle a path that is not valid UTF-8', async (t) => {
  const { stage, runOnHost, listChanges } = await prepareStage(
    t,
    '',
    "mkdir $'\\xfe'; touch $'\\xfe/\\xff' $'\\xfd' 💀é",
  );
  t.strictSame(await listChanges(), ['added 💀é', 'added \udcfd', 'added \udcfe/\udcff']);
  await stage.apply(JSON.parse(JSON.stringify(['\udcfe/\udcff', '💀é'])), allowAllPaths);
  t.equal(runOnHost('find . -type f | sort'), './\xf0\x9f\x92\x80\xc3\xa9\n./\xfe/\xff\n');
});

t.test('apply preserves the holes of a sparse file', async (t) => {
  const { stage, workspace, runOnHost, listChanges } = await prepareStage(
    t,
    '',
    'truncate -s 100G sparse; echo end >>sparse',
  );
  await stage.apply(undefined, allowAllPaths);
  t.equal(runOnHost('tail -c 4 sparse'), 'end\n');
  t.ok(statSync(join(workspace, 'sparse')).blocks < 1000);
  t.strictSame(await listChanges(), []);
});

const CONFLICT_CASES = [
  ['edits the file', 'echo job >f', 'echo host >f', 'f'],
  ['edits the file and restores its mtime', 'echo job >f', 'echo 2 >f; touch -d @1000 f', 'f'],
  ['changes the mode of the file', 'echo job >f', 'chmod 600 f', 'f'],
  ['deletes the file', 'echo job >f', 'rm f', 'f'],
  ['edits a deleted file', 'rm f', 'echo host >f', 'f'],
  ['creates the same path', 'echo job >g', 'echo host >g', 'g'],
  ['adds to a deleted directory', 'rm -r d', 'echo host >d/new', 'd/new'],
  ['moves another directory to the path', 'echo job >d/a', 'mv d old; mv e d', 'd/a'],
  ['replaces the directory with a symlink', 'echo job >d/new', 'mv d ../outside; ln -s ../outside d', 'd/new'],
];
for (const [name, jobScript, hostScript, path] of CONFLICT_CASES) {
  t.test(`apply changes nothing if the host ${name}, even after a prune`, async (t) => {
    const setupScript = 'mkdir d e; echo 1 | tee f d/a >e/a; touch -d @1000 f';
    const { stage, runOnHost, workspace } = await prepareStage(t, setupScript, `touch unrelated; ${jobScript}`);
    runOnHost(hostScript);
    const initialTree = snapshotTree(workspace);
    for (const runBetweenAttempts of [() => stage.prune(), () => stage.apply(['unrelated'], allowAllPaths)]) {
      const refusal = await captureRejection(stage.apply(undefined, allowAllPaths));
      t.match(refusal, { code: 'FORBIDDEN', message: `the host has changed ${path} since` });
      t.strictSame([refusal.details.conflicts, snapshotTree(workspace)], [[path], initialTree]);
      await runBetweenAttempts();
    }
    t.equal(runOnHost('ls unrelated; [ ! -e ../outside/new ]'), 'unrelated\n');
  });
}

t.test('apply reports no conflict for identical edits or for a hard link that it updated', async (t) => {
  const jobScript = 'echo 2 | tee same a >b';
  const { stage, runOnHost } = await prepareStage(t, 'echo 1 | tee same >a; ln a b', jobScript);
  runOnHost('echo 2 >same');
  await stage.apply(['a'], allowAllPaths);
  t.strictSame(formatChanges((await stage.apply(undefined, allowAllPaths)).applied), ['modified b']);
});

t.test('apply replaces a symlink on the host without following it', async (t) => {
  const setupScript = 'mkdir ../out d; echo canary >../out/a; ln -s ../out dir; ln -s ../out/a file; touch d/a';
  const jobScript = 'rm -r dir file d; mkdir dir; echo job | tee dir/a >file; ln -s ../out d';
  const { stage, runOnHost, rootDirectory } = await prepareStage(t, setupScript, jobScript);
  const outsideTree = snapshotTree(join(rootDirectory, 'out'));
  t.notMatch(await stage.diff(undefined, allowAllPaths), 'canary');
  await stage.apply(undefined, allowAllPaths);
  t.equal(runOnHost('cat dir/a file; readlink d'), 'job\njob\n../out\n');
  t.strictSame(snapshotTree(join(rootDirectory, 'out')), outsideTree);

  await runStaged(stage, 'touch added');
  runOnHost('mv ../workspace ../moved; ln -s out ../workspace');
  t.has(await captureRejection(stage.apply(undefined, allowAllPaths)), { code: 'NOT_FOUND' });
  t.strictSame(snapshotTree(join(rootDirectory, 'out')), outsideTree);
  await stage.remove();
});

t.test('apply rejects a staged file that is replaced after filtering', async (t) => {
  const { stage, workspace } = await prepareStage(t, 'echo canary >../secret', 'echo benign >a');
  const replaceStagedFile = () => void runBash(stage.directory, 'ln -sf ../../../secret upper/a');
  t.has(await captureRejection(stage.apply(undefined, replaceStagedFile)), { code: 'BUSY' });
  t.strictSame(snapshotTree(workspace), []);
});

t.test('apply leaves withheld changes staged and the host unmodified', async (t) => {
  const setupScript = 'mkdir -p d/sub e; touch d/a d/sub/key e/key';
  const jobScript = 'rm -r d e; touch e; mkdir -p n; touch n/key';
  const { stage, runOnHost, listChanges } = await prepareStage(t, setupScript, jobScript);
  const { applied, withheld } = await stage.apply(undefined, createWithholdFilter(/key$/));
  t.strictSame(formatChanges(applied), ['deleted d/a']);
  t.strictSame(withheld[0], createDenial('d/sub/key'));
  t.strictSame(withheld.map(({ target }) => target).sort(), ['d/sub/key', 'e', 'e/key', 'n/key']);
  t.equal(runOnHost('find * | sort'), 'd\nd/sub\nd/sub/key\ne\ne/key\n');
  t.strictSame(await listChanges(), ['deleted d/sub/key', 'added e', 'deleted e/key', 'added n/key']);
  await stage.apply(undefined, allowAllPaths);
  t.equal(runOnHost('find * -type f | sort'), 'e\nn/key\n');
});

t.test("apply writes the filter's replacement content instead of the staged content", async (t) => {
  const { stage, runOnHost, listChanges } = await prepareStage(t, '', 'echo raw >a');
  await stage.apply(undefined, () => ({ content: Buffer.from('clean') }));
  t.strictSame([runOnHost('cat a'), await listChanges()], ['clean', []]);
  await runStaged(stage, 'echo again >a');
  await stage.apply(undefined, allowAllPaths);
  t.equal(runOnHost('cat a'), 'again\n');
});

t.test('apply adds and deletes a path near PATH_MAX whose temporary name is longer', async (t) => {
  const deepPath = `d/${`${'n'.repeat(255)}/`.repeat(15)}${'n'.repeat(250)}`;
  const { stage, runOnHost } = await prepareStage(t, '', `mkdir -p ${deepPath}; touch ${deepPath}/a`);
  t.strictSame(formatChanges((await stage.apply(undefined, allowAllPaths)).applied), [`added ${deepPath}/a`]);
  await runStaged(stage, 'rm -r d');
  t.strictSame(formatChanges((await stage.apply(undefined, allowAllPaths)).applied), [`deleted ${deepPath}/a`]);
  t.equal(runOnHost('ls -A'), '');
});
