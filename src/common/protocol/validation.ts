import { distance } from 'fastest-levenshtein';
import { z } from 'zod';

export interface Problem {
  /** The key path of the invalid value. */
  readonly path: readonly PropertyKey[];
  readonly message: string;
}

export const formatKeyPath = (path: readonly PropertyKey[]): string =>
  path.map((key, index) => (typeof key === 'number' ? `[${key}]` : `${index ? '.' : ''}${String(key)}`)).join('');

/** Quotes untrusted `text`, truncated to 200 characters and with control characters escaped. */
export const quoteText = (text: string): string => JSON.stringify(text.length > 200 ? `${text.slice(0, 200)}…` : text);

/** Returns ` Did you mean "write"?`, or lists all of `validNames` if none is similar to `input`. */
export function formatSuggestion(input: string, validNames: readonly string[]): string {
  const lowerInput = input.slice(0, 100).toLowerCase();
  const getDistance = (key: string): number =>
    Math.min(
      distance(lowerInput, key.toLowerCase()),
      lowerInput.length > 2 && key.toLowerCase().includes(lowerInput) ? 2 : Infinity,
    );
  const [nearestName] = validNames.toSorted((a, b) => getDistance(a) - getDistance(b));
  if (nearestName === undefined) return '';
  return getDistance(nearestName) <= Math.max(2, nearestName.length / 2)
    ? ` Did you mean "${nearestName}"?`
    : ` Expected one of: ${validNames.join(', ')}.`;
}

function describeIssue(issue: z.core.$ZodRawIssue): string | undefined {
  if (issue.code !== 'unrecognized_keys' || !(issue.inst instanceof z.ZodObject)) return undefined;
  return formatSuggestion(issue.keys[0] ?? '', Object.keys(issue.inst.shape)) || ' No keys are allowed.';
}

/** Validates `input`, or throws the error that `createError` returns for the first problem. */
export function validateInput<T>(schema: z.ZodType<T>, input: unknown, createError: (problem: Problem) => Error): T {
  const result = schema.safeParse(input, { error: describeIssue });
  if (result.success) return result.data;
  const { issues } = result.error;
  // A misspelled key is often the cause of the other issues.
  const issue = issues.find(({ code }) => code === 'unrecognized_keys') ?? issues[0];
  if (issue?.code === 'unrecognized_keys') {
    const path = [...issue.path, issue.keys[0] ?? ''];
    throw createError({ path, message: `unknown key ${quoteText(formatKeyPath(path))}.${issue.message}` });
  }
  const path = issue?.path ?? [];
  const cause = (issue?.code === 'invalid_key' ? issue.issues[0] : issue)?.message.replace(/^Invalid \w+: /, '') ?? '';
  throw createError({ path, message: path.length > 0 ? `${quoteText(formatKeyPath(path))}: ${cause}` : cause });
}
