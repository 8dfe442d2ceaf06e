/** firejail follows symlinks, and skips a failed mount with at most a warning, so its mounts must be verified. */
import { constants, fstatSync, readFileSync, type Stats } from 'node:fs';
import { decodePath } from '../../../common/path-encoding.ts';
import { quoteText } from '../../../common/protocol/validation.ts';
import { wrapFd, O_PATH } from '../../../os/ffi/descriptors.ts';
import { isWithin, tryLstat } from '../../../os/paths.ts';
import { findCoveringGrant, type Plan } from '../../../policy/plan.ts';
import type { Launcher } from '../../launcher/launcher.ts';
import { createRaceError } from '../linux/mounts.ts';
import { createUnenforceableError } from '../unsupported-rule.ts';

interface Mount {
  readonly path: string;
  readonly isReadOnly: boolean;
}

const isSameFile = (a: Stats | undefined, b: Stats | undefined): boolean => a?.dev === b?.dev && a?.ino === b?.ino;

/** A snapshot of a sandbox's mount table, read through its launcher. */
export class MountInspector {
  readonly #launcher: Launcher;
  readonly #mounts: ReadonlyMap<string, Mount>;

  static async create(launcher: Launcher): Promise<MountInspector> {
    using mountinfo = wrapFd(await launcher.open('/proc/self/mountinfo', constants.O_RDONLY));
    const unescapeOctal = (text: string): string =>
      text.replace(/\\(\d{3})/g, (_, code: string) => String.fromCharCode(parseInt(code, 8)));
    const rows = decodePath(readFileSync(mountinfo.fd))
      .split('\n')
      .map((row): [string, Mount] => {
        const [mountId = '', , , , path = '', options = ''] = row.split(' ');
        return [mountId, { path: unescapeOctal(path), isReadOnly: options.startsWith('ro') }];
      });
    return new MountInspector(launcher, new Map(rows));
  }

  private constructor(launcher: Launcher, mounts: ReadonlyMap<string, Mount>) {
    this.#launcher = launcher;
    this.#mounts = mounts;
  }

  /** Throws unless /tmp and /dev/shm are private and expose only `exposedPaths`: Landlock allows all access to both. */
  async assertScratchIsPrivate(exposedPaths: readonly { path: string; isWritable: boolean }[]): Promise<void> {
    for (const directory of ['/tmp', '/dev/shm']) {
      const entry = await this.#statPath(directory);
      if (!entry || entry.stats.dev === tryLstat(directory)?.dev)
        throw new Error(`the sandbox shares the host's ${directory}`);
    }
    // mountinfo also lists the host's mounts that the new /tmp shadows.
    for (const mount of this.#mounts.values()) {
      const isExpected = mount.path === '/tmp' || exposedPaths.some(({ path }) => isWithin(mount.path, path));
      if (!isExpected && isWithin(mount.path, '/tmp') && (await this.#statPath(mount.path))?.mount === mount)
        throw createRaceError(`${mount.path} is mounted but not granted`);
    }
    for (const { path, isWritable } of exposedPaths) {
      if (!isWritable && (await this.#statPath(path))?.mount?.isReadOnly === false)
        throw createRaceError(`${path} is writable`);
    }
  }

  /** Throws if firejail has mounted a directory over a grant of `plan`, where a job's writes would be lost. */
  async assertGrantsAreExposed(plan: Plan): Promise<void> {
    for (const { path, access, rule } of plan.grants.filter(({ source }) => source !== 'system')) {
      const entry = await this.#statPath(path);
      const isWriteBlocked = access === 'write' && entry?.mount?.isReadOnly;
      if (!isWriteBlocked && isSameFile(entry?.stats, tryLstat(path))) continue;
      const action = `grant ${quoteText(path)}, which it mounts over or makes read-only`;
      throw createUnenforceableError('firejail', { rule, action });
    }
    for (const { path, isReadOnly } of this.#mounts.values()) {
      const grant = findCoveringGrant(plan, path);
      if (isReadOnly || grant?.access !== 'write') continue;
      if (isSameFile((await this.#statPath(path))?.stats, tryLstat(path))) continue;
      const action = `grant ${quoteText(path)}, which it mounts over`;
      throw createUnenforceableError('firejail', { rule: grant.rule, action });
    }
  }

  /** Throws if a writable host mount has propagated into a read grant in /tmp, where Landlock allows all writes. */
  async assertReadGrantsAreReadOnly(plan: Plan): Promise<void> {
    for (const mount of this.#mounts.values()) {
      const { path, isReadOnly } = mount;
      const { access, rule = '' } = (isReadOnly ? undefined : findCoveringGrant(plan, path)) ?? {};
      if (access !== 'read' || !isWithin(path, '/tmp') || (await this.#statPath(path))?.mount !== mount) continue;
      const action = `keep the new mount at ${quoteText(path)} read-only`;
      throw createUnenforceableError('firejail', { rule, action, workaround: 'Open a new sandbox' });
    }
  }

  async #statPath(path: string): Promise<{ stats: Stats; mount: Mount | undefined } | undefined> {
    const fd = await this.#launcher.open(path, O_PATH | constants.O_NOFOLLOW).catch(() => undefined);
    if (fd === undefined) return undefined;
    using file = wrapFd(fd);
    const [, mountId = ''] = /^mnt_id:\s*(\d+)/m.exec(readFileSync(`/proc/self/fdinfo/${file.fd}`, 'latin1')) ?? [];
    return { stats: fstatSync(file.fd), mount: this.#mounts.get(mountId) };
  }
}
