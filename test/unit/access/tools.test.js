import { execa } from 'execa';
import t from 'tap';
import { ToolManifest, prepareCall } from '../../../src/access/tools.ts';
import { parseConfig, getTokenPrincipal, implicitOwner } from './fixtures.js';

const INVALID_INPUT_ERROR = { code: 'INVALID_REQUEST' };
const FORBIDDEN_ERROR = { code: 'FORBIDDEN' };
const pathRules = {
  cwd: '/work',
  isAllowed: async (path, access) => path.startsWith(access === 'read' ? '/work/' : '/work/out/'),
};
const loadManifest = (tools) => ToolManifest.load(parseConfig({ tools }).tools);

async function declareTool(properties, tool, required = []) {
  const manifest = await loadManifest({ t: { description: 'd', arguments: { properties, required }, ...tool } });
  return (args) => prepareCall(manifest.find(implicitOwner, 't'), args, pathRules);
}

t.test('prepareCall passes an argument as one unmodified argv element', async (t) => {
  const argv = ['sh', '-c', 'printf "%s|" "$@"', 'sh', '{{x}}', '--y={{x}}'];
  const callTool = await declareTool({ x: { type: 'string' } }, { argv }, ['x']);
  for (const x of ['a b', '$(echo no); `echo no`', '*', '', '{{x}}', '$&', 'é\n"\'']) {
    const [program, ...args] = (await callTool({ x })).argv;
    t.equal((await execa(program, args)).stdout, `${x}|--y=${x}|`);
  }
  await t.rejects(callTool({ x: 'a\0b' }), INVALID_INPUT_ERROR);
});

t.test('prepareCall rejects an argument that could be parsed as an option', async (t) => {
  const callTool = await declareTool({ x: {} }, { argv: ['p', '{{x}}'] }, ['x']);
  t.strictSame((await callTool({ x: ['a-b', 5, true] })).argv, ['p', 'a-b', '5', 'true']);
  for (const x of ['--help', '-', '+cmd', '@file', -5, ['a', '-b'], { a: 1 }, [['a']], null, []])
    await t.rejects(callTool({ x }), INVALID_INPUT_ERROR);
  const callJoinedTool = await declareTool({ x: {}, y: {} }, { argv: ['p', '{{x}}{{y}}'], optionLike: ['x'] }, [
    'x',
    'y',
  ]);
  await t.rejects(callJoinedTool({ x: '', y: '-z' }), INVALID_INPUT_ERROR);
  const callOptionLikeTool = await declareTool(
    { x: {} },
    { argv: ['grep', '-e', '{{x}}', '--label={{x}}'], optionLike: ['x'] },
    ['x'],
  );
  t.strictSame((await callOptionLikeTool({ x: '-v' })).argv, ['grep', '-e', '-v', '--label=-v']);
});

t.test('prepareCall omits a group whose argument is absent, and applies defaults', async (t) => {
  const argv = ['p', ['-n', '{{constructor}}'], ['--tag={{tags}}'], '{{mode}}'];
  const callTool = await declareTool({ constructor: {}, tags: {}, mode: { default: 'fast' } }, { argv });
  const input = { constructor: 0, tags: ['a', 'b'] };
  t.strictSame((await callTool(input)).argv, ['p', '-n', '0', '--tag=a', '--tag=b', 'fast']);
  t.strictSame(Object.keys(input), ['constructor', 'tags']);
  t.strictSame((await callTool(undefined)).argv, ['p', 'fast']);
  t.strictSame((await callTool({ tags: [] })).argv, ['p', 'fast']);
});

t.test('prepareCall passes validated arguments to code as input', async (t) => {
  const callTool = await declareTool(
    { n: { type: 'integer', maximum: 9 }, to: { format: 'email' } },
    { code: 'input.n' },
    ['n'],
  );
  const input = { n: 1, to: 'a@example.com' };
  t.strictSame(await callTool(input), { code: 'input.n', runtime: 'isolate', input });
  await t.rejects(callTool({ n: 10 }), { ...INVALID_INPUT_ERROR, message: /"n" must be <= 9/ });
  await t.rejects(callTool({ n: 1, extra: 1 }), { ...INVALID_INPUT_ERROR, message: /"extra"/ });
  for (const args of [{}, { n: '1' }, { n: 1, to: 'a' }, [], 'x']) await t.rejects(callTool(args), INVALID_INPUT_ERROR);
  await t.rejects(callTool({ n: 1, to: 'x'.repeat(2 ** 20) }), { code: 'TOO_LARGE' });
});

