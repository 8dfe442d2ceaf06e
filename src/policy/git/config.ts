/** Parses and formats git's configuration files. Cordon never runs git outside a sandbox. */
import { dirname, resolve } from 'node:path';
import type { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';

export interface GitSetting {
  /** In lower case. */
  readonly section: string;
  readonly subsection: string | undefined;
  /** In its original case. */
  readonly name: string;
  /** Undefined for a bare name, which means true. */
  readonly value: string | undefined;
}

/** Returns the normalized key of a setting, such as `remote.*.url`. */
export const getSettingKey = ({ section, subsection, name }: GitSetting): string =>
  `${section}${subsection === undefined ? '' : '.*'}.${name.toLowerCase()}`;

const CHARACTERS_BY_ESCAPE: Readonly<Record<string, string>> = { n: '\n', t: '\t', b: '\b', '\n': '' };
const SPACE_OR_COMMENT_PATTERN = /(?:\s|[#;][^\n]*)*/y;
const SECTION_PATTERN = /\[([\w-]*)(?:\.([\w.-]*))?(?:[ \t\r]+"((?:[^"\\\n]|\\[^\n])*)")?\]/y;
const SETTING_PATTERN = /([A-Za-z][A-Za-z\d-]*)[ \t]*(?:=((?:[^"\\\n#;]|\\[^]|"(?:[^"\\\n]|\\[^])*")*))?(?=[\n#;]|$)/y;

/** Removes quotes and escapes from a raw value, and trims its unquoted leading and trailing white space. */
function unquoteValue(rawValue: string): string {
  let [value, pendingSpace, isQuoted] = ['', '', false];
  for (const [token, escapedCharacter, space] of rawValue.matchAll(/\\([^])|([ \t\r]+)|"|[^\\" \t\r]+/g)) {
    if (space && !isQuoted) {
      pendingSpace = value && space;
      continue;
    }
    value += pendingSpace;
    pendingSpace = '';
    if (token === '"') isQuoted = !isQuoted;
    else value += escapedCharacter === undefined ? token : (CHARACTERS_BY_ESCAPE[escapedCharacter] ?? escapedCharacter);
  }
  return value;
}

export interface ParsedConfig {
  /** The settings before the first syntax error. */
  readonly settings: GitSetting[];
  /** True if there was no syntax error. */
  readonly isValid: boolean;
  /** The start and end offsets of each setting in `normalizedText`, which has LF line ends. */
  readonly ranges: ReadonlyMap<GitSetting, readonly [number, number]>;
  readonly normalizedText: string;
}

export function parseConfig(rawText: string): ParsedConfig {
  // git treats the end of the file as a line break, which a backslash can escape.
  const text = `${rawText.replaceAll('\r\n', '\n')}\n`;
  const ranges = new Map<GitSetting, [number, number]>();
  const createResult = (isValid: boolean): ParsedConfig => ({
    settings: [...ranges.keys()],
    isValid,
    ranges,
    normalizedText: text.slice(0, -1),
  });
  let offset = 0;
  let header: Pick<GitSetting, 'section' | 'subsection'> | undefined;
  const consumeToken = (token: RegExp): RegExpExecArray | null => {
    const match = Object.assign(new RegExp(token), { lastIndex: offset }).exec(text);
    offset += match?.[0].length ?? 0;
    return match;
  };
  for (consumeToken(SPACE_OR_COMMENT_PATTERN); offset < text.length; consumeToken(SPACE_OR_COMMENT_PATTERN)) {
    const [, section, dottedName, quotedName] = consumeToken(SECTION_PATTERN) ?? [];
    if (section !== undefined) {
      const names = [dottedName?.toLowerCase(), quotedName?.replace(/\\(.)/gs, '$1')];
      const definedNames = names.filter((name) => name !== undefined);
      const subsection = definedNames.length > 0 ? definedNames.join('.') : undefined;
      header = { section: section.toLowerCase(), subsection };
      continue;
    }
    const startOffset = offset;
    const [, name, rawValue] = consumeToken(SETTING_PATTERN) ?? [];
    if (!name) return createResult(false);
    // git ignores a setting that precedes the first section.
    if (header) ranges.set({ ...header, name, value: rawValue && unquoteValue(rawValue) }, [startOffset, offset]);
  }
  return createResult(true);
}

const escapeQuotes = (text: string): string => text.replace(/["\\]/g, '\\$&');

function formatValue(value: string): string {
  const escapedValue = escapeQuotes(value).replaceAll('\n', '\\n').replaceAll('\t', '\\t');
  return /^\s|\s$|[#;\r]/.test(value) ? `"${escapedValue}"` : escapedValue;
}

/** Formats `settings` in the layout that git writes. */
export function formatConfig(settings: readonly GitSetting[]): string {
  let previousHeader = '';
  return settings
    .map(({ section, subsection, name, value }) => {
      const header = `[${section}${subsection === undefined ? '' : ` "${escapeQuotes(subsection)}"`}]\n`;
      const line = `${header === previousHeader ? '' : header}\t${name}${value === undefined ? '' : ` = ${formatValue(value)}`}\n`;
      previousHeader = header;
      return line;
    })
    .join('');
}

export const expandHome = (path: string, home: string): string => path.replace(/^~(?=\/|$)/, () => home);

export const MAX_INCLUDED_FILES = 100;

/** Reads the settings of `file` and of the files that it includes. `matchesCondition` evaluates an includeIf. */
export function readConfig(
  file: string,
  options: { home: string; tracker: FsDependencyTracker; matchesCondition?: (condition: string) => boolean },
): { settings: GitSetting[]; includedPaths: string[] } {
  const { home, tracker, matchesCondition = () => true } = options;
  const includedPaths = new Set<string>();
  const readSettings = (path: string): GitSetting[] =>
    parseConfig(tracker.readText(path) ?? '').settings.flatMap((setting) => {
      const { subsection, value } = setting;
      const key = getSettingKey(setting);
      const isInclude = key === 'include.path' || (key === 'includeif.*.path' && matchesCondition(subsection ?? ''));
      if (!isInclude || !value) return [setting];
      const includePath = resolve(dirname(path), expandHome(value, home));
      if (includedPaths.has(includePath) || includedPaths.size >= MAX_INCLUDED_FILES) return [];
      includedPaths.add(includePath);
      return readSettings(includePath);
    });
  return { settings: readSettings(file), includedPaths: [...includedPaths] };
}

export const getSettingValues = (settings: readonly GitSetting[], key: string): string[] =>
  settings.flatMap((setting) => (getSettingKey(setting) === key && setting.value ? [setting.value] : []));
