import { spawnSync } from 'node:child_process';
import { mkdirSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import t from 'tap';
import { StageStore } from '../../../src/workspace/staging/stages.ts';
import { TIMEOUT_SCALE } from '../../support/daemon.js';
import { allowAllPaths, formatChanges, prepareStage } from '../../support/overlay.js';
import { runBash, snapshotTree, createTempDirectory } from '../../support/overlay.js';

t.setTimeout(240_000 * TIMEOUT_SCALE);

const SETUP_SCRIPT = 'mkdir removed mode; echo 1 | tee edited >removed/a';
const JOB_SCRIPT = 'echo 2 >edited; rm -r removed; chmod 700 mode; mkdir added; echo 2 >added/a; chmod 0 added/a';
const EXPECTED_CHANGES = ['added added/a', 'modified edited', 'modified mode', 'deleted removed/a'];

/** For each step of `method`, interrupts it at that step on a new stage, and calls `checkResult`. */
async function forEachCrashStep(
  t,
  { method, script = '', setupScript = SETUP_SCRIPT, jobScript = JOB_SCRIPT, setUpStage, createFixture = prepareStage },
  checkResult,
) {
  const tempDirectory = createTempDirectory(t);
  for (let step = 1; ; step++) {
    const fixture = await createFixture(t, setupScript, jobScript, join(tempDirectory, String(step)));
    await setUpStage?.(fixture.stage);
    const initialTree = snapshotTree(fixture.workspace);
    const args = [join(import.meta.dirname, 'interrupted.js'), fixture.storeDirectory, method, step, script];
    const child = spawnSync(process.execPath, args, { encoding: 'utf8', stdio: ['ignore', 'pipe', 'inherit'] });
    const { outcome, wasInterrupted = true } = child.signal === 'SIGKILL' ? {} : JSON.parse(child.stdout);
    if (!wasInterrupted) return t.equal(outcome, 'done');
    const reopenStage = async () => {
      const stages = await StageStore.open(fixture.storeDirectory);
      t.strictSame(stages.loadErrors, []);
      return stages.get('one');
    };
    await checkResult({ ...fixture, initialTree, outcome, reopenStage });
  }
}

t.test('StageStore.open completes or rolls back an apply that was killed at any step', async (t) => {
  const controlFixture = await prepareStage(t, SETUP_SCRIPT, JOB_SCRIPT);
  await controlFixture.stage.apply(undefined, allowAllPaths);
  const appliedTree = snapshotTree(controlFixture.workspace);
  const completionStates = new Set();
  await forEachCrashStep(t, { method: 'apply' }, async ({ workspace, initialTree, reopenStage }) => {
    const stage = await reopenStage();
    const actualTree = snapshotTree(workspace);
    const isCompleted = isDeepStrictEqual(actualTree, appliedTree);
    completionStates.add(isCompleted);
    const expected = isCompleted ? [appliedTree, []] : [initialTree, EXPECTED_CHANGES];
    t.strictSame([actualTree, formatChanges(await stage.listChanges())], expected);
    if (isCompleted) return;
    await stage.apply(undefined, allowAllPaths);
    t.strictSame(snapshotTree(workspace), appliedTree);
  });
  t.equal(completionStates.size, 2, 'at least one apply was completed and one was rolled back');
});

/** Creates a stage with one change in the workspace and one in its external repository. */
async function prepareLinkedStage(_t, _setupScript, _jobScript, root) {
  const [workspace, repository, storeDirectory] = ['workspace', 'repository', 'stages'].map((name) => join(root, name));
  mkdirSync(root);
  runBash(
    root,
    'mkdir workspace repository; echo gitfile >workspace/.git; echo 1 | tee workspace/added >repository/ref',
  );
  const stage = await (await StageStore.open(storeDirectory)).create('one', { workspace, repository, meta: null });
  runBash(stage.directory, 'echo 22 | tee upper/added >upper.repository/ref');
  return {
    stage,
    workspace,
    storeDirectory,
    readHostFiles: () => runBash(root, 'grep -r . workspace repository | sort | xargs'),
  };
}

for (const [method, finalState] of Object.entries({ apply: '22 22: ', discardOne: '1 1: modified .git' })) {
  t.test(`${method} killed at any step is atomic across the workspace and an external repository`, async (t) => {
    const states = new Set();
    await forEachCrashStep(t, { method, createFixture: prepareLinkedStage }, async ({ reopenStage, readHostFiles }) => {
      const changes = formatChanges(await (await reopenStage()).listChanges());
      const pattern = /^repository\/ref:(\d+) workspace\/\.git:gitfile workspace\/added:(\d+)\n$/;
      states.add(`${readHostFiles().replace(pattern, '$1 $2')}: ${changes}`);
    });
    t.strictSame([...states], ['1 1: modified .git,modified added', finalState]);
  });
}

const TWO_FILE_APPLY = { method: 'apply', setupScript: 'echo 1 | tee a >b', jobScript: 'echo 2 | tee a >b' };

t.test('StageStore.open preserves a host edit made after a crash during apply', async (t) => {
  await forEachCrashStep(t, TWO_FILE_APPLY, async ({ runOnHost, reopenStage }) => {
    runOnHost('echo host >>a');
    await reopenStage();
    t.match(runOnHost('ls -A; cat a'), /^a\nb\n[12]\nhost\n$/);
  });
});

t.test('apply preserves a host edit made at any step', async (t) => {
  const outcomes = new Set();
  await forEachCrashStep(t, { ...TWO_FILE_APPLY, script: 'echo host >>b' }, async ({ runOnHost, outcome }) => {
    outcomes.add(String(outcome));
    t.equal(runOnHost('ls -A; cat a b'), outcome === 'done' ? 'a\nb\n2\n2\nhost\n' : 'a\nb\n1\n1\nhost\n');
  });
  t.strictSame([...outcomes], ['b', 'done']);
});

const VALID_CHANGES_BY_METHOD = { discardOne: [['added added', 'deleted old'], ['deleted old']], discard: [[]] };
for (const [method, validChangeLists] of Object.entries(VALID_CHANGES_BY_METHOD)) {
  t.test(`${method} killed at any step neither loses nor adds other changes`, async (t) => {
    const setUpStage = (stage) => stage.apply(['applied'], allowAllPaths);
    const options = { method, setUpStage, setupScript: 'touch old', jobScript: 'rm old; touch added applied' };
    await forEachCrashStep(t, options, async ({ reopenStage, workspace, initialTree }) => {
      const stage = await reopenStage();
      const changes = formatChanges(await stage.listChanges());
      t.ok(
        validChangeLists.some((expected) => isDeepStrictEqual(expected, changes)),
        changes.join(),
      );
      t.strictSame(snapshotTree(workspace), initialTree);
      t.notMatch(readdirSync(stage.directory).join(), /upper\./);
    });
  });
}
