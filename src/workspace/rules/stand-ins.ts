/** Pure functions that create stand-ins: the content that a job reads instead of a file with secrets. */
import { basename } from 'node:path';
import { parseEnv } from 'node:util';
import { findCredentials, isCredentialName, removeUrlCredentials } from '../../common/redaction/credentials.ts';
import { BASELINE } from '../../policy/baselines.ts';
import type { PathProperties } from './decide-access.ts';

const SETTING_NAME = /^\s*["']?([^=]+?)["']?\s*(?:=|:(?=\s|$)|\s)/;
const CREDENTIAL_SETTING = /(?:^|[:_])(?:key|otp|username|npmAuthIdent)$/i;
const VARIABLE_REFERENCE = /[=:]\s*["']?\$\{[\w?]+\}["']?\s*$/;

/** A larger file has no stand-in, since it is parsed on the daemon's thread for each query. */
const MAX_PARSED_BYTES = 32 * 1024;
const MAX_NAME_LENGTH = 256;

export function getStandInFormat(path: string, byteCount: number): PathProperties['standIn'] {
  if (byteCount > MAX_PARSED_BYTES) return undefined;
  const name = basename(path);
  if (BASELINE.credentials.settingsFiles.includes(name)) return 'settings';
  return BASELINE.credentials.dotenvFiles.test(name) ? 'dotenv' : undefined;
}

/** The names are commented out, so that a loader uses its defaults instead of empty values. */
export function createDotenvStandIn(text: string): string {
  const names = Object.entries(parseEnv(text))
    // The last line of an unquoted base64 block parses as a name.
    .filter(([name, value = '']) => /^[A-Z_][A-Z\d_]{0,63}$|^[a-z_]{1,32}$/.test(name) && /[^=]/.test(value))
    .map(([name]) => `# ${name}=\n`);
  return `# Cordon hides the values in this file from jobs.\n${names.join('')}`;
}

/** A line and its continuation lines. `visibleText` is the redacted text that a job reads. */
interface SettingsEntry {
  readonly originalText: string;
  readonly visibleText: string;
}

const getIndent = (line: string): number => line.search(/\S|$/);

/** Parses npm's INI and yarn's YAML. A credential is replaced by a numbered comment. */
function parseSettingsEntries(text: string): SettingsEntry[] {
  const lines = text.split('\n');
  const entries = [];
  for (let index = 0; index < lines.length;) {
    const line = lines[index++] ?? '';
    const name = SETTING_NAME.exec(line.trimStart().slice(0, MAX_NAME_LENGTH))?.[1] ?? '';
    const visibleText = removeUrlCredentials(line);
    const isCredential =
      isCredentialName(name) || CREDENTIAL_SETTING.test(name) || findCredentials(visibleText).length > 0;
    const isFlag = /[=:]\s*(?:true|false)\s*$/.test(line);
    if (!isCredential || isFlag || VARIABLE_REFERENCE.test(line)) {
      entries.push({ originalText: line, visibleText });
      continue;
    }
    const indent = getIndent(line);
    let originalText = line;
    while (getIndent(lines[index] ?? '') > indent) originalText += `\n${lines[index++]}`;
    entries.push({ originalText, visibleText: `${' '.repeat(indent)}# Cordon hides credential ${entries.length + 1}` });
  }
  return entries;
}

export const redactSettings = (text: string): string =>
  parseSettingsEntries(text)
    .map(({ visibleText }) => visibleText)
    .join('\n');

/** Reinserts the credentials of `hostText` into `editedText`. Returns undefined if a parent key was removed. */
export function restoreCredentials(hostText: string, editedText: string): string | undefined {
  if (editedText.length > MAX_PARSED_BYTES) return undefined;
  const entries = parseSettingsEntries(hostText);
  const lines = editedText.split('\n');
  for (const [index, { originalText, visibleText }] of entries.entries()) {
    if (originalText === visibleText) continue;
    const visibleIndex = lines.findIndex((line) => line.trimEnd() === visibleText.trimEnd());
    if (visibleIndex >= 0) {
      lines[visibleIndex] = originalText;
      continue;
    }
    // Tools drop comments when they rewrite the file.
    const parentEntry = entries
      .slice(0, index)
      .findLast(
        (entry) => /^\s*[^\s#]/.test(entry.visibleText) && getIndent(entry.visibleText) < getIndent(originalText),
      );
    const parentIndex = parentEntry ? lines.indexOf(parentEntry.visibleText) : lines.findLastIndex(Boolean);
    if (parentEntry && parentIndex < 0) return undefined;
    lines.splice(parentIndex + 1, 0, originalText);
  }
  return lines.join('\n');
}
