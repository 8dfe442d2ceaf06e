import { randomBytes } from 'node:crypto';
import { ignoreError, Refusal } from '../../common/protocol/refusal.ts';
import type { Request } from '../../common/protocol/requests.ts';
import type { SandboxInfo } from '../../common/protocol/results.ts';
import { Sandbox, type SandboxServices } from '../../sandbox/sandbox.ts';
import { resolveHead } from '../../workspace/git/refs.ts';
import { Repository } from '../../workspace/git/repository.ts';
import type { CachedPlan } from '../../workspace/plan-cache.ts';
import { getStageRoots } from '../../workspace/staging/roots.ts';
import type { Stage } from '../../workspace/staging/stage.ts';
import type { StageStore } from '../../workspace/staging/stages.ts';
import type { Planner } from '../planner.ts';
import { narrowLimits } from '../process-spec.ts';
import { createClosedError, PersistentSandbox } from './persistent-sandbox.ts';
import type { PreforkedSupervisor } from './preforked-supervisor.ts';
import { createStageMetadata, parseStageMetadata, removeEmptyStage, StagedChanges } from './staged-changes.ts';
import { StagedCheckpoints } from './staged-checkpoints.ts';

const DEFAULT_IDLE_TIMEOUT_MS = 30 * 60_000;

export interface PersistentSandboxesOptions {
  readonly planner: Planner;
  readonly services: SandboxServices;
  readonly stages: StageStore;
  readonly getMaxSandboxes: () => number;
  /** Returns the number of pending and running sessions, each of which counts as a sandbox. */
  readonly getSessionCount: () => number;
  readonly onClosed: (sandbox: PersistentSandbox, reason: string) => void;
  readonly onError: (error: unknown) => void;
}

/** The open persistent sandboxes. A lookup with a different `owner` fails as if the sandbox did not exist. */
export class PersistentSandboxes implements AsyncDisposable {
  readonly #options: PersistentSandboxesOptions;
  readonly #openSandboxes = new Map<string, PersistentSandbox>();
  readonly #pendingCloses = new Map<string, Promise<void>>();
  readonly #preforkedSupervisors = new Set<PreforkedSupervisor>();
  readonly #stagedCheckpoints = new WeakMap<PersistentSandbox, StagedCheckpoints>();
  readonly #openingIds = new Set<string>();

  constructor(options: PersistentSandboxesOptions) {
    this.#options = options;
  }

  get size(): number {
    return this.#openSandboxes.size + this.#openingIds.size;
  }

