import type { RefusalCode } from '../common/protocol/refusal.ts';
import type { BackendName, Denial, OmittedDenials, Outcome, Usage } from '../common/protocol/results.ts';
import type { Trace } from '../common/protocol/trace-context.ts';

/** Identifies an event's subject. The daemon generates these values; none is copied from a request unvalidated. */
export interface AuditContext extends Trace {
  principal?: string;
  runId?: string;
  sandbox?: string;
  task?: string;
  policyHash?: string;
  /** The hash of the declared tools in effect. */
  manifestHash?: string;
}

/** Data from a caller or a job. `captureContent` selects the entries that are stored as a size and a keyed hash. */
type Content<Key extends string> = { content?: Partial<Record<Key, unknown>> };

interface JobStart extends Content<'argv' | 'shell' | 'code' | 'stdin' | 'input' | 'arguments'> {
  runId: string;
  policy?: string;
  workspace?: string;
  cwd?: string;
  /** The uid on whose behalf the job runs. */
  uid?: number;
  backend?: BackendName;
  runtime?: string;
  tool?: string;
  /** Names only: a value is often a credential in a format that redaction does not detect. */
  env?: readonly string[];
  secrets?: readonly string[];
  approval?: string;
}

interface JobEnd extends Content<'stdout' | 'stderr' | 'value' | 'error' | 'changes'> {
  runId: string;
  /** `interrupted`: the daemon crashed. `failed`: an internal error ended the job. */
  outcome: Outcome | 'interrupted' | 'failed';
  exitCode?: number | null;
  signal?: string | null;
  usage?: Usage;
  message?: string;
}

/** A range of records, and the hashes that link it to the adjacent ranges. */
export interface RecordRange {
  first: number;
  last: number;
  before: string;
  after: string;
}

interface EventDetails {
  'daemon.start': { version: string; pid: number };
  'daemon.stop': { reason: string };
  'config.loaded': { file: string; configHash: string };
  'config.rejected': { file: string; message: string };
  /** A request whose method has no dedicated event type. */
  request: { method: string; uid?: number; tokenId?: string } & Content<'params'>;
  /** The code `FAILED` is an internal error. */
  refusal: { method: string; code: RefusalCode | 'FAILED'; message: string; uid?: number } & Content<'params'>;
  /** The number of one caller's refusals that were not recorded individually. */
  'refusal.suppressed': { count: number; uid?: number };
  'run.start': JobStart;
  'run.end': JobEnd;
  denial: Denial;
  'denials.omitted': OmittedDenials;
  /** A connection to an allowed host. `cause` is set if the connection failed. */
  network: { target: string; address?: string | null; cause?: string };
  /** An accepted connection to an exposed port. `port` is the port number inside the sandbox. */
  'port.connection': { port: number; uid: number };
  /** `unidentified`: the kernel reported no uid for the peer, as when it has closed its socket. */
  'port.refusal': {
    port: number;
    reason: 'uid' | 'unidentified' | 'host' | 'malformed' | 'limit';
    uid?: number;
    host?: string;
  };
  /** `count` is the number of records that the rate limit omitted. `kind` is `admitted` or a refusal's `reason`. */
  'port.suppressed': { port: number; kind: string; count: number };
  'secret.use': { secret: string; host?: string };
  'secret.change': { secret: string; action: 'set' | 'remove' };
  /** A call from a job's code to a function of the caller. */
  'tool.call': { tool: string; call: number } & Content<'arguments'>;
  'tool.result': { call: number } & Content<'value' | 'error'>;
  'file.write': { path: string; bytes?: number } & Content<'data'>;
  'file.remove': { path: string };
  /** `parent` is set for a fork. */
  'sandbox.open': { sandbox: string; policy?: string; workspace?: string; writes: 'live' | 'staged'; parent?: string };
  'sandbox.branch': { sandbox: string; branch: string; commit: string; count: number } & Content<'changes'>;
  /** `recovered` is set if crash recovery completed the apply. */
  'sandbox.apply': { sandbox: string; count: number; recovered?: true } & Content<'changes'>;
  'sandbox.discard': { sandbox: string; count: number } & Content<'changes'>;
  'sandbox.rollback': { sandbox: string; checkpoint: string } & Content<'changes'>;
  /** `undone` is the id of the entry that was undone, and `runId` that of the undo. */
  'workspace.undo': { workspace: string; undone: string } & Content<'changes'>;
  'sandbox.close': { sandbox: string; reason: string };
  quarantine: { action: 'restore' | 'discard'; path: string; entry: string };
  'token.create': { tokenId: string; holder: string; expires?: string };
  'token.revoke': { tokenId: string; holder: string };
  'approval.request': { approval: string; fingerprint: string; reasons: readonly string[] } & Content<'request'>;
  'approval.end': {
    approval: string;
    fingerprint: string;
    outcome: 'approved' | 'denied' | 'expired' | 'withdrawn';
    approver?: string;
    message?: string;
  };
  'budget.warning': { account: string; limit: string; percent: number; spent: number; allowed: number };
  'budget.reset': { account: string };
  injection: { rules: readonly string[] } & Content<'excerpt'>;
  /** The incomplete line that a crash left and recovery removed. */
  'ledger.recovered': { file: string; bytes: number } & Content<'line'>;
  /** Another process removed, replaced or resized the active segment. */
  'ledger.disturbed': { file: string };
  /** Writing has resumed. `lost` counts events that could be neither written nor buffered. */
  'ledger.resumed': { since: string; cause: string; refused: number; lost: number };
  /** Authenticates the retained records of a pruned segment. */
  'ledger.pruned': RecordRange & { day: string; kept: number; keptHash: string };
}

type EventType = keyof EventDetails;
export type AuditEvent = { [Type in EventType]: { type: Type } & AuditContext & EventDetails[Type] }[EventType];

export interface Recorder {
  /** Call before an action. Throws AUDIT_UNAVAILABLE, in which case the action must not proceed. */
  append(event: AuditEvent): void;
  /** Call after an action. If the log is unwritable, the event is buffered and written later. */
  appendOrBuffer(event: AuditEvent): void;
}

const SECURITY_EVENT_TYPES =
  /^(?:denial|injection|quarantine|port\.(?:refusal|suppressed)|(?:approval|budget|config|denials|ledger|refusal|secret|token)\..*)$/;

/** Whether `event` is exempt from retention. */
export const isSecurityEvent = (event: AuditEvent): boolean =>
  event.type === 'refusal' ? event.code !== 'BUSY' : SECURITY_EVENT_TYPES.test(event.type);
