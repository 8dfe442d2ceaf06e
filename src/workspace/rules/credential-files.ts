/** Pure functions that detect credential files by their content, and the copies of files by their names. */
import { basename, dirname, join } from 'node:path';
import { parseEnv } from 'node:util';
import { findCredentials } from '../../common/redaction/credentials.ts';
import { BASELINE } from '../../policy/baselines.ts';

const { markers, dotenvMarkers, minBytes, maxBytes } = BASELINE.credentials.content;
const createPattern = (texts: readonly string[]): RegExp =>
  new RegExp(texts.map((text) => RegExp.escape(text)).join('|'));
const MARKER_PATTERN = createPattern(markers);
const DOTENV_MARKER = createPattern(dotenvMarkers);
/** `\xef\xbb\xbf` is a byte order mark in latin1. */
const DOTENV_LINE = /^(?:\xef\xbb\xbf)?\s*(?:#|$|(?:export\s+)?[A-Za-z_][\w.]*\s*=)/;
const PUBLIC_NAME = /PUBLIC|PUBLISHABLE/;
/** A flag, a variable, a command substitution, or a template's placeholder. */
const NON_SECRET_VALUE = /^(?:true|false|.?)$|^[$`<{%]/i;
/** The maximum distance, in characters, from the start of a key to its value. */
const MAX_KEY_DISTANCE = 48;
const RANDOM_VALUE = /(?=[A-Za-z+/_-]{0,64}\d)[A-Za-z\d+/]{16}/;
const PLACEHOLDER_VALUE = /EXAMPLE|(.)\1{11}/;
/** Private keys with no PEM header. */
const OTHER_PRIVATE_KEY = /^(?:PuTTY-User-Key-File-\d: |AGE-SECRET-KEY-1[A-Z\d]{58})/m;
/** Header lines such as Proc-Type may precede the base64 body. */
const KEY_BODY = /PRIVATE KEY[A-Z ]{0,16}-----[^]{0,256}?[A-Za-z\d+/]{40}/;
const PUBLIC_BLOCK =
  /-----BEGIN ((?:TRUSTED )?CERTIFICATE(?: REQUEST)?|(?:RSA )?PUBLIC KEY|X509 CRL)-----[\w\s+/=]*-----END \1-----/g;
/** In a CA bundle, a comment or an underlined title precedes each certificate. */
const BUNDLE_COMMENT = /^(?:#.*|.*\r?\n=+)$/gm;
const MAX_BUNDLE_BYTES = 2 ** 20;

/** The broker has the same rule, in `get_suffix_length`. */
const COPY_SUFFIX = new RegExp(`(?<=.)(?:\\.~?\\d+|${createPattern(BASELINE.credentials.copySuffixes).source})$`, 's');
const MAX_SUFFIX_COUNT = 4;

export const MAX_INSPECTED_BYTES = maxBytes;

export const isInspectedSize = (size: number): boolean => size >= minBytes && size <= maxBytes;

/** If `text` has only comments and assignments, returns the literal values that it assigns to credentials. */
function findDotenvSecrets(text: string): string[] {
  if (!DOTENV_MARKER.test(text) || !text.split('\n').every((line) => DOTENV_LINE.test(line))) return [];
  return Object.entries(parseEnv(text.replace(/^\xef\xbb\xbf/, ''))).flatMap(([name, value = '']) => {
    const isSecret = /_UR[IL]$/.test(name) ? findCredentials(value).length > 0 : DOTENV_MARKER.test(`${name}=`);
    return isSecret && !PUBLIC_NAME.test(name) && !NON_SECRET_VALUE.test(value) ? value : [];
  });
}

/** Returns false for code that contains only a key's header or a token's prefix. */
export function isCredentialContent(content: Buffer): boolean {
  const text = isInspectedSize(content.length) ? content.toString('latin1') : '';
  if (findDotenvSecrets(text).length > 0) return true;
  if (!MARKER_PATTERN.test(text)) return false;
  if (OTHER_PRIVATE_KEY.test(text)) return true;
  return findCredentials(text).some(({ start, end, detectionMethod }) => {
    const value = text.slice(start, end);
    if (value.includes('PRIVATE KEY')) return KEY_BODY.test(value);
    const context = detectionMethod === 'format' ? value : text.slice(Math.max(0, start - MAX_KEY_DISTANCE), end);
    return MARKER_PATTERN.test(context) && RANDOM_VALUE.test(value) && !PLACEHOLDER_VALUE.test(value.slice(0, 64));
  });
}

/** Whether `content` is a credential file, with a credential that `knownContent` lacks. */
export function hasCredential(content: Buffer, knownContent: Buffer | undefined): boolean {
  if (!isCredentialContent(content)) return false;
  if (!knownContent) return true;
  const text = content.toString('latin1');
  const values = [...findDotenvSecrets(text), ...findCredentials(text).map(({ start, end }) => text.slice(start, end))];
  return OTHER_PRIVATE_KEY.test(text)
    ? !content.equals(knownContent)
    : values.some((value) => !knownContent.includes(value, 0, 'latin1'));
}

export function hasOnlyCertificates(path: string, content: Buffer): boolean {
  if (!/\.(?:pem|key)$/.test(path) || content.length > MAX_BUNDLE_BYTES) return false;
  const text = content.toString('latin1');
  const otherText = text.replace(PUBLIC_BLOCK, '');
  return otherText !== text && !otherText.includes('-----BEGIN') && otherText.replace(BUNDLE_COMMENT, '').trim() === '';
}

/** Returns the paths of which `path` may be a swap, backup or temporary copy, such as `a.key` for `.a.key.swp`. */
export function listOriginalPaths(path: string, foldCase: (text: string) => string): string[] {
  const names = [];
  for (let name = foldCase(basename(path)), count = 0; count < MAX_SUFFIX_COUNT && COPY_SUFFIX.test(name); count++) {
    name = name.replace(COPY_SUFFIX, '');
    names.push(name, ...(/^[.#]/.test(name) ? [name.slice(1)] : []));
  }
  return names.filter((name) => !/^\.{0,2}$/.test(name)).map((name) => join(dirname(path), name));
}
