/** Pure: adds a store to the layout of a sandbox that shares the host's root directory. */
import { dirname, join, relative } from 'node:path';
import type { BackendName } from '../../../common/protocol/results.ts';
import { isWithin } from '../../../os/paths.ts';
import { findCoveringGrant } from '../../../policy/plan.ts';
import { createStoreLayout, getPathVariables } from '../../stores/layout.ts';
import type { HostedLayout } from './layout.ts';

/**
 * Each stored directory gets a symlink in the private home directory. One whose path is recorded in files also gets a
 * redirect from the host's path, since the private home directory has another path in each sandbox.
 */
export function addStore(layout: HostedLayout, storeDirectory: string | undefined, backend: BackendName): HostedLayout {
  if (storeDirectory === undefined) return layout;
  const { paths, initialFiles, hostScratch } = layout;
  const { plan, home } = paths;
  const store = createStoreLayout(plan, storeDirectory, false);
  const toPrivatePath = (path: string): string => join(home, relative(plan.account.home, path));
  const linkedDirectories = store.directories.filter(
    ({ path }) => isWithin(path, plan.account.home) && !findCoveringGrant(plan, path),
  );
  const links = linkedDirectories.map(({ path, realPath }) => ({ path: toPrivatePath(path), target: realPath }));

  const redirects = new Map<string, string>();
  const env = getPathVariables(store);
  for (const { isAtHostPath, hostPath, path, pathVariable, realPath } of store.directories) {
    if (isAtHostPath) redirects.set(hostPath ?? path, realPath);
    else if (pathVariable) env[pathVariable] = realPath;
  }
  for (const { parentVariable, path } of backend === 'seatbelt' ? [] : linkedDirectories) {
    if (!parentVariable) continue;
    redirects.set(dirname(path), toPrivatePath(dirname(path)));
    env[parentVariable] = dirname(path);
  }
  return {
    ...layout,
    paths: {
      ...paths,
      plan: { ...plan, scratch: [...plan.scratch, storeDirectory] },
      env: { ...paths.env, ...env },
      redirects: [...paths.redirects, ...redirects.entries().map(([path, target]) => ({ path, target }))],
      store,
    },
    initialFiles: { ...initialFiles, links: [...initialFiles.links, ...links] },
    hostScratch: [...hostScratch, storeDirectory],
  };
}
