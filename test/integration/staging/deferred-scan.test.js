// In a large workspace, most of the baseline is recorded after the stage has opened.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { Baseline } from '../../../src/workspace/staging/baseline.ts';
import { getStageLayout } from '../../../src/workspace/staging/layout.ts';
import { getCutoffTime, readClocks } from '../../../src/workspace/staging/scan-clock.ts';
import { StageStore } from '../../../src/workspace/staging/stages.ts';
import { allowAllPaths, captureRejection, formatChanges, prepareStage, runStaged } from '../../support/overlay.js';

/** The root's entries exhaust the partial scan, so every subdirectory is deferred. */
const SETUP_SCRIPT = `touch padding-{1..600}; mkdir -p a/{b/c,other/c,unchanged}
  for path in a/{b,b/c,other,other/c,unchanged}/file; do echo $path >$path; done`;

/** Runs both scripts, and then reopens the stage as after a crash that preceded the deferred scan. */
async function prepareInterruptedScan(t, jobScript, hostScript, setupScript = ':') {
  const fixture = await prepareStage(t, `${SETUP_SCRIPT}; ${setupScript}`);
  const layout = getStageLayout(fixture.stage.directory);
  const partialBaseline = readFileSync(layout.baseline);
  await fixture.stage.listChanges();
  writeFileSync(layout.baseline, partialBaseline);
  writeFileSync(layout.scanMarker, '');
  t.ok((await Baseline.load(layout.baseline)).isPartial);
  await runStaged(fixture.stage, jobScript);
  fixture.runOnHost(hostScript);
  return { ...fixture, layout, stage: (await StageStore.open(fixture.storeDirectory)).get('one') };
}

const getConflicts = async (stage) =>
  (await captureRejection(stage.apply(undefined, allowAllPaths)))?.details.conflicts;

for (const [name, jobScript, hostScript, expectedConflicts] of [
  ['an edit', 'echo job >a/b/file', 'echo host >a/b/file', ['a/b/file']],
  [
    'an edit with the same size and mtime',
    'echo job >a/b/file',
    'cp -p a/b/file old; echo A/B/FILE >a/b/file; touch -r old a/b/file',
    ['a/b/file'],
  ],
  ['an edit of a deleted file', 'rm a/b/file', 'echo host >a/b/file', ['a/b/file']],
  ['a creation', 'echo job >a/b/new', 'echo host >a/b/new', ['a/b/new']],
  ['a creation in a deleted directory', 'rm -r a/b/c', 'touch a/b/c/new', ['a/b/c', 'a/b/c/new']],
  ['a deletion', 'echo job >a/b/file', 'rm a/b/file', ['a/b/file']],
  ['a deleted directory', 'echo job >a/b/c/file', 'rm -r a/b/c', ['a/b/c', 'a/b/c/file']],
  ['a renamed file', 'echo job >a/b/file', 'mv a/other/file a/b/file', ['a/b/file']],
  ['a renamed ancestor', 'echo job >a/b/c/file', 'mv a/b a/old; mv a/other a/b', ['a/b/c/file']],
  ['a renamed top-level ancestor', 'echo job >a/b/c/file', 'mv a old; mv copy a', ['a/b/c/file']],
  ["a directory's mode", 'echo job >a/b/c/file', 'chmod 700 a/b', ['a/b']],
]) {
  t.test(`apply detects ${name} on the host before the deferred scan, also after a prune`, async (t) => {
    const { stage } = await prepareInterruptedScan(t, jobScript, hostScript, 'cp -r a copy');
    t.strictSame(await getConflicts(stage), expectedConflicts);
    await stage.prune();
    t.strictSame(await getConflicts(stage), expectedConflicts);
  });
}

t.test('host changes to other paths before the deferred scan are not conflicts', async (t) => {
  const { stage, layout, runOnHost } = await prepareInterruptedScan(
    t,
    'echo job | tee a/b/file a/b/c/new new; rm -r a/unchanged',
    'touch a/b/added added; echo host >a/b/c/file; rm a/other/file',
  );
  const { applied } = await stage.apply(undefined, allowAllPaths);
  t.strictSame(formatChanges(applied), [
    'added a/b/c/new',
    'modified a/b/file',
    'deleted a/unchanged/file',
    'added new',
  ]);
  t.equal(runOnHost('cat a/b/file a/b/c/file'), 'job\nhost\n');
  t.notOk((await Baseline.load(layout.baseline)).isPartial);
});

t.test('prune clears the `uncertain` flag of paths without a staged change', async (t) => {
  const { stage } = await prepareInterruptedScan(t, ':', 'rm a/b/file');
  await stage.listChanges();
  t.ok(await stage.isStale());
  await stage.prune();
  t.notOk(await stage.isStale());
  await runStaged(stage, 'echo job >a/b/file');
  t.equal(await getConflicts(stage), undefined);
});

t.test('the deferred scan records the digest of a git index', async (t) => {
  const { stage, runOnHost } = await prepareInterruptedScan(t, 'git add a', ':', 'git init -q; git add padding-1');
  await stage.listChanges();
  runOnHost('touch -d 2001-01-01 padding-1; git status');
  t.equal(await getConflicts(stage), undefined);
});

t.test('isStale does not wait for the deferred scan', async (t) => {
  const { stage, runOnHost } = await prepareStage(t, SETUP_SCRIPT);
  runOnHost('touch added');
  t.notOk(await stage.isStale());
  await stage.listChanges();
  t.ok(await stage.isStale());
});

t.test('a fork that is created during the deferred scan has the complete baseline', async (t) => {
  const { stages, stage } = await prepareStage(t, SETUP_SCRIPT);
  const fork = await stages.fork('two', stage, null);
  t.notOk((await Baseline.load(join(fork.directory, 'baseline.jsonl'))).isPartial);
});

t.test('getCutoffTime follows a wall clock that was set back, but not one that was set forward', async (t) => {
  const { wallTime, monotonicTime } = readClocks();
  t.ok(getCutoffTime({ wallTime: wallTime + 3_600_000, monotonicTime }) <= wallTime + 60_000);
  t.equal(getCutoffTime({ wallTime: wallTime - 3_600_000, monotonicTime }), wallTime - 3_600_000);
});
