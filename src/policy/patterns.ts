/** Compiles `hide` and `protect` patterns, which use .gitignore syntax, to match absolute paths. */
import { join } from 'node:path';
import { LRUCache } from 'lru-cache';
import { escape, Minimatch, type ParseReturnFiltered } from 'minimatch';
import { PrivateRefusal } from '../common/protocol/refusal.ts';
import type { FsDependencyTracker } from '../os/fs-dependency-tracker.ts';
import { getAncestors, isWithin } from '../os/paths.ts';
import type { Rule } from './policy.ts';

export const GITIGNORE_OPTIONS = {
  dot: true,
  nobrace: true,
  noext: true,
  nonegate: true,
  nocomment: true,
  platform: 'linux',
} as const;

/** One escape, bracket expression, run of asterisks or character of a glob. */
export const GLOB_TOKEN_REGEX = /\\.|\[[!^]?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|\*+|./gsu;

const MAX_COMPILED_PATTERNS = 10_000;

/** Every plan repeats most of the same globs, and compiling one is slow. */
const compiledGlobs = new LRUCache<string, ParseReturnFiltered>({
  max: MAX_COMPILED_PATTERNS,
  memoMethod: (glob) => new Minimatch(glob, GITIGNORE_OPTIONS).set[0]?.[0] ?? glob,
});

/** Compiles the glob of one path component. Returns a string if only that name matches. */
export const compileGlob = (glob: string): ParseReturnFiltered =>
  /[*?[\\]/.test(glob) ? compiledGlobs.memo(glob) : glob;

export interface Pattern {
  readonly rule: Rule;
  readonly isNegated: boolean;
  readonly matchesOnlyDirectories: boolean;
  /** The glob of each component of an absolute path. */
  readonly components: readonly string[];
  /** The part before the first wildcard. */
  readonly prefix: string;
  /** True if the pattern has no wildcard. `prefix` is then the full path. */
  readonly isLiteral: boolean;
}

export interface PatternBases {
  readonly home: string;
  /** The base directories of a relative pattern. */
  readonly roots: readonly string[];
  /** The checkout of which the workspace, the only root, is a subdirectory. */
  readonly checkout?: string | undefined;
  readonly alternateCheckouts?: readonly string[];
  /** Returns true if a single-component pattern such as `/data` also matches the host's /data. */
  readonly matchesHostPath: (path: string) => boolean;
}

function splitPatternBase(text: string, context: PatternBases): { bases: readonly string[]; remainder: string } {
  const { home, roots, matchesHostPath } = context;
  const [, variable, remainder = ''] = /^(~|\$WORKSPACE)(?:\/(.*))?$/s.exec(text) ?? [];
  if (variable) return { bases: variable === '~' ? [home] : roots, remainder };
  if (!text.startsWith('/')) return { bases: roots, remainder: text.includes('/') ? text : `**/${text}` };
  // A leading slash means the workspace in .gitignore, but may be intended as the host's root, so both are bases.
  const isHostPath = text.lastIndexOf('/') > 0 || matchesHostPath(text);
  return { bases: isHostPath ? [...roots, '/'] : roots, remainder: text.slice(1) };
}

/** Whether `rule`, which is relative to the workspace, also applies from the root of its checkout. */
function appliesToCheckout(rule: Rule, relativePattern: string, workspacePath?: string): boolean {
  if (/^!?(?:~|\$WORKSPACE)(?:\/|$)/.test(rule.value)) return false;
  // An exception for one of the workspace's paths must not expose the checkout's.
  if (rule.value.startsWith('!') && !/^(?:\*\*|\.git)\//.test(relativePattern)) return false;
  return workspacePath === undefined || !matchesWorkspace(relativePattern, workspacePath);
}

/** `workspacePath` is relative to the checkout, with a leading slash. */
function matchesWorkspace(relativePattern: string, workspacePath: string): boolean {
  const glob = new Minimatch(join('/', relativePattern), GITIGNORE_OPTIONS);
  return [workspacePath, ...getAncestors(workspacePath)].some((path) => glob.match(path));
}

/** Whether one of `rules` would cover the whole of `workspace` if it applied from the root of `checkout`. */
export const coversWorkspace = (rules: readonly Rule[], checkout: string, workspace: string): boolean =>
  rules.some(({ value }) => {
    const text = value.replace(/(?<=.)\/+$/, '');
    const relativePattern = text.includes('/') ? text : `**/${text}`;
    return !text.startsWith('!') && matchesWorkspace(relativePattern, workspace.slice(checkout.length));
  });

function compilePattern(rule: Rule, text: string, context: PatternBases, tracker: FsDependencyTracker): Pattern[] {
  const isNegated = rule.value.startsWith('!');
  const patternText = text.slice(Number(isNegated));
  const { bases, remainder } = splitPatternBase(patternText.replace(/(?<=.)\/+$/, ''), context);
  // `directory/*` is equivalent to `directory/**`, because a rule on a directory applies to its descendants.
  const relativePattern = isNegated ? remainder : remainder.replace(/(^|\/)\*\*$/, '$1*');

  const {
    checkout,
    roots: [workspace = ''],
  } = context;
  const hasCheckoutBase = checkout && appliesToCheckout(rule, relativePattern, workspace.slice(checkout.length));

  const alternateBases = (context.alternateCheckouts ?? []).filter(() => appliesToCheckout(rule, relativePattern));

  return [...alternateBases, ...(hasCheckoutBase ? [checkout] : []), ...bases].flatMap((base) => {
    const globs = join(escape(base), relativePattern)
      .split('/')
      .filter((glob, index, allGlobs) => glob !== '**' || allGlobs[index - 1] !== '**');
    const matchers = globs.map(compileGlob);
    const wildcardIndex = matchers.findIndex((matcher) => typeof matcher !== 'string');
    const isLiteral = wildcardIndex === -1;
    const prefixNames = (isLiteral ? matchers : matchers.slice(0, wildcardIndex)) as string[];
    const prefix = prefixNames.join('/') || '/';
    const components = globs.slice(1);
    const matchesOnlyDirectories = patternText.endsWith('/');
    const pattern: Pattern = { rule, isNegated, matchesOnlyDirectories, components, prefix, isLiteral };
    // Paths are matched with symlinks resolved, so a prefix that contains a symlink needs a second, resolved pattern.
    const realPrefix = isLiteral ? prefix : tracker.resolvePath(prefix).path;
    // A job could have created the symlink to redirect a negated pattern to a hidden file.
    if (
      realPrefix === prefix ||
      (isNegated && [...context.roots, checkout ?? []].flat().some((root) => isWithin(prefix, root)))
    )
      return [pattern];
    const realNames = realPrefix.split('/').filter(Boolean);
    const realComponents = [...realNames.map((name) => escape(name)), ...components.slice(wildcardIndex - 1)];
    return [pattern, { ...pattern, prefix: realPrefix, components: realComponents }];
  });
}

/** Returns `text` with its NFC and NFD forms, which display identically. */
const getUnicodeForms = (text: string): string[] => [...new Set([text, text.normalize('NFC'), text.normalize('NFD')])];

export class PatternList {
  readonly patterns: readonly Pattern[];
  /** The patterns that are not negated. */
  readonly positivePatterns: readonly Pattern[];

  constructor(rules: readonly Rule[], context: PatternBases, tracker: FsDependencyTracker) {
    let patternCount = 0;
    this.patterns = rules.flatMap((rule) => {
      const patterns = getUnicodeForms(rule.value).flatMap((text) => compilePattern(rule, text, context, tracker));
      if ((patternCount += patterns.length) <= MAX_COMPILED_PATTERNS) return patterns;
      const reason = `without a workspace each pattern applies to each grant, which exceeds the limit of ${MAX_COMPILED_PATTERNS} patterns`;
      throw new PrivateRefusal('TOO_LARGE', `${rule.origin}: ${reason}. Use absolute patterns, or fewer grants.`);
    });
    this.positivePatterns = this.patterns.filter(({ isNegated }) => !isNegated);
  }
}
