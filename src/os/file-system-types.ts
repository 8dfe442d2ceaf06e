import { statfsSync } from 'node:fs';
import { toNativePath } from './paths.ts';

/** The statfs() types of the file systems that only this kernel can modify. ext2 and ext3 have the type of ext4. */
const LOCAL_FILE_SYSTEMS = [
  ['ext4', 0xef53],
  ['xfs', 0x58465342],
  ['btrfs', 0x9123683e],
  ['tmpfs', 0x01021994],
  ['overlay', 0x794c7630],
  ['zfs', 0x2fc12fc1],
  ['f2fs', 0xf2f52010],
  ['bcachefs', 0xca451a4e],
] as const;

export type LocalFileSystem = (typeof LOCAL_FILE_SYSTEMS)[number][0];

/** Returns the name of the file system that contains `path`, or undefined if it may be modified remotely. */
export function findLocalFileSystem(path: string): LocalFileSystem | undefined {
  const { type } = statfsSync(toNativePath(path));
  return LOCAL_FILE_SYSTEMS.find(([, magicNumber]) => magicNumber === type)?.[0];
}
