// Tests the profile's text. Only the conformance suite, on a Mac, tests its enforcement.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import * as fc from 'fast-check';
import t from 'tap';
import { parse } from 'yaml';
import { createEvaluator, parseForms, parseRules } from './evaluate.js';
import { PLAN_CASES, compileProfile, createRules, getProfileArguments, PROFILE_INPUTS, WORKSPACE } from './plans.js';

const getFixturePath = (name) => join(import.meta.dirname, name);

t.test('compileProfile matches the golden files (UPDATE_GOLDEN=1 rewrites them)', async (t) => {
  for (const [name, inputs] of Object.entries(PLAN_CASES)) {
    const [, text, ...parameters] = getProfileArguments(compileProfile(...inputs));
    const actualText = `${text}\n${parameters.map((line) => `; ${line}\n`).join('')}`;
    if (process.env.UPDATE_GOLDEN) writeFileSync(getFixturePath(`${name}.sb`), actualText);
    t.equal(actualText, readFileSync(getFixturePath(`${name}.sb`), 'utf8'), name);
  }
});

t.test('compileProfile uses exactly the keywords in keyword-sources.yaml', async (t) => {
  const sources = parse(readFileSync(getFixturePath('keyword-sources.yaml'), 'utf8'));
  const getKeywords = ([kind, ...operands]) => [
    [kind, ...operands.filter((token) => typeof token === 'string' && /^[a-z]/i.test(token))].join(' '),
    ...operands.filter(Array.isArray).flatMap(getKeywords),
  ];
  const { text } = compileProfile(...PLAN_CASES.workspace);
  const rules = parseRules(text);
  t.strictSame(parseForms(text).slice(0, 2), [
    ['version', '1'],
    ['deny', 'default'],
  ]);
  t.same(new Set(rules.map(({ action }) => action)), new Set(['allow', 'deny']));
  const sortUnique = (lists) => [...new Set(lists.flat())].sort();
  t.strictSame(
    sortUnique(rules.map((rule) => rule.operations)),
    sortUnique(sources.map((source) => source.operations ?? [])),
  );
  t.strictSame(
    sortUnique(rules.map(({ filters }) => filters.flatMap(getKeywords))),
    sortUnique(sources.map((source) => source.filters ?? [])),
  );
});

t.test('compileProfile or the launcher defines every parameter that a profile uses', async (t) => {
  for (const inputs of Object.values(PLAN_CASES)) {
    const { text, parameters } = compileProfile(...inputs);
    const usedParameters = new Set([...text.matchAll(/\(param "(\w+)"\)/g)].map(([, name]) => name));
    t.strictSame([...usedParameters].sort(), [...Object.keys(parameters), 'MARK', 'TERMINAL'].sort());
  }
});

