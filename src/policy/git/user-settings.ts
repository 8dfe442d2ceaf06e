/** Builds the git settings of a sandbox from the user's config files and environment variables. */
import { dirname, join, resolve } from 'node:path';
import type { Denial } from '../../common/protocol/results.ts';
import { BASELINE } from '../baselines.ts';
import { hasUntrustedLink } from '../path-trust.ts';
import { isWritable, type GeneratedFile, type ReservedPath } from '../plan.ts';
import { formatConfig, type GitSetting, readConfig } from './config.ts';
import type { GitHost } from './named-paths.ts';
import { overrideRepositorySettings } from './repository-settings.ts';
import { SettingsCopier, type SettingSource } from './settings-copier.ts';

type Variables = Readonly<Record<string, string | undefined>>;

export interface GitSettingsRequest {
  /** The caller's variables that match TOOL_VARIABLES. */
  readonly env: Variables;
  readonly searchPath: string;
  /** The XDG_CONFIG_HOME of the caller or else the daemon. The host's git may run with either. */
  readonly configHome?: string | undefined;
  readonly workspace: string | undefined;
  /** The git directory of the workspace. */
  readonly gitDirectory: string | undefined;
  /** True for a policy that grants no files. Jobs then get only the settings in `identitySections`. */
  readonly isRestricted: boolean;
}

export interface UserGitSettings {
  readonly generatedFiles: readonly GeneratedFile[];
  readonly env: Readonly<Record<string, string>>;
  readonly hiddenPaths: readonly ReservedPath[];
  readonly denialsByMarker: ReadonlyMap<string, Denial>;
  /** All settings, including those of every includeIf regardless of its condition. */
  readonly allSettings: GitSetting[];
  /** The paths of the host's config files, with their included files. */
  readonly hostFiles: string[];
}

const SYSTEM_CONFIG = '/etc/gitconfig';
const MAX_ENV_SETTINGS = 1000;
/** The variables that a job gets unchanged. */
const PASSED_VARIABLES = /^(?:GIT_(?:AUTHOR|COMMITTER|DEFAULT|LFS|NOTES|ATTR)_|EMAIL$)/;

function createSetting(key: string, value: string): GitSetting {
  const [, section = '', subsection, name = ''] = /^([^.]*)(?:\.(.*))?\.([^.]*)$/s.exec(key) ?? [];
  return { section: section.toLowerCase(), subsection, name, value };
}

const formatKey = ({ section, subsection, name }: GitSetting): string =>
  [section, subsection, name].filter((part) => part !== undefined).join('.');

/** Returns the system config of the git on `searchPath`. Homebrew's and conda's is under their prefix. */
function findSystemConfig(searchPath: string, host: GitHost): string {
  const { tracker } = host;
  const directories = searchPath.split(':').filter((entry) => entry.startsWith('/'));
  const program = directories
    .values()
    .map((directory) => tracker.resolvePath(join(directory, 'git')))
    .find(({ stats }) => stats?.isFile());
  const programPaths = program && !hasUntrustedLink(host, program) ? [...program.links, program] : [];
  const files = programPaths
    .filter(({ path }) => path.endsWith('/bin/git'))
    .map(({ path }) => join(dirname(dirname(path)), 'etc/gitconfig'));
  return files.find((file) => tracker.resolvePath(file).stats) ?? SYSTEM_CONFIG;
}

function parseEnvSettings(env: Variables): GitSetting[] {
  const length = Math.min(Number(env.GIT_CONFIG_COUNT) || 0, MAX_ENV_SETTINGS);
  return Array.from({ length }, (_, index) =>
    createSetting(env[`GIT_CONFIG_KEY_${index}`] ?? '', env[`GIT_CONFIG_VALUE_${index}`] ?? ''),
  );
}

