/** Each method's result, and the daemon's notifications. */
import type { BudgetInfo, Identity, PendingApproval, ToolInfo } from './access.ts';
import type { Health, MetricFamily, WatchUpdate } from './monitoring.ts';
import type {
  Change,
  Denial,
  Doctor,
  ExposedPort,
  FileInfo,
  HistoryEntry,
  OutputSlice,
  ProcessInfo,
  CacheEntry,
  QuarantineEntry,
  RunResult,
  SandboxInfo,
  Status,
  StreamName,
  UndoResult,
} from './results.ts';
import type { Json, RequestId } from './wire.ts';

type EmptyResult = Record<string, never>;

export interface Results {
  /** `build` distinguishes builds of one version. */
  version: { protocol: number; daemon: string; build: string };
  hello: Identity;
  health: Health;
  metrics: { metrics: MetricFamily[] };
  watch: EmptyResult;
  doctor: Doctor;
  status: Status;
  /** Responds when all jobs have ended and the socket is removed. */
  stop: EmptyResult;
  reload: { file: string; configHash: string };
  /** The policy's `env.pass` entries, as one regular expression over variable names. */
  'policy.passes': { pattern: string };

  run: RunResult;
  /** `open` is false after the job's stdin has closed. */
  'run.stdin': { open: boolean };
  'run.signal': EmptyResult;
  'run.resize': EmptyResult;
  'run.hold': EmptyResult;
  'run.closeOutput': EmptyResult;
  'run.cancel': EmptyResult;
  'run.toolResult': EmptyResult;

  'tools.list': { tools: ToolInfo[] };
  'tools.call': RunResult;

  'approvals.list': { approvals: PendingApproval[] };
  'approvals.decide': EmptyResult;

  'budgets.list': { budgets: BudgetInfo[] };
  'budgets.reset': EmptyResult;

  /** `damaged` lists the entries whose record cannot be read. Absent if there are none. */
  'quarantine.list': { entries: QuarantineEntry[]; damaged?: { entry: string; message: string }[] };
  'quarantine.restore': { path: string };
  'quarantine.discard': { path: string };
  'cache.list': { entries: CacheEntry[]; maxBytes: number };
  'cache.clear': { entries: CacheEntry[] };

  /** Newest first. */
  'workspace.history': { entries: HistoryEntry[] };
  'workspace.diff': { runId: string; patch: string };
  'workspace.undo': UndoResult;

  'sandbox.open': { sandbox: string };
  'sandbox.list': { sandboxes: SandboxInfo[] };
  'sandbox.close': EmptyResult;
  'sandbox.changes': { changes: Change[] };
  'sandbox.diff': { patch: string };
  /** `withheld` lists the protected paths, which are never applied and remain staged. */
  'sandbox.apply': { applied: Change[]; withheld: Denial[]; branch?: string; commit?: string };
  'sandbox.discard': { discarded: Change[] };
  'sandbox.checkpoint': { checkpoint: string };
  /** `stopped` is the number of commands that were killed because they had a restored file open for writing. */
  'sandbox.rollback': Pick<UndoResult, 'changes' | 'skipped'> & { stopped: number };
  'sandbox.fork': { sandbox: string };

  'process.start': { process: string };
  'process.list': { processes: ProcessInfo[] };
  'process.write': { open: boolean };
  'process.signal': EmptyResult;
  'process.resize': EmptyResult;
  'process.wait': ProcessInfo;
  'process.read': OutputSlice;

  'files.read': { data: string; size: number };
  'files.write': EmptyResult;
  'files.list': { entries: FileInfo[] };
  'files.stat': FileInfo;
  'files.remove': EmptyResult;
  'files.download': { size: number };
  'files.upload': { transfer: string };
  'files.upload.write': EmptyResult;
  'files.upload.commit': EmptyResult;
  'files.upload.abort': EmptyResult;

  'ports.expose': ExposedPort;
  'ports.close': EmptyResult;

  'secret.set': EmptyResult;
  'secret.list': { secrets: { name: string; updated: string }[] };
  'secret.remove': EmptyResult;
}

/** Notifications from the daemon. `id` is the JSON-RPC id of the originating request. */
export interface Notifications {
  /** Sent for a run with `stream`, `stdinOpen`, `session` or `tools`, and for a declared tool with `notify`. */
  'run.started': { id: RequestId; runId: string };
  /** Sent for a declared tool with `notify`, when it starts to wait for an approver. */
  'run.approval': { id: RequestId; runId: string; reasons: readonly string[] };
  'run.output': { id: RequestId; runId: string; stream: StreamName; data: string };
  /** Sent for a run with `session`, once for each denial that its result will list. */
  'run.denial': { id: RequestId; runId: string; denial: Denial };
  'run.tool': { id: RequestId; runId: string; call: number; name: string; args: Json };
  /** `data` is base64. */
  'files.data': { id: RequestId; data: string };
  'watch.update': { id: RequestId } & WatchUpdate;
}
