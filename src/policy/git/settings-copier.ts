/** Rewrites the user's git config files for a sandbox. Each keeps its includes, so git evaluates their conditions. */
import { dirname, join, resolve } from 'node:path';
import { escape } from 'minimatch';
import type { ResolvedPath } from '../../os/fs-dependency-tracker.ts';
import { BASELINE } from '../baselines.ts';
import { quoteForShell } from '../generated-files.ts';
import { hasUntrustedLink, isTrustedContent, isTrustedLocation } from '../path-trust.ts';
import { expandHome, formatConfig, getSettingKey, type GitSetting, MAX_INCLUDED_FILES, parseConfig } from './config.ts';
import { redactSetting } from './credentials.ts';
import { GIT_RUNTIME_DIRECTORY, GitFileSet } from './file-set.ts';
import { type GitHost, NamedPaths } from './named-paths.ts';
import { createGpgSigner, createSshSigner, readPublicKey, type SigningHost } from './signing.ts';

/** The origin of a setting. */
export interface SettingSource {
  /** The config file, or the name of the environment variable. */
  readonly file: string;
  /** False if jobs can write the source. The paths that it names are then neither copied nor granted. */
  readonly isTrusted: boolean;
  /** True for a default config file and its includes, which `protectGit` protects from the jobs of every workspace. */
  readonly isProtected?: boolean;
  /** If set, only the settings of these sections are copied. */
  readonly sections: readonly string[] | undefined;
}

const { omittedKeys, fileKeys, programKeys, recordedSections, hooks } = BASELINE.git;
const SIGNER_KEY_PATTERN = /^gpg\.(?:\*\.)?program$/;
/** A path that does not depend on the repository or on git's installation. */
const HOST_PATH_PATTERN = /^(:\(optional\))?((?:\/|~(?:\/|$)).*)$/s;
/** The words of a shell command that are host paths. */
const COMMAND_PATH_PATTERN =
  /"((?:\/|\$HOME\/|\$\{HOME\}\/)[^"]*)"|'(\/[^']*)'|(?<![^\s!=;&|(])((?:~|\$HOME|\$\{HOME\})?\/[^\s;&|()]+)/g;

const isProgramKey = (key: string): boolean => programKeys.has(key) || programKeys.has(key.replace(/\..*/, ''));

export class SettingsCopier {
  readonly fileSet = new GitFileSet();
  readonly paths: NamedPaths;
  /** The names of the filter drivers in the copied settings. */
  readonly filterNames = new Set<string>();
  /** The paths of the granted sockets. */
  readonly sockets: readonly string[];
  readonly #host: GitHost;
  readonly #signingHost: SigningHost;
  readonly #includePaths = new Map<string, string>();

  constructor(host: GitHost, sshSocket: string | undefined, gnupgHome: ResolvedPath) {
    this.#host = host;
    this.paths = new NamedPaths(host, this.fileSet);
    this.sockets = this.paths.grants.filter(({ source }) => source === 'socket').map(({ path }) => path);
    const trustedGnupgHome = this.paths.isTrusted(gnupgHome) ? gnupgHome.path : undefined;
    this.#signingHost = { sockets: this.sockets, sshSocket, gnupgHome: trustedGnupgHome, tracker: host.tracker };
  }

