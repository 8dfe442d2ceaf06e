import type { Stats } from 'node:fs';
import { dirname, relative } from 'node:path';
import { LRUCache } from 'lru-cache';
import type { Denial } from '../../common/protocol/results.ts';
import { tryLstat } from '../../os/paths.ts';
import { withFsCredentials } from '../../os/user-account.ts';
import { appendSettings, redactGitConfig } from './git-config.ts';
import { parseConfig } from '../../policy/git/config.ts';
import { findCoveringGrant, getCheckoutPath, type Plan } from '../../policy/plan.ts';
import { getObjectFileKey } from '../git/object-inventory.ts';
import { ObjectStore } from '../git/object-store.ts';
import { Repository } from '../git/repository.ts';
import type { SecretCriteria, SecretListing } from '../git/secret-objects.ts';
import {
  hasCredential,
  hasOnlyCertificates,
  isCredentialContent,
  isInspectedSize,
  listOriginalPaths,
} from './credential-files.ts';
import { decideAccess, type Effect, isSecret, type PathProperties } from './decide-access.ts';
import { FileRules } from './file-rules.ts';
import { locateInGitDirectory, locateRepository, pathExists } from './git-layout.ts';
import { createDenial, CREDENTIAL_RULE, type Guards, HIDDEN_OBJECT_OUTCOME, type ProtectGuard } from './guard.ts';
import { HiddenObjects } from './hidden-objects.ts';
import { type FileContent, getContentHash, type HostFile, readHostFile } from './host-file.ts';
import { findObjectReferences } from './object-references.ts';
import type { QuarantinedChange } from './quarantine.ts';
import type { RuleStore } from './rule-store.ts';
import { createDotenvStandIn, getStandInFormat, redactSettings } from './stand-ins.ts';

interface InspectOptions {
  readonly isGit?: boolean;
  /** Used instead of reading the path. */
  readonly openFile?: HostFile;
  /** Skips the path's own originals. That recursion would take time exponential in the number of suffixes. */
  readonly isOriginal?: boolean;
}

export interface PathState extends PathProperties {
  readonly path: string;
  readonly host: HostFile | undefined;
  /** An earlier job's change, which jobs read instead of the host's file. */
  readonly jobChange: (QuarantinedChange & { entry: string }) | undefined;
}

/** The result of opening a path for reading in a job. `file`, if set, replaces the host's file. */
export interface ReadView {
  readonly effect: Effect | 'quarantined';
  readonly file?: FileContent | undefined;
  /** Whether any of the host file's content is hidden from the job. */
  readonly withholdsContent: boolean;
}

interface Checkout {
  readonly repository: Repository;
  readonly relativePath: string;
  readonly secrets: SecretListing;
}

function getType(host: HostFile | undefined): PathProperties['type'] {
  if (!host) return 'absent';
  const { stats } = host;
  return stats.isFile() ? 'file' : stats.isDirectory() ? 'directory' : stats.isSymbolicLink() ? 'symlink' : 'other';
}

/** Uses latin1, which preserves every byte. */
const transformText = (file: FileContent, transform: (text: string) => string): FileContent => ({
  ...file,
  content: Buffer.from(transform(file.content.toString('latin1')), 'latin1'),
});

