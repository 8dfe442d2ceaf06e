import t from 'tap';
import { selectEvictions } from '../../../src/sandbox/stores/eviction.ts';

const STORE_ENTRIES = [
  { name: 'old state', isPersist: true, byteCount: 10, usedAt: 1 },
  { name: 'old cache', isPersist: false, byteCount: 10, usedAt: 2 },
  { name: 'large state', isPersist: true, byteCount: 25, usedAt: 3 },
  { name: 'new cache', isPersist: false, byteCount: 20, usedAt: 4 },
];
const selectNames = (candidates, maxBytes) => selectEvictions(candidates, maxBytes).map(({ name }) => name);

t.test('selectEvictions selects the oldest caches, and then the largest persistent directories', async (t) => {
  t.strictSame(selectNames(STORE_ENTRIES, 65), []);
  t.strictSame(selectNames(STORE_ENTRIES, 64), ['old cache']);
  t.strictSame(selectNames(STORE_ENTRIES, 35), ['old cache', 'new cache']);
  t.strictSame(selectNames(STORE_ENTRIES, 30), ['old cache', 'new cache', 'large state']);
});

t.test('selectEvictions does not evict other stores for one that exceeds the limit on its own', async (t) => {
  for (const isPersist of [false, true])
    t.strictSame(selectNames([...STORE_ENTRIES, { name: 'oversized', isPersist, byteCount: 66, usedAt: 5 }], 65), [
      'oversized',
    ]);
});
