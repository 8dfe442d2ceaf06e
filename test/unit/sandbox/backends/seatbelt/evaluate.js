// A model of Seatbelt's evaluation of a profile, from its published precedence rules.

/** Returns the profile's forms as nested arrays. Throws on unbalanced parentheses. */
export function parseForms(text) {
  const stack = [[]];
  for (const [token] of text.matchAll(/;.*|#?"[^"]*"|[()]|[^\s()]+/g)) {
    if (token === '(') stack.push([]);
    else if (token === ')') stack.at(-2).push(stack.pop());
    else if (!token.startsWith(';')) stack.at(-1).push(token);
  }
  if (stack.length !== 1) throw new Error(`${stack.length - 1} forms are not closed`);
  return stack[0];
}

export const parseRules = (text) =>
  parseForms(text)
    .slice(1)
    .map(([action, ...operands]) => ({
      action,
      operations: operands.filter((token) => !Array.isArray(token)),
      filters: operands.filter(Array.isArray),
    }));

const toBytes = (text) => Buffer.from(text).toString('latin1');

/**
 * Returns `isAllowed(operation, path, type)`. Exact operations override wildcards, and the last matching rule applies.
 */
export function createEvaluator({ text, parameters }) {
  const rules = parseRules(text);
  const regexes = new Map();
  return (operation, path, type = 'REGULAR-FILE') => {
    const matchesFilter = ([kind, ...operands]) => {
      if (kind === 'require-all') return operands.every(matchesFilter);
      if (kind === 'require-any') return operands.some(matchesFilter);
      if (kind === 'require-not') return !matchesFilter(operands[0]);
      const [operand] = operands;
      const value =
        operand[0] === 'param' ? parameters[JSON.parse(operand[1])] : String(operand).replace(/^#?"|"$/g, '');
      if (kind === 'vnode-type') return value === type;
      if (kind === 'regex')
        return regexes.getOrInsertComputed(value, () => new RegExp(toBytes(value))).test(toBytes(path));
      return (
        ['literal', 'subpath'].includes(kind) &&
        (path === value || (kind === 'subpath' && path.startsWith(`${value}/`)))
      );
    };
    const findRule = (name) =>
      rules.findLast(
        ({ operations, filters }) => operations.includes(name) && (filters.length === 0 || filters.some(matchesFilter)),
      );
    return (
      (findRule(operation) ?? findRule(operation.replace(/-[a-z]+$/, '*')) ?? findRule('default')).action === 'allow'
    );
  };
}
