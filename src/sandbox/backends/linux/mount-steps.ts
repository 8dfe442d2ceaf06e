/** The mounts that the launcher adds to a sandbox from outside (native/launcher/mounts.c). */
import { prefixWithCount, type Field } from '../../launcher/frames.ts';

export interface HostTree {
  readonly path: string;
  readonly isWritable: boolean;
  /** Under a root daemon, this owner is mapped to the job's user. If undefined, the mount has no id map. */
  readonly owner?: { readonly uid: number; readonly gid: number } | undefined;
  /** True for a path in the state directory, which only the daemon's user can resolve. */
  readonly isDaemonPath?: boolean;
}

export type MountStep = { readonly path: string } & (
  | { readonly kind: 'directory'; readonly mode: number }
  | { readonly kind: 'file'; readonly mode: number; readonly content: string | Buffer }
  | { readonly kind: 'symlink'; readonly target: string }
  | { readonly kind: 'host'; readonly tree: HostTree }
  | { readonly kind: 'filesystem'; readonly type: 'tmpfs' | 'overlay'; readonly options: readonly string[] }
  /** Bind-mounts `source` (default: `path`) at `path`. With `isOptional`, skips a path that does not exist. */
  | { readonly kind: 'bind'; readonly source?: string; readonly isWritable: boolean; readonly isOptional?: boolean }
  | { readonly kind: 'readonly' | 'unmount' }
  /** Makes every mount at or beneath the path read-only, and stops the propagation of later host mounts. */
  | { readonly kind: 'freeze' }
);

const MOUNT_ATTR_RDONLY = 1;
const MOUNT_ATTR_NOSUID_NODEV = 2 | 4;
const getMountAttributes = (isWritable: boolean): number =>
  MOUNT_ATTR_NOSUID_NODEV | (isWritable ? 0 : MOUNT_ATTR_RDONLY);

/** `getIdMapFd` returns the descriptor of a tree's id map, or -1 if it has none. */
export function encodeMountSteps(steps: readonly MountStep[], getIdMapFd: (tree: HostTree) => number): Field[] {
  const trees = steps.flatMap((step) => (step.kind === 'host' ? [step.tree] : []));
  const encodeArguments = (step: MountStep): Field[] => {
    switch (step.kind) {
      case 'directory':
        return [step.mode];
      case 'file':
        return [step.mode, step.content];
      case 'symlink':
        return [step.target];
      case 'host':
        return [trees.indexOf(step.tree)];
      case 'filesystem':
        return [step.type, ...prefixWithCount(step.options)];
      case 'bind':
        return [step.source ?? '', getMountAttributes(step.isWritable), step.isOptional ?? false];
      default:
        return [];
    }
  };
  return [
    trees.length,
    ...trees.flatMap((tree) => [
      tree.path,
      getMountAttributes(tree.isWritable),
      getIdMapFd(tree),
      tree.isWritable,
      tree.isDaemonPath ?? false,
    ]),
    ...steps.flatMap((step) => [step.kind, step.path, ...encodeArguments(step)]),
  ];
}
