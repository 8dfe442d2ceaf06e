import { readFileSync } from 'node:fs';
import type { Params } from '../common/protocol/requests.ts';
import type { ConnectionPool } from './connection-pool.ts';

type CallerParams = Pick<Params<'run'>, 'policy' | 'workspace' | 'caller'>;

/** A cached `policy.passes` result covers a burst of jobs, and expires soon after a configuration change. */
const PATTERN_TTL_MS = 2000;

function readUmask(): number {
  // process.umask() briefly clears the mask, so a file that another thread creates meanwhile is world-writable.
  // eslint-disable-next-line @typescript-eslint/no-deprecated
  if (process.platform !== 'linux') return process.umask();
  return parseInt(/^Umask:\s*(\d+)/m.exec(readFileSync('/proc/self/status', 'latin1'))?.[1] ?? '022', 8);
}

/** Builds a request's `caller` parameter. It includes only the environment variables that the policy passes. */
export class CallerInfoProvider {
  readonly #pool: ConnectionPool;
  readonly #patternCache = new Map<string, Promise<RegExp>>();

  constructor(pool: ConnectionPool) {
    this.#pool = pool;
  }

  async getCallerInfo({ policy, workspace, caller }: CallerParams): Promise<CallerParams['caller']> {
    if (caller) return caller;
    const pattern = await this.#getEnvPattern({ policy, workspace });
    const names = Object.keys(process.env).filter((name) => pattern.test(name));
    const env = Object.fromEntries(names.map((name) => [name, process.env[name] ?? '']));
    return { path: process.env.PATH, env, umask: readUmask() };
  }

  #getEnvPattern(params: Params<'policy.passes'>): Promise<RegExp> {
    const key = JSON.stringify(params);
    const cachedPattern = this.#patternCache.get(key);
    if (cachedPattern) return cachedPattern;
    const pendingPattern = this.#pool.call('policy.passes', params).then(({ pattern }) => new RegExp(pattern));
    // A policy specified by path is not cached: the file may be edited between two jobs.
    const basePolicy = typeof params.policy === 'object' ? params.policy.extends : params.policy;
    if (JSON.stringify(basePolicy ?? '').includes('/')) return pendingPattern;
    this.#patternCache.set(key, pendingPattern);
    const evictPattern = (): boolean => this.#patternCache.delete(key);
    pendingPattern.then(() => setTimeout(evictPattern, PATTERN_TTL_MS).unref(), evictPattern);
    return pendingPattern;
  }
}
