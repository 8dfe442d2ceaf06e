/** The messages between the page and its server. Types only, because both sides import this file. */
import type { AuditRecord } from '../../audit/record.ts';
import type { BudgetInfo, Identity } from '../../common/protocol/access.ts';
import type { Health, WatchedJob, WatchedOutput, WatchUpdate } from '../../common/protocol/monitoring.ts';
import type { Change, SandboxInfo } from '../../common/protocol/results.ts';

/** A finished job, reconstructed from the audit log. */
export interface PastJob {
  job: WatchedJob;
  output: WatchedOutput[];
}

type EmptyObject = Record<string, never>;

/** The parameters and result of each query. */
export interface Queries {
  health: [EmptyObject, Health];
  history: [EmptyObject, PastJob[]];
  decide: [{ approval: string; fingerprint: string; approve: boolean; message?: string }, EmptyObject];
  budgets: [EmptyObject, BudgetInfo[]];
  staged: [EmptyObject, SandboxInfo[]];
  changes: [{ sandbox: string }, Change[]];
  diff: [{ sandbox: string; paths?: string[] }, string];
  auditLog: [{ text?: string; type?: string; count: number }, AuditRecord[]];
  verify: [EmptyObject, { records: number; problems: string[] }];
  policies: [EmptyObject, { names: string[]; workspace: string }];
  profile: [{ policy: string; workspace: string }, Record<string, string[]>];
}

export interface ErrorInfo {
  code: string;
  message: string;
}

/** One line of the event stream. `offline` is the last event. */
export type LiveEvent =
  | { type: 'connected'; identity: Identity; version: string }
  | ({ type: 'update' } & WatchUpdate)
  | ({ type: 'offline' } & ErrorInfo);
