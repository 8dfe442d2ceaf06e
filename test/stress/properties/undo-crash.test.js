// The daemon gets SIGKILL during a job and during its undo. The seed determines the operations and the trigger of each
// kill, but not the kernel's scheduling.
import { globSync, watch } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import * as fc from 'fast-check';
import t from 'tap';
import { waitUntil } from '../../support/daemon.js';
import {
  assertSameTree,
  createJobRequest,
  generateJob,
  populateWorkspace,
  randomTree,
  snapshotHost,
} from '../../support/random-trees.js';
import { adoptOrphans, listDescendants } from '../faults/process-tree.js';
import { checkProperty, testEachStateLocation } from './undo-harness.js';

const fractionArbitrary = fc.nat(99).map((percentage) => percentage / 100);
const crashArbitrary = fc.record({
  tree: randomTree,
  job: generateJob(30, 60),
  jobFraction: fractionArbitrary,
  undoFraction: fractionArbitrary,
  /** Whether `undoFraction` is a fraction of the undo's inotify events, or of its duration. */
  usesEventCount: fc.boolean(),
});

adoptOrphans();

async function killAndRestart(daemon) {
  await daemon.stop('SIGKILL');
  await waitUntil(() => listDescendants().length === 0, "the daemon's descendants to exit");
  await daemon.start();
}

/** Kills the daemon when the job has completed `jobFraction` of its operations. Returns the job's output until then. */
async function crashDuringJob(daemon, workspace, job, jobFraction) {
  const pendingCall = daemon.run({ workspace, ...createJobRequest(job), stream: true });
  const { socket, notifications } = daemon.client;
  const getOutput = () =>
    notifications.flatMap(({ params }) => (params.id === pendingCall.id && params.data) || []).join('');
  const { promise: progressPromise, resolve } = Promise.withResolvers();
  socket.on('data', () => getOutput().split('\n').length > 1 + jobFraction * job.operations.length && resolve());
  await Promise.race([progressPromise, pendingCall]);
  await killAndRestart(daemon);
  return getOutput();
}

/** Calls workspace.undo, and `onEvent` with the number of inotify events in the workspace's root directory so far. */
async function undoWithWatcher(daemon, params, onEvent) {
  let eventCount = 0;
  const watcher = watch(params.workspace, () => onEvent(++eventCount));
  try {
    return await daemon.call('workspace.undo', params);
  } finally {
    watcher.close();
  }
}

async function checkCrashes(daemon, { tree, job, jobFraction, undoFraction, usesEventCount }, log) {
  const workspace = populateWorkspace(daemon, tree);
  const initialSnapshot = snapshotHost(workspace);
  log.push(await crashDuringJob(daemon, workspace, job, jobFraction));
  const changedSnapshot = snapshotHost(workspace);
  const listEntries = async () => (await daemon.call('workspace.history', { workspace })).entries;
  if ((await listEntries()).length === 0)
    return assertSameTree(changedSnapshot, initialSnapshot, 'with no history entry');

  // This undo also measures the duration and the event count, of which the next one completes `undoFraction`.
  let totalEventCount = 0;
  const startTime = performance.now();
  const { runId } = await undoWithWatcher(daemon, { workspace }, (eventCount) => (totalEventCount = eventCount));
  const durationMs = performance.now() - startTime;
  assertSameTree(snapshotHost(workspace), initialSnapshot, 'after the undo of the interrupted job');
  if (runId === null) return;
  const { runId: redoRunId } = await daemon.call('workspace.undo', { workspace, runId });
  assertSameTree(snapshotHost(workspace), changedSnapshot, 'after the undo of the undo');

  const { promise: progressPromise, resolve } = Promise.withResolvers();
  const pendingCall = undoWithWatcher(daemon, { workspace, runId: redoRunId }, (eventCount) => {
    if (eventCount > undoFraction * totalEventCount) resolve();
  });
  await Promise.race([pendingCall, usesEventCount ? progressPromise : sleep(undoFraction * durationMs)]);
  await killAndRestart(daemon);

  // A snapshot lists every entry, so a temporary file in the workspace is a difference.
  const [latestEntry] = await listEntries();
  const isCommitted = latestEntry.runId !== redoRunId;
  log.push(`the interrupted undo is ${isCommitted ? 'in' : 'not in'} the history`);
  assertSameTree(
    snapshotHost(workspace),
    isCommitted ? initialSnapshot : changedSnapshot,
    'after the interrupted undo',
  );
  await daemon.call('workspace.undo', { workspace, runId: latestEntry.runId });
  assertSameTree(snapshotHost(workspace), isCommitted ? changedSnapshot : initialSnapshot, 'after the next undo');
  const listTemporaryFiles = () =>
    globSync('{.,history}/**/{.cordon-*,*.new,*.tmp}', { cwd: daemon.env.CORDON_STATE_DIR });
  await waitUntil(
    () => listTemporaryFiles().length === 0,
    () => `the removal of ${listTemporaryFiles()}`,
  );
}

testEachStateLocation(t, (t, { daemon, testEachBackend }) => {
  testEachBackend('after SIGKILL, an interrupted job can be undone and an interrupted undo is atomic', (t) =>
    checkProperty(t, 1, crashArbitrary, (value, log) => checkCrashes(daemon, value, log)),
  );
});
