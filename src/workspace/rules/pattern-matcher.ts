/**
 * Matches a plan's patterns one path component at a time. A directory's state contains the patterns that can still
 * match beneath it, which determine the broker's triggers and whether a rename changes any file's rules.
 */
import { LRUCache } from 'lru-cache';
import { GLOBSTAR } from 'minimatch';
import { compileGlob, type Pattern } from '../../policy/patterns.ts';
import type { Plan } from '../../policy/plan.ts';
import { formatRule } from '../../policy/policy.ts';
import { type Guards, mergeGuards } from './guard.ts';
import { createTrigger, type Trigger } from './triggers.ts';

const LIST_NAMES = ['hide', 'hideUncommitted', 'protect'] as const;
type ListName = (typeof LIST_NAMES)[number];

/** One component of a pattern. A later pattern's segments have higher ids. */
interface Segment {
  readonly id: number;
  readonly list: ListName;
  readonly pattern: Pattern;
  readonly glob: string;
  /** Undefined for `**`. */
  readonly matches: ((name: string) => boolean) | undefined;
  /** The only name that matches, if `glob` has no wildcard. */
  readonly literal?: string;
  readonly next: Segment | undefined;
}

export interface MatchState {
  readonly guards: Guards;
  /** An exception in `hide` or `hideUncommitted` matches the path. */
  readonly isHideException: boolean;
  /** An exception in `protect` names the path or a directory above it, as opposed to matching it by a wildcard. */
  readonly isNamedProtectException: boolean;
  readonly segments: readonly Segment[];
}

/** A trailing `**` matches every path beneath, and only an exception has one. */
const isUniversalException = ({ matches, next, pattern }: Segment): boolean =>
  !matches && !next && pattern.isNegated && !pattern.matchesOnlyDirectories;

function createGuards({ list, pattern: { rule } }: Segment, path: string): Guards {
  const source = { rule: formatRule(rule), path };
  if (list === 'protect') return { protect: { ...source, mode: rule.quarantinesWrites ? 'quarantine' : 'refuse' } };
  return { hide: { ...source, mode: list === 'hide' ? 'always' : 'uncommitted' } };
}

/** Returns a predicate for names that match none of `segments` and leave them all active, which is the common case. */
function createNeutralNameTest(segments: readonly Segment[]): (name: string) => boolean {
  const nextSegments = segments.map(({ matches, next }) => (matches ? undefined : next));
  const names = new Set<string>();
  const globTests: ((name: string) => boolean)[] = [];
  for (const next of nextSegments) {
    if (!next?.matches) return () => false;
    if (next.literal === undefined) globTests.push(next.matches);
    else names.add(next.literal);
  }
  return (name) => !names.has(name) && !globTests.some((matches) => matches(name));
}

export class PatternMatcher {
  readonly #root: MatchState;
  readonly #foldCase: (text: string) => string;
  readonly #directoryStates = new LRUCache<string, MatchState>({ max: 4096 });
  readonly #neutralNameTests = new WeakMap<readonly Segment[], (name: string) => boolean>();

  constructor(plan: Pick<Plan, ListName>, foldCase: (text: string) => string) {
    let segmentCount = 0;
    const createNameTest = (glob: string): Pick<Segment, 'matches' | 'literal'> => {
      const part = compileGlob(glob);
      if (typeof part === 'string') return { matches: (name) => name === part, literal: part };
      return { matches: part === GLOBSTAR ? undefined : (name) => part.test(name) };
    };
    const segments = LIST_NAMES.flatMap((list) =>
      plan[list].patterns.flatMap(
        (pattern) =>
          pattern.components.reduceRight<Segment | undefined>(
            (next, glob) => ({ id: segmentCount++, list, pattern, glob, ...createNameTest(foldCase(glob)), next }),
            undefined,
          ) ?? [],
      ),
    );
    this.#foldCase = foldCase;
    this.#root = { guards: {}, isHideException: false, isNamedProtectException: false, segments };
  }