  /** Returns the text of the sandbox's copy of the config `file`. `parent` is the source that names the file. */
  copyConfig(file: string, parent: Omit<SettingSource, 'file'>): string {
    const { tracker } = this.#host;
    const target = tracker.resolvePath(file);
    const text = tracker.readText(file);
    const isTrusted =
      parent.isTrusted && (parent.isProtected ? isTrustedLocation : isTrustedContent)(this.#host, target);
    // A job may have chosen the file, with an include or a symlink.
    const isJobControlled = !parent.isTrusted || hasUntrustedLink(this.#host, target);
    const source = {
      ...parent,
      file,
      isTrusted,
      sections: parent.sections ?? (isJobControlled ? recordedSections : undefined),
    };
    const { settings, isValid } = parseConfig(text ?? '');
    const copiedText = formatConfig(settings.flatMap((setting) => this.copySetting(setting, source) ?? []));
    const isTooLarge = text === undefined && target.stats?.isFile() && target.stats.size > 2 ** 20;
    if (isValid && !isTooLarge) return copiedText;
    // git reports this line as an error, as it does for the host's file.
    return `${copiedText}! ${JSON.stringify(file)} ${isTooLarge ? 'is larger than 1 MB' : 'has a syntax error'}\n`;
  }

  /** Returns undefined if the sandbox omits the setting. */
  copySetting(hostSetting: GitSetting, source: SettingSource): GitSetting | undefined {
    const key = getSettingKey(hostSetting);
    const { section, subsection } = hostSetting;
    if (omittedKeys.has(key.replace('.*.', '.')) || omittedKeys.has(section)) return undefined;
    if (source.sections?.includes(section) === false) return undefined;
    if (section === 'filter' && subsection !== undefined) this.filterNames.add(subsection);

    const setting = redactSetting(hostSetting);
    if (!setting && isProgramKey(key)) {
      // Without its driver, git would record other content and succeed.
      const target = [section, subsection, hostSetting.name].filter(Boolean).join('.');
      const hint = `This git setting contains a credential, so jobs cannot run it. Move the credential out of ${source.file}.`;
      const command = this.fileSet.createFailureCommand({ kind: 'read', target, rule: 'git settings', hint });
      const script = this.fileSet.addScript(this.fileSet.createName('command', target), [command]);
      return { ...hostSetting, value: `${section === 'alias' ? '!' : ''}'${script}'` };
    }
    if (setting?.value === undefined) return setting;
    if (key === 'include.path' || key === 'includeif.*.path') return this.#copyInclude(setting, setting.value, source);
    const value = this.#copyValue(key, setting.value, source);
    return {
      ...setting,
      value: SIGNER_KEY_PATTERN.test(key) ? this.#createSigner(value, subsection === 'ssh') : value,
    };
  }

  /** Returns the value of core.hooksPath in the sandbox. If jobs cannot read `target`, each of its hooks fails. */
  #copyHooksPath(target: ResolvedPath, isTrusted: boolean): string {
    if (this.paths.isGranted(target) && !(isTrusted && this.paths.isTrusted(target))) return target.path;
    if ((isTrusted && this.paths.grantDirectory(target, 'core.hooksPath')) || this.paths.isGranted(target))
      return target.path;
    return this.wrapHooks(target);
  }

  /** Returns a directory with a script for each hook in `target`. It runs the hook, or fails if jobs cannot read that. */
  wrapHooks(target: ResolvedPath): string {
    const { tracker } = this.#host;
    const directory = this.fileSet.createName('hooks', target.path);
    const initialFileCount = this.fileSet.files.length;
    for (const name of tracker.listNames(target.path).filter((entry) => hooks.includes(entry))) {
      const path = join(target.path, name);
      const hook = tracker.resolvePath(path);
      // git ignores a hook that is not executable.
      if (!((hook.stats?.mode ?? 0) & 0o111)) continue;
      const deniedPath = [target, hook].find((entry) => !this.paths.isGranted(entry))?.path;
      const command = deniedPath ? this.#createHookFailure(deniedPath) : `exec ${quoteForShell(path)} "$@"`;
      this.fileSet.addScript(`${directory}/${name}`, [command]);
    }
    return this.fileSet.files.length === initialFileCount ? '/dev/null' : `${GIT_RUNTIME_DIRECTORY}/${directory}`;
  }

  #createHookFailure(path: string): string {
    const hint = `git needs it to run a hook, and no grant covers it. To allow it, add to the policy: filesystem: { read: [${JSON.stringify(path)}] }`;
    return this.fileSet.createFailureCommand({ kind: 'read', target: path, rule: 'filesystem.read', hint });
  }

