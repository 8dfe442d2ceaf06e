import { randomUUID } from 'node:crypto';
import { LRUCache } from 'lru-cache';
import { createListingCache, FsDependencyTracker } from '../os/fs-dependency-tracker.ts';
import { type UserAccount, withFsCredentials } from '../os/user-account.ts';
import { compilePassPattern } from '../policy/environment.ts';
import type { Plan } from '../policy/plan.ts';
import { type PlanHost, type PlanRequest, resolvePlan } from '../policy/resolve.ts';
import type { PathWatcher } from '../os/path-watcher.ts';
import { PathInspector } from './rules/path-inspector.ts';
import type { RuleStore } from './rules/rule-store.ts';

/** A Plan with its derived state. A host change that alters the Plan produces a new CachedPlan. */
export class CachedPlan {
  readonly id = randomUUID();
  readonly plan: Plan;
  readonly passPattern: RegExp;
  readonly inspector: PathInspector;

  constructor(plan: Plan, store: RuleStore) {
    this.plan = plan;
    this.passPattern = compilePassPattern(plan.policy.pass);
    this.inspector = new PathInspector(plan, store);
  }
}

/** Resolves policies, and caches each plan until a file that it depends on changes. */
export class PlanCache {
  readonly #host: PlanHost;
  readonly #store: RuleStore;
  readonly #watcher: PathWatcher | undefined;
  readonly #entries = new LRUCache<string, { cachedPlan: CachedPlan; tracker: FsDependencyTracker }>({ max: 128 });
  /** The system directories and those on PATH have thousands of entries, and every plan lists them. Keyed by account. */
  readonly #listingCaches = new LRUCache({ max: 8, memoMethod: createListingCache });

  constructor(host: PlanHost, store: RuleStore, watcher?: PathWatcher) {
    this.#host = { ...host, mayBeJobWritten: (path) => store.writeGrants.mayBeJobWritten(path) };
    this.#store = store;
    this.#watcher = watcher;
  }

  get(request: PlanRequest & { readonly account?: UserAccount | undefined }): CachedPlan {
    const key = JSON.stringify(request);
    const { account } = request;
    const entry = this.#entries.get(key);
    if (entry && withFsCredentials(account, () => entry.tracker.isUnchanged(this.#watcher))) return entry.cachedPlan;
    const tracker = new FsDependencyTracker(this.#listingCaches.memo(JSON.stringify(account ?? null)));
    const plan = withFsCredentials(account, () =>
      resolvePlan(request, { ...this.#host, ...(account && { account }) }, tracker),
    );
    this.#store.writeGrants.recordGrants(plan);
    const cachedPlan = new CachedPlan(plan, this.#store);
    this.#entries.set(key, { cachedPlan, tracker });
    return cachedPlan;
  }

  /** Returns a plan with only the network rules and secrets of `plan`, for a sandbox that needs no files. */
  getNetworkOnlyPlan({ network, policy, account }: Plan): CachedPlan {
    const document = {
      network: { allow: network.allow, deny: network.deny, limits: network.limits },
      secrets: policy.secrets,
    };
    return this.get({
      policy: document,
      workspace: undefined,
      searchPath: '/usr/bin:/bin',
      userRegistries: network.userRegistries,
      ...(account.groups && { account }),
    });
  }
}
