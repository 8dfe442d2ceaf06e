import type { Denial } from '../common/protocol/results.ts';
import type { Symlink } from '../os/fs-dependency-tracker.ts';
import { isWithin } from '../os/paths.ts';
import type { UserAccount } from '../os/user-account.ts';
import type { NetworkPlan } from './network/rules.ts';
import type { PatternList } from './patterns.ts';
import type { Policy } from './policy.ts';
import type { CacheDefinition } from './tools/cache-schema.ts';
import type { GitSetting } from './git/config.ts';

/** A host path that a job can access. `path` contains no symlink. */
export interface Grant {
  readonly path: string;
  readonly access: 'read' | 'write';
  /** `git`: the workspace's repository, if it is outside it. `checkout`: the checkout around it, or an alternate. */
  readonly source: 'system' | 'toolchain' | 'policy' | 'git' | 'checkout' | 'socket';
  readonly rule: string;
  readonly isDirectory: boolean;
  readonly owner: { readonly uid: number; readonly gid: number };
}

/** A path that is hidden or protected under every policy. */
export interface ReservedPath {
  readonly path: string;
  readonly effect: 'hide' | 'protect';
  readonly reason: string;
}

export interface GeneratedFile {
  readonly path: string;
  readonly content: string | Buffer;
  readonly isExecutable?: boolean;
}

/** A directory that is kept between sandboxes, in the store of the job's principal and workspace. */
export interface StoredDirectory {
  /** Its name in the store. */
  readonly name: string;
  /** Where programs look for it. */
  readonly path: string;
  /** True if projects record `path`, which is then the host's, and is a mount point instead of a symlink. */
  readonly isAtHostPath?: boolean;
  /** The variable that gives `path` to the tool. */
  readonly pathVariable?: string | undefined;
  /** Where the host has the cache, with its symlinks resolved. */
  readonly hostPath?: string | undefined;
  /** Like `pathVariable`, for the parent directory, if the sandbox's home directory has another path than the host's. */
  readonly parentVariable?: string | undefined;
  /** The host's cache, from which a file is copied when a job first uses it. `path` contains no symlink. */
  readonly hostCache?: CacheDefinition | undefined;
}

/** A difference between a tool's settings on the host and in a sandbox. It is reported if the tool fails. */
export interface ToolNotice {
  readonly programs: readonly string[];
  readonly text: string;
  /** If true, it is reported only for an error that is about authentication. */
  readonly isAboutCredentials?: boolean;
}

/** A policy resolved for one workspace on this host. Backends compile it. It does not depend on any job. */
export interface Plan {
  readonly policy: Policy;
  readonly hash: string;
  /** The names of the policy and of its ancestors, nearest first. */
  readonly extendsChain: readonly string[];
  readonly account: UserAccount;
  /** `path` contains no symlink; `requestedPath` is the caller's path, made absolute. */
  readonly workspace: { readonly path: string; readonly requestedPath: string } | undefined;
  /** Set if the workspace is a subdirectory of a checkout, and that checkout is granted. */
  readonly checkout?: { readonly path: string; readonly gitDirectory: string } | undefined;
  /** The other checkouts whose object directory is granted as an alternate. Their staged secrets are hidden. */
  readonly alternateCheckouts: readonly string[];
  /** Sorted with parent directories first. No grant is redundant with another. */
  readonly grants: readonly Grant[];
  /** The host symlinks traversed to resolve the grants. */
  readonly links: readonly Symlink[];
  /** Private writable directories. */
  readonly scratch: readonly string[];
  readonly storedDirectories: readonly StoredDirectory[];
  readonly files: readonly GeneratedFile[];
  readonly hide: PatternList;
  readonly hideUncommitted: PatternList;
  readonly protect: PatternList;
  readonly reserved: readonly ReservedPath[];
  /** The host's settings files that `files` replace. They must appear missing: tools fail on one that they cannot open. */
  readonly replacedFiles: readonly string[];
  readonly toolNotices: readonly ToolNotice[];
  /** The policy's network rules, plus the user's registries if `network.registries` is set. */
  readonly network: NetworkPlan;
  /** The default environment variables. The policy's and the request's variables override them. */
  readonly env: Readonly<Record<string, string>>;
  /** The user's global git settings, including those of every conditional include. */
  readonly gitSettings: readonly GitSetting[];
  /** The denials that generated scripts report, keyed by the path that a script then tries to create. */
  readonly denialsByMarker: ReadonlyMap<string, Denial>;
}

/** Returns the innermost grant that contains `path`. */
export const findCoveringGrant = ({ grants }: Pick<Plan, 'grants'>, path: string): Grant | undefined =>
  grants.findLast((grant) => isWithin(path, grant.path));

/** Returns the root of the workspace's checkout, which may be the workspace itself. */
export const getCheckoutPath = ({ checkout, workspace }: Plan): string | undefined => (checkout ?? workspace)?.path;

export const isWritable = (plan: Pick<Plan, 'grants'>, path: string): boolean =>
  findCoveringGrant(plan, path)?.access === 'write';
