/** Pure: removes credentials, proxies and host storage paths from a parsed settings file, and lists the settings. */
import { resolve } from 'node:path';
import { findCredentials } from '../../../common/redaction/credentials.ts';
import { expandHome } from '../../git/config.ts';
import {
  hasRandomText,
  isCredentialKey,
  isProxyKey,
  normalizeKey,
  removeJvmProperties,
  sanitizeUrls,
} from './credentials.ts';
import { isTable, type Table } from './formats.ts';
import { isJobWritable } from '../../path-trust.ts';
import type { SettingsHost } from './host-files.ts';
import type { SettingsDefinition } from './schema.ts';

export interface Setting {
  /** The names of the enclosing tables and of the setting, joined and normalized by `normalizeKey`. */
  readonly key: string;
  /** pip's section, such as `install`, which is not part of `key`. */
  readonly section: string;
  readonly value: string;
  /** False for a setting that only Cordon reads, such as the path of a cache. */
  readonly isVisible: boolean;
}

export interface SanitizeOptions {
  readonly definition: SettingsDefinition;
  readonly host: Pick<SettingsHost, 'home' | 'env' | 'untrustedRoots' | 'secretNames'>;
  readonly hasSections?: boolean;
  /** If set, the tool resolves a relative input against this directory, so the job gets an absolute path. */
  readonly baseDirectory?: string | undefined;
}

export interface SanitizedTable {
  readonly table: Table;
  readonly settings: Setting[];
  /** The keys from which a credential was removed. */
  readonly credentialKeys: string[];
}

/** A flag or a version, as in `always-auth=true`, or in `jsonwebtoken: ^9.0.0` where the key is a package's name. */
const NON_SECRET_VALUE = /^(?:true|false|yes|no|on|off|[01]|[~^<>=]{0,2}\d+\.\d+\.\d+|\d{4}-\d\d-\d\d(?:T[\d:.]+Z)?)$/i;

export function sanitizeTable(input: Table, options: SanitizeOptions): SanitizedTable {
  const { definition, host, hasSections = false, baseDirectory } = options;
  const settings: Setting[] = [];
  const credentialKeys: string[] = [];
  const expandVariables = (text: string): string =>
    text.replace(/\$\{(?:env\.)?([\w.]+)\}/g, (reference, name: string) =>
      name === 'HOME' || name === 'user.home' ? host.home : (host.env[name] ?? reference),
    );
  const isHostStorage = (key: string, value: string): boolean =>
    definition.storage.test(key) && /^[/~$]/.test(value) && !isJobWritable(host, resolve('/', value));
  const isRandomValue = (value: string): boolean =>
    definition.hasCustomKeys && !/^[/~-]|:\/\//.test(value) && hasRandomText(value);

  function sanitizeText(originalText: string, key: string, section: string, isSecret: boolean): string | undefined {
    // The job's tool expands the reference to the secret's placeholder.
    const referencedName = /^\$\{(?:env\.)?(\w+)\}$/.exec(originalText)?.[1] ?? '';
    if (host.secretNames.includes(referencedName)) return originalText;
    const expandedText = expandVariables(originalText);
    if (definition.ignored.test(key) || isHostStorage(key, expandedText)) {
      if (isSecret) credentialKeys.push(key);
      else settings.push({ key, section, value: expandedText, isVisible: false });
      return undefined;
    }
    const urlText = sanitizeUrls(expandedText);
    let hasCredential = urlText !== expandedText;
    let value = removeJvmProperties(urlText, (name, propertyValue) => {
      if (!definition.hasCustomKeys) return false;
      if (isHostStorage(normalizeKey(name), propertyValue)) {
        settings.push({ key: normalizeKey(name), section, value: propertyValue, isVisible: false });
        return true;
      }
      const isCredential =
        !NON_SECRET_VALUE.test(propertyValue) && (isCredentialKey(name) || isRandomValue(propertyValue));
      hasCredential ||= isCredential;
      return isCredential || isProxyKey(name);
    });
    const isRemoved =
      !NON_SECRET_VALUE.test(value) && (isSecret || isRandomValue(value) || findCredentials(value).length > 0);
    if (hasCredential || isRemoved) credentialKeys.push(key);
    if (isRemoved) return undefined;
    // Without a slash, the value of these keys is a program on PATH.
    const isRelativeInput =
      definition.inputs.test(key) && (value.includes('/') || !/(?:wrapper|linker|rustc)$/.test(key));
    if (baseDirectory && isRelativeInput && !value.includes('://'))
      value = resolve(baseDirectory, expandHome(value, host.home));
    settings.push({ key, section, value, isVisible: true });
    return value;
  }

  /** Returns undefined if nothing of `value` remains. `isSecret` is true if a key in `names` names a credential. */
  function sanitizeValue(value: unknown, names: readonly string[], isSecret: boolean): unknown {
    const section = hasSections ? (names[0] ?? '') : '';
    const key = normalizeKey(sanitizeUrls(names.slice(hasSections ? 1 : 0).join(' ')));
    if (Array.isArray(value)) {
      const items = value
        .map((item) => sanitizeValue(item, isTable(item) ? [...names, 'item'] : names, isSecret))
        .filter((item) => item !== undefined);
      // As in ["--token", "value"].
      const hasCredential =
        items.every((item) => typeof item === 'string') && findCredentials(items.join(' ')).length > 0;
      if (hasCredential) credentialKeys.push(key);
      return hasCredential || (items.length === 0 && value.length > 0) ? undefined : items;
    }
    if (isTable(value)) {
      const entries = Object.entries(value).flatMap(([name, child]) => {
        if (!isTable(child) && isProxyKey(name)) return [];
        // A registry or a scope may have any name, such as `auth`.
        const isPublic = /^(?:index|registry|replace-with|npm-registry-server|git|path|version)$/.test(
          normalizeKey(name),
        );
        const isSecretName = !/^[a-z]+:\/\//.test(name) && isCredentialKey(name);
        const sanitizedChild = sanitizeValue(child, [...names, name], isSecretName || (isSecret && !isPublic));
        return sanitizedChild === undefined ? [] : [[sanitizeUrls(name), sanitizedChild] as const];
      });
      if (/^https?:\/\//.test(names.at(-1) ?? '') && !isSecret)
        settings.push({ key, section, value: sanitizeUrls(names.at(-1) ?? ''), isVisible: true });
      const isEmptied = entries.length === 0 && Object.keys(value).length > 0 && (isSecret || names.length > 1);
      return isEmptied ? undefined : Object.fromEntries(entries);
    }
    if (value === null) return value;
    const text = value instanceof Date ? value.toISOString() : (value as string | number | boolean).toString();
    const sanitizedText = sanitizeText(text, key, section, isSecret);
    return sanitizedText === undefined || typeof value === 'string' ? sanitizedText : value;
  }

  return { table: sanitizeValue(input, [], false) as Table, settings, credentialKeys };
}