  /** `path` is absolute and normalised. */
  match(path: string, isDirectory: boolean): MatchState {
    if (path === '/') return this.#root;
    const cachedState = isDirectory ? this.#directoryStates.get(path) : undefined;
    if (cachedState) return cachedState;
    const slashIndex = path.lastIndexOf('/');
    const parentState = this.match(path.slice(0, slashIndex) || '/', true);
    const name = this.#foldCase(path.slice(slashIndex + 1));
    if (this.#neutralNameTests.getOrInsertComputed(parentState.segments, createNeutralNameTest)(name)) {
      const state = parentState.isHideException ? { ...parentState, isHideException: false } : parentState;
      if (isDirectory) this.#directoryStates.set(path, state);
      return state;
    }

    const lastMatches = new Map<ListName, Segment>();
    const activeSegments = new Set<Segment>();
    for (const segment of parentState.segments) {
      if (!segment.matches) activeSegments.add(segment);
      const candidate = segment.matches ? segment : (segment.next ?? segment);
      if (candidate.matches?.(name) === false) continue;
      if (candidate.next) activeSegments.add(candidate.next);
      else if (isDirectory || !candidate.pattern.matchesOnlyDirectories) {
        if (candidate.id > (lastMatches.get(candidate.list)?.id ?? -1)) lastMatches.set(candidate.list, candidate);
      }
    }

    const overrides = [...activeSegments].filter(isUniversalException);
    const matchedSegments = [...lastMatches.values()];
    const exception = lastMatches.get('protect')?.pattern;
    const state = {
      guards: matchedSegments
        .filter(({ pattern }) => !pattern.isNegated)
        .reduce((guards, segment) => mergeGuards(guards, createGuards(segment, path)), parentState.guards),
      isHideException: matchedSegments.some(({ list, pattern }) => list !== 'protect' && pattern.isNegated),
      isNamedProtectException:
        parentState.isNamedProtectException ||
        (exception?.isNegated === true && (exception.isLiteral || /(?:^!|\/)\.git(?:\/|$)/.test(exception.rule.value))),
      segments: [...activeSegments].filter(
        ({ id, list }) => !overrides.some((segment) => segment.list === list && segment.id > id),
      ),
    };
    if (isDirectory) this.#directoryStates.set(path, state);
    return state;
  }
}

/** Returns triggers for the names beneath a directory that match the next component of any pattern. */
export function getPatternTriggers({ segments }: MatchState): Trigger[] {
  return segments.flatMap((segment) => {
    const candidate = segment.matches ? segment : segment.next;
    if (!candidate || (candidate.pattern.isNegated && !candidate.next)) return [];
    // A nested node_modules, for example, activates only a `**` that is active already.
    if (candidate.next && !candidate.next.matches && segments.includes(candidate.next)) return [];
    return createTrigger(candidate.glob, candidate.next || candidate.list === 'protect' ? 'write' : 'any');
  });
}

/** Whether a `hide` or `hideUncommitted` pattern can match beneath the directory. */
export const hasHidePatterns = ({ segments }: MatchState): boolean =>
  segments.some(({ list, pattern }) => list !== 'protect' && !pattern.isNegated);

/** Whether an exception covers every file beneath the directory, as for node_modules. */
export const exemptsAllFiles = ({ segments }: MatchState): boolean =>
  segments.some((segment) => segment.list === 'hideUncommitted' && isUniversalException(segment));

/** Returns the guards of a `protect` pattern whose leading components match `path`, such as `.vscode`. */
export function findPartialProtectGuards({ segments }: MatchState, path: string): Guards | undefined {
  const segment = segments.find(({ list, pattern, matches }) => list === 'protect' && !pattern.isNegated && matches);
  return segment && createGuards(segment, path);
}

/** Two directories with the same signature give the same guards to the same relative paths. */
export const getSignature = ({ guards: { hide, protect }, segments, isNamedProtectException }: MatchState): string =>
  [hide?.mode, protect?.mode, isNamedProtectException, ...segments.map(({ id }) => id).sort()].join();
