import { join } from 'node:path';
import t from 'tap';
import { createTempDirectory } from '../../support/overlay.js';
import { ROUND_MULTIPLIER } from '../../support/seeded.js';
import { spawnWithSmallFileSystem } from '../faults/small-file-system.js';

t.setTimeout(Math.max(ROUND_MULTIPLIER, 1) * 600_000);
await spawnWithSmallFileSystem(t, join(import.meta.dirname, 'undo-full-disk.js'), createTempDirectory(t));
