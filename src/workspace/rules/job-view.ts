import { dirname } from 'node:path';
import { getAncestors, isWithin, tryLstat } from '../../os/paths.ts';
import { getCheckoutPath } from '../../policy/plan.ts';
import { getStageRoots, toUpperPath } from '../staging/roots.ts';
import { locateInGitDirectory, pathExists } from './git-layout.ts';
import type { HostFile } from './host-file.ts';
import type { PathInspector, PathState } from './path-inspector.ts';
import type { ShadowFiles } from './shadow-files.ts';
import { hasStrictGuard } from './structure-checks.ts';

/** One job's view of the workspace: the host's files, overlaid by its shadow files or its stage. */
export class JobView {
  readonly inspector: PathInspector;
  readonly shadows: ShadowFiles;
  /** The overlay's upper directory, if the workspace is staged. */
  readonly #upperDirectory: string | undefined;
  /** Nested checkouts whose git directory the job has begun to remove. */
  readonly #removedCheckouts = new Set<string>();

  constructor(inspector: PathInspector, shadows: ShadowFiles, upperDirectory: string | undefined) {
    this.inspector = inspector;
    this.shadows = shadows;
    this.#upperDirectory = upperDirectory;
  }

  /** Whether writes to `path` go to the stage, where they are checked when they are applied. */
  isStaged(path: string): boolean {
    return this.#toUpperPath(path) !== undefined;
  }

  /** Returns the upper directory's entry for `path`, if any: a job's file or an overlay whiteout. */
  getStagedPath(path: string): string | undefined {
    const upperPath = this.#toUpperPath(path);
    return upperPath !== undefined && tryLstat(upperPath) ? upperPath : undefined;
  }

  /** Returns undefined if the stage overrides the host's file at `path`, and no strict guard applies. */
  inspect(path: string, isGit: boolean, openFile?: HostFile): PathState | undefined {
    const state = this.inspector.inspect(path, { isGit, openFile });
    if (!this.isStaged(path)) return state;
    return this.getStagedPath(path) && !hasStrictGuard(state.guards) ? undefined : { ...state, jobChange: undefined };
  }

  /** Returns whether `path` is in a nested repository. If it is in `.git`, records the checkout as being removed. */
  recordRemoval(path: string): boolean {
    const { plan, rules } = this.inspector;
    const root = rules.guardedRoots.find((directory) => isWithin(path, directory)) ?? '/';
    const { gitDirectory } = locateInGitDirectory(path, rules.gitLayout) ?? {};
    const isBare = gitDirectory === undefined && rules.getGuards(path, false).protect?.mode.startsWith('git') === true;
    if (isBare) return dirname(path) !== root;
    if (gitDirectory === undefined) {
      const isCheckout = (directory: string): boolean =>
        directory !== getCheckoutPath(plan) && pathExists(`${directory}/.git`);
      return this.isBeingRemoved(path) || getAncestors(path, root).some(isCheckout);
    }
    if (this.inspector.isOwnGitDirectory(gitDirectory) || dirname(gitDirectory) === root) return false;
    if (gitDirectory.endsWith('/.git')) this.#removedCheckouts.add(dirname(gitDirectory));
    return true;
  }

  /** Whether `path` is in a checkout whose commits may be deleted, so that its committed files appear to be secrets. */
  isBeingRemoved(path: string): boolean {
    return this.#removedCheckouts.values().some((checkout) => isWithin(path, checkout));
  }

  #toUpperPath(path: string): string | undefined {
    return this.#upperDirectory && toUpperPath(getStageRoots(this.inspector.plan), this.#upperDirectory, path);
  }
}
