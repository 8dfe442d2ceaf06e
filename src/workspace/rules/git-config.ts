/** Pure functions that redact a git config for jobs, and merge a job's edit into the host's config. */
import { findCredentials } from '../../common/redaction/credentials.ts';
import { BASELINE } from '../../policy/baselines.ts';
import { getSettingKey, parseConfig, type GitSetting, formatConfig } from '../../policy/git/config.ts';
import { redactSetting } from '../../policy/git/credentials.ts';

/** The maximum length to which a job can grow a config, which is parsed for each git command. */
const MAX_CONFIG_LENGTH = 256 * 1024;
/** git uses every value of these keys, or the first, so a later value does not replace an earlier one. */
const LIST_KEY = /\.(?:url|pushurl|helper|extraheader|insteadof|pushinsteadof)$|^include/;
const EMPTY_SECTION = /^\[.*\]\n(?=\[|(?![^]))/gm;

const formatSetting = (setting: GitSetting): string => formatConfig([{ ...setting, name: setting.name.toLowerCase() }]);
const getFullKey = (setting: GitSetting): string => formatSetting({ ...setting, value: undefined });

const hasCredential = (setting: GitSetting): boolean => {
  const redactedSetting = redactSetting(setting);
  return !redactedSetting || formatSetting(redactedSetting) !== formatSetting(setting);
};

/** Returns `text` unchanged if it contains no credential. */
export function redactGitConfig(text: string): string {
  const { settings } = parseConfig(text);
  const comments = text.match(/[#;].*/g)?.join('\n') ?? '';
  if (!settings.some(hasCredential) && findCredentials(comments).length === 0) return text;
  return formatConfig(settings.flatMap((setting) => redactSetting(setting) ?? []));
}

/** Accepts a path, `host:path`, or a URL with a built-in protocol. `ext::` and other remote helpers run programs. */
const isPlainAddress = (address: string): boolean =>
  !/^-|::|[\0-\x1f]/.test(address.replace(/\[[\da-f:]+\]/i, '')) && // eslint-disable-line no-control-regex
  (!address.includes('://') || /^(?:https?|ssh|git|file):\/\/(?!-)/.test(address));

/** `canBeWorktree` validates the value of `core.worktree`. */
export function isSafeSetting(setting: GitSetting, canBeWorktree: (path: string) => boolean): boolean {
  const key = getSettingKey(setting);
  const value = setting.value ?? '';
  if (!BASELINE.git.allowedKeys.has(key) || `${setting.subsection}${value}`.includes('\0')) return false;
  if (key === 'core.worktree') return canBeWorktree(value);
  return !/\.(?:url|pushurl|remote|pushremote|pushdefault)$/.test(key) || isPlainAddress(value);
}

/** The settings of `first` that `second` lacks, counting repetitions. */
function subtractSettings(first: readonly GitSetting[], second: readonly GitSetting[]): GitSetting[] {
  const remainingSettings = Map.groupBy(second, formatSetting);
  return first.filter((setting) => !remainingSettings.get(formatSetting(setting))?.pop());
}

export interface ConfigEdit {
  readonly hostText: string;
  /** Settings from earlier edits that are quarantined. */
  readonly quarantinedText: string;
  /** The config that the job read before its edit. `editedText` is the config that it wrote. */
  readonly baseText: string;
  readonly editedText: string;
  /** True if the policy lets jobs change any setting, so that only credentials are protected. */
  readonly allowsUnsafeSettings?: boolean;
}

export interface MergedConfig extends Pick<ConfigEdit, 'hostText' | 'quarantinedText'> {
  /** The keys of the job's changes that were not applied to `hostText`. */
  readonly withheldKeys: string[];
  /** The keys of the host's values that the job removed, and that git would continue to use. */
  readonly unremovedKeys: string[];
}

/**
 * Applies the difference between `baseText` and `editedText` to `hostText`, preserving the user's edits, comments and
 * credentials. The job's settings are serialized again, because git could parse its text differently.
 */
export function mergeGitConfig(edit: ConfigEdit, canBeWorktree: (path: string) => boolean): MergedConfig | undefined {
  if (edit.editedText.length > Math.max(MAX_CONFIG_LENGTH, edit.baseText.length)) return undefined;
  const [hostConfig, editedConfig] = [parseConfig(edit.hostText), parseConfig(edit.editedText)];
  if (!hostConfig.isValid || !editedConfig.isValid) return undefined;
  const baseSettings = parseConfig(edit.baseText).settings;
  const quarantinedSettings = parseConfig(edit.quarantinedText).settings;
  const removals = subtractSettings(baseSettings, editedConfig.settings);

  const removedSettings = new Set<GitSetting>();
  const preservedSettings: GitSetting[] = [];
  for (const removal of subtractSettings(removals, quarantinedSettings)) {
    const matchesRemoval = (setting: GitSetting): boolean =>
      formatSetting(redactSetting(setting) ?? setting) === formatSetting(removal);
    const hostSetting = hostConfig.settings.find((setting) => !removedSettings.has(setting) && matchesRemoval(setting));
    if (
      hostSetting &&
      (edit.allowsUnsafeSettings === true || isSafeSetting(hostSetting, () => true)) &&
      !hasCredential(hostSetting)
    )
      removedSettings.add(hostSetting);
    else if (hostSetting) preservedSettings.push(hostSetting);
  }

  // git sends an `http.extraheader` with no URL scope to every remote, including one that the job added.
  const hasUnscopedHeader = hostConfig.settings.some((setting) => getSettingKey(setting) === 'http.extraheader');
  const canReachHost = (setting: GitSetting): boolean =>
    (edit.allowsUnsafeSettings === true || isSafeSetting(setting, canBeWorktree)) &&
    !preservedSettings.some((hostSetting) => getFullKey(hostSetting) === getFullKey(setting)) &&
    !(hasUnscopedHeader && /^https?:/i.test(setting.value ?? ''));
  const additions = subtractSettings(editedConfig.settings, baseSettings);
  const hostAdditions = additions.filter(canReachHost);
  const withheldAdditions = additions.filter((setting) => !canReachHost(setting));
  // A deleted or renamed branch's settings have no effect.
  const isOverridden = (hostSetting: GitSetting): boolean =>
    getSettingKey(hostSetting).startsWith('branch.') ||
    (!LIST_KEY.test(getSettingKey(hostSetting)) &&
      withheldAdditions.some((setting) => getFullKey(setting) === getFullKey(hostSetting)));

  let text = hostConfig.normalizedText;
  for (const [setting, [start, end]] of [...hostConfig.ranges].reverse())
    if (removedSettings.has(setting))
      text = text.slice(0, start).replace(/[ \t]+$/, '') + text.slice(end).replace(/^\n/, '');
  if (removedSettings.size > 0) text = text.replace(EMPTY_SECTION, '');
  return {
    hostText: removedSettings.size + hostAdditions.length === 0 ? edit.hostText : appendSettings(text, hostAdditions),
    quarantinedText: formatConfig([...subtractSettings(quarantinedSettings, removals), ...withheldAdditions]),
    withheldKeys: [...new Set([...preservedSettings, ...withheldAdditions].map(getSettingKey))],
    unremovedKeys: [...new Set(preservedSettings.filter((setting) => !isOverridden(setting)).map(getSettingKey))],
  };
}

/** Appends `settings`, omitting the first section header if it equals the last one in `text`. */
export function appendSettings(text: string, settings: readonly GitSetting[]): string {
  const addition = formatConfig(settings);
  const body = text.replace(/(?<![\\\n])\n*$/, '\n').replace(/^\n$/, '');
  const lastHeader = body.match(/^\[.*\]\n/gm)?.at(-1);
  const lastSetting = parseConfig(body).settings.at(-1);
  const continuesSection =
    lastHeader && lastSetting && [addition, formatConfig([lastSetting])].every((part) => part.startsWith(lastHeader));
  return body + (continuesSection ? addition.slice(lastHeader.length) : addition);
}
