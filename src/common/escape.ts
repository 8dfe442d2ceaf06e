/** Control characters, bidirectional marks, line separators, unpaired surrogates and other invisible characters. */
export const INVISIBLE_CHARACTERS = /[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu;

export const escapeCodeUnit = (codeUnit: string): string =>
  `\\u${codeUnit.charCodeAt(0).toString(16).padStart(4, '0')}`;

/** Escapes invisible characters, except those in `allowedCharacters`, as \uXXXX. Applied to JSON, it returns equivalent JSON. */
export const escapeControlCharacters = (text: string, allowedCharacters = ''): string =>
  text.replace(INVISIBLE_CHARACTERS, (character) =>
    allowedCharacters.includes(character) ? character : character.split('').map(escapeCodeUnit).join(''),
  );

/**
 * Matches ECMA-48 control strings, control sequences and escape sequences. No match extends past the next ESC, so the
 * time is linear. Node's stripVTControlCharacters does not remove most control strings.
 */
// eslint-disable-next-line no-control-regex
const ESCAPE_SEQUENCE_PATTERN = /\x1b(?:[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|\[[0-?]*[ -/]*[@-~]|[ -/]*[0-~])/g;

export const stripEscapes = (text: string): string => text.replace(ESCAPE_SEQUENCE_PATTERN, '');

export const toEscapedJson = (value: unknown): string => escapeControlCharacters(JSON.stringify(value));
