import { join } from 'node:path';
import { Approvals } from '../access/approvals.ts';
import { Budgets } from '../access/budgets/budgets.ts';
import { RateLimiter } from '../access/rate-limiter.ts';
import { Scheduler } from '../access/scheduler.ts';
import { Vault } from '../access/vault.ts';
import type { DaemonPaths } from '../common/daemon-paths.ts';
import { Mutex } from '../common/mutex.ts';
import { OneShotSandboxes } from '../jobs/one-shot.ts';
import { PersistentSandboxes } from '../jobs/persistent/sandboxes.ts';
import { parseStageMetadata, stageMetadataSchema } from '../jobs/persistent/staged-changes.ts';
import { Planner } from '../jobs/planner.ts';
import type { Run } from '../jobs/run.ts';
import { Egress } from '../network/egress.ts';
import { PathWatcher } from '../os/path-watcher.ts';
import { getDaemonAccount } from '../os/user-account.ts';
import { PrivateDirectories } from '../sandbox/backends/hosted/private-directories.ts';
import { Watchdog } from '../sandbox/limits/watchdog.ts';
import { Stores } from '../sandbox/stores/stores.ts';
import { History } from '../workspace/history/history.ts';
import { recoverHistory } from '../workspace/history/undo.ts';
import { PlanCache } from '../workspace/plan-cache.ts';
import { migrateJournals } from '../workspace/rules/journal-migration.ts';
import type { Quarantine } from '../workspace/rules/quarantine.ts';
import { RuleStore } from '../workspace/rules/rule-store.ts';
import { StageStore } from '../workspace/staging/stages.ts';
import { ActiveAuthorizations } from './active-authorizations.ts';
import { createBackendSelector } from './backends.ts';
import { getReservedPaths } from './config/reserved-paths.ts';
import { getPolicyDirectory, type Settings } from './config/settings.ts';
import type { Loggers } from './log.ts';
import { JobMonitor } from './monitoring/job-monitor.ts';
import { Metrics } from './monitoring/metrics.ts';
import { RecordLimiter } from './record-limiter.ts';
import { getLockFilePath } from './rpc/listen.ts';
import { SandboxRegistrations } from './sandbox-registrations.ts';
import { TokenAuditor } from './token-auditor.ts';

/** The long-lived components that request handlers use. */
export interface DaemonServices extends Loggers, AsyncDisposable {
  readonly daemonPaths: DaemonPaths;
  /** Replaced as a whole by a reload. */
  settings: Settings;
  readonly reloadMutex: Mutex;
  readonly tokens: TokenAuditor;
  readonly rateLimiter: RateLimiter;
  readonly refusalLimiter: RecordLimiter;
  readonly approvals: Approvals;
  readonly budgets: Budgets;
  readonly authorizations: ActiveAuthorizations;
  readonly registrations: SandboxRegistrations;
  readonly planner: Planner;
  readonly scheduler: Scheduler;
  readonly oneShots: OneShotSandboxes;
  readonly sandboxes: PersistentSandboxes;
  readonly quarantine: Quarantine;
  readonly history: History;
  readonly stores: Stores;
  readonly vault: Vault;
  readonly watchdog: Watchdog;
  /** The queued and running jobs, each with a promise that resolves when it ends. */
  readonly runs: Map<Run, Promise<unknown>>;
  finishedJobCount: number;
  readonly monitor: JobMonitor;
  readonly metrics: Metrics;
}

