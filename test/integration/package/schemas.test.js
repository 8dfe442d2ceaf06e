import { globSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Ajv } from 'ajv';
import t from 'tap';
import { parse } from 'yaml';
import { REFUSAL_CODES } from '../../../src/common/protocol/refusal.ts';
import { schemasByMethod } from '../../../src/common/protocol/requests.ts';
import { configSchema } from '../../../src/daemon/config/schema.ts';
import { policySchema } from '../../../src/policy/schema.ts';
import { CHECKOUT_DIRECTORY } from '../../support/daemon.js';

const readProjectFile = (path) => readFileSync(join(CHECKOUT_DIRECTORY, path), 'utf8');
const loadShippedSchema = (name) =>
  JSON.parse(readFileSync(new URL(import.meta.resolve(`cordon/schemas/${name}.json`)), 'utf8'));
const compileSchema = (name) =>
  new Ajv({ allowUnionTypes: true, formats: { uri: true } }).compile(loadShippedSchema(name));

/** Every YAML file that the project ships, and every YAML block in its documentation. */
const documents = [
  ...globSync(['sandbox-profiles/*.yaml', 'examples/**/*.yaml'], { cwd: CHECKOUT_DIRECTORY }).map(readProjectFile),
  ...globSync(['*.md', 'docs/*.md'], { cwd: CHECKOUT_DIRECTORY }).flatMap((page) =>
    [...readProjectFile(page).matchAll(/^```yaml\n(.*?)^```/gms)].map(([, text]) => text),
  ),
].map((text) => parse(text));

const REPLACEMENT_VALUES = [null, true, 7, 'text', '30s', '/srv', [], ['text'], {}, { unknownKey: 1 }];

/** Yields `value`, then copies of it with one nested value replaced by each of REPLACEMENT_VALUES. */
function* generateVariants(value) {
  yield value;
  if (typeof value !== 'object' || value === null) return;
  for (const key of Object.keys(value)) {
    for (const replacement of [...REPLACEMENT_VALUES, ...[...generateVariants(value[key])].slice(1)])
      yield Object.assign(Array.isArray(value) ? [...value] : { ...value }, { [key]: replacement });
  }
}

for (const [name, schema, misspeltDocument] of [
  ['policy', policySchema, { filesystem: { writes: ['/srv'] } }],
  ['config', configSchema, { ceiling: { job: 1 } }],
]) {
  t.test(
    `the ${name} schema accepts every document that the zod schema accepts, and rejects a misspelt key`,
    async (t) => {
      const matchesSchema = compileSchema(name);
      const isValid = (document) => schema.safeParse(document).success;
      const singleKeyDocuments = Object.keys(loadShippedSchema(name).properties).flatMap((key) => [
        ...generateVariants({ [key]: null }),
      ]);
      const validDocuments = [
        ...documents.filter(isValid).flatMap((document) => [...generateVariants(document)]),
        ...singleKeyDocuments,
      ].filter(isValid);
      t.ok(validDocuments.length > 100, `${validDocuments.length} documents`);
      t.strictSame(validDocuments.filter((document) => !matchesSchema(document)).slice(0, 3), []);
      t.notOk(matchesSchema(misspeltDocument));
    },
  );
}

t.test('the schemas describe every policy key and every configuration section', async (t) => {
  const findUndescribedKeys = ({ properties = {}, anyOf = [], additionalProperties }, path) => [
    ...Object.entries(properties).flatMap(([key, child]) => [
      ...(child.description ? [] : [`${path}.${key}`]),
      ...findUndescribedKeys(child, `${path}.${key}`),
    ]),
    ...[...anyOf, additionalProperties].filter(Boolean).flatMap((child) => findUndescribedKeys(child, path)),
  ];
  t.strictSame(findUndescribedKeys(loadShippedSchema('policy'), 'policy'), []);
  t.strictSame(
    findUndescribedKeys(loadShippedSchema('config'), 'config').filter((path) => path.split('.').length === 2),
    [],
  );
  t.notOk(
    'default' in loadShippedSchema('config').properties.ceiling.properties.memory,
    'no default depends on the build machine',
  );
});

t.test('the protocol schema has every method, and accepts the requests that Cordon accepts', async (t) => {
  const matchesSchema = compileSchema('protocol');
  t.strictSame(
    loadShippedSchema('protocol').oneOf.map(({ title }) => title),
    Object.keys(schemasByMethod),
  );
  const samples = {
    run: {
      ...{ argv: ['ls'], policy: { extends: 'workspace' }, workspace: '/srv', env: { A: 'b' }, input: { a: [1] } },
      ...{ limits: { wallTime: '1s', memory: 2 ** 30 }, pty: { cols: 80, rows: 24 }, repl: false, encoding: 'base64' },
    },
    'run.signal': { id: 1, signal: 'SIGINT' },
    'process.read': { sandbox: 's', process: 'p', offset: 3, wait: '1s' },
    'tools.call': { name: 'tool', arguments: { id: 1 } },
  };
  for (const [method, sample] of Object.entries(samples)) {
    const validParams = [...generateVariants(sample)].filter(
      (params) => schemasByMethod[method].safeParse(params).success,
    );
    t.equal(validParams[0], sample);
    t.strictSame(
      validParams.filter((params) => !matchesSchema({ jsonrpc: '2.0', id: 1, method, params })),
      [],
      method,
    );
  }
  t.ok(matchesSchema({ jsonrpc: '2.0', id: 1, method: 'version' }));
  t.notOk(matchesSchema({ jsonrpc: '2.0', id: 1, method: 'run', params: { shel: 'ls' } }));
});

t.test("docs/protocol.md has the method table's methods and parameters, and every refusal", async (t) => {
  const page = readProjectFile('docs/protocol.md');
  const getSection = (heading) => page.split(/^## /m).find((text) => text.startsWith(heading));
  const findCodeSpans = (text) => [...text.matchAll(/`([^`]+)`/g)].map(([, codeSpan]) => codeSpan);
  const documentedMethods = [];
  for (const row of getSection('Methods')
    .split('\n')
    .filter((line) => line.startsWith('| `'))) {
    const [methods, parameters] = row.split('|').slice(1).map(findCodeSpans);
    // The parameters of `run` are listed in their own section.
    const documentedParameters = methods[0] === 'run' ? findCodeSpans(getSection('`run`')) : parameters;
    const actualParameters = new Set(methods.flatMap((method) => Object.keys(schemasByMethod[method]?.shape ?? {})));
    if (methods[0] === 'run')
      t.strictSame(
        [...actualParameters].filter((name) => !documentedParameters.includes(name)),
        [],
        'run',
      );
    else t.strictSame(new Set(documentedParameters), actualParameters, methods.join());
    documentedMethods.push(...methods);
  }
  t.strictSame(documentedMethods.toSorted(), Object.keys(schemasByMethod).toSorted());
  for (const [code, rpcCode] of Object.entries(REFUSAL_CODES))
    t.match(getSection('Errors'), new RegExp(`\\| \`${code}\` \\|[^|]*${rpcCode}`));
});
