/** Parses YAML in bounded time and memory, and rejects valid syntax that is almost certainly a mistake. */
import type { CST, Document, LineCounter, Scalar } from 'yaml';
import { Composer, isAlias, isCollection, isNode, isPair, isScalar, Lexer, Parser } from 'yaml';
import type { Refusal, RefusalCode } from '../common/protocol/refusal.ts';
import { findInvisibleCharacter } from '../common/protocol/unicode.ts';
import { quoteText } from '../common/protocol/validation.ts';

export type ErrorFactory = (offset: number, message: string, code?: RefusalCode) => Refusal;

const MAX_VALUES = 50_000;
/** A list item has six lexemes: indentation, dash, space, scalar marker, text and line break. */
const MAX_LEXEMES = 6 * MAX_VALUES;
const MAX_DEPTH = 64;
const MAX_ALIASES = 1000;
const TOO_MANY_VALUES_MESSAGE = `a file may contain at most ${MAX_VALUES} values after alias expansion.`;

/** The parser reports an unquoted pattern as a tag or alias error, so those errors get this hint. */
const QUOTING_HINT = ' A value that starts with "!" or "*" must be in quotes.';

/** Artifacts of text pasted from a web page or a chat, for which the parser's errors are misleading. */
const PASTE_ARTIFACTS = [
  [/^```/m, 'remove the Markdown fence.'],
  [/^[ \t]*\/[/*]/m, 'a comment starts with "#".'],
  [/\u00a0/, 'this line contains a no-break space. Replace it with an ASCII space.'],
] as const;

/** Each of these typos produces an entry that matches no path, so the rule would have no effect. */
const ENTRY_TYPOS = [
  [/\n/, 'continues on the next line. Check the commas and the indentation'],
  [/, /, 'is one entry. Write each on its own line'],
  [/# /, 'includes the comment. Put a space before "#"'],
  [/^[\u2018\u2019\u201c\u201d\u201e\u00ab]/, 'includes its curly quotes. Use ASCII quotes'],
] as const;

function* tokenizeYaml(text: string, lineCounter: LineCounter, createError: ErrorFactory): Generator<CST.Token> {
  const parser = new Parser(lineCounter.addNewLine);
  let lexemeCount = 0;
  lineCounter.addNewLine(0);
  for (const lexeme of new Lexer().lex(text)) {
    yield* parser.next(lexeme);
    if (++lexemeCount > MAX_LEXEMES) throw createError(parser.offset, TOO_MANY_VALUES_MESSAGE, 'TOO_LARGE');
    if (parser.stack.length > MAX_DEPTH + 2)
      throw createError(parser.offset, `a file may be nested at most ${MAX_DEPTH} levels deep.`, 'TOO_LARGE');
  }
  yield* parser.end();
}

function checkListEntry({ type, range }: Scalar, text: string, createError: ErrorFactory): void {
  if (type !== 'PLAIN' || !range) return;
  const source = text.slice(range[0], range[1]);
  const [, hint] = ENTRY_TYPOS.find(([pattern]) => pattern.test(source)) ?? [];
  if (hint) throw createError(range[0], `${quoteText(source)} ${hint}, or put it in quotes if that is intended.`);
}

/** The values of these keys are prose or source code, so invisible characters are allowed in them. */
const FREE_TEXT_KEYS = new Set(['description', 'code']);
/** A size or a duration, in which any Unicode space may precede the unit. */
const QUANTITY_PATTERN = /^["']?[\d.]+\p{Zs}[a-z]+["']?$/iu;

/** Throws if the source text of `node` has an invisible character. An escape in double quotes is allowed. */
function checkInvisibleCharacters(node: Scalar, text: string, createError: ErrorFactory, isMapValue: boolean): void {
  const { range, type } = node;
  if (!range) return;
  const source = text.slice(range[0], range[1]);
  const codePoint = findInvisibleCharacter(source);
  if (!codePoint || (isMapValue && QUANTITY_PATTERN.test(source))) return;
  const hex = codePoint.slice(2);
  const escapeSequence = hex.length > 4 ? `\\U${hex.padStart(8, '0')}` : `\\u${hex}`;
  const kind = hex === '00A0' ? 'a no-break space' : 'an invisible character';
  const subject = type === 'PLAIN' ? quoteText(source) : 'this value';
  const hint = `Retype it, or write ${escapeSequence} in double quotes.`;
  throw createError(range[0], `${subject} contains ${kind} (${codePoint}). ${hint}`);
}

/** Rejects duplicate keys and an excessive expanded size. The library's key check takes quadratic time. */
function checkNodes(root: unknown, text: string, createError: ErrorFactory): void {
  /** The value count of each anchored node. Infinity while inside the node, so that a recursive alias is rejected. */
  const anchorValueCounts = new Map<string, number>();
  let [valueCount, aliasCount] = [0, 0];

  const checkNode = (node: unknown, parentKey?: string): void => {
    if (!isNode(node)) return;
    const [offset = 0] = node.range ?? [];
    const initialValueCount = valueCount;
    if (isScalar(node) && !FREE_TEXT_KEYS.has(parentKey ?? ''))
      checkInvisibleCharacters(node, text, createError, parentKey !== undefined);
    if (isAlias(node)) {
      const expandedCount = anchorValueCounts.get(node.source);
      if (!expandedCount) throw createError(offset, `no anchor is named ${quoteText(node.source)}.${QUOTING_HINT}`);
      if (++aliasCount > MAX_ALIASES)
        throw createError(offset, `a file may contain at most ${MAX_ALIASES} aliases.`, 'TOO_LARGE');
      valueCount += expandedCount;
    } else valueCount++;
    if (valueCount > MAX_VALUES) throw createError(offset, TOO_MANY_VALUES_MESSAGE, 'TOO_LARGE');
    if (node.anchor) anchorValueCounts.set(node.anchor, Infinity);
    const keys = new Set<string>();
    for (const item of isCollection(node) ? node.items : []) {
      if (isScalar(item)) checkListEntry(item, text, createError);
      if (isPair(item)) {
        const { key } = item;
        if (!isScalar(key)) throw createError(offset, 'a key must be a scalar. Quote a value with brackets or braces.');
        const name = String(key.value);
        if (keys.has(name)) throw createError(key.range?.[0] ?? offset, `the key ${quoteText(name)} is not unique.`);
        keys.add(name);
        checkNode(key);
        checkNode(item.value, name);
      } else checkNode(item);
    }
    if (node.anchor) anchorValueCounts.set(node.anchor, valueCount - initialValueCount);
  };
  checkNode(root);
}

export function parseYaml(text: string, lineCounter: LineCounter, createError: ErrorFactory): Document.Parsed {
  const composer = new Composer({ merge: true, uniqueKeys: false, logLevel: 'error' });
  const [document, secondDocument] = composer.compose(tokenizeYaml(text, lineCounter, createError), true, text.length);
  const offset = text.search(/[\0\ufffd]/);
  if (!document || offset !== -1) throw createError(offset, 'the file is not UTF-8 text. Save the file as UTF-8.');
  const [error] = [...document.errors, ...document.warnings];
  for (const [pattern, hint] of error ? PASTE_ARTIFACTS : []) {
    if (pattern.test(text)) throw createError(text.search(pattern), hint);
  }
  if (error) throw createError(error.pos[0], `${error.message}.${/TAG|ALIAS/.test(error.code) ? QUOTING_HINT : ''}`);
  if (secondDocument) throw createError(secondDocument.range[0], 'the file contains more than one document.');
  checkNodes(document.contents, text, createError);
  return document;
}
