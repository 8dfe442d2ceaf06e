import { basename, dirname } from 'node:path';
import { getAncestors, isWithin } from '../../os/paths.ts';
import { createNameTrigger, createTrigger, type Trigger } from './triggers.ts';

/** Sends the broker the `names` of virtual files and their ancestors, and the paths of their `directories`. */
export type VirtualPathSender = (names: readonly Trigger[], directories: readonly string[]) => void;

/** Notifies one job's broker of the files whose metadata differs from the host's: shadow and quarantined files. */
export class VirtualPaths {
  readonly #guardedRoots: readonly string[];
  readonly #sendPaths: VirtualPathSender;
  readonly #names = new Set<Trigger>();
  readonly #directories = new Set<string>();
  #queriesAllWrites = false;

  constructor(guardedRoots: readonly string[], send: VirtualPathSender) {
    this.#guardedRoots = guardedRoots;
    this.#sendPaths = send;
  }

  addPaths(paths: Iterable<string>): void {
    const previousCount = this.#names.size + this.#directories.size;
    for (const path of paths) {
      const root = this.#guardedRoots.find((directory) => isWithin(path, directory));
      if (root === undefined) continue;
      this.#names.add(createNameTrigger(basename(path), 'any'));
      for (const directory of getAncestors(path, root))
        this.#names.add(createNameTrigger(basename(directory), 'write'));
      this.#directories.add(dirname(path));
    }
    if (this.#names.size + this.#directories.size > previousCount) this.#sendTriggers();
  }

  setQueriesAllWrites(queriesAllWrites: boolean): void {
    this.#queriesAllWrites = queriesAllWrites;
    this.#sendTriggers();
  }

  #sendTriggers(): void {
    const names = [...this.#names, ...(this.#queriesAllWrites ? [createTrigger('*', 'write')] : [])];
    this.#sendPaths(names, [...this.#directories]);
  }
}
