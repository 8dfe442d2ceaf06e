import type { AnyNode, ImportDeclaration, Identifier, Literal } from 'acorn';
import { persistBindings } from './bindings.ts';
import { SourceEditor, SCOPE_IDENTIFIER } from './edits.ts';
import { type ParsedCode, parseCode, type ParseError, walkTree } from './parse.ts';
import type { ImportStatement } from './scope.ts';

/** The compiled script has one line of prologue before the job's code. */
export const LINE_OFFSET = -1;

/** The filename in stack traces. A REPL's functions outlive their call, so each call has its own filename. */
export const getSourceName = (callId?: number): string => (callId === undefined ? '<code>' : `<call ${callId}>`);

const getName = (node: Identifier | Literal): string => (node.type === 'Identifier' ? node.name : String(node.value));

function getImportedName(specifier: ImportDeclaration['specifiers'][number]): string | null {
  if (specifier.type === 'ImportSpecifier') return getName(specifier.imported);
  return specifier.type === 'ImportDefaultSpecifier' ? 'default' : null;
}

function hoistImport(node: ImportDeclaration, location: string, { isTypeScript }: ParsedCode, isRepl: boolean): string {
  const statement: ImportStatement = {
    specifier: String(node.source.value),
    attributes: Object.fromEntries(node.attributes.map(({ key, value }) => [getName(key), String(value.value)])),
    bindings: node.specifiers.map((specifier) => ({
      local: specifier.local.name,
      imported: getImportedName(specifier),
      // Only a global accessor can be a live binding. An existing global such as `setTimeout` is shadowed locally
      // instead, because packages use it.
      isGlobal: isRepl || !(specifier.local.name in globalThis),
    })),
    mayImportTypes: isTypeScript && isRepl,
    location,
  };
  const localNames = statement.bindings.filter(({ isGlobal }) => !isGlobal).map(({ local }) => local);
  return `const [${localNames.join()}]=await ${SCOPE_IDENTIFIER}.linkImport(${JSON.stringify(statement)});`;
}

/** Removes the `export` keyword, and returns the remaining statement, if any. */
function removeExport(node: AnyNode, editor: SourceEditor): AnyNode[] {
  if (!node.type.startsWith('Export')) return [node];
  const declaration = 'declaration' in node ? node.declaration : undefined;
  if (!declaration) {
    editor.replaceRange(node.start, node.end, ';');
    return [];
  }
  if (
    declaration.type === 'VariableDeclaration' ||
    (declaration.type.endsWith('Declaration') && 'id' in declaration && declaration.id)
  ) {
    editor.replaceRange(node.start, declaration.start, ';');
    return [declaration];
  }
  const keywords = /^export(?:\s|\/\*[^]*?\*\/|\/\/.*)+default/.exec(editor.text.slice(node.start, declaration.start));
  editor.replaceRange(node.start, node.start + (keywords?.[0].length ?? 0), ';0,');
  editor.wrapRange(node.start, node.end, '', ';');
  return [declaration];
}

/**
 * `previousEnd` is the end offset of the previous statement. `return (` is inserted there to preserve this statement's
 * columns.
 */
function insertReturn(node: AnyNode | null | undefined, editor: SourceEditor, previousEnd?: number): void {
  if (node?.type === 'ExpressionStatement') {
    const end = editor.text[node.end - 1] === ';' ? node.end - 1 : node.end;
    const prefix = previousEnd === undefined ? ' return(' : ';return(';
    if (previousEnd === 0) editor.prologue.push(prefix);
    editor.wrapRange(previousEnd ?? node.start, end, previousEnd === 0 ? '' : prefix, end === node.end ? ');' : ')');
  } else if (node?.type === 'Program' || node?.type === 'BlockStatement') {
    const index = node.body.findLastIndex((statement) => statement.type !== 'EmptyStatement');
    insertReturn(node.body[index], editor, node.body[index - 1]?.end ?? (node.type === 'Program' ? 0 : node.start + 1));
  } else if (node?.type === 'IfStatement') {
    insertReturn(node.consequent, editor);
    insertReturn(node.alternate, editor);
  } else if (node?.type === 'TryStatement') {
    insertReturn(node.block, editor);
    insertReturn(node.handler?.body, editor);
  }
}

function parseWithLocation(code: string, filename: string, isRepl: boolean): ParsedCode {
  try {
    return parseCode(code.replace(/^#!/, '//'), isRepl);
  } catch (cause) {
    const { message, loc } = cause as ParseError;
    const error = new SyntaxError(message.replace(/ \(\d+:\d+\)$/, ''));
    error.stack = `${String(error)}\n    at ${filename}${loc ? `:${loc.line}:${loc.column + 1}` : ''}`;
    throw error;
  }
}

/** Compiles JavaScript or TypeScript to the source text of a `Program`, to be run with `LINE_OFFSET`. */
export function compileProgram(code: string, filename: string, isRepl: boolean): string {
  const parsedCode = parseWithLocation(code, filename, isRepl);
  const { text, program } = parsedCode;
  const editor = new SourceEditor(text);

  const statements: AnyNode[] = [];
  let [lineNumber, countedOffset] = [1, 0];
  for (const node of program.body) {
    if (node.type === 'ImportDeclaration') {
      lineNumber += text.slice(countedOffset, node.start).split('\n').length - 1;
      countedOffset = node.start;
      editor.prologue.push(hoistImport(node, `${filename}:${lineNumber}:1`, parsedCode, isRepl));
      editor.replaceRange(node.start, node.end, ';');
    } else statements.push(...removeExport(node, editor));
  }
  insertReturn(program, editor);
  if (isRepl) persistBindings(statements, editor);
  if (text.includes('import')) {
    walkTree(program, (node) => {
      const isMeta = node.type === 'MetaProperty' && node.meta.name === 'import';
      if (isMeta) editor.replaceRange(node.start, node.start + 'import'.length, SCOPE_IDENTIFIER);
      if (node.type === 'ImportExpression') editor.wrapRange(node.start, node.end, `${SCOPE_IDENTIFIER}.`, '');
      return true;
    });
  }

  const isStrict = program.body.some((node) => 'directive' in node && node.directive === 'use strict');
  return `(${SCOPE_IDENTIFIER}=>async()=>{${isStrict ? '"use strict";' : ''}${editor.prologue.join('')}\n${editor.toString()}\n})`;
}
