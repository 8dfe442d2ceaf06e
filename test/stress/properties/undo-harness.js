// Shared by the property tests of undo and rollback.
import { notEqual } from 'node:assert/strict';
import { mkdtempSync, statSync } from 'node:fs';
import { execFileSync } from 'node:child_process';
import { crc32 } from 'node:zlib';
import * as fc from 'fast-check';
import { startSuite } from '../../conformance/suite.js';
import { getRunParameters, ROUND_MULTIPLIER, SEED } from '../../support/seeded.js';

const MAX_SHRINK_MS = 20_000;

/** Calls `defineTests` once for each location of the state directory, with a daemon that uses that location. */
export function testEachStateLocation(t, defineTests) {
  t.setTimeout(Math.max(ROUND_MULTIPLIER, 1) * 600_000);
  t.test("state on the workspace's file system", { timeout: 0 }, async (t) => defineTests(t, await startSuite(t)));
  t.test('state on another file system', { timeout: 0 }, async (t) => {
    const stateDirectory = mkdtempSync('/dev/shm/cordon-');
    t.teardown(() => execFileSync('sh', ['-c', 'chmod -R u+rwX "$0" && rm -rf "$0"', stateDirectory]));
    const suite = await startSuite(t, { env: { CORDON_STATE_DIR: stateDirectory } });
    notEqual(statSync(stateDirectory).dev, statSync(suite.daemon.directory).dev, 'TMPDIR must not be in /dev/shm');
    return defineTests(t, suite);
  });
}

/**
 * Checks `predicate(value, log)` for `caseCount` values of `arbitrary`. Each test gets different values. A failure
 * reports the minimized value, and the lines that `predicate` appended to `log` for it.
 */
export async function checkProperty(t, caseCount, arbitrary, predicate) {
  t.setTimeout(0);
  const parameters = { ...getRunParameters(caseCount), seed: crc32(`${SEED} ${t.parent.name} ${t.name}`) };
  let failure;
  let shrinkDeadline = Infinity;
  const property = fc.property(fc.noBias(arbitrary), async (value) => {
    if (Date.now() > shrinkDeadline) return;
    const log = [];
    try {
      await predicate(value, log);
    } catch (error) {
      shrinkDeadline = Math.min(shrinkDeadline, Date.now() + MAX_SHRINK_MS);
      failure = { cause: error.message, log: log.join('\n'), counterexample: JSON.stringify(value) };
      throw error;
    }
  });
  await fc.assert(property, parameters).then(
    () => t.pass(`${parameters.numRuns} cases`),
    ({ message }) => t.fail('the property fails', failure ?? { cause: message }),
  );
}
