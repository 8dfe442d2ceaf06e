// Properties of the parsers for lines, launcher frames, policies and git files.
import assert from 'node:assert/strict';
import { spawnSync, execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import * as fc from 'fast-check';
import t from 'tap';
import { pathToBytes } from '../../../src/common/path-encoding.ts';
import { splitLines } from '../../../src/common/protocol/line-splitter.ts';
import { parseDocumentFile } from '../../../src/policy/document.ts';
import { parseConfig, formatConfig } from '../../../src/policy/git/config.ts';
import { policySchema } from '../../../src/policy/schema.ts';
import { createFrameDecoder, encodeFrame } from '../../../src/sandbox/launcher/frames.ts';
import { digestIndex } from '../../../src/workspace/staging/git-index.ts';
import { CHECKOUT_DIRECTORY, writeFiles } from '../../support/daemon.js';
import { createTempDirectory } from '../../support/network.js';
import { chunkSplitter, generateMutations, testProperty } from './generators.js';

const lineArbitrary = fc.string({ unit: 'grapheme', maxLength: 20 });
testProperty(
  t,
  'splitLines returns the same lines for any chunking',
  500,
  fc.array(lineArbitrary),
  chunkSplitter,
  (lines, splitChunks) => {
    const decodedItems = [];
    const feedChunk = splitLines(30, {
      onLine: (text) => decodedItems.push(text),
      onOverflow: () => decodedItems.push(null),
    });
    splitChunks(Buffer.from(lines.map((text) => `${text}\n`).join(''))).forEach(feedChunk);
    assert.deepEqual(decodedItems, lines.map((text) => (Buffer.byteLength(text) > 30 ? null : text))); // prettier-ignore
  },
);

function decodeChunks(chunks) {
  const decodedItems = [];
  chunks.forEach(
    createFrameDecoder(
      (fields) => decodedItems.push(fields.map((field) => Buffer.from(pathToBytes(field)))),
      () => decodedItems.push('malformed'),
    ),
  );
  return decodedItems;
}

const framesArbitrary = fc.array(fc.array(fc.uint8Array().map((bytes) => Buffer.from(bytes))));
testProperty(
  t,
  'createFrameDecoder returns the fields of encodeFrame byte for byte',
  300,
  framesArbitrary,
  chunkSplitter,
  (sentFrames, splitChunks) => {
    assert.deepEqual(decodeChunks(splitChunks(Buffer.concat(sentFrames.map(encodeFrame)))), sentFrames);
  },
);

const encodedEvents = Buffer.concat([['open', 577, 'absent', '/tmp/a'], ['exit', 0, 9, 9, 0], []].map(encodeFrame));
testProperty(
  t,
  'createFrameDecoder emits nothing after a malformed frame',
  1000,
  generateMutations([encodedEvents]),
  chunkSplitter,
  (bytes, splitChunks) => {
    const decodedItems = decodeChunks(splitChunks(bytes));
    assert.deepEqual(decodedItems, decodeChunks([bytes]));
    assert.ok(!decodedItems.slice(0, -1).includes('malformed'));
  },
);

const policySamples = [
  readFileSync(join(CHECKOUT_DIRECTORY, 'examples/access/policies/billing.yaml'), 'utf8').replace(/^#.*\n/gm, ''),
  'filesystem:\n  hide: &a ["*.db", b]\n  protect: *a\nenv:\n  <<: {pass: [A]}\n  set: {B: 1.0}\nlimits:\n  disk: 1GB',
];
const yamlTokens = [
  ...'\n\t:-?#&*!|>[]{},"\'%',
  '\n---\n',
  ': ',
  '- ',
  '*a',
  '<<: ',
  '!!set ',
  '!!omap ',
  '!!binary ',
  'null',
];
testProperty(
  t,
  'parseDocumentFile loads a mutated policy, or throws with a line number',
  400,
  generateMutations(policySamples, yamlTokens),
  (bytes) => {
    try {
      parseDocumentFile(policySchema, 'f', bytes.toString(), ['env', 'set']);
    } catch (error) {
      assert.match(`${error.code} ${error.message}`, /^(?:INVALID_POLICY|TOO_LARGE) f:\d+: /);
    }
  },
);

const generateString = (maxLength, ...units) => fc.string({ unit: fc.constantFrom(...units), maxLength });
const gitLineArbitrary = fc.oneof(
  fc.tuple(
    fc.constant('['),
    generateString(3, 'a', 'B', 'a', '.', '-'),
    fc.constantFrom('', ' "c"', '\t "C.\\"\\d]"', '\r""'),
    fc.constant(']'),
  ),
  fc.tuple(
    fc.constantFrom('k', ' K-1 ', '\tk\t'),
    fc.constantFrom('=', '= ', '=\r'),
    generateString(
      6,
      'v',
      ' ',
      '" x "',
      '""',
      '\\\n',
      '\\\r\n',
      '\\n',
      '\\\\',
      '\\"',
      '\\b',
      '#',
      '";"',
      '\u00a0',
      '\f',
      '\\',
    ),
  ),
  fc.constantFrom(['bare'], ['# c\\'], ['; "'], ['']),
);
const gitConfigArbitrary = fc
  .array(fc.tuple(gitLineArbitrary, fc.constantFrom('\n', '\n', '\r\n', '')), { maxLength: 4 })
  .map((lines) => lines.flat(2).join(''));
const listGitConfig = (input) => spawnSync('git', ['config', '-f', '-', '-lz'], { input, cwd: '/', encoding: 'utf8' });

testProperty(t, 'parseConfig returns every setting that git config lists', 150, gitConfigArbitrary, (text) => {
  const { status, stdout } = listGitConfig(text);
  const { settings } = parseConfig(text);
  assert.partialDeepStrictEqual(parseConfig(formatConfig(settings)), { settings, isValid: true });
  const actualEntries = settings.map(({ section, subsection, name, value }) => {
    const key = [section, subsection, name.toLowerCase()].filter((part) => part !== undefined).join('.');
    return `${key}${value === undefined ? '' : `\n${value}`}\0`;
  });
  // A setting before the first section has no effect.
  const expected = stdout.replace(/^(?:[^.\n\0]*(?:\n[^\0]*)?\0)*/, '');
  // Older versions of git convert any whitespace inside a value to a space.
  if (status === 0) assert.equal(actualEntries.join('').replace(/[\t\r]/g, ' '), expected.replace(/[\t\r]/g, ' '));
});

t.test('parseConfig parses a config of the maximum size to its end', async (t) => {
  for (const padding of ['\n', '#\n', 'v', '\\\n', '""', ' ']) {
    const { settings } = parseConfig(`[a]\nk = ${padding.repeat(500_000)}\n[core]\nhooksPath = x\n`);
    t.match(settings.at(-1), { name: 'hooksPath', value: 'x' });
  }
});

const repository = writeFiles(createTempDirectory(t), { a: 'a', 'b/c': 'c' });
const indexSamples = ['2', '4'].map((version) => {
  const script = `git init -q && git add . && git write-tree && git update-index --index-version ${version}`;
  execFileSync('sh', ['-c', script], { cwd: repository, env: { PATH: process.env.PATH } });
  return readFileSync(join(repository, '.git/index')).subarray(0, -20);
});

testProperty(
  t,
  'digestIndex returns a digest or undefined for a mutated index',
  150,
  generateMutations(indexSamples),
  async (body) => {
    // A zero checksum disables checksum validation, so the parser reaches the mutation.
    const index = Buffer.concat([body, Buffer.alloc(20)]);
    assert.match((await digestIndex(index, () => undefined)) ?? 'index:', /^index:/);
  },
);
