// Runs with a small private file system at argv[2], which contains the workspace, the state directory or both.
import { match } from 'node:assert/strict';
import { mkdtempSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import * as fc from 'fast-check';
import t from 'tap';
import { startDaemon } from '../../support/daemon.js';
import {
  assertSameTree,
  createJobRequest,
  generateJob,
  populateWorkspace,
  randomTree,
  snapshotHost,
} from '../../support/random-trees.js';
import { ROUND_MULTIPLIER } from '../../support/seeded.js';
import { fillFileSystem } from '../faults/small-file-system.js';
import { checkProperty } from './undo-harness.js';

const [mountPoint] = process.argv.slice(2);
const fullDiskArbitrary = fc.record({
  tree: randomTree,
  job: generateJob(10, 25),
  blockIncrement: fc.integer({ min: 1, max: 4 }),
});

/** Retries the undo with more free blocks until it succeeds, so that different writes are the first to get ENOSPC. */
async function checkFullDisk(daemon, workspace, { tree, job, blockIncrement }, log) {
  populateWorkspace(daemon, tree, workspace);
  // The job rewrites these two files, so that both the undo and its history entry need free blocks.
  daemon.runOnHost(workspace, 'seq 10000 | tee large1 >large2');
  const initialSnapshot = snapshotHost(workspace);
  const request = createJobRequest(job);
  const { runId, stdout } = await daemon.run({
    workspace,
    ...request,
    argv: ['sh', '-ec', 'seq 5000 | tee large1 >large2; exec "$@"', 'sh', ...request.argv],
  });
  log.push(stdout);
  const changedSnapshot = snapshotHost(workspace);

  let result;
  for (let freeBlocks = 0; !result; freeBlocks += blockIncrement + freeBlocks) {
    const paddingFile = fillFileSystem(mountPoint, freeBlocks);
    try {
      result = await daemon.call('workspace.undo', { workspace, runId });
      log.push(`${freeBlocks} free blocks: ok`);
    } catch (error) {
      log.push(`${freeBlocks} free blocks: ${error.code} ${error.message}`);
      match(error.message, /ENOSPC|full/);
    } finally {
      rmSync(paddingFile);
    }
    assertSameTree(
      snapshotHost(workspace),
      result ? initialSnapshot : changedSnapshot,
      `with ${freeBlocks} free blocks`,
    );
  }
  match(log[1], /ENOSPC|full/, 'the undo must fail with 0 free blocks');
  await daemon.call('workspace.undo', { workspace, runId: result.runId });
  assertSameTree(snapshotHost(workspace), changedSnapshot, 'after the undo of the undo');
}

t.setTimeout(Math.max(ROUND_MULTIPLIER, 1) * 600_000);
for (const [name, containsWorkspace, containsState] of [
  ['the workspace', true, false],
  ['the state directory', false, true],
  ['both', true, true],
]) {
  t.test(`workspace.undo loses nothing when the file system of ${name} is full`, async (t) => {
    const createDirectory = () => mkdtempSync(join(mountPoint, 'directory-'));
    const daemon = await startDaemon(t, { env: containsState ? { CORDON_STATE_DIR: createDirectory() } : {} });
    await checkProperty(t, 1, fullDiskArbitrary, (value, log) =>
      checkFullDisk(daemon, containsWorkspace ? createDirectory() : daemon.createWorkspace(), value, log),
    );
  });
}
