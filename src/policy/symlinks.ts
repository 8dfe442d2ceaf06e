import type { Symlink } from '../os/fs-dependency-tracker.ts';
import { findCoveringGrant, type Plan } from './plan.ts';

/** Returns the `links` that do not exist in a sandbox: those that are neither inside a grant nor in `plan.links`. */
export const findMissingSymlinks = (plan: Plan, links: readonly Symlink[]): Symlink[] =>
  links.filter(({ path }) => !findCoveringGrant(plan, path) && !plan.links.some((link) => link.path === path));
