import type { PendingApproval } from '../../common/protocol/access.ts';
import type { RecentResult, WatchedJob, WatchedOutput, WatchUpdate } from '../../common/protocol/monitoring.ts';
import { MonitoredJob, type ChangeListener, type JobMetadata } from './monitored-job.ts';

const TICK_INTERVAL_MS = 100;
const MAX_RECENT_RESULTS = 100;
/** Redaction blocks the event loop, so each tick redacts a bounded number of bytes, shared by all watchers. */
const BYTES_PER_TICK = 128 * 2 ** 10;

export interface Watcher {
  /**
   * True for owners only, even for a principal's own jobs. Their text is redacted with every secret that the daemon has
   * loaded, so a caller who could both write and watch it could test guesses of those secrets.
   */
  readonly canWatchJobs: boolean;
  listApprovals(): PendingApproval[];
  /** A returned promise signals backpressure: nothing more is sent until it resolves. */
  sendUpdate(update: WatchUpdate): Promise<void> | undefined;
  /** Called after the last update, when the daemon is stopping. */
  onEnd(): void;
}

interface Subscription {
  isBlocked: boolean;
  /** True if the watcher has missed an update, or has not yet received one. */
  needsSnapshot: boolean;
  approvalIds: string;
}

/** Publishes the active jobs to watchers. Updates are not queued: a slow watcher misses some. */
export class JobMonitor {
  readonly #activeJobs = new Set<MonitoredJob>();
  readonly #subscriptions = new Map<Watcher, Subscription>();
  /** In the order of their first change, so that the job which has waited longest is served first. */
  readonly #pendingJobs = { state: new Set<MonitoredJob>(), output: new Set<MonitoredJob>() };
  readonly #recentResults: RecentResult[] = [];
  #areJobsWatched = false;
  #tickTimer: NodeJS.Timeout | undefined;

  readonly #onChange: ChangeListener = (job, changeKind) => {
    if (job.hasEnded) this.#activeJobs.delete(job);
    if (!this.#areJobsWatched) return false;
    this.#pendingJobs[changeKind].add(job);
    if (job.hasEnded) this.#pendingJobs.output.add(job);
    return true;
  };

  addJob(metadata: JobMetadata): MonitoredJob {
    const job = new MonitoredJob(metadata, this.#onChange);
    this.#activeJobs.add(job);
    this.#onChange(job, 'state');
    return job;
  }

  retainResult(result: RecentResult): void {
    // A substring keeps its whole parent string in memory, and a copy does not.
    if (this.#recentResults.push(structuredClone(result)) > MAX_RECENT_RESULTS) this.#recentResults.shift();
  }

  addWatcher(watcher: Watcher): Disposable {
    const subscription = { isBlocked: false, needsSnapshot: true, approvalIds: '' };
    this.#subscriptions.set(watcher, subscription);
    this.#areJobsWatched ||= watcher.canWatchJobs;
    this.#tickTimer ??= setInterval(() => this.#publishChanges(), TICK_INTERVAL_MS).unref();
    this.#sendUpdate(watcher, subscription, [], []);
    return { [Symbol.dispose]: () => this.#removeWatcher(watcher) };
  }

  endWatchers(): void {
    this.#publishChanges();
    for (const watcher of this.#subscriptions.keys()) watcher.onEnd();
  }

  #removeWatcher(watcher: Watcher): void {
    this.#subscriptions.delete(watcher);
    this.#areJobsWatched = [...this.#subscriptions.keys()].some(({ canWatchJobs }) => canWatchJobs);
    if (this.#areJobsWatched) return;
    for (const pendingJobs of Object.values(this.#pendingJobs)) pendingJobs.clear();
    for (const job of this.#activeJobs) job.resetOutput();
    if (this.#subscriptions.size > 0) return;
    clearInterval(this.#tickTimer);
    this.#tickTimer = undefined;
  }

  #publishChanges(): void {
    const jobs = [...this.#pendingJobs.state].map((job) => job.describeJob());
    this.#pendingJobs.state.clear();
    const output = this.#takeOutput();
    for (const [watcher, subscription] of this.#subscriptions) {
      this.#sendUpdate(watcher, subscription, watcher.canWatchJobs ? jobs : [], watcher.canWatchJobs ? output : []);
    }
  }

  #takeOutput(): WatchedOutput[] {
    const output = [];
    let remainingBytes = BYTES_PER_TICK;
    for (const job of this.#pendingJobs.output) {
      if (remainingBytes <= 0 && !job.hasEnded) continue;
      if (remainingBytes <= 0) job.discardOutput();
      remainingBytes -= job.bufferedBytes;
      this.#pendingJobs.output.delete(job);
      output.push(...job.takeOutput());
    }
    return output;
  }

  #sendUpdate(watcher: Watcher, subscription: Subscription, changedJobs: WatchedJob[], output: WatchedOutput[]): void {
    const hasChanges = changedJobs.length + output.length > 0;
    if (subscription.isBlocked) {
      subscription.needsSnapshot ||= hasChanges;
      return;
    }
    const { needsSnapshot } = subscription;
    const pendingApprovals = watcher.listApprovals();
    const approvalIds = pendingApprovals.map(({ approval }) => approval).join();
    const approvals = needsSnapshot || approvalIds !== subscription.approvalIds ? pendingApprovals : undefined;
    if (!approvals && !hasChanges) return;
    const snapshot = needsSnapshot && watcher.canWatchJobs && [...this.#activeJobs].map((job) => job.describeJob());
    const jobs = snapshot ? [...changedJobs.filter(({ ending }) => ending), ...snapshot] : changedJobs;
    const recentResults = snapshot && this.#recentResults.length > 0 && { recent: this.#recentResults };
    const backpressure = watcher.sendUpdate({ complete: needsSnapshot, jobs, output, approvals, ...recentResults });
    Object.assign(subscription, { isBlocked: backpressure !== undefined, needsSnapshot: false, approvalIds });
    void backpressure?.then(() => (subscription.isBlocked = false));
  }
}
