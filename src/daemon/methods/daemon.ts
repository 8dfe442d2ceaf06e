import { getInstalledBuild, getInstalledVersion } from '../../common/installation.ts';
import type { Status } from '../../common/protocol/results.ts';
import { PROTOCOL_VERSION } from '../../common/protocol/wire.ts';
import { TOOL_VARIABLES } from '../../policy/environment.ts';
import { sanitizeConfinement, resolveAuthorizedPlan } from '../authorization.ts';
import { runDiagnostics } from '../doctor.ts';
import { reloadSettings } from '../reload.ts';
import type { MethodGroup, RequestContext } from '../request-context.ts';
import type { DaemonServices } from '../services.ts';

/** Read at startup, so that a client can detect a daemon older than the installed build. */
export const VERSION_INFO = { protocol: PROTOCOL_VERSION, daemon: getInstalledVersion(), build: getInstalledBuild() };

export const getJobCounts = ({ runs, scheduler, finishedJobCount }: DaemonServices): Status['jobs'] => ({
  running: runs.size - scheduler.queued,
  queued: scheduler.queued,
  finished: finishedJobCount,
});

function resolveQuarantineEntry({ services, principal }: RequestContext, action: 'restore' | 'discard', entry: string) {
  const path = services.quarantine[action](entry);
  services.auditLog.appendOrBuffer({ type: 'quarantine', principal: principal.name, action, path, entry });
  return { path };
}

type DaemonMethodPrefix = 'doctor' | 'status' | 'stop' | 'reload' | 'policy' | 'quarantine' | 'secret';

export const daemonMethods: MethodGroup<DaemonMethodPrefix> = {
  doctor: runDiagnostics,
  status: ({ services }) => ({
    pid: process.pid,
    version: VERSION_INFO.daemon,
    ...services.daemonPaths,
    uptime: Math.round(performance.now()),
    jobs: getJobCounts(services),
    ready: services.oneShots.idleCount,
    sandboxes: services.sandboxes.size,
  }),
  stop: ({ daemon }, { now = false }) => daemon.requestStop(now),
  reload: ({ services, principal }) => reloadSettings(services, principal.name),

  'policy.passes'(context, request) {
    const confinement = sanitizeConfinement(context, { ...request, caller: { path: '' } });
    const { passPattern } = resolveAuthorizedPlan(context, { method: 'policy.passes', confinement });
    return { pattern: `${passPattern.source}|${TOOL_VARIABLES.source}` };
  },

  'quarantine.list': ({ services }) => services.quarantine.list(),
  'quarantine.restore': (context, { entry }) => resolveQuarantineEntry(context, 'restore', entry),
  'quarantine.discard': (context, { entry }) => resolveQuarantineEntry(context, 'discard', entry),

  async 'secret.set'({ services, principal }, { name, value }) {
    services.auditLog.append({ type: 'secret.change', principal: principal.name, secret: name, action: 'set' });
    await services.vault.set(name, value);
    services.secrets.addSecret({ name, value });
  },
  'secret.list': async ({ services }) => ({ secrets: await services.vault.list() }),
  'secret.remove'({ services, principal }, { name }) {
    services.auditLog.append({ type: 'secret.change', principal: principal.name, secret: name, action: 'remove' });
    return services.vault.remove(name);
  },
};
