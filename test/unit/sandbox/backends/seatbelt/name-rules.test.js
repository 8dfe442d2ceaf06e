// Differential tests of the compiled filters against FileRules.getGuards, which the Linux backends enforce.
import assert from 'node:assert/strict';
import { mkdirSync, readFileSync, realpathSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import * as fc from 'fast-check';
import t from 'tap';
import { parse } from 'yaml';
import { createEvaluator } from './evaluate.js';
import { compileProfile, createRules, PROFILE_INPUTS, WORKSPACE } from './plans.js';

const loadFileRules = (name) =>
  parse(readFileSync(join(import.meta.dirname, `../../../../../sandbox-profiles/${name}.yaml`), 'utf8')).filesystem;
const BUILT_IN_RULES = { ...loadFileRules('read-only'), ...loadFileRules('workspace'), hideCredentials: false };
const TEMP_DIRECTORY = `${PROFILE_INPUTS.privateDirectory}/tmp`;

function compilePolicy(policy, access = 'write', extraGrants = []) {
  const rules = createRules([[policy.workspace ?? WORKSPACE, access], ...extraGrants], policy);
  for (const root of rules.guardedRoots) rules.refreshReferences(root);
  const isAllowed = createEvaluator(compileProfile(rules, PROFILE_INPUTS));
  const canWrite = (path, type) =>
    ['data', 'create', 'unlink'].some((name) => isAllowed(`file-write-${name}`, path, type));
  return {
    isAllowed,
    getExpectedAccess(path, isDirectory = false) {
      const { hide, protect } = rules.getGuards(path, isDirectory);
      // Seatbelt refuses every gitfile, so it needs no guard against a gitfile's target inside .git.
      const isGitfileTargetGuard =
        protect?.mode === 'refuse' && /\.git\/.+\/(?:objects|commondir)$/i.test(protect.path);
      return { read: !hide, write: access === 'write' && !hide && (!protect || isGitfileTargetGuard) };
    },
    getActualAccess(path, isDirectory = false) {
      const type = isDirectory ? 'DIRECTORY' : 'REGULAR-FILE';
      return { read: isAllowed('file-read-data', path, type), write: canWrite(path, type) };
    },
  };
}

function assertAccessSubset(actual, expected, message) {
  for (const access of ['read', 'write']) assert.ok(!actual[access] || expected[access], `${access} ${message}`);
}

const checkProperty = (t, numRuns, ...args) =>
  t.resolves(async () => fc.assert(fc.property(...args), { numRuns, seed: 1 }));
const generatePaths = (names, maxLength = 4) =>
  fc.array(fc.constantFrom(...names), { minLength: 1, maxLength }).map((components) => components.join('/'));

const FILE_NAMES = ['a', 'b', 'ab', 'a.db', 'b.db', '.x', 'a+(b)', '[a]', 'a\nb', '$^', 'c1', 'ss'];
const COPY_NAMES = ['.a.db.swp', '#b#', 'ab.~1~'];
const CASE_VARIANTS = ['A', 'B.DB', 'é', 'É', 'aé', 'ß', 'ſs'];
const GLOB_SEGMENTS = [
  'a',
  'b',
  '*',
  '**',
  '*.db',
  'a*',
  '?',
  'a?',
  '[ab]',
  '[!a]*',
  'c[0-9]',
  '.x',
  'a+(b)',
  '\\[a]',
  '$^',
  'ss',
];
const generatePatterns = (globs, prefixes) =>
  fc.array(
    fc
      .tuple(
        fc.constantFrom(...prefixes),
        fc.constantFrom('', '', './', '**/'),
        generatePaths(globs, 3),
        fc.constantFrom('', '', '/'),
      )
      .map((parts) => parts.join('')),
    { maxLength: 4 },
  );
const generatePolicies = (globs, prefixes) =>
  fc.record(
    Object.fromEntries(['hide', 'hideUncommitted', 'protect'].map((name) => [name, generatePatterns(globs, prefixes)])),
  );
const generateBatches = (...arbitraries) => fc.array(fc.tuple(...arbitraries), { minLength: 40, maxLength: 40 });
const generateEntries = (names) => generateBatches(generatePaths(names), fc.boolean());
const policyArbitrary = generatePolicies([...GLOB_SEGMENTS, 'é', 's*'], ['', '', '!']);

t.test('compileProfile equals getGuards for patterns without exceptions', (t) =>
  checkProperty(
    t,
    300,
    generatePolicies(GLOB_SEGMENTS, ['']),
    generateEntries([...FILE_NAMES, ...COPY_NAMES, 'A', 'B.DB']),
    (policy, entries) => {
      const { getActualAccess, getExpectedAccess } = compilePolicy(policy);
      for (const [name, isDirectory] of entries) {
        const path = join(WORKSPACE, name);
        assert.deepEqual(getActualAccess(path, isDirectory), getExpectedAccess(path, isDirectory), path);
      }
    },
  ),
);

t.test('compileProfile equals getGuards for exceptions in the root directory of a read-only workspace', (t) =>
  checkProperty(t, 300, generatePolicies(GLOB_SEGMENTS, ['', '!']), fc.boolean(), (policy, isDirectory) => {
    const { getActualAccess, getExpectedAccess } = compilePolicy(policy, 'read');
    for (const name of FILE_NAMES.filter((text) => !text.includes('\n'))) {
      const path = join(WORKSPACE, name);
      assert.deepEqual(getActualAccess(path, isDirectory), getExpectedAccess(path, isDirectory), path);
    }
  }),
);

t.test('compileProfile allows no access that getGuards denies', (t) =>
  checkProperty(
    t,
    400,
    policyArbitrary,
    fc.constantFrom('read', 'write'),
    generateEntries([...FILE_NAMES, ...COPY_NAMES, ...CASE_VARIANTS]),
    (policy, access, entries) => {
      const { getActualAccess, getExpectedAccess } = compilePolicy(policy, access);
      for (const [name, isDirectory] of entries) {
        const path = join(WORKSPACE, name);
        assertAccessSubset(getActualAccess(path, isDirectory), getExpectedAccess(path, isDirectory), path);
      }
    },
  ),
);

t.test('compileProfile allows no directory rename that moves a file from or to a guarded path', async (t) => {
  const names = ['a', 'b', 'ab', 'a.db', '.x'];
  const pathArbitrary = fc
    .tuple(fc.constantFrom(WORKSPACE, WORKSPACE, '/out', TEMP_DIRECTORY), generatePaths(names, 2))
    .map((parts) => join(...parts));
  const renamesArbitrary = generateBatches(pathArbitrary, pathArbitrary, generatePaths(names, 3));
  let guardedCount = 0;
  await checkProperty(t, 400, policyArbitrary, renamesArbitrary, (policy, cases) => {
    const { isAllowed, getActualAccess, getExpectedAccess } = compilePolicy(policy, 'write', [['/out', 'write']]);
    for (const [source, destination, name] of cases) {
      if (
        !isAllowed('file-write-unlink', source, 'DIRECTORY') ||
        !isAllowed('file-write-create', destination, 'DIRECTORY')
      )
        continue;
      const [sourcePath, destinationPath] = [join(source, name), join(destination, name)];
      assertAccessSubset(
        getActualAccess(destinationPath),
        getExpectedAccess(sourcePath),
        `${sourcePath} as ${destinationPath}`,
      );
      assertAccessSubset(
        getActualAccess(sourcePath),
        getExpectedAccess(destinationPath),
        `${destinationPath} as ${sourcePath}`,
      );
      guardedCount += Number(!getExpectedAccess(sourcePath).write);
    }
  });
  t.ok(guardedCount > 50, `${guardedCount} renames moved a guarded file`);
});

t.test('compileProfile allows no access that getGuards denies under the workspace policy', async (t) => {
  const sharedGitDirectory = '/Users/me/main/.git';
  const { getActualAccess, getExpectedAccess } = compilePolicy(BUILT_IN_RULES, 'write', [
    [sharedGitDirectory, 'write', 'git'],
  ]);
  const names = [
    ...[
      '.git',
      '.git',
      '.GIT',
      'config',
      'conﬁg',
      'config.lock',
      'config.worktree',
      'commondir',
      'hooks',
      'pre-commit',
      'HEAD',
    ],
    ...[
      'worktrees',
      'modules',
      'objects',
      'refs',
      'rebase-merge',
      'git-rebase-todo',
      'sequencer',
      'opts',
      'x',
      'x.lock',
    ],
    ...['.env', '.env.example', '.ssh', 'node_modules', '.claude', '.vscode', 'Taſks.json', 'a.PEM', 'a.cordon-tmp'],
  ];
  await checkProperty(
    t,
    8000,
    fc.constantFrom(WORKSPACE, `${WORKSPACE}/.git`, sharedGitDirectory),
    generatePaths(names),
    fc.boolean(),
    (root, name, isDirectory) => {
      const path = join(root, name);
      assertAccessSubset(getActualAccess(path, isDirectory), getExpectedAccess(path, isDirectory), path);
    },
  );
});

t.test('compileProfile allows unguarded files and the files of a git commit under the workspace policy', async (t) => {
  const { isAllowed } = compilePolicy(BUILT_IN_RULES);
  const paths = [
    ...[
      'src/a.ts',
      'src/hooks/update',
      '.env.example',
      'id_rsa.pub',
      '.env/bin/python',
      'Straße.txt',
      '.vscode/extensions.json',
    ],
    ...[
      '.claude/worktrees/a/src/a.ts',
      'node_modules/a/index.js',
      '.git/index.lock',
      '.git/HEAD',
      '.git/COMMIT_EDITMSG',
    ],
    ...[
      '.git/objects/ab/cd',
      '.git/refs/heads/config',
      '.git/logs/HEAD',
      '.git/worktrees/a/index',
      '.git/worktrees/a/HEAD',
    ],
  ].map((name) => join(WORKSPACE, name));
  const operations = ['file-read-data', 'file-write-create', 'file-write-unlink'];
  t.strictSame(
    paths.filter((path) => !operations.every((operation) => isAllowed(operation, path))),
    [],
  );
  for (const path of [
    `${WORKSPACE}/src/new`,
    `${WORKSPACE}/.git/objects/ab`,
    `${PROFILE_INPUTS.privateDirectory}/home/.cargo`,
  ])
    t.ok(isAllowed('file-write-create', path, 'DIRECTORY'), path);
  t.notOk(isAllowed('file-write-create', `${WORKSPACE}/bare/HEAD`), 'a new bare repository is refused');
});

t.test(
  'compileProfile applies a subtree exception only if no job can rename a directory into the subtree',
  async (t) => {
    const path = `${WORKSPACE}/node_modules/a/test.pem`;
    t.strictSame(
      ['read', 'write'].map((access) => compilePolicy(BUILT_IN_RULES, access).getActualAccess(path).read),
      [true, false],
    );
  },
);

t.test('compileProfile lets an exception for one path override a built-in rule', async (t) => {
  const { getActualAccess } = compilePolicy({
    ...BUILT_IN_RULES,
    hideUncommitted: [...BUILT_IN_RULES.hideUncommitted, '!./.aws', '!cacert.pem'],
    protect: [...BUILT_IN_RULES.protect, '!./.idea', '!.git/config', '!.git/hooks'],
  });
  const names = [
    '.aws/config',
    'venv/cacert.pem',
    '.idea/a.xml',
    '.git/config',
    '.git/config.lock',
    '.git/hooks/pre-commit',
  ];
  for (const name of names) t.strictSame(getActualAccess(join(WORKSPACE, name)), { read: true, write: true }, name);
  t.equal(getActualAccess(`${WORKSPACE}/sub/.aws/config`).read, false);
});

t.test('compileProfile guards reserved paths, symlink targets and core.hooksPath', async (t) => {
  const workspace = realpathSync(t.testdir());
  mkdirSync(join(workspace, '.git'));
  writeFileSync(join(workspace, '.git/HEAD'), 'ref: refs/heads/main\n');
  writeFileSync(join(workspace, '.git/config'), '[core]\n\thooksPath = tools/hooks\n');
  symlinkSync('settings/real', join(workspace, '.env'));
  symlinkSync('editor', join(workspace, '.vscode'));
  const reserved = [{ path: join(workspace, 'state'), effect: 'hide', reason: "the daemon's state" }];
  const { getActualAccess, getExpectedAccess, isAllowed } = compilePolicy({ ...BUILT_IN_RULES, workspace, reserved });
  for (const [name, canRead, canWrite] of [
    ['state/vault', false, false],
    ['settings/real', false, false],
    ['tools/hooks/pre-commit', true, false],
    ['editor/tasks.json', true, false],
    ['editor/notes.txt', true, true],
  ])
    t.strictSame(
      [getActualAccess, getExpectedAccess].map((getAccess) => getAccess(join(workspace, name))),
      [
        { read: canRead, write: canWrite },
        { read: canRead, write: canWrite },
      ],
      name,
    );
  t.notOk(isAllowed('file-write-unlink', join(workspace, 'tools'), 'DIRECTORY'));
});
