import { join } from 'node:path';
import t from 'tap';
import { isRoot } from '../../support/daemon.js';

const scriptPath = join(import.meta.dirname, 'system-directories-inside.js');
await t.spawn(
  'unshare',
  [isRoot ? '-m' : '-rm', process.execPath, scriptPath],
  { timeout: 0 },
  'run protects system directories from later host mounts and mode changes',
);
