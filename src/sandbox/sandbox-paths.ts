import { SANDBOX_RUNTIME_DIRECTORY } from '../policy/generated-files.ts';
import type { Plan } from '../policy/plan.ts';
import { SANDBOX_GUESTS_PATH, SANDBOX_NODE_PATH } from './guest-files.ts';
import type { Redirect } from './redirects.ts';
import { createStoreLayout, getPathVariables, type StoreLayout } from './stores/layout.ts';

const MOUNTED_STORE_PATH = `${SANDBOX_RUNTIME_DIRECTORY}/store`;

/** The paths inside a sandbox that depend on the backend. */
export interface SandboxPaths {
  /** The plan, with the actual paths of the scratch directories and generated files. */
  readonly plan: Plan;
  readonly home: string;
  readonly tmp: string;
  /** The directory that contains the generated files whose plan paths are in /run/cordon. */
  readonly generatedDirectory: string;
  readonly guestsDirectory: string;
  readonly nodePath: string;
  /** The environment variables that point programs to these paths. */
  readonly env: Readonly<Record<string, string>>;
  /** True if host files outside the grants are visible, although a job cannot open them. */
  readonly hasVisibleHostFiles: boolean;
  /** The bind mounts that the broker emulates. */
  readonly redirects: readonly Redirect[];
  readonly store?: StoreLayout | undefined;
}

/** Returns the paths of a sandbox with its own root file system, which are those of `plan`. */
export function getMountedPaths(plan: Plan, hasStore = false): SandboxPaths {
  const store = hasStore ? createStoreLayout(plan, MOUNTED_STORE_PATH, true) : undefined;
  const mountPaths = store?.directories.filter(({ isAtHostPath }) => isAtHostPath).map(({ path }) => path) ?? [];
  return {
    plan: store ? { ...plan, scratch: [...plan.scratch, store.path, ...mountPaths] } : plan,
    home: plan.account.home,
    tmp: '/tmp',
    generatedDirectory: SANDBOX_RUNTIME_DIRECTORY,
    guestsDirectory: SANDBOX_GUESTS_PATH,
    nodePath: SANDBOX_NODE_PATH,
    env: getPathVariables(store),
    hasVisibleHostFiles: false,
    redirects: [],
    store,
  };
}
