import t from 'tap';
import { computeFingerprint } from '../../../src/access/fingerprint.ts';
import { toCanonicalJson } from '../../../src/common/canonical-json.ts';

// Stored hashes depend on the expected values below, which must never change.
const SAMPLE_OBJECT = {
  b: [1, undefined, { z: null, 10: 'é', 9: Infinity }],
  a: undefined,
  '-1': true,
  B: {},
  ['__proto__']: 1,
};

t.test('toCanonicalJson orders integer keys numerically, as policy hashes and lock files require', async (t) => {
  t.equal(toCanonicalJson(SAMPLE_OBJECT), '{"-1":true,"B":{},"__proto__":1,"b":[1,null,{"9":null,"10":"é","z":null}]}');
});

t.test('computeFingerprint orders integer keys lexically, as stored budgets and manifest hashes require', async (t) => {
  t.equal(computeFingerprint(SAMPLE_OBJECT), '620c0597b1b0a9f3209349844b71dde445e07b2a6bcae45ac8dee35bd8009ecb');
});
