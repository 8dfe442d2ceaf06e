import { existsSync, readFileSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import * as fc from 'fast-check';
import t from 'tap';
import { resolveUserPolicy, explainAccess } from '../../../src/apps/profile/index.ts';
import { startDaemon, writeFiles } from '../../support/daemon.js';

const daemon = await startDaemon(t);
Object.assign(process.env, daemon.env);

const FILE_NAMES = ['a.txt', 'b.db', '.env', '.envrc', 'src/c.txt', 'src/d.db', 'src/gen/e.txt', 'node_modules/p/.env'];
const FILE_PATHS = ['ws', 'out'].flatMap((rootName) => FILE_NAMES.map((name) => `${rootName}/${name}`));
const SYMLINK_TARGETS = {
  'ws/to-out': '../out',
  'ws/to-db': 'src/d.db',
  'ws/external.db': '../out/a.txt',
  'out/to-src': '../ws/src',
  alias: 'out',
};
const PATHS_VIA_LINKS = [
  'ws/to-out/a.txt',
  'ws/to-out/src/d.db',
  'ws/to-db',
  'ws/external.db',
  'out/to-src/c.txt',
  'alias/a.txt',
];
const PARENT_PATHS = ['ws', 'ws/src', 'ws/src/gen', 'ws/node_modules/p', 'out', 'out/src', 'ws/to-out', 'alias', '.'];
const ABSENT_PATHS = PARENT_PATHS.flatMap((directory, index) => [
  `${directory}/new${index}.txt`,
  `${directory}/new${index}.db`,
]).concat('ws/src/.envrc', 'ws/src/.env');

const createSubsetArbitrary = (values, maxLength) => fc.uniqueArray(values, { maxLength });
const grantArbitrary = fc.constantFrom(
  '$WORKSPACE',
  'src',
  'src/gen',
  'a.txt',
  '@/out',
  '@/out/src',
  '@/out/b.db',
  '@/alias',
  '@',
);
const globArbitrary = fc.constantFrom(
  ...['*.db', '*.txt', 'src', 'gen/', 'src/*', 'src/**', '**/gen/*.txt', './a.txt', '.env', '.envrc', '[ab].*', 'new*'],
  ...['to-db', 'to-out', '@/out/src', '@/out/*.db', '@/out/**/*.txt', '@/alias/*.txt', '@/alias/b.db'],
);
const patternArbitrary = fc.tuple(fc.constantFrom('', '', '', '!'), globArbitrary).map((parts) => parts.join(''));
const policyArbitrary = fc.record({
  extends: fc.constantFrom('sealed', 'read-only', 'workspace'),
  filesystem: fc.record({
    read: createSubsetArbitrary(grantArbitrary, 2),
    write: createSubsetArbitrary(grantArbitrary, 2),
    hide: createSubsetArbitrary(patternArbitrary, 3),
    protect: createSubsetArbitrary(patternArbitrary, 3),
  }),
});

/** Returns the `paths` whose host content a job can read, and those whose host content it can change. */
async function measureAccess(root, policy, paths) {
  const script = `for path in "$@"; do read -r line <"$path" && [ "$line" = _authToken=host ] && echo "$path"; done
    for path in "$@"; do echo "+$path" >>"$path"; done`;
  const argv = ['sh', '-c', script, 'sh', ...paths];
  const { stdout } = await daemon.run({ workspace: join(root, 'ws'), policy, argv });
  const wasWritten = (path) => existsSync(path) && readFileSync(path, 'utf8').includes(`+${path}\n`);
  return { read: stdout.split('\n').filter(Boolean), write: paths.filter(wasWritten) };
}

t.test('explainAccess predicts the reads and writes of a job, for random policies', async (t) => {
  let [policyCount, allowedAccessCount] = [0, 0];
  const assertAgreement = async (template) => {
    const root = writeFiles(
      daemon.createWorkspace(),
      Object.fromEntries(FILE_PATHS.map((name) => [name, '_authToken=host\n'])),
    );
    for (const [name, target] of Object.entries(SYMLINK_TARGETS)) symlinkSync(target, join(root, name));
    const policy = JSON.parse(JSON.stringify(template).replaceAll('@', root));
    using resolvedPolicy = await resolveUserPolicy(policy, join(root, 'ws')).catch((error) => {
      fc.pre(error.code !== 'FORBIDDEN');
      throw error;
    });
    const [existingPaths, absentPaths] = [[...FILE_PATHS, ...PATHS_VIA_LINKS], ABSENT_PATHS].map((names) =>
      names.map((name) => join(root, name)),
    );
    const filterAllowedPaths = (operation, paths) =>
      paths.filter((path) => explainAccess(resolvedPolicy, operation, path).allowed);
    const predictedAccess = {
      read: filterAllowedPaths('read', existingPaths),
      write: filterAllowedPaths('write', [...existingPaths, ...absentPaths]),
    };
    const actualAccess = await measureAccess(root, policy, [...existingPaths, ...absentPaths]);
    for (const operation of ['read', 'write']) {
      const mismatchedPaths = [...existingPaths, ...absentPaths].filter(
        (path) => predictedAccess[operation].includes(path) !== actualAccess[operation].includes(path),
      );
      if (mismatchedPaths.length > 0)
        throw new Error(
          mismatchedPaths
            .map(
              (path) =>
                `explainAccess disagrees with the job's ${operation} of ${path}: ${JSON.stringify(explainAccess(resolvedPolicy, operation, path))}`,
            )
            .join('\n'),
        );
    }
    policyCount++;
    allowedAccessCount += actualAccess.read.length + actualAccess.write.length;
  };
  const numRuns = Number(process.env.CORDON_TEST_SEEDS ?? 25);
  await fc.assert(fc.asyncProperty(policyArbitrary, assertAgreement), { seed: 1, numRuns, includeErrorInReport: true });
  t.equal(policyCount, numRuns);
  t.ok(allowedAccessCount > numRuns, 'the jobs performed reads and writes');
});
