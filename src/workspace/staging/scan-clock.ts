/** Determines whether ctimes can show what the host has changed since a deferred scan's start. */
import { fstatSync } from 'node:fs';
import { findLocalFileSystem, type LocalFileSystem } from '../../os/file-system-types.ts';
import { ignoreMissingPath } from './errors.ts';
import { REPOSITORY_PATH } from './roots.ts';
import type { Tree } from './tree.ts';

/** The file systems whose ctimes come from this kernel's clock, and change on a rename. */
const DEFERRABLE_FILE_SYSTEMS = new Set<LocalFileSystem | undefined>(['ext4', 'xfs', 'btrfs', 'tmpfs']);

/** Readings of both system clocks, in milliseconds. The keys are part of the stored format. */
export interface ScanStart {
  wallTime: number;
  monotonicTime: number;
}

export const readClocks = (): ScanStart => ({
  wallTime: Date.now(),
  monotonicTime: Number(process.hrtime.bigint()) / 1e6,
});

/** Returns the lowest ctime of a change since `start`, allowing for a wall clock that has been set back. */
export function getCutoffTime(start: ScanStart): number {
  const { wallTime, monotonicTime } = readClocks();
  return Math.min(start.wallTime, wallTime - Math.max(0, monotonicTime - start.monotonicTime));
}

/** False if a ctime may come from another machine's clock, or has a resolution of one second, as with small inodes. */
export const canDeferScan = (host: Tree): boolean =>
  ['', REPOSITORY_PATH].every((path) => {
    using descriptor = ignoreMissingPath(() => host.openPath(path));
    if (!descriptor) return true;
    return (
      DEFERRABLE_FILE_SYSTEMS.has(findLocalFileSystem(descriptor.path)) && fstatSync(descriptor.fd).ctimeMs % 1000 > 0
    );
  });
