/** Pure: the file layout for the backends whose sandboxes share the host's root directory. */
import { dirname, join, relative, resolve } from 'node:path';
import { GUEST_DIRECTORY } from '../../../common/installation.ts';
import { isWithin } from '../../../os/paths.ts';
import { BASELINE } from '../../../policy/baselines.ts';
import { SANDBOX_RUNTIME_DIRECTORY } from '../../../policy/generated-files.ts';
import { type GeneratedFile, findCoveringGrant, type Plan } from '../../../policy/plan.ts';
import { STUB_DIRECTORY } from '../../../policy/shadowed-programs.ts';
import type { BackendName } from '../../../common/protocol/results.ts';
import type { SandboxPaths } from '../../sandbox-paths.ts';

/** The entries to create before a job runs. All paths are in the private directory or a session's home. */
export interface InitialFiles {
  readonly directories: readonly string[];
  readonly files: readonly GeneratedFile[];
  readonly links: readonly { readonly path: string; readonly target: string }[];
  /** Applied last. */
  readonly modes: readonly { readonly path: string; readonly mode: number }[];
}

export interface HostedLayout {
  readonly paths: SandboxPaths;
  readonly initialFiles: InitialFiles;
  readonly privateDirectory: string;
  /** If set, the home directory is this host directory instead of one in `privateDirectory`. */
  readonly sessionHomePath: string | undefined;
  /** The scratch directories as the kernel names them: a redirected one appears as its target. */
  readonly hostScratch: readonly string[];
  /** Host files that are used instead of generated ones, because programs read them only at a fixed path. */
  readonly hostFiles: readonly string[];
}

/** Excluded from `hostFiles`: hosted backends have no gateway DNS, and a job must not query the host's resolver. */
const RESOLV_CONF = '/etc/resolv.conf';

const NSSWITCH_CONF = '/etc/nsswitch.conf';

/** Redirected to the generated files, since the host's have the names of other machines and select DNS. */
const RESOLVER_PATHS = ['/etc/hosts', NSSWITCH_CONF];

/** The scratch directories that firejail replaces with private mounts. */
export const FIREJAIL_TMPFS_PATHS = ['/tmp', '/dev/shm'];

