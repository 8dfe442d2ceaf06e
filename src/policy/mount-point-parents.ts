import { isWithin } from '../os/paths.ts';
import { findCoveringGrant, type Plan } from './plan.ts';

/**
 * Returns the scratch directories that exist only as ancestors of a grant, such as ~/projects above a workspace. They
 * are read-only: they have the paths of host directories, but a write to them would be lost.
 */
export function getMountPointParents(plan: Plan): string[] {
  const paths = plan.grants
    .filter(({ source }) => ['policy', 'git', 'checkout'].includes(source))
    .map(({ path }) => path);
  if (plan.workspace) paths.push(`${plan.workspace.path}/`);
  const scratchByDepth = plan.scratch.toSorted((a, b) => b.length - a.length);
  const directories = paths.flatMap((path) => {
    const scratch = scratchByDepth.find((directory) => isWithin(path, directory));
    const [firstComponent, secondComponent] = scratch === undefined ? [] : path.slice(scratch.length + 1).split('/');
    // Tools expect directories such as ~/.cache to be writable, even if they contain a grant.
    return secondComponent === undefined || firstComponent?.startsWith('.') ? [] : [`${scratch}/${firstComponent}`];
  });
  return [...new Set(directories)].filter((directory) => !findCoveringGrant(plan, directory));
}
