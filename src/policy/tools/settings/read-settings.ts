/** Reads one tool's variables and settings files, and generates sanitized copies for a job. */
import { basename, dirname, join } from 'node:path';
import { isMac } from '../../../common/platform.ts';
import { getErrorMessage, ignoreError } from '../../../common/protocol/refusal.ts';
import { quoteText } from '../../../common/protocol/validation.ts';
import { findCredentials } from '../../../common/redaction/credentials.ts';
import { expandHome } from '../../git/config.ts';
import { hasUntrustedLink, isJobWritable } from '../../path-trust.ts';
import type { GeneratedFile } from '../../plan.ts';
import type { Tool } from '../catalog.ts';
import { findUrls, normalizeKey, sanitizeGradleScript } from './credentials.ts';
import { FORMATS, isTable, type Table } from './formats.ts';
import { expandPath, isTrustedFile, type SettingsHost } from './host-files.ts';
import { sanitizeTable, type Setting } from './sanitize.ts';
import type { FileDefinition, SettingsDefinition } from './schema.ts';

export interface SourcedSetting extends Setting {
  /** False if a job could have chosen the value, which then must not widen the policy. */
  readonly isTrusted: boolean;
}

export interface UserToolSettings {
  readonly tool: Tool;
  /** In order of precedence, without those that a trusted source overrides. */
  readonly settings: SourcedSetting[];
  readonly env: Record<string, string>;
  readonly files: GeneratedFile[];
  /** The host's files that `files` replace. */
  readonly sources: { readonly path: string; readonly hasCredentials: boolean }[];
  readonly credentialKeys: string[];
  /** Why a file is not used. */
  readonly errors: string[];
}

const MAX_FILE_BYTES = 2 ** 20;

function mergeValues(override: unknown, base: unknown, arrayMergeMode: FileDefinition['arrays']): unknown {
  if (Array.isArray(override) && Array.isArray(base) && arrayMergeMode !== 'replace')
    return arrayMergeMode === 'prepend' ? override.concat(base) : base.concat(override);
  if (!isTable(override) || !isTable(base)) return override ?? base;
  const baseValues = new Map(Object.entries(base));
  const entries = Object.entries(override).map(
    ([key, value]) => [key, mergeValues(value, baseValues.get(key), arrayMergeMode)] as const,
  );
  return { ...base, ...Object.fromEntries(entries) };
}

/** Throws an error that does not quote the file. Returns undefined for a file that the user cannot read either. */
function readText(host: SettingsHost, path: string, encoding = 'utf-8'): string | undefined {
  const target = host.tracker.resolvePath(path);
  if (hasUntrustedLink(host, target)) throw new Error('the path resolves through a job-writable symlink');
  const bytes = host.tracker.readBytes(path, MAX_FILE_BYTES);
  if ((target.stats?.size ?? 0) > MAX_FILE_BYTES)
    throw new Error(`the file exceeds the limit of ${MAX_FILE_BYTES} bytes`);
  if (bytes?.includes(0)) throw new Error('the file contains a NUL byte');
  return bytes && new TextDecoder(encoding).decode(bytes).replace(/^\xef\xbb\xbf/, '');
}

/** Returns the value of a setting from a source that no job can write. */
export const findSettingValue = ({ settings }: Pick<UserToolSettings, 'settings'>, key: string): string | undefined =>
  settings.find((setting) => setting.isTrusted && setting.key === key)?.value;

