/** Explains errors caused by globals that only the node runtime has. The globals stay undefined, for feature tests. */
import { type AnyNode, parse, type Pattern } from 'acorn';
import type { JobError } from '../../src/common/protocol/results.ts';
import { getBoundNames } from '../javascript/bindings.ts';
import { LINE_OFFSET } from '../javascript/compile.ts';
import { PARSER_OPTIONS, walkTree } from '../javascript/parse.ts';

const UNDEFINED_GLOBAL = /^(Buffer|require|process|module|__dirname|__filename) is not defined$/;
const TOP_FRAME_LOCATION = /^ +at (?:.* \()?(.*:\d+:\d+)\)?$/m;

const isNamed = (node: AnyNode, name: string): boolean =>
  node.type === 'Identifier' ? node.name === name : node.type === 'Literal' && node.value === name;

/** Returns the object of `object.name` or `object['name']`. */
function getReceiver(node: AnyNode, name: string): AnyNode | undefined {
  if (node.type === 'ChainExpression') return getReceiver(node.expression, name);
  if (node.type !== 'MemberExpression' || node.computed !== (node.property.type === 'Literal')) return undefined;
  return isNamed(node.property, name) ? node.object : undefined;
}

function isCrypto(node: AnyNode | null | undefined): boolean {
  if (!node) return false;
  const receiver = getReceiver(node, 'crypto');
  return receiver ? isNamed(receiver, 'globalThis') : isNamed(node, 'crypto');
}

/** V8's TypeError omits the undefined expression, so an access to `crypto.subtle` is identified by source location. */
export class RuntimeHints {
  /** True for a variable whose only bindings are to `crypto.subtle`. */
  readonly #isAliasByName = new Map<string, boolean>();
  /** The `filename:line:column` of each property access on `crypto.subtle`. */
  readonly #locations = new Set<string>();

  /** `program` is the output of compileProgram(). */
  scanProgram(program: string, filename: string): void {
    if (this.#isAliasByName.size === 0 && !program.includes('subtle')) return;
    const accesses: { object: AnyNode; property: AnyNode }[] = [];
    const addBinding = (target: Pattern, value?: AnyNode | null): void => {
      const aliases: AnyNode[] = value && isCrypto(getReceiver(value, 'subtle')) ? [target] : [];
      for (const property of target.type === 'ObjectPattern' ? target.properties : []) {
        if (value) accesses.push({ object: value, property });
        if (isCrypto(value) && 'key' in property && isNamed(property.key, 'subtle')) aliases.push(property.value);
      }
      for (const name of getBoundNames(target)) {
        this.#isAliasByName.set(
          name,
          this.#isAliasByName.get(name) !== false && aliases.some((alias) => isNamed(alias, name)),
        );
      }
    };
    walkTree(parse(program, { ...PARSER_OPTIONS, locations: true }), (node) => {
      if (node.type === 'MemberExpression' && !node.optional) accesses.push(node);
      else if (node.type === 'VariableDeclarator') addBinding(node.id, node.init);
      else if (node.type === 'AssignmentExpression') addBinding(node.left, node.right);
      else if ('params' in node) for (const parameter of node.params) addBinding(parameter);
      return true;
    });
    for (const { object, property } of accesses) {
      const isSubtle =
        object.type === 'Identifier' ? this.#isAliasByName.get(object.name) : isCrypto(getReceiver(object, 'subtle'));
      if (!isSubtle || !property.loc) continue;
      // V8 reports `object[key]` at the bracket, and counts columns from 1.
      const { line, column } = property.loc.start;
      const isComputed = program[property.start - 1] === '[';
      this.#locations.add(`${filename}:${line + LINE_OFFSET}:${isComputed ? column : column + 1}`);
    }
  }

  addHint(error: JobError): JobError {
    const name = this.#findMissingGlobal(error);
    if (!name) return error;
    const message = `${error.message.replace(/\.$/, '')}. The isolate runtime has no ${name}: use the node runtime.`;
    return { ...error, message, stack: error.stack.replace(error.message, () => message) };
  }

  #findMissingGlobal({ name, message, stack }: JobError): string | undefined {
    if (name === 'ReferenceError') return UNDEFINED_GLOBAL.exec(message)?.[1];
    const location = TOP_FRAME_LOCATION.exec(stack)?.[1] ?? '';
    return name === 'TypeError' && this.#locations.has(location) ? 'crypto.subtle' : undefined;
  }
}
