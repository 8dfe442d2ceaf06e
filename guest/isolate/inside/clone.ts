import { AbortController, AbortSignal } from './abort.ts';
import { crypto, TextDecoder, TextEncoder } from './encoding.ts';
import { Response } from './fetch.ts';
import { DOMException } from './host.ts';
import { PairList } from './pairs.ts';
import { URL } from './url.ts';

const ERROR_TYPES = [EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError];
const PLATFORM_TYPES = [AbortController, AbortSignal, PairList, Response, TextDecoder, TextEncoder, URL];
/** The tags of built-in objects whose state is in internal slots that cannot be serialized. */
const UNCLONABLE_TAG =
  /^\[object (?:(?:Temporal|Intl)\..+|.*Iterator(?: Helper)?|(?:Async)?(?:Generator|DisposableStack)|Promise|Weak(?:Map|Set|Ref)|FinalizationRegistry|Symbol|Arguments)\]$/;

const proxies = new WeakSet<object>();

/** JavaScript cannot detect a proxy, so the isolate's `Proxy` global records each one that it creates. */
export function trackProxies(): void {
  const createRevocable = Proxy.revocable.bind(Proxy);
  Proxy.revocable = function revocable(target, handler) {
    const revocableProxy = createRevocable(target, handler);
    proxies.add(revocableProxy.proxy);
    return revocableProxy;
  };
  globalThis.Proxy = new Proxy(Proxy, {
    construct(NativeProxy, [target, handler]: [object, object]) {
      const proxy = new NativeProxy(target, handler);
      proxies.add(proxy);
      return proxy;
    },
  });
}

const isUnclonable = (value: unknown): boolean =>
  typeof value === 'function' ||
  typeof value === 'symbol' ||
  value === globalThis ||
  value === crypto ||
  PLATFORM_TYPES.some((Type) => value instanceof Type) ||
  UNCLONABLE_TAG.test(Object.prototype.toString.call(value));

type ViewConstructor = new (buffer: unknown, offset: number, length: number) => object;

/** Implemented in the isolate, so that the worker's deserializer never receives an untrusted structure. */
export function structuredClone(root: unknown, { transfer = [] }: { transfer?: ArrayBuffer[] } = {}): unknown {
  const copies = new Map<unknown, unknown>();

  const cloneLeaf = (value: object): object | undefined => {
    if (value instanceof DOMException) return new DOMException(value.message, value.name);
    if (value instanceof Date) return new Date(value);
    if (value instanceof RegExp) return new RegExp(value);
    if (value instanceof ArrayBuffer) return value.slice(0);
    if ([Number, String, Boolean, BigInt].some((Wrapper) => value instanceof Wrapper))
      return Object(value.valueOf()) as object;
    if (!ArrayBuffer.isView(value)) return undefined;
    const Type = Reflect.get(globalThis, Object.prototype.toString.call(value).slice(8, -1)) as ViewConstructor;
    const length = value instanceof DataView ? value.byteLength : (value as Uint8Array).length;
    return new Type(cloneValue(value.buffer), value.byteOffset, length);
  };

  const cloneValue = (value: unknown): unknown => {
    // Checked first, because the other checks would call the proxy's traps.
    if (proxies.has(value as object)) throw new DOMException('A Proxy could not be cloned.', 'DataCloneError');
    if (isUnclonable(value)) {
      const description =
        typeof value === 'object' ? Object.prototype.toString.call(value) : (value as symbol).toString();
      throw new DOMException(`${description} could not be cloned.`, 'DataCloneError');
    }
    if (typeof value !== 'object' || value === null) return value;
    if (copies.has(value)) return copies.get(value);
    const registerCopy = <T>(copy: T): T => (copies.set(value, copy), copy);
    const leafCopy = cloneLeaf(value);
    if (leafCopy) return registerCopy(leafCopy);

    if (value instanceof Map) {
      const copy = registerCopy(new Map());
      for (const [key, item] of value) copy.set(cloneValue(key), cloneValue(item));
      return copy;
    }
    if (value instanceof Set) {
      const copy = registerCopy(new Set());
      for (const item of value) copy.add(cloneValue(item));
      return copy;
    }
    const descriptor = { writable: true, configurable: true };
    if (value instanceof Error) {
      const copy = registerCopy(new (ERROR_TYPES.find(({ name }) => name === value.name) ?? Error)(value.message));
      copy.stack = value.stack;
      return 'cause' in value
        ? Object.defineProperty(copy, 'cause', { ...descriptor, value: cloneValue(value.cause) })
        : copy;
    }
    const copy = registerCopy(Array.isArray(value) ? new Array<unknown>(value.length) : {});
    for (const [key, item] of Object.entries(value)) {
      Object.defineProperty(copy, key, { ...descriptor, enumerable: true, value: cloneValue(item) });
    }
    return copy;
  };

  const rootCopy = cloneValue(root);
  for (const buffer of transfer) buffer.transfer(0);
  return rootCopy;
}
