/** Decides which of a repository's recorded objects are hidden under one plan. */
import type { Stats } from 'node:fs';
import { join } from 'node:path';
import { isWithin } from '../../os/paths.ts';
import type { Plan } from '../../policy/plan.ts';
import { MAX_SEARCH_COMMIT_COUNT, RECENT_COMMIT_COUNT } from '../git/blob-search.ts';
import type { ObjectInventory, ObjectRecord } from '../git/object-inventory.ts';
import { getLooseObjectPath, ObjectStore } from '../git/object-store.ts';
import { Repository } from '../git/repository.ts';
import { hasCredential, isCredentialContent } from './credential-files.ts';
import { isSecret, type PathProperties } from './decide-access.ts';
import type { FileRules } from './file-rules.ts';
import { CREDENTIAL_RULE, type HideGuard } from './guard.ts';
import type { RuleStore } from './rule-store.ts';

/** The members of `PathInspector` that are used here. */
interface Inspector {
  readonly plan: Plan;
  readonly rules: FileRules;
  readonly store: RuleStore;
  inspect(path: string): PathProperties;
  readContent(path: string): Buffer | undefined;
  isJobBlob(content: Buffer): boolean;
  isJobObjectFile(stats: Stats): boolean;
}

export class HiddenObjects {
  readonly inventory: ObjectInventory;
  readonly commonDirectory: string;
  readonly #inspector: Inspector;
  readonly #checkout: string;
  readonly #publicIds = new Set<string>();
  /** For each id, the inventory's version at which no commit of the user's had it. */
  readonly #searchedVersions = new Map<string, string>();

  constructor(inspector: Inspector, inventory: ObjectInventory, commonDirectory: string, checkout: string) {
    this.inventory = inventory;
    this.commonDirectory = commonDirectory;
    this.#inspector = inspector;
    this.#checkout = checkout;
  }

  /** Classifies the repository's new objects. Rejects if it cannot. */
  classifyNewObjects(findsLaterPaths = false): Promise<void> {
    const inspector = this.#inspector;
    return this.inventory.classifyNewObjects(
      this.commonDirectory,
      (stats) => inspector.isJobObjectFile(stats),
      findsLaterPaths,
    );
  }

  /** Returns the guard of each hidden object among `ids`. */
  async findGuards(ids: readonly string[]): Promise<Map<string, HideGuard>> {
    const guards = new Map<string, HideGuard>();
    const candidateIds = ids.filter((id) => !this.#publicIds.has(id));
    if (candidateIds.length === 0) return guards;
    await this.classifyNewObjects(true);
    using store = new ObjectStore(this.commonDirectory, Infinity);
    // This store's timeout bounds all searches of the history together.
    using searchStore = new ObjectStore(this.commonDirectory);
    for (const id of candidateIds) {
      const record = this.inventory.records.get(id);
      const guard = record && this.#findGuard(id, record, store, searchStore);
      if (guard) guards.set(id, guard);
      else this.#publicIds.add(id);
    }
    return guards;
  }

  #findGuard(id: string, record: ObjectRecord, store: ObjectStore, searchStore: ObjectStore): HideGuard | undefined {
    const inspector = this.#inspector;
    const { plan, rules } = inspector;
    const { provenance, authoredContent } = inspector.store;
    const { type, content } = store.readObject(id) ?? {};
    // A commit or a tree has no file's content. An object above the reader's size limit counts as a blob.
    if (content && (type !== 'blob' || content.length === 0 || inspector.isJobBlob(content))) return undefined;

    const readVisibleFile = (path: string): Buffer | undefined => {
      const state = isWithin(path, this.#checkout) ? inspector.inspect(path) : undefined;
      return state?.type === 'file' && !isSecret(state) ? inspector.readContent(path) : undefined;
    };
    const findPathGuard = (relativePath: string): HideGuard | undefined => {
      const path = join(this.#checkout, relativePath);
      const isCredential = content && isCredentialContent(content) && rules.isContentInspected(path);
      const contentGuard = isCredential && hasCredential(content, readVisibleFile(path));
      return (
        rules.getGuards(path, false).hide ??
        (contentGuard ? { mode: 'always', rule: CREDENTIAL_RULE, path } : undefined)
      );
    };
    const pathGuards = record.paths.map(findPathGuard);
    const allPaths = [...new Set([...record.laterPaths, ...record.paths])];
    const searchUserCommits = (): boolean => {
      const repository = Repository.fromGitDirectory(this.commonDirectory);
      if (!repository || this.#searchedVersions.get(id) === this.inventory.version) return false;
      const isFound = allPaths.some((path) => {
        const maxCommitCount = record.laterPaths.includes(path) ? MAX_SEARCH_COMMIT_COUNT : RECENT_COMMIT_COUNT;
        const options = { maxCommitCount, includesStashes: !findPathGuard(path) };
        return provenance.isCommittedByUser(repository, searchStore, { id, path }, options);
      });
      if (!isFound && !searchStore.isExpired) this.#searchedVersions.set(id, this.inventory.version);
      return isFound;
    };
    const isPublic =
      pathGuards.includes(undefined) ||
      (pathGuards.length === 0 && !plan.policy.hideCredentials) ||
      allPaths.some((path) => content && readVisibleFile(join(this.#checkout, path))?.equals(content)) ||
      searchUserCommits();
    // The blob stays readable after the file with the same credentials changes.
    if (isPublic && content && isCredentialContent(content) && plan.policy.hideCredentials)
      authoredContent.addContent(plan.workspace?.path, content);
    const path = getLooseObjectPath(this.commonDirectory, id);
    return isPublic ? undefined : { ...(pathGuards[0] ?? { rule: CREDENTIAL_RULE, path }), mode: 'always' };
  }
}