  /** Throws BUSY if the sandboxes, the sessions and `addedCount` together exceed `ceiling.sandboxes`. */
  assertBelowCeiling(addedCount: number): void {
    const [maxSandboxes, sessionCount] = [this.#options.getMaxSandboxes(), this.#options.getSessionCount()];
    if (this.size + sessionCount + addedCount <= maxSandboxes) return;
    const fix = sessionCount > 0 ? 'End a session or call sandbox.close first.' : 'Call sandbox.close first.';
    throw new Refusal('BUSY', `The limit ceiling.sandboxes (${maxSandboxes}) is reached. ${fix}`);
  }

  /** If `parent` is staged, the new sandbox starts with a copy of its stage. */
  async openSandbox(
    cachedPlan: CachedPlan,
    request: Request<'sandbox.open'>,
    owner: string,
    signal?: AbortSignal,
    parent?: PersistentSandbox,
  ): Promise<PersistentSandbox> {
    const { planner, services } = this.#options;
    const policyLimits = cachedPlan.plan.policy.limits;
    const limits = {
      ...narrowLimits(policyLimits, request.limits),
      sessionTime: Math.min(request.limits?.wallTime ?? Infinity, policyLimits.sessionTime),
    };
    this.assertBelowCeiling(1);
    const id = randomBytes(8).toString('hex');
    let stage;
    this.#openingIds.add(id);
    try {
      const backend = await planner.selectBackend(cachedPlan, request.backend, request.writes === 'staged');
      const sandboxSpec = await planner.createSandboxSpec(cachedPlan, backend, { limits, hasGuests: true });
      stage = request.writes === 'staged' ? await this.#createStage(id, cachedPlan, owner, signal, parent) : undefined;
      const sandboxOptions = { ...sandboxSpec.options, stageDirectory: stage?.directory };
      const sandbox = await Sandbox.open({ ...sandboxSpec, options: sandboxOptions, owner }, services, true);
      await stage?.activate();
      const createCloseHandler = (reason: string) => (): void =>
        void this.#closeSandbox(id, reason).catch(this.#options.onError);
      const persistentSandbox = new PersistentSandbox(sandbox, {
        id,
        owner,
        caller: request.caller,
        limits,
        idleTimeoutMs: request.idleTimeout ?? DEFAULT_IDLE_TIMEOUT_MS,
        stage,
        onIdle: createCloseHandler('idle'),
        preforkedSupervisors: this.#preforkedSupervisors,
      });
      this.#openSandboxes.set(id, persistentSandbox);
      void sandbox.launcher.terminated.then(createCloseHandler('its launcher ended'));
      return persistentSandbox;
    } catch (error) {
      await stage?.remove();
      throw planner.translateError(error);
    } finally {
      this.#openingIds.delete(id);
    }
  }

  findSandbox(id: string, owner: string): PersistentSandbox | undefined {
    const sandbox = this.#openSandboxes.get(id);
    return sandbox?.options.owner === owner ? sandbox : undefined;
  }

  getSandbox(id: string, owner: string): PersistentSandbox {
    const sandbox = this.findSandbox(id, owner);
    if (!sandbox) throw createClosedError(id);
    return sandbox;
  }

  /** Returns undefined for a live sandbox. */
  getStagedCheckpoints(sandbox: PersistentSandbox): StagedCheckpoints | undefined {
    const { stage } = sandbox.options;
    return stage && this.#stagedCheckpoints.getOrInsertComputed(sandbox, () => new StagedCheckpoints(sandbox, stage));
  }

  /** Runs `operation` on the staged changes of an open or closed sandbox. `workspace` is a real path. */
  async withStagedChanges<T>(
    id: string,
    owner: string,
    operation: (changes: StagedChanges, workspace: string) => Promise<T>,
  ): Promise<T> {
    await this.#pendingCloses.get(id);
    const { stages, planner } = this.#options;
    const stage = stages.get(id);
    const loadError = stage ? undefined : stages.loadErrors.find((candidate) => candidate.id === id);
    if (loadError) throw new Error(loadError.cause);
    if (!stage || parseStageMetadata(stage).owner !== owner) {
      this.getSandbox(id, owner);
      const hint = 'To stage changes, pass writes: "staged" to sandbox.open.';
      throw new Refusal('INVALID_REQUEST', `Sandbox ${id} writes to its workspace directly. ${hint}`);
    }
    const openSandbox = this.#openSandboxes.get(id);
    const changes = new StagedChanges(stage, openSandbox, planner.planCache);
    const workspace = parseStageMetadata(stage).realWorkspace ?? stage.workspace;
    return openSandbox ? openSandbox.trackRequest(() => operation(changes, workspace)) : operation(changes, workspace);
  }

  listSandboxes(owner: string): SandboxInfo[] {
    const isClosed = ({ id }: Stage): boolean =>
      !this.#openSandboxes.has(id) && !this.#openingIds.has(id) && !this.#pendingCloses.has(id);
    const sandboxes = [...this.#openSandboxes.values()]
      .filter(({ options }) => options.owner === owner)
      .map(({ options, sandbox: { plan }, openedAt, ports }): SandboxInfo => ({
        sandbox: options.id,
        state: 'open',
        workspace: plan.workspace?.requestedPath ?? null,
        writes: options.stage ? 'staged' : 'live',
        policyHash: plan.hash,
        opened: openedAt.toISOString(),
        ports: ports.listPorts(),
      }));
    for (const stage of this.#options.stages.list().filter(isClosed)) {
      const { id, workspace } = stage;
      const { owner: stageOwner, opened, policyHash } = parseStageMetadata(stage);
      if (stageOwner !== owner) continue;
      sandboxes.push({ sandbox: id, state: 'closed', workspace, writes: 'staged', policyHash, opened, ports: [] });
    }
    return sandboxes;
  }

  closeSandbox(id: string, owner: string, reason = 'closed'): Promise<void> {
    return this.#closeSandbox(this.getSandbox(id, owner).options.id, reason);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    for (const id of this.#openSandboxes.keys())
      void this.#closeSandbox(id, 'the daemon stopped').catch(this.#options.onError);
    await Promise.allSettled(this.#pendingCloses.values());
  }

  async #closeSandbox(id: string, reason: string): Promise<void> {
    const sandbox = this.#openSandboxes.get(id);
    if (!sandbox) return;
    this.#openSandboxes.delete(id);
    const { stage } = sandbox.options;
    const closePromise = sandbox
      .close()
      .finally(() => this.#options.onClosed(sandbox, reason))
      .then(() => stage?.removeCheckpoints())
      .then(() => stage && removeEmptyStage(stage));
    const settledPromise = closePromise.catch(() => undefined);
    this.#pendingCloses.set(id, settledPromise);
    await closePromise.finally(() => this.#pendingCloses.delete(id));
  }

  async #createStage(
    id: string,
    { plan }: CachedPlan,
    owner: string,
    signal?: AbortSignal,
    parent?: PersistentSandbox,
  ): Promise<Stage> {
    const { workspace, grants } = plan;
    const roots = getStageRoots(plan);
    if (!workspace || !grants.some(({ path, access }) => path === workspace.path && access === 'write')) {
      throw new Refusal(
        'UNENFORCEABLE',
        'writes: "staged" needs a workspace, and a policy that grants write access to it but not to an ancestor directory.',
      );
    }
    const { stages } = this.#options;
    stages.assertXattrSupport();
    const client = plan.account.groups && plan.account;
    const meta = createStageMetadata(plan, owner, workspace.path);
    const parentStage = parent?.options.stage;
    if (parentStage) return parent.withJobsPaused(() => stages.fork(id, parentStage, meta));
    const repository = Repository.open(workspace.path);
    const baseCommit =
      repository && ignoreError(() => resolveHead(repository.gitDirectory, repository.commonDirectory));
    const description = { workspace: workspace.requestedPath, meta, client, baseCommit };
    return stages.create(id, { ...description, repository: roots.repository }, signal);
  }
}
