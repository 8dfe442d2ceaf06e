import { mkdirSync, readdirSync, realpathSync, renameSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { isWithin, tryLstat } from '../../os/paths.ts';
import { isWritable, type Plan } from '../../policy/plan.ts';
import { computeSha256 } from '../../policy/policy.ts';
import { getSessionDirectoryName, isPersistName } from '../../policy/stored-directories.ts';
import { getExposedDirectory } from '../exposed-directory.ts';
import { removeJobDirectory } from '../job-files.ts';
import type { CachedPlan } from '../../workspace/plan-cache.ts';
import type { Backend, SandboxOptions } from '../backend.ts';
import type { Job } from '../job.ts';
import { selectEvictions } from './eviction.ts';
import { findScratchHome, type SessionHome } from './session-home.ts';
import { readStoreRecord, Store, type StoreKey } from './store.ts';

const [MIN_TRIM_DELAY_MS, MAX_TRIM_DELAY_MS] = [1000, 300_000];
/** The minimum ratio of the interval between two trims to the duration of one, which walks each used store. */
const TRIM_INTERVAL_FACTOR = 20;

interface StoresOptions {
  readonly getMaxBytes: () => number;
  readonly onEviction: (store: Store, names: readonly string[]) => void;
  readonly onError: (error: unknown) => void;
}

export interface StoreRequest {
  readonly cachedPlan: CachedPlan;
  readonly backend: Backend;
  readonly options: SandboxOptions;
  /** The key of the principal whose store the sandbox gets. */
  readonly owner?: string | undefined;
  /** The name of the session whose home directory the sandbox gets. */
  readonly session?: string | undefined;
}

/** A sandbox's use of a store. */
export interface StoreLease extends Disposable {
  readonly store: Store;
  /** Call when `job` gets its command. The store is not evicted until the job has terminated. */
  trackJob(job: Job): void;
}

/** `job` is set once the session has started. */
interface SessionState {
  job?: Job;
}

const listLiveWritePaths = ({ grants, workspace }: Plan, isStaged: boolean): string[] =>
  grants
    .filter(({ access, source }) => access === 'write' && source === 'policy')
    .map(({ path }) => path)
    .filter((path) => !(isStaged && workspace && isWithin(path, workspace.path)))
    .sort();

/** All stores, in the state directory. Their total size is trimmed to `caches.maxSize` after jobs have run. */
export class Stores implements AsyncDisposable {
  readonly #rootDirectory: string;
  readonly #exposedRootDirectory: string;
  readonly #options: StoresOptions;
  readonly #storesById = new Map<string, Store>();
  readonly #sessionsByStore = new WeakMap<Store, Set<SessionState>>();
  #trimDelayMs = MIN_TRIM_DELAY_MS;
  #trimTimer: NodeJS.Timeout | undefined;
  #trimPromise = Promise.resolve();
  #isOpen = true;

  constructor(stateDirectory: string, options: StoresOptions) {
    this.#rootDirectory = join(realpathSync(stateDirectory), 'caches');
    this.#exposedRootDirectory = getExposedDirectory(stateDirectory, 'caches');
    this.#options = options;
  }

  /** Returns undefined if the plan has no stored directory. Dispose of the lease when the sandbox has terminated. */
  acquireStore(request: StoreRequest): StoreLease | undefined {
    const { storedDirectories } = request.cachedPlan.plan;
    return storedDirectories.length > 0 ? this.#leaseStore(request, storedDirectories) : undefined;
  }

  /**
   * A session's home directory has a store of its own, since every job of a workspace can open all of that workspace's.
   * Returns undefined without `request.session`, or if the plan grants the host's home directory.
   */
  acquireSessionHome(request: StoreRequest): (StoreLease & { readonly home: SessionHome }) | undefined {
    const { cachedPlan, backend, session } = request;
    if (session === undefined || findScratchHome(cachedPlan.plan) === undefined) return undefined;
    const name = getSessionDirectoryName(session);
    const lease = this.#leaseStore(request, [{ name }], name);
    if (!lease) return undefined;
    const { store } = lease;
    // A finished job's sandbox keeps its lease until its teardown ends.
    const otherSessions = this.#sessionsByStore.getOrInsert(store, new Set());
    const isShared = otherSessions.values().some(({ job }) => !job?.isFinished);
    const state: SessionState = {};
    otherSessions.add(state);
    const [directory, manifestFile] = [join(store.filesDirectory, name), join(store.directory, 'home.json')];
    return {
      store,
      home: { directory, manifestFile, hostUser: backend.getHostUser?.(cachedPlan.plan), isShared },
      trackJob: (job) => lease.trackJob((state.job = job)),
      [Symbol.dispose]() {
        otherSessions.delete(state);
        lease[Symbol.dispose]();
      },
    };
  }

  #leaseStore(
    { cachedPlan: { plan }, backend, options, owner }: StoreRequest,
    directories: readonly { name: string }[],
    session?: string,
  ): StoreLease | undefined {
    if (owner === undefined) return undefined;
    const workspace = plan.workspace?.path ?? null;
    // Otherwise a job could change the host's files through code that it puts in a cache, and a later job runs.
    const isStaged = options.stageDirectory !== undefined;
    const writesWorkspace = workspace !== null && !isStaged && isWritable(plan, workspace);
    const paths = writesWorkspace || session !== undefined ? [] : listLiveWritePaths(plan, isStaged);
    const writePaths = paths.length > 0 ? paths : undefined;
    const writes = writesWorkspace || writePaths ? 'live' : 'none';
    const hostUser = backend.getHostUser?.(plan);
    const isExposed = hostUser && backend.name === 'landlock' ? true : undefined;
    const store = this.#getStore({ owner, workspace, writes, writePaths, uid: hostUser?.uid, session, isExposed });
    store.createDirectories(directories, hostUser);
    store.leaseCount++;
    return {
      store,
      trackJob: (job) => {
        if (store.runningJobs.has(job)) return;
        store.runningJobs.add(job);
        store.recordUse();
        void job.terminated.then(() => {
          store.runningJobs.delete(job);
          this.#scheduleTrim();
        });
      },
      [Symbol.dispose]: () => {
        if (--store.leaseCount === 0) store.importedPaths.clear();
      },
    };
  }

  #getStore(key: StoreKey): Store {
    const fields = [key.owner, key.workspace, key.writes, key.uid, ...(key.session ? [key.session] : [])];
    if (key.isExposed) fields.push('exposed');
    if (key.writePaths) fields.push(...key.writePaths);
    const id = computeSha256(JSON.stringify(fields)).slice(0, 16);
    return this.#storesById.getOrInsertComputed(id, () => {
      const directory = join(key.isExposed ? this.#exposedRootDirectory : this.#rootDirectory, id);
      return new Store(directory, readStoreRecord(directory) ?? { format: 1, ...key, usedAt: Date.now() });
    });
  }

  /** Returns the stores on disk, least recently used first. */
  listStores(): Store[] {
    mkdirSync(this.#rootDirectory, { recursive: true, mode: 0o700 });
    const directories = [this.#rootDirectory, this.#exposedRootDirectory]
      .filter((root) => tryLstat(root))
      .flatMap((root) => readdirSync(root).map((id) => join(root, id)));
    const stores = directories.flatMap((directory) => {
      const record = this.#storesById.get(basename(directory))?.record ?? readStoreRecord(directory);
      return record ? this.#getStore(record) : [];
    });
    return [...new Set(stores)].sort((a, b) => a.record.usedAt - b.record.usedAt);
  }

  #scheduleTrim(): void {
    if (!this.#isOpen) return;
    this.#trimTimer ??= setTimeout(() => {
      this.#trimTimer = undefined;
      this.#trimPromise = this.#trimPromise.then(() => this.#trimStores()).catch(this.#options.onError);
    }, this.#trimDelayMs).unref();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#isOpen = false;
    clearTimeout(this.#trimTimer);
    await this.#trimPromise;
  }

  /** Empties the caches of deleted workspaces, and then the directories that `selectEvictions` selects. */
  async #trimStores(): Promise<void> {
    const startedAt = performance.now();
    const candidates = [];
    for (const store of this.listStores()) {
      if (!this.#isOpen) return;
      const entries = Object.entries(await store.measureDirectories());
      const { workspace, usedAt } = store.record;
      const isOrphaned = workspace !== null && store.leaseCount === 0 && !tryLstat(workspace);
      if (isOrphaned && !entries.some(([name]) => isPersistName(name))) {
        await this.#removeStore(store);
        continue;
      }
      for (const [isPersist, group] of Map.groupBy(entries, ([name]) => isPersistName(name))) {
        const names = group.map(([name]) => name);
        const byteCount = group.reduce((sum, [, directoryBytes]) => sum + directoryBytes, 0);
        if (isOrphaned && !isPersist) await store.emptyDirectories(names);
        else candidates.push({ store, names, isPersist, byteCount, usedAt });
      }
    }
    const intervalMs = TRIM_INTERVAL_FACTOR * (performance.now() - startedAt);
    this.#trimDelayMs = Math.min(Math.max(MIN_TRIM_DELAY_MS, intervalMs), MAX_TRIM_DELAY_MS);
    for (const { store, names } of selectEvictions(candidates, this.#options.getMaxBytes())) {
      // The end of that job schedules another trim.
      if (store.runningJobs.size > 0 || !this.#isOpen) continue;
      await store.emptyDirectories(names);
      this.#options.onEviction(store, names);
    }
  }

  /** The rename frees the store's path immediately, in case its workspace is created again. */
  async #removeStore(store: Store): Promise<void> {
    if (store.leaseCount > 0) return;
    const directory = {
      parent: dirname(store.directory),
      name: 'removed',
      unlockRecordFile: `${this.#rootDirectory}.unlocked`,
    };
    await removeJobDirectory(directory);
    if (store.leaseCount > 0) return;
    renameSync(store.directory, join(directory.parent, directory.name));
    this.#storesById.delete(basename(store.directory));
    await removeJobDirectory(directory);
  }
}