export function readToolSettings(tool: Tool, definition: SettingsDefinition, host: SettingsHost): UserToolSettings {
  const result: UserToolSettings = {
    tool,
    settings: [],
    env: {},
    files: [],
    sources: [],
    credentialKeys: [],
    errors: [],
  };
  const addSettings = (settings: readonly Setting[], isTrusted: boolean, isAdditive: boolean): void => {
    const isOverridden = ({ key, section }: Setting): boolean =>
      result.settings.some((other) => other.isTrusted && other.key === key && [section, ''].includes(other.section));
    const effectiveSettings = settings.filter((setting) => isAdditive || !isOverridden(setting));
    result.settings.push(...effectiveSettings.map((setting) => ({ ...setting, isTrusted })));
  };

  const prefixPattern = new RegExp(`^${definition.variablePrefix}`, 'i');
  for (const [name, value] of Object.entries(host.env)) {
    if (
      !value ||
      !tool.variables.some((entry) => name === entry || (entry.endsWith('*') && name.startsWith(entry.slice(0, -1))))
    )
      continue;
    const settingName = name.replace(prefixPattern, '');
    const { table, settings, credentialKeys } = sanitizeTable({ [settingName]: value }, { definition, host });
    if (typeof table[settingName] === 'string') result.env[name] = table[settingName];
    // npx and `npm run` export the settings of the project's .npmrc.
    addSettings(settings, !(host.env.npm_config_user_agent && /^p?npm_config_/.test(name)), false);
    result.credentialKeys.push(...credentialKeys);
  }

  const getValue = (name: string): string | undefined =>
    /^[a-z]/.test(name) ? findSettingValue(result, normalizeKey(name)) : host.env[name];
  const isFile = (path: string): boolean => host.tracker.resolvePath(path).stats?.isFile() === true;

  /** Yields the existing sources of `file`. Lazy, since a setting in one file may name the next. */
  function* findSources(file: FileDefinition): Generator<{ path: string; isParent: boolean }> {
    const seenPaths = new Set<string>();
    for (const { paths, unless } of file.sources) {
      const overridePath = unless && getValue(unless);
      if (overridePath === 'off' || (overridePath && host.tracker.resolvePath(overridePath).stats)) continue;
      if (getValue('config_file') === '/dev/null') return;
      const template = paths.find((candidate) => expandPath(host, candidate, getValue).some(isFile)) ?? '';
      for (const path of expandPath(host, template, getValue).filter(isFile)) {
        const { path: realPath, links } = host.tracker.resolvePath(path);
        const isParent = template.startsWith('<parents>');
        // The tool reads a granted parent's file itself. A job in another workspace may have written any parent's.
        if (seenPaths.has(realPath) || (isParent && (host.isGranted(realPath) || realPath !== path))) continue;
        seenPaths.add(realPath);
        const variable = /^\$\{(\w+)[^/]*\}$/.exec(template.replace(/:-[^}]*/, ''))?.[1];
        const isJobWritableFile = isJobWritable(host, path);
        if (isJobWritableFile && variable && getValue(variable)) {
          // `path` is job-writable, so the variable refers to it directly.
          const name = /^[a-z]/.test(variable) ? (definition.variablePrefix + variable).toUpperCase() : variable;
          result.env[name] = path;
        } else if (!isJobWritableFile || links.length === 0) yield { path, isParent };
      }
    }
  }

  const reportFailure = (path: string, error: unknown): string => {
    const message = `Cordon cannot generate a credential-free copy of ${quoteText(path)}: ${getErrorMessage(error)}.`;
    result.errors.push(message);
    result.sources.push({ path, hasCredentials: true });
    return message.replace(/[^\w ./:-]/g, '');
  };

  function addScripts(file: FileDefinition, targetDirectory: string): void {
    for (const { path, isParent } of findSources(file)) {
      let content;
      try {
        const text = readText(host, path) ?? '';
        content = sanitizeGradleScript(text);
        const urls = content.split(/["']/).flatMap(findUrls);
        addSettings(
          urls.map((value) => ({ key: 'script-url', section: '', value, isVisible: true })),
          !isParent && isTrustedFile(host, path),
          true,
        );
        result.sources.push({ path, hasCredentials: /\bcredentials\b/.test(text) || findCredentials(text).length > 0 });
      } catch (error) {
        content = `error("${reportFailure(path, error)}")\n`;
        if (!path.endsWith('.kts')) content = `throw new GradleException${content.slice('error'.length)}`;
      }
      const targetPath = join(targetDirectory, basename(path));
      if (!result.files.some((other) => other.path === targetPath)) result.files.push({ path: targetPath, content });
    }
  }

  for (const file of definition.files) {
    const targetPath = expandHome((isMac && file.macosPath) || file.path, host.home);
    if (file.format === 'gradle-script') {
      addScripts(file, targetPath);
      continue;
    }
    const format = FORMATS[file.format];
    let mergedTable: Table | undefined;
    let failureMessage: string | undefined;
    for (const { path, isParent } of findSources(file)) {
      try {
        const text = readText(host, path, format.encoding);
        if (text === undefined) continue;
        const parsedTable = ignoreError(() => format.parse(text));
        if (!isTable(parsedTable)) throw new Error(`the file is not valid ${file.format}`);
        const { table, settings, credentialKeys } = sanitizeTable(parsedTable, {
          definition,
          host,
          hasSections: file.format === 'python-ini',
          baseDirectory: file.baseDirectory && join(dirname(path), file.baseDirectory),
        });
        mergedTable = mergeValues(mergedTable, table, file.arrays) as Table;
        addSettings(
          settings,
          !isParent && isTrustedFile(host, path),
          file.arrays === 'prepend' || file.format === 'xml',
        );
        result.credentialKeys.push(...credentialKeys);
        // A comment or a proxy URL may also contain a credential. The comments of Maven's stock settings.xml have example passwords.
        const searchedText = file.format === 'xml' ? format.stringify(parsedTable) : text;
        const hasCredentials = credentialKeys.length > 0 || findCredentials(searchedText).length > 0;
        result.sources.push({ path, hasCredentials });
      } catch (error) {
        failureMessage = reportFailure(path, error);
      }
    }
    const content = failureMessage
      ? format.createFailingFile(failureMessage)
      : mergedTable && format.stringify(mergedTable);
    if (content === undefined) continue;
    result.files.push({ path: targetPath, content: format.encoding ? Buffer.from(content, format.encoding) : content });
    if (file.variable) result.env[file.variable] = targetPath;
  }
  return result;
}
