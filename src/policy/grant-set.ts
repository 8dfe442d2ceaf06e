import type { Symlink, ResolvedPath } from '../os/fs-dependency-tracker.ts';
import { comparePaths, isWithin } from '../os/paths.ts';
import type { Grant } from './plan.ts';

export type GrantAttributes = Pick<Grant, 'access' | 'source' | 'rule'>;

/** A grant with a lower number makes a nested grant with a higher or equal number redundant. */
function getPrecedence({ access, source }: Grant): number {
  if (access === 'write') return 0;
  return source === 'system' ? 2 : 1;
}

/** Collects grants and the symlinks traversed to resolve them. */
export class GrantSet {
  readonly #grants: Grant[] = [];
  readonly #links = new Map<string, Symlink>();

  /** Does nothing if `path` does not exist. */
  add({ path, stats, links }: ResolvedPath, attributes: GrantAttributes): void {
    if (!stats) return;
    const owner = { uid: stats.uid, gid: stats.gid };
    this.#grants.push({ path, ...attributes, isDirectory: stats.isDirectory(), owner });
    this.addLinks(links);
  }

  addLinks(links: readonly Symlink[]): void {
    for (const link of links) this.#links.set(link.path, link);
  }

  /**
   * `workspace` keeps its own grant inside its repository's, since a stage overlays each of them. So does its checkout,
   * which is read-only.
   */
  buildGrants(workspace?: string): { grants: Grant[]; links: Symlink[] } {
    const grants: Grant[] = [];
    for (const grant of this.#grants.toSorted((a, b) => comparePaths(a, b) || getPrecedence(a) - getPrecedence(b))) {
      // A system grant excludes root-only files, so a policy grant inside a system grant is not redundant.
      const outerGrant = grants.findLast(
        (candidate) => isWithin(grant.path, candidate.path) && getPrecedence(candidate) <= getPrecedence(grant),
      );
      const isNestedInRepository =
        outerGrant?.source === 'git' && (grant.path === workspace || grant.source === 'checkout');
      const isNestedInCheckout = outerGrant?.source === 'checkout' && ['policy', 'git'].includes(grant.source);
      const isCovered = outerGrant && !isNestedInRepository && !isNestedInCheckout;
      if (!isCovered || grant.source === 'socket') grants.push(grant);
    }
    const links = [...this.#links.values()].filter((link) => !grants.some(({ path }) => isWithin(link.path, path)));
    return { grants, links: links.sort(comparePaths) };
  }
}
