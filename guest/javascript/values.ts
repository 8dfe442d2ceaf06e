import { MAX_GUEST_LINE_BYTES } from '../../src/common/guest-messages.ts';
import { MAX_JSON_DEPTH } from '../../src/common/protocol/wire.ts';
import type { Inspect } from './errors.ts';

/** The `util.inspect` options for values that JSON cannot represent. */
export const INSPECT_OPTIONS = { depth: 8, breakLength: Infinity, maxArrayLength: 1000, maxStringLength: null };

export const createTooLargeError = (subject: string): RangeError =>
  new RangeError(`${subject} exceeds the limit of ${MAX_GUEST_LINE_BYTES / 2 ** 20} MB as JSON.`);

function isPlainObject(value: object): boolean {
  const prototype = Object.getPrototypeOf(value) as object | null;
  if (prototype === null) return true;
  // An object from another realm has another Object.prototype.
  return Object.getPrototypeOf(prototype) === null && !(Symbol.toStringTag in value);
}

/** Checks the size incrementally, because shared references can expand exponentially. */
function encodeJson(
  root: unknown,
  subject: string,
  formatFallback: (value: unknown, placeholder?: string) => string,
): string {
  const ancestors = new Set<object>();
  let jsonLength = 0;

  const encodeScalar = (value: string | number | boolean | null): string => {
    if (typeof value === 'string' && value.length > MAX_GUEST_LINE_BYTES) throw createTooLargeError(subject);
    const text = JSON.stringify(value);
    jsonLength += text.length + 1;
    if (jsonLength > MAX_GUEST_LINE_BYTES) throw createTooLargeError(subject);
    return text;
  };

  const encodeValue = (value: unknown, isConverted = false): string => {
    if (value === undefined || value === null) return encodeScalar(null);
    if (typeof value === 'string' || typeof value === 'boolean') return encodeScalar(value);
    if (typeof value === 'number' && Number.isFinite(value)) return encodeScalar(value);
    if (typeof value !== 'object' || ArrayBuffer.isView(value)) return encodeScalar(formatFallback(value));
    const { toJSON } = value as { toJSON?: unknown };
    if (typeof toJSON === 'function' && !isConverted) return encodeValue(toJSON.call(value), true);
    if (!Array.isArray(value) && !isPlainObject(value)) return encodeScalar(formatFallback(value));
    if (ancestors.has(value)) return encodeScalar(formatFallback(value, '[Circular]'));
    if (ancestors.size >= MAX_JSON_DEPTH) return encodeScalar(formatFallback(value, '[Too deep]'));

    ancestors.add(value);
    if ((jsonLength += 2) > MAX_GUEST_LINE_BYTES) throw createTooLargeError(subject);
    const text = Array.isArray(value)
      ? `[${Array.from(value, (item) => encodeValue(item)).join()}]`
      : `{${Object.entries(value)
          .map(([key, item]) => `${encodeScalar(key)}:${encodeValue(item)}`)
          .join()}}`;
    ancestors.delete(value);
    return text;
  };
  return encodeValue(root);
}

/** Returns `value` as JSON text. A nested value that JSON cannot represent is encoded as its `inspect` string. */
export const renderValue = (value: unknown, inspect: Inspect): string =>
  encodeJson(value, 'The value', (item, placeholder) => placeholder ?? inspect(item));

/** Throws if `value` contains a non-JSON value. An undefined property is omitted, as by JSON.stringify(). */
export function encodeArguments(value: unknown, inspect: Inspect): string {
  const text = encodeJson(value, "The tool's argument", (item, placeholder) => {
    throw new TypeError(
      `A tool accepts JSON only, but its argument contains ${placeholder ?? inspect(item).slice(0, 200)}.`,
    );
  });
  return value === undefined ? text : JSON.stringify(value);
}
