import { addAbortListener } from 'node:events';
import { isOwner } from '../../access/authorize.ts';
import type { Health, MetricFamily } from '../../common/protocol/monitoring.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import type { DaemonLifecycle, MethodGroup, RequestContext } from '../request-context.ts';
import type { DaemonServices } from '../services.ts';
import { getJobCounts, VERSION_INFO } from './daemon.ts';

/** The result contains no error details, because `health` needs no authentication. */
export async function checkHealth({ planner, auditLog }: DaemonServices, daemon: DaemonLifecycle): Promise<Health> {
  const isAccepting = !daemon.isStopping;
  const backend = isAccepting && (await planner.backends.selectBackend(undefined).catch(() => undefined));
  const checks = {
    accepting: isAccepting,
    backend: Boolean(backend),
    ledger: auditLog.outageCause === undefined,
    build: daemon.build.isIntact(),
  };
  return { ok: Object.values(checks).every(Boolean), checks };
}

/** Returns the families that have one unlabelled value. By Prometheus convention, only counters end in `_total`. */
function collectScalarMetrics({ services, principal }: RequestContext): MetricFamily[] {
  const jobCounts = getJobCounts(services);
  const { user, system } = process.cpuUsage();
  const startSeconds = Math.round(performance.timeOrigin / 1e3);
  const rows: [name: string, help: string, value: number][] = [
    ['cordon_jobs_running', 'Active jobs that are not queued.', jobCounts.running],
    ['cordon_jobs_queued', 'Jobs waiting for a scheduler slot.', jobCounts.queued],
    ['cordon_jobs_ceiling', 'The limit on concurrent jobs.', services.settings.config.ceiling.jobs],
    ['cordon_approvals_waiting', 'Requests pending approval.', services.approvals.listPending(principal).length],
    ['cordon_sandboxes_open', 'Open persistent sandboxes.', services.sandboxes.size],
    ['cordon_sandboxes_ready', 'Pre-warmed sandboxes and workers.', services.oneShots.idleCount],
    ['cordon_ledger_records_total', 'Records written to the audit log.', services.auditLog.head.seq],
    ['process_cpu_seconds_total', "The daemon's CPU time.", (user + system) / 1e6],
    ['process_resident_memory_bytes', "The daemon's RSS.", process.memoryUsage.rss()],
    ['process_start_time_seconds', "The daemon's start time since the Unix epoch.", startSeconds],
  ];
  return rows.map(([name, help, value]) => {
    const type = name.endsWith('_total') ? 'counter' : 'gauge';
    return { name, help, type, values: [{ labels: {}, value }] };
  });
}

export const monitoringMethods: MethodGroup<'watch' | 'metrics'> = {
  async metrics(context) {
    const { services, daemon } = context;
    const { checks } = await checkHealth(services, daemon);
    const checkValues = Object.entries(checks).map(([check, isOk]) => ({ labels: { check }, value: Number(isOk) }));
    const versionValues = [{ labels: { version: VERSION_INFO.daemon }, value: 1 }];
    const healthHelp = 'Whether each part of the health check passes.';
    const metrics: MetricFamily[] = [
      { name: 'cordon_build_info', help: "The daemon's version.", type: 'gauge', values: versionValues },
      { name: 'cordon_healthy', help: healthHelp, type: 'gauge', values: checkValues },
    ];
    return { metrics: [...metrics, ...(await services.metrics.collectFamilies()), ...collectScalarMetrics(context)] };
  },

  async watch(context, _, id) {
    const { services, connection, peer, principal } = context;
    if (peer.isWatching) throw new Refusal('BUSY', 'This connection already has a watch request in flight.');
    peer.isWatching = true;
    const endResolvers = Promise.withResolvers<undefined>();
    using _closeListener = addAbortListener(connection.closeSignal, () => endResolvers.resolve(undefined));
    using _authorization = services.authorizations.addEntry({
      signal: peer.revocationSignal,
      validateAccess(settings) {
        if (peer.resolvePrincipal(settings).roles.join() !== principal.roles.join())
          throw new Error(`the roles of principal "${principal.name}" changed.`);
      },
      onRevoke: (reason) => endResolvers.reject(new Refusal('FORBIDDEN', reason)),
    });
    using _subscription = services.monitor.addWatcher({
      canWatchJobs: isOwner(principal),
      listApprovals: () => services.approvals.listPending(principal),
      sendUpdate: (update) => connection.notify('watch.update', { id, ...update }),
      onEnd: () => endResolvers.resolve(undefined),
    });
    await endResolvers.promise.finally(() => (peer.isWatching = false));
  },
};
