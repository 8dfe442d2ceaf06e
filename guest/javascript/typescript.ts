/** A separate bundle, which a guest loads only for code that is not plain JavaScript. */
import { transform } from 'sucrase';
import { parse } from 'sucrase/dist/parser/index.js';

/** Throws for a `namespace` or `module` block that contains values, because sucrase would erase it. */
function assertTypeOnlyNamespaces(code: string): void {
  if (!/\b(?:namespace|module)\s/.test(code)) return;
  const { tokens } = parse(code, false, true, false);
  const tokenTexts = tokens.map(({ start, end }) => code.slice(start, end));
  for (const [index, token] of tokens.entries()) {
    if (!token.isType || !/^(?:namespace|module)$/.test(tokenTexts[index] ?? '')) continue;
    let openIndex = index + 2;
    while (tokenTexts[openIndex] === '.') openIndex += 2;
    if (tokenTexts[openIndex] !== '{' || !/^[\p{ID_Start}$_]/u.test(tokenTexts[index + 1] ?? '')) continue;
    let closeIndex = openIndex;
    for (let depth = 1; depth > 0 && ++closeIndex < tokenTexts.length;) {
      if (tokenTexts[closeIndex] === '{' || tokenTexts[closeIndex] === '${') depth++;
      else if (tokenTexts[closeIndex] === '}') depth--;
    }
    const body = code.slice(tokens[openIndex]?.end, tokens[closeIndex]?.start);
    // Blanking the block's tokens skips its nested namespaces, which the recursive call checks.
    tokenTexts.fill('', openIndex, closeIndex);
    if (tokenTexts[index - 1] === 'declare') continue;
    const javaScript = stripTypes(body, false);
    if (
      parse(javaScript, false, false, false).tokens.every(({ start, end }) => /^;?$/.test(javaScript.slice(start, end)))
    )
      continue;
    const message = `TypeScript namespace "${tokenTexts[index + 1]}" contains values, which is not supported: use an object.`;
    const lines = code.slice(0, token.start).split('\n');
    const loc = { line: lines.length, column: lines.at(-1)?.length };
    throw Object.assign(new SyntaxError(message), { loc, isUnsupported: true });
  }
}

/** Preserves line numbers. Set `keepUnusedImports` for a REPL, whose next call may use an import. */
export function stripTypes(code: string, keepUnusedImports: boolean): string {
  assertTypeOnlyNamespaces(code);
  return transform(code, { transforms: ['typescript'], disableESTransforms: true, keepUnusedImports }).code;
}
