// Generators shared by the property tests.
import * as fc from 'fast-check';
import { getRunParameters, ROUND_MULTIPLIER } from '../../support/seeded.js';

/**
 * Defines a test of `caseCount` generated cases. `propertyArgs` lists the arbitraries, then a predicate that throws on
 * failure.
 */
export function testProperty(t, name, caseCount, ...propertyArgs) {
  t.setTimeout(ROUND_MULTIPLIER * 240_000);
  t.test(name, { timeout: 0 }, (t) =>
    fc.assert(fc.property(...propertyArgs), getRunParameters(caseCount)).then(
      () => t.pass(`${getRunParameters(caseCount).numRuns} cases`),
      ({ message, cause }) => t.fail('the property fails', { counterexample: message, cause: String(cause) }),
    ),
  );
}

/** Generates a function that splits bytes into chunks at random offsets, as a socket might. */
export const chunkSplitter = fc.array(fc.nat(), { maxLength: 8 }).map((randomValues) => (bytes) => {
  const offsets = [
    0,
    ...randomValues.map((randomValue) => randomValue % (bytes.length + 1)).sort((a, b) => a - b),
    bytes.length,
  ];
  return offsets
    .slice(1)
    .map((end, index) => bytes.subarray(offsets[index], end))
    .filter(({ length }) => length > 0);
});

/**
 * Generates one of `samples` with up to 4 overwrites, deletions or insertions. Random bytes rarely pass a header check.
 */
export function generateMutations(samples, tokens = []) {
  const boundaryBytes = [0, 1, 0x7e, 0x7f, 0x80, 0xc0, 0xff].map((byte) => Buffer.of(byte));
  const insertArbitrary = fc.oneof(
    fc.uint8Array({ maxLength: 4 }),
    fc.constantFrom(...boundaryBytes, ...tokens.map((token) => Buffer.from(token))),
  );
  const editArbitrary = fc.tuple(
    fc.noBias(fc.nat()),
    insertArbitrary,
    fc.constantFrom(0, 'overwrite', 'overwrite', 1, 7, Infinity),
  );
  return fc.tuple(fc.constantFrom(...samples), fc.array(editArbitrary, { maxLength: 4 })).map(([sample, edits]) =>
    edits.reduce((bytes, [randomValue, insertedBytes, deleteCount]) => {
      const offset = randomValue % (bytes.length + 1);
      return Buffer.concat([
        bytes.subarray(0, offset),
        insertedBytes,
        bytes.subarray(offset + (deleteCount === 'overwrite' ? insertedBytes.length : deleteCount)),
      ]);
    }, Buffer.from(sample)),
  );
}

/** Strings with a special meaning to a shell, an option parser, a mount table or a profile's syntax. */
const SPECIAL_STRINGS = [
  ...' \t\n\r"\'`\\$;|&<>(){}[]*?!#%,:=~-',
  '--',
  '--bind',
  '$(id)',
  '${HOME}',
  '\\040',
  '..',
  'é',
  '😀',
  'a',
];

export const specialText = fc.string({ unit: fc.constantFrom(...SPECIAL_STRINGS, '/'), maxLength: 8 });
/** A file name suffix. Half have one unit, because firejail refuses most names with several special characters. */
export const specialName = fc.oneof(
  ...[1, 6].map((maxLength) => fc.string({ unit: fc.constantFrom(...SPECIAL_STRINGS), minLength: 1, maxLength })),
);
