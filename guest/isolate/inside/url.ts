/** Parsing and formatting are delegated to Node's URL, in the worker. */
import { type Pairs, URL_PARTS, type UrlParts } from '../bridge.ts';
import { toText } from './encoding.ts';
import { callHost } from './host.ts';
import { PairList, toPairs } from './pairs.ts';

const pairLists = new WeakMap<URLSearchParams, Pairs>();
const changeListeners = new WeakMap<URLSearchParams, (query: string) => void>();

export class URLSearchParams extends PairList {
  constructor(init: unknown = '') {
    super();
    pairLists.set(this, typeof init === 'object' ? toPairs(init ?? {}) : callHost('parseQuery', toText(init)));
  }

  get #pairs(): Pairs {
    return pairLists.get(this) ?? [];
  }

  #setPairs(pairs: Pairs): void {
    pairLists.set(this, pairs);
    changeListeners.get(this)?.(this.toString());
  }

  get size(): number {
    return this.#pairs.length;
  }

  entries(): IterableIterator<[string, string]> {
    return this.#pairs.map((pair): [string, string] => [...pair]).values();
  }

  getAll(name: unknown): string[] {
    return this.#pairs.filter(([key]) => key === toText(name)).map(([, value]) => value);
  }

  get(name: unknown): string | null {
    return this.getAll(name)[0] ?? null;
  }

  has(name: unknown, value?: unknown): boolean {
    return this.getAll(name).some((storedValue) => value === undefined || storedValue === toText(value));
  }

  append(name: unknown, value: unknown): void {
    this.#pairs.push([toText(name), toText(value)]);
    this.#setPairs(this.#pairs);
  }

  set(name: unknown, value: unknown): void {
    const firstIndex = this.#pairs.findIndex(([key]) => key === toText(name));
    const pairs = this.#pairs.filter(([key]) => key !== toText(name));
    this.#setPairs(pairs.toSpliced(firstIndex === -1 ? pairs.length : firstIndex, 0, [toText(name), toText(value)]));
  }

  delete(name: unknown, value?: unknown): void {
    const matchesPair = ([key, storedValue]: Pairs[0]) =>
      key === toText(name) && (value === undefined || storedValue === toText(value));
    this.#setPairs(this.#pairs.filter((pair) => !matchesPair(pair)));
  }

  sort(): void {
    this.#setPairs(this.#pairs.sort(([a], [b]) => Number(a > b) - Number(a < b)));
  }

  override toString(): string {
    return callHost('formatQuery', this.#pairs);
  }
}

export class URL {
  #parts: UrlParts;
  #query: URLSearchParams | undefined;

  static {
    for (const part of URL_PARTS) {
      Object.defineProperty(this.prototype, part, {
        enumerable: true,
        get(this: URL) {
          return this.#parts[part];
        },
        set(this: URL, value: unknown) {
          if (part !== 'origin') this.#parts = callHost('setUrlPart', this.#parts.href, part, toText(value));
          if (this.#query) pairLists.set(this.#query, callHost('parseQuery', this.#parts.search));
        },
      });
    }
  }

  constructor(text: unknown, base?: unknown) {
    this.#parts = callHost('parseUrl', toText(text), base === undefined ? null : toText(base));
  }

  static parse(text: unknown, base?: unknown): URL | null {
    try {
      return new URL(text, base);
    } catch {
      return null;
    }
  }

  static canParse(text: unknown, base?: unknown): boolean {
    return URL.parse(text, base) !== null;
  }

  get searchParams(): URLSearchParams {
    if (!this.#query) {
      this.#query = new URLSearchParams(this.#parts.search);
      changeListeners.set(
        this.#query,
        (query) => (this.#parts = callHost('setUrlPart', this.#parts.href, 'search', query)),
      );
    }
    return this.#query;
  }

  toString(): string {
    return this.#parts.href;
  }

  toJSON(): string {
    return this.#parts.href;
  }

  [Symbol.for('nodejs.util.inspect.custom')](): object {
    const { hash, ...parts } = this.#parts;
    return Object.assign(Object.create({ constructor: URL }) as object, parts, {
      searchParams: this.searchParams,
      hash,
    });
  }
}
