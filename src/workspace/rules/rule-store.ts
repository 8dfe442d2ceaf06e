import { closeSync, openSync } from 'node:fs';
import { join } from 'node:path';
import { LRUCache } from 'lru-cache';
import { createMemfd } from '../../os/ffi/descriptors.ts';
import type { UserAccount } from '../../os/user-account.ts';
import { ObjectInventory } from '../git/object-inventory.ts';
import { CommitProvenance } from '../git/provenance.ts';
import { RedactedPacks } from '../git/redacted-packs.ts';
import { getDirectoryKey } from '../git/repository.ts';
import { SecretObjects } from '../git/secret-objects.ts';
import { AuthoredContent } from './authored-content.ts';
import { Quarantine } from './quarantine.ts';
import { SymlinkIndex } from './symlink-index.ts';
import { WriteGrantLog } from './write-grant-log.ts';

/** The operations on a running job that other jobs' queries require. */
export interface ActiveJob {
  commitClosedFiles(): void;
  /** Notifies the job's broker that the metadata of `path` now differs from the host's. */
  addVirtualPath(path: string): void;
}

/** The state of the file rules that is shared across jobs and plans. */
export class RuleStore {
  readonly quarantine: Quarantine;
  readonly authoredContent: AuthoredContent;
  /** The git object files and the blobs that jobs wrote. They are too many to share the limit of `authoredContent`. */
  readonly authoredObjects: AuthoredContent;
  readonly writeGrants: WriteGrantLog;
  readonly provenance: CommitProvenance;
  readonly secretObjects: SecretObjects;
  readonly redactedPacks = new RedactedPacks();
  readonly jobs = new Set<ActiveJob>();
  readonly #locks = new Map<string, { fd: number; userCount: number }>();
  readonly #inventoryDirectory: string;
  /** Weak, so that a repository never has two inventories that overwrite each other's file. */
  readonly #inventories = new Map<string, WeakRef<ObjectInventory>>();
  readonly #recentInventories = new LRUCache<string, ObjectInventory>({ max: 16 });
  /** Each has an inotify instance, of which a user can have 128 by default. */
  readonly #symlinkIndexes = new LRUCache<string, SymlinkIndex>({
    max: 8,
    dispose: (index) => index[Symbol.dispose](),
  });

  constructor(stateDirectory: string) {
    const directory = join(stateDirectory, 'rules');
    this.authoredContent = new AuthoredContent(join(directory, 'authored'));
    this.authoredObjects = new AuthoredContent(join(directory, 'authored-objects'));
    this.writeGrants = new WriteGrantLog(join(directory, 'write-grants'));
    this.#inventoryDirectory = join(directory, 'object-inventory');
    this.quarantine = new Quarantine(join(stateDirectory, 'quarantine'), this.authoredContent);
    this.provenance = new CommitProvenance(directory);
    this.secretObjects = new SecretObjects(directory, this.provenance);
  }

  /** Returns undefined if the repository has no object directory. Throws if its stored inventory is corrupt. */
  getInventory(commonDirectory: string): ObjectInventory | undefined {
    const key = getDirectoryKey(join(commonDirectory, 'objects'));
    if (key === undefined) return undefined;
    const inventory =
      this.#inventories.get(key)?.deref() ?? new ObjectInventory(join(this.#inventoryDirectory, `${key}.json`));
    this.#inventories.set(key, new WeakRef(inventory));
    this.#recentInventories.set(key, inventory);
    return inventory;
  }

  /** Returns the symlinks in `workspace` that `account` can find. */
  listSymlinks(workspace: string, account: UserAccount): Promise<readonly string[]> {
    const key = `${account.uid} ${workspace}`;
    const index = this.#symlinkIndexes.get(key) ?? new SymlinkIndex(workspace, account);
    this.#symlinkIndexes.set(key, index);
    return index.listLinks();
  }

  commitClosedFiles(): void {
    for (const job of this.jobs) job.commitClosedFiles();
  }

  /** A new open file description of the lock that all brokers of `workspace` share. The caller closes `fd`. */
  openLock(workspace: string): Disposable & { fd: number } {
    const lock = this.#locks.getOrInsertComputed(workspace, () => ({ fd: createMemfd(), userCount: 0 }));
    const fd = openSync(`/proc/self/fd/${lock.fd}`, 'r');
    lock.userCount++;
    return {
      fd,
      [Symbol.dispose]: () => {
        if (--lock.userCount > 0) return;
        this.#locks.delete(workspace);
        closeSync(lock.fd);
      },
    };
  }
}
