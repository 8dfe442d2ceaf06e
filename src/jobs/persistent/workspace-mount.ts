/** Manages a persistent sandbox's workspace mount, and the overlay of a staged one. */
import type { Stats } from 'node:fs';
import { relative } from 'node:path';
import { Refusal } from '../../common/protocol/refusal.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import { isWithin, tryLstat } from '../../os/paths.ts';
import type { DiskMeter } from '../../sandbox/limits/disk-meter.ts';
import type { Sandbox } from '../../sandbox/sandbox.ts';
import { toStagePath } from '../../workspace/staging/roots.ts';
import type { Stage } from '../../workspace/staging/stage.ts';

/** Commands that run within this interval share one snapshot of the host's files. */
const MIN_CHECK_INTERVAL_MS = 3000;
/** Checking a large workspace is slow, so the interval is at least this multiple of the last check's duration. */
const CHECK_INTERVAL_FACTOR = 20;

/** Returns a function that throws if the workspace was replaced: file rules would inspect a different directory. */
export function createWorkspaceCheck({ plan: { workspace } }: Sandbox): () => void {
  const mountedStats = workspace && tryLstat(workspace.path);
  return () => {
    const currentStats = workspace && tryLstat(workspace.path);
    if (!workspace || (currentStats?.dev === mountedStats?.dev && currentStats?.ino === mountedStats?.ino)) return;
    const message = `The workspace ${quoteText(workspace.requestedPath)} was removed or replaced. Restore it, or open a new sandbox.`;
    throw new Refusal('NOT_FOUND', message, { workspace: workspace.requestedPath });
  };
}

/** Runs `operation` with the overlay unmounted. */
export function withOverlayUnmounted<T>(sandbox: Sandbox, operation: () => Promise<T>): Promise<T> {
  return sandbox.mountMutex.withLock(async () => {
    if (!sandbox.instance.withWorkspaceUnmounted)
      throw new Error(`the ${sandbox.spec.backend.name} backend does not support staged writes`);
    const [outcome] = await sandbox.instance
      .withWorkspaceUnmounted(() => Promise.allSettled([operation()]))
      .catch(async (error: unknown) => {
        // The overlay could not be restored, so the sandbox must not run another command.
        await sandbox.launcher.close();
        throw error;
      });
    if (outcome.status === 'rejected') throw outcome.reason;
    return outcome.value;
  });
}

/** The stage of an open sandbox. Each `path` parameter accepts any path in the sandbox. */
export class StageMount {
  readonly meter: DiskMeter;
  readonly #sandbox: Sandbox;
  readonly #stage: Stage;
  readonly #workspace: string;
  #nextCheckTime = performance.now() + MIN_CHECK_INTERVAL_MS;

  constructor(sandbox: Sandbox, stage: Stage) {
    this.#sandbox = sandbox;
    this.#stage = stage;
    this.#workspace = sandbox.plan.workspace?.path ?? '/';
    const quota = { directory: this.#workspace, getUsedBytes: () => stage.getDiskUsage() };
    this.meter = sandbox.createDiskMeter('The staged changes', quota);
  }

  get isPruneCheckDue(): boolean {
    return this.#stage.isPruneDue || performance.now() > this.#nextCheckTime;
  }

  /**
   * Prunes the stage of an idle sandbox after an apply, and when the host's files have changed. Otherwise every file
   * that the host has edited since the sandbox was opened would be a conflict.
   */
  async pruneStage(signal?: AbortSignal): Promise<void> {
    if (!this.isPruneCheckDue) return;
    const startTime = performance.now();
    // An error such as ENOSPC is ignored: the stage retains its old baseline, which only adds conflicts.
    if (this.#stage.isPruneDue || (await this.#stage.isStale(signal).catch(() => false)))
      await withOverlayUnmounted(this.#sandbox, () => this.#stage.prune().catch(() => undefined));
    const now = performance.now();
    this.#nextCheckTime = now + Math.max(MIN_CHECK_INTERVAL_MS, CHECK_INTERVAL_FACTOR * (now - startTime));
  }

  /** Returns false if writing `byteCount` additional bytes to `path` would exceed `limits.disk`. */
  async reserveBytes(path: string, byteCount: number): Promise<boolean> {
    return toStagePath(this.#stage, path) === undefined || this.meter.reserve(byteCount);
  }

  /** Call when the reserved bytes have been linked into a directory or discarded. */
  releaseBytes(path: string, byteCount: number): void {
    if (toStagePath(this.#stage, path) !== undefined) this.meter.release(byteCount);
  }

  async recordRead(path: string, stats: Stats): Promise<void> {
    if (isWithin(path, this.#workspace)) await this.#stage.recordRead(relative(this.#workspace, path), stats);
  }
}
