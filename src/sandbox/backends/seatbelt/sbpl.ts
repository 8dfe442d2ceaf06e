/** Generates SBPL, Seatbelt's profile language. A plan's paths and patterns are parameters, and never part of the text. */
import { z } from 'zod';
import { loadBaseline } from '../../../policy/baselines.ts';
import { splitIntoChunks } from './regex.ts';

const listSchema = z.array(z.string()).min(1);
/** A rule applies if any of its `filters` matches. Without `filters`, it applies to the whole operation. */
const baseRuleSchema = z.strictObject({ filters: listSchema.optional(), reason: z.string().regex(/^.+$/) });
const ruleSchema = z.union([baseRuleSchema.extend({ allow: listSchema }), baseRuleSchema.extend({ deny: listSchema })]);
const rulesSchema = z.array(ruleSchema);

export type Rule = z.output<typeof ruleSchema>;

export const FIXED_RULES = loadBaseline('seatbelt', z.strictObject({ opening: rulesSchema, closing: rulesSchema }));

/** Seatbelt's compiler fails on a rule whose paths exceed 64 KB in total, and a path has at most 1 KB. */
const MAX_FILTERS_PER_RULE = 50;

export const IS_DIRECTORY = '(vnode-type DIRECTORY)';
export const IS_REGULAR_FILE = '(vnode-type REGULAR-FILE)';

export const requireAll = (...filters: string[]): string => `(require-all ${filters.join(' ')})`;
/** `filters` must not be empty. */
export const requireAny = (filters: readonly string[]): string =>
  filters.length === 1 ? filters.join() : `(require-any ${filters.join(' ')})`;
export const requireNone = (filters: readonly string[]): string =>
  filters.map((filter) => `(require-not ${filter})`).join(' ');

function formatStatements(rule: Rule): string[] {
  const head = 'allow' in rule ? `allow ${rule.allow.join(' ')}` : `deny ${rule.deny.join(' ')}`;
  if (!rule.filters) return [`(${head})`];
  return splitIntoChunks(rule.filters, MAX_FILTERS_PER_RULE).map((chunk) => `(${[head, ...chunk].join('\n  ')})`);
}

export function formatProfile(profileRules: readonly Rule[]): string {
  const paragraphs = profileRules
    .filter(({ filters }) => filters?.length !== 0)
    .map((rule) => [`; ${rule.reason}`, ...formatStatements(rule)].join('\n'));
  return `${['(version 1)', ...paragraphs].join('\n\n')}\n`;
}

/** Collects a profile's parameters. Each method returns the filters that refer to the values that it adds. */
export class Parameters {
  readonly #namesByPrefix = new Map<string, Map<string, string>>();

  get values(): Record<string, string> {
    const entries = [...this.#namesByPrefix.values()].flatMap((namesByValue) => [...namesByValue]);
    return Object.fromEntries(entries.map(([value, name]) => [name, value]));
  }

  addSubpaths(prefix: string, paths: readonly string[]): string[] {
    return this.#addValues('subpath', prefix, paths);
  }

  addLiterals(prefix: string, paths: readonly string[]): string[] {
    return this.#addValues('literal', prefix, paths);
  }

  addRegexes(regexes: readonly string[]): string[] {
    return this.#addValues('regex', 'REGEX', regexes);
  }

  #addValues(filter: string, prefix: string, values: readonly string[]): string[] {
    const namesByValue = this.#namesByPrefix.getOrInsert(prefix, new Map());
    return [...new Set(values)].map(
      (value) => `(${filter} (param "${namesByValue.getOrInsert(value, `${prefix}_${namesByValue.size}`)}"))`,
    );
  }
}

/** Returns the filter for a baseline `path`, in which `*` matches within a component. Does not escape `path`. */
export const createBaselineFilter = (path: string): string =>
  path.includes('*')
    ? `(regex #"^${path.replaceAll('.', '\\.').replaceAll('*', '[^/]*')}(/|$)")`
    : `(subpath "${path}")`;
