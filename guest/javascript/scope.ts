/** Runtime support for compiled code. This file uses no Node API, because it also runs in an isolate. */
import { withCallerStack } from './errors.ts';

type Namespace = Record<string, unknown>;

/** A parsed `import` statement. */
export interface ImportStatement {
  specifier: string;
  attributes: Record<string, string>;
  /** `imported` is null for the whole namespace. */
  bindings: { local: string; imported: string | null; isGlobal: boolean }[];
  mayImportTypes: boolean;
  location: string;
}

export interface Platform {
  meta: object;
  import(specifier: string, options?: unknown): Promise<Namespace>;
  /** Runs the continuation of a top-level `await`, unless its call has been interrupted. */
  runContinuation(continuation: () => void): void;
}

export type Program = (scope: ReturnType<typeof createScope>) => () => Promise<unknown>;

const globals = globalThis as unknown as Namespace;

export function defineGlobal(name: string, value: unknown): void {
  Object.defineProperty(globals, name, { value, writable: true, configurable: true });
}

function defineConstant(name: string, getValue: () => unknown): void {
  const rejectAssignment = (): never => {
    throw new TypeError('Assignment to constant variable.');
  };
  Object.defineProperty(globals, name, { get: getValue, set: rejectAssignment, configurable: true });
}

async function linkImport(
  platform: Platform,
  { specifier, attributes, bindings, mayImportTypes }: ImportStatement,
): Promise<unknown[]> {
  const namespace = await platform.import(specifier, { with: attributes });
  return bindings.flatMap(({ local, imported, isGlobal }) => {
    if (imported !== null && !(imported in namespace) && !mayImportTypes) {
      throw new SyntaxError(`The requested module '${specifier}' does not provide an export named '${imported}'`);
    }
    const getValue = (): unknown => (imported === null ? namespace : namespace[imported]);
    if (isGlobal) defineConstant(local, getValue);
    return isGlobal ? [] : [getValue()];
  });
}

export function createScope(platform: Platform) {
  const awaitValue = (awaitable: unknown): Promise<unknown> =>
    new Promise((resolve, reject) => {
      const deferSettlement = (settlePromise: (value: unknown) => void) => (value: unknown) =>
        platform.runContinuation(() => settlePromise(value));
      Promise.resolve(awaitable).then(deferSettlement(resolve), deferSettlement(reject));
    });
  return {
    meta: platform.meta,
    resume: awaitValue,
    import: (specifier: string, options: unknown) => withCallerStack(platform.import(specifier, options)),
    linkImport: (statement: ImportStatement) =>
      awaitValue(withCallerStack(linkImport(platform, statement), `\n    at ${statement.location}`)),
    /** An existing global keeps its value until its new declaration runs, so an earlier error does not reset it. */
    declareGlobals(names: string[]): void {
      for (const name of names) defineGlobal(name, globals[name]);
    },
    hoistFunction(name: string, declaration: object): void {
      defineGlobal(name, Object.defineProperty(declaration, 'name', { value: name }));
    },
    defineConstants(names: string[]): void {
      for (const name of names) {
        const value = globals[name];
        defineConstant(name, () => value);
      }
    },
  };
}
