/**
 * Derives pattern lists that are enforceable by name alone. Seatbelt checks a directory rename only against the source
 * and destination paths, so no rename may change a list's result for the files beneath them.
 */
import { minimatch } from 'minimatch';
import { getAncestors, isWithin } from '../../../os/paths.ts';
import { BASELINE } from '../../../policy/baselines.ts';
import { GITIGNORE_OPTIONS, type Pattern } from '../../../policy/patterns.ts';
import { type FileRules, RESERVED_SUFFIX } from '../../../workspace/rules/file-rules.ts';
import { CONFIG_NAMES } from '../../../workspace/rules/git-layout.ts';
import { getLiteralGlobs, type NamePattern } from './regex.ts';

type PatternLists = NamePattern[][];

export interface NameRules {
  readonly hide: PatternLists;
  readonly protect: PatternLists;
  /** The reserved paths, and those that a symlink or a git setting refers to. */
  readonly hiddenReferences: NamePattern[];
  readonly protectedReferences: NamePattern[];
  /** Directories that match a prefix of a pattern. A job can neither create nor remove such a directory. */
  readonly pins: NamePattern[];
  /** With `protectGit`, matches a HEAD file outside a git directory, which would create a bare repository. */
  readonly bareHeadFiles: NamePattern[];
  readonly gitDirectories: NamePattern[];
}

/** The protected names in a git directory, in .gitignore syntax. */
const GIT_DIRECTORY_PATTERNS = [
  '*',
  ...BASELINE.git.writable.map((name) => `!${name}`),
  // A submodule's name can contain slashes, so its config and hooks have no fixed depth.
  'modules',
  ...CONFIG_NAMES.map((name) => `${name}.lock`),
  ...Object.keys(BASELINE.git.sequencerFiles),
];

/** Matches a gitfile, and the protected files of a bare repository whose name ends in .git. */
const GIT_FILE_PATTERNS = [
  ...['**/.git', '!**/.git/'],
  ...[...CONFIG_NAMES, 'commondir', 'hooks'].map((name) => `**/?*.git/${name}`),
];

const hasPathOverlap = (path: string, directories: readonly string[]): boolean =>
  directories.some((directory) => isWithin(path, directory) || isWithin(directory, path));

function toNamePattern({ prefix, components, isNegated, matchesOnlyDirectories }: Pattern): NamePattern {
  const globs = components.slice(getLiteralGlobs(prefix).length);
  return { roots: [prefix], globs, isNegated, matchesOnlyDirectories };
}

const parsePatterns = (roots: readonly string[], patternTexts: readonly string[], parent = ''): NamePattern[] =>
  patternTexts.map((text) => ({
    ...{ roots, globs: `${parent}/${text.replace(/^!/, '')}`.split('/').filter(Boolean) },
    ...{ isNegated: text.startsWith('!'), matchesOnlyDirectories: text.endsWith('/') },
  }));

/** Returns the pattern lists for `protectGit` beneath `roots`, the writable directories. */
function createGitLists({ plan, gitLayout }: FileRules, roots: readonly string[]): PatternLists {
  const createDirectoryLists = (basePaths: readonly string[], directory: string): PatternLists => [
    ...[directory, `${directory}/worktrees/*`].map((parent) =>
      parsePatterns(basePaths, GIT_DIRECTORY_PATTERNS, parent),
    ),
    parsePatterns(basePaths, ['worktrees/*', '!worktrees/*/'], directory),
  ];
  const { sharedDirectories, nestedWorkspace } = gitLayout;
  const workspaceException = nestedWorkspace ? [{ roots: [nestedWorkspace], globs: [], isNegated: true }] : [];
  const exceptions = plan.protect.patterns
    .filter(({ isNegated, isLiteral, rule }) => isNegated && (isLiteral || /(?:^!|\/)\.git(?:\/|$)/.test(rule.value)))
    .flatMap((pattern) => {
      const lockFilePattern = { prefix: `${pattern.prefix}.lock`, components: [] };
      // git writes its config by renaming a lock file.
      return pattern.isLiteral && CONFIG_NAMES.includes(pattern.components.at(-1) ?? '')
        ? [pattern, { ...pattern, ...lockFilePattern }]
        : pattern;
    })
    .map(toNamePattern);
  return [
    ...createDirectoryLists(roots, '**/.git'),
    ...sharedDirectories
      .flatMap((directory) => createDirectoryLists([directory], ''))
      .map((list) => [...list, ...workspaceException]),
    parsePatterns(roots, GIT_FILE_PATTERNS),
  ].map((list) => [...list, ...exceptions]);
}

