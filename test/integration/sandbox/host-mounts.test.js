import { join } from 'node:path';
import t from 'tap';

await t.spawn(
  'unshare',
  ['-rm', process.execPath, join(import.meta.dirname, 'host-mounts-inside.js')],
  { timeout: 0 },
  'run applies the file rules to host mounts inside a workspace',
);
