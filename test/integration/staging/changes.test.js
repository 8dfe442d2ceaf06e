import { appendFileSync, existsSync, readdirSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { StageStore } from '../../../src/workspace/staging/stages.ts';
import { allowAllPaths, runBash, formatChanges, mountOverlay } from '../../support/overlay.js';
import { prepareStage, captureRejection, snapshotTree, runStaged } from '../../support/overlay.js';

t.test('changes lists only modified files, sorted by path', async (t) => {
  const { listChanges } = await prepareStage(
    t,
    `mkdir -p removed/deep empty recreated to-file; ln -s same link
     for f in same touched edited mode to-subdir removed/a removed/deep/b recreated/a recreated/b to-file/x; do echo 1 >$f; done`,
    `: >>same; touch touched; echo 2 >edited; chmod +x mode; rm -r removed empty recreated to-file to-subdir; ln -sf mode link
     mkdir -p recreated new/empty to-subdir; echo 1 >recreated/a; touch to-file to-subdir/y new.txt temp; rm temp`,
  );
  t.strictSame(await listChanges(), [
    ...['modified edited', 'deleted empty', 'modified link', 'modified mode', 'added new.txt', 'added new/empty'],
    ...['deleted recreated/b', 'deleted removed/a', 'deleted removed/deep/b', 'added to-file', 'deleted to-file/x'],
    ...['deleted to-subdir', 'added to-subdir/y'],
  ]);
});

t.test('changes lists an edit that preserves size and mtime, but not a host edit of a copied-up file', async (t) => {
  const jobScript = 'echo 2 >edited; touch -d @1000 edited; : >>copied-up';
  const { listChanges, runOnHost } = await prepareStage(
    t,
    'echo 1 | tee edited >copied-up; touch -d @1000 edited',
    jobScript,
  );
  runOnHost('echo host >copied-up; echo host >other');
  t.strictSame(await listChanges(), ['modified edited']);
});

t.test('apply, diff and discard reject an invalid path without changing the stage', async (t) => {
  const { stage, workspace, listChanges } = await prepareStage(
    t,
    'touch plain',
    'mkdir -p d .git; touch d/a da .git/HEAD',
  );
  const codes = { plain: 'NOT_FOUND', 'a\0b': 'NOT_FOUND', '../x': 'FORBIDDEN', '/etc': 'FORBIDDEN' };
  for (const [path, code] of Object.entries({ ...codes, '.git/HEAD': 'INVALID_REQUEST' })) {
    for (const operation of ['apply', 'diff', 'discard'])
      t.has(await captureRejection(stage[operation](['da', path], allowAllPaths)), { code });
  }
  t.strictSame((await stage.apply([], allowAllPaths)).applied, []);
  t.strictSame(formatChanges((await stage.apply([`${workspace}/./d/`], allowAllPaths)).applied), ['added d/a']);
  t.strictSame(await listChanges(), ['added .git', 'added da']);
});

t.test('changes omits an applied path after host edits, until the job modifies the path again', async (t) => {
  const { stage, runOnHost, listChanges, workspace } = await prepareStage(
    t,
    'mkdir old; echo 1 | tee edited old/a >deleted',
  );
  const sandbox = mountOverlay(stage);
  t.teardown(sandbox.unmount);
  await sandbox.run('echo 2 >edited; rm -r deleted old; mkdir new; echo 1 | tee new/a new/b >added');
  const upperTree = snapshotTree(join(stage.directory, 'upper'));
  t.notOk(stage.isPruneDue);
  await stage.apply(undefined, allowAllPaths);
  t.strictSame(snapshotTree(join(stage.directory, 'upper')), upperTree);
  runOnHost('mkdir old; echo host | tee edited deleted old/a >old/b');
  t.strictSame(await listChanges(), []);

  await sandbox.run('rm added new/a; echo 2 >new/b');
  t.strictSame(await listChanges(), ['deleted added', 'deleted new/a', 'modified new/b']);
  await sandbox.unmount();
  t.ok(stage.isPruneDue);
  await stage.prune();
  t.notOk(stage.isPruneDue);
  t.equal(await runStaged(stage, 'cat edited deleted old/b; ls new; echo job >>edited'), 'host\nhost\nhost\nb\n');
  await stage.apply(undefined, allowAllPaths);
  t.equal(runOnHost('cat edited'), 'host\njob\n');
  t.notOk(existsSync(join(workspace, 'new/a')));
});

t.test('discard restores one file of a deleted directory, and the other deletions remain staged', async (t) => {
  const jobScript = 'rm -r d e; touch e new';
  const { stage, listChanges } = await prepareStage(t, 'mkdir -p d/sub e; touch d/a d/b d/sub/c e/x', jobScript);
  t.strictSame(formatChanges(await stage.discard(['d/a', 'new'])), ['deleted d/a', 'added new']);
  t.equal(await runStaged(stage, 'find d'), 'd\nd/a\n');
  t.match(await captureRejection(stage.discard(['e/x'])), { code: 'INVALID_REQUEST', message: 'Discard e instead' });
  t.strictSame(await listChanges(), ['deleted d/b', 'deleted d/sub/c', 'added e', 'deleted e/x']);
  t.equal((await stage.discard()).length, 4);
  t.strictSame(readdirSync(join(stage.directory, 'upper')), []);
});

t.test('StageStore.open loads a stage until remove deletes it', async (t) => {
  const jobScript = 'head -c 100000 /dev/urandom >a; ln a b; mkdir -m 0 inaccessible';
  const { storeDirectory, workspace, stages } = await prepareStage(t, 'chmod 750 .', jobScript);
  const reopenedStore = await StageStore.open(storeDirectory);
  const [stage] = reopenedStore.list();
  t.has(stage, { id: 'one', workspace, meta: { owner: 'test' } });
  t.equal(statSync(join(stage.directory, 'upper')).mode & 0o777, 0o750);
  t.strictSame(formatChanges(await stage.listChanges()), ['added a', 'added b', 'added inaccessible']);
  t.equal(Math.floor((await stage.getDiskUsage()) / 100000), 1, 'hard links count once');
  for (const id of ['one', '../two']) {
    t.has(await captureRejection(stages.create(id, { workspace, meta: null })), { code: 'INVALID_REQUEST' });
  }
  await stage.remove();
  t.strictSame([reopenedStore.get('one'), readdirSync(storeDirectory)], [undefined, []]);
  t.has(await captureRejection(stage.listChanges()), { code: 'NOT_FOUND' });
});

t.test('StageStore.open reports a stage with a newer format version, and does not modify it', async (t) => {
  const { storeDirectory, stage } = await prepareStage(t, '', 'touch a');
  writeFileSync(join(stage.directory, 'stage.jsonl'), '{"version":2}\n');
  appendFileSync(join(storeDirectory, 'unrelated-file'), '');
  const stages = await StageStore.open(storeDirectory);
  t.match(stages.loadErrors, [{ id: 'one', cause: 'format version 2' }]);
  t.strictSame([stages.list(), readdirSync(join(stage.directory, 'upper'))], [[], ['a']]);
});

t.test('changes rejects directories nested beyond PATH_MAX with TOO_LARGE, and discard removes them', async (t) => {
  const { stage, listChanges } = await prepareStage(t, '', `mkdir -p ${`${'n'.repeat(200)}/`.repeat(45)}`);
  t.has(await captureRejection(stage.listChanges()), { code: 'TOO_LARGE' });
  t.equal(await stage.getDiskUsage(), Infinity);
  await stage.discard();
  t.strictSame([await listChanges(), await stage.getDiskUsage()], [[], 0]);
});

t.test('changes lists a file renamed over one with equal size and mtime, even after a host edit', async (t) => {
  const { listChanges, runOnHost } = await prepareStage(t, 'echo 1 >a; echo 2 >b; touch -d @1000 a b', 'mv a b');
  runOnHost('echo host >b');
  t.strictSame(await listChanges(), ['deleted a', 'modified b']);
});

t.test('changes rejects with NOT_FOUND while the workspace is missing, and discard still succeeds', async (t) => {
  const { stage, listChanges, rootDirectory } = await prepareStage(t, '', 'touch a');
  runBash(rootDirectory, 'mv workspace moved');
  t.match(await captureRejection(stage.listChanges()), { code: 'NOT_FOUND', message: 'does not exist' });
  runBash(rootDirectory, 'mv moved workspace');
  t.strictSame(await listChanges(), ['added a']);
  runBash(rootDirectory, 'mv workspace moved');
  await stage.discard();
  t.strictSame(await listChanges(), []);
  runBash(rootDirectory, 'mv moved workspace');
  t.strictSame([await listChanges(), await stage.getDiskUsage()], [[], 0]);
});
