import type { Limits } from '../common/protocol/quantities.ts';
import type { Availability, BackendName } from '../common/protocol/results.ts';
import type { ListenerProvider } from '../network/listeners/proxied-listener.ts';
import type { Plan } from '../policy/plan.ts';
import type { FileRules } from '../workspace/rules/file-rules.ts';
import type { UnsupportedRule } from './backends/unsupported-rule.ts';
import type { Field } from './launcher/frames.ts';
import type { HostUser } from './launcher/launch.ts';
import type { Launcher } from './launcher/launcher.ts';
import type { Quota } from './limits/disk-meter.ts';
import type { Meter } from './limits/meter.ts';
import type { SandboxPaths } from './sandbox-paths.ts';
import type { SessionHome } from './stores/session-home.ts';

/** The parameters of `Backend.openInstance` that are not part of the plan. */
export interface SandboxOptions {
  readonly limits: Limits;
  /** Whether the guest programs and the Node executable are readable in the sandbox. */
  readonly hasGuests: boolean;
  /** If set, writes to the workspace go to the stage in this directory. */
  readonly stageDirectory?: string | undefined;
  /** The host directory that contains the plan's stored directories. Without it, the sandbox has none. */
  readonly storeDirectory?: string | undefined;
  /** If set, replaces the scratch home directory. */
  readonly sessionHome?: SessionHome | undefined;
}

/** Returns the fields of a `spawn` request (docs/launcher.md). With `explain`, the broker also reports reads. */
export type GetSupervisorSetup = (explain: boolean) => readonly Field[];

/** A running sandbox, as `Backend.openInstance` returns it. */
export interface BackendInstance {
  readonly launcher: Launcher;
  readonly paths: SandboxPaths;
  readonly getSupervisorSetup: GetSupervisorSetup;
  /** One directory on each tmpfs that stores scratch files. */
  readonly tmpfsPaths: readonly string[];
  /** Set if the scratch file system has no size limit, so that its usage must be polled. */
  readonly quota?: Quota;
  /** Set if the gateway cannot intercept connections transparently. */
  readonly listenerProvider?: ListenerProvider;
  /** Set if the sandbox shares the host's PID and network namespaces: the addresses that replace 127.0.0.1 and ::1. */
  readonly loopbackAddresses?: readonly [string, string];
  /** Set if neither /proc nor a cgroup can measure the jobs. */
  readonly meter?: Meter;
  /** The jobs' user on the host, if it differs from the daemon's. */
  readonly hostUser?: HostUser | undefined;
  /** Resolves when the sandbox has terminated and its files on the host are removed. */
  readonly cleanupPromise?: Promise<void>;
  /** Call before each command of a persistent sandbox. Throws UNENFORCEABLE if a host change invalidates a rule. */
  assertEnforceable?(): Promise<void>;
  /** Unmounts the workspace overlay, runs `callback`, and mounts the overlay again. */
  withWorkspaceUnmounted?<T>(callback: () => Promise<T>): Promise<T>;
}

/** The inputs of backend selection. */
export interface BackendRequirements {
  readonly plan: Plan;
  readonly isStaged: boolean;
}

export interface Backend extends AsyncDisposable {
  readonly name: BackendName;
  /** Starts a sandbox with `sealedPlan`, and verifies its confinement with a probe job. */
  probeAvailability(sealedPlan: Plan): Promise<Availability>;
  /** Pure: returns the first rule that the backend cannot enforce, if any. */
  findUnsupportedRule(requirements: BackendRequirements): UnsupportedRule | undefined;
  /** Pure: returns the jobs' user on the host, if it differs from the daemon's. */
  getHostUser?(plan: Plan): HostUser | undefined;
  /** Call before each job. Throws UNENFORCEABLE if the host's current state prevents enforcing `plan`. */
  assertEnforceable?(plan: Plan): Promise<void>;
  /** `isUrgent` is true if a job is waiting for the sandbox, and false when pre-warming. */
  openInstance(plan: Plan, options: SandboxOptions, rules: FileRules, isUrgent: boolean): Promise<BackendInstance>;
}
