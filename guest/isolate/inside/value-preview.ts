import { cleanStack, isError } from '../../javascript/errors.ts';
import { INSPECT_OPTIONS } from '../../javascript/values.ts';
import type { ValuePreview, ObjectPreview } from '../bridge.ts';
import { callHost } from './host.ts';

type ObjectShape = Pick<ObjectPreview, 'kind' | 'text' | 'length'> & { items?: unknown[]; keys?: PropertyKey[] };

const INSPECT_CUSTOM = Symbol.for('nodejs.util.inspect.custom');
const getTag = (value: object): string => Object.prototype.toString.call(value).slice(8, -1);

function describeFunction(value: object & { name: string }): ObjectShape {
  const name = value.name || '(anonymous)';
  if (/^class\b/.test(Function.prototype.toString.call(value))) {
    const parentName = (Object.getPrototypeOf(value) as { name?: string } | null)?.name;
    return { kind: 'Text', text: `[class ${name}${parentName ? ` extends ${parentName}` : ''}]`, keys: [] };
  }
  if (getTag(value) === 'Function') return { kind: 'Function', text: value.name };
  return { kind: 'Text', text: `[${getTag(value)}${value.name ? ':' : ''} ${name}]`, keys: [] };
}

function getShape(value: object, maxItems: number): ObjectShape {
  if (typeof value === 'function') return describeFunction(value);
  if (Array.isArray(value)) {
    // Enumerating the keys of a long array would take time proportional to its length.
    const keys = value.length > maxItems ? Array.from({ length: maxItems }, (_, index) => String(index)) : undefined;
    return { kind: 'Array', length: value.length, keys };
  }
  if (value instanceof Map) return { kind: 'Map', items: [...(value as Map<unknown, unknown>)].flat() };
  if (value instanceof Set) return { kind: 'Set', items: [...(value as Set<unknown>)] };
  if (value instanceof Date) return { kind: 'Date', text: String(value.getTime()) };
  if (value instanceof RegExp) return { kind: 'RegExp', text: String(value) };
  if (value instanceof Promise) return { kind: 'Text', text: 'Promise { <unknown> }' };
  if (value instanceof ArrayBuffer) {
    return { kind: 'ArrayBuffer', length: value.byteLength, items: [...new Uint8Array(value.slice(0, maxItems))] };
  }
  if (ArrayBuffer.isView(value) && !(value instanceof DataView)) {
    const array = value as Uint8Array;
    return { kind: getTag(value), length: array.length, items: [...array.subarray(0, maxItems)], keys: [] };
  }
  if (isError(value)) {
    const keys = [...Object.keys(value), ...['cause', 'errors'].filter((key) => Object.hasOwn(value, key))];
    return { kind: 'Error', text: cleanStack(String(value.stack)), keys: keys.filter((key) => key !== 'name') };
  }
  if (value instanceof Number || value instanceof String || value instanceof Boolean) {
    return { kind: 'Boxed', items: [value.valueOf()], keys: [] };
  }
  return { kind: value instanceof WeakMap || value instanceof WeakSet ? getTag(value) : 'Object' };
}

/** Copies the parts of `root` that the formatter prints within `depth` levels and `maxItems` items. Calls no getter. */
export function createPreview(root: unknown, depth: number, maxItems: number): ValuePreview {
  const visitedObjects = new Map<object, { id: number; level: number }>();
  let nextId = 0;

  const visitValue = (value: unknown, level: number): ValuePreview => {
    if (value === null || typeof value === 'string' || typeof value === 'boolean') return value;
    if (value === undefined) return { type: 'undefined', text: '' };
    if (typeof value === 'number') return { type: 'number', text: Object.is(value, -0) ? '-0' : String(value) };
    if (typeof value === 'bigint') return { type: 'bigint', text: String(value) };
    if (typeof value === 'symbol') return { type: 'symbol', text: value.description ?? '' };
    const priorVisit = visitedObjects.get(value);
    if (priorVisit && priorVisit.level <= level) return { type: 'reference', id: priorVisit.id };

    const id = nextId++;
    visitedObjects.set(value, { id, level });
    const customInspect: unknown = Reflect.get(value, INSPECT_CUSTOM);
    const customValue: unknown =
      typeof customInspect === 'function' ? customInspect.call(value, depth - level, {}, inspectValue) : value;
    if (typeof customValue !== 'string' && customValue !== value) return visitValue(customValue, level + 1);
    const shape = typeof customValue === 'string' ? { kind: 'Text', text: customValue } : getShape(value, maxItems);
    const { items = [], keys = Reflect.ownKeys(value), ...shapeFields }: ObjectShape = shape;

    // Beyond `depth`, the formatter only checks whether the object is empty.
    const isBeyondDepth = level > depth;
    const visitChild = (child: unknown): ValuePreview =>
      isBeyondDepth && Object(child) === child ? null : visitValue(child, level + 1);
    const properties = (isBeyondDepth ? keys.slice(0, 2) : keys).flatMap((key): ObjectPreview['properties'] => {
      const descriptor = Object.getOwnPropertyDescriptor(value, key);
      if (!descriptor || (!descriptor.enumerable && shape.kind !== 'Error') || shape.kind === 'Text') return [];
      const name = visitValue(key, level);
      return [
        'value' in descriptor
          ? [name, visitChild(descriptor.value)]
          : [name, null, { get: !!descriptor.get, set: !!descriptor.set }],
      ];
    });
    const prototype = Object.getPrototypeOf(value) as { constructor?: { name?: string } } | null;
    const name = prototype && (prototype.constructor?.name ?? 'Object');
    return {
      type: 'object',
      id,
      ...shapeFields,
      name,
      items: (isBeyondDepth ? items.slice(0, 2) : items).map(visitChild),
      properties,
    };
  };
  return visitValue(root, 0);
}

export const inspectValue = (value: unknown): string =>
  callHost('inspectPreview', createPreview(value, INSPECT_OPTIONS.depth, INSPECT_OPTIONS.maxArrayLength));
