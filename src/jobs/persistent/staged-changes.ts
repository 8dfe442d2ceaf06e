/** Implements sandbox.changes, diff, apply and discard, for an open sandbox or a closed one that has changes. */
import { z } from 'zod';
import type { Results } from '../../common/protocol/responses.ts';
import type { Json } from '../../common/protocol/wire.ts';
import type { Plan } from '../../policy/plan.ts';
import { ChangeFilter } from '../../workspace/rules/change-filter.ts';
import { createGuardPolicy } from '../../workspace/rules/guard.ts';
import type { PathInspector } from '../../workspace/rules/path-inspector.ts';
import type { PlanCache } from '../../workspace/plan-cache.ts';
import type { ChangeCheck } from '../../workspace/staging/change-filtering.ts';
import { getStageLayout } from '../../workspace/staging/layout.ts';
import { getStageRoots } from '../../workspace/staging/roots.ts';
import type { Stage } from '../../workspace/staging/stage.ts';
import type { PersistentSandbox } from './persistent-sandbox.ts';

export const stageMetadataSchema = z.object({
  /** Format 2 has a second overlay, for a repository outside the workspace. */
  format: z.literal([1, 2]),
  owner: z.string(),
  opened: z.string(),
  policyHash: z.string(),
  /** An inline policy with the sandbox's guards, so that they still apply if its policy is later changed or deleted. */
  guards: z.record(z.string(), z.unknown()),
  realWorkspace: z.string().optional(),
});

export function createStageMetadata(plan: Plan, owner: string, realWorkspace: string): Json {
  const opened = new Date().toISOString();
  const format = getStageRoots(plan).repository === undefined ? 1 : 2;
  return { format, owner, opened, policyHash: plan.hash, guards: createGuardPolicy(plan), realWorkspace };
}

export const parseStageMetadata = (stage: Stage): z.output<typeof stageMetadataSchema> =>
  stageMetadataSchema.parse(stage.meta);

/** Removes a closed sandbox's `stage` if it has no changes. Retains it if listing the changes fails. */
export async function removeEmptyStage(stage: Stage): Promise<void> {
  const changes = await stage.listChanges().catch(() => undefined);
  if (changes?.length === 0) await stage.remove();
}

/** Called with the host paths that an apply is about to change, and the inspector of the stage's rules. */
export type BeforeWriteHook = (hostPaths: string[], inspector: PathInspector) => Promise<void>;

export class StagedChanges {
  readonly #stage: Stage;
  readonly #openSandbox: PersistentSandbox | undefined;
  readonly #planCache: PlanCache;

  constructor(stage: Stage, openSandbox: PersistentSandbox | undefined, planCache: PlanCache) {
    this.#stage = stage;
    this.#openSandbox = openSandbox;
    this.#planCache = planCache;
  }

  async listChanges(): Promise<Results['sandbox.changes']> {
    // Created on demand: a closed sandbox's rules cannot be loaded if its workspace is missing.
    using cleanup = new DisposableStack();
    let filter: ChangeFilter | undefined;
    const checkChange: ChangeCheck = (path, stagedFile) =>
      (filter ??= cleanup.use(this.#createFilter(false))).checkChange(path, stagedFile);
    return { changes: await this.#stage.listChanges(checkChange) };
  }

  async diffChanges(paths: readonly string[] | undefined): Promise<Results['sandbox.diff']> {
    using filter = this.#createFilter(false);
    return { patch: await this.#stage.diff(paths, filter.checkChange) };
  }

  async applyChanges(
    paths: readonly string[] | undefined,
    onBeforeWrite?: BeforeWriteHook,
  ): Promise<Results['sandbox.apply']> {
    using filter = this.#createFilter(true);
    const applyChanges = (): Promise<Results['sandbox.apply']> =>
      this.#stage.apply(
        paths,
        filter.checkChange,
        (hostPaths) => onBeforeWrite?.(hostPaths, filter.inspector) ?? Promise.resolve(),
      );
    const { applied, withheld } = await (this.#openSandbox?.withJobsPaused(applyChanges) ?? applyChanges());
    if (!this.#openSandbox) await removeEmptyStage(this.#stage);
    return { applied, withheld: [...withheld, ...filter.denials.values()] };
  }

  async discardChanges(paths: readonly string[] | undefined): Promise<Results['sandbox.discard']> {
    const stage = this.#stage;
    const sandbox = this.#openSandbox;
    if (sandbox) {
      const discardedInPlace =
        paths && !sandbox.isIdle
          ? await sandbox.withMountWriter((writer) => stage.discardMounted(paths, writer))
          : undefined;
      return { discarded: discardedInPlace ?? (await sandbox.withStageUnmounted(() => stage.discard(paths))) };
    }
    const discardedChanges = paths ? await stage.discard(paths) : await stage.listChanges().catch(() => []);
    await (paths ? removeEmptyStage(stage) : stage.remove());
    return { discarded: discardedChanges };
  }

  #createFilter(isApplying: boolean): ChangeFilter {
    const { workspace, directory, repository, client: account } = this.#stage;
    const cachedPlan =
      this.#openSandbox?.sandbox.spec.cachedPlan ??
      this.#planCache.get({ policy: parseStageMetadata(this.#stage).guards, workspace, searchPath: '', account });
    return new ChangeFilter(cachedPlan.inspector, getStageLayout(directory).upper, isApplying, repository);
  }
}
