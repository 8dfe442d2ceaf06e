/** Rewrites a REPL call's declarations as globals, which persist across calls and may be redeclared. */
import type { AnyNode, Pattern, VariableDeclaration } from 'acorn';
import { type SourceEditor, SCOPE_IDENTIFIER } from './edits.ts';
import { walkTree } from './parse.ts';

export function getBoundNames(pattern: Pattern | null): string[] {
  switch (pattern?.type) {
    case 'Identifier':
      return [pattern.name];
    case 'ObjectPattern':
      return pattern.properties.flatMap((property) =>
        getBoundNames(property.type === 'Property' ? property.value : property),
      );
    case 'ArrayPattern':
      return pattern.elements.flatMap(getBoundNames);
    case 'RestElement':
      return getBoundNames(pattern.argument);
    case 'AssignmentPattern':
      return getBoundNames(pattern.left);
    default:
      return [];
  }
}

function rewriteAsAssignment(node: VariableDeclaration, parent: AnyNode, editor: SourceEditor): string[] {
  const names = node.declarations.flatMap(({ id }) => getBoundNames(id));
  const keywordEnd = node.start + node.kind.length;
  if ('left' in parent && parent.left === node) {
    editor.replaceRange(node.start, keywordEnd);
    return names;
  }
  const isInLoopHead = parent.type === 'ForStatement' && parent.init === node;
  const constantsSuffix = node.kind === 'const' ? `,${SCOPE_IDENTIFIER}.defineConstants(${JSON.stringify(names)})` : '';
  const isTerminated = isInLoopHead || editor.text[node.end - 1] === ';';
  // Unlike a bare parenthesis, `!` cannot continue a previous line that has no semicolon.
  editor.replaceRange(node.start, keywordEnd, '!(');
  editor.wrapRange(
    node.start,
    node.declarations.at(-1)?.end ?? node.end,
    '',
    `${constantsSuffix})${isTerminated ? '' : ';'}`,
  );
  for (const { id, init } of node.declarations) {
    if (!init && node.kind === 'let') editor.wrapRange(id.start, id.end, '', '=void 0');
  }
  return names;
}

export function persistBindings(statements: AnyNode[], editor: SourceEditor): void {
  const names: string[][] = [];
  const hoistStatements: string[] = [];
  for (const statement of statements) {
    if (statement.type === 'FunctionDeclaration' && statement.id) {
      // The declaration is retained for hoisting, but renamed: callers must resolve the global, which a later call may
      // redefine.
      const { name, start, end } = statement.id;
      editor.wrapRange(start, end, '', SCOPE_IDENTIFIER);
      hoistStatements.push(`${SCOPE_IDENTIFIER}.hoistFunction(${JSON.stringify(name)},${name}${SCOPE_IDENTIFIER});`);
    } else if (statement.type === 'ClassDeclaration' && statement.id) {
      names.push([statement.id.name]);
      editor.wrapRange(statement.start, statement.end, `${statement.id.name}=`, ';');
    }
    walkTree(statement, (node, parent) => {
      if (node.type === 'VariableDeclaration') {
        const isPersistent = node.kind === 'var' || (node === statement && !node.kind.endsWith('using'));
        if (isPersistent) names.push(rewriteAsAssignment(node, parent, editor));
      } else if (node.type === 'AwaitExpression') {
        editor.wrapRange(node.start + 'await'.length, node.end, ` ${SCOPE_IDENTIFIER}.resume(`, ')');
      } else if (node.type === 'ForOfStatement' && node.await) {
        editor.wrapRange(node.body.start, node.body.end, `{await ${SCOPE_IDENTIFIER}.resume();`, '}');
      }
      return !node.type.includes('Function') && node.type !== 'StaticBlock';
    });
  }
  editor.prologue.unshift(
    `${SCOPE_IDENTIFIER}.declareGlobals(${JSON.stringify(names.flat())});`,
    hoistStatements.join(''),
  );
}