t.test('ToolManifest.load rejects a schema keyword that would be ignored', async (t) => {
  await t.rejects(declareTool({ x: { maxLenght: 1 } }, { code: '1' }), /tools\.t\.arguments: .*maxLenght/);
  await t.rejects(declareTool({ x: { format: 'phone' } }, { code: '1' }), /unknown format/);
  await t.rejects(loadManifest({ t: { description: 'd', code: '1', arguments: { $async: true } } }), /\$async/);
});

t.test('prepareCall passes the absolute path that it checked', async (t) => {
  const tool = { argv: ['cp', '{{from}}', '{{to}}'], paths: { from: 'read', to: 'write' } };
  const callTool = await declareTool({ from: {}, to: {} }, tool, ['from', 'to']);
  t.strictSame((await callTool({ from: ['-r', 'a/../b'], to: 'out/c' })).argv, [
    'cp',
    '/work/-r',
    '/work/b',
    '/work/out/c',
  ]);
  await t.rejects(callTool({ from: ['a', '../x'], to: 'out/c' }), FORBIDDEN_ERROR);
  await t.rejects(callTool({ from: 'a', to: 'b' }), { ...FORBIDDEN_ERROR, message: /may not write/ });
  await t.rejects(callTool({ from: 5, to: 'out/c' }), INVALID_INPUT_ERROR);
});

t.test('prepareCall applies operation rules regardless of case, padding or argument name', async (t) => {
  const properties = { operation: {}, method: {}, action: {} };
  const callDenyListTool = await declareTool(properties, { code: '1', operations: { deny: ['delete'] } });
  await t.resolves(callDenyListTool({ method: 'get' }));
  for (const args of [{ method: ' DELETE' }, { operation: 'get', action: 'delete' }])
    await t.rejects(callDenyListTool(args), FORBIDDEN_ERROR);
  await t.rejects(callDenyListTool({ method: ['delete'] }), INVALID_INPUT_ERROR);
  const callAllowListTool = await declareTool(properties, {
    code: '1',
    operations: { allow: ['get', 'put'], deny: ['put'] },
  });
  await t.resolves(callAllowListTool({ action: 'GET' }));
  for (const args of [{}, { action: 'put' }, { action: 'post' }])
    await t.rejects(callAllowListTool(args), FORBIDDEN_ERROR);
});

t.test('find throws the same error for a forbidden tool and an unknown one', async (t) => {
  const toolConfig = { description: 'd', code: 'CANARY' };
  const config = parseConfig({
    principals: { a: { tools: ['allowed'] } },
    tools: { allowed: toolConfig, forbidden: toolConfig },
  });
  const principal = getTokenPrincipal(config, 'a');
  const manifest = await ToolManifest.load(config.tools);
  const captureRefusal = (manifest) =>
    t.throws(() => manifest.find(principal, 'forbidden'), { code: 'NOT_FOUND' }).message;
  t.equal(manifest.find(implicitOwner, 'forbidden').name, 'forbidden');
  t.equal(captureRefusal(manifest), captureRefusal(await loadManifest({ allowed: toolConfig })));
  t.strictSame(
    manifest.list(principal).map(({ name }) => name),
    ['allowed'],
  );
  t.notMatch(JSON.stringify(manifest.list(principal)), /CANARY/);
});

t.test('ToolManifest.hash depends on the tools, not on their order', async (t) => {
  const [toolA, toolB] = [
    { description: 'a', code: '1' },
    { description: 'b', code: '2' },
  ];
  const { hash } = await loadManifest({ a: toolA, b: toolB });
  t.equal((await loadManifest({ b: toolB, a: toolA })).hash, hash);
  t.not((await loadManifest({ a: toolA, b: { ...toolB, sideEffects: 'none' } })).hash, hash);
});
