import { callHost, DOMException } from './host.ts';

/** Web IDL converts any value to a string. */
export const toText = (value: unknown): string => String(value);

/** Returns a copy: passing a view to the worker would copy its whole buffer. */
export function toBytes(source: unknown): Uint8Array {
  if (source instanceof ArrayBuffer) return new Uint8Array(source.slice(0));
  if (ArrayBuffer.isView(source)) return new Uint8Array(source.buffer, source.byteOffset, source.byteLength).slice();
  throw new TypeError(`The input must be an ArrayBuffer, a typed array or a DataView, not ${typeof source}.`);
}

export class TextEncoder {
  readonly encoding = 'utf-8';

  encode(text: unknown = ''): Uint8Array {
    return callHost('encodeText', toText(text));
  }

  encodeInto(text: string, target: Uint8Array): { read: number; written: number } {
    const bytes = this.encode(text.slice(0, target.length + 1));
    let writtenBytes = Math.min(bytes.length, target.length);
    // Excludes a UTF-8 sequence that does not fit in `target`.
    while (((bytes[writtenBytes] ?? 0) & 0xc0) === 0x80) writtenBytes--;
    target.set(bytes.subarray(0, writtenBytes));
    const encodedText = new TextDecoder('utf-8', { ignoreBOM: true }).decode(bytes.subarray(0, writtenBytes));
    return { read: encodedText.length, written: writtenBytes };
  }
}

export class TextDecoder {
  static #nextId = 0;
  readonly #id = TextDecoder.#nextId++;
  readonly encoding: string;
  readonly fatal: boolean;
  readonly ignoreBOM: boolean;

  constructor(label = 'utf-8', { fatal = false, ignoreBOM = false } = {}) {
    this.encoding = label === 'utf-8' ? label : callHost('resolveEncoding', label);
    this.fatal = fatal;
    this.ignoreBOM = ignoreBOM;
  }

  decode(source: unknown = new Uint8Array(), { stream = false } = {}): string {
    const { encoding, fatal, ignoreBOM } = this;
    return callHost('decodeText', { id: this.#id, encoding, fatal, ignoreBOM, stream }, toBytes(source));
  }
}

export const atob = (text: unknown): string => callHost('atob', toText(text));
export const btoa = (text: unknown): string => callHost('btoa', toText(text));

export const crypto = {
  randomUUID: (): string => callHost('createUuid'),
  getRandomValues(array: unknown): unknown {
    if (!ArrayBuffer.isView(array) || /Float|DataView/.test(Object.prototype.toString.call(array))) {
      throw new DOMException('The argument of getRandomValues() must be an integer typed array.', 'TypeMismatchError');
    }
    new Uint8Array(array.buffer, array.byteOffset, array.byteLength).set(callHost('getRandomBytes', array.byteLength));
    return array;
  },
};
