import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import t from 'tap';
import { decodePath, pathToBytes } from '../../../src/common/path-encoding.ts';
import { parseRequest } from '../../../src/daemon/dispatch.ts';
import { parseDocumentFile } from '../../../src/policy/document.ts';
import { policySchema } from '../../../src/policy/schema.ts';
import { encodeFrame } from '../../../src/sandbox/launcher/frames.ts';
import { parsePath, formatPath } from '../../../src/workspace/staging/paths.ts';
import { startDaemon } from '../../support/daemon.js';

const parsePolicy = (text) => parseDocumentFile(policySchema, 'p.yaml', text).value;

t.test('parseRequest refuses an unpaired surrogate and names its field', async (t) => {
  for (const [method, params, field] of [
    ['run', { shell: 'echo thinking \ud83e README.md' }, 'shell'],
    ['run', { argv: ['echo', '\udcff'] }, 'argv[1]'],
    ['run', { code: '"\ud83e"' }, 'code'],
    ['run', { shell: 'true', env: { A: '\ud83e' } }, 'env.A'],
    ['run', { shell: 'true', env: { 'A\ud83d': 'b' } }, 'env.A\\ud83d'],
    ['run', { shell: 'true', stdin: '\ud83e' }, 'stdin'],
    ['run', { shell: 'true', cwd: 'a\udc2f' }, 'cwd'],
    ['run', { shell: 'true', policy: { filesystem: { hide: ['\ud82a'] } } }, 'policy.filesystem.hide[0]'],
    ['files.write', { sandbox: 's', path: 'notes\ud800.md', data: '' }, 'path'],
    ['files.read', { sandbox: 's', path: 'caf\udcc3\udca9' }, 'path'],
    ['tools.call', { name: 't', arguments: { path: 'private\ud82fa' } }, 'arguments.path'],
    ['secret.set', { name: 'A', value: '\ud800' }, 'value'],
  ])
    t.throws(() => parseRequest(method, params), { code: 'INVALID_REQUEST', message: `"${field}": has` }, field);
  t.equal(parseRequest('run', { code: '"🤔"', input: '\ud83e' }).input, '\ud83e');
  t.throws(() => encodeFrame(['\ud83e']), RangeError);
  t.throws(() => parsePolicy('env:\n  set: {A: "\\ud83e"}'), { message: /p\.yaml:2: "env\.set\.A": .*U\+D83E/ });
});

t.test("decodePath and formatPath decode invalid UTF-8 like Python's surrogateescape", async (t) => {
  for (const [hex, expected] of [
    ['c3a9ff', 'é\udcff'],
    ['c3a961ff', 'éa\udcff'],
    ['f09f9280e282', '💀\udce2\udc82'],
    ['eda080', '\udced\udca0\udc80'],
    ['c0af', '\udcc0\udcaf'],
  ]) {
    const bytes = Buffer.from(hex, 'hex');
    t.same([decodePath(bytes), formatPath(bytes.toString('latin1'))], [expected, expected]);
    t.same([pathToBytes(expected), parsePath(expected)], [bytes, bytes.toString('latin1')]);
  }
});

t.test('a file name that is not UTF-8 can be listed, read and written', async (t) => {
  const workspace = t.testdir();
  const daemon = await startDaemon(t);
  const file = pathToBytes(`${workspace}/é\udcff`);
  writeFileSync(file, 'old');
  const { sandbox } = await daemon.call('sandbox.open', { workspace, policy: 'workspace' });
  t.match(await daemon.call('files.list', { sandbox }), { entries: [{ name: 'é\udcff' }] });
  t.match(await daemon.call('files.read', { sandbox, path: 'é\udcff' }), { data: 'old' });
  await daemon.call('files.write', { sandbox, path: 'é\udcff', data: 'new' });
  t.same([readFileSync(file, 'utf8'), readdirSync(workspace).length], ['new', 1]);
  await daemon.call('sandbox.close', { sandbox });
});

t.test('an invisible character in a policy is refused unless it is escaped', async (t) => {
  for (const character of '\u00a0\u202f\u3000\u200b\u200d\u202e\u2028\u0085\ufe0f\u3164\u{e0041}') {
    for (const entry of [`my${character}keys`, `"my${character}keys"`, `.env${character}#note`])
      t.throws(() => parsePolicy(`filesystem:\n  hide:\n    - ${entry}`), { message: /p\.yaml:3: .*\(U\+\w+\)/s });
    const policy = { filesystem: { hide: [`.env${character}`] } };
    t.throws(() => parseRequest('run', { shell: 'true', policy }), { message: /hide\[0\].*invisible/ });
  }
  const { hide } = parsePolicy('filesystem:\n  hide: ["a\\u00a0b", ❤\ufe0f, می\u200cرود] # a\u00a0b').filesystem;
  t.same(hide, ['a\u00a0b', '❤\ufe0f', 'می\u200cرود']);
});
