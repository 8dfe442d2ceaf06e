// Usage: node small-disk.js TEMP_DIRECTORY DIRECTORY_NAME, in a new mount namespace.
// Mounts a 1 MB tmpfs at DIRECTORY_NAME (`workspace` or `stages`), retries apply with increasing free space, and prints
// the results as JSON.
import { mkdirSync, rmSync, statSync, truncateSync } from 'node:fs';
import { join } from 'node:path';
import { allowAllPaths, runBash, prepareStage, captureRejection, snapshotTree } from '../../support/overlay.js';

const [tempDirectory, directoryName] = process.argv.slice(2);
const fillerPath = join(tempDirectory, 'disk/filler');
const fillDisk = () => runBash(tempDirectory, 'cat /dev/zero >>disk/filler 2>/dev/null || true');
mkdirSync(join(tempDirectory, 'disk'));
runBash(
  tempDirectory,
  `mount -t tmpfs -o size=1m tmpfs disk; mkdir disk/${directoryName}; ln -s disk/${directoryName} .`,
);

const { stage, workspace, listChanges } = await prepareStage(undefined, 'echo 1 | tee a >b', undefined, tempDirectory);
// Writes directly to the upper directory: older kernels reject tmpfs as the upper layer of an unprivileged overlay.
runBash(join(stage.directory, 'upper'), 'seq 2000 | tee a >c; mknod b c 0 0');
const captureState = async () => ({ files: snapshotTree(workspace), changes: await listChanges() });
const initialState = await captureState();

const failures = [];
for (fillDisk(); ; truncateSync(fillerPath, statSync(fillerPath).size - 4096)) {
  const refusal = await captureRejection(stage.apply(undefined, allowAllPaths));
  if (!refusal) break;
  failures.push({ code: refusal.code, message: refusal.message, ...(await captureState()) });
}
const appliedState = await captureState();

runBash(join(stage.directory, 'upper'), 'truncate -s 5 a');
fillDisk();
await stage.discard();
rmSync(fillerPath);
const [discardedState, listing] = [await captureState(), runBash(workspace, 'ls -A')];
console.log(JSON.stringify({ initialState, failures, appliedState, discardedState, listing }));
