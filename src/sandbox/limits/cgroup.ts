import { randomUUID } from 'node:crypto';
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { mkdir, rmdir, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { getErrorCode, ignoreError } from '../../common/protocol/refusal.ts';

export const REQUIRED_CONTROLLERS = ['memory', 'pids'];
export const SUBTREE_CONTROL_VALUE = REQUIRED_CONTROLLERS.map((name) => `+${name}`).join(' ');
const MAX_REMOVAL_DELAY_MS = 2048;

/**
 * A cgroup v2 directory. Changes to the hierarchy wait for a kernel lock that can be held for many milliseconds, so
 * they are asynchronous. Reading a counter or setting a limit does not take that lock.
 */
export class Cgroup {
  readonly path: string;

  constructor(path: string) {
    this.path = path;
  }

  getChild(name: string): Cgroup {
    return new Cgroup(join(this.path, name));
  }

  async createChild(prefix: string): Promise<Cgroup> {
    const child = this.getChild(`${prefix}-${randomUUID()}`);
    await mkdir(child.path);
    return child;
  }

  writeHierarchyFile(file: `cgroup.${'procs' | 'subtree_control' | 'kill'}`, value: string | number): Promise<void> {
    return writeFile(join(this.path, file), String(value));
  }

  setValue(file: string, value: string | number): void {
    writeFileSync(join(this.path, file), value === Infinity ? 'max' : String(value));
  }

  /** Returns the whitespace-separated fields of `file`, or none if the cgroup has been removed. */
  readFields(file: string): string[] {
    return ignoreError(() => readFileSync(join(this.path, file), 'latin1'))?.match(/\S+/g) ?? [];
  }

  /** Reads the flat-keyed `file`, and returns a function that gets a counter by name. */
  readCounters(file: string): (name: string) => number {
    const fields = this.readFields(file);
    return (name) => (fields.includes(name) ? Number(fields[fields.indexOf(name) + 1]) : 0);
  }

  listChildren(): Cgroup[] {
    const entries = readdirSync(this.path, { withFileTypes: true });
    return entries.filter((entry) => entry.isDirectory()).map(({ name }) => this.getChild(name));
  }

  /** Kills the cgroup's processes and removes it recursively. If EBUSY persists, the next daemon removes it. */
  async remove(): Promise<void> {
    for (let delayMs = 1; delayMs <= MAX_REMOVAL_DELAY_MS; delayMs *= 2) {
      try {
        await rmdir(this.path);
        return;
      } catch (error) {
        if (getErrorCode(error) !== 'EBUSY') return;
      }
      await this.#removeContents().catch(() => undefined);
      await sleep(delayMs);
    }
  }

  async #removeContents(): Promise<void> {
    await this.writeHierarchyFile('cgroup.kill', 1);
    for (const child of this.listChildren()) await child.remove();
  }
}
