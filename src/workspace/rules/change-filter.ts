import { readFileSync, statSync } from 'node:fs';
import { dirname } from 'node:path';
import type { Denial } from '../../common/protocol/results.ts';
import { isWithin } from '../../os/paths.ts';
import type { ChangeCheck, FilterDecision } from '../staging/change-filtering.ts';
import { getStageRoots, type StageRoots, toAbsolutePath, toUpperPath } from '../staging/roots.ts';
import { isHarmlessGitContent, mergeHostConfig } from './change-committer.ts';
import { isCredentialContent, isInspectedSize } from './credential-files.ts';
import { decideAccess, isSecret } from './decide-access.ts';
import { findRefRepository, locateInGitDirectory, pathExists } from './git-layout.ts';
import { mergeGuards } from './guard.ts';
import { MAX_GUARDED_FILE_BYTES } from './host-file.ts';
import type { PathInspector, PathState } from './path-inspector.ts';
import { createGitGuards, findUnsafeRepositoryFile, hasStrictGuard, isSharedHead } from './structure-checks.ts';

/** Applies the file rules to staged changes. A protected change stays staged instead of being quarantined. */
export class ChangeFilter implements Disposable {
  /** By path, the denials for git configs that were applied without their unsafe settings. */
  readonly denials = new Map<string, Denial>();
  readonly inspector: PathInspector;
  readonly #roots: StageRoots;
  readonly #upperDirectory: string;
  readonly #isApplying: boolean;
  /** By git directory, the provenance window of each repository whose refs are written. */
  readonly #refWindows = new Map<string, Disposable | undefined>();
  /** By path, the content of applied files that would be hidden for their name or their content. */
  readonly #authoredFiles = new Map<string, Buffer>();

  /** `repository` is the stage's, if it is outside the workspace. */
  constructor(inspector: PathInspector, upperDirectory: string, isApplying: boolean, repository?: string) {
    this.inspector = inspector;
    this.#roots = { ...getStageRoots(inspector.plan), repository };
    this.#upperDirectory = upperDirectory;
    this.#isApplying = isApplying;
  }

  readonly checkChange: ChangeCheck = (relativePath, stagedFile) => {
    const inspector = this.inspector;
    const { plan, rules, store } = inspector;
    const { repository } = this.#roots;
    const path = toAbsolutePath(this.#roots, relativePath);
    // The rules guard only the repository that the workspace refers to now.
    if (repository && isWithin(path, repository) && getStageRoots(plan).repository !== repository) {
      const hint = `The workspace is no longer a checkout of ${JSON.stringify(repository)}. Restore the link, or discard .git.`;
      return { withhold: { kind: 'write', target: path, rule: 'writes', hint } };
    }
    const newStats = stagedFile === undefined ? undefined : statSync(stagedFile);
    inspector.refresh(dirname(path));
    const hostState = inspector.inspect(path);
    // Changes may be applied in batches, so a directory is a repository if the host or the stage has its HEAD.
    const existsAfterApply = (hostPath: string): boolean =>
      pathExists(hostPath) || pathExists(toUpperPath(this.#roots, this.#upperDirectory, hostPath) ?? hostPath);
    const stagedGuards = newStats?.isSymbolicLink()
      ? rules.getSymlinkGuards(path)
      : newStats
        ? rules.getGuards(path, newStats.isDirectory(), existsAfterApply)
        : {};
    const hostGuards =
      hostState.type === 'symlink' ? rules.getSymlinkGuards(path) : hostState.host ? hostState.guards : {};
    const state = { ...hostState, guards: mergeGuards(hostGuards, stagedGuards) };
    const withholdChange = (guards = state.guards): FilterDecision => ({
      withhold: inspector.createWriteDenial(path, guards),
    });

    if (isSecret(state) || hasStrictGuard(state.guards)) return withholdChange();
    const unsafePath = newStats
      ? findUnsafeRepositoryFile(inspector, path, { trustsSafeConfig: false })
      : isSharedHead(inspector, path) && path;
    if (unsafePath) return withholdChange(createGitGuards(unsafePath));
    const readContent = (): Buffer | undefined =>
      stagedFile !== undefined && newStats?.isFile() && newStats.size <= MAX_GUARDED_FILE_BYTES
        ? readFileSync(stagedFile)
        : undefined;
    const mode = state.guards.protect?.mode;
    if (mode === 'gitConfig') return this.#mergeConfig(state, readContent()) ?? withholdChange();
    if (mode === 'gitPointer' || mode === 'gitSequencer') {
      const text = readContent()?.toString();
      const isHarmless = newStats
        ? text !== undefined && isHarmlessGitContent(inspector, state, text)
        : mode === 'gitSequencer';
      if (!isHarmless) return withholdChange();
    } else if (mode !== undefined && (newStats || decideAccess('remove', state) !== 'allow')) {
      return withholdChange();
    }
    if (!this.#isApplying) return undefined;

    const gitDirectory = findRefRepository(path, rules.gitLayout);
    if (gitDirectory !== undefined && !this.#refWindows.has(gitDirectory))
      this.#refWindows.set(
        gitDirectory,
        pathExists(gitDirectory) ? store.provenance.beginRefWrites(gitDirectory) : undefined,
      );
    const isInspected = newStats && isInspectedSize(newStats.size) && !locateInGitDirectory(path, rules.gitLayout);
    const content = state.guards.hide || isInspected ? readContent() : undefined;
    if (content && (state.guards.hide ?? isCredentialContent(content))) this.#authoredFiles.set(path, content);
    return undefined;
  };

  /** Records the applied files and commits as job-authored. Call it after the changes are applied. */
  [Symbol.dispose](): void {
    const { plan, store } = this.inspector;
    for (const [path, content] of this.#authoredFiles) {
      store.authoredContent.addPath(path, content);
      store.authoredContent.addContent(plan.workspace?.path, content);
    }
    for (const [gitDirectory, window] of this.#refWindows) {
      if (window) window[Symbol.dispose]();
      else if (pathExists(gitDirectory))
        store.provenance.beginRefWrites(gitDirectory, { isNew: true })[Symbol.dispose]();
    }
  }

  #mergeConfig(state: PathState, content: Buffer | undefined): FilterDecision {
    const { path, guards } = state;
    const inspector = this.inspector;
    const hostState = { ...state, jobChange: undefined };
    const baseText = inspector.getReadView(hostState).file?.content.toString() ?? '';
    const newConfig = content && mergeHostConfig(inspector.plan, hostState, baseText, content);
    if (!newConfig) return undefined;
    const outcome = `It was applied without ${newConfig.withheldKeys.slice(0, 10).join(', ')}.`;
    if (newConfig.withheldKeys.length > 0) this.denials.set(path, inspector.createWriteDenial(path, guards, outcome));
    return { content: Buffer.from(newConfig.hostText) };
  }
}
