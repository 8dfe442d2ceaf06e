/** Builds the command line of each runtime's guest. Node's permission model is only defense in depth. */
import type { Limits } from '../../common/protocol/quantities.ts';
import type { RuntimeName } from '../../common/protocol/results.ts';
import { getStackLimit } from '../../os/ffi/stack-limit.ts';
import { isWithin } from '../../os/paths.ts';
import { BASELINE } from '../../policy/baselines.ts';
import type { SandboxPaths } from '../../sandbox/sandbox-paths.ts';

const BYTES_PER_MB = 2 ** 20;

/** The memory in bytes and the task count that each runtime requires in addition to the job's limits. */
export const RUNTIME_OVERHEAD: Record<RuntimeName, { memory: number; processes: number }> = {
  isolate: { memory: 160 * BYTES_PER_MB, processes: 32 },
  node: { memory: 0, processes: 16 },
  python: { memory: 0, processes: 2 },
};

export const getGuestMemoryLimit = (runtime: RuntimeName, { memory }: Limits): number =>
  memory + RUNTIME_OVERHEAD[runtime].memory;

const NODE_FLAGS: Readonly<Record<string, string>> = {
  childProcess: '--allow-child-process',
  worker: '--allow-worker',
  addons: '--allow-addons',
  wasi: '--allow-wasi',
};

/**
 * Removes nested paths, because Node mishandles a grant that follows a grant of its descendant. Truncates a path
 * before a component with `*` or `,`, which Node treats as metacharacters.
 */
function normalizePermissionPaths(paths: readonly string[]): string[] {
  const literalPaths = [...new Set(paths.map((path) => path.replace(/\/[^/]*[*,].*/s, '') || '/'))];
  return literalPaths.filter((path) => !literalPaths.some((root) => root !== path && isWithin(path, root))).sort();
}

function getNodeFlags({ plan, generatedDirectory, guestsDirectory }: SandboxPaths, { memory }: Limits): string[] {
  const { grants, links, scratch, files, workspace, policy } = plan;
  const writePaths = [...scratch, ...grants.filter(({ access }) => access === 'write').map(({ path }) => path), '/dev'];
  // Node checks a path without resolving symlinks, so the symlinks to a granted path must be granted too.
  const findSymlinks = (targets: string[]): string[] =>
    links
      .filter(({ target }) => targets.some((path) => isWithin(target, path) || isWithin(path, target)))
      .map(({ path }) => path);
  const readPaths = [
    ...writePaths,
    ...[...grants, ...links, ...files].map(({ path }) => path),
    generatedDirectory,
    guestsDirectory,
    '/proc',
    ...BASELINE.system.directories,
    ...(workspace ? [workspace.path] : []),
  ];
  return [
    '--permission',
    ...normalizePermissionPaths(readPaths).map((path) => `--allow-fs-read=${path}`),
    ...normalizePermissionPaths([...writePaths, ...findSymlinks(writePaths)]).map((path) => `--allow-fs-write=${path}`),
    ...policy.node.flatMap((permission) => NODE_FLAGS[permission] ?? []),
    // The gateway enforces the network policy.
    '--allow-net',
    '--disable-warning=SecurityWarning',
    '--disable-warning=ExperimentalWarning',
    // Below the memory limit, so that V8 collects garbage before the watchdog kills the job.
    `--max-old-space-size=${Math.max(16, Math.floor((0.85 * memory) / BYTES_PER_MB))}`,
  ];
}

export function getGuestCommand(runtime: RuntimeName, paths: SandboxPaths, limits: Limits): string[] {
  const { guestsDirectory, nodePath } = paths;
  if (runtime === 'python') return ['python3', `${guestsDirectory}/python.py`];
  // Node exits if its default OpenSSL configuration file exists but is unreadable.
  const nodeCommand = paths.hasVisibleHostFiles ? [nodePath, '--openssl-config=/dev/null'] : [nodePath];
  if (runtime === 'node') return [...nodeCommand, ...getNodeFlags(paths, limits), `${guestsDirectory}/node.cjs`];
  return [
    ...nodeCommand,
    ...['--no-node-snapshot', '--permission', '--allow-addons', `--allow-fs-read=${guestsDirectory}`, '--allow-net'],
    '--no-warnings',
    `--stack-size=${Math.floor((0.85 * Math.min(getStackLimit(), 8 * BYTES_PER_MB)) / 1024)}`,
    `${guestsDirectory}/isolate.cjs`,
    String(Math.max(8, Math.floor(limits.memory / BYTES_PER_MB))),
  ];
}
