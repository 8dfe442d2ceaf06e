import t from 'tap';
import { startDaemon } from '../../support/daemon.js';
import { snapshotTree } from '../../support/overlay.js';
import { openSandbox } from '../../support/persistent-sandbox.js';
import { generateOperations, createRandom, INITIAL_FILES_SCRIPT } from '../../support/random-file-operations.js';

const SEED_COUNT = Number(process.env.CORDON_TEST_SEEDS ?? 6);
const ROUND_COUNT = 4;

const daemon = await startDaemon(t);

function openPopulatedSandbox(writes) {
  const workspace = daemon.createWorkspace();
  daemon.runOnHost(workspace, INITIAL_FILES_SCRIPT);
  return openSandbox(daemon, {}, { workspace, writes });
}

for (let seed = 0; seed < SEED_COUNT; seed++) {
  t.test(`sandbox.apply of random operations gives the same tree as live writes (seed ${seed})`, async (t) => {
    const random = createRandom(seed + 2e6);
    const [stagedSandbox, liveSandbox] = await Promise.all([
      openPopulatedSandbox('staged'),
      openPopulatedSandbox('live'),
    ]);
    // A running process keeps the overlay mounted from one apply to the next.
    if (seed % 3 === 1) await stagedSandbox.startProcess('sleep 600');
    for (let round = 1; round <= ROUND_COUNT; round++) {
      const script = generateOperations(random, 20);
      const initialTree = snapshotTree(stagedSandbox.workspace);
      await Promise.all([stagedSandbox.runShell(script), liveSandbox.runShell(script)]);
      t.strictSame(snapshotTree(stagedSandbox.workspace), initialTree, 'the host tree is unchanged until apply');

      const { changes } = await stagedSandbox.call('sandbox.changes');
      const paths = changes.map(({ path }) => path).filter(() => random.generateInteger(4) === 0);
      if (paths.length > 0 && paths.length < changes.length) await stagedSandbox.call('sandbox.apply', { paths });
      if (round < ROUND_COUNT && random.generateInteger(3) === 0) continue;
      if (round === ROUND_COUNT && seed % 3 === 2 && (await stagedSandbox.listChanges()).length > 0)
        await stagedSandbox.call('sandbox.close');
      t.strictSame((await stagedSandbox.call('sandbox.apply')).withheld, []);
      t.strictSame(snapshotTree(stagedSandbox.workspace), snapshotTree(liveSandbox.workspace));
    }
    await Promise.allSettled([stagedSandbox, liveSandbox].map(({ call }) => call('sandbox.close')));
  });
}
