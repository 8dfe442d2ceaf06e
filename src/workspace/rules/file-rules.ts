import { basename, dirname, join, relative } from 'node:path';
import { isMac } from '../../common/platform.ts';
import type { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { getAncestors, getFileIdentity, isWithin, tryLstat } from '../../os/paths.ts';
import { type Grant, findCoveringGrant, getCheckoutPath, isWritable, type Plan } from '../../policy/plan.ts';
import { listOriginalPaths } from './credential-files.ts';
import {
  classifyGitPath,
  getGitZoneTriggers,
  GIT_TRIGGERS,
  type GitLayoutHost,
  locateInGitDirectory,
  locateRepository,
  pathExists,
} from './git-layout.ts';
import { CREDENTIAL_RULE, GIT_RULE, type Guards, mergeGuards, type ProtectGuard } from './guard.ts';
import { findWorktreeGuard } from './other-worktrees.ts';
import {
  exemptsAllFiles,
  findPartialProtectGuards,
  getPatternTriggers,
  getSignature,
  hasHidePatterns,
  PatternMatcher,
} from './pattern-matcher.ts';
import { ReferenceTable } from './reference-table.ts';
import {
  findAliasReferences,
  findGitReferences,
  findReservedReferences,
  findSymlinkReferences,
  type Reference,
} from './references.ts';
import { createNameTrigger, createTrigger, getDescentTriggers, NON_ASCII_TRIGGER, type Trigger } from './triggers.ts';

/** The suffix of the daemon's temporary files in a workspace. Jobs cannot access or create such files. */
export const RESERVED_SUFFIX = '.cordon-tmp';

/** Every zone query scans the references. */
const MAX_GUARDED_LINK_COUNT = 4096;

/** The files of a pack whose status changes if a job gets a redacted copy of it. */
const PACK_TRIGGERS = ['*.pack', '*.idx', '*.mtimes', '*.keep'].map((glob) => createTrigger(glob, 'any'));
/** Such a file marks a pack as a remote's, so the packs are classified before a job creates one. */
const PROMISOR_TRIGGER = createTrigger('*.promisor', 'write');

const GIT_CONFIG_COPY_GUARD = { mode: 'uncommitted', rule: CREDENTIAL_RULE } as const;

/** The files of a zone that need an `inspect` query: those with a content marker, or all in a git object directory. */
export const INSPECTION_MODE = { none: 0, marked: 1, all: 2 } as const;

export interface Zone {
  readonly inspection: (typeof INSPECTION_MODE)[keyof typeof INSPECTION_MODE];
  readonly triggers: readonly Trigger[];
}

function isCaseInsensitive(directory: string): boolean {
  const isSameInUpperCase = (path: string): boolean => {
    const upperPath = join(dirname(path), basename(path).toUpperCase());
    const [stats, upperCaseStats] = [tryLstat(path), tryLstat(upperPath)];
    return (
      upperPath !== path && !!stats && !!upperCaseStats && getFileIdentity(stats) === getFileIdentity(upperCaseStats)
    );
  };
  return isMac || [directory, join(directory, '.git')].some(isSameInUpperCase);
}

/** Computes the guards of any path under one plan. It stores no file list, so its cost is independent of file count. */
export class FileRules {
  readonly plan: Plan;
  /** The grants in which a rule can apply. */
  readonly guardedRoots: readonly string[];
  /** The names whose metadata the broker must check, in every directory. */
  readonly hiddenNames: readonly Trigger[];
  readonly gitLayout: GitLayoutHost;
  readonly referenceTable: ReferenceTable;
  readonly #ignoresCase: boolean;
  readonly #matcher: PatternMatcher;
  #workspaceLinks: readonly string[] | undefined;

  constructor(plan: Plan) {
    const ignoresCase = plan.workspace !== undefined && isCaseInsensitive(plan.workspace.path);
    const foldCase = (text: string): string =>
      ignoresCase
        ? text
            .replace(/\p{Default_Ignorable_Code_Point}/gu, '')
            .toUpperCase()
            .toLowerCase()
        : text;
    const sharedDirectories = plan.grants.filter(({ source }) => source === 'git').map(({ path }) => path);
    this.plan = plan;
    this.#ignoresCase = ignoresCase;
    const checkout = getCheckoutPath(plan);
    const nestedWorkspace = [checkout ?? ''].find((path) =>
      sharedDirectories.some((directory) => isWithin(path, directory)),
    );
    this.gitLayout = { sharedDirectories, checkout, nestedWorkspace, foldCase, exists: pathExists };
    this.#matcher = new PatternMatcher(plan, foldCase);
    this.referenceTable = new ReferenceTable(plan, foldCase);
    this.#refreshFixedReferences();

    const hidePatterns = [...plan.hide.positivePatterns, ...plan.hideUncommitted.positivePatterns];
    const hiddenReferences = this.references
      .filter(({ guards, alias }) => guards?.hide ?? alias)
      .map(({ path }) => path);
    const hiddenPrefixes = [...hidePatterns.map(({ prefix }) => prefix), ...hiddenReferences];
    const isGuarded = ({ path, source }: Grant): boolean =>
      ['policy', 'git', 'checkout'].includes(source) ||
      hiddenPrefixes.some((prefix) => isWithin(prefix, path) || isWithin(path, prefix));
    const roots = plan.grants.filter((grant) => grant.source !== 'socket' && isGuarded(grant)).map(({ path }) => path);
    this.guardedRoots = roots.filter((path) => !roots.some((root) => root !== path && isWithin(path, root)));
    this.hiddenNames = [
      ...new Set([
        ...hidePatterns.map(({ components }) => createTrigger(components.at(-1) ?? '*', 'any')),
        ...hiddenReferences.map((path) => createNameTrigger(basename(path), 'any')),
        createTrigger(`*${RESERVED_SUFFIX}`, 'any'),
        ...PACK_TRIGGERS,
        ...(this.#isGitGuarded ? [createNameTrigger('config', 'any'), createTrigger('config*.lock', 'any')] : []),
      ]),
    ];
  }

  get #isGitGuarded(): boolean {
    return this.plan.policy.protectGit || this.plan.policy.hideCredentials;
  }

  get references(): ReferenceTable['references'] {
    return this.referenceTable.references;
  }

  isGuarded(path: string): boolean {
    return this.guardedRoots.some((root) => isWithin(path, root));
  }

  /** Reloads symlink and git config references. Returns the checkouts that contain `path`, innermost first. */
  refreshReferences(path: string): string[] {
    const root = this.guardedRoots.find((directory) => isWithin(path, directory));
    if (root === undefined) return [];
    this.#refreshFixedReferences();
    const workspace = this.plan.workspace?.path;
    // If a grant contains the workspace, it is the guarded root, and the workspace's symlinks may point anywhere in it.
    const ownCheckout = getCheckoutPath(this.plan);
    const ownDirectories = [workspace, ownCheckout].map((entry) => (entry && this.isGuarded(entry) ? entry : root));
    for (const directory of new Set([root, ...ownDirectories]))
      this.referenceTable.refreshSource(`symlinks ${directory}`, (tracker) =>
        findSymlinkReferences(directory, (entry) => this.#isGuardedName(entry), tracker),
      );
    const directories =
      this.gitLayout.sharedDirectories.includes(root) && ownCheckout && !isWithin(path, ownCheckout)
        ? [ownCheckout]
        : [path, ...getAncestors(path, root), root];
    const alternateCheckouts = this.plan.alternateCheckouts.filter((entry) => isWithin(path, `${entry}/.git/objects`));
    const checkouts = [...new Set([...directories, ...alternateCheckouts])].filter((directory) =>
      pathExists(join(directory, '.git')),
    );
    for (const checkout of this.plan.policy.protectGit ? checkouts : [])
      this.referenceTable.refreshSource(`git ${checkout}`, (tracker) =>
        findGitReferences(this.plan, checkout, tracker),
      );
    return checkouts;
  }

  /** Extends the guards of a symlink's name to its target. Returns whether any reference changed. */
  addSymlink(link: string): boolean {
    if (!this.#isGuardedName(link)) return false;
    const previousReferences = this.references;
    this.referenceTable.refreshSource(`symlink ${link}`, (tracker) => findAliasReferences(link, tracker));
    return previousReferences !== this.references;
  }

  /** Extends the guards of each guarded name among `links`, the workspace's symlinks, to its target. */
  setWorkspaceSymlinks(links: readonly string[]): void {
    const findReferences = (tracker: FsDependencyTracker): Reference[] => {
      const guardedLinks = links.filter((link) => this.#isGuardedName(link));
      if (guardedLinks.length > MAX_GUARDED_LINK_COUNT)
        throw new RangeError(
          `the workspace has over ${MAX_GUARDED_LINK_COUNT} symlinks with a hidden or protected name, such as ${guardedLinks.at(-1)}; remove some, or add exceptions for them to the policy`,
        );
      return guardedLinks.flatMap((link) => findAliasReferences(link, tracker));
    };
    this.referenceTable.refreshSource('workspace symlinks', findReferences, links !== this.#workspaceLinks);
    this.#workspaceLinks = links;
  }

  /** `exists` overrides the host existence check, for paths that a rename or an apply is about to create. */
  getGuards(path: string, isDirectory: boolean, exists = pathExists): Guards {
    let guards = this.#getOwnGuards(path, isDirectory, exists);
    for (const originalPath of isDirectory ? [] : listOriginalPaths(path, this.gitLayout.foldCase)) {
      const { hide } = this.#getOwnGuards(originalPath, false, exists);
      const guard = hide ?? (this.getGitCredentialGuard(originalPath) && GIT_CONFIG_COPY_GUARD);
      if (guard && !this.isHideException(path)) guards = mergeGuards(guards, { hide: { ...guard, path } });
    }
    return guards;
  }

  #getOwnGuards(path: string, isDirectory: boolean, exists: (path: string) => boolean): Guards {
    if (path.endsWith(RESERVED_SUFFIX))
      return { hide: { mode: 'always', rule: "the daemon's temporary files", path, isReserved: true } };
    let guards = mergeGuards(
      this.#matcher.match(path, isDirectory).guards,
      this.#getGitGuards(path, isDirectory, exists),
    );
    for (const reference of this.referenceTable.findCoveringReferences(path)) {
      const { alias, guards: fixedGuards = {} } = reference;
      const aliasPath = alias && join(alias, relative(reference.path, path));
      const isExcepted = fixedGuards.protect?.rule === GIT_RULE && this.isGitException(fixedGuards.protect.path);
      if (aliasPath) guards = mergeGuards(guards, this.#matcher.match(aliasPath, isDirectory).guards);
      else if (!isExcepted) guards = mergeGuards(guards, fixedGuards);
    }
    return guards;
  }

  /** The guards that a symlink at `path` would bypass by redirecting a protected path such as `.vscode/tasks.json`. */
  getSymlinkGuards(path: string): Guards {
    const location = this.plan.policy.protectGit ? locateInGitDirectory(path, this.gitLayout) : undefined;
    // git init tests for symlink support with a name from mkstemp().
    const isGitFile = location !== undefined && !/^t\w{6}$/.test(location.components.join('/'));
    const isExcepted = this.isGitException(path);
    return [
      this.getGuards(path, true),
      isExcepted ? {} : (findPartialProtectGuards(this.#matcher.match(path, true), path) ?? {}),
      this.findGuardsBeneath(path) ?? {},
      isGitFile && !isExcepted ? ({ protect: { mode: 'refuse', rule: GIT_RULE, path } } as const) : {},
    ].reduce(mergeGuards, this.getGuards(path, false));
  }

  /** The guards of a reference beneath `directory` whose source is outside it, and so would not be moved with it. */
  findGuardsBeneath(directory: string): Guards | undefined {
    const isMovedSource = (source: string): boolean => isWithin(source.replace(/^git /, ''), directory);
    return this.references
      .filter(({ path, source }) => path !== directory && isWithin(path, directory) && !isMovedSource(source))
      .map(({ path }) => mergeGuards(this.getGuards(path, false), this.getGuards(path, true)))
      .find(({ hide, protect }) => hide ?? protect);
  }

  /** The guard that hides the credentials in the git config at `path` if the policy lets jobs change that config. */
  getGitCredentialGuard(path: string): ProtectGuard | undefined {
    const guard = this.plan.policy.hideCredentials ? classifyGitPath(path, false, this.gitLayout) : undefined;
    const isConfig = guard?.mode === 'gitConfig' || guard?.mode === 'gitConfigLock';
    return isConfig && !this.isHideException(path.replace(/\.lock$/, ''))
      ? { ...guard, rule: CREDENTIAL_RULE }
      : undefined;
  }

  /** Whether a file at `path` is hidden if its content is a credential. */
  isContentInspected(path: string): boolean {
    return this.#isDirectoryInspected(dirname(path)) && !this.#matcher.match(path, false).isHideException;
  }

  /** Whether a file in `checkout` can be hidden, and so one of its repository's objects. */
  canHideFiles(checkout: string): boolean {
    const state = this.#matcher.match(checkout, true);
    return this.#isDirectoryInspected(checkout) || (hasHidePatterns(state) && !exemptsAllFiles(state));
  }

  /** Whether `path` is in a git object directory whose uncommitted blobs may be hidden. */
  isObjectPath(path: string): boolean {
    const location = locateRepository(path, this.gitLayout);
    return location?.isObjectPath === true && this.canHideFiles(location.checkout);
  }

  /** Whether a `protect` exception names the git file at `path`. A wildcard one, as for node_modules, is ignored. */
  isGitException(path: string): boolean {
    return this.#matcher.match(path, true).isNamedProtectException;
  }

  /** Whether a pattern hides `path` by its own name, as opposed to through a symlink. */
  isHiddenByName(path: string, isDirectory: boolean): boolean {
    return this.#matcher.match(path, isDirectory).guards.hide !== undefined;
  }

  isHideException(path: string): boolean {
    return this.#matcher.match(path, false).isHideException;
  }

  /** Whether renaming `source` to `destination` leaves every file beneath it with the same guards. */
  hasSameRules(source: string, destination: string): boolean {
    const hasPathSpecificRules = (path: string): boolean =>
      /\/(?:\.git|hooks|worktrees)(?:\/|$)/i.test(path) ||
      locateInGitDirectory(path, this.gitLayout) !== undefined ||
      this.references.some((reference) => isWithin(path, reference.path));
    const [oldSignature, newSignature] = [source, destination].map(
      (path) => `${this.#isDirectoryInspected(path)} ${getSignature(this.#matcher.match(path, true))}`,
    );
    return oldSignature === newSignature && !hasPathSpecificRules(source) && !hasPathSpecificRules(destination);
  }

  /** The names at any depth beneath `directory` for which a verdict can be other than "allow". */
  getZone(directory: string): Zone {
    const { hide, protect } = this.getGuards(directory, true);
    const { foldCase } = this.gitLayout;
    const aliases = this.references.flatMap(({ path, alias }) =>
      alias && isWithin(directory, path) ? join(alias, relative(path, directory)) : [],
    );
    const hasObjects = this.isObjectPath(directory) && 'all';
    const triggers = [
      ...(hasObjects ? [...PACK_TRIGGERS, PROMISOR_TRIGGER] : []),
      ...[directory, ...aliases].flatMap((path) => getPatternTriggers(this.#matcher.match(path, true))),
      ...[...this.references, ...this.plan.grants].flatMap(({ path }) =>
        getDescentTriggers(foldCase(directory), foldCase(path)),
      ),
      // A rename of a link's directory can detach it from its target.
      ...this.references.flatMap(({ alias }) =>
        alias ? getDescentTriggers(foldCase(directory), foldCase(alias)) : [],
      ),
      ...(this.#isGitGuarded ? (getGitZoneTriggers(directory, this.gitLayout) ?? GIT_TRIGGERS) : []),
      ...(this.plan.checkout ? [createNameTrigger('index.lock', 'write')] : []),
      ...(this.#ignoresCase ? [NON_ASCII_TRIGGER] : []),
      ...(hide || protect ? [createTrigger('*', hide ? 'any' : 'write')] : []),
      createTrigger(`*${RESERVED_SUFFIX}`, 'any'),
    ];
    const inspection = INSPECTION_MODE[hasObjects || (this.#isDirectoryInspected(directory) ? 'marked' : 'none')];
    return { inspection, triggers: [...new Set(triggers)] };
  }

  #isDirectoryInspected(directory: string): boolean {
    const checkout = getCheckoutPath(this.plan);
    return (
      this.plan.policy.hideCredentials &&
      (checkout
        ? [checkout, ...this.plan.alternateCheckouts].some((root) => isWithin(directory, root))
        : findCoveringGrant(this.plan, directory)?.source === 'policy') &&
      !exemptsAllFiles(this.#matcher.match(directory, true)) &&
      !locateInGitDirectory(directory, this.gitLayout)
    );
  }

  #isGuardedName(path: string): boolean {
    const [fileState, directoryState] = [this.#matcher.match(path, false), this.#matcher.match(path, true)];
    const { hide, protect } = mergeGuards(fileState.guards, directoryState.guards);
    return (
      Boolean(hide ?? protect) || directoryState.segments.some(({ matches, pattern }) => matches && !pattern.isNegated)
    );
  }

  #getGitGuards(path: string, isDirectory: boolean, exists: (path: string) => boolean): Guards {
    const { policy, workspace } = this.plan;
    const hide = this.#isGitGuarded ? findWorktreeGuard(path, this.gitLayout) : undefined;
    if (hide) return { hide };
    // Inside the repository's write grant, only the file rules keep the checkout read-only.
    if (this.gitLayout.nestedWorkspace && findCoveringGrant(this.plan, path)?.source === 'checkout')
      return { protect: { mode: 'refuse', rule: "the workspace's checkout", path, isReserved: true } };
    const guard = this.#isGitGuarded ? classifyGitPath(path, isDirectory, { ...this.gitLayout, exists }) : undefined;
    if (!guard) return {};
    // For a path that is not writable, only the credentials in a config file need a guard.
    const isApplicable = isWritable(this.plan, path)
      ? policy.protectGit && !this.isGitException(guard.path) && !this.isGitException(path)
      : guard.mode === 'gitConfig' || guard.mode === 'gitConfigLock';
    const isOwnGitfile = workspace !== undefined && path === join(workspace.path, '.git');
    return isApplicable
      ? { protect: { ...guard, rule: GIT_RULE, ...(isOwnGitfile && pathExists(path) && { mode: 'refuse' }) } }
      : {};
  }

  #refreshFixedReferences(): void {
    const { hide, hideUncommitted, protect } = this.plan;
    this.referenceTable.refreshSource('plan', (tracker) => [
      ...findReservedReferences(this.plan, tracker),
      ...[hide, hideUncommitted, protect]
        .flatMap(({ positivePatterns }) => positivePatterns.filter(({ isLiteral }) => isLiteral))
        .flatMap(({ prefix }) => findAliasReferences(prefix, tracker)),
    ]);
  }
}
