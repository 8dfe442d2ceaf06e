/** Pure: where a store's directories appear in a sandbox. */
import { join } from 'node:path';
import type { Plan, StoredDirectory } from '../../policy/plan.ts';

export interface StoreLayout {
  /** The sandbox path of the store's `files` directory. */
  readonly path: string;
  /** `realPath` is the path that the broker resolves `path` to. */
  readonly directories: readonly (StoredDirectory & { readonly realPath: string })[];
}

/** With `hasMounts`, a directory that must have the host's path is a mount point. Any other is a symlink. */
export const createStoreLayout = ({ storedDirectories }: Plan, path: string, hasMounts: boolean): StoreLayout => ({
  path,
  directories: storedDirectories.map((directory) => ({
    ...directory,
    realPath: hasMounts && directory.isAtHostPath ? directory.path : join(path, directory.name),
  })),
});

/** Returns the variables that give tools the host's paths of their caches. */
export const getPathVariables = (layout: StoreLayout | undefined): Record<string, string> =>
  Object.fromEntries(
    layout?.directories.flatMap(({ pathVariable, path }) => (pathVariable ? [[pathVariable, path]] : [])) ?? [],
  );
