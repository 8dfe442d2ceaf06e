/**
 * Pure: translates globs to Seatbelt's regular expressions, which match bytes and have no flags or lookahead.
 * Where no exact form exists, a guarding pattern matches more names than its glob, and an exception matches fewer.
 */
import { basename, dirname } from 'node:path';
import { escape, minimatch } from 'minimatch';
import { BASELINE } from '../../../policy/baselines.ts';
import { GITIGNORE_OPTIONS, GLOB_TOKEN_REGEX } from '../../../policy/patterns.ts';

/** Matches `globs`, one for each path component, beneath any of the literal `roots`. */
export interface NamePattern {
  readonly roots: readonly string[];
  readonly globs: readonly string[];
  readonly isNegated?: boolean | undefined;
  readonly matchesOnlyDirectories?: boolean | undefined;
}

/** Matches the characters that APFS folds to ASCII letters: long s, the Kelvin sign and the Latin ligatures. */
export const ASCII_FOLDING_REGEX = `(${Array.from('\u017f\u212a\ufb00\ufb01\ufb02\ufb03\ufb04\ufb05\ufb06').join('|')})`;

const NON_ASCII_REGEX = '[^ -~]+';
const NAME_CHARACTERS = Array.from({ length: 95 }, (_, index) => String.fromCharCode(32 + index)).filter(
  (character) => character !== '/',
);
/** Bounds the size of one compiled expression. */
const MAX_ALTERNATIVES = 40;

export const splitIntoChunks = (items: readonly string[], maxLength: number): string[][] =>
  Array.from(Map.groupBy(items, (_, index) => Math.floor(index / maxLength)).values());

const escapeRegex = (text: string): string => text.replace(/[\\^$.|?*+()[\]{}]/g, '\\$&');

function joinAlternatives(alternatives: readonly string[]): string {
  const uniqueAlternatives = [...new Set(alternatives)];
  return uniqueAlternatives.length === 1 ? uniqueAlternatives.join() : `(${uniqueAlternatives.join('|')})`;
}

/** APFS ignores case, and folds a sharp s to "ss". */
const createCaseInsensitiveRegex = (text: string): string =>
  text.replace(/s{2,}|./gisu, (match) => {
    if (/^ss/i.test(match)) return `(${'[sS]'.repeat(match.length)}|[sS]*(ß|ẞ)([sS]|ß|ẞ)*)`;
    if (/^[a-z]$/i.test(match)) return `[${match.toLowerCase()}${match.toUpperCase()}]`;
    return joinAlternatives([match, match.toLowerCase(), match.toUpperCase()].map(escapeRegex));
  });

function createClassRegex(token: string, isException: boolean): string {
  if (token === '?') return isException ? '[ -.0-~]' : `([^/]|${NON_ASCII_REGEX})`;
  const members = NAME_CHARACTERS.filter((character) =>
    minimatch(`x${character.toLowerCase()}`, `x${token.toLowerCase()}`, GITIGNORE_OPTIONS),
  );
  const matchesNonAscii = !isException && !/^\[[\w-]+\]$/.test(token);
  // The alternative "//" matches no path, and keeps the expression valid if `members` is empty.
  return joinAlternatives([...members.map(escapeRegex), matchesNonAscii ? NON_ASCII_REGEX : '//']);
}

/** Returns the regex for the path component `glob`. With `isException`, the regex is case-sensitive. */
export function createNameRegex(glob: string, isException = false): string {
  if (glob === '*') return '[^/]+';
  let [regex, literal] = ['', ''];
  for (const token of [...(glob.match(GLOB_TOKEN_REGEX) ?? []), '']) {
    if (!/^(?:\*|\?|\[.|$)/s.test(token)) {
      literal += token.replace(/^\\(?=.)/s, '');
      continue;
    }
    regex += isException ? escapeRegex(literal) : createCaseInsensitiveRegex(literal);
    literal = '';
    if (token) regex += token.startsWith('*') ? '[^/]*' : createClassRegex(token, isException);
  }
  // A sharp s folds to "ss", and an adjacent `*` can match one of the two letters.
  return regex.replace(/\[sS\](?=\[\^\/\]\*)|(?<=\[\^\/\]\*)\[sS\]/g, '([sS]|ß|ẞ)');
}

/** Returns the globs, one for each component, that match exactly `path`. */
export const getLiteralGlobs = (path: string): string[] =>
  path
    .split('/')
    .filter(Boolean)
    .map((name) => escape(name));

/** Returns regexes that match `patterns`, with `namePrefix` before the last glob and `suffix` after it. Patterns with a common prefix share a regex. */
export function createPathRegexes(patterns: readonly NamePattern[], suffix: string, namePrefix = ''): string[] {
  const regexParts = patterns.map(({ roots, globs, isNegated }) => {
    const translateGlob = (glob: string, index: number, allGlobs: readonly string[]): string =>
      glob === '**' ? `(/[^/]+)${index === allGlobs.length - 1 ? '+' : '*'}` : `/${createNameRegex(glob, isNegated)}`;
    const root = joinAlternatives(roots.map((path) => getLiteralGlobs(path).map(translateGlob).join('')));
    const segments = [root, ...globs.map(translateGlob)];
    if (namePrefix) segments.push(`/${namePrefix}${segments.pop()?.slice(1)}`);
    const headLength = Math.min(globs[0] === '**' ? 2 : 1, globs.length);
    return { head: segments.slice(0, headLength).join(''), tail: segments.slice(headLength).join('') };
  });
  return [...Map.groupBy(regexParts, ({ head }) => head)].flatMap(([head, group]) => {
    const tails = [...new Set(group.map(({ tail }) => tail))];
    return splitIntoChunks(tails, MAX_ALTERNATIVES).map((chunk) => `^${head}${joinAlternatives(chunk)}${suffix}`);
  });
}

/** Returns regexes that match the copies of the files that `patterns` match, as `listOriginalPaths` defines them. */
export function createCopyRegexes(patterns: readonly NamePattern[]): string[] {
  const suffixes = [...BASELINE.credentials.copySuffixes.map(createCaseInsensitiveRegex), '\\.~?[0-9]+'];
  const splitLiteralName = (root: string): NamePattern => ({ roots: [dirname(root)], globs: [escape(basename(root))] });
  const namePatterns = patterns.flatMap((pattern) =>
    pattern.globs.length > 0 ? pattern : pattern.roots.map(splitLiteralName),
  );
  return createPathRegexes(namePatterns, `${joinAlternatives(suffixes)}+$`, '[.#]?');
}
