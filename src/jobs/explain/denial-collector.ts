import { resolve } from 'node:path';
import type { Addition, Denial } from '../../common/protocol/results.ts';
import { isWithin, tryLstat } from '../../os/paths.ts';
import { withFsCredentials } from '../../os/user-account.ts';
import { matchesPathList } from '../../policy/baselines.ts';
import { findCoveringGrant, isWritable } from '../../policy/plan.ts';
import type { Sandbox } from '../../sandbox/sandbox.ts';
import { getPathToGrant, isScratchPath } from '../../workspace/rules/grant-denials.ts';
import { isInPlace, isRead, type Observation, wouldChangePath } from '../../workspace/rules/observation.ts';
import { findReadDenial, isSpeculativeRead, mapToHostHome } from './denied-reads.ts';
import { computePolicyAddition } from './policy-addition.ts';

/** Exceeds MAX_DENIALS, because `getDeniedReads` filters out some of the tracked paths. */
const MAX_TRACKED_PATHS = 1000;

const OWNER_ONLY_NOTICE =
  "Denied reads outside the policy's grants are reported only to an owner, because they disclose which host files exist.";

/** Collects the denied accesses of one job, for `explain`. */
export class DenialCollector {
  readonly #sandbox: Sandbox;
  readonly #canInspectHost: boolean;
  /** Called, without filtering, for each denied read after MAX_TRACKED_PATHS paths have been recorded. */
  readonly #onOverflow: (denial: Denial) => void;
  readonly #deniedReads = new Map<string, { denial: Denial; wasOpened: boolean }>();
  /** Paths that the job tried to remove or rename, which requires a grant of their parent directory. */
  readonly #movedPaths = new Set<string>();

  constructor(sandbox: Sandbox, canInspectHost: boolean, onOverflow: (denial: Denial) => void) {
    this.#onOverflow = onOverflow;
    this.#sandbox = sandbox;
    this.#canInspectHost = canInspectHost;
  }

  recordObservation(observation: Observation): void {
    const { plan, paths } = this.#sandbox;
    if (!observation.path.startsWith('/')) return;
    const sandboxPath = resolve(observation.path);
    const path = mapToHostHome(paths, sandboxPath);
    if (isRead(observation)) {
      const denial = this.#canInspectHost && withFsCredentials(plan.account, () => findReadDenial(plan, path));
      if (!denial) return;
      if (this.#deniedReads.size >= MAX_TRACKED_PATHS && !this.#deniedReads.has(denial.target)) {
        this.#onOverflow(denial);
        return;
      }
      const wasOpened = observation.operation === 'read' || Boolean(this.#deniedReads.get(denial.target)?.wasOpened);
      this.#deniedReads.set(denial.target, { denial, wasOpened });
    } else if (isScratchPath(plan, sandboxPath)) {
      // The job created `path` in scratch space, as with ~/.cache, so it does not require a grant of the host path.
      if (wouldChangePath(observation)) this.#deniedReads.delete(path);
    } else if (!isInPlace(observation) && !isWritable(plan, path) && this.#movedPaths.size < MAX_TRACKED_PATHS) {
      this.#movedPaths.add(path);
    }
  }

  getDeniedReads(hasSucceeded: boolean): { denials: Denial[]; notices: string[] } {
    const { plan } = this.#sandbox;
    const paths = [...this.#deniedReads.keys()];
    const hasDescendant = (path: string): boolean => paths.some((child) => child !== path && isWithin(child, path));
    const denials = [...this.#deniedReads]
      .filter(([path, { wasOpened }]) => wasOpened || !hasDescendant(path))
      .filter(([path, { wasOpened }]) => !hasSucceeded || !isSpeculativeRead(plan, path, wasOpened))
      .map(([, { denial }]) => denial);
    return { denials, notices: this.#canInspectHost || hasSucceeded ? [] : [OWNER_ONLY_NOTICE] };
  }

  computeAddition(denials: readonly Denial[]): Addition | undefined {
    const { plan, jobView } = this.#sandbox;
    const isModifiedInPlace = (path: string): boolean =>
      !this.#movedPaths.has(path) &&
      (this.#canInspectHost || findCoveringGrant(plan, path) !== undefined) &&
      withFsCredentials(plan.account, () => tryLstat(path)) !== undefined;
    const requiredGrants = denials
      .filter(({ target }) => !matchesPathList('excludedFromAddition', plan, target))
      .map((denial) => ({
        ...denial,
        grantPath: getPathToGrant(plan, denial.target, denial.kind !== 'write' || isModifiedInPlace(denial.target)),
      }));
    return computePolicyAddition(plan, jobView.inspector, requiredGrants);
  }
}