export async function createServices(
  daemonPaths: DaemonPaths,
  settings: Settings,
  loggers: Loggers,
): Promise<DaemonServices> {
  const { config } = settings;
  const { log, auditLog } = loggers;
  const { stateDir } = daemonPaths;
  const { ceiling } = config;
  const [egress, stages] = await Promise.all([
    Egress.create(config.network, process.env),
    StageStore.open(join(stateDir, 'staged'), {
      metaSchema: stageMetadataSchema,
      onRecoveredApply(stage, changes) {
        const { owner, policyHash } = parseStageMetadata(stage);
        const context = { principal: owner.replace(/:\d+$/, ''), policyHash, sandbox: stage.id };
        const summary = { recovered: true, count: changes.length, content: { changes } } as const;
        auditLog.appendOrBuffer({ type: 'sandbox.apply', ...context, ...summary });
      },
    }),
  ]);
  for (const loadError of stages.loadErrors) log.error(loadError, 'cannot open the stage; it is left unchanged');

  const pathWatcher = new PathWatcher();
  const host = {
    account: getDaemonAccount(),
    policyDirectory: getPolicyDirectory(daemonPaths.configFile),
    reserved: getReservedPaths(daemonPaths, config),
  };
  const ruleStore = new RuleStore(stateDir);
  const planCache = new PlanCache(host, ruleStore, pathWatcher);
  const privateDirectories = new PrivateDirectories(stateDir);
  const backends = createBackendSelector(config, getLockFilePath(stateDir), planCache, privateDirectories);
  const vault = new Vault(stateDir, config.vault, process.env);
  const stores = new Stores(stateDir, {
    getMaxBytes: (): number => services.settings.config.caches.maxSize,
    onEviction: ({ record: { owner, workspace } }, names) => log.info({ owner, workspace, names }, 'evicted caches'),
    onError: (error) => log.error({ err: error }, 'cannot trim the caches'),
  });
  const planner = new Planner(planCache, backends, vault);
  const { quarantine } = ruleStore;
  const migration = await migrateJournals(quarantine.directory, (request) => planCache.get(request).inspector);
  for (const denial of migration.denials) {
    log.warn(denial, 'quarantined a file written by an interrupted job');
    auditLog.appendOrBuffer({ type: 'denial', ...denial });
  }
  for (const notice of migration.notices) log.error(notice);
  const watchdog = new Watchdog(ceiling.memory);
  const onHistoryError = (error: unknown): void => log.error({ err: error }, 'cannot read or update the history');
  const history = new History(join(stateDir, 'history'), config.history, onHistoryError);
  await recoverHistory(history, onHistoryError);
  const sandboxServices = { egress, watchdog, history, stores };
  const oneShots = new OneShotSandboxes(sandboxServices);
  const registrations = new SandboxRegistrations();
  const sandboxes = new PersistentSandboxes({
    planner,
    services: sandboxServices,
    stages,
    getSessionCount: (): number => [...services.runs.keys()].filter((run) => run.isSession).length,
    getMaxSandboxes: (): number => services.settings.config.ceiling.sandboxes,
    onClosed: (persistentSandbox, reason) => registrations.recordClose(persistentSandbox, reason),
    onError: (error) => log.error({ err: error }, 'cannot close sandbox'),
  });
  const runs = new Map<Run, Promise<unknown>>();
  const budgets = new Budgets(join(stateDir, 'budgets.jsonl'), auditLog);
  const tokens = new TokenAuditor(stateDir, auditLog, (error) => log.error({ err: error }, 'cannot audit tokens'));

  const services: DaemonServices = {
    ...loggers,
    ...{ daemonPaths, settings, planner, oneShots, sandboxes, registrations, quarantine, vault, watchdog, runs },
    ...{ history, stores, tokens, budgets, rateLimiter: new RateLimiter(), approvals: new Approvals(auditLog) },
    authorizations: new ActiveAuthorizations(),
    refusalLimiter: new RecordLimiter(auditLog),
    reloadMutex: new Mutex(),
    finishedJobCount: 0,
    monitor: new JobMonitor(),
    metrics: new Metrics(),
    scheduler: new Scheduler({ concurrency: ceiling.jobs, queue: ceiling.queue }),
    async [Symbol.asyncDispose]() {
      for (const run of runs.keys()) run.cancel();
      await sandboxes[Symbol.asyncDispose]();
      await Promise.allSettled(runs.values());
      services.monitor.endWatchers();
      await oneShots[Symbol.asyncDispose]();
      await history[Symbol.asyncDispose]();
      await stores[Symbol.asyncDispose]();
      await backends[Symbol.asyncDispose]();
      await privateDirectories[Symbol.asyncDispose]();
      pathWatcher[Symbol.dispose]();
      services.refusalLimiter.flushSummaries();
      await Promise.all([tokens[Symbol.asyncDispose](), budgets[Symbol.asyncDispose]()]);
    },
  };
  return services;
}