/** Collects the input of `decideAccess` for paths under one plan. */
export class PathInspector {
  readonly rules: FileRules;
  readonly store: RuleStore;
  /** Keyed by checkout. `SecretObjects` caches its listings by the identity of these objects. */
  readonly #secretCriteria = new LRUCache<string, SecretCriteria>({
    max: 64,
    memoMethod: (checkout) => ({
      classifyPath: (relativePath) => {
        const path = `${checkout}/${relativePath}`;
        return this.rules.getGuards(path, false).hide
          ? 'hidden'
          : this.rules.isContentInspected(path)
            ? 'inspected'
            : 'public';
      },
      hasCredential,
      isJobContent: (content) => this.isJobBlob(content),
    }),
  });
  /** The listings whose references are set. */
  readonly #appliedListings = new WeakSet<SecretListing>();
  /** Keyed by common git directory. */
  readonly #hiddenObjects = new LRUCache<string, HiddenObjects>({ max: 16 });

  constructor(plan: Plan, store: RuleStore) {
    this.rules = new FileRules(plan);
    this.store = store;
  }

  get plan(): Plan {
    return this.rules.plan;
  }

  /** Reloads the symlinks, git settings and staged secrets that affect the guards of `path`. */
  refresh(path: string): void {
    const checkouts = this.rules.refreshReferences(path);
    if (!locateInGitDirectory(path, this.rules.gitLayout)) return;
    for (const checkout of checkouts) {
      const repository = this.openRepository(checkout);
      if (!repository) continue;
      const listing = this.#listSecrets(repository, checkout);
      if (this.#appliedListings.has(listing)) continue;
      const references = findObjectReferences(this.rules, checkout, repository.commonDirectory, listing);
      this.rules.referenceTable.setReferences(`objects ${checkout}`, references);
      this.#appliedListings.add(listing);
    }
  }

  /** Finds the symlinks at any depth of the workspace's checkout that affect the guards of their targets. */
  async refreshSymlinks(): Promise<void> {
    const checkout = getCheckoutPath(this.plan);
    const { account, hide, hideUncommitted, protect } = this.plan;
    const hasRules = [hide, hideUncommitted, protect].some(({ positivePatterns }) => positivePatterns.length > 0);
    if (checkout && hasRules && this.rules.isGuarded(checkout))
      this.rules.setWorkspaceSymlinks(await this.store.listSymlinks(checkout, account));
  }

  /** `path` must have no symlink among its directories. */
  inspect(path: string, { isGit = false, openFile, isOriginal = false }: InspectOptions = {}): PathState {
    const readFile = (maxBytes?: number): HostFile | undefined =>
      openFile ?? withFsCredentials(this.plan.account, () => readHostFile(path, maxBytes));
    const entry = readFile(-1);
    let guards = this.rules.getGuards(path, entry?.stats.isDirectory() ?? false);
    if (!guards.protect) guards = { ...guards, protect: this.#findGitCredentialGuard(path) };
    const isInspected =
      !guards.hide &&
      !!entry?.stats.isFile() &&
      isInspectedSize(entry.stats.size) &&
      this.rules.isContentInspected(path);
    const isShadowed = guards.hide?.mode === 'uncommitted' || (guards.protect && guards.protect.mode !== 'refuse');
    const host = entry?.stats.isFile() && (isInspected || isShadowed) ? readFile() : entry;
    const content = host?.file?.content;
    // A swap file has the original's lines in a format that is not recognized.
    const isSecretCopy =
      isInspected &&
      !isOriginal &&
      listOriginalPaths(path, this.rules.gitLayout.foldCase).some((originalPath) =>
        isSecret(this.inspect(originalPath, { isOriginal: true })),
      );
    if (isSecretCopy || (isInspected && host?.file && this.#isUntrackedCredential(path, host, host.file.content)))
      guards = { ...guards, hide: { mode: 'uncommitted', rule: CREDENTIAL_RULE, path } };

    const standIn =
      content && guards.hide?.rule !== CREDENTIAL_RULE ? getStandInFormat(path, content.length) : undefined;
    const isPublic =
      guards.hide?.mode === 'uncommitted' && !!host?.file && this.#isPublic(path, host, host.file.content, standIn);
    const gitStatus = isGit && guards.hide && !isPublic && host ? this.#getGitStatus(path) : undefined;
    const canBeQuarantined =
      isShadowed && guards.protect?.mode !== 'refuse' && (guards.hide?.mode ?? 'uncommitted') === 'uncommitted';
    const jobChange = canBeQuarantined ? this.store.quarantine.findChange(path, getContentHash(host)) : undefined;
    return { path, host, jobChange, guards, type: getType(host), isPublic, standIn, gitStatus };
  }

  getReadView(state: PathState): ReadView {
    const { path, host, jobChange, guards, standIn } = state;
    if (jobChange?.change === 'write') return { effect: 'quarantined', file: jobChange.file, withholdsContent: false };
    if (jobChange?.change === 'delete') return { effect: 'absent', withholdsContent: false };
    const effect = decideAccess('read', state);
    const file = host?.file;
    if (effect === 'committedVersion') {
      const checkout = this.#findCheckout(path);
      const content = checkout?.repository.readHeadFile(checkout.relativePath)?.content;
      return { effect, file: file && content && { ...file, content }, withholdsContent: false };
    }
    if (effect === 'standIn' && file)
      return {
        effect,
        file: transformText(file, standIn === 'dotenv' ? createDotenvStandIn : redactSettings),
        withholdsContent: true,
      };
    if (effect !== 'snapshot')
      return {
        effect,
        withholdsContent:
          effect !== 'allow' &&
          guards.hide !== undefined &&
          (guards.hide.mode === 'always' ? pathExists(guards.hide.path) : host !== undefined),
      };
    if (!file) return { effect: 'refuse', withholdsContent: false };
    if (guards.protect?.mode !== 'gitConfig') return { effect, file, withholdsContent: false };

    const hostText = file.content.toString();
    const text =
      this.plan.policy.hideCredentials && !this.rules.isHideException(path) ? redactGitConfig(hostText) : hostText;
    const mergedText = jobChange ? appendSettings(text, parseConfig(jobChange.file.content.toString()).settings) : text;
    return {
      effect,
      file: mergedText === hostText ? file : { ...file, content: Buffer.from(mergedText) },
      withholdsContent: text !== hostText,
    };
  }

  /** Creates the denial for a read whose `ReadView` withholds content. */
  createReadDenial({ path, guards }: PathState, { file }: ReadView): Denial {
    const hide = guards.hide ?? { mode: 'uncommitted', rule: CREDENTIAL_RULE, path };
    const standInOutcome = 'It is hidden, so the job read a stand-in without its secrets.';
    const outcome = file ? standInOutcome : hide.mode === 'unreadable' ? HIDDEN_OBJECT_OUTCOME : undefined;
    // The names in a hidden directory are hidden too, so the target is the directory.
    const target = hide.mode === 'uncommitted' ? path : hide.path;
    return createDenial(this.plan, { hide }, 'read', target, outcome);
  }

  createWriteDenial(path: string, guards: Guards, outcome?: string): Denial {
    return createDenial(this.plan, guards, 'write', path, outcome);
  }

  /** Whether `directory` is the workspace's git directory or its common directory. */
  isOwnGitDirectory(directory: string): boolean {
    const checkout = getCheckoutPath(this.plan);
    const repository = checkout === undefined ? undefined : Repository.open(checkout);
    return directory === repository?.gitDirectory || directory === repository?.commonDirectory;
  }

  /** Whether one of the user's commits contains `content` at `path`. In a nested clone, outer repositories count too. */
  isUserContent(path: string, content: Buffer, isSymlink = false): boolean {
    const checkouts = this.rules.refreshReferences(dirname(path));
    return checkouts.some((checkout) => {
      const repository = this.openRepository(checkout);
      // Ref writes are tracked only in a recognized git directory, so commit provenance is unknown elsewhere.
      const location = repository && locateInGitDirectory(repository.commonDirectory, this.rules.gitLayout);
      if (!repository || location?.components.length !== 0) return false;
      return this.store.provenance.isUserContent(repository, relative(checkouts[0] ?? '', path), content, isSymlink);
    });
  }

  /** Records that a job wrote `host`, which would otherwise be hidden for its name or its content. */
  recordAuthoredFile(host: HostFile): void {
    this.store.authoredContent.addFile(host);
    if (host.file) this.store.authoredContent.addContent(this.plan.workspace?.path, host.file.content);
  }

  /** Returns the objects of the repository whose git directory contains `path`, if any can be hidden. */
  getHiddenObjects(path: string): HiddenObjects | undefined {
    const location = locateRepository(path, this.rules.gitLayout);
    const inventory =
      location && this.rules.canHideFiles(location.checkout) && this.store.getInventory(location.commonDirectory);
    if (!location || !inventory) return undefined;
    const { commonDirectory, checkout } = location;
    if (this.#hiddenObjects.get(commonDirectory)?.inventory !== inventory)
      this.#hiddenObjects.set(commonDirectory, new HiddenObjects(this, inventory, commonDirectory, checkout));
    return this.#hiddenObjects.get(commonDirectory);
  }

  isJobBlob(content: Buffer): boolean {
    const { authoredContent, authoredObjects } = this.store;
    return [authoredContent, authoredObjects].some((record) => record.hasContent(this.plan.workspace?.path, content));
  }

  recordJobBlob(content: Buffer): void {
    this.store.authoredObjects.addContent(this.plan.workspace?.path, content);
  }

  /** The scope `file` is no workspace's path, so no blob's content has the same key. */
  isJobObjectFile(stats: Stats): boolean {
    return this.store.authoredObjects.hasContent(
      `file ${this.plan.workspace?.path}`,
      Buffer.from(getObjectFileKey(stats)),
    );
  }

  recordJobObjectFile(stats: Stats): void {
    this.store.authoredObjects.addContent(`file ${this.plan.workspace?.path}`, Buffer.from(getObjectFileKey(stats)));
  }

  readContent(path: string): Buffer | undefined {
    return withFsCredentials(this.plan.account, () => readHostFile(path))?.file?.content;
  }

  /** The daemon reads objects with its own credentials, so it rejects a repository that jobs cannot read. */
  openRepository(checkout: string): Repository | undefined {
    const repository = Repository.open(checkout);
    if (this.plan.alternateCheckouts.includes(checkout) && repository?.gitDirectory === `${checkout}/.git`)
      return repository;
    const { groups, uid } = this.plan.account;
    const isReadable = (directory: string): boolean =>
      ['policy', 'git', 'checkout'].includes(findCoveringGrant(this.plan, directory)?.source ?? '') &&
      !this.rules.getGuards(directory, true).hide &&
      (!groups || tryLstat(directory)?.uid === uid);
    return repository && [repository.gitDirectory, repository.commonDirectory].every(isReadable)
      ? repository
      : undefined;
  }

  #findGitCredentialGuard(path: string): ProtectGuard | undefined {
    const guard = this.rules.getGitCredentialGuard(path);
    const text = (guard && this.readContent(path.replace(/\.lock$/, ''))?.toString()) ?? '';
    return redactGitConfig(text) === text ? undefined : guard;
  }

  #isPublic(path: string, host: HostFile, content: Buffer, standIn: PathProperties['standIn']): boolean {
    if (content.length === 0 || this.store.authoredContent.hasFile(host) || hasOnlyCertificates(path, content))
      return true;
    const text = standIn === 'settings' ? content.toString('latin1') : undefined;
    if (text !== undefined && redactSettings(text) === text) return true;
    const checkout = this.#findCheckout(path);
    const isAtPath = checkout?.repository.isInHead(checkout.relativePath, content);
    const equivalentId = isAtPath ? checkout?.repository.readHeadFile(checkout.relativePath)?.id : undefined;
    return this.#isCommitted(checkout, content, equivalentId);
  }

  #isUntrackedCredential(path: string, host: HostFile, content: Buffer): boolean {
    if (!isCredentialContent(content) || this.store.authoredContent.hasFile(host)) return false;
    const checkout = this.#findCheckout(path);
    const committedFile = checkout?.repository.readHeadFile(checkout.relativePath);
    // A directory rename can bring an untracked file to a tracked path.
    const equivalentId = hasCredential(content, committedFile?.content) ? undefined : committedFile?.id;
    return !this.#isCommitted(checkout, content, equivalentId);
  }

  /** `equivalentId` is the blob at the file's path in HEAD, if `content` has no secret that the blob lacks. */
  #isCommitted(checkout: Checkout | undefined, content: Buffer, equivalentId: string | undefined): boolean {
    const id = checkout && (equivalentId ?? this.store.secretObjects.findUserBlob(checkout.repository, content));
    // A job can commit a blob that the user has staged, without reading it.
    if (!checkout || id === undefined || checkout.secrets.objectIds.has(id)) return false;
    const { repository, relativePath } = checkout;
    const record = this.store.getInventory(repository.commonDirectory)?.records.get(id);
    if (!record || this.isJobBlob(content)) return true;
    using store = new ObjectStore(repository.commonDirectory);
    return [...new Set([relativePath, ...record.laterPaths, ...record.paths])].some((path) =>
      this.store.provenance.isCommittedByUser(repository, store, { id, path }),
    );
  }

  #getGitStatus(path: string): PathProperties['gitStatus'] {
    const checkout = this.#findCheckout(path);
    if (checkout?.secrets.stagedPaths.has(checkout.relativePath)) return 'staged';
    const id = checkout?.repository.readHeadFile(checkout.relativePath)?.id;
    return id === undefined ? 'untracked' : checkout?.secrets.objectIds.has(id) ? 'staged' : 'committed';
  }

  #findCheckout(path: string): Checkout | undefined {
    const [checkout] = this.rules.refreshReferences(dirname(path));
    const repository = checkout === undefined ? undefined : this.openRepository(checkout);
    if (checkout === undefined || !repository) return undefined;
    const listSecrets = (): SecretListing => this.#listSecrets(repository, checkout);
    return {
      repository,
      relativePath: relative(checkout, path),
      get secrets() {
        return listSecrets();
      },
    };
  }

  #listSecrets(repository: Repository, checkout: string): SecretListing {
    return this.store.secretObjects.list(repository, this.#secretCriteria.memo(checkout));
  }
}
