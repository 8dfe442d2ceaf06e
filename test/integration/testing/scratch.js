import { mkdtempSync, realpathSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

/** Creates an empty directory that is removed when `t` ends. */
export function createTempDirectory(t) {
  const directory = realpathSync(mkdtempSync(join(tmpdir(), 'cordon-scratch-')));
  t.teardown(() => rmSync(directory, { recursive: true }));
  return directory;
}
