import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { isWithin } from '../../os/paths.ts';
import { withFsCredentials } from '../../os/user-account.ts';
import { findCoveringGrant, type Plan } from '../../policy/plan.ts';
import type { Reference } from './references.ts';

/** A job can create any number of symlinks and repositories, and every query scans their references. */
const MAX_REFERENCE_SOURCES = 1024;
const MAX_SYMLINK_SOURCES = 256;

/** The references under one plan. Each has a source, such as a symlink or a checkout, whose references change together. */
export class ReferenceTable {
  readonly #plan: Plan;
  readonly #foldCase: (text: string) => string;
  readonly #sources = new Map<string, { tracker: FsDependencyTracker | undefined; references: readonly Reference[] }>();
  #references: readonly (Reference & { source: string })[] = [];
  /** `#references`, keyed by case-folded path. */
  #referencesByPath = new Map<string, Reference[]>();

  constructor(plan: Plan, foldCase: (text: string) => string) {
    this.#plan = plan;
    this.#foldCase = foldCase;
  }

  /** The array is replaced whenever a reference changes. */
  get references(): readonly (Reference & { source: string })[] {
    return this.#references;
  }

  /** Calls `findReferences`, unless the paths that it last read for `source` are unchanged and `isStale` is false. */
  refreshSource(
    source: string,
    findReferences: (tracker: FsDependencyTracker) => readonly Reference[],
    isStale = false,
  ): void {
    withFsCredentials(this.#plan.account, () => {
      if (!isStale && this.#sources.get(source)?.tracker?.isUnchanged()) return;
      const tracker = new FsDependencyTracker();
      this.setReferences(source, findReferences(tracker), tracker);
    });
  }

  /** Replaces the references of `source`. `tracker` has the paths from which they were read, if any. */
  setReferences(source: string, references: readonly Reference[], tracker?: FsDependencyTracker): void {
    const previousReferences = this.#sources.get(source)?.references ?? [];
    if (!this.#sources.has(source) && !this.#reserveSource(source)) return;
    // A symlink that a job created must not hide system files from later jobs.
    const reachableReferences = references.filter(({ path, alias }) => {
      const grant = findCoveringGrant(this.#plan, path);
      if (!grant)
        return this.#plan.grants.some((inner) => isWithin(inner.path, path) && (!alias || inner.source === 'policy'));
      return !alias || grant.source !== 'system';
    });
    this.#sources.set(source, { tracker, references: reachableReferences });
    if (JSON.stringify(previousReferences) === JSON.stringify(reachableReferences)) return;
    this.#references = [...this.#sources].flatMap(([key, entry]) =>
      entry.references.map((reference) => ({ ...reference, source: key })),
    );
    this.#referencesByPath = Map.groupBy(this.#references, ({ path }) => this.#foldCase(path));
  }

  /** Returns the references to `path` and its ancestors, outermost first. */
  findCoveringReferences(path: string): Reference[] {
    const foldedPath = `${this.#foldCase(path)}/`;
    const references = [];
    for (let end = 0; end >= 0; end = foldedPath.indexOf('/', end + 1))
      references.push(...(this.#referencesByPath.get(foldedPath.slice(0, end || 1)) ?? []));
    return references;
  }

  /** At its limit, returns false for a `symlink` source, and throws for any other. */
  #reserveSource(source: string): boolean {
    const isSymlink = source.startsWith('symlink ');
    const maxSourceCount = isSymlink ? MAX_SYMLINK_SOURCES : MAX_REFERENCE_SOURCES;
    if (this.#sources.size < maxSourceCount) return true;
    for (const [key, { tracker, references }] of this.#sources)
      if (references.length === 0 || (key.startsWith('symlink ') && tracker?.isUnchanged() === false))
        this.#sources.delete(key);
    if (isSymlink || this.#sources.size < maxSourceCount) return this.#sources.size < maxSourceCount;
    throw new Error(
      `the workspace has over ${MAX_REFERENCE_SOURCES} repositories whose git config refers to other files`,
    );
  }
}