  /** Returns the path of a script that git runs in place of the signing program `program`. */
  #createSigner(program: string, isSsh: boolean): string {
    const lines = (isSsh ? createSshSigner : createGpgSigner)(program, this.#signingHost, this.fileSet);
    return this.fileSet.addScript(this.fileSet.createName('sign', program), lines);
  }

  #copyValue(key: string, value: string, source: SettingSource): string {
    const { home, tracker } = this.#host;
    const { paths } = this;
    const canAccessHost = source.isTrusted && !source.sections;
    if (key === 'filter.*.required') return 'true';
    if (isProgramKey(key)) {
      for (const match of canAccessHost ? value.matchAll(COMMAND_PATH_PATTERN) : []) {
        const path = (match[1] ?? match[2] ?? match[3] ?? '').replace(/^\$\{?HOME\}?/, '~');
        paths.grantProgram(tracker.resolvePath(expandHome(path, home)), key);
      }
      return value === '' && /^filter\.\*\.(?:clean|smudge)$/.test(key) ? 'cat' : value;
    }

    const [, optionalPrefix = '', path] = HOST_PATH_PATTERN.exec(value) ?? [];
    const resolveValue = (): ResolvedPath | undefined =>
      path === undefined ? undefined : tracker.resolvePath(expandHome(path, home));
    if (SIGNER_KEY_PATTERN.test(key)) {
      const program = resolveValue();
      if (program && canAccessHost) paths.grantProgram(program, key);
      return path === undefined ? value : expandHome(path, home);
    }
    const isPathKey = fileKeys.has(key) || ['core.hookspath', 'init.templatedir', 'user.signingkey'].includes(key);
    const target = isPathKey ? resolveValue() : undefined;
    if (!target) return value;
    if (key === 'core.hookspath') return optionalPrefix + this.#copyHooksPath(target, canAccessHost);
    if (key === 'user.signingkey') {
      const readText = (keyPath: string): string | undefined =>
        paths.canExpose(tracker.resolvePath(keyPath)) ? tracker.readText(keyPath) : undefined;
      const publicKey = canAccessHost ? readPublicKey(expandHome(value, home), readText) : undefined;
      return publicKey
        ? this.fileSet.addFile(`${this.fileSet.createName('key', target.path)}.pub`, `${publicKey}\n`)
        : target.path;
    }
    if (!canAccessHost || paths.isGranted(target)) return optionalPrefix + target.path;
    if (key === 'init.templatedir') paths.grantDirectory(target, 'init.templateDir');
    return optionalPrefix + (paths.copyFile(target) ?? target.path);
  }

  #copyInclude(setting: GitSetting, value: string, source: SettingSource): GitSetting | undefined {
    const { home, tracker } = this.#host;
    if (value.startsWith('%(prefix)/')) return setting;
    const directory = dirname(source.file);
    // As in git, `..` applies after symlinks are resolved.
    const hostPath = expandHome(value, home).replace(/^(?!\/)/, () => `${directory}/`);
    const target = tracker.resolvePath(hostPath);
    if (!target.stats) return undefined;

    const cacheKey = JSON.stringify([resolve(hostPath), source.isTrusted, source.sections]);
    let includePath = this.#includePaths.get(cacheKey);
    if (includePath === undefined) {
      const name = this.fileSet.createName('include', cacheKey);
      const isOverLimit = this.#includePaths.size >= MAX_INCLUDED_FILES;
      this.#includePaths.set(cacheKey, `${GIT_RUNTIME_DIRECTORY}/${name}`);
      const text = isOverLimit
        ? `! more than ${MAX_INCLUDED_FILES} included files\n`
        : this.copyConfig(hostPath, source);
      includePath = this.fileSet.addFile(name, text);
    }
    // The copy has another directory than the host's file, and the job may have another HOME.
    const subsection = setting.subsection?.replace(/(?<=^gitdir(?:\/i)?:)[~.](?=\/)/, (base) =>
      escape(base === '~' ? home : dirname(tracker.resolvePath(source.file).path)).replace(/^\/$/, ''),
    );
    return { ...setting, subsection, value: includePath };
  }
}
