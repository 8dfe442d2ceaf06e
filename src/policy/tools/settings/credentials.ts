/** Pure functions that remove credentials from the values of settings. */
import { findCredentials } from '../../../common/redaction/credentials.ts';

/** Replaces a token in a URL's path, so that the request fails instead of reaching another repository. */
const REDACTED_SEGMENT = 'CORDON-REMOVED-TOKEN';

const CREDENTIAL_KEY_PATTERN =
  /token|secret|passw|passphrase|credential|apikey|keyring|keyfile|webhook|(?:^|-)(?:pass|pwd?|creds?|auth|authorization|bearer|otp|pat|pin|salt|jwt|dsn|cookie|headers?|key|username|login)(?:-|$)|(?:^|-)user$/;
/** A job reaches the user's proxy through the gateway, and never directly. */
const PROXY_KEY_PATTERN =
  /^(?:system-prop-)?(?:http-)?(?:https?-?|socks-?)?(?:non?-?)?proxy(?:-(?:hosts?|port|server|set|url|user|pass\w*))?$/;
const URL_PATTERN = /(?:[a-z][a-z\d+]{0,16}:|^)\/\/(?:(?![,|](?:[a-z]+:\/\/|direct\b|off\b))\S)+/gi;
/** The second alternative is a password with an unescaped slash. */
const USER_INFO_PATTERN = /(?<=^[^/]*\/\/)(?:[^/@:]*:(?!\d+(?:\/|$)).*|[^/]*)@/;
const PUBLIC_PARAMETER = /^[?&#](?:rev|branch|tag|subdirectory|egg|sha\d+)=/;
const UUID_PATTERN = /[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}/i;
const IDENTIFIER_PATTERN = /^(?:[A-Z]?[a-z]+(?:[A-Z][a-z]{2,})*|[A-Z]+)\d{0,8}$/;
const SHELL_WORD_PATTERN = /(?:"[^"]*"|'[^']*'|\S)+/g;

/** Returns a setting's name as lowercase words: `npmAuthToken` and `NPM_AUTH_TOKEN` give `npm-auth-token`. */
export const normalizeKey = (name: string): string =>
  name
    .replace(/(?<=[a-z\d])(?=[A-Z])/g, '-')
    .toLowerCase()
    .replace(/[^a-z\d@]+/g, '-')
    .replace(/^-|-$/g, '');

/** In npm's `@scope:registry` and `//host/:_authToken`, only the text after the colon names the setting. */
export const isCredentialKey = (name: string): boolean =>
  CREDENTIAL_KEY_PATTERN.test(normalizeKey(name.replace(/^(?:@|\/\/).*:/, '')));

export const isProxyKey = (name: string): boolean => PROXY_KEY_PATTERN.test(normalizeKey(name));

/** Returns true if `text` contains a UUID or a long sequence that is not made of words. */
export function hasRandomText(text: string): boolean {
  const isMixedCase = (word: string): boolean => (word.match(/[a-z](?=[A-Z\d])|\d(?=[A-Z])/g)?.length ?? 0) >= 4;
  return (
    UUID_PATTERN.test(text) ||
    (text.match(/[A-Za-z\d]{14,}/g) ?? []).some((word) => !IDENTIFIER_PATTERN.test(word)) ||
    (text.match(/[\w-]{16,}/g) ?? []).some((word) => /[A-Z]/.test(word) && /\d/.test(word) && isMixedCase(word))
  );
}

function sanitizeUrl(url: string): string {
  const userInfo = USER_INFO_PATTERN.exec(url)?.[0] ?? '';
  const isSshUser = /^(?:\w+\+)?ssh:/.test(url) && !userInfo.includes(':');
  const [, origin = '', path = '', parameters = ''] =
    /^([^/]*\/\/[^/?#]*)([^?#]*)(.*)$/.exec(isSshUser ? url : url.replace(USER_INFO_PATTERN, '')) ?? [];
  if (/^file:/i.test(origin)) return origin + path;
  const segments = path.split('/').map((segment, index, allSegments) => {
    const isLabelled = /^(?:t|tokens?|auth|priv|key)$/i.test(allSegments[index - 1] ?? '') && segment.length >= 8;
    const isToken = isLabelled || hasRandomText(segment) || findCredentials(segment).length > 0;
    return isToken ? REDACTED_SEGMENT : segment;
  });
  const publicParameters = parameters.split(/(?=[?&#])/).filter((parameter) => PUBLIC_PARAMETER.test(parameter));
  return origin + segments.join('/') + publicParameters.join('').replace(/^&/, '?');
}

export const findUrls = (text: string): string[] => text.match(URL_PATTERN) ?? [];

/** Removes the user information, the query and the tokens in the path of each URL in `text`. */
export const sanitizeUrls = (text: string): string => text.replace(URL_PATTERN, sanitizeUrl);

/** Removes each `-Dname=value` and `-Pname=value` of a JVM command line for which `isRemoved` returns true. */
export const removeJvmProperties = (text: string, isRemoved: (name: string, value: string) => boolean): string =>
  text.replace(SHELL_WORD_PATTERN, (word) => {
    const [, name, value = ''] = /^["']?-[DP]([\w.-]+)=(.*)$/s.exec(word) ?? [];
    return name !== undefined && isRemoved(name, value) ? '' : word;
  });

const SCRIPT_TOKEN = /\/\/.*|\/\*[^]*?\*\/|"""[^]*?"""|'''[^]*?'''|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'/g;
const CREDENTIALS_BLOCK =
  /(?<![\w.])(?:credentials|authentication)\s*(?:\([^()]*\)\s*)?\{(?:[^{}]|\{[^{}]*\})*\}|(?<![\w.])credentials\s*\([^()]*\)/g;

/**
 * Returns a Groovy or Kotlin script without its comments and `credentials` blocks. Throws if a credential may remain:
 * in a script that mentions credentials, any string except a URL could be one.
 */
export function sanitizeGradleScript(script: string): string {
  const literals: string[] = [];
  const code = script.replace(SCRIPT_TOKEN, (token) =>
    token.startsWith('/') ? ' ' : `\0${literals.push(token) - 1}\0`,
  );
  const publicCode = code.replace(CREDENTIALS_BLOCK, '');
  const getLiteral = (index: string): string => {
    const [, quote = '', content = ''] = /^("""|'''|.)(.*)\1$/s.exec(literals[Number(index)] ?? '') ?? [];
    return quote + sanitizeUrls(content) + quote;
  };
  const publicLiterals = [...publicCode.matchAll(/\0(\d+)\0/g)].map(([, index = '']) => getLiteral(index));
  const otherLiterals = publicLiterals.filter((literal) => !/^["'](?:https?|file):\/\/\S+$/.test(literal));
  // Java's system properties, such as user.home, are not credentials.
  const words = [code, ...otherLiterals].join(' ').match(/\buser\.(?:home|dir)\b|\w+/g) ?? [];
  const mentionsCredentials = words.some(isCredentialKey);
  const sanitizedScript = publicCode.replace(/\0(\d+)\0/g, (_, index: string) => getLiteral(index));
  // A slash may start a Groovy string.
  const hasOtherStrings = otherLiterals.length > 0 || publicCode.includes('/');
  if (
    (mentionsCredentials && hasOtherStrings) ||
    otherLiterals.some(hasRandomText) ||
    findCredentials(sanitizedScript).length > 0
  )
    throw new Error('it may contain a credential outside a credentials block');
  return sanitizedScript;
}