t.test(
  'compileProfile allows each operation on a granted path, and denies it on a guarded or ungranted path',
  async (t) => {
    const isAllowed = createEvaluator(compileProfile(...PLAN_CASES.workspace));
    const cases = [
      ['file-read-data', `${WORKSPACE}/services/api/main.js`, `${WORKSPACE}/services/api/.env`],
      ['file-clone', `${WORKSPACE}/services/api/main.js`, `${WORKSPACE}/services/api/.env`],
      ['file-link', `${WORKSPACE}/services/api/main.js`, `${WORKSPACE}/services/api/.env`],
      ['file-link', `${WORKSPACE}/.git/index`, `${WORKSPACE}/.git/config`],
      ['file-link', `${WORKSPACE}/a`, '/Users/me/.cargo/bin/cargo'],
      ['file-write-data', `${WORKSPACE}/.git/index`, `${WORKSPACE}/.git/config`],
      ['file-write-create', `${WORKSPACE}/.git/objects/ab`, `${WORKSPACE}/.git/hooks/pre-commit`],
      ['file-write-unlink', `${WORKSPACE}/services/web`, `${WORKSPACE}/services/api`, 'DIRECTORY'],
      ['file-write-unlink', `${WORKSPACE}/docs`, `${WORKSPACE}/services`, 'DIRECTORY'],
      ['file-write-unlink', `${WORKSPACE}/.github`, `${WORKSPACE}/.git`, 'DIRECTORY'],
      ['file-write-create', `${WORKSPACE}/docs`, `${WORKSPACE}/.vscode`, 'SYMLINK'],
      ['file-read-metadata', `${WORKSPACE}/.ssh`, `${WORKSPACE}/.ssh/id_rsa`],
      ['file-read-data', PROFILE_INPUTS.generatedFiles[0], `${PROFILE_INPUTS.privateDirectory}/tmp/a.pem`],
      ['file-write-unlink', `${WORKSPACE}/a`, WORKSPACE],
      ['file-write-data', `${PROFILE_INPUTS.privateDirectory}/tmp/a`, '/private/tmp/cordon-501/b2/tmp/a'],
      ['file-read-data', `${WORKSPACE}/.git/config`, `${WORKSPACE}-old/a`],
      ['file-read-data', '/System/Library/a', '/System/Volumes/Data/Users/me/.ssh/id_rsa'],
      ['file-read-data', '/Applications/Xcode_16.app/Contents/a', '/Applications/Mail.app/Contents/a'],
      ['file-read-metadata', '/Users/me', '/Users/me/.ssh'],
      ['process-exec', '/Users/me/.cargo/bin/cargo', '/Users/me/bin/tool'],
      ['network-outbound', '/private/tmp/db.sock', `${WORKSPACE}/host.sock`],
    ];
    for (const [operation, allowedPath, deniedPath, type] of cases) {
      t.strictSame(
        [isAllowed(operation, allowedPath, type), isAllowed(operation, deniedPath, type)],
        [true, false],
        deniedPath,
      );
    }
    t.notOk(isAllowed('file-read-data', '/Users/me'), 'an ancestor of a grant cannot be listed');
    t.notMatch(compileProfile(...PLAN_CASES.sealed).text, /\(remote|\(local/, 'with no gateway, no address is allowed');
  },
);

t.test('compileProfile refuses a connection to a granted socket that is reserved', async (t) => {
  const path = '/state/cordon.sock';
  const canConnect = (reserved) =>
    createEvaluator(compileProfile(createRules([[path, 'read', 'socket']], { reserved }), PROFILE_INPUTS))(
      'network-outbound',
      path,
    );
  t.strictSame([canConnect([]), canConnect([{ path, effect: 'hide', reason: "the daemon's socket" }])], [true, false]);
});

t.test('compileProfile returns the same text for any path, and its filters match that path', async (t) => {
  const tokens = [
    '"',
    '\\',
    ')',
    '(allow default)',
    ';',
    '\n',
    '=',
    ' ',
    '#"',
    '$&',
    '-D',
    'é',
    'subpath',
    '*',
    '|',
    '[',
    '{1}',
  ];
  const nameArbitrary = fc
    .string({ unit: fc.oneof(fc.constantFrom(...tokens), fc.stringMatching(/^[ -.0-~]$/)), minLength: 1 })
    .filter((name) => !/^\.\.?$/.test(name));
  const compileWithName = (name) => {
    const policy = {
      workspace: `/w/${name}`,
      links: [{ path: `/l/${name}` }],
      hide: ['*.db', '!a.db'],
      protect: ['p/q'],
    };
    const inputs = { privateDirectory: `/f/${name}`, generatedFiles: [], programs: [`/p/${name}`] };
    return compileProfile(createRules([[`/w/${name}`, 'write']], policy), inputs);
  };
  const { text } = compileWithName('plain');
  const isNameEscaped = (name) => {
    const profile = compileWithName(name);
    const canWrite = (file) => createEvaluator(profile)('file-write-data', `/w/${name}/${file}`);
    return profile.text === text && canWrite('a.db') && !canWrite('b.db') && !canWrite('p/q');
  };
  await t.resolves(async () => fc.assert(fc.property(nameArbitrary, isNameEscaped), { numRuns: 300 }));
});

t.test('compileProfile throws UNENFORCEABLE with the rule that it cannot enforce', async (t) => {
  const compilePolicy = (policy) => compileProfile(createRules([[WORKSPACE, 'write']], policy), PROFILE_INPUTS);
  const assertRefused = (runCompiler, rule, message) =>
    t.throws(runCompiler, { code: 'UNENFORCEABLE', details: { rule }, message }, rule);
  const createNames = (nameCount) => Array.from({ length: nameCount }, (_, index) => `./key-${index}`);
  assertRefused(() => compilePolicy({ expose: [3000] }), 'network.expose', /listen/);
  assertRefused(
    () => compilePolicy({ hideCredentials: true }),
    'filesystem.hideCredentials',
    /name the files in filesystem\.hide/,
  );
  assertRefused(
    () => compileProfile(createRules([['/w\udcff', 'read']]), PROFILE_INPUTS),
    'filesystem.read: /w\udcff',
    /UTF-8/,
  );
  assertRefused(() => compilePolicy({ hide: createNames(3000) }), 'filesystem', /the limit is 262144/);

  const profile = compilePolicy({ hide: createNames(1000) });
  t.notOk(
    createEvaluator(profile)('file-read-data', `${WORKSPACE}/key-999`),
    'below the limit, the last path is hidden',
  );
  t.ok(
    Math.max(...parseRules(profile.text).map(({ filters }) => filters.length)) <= 50,
    'a rule has at most 50 filters',
  );
});
