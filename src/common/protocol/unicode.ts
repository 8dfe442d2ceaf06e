/** Rejects strings whose bytes, or whose appearance, would differ from the text that is validated and recorded. */
import { normalizePathEncoding } from '../path-encoding.ts';
import { type Problem, quoteText, formatKeyPath } from './validation.ts';

/** The fields that contain file names, and so accept the byte escapes U+DC80 to U+DCFF. */
const FILE_NAME_FIELD = /^(?:path|paths\[\d+\]|cwd|(?:policy\.)?filesystem\.\w+\[\d+\])$/;
const NON_ESCAPE_SURROGATE = /[\ud800-\udc7f\udd00-\udfff]/u;

/** Joiners and variation selectors are part of the spelling after a non-ASCII character, as in Persian or an emoji. */
const INVISIBLE_CHARACTER =
  /(?![ \t\n]|(?<=\P{ASCII})[\p{Join_Control}\p{Variation_Selector}])[\p{White_Space}\p{Cc}\p{Cf}\p{Default_Ignorable_Code_Point}\u2800]/u;

const formatCodePoint = (character: string): string =>
  `U+${(character.codePointAt(0) ?? 0).toString(16).toUpperCase().padStart(4, '0')}`;

/** The first invisible character or non-ASCII white space in `text`, as U+XXXX. */
export function findInvisibleCharacter(text: string): string | undefined {
  const [character] = INVISIBLE_CHARACTER.exec(text) ?? [];
  return character && formatCodePoint(character);
}

function describeSurrogate(text: string, isFileName: boolean): string | undefined {
  const match = (isFileName ? NON_ESCAPE_SURROGATE : /\p{Surrogate}/u).exec(text);
  if (match) return `has the unpaired surrogate ${formatCodePoint(match[0])} at index ${match.index}`;
  const canonicalText = normalizePathEncoding(text);
  return canonicalText === text
    ? undefined
    : `has byte escapes that form valid UTF-8. Write ${quoteText(canonicalText)}`;
}

/** Checks every string and key in `value`, which must not be cyclic. `path` is unchanged if nothing is found. */
export function findUnpairedSurrogate(value: unknown, path: PropertyKey[] = []): Problem | undefined {
  if (typeof value === 'string') {
    if (value.isWellFormed()) return undefined;
    const field = formatKeyPath(path);
    const cause = describeSurrogate(value, FILE_NAME_FIELD.test(field));
    return cause === undefined ? undefined : { path, message: `${quoteText(field)}: ${cause}` };
  }
  if (typeof value !== 'object' || value === null) return undefined;
  for (const key of Array.isArray(value) ? value.keys() : Object.keys(value)) {
    path.push(key);
    const problem =
      findUnpairedSurrogate(key, path) ?? findUnpairedSurrogate((value as Record<PropertyKey, unknown>)[key], path);
    if (problem) return problem;
    path.pop();
  }
  return undefined;
}

/** The parameters that are passed to the job as JSON, which preserves an unpaired surrogate. */
const JSON_PARAMETERS = new Set(['run input', 'run.toolResult value', 'run.toolResult error']);

/** `params` has passed the schema of `method`. */
export function findInvalidText(method: string, params: object): Problem | undefined {
  for (const [name, value] of Object.entries(params)) {
    const problem = JSON_PARAMETERS.has(`${method} ${name}`) ? undefined : findUnpairedSurrogate(value, [name]);
    if (problem) return problem;
  }
  // The policy schema omits this check, because the inline policies of stored stages and journals must still load.
  const filesystem = (params as { policy?: { filesystem?: Record<string, unknown> } }).policy?.filesystem;
  for (const key of filesystem ? ['hide', 'hideUncommitted', 'protect'] : []) {
    const patterns = filesystem?.[key];
    for (const [index, pattern] of Array.isArray(patterns) ? patterns.entries() : []) {
      const codePoint = typeof pattern === 'string' && findInvisibleCharacter(pattern);
      if (!codePoint) continue;
      const path = ['policy', 'filesystem', key, index];
      const cause = `has the invisible character ${codePoint}. Remove it, or match it with a wildcard`;
      return { path, message: `${quoteText(formatKeyPath(path))}: ${cause}` };
    }
  }
  return undefined;
}
