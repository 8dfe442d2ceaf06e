import type { Pairs } from '../bridge.ts';
import { toText } from './encoding.ts';

/** Accepts an iterable of pairs or a record, as the constructors of `Headers` and `URLSearchParams` do. */
export function toPairs(init: object): Pairs {
  const rows = Symbol.iterator in init ? [...(init as Iterable<Iterable<unknown>>)] : Object.entries(init);
  return rows.map(([...row]) => {
    if (row.length !== 2) throw new TypeError(`Each pair must have 2 items (name and value), not ${row.length}.`);
    return [toText(row[0]), toText(row[1])];
  });
}

export abstract class PairList {
  abstract entries(): IterableIterator<[string, string]>;

  *keys(): IterableIterator<string> {
    for (const [name] of this) yield name;
  }

  *values(): IterableIterator<string> {
    for (const [, value] of this) yield value;
  }

  forEach(callback: (value: string, name: string, list: this) => void, thisArg?: unknown): void {
    for (const [name, value] of this) callback.call(thisArg, value, name, this);
  }

  [Symbol.iterator](): IterableIterator<[string, string]> {
    return this.entries();
  }

  [Symbol.for('nodejs.util.inspect.custom')](
    _depth: number,
    _options: object,
    inspect: (value: unknown) => string,
  ): string {
    const pairs = [...this].map(([name, value]) => ` ${inspect(name)} => ${inspect(value)}`).join();
    return `${this.constructor.name} {${pairs && `${pairs} `}}`;
  }
}
