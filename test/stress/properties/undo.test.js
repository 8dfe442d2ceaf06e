// After random jobs and file methods, undo and rollback restore contents, modes, symlinks and hard links exactly.
import { equal } from 'node:assert/strict';
import * as fc from 'fast-check';
import t from 'tap';
import {
  assertSameTree,
  callFileMethod,
  populateWorkspace,
  randomStep,
  randomTree,
  runJob,
  snapshotHost,
  snapshotSandbox,
} from '../../support/random-trees.js';
import { checkProperty, testEachStateLocation } from './undo-harness.js';

const commonFields = {
  tree: randomTree,
  policy: fc.constantFrom('workspace', 'workspace-unmasked'),
  steps: fc.array(randomStep, { minLength: 1, maxLength: 4 }),
};
const undoArbitrary = fc.record({ ...commonFields, isPersistent: fc.boolean(), selectsByRunId: fc.boolean() });
const rollbackArbitrary = fc.record({
  ...commonFields,
  /** Rollbacks to arbitrary checkpoints, each after an optional step. */
  rollbacks: fc.array(fc.record({ step: fc.option(randomStep, { freq: 2 }), index: fc.nat(99) }), { maxLength: 3 }),
});

async function openDisposableSandbox(daemon, params) {
  const { sandbox } = await daemon.call('sandbox.open', params);
  return { sandbox, [Symbol.asyncDispose]: () => daemon.call('sandbox.close', { sandbox }) };
}

/** A job runs in `jobTarget`, and a file method in `sandbox`. Returns the log of the step. */
async function runStep(daemon, step, { sandbox, snapshot, jobTarget = { sandbox } }) {
  if (step.method) return callFileMethod(daemon, sandbox, snapshot, step);
  return `job:\n${(await runJob(daemon, jobTarget, step)).stdout}`;
}

async function checkUndo(daemon, { tree, policy, steps, isPersistent, selectsByRunId }, log) {
  const workspace = populateWorkspace(daemon, tree);
  await using sandboxHandle = await openDisposableSandbox(daemon, { workspace, policy });
  const { sandbox } = sandboxHandle;
  const jobTarget = isPersistent ? { sandbox } : { workspace, policy };
  let snapshot = snapshotHost(workspace);

  /** The history entries, each with the snapshot that undoing it must restore. */
  let entries = [];
  for (const step of steps) {
    log.push(await runStep(daemon, step, { sandbox, snapshot, jobTarget }));
    const expected = snapshot;
    snapshot = snapshotHost(workspace);
    const runId = (await daemon.call('workspace.history', { workspace })).entries[0]?.runId;
    if (runId === entries.at(-1)?.runId) assertSameTree(snapshot, expected, 'after a step with no history entry');
    else entries.push({ runId, expected });
  }

  for (const [passIndex, passName] of ['undo', 'undo of the undo', 'second undo'].entries()) {
    const undoEntries = [];
    for (const [index, { runId, expected }] of entries.toReversed().entries()) {
      log.push(`${passName} ${index}`);
      const selection = selectsByRunId || passIndex > 0 ? { runId } : {};
      const result = await daemon.call('workspace.undo', { workspace, ...selection });
      equal(result.undone, runId);
      if (result.runId !== null) undoEntries.push({ runId: result.runId, expected: snapshot });
      snapshot = snapshotHost(workspace);
      assertSameTree(snapshot, expected, `after ${log.at(-1)}`);
    }
    entries = undoEntries;
  }
}

async function checkRollback(daemon, writes, { tree, policy, steps, rollbacks }, log) {
  const workspace = populateWorkspace(daemon, tree);
  const initialSnapshot = snapshotHost(workspace);
  await using sandboxHandle = await openDisposableSandbox(daemon, { workspace, policy, writes });
  const { sandbox } = sandboxHandle;
  const takeSnapshot = async () => (writes === 'live' ? snapshotHost(workspace) : snapshotSandbox(daemon, sandbox));
  const checkpoints = [];
  let snapshot;

  async function createCheckpoint() {
    snapshot = await takeSnapshot();
    log.push(`checkpoint ${checkpoints.length}`);
    checkpoints.push({ ...(await daemon.call('sandbox.checkpoint', { sandbox })), expected: snapshot });
  }
  async function restoreCheckpoint(index) {
    const { checkpoint, expected } = checkpoints[index];
    log.push(`rollback to checkpoint ${index}`);
    await daemon.call('sandbox.rollback', { sandbox, checkpoint });
    snapshot = await takeSnapshot();
    assertSameTree(snapshot, expected, `after the ${log.at(-1)}`);
  }

  await createCheckpoint();
  for (const step of steps) {
    log.push(await runStep(daemon, step, { sandbox, snapshot }));
    await createCheckpoint();
  }
  await restoreCheckpoint(0);
  await restoreCheckpoint(steps.length);
  for (const { step, index } of rollbacks) {
    if (step) log.push(await runStep(daemon, step, { sandbox, snapshot }));
    await restoreCheckpoint(index % checkpoints.length);
  }
  if (writes === 'staged') assertSameTree(snapshotHost(workspace), initialSnapshot, 'on the host');
}

testEachStateLocation(t, (t, { daemon, testEachBackend }) => {
  testEachBackend('workspace.undo restores the tree before each step, and can be undone', (t) =>
    checkProperty(t, 1, undoArbitrary, (value, log) => checkUndo(daemon, value, log)),
  );
  testEachBackend('sandbox.rollback of a live sandbox restores the tree of any checkpoint', (t) =>
    checkProperty(t, 1, rollbackArbitrary, (value, log) => checkRollback(daemon, 'live', value, log)),
  );
  t.test('bubblewrap: sandbox.rollback of a staged sandbox restores the tree of any checkpoint', (t) => {
    daemon.backend = 'bubblewrap';
    return checkProperty(t, 2, rollbackArbitrary, (value, log) => checkRollback(daemon, 'staged', value, log));
  });
});
