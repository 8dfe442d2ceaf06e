import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import {
  allowAllPaths,
  runBash,
  formatChanges,
  runWithoutOverlay,
  mountOverlay,
  prepareStage,
  snapshotTree,
  runStaged,
} from '../../support/overlay.js';
import { generateOperations, createRandom, INITIAL_FILES_SCRIPT } from '../../support/random-file-operations.js';

t.setTimeout(240_000);

const SEED_COUNT = Number(process.env.CORDON_TEST_SEEDS ?? 5);
const ROUND_COUNT = 4;

async function prepareStageAndCopy(t) {
  const fixture = await prepareStage(t, INITIAL_FILES_SCRIPT);
  const liveCopy = join(fixture.rootDirectory, 'live');
  mkdirSync(liveCopy);
  runBash(liveCopy, INITIAL_FILES_SCRIPT);
  return { ...fixture, liveCopy };
}

const pickPaths = (random, changes) => changes.filter(() => random.generateInteger(3) === 0).map(({ path }) => path);

for (let seed = 0; seed < SEED_COUNT; seed++) {
  t.test(`Stage.apply, full or partial, produces the same tree as live writes (seed ${seed})`, async (t) => {
    const random = createRandom(seed);
    const { stage, workspace, liveCopy } = await prepareStageAndCopy(t);
    let sandbox = mountOverlay(stage);
    try {
      for (let round = 1; round <= ROUND_COUNT; round++) {
        const script = generateOperations(random, 20);
        const initialTree = snapshotTree(workspace);
        await sandbox.run(script);
        runWithoutOverlay(liveCopy, script);
        t.strictSame(snapshotTree(workspace), initialTree, 'the host tree is unchanged until apply');

        for (let partialApplyCount = random.generateInteger(3); partialApplyCount > 0; partialApplyCount--) {
          await stage.apply(pickPaths(random, await stage.listChanges()), allowAllPaths);
        }
        if (random.generateInteger(3) === 0) {
          const changes = await stage.listChanges();
          await sandbox.unmount();
          await stage.prune();
          t.strictSame(await stage.listChanges(), changes, 'prune preserves every change');
          sandbox = mountOverlay(stage);
        }
        if (round < ROUND_COUNT && random.generateInteger(3) === 0) continue;
        const changes = await stage.listChanges();
        t.strictSame(await stage.apply(undefined, allowAllPaths), { applied: changes, withheld: [] });
        t.strictSame(snapshotTree(workspace), snapshotTree(liveCopy));
        t.strictSame(await stage.listChanges(), []);
      }
    } finally {
      await sandbox.unmount();
    }
  });

  t.test(`Stage.apply after a partial discard produces the overlay's tree (seed ${seed})`, async (t) => {
    const random = createRandom(seed + 1e6);
    const { stage, workspace, runOnHost } = await prepareStageAndCopy(t);
    await runStaged(stage, `set +e\n${generateOperations(random, 30)}`);
    const initialTree = snapshotTree(workspace);
    const changes = await stage.listChanges();
    const isReplaced = (path) =>
      changes.some((change) => change.kind === 'added' && path.startsWith(`${change.path}/`));
    const paths = pickPaths(random, changes).filter((path) => !isReplaced(path));
    await stage.discard(paths);
    t.strictSame(snapshotTree(workspace), initialTree);
    t.strictSame(formatChanges((await stage.listChanges()).filter(({ path }) => paths.includes(path))), []);

    const listScript = `{ find . -printf '%y %m %P %l\\n'; find . -type f -exec cksum {} +; } | sort | cat -v`;
    const expected = await runStaged(stage, listScript);
    await stage.apply(undefined, allowAllPaths);
    t.equal(runOnHost(listScript), expected);
  });
}
