import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import t from 'tap';
import { createTempDirectory } from '../../support/overlay.js';

for (const directoryName of ['workspace', 'stages']) {
  t.test(`apply loses no data and leaves no temporary file on ENOSPC in the ${directoryName} directory`, async (t) => {
    const scriptPath = join(import.meta.dirname, 'small-disk.js');
    const args = ['-rm', process.execPath, scriptPath, createTempDirectory(t), directoryName];
    const { initialState, failures, appliedState, discardedState, listing } = JSON.parse(execFileSync('unshare', args));
    t.strictSame(initialState.changes, ['modified a', 'deleted b', 'added c']);
    t.ok(failures.length >= 2);
    const message = 'Nothing was applied, and the changes are still staged: the disk is full (ENOSPC).';
    for (const failure of failures) t.strictSame(failure, { code: 'TOO_LARGE', message, ...initialState });
    t.strictSame([appliedState.changes, listing], [[], 'a\nc\n']);
    t.strictSame(discardedState, appliedState, 'discard succeeds on a full disk');
  });
}
