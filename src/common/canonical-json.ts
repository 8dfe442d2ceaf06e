/**
 * Serializes JSON data with sorted keys. Stored hashes depend on both values of `keyOrder`: `integersFirst` (policy
 * hashes, lock files) puts "9" before "10", and `lexical` (fingerprints) puts "10" before "9".
 */
export function toCanonicalJson(value: unknown, keyOrder: 'integersFirst' | 'lexical' = 'integersFirst'): string {
  if (Array.isArray(value)) return `[${value.map((item) => toCanonicalJson(item, keyOrder)).join()}]`;
  if (typeof value !== 'object' || value === null) return JSON.stringify(value ?? null);
  let entries = Object.entries(value).filter(([, item]) => item !== undefined);
  entries.sort(([a], [b]) => (a < b ? -1 : 1));
  // An object enumerates its integer keys first, in numeric order.
  if (keyOrder === 'integersFirst') entries = Object.entries(Object.fromEntries(entries));
  return `{${entries.map(([key, item]) => `${JSON.stringify(key)}:${toCanonicalJson(item, keyOrder)}`).join()}}`;
}
