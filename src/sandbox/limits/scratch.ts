import { fstatSync, statfsSync } from 'node:fs';
import { closeFds, O_PATH } from '../../os/ffi/descriptors.ts';
import type { BackendInstance } from '../backend.ts';
import { sumValues } from './meter.ts';

/** Measures the memory that a sandbox's scratch files use. */
export class ScratchUsage {
  readonly #instance: BackendInstance;
  readonly #fds: number[] = [];
  #openPromise: Promise<void> | undefined;

  constructor(instance: BackendInstance) {
    this.#instance = instance;
  }

  open(): Promise<void> {
    const { launcher, tmpfsPaths } = this.#instance;
    const openTmpfsPaths = async (): Promise<void> => {
      for (const directory of tmpfsPaths) this.#fds.push(await launcher.open(directory, O_PATH));
    };
    return (this.#openPromise ??= openTmpfsPaths());
  }

  /** The bytes used in the tmpfs mounts, or 0 until `open` has resolved. */
  get usedBytes(): number {
    const fileSystemStats = this.#fds.map((fd) => statfsSync(`/proc/self/fd/${fd}`));
    return sumValues(fileSystemStats.map(({ blocks, bfree, bsize }) => (blocks - bfree) * bsize));
  }

  get devices(): number[] {
    return this.#fds.map((fd) => fstatSync(fd).dev);
  }

  /** Closes the descriptors, which would prevent the kernel from freeing the tmpfs mounts. */
  async close(): Promise<void> {
    await this.#openPromise?.catch(() => undefined);
    closeFds(this.#fds.splice(0));
  }
}
