/**
 * Maps a stage's paths to the host's. The repository of a linked worktree or a submodule is outside the workspace, and
 * has a second overlay. A stage addresses it as `.git`, in place of the gitfile, so both overlays share one baseline,
 * one journal and one checkpoint.
 */
import { isWithin } from '../../os/paths.ts';
import type { Plan } from '../../policy/plan.ts';

export const REPOSITORY_PATH = '.git';

/** The real paths of the directories that a stage overlays. */
export interface StageRoots {
  readonly root: string;
  /** The common git directory, if it is outside the workspace. */
  readonly repository?: string | undefined;
}

export const getStageRoots = ({ workspace, grants }: Plan): StageRoots => ({
  root: workspace?.path ?? '/',
  repository: grants.find(({ source, access }) => source === 'git' && access === 'write')?.path,
});

/** Returns the repository's counterpart of the workspace's upper or work directory `layerDirectory`. */
export const getRepositoryLayer = (layerDirectory: string): string => `${layerDirectory}.repository`;

export const toAbsolutePath = ({ root, repository }: StageRoots, stagePath: string): string =>
  repository && isWithin(stagePath, REPOSITORY_PATH)
    ? repository + stagePath.slice(REPOSITORY_PATH.length)
    : `${root}/${stagePath}`;

/** Returns undefined if `absolutePath` is in neither root. */
export function toStagePath({ root, repository }: StageRoots, absolutePath: string): string | undefined {
  if (isWithin(absolutePath, root)) return absolutePath.slice(root.length + 1);
  const isInRepository = repository && isWithin(absolutePath, repository);
  return isInRepository ? REPOSITORY_PATH + absolutePath.slice(repository.length) : undefined;
}

/** Returns the path at which the stage with `upperDirectory` stores `hostPath`, or undefined if it is not staged. */
export function toUpperPath({ root, repository }: StageRoots, upperDirectory: string, hostPath: string) {
  if (isWithin(hostPath, root)) return upperDirectory + hostPath.slice(root.length);
  const isInRepository = repository && isWithin(hostPath, repository);
  return isInRepository ? getRepositoryLayer(upperDirectory) + hostPath.slice(repository.length) : undefined;
}
