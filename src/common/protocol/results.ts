import type { Json } from './wire.ts';

export type BackendName = 'bubblewrap' | 'firejail' | 'landlock' | 'seatbelt';
export type RuntimeName = 'isolate' | 'node' | 'python';
export type StreamName = 'stdout' | 'stderr';
export type Outcome = 'exited' | 'signaled' | 'threw' | 'cancelled' | 'wallTime' | 'cpuTime' | 'memory';

export interface Denial {
  kind: 'write' | 'read' | 'network' | 'syscall';
  target: string;
  rule: string;
  /** A description of the denied operation, and the policy entry that would allow it. */
  hint: string;
}

/** Entries to add to a policy's lists. With an `extends` key, it is a valid policy. */
export interface Addition {
  filesystem?: Partial<Record<'read' | 'write' | 'hide' | 'protect', string[]>>;
  network?: Partial<Record<'allow' | 'sockets', string[]>>;
}

export interface JobError {
  name: string;
  message: string;
  stack: string;
}

export interface Usage {
  /** Milliseconds. */
  wallTime: number;
  /** Milliseconds, summed over the process tree. */
  cpuTime: number;
  /** Bytes. */
  peakMemory: number;
}

export interface Image {
  mimeType: 'image/png';
  /** Base64. */
  data: string;
}

/** The number of denials by one rule that are not listed in `denials`. */
export interface OmittedDenials extends Pick<Denial, 'kind' | 'rule'> {
  count: number;
}

/** The paths that a job changed on the host: relative to the workspace, or absolute outside it. */
export interface ChangeSummary extends Record<Change['kind'], string[]> {
  /** The number of changed paths that are not listed. */
  omitted: number;
}

export interface RunResult {
  runId: string;
  outcome: Outcome;
  exitCode: number | null;
  signal: string | null;
  stdout: string;
  stderr: string;
  truncated: boolean;
  value: Json;
  error: JobError | null;
  denials: Denial[];
  /** Absent when `denials` is complete. */
  omittedDenials?: OmittedDenials[];
  /** Absent in a staged sandbox, and on macOS. */
  changes?: ChangeSummary;
  usage: Usage;
  backend: BackendName;
  policyHash: string;
  /** Warnings for the user, other than denials. Absent when there are none. */
  notices?: string[];
  /** With `explain`: the policy entries that would allow the denials. Absent if there are none. */
  addition?: Addition;
  /** matplotlib figures. Absent when there are none. */
  images?: Image[];
  /** For code run in a REPL: whether its variables persist to the next call. */
  state?: 'kept' | 'lost';
}

export type Availability =
  { available: true; version: string; notes: string[] } | { available: false; cause: string; fix: string };

export interface Doctor {
  /** Whether a job can run on this host. */
  ok: boolean;
  node: string;
  backends: ({ name: BackendName } & Availability)[];
  limits: { mechanism: 'cgroup' | 'watchdog'; reason: string };
  runtimes: ({ name: 'process' | RuntimeName } & Availability)[];
}

export interface Status {
  pid: number;
  version: string;
  socket: string;
  stateDir: string;
  configFile: string;
  /** Milliseconds. */
  uptime: number;
  jobs: { running: number; queued: number; finished: number };
  /** The number of idle pre-warmed sandboxes and workers. */
  ready: number;
  sandboxes: number;
}

export interface QuarantineEntry {
  /** The effect of a restore: write the file, delete it, or add settings to a git config. */
  change: 'write' | 'delete' | 'settings';
  /** The path of the quarantined content. */
  file: string;
  entry: string;
  path: string;
  rule: string;
  runId: string;
  /** ISO 8601. */
  time: string;
}

/** A directory that is kept between the jobs of one principal and workspace. */
export interface CacheEntry {
  name: string;
  kind: 'cache' | 'persist';
  bytes: number;
  principal: string;
  workspace: string | null;
  /** `none` for the store of the jobs that do not write the host's workspace: read-only and staged ones. */
  writes: 'live' | 'none';
  /** The start of the last job that had the store, in ISO 8601. */
  time: string;
}

export interface SandboxInfo {
  sandbox: string;
  /** A closed sandbox remains listed while it has staged changes. */
  state: 'open' | 'closed';
  workspace: string | null;
  writes: 'live' | 'staged';
  policyHash: string;
  /** ISO 8601. */
  opened: string;
  ports: ExposedPort[];
}

export interface Change {
  path: string;
  kind: 'added' | 'modified' | 'deleted';
  /** Set if `path` is a git-ignored directory: the number of changes that this entry replaces. */
  count?: number;
}

/** One operation that changed a workspace, and can be undone. */
export interface HistoryEntry {
  runId: string;
  /** `files` is a file method, and `apply` is `sandbox.apply`. */
  kind: 'job' | 'files' | 'apply' | 'undo' | 'rollback';
  /** ISO 8601. */
  time: string;
  /** For a job, its redacted command line. */
  description: string;
  principal: string;
  sandbox?: string;
  changes: ChangeSummary;
  undone: boolean;
}

export interface UndoResult {
  /** The id with which this undo can itself be undone. Null if nothing changed. */
  runId: string | null;
  /** The id of the entry that was undone. */
  undone: string;
  changes: ChangeSummary;
  /** The rebuildable directories that were not restored, because retention had removed their content. */
  skipped: string[];
  /** The paths whose changes by that run are still in the quarantine, where jobs see them. */
  quarantined: string[];
}

export interface ProcessInfo {
  process: string;
  argv: string[];
  running: boolean;
  /** Null while the process runs. `process.read` returns its output. */
  result: RunResult | null;
}

export interface OutputSlice {
  data: string;
  /** The offset of `data`. Greater than the requested offset if older output has been dropped. */
  offset: number;
  /** The offset for the next read. */
  next: number;
  /** The stream has ended, and `data` is its last slice. */
  ended: boolean;
}

export interface FileInfo {
  name: string;
  type: 'file' | 'directory' | 'symlink' | 'other';
  size: number;
  mode: number;
  /** ISO 8601. */
  modified: string;
}

export interface ExposedPort {
  port: number;
  host: string;
  hostPort: number;
}

/** A result lists one denial for each key. */
export const getDenialKey = ({ kind, target }: Denial): string => `${kind} ${target}`;
