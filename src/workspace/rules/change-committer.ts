import { dirname, resolve } from 'node:path';
import { LRUCache } from 'lru-cache';
import { getErrorCode, getErrorMessage, ignoreError } from '../../common/protocol/refusal.ts';
import type { Denial } from '../../common/protocol/results.ts';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { withFsCredentials } from '../../os/user-account.ts';
import { BASELINE } from '../../policy/baselines.ts';
import { parseAlternates } from '../../policy/git/alternates.ts';
import { isWorktreeDirectory, resolveRelativePath } from '../../policy/git/repository.ts';
import { findCoveringGrant, isWritable, type Plan } from '../../policy/plan.ts';
import { isSecret } from './decide-access.ts';
import { mergeGitConfig } from './git-config.ts';
import { locateInGitDirectory } from './git-layout.ts';
import {
  type FileContent,
  getContentHash,
  MAX_GUARDED_FILE_BYTES,
  replaceHostFile,
  withConfigLock,
} from './host-file.ts';
import type { PathInspector, PathState } from './path-inspector.ts';
import type { QuarantinedChange } from './quarantine.ts';
import { restoreCredentials } from './stand-ins.ts';
import { CREDENTIAL_RULE, GIT_RULE } from './guard.ts';

const MAX_LISTED_KEYS = 10;
const CONCURRENT_EDIT_REASON = "the host's git is changing the config";
const EMPTY_FILE: FileContent = { content: Buffer.alloc(0), mode: 0o644, mtimeMs: 0 };

const isSameFile = (a: FileContent | undefined, b: FileContent): boolean =>
  a?.mode === b.mode && a.content.equals(b.content);

/** Returns a predicate for the `core.worktree` values that the config file `configPath` may contain. */
export const createWorktreeCheck =
  (plan: Plan, configPath: string) =>
  (value: string): boolean =>
    isWritable(plan, resolveRelativePath(dirname(configPath), value, new FsDependencyTracker()).path);

/** Merges a job's edit of the git config `state.path` into the host's text. Undefined if either text is invalid. */
export function mergeHostConfig(
  plan: Plan,
  state: PathState,
  baseText: string,
  editedContent: Buffer,
): ReturnType<typeof mergeGitConfig> {
  const { path, host, jobChange, guards } = state;
  const hostText = host?.file?.content.toString() ?? '';
  const quarantinedText = jobChange?.file.content.toString() ?? '';
  // Rejects a host file that does not round-trip through UTF-8.
  if (host && !host.file?.content.equals(Buffer.from(hostText))) return undefined;
  const allowsUnsafeSettings = guards.protect?.rule === CREDENTIAL_RULE;
  const edit = { hostText, quarantinedText, baseText, editedText: editedContent.toString(), allowsUnsafeSettings };
  return mergeGitConfig(edit, createWorktreeCheck(plan, path));
}

/** Whether `text`, as the content of the git metadata file at `path`, cannot make the host's git run a command. */
export function isHarmlessGitContent(
  { plan, rules }: PathInspector,
  { path, host, guards }: PathState,
  text: string,
): boolean {
  const location = locateInGitDirectory(path, rules.gitLayout);
  if (guards.protect?.mode === 'gitSequencer') {
    const unsafePattern = BASELINE.git.sequencerFiles[location?.components.join('/').toLowerCase() ?? ''];
    const hostLines = new Set(host?.file?.content.toString().split('\n'));
    return text.split('\n').every((line) => unsafePattern?.test(line) === false || hostLines.has(line));
  }
  if (guards.protect?.mode !== 'gitPointer' || !location) return false;
  if (location.components.length > 1) {
    // A later job is granted the alternates, so a new one must be readable already.
    const objectDirectory = dirname(dirname(path));
    const hostEntries = parseAlternates(host?.file?.content.toString() ?? '', objectDirectory);
    const isAllowed = (entry: string): boolean => hostEntries.includes(entry) || !!findCoveringGrant(plan, entry);
    return parseAlternates(text, objectDirectory).every(isAllowed);
  }
  if (location.components.length > 0) return isWorktreeDirectory(location.gitDirectory) && text.trimEnd() === '../..';
  // Every writable git directory is guarded, so a gitfile may refer to any of them.
  const [, target] = /^gitdir: (.+)\n?$/.exec(text) ?? [];
  return target !== undefined && isWritable(plan, resolve(dirname(path), target));
}