/** `privateDirectory` belongs to one sandbox. Under firejail and landlock, pass the result to `addMountPoints`. */
export function createHostedLayout(
  plan: Plan,
  privateDirectory: string,
  backend: BackendName,
  sessionHomePath?: string,
): HostedLayout {
  const hostHome = plan.account.home;
  const runtimeDirectory = join(privateDirectory, 'run');
  const gitConfigPath = join(runtimeDirectory, 'gitconfig');
  const privateHome = sessionHomePath ?? join(privateDirectory, 'home');
  const home = findCoveringGrant(plan, hostHome) ? hostHome : privateHome;
  const systemScratch =
    backend === 'seatbelt' ? [] : BASELINE.system.scratch.filter((path) => plan.scratch.includes(path));
  const redirects = systemScratch
    .filter((path) => backend !== 'firejail' || !FIREJAIL_TMPFS_PATHS.includes(path))
    .map((path) => ({ path, target: join(privateDirectory, path.slice(1).replaceAll('/', '-')) }));
  const tmp = systemScratch.includes('/tmp') ? '/tmp' : join(privateDirectory, 'tmp');
  const scratch = [...new Set([tmp, ...systemScratch, privateHome])];
  const hostScratch = scratch.map((path) => redirects.find((redirect) => redirect.path === path)?.target ?? path);
  const fileRedirects = (backend === 'seatbelt' ? [] : RESOLVER_PATHS).map((path) => ({
    path,
    target: join(runtimeDirectory, path),
  }));
  // libgit2 ignores GIT_CONFIG_SYSTEM, and fails if it cannot read the file.
  if (backend !== 'seatbelt') fileRedirects.push({ path: '/etc/gitconfig', target: gitConfigPath });
  // fakeroot's default variant needs System V IPC, which landlock refuses. The other uses loopback TCP.
  if (backend === 'landlock') fileRedirects.push({ path: '/usr/bin/fakeroot-sysv', target: '/usr/bin/fakeroot-tcp' });
  // A session's home outlives `runtimeDirectory`, so its files refer to that directory by a path that does not change.
  const hasStablePaths = sessionHomePath !== undefined && backend !== 'seatbelt';
  if (hasStablePaths) fileRedirects.push({ path: SANDBOX_RUNTIME_DIRECTORY, target: runtimeDirectory });
  const toPrivateHomePath = (path: string): string => join(privateHome, relative(hostHome, path));

  const getSandboxPath = (path: string): string | undefined => {
    if (isWithin(path, SANDBOX_RUNTIME_DIRECTORY))
      return runtimeDirectory + path.slice(SANDBOX_RUNTIME_DIRECTORY.length);
    if (path === '/etc/gitconfig') return gitConfigPath;
    if (isWithin(path, '/etc')) return fileRedirects.find((redirect) => redirect.path === path)?.target;
    return isWithin(path, hostHome) ? toPrivateHomePath(path) : join(privateHome, path);
  };
  const rewritePaths = (text: string): string =>
    text.replaceAll(`${SANDBOX_RUNTIME_DIRECTORY}/`, () => `${runtimeDirectory}/`);
  const files = plan.files.flatMap((file) => {
    const { path } = file;
    // Without a DNS server, an unknown name would be a temporary failure.
    const content = path === NSSWITCH_CONF ? file.content.toString().replace(' dns', '') : file.content;
    const sandboxPath = getSandboxPath(path);
    if (sandboxPath === undefined) return [];
    const needsRewrite = !hasStablePaths && (typeof content === 'string' || path.endsWith('rc'));
    return [{ ...file, path: sandboxPath, content: needsRewrite ? rewritePaths(content.toString()) : content }];
  });

  // Programs locate directories such as ~/.rustup through HOME.
  const homePaths = [...plan.grants, ...plan.links].map(({ path }) => path).filter((path) => isWithin(path, hostHome));
  const links = homePaths
    .filter((path) => home !== hostHome && !homePaths.some((parent) => parent !== path && isWithin(path, parent)))
    .map((path) => ({ path: toPrivateHomePath(path), target: path }));

  // A shell stops at the first match in PATH, even in a directory from which it may not execute.
  const isAccessible = (entry: string): boolean =>
    !!findCoveringGrant(plan, entry) ||
    plan.grants.some(({ path, isDirectory }) => !isDirectory && dirname(path) === entry) ||
    plan.links.some(({ path }) => isWithin(entry, path) || dirname(path) === entry);
  const PATH = (plan.env.PATH ?? '')
    .split(':')
    .flatMap((entry) =>
      entry === STUB_DIRECTORY
        ? rewritePaths(entry)
        : !entry.startsWith('/') || isAccessible(resolve(entry))
          ? entry
          : [],
    )
    .join(':');

  const directories = [runtimeDirectory, ...hostScratch.filter((path) => isWithin(path, privateDirectory))];
  const gitVariables = Object.entries(plan.env).filter(([name]) => name.startsWith('GIT_CONFIG_'));
  const gitEnv = Object.fromEntries(gitVariables.map(([name, value]) => [name, rewritePaths(value)]));
  const env = {
    ...gitEnv,
    PATH,
    HOME: home,
    ...(backend !== 'firejail' && { TMPDIR: tmp }),
    GIT_CONFIG_SYSTEM: gitConfigPath,
  };
  const cordonPaths = {
    generatedDirectory: runtimeDirectory,
    guestsDirectory: GUEST_DIRECTORY,
    nodePath: process.execPath,
  };
  return {
    paths: {
      plan: { ...plan, scratch, files },
      home,
      tmp,
      ...cordonPaths,
      hasVisibleHostFiles: true,
      env,
      redirects: [...redirects, ...fileRedirects],
    },
    initialFiles: { directories, files, links, modes: redirects.map(({ target }) => ({ path: target, mode: 0o1777 })) },
    privateDirectory,
    sessionHomePath,
    hostScratch,
    hostFiles: plan.files.flatMap(({ path }) => (getSandboxPath(path) || path === RESOLV_CONF ? [] : path)),
  };
}
