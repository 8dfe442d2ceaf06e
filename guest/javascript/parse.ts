import { createRequire } from 'node:module';
import { join } from 'node:path';
import { type AnyNode, parse, type Program, type Token, tokenizer, tokTypes } from 'acorn';
import type * as TypeScript from './typescript.ts';

export interface ParsedCode {
  /** Plain JavaScript with the same line numbers as the input. */
  text: string;
  program: Program;
  isTypeScript: boolean;
}

/** The error type that both acorn and sucrase throw. */
export interface ParseError extends Error {
  loc?: { line: number; column: number };
  /** The code is valid TypeScript, but uses a construct that cannot be compiled. */
  isUnsupported?: boolean;
}

export const PARSER_OPTIONS = {
  ecmaVersion: 'latest',
  allowAwaitOutsideFunction: true,
  allowReturnOutsideFunction: true,
  allowImportExportEverywhere: true,
} as const;

const isNode = (value: unknown): value is AnyNode => typeof (value as Partial<AnyNode> | null)?.type === 'string';

/** Visits parents first. A visitor that returns false skips the node's children. */
export function walkTree(root: AnyNode, visitNode: (node: AnyNode, parent: AnyNode) => boolean | undefined): void {
  // Iterative, because a long chain of operators or calls would overflow the call stack.
  const stack: [AnyNode, AnyNode][] = [[root, root]];
  for (let entry = stack.pop(); entry; entry = stack.pop()) {
    const [node, parent] = entry;
    if (visitNode(node, parent) === false) continue;
    for (const child of Object.values(node).flat().reverse()) if (isNode(child)) stack.push([child, node]);
  }
}

/** Returns the result of the first parser that succeeds, or throws the error with the highest line number. */
function tryParsers(...parsers: (() => ParsedCode | undefined)[]): ParsedCode {
  const errors: ParseError[] = [];
  for (const parser of parsers) {
    try {
      const parsedCode = parser();
      if (parsedCode) return parsedCode;
    } catch (error) {
      if ((error as ParseError).isUnsupported) throw error;
      errors.push(error as ParseError);
    }
  }
  const getLineNumber = (error: ParseError): number => error.loc?.line ?? 0;
  throw errors.reduce((lastError, error) => (getLineNumber(error) > getLineNumber(lastError) ? error : lastError));
}

/** Tries both source types: only a script allows sloppy mode, and only a module allows top-level `using`. */
const parseJavaScript = (text: string, isTypeScript: boolean): ParsedCode =>
  tryParsers(
    () => ({ text, isTypeScript, program: parse(text, PARSER_OPTIONS) }),
    () => ({ text, isTypeScript, program: parse(text, { ...PARSER_OPTIONS, sourceType: 'module' }) }),
  );

function parseTypeScript(code: string, isRepl: boolean): ParsedCode {
  const requireBundle = createRequire(join(import.meta.dirname, 'guest'));
  return parseJavaScript((requireBundle('./typescript.cjs') as typeof TypeScript).stripTypes(code, isRepl), true);
}

/** Parenthesizes a trailing `{…}` in statement position, so that it parses as an object literal. */
function parenthesizeFinalObject(code: string): string | undefined {
  const openBraces: { brace: Token; previousToken: Token | undefined }[] = [];
  let finalBlock: { brace: Token; previousToken: Token | undefined; end: number } | undefined;
  let previousToken: Token | undefined;
  for (const token of tokenizer(code, PARSER_OPTIONS)) {
    if (token.type !== tokTypes.semi) finalBlock = undefined;
    if (token.type === tokTypes.braceL || token.type === tokTypes.dollarBraceL)
      openBraces.push({ brace: token, previousToken });
    const openBrace = token.type === tokTypes.braceR && openBraces.pop();
    if (openBrace) finalBlock = { ...openBrace, end: token.end };
    previousToken = token;
  }
  if (!finalBlock) return undefined;
  const { start } = finalBlock.brace;
  if (finalBlock.previousToken && !/^[;}]|\n/.test(code.slice(finalBlock.previousToken.end - 1, start)))
    return undefined;
  return `${code.slice(0, start)};(${code.slice(start, finalBlock.end)})${code.slice(finalBlock.end)}`;
}

/** `f<T>(x)` is also valid JavaScript, as two comparisons. */
function mayHaveTypeArguments({ text, program }: ParsedCode): boolean {
  if (!/>\s*[(`]/.test(text)) return false;
  const operators = new Set<string>();
  walkTree(program, (node) => {
    if (node.type !== 'BinaryExpression') return;
    const isCallSyntax = /^[\s)]*>+\s*[(`]/.test(text.slice(node.left.end, node.right.start + 1));
    operators.add(isCallSyntax ? '>(' : node.operator);
  });
  return operators.has('<') && operators.has('>(');
}

export function parseCode(code: string, isRepl: boolean): ParsedCode {
  const parseAsJavaScript = (text: string): ParsedCode => {
    const parsedJavaScript = parseJavaScript(text, false);
    return mayHaveTypeArguments(parsedJavaScript)
      ? tryParsers(
          () => parseAsTypeScript(text),
          () => parsedJavaScript,
        )
      : parsedJavaScript;
  };
  const parseAsTypeScript = (text: string): ParsedCode => parseTypeScript(text, isRepl);
  const withFinalObject = (parser: (text: string) => ParsedCode) => (): ParsedCode | undefined => {
    const text = parenthesizeFinalObject(code);
    return text === undefined ? undefined : parser(text);
  };

  const parsedCode = tryParsers(
    () => parseAsJavaScript(code),
    withFinalObject(parseAsJavaScript),
    () => parseAsTypeScript(code),
    withFinalObject(parseAsTypeScript),
  );
  // `{a: 1}` parses as a block with a labeled statement.
  const lastStatement = parsedCode.program.body.findLast((statement) => statement.type !== 'EmptyStatement');
  if (lastStatement?.type !== 'BlockStatement') return parsedCode;
  return tryParsers(withFinalObject(parsedCode.isTypeScript ? parseAsTypeScript : parseAsJavaScript), () => parsedCode);
}
