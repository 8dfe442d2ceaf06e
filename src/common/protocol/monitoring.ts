/** The protocol's types for `watch`, `health` and `metrics`. */
import type { PendingApproval } from './access.ts';
import type { ChangeSummary, Denial, Outcome, StreamName, Usage } from './results.ts';

export interface JobEnding {
  /** `refused`: the job never started. `failed`: an internal error ended it. `interrupted`: the daemon exited. */
  outcome: Outcome | 'refused' | 'failed' | 'interrupted';
  exitCode?: number | null;
  signal?: string | null;
  usage?: Usage;
  /** A prefix of the code's return value, as JSON. */
  value?: string;
  /** The error message if the job threw, failed or was refused. */
  message?: string;
  denials: Denial[];
  changes?: ChangeSummary;
}

export interface WatchedJob {
  runId: string;
  principal: string;
  /** A prefix of the command or code. For a declared tool, the name and the arguments. */
  command: string;
  /** `process`, `tool`, or the name of the code runtime. */
  runtime: string;
  /** Absent for an inline policy. */
  policy?: string;
  workspace?: string;
  sandbox?: string;
  traceId?: string;
  /** The time of the request, in ISO 8601. */
  asked: string;
  /** Absent while the job waits for approval or for a scheduler slot. */
  started?: string;
  ending?: JobEnding;
}

export interface WatchedOutput {
  runId: string;
  stream: StreamName;
  /** The approximate number of bytes omitted before `data`. */
  skipped: number;
  data: string;
}

/** A redacted prefix of a finished job's output and value. The daemon stores it only in memory. */
export interface RecentResult extends Pick<JobEnding, 'value' | 'message'> {
  runId: string;
  output: WatchedOutput[];
}

export interface WatchUpdate {
  /** `jobs` lists every live job. True in the first update, and in the first one after a missed update. */
  complete: boolean;
  /** The jobs that changed. Only an owner receives jobs and output. */
  jobs: WatchedJob[];
  output: WatchedOutput[];
  /** The results of the last 100 finished jobs. Present only in an owner's complete update. */
  recent?: RecentResult[];
  /** All pending approvals. Absent if unchanged. */
  approvals?: PendingApproval[];
}

export interface Health {
  ok: boolean;
  checks: {
    /** The daemon is not stopping. */
    accepting: boolean;
    /** A backend has passed its confinement probe. */
    backend: boolean;
    /** The last write to the audit log succeeded. */
    ledger: boolean;
    /** The launcher and the guests that jobs use are unchanged since the daemon started. */
    build: boolean;
  };
}

export interface MetricFamily {
  name: string;
  help: string;
  type: 'counter' | 'gauge' | 'histogram';
  /** `metricName` names a histogram's bucket, sum or count series. */
  values: { metricName?: string; labels: Record<string, string>; value: number }[];
}