/** Writes a job's change to a guarded file to the host, or quarantines it. */
export class ChangeCommitter {
  readonly #inspector: PathInspector;
  readonly #getRunId: () => string;
  /** Denials by path, deferred because git removes a file before it rewrites it, which may cancel the quarantined change. */
  readonly #pendingDenials = new Map<string, Denial>();
  /** The guarded files that this job has removed from the host. */
  readonly #removedFiles = new LRUCache<string, FileContent>({
    maxSize: MAX_GUARDED_FILE_BYTES,
    sizeCalculation: ({ content }) => content.length + 1024,
  });

  constructor(inspector: PathInspector, getRunId: () => string) {
    this.#inspector = inspector;
    this.#getRunId = getRunId;
  }

  /** `base` is the path's state when the job opened it. `file` is undefined if it exceeds MAX_GUARDED_FILE_BYTES. */
  commitWrite(base: PathState, file: FileContent | undefined): void {
    const inspector = this.#inspector;
    const { path, guards, host } = base;
    const { protect } = guards;
    if (!file) {
      this.#reportDiscard(base, 'it exceeds the 64 MB limit for a guarded file');
      return;
    }
    if (protect?.mode === 'gitConfig') {
      const failureReason = this.commitGitConfig(path, '', file);
      if (failureReason) this.#reportDiscard(base, failureReason);
      return;
    }
    inspector.store.authoredContent.addContent(inspector.plan.workspace?.path, file.content);

    let outputFile: FileContent | undefined = file;
    if (isSecret(base)) {
      const canMerge = base.standIn === 'settings' && !base.gitStatus && !base.jobChange;
      const text =
        canMerge && restoreCredentials(host?.file?.content.toString('latin1') ?? '', file.content.toString('latin1'));
      outputFile = typeof text === 'string' ? { ...file, content: Buffer.from(text, 'latin1') } : undefined;
    }
    if (protect && !isSameFile(host?.file, file)) {
      const isAllowed =
        protect.mode === 'quarantine'
          ? this.#isReplaceable(base) && inspector.isUserContent(path, file.content)
          : isHarmlessGitContent(inspector, base, file.content.toString());
      if (!isAllowed) outputFile = undefined;
    }

    const isUnchanged =
      outputFile && isSameFile(host?.file, outputFile) && (protect ?? host?.file?.mtimeMs === file.mtimeMs);
    if (isUnchanged || (outputFile && this.#replaceOnHost(base, outputFile))) {
      // An unchanged protected file is not recorded as job-authored.
      if (!protect || !isUnchanged) inspector.store.authoredContent.addPath(path, file.content);
      this.#discardChange(base);
    } else if (protect?.mode === 'gitPointer')
      this.#reportDiscard(base, 'it would redirect git to another config or object directory');
    else this.#quarantineChange(this.#undoRemoval(base), 'write', file);
  }

  /** Whether a write of `byteCount` bytes to `state.path` can be published or quarantined. */
  canStore(state: PathState, byteCount: number): boolean {
    const { plan, store } = this.#inspector;
    return state.guards.protect || isSecret(state)
      ? store.quarantine.hasCapacity(findCoveringGrant(plan, state.path)?.path ?? '/', byteCount)
      : byteCount <= MAX_GUARDED_FILE_BYTES;
  }

  /** `isDisposable` is true if the file belongs to a nested repository, which a job may remove. */
  commitRemoval(base: PathState, isDisposable: boolean): void {
    const { path, host, guards } = base;
    const isGitFile = guards.protect?.rule === GIT_RULE;
    if (isDisposable && (isSecret(base) || (guards.protect && !isGitFile && !this.#isReplaceable(base)))) {
      this.#discardChange(base);
      this.#moveToQuarantine(base);
      return;
    }
    const isAllowed =
      isDisposable || (!isSecret(base) && (base.guards.protect?.mode !== 'quarantine' || this.#isReplaceable(base)));
    // git sees an untracked secret as absent, so it is removing only the file that it wrote there.
    if (host && base.gitStatus !== 'untracked' && !(isAllowed && this.#replaceOnHost(base, undefined))) {
      this.#quarantineChange(base, 'delete', EMPTY_FILE, 'The removal');
      return;
    }
    if (host?.file && guards.protect?.mode === 'quarantine') this.#removedFiles.set(path, host.file);
    this.#discardChange(base);
  }

  /** Applies a job's edit of a git config. If it cannot, changes nothing and returns the reason. */
  commitGitConfig(path: string, baseText: string, editedFile: FileContent): string | undefined {
    const inspector = this.#inspector;
    const { account } = inspector.plan;
    const state = inspector.inspect(path);
    const hostText = state.host?.file?.content.toString() ?? '';
    const quarantinedText = state.jobChange?.file.content.toString() ?? '';
    const mergedConfig = mergeHostConfig(inspector.plan, state, baseText, editedFile.content);
    if (!mergedConfig) return 'it is not a valid git config';
    const unremovedKeys = mergedConfig.unremovedKeys.slice(0, MAX_LISTED_KEYS).join(', ');
    if (unremovedKeys)
      return `only git on the host can remove or replace ${unremovedKeys}, since its value has a credential or may run a command`;

    const mode = state.host?.file?.mode ?? editedFile.mode;
    const file = { content: Buffer.from(mergedConfig.hostText), mode, mtimeMs: Date.now() };
    const replaceConfig = (): boolean => replaceHostFile(path, getContentHash(state.host), file);
    try {
      if (
        (!state.host || mergedConfig.hostText !== hostText) &&
        !withFsCredentials(account, () => withConfigLock(path, replaceConfig))
      )
        return CONCURRENT_EDIT_REASON;
    } catch (error) {
      if (getErrorCode(error) === 'EEXIST') return CONCURRENT_EDIT_REASON;
      throw error;
    }

    const keys = mergedConfig.withheldKeys.slice(0, MAX_LISTED_KEYS).join(', ');
    if (mergedConfig.quarantinedText === '') this.#discardChange(state);
    else if (mergedConfig.quarantinedText !== quarantinedText)
      this.#quarantineChange(
        state,
        'settings',
        { ...EMPTY_FILE, content: Buffer.from(mergedConfig.quarantinedText) },
        keys && `The change to ${keys}`,
      );
    if (keys && mergedConfig.quarantinedText === quarantinedText) {
      const outcome = `The host's values of ${keys} are unchanged.`;
      this.#pendingDenials.set(path, inspector.createWriteDenial(path, state.guards, outcome));
    }
    return undefined;
  }

  takeDenials(): Denial[] {
    const denials = [...this.#pendingDenials.values()];
    this.#pendingDenials.clear();
    return denials;
  }

  get hasDenials(): boolean {
    return this.#pendingDenials.size > 0;
  }

  /** Whether the host file is absent, is in one of the user's commits, or was accepted from a job. */
  #isReplaceable({ path, host }: PathState): boolean {
    const content = host?.file?.content;
    if (!content) return !host;
    return this.#inspector.isUserContent(path, content) || this.#inspector.store.authoredContent.hasFile(host);
  }

  /** git removes a file before it rewrites it. If that write is quarantined, this restores the removed version on the host. */
  #undoRemoval(base: PathState): PathState {
    const removedFile = base.host ? undefined : this.#removedFiles.get(base.path);
    if (!removedFile || !this.#replaceOnHost(base, removedFile)) return base;
    this.#removedFiles.delete(base.path);
    if (!this.#inspector.isUserContent(base.path, removedFile.content))
      this.#inspector.store.authoredContent.addPath(base.path, removedFile.content);
    return this.#inspector.inspect(base.path);
  }

  /** After its repository is removed, a committed file is indistinguishable from an untracked one. */
  #moveToQuarantine({ path, guards }: PathState): void {
    const rule = (guards.hide ?? guards.protect)?.rule ?? '';
    const entry = this.#inspector.store.quarantine.moveHostFile(path, { rule, runId: this.#getRunId() });
    const outcome = `It was removed with its repository: \`cordon quarantine restore ${entry}\` restores it.`;
    this.#pendingDenials.set(path, this.#inspector.createWriteDenial(path, guards, outcome));
  }

  /** Returns false on any failure. The caller then quarantines the change and reports a denial. */
  #replaceOnHost({ path, host }: PathState, file: FileContent | undefined): boolean {
    const replaceFile = (): boolean => replaceHostFile(path, getContentHash(host), file);
    return ignoreError(() => withFsCredentials(this.#inspector.plan.account, replaceFile)) ?? false;
  }

  #discardChange({ path, host }: PathState): void {
    const { quarantine } = this.#inspector.store;
    const jobChange = quarantine.findChange(path, getContentHash(host));
    if (jobChange) quarantine.discard(jobChange.entry);
    this.#pendingDenials.delete(path);
  }

  #quarantineChange(
    base: PathState,
    change: QuarantinedChange['change'],
    file: FileContent,
    subject = 'The change',
  ): void {
    const { path, host, guards } = base;
    const { plan, store } = this.#inspector;
    const rule = (isSecret(base) ? guards.hide : (guards.protect ?? guards.hide))?.rule ?? '';
    const jobChange = { path, rule, runId: this.#getRunId(), change, baseHash: getContentHash(host), file };
    try {
      const entry = store.quarantine.addChange(jobChange, findCoveringGrant(plan, path)?.path ?? '/');
      for (const job of store.jobs) job.addVirtualPath(path);
      const outcome = `${subject} is held in quarantine, and is visible only to jobs: \`cordon quarantine restore ${entry}\` accepts it.`;
      if (subject)
        this.#pendingDenials.set(path, { ...this.#inspector.createWriteDenial(path, guards, outcome), rule });
    } catch (error) {
      this.#reportDiscard(base, getErrorMessage(error));
    }
  }

  #reportDiscard({ path, guards }: PathState, reason: string): void {
    const outcome = `The change was discarded: ${reason}.`;
    this.#pendingDenials.set(path, this.#inspector.createWriteDenial(path, guards, outcome));
  }
}
