/** Limits the number of JSON values: a line within MAX_REQUEST_BYTES can still exhaust the heap when parsed. */
import { formatSize } from './quantities.ts';
import { Refusal } from './refusal.ts';

/** Exceeds the maximum number of arguments that execve() accepts. */
const MAX_CHECKED_VALUES = 250_000;
/** Parameters with arbitrary JSON, which no schema validates. */
const OPAQUE_PARAMETERS = new Set(['input', 'arguments', 'value']);
/** The plan cache retains these parameters. */
const MAX_BYTES_BY_PARAMETER = new Map([
  ['policy', 2 ** 20],
  ['caller', 2 * 2 ** 20],
]);

/** The heap size of an empty object and the pointer to it. */
const BYTES_PER_VALUE = 64;

const [QUOTE, BACKSLASH, COMMA, OPEN_BRACKET, OPEN_BRACE, COLON] = Buffer.from('"\\,[{:');

/** Estimates the heap bytes of `text` and its parsed value, without parsing. Throws TOO_LARGE above `maxValues`. */
export function estimateParsedBytes(text: string, maxValues: number): number {
  let [valueCount, keyCount, isInString] = [0, 0, false];
  for (let index = 0; index < text.length && valueCount <= maxValues; index++) {
    const charCode = text.charCodeAt(index);
    if (charCode === QUOTE) isInString = !isInString;
    else if (isInString) index += Number(charCode === BACKSLASH);
    else if (charCode === COMMA || charCode === OPEN_BRACKET || charCode === OPEN_BRACE) valueCount++;
    else if (charCode === COLON) keyCount++;
  }
  if (valueCount <= maxValues) return 2 * text.length + BYTES_PER_VALUE * (valueCount + keyCount);
  throw new Refusal('TOO_LARGE', `A line may contain at most ${maxValues} JSON values. Send more as a string.`);
}

function countValues(value: unknown): number {
  if (typeof value !== 'object' || value === null) return 1;
  return Object.values(value).reduce((sum: number, child) => sum + countValues(child), 1);
}

/** Throws TOO_LARGE if `params` has too many values or bytes. `params` must have passed the `isTooDeep` check. */
export function assertValueCount(params: unknown): void {
  let valueCount = 0;
  for (const [name, value] of typeof params === 'object' ? Object.entries(params ?? {}) : []) {
    valueCount += OPAQUE_PARAMETERS.has(name) ? 1 : countValues(value);
    if (valueCount > MAX_CHECKED_VALUES)
      throw new Refusal('TOO_LARGE', `"${name}": the request exceeds ${MAX_CHECKED_VALUES} entries in lists and maps.`);
    const maxBytes = MAX_BYTES_BY_PARAMETER.get(name);
    if (maxBytes && JSON.stringify(value).length > maxBytes)
      throw new Refusal('TOO_LARGE', `The maximum size of "${name}" is ${formatSize(maxBytes)}.`);
  }
}
