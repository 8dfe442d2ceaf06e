/** Builds an inert replica of an isolate's value from its `ValuePreview`. Only Node's formatter reads the replica. */
import type { ValuePreview, ObjectPreview } from './bridge.ts';

const TYPED_ARRAY_NAME = /^(?:Big)?(?:Int|Uint|Float)\d+(?:Clamped)?Array$/;
/** Only a prefix of a buffer is copied. The remainder is zero pages, which are never accessed. */
const MAX_BUFFER_LENGTH = 2 ** 26;

const setName = <T extends object>(target: T, name: string): T =>
  Object.defineProperty(target, 'name', { value: name });

function createEmptyReplica({ kind, text = '', length = 0, items }: ObjectPreview): object {
  if (TYPED_ARRAY_NAME.test(kind) && kind in globalThis) {
    const TypedArray = Reflect.get(globalThis, kind) as Uint8ArrayConstructor;
    return new TypedArray(Math.min(length, MAX_BUFFER_LENGTH));
  }
  switch (kind) {
    case 'Array':
      return new Array<unknown>(length);
    case 'Map':
      return new Map();
    case 'Set':
      return new Set();
    case 'WeakMap':
      return new WeakMap();
    case 'WeakSet':
      return new WeakSet();
    case 'ArrayBuffer':
      return new ArrayBuffer(Math.min(length, MAX_BUFFER_LENGTH));
    case 'Date':
      return new Date(Number(text));
    case 'RegExp':
      return new RegExp(text.slice(1, text.lastIndexOf('/')), text.slice(text.lastIndexOf('/') + 1));
    case 'Boxed':
      return Object(createReplica(items[0] ?? null)) as object;
    case 'Error':
      return Object.defineProperty(new Error(), 'stack', { value: text });
    case 'Function':
      return setName(() => undefined, text);
    case 'Text':
      return { [Symbol.for('nodejs.util.inspect.custom')]: () => text };
    default:
      return {};
  }
}

function populateReplica(target: object, preview: ObjectPreview, buildValue: (child: ValuePreview) => unknown): void {
  const items = preview.items.map(buildValue);
  if (target instanceof Map)
    for (let index = 0; index < items.length; index += 2) target.set(items[index], items[index + 1]);
  else if (target instanceof Set) for (const item of items) target.add(item);
  else if (target instanceof ArrayBuffer) new Uint8Array(target).set(items as number[]);
  else if (ArrayBuffer.isView(target)) (target as Uint8Array).set(items as number[]);

  const returnUndefined = (): undefined => undefined;
  for (const [key, value, accessors] of preview.properties) {
    const descriptor = accessors
      ? { get: accessors.get ? returnUndefined : undefined, set: accessors.set ? returnUndefined : undefined }
      : { value: buildValue(value) };
    Reflect.defineProperty(target, buildValue(key) as PropertyKey, { ...descriptor, enumerable: true });
  }

  if (preview.name === null) Object.setPrototypeOf(target, null);
  else if (preview.kind !== 'Text') {
    const basePrototype = Object.getPrototypeOf(target) as object;
    if (basePrototype.constructor.name === preview.name) return;
    const constructor = setName(function () {
      return undefined;
    }, preview.name);
    Object.setPrototypeOf(constructor.prototype, basePrototype);
    Object.setPrototypeOf(target, constructor.prototype as object);
  }
}

export function createReplica(root: ValuePreview): unknown {
  const replicas = new Map<number, object>();
  const buildValue = (preview: ValuePreview): unknown => {
    if (preview === null || typeof preview !== 'object') return preview;
    switch (preview.type) {
      case 'undefined':
        return undefined;
      case 'number':
        return Number(preview.text);
      case 'bigint':
        return BigInt(preview.text);
      case 'symbol':
        return Symbol(preview.text);
      case 'reference':
        return replicas.get(preview.id);
      case 'object': {
        const target = createEmptyReplica(preview);
        replicas.set(preview.id, target);
        populateReplica(target, preview, buildValue);
        return target;
      }
    }
  };
  return buildValue(root);
}
