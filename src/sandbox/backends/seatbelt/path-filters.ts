/** Pure: compiles a list of patterns, in which the last match takes precedence, to Seatbelt filters. */
import { unescape } from 'minimatch';
import { createCopyRegexes, createNameRegex, createPathRegexes, getLiteralGlobs, type NamePattern } from './regex.ts';
import { IS_DIRECTORY, IS_REGULAR_FILE, type Parameters, requireAll, requireAny, requireNone } from './sbpl.ts';

/** Returns true if the globs prove that `outer` matches every path that `inner` matches. */
function isSupersetPattern(outer: NamePattern, inner: NamePattern): boolean {
  const isSupersetGlob = (outerGlob: string, innerGlob: string): boolean =>
    outerGlob === innerGlob ||
    outerGlob === '*' ||
    (!/[*?[]/.test(innerGlob) &&
      new RegExp(`^${createNameRegex(outerGlob, outer.isNegated)}$`).test(unescape(innerGlob)));
  const isSuperset = (outerGlobs: readonly string[], innerGlobs: readonly string[]): boolean => {
    const [[outerGlob, ...outerTail], [innerGlob, ...innerTail]] = [outerGlobs, innerGlobs];
    if (outerGlob === undefined || innerGlob === undefined) return outerGlob === innerGlob;
    if (outerGlob === '**')
      return outerTail.length === 0 || isSuperset(outerTail, innerGlobs) || isSuperset(outerGlobs, innerTail);
    return innerGlob !== '**' && isSupersetGlob(outerGlob, innerGlob) && isSuperset(outerTail, innerTail);
  };
  const expandRoots = ({ roots, globs }: NamePattern): string[][] =>
    roots.map((root) => [...getLiteralGlobs(root), ...globs]);
  return expandRoots(inner).every((innerGlobs) => expandRoots(outer).some((globs) => isSuperset(globs, innerGlobs)));
}

/** Returns a pattern for the paths along which the argument matches twice, which is possible only if it has `**`. */
function createRepeatedPattern({ roots, globs }: NamePattern): NamePattern[] {
  const endIndex = globs.findLastIndex((glob) => glob !== '*');
  if (!globs.includes('**')) return [];
  return [{ roots, globs: [...globs.slice(0, endIndex + 1), '**', ...globs.slice(endIndex)] }];
}

/**
 * `entries` match the guarded paths themselves. `descendants` match the paths beneath a guarded directory. A regex
 * cannot refer to the ancestor that another regex matched, so an exception applies to a directory's descendants only if
 * it is a subset of the guarding pattern, and that pattern matches no second ancestor.
 */
export function compilePatternList(
  patterns: readonly NamePattern[],
  parameters: Parameters,
): { entries: string[]; descendants: string[] } {
  const createFilters = (group: readonly NamePattern[], suffix: '$' | '/'): string[] =>
    parameters.addRegexes(createPathRegexes(group, suffix));
  const createEntryFilters = (group: readonly NamePattern[]): string[] => {
    const directoryPatterns = group.filter(({ matchesOnlyDirectories }) => matchesOnlyDirectories);
    const anyTypePatterns = group.filter(({ matchesOnlyDirectories }) => !matchesOnlyDirectories);
    const directoryFilters = createFilters(directoryPatterns, '$').map((filter) => requireAll(filter, IS_DIRECTORY));
    return [...createFilters(anyTypePatterns, '$'), ...directoryFilters];
  };
  const subtractFilters = (filters: string[], exceptions: string[]): string[] =>
    exceptions.length > 0 ? [requireAll(requireAny(filters), requireNone(exceptions))] : filters;
  const groupPatterns = (entries: typeof guardingPatterns): Record<'group' | 'exceptions', NamePattern[]>[] => {
    const groups = Map.groupBy(entries, ({ exceptions }) => exceptions.map((entry) => patterns.indexOf(entry)).join());
    return [...groups.values()].map((groupEntries) => ({
      group: groupEntries.map(({ pattern }) => pattern),
      exceptions: groupEntries[0]?.exceptions ?? [],
    }));
  };

  const guardingPatterns = patterns.flatMap((pattern, index) =>
    pattern.isNegated ? [] : [{ pattern, exceptions: patterns.slice(index + 1).filter(({ isNegated }) => isNegated) }],
  );
  const guardingDirectories = guardingPatterns
    .filter(({ pattern, exceptions }) => !exceptions.some((exception) => isSupersetPattern(exception, pattern)))
    .map(({ pattern, exceptions }) => ({
      pattern,
      exceptions: exceptions.filter((exception) => isSupersetPattern(pattern, exception)),
    }));
  return {
    entries: groupPatterns(guardingPatterns).flatMap(({ group, exceptions }) =>
      subtractFilters(createEntryFilters(group), createEntryFilters(exceptions)),
    ),
    descendants: groupPatterns(guardingDirectories).flatMap(({ group, exceptions }) => [
      ...subtractFilters(createFilters(group, '/'), createFilters(exceptions, '/')),
      ...createFilters(exceptions.length > 0 ? group.flatMap(createRepeatedPattern) : [], '/'),
    ]),
  };
}

/** Returns filters for editors' copies of the files that `patterns` hide. An exception must match the copy's own name. */
export function compileCopyFilters(patterns: readonly NamePattern[], parameters: Parameters): string[] {
  const filePatterns = patterns.filter(({ matchesOnlyDirectories }) => !matchesOnlyDirectories);
  const filters = parameters.addRegexes(createCopyRegexes(filePatterns.filter(({ isNegated }) => !isNegated)));
  if (filters.length === 0) return [];
  const exceptions = parameters.addRegexes(
    createPathRegexes(
      filePatterns.filter(({ isNegated }) => isNegated),
      '$',
    ),
  );
  return [
    requireAll(requireAny(filters), IS_REGULAR_FILE, ...(exceptions.length > 0 ? [requireNone(exceptions)] : [])),
  ];
}