/** `privateDirectories` are the sandbox's scratch space and stores, which are on the same volume as the grants. */
export function createNameRules(rules: FileRules, privateDirectories: readonly string[]): NameRules {
  const { plan, guardedRoots, references } = rules;
  const grantPaths = plan.grants.map(({ path }) => path);
  const writablePaths = plan.grants
    .filter(({ access, source }) => access === 'write' && source !== 'socket')
    .map(({ path }) => path);
  const writableRoots = [...writablePaths, ...privateDirectories];
  const hasWritableRoot = ({ roots }: NamePattern): boolean =>
    roots.some((root) => hasPathOverlap(root, writablePaths));
  const matchesAtAnyDepth = ({ roots, globs }: NamePattern): boolean =>
    globs[0] === '**' &&
    roots.every(
      (root) =>
        root === plan.workspace?.path || [...grantPaths, ...privateDirectories].some((path) => isWithin(path, root)),
    );

  /** False for an exception that covers a writable subtree, since any directory can be renamed into that subtree. */
  const isEnforceable = (pattern: NamePattern): boolean =>
    !pattern.isNegated ||
    !hasWritableRoot(pattern) ||
    !pattern.globs.includes('**', Number(matchesAtAnyDepth(pattern)));

  /** Extends each pattern that matches at any depth to all of `writableRoots`, between which a job can rename. */
  const createPatternLists = (sourcePatterns: readonly Pattern[]): PatternLists => {
    const patterns = sourcePatterns
      .filter(({ prefix }) => hasPathOverlap(prefix, grantPaths))
      .map(toNamePattern)
      .filter(isEnforceable);
    const anyDepthPatterns = patterns.filter(
      (pattern) =>
        matchesAtAnyDepth(pattern) && hasWritableRoot(pattern) && (!pattern.isNegated || pattern.globs.length <= 2),
    );
    const extendedLists = [...Map.groupBy(anyDepthPatterns, ({ roots }) => roots.join())].map(([root, group]) => {
      const roots = writableRoots.filter((path) => !isWithin(path, root));
      return roots.length > 0 ? group.map((pattern) => ({ ...pattern, roots })) : [];
    });
    return [patterns, ...extendedLists];
  };

  /** If a symlink such as `.vscode` matches a pattern's prefix, the remaining globs apply beneath its target. */
  const createAliasPatterns = (sourcePatterns: readonly Pattern[]): NamePattern[] =>
    references.flatMap(({ path, alias }) =>
      sourcePatterns.flatMap(({ components }) =>
        components.flatMap((glob, index) => {
          const [prefixGlob, globs] = [`/${components.slice(0, index + 1).join('/')}`, components.slice(index + 1)];
          const isPartialMatch =
            alias &&
            glob !== '**' &&
            globs.length > 0 &&
            minimatch(alias, prefixGlob, { ...GITIGNORE_OPTIONS, nocase: true });
          return isPartialMatch ? [{ roots: [path], globs }] : [];
        }),
      ),
    );
  const createReferencePatterns = (effect: 'hide' | 'protect', sourcePatterns: readonly Pattern[]): NamePattern[] => [
    ...references
      .filter(({ path }) => [false, true].some((isDirectory) => rules.getGuards(path, isDirectory)[effect]))
      .map(({ path }) => ({ roots: [path], globs: [] })),
    ...createAliasPatterns(sourcePatterns),
  ];

  const hide = [
    ...[plan.hide, plan.hideUncommitted].flatMap(({ patterns }) => createPatternLists(patterns)),
    ...(guardedRoots.length > 0 ? [parsePatterns(guardedRoots, [`**/*${RESERVED_SUFFIX}`])] : []),
  ];
  const isGitProtected = plan.policy.protectGit && writablePaths.length > 0;
  const protect = [
    ...createPatternLists(plan.protect.patterns.filter(({ prefix }) => hasPathOverlap(prefix, writablePaths))),
    ...(isGitProtected ? createGitLists(rules, writableRoots).map((list) => list.filter(isEnforceable)) : []),
  ];
  const hiddenReferences = createReferencePatterns('hide', [
    ...plan.hide.positivePatterns,
    ...plan.hideUncommitted.positivePatterns,
  ]);
  const protectedReferences = createReferencePatterns('protect', plan.protect.positivePatterns);

  const pins = [...hide.flat(), ...protect.flat(), ...hiddenReferences, ...protectedReferences].flatMap((pattern) => {
    const { roots, globs } = pattern;
    if (!roots.some((root) => hasPathOverlap(root, writableRoots))) return [];
    const directories = roots.flatMap((root) => [...getAncestors(root), ...(globs.length > 0 ? [root] : [])]);
    return [
      ...directories
        .filter((path) => writablePaths.some((grant) => isWithin(path, grant)))
        .map((path) => ({ roots: [path], globs: [] })),
      ...globs
        .slice(1)
        .map((_, index) => ({ roots, globs: globs.slice(0, index + 1) }))
        .slice(Number(matchesAtAnyDepth(pattern))),
    ];
  });
  const bareHeadFiles = parsePatterns(writableRoots, isGitProtected ? ['**/HEAD'] : []);
  const gitDirectories = [
    ...parsePatterns(writableRoots, ['!**/.git']),
    ...rules.gitLayout.sharedDirectories.map((path) => ({ roots: [path], globs: [], isNegated: true })),
  ];
  return { hide, protect, hiddenReferences, protectedReferences, pins, bareHeadFiles, gitDirectories };
}
