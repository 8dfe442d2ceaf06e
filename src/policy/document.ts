import { isMap, isNode, isScalar, isSeq, LineCounter } from 'yaml';
import type { z } from 'zod';
import { getErrorMessage, PrivateRefusal } from '../common/protocol/refusal.ts';
import { findUnpairedSurrogate } from '../common/protocol/unicode.ts';
import { validateInput } from '../common/protocol/validation.ts';
import { type ErrorFactory, parseYaml } from './yaml.ts';

export const MAX_DOCUMENT_BYTES = 2 ** 20;

export interface ParsedDocument<T> {
  readonly value: T;
  /** Returns the `file:line` of the value at the key path `path`. */
  readonly getOrigin: (path: readonly PropertyKey[]) => string;
}

function findNodeOffset(node: unknown, [key, ...childPath]: readonly PropertyKey[]): number | undefined {
  if (key === undefined) return undefined;
  const pairs = isMap(node) ? node.items : [];
  const pair = pairs.find((item) => isScalar(item.key) && String(item.key.value) === key);
  const listItem = isSeq(node) && typeof key === 'number' ? node.items[key] : undefined;
  const [locatedNode, child] = pair ? [pair.key, pair.value] : [listItem, listItem];
  return findNodeOffset(child, childPath) ?? (isNode(locatedNode) ? locatedNode.range?.[0] : undefined);
}

/**
 * Replaces a null value with an empty list or map where `schema` expects one. Omitting the key instead would turn an
 * empty allowlist into no restriction.
 */
function replaceNullCollections(schema: z.ZodType, content: unknown): void {
  const getProperty = (node: unknown, key: PropertyKey) => (node as Record<PropertyKey, unknown> | undefined)?.[key];
  for (const issue of schema.safeParse(content).error?.issues ?? []) {
    const [key, parentKeys] = [issue.path.at(-1), issue.path.slice(0, -1)];
    if (issue.code !== 'invalid_type' || typeof key !== 'string') continue;
    const parentNode = parentKeys.reduce(getProperty, content);
    if (getProperty(parentNode, key) !== null) continue;
    if (issue.expected === 'array') Object.assign(parentNode as object, { [key]: [] });
    if (issue.expected === 'object' || issue.expected === 'record') Object.assign(parentNode as object, { [key]: {} });
  }
}

/** Hints for type errors. YAML infers a value's type from its syntax, so each hint gives the correct syntax. */
const TYPE_ERROR_HINTS = [
  [/expected string, received (?:number|boolean)$/, '. Put it in quotes.'],
  [/expected string, received null$/, '. Write a value; "~" and "null" need quotes.'],
  [/expected boolean, received string$/, '. Write true or false, with no quotes.'],
  [/expected number, received string$/, '. Write only digits, with no quotes.'],
  [/expected array, received string$/, '. Write a list, as in [a, b].'],
] as const;

/**
 * Parses and validates YAML or JSON. Every error includes the file and the line. Values in the map at `verbatimPath`
 * keep their source text, so that the version 1.10 does not become the number 1.1.
 */
export function parseDocumentFile<T>(
  schema: z.ZodType<T>,
  file: string,
  rawText: string,
  verbatimPath?: readonly string[],
): ParsedDocument<T> {
  // YAML treats a lone CR as a line break but the parser does not, so a leading comment would extend over every rule.
  const text = rawText.replace(/\r\n?/g, '\n');
  const lineCounter = new LineCounter();
  const formatLocation = (offset: number): string => `${file}:${lineCounter.linePos(offset).line || 1}`;
  const createError: ErrorFactory = (offset, message, code = 'INVALID_POLICY') =>
    new PrivateRefusal(code, `${formatLocation(offset)}: ${message}`);
  const document = parseYaml(text, lineCounter, createError);

  const verbatimMap = verbatimPath && document.getIn(verbatimPath);
  for (const { value } of isMap(verbatimMap) ? verbatimMap.items : []) {
    if (isScalar(value) && value.value !== null && value.source !== undefined) value.value = value.source;
  }

  let content: unknown;
  try {
    content = document.toJS({ maxAliasCount: -1 }) ?? {};
  } catch (error) {
    throw createError(text.indexOf('<<'), `${getErrorMessage(error)}.`);
  }
  replaceNullCollections(schema, content);
  const getOffset = (path: readonly PropertyKey[]): number => findNodeOffset(document.contents, path) ?? 0;
  const surrogateIssue = findUnpairedSurrogate(content);
  if (surrogateIssue) throw createError(getOffset(surrogateIssue.path), surrogateIssue.message);
  const value = validateInput(schema, content, ({ path, message }) =>
    createError(getOffset(path), message + (TYPE_ERROR_HINTS.find(([pattern]) => pattern.test(message))?.[1] ?? '')),
  );
  return { value, getOrigin: (path) => formatLocation(getOffset(path)) };
}
