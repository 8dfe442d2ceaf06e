import { closeSync, openSync } from 'node:fs';
import { isMac } from '../common/platform.ts';
import { hasMountChanged } from './ffi/descriptors.ts';

const MOUNTINFO_PATH = '/proc/self/mountinfo';

/** Detects mounts and unmounts, which inotify does not report. Linux only. */
export class MountTable implements Disposable {
  #fd = isMac ? undefined : openSync(MOUNTINFO_PATH, 'r');
  #version = 0;

  /** Returns a counter that increases when the host's mount table changes. */
  getVersion(): number {
    if (this.#fd !== undefined && hasMountChanged(this.#fd)) this.#version++;
    return this.#version;
  }

  [Symbol.dispose](): void {
    if (this.#fd !== undefined) closeSync(this.#fd);
    this.#fd = undefined;
  }
}
