import { fstatSync, type Stats } from 'node:fs';
import { resolve } from 'node:path';
import { tryLstat } from '../os/paths.ts';
import { findCoveringGrant, type Plan } from '../policy/plan.ts';
import {
  createSocketDenial,
  createUntraceableDenial,
  findWriteDenial,
  isScratchPath,
} from '../workspace/rules/grant-denials.ts';
import { isRead, type Observation } from '../workspace/rules/observation.ts';
import { VERDICT_ALLOW, createErrorVerdict, type Query, type Verdict } from '../workspace/rules/query.ts';
import type { RuleSession } from '../workspace/rules/rule-session.ts';
import type { BrokerHandler } from './broker-connection.ts';
import type { SandboxEventListener } from './event-listeners.ts';
import type { JobHistory } from './job-history.ts';
import { type Redirect, toJobPath } from './redirects.ts';
import type { CacheImporter } from './stores/cache-importer.ts';

const MAX_BOUND_SOCKETS = 10_000;
/** File timestamps lag the clock by up to one tick, and the broker reports a bind() before the kernel executes it. */
const BIND_WINDOW_MS = { before: 250, after: 1000 };

const OWNER_UNCHANGED_NOTICE = 'A job cannot assign a file to another user or group, so its chown had no effect.';

/** The Unix sockets that a sandbox's jobs have bound, as opposed to the host's sockets in the same directories. */
export class BoundSockets {
  readonly #bindTimes = new Map<string, number>();

  add(path: string): void {
    this.#bindTimes.delete(path);
    if (this.#bindTimes.size >= MAX_BOUND_SOCKETS) this.#bindTimes.delete(this.#bindTimes.keys().next().value ?? '');
    this.#bindTimes.set(path, Date.now());
  }

  has(path: string, stats: Stats): boolean {
    const delayMs = (stats.birthtimeMs || stats.ctimeMs) - (this.#bindTimes.get(path) ?? Infinity);
    return delayMs > -BIND_WINDOW_MS.before && delayMs < BIND_WINDOW_MS.after;
  }
}

export interface JobContext {
  /** Its scratch directories are sandbox paths. */
  readonly plan: Plan;
  readonly redirects: readonly Redirect[];
  readonly session: RuleSession;
  readonly history: JobHistory;
  readonly cacheImporter: CacheImporter | undefined;
  readonly lock: Disposable | undefined;
  readonly boundSockets: BoundSockets;
  getListener(): SandboxEventListener | undefined;
  onDial(address: string, port: number): void;
  onCopyUp(query: Query): Promise<Verdict> | Verdict;
  onDiskOverflow(): void;
}

/** Routes a broker's queries to the history and the file rules, and turns its reports into denials. */
export function createBrokerHandler(context: JobContext): BrokerHandler {
  const { plan, redirects, session, history, lock, boundSockets } = context;
  return {
    handleQuery(query: Query): Promise<Verdict> | Verdict {
      switch (query.operation) {
        case 'preserve':
          return history.handlePreserve(query);
        case 'detach':
          return history.handleDetach(query);
        case 'import':
          return context.cacheImporter?.handleQuery(query) ?? VERDICT_ALLOW;
        case 'openFile':
          return history.handleOpenFile(query);
        case 'rotate':
          return history.handleRotate();
        case 'copyUp':
          return context.onCopyUp(query);
        case 'connect':
          return query.fd !== undefined && boundSockets.has(toJobPath(redirects, query.path), fstatSync(query.fd))
            ? VERDICT_ALLOW
            : createErrorVerdict('EACCES');
        default:
          return session.handleQuery(query);
      }
    },

    handleObservation(report: Observation): void {
      const { operation, flags, state } = report;
      if (operation === 'dial') {
        if (state.startsWith('TCP')) context.onDial(report.path, flags);
        return;
      }
      if (operation === 'overflow') {
        context.onDiskOverflow();
        return;
      }
      if (operation === 'failure') {
        context.getListener()?.failureDiagnosis?.addRecord(state, toJobPath(redirects, report.path));
        return;
      }
      if (operation === 'homeChange') {
        context.getListener()?.homeChanges?.recordChange(state, report.path, flags !== 0);
        return;
      }
      if (operation === 'ownerUnchanged') {
        context.getListener()?.addNotice?.(OWNER_UNCHANGED_NOTICE);
        return;
      }
      const observation = { ...report, path: toJobPath(redirects, resolve('/', report.path)) };
      const { path } = observation;
      const listener = context.getListener();
      if (operation === 'untraceable') {
        listener?.reportDenial(createUntraceableDenial(path));
        return;
      }
      listener?.denialCollector?.recordObservation(observation);
      if (operation === 'bind' && state === 'absent') boundSockets.add(path);
      if (operation === 'connect') {
        const stats = (findCoveringGrant(plan, path)?.source ?? 'socket') === 'socket' ? undefined : tryLstat(path);
        if (stats?.isSocket() && !boundSockets.has(path, stats)) listener?.reportDenial(createSocketDenial(path));
      } else if (!isRead(observation) && !session.hasDenied(path)) {
        const denial = findWriteDenial(plan, observation, listener?.canInspectHost ?? false);
        if (denial) listener?.reportDenial(denial);
        else if (state === 'parentMissing' && isScratchPath(plan, path))
          listener?.failureDiagnosis?.addRecord('write', path);
      }
    },

    flush: () => session.flush(),

    [Symbol.dispose](): void {
      session[Symbol.dispose]();
      history[Symbol.dispose]();
      lock?.[Symbol.dispose]();
    },
  };
}