/** Adds the grants that the settings need to `host.grantSet`. */
export function resolveUserGitSettings(request: GitSettingsRequest, host: GitHost): UserGitSettings {
  const { home, tracker } = host;
  const { env, gitDirectory, isRestricted } = request;
  const resolveVariable = (name: string): string | undefined =>
    env[name] === undefined ? undefined : resolve(request.workspace ?? '/', env[name]);
  const userConfig = join(home, '.gitconfig');
  const xdgDirectory = join(env.XDG_CONFIG_HOME?.startsWith('/') ? env.XDG_CONFIG_HOME : join(home, '.config'), 'git');
  const globalOverride = resolveVariable('GIT_CONFIG_GLOBAL');
  const globalFiles = globalOverride ? [globalOverride] : [join(xdgDirectory, 'config'), userConfig];
  const installedSystemFile = findSystemConfig(request.searchPath, host);
  const systemFile = resolveVariable('GIT_CONFIG_SYSTEM') ?? installedSystemFile;
  const hasSystemConfig = /^(?:|0+|false|no|off)$/i.test(env.GIT_CONFIG_NOSYSTEM ?? '');

  const sshSocket = env.SSH_AUTH_SOCK?.startsWith('/') ? tracker.resolvePath(env.SSH_AUTH_SOCK).path : undefined;
  const gnupgHome = tracker.resolvePath(resolveVariable('GNUPGHOME') ?? join(home, '.gnupg'));
  const copier = new SettingsCopier(host, sshSocket, gnupgHome);
  const { paths, fileSet } = copier;
  const sections = isRestricted ? BASELINE.git.identitySections : undefined;
  const createSource = (file: string): SettingSource => ({ file, isTrusted: true, sections });
  const copySettings = (settings: readonly GitSetting[], file: string): GitSetting[] =>
    settings.flatMap((setting) => copier.copySetting(setting, createSource(file)) ?? []);

  const systemText = hasSystemConfig ? copier.copyConfig(systemFile, createSource(systemFile)) : '';
  const globalText = globalFiles
    .map((file) => copier.copyConfig(file, { ...createSource(file), isProtected: !globalOverride }))
    .join('');
  const hostEnvSettings = parseEnvSettings(env);
  // The host's git may run with another environment, so the default files count too.
  const configHomes = [join(home, '.config'), ...(request.configHome?.startsWith('/') ? [request.configHome] : [])];
  const defaultConfigs = [SYSTEM_CONFIG, userConfig, ...configHomes.map((directory) => join(directory, 'git/config'))];
  const files = [...new Set([...defaultConfigs, systemFile, ...globalFiles])].filter(
    (file) => file !== request.workspace,
  );
  const configs = files.map((file) => readConfig(file, { home, tracker }));
  const allSettings = [...configs.flatMap(({ settings }) => settings), ...hostEnvSettings];
  const envSettings = [
    ...(gitDirectory ? overrideRepositorySettings(gitDirectory, allSettings, copier, host) : []),
    ...copySettings(hostEnvSettings, 'GIT_CONFIG_COUNT'),
  ];
  const templateDirectory = env.GIT_TEMPLATE_DIR && createSetting('init.templateDir', env.GIT_TEMPLATE_DIR);
  if (templateDirectory) envSettings.push(...copySettings([templateDirectory], 'GIT_TEMPLATE_DIR'));

  const defaultFiles = Object.entries({ 'core.excludesFile': 'ignore', 'core.attributesFile': 'attributes' })
    .map(([key, name]) => createSetting(key, join(xdgDirectory, name)))
    .filter(({ value = '' }) => tracker.resolvePath(value).stats);
  const defaultSigners = [createSetting('gpg.program', 'gpg'), createSetting('gpg.ssh.program', 'ssh-keygen')];
  const defaults = [
    // In a user namespace other users' files have an unmapped owner, which fails git's safe.directory check.
    createSetting('safe.directory', '*'),
    ...(isRestricted ? [] : copySettings([...defaultFiles, ...defaultSigners], SYSTEM_CONFIG)),
    // If a filter that is not `required` fails, git records the unfiltered content. A required one needs both commands.
    ...[...copier.filterNames].flatMap((name) =>
      Object.entries({ clean: 'cat', smudge: 'cat', required: 'true' }).map(([key, value]) =>
        createSetting(`filter.${name}.${key}`, value),
      ),
    ),
  ];

  const jobEnv: Record<string, string> = {};
  for (const [name, value] of Object.entries(env))
    if (value !== undefined && PASSED_VARIABLES.test(name)) jobEnv[name] = value;
  if (sshSocket && copier.sockets.includes(sshSocket)) jobEnv.SSH_AUTH_SOCK = sshSocket;
  if (installedSystemFile !== SYSTEM_CONFIG) jobEnv.GIT_CONFIG_SYSTEM = SYSTEM_CONFIG;
  // A grant of ~/.gitconfig replaces the copy. The host's file names paths that jobs cannot read.
  if (paths.isGranted({ path: userConfig }) && (globalOverride || !isWritable(paths, userConfig)))
    jobEnv.GIT_CONFIG_GLOBAL = fileSet.addFile('global', globalText);
  for (const [index, setting] of envSettings.entries()) {
    jobEnv.GIT_CONFIG_COUNT = String(index + 1);
    jobEnv[`GIT_CONFIG_KEY_${index}`] = formatKey(setting);
    jobEnv[`GIT_CONFIG_VALUE_${index}`] = setting.value ?? '';
  }

  return {
    generatedFiles: [
      { path: SYSTEM_CONFIG, content: formatConfig(defaults) + systemText },
      { path: userConfig, content: globalText },
      ...fileSet.files,
    ],
    env: jobEnv,
    hiddenPaths: paths.hiddenPaths,
    denialsByMarker: fileSet.denialsByMarker,
    allSettings,
    hostFiles: [...files, ...configs.flatMap(({ includedPaths }) => includedPaths)],
  };
}
