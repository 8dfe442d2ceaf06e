/** Gives jobs the user's settings for each tool of tools.yaml, without credentials. */
import { basename, dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { ignoreError } from '../../../common/protocol/refusal.ts';
import { quoteText } from '../../../common/protocol/validation.ts';
import { findCredentials } from '../../../common/redaction/credentials.ts';
import { isWithin } from '../../../os/paths.ts';
import { listSecretSources } from '../../environment.ts';
import { expandHome } from '../../git/config.ts';
import type { GrantSet } from '../../grant-set.ts';
import { isJobWritable } from '../../path-trust.ts';
import { findCoveringGrant, type GeneratedFile, type ReservedPath, type ToolNotice } from '../../plan.ts';
import type { Policy } from '../../policy.ts';
import { containsSystemFiles, isSandboxInternalPath } from '../../system-grants.ts';
import { TOOLS } from '../catalog.ts';
import { normalizeKey } from './credentials.ts';
import { findPrograms, isTrustedPath, type SettingsHost } from './host-files.ts';
import { addMavenFiles } from './maven.ts';
import { findSettingValue, readToolSettings, type UserToolSettings } from './read-settings.ts';
import { findRegistries, type Registries } from './registries.ts';

export interface ToolSettings {
  readonly tools: readonly UserToolSettings[];
  readonly env: Readonly<Record<string, string>>;
  readonly files: readonly GeneratedFile[];
  /** Settings files that have credentials and are inside a grant, such as /usr/local/etc/npmrc. */
  readonly hiddenFiles: readonly ReservedPath[];
  /** The other settings files of the host that `files` replace. Their parent directories have no symlinks. */
  readonly replacedFiles: readonly string[];
  readonly notices: readonly ToolNotice[];
  /** Set with `network.registries`. */
  readonly registries?: Registries;
}

type SettingsRequest = Omit<SettingsHost, 'secretNames' | 'isGranted'> & { readonly policy: Policy };

const MAX_INPUT_BYTES = 2 ** 20;

/** Returns the absolute paths in a value, which may be one path with spaces or a list. */
function findPaths(value: string, { home, tracker }: SettingsHost): string[] {
  const toPaths = (word: string): string[] => {
    const path = /^file:/.test(word) ? ignoreError(() => fileURLToPath(word)) : expandHome(word, home);
    return path?.startsWith('/') && tracker.resolvePath(path).stats ? [path] : [];
  };
  const wholePaths = toPaths(value);
  return wholePaths.length > 0 ? wholePaths : value.split(/[\s,|=]+/).flatMap(toPaths);
}

/** Returns why `path`, which a setting names as an input, is not granted. */
function findGrantRefusalReason(path: string, host: SettingsHost): string | undefined {
  const { path: realPath, stats } = host.tracker.resolvePath(path);
  if (!isTrustedPath(host, path)) return 'a job could have changed a symlink to it';
  if (isWithin(host.home, realPath) || containsSystemFiles(realPath) || isSandboxInternalPath(realPath))
    return 'it contains the home directory or system files';
  if (!stats?.isFile() && !stats?.isDirectory()) return 'it is not a file or a directory';
  const content = stats.isFile() ? host.tracker.readBytes(realPath, MAX_INPUT_BYTES) : undefined;
  const hasCredential = content && !content.includes(0) && findCredentials(content.toString()).length > 0;
  return hasCredential ? 'it contains a credential' : undefined;
}

/** Grants the paths that the tool's `inputs` name. Returns a message for each other path that a job cannot read. */
function grantInputs({ tool, settings }: UserToolSettings, host: SettingsHost, grants: GrantSet): string[] {
  return settings.flatMap(({ key, value, isTrusted, isVisible }) =>
    (isVisible ? findPaths(value, host) : []).flatMap((path) => {
      const target = host.tracker.resolvePath(path);
      if (host.isGranted(target.path) && target.links.length === 0) return [];
      const isInput = isTrusted && tool.settings?.inputs.test(key);
      const refusalReason = isInput ? findGrantRefusalReason(path, host) : 'the policy does not grant it';
      if (!refusalReason)
        grants.add(target, { access: 'read', source: 'toolchain', rule: `${tool.name}'s setting ${key}` });
      if (!refusalReason || host.isGranted(target.path)) return [];
      return `${tool.name}'s setting ${key} names ${quoteText(path)}, which jobs cannot read: ${refusalReason}. To allow it, add it to filesystem.read.`;
    }),
  );
}

function createNotices(toolSettings: UserToolSettings, pathMessages: readonly string[]): ToolNotice[] {
  const { tool, settings, credentialKeys, errors } = toolSettings;
  const variableMessages = settings.flatMap(({ key, value, isVisible }) => {
    const name = isVisible && /\$\{(?:env\.)?([A-Z]\w*)\}/.exec(value)?.[1];
    return name
      ? `${tool.name}'s setting ${key} refers to $${name}, which a job has only through env.pass or secrets.`
      : [];
  });
  const { programs } = tool;
  const notices: ToolNotice[] = [...errors, ...pathMessages, ...variableMessages].map((text) => ({ programs, text }));
  if (credentialKeys.length > 0) {
    const keyList = quoteText([...new Set(credentialKeys)].join(', '));
    const text = `Jobs get ${tool.name}'s settings without the credentials in ${keyList}. To authenticate to a registry, add the token to the policy's secrets.`;
    notices.push({ programs, text, isAboutCredentials: true });
  }
  return notices;
}

/** Adds to `grants` the paths that the settings name as inputs. */
export function resolveToolSettings({ policy, ...request }: SettingsRequest, grants: GrantSet): ToolSettings {
  if (!policy.toolchains && !policy.registries)
    return { tools: [], env: {}, files: [], hiddenFiles: [], replacedFiles: [], notices: [] };
  const existingGrants = grants.buildGrants();
  const isGranted = (path: string): boolean => findCoveringGrant(existingGrants, path) !== undefined;
  const secretSources = listSecretSources(policy);
  const env = Object.fromEntries(Object.entries(request.env).filter(([name]) => !secretSources.includes(name)));
  const host = { ...request, env, secretNames: Object.keys(policy.secrets), isGranted };
  const tools = TOOLS.flatMap((tool) => (tool.settings ? readToolSettings(tool, tool.settings, host) : []));
  const files = tools.flatMap((toolSettings) => toolSettings.files);
  const sources = tools
    .flatMap((toolSettings) => toolSettings.sources)
    .map((source) => ({
      ...source,
      path: join(host.tracker.resolvePath(dirname(source.path)).path, basename(source.path)),
    }));
  // The user may grant a file in the home directory. A toolchain's grant there must not include its credentials.
  const isExposed = (path: string): boolean => {
    const grant = findCoveringGrant(existingGrants, path);
    return (
      grant !== undefined && !isJobWritable(host, path) && (grant.source !== 'policy' || !isWithin(path, host.home))
    );
  };
  const usesMaven = findPrograms(host, 'mvn').length > 0 || host.tracker.resolvePath(`${host.home}/.m2`).stats;
  return {
    tools,
    env: Object.fromEntries(tools.flatMap((toolSettings) => Object.entries(toolSettings.env))),
    files: usesMaven ? addMavenFiles(files, host.home) : files,
    replacedFiles: [...new Set(sources.map(({ path }) => path).filter((path) => !isGranted(path)))],
    hiddenFiles: sources
      .filter(({ path, hasCredentials }) => hasCredentials && isExposed(path))
      .map(({ path }) => ({ path, effect: 'hide', reason: "credentials in a tool's settings" })),
    notices: tools.flatMap((toolSettings) => createNotices(toolSettings, grantInputs(toolSettings, host, grants))),
    ...(policy.registries && { registries: findRegistries(tools, host) }),
  };
}

/**
 * Returns the user's value of a setting, even one omitted for jobs, such as `getToolSetting(settings, 'pnpm',
 * 'store-dir')`. `key` may be in any case style, with its tables: `settings.localRepository`. A `~` is not expanded.
 */
export function getToolSetting({ tools }: ToolSettings, toolName: string, key: string): string | undefined {
  const toolSettings = tools.find(({ tool }) => tool.name === toolName);
  return toolSettings && findSettingValue(toolSettings, normalizeKey(key));
}
