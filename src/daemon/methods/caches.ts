/** Lists and empties the stores of caches and persistent directories. */
import { isOwner } from '../../access/authorize.ts';
import { getErrorCode, Refusal } from '../../common/protocol/refusal.ts';
import type { CacheEntry } from '../../common/protocol/results.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import { isPersistName } from '../../policy/stored-directories.ts';
import { TOOLS } from '../../policy/tools/catalog.ts';
import type { Store } from '../../sandbox/stores/store.ts';
import { resolveRealPath } from '../authorization.ts';
import type { MethodGroup, RequestContext } from '../request-context.ts';

const CACHE_NAMES = TOOLS.flatMap(({ caches }) => caches.map(({ name }) => name));

/** Includes other principals' stores only for an owner who is the daemon's user. */
function selectStores({ services, principal, peer, owner }: RequestContext, workspace: string | undefined): Store[] {
  const realWorkspace = workspace && resolveRealPath(workspace, peer.account);
  return services.stores
    .listStores()
    .filter(({ record }) => record.owner === owner || (isOwner(principal) && !peer.account))
    .filter(({ record }) => realWorkspace === undefined || record.workspace === realWorkspace);
}

async function listEntries(store: Store): Promise<CacheEntry[]> {
  const { owner, workspace, writes, usedAt } = store.record;
  const fields = { principal: owner.replace(/:\d+$/, ''), workspace, writes, time: new Date(usedAt).toISOString() };
  return Object.entries(await store.measureDirectories()).map(([name, bytes]) => ({
    ...{ name, kind: isPersistName(name) ? 'persist' : 'cache', bytes },
    ...fields,
  }));
}

export const cacheMethods: MethodGroup<'cache'> = {
  async 'cache.list'(context, { workspace }) {
    const entries = [];
    for (const store of selectStores(context, workspace).reverse()) entries.push(...(await listEntries(store)));
    return { entries, maxBytes: context.settings.config.caches.maxSize };
  },

  async 'cache.clear'(context, { workspace, names, persist = false }) {
    const entriesByStore = new Map<Store, CacheEntry[]>();
    for (const store of selectStores(context, workspace)) {
      const entries = (await listEntries(store)).filter(({ name, kind }) =>
        names ? names.includes(name) : persist || kind === 'cache',
      );
      if (entries.length > 0) entriesByStore.set(store, entries);
    }
    const entries = [...entriesByStore.values()].flat();
    const unknownName = names?.find(
      (name) => !CACHE_NAMES.includes(name) && !entries.some((entry) => entry.name === name),
    );
    if (unknownName !== undefined) {
      const hint = `Expected a name that \`cordon cache list\` shows, or one of: ${CACHE_NAMES.join(', ')}`;
      throw new Refusal('NOT_FOUND', `Nothing was cleared: no cache is named ${quoteText(unknownName)}. ${hint}.`);
    }
    // The removal of a session's mount points would detach its mounts.
    const activeStore = entriesByStore
      .keys()
      .find(({ record, runningJobs }) => record.session && runningJobs.values().some((job) => !job.isFinished));
    if (activeStore)
      throw new Refusal('BUSY', `Nothing was cleared: a running session uses ${activeStore.record.session}.`);
    for (const [store, storeEntries] of entriesByStore)
      await store.emptyDirectories(storeEntries.map(({ name }) => name)).catch((error: unknown) => {
        if (getErrorCode(error) !== 'ENOTEMPTY') throw error;
        throw new Refusal('BUSY', 'A running job is writing to the cache. Clear it again when the job has ended.');
      });
    return { entries };
  },
};
