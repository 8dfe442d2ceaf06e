/** The checks that `git fsck --strict` makes on the content of one object. */
import { ignoreError } from '../../common/protocol/refusal.ts';
import { type GitSetting, parseConfig } from '../../policy/git/config.ts';
import type { Yielder } from '../../common/yielder.ts';

const IDENT_PATTERN = String.raw`[^<>\n]* <[^<>\n]*> (?:0|[1-9]\d{0,17}) [+-]\d{4}\n`;
const ENTRY_MODES = ['40000', '100644', '100755', '120000', '160000'];
const MAX_GITMODULES_BYTES = 2 ** 18;
const MAX_GITATTRIBUTES_BYTES = 2 ** 22;
const MAX_GITATTRIBUTES_LINE_BYTES = 2047;

/** NTFS ignores a suffix of dots and spaces, and has short names. git ends an HFS+ name at invalid UTF-8. */
const createNamePattern = (names: string): RegExp =>
  new RegExp(String.raw`(?:^|\\)(?:${names})[. ]*(?:$|[:\\\ufffd-\uffff])`, 'i');
const DOT_GIT_PATTERN = createNamePattern(String.raw`\.git|git~1`);
const GITMODULES_PATTERN = createNamePattern(String.raw`\.gitmodules|gitmod~\d|(?=.{8})[gi7eba]{0,6}~\d{1,7}`);
const GITATTRIBUTES_PATTERN = createNamePattern(String.raw`\.gitattributes|gitatt~\d|(?=.{8})[gi7d29]{0,6}~\d{1,7}`);

/** Decodes the Latin-1 `name` as UTF-8, and removes the code points that HFS+ ignores. */
const normalizeName = (name: string): string =>
  Buffer.from(name, 'latin1')
    .toString()
    .replace(/\p{Default_Ignorable_Code_Point}/gu, '');

/** `idLength` is the number of hexadecimal digits in an object id. */
export function isValidCommit(content: Buffer, idLength: number): boolean {
  const idPattern = String.raw`[\da-f]{${idLength}}\n`;
  const headerPattern = new RegExp(
    `^tree ${idPattern}(?:parent ${idPattern})*author ${IDENT_PATTERN}committer ${IDENT_PATTERN}`,
  );
  const isHeaderTerminated = content.includes('\n\n') || content.at(-1) === 0x0a;
  return headerPattern.test(content.toString('latin1', 0, 2 ** 16)) && isHeaderTerminated && !content.includes(0);
}

export async function isValidTree(content: Buffer, idLength: number, yieldIfDue: Yielder): Promise<boolean> {
  const text = content.toString('latin1');
  const idPattern = String.raw`(?!\0{${idLength / 2}})[^]{${idLength / 2}}`;
  const entryPattern = new RegExp(String.raw`(${ENTRY_MODES.join('|')}) ([^\0/]{1,4095})\0${idPattern}`, 'y');
  const names = new Set(['.', '..']);
  for (let previousKey = ''; entryPattern.lastIndex < text.length; await yieldIfDue()) {
    const [, mode, name] = entryPattern.exec(text) ?? [];
    const sortKey = mode === '40000' ? `${name}/` : (name ?? '');
    if (!name || names.has(name) || sortKey < previousKey || DOT_GIT_PATTERN.test(normalizeName(name))) return false;
    names.add(name);
    previousKey = sortKey;
  }
  return true;
}

function isValidSubmoduleUrl(url: string): boolean {
  if (/^-|\n|%0a/i.test(url)) return false;
  // A relative URL must not be able to replace the host of the superproject's URL.
  const relativePrefix = /^(?:\.\.?[/\\])*/.exec(url)?.[0] ?? '';
  if (relativePrefix.includes('..')) return !/^[:/]/.test(url.slice(relativePrefix.length));
  const curlUrl = /^(?:http|ftp)s?(?:::(.*)|:\/\/.*)/s.exec(url);
  if (!curlUrl) return true;
  const target = curlUrl[1] ?? url;
  return /^[a-z]+:\/\/[^/\\]/i.test(target) && URL.canParse(target) && !!ignoreError(() => decodeURIComponent(target));
}

function isValidSubmoduleSetting({ section, subsection, name, value = '' }: GitSetting): boolean {
  if (section !== 'submodule' || subsection === undefined) return true;
  if (/^$|(?:^|[/\\])\.\.(?:$|[/\\])/.test(subsection)) return false;
  const key = name.toLowerCase();
  return key === 'url' ? isValidSubmoduleUrl(value) : !/^(?:path=-|update=!)/.test(`${key}=${value}`);
}

/** Checks an entry named `.gitmodules` or `.gitattributes`. `readFile` returns undefined unless it is a regular file. */
export function isValidGitFile(name: string, isSymlink: boolean, readFile: () => Buffer | undefined): boolean {
  const normalizedName = normalizeName(name);
  const [isModules, isAttributes] = [
    GITMODULES_PATTERN.test(normalizedName),
    GITATTRIBUTES_PATTERN.test(normalizedName),
  ];
  if (!isModules && (!isAttributes || isSymlink)) return true;
  const content = readFile();
  if (!content || content.length > (isModules ? MAX_GITMODULES_BYTES : MAX_GITATTRIBUTES_BYTES)) return false;
  const text = content.toString('latin1');
  if (isAttributes && text.split('\n').some((line) => line.length > MAX_GITATTRIBUTES_LINE_BYTES)) return false;
  if (!isModules) return true;
  const { settings, isValid } = parseConfig(content.toString());
  return isValid && settings.every(isValidSubmoduleSetting);
}
