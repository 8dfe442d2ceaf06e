import { readFileSync } from 'node:fs';
import t from 'tap';
import { parse } from 'yaml';
import { findUnknownPolicies, findUnknownSecrets } from '../../../src/access/reference-validation.ts';
import { ToolManifest, prepareCall } from '../../../src/access/tools.ts';
import { parseConfig, formatIssues, getTokenPrincipal } from './fixtures.js';

const createToolConfig = (overrides) => ({
  tools: { t: { description: 'd', arguments: { properties: { x: {}, y: {} }, required: ['x'] }, ...overrides } },
});

t.test('admissionSchema defaults grant no resource', async (t) => {
  const config = parseConfig({ principals: { a: {} }, tools: { t: { description: 'd', argv: ['true'] } } });
  t.strictSame(config.principals.get('a'), {
    ...{ roles: ['agent'], uids: [], policies: [], workspaces: [], tools: [], secrets: [], tasks: [] },
    ...{ exposePorts: false, declaredToolsOnly: false, sandboxes: 100 },
  });
  t.has(config.tools.get('t'), { policy: 'sealed', sideEffects: 'write', arguments: { additionalProperties: false } });
  t.has(config.approvals, { allowWrites: false, timeout: 300_000 });
  t.equal(parseConfig({}).principals, undefined);
});

t.test('admissionSchema rejects an ineffective or ambiguous rule, and reports its key path', async (t) => {
  for (const [config, expected] of [
    [{ principals: {} }, /^principals: define at least one principal/],
    [{ principals: null }, /^principals: /],
    [{ principals: { 'a b': {} } }, /^principals.a b: a name must be/],
    [{ principals: { a: { polices: [] } } }, /^principals.a: .*"polices"/],
    [{ principals: { a: { workspaces: ['srv'] } } }, /absolute/],
    [{ principals: { a: { budget: { wallTime: 'long' } } } }, /^principals.a.budget.wallTime: expected a time/],
    [
      { principals: { a: { tools: ['tt'] } }, ...createToolConfig({ argv: ['true'] }) },
      /unknown tool "tt". Did you mean "t"/,
    ],
    [{ principals: { a: { tasks: ['x'] } } }, /unknown task "x"/],
    [{ principals: { a: { uids: [5] }, b: { uids: [5] } } }, /^principals.b.uids: uid 5 is already assigned to "a"/],
    [{ principals: { a: { roles: ['approver'], uids: [5] } } }, /needs a token/],
    [{ principals: { a: { roles: ['owner'], policies: ['sealed'] } } }, /no effect with the role "owner"/],
    [{ principals: { a: { roles: ['approver'], policies: ['sealed'] } } }, /requires the role "agent"/],
    [{ principals: { a: { declaredToolsOnly: true, policies: ['sealed'] } } }, /no effect/],
    [{ approvals: { allowTools: ['x'] } }, /unknown tool "x"/],
    [createToolConfig({}), /either "argv" or "code"/],
    [createToolConfig({ argv: ['true'], code: '1' }), /either "argv" or "code"/],
    [createToolConfig({ argv: ['true'], runtime: 'node' }), /requires "code"/],
    [createToolConfig({ code: '1', paths: { z: 'read' } }), /^tools.t.paths: unknown argument "z"/],
    [createToolConfig({ code: '1', operations: { deny: ['x'] } }), /no argument named operation/],
    [createToolConfig({ argv: ['echo', '{{z}}'] }), /unknown argument "z"/],
    [createToolConfig({ argv: ['echo', '{{y}}'] }), /"y" may be absent/],
    [createToolConfig({ argv: [['ls', '{{y}}']] }), /program cannot be in a nested list/],
    [createToolConfig({ argv: ['ls', '-{{x}}'] }), /choose the option/],
  ]) {
    t.match(formatIssues(config), expected);
  }
});

t.test(
  'admissionSchema rejects an argv template that executes an argument, and accepts one that passes it as data',
  async (t) => {
    for (const argv of [
      ['{{x}}'],
      ['sh', '-c', 'echo {{x}}'],
      ['sh', '-c', '--', 'v={{x}}'],
      ['/bin/bash', '-o', 'pipefail', '-ec', '{{x}}'],
      ['timeout', '5', 'python3', '-c', 'print({{x}})'],
      ['node', '--eval={{x}}'],
      ['env', 'A=1', '{{x}}'],
      ['env', 'python3', '{{x}}'],
      ['awk', '{{x}}'],
      ['sh', ['script', '{{y}}'], '{{x}}'],
    ]) {
      t.match(formatIssues(createToolConfig({ argv })), /would run an argument as code/, argv.join(' '));
    }
    for (const argv of [
      ['sh', '-c', 'echo "$1"', 'sh', '{{x}}'],
      ['python3', '-m', 'pytest', '{{x}}'],
      ['env', 'A={{x}}', 'grep', '-e', '{{x}}', ['-m', '{{y}}']],
      ['awk', '{print $1}', '{{x}}'],
      ['git', 'log', '--grep={{x}}'],
    ]) {
      t.equal(formatIssues(createToolConfig({ argv })), '', argv.join(' '));
    }
  },
);

t.test('findUnknownPolicies and findUnknownSecrets report an unknown name', async (t) => {
  const config = parseConfig({
    approvals: { policies: ['biling'], secrets: ['KEY'] },
    ...createToolConfig({ code: '1' }),
  });
  t.strictSame(findUnknownPolicies(config, ['sealed', 'billing']), [
    { path: ['approvals', 'policies'], message: 'unknown policy "biling". Did you mean "billing"?' },
  ]);
  t.strictSame([findUnknownSecrets(config, ['KEY']).length, findUnknownSecrets(config, []).length], [0, 1]);
});

t.test('admissionSchema accepts the examples in docs/access.md', async (t) => {
  const markdown = readFileSync(new URL('../../../docs/access.md', import.meta.url), 'utf8');
  const [fullConfig, approvals] = [...markdown.matchAll(/```yaml\n([^]*?)```/g)].map(([, yaml]) => parse(yaml));
  const config = parseConfig(fullConfig);
  const invoices = (await ToolManifest.load(config.tools)).find(getTokenPrincipal(config, 'billing'), 'invoices');
  t.strictSame(await prepareCall(invoices, { action: 'show', id: '7' }), { argv: ['invoices', 'show', '7'] });
  t.equal(formatIssues({ ...approvals, tools: { format: fullConfig.tools.invoices } }), '');
});
