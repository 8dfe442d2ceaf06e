import type { Identity, PendingApproval } from '../../../common/protocol/access.ts';
import type { Health, WatchedJob, WatchedOutput, WatchUpdate } from '../../../common/protocol/monitoring.ts';
import type { ErrorInfo, PastJob } from '../api.ts';
import { readLiveEvents, sendQuery, toErrorInfo } from './requests.ts';

const MAX_ENDED_JOBS = 200;
const MAX_CHARACTERS_PER_JOB = 200_000;
const MAX_CHUNKS_PER_JOB = 2000;
const HEALTH_CHECK_INTERVAL_MS = 5000;

export interface JobEntry {
  readonly job: WatchedJob;
  readonly output: WatchedOutput[];
  characterCount: number;
  /** True if the start of the output was discarded. */
  isTruncated: boolean;
  /** True if the job was running while the page was disconnected. */
  isPartial: boolean;
}

/** The page's bounded copy of the daemon's state. */
export class Store {
  readonly jobs = new Map<string, JobEntry>();
  approvals: PendingApproval[] = [];
  identity: Identity | undefined;
  version = '';
  health: Health | undefined;
  offlineReason: ErrorInfo | undefined;
  /** The run id of the selected job, which is never evicted. */
  selectedRunId: string | undefined;
  /** Incremented when a job starts or ends, and on reconnection, to invalidate the data that views have fetched. */
  revision = 0;
  onChange: () => void = () => undefined;

  get isOwner(): boolean {
    return this.identity?.roles.includes('owner') ?? false;
  }

  /** `pastJobs` supplies the outcome of jobs that a complete update no longer lists. */
  applyUpdate(update: WatchUpdate, pastJobs: PastJob[]): void {
    const { complete, jobs, output, approvals } = update;
    if (complete) this.#resynchronizeJobs(update, pastJobs);
    for (const job of jobs) this.#upsertJob(job);
    for (const chunk of output) this.#appendOutput(chunk);
    if (complete || jobs.length > 0) this.revision++;
    this.approvals = approvals ?? this.approvals;
    const endedEntries = [...this.jobs.values()].filter(({ job }) => job.ending && job.runId !== this.selectedRunId);
    for (const { job } of endedEntries.slice(0, -MAX_ENDED_JOBS)) this.jobs.delete(job.runId);
    this.onChange();
  }

  #resynchronizeJobs({ jobs, recent = [] }: WatchUpdate, pastJobs: PastJob[]): void {
    const listedRunIds = new Set(jobs.map(({ runId }) => runId));
    const resultsByRunId = new Map(recent.map((result) => [result.runId, result]));
    for (const entry of this.jobs.values()) entry.isPartial ||= !entry.job.ending;
    for (const { job, output } of pastJobs) {
      const existingEntry = this.jobs.get(job.runId);
      if (existingEntry?.job.ending ?? listedRunIds.has(job.runId)) continue;
      const result = resultsByRunId.get(job.runId);
      const ending =
        job.ending && result ? { ...job.ending, value: result.value, message: result.message } : job.ending;
      const entry = this.#upsertJob({ ...job, ending, asked: existingEntry?.job.asked ?? job.asked });
      if (entry.output.length > 0) continue;
      for (const chunk of result?.output ?? output) this.#appendOutput(chunk);
      entry.isPartial = false;
    }
    for (const [runId, { job }] of this.jobs) if (!job.ending && !listedRunIds.has(runId)) this.jobs.delete(runId);
  }

  #upsertJob(job: WatchedJob): JobEntry {
    const initialState = { output: [], characterCount: 0, isTruncated: false, isPartial: false };
    const entry = { ...initialState, ...this.jobs.get(job.runId), job };
    this.jobs.delete(job.runId);
    this.jobs.set(job.runId, entry);
    return entry;
  }

  #appendOutput(chunk: WatchedOutput): void {
    const entry = this.jobs.get(chunk.runId);
    if (!entry) return;
    entry.output.push(chunk);
    entry.characterCount += chunk.data.length;
    while (entry.characterCount > MAX_CHARACTERS_PER_JOB || entry.output.length > MAX_CHUNKS_PER_JOB) {
      entry.characterCount -= entry.output.shift()?.data.length ?? 0;
      entry.isTruncated = true;
    }
  }
}

/** Each refusal appends an audit record, so a refused token is retried less often. */
const getRetryDelayMs = ({ code }: ErrorInfo): number => (code === 'FORBIDDEN' ? 10_000 : 1000);

async function consumeEvents(store: Store): Promise<ErrorInfo> {
  for await (const event of readLiveEvents()) {
    if (event.type === 'offline') return event;
    if (event.type === 'connected') {
      Object.assign(store, { identity: event.identity, version: event.version });
      continue;
    }
    const pastJobs = event.complete && store.isOwner ? await sendQuery('history', {}).catch(() => []) : [];
    store.offlineReason = undefined;
    store.applyUpdate(event, pastJobs);
  }
  return toErrorInfo(undefined);
}

async function checkHealth(store: Store): Promise<void> {
  store.health = store.offlineReason ? undefined : await sendQuery('health', {}).catch(() => undefined);
  store.onChange();
}

/** Keeps `store` up to date while the page is open, and reconnects after a daemon restart. */
export async function syncStore(store: Store): Promise<never> {
  setInterval(() => void checkHealth(store), HEALTH_CHECK_INTERVAL_MS);
  void checkHealth(store);
  for (;;) {
    const offlineReason = await consumeEvents(store).catch(toErrorInfo);
    Object.assign(store, { offlineReason, approvals: [], health: undefined });
    store.onChange();
    await new Promise((resolve) => setTimeout(resolve, getRetryDelayMs(offlineReason)));
  }
}
