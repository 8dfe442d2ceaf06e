import { MAX_JSON_DEPTH } from './wire.ts';

/** JSON.parse accepts any depth, but JSON.stringify and most recursive parsers overflow the stack. */
export function isTooDeep(value: unknown, remainingDepth = MAX_JSON_DEPTH + 8): boolean {
  if (typeof value !== 'object' || value === null) return false;
  return (
    remainingDepth === 0 ||
    (Array.isArray(value) ? value : Object.values(value)).some((child) => isTooDeep(child, remainingDepth - 1))
  );
}
