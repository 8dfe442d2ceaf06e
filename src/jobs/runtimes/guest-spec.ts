import { join } from 'node:path';
import type { Limits } from '../../common/protocol/quantities.ts';
import type { RuntimeName } from '../../common/protocol/results.ts';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { tryLstat, getFileVersion } from '../../os/paths.ts';
import { findCoveringGrant, type Plan } from '../../policy/plan.ts';
import type { JobSpec } from './process.ts';

/** The parameters with which a guest process is started, possibly before its request arrives. */
export interface GuestSpec {
  readonly runtime: RuntimeName;
  readonly limits: Limits;
  /** Only the variables that the interpreter reads at startup. */
  readonly env: Readonly<Record<string, string>>;
  readonly cwd: string;
  readonly hasNullInput: boolean;
}

/**
 * The variables that an interpreter, the dynamic loader or a version manager reads only at startup. The others are set
 * for each run. An isolate worker serves many jobs, so it gets only TZ. Node gets no loader variable, because a request
 * could use one to run native code that the policy's `node.allow` does not permit.
 */
const STARTUP_VARIABLES: Record<RuntimeName, RegExp> = {
  isolate: /^TZ$/,
  node: /^(?:HOME|TZ|LANG|LANGUAGE|LC_\w+)$/,
  python: /^(?:PATH|HOME|TZ|LANG|LANGUAGE|LC_\w+|LD_\w+|PYTHON\w+|PYENV_\w+|VIRTUAL_ENV|CONDA_PREFIX)$/,
};

/** The startup variables that are search paths for code. */
const CODE_PATH_VARIABLE_PATTERN =
  /^(?:PATH|HOME|LD_(?:LIBRARY_PATH|PRELOAD|AUDIT)|PYTHON(?:PATH|HOME|USERBASE|PYCACHEPREFIX|PLATLIBDIR)|PYENV_(?:ROOT|DIR|HOOK_PATH))$/;

export function createGuestSpec({ request, processSpec, limits }: JobSpec, hasNullInput: boolean): GuestSpec {
  const runtime = request.runtime ?? 'isolate';
  const variables = Object.entries(processSpec.env).filter(([name]) => STARTUP_VARIABLES[runtime].test(name));
  const env = Object.fromEntries(variables);
  return { runtime, limits, env, cwd: runtime === 'python' ? processSpec.cwd : '/', hasNullInput };
}

/** Returns a key that is equal for two guests if they are interchangeable in one sandbox. */
export const getGuestKey = ({ runtime, limits, env, cwd }: GuestSpec): string =>
  JSON.stringify([runtime, limits.memory, limits.processes, env, cwd]);

/**
 * Returns a fingerprint that changes when a pre-warmed guest would differ from a new one. Returns undefined if the
 * guest must not be pre-warmed, because it loads code at startup from a directory that jobs control.
 */
export function getStartupFingerprint(plan: Plan, { runtime, env, cwd }: GuestSpec): string | undefined {
  if (runtime !== 'python') return '';
  const tracker = new FsDependencyTracker();
  const directories = Object.entries(env).flatMap(([name, value]) =>
    CODE_PATH_VARIABLE_PATTERN.test(name) ? value.split(':') : [],
  );
  const isJobControlled = (directory: string): boolean =>
    !directory.startsWith('/') ||
    ['policy', 'checkout'].includes(findCoveringGrant(plan, tracker.resolvePath(directory).path)?.source ?? '');
  if (env.LD_PRELOAD || directories.some(isJobControlled)) return undefined;
  const stats = tryLstat(join(cwd, '.python-version'));
  return stats ? getFileVersion(stats) : '';
}
