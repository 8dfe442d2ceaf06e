// Runs with a small private file system at argv[2], which contains the daemon's state directory.
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { waitUntil } from '../../support/daemon.js';
import { createHarness } from './harness.js';
import { fillFileSystem } from './small-file-system.js';

const [mountPoint] = process.argv.slice(2);
const { daemon, testFault } = await createHarness(t, { stateDir: join(mountPoint, 'state') });

await testFault(
  'the daemon recovers from ENOSPC with jobs in flight',
  1,
  async (t, { randomValue, attempts, waitForJobs }) => {
    // Finished jobs free space, so the disk is refilled until a job gets AUDIT_UNAVAILABLE.
    let freeBlocks = randomValue % 8;
    let paddingFile;
    await waitUntil(() => {
      paddingFile = fillFileSystem(mountPoint, freeBlocks);
      freeBlocks = Math.max(0, freeBlocks - 1);
      return attempts.some(({ detail }) => detail?.startsWith('AUDIT_UNAVAILABLE'));
    });
    // Whether or not this write succeeds, the vault must be intact afterwards.
    await daemon
      .call('secret.set', { name: 'OTHER', value: 'another' })
      .catch(({ message }) => t.match(message, /ENOSPC|full/));
    await waitForJobs(20);
    rmSync(paddingFile);
  },
);
